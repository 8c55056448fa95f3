"""Kernels that look like a GEMM or attention, but for which one of their optimisations would be wrong."""

import numpy as np
import pytest
from inspection import remark_ids
from numpy.testing import assert_allclose, assert_array_equal
from support import call, ints, poison

import pytile
import pytile.language as T

TILE = T.Tensor((64, 64), "float16")


def test_sums_are_cleared_before_a_break_that_skips_their_gemms(hopper, backend):
    tiles = T.dynamic("tiles")

    @T.prim_func
    def main(a: TILE, last: T.int32, c: T.Tensor((tiles, 64, 64), "float32")):
        with T.Kernel(tiles, threads=128) as block:
            left, right, kept = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            sums = T.alloc_fragment((64, 64), "float32")
            T.copy(a, kept)
            for _ in T.Pipelined(2, num_stages=8):
                T.copy(a, left)
                T.copy(a, right)
                T.gemm(left, right, sums, clear_accum=True)
            for turn in T.serial(2):
                T.clear(sums)
                if turn == last:
                    break
                for _ in T.serial(2):
                    T.gemm(kept, kept, sums)
            T.copy(sums, c[block, :, :])

    kernel = pytile.compile(main)
    assert_array_equal(call(kernel, ints(64, 64, dtype="float16"), 1, poison(1, 64, 64, dtype="float32")), 0)
    assert "persistent" in remark_ids(kernel)


@pytest.mark.parametrize("order", ["relaxed", "release"])
def test_threads_that_announce_a_tile_store_it_themselves(order):
    @T.prim_func
    def main(a: TILE, done: T.Tensor((2,), "int32"), c: T.Tensor((2, 64, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile, results = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            for turn in T.serial(2):
                T.clear(sums)
                for _ in T.Pipelined(2, num_stages=2):
                    T.copy(a, tile)
                    T.gemm(tile, tile, sums)
                T.copy(sums, results)
                T.copy(results, c[turn, :, :])
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    T.atomic_add(done[turn], 1, memory_order=order)

    assert ("store-warps" in remark_ids(pytile.compile(main, arch="sm_90a"))) == (order == "relaxed")


@pytest.mark.parametrize("is_given", [True, False])
def test_weights_keep_their_subnormals_under_a_maximum_that_is_no_score(hopper, backend, is_given):
    @T.prim_func
    def main(a: TILE, start: T.Tensor((64,), "float32"), out: TILE, logs: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            tile, weights = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float16")
            scores, sums = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            peak, total = T.alloc_fragment((64,), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(start, peak) if is_given else T.fill(peak, -T.infinity("float32"))
            T.clear(sums)
            T.clear(total)
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(a, tile)
                T.gemm(tile, tile, scores, clear_accum=True)
                T.reduce_max(scores, peak, dim=1, clear=False)
                if not is_given:
                    for i, j in T.Parallel(64, 64):
                        scores[i, j] -= start[i]
                for i, j in T.Parallel(64, 64):
                    scores[i, j] = T.exp2(scores[i, j] - peak[i])
                T.reduce_sum(scores, total, dim=1, clear=False)
                T.copy(scores, weights)
                T.gemm(weights, tile, sums)
            T.copy(sums, out)
            for i in T.Parallel(64):
                logs[i] = T.log2(total[i])

    zeros, start = np.zeros((64, 64), "float16"), np.full(64, 130, "float32")
    assert_allclose(call(pytile.compile(main), zeros, start, zeros, start), 7 - 130, atol=1e-3)


@pytest.mark.parametrize(("trips", "has_producer"), [(16, True), (4, False)])
def test_a_long_loop_of_mma_sync_in_a_small_grid_gets_a_producer(backend, trips, has_producer):
    @T.prim_func
    def main(a: T.Tensor((32, 16 * trips), "float16"), c: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared((32, 16), "float16"), T.alloc_fragment((32, 32), "float32")
            T.clear(sums)
            for k in T.Pipelined(trips, num_stages=2):
                T.copy(a[0, 16 * k], tile)
                T.gemm(tile, tile, sums, transpose_B=True)
            T.copy(sums, c)

    a = ints(32, 16 * trips, dtype="float32")
    assert_array_equal(pytile.compile(main, out_idx=1)(a.astype("float16")), a @ a.T)
    source = pytile.compile(main, arch="sm_90a").get_kernel_source()
    assert ("tma_load" in source) == has_producer
