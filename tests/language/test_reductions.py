"""Reductions give one answer at every thread count, along any axis and from any scope."""

import math
import re

import numpy as np
import pytest
from inspection import barriers, fallbacks, remarks
from numpy.testing import assert_array_equal
from support import THREAD_COUNTS, call, ints, normal, poison, run

import pytile
import pytile.language as T
from benchmarks import workloads
from pytile.testing import assert_close

REFERENCES = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "abssum": lambda x, dim: abs(x).sum(dim),
    "absmax": lambda x, dim: abs(x).max(dim),
}


def reductions(names, shape, dim, threads, dtype="float32", allocate=T.alloc_fragment, **how):
    """Row k of y is reduction k of x, starting from what the row held."""
    kept = shape[:dim] + shape[dim + 1 :] or (1,)

    @T.prim_func
    def main(x: T.Tensor(shape, dtype), y: T.Tensor((len(names), *kept), dtype)):
        with T.Kernel(1, threads=threads):
            tile, result = allocate(shape, dtype), allocate(kept, dtype)
            T.copy(x, tile)
            for number, name in enumerate(names):
                T.copy(y[number, ...], result)
                getattr(T, f"reduce_{name}")(tile, result, dim=dim, **how)
                T.copy(result, y[number, ...])

    return main


@pytest.mark.parametrize("threads", THREAD_COUNTS)
def test_any_thread_count(backend, threads):
    x = ints(3, 257, low=-99, high=-1)
    got = run(reductions(["sum", "max"], x.shape, 1, threads), x, poison(2, 3))
    assert_array_equal(got, [x.sum(1), x.max(1)])


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
@pytest.mark.parametrize(
    "shape, dim, threads",
    [((16, 64), 0, 48), ((48, 5), 0, 128), ((2, 9, 16), 1, 96), ((1000,), 0, 384), ((70, 1), 1, 33)],
)
def test_every_reduction_along_any_axis(backend, allocate, shape, dim, threads):
    x = ints(*shape, dtype="int32", low=-99, high=99)
    want = np.array([np.atleast_1d(reference(x, dim)) for reference in REFERENCES.values()], "int32")
    program = reductions(list(REFERENCES), shape, dim, threads, "int32", allocate)
    assert_array_equal(run(program, x, poison(*want.shape, dtype="int32")), want)


@pytest.mark.parametrize("shape, dim, threads", [((1, 8021), 1, 1000), ((2, 1661), 1, 832), ((833, 2), 0, 416)])
def test_the_results_of_many_warps_are_combined_by_shuffle(backend, shape, dim, threads):
    x = ints(*shape, low=-999, high=-1)
    kernel = pytile.compile(reductions(["sum", "max"], shape, dim, threads))
    assert len(re.findall("pt::reduce_|pt::redux_", kernel.get_kernel_source())) == 4
    assert_array_equal(call(kernel, x, poison(2, shape[1 - dim])), [x.sum(dim), x.max(dim)])


