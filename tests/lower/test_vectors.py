"""Accesses are 16 bytes wide where alignment allows, and width never changes a byte of the result."""

import numpy as np
import pytest
from emulation import aligned
from inspection import AS_ASKED, access_widths, remarks
from numpy.testing import assert_array_equal
from support import call, ints, normal, poison, run, target_at_hand

import pytile
import pytile.language as T
from benchmarks import workloads


def masked_blend(dtype):
    n = T.dynamic("n")

    @T.prim_func
    def main(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), low: T.int32, y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 512), threads=32) as bx:
            for i in T.Parallel(512):
                k = bx * 512 + i
                if k >= low and a[k] != 0:
                    y[k] = a[k] + b[k + 1] if k % 3 else b[k]

    return main


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize("vectorize", [True, False])
def test_each_lane_has_its_own_mask(backend, dtype, vectorize):
    kernel = pytile.compile(masked_blend(dtype), pass_configs={"pytile.disable_vectorize": not vectorize})
    for n, low in [(1024, 0), (1001, 5), (3, 1)]:
        a, b, k = ints(n, dtype=dtype), ints(n, dtype=dtype), np.arange(n)
        want = np.where((k >= low) & (a != 0), np.where(k % 3, a + np.append(b[1:], 0), b), 77)
        assert_array_equal(call(kernel, a, b, low, poison(n, dtype=dtype)), want)


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_any_alignment_of_any_pointer(backend, dtype):
    kernel = pytile.compile(workloads.vector_add(1001, 512, 32, dtype))
    for starts in [(0, 0, 0), (1, 0, 0), (2, 0, 0), (0, 0, 3), (8, 4, 5)]:
        wholes = [
            aligned(array) for array in (ints(1024, dtype=dtype), ints(1024, dtype=dtype), poison(1024, dtype=dtype))
        ]
        a, b, c = (whole[start : start + 1001] for whole, start in zip(wholes, starts))
        kernel(a, b, c)
        assert_array_equal(wholes[2], np.pad(a + b, (starts[2], 23 - starts[2]), constant_values=77))


def test_any_row_pitch(backend):
    m, n, pitch = (T.dynamic(name) for name in ("m", "n", "pitch"))

    @T.prim_func
    def main(x: T.StridedTensor((m, n), (pitch, 1), "float16"), y: T.Tensor((m, n), "float16")):
        with T.Kernel(T.ceildiv(n, 64), threads=32) as bx:
            tile = T.alloc_shared((8, 64), "float16")
            T.copy(x[0, bx * 64], tile)
            T.copy(tile, y[0, bx * 64])

    kernel = pytile.compile(main, out_idx=1)
    for whole, columns in [(128, 128), (128, 101), (132, 128), (129, 72)]:
        x = aligned(normal(7, whole, dtype="float16"))[:, :columns]
        assert_array_equal(kernel(x), x)


@pytest.mark.parametrize("period", [4, 6])
def test_a_periodic_index(backend, period):
    @T.prim_func
    def main(x: T.Tensor((period,), "float32"), y: T.Tensor((8, 64), "float32")):
        with T.Kernel(1, threads=128):
            for i, j in T.Parallel(8, 64):
                y[i, j] = x[j % period]

    x = normal(period)
    assert_array_equal(run(main, x, poison(8, 64)), np.tile(x[np.arange(64) % period], (8, 1)))


def test_a_vectorized_loop_keeps_a_carried_dependence(backend):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for v in T.vectorized(8):
                x[t, v] = x[t, v] + x[t, v - 1]

    x = ints(32, 8)
    assert_array_equal(run(main, x), x.cumsum(1))


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("threads", [96, 256])
def test_plain_loops_move_16_bytes_at_a_time(dtype, threads):
    kernel = pytile.compile(workloads.vector_add(1 << 16, 4096, threads, dtype), arch="sm_80")
    assert access_widths(kernel, "ld.global") == access_widths(kernel, "st.global") == {16}


def hinted(form, n=64, **hint):
    @T.prim_func
    def main(x: T.Tensor((32, n), "float32"), y: T.Tensor((32, n), "float32")):
        with T.Kernel(1, threads=64):
            held = T.alloc_fragment((32, n), "float32")
            if form == "loop":
                for i, j in T.Parallel(32, n, **hint):
                    y[i, j] = x[i, j]
            elif form == "copy":
                T.copy(x, y, **hint)
            else:
                T.copy(x, held, **hint)
                T.copy(held, y, **hint)

    return main


@pytest.mark.parametrize("form", ["loop", "copy", "fragment"])
@pytest.mark.parametrize(
    "hint, n, size",
    [
        ({}, 64, 16),
        ({"coalesced_width": 1}, 64, 4),
        ({"coalesced_width": np.int64(2)}, 64, 8),
        ({"coalesced_width": T.int32(1) + 1}, 64, 8),
        ({"annotations": {"coalesced_width": 2}}, 64, 8),
        ({"coalesced_width": 3}, 64, 8),
        ({"coalesced_width": 64}, 64, 16),
        ({"coalesced_width": 4}, 62, 8),
    ],
    ids=repr,
)
def test_coalesced_width_sets_the_width_that_the_geometry_allows(form, hint, n, size):
    kernel = pytile.compile(hinted(form, n, **hint), arch="sm_80")
    assert access_widths(kernel, "ld.global") == access_widths(kernel, "st.global") == {size}


