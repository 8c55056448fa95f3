"""Tile operations and counted barriers under conditions on the thread's index."""

import numpy as np
import pytest
from inspection import remark_ids
from support import call, ints, poison

import pytile
import pytile.language as T


@pytest.mark.parametrize(("threads", "low", "high"), [(128, 0, 64), (100, 33, 40), (64, 64, 99)])
def test_a_tile_operation_happens_once_if_any_thread_takes_the_branch(backend, threads, low, high):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(2, threads=threads) as row:
            tx, tile = T.get_thread_binding(), T.alloc_shared(150, x.dtype)
            T.copy(x[row, :], tile)
            for _ in range(3):
                if low <= tx < high:
                    for i in T.Parallel(150):
                        tile[i] += 1
                    tile[tx] += x[row, tx]
                else:
                    T.cummax(tile)
            T.copy(tile, y[row, :])

    x = ints(2, 150)
    want, taken = x.copy(), range(low, min(high, threads))
    for _ in range(3):
        want += bool(taken)
        want[:, taken] += x[:, taken]
        want = np.maximum.accumulate(want, 1)
    np.testing.assert_array_equal(call(kernel, x, poison(2, 150)), want)


def test_a_counted_barrier_joins_the_threads_of_its_branch(backend):
    @pytile.kernel
    def kernel(x, y, count: int):
        with T.Kernel(1, threads=128):
            tx, tile, mine = T.get_thread_binding(), T.alloc_shared(64, x.dtype), T.alloc_var(x.dtype)
            T.copy(x, tile)
            if tx < 64:
                for _ in range(3):
                    mine = tile[(tx + 1) % 64]
                    T.sync_threads(3, count)
                    tile[tx] = mine
                    T.sync_threads(3, count)
            T.copy(tile, y)

    x = ints(64)
    np.testing.assert_array_equal(call(kernel, x, poison(64), 64), np.roll(x, -3))


def test_with_mbarriers_the_branches_of_warpgroups_are_roles(hopper):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=384):
            tx, tile = T.get_thread_binding(), T.alloc_shared((8, 64), x.dtype)
            full, empty = T.alloc_barrier(128), T.alloc_barrier(256)
            if tx < 256:  # the waiters come first, so the branches must run side by side
                T.set_max_nreg(200, 1)
                for step in range(3):
                    T.barrier_wait(full, step)
                    for i, j in T.Parallel(8, 64):
                        y[step * 8 + i, j] = 2 * tile[i, j]
                    T.sync_threads(1, 256)
                    T.barrier_arrive(empty)
            elif tx >= 256:
                T.set_max_nreg(40, 0)
                for step in range(3):
                    T.barrier_wait(empty, step + 1)
                    T.tma_copy(x[step * 8, 0], tile, barrier=full)
                    T.barrier_arrive(full)

    x = ints(24, 64)
    np.testing.assert_array_equal(call(kernel, x, poison(24, 64)), 2 * x)


@pytest.mark.parametrize(("low", "high"), [(0, 64), (5, 38)])
def test_a_parallel_loop_that_uses_the_threads_own_values_stays_with_them(backend, low, high):
    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            if low <= tx < high:
                for i, j in T.Parallel(5, 30):
                    y[i, j] = tx

    np.testing.assert_array_equal(call(kernel, poison(5, 30)).ravel(), low + np.arange(150) % (high - low))


def test_without_mbarriers_a_copy_may_stand_between_roles(backend):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared(300, x.dtype)
            for row in range(3):
                T.copy(x[row, :], tile)
                with T.ws(0):
                    T.copy(tile[::-1], y[row, 0, :])
                with T.ws(1):
                    T.copy(tile, y[row, 1, :])

    x = ints(3, 300)
    np.testing.assert_array_equal(call(kernel, x, poison(3, 2, 300)), np.stack([x[:, ::-1], x], 1))


def _two_jobs(second):
    @pytile.kernel
    def kernel(x, y, z):
        with T.Kernel(1, threads=160):
            tx, tile, sums = T.get_thread_binding(), T.alloc_shared(100, x.dtype), T.alloc_fragment(100, x.dtype)
            if tx < 32:
                T.cumsum(x, tile)
            if tx < 32:
                T.copy(tile, sums)
                T.cummax(sums)
                T.copy(sums, y)
            elif tx < 96:
                T.copy({"tile": tile, "y": y, "sums": sums, "x": x}[second][::-1], z)
            else:
                z2 = T.alloc_shared(64, x.dtype)
                z2[tx - 96] = tx

    return kernel


@pytest.mark.parametrize(("second", "overlaps"), [("tile", True), ("x", True), ("y", False), ("sums", False)])
def test_branches_on_the_warp_run_side_by_side_unless_one_needs_the_other(backend, second, overlaps):
    kernel, x, y, z = _two_jobs(second), ints(100), poison(100), poison(100)
    kernel(x, y, z)
    highest = np.maximum.accumulate(x.cumsum())
    np.testing.assert_array_equal(y, highest)
    np.testing.assert_array_equal(z[::-1], {"tile": x.cumsum(), "x": x}.get(second, highest))
    assert ("branch-overlapped" in remark_ids(kernel.compile(x, y, z))) == overlaps


def test_branches_take_turns_in_a_call_whose_tensors_overlap(backend):
    x, z = ints(100), poison(100)
    highest = np.maximum.accumulate(x.cumsum())
    _two_jobs("x")(x, x, z)
    np.testing.assert_array_equal(z[::-1], highest)


def test_an_atomics_result_lasts_through_a_branch_that_the_others_help(backend):
    @pytile.kernel
    def kernel(counts, y):
        with T.Kernel(1, threads=96):
            tx = T.get_thread_binding()
            if tx % 3 == 1:
                old = T.atomic_add(counts[tx], 1, return_prev=True)
                T.cumsum(counts, y)
                y[tx] += old

    counts, taken = ints(96, dtype="int32"), np.arange(96) % 3 == 1
    np.testing.assert_array_equal(
        call(kernel, counts.copy(), poison(96, dtype="int32")), (counts + taken).cumsum() + counts * taken
    )
