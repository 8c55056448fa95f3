"""T.gemm adds up 8-bit floats in float32, although wgmma keeps fewer bits of such a sum."""

import numpy as np
import pytest
from inspection import AS_ASKED, fallbacks, remark_ids, remarks
from numpy.testing import assert_array_equal
from support import ints

import pytile
import pytile.language as T

FP8, K = "float8_e4m3fn", 1536


def matmul(m=64, n=64, depth=128, threads=128, held=False, clears="once", period=1):
    """a @ b^T. With `clears` "before" or "after" each `period` of steps, the program adds those up itself."""

    @T.prim_func
    def main(a: T.Tensor((m, K), FP8), b: T.Tensor((n, K), FP8), c: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=threads):
            a_tile, b_tile = T.alloc_shared((m, depth), FP8), T.alloc_shared((n, depth), FP8)
            left = T.alloc_fragment((m, depth), FP8) if held else a_tile
            sums = T.alloc_fragment((m, n), "float32")
            total = T.alloc_fragment((m, n), "float32") if clears in ("before", "after") else sums
            T.clear(total)
            T.fill(sums, 7 if clears == "first" else 0)
            for step in T.Pipelined(K // depth, num_stages=2):
                T.copy(a[0, step * depth], a_tile)
                T.copy(b[0, step * depth], b_tile)
                if held:
                    T.copy(a_tile, left)
                clear = step == 0 if clears == "first" else clears == "before" and step % period == 0
                T.gemm(left, b_tile, sums, transpose_B=True, clear_accum=clear)
                if clears in ("before", "after") and (step + 1) % period == 0:
                    for i, j in T.Parallel(m, n):
                        total[i, j] += sums[i, j]
                    if clears == "after":
                        T.clear(sums)
            T.copy(total, c)

    return main


CASES = [
    ({}, "128 of K and 64 columns"),
    ({"depth": 192, "clears": "first", "threads": 256}, "128 of K and 64 columns"),
    ({"depth": 256, "clears": "before"}, "128 of K and 64 columns"),
    ({"depth": 64, "clears": "after", "period": 3}, "64 of K and 64 columns"),
    ({"depth": 64, "held": True}, "64 of K and 64 columns"),
    ({"m": 128, "n": 128}, "128 of K and 64 columns"),
    ({"m": 128, "n": 256, "threads": 256}, "128 of K and 128 columns"),
    ({"m": 192, "n": 128}, "does not fit the registers"),
    ({"depth": 256, "held": True}, "a fragment cannot be cut"),
]


@pytest.mark.parametrize("case", [case for case, _ in CASES], ids=str)
def test_small_terms_count_after_large_ones(hopper, case):
    a, b = (ints(case.get(extent, 64), K, low=-1, high=2, dtype="float64") for extent in "mn")
    a[:, :128], b[:, :128] = 256, 64  # whose sum is 2^21
    got = pytile.compile(matmul(**case), out_idx=2, pass_configs=AS_ASKED)(a.astype(FP8), b.astype(FP8))
    assert_array_equal(got, (a @ b.T).astype(np.float32))


@pytest.mark.parametrize(("case", "remark"), CASES, ids=str)
def test_the_sums_stay_in_registers_or_the_gemm_steps_down(case, remark):
    kernel = pytile.compile(matmul(**case), arch="sm_90a", pass_configs=AS_ASKED)
    assert remark in remarks(kernel, "fp8-sums" if "columns" in remark else "wgmma-declined")
    if "columns" in remark:
        assert not fallbacks(kernel)
        assert not any(used.spill_store_bytes or used.warnings for used in kernel.resources().values())
    assert ("wgmma" in kernel.get_ptx()) == ("columns" in remark)


def test_sums_that_are_short_already_or_may_be_imprecise_are_left_alone():
    for clears, fast in [("before", False), ("after", False), ("once", True)]:
        kernel = pytile.compile(matmul(clears=clears), arch="sm_90a", pass_configs={"tl.enable_fast_math": fast})
        assert "wgmma" in remark_ids(kernel) and "fp8-sums" not in remark_ids(kernel)


@pytest.mark.parametrize("clears", ["before", "after"])
def test_so_are_sums_that_the_program_clears_often_enough(clears):
    kernel = pytile.compile(matmul(depth=32, clears=clears, period=4), arch="sm_90a")
    assert "wgmma" in remark_ids(kernel) and "fp8-sums" not in remark_ids(kernel)
