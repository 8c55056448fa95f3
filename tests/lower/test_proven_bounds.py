"""Guards that the launch, a condition or a checked assumption rules out are gone, and all the others stay."""

import re

import numpy as np
import pytest
from inspection import access_widths, remark_ids
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile
import pytile.language as T

N = T.dynamic("n")
Row = T.Tensor((N,), "float32")


def comparisons(kernel):
    return kernel.get_ptx().count("setp.")


def doubling(blocks, prelude=lambda x, bx: None):
    @T.prim_func
    def main(x: Row, y: Row):
        count = blocks(N)
        with T.Kernel(count, threads=32) as bx:
            prelude(x, bx)
            for i in T.Parallel(128):
                y[bx * 128 + i] = 2 * x[bx * 128 + i]

    return pytile.compile(main)


def ceiling(n):
    return T.ceildiv(n, 128)


@pytest.mark.parametrize("blocks", [lambda n: n // 128, lambda n: n // 256, lambda n: ceiling(n) - 1])
def test_a_grid_of_whole_tiles_needs_no_guard(backend, blocks):
    kernel = doubling(blocks)
    assert comparisons(kernel) == 0
    for n in (0, 127, 128, 300, 512):
        x, done = ints(n), max(blocks(n), 0) * 128
        assert_array_equal(call(kernel, x, poison(n)), [*(2 * x[:done]), *poison(n - done)])


def test_a_grid_that_overhangs_keeps_its_guard(backend):
    kernel, x, y = doubling(ceiling), ints(200), poison(256)
    kernel(x, y[:200])
    assert_array_equal(y, [*(2 * x), *poison(56)])


def test_conditions_and_bounds_rule_out_the_guards_within_them(backend):
    @T.prim_func
    def main(x: Row, y: Row):
        with T.Kernel(ceiling(N), threads=1) as bx:
            if bx < N // 128:
                y[bx * 128 + 127] = x[bx * 128]
            for i in T.serial(T.min(N - bx * 128, 100)):
                y[bx * 128 + i] = x[T.min(bx * 128 + i + 1, N - 1)]

    kernel, x, want = pytile.compile(main), ints(200), poison(200)
    want[:100], want[127], want[128:] = x[1:101], x[0], [*x[129:], x[-1]]
    assert_array_equal(call(kernel, x, poison(200)), want)
    source = kernel.get_kernel_source()
    assert source.count("if (") == 1 and "?" not in source


ASSUMPTIONS = {
    "plain": lambda x, bx: T.assume(N % 128 == 0),
    "either": lambda x, bx: T.assume((N % 256 == 0) | (N % 384 == 0)),
    "beside data": lambda x, bx: T.assume((N & 127 == 0) & (x[0] < 99)),
}


@pytest.mark.parametrize("name", ASSUMPTIONS)
def test_an_assumption_on_a_size_is_checked_and_then_used(backend, name):
    kernel, x = doubling(ceiling, ASSUMPTIONS[name]), ints(256)
    assert comparisons(kernel) == 0
    assert_array_equal(call(kernel, x, poison(256)), 2 * x)
    with pytest.raises(pytile.ArgumentError, match="assumption is false with n = 200") as caught:
        kernel(x[:200], y := poison(200))
    assert "prelude(x, bx)" in str(caught.value)
    assert_array_equal(y, poison(200))


def test_the_quick_call_checks_assumptions_too(fake_gpu, torch):
    fake_gpu.pretend_torch_has_cuda(torch)
    kernel = doubling(ceiling, ASSUMPTIONS["plain"])
    good, bad = ([torch.zeros(n, device="cuda:0") for _ in "xy"] for n in (128, 132))
    kernel(*good)
    (entry,) = kernel._entries
    with pytest.raises(pytile.ArgumentError, match="assumption is false with n = 132"):
        entry(*bad)
    assert len(fake_gpu.launches) == 1


def test_a_false_assumption_on_data_or_indices_harms_nothing(backend):
    @T.prim_func
    def main(places: T.Tensor((4,), "int32"), y: Row):
        with T.Kernel(4, threads=1) as bx:
            place = places[bx]
            T.assume(0 <= place < N)
            T.assume(bx < N)
            y[place] = y[bx] + 1

    kernel, y = pytile.compile(main), poison(9)
    kernel(np.array([-1, 5, 1 << 30, 2], "int32"), y[3:6])
    assert_array_equal(y, [*poison(5), 1, *poison(3)])
    assert remark_ids(kernel).count("assumption-unused") == 2


def test_an_assumption_counts_only_where_it_is_reached(backend):
    @T.prim_func
    def main(flags: T.Tensor((1,), "int32"), k: T.int32, y: Row):
        with T.Kernel(N, threads=1) as bx:
            T.assume(N > 0)
            if k > 0:
                T.assume(N % 4 == 0)
            for _ in T.serial(-k):
                T.assume(N % 3 == 0)
            if flags[0] == 0:
                y[bx] = 1
                return
            T.assume(N == 99)

    kernel, flags = pytile.compile(main), np.zeros(1, "int32")
    for k, n in ((0, 5), (1, 4), (-1, 3), (1, 0)):
        assert_array_equal(call(kernel, flags, k, poison(n)), np.ones(n))
    for k, n in ((1, 3), (-1, 4)):
        with pytest.raises(pytile.ArgumentError, match="assumption is false"):
            kernel(flags, k, poison(n))


@pytest.mark.parametrize("way", ["assume", "assume on the host", "assert", "branch"])
def test_what_the_host_has_checked_gives_wide_accesses(backend, way):
    @T.macro
    def launch(x, start, y):
        with T.Kernel(1, threads=32):
            if way == "assume":
                T.assume(start % 4 == 0)
            T.copy(x[start : start + 128], y)

    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), start: T.int32, y: T.Tensor((128,), "float32")):
        if way == "assume on the host":
            T.assume(start % 4 == 0)
        assert way != "assert" or start % 4 == 0
        if way != "branch" or start % 4 == 0:
            launch(x, start, y)

    kernel, x = pytile.compile(main), ints(256)
    assert access_widths(kernel, "ld.global") == {16}
    for start in (-4, 8, 252):
        assert_array_equal(call(kernel, x, start, poison(128)), np.pad(x, 128)[start + 128 : start + 256])


