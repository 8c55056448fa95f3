"""A row that crowds one block's registers is shared by a cluster, and the kernel means what it did."""

import numpy as np
import pytest
from inspection import AS_ASKED, barriers, fallback_ids, fallbacks, remark_ids, remarks
from numpy.testing import assert_array_equal
from support import call, ints, normal, poison

import pytile
import pytile.language as T
from benchmarks import workloads
from pytile.testing import assert_close

LONG = 8192  # for a block of 32 threads


@pytest.mark.parametrize("n, rows, threads", [(LONG, 1, 32), (6151, 2, 50), (50257, 1, 256)])
def test_softmax(hopper, n, rows, threads):
    x, kernel = normal(3, n), pytile.compile(workloads.softmax(3, n, rows, threads, "float32"), pass_configs=AS_ASKED)
    weight = np.exp(x - x.max(1, keepdims=True))
    assert_close(call(kernel, x, poison(3, n)), weight / weight.sum(1, keepdims=True), rtol=1e-4, atol=0)
    assert "row-cluster" in remark_ids(kernel) and not fallbacks(kernel)


def test_a_long_softmax_stays_in_registers_and_meets_its_cluster_once():
    program = workloads.softmax(1024, 131072)
    kernel = pytile.compile(program, arch="sm_90a")
    assert "8 blocks" in remarks(kernel, "row-cluster") and kernel.resources()["main_kernel"].stack_bytes == 0
    assert barriers(kernel) == 2 and kernel.get_ptx().count("barrier.cluster.wait") == 1
    for options in {"arch": "sm_80"}, {"arch": "sm_90a", "pass_configs": {"pytile.disable_row_clusters": True}}:
        assert "row-cluster" not in remark_ids(pytile.compile(program, **options))


@pytest.mark.parametrize("dtype", ["int32", "int64", "float64"])
def test_what_is_not_split_happens_once(hopper, dtype):
    m = T.dynamic("m")

    @T.prim_func
    def main(x: T.Tensor((m, LONG), dtype), end: T.int32, y: T.Tensor((m, 3), dtype)):
        with T.Kernel(m, threads=32) as row:
            tile, peak = T.alloc_fragment(LONG, dtype), T.alloc_fragment(1, dtype)
            T.copy(x[row, :], tile)
            T.reduce_max(tile[:end], peak)
            T.reduce_sum(tile, y[row, 0:1], clear=False)
            y[row, 1] += peak[0]
            if peak[0] > 0:
                for j in T.Parallel(LONG):
                    x[row, LONG - 1 - j] = tile[j] - y[row, 1] + j

    kernel, x, y = pytile.compile(main), ints(2, LONG, dtype=dtype, high=9999), poison(2, 3, dtype=dtype)
    kernel(got := x.copy(), 3000, y)
    assert_array_equal(y[:, :2].T, [77 + x.sum(1), 77 + x[:, :3000].max(1)])
    assert_array_equal(got[:, ::-1], x - y[:, 1:2] + np.arange(LONG))
    assert "row-cluster" in remark_ids(kernel)