@pytest.mark.parametrize("form, width", [("loop", 3), ("copy", 1), ("fragment", 2), ("fragment", 64)])
def test_coalesced_width_never_changes_the_result(backend, form, width):
    x = normal(32, 62)
    assert_array_equal(run(hinted(form, 62, coalesced_width=width), x, poison(32, 62)), x)


@pytest.mark.parametrize("width", [0, -4, 2.5, "4"])
def test_a_bad_coalesced_width_is_located(width):
    with pytest.raises(pytile.CompileError, match="coalesced_width") as error:
        hinted("loop", coalesced_width=width)
    assert "T.Parallel" in error.value.loc.text


@pytest.mark.parametrize("filled, shift, ahead", [(64, 0, True), (32, 0, False), (64, 1, False)])
def test_a_guarded_read_of_shared_memory_runs_ahead_only_where_that_is_harmless(backend, filled, shift, ahead):
    @T.prim_func
    def main(x: T.Tensor((64,), "float32"), y: T.Tensor((32, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((64,), "float32")
            T.copy(x[:filled], tile[:filled])
            for i, j in T.Parallel(32, 64):
                y[i, j] = tile[j + shift] * 2 if j <= i else 0

    kernel, x = pytile.compile(main), ints(64)
    assert ("side" in kernel.get_kernel_source()) == ahead
    assert_array_equal(call(kernel, x, poison(32, 64)), np.tril(np.tile(2 * np.roll(x, -shift), (32, 1))))


@pytest.mark.parametrize("start", [0, 249, -3, 2**29 - 1, -(2**29)])
def test_a_window_at_any_start_counts_its_lanes_in_32_bits(backend, start):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), first: T.int32, y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64):
                y[i] = x[first * 4 + i]

    kernel, x = pytile.compile(main), ints(1001)
    want = [x[k] if 0 <= k < 1001 else 0 for k in range(start * 4, start * 4 + 64)]
    assert_array_equal(call(kernel, x, start, poison(64)), want)
    assert "i64" not in kernel.get_kernel_source() and 16 in access_widths(kernel, "ld.global")


def test_a_long_index_still_shows_its_alignment(backend):
    @T.prim_func
    def main(x: T.Tensor((1024,), "float32"), step: T.int32, y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                at = sum([(i * step + k) % (k + 2) for k in range(9)]) * 4
                for v in T.vectorized(4):
                    y[i, v] = x[at + v]

    kernel, x = pytile.compile(main), ints(1024)
    rows = sum((np.arange(32) * 5 + k) % (k + 2) for k in range(9))
    assert_array_equal(call(kernel, x, 5, poison(32, 4)), x.reshape(-1, 4)[rows])
    assert access_widths(kernel, "ld.global") == {16}


@pytest.mark.parametrize("rows, threads", [(194, 255), (195, 255), (256, 256), (15, 256)])
def test_a_turn_takes_whole_rows_where_that_adds_no_turn(backend, rows, threads):
    @T.prim_func
    def main(x: T.Tensor((rows, 128), "float32"), y: T.Tensor((rows, 68), "float32")):
        with T.Kernel(1, threads=256):
            T.copy(x[:, 0:68], y)

    kernel, x = pytile.compile(main, pass_configs=AS_ASKED), ints(rows, 128)
    assert_array_equal(call(kernel, x, poison(rows, 68)), x[:, :68])
    assert f"{threads} threads along axis 1" in remarks(kernel, "loop-layout")


@pytest.mark.parametrize("through_tile", [False, True])
def test_a_widening_store_fills_whole_sectors(through_tile):
    @T.prim_func
    def main(x: T.Tensor((8192,), "float8_e4m3fn"), y: T.Tensor((8192,), "float32")):
        with T.Kernel(1, threads=128):
            if through_tile:
                tile = T.alloc_fragment((8192,), "float32")
                T.copy(x, tile)
                T.copy(tile, y)
            else:
                T.copy(x, y)

    kernel = pytile.compile(main, arch="sm_90a")
    assert access_widths(kernel, "ld.global") == {4} and access_widths(kernel, "st.global") == {16}


def test_a_tile_is_awaited_after_the_loads_that_do_not_need_it(backend):
    @T.prim_func
    def main(x: T.Tensor((512,), "float32"), scale: T.Tensor((1,), "float32"), y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((512,), "float32")
            T.copy(x, tile)
            factor = scale[0]
            for i in T.Parallel(512):
                y[i] = tile[511 - i] * factor

    kernel, x = pytile.compile(main), ints(512)
    assert_array_equal(call(kernel, x, np.full(1, 3, "float32"), poison(512)), 3 * x[::-1])
    if target_at_hand().has_cp_async:
        assert kernel.get_kernel_source().index("scale[0]") < kernel.get_kernel_source().index("cp_async_wait")