def test_what_fits_32_bits_is_divided_in_32_bits(backend):
    @T.prim_func
    def main(d: T.int64, y: T.Tensor((2, 64), "int64")):
        with T.Kernel(1, threads=64):
            T.assume(0 < d < 1000)
            at = T.int64(T.get_thread_binding()) - 20
            y[0, at + 20], y[1, at + 20] = at // d, T.truncmod(at, d)

    kernel, at = pytile.compile(main), np.arange(64) - 20
    assert_array_equal(call(kernel, 7, poison(2, 64, dtype="int64")), [at // 7, np.fmod(at, 7)])
    assert not re.search(r"(div|rem)\.[su]64", kernel.get_ptx())


@pytest.mark.parametrize(
    ("dtype", "pair"),
    [("int32", (T.floordiv, T.floormod)), ("uint64", (T.floordiv, T.floormod)), ("int64", (T.truncdiv, T.truncmod))],
)
def test_a_quotient_and_its_remainder_take_one_division(dtype, pair):
    @T.prim_func
    def main(y: T.Tensor((2,), dtype)):
        with T.Kernel(1, threads=1):
            y[0], y[1] = (function(y[0], y[1]) for function in pair)

    assert len(re.findall(rf"(?:div|rem)\.[su]{dtype[-2:]}", pytile.compile(main).get_ptx())) == 1


def masked_sums(**switches):
    @T.prim_func
    def main(a: T.Tensor((64, 16), "float16"), edges: T.Tensor((2,), "int32"), y: T.Tensor((3, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, scores = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            row, length = edges[0], edges[1]
            T.copy(a, tile)
            for k in T.serial(3):
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.if_then_else(row + i < k * 64 + j or k * 64 + j >= length, -1000, 0)
                T.gemm(tile, tile, scores, transpose_B=True)
                T.copy(scores, y[k, :, :])

    return pytile.compile(main, pass_configs=switches)


@pytest.mark.parametrize("skips", [True, False])
def test_a_mask_is_compared_in_32_bits_and_only_where_it_may_hide(backend, skips):
    kernel, a = masked_sums(**{"pytile.disable_skip_masks": not skips}), ints(64, 16)
    k, i, j = np.indices((3, 64, 64))
    for row, length in ((62, 192), (63, 192), (500, 127), (500, 128), (2**31 - 1, 2**31 - 1), (-(2**31), 5)):
        want = a @ a.T - 1000 * ((row + i < k * 64 + j) | (k * 64 + j >= length))
        assert_array_equal(call(kernel, a.astype("float16"), np.int32([row, length]), poison(3, 64, 64)), want)
    assert ("mask-skipped" in remark_ids(kernel)) == skips
    assert len(re.findall(r"setp\.\w+\.[su]64", kernel.get_ptx())) <= 3


def test_an_assumption_may_stand_in_any_loop_or_role(backend):
    @T.prim_func
    def main(y: Row):
        with T.Kernel(1, threads=64):
            count = T.alloc_var("int32")
            for i in T.Parallel(32):
                for lane in T.vectorized(4):
                    T.assume(N >= 128)
                    T.assume(y[i * 4 + lane] > 0)
                    y[i * 4 + lane] += 1
            while count < 2:
                T.assume(count >= 0)
                count += 1
            if T.get_thread_binding() < 32:
                T.assume(N == 7)

    kernel = pytile.compile(main)
    assert_array_equal(call(kernel, np.zeros(130, "float32")), [1] * 128 + [0] * 2)
    with pytest.raises(pytile.ArgumentError, match="n = 127"):
        kernel(np.zeros(127, "float32"))
