"""TileLang's annotations on copies, its spellings for mbarriers and clusters, and the schedules of its pipelines."""

import numpy as np
import pytest
from inspection import remark_ids, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile


def loading(T, annotations):
    @T.prim_func
    def main(x: T.Tensor((2, 64, 64), "float32"), y: T.Tensor((2, 64, 64), "float32")):
        with T.ClusterKernel(2, cluster_dims=2) as block:
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(x[block, 0, 0], tile, annotations=annotations)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, y[block, 0, 0], disable_tma=True)

    return main


@pytest.mark.parametrize(
    ("annotations", "instruction"),
    [
        ({"disable_tma": True}, "cp.async.cg"),
        ({"force_cp_async": 1}, "cp.async.cg"),
        ({"is_async_copy": 1}, "cp.async.cg"),
        ({"no_implicit_async_commit_wait": 1}, "cp.async.cg"),
        ({"eviction_policy": 2}, "L2::evict_last"),
        ({"cluster_mask": 3}, "multicast::cluster"),
    ],
)
def test_annotations_on_a_copy(hopper, tilelang, T, annotations, instruction):
    program, x = loading(T, annotations), ints(2, 64, 64)
    expected = x[[0, 0]] if "cluster_mask" in annotations else x
    assert_array_equal(call(tilelang.compile(program), x, poison(2, 64, 64)), expected)
    assert instruction in pytile.compile(program, arch="sm_90a").get_ptx()


def test_other_spellings_for_mbarriers_and_clusters(hopper, tilelang, T):
    @T.prim_func
    def main(x: T.Tensor((2, 64), "int32"), y: T.Tensor((4, 64), "int32")):
        with T.ClusterKernel(4, threads=32, cluster_dims=(2, 1, 1)) as block:
            a, b, heard = (T.alloc_shared((64,), "int32") for _ in range(3))
            bars = T.alloc_cluster_barrier([33, 1, 32])
            T.ptx_fence_barrier_init()
            T.cluster_arrive_relaxed()
            T.cluster_wait()
            T.tma_copy(x[0, 0], a, barrier=bars[0], annotations={"emit_arrive": 1})
            T.async_copy(x[1, 0], b)
            T.ptx_cp_async_barrier(bars[0])
            T.ptx_arrive_barrier_expect_tx(bars[0], 0)
            T.mbarrier_wait_parity(bars[0], 0)
            for i in T.Parallel(64):
                a[i] += b[63 - i] + block
            T.copy(a, heard, annotations={"dst_block": 1 - T.block_rank_in_cluster(), "barrier": bars[1]})
            T.ptx_arrive_cluster_barrier(bars[2], 1 - T.block_rank_in_cluster())
            T.mbarrier_wait_parity(bars[2], 0)
            T.mbarrier_wait_parity(bars[1], 0)
            for i in T.Parallel(64):
                y[block, i] = heard[i] + 100 * T.get_cluster_id() + 1000 * T.get_cluster_extent()

    x = ints(2, 64, dtype="int32")
    expected = x[0] + x[1, ::-1] + np.array([[2001], [2000], [2103], [2102]])
    assert_array_equal(call(tilelang.compile(main), x, poison(4, 64, dtype="int32")), expected)


def test_a_parallel_gather_that_the_program_waits_for(backend, tilelang, T):
    @T.prim_func
    def main(
        n: T.int32, x: T.Tensor((50, 32), "float32"), at: T.Tensor((6,), "int32"), y: T.Tensor((8, 32), "float32")
    ):
        with T.Kernel(1, threads=32):
            rows, tile = T.alloc_shared((6,), "int32"), T.alloc_shared((8, 32), "float32")
            T.copy(at, rows)
            for i, j in T.Parallel(8, 32, annotations={"parallel_async_without_async_commit_wait": True}):
                tile[i, j] = T.if_then_else(i < n, x[rows[i], j], 0)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.copy(tile, y)

    x, at = ints(50, 32), ints(6, dtype="int32", low=0, high=50)
    assert_array_equal(call(tilelang.compile(main), 6, x, at, poison(8, 32)), np.pad(x[at], [(0, 2), (0, 0)]))
    kernel = pytile.compile(main, arch="sm_80")
    assert "`tile` with cp.async, until the program's wait" in remarks(kernel, "cp-async")
    assert "copy-synchronous" not in remark_ids(kernel)


def in_place(T, behind, stage):
    """Each iteration doubles a row, `behind` rows from the one that it writes."""

    @T.prim_func
    def main(x: T.Tensor((12, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32,), "float32")
            for k in T.Pipelined(6, order=[0, 1, 2], stage=stage):
                row = k + 4
                T.async_copy(x[row - behind, :], tile)
                T.ptx_wait_group(0)
                for i in T.Parallel(32):
                    x[row, i] = tile[i] * 2

    return main


@pytest.mark.parametrize(("behind", "depth", "keeps"), [(0, 1, True), (-1, 2, True), (3, 2, True), (2, 2, False)])
def test_a_schedule_may_swap_uses_of_different_elements(interpret, tilelang, T, behind, depth, keeps):
    x = ints(12, 32)
    if not keeps:
        with pytest.raises(pytile.CompileError, match="two uses of `x`"):
            tilelang.compile(in_place(T, behind, [0, depth, depth]))
        return
    expected = x.copy()
    for row in range(4, 10):
        expected[row] = expected[row - behind] * 2
    assert_array_equal(call(tilelang.compile(in_place(T, behind, [0, depth, depth])), x), expected)


def test_a_schedule_may_swap_atomic_sums(interpret, tilelang, T):
    @T.prim_func
    def main(x: T.Tensor((5, 32), "int32"), total: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32,), "int32")
            schedule = {"software_pipeline_order": [0, 2, 1], "software_pipeline_stage": [0, 1, 2]}
            for k in T.Pipelined(5, annotations=schedule):
                T.copy(x[k, :], tile)
                T.atomic_add(total, tile)
                T.atomic_add(total, tile)

    x = ints(5, 32, dtype="int32")
    assert_array_equal(call(tilelang.compile(main), x, np.zeros(32, "int32")), 2 * x.sum(0))
