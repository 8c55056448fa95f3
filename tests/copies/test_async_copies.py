"""Copies by hand stay in flight until the program's own wait, and the emulator knows one that is missing."""

import numpy as np
import pytest
from inspection import fallback_ids, remark_ids, remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run, target_at_hand

import pytile
import pytile.language as T


@pytest.fixture
def emulate(cxx, monkeypatch):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")


def ptx(program, arch="sm_90a"):
    return pytile.compile(program, arch=arch).get_ptx()


def double_buffered(width=256, threads=64, dtype="float32", pending=1, rows=5, source=None):
    """Each row is reversed while the next one is on its way. `pending` may be a function of the row."""

    @T.prim_func
    def main(x: T.Tensor((rows, width), source or dtype), y: T.Tensor((rows, width), dtype)):
        with T.Kernel(1, threads=threads):
            stages = T.alloc_shared((2, width), dtype)
            T.async_copy(x[0, :], stages[0, :])
            for row in range(rows):
                T.async_copy(x[row + 1, 0:width], stages[(row + 1) % 2, :])  # the last is past the edge, and unused
                T.ptx_wait_group(pending(row) if callable(pending) else pending)
                for i in T.Parallel(width):
                    y[row, i] = stages[row % 2, width - 1 - i]

    return main


@pytest.mark.parametrize(
    ("width", "threads", "dtype"), [(256, 64, "float32"), (50, 33, "float16"), (33, 7, "int8"), (12, 1, "int64")]
)
def test_a_double_buffer(backend, width, threads, dtype):
    x = ints(5, width, dtype=dtype, high=60)
    assert_array_equal(run(double_buffered(width, threads, dtype), x, poison(5, width, dtype=dtype)), x[:, ::-1])


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_wait_leaves_a_group_in_flight(arch):
    assert "cp.async.wait_group 1" in ptx(double_buffered(), arch)


def test_a_wait_that_leaves_too_much_is_a_fault(emulate):
    with pytest.raises(pytile.KernelFault, match="while an asynchronous copy"):
        run(double_buffered(pending=2), ints(5, 256), poison(5, 256))


def test_a_count_that_is_known_at_run_time(backend):
    x = ints(5, 256)
    assert_array_equal(run(double_buffered(pending=lambda row: row % 2), x, poison(5, 256)), x[:, ::-1])


def test_a_copy_that_converts_is_complete_at_once(backend):
    program, x = double_buffered(source="float16"), ints(5, 256, dtype="float16")
    assert_array_equal(run(program, x, poison(5, 256)), x[:, ::-1])
    assert "copy-synchronous" in fallback_ids(pytile.compile(program, arch="sm_80"))