@pytest.mark.parametrize("obstacle", ["shift", "element", "loop", "thread", "scan"])
def test_a_row_that_cannot_be_shared_says_why(obstacle):
    @T.prim_func
    def main(x: T.Tensor((LONG,), "float32"), y: T.Tensor((LONG,), "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_fragment(LONG, "float32"), T.alloc_fragment(1, "float32")
            T.copy(x, tile)
            for _ in range(2) if obstacle == "loop" else (0,):
                T.reduce_sum(tile, total)
            if obstacle == "scan":
                T.cumsum(tile)
            extra = tile[5] if obstacle == "element" else T.get_thread_binding() if obstacle == "thread" else 0
            y[0] = extra
            for j in T.Parallel(LONG - 1):
                y[j + 1] = tile[j + (obstacle == "shift")] / total[0]

    assert "cluster-declined" in fallback_ids(pytile.compile(main, arch="sm_90a", pass_configs=AS_ASKED))


def test_a_loop_that_runs_on_past_the_row(hopper):
    @T.prim_func
    def main(x: T.Tensor((LONG,), "int32"), end: T.int32, y: T.Tensor((LONG + 99,), "int32")):
        with T.Kernel(1, threads=32):
            tile, peak = T.alloc_fragment(LONG, "int32"), T.alloc_fragment(1, "int32")
            T.copy(x, tile)
            T.reduce_max(tile, peak)
            for j in T.Parallel(end):
                y[j] = tile[j] - peak[0] if j < LONG else 5

    x = ints(LONG, dtype="int32")
    got = call(pytile.compile(main), x, LONG + 99, poison(LONG + 99, dtype="int32"))
    assert_array_equal(got, np.r_[x - x.max(), [5] * 99])


@pytest.mark.parametrize("trips, marks", [(1, True), (3, False)])
def test_a_tma_store_lands_before_another_block_writes_over_it(hopper, trips, marks):
    @T.prim_func
    def main(x: T.Tensor((8, LONG), "float32"), y: T.Tensor((8, LONG + 128), "float32")):
        with T.Kernel(1, threads=128):
            tile, staged = T.alloc_fragment((8, LONG), "float32"), T.alloc_shared((8, LONG), "float32")
            peak = T.alloc_fragment(8, "float32")
            T.copy(x, tile)
            T.reduce_max(tile, peak)
            for i, j in T.Parallel(8, LONG):
                staged[i, j] = tile[i, j] - peak[i]
            for k in (0,) if marks else T.serial(trips):
                T.copy(staged, y[:, k * 64 : k * 64 + LONG])
            if marks:
                y[7, LONG - 1] = 7

    kernel, x, want = pytile.compile(main), ints(8, LONG), poison(8, LONG + 128)
    for k in range(trips):
        want[:, k * 64 : k * 64 + LONG] = x - x.max(1, keepdims=True)
    if marks:
        want[7, LONG - 1] = 7
    assert_array_equal(call(kernel, x, poison(8, LONG + 128)), want)
    assert "row-cluster" in remark_ids(kernel) and "tma_store" in kernel.get_kernel_source()


@pytest.mark.parametrize("work", ["float sum", "tie", "updated tensor", "maximum", "reversal"])
def test_blocks_repeat_only_what_gives_each_the_same(hopper, work):
    @T.prim_func
    def main(x: T.Tensor((LONG,), "float32"), w: T.Tensor((64,), "float32"), y: T.Tensor((LONG,), "float32")):
        with T.Kernel(1, threads=32):
            tile, peak = T.alloc_fragment(LONG, "float32"), T.alloc_fragment(1, "float32")
            found = T.alloc_shared(64, "float32")
            T.clear(found)
            for i in T.Parallel(64):
                if work == "float sum":
                    T.atomic_add(found[0], w[i])
                elif work == "maximum":
                    T.atomic_max(found[0], w[i])
                elif work != "tie":
                    found[63 - i] = w[i]
                elif w[i] > 0:
                    found[0] = w[i]
            if work == "updated tensor":
                T.atomic_max(w[0], 1.0)
            T.copy(x, tile)
            T.reduce_max(tile, peak)
            for j in T.Parallel(LONG):
                y[j] = tile[j] - peak[0] + found[0]

    kernel, x, w = pytile.compile(main, pass_configs=AS_ASKED), ints(LONG), np.float32([0] * 63 + [5])
    assert_array_equal(call(kernel, x, w, poison(LONG)), x - x.max() + 5)
    assert ("row-cluster" in remark_ids(kernel)) == (work in ("maximum", "reversal"))


def test_the_spare_lanes_count_towards_a_blocks_registers():
    assert "row-cluster" not in remark_ids(pytile.compile(workloads.softmax(3, 8191, threads=33), arch="sm_90a"))
