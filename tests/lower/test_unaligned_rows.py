"""Rows that start anywhere still move 16 bytes at a time, and nothing outside a tensor is touched."""

import numpy as np
import pytest
from emulation import aligned
from inspection import access_widths, fallback_ids, remark_ids, remarks
from numpy.testing import assert_allclose, assert_array_equal
from support import call, ints, normal, poison

import pytile
import pytile.language as T


def negated(rows, n, dtype, block=2048):
    @T.prim_func
    def main(x: T.Tensor((rows, n), dtype), y: T.Tensor((rows, n), dtype)):
        with T.Kernel(T.ceildiv(n, block), rows, threads=128) as (bx, row):
            for j in T.Parallel(block):
                y[row, bx * block + j] = -x[row, bx * block + j]

    return main


@pytest.mark.parametrize("dtype, n", [("int8", 2049), ("bfloat16", 4099), ("float16", 1030), ("float32", 2047)])
def test_a_loop_starts_at_each_rows_first_aligned_element(backend, dtype, n):
    kernel, x = pytile.compile(negated(17, n, dtype)), ints(17, n, dtype=dtype)
    assert_array_equal(call(kernel, x, poison(17, n, dtype=dtype)), -x)
    assert "rows-peeled" in remark_ids(kernel) and "access-narrow" not in remark_ids(kernel)
    assert 16 in access_widths(kernel, "ld.global") & access_widths(kernel, "st.global")


@pytest.mark.parametrize("count", [-3, 0, 5, 14, 15, 127, 1025])
def test_a_peeled_loop_has_each_point_once(backend, count):
    @T.prim_func
    def main(n: T.int32, y: T.Tensor((8, 1025), "int16")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(8, n):
                y[i, j] += 1

    kernel = pytile.compile(main)
    assert_array_equal(call(kernel, count, np.zeros((8, 1025), "int16")), np.tile(np.arange(1025) < count, (8, 1)))
    assert "rows-peeled" in remark_ids(kernel)


def window(rows, n, dtype, result, pitch):
    @T.prim_func
    def main(x: T.StridedTensor((rows, n), (pitch, 1), dtype), first: T.int32, y: T.Tensor((rows, 512), result)):
        with T.Kernel(rows, threads=32) as row:
            tile = T.alloc_fragment((512,), result)
            T.copy(x[row, first], tile)
            T.copy(tile, y[row, :])

    return main


@pytest.mark.parametrize(
    "dtype, result, size",
    [("int8", "int8", 16), ("float16", "float16", 16), ("int8", "float32", 4), ("int16", "int32", 8)],
)
@pytest.mark.parametrize("gap", [0, 2])
def test_a_tile_is_loaded_from_any_address(backend, dtype, result, size, gap):
    kernel = pytile.compile(window(5, 531, dtype, result, 531 + gap))
    for offset, first in [(0, 0), (0, 19), (0, -5), (0, 300), (3, 0), (3, 19)]:
        x = aligned(ints(offset + 5 * (531 + gap), dtype=dtype))[offset:].reshape(5, -1)[:, :531]
        y = poison(5, 512, dtype=result)
        kernel(x, first, y)
        assert_array_equal(y, np.pad(x, ((0, 0), (5, 512)))[:, first + 5 : first + 517])
    assert size in access_widths(kernel, "ld.global") and "access-narrow" not in remark_ids(kernel)


@pytile.kernel(pass_configs={"pytile.disable_launch_sizes": True})
def cross_entropy_gradient(logits, block: int = 4096):
    rows, n = logits.shape
    gradient = T.empty((rows, n), logits.dtype)
    with T.Kernel(rows, threads=256) as row:
        tile, part = T.alloc_fragment((block,), "float32"), T.alloc_fragment((1,), "float32")
        total = T.alloc_var("float32", init=0)
        for k in range(T.ceildiv(n, block)):
            for j in T.Parallel(block):
                tile[j] = logits[row, k * block + j] if k * block + j < n else -T.infinity("float32")
            for j in T.Parallel(block):
                tile[j] = T.exp(tile[j])
            T.reduce_sum(tile, part)
            total += part[0]
        for k in range(T.ceildiv(n, block)):
            for j in T.Parallel(block):
                gradient[row, k * block + j] = T.exp(T.float32(logits[row, k * block + j])) / total
    return gradient


def test_a_softmax_over_an_odd_vocabulary(backend):
    x = normal(9, 5025, dtype="bfloat16")
    powers = np.exp(x.astype(np.float32))
    assert_allclose(cross_entropy_gradient(x).astype(np.float32), powers / powers.sum(1, keepdims=True), rtol=2**-7)


def test_both_its_passes_are_wide_and_have_all_their_loads_in_flight(monkeypatch):
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")
    kernel = cross_entropy_gradient.compile(np.empty((9, 50257), "bfloat16"))
    source = kernel.get_kernel_source()
    assert "access-narrow" not in remark_ids(kernel) and kernel.get_ptx().count("st.global.v4") == 2
    assert source.count("pt::request_shifted<8") == source.count("pt::request<8") == 1
    assert "pt::regs<unsigned, 18> words" in source  # those of both of a thread's vectors


def test_a_tile_that_is_stored_to_unaligned_rows_stays_narrow_and_says_so():
    @T.prim_func
    def main(x: T.Tensor((4, 1025), "float16"), y: T.Tensor((4, 1025), "float16")):
        with T.Kernel(4, threads=128) as row:
            tile = T.alloc_fragment((1025,), "float16")
            T.copy(x[row, :], tile)
            T.copy(tile, y[row, :])

    kernel = pytile.compile(main, arch="sm_90a")
    assert access_widths(kernel, "ld.global") == {2} and "access-narrow" in fallback_ids(kernel)
    assert "`y` is written 2 bytes at a time" in remarks(kernel, "access-narrow")


def test_a_run_time_row_length_is_peeled_where_the_tensors_themselves_are_aligned(fake_gpu, torch):
    fake_gpu.pretend_torch_has_cuda(torch)
    rows, n = T.dynamic("rows"), T.dynamic("n")
    kernel, whole = pytile.compile(negated(rows, n, "float16")), torch.zeros(8192, dtype=torch.half, device="cuda:0")
    for _ in range(2):  # the second time, on the quick way
        for start, is_peeled in [(0, True), (1, False)]:
            kernel(whole[4096 : 4096 + 3 * 1025].view(3, -1), whole[start : start + 3 * 1025].view(3, -1))
            assert ("rows-peeled" in [remark.id for remark in fake_gpu.launches[-1].code.remarks]) == is_peeled


@pytest.mark.parametrize("starts", [(0, 0), (3, 0), (0, 5)])
def test_run_time_rows_at_any_address(backend, starts):
    kernel = pytile.compile(negated(T.dynamic("rows"), T.dynamic("n"), "float16"))
    for n in (1, 13, 2053):
        wholes = aligned(ints(9 * n + 16, dtype="float16")), aligned(poison(9 * n + 16, dtype="float16"))
        x, y = (whole[start : start + 9 * n].reshape(9, n) for whole, start in zip(wholes, starts))
        kernel(x, y)
        assert_array_equal(wholes[1], np.pad(-x.ravel(), (starts[1], 16 - starts[1]), constant_values=77))


def test_a_threads_own_vector_at_an_unknown_start_says_why_it_is_narrow():
    @T.prim_func
    def main(first: T.int32, y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=32):
            for k in T.vectorized(4):
                y[first + T.get_thread_binding() * 4 + k] = 1

    assert "4 neighbours in `y`" in remarks(pytile.compile(main, arch="sm_90a"), "access-narrow")