def by_threads(count=8, dtype="float16", waits=True, columns=32):
    """Each thread fetches a run for its neighbour, or zeros."""

    @T.prim_func
    def main(x: T.Tensor((32 * count // columns, columns), dtype), y: T.Tensor((32, count), dtype)):
        with T.Kernel(1, threads=32):
            tile, t = T.alloc_shared((32, count), dtype), T.get_thread_binding()
            source = T.access_ptr(x[t * count // columns, t * count % columns], "r", count)
            T.ptx_cp_async(T.access_ptr(tile[(t + 1) % 32, 0], "w", count), source, count, t % 3 != 0)
            T.ptx_commit_group()
            if waits:
                T.ptx_wait_group(0)
            T.copy(tile, y)

    return main


@pytest.mark.parametrize(
    ("count", "dtype", "columns"),
    [(8, "float16", 32), (1, "float32", 32), (1, "int8", 32), (12, "float32", 24), (8, "float16", 2)],
)
def test_each_thread_copies_a_run(backend, count, dtype, columns):
    x = ints(32, count, dtype=dtype, low=1, high=60)
    expected = np.roll(x * (np.arange(32) % 3 != 0)[:, None].astype(dtype), 1, axis=0)
    y = run(by_threads(count, dtype, columns=columns), x.reshape(-1, columns), poison(32, count, dtype=dtype))
    assert_array_equal(y, expected)


def test_a_threads_run_is_one_instruction():
    assert ptx(by_threads()).count("cp.async.cg.shared.global") == 1


def test_a_missing_wait_is_a_fault(emulate):
    with pytest.raises(pytile.KernelFault, match="while an asynchronous copy"):
        run(by_threads(waits=False), ints(8, 32, dtype="float16"), poison(32, 8, dtype="float16"))


def test_a_tile_in_flight_keeps_its_bytes(backend):
    """Even one that is never waited for, and whose scope has ended."""

    @T.prim_func
    def main(x: T.Tensor((2, 1024), "float32"), y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=64) as block:
            if block == 0:
                unused = T.alloc_shared((1024,), "float32")
                T.async_copy(x[0, :], unused)
            tile = T.alloc_shared((1024,), "float32")
            for i in T.Parallel(1024):
                tile[i] = x[1, i] + 1
            for i in T.Parallel(1024):
                y[i] = tile[1023 - i]

    x = ints(2, 1024)
    assert_array_equal(run(main, x, poison(1024)), x[1, ::-1] + 1)


def test_a_copy_lands_before_its_tile_is_allocated_again(backend):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "float32"), y: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=32):
            for row in range(3):
                tile = T.alloc_shared((64,), "float32")
                T.fill(tile, row)
                T.copy(tile, y[row, :])
                T.async_copy(x[row, :], tile)

    assert_array_equal(run(main, ints(3, 64), poison(3, 64)), np.indices((3, 64))[0])


def test_a_wait_under_the_copys_condition_serves_a_gemm(backend):
    @T.prim_func
    def main(n: T.int32, x: T.Tensor((64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if n > 0:
                T.async_copy(x, tile)
            else:
                T.fill(tile, 1)
            if n > 0:
                T.ptx_wait_group(0)
            T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
            T.copy(total, y)

    x = ints(64, 64, dtype="float16")
    assert_array_equal(run(main, 1, x, poison(64, 64)), x.astype("float32") @ x.T)
    assert_array_equal(run(main, 0, x, poison(64, 64)), np.full((64, 64), 64))


def test_a_pipeline_takes_copies_that_their_iteration_waits_for(backend):
    @T.prim_func
    def main(x: T.Tensor((7, 128), "float32"), y: T.Tensor((7, 128), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((128,), "float32")
            for row in T.Pipelined(7, num_stages=3):
                T.async_copy(x[row, :], tile)
                T.ptx_wait_group(0)
                for i in T.Parallel(128):
                    y[row, i] = tile[127 - i]

    x = ints(7, 128)
    assert_array_equal(run(main, x, poison(7, 128)), x[:, ::-1])
    assert "3 stages" in remarks(pytile.compile(main, arch="sm_80"), "pipeline")


def test_a_copy_by_hand_outlasts_a_pipeline(backend):
    @T.prim_func
    def main(x: T.Tensor((4, 128), "float32"), y: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=32):
            tile, late = T.alloc_shared((128,), "float32"), T.alloc_shared((4, 128), "float32")
            for row in T.Pipelined(4, num_stages=2):
                T.copy(x[row, :], tile)
                T.async_copy(x[3 - row, :], late[row, :])
                T.copy(tile, y[row, :])
            T.ptx_wait_group(0)
            for row, i in T.Parallel(4, 128):
                y[row, i] += late[row, 127 - i]

    x = ints(4, 128)
    assert_array_equal(run(main, x, poison(4, 128)), x + x[::-1, ::-1])


def gathering(waits=True):
    """A producer gathers rows into two stages, and hands each over when its copies land. wgmma reads them."""

    @T.prim_func
    def main(x: T.Tensor((90, 64), "float16"), rows: T.Tensor((3, 64), "int32"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            stages, t = T.alloc_shared((2, 64, 64), "float16"), T.get_thread_binding()
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(0):
                for k in range(3):
                    T.barrier_wait(empty[k % 2], k // 2 + 1)
                    for part in range(4):
                        row, column = part * 16 + t // 8, t % 8 * 8
                        to = T.access_ptr(stages[k % 2, row, column], "w")
                        T.ptx_cp_async(to, T.access_ptr(x[rows[k, row], column]), 8)
                    T.cp_async_barrier_noinc(full[k % 2]) if waits else T.barrier_arrive(full[k % 2])
            with T.ws(1):
                total = T.alloc_fragment((64, 64), "float32")
                for k in range(3):
                    T.barrier_wait(full[k % 2], k // 2)
                    T.gemm(stages[k % 2], stages[k % 2], total, transpose_B=True, clear_accum=k == 0)
                    T.barrier_arrive(empty[k % 2])
                T.copy(total, y)

    return main


def test_an_mbarrier_tracks_a_producers_copies(hopper):
    x, rows = ints(90, 64, dtype="float16"), ints(3, 64, dtype="int32", low=0, high=90)
    tiles = x[rows].astype("float32")
    assert_array_equal(run(gathering(), x, rows, poison(64, 64)), (tiles @ tiles.transpose(0, 2, 1)).sum(0))
    text = ptx(gathering())
    assert "cp.async.mbarrier.arrive.noinc" in text
    assert "cp.async.cg.shared.global" in text


def test_a_plain_arrival_does_not_cover_copies(emulate):
    x, rows = ints(90, 64, dtype="float16"), ints(3, 64, dtype="int32", low=0, high=90)
    with pytest.raises(pytile.KernelFault, match="data race"):
        run(gathering(waits=False), x, rows, poison(64, 64))


def test_copies_land_before_warp_roles_part(hopper):
    @T.prim_func
    def main(x: T.Tensor((2048,), "float32"), y: T.Tensor((2048,), "float32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((2048,), "float32")
            T.async_copy(x, tile)
            with T.ws(1):
                T.ptx_wait_group(0)
                T.copy(tile, y)

    x = ints(2048)
    assert_array_equal(run(main, x, poison(2048)), x)


# ---------------------------------------------------------------------------------- stores


def storing(pending=1, threads=100, columns=64, waiter=None):
    """One stage is written while the other is being stored."""

    @T.prim_func
    def main(x: T.Tensor((80, columns), "float32"), y: T.Tensor((80, columns), "float32")):
        with T.Kernel(1, threads=threads):
            stages = T.alloc_shared((2, 16, columns), "float32")
            for k in range(5):
                if waiter is None or T.get_thread_binding() == waiter:
                    T.tma_store_wait(pending)
                for i, j in T.Parallel(16, columns):
                    stages[k % 2, i, j] = x[k * 16 + i, j] + 1
                T.tma_copy(stages[k % 2], y[k * 16, 0])
            T.tma_store_wait(0, read=False)

    return main


@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"columns": 7}, {"waiter": 0}, {"waiter": 40}])
def test_stores_by_hand(backend, options):
    x = ints(80, options.get("columns", 64))
    assert_array_equal(run(storing(**options), x, poison(*x.shape)), x + 1)


def test_a_store_stays_in_flight_while_the_next_is_made():
    kernel = pytile.compile(storing(), arch="sm_90a")
    source = kernel.get_kernel_source()
    assert "cp.async.bulk.wait_group.read 1" in kernel.get_ptx()
    assert source.count("tma_store_commit") == 1
    assert "tma_store_wait<false>" not in source


def test_only_the_first_thread_can_wait_for_tma():
    assert "tma" in remark_ids(pytile.compile(storing(waiter=0), arch="sm_90a"))
    assert "first thread" in remarks(pytile.compile(storing(waiter=40), arch="sm_90a"), "tma-declined")


def test_a_store_wait_that_leaves_too_much_is_a_fault(emulate):
    with pytest.raises(pytile.KernelFault, match="a TMA store by .* may still be reading"):
        run(storing(pending=2), ints(80, 64), poison(80, 64))


@pytest.mark.parametrize("policy", ["evict_first", "evict_last", "evict_normal"])
def test_eviction_policies(backend, policy):
    @T.prim_func
    def main(x: T.Tensor((16, 64), "float32"), y: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), "float32")
            T.copy(x, tile, eviction_policy=policy)
            T.tma_copy(tile, y, eviction_policy=policy)

    x, text = ints(16, 64), ptx(main)
    assert_array_equal(run(main, x, poison(16, 64)), x)
    assert text.count(".L2::cache_hint") == 2 * (policy != "evict_normal")
    assert (f"L2::{policy}" in text) == (policy != "evict_normal")


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_wait_by_some_threads_covers_those_that_helped_with_their_copy(backend, is_alone):
    @T.prim_func
    def main(x: T.Tensor((16, 128), "int32"), y: T.Tensor((17, 128), "int32")):
        with T.Kernel(1, threads=128):
            t, tile = T.get_thread_binding(), T.alloc_shared((16, 128), "int32")
            if t < 32:
                T.async_copy(x, tile)
            y[16, t] = 0
            if t < 32:
                T.ptx_wait_group(0)
                if not is_alone:
                    y[16, t] = 1
            T.sync_threads()
            T.copy(tile[::-1, ::-1], y[:16, :])

    x = ints(16, 128, dtype="int32")
    assert_array_equal(run(main, x, poison(17, 128, dtype="int32"))[:16], x[::-1, ::-1])
    assert ("copy-synchronous" in fallback_ids(pytile.compile(main))) != (is_alone and target_at_hand().has_cp_async)


@pytest.mark.parametrize(("threads", "takers"), [(128, 32), (40, 40)])
def test_an_mbarrier_covers_the_threads_that_helped_with_a_copy(hopper, threads, takers):
    @T.prim_func
    def main(x: T.Tensor((16, 128), "int32"), y: T.Tensor((16, 128), "int32")):
        with T.Kernel(1, threads=threads):
            tile, full = T.alloc_shared((16, 128), "int32"), T.alloc_barrier(takers)
            if T.get_thread_binding() < takers:
                T.async_copy(x, tile)
                T.cp_async_barrier_noinc(full)
            T.barrier_wait(full, 0)
            T.copy(tile[::-1, ::-1], y)

    x = ints(16, 128, dtype="int32")
    assert_array_equal(run(main, x, poison(16, 128, dtype="int32")), x[::-1, ::-1])


@pytest.mark.parametrize("in_parallel", [True, False])
def test_a_wait_by_some_threads_covers_the_runs_that_others_copy_for_them(backend, in_parallel):
    @T.prim_func
    def main(x: T.Tensor((512,), "int32"), y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=128):
            t, tile = T.get_thread_binding(), T.alloc_shared(512, "int32")
            for i in T.Parallel(128) if in_parallel else [127]:
                T.ptx_cp_async(T.access_ptr(tile[i * 4], "w"), T.access_ptr(x[i * 4], "r"), 4)
            T.ptx_commit_group()
            if 4 <= t < 8:
                T.ptx_wait_group(0)
                y[t - 4] = tile[504 + t]

    x = ints(512, dtype="int32")
    assert_array_equal(run(main, x, poison(4, dtype="int32")), x[-4:])
