"""Tile operations and counted barriers under conditions on the thread's index."""

import numpy as np
import pytest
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
