"""Reductions give one answer at every thread count, along any axis and from any scope."""

import numpy as np
import pytest
from inspection import fallbacks, remarks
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


@pytest.mark.parametrize("shape, dim, threads", [((1, 1021), 1, 1000), ((2, 1661), 1, 832), ((833, 2), 0, 416)])
def test_the_results_of_many_warps_are_combined_by_shuffle(backend, shape, dim, threads):
    x = ints(*shape, low=-9999, high=-1)
    kernel = pytile.compile(reductions(["sum", "max"], shape, dim, threads))
    assert kernel.get_kernel_source().count("reduce_lanes") == 4
    assert_array_equal(call(kernel, x, poison(2, shape[1 - dim])), [x.sum(dim), x.max(dim)])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float16", "float64"])
def test_the_old_value_is_combined_once(backend, dtype):
    x = ints(4, 300, dtype=dtype, low=0, high=3)
    x[1, 5] = 100
    got = run(reductions(["sum", "max"], x.shape, 1, 128, dtype, clear=False), x, poison(2, 4, dtype=dtype))
    assert_array_equal(got, [(x.sum(1, "int64") + 77).astype(dtype), [77, 100, 77, 77]])


@pytest.mark.parametrize("propagate", [False, True])
def test_nan_is_skipped_unless_it_is_to_spread(backend, propagate):
    x = normal(4, 100)
    x[0, 99], x[1], x[2] = np.nan, -np.inf, np.inf
    got = run(reductions(["max", "min"], x.shape, 1, 96, nan_propagate=propagate), x, poison(2, 4))
    assert_array_equal(got, [x.max(1), x.min(1)] if propagate else [np.nanmax(x, 1), np.nanmin(x, 1)])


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