@pytest.mark.parametrize(
    "shape, threads, dtype",
    [((8, 32), 32, "float32"), ((7, 128), 32, "int64"), ((24, 256), 64, "float32"), ((2, 3, 2, 1000), 256, "float64")],
)
def test_lanes_with_many_values_halve_them_at_each_step(backend, shape, threads, dtype):
    rows, width = math.prod(shape[:-1]), -(-shape[-1] // threads)
    padded = rows + rows % 2

    @T.prim_func
    def main(x: T.Tensor((rows, shape[-1]), dtype), y: T.Tensor((2, padded, threads), dtype)):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((padded, threads * width), dtype)
            T.annotate_layout({tile: T.Fragment(tile.shape, lambda i, j: (j // width, i * width + j % width))})
            sums, peaks = T.alloc_fragment(padded, dtype), T.alloc_fragment(padded, dtype)
            T.copy(x[0, 0], tile)
            T.reduce_sum(tile, sums)
            T.reduce_absmax(tile, peaks)
            for i, j in T.Parallel(padded, threads):
                y[0, i, j], y[1, i, j] = sums[i], peaks[i]

    x, kernel = ints(rows, shape[-1], dtype=dtype, low=-999, high=999), pytile.compile(main)
    got = call(kernel, x, poison(2, padded, threads, dtype=dtype))
    assert_array_equal(got[:, :rows], np.stack([x.sum(1), abs(x).max(1)])[..., None].repeat(threads, 2))
    assert remarks(kernel, "reduce").count("reduce-scatter") == 2


def test_eight_sums_over_a_warp_take_17_shuffles():
    @T.prim_func
    def main(x: T.Tensor((8, 32), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_fragment((8, 32), "float32"), T.alloc_fragment(8, "float32")
            T.annotate_layout({tile: T.Fragment((8, 32), lambda i, j: (j, i))})
            T.copy(x, tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, y)

    assert pytile.compile(main, arch="sm_80").get_ptx().count("shfl.sync") == 17


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32"])
def test_a_whole_warp_reduces_in_one_instruction(backend, dtype):
    names = ["max", "min"] if dtype == "float32" else ["max", "min", "sum", "bitand", "bitor", "bitxor"]
    ufuncs = np.maximum, np.minimum, np.add, np.bitwise_and, np.bitwise_or, np.bitwise_xor
    program = reductions(names, (4, 128), 1, 128, dtype)
    x = (
        normal(4, 128)
        if dtype == "float32"
        else ints(4, 128, dtype=dtype, low=0, high=1 << 32) | np.int8(1).astype(dtype)
    )
    x[1], x[2] = -abs(x[1]), abs(x[2])
    expected = [ufunc.reduce(x, 1, dtype) for ufunc in ufuncs[: len(names)]]
    assert_array_equal(run(program, x, poison(len(names), 4, dtype=dtype)), expected)
    ptx = pytile.compile(program, arch="sm_80").get_ptx()
    assert ptx.count("redux.sync") == len(names) and "shfl" not in ptx


@pytest.mark.parametrize("depends", [False, True])
def test_reductions_share_a_barrier_unless_one_needs_the_other(backend, depends):
    @T.prim_func
    def main(x: T.Tensor((1, 1024), "float32"), y: T.Tensor((2, 1), "float32")):
        with T.Kernel(1, threads=256):
            tile, squares = T.alloc_fragment((1, 1024), "float32"), T.alloc_fragment((1, 1024), "float32")
            first, second = T.alloc_fragment(1, "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, tile)
            T.reduce_max(tile, first)
            for i in T.Parallel(1):
                first[i] *= 2
            for i, j in T.Parallel(1, 1024):
                squares[i, j] = tile[i, j] * (first[i] if depends else tile[i, j])
            T.reduce_sum(squares, second)
            T.copy(first, y[0, :])
            T.copy(second, y[1, :])

    x, kernel = ints(1, 1024), pytile.compile(main)
    assert call(kernel, x, poison(2, 1)).tolist() == [[2 * x.max()], [(x * (2 * x.max() if depends else x)).sum()]]
    assert barriers(kernel) == 1 + depends


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float64"])
def test_the_old_value_is_combined_once(backend, dtype):
    x = ints(4, 300, dtype=dtype, low=0, high=3)
    x[1, 5] = 100
    got = run(reductions(["sum", "max"], x.shape, 1, 128, dtype, clear=False), x, poison(2, 4, dtype=dtype))
    assert_array_equal(got, [(x.sum(1, "int64") + 77).astype(dtype), [77, 100, 77, 77]])


@pytest.mark.parametrize("propagate", [False, True])
@pytest.mark.parametrize("threads", [32, 96, 128])
def test_nan_is_skipped_unless_it_is_to_spread(backend, propagate, threads):
    x = normal(4, 128)
    x[0, 96:100], x[1], x[2], x[3] = np.nan, -np.inf, np.inf, -np.nan
    got = run(reductions(["max", "min"], x.shape, 1, threads, nan_propagate=propagate), x, poison(2, 4))
    assert_array_equal(got, [x.max(1), x.min(1)] if propagate else [np.fmax.reduce(x, 1), np.fmin.reduce(x, 1)])


def test_regions_with_a_run_time_extent_and_a_kept_axis(backend):
    @T.prim_func
    def main(x: T.Tensor((16, 64), "float32"), end: T.int32, y: T.Tensor((16, 4), "float32")):
        with T.Kernel(1, threads=96):
            tile, result = T.alloc_shared((16, 64), "float32"), T.alloc_shared((16, 4), "float32")
            T.copy(x, tile)
            T.copy(y, result)
            T.reduce_sum(tile[3:12, 5:end], result[6:15, 2:3])
            T.copy(result, y)

    kernel, x = pytile.compile(main), ints(16, 64)
    for end in (5, 6, 41, 64):
        want = poison(16, 4)
        want[6:15, 2] = x[3:12, 5:end].sum(1)
        assert_array_equal(call(kernel, x, end, poison(16, 4)), want)


@pytest.mark.parametrize("rows, n, threads", [(1, 1024, 96), (4, 100, 128), (3, 257, 48), (2, 33, 1)])
def test_softmax_stays_in_registers_at_any_width(backend, rows, n, threads):
    x, kernel = normal(10, n), pytile.compile(workloads.softmax(10, n, rows, threads, "float32"))
    weight = np.exp(x - x.max(1, keepdims=True))
    assert_close(call(kernel, x, poison(10, n)), weight / weight.sum(1, keepdims=True), rtol=1e-4, atol=0)
    assert not fallbacks(kernel)


@pytest.mark.parametrize("rows, lanes", [(32, 8), (4, 32)])
def test_a_row_is_spread_over_few_lanes_where_there_are_rows_enough(rows, lanes):
    kernel = pytile.compile(workloads.softmax(1024, 256, rows, 128, "float32"), arch="sm_80")
    assert f" {lanes} lanes" in remarks(kernel, "reduce") and " 1 warps" in remarks(kernel, "reduce")


def test_a_program_without_automatic_barriers_keeps_those_inside_a_reduction(backend):
    @pytile.kernel(pass_configs={"tl.disable_thread_storage_sync": True})
    def kernel(x):
        y = T.empty((2,), x.dtype)
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_fragment(x.shape, x.dtype), T.alloc_fragment(2, x.dtype)
            T.copy(x, tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, y)
        return y

    x = ints(2, 512)
    np.testing.assert_array_equal(kernel(x), x.sum(1))


@pytest.mark.parametrize("step", [1, 3])
def test_a_lone_reduction_in_a_loop_takes_one_barrier_a_trip(backend, step):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 512), "float32"), y: T.Tensor((rows, 512), "float32")):
        with T.Kernel(step, threads=128) as first:
            tile, total = T.alloc_fragment(512, "float32"), T.alloc_fragment(1, "float32")
            for row in range(first, rows, step):
                T.copy(x[row, :], tile)
                T.reduce_sum(tile, total)
                for j in T.Parallel(512):
                    y[row, j] = tile[j] - total[0]

    x, kernel = ints(10, 512), pytile.compile(main)
    assert_array_equal(call(kernel, x, poison(10, 512)), x - x.sum(1, keepdims=True))
    assert barriers(kernel) == 1


@pytest.mark.parametrize("name", ["sum", "absmax"])
@pytest.mark.parametrize("is_read", [False, True])
def test_what_a_loop_only_accumulates_is_combined_after_it(backend, name, is_read):
    @T.prim_func
    def main(x: T.Tensor((5, 2, 512), "float16"), y: T.Tensor((6, 2), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_fragment((2, 512), "float16"), T.alloc_fragment(2, "float32")
            T.fill(total, 1)
            for k in range(5):
                T.copy(x[k, :, :], tile)
                getattr(T, f"reduce_{name}")(tile, total, clear=False)
                if is_read:
                    T.copy(total, y[k, :])
            T.copy(total, y[5, :])

    x, kernel = ints(5, 2, 512, dtype="float16", low=-99), pytile.compile(main)
    wide = x.astype("float32")
    running = 1 + wide.sum(2).cumsum(0) if name == "sum" else np.maximum.accumulate(abs(wide).max(2))
    assert_array_equal(call(kernel, x, poison(6, 2)), [*(running if is_read else poison(5, 2)), running[-1]])
    assert ("\n  pt::sync();" in kernel.get_kernel_source()) != is_read and barriers(kernel) == 1


def test_loops_that_accumulate_in_different_ways_keep_their_order(backend):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "float32"), y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_fragment((4, 64), "float32"), T.alloc_fragment(4, "float32")
            T.copy(x, tile)
            T.clear(total)
            for _ in T.serial(3):
                for accumulate in T.reduce_min, T.reduce_sum:
                    for _ in T.serial(2):
                        accumulate(tile, total, clear=False)
            T.copy(total, y)

    x = ints(4, 64, low=1, high=99)
    assert_array_equal(run(main, x, poison(4)), x.min(1) + 2 * x.sum(1))
