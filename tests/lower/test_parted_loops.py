"""A loop that threads leave at different times gets the barriers that it needs, and no others."""

import numpy as np
import pytest
from inspection import barriers, fallback_ids, remarks
from numpy.testing import assert_array_equal
from support import ints, run

import pytile
import pytile.language as T


def mirrored(x, active):
    """Each round, the threads that are active take the mirror element plus 1."""
    for mask in active:
        x = np.where(mask, x[::-1] + 1, x)
    return x


@T.macro
def by_bounds(trips, t, step):
    for _ in range(trips):
        step()


@T.macro
def by_descending_bounds(trips, t, step):
    for _ in range(t + 3 * trips, t, -3):
        step()


@T.macro
def by_while(trips, t, step):
    left = T.alloc_var("int32", trips)
    while left > 0:
        step()
        left -= 1


@T.macro
def by_break(trips, t, step):
    for trip in range(100):
        if trip >= trips:
            break
        step()


@T.macro
def by_continue(trips, t, step):
    for trip in range(5):
        if trip >= trips:
            continue
        step()


@T.macro
def in_a_branch(trips, t, step):
    if trips > 0:
        by_while(trips, t, step)


@T.macro
def nested(trips, t, step):
    for outer in range(T.ceildiv(trips, 2)):
        for _ in range(T.min(trips - 2 * outer, 2)):
            step()


@T.macro
def with_own_barrier(trips, t, step):
    for _ in range(trips):
        step()
        T.sync_threads()


LOOPS = [by_bounds, by_descending_bounds, by_while, by_break, by_continue, in_a_branch, nested]


@pytest.mark.parametrize(
    ("loop", "threads", "shared"),
    [*((loop, 64, True) for loop in (*LOOPS, with_own_barrier)), (by_bounds, 97, True), (by_while, 64, False)],
)
def test_threads_exchange_within_it(backend, loop, threads, shared):
    @T.prim_func
    def main(trips: T.Tensor((threads,), "int32"), y: T.Tensor((threads,), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared((threads,), "int32")
            place = tile if shared else y
            T.copy(y, tile)

            def step():
                place[t] = place[threads - 1 - t] + 1

            loop(trips[t], t, step)
            if shared:
                T.copy(tile, y)

    trips, x = ints(threads, dtype="int32", low=0), np.arange(threads, dtype="int32") * 10
    assert_array_equal(run(main, trips, x), mirrored(x, [trips > trip for trip in range(5)]))


def test_a_role_keeps_its_own_threads_together(hopper):
    @T.prim_func
    def main(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((128,), "int32")
            with T.ws(1):
                t = T.get_thread_binding() - 128
                T.copy(y, tile)
                for _ in range(t % 3):
                    tile[t] = tile[127 - t] + 1
                T.copy(tile, y)

    x = np.arange(128, dtype="int32")
    assert_array_equal(run(main, x), mirrored(x, [x % 3 > trip for trip in range(2)]))


@T.macro
def strided(y, n, t, bx):
    for i in range(bx * 128 + t, n, 4 * 128):
        y[i] += 1


@T.macro
def strided_while(y, n, t, bx):
    i = T.alloc_var("int32", t)
    while i < n:
        y[i] += 1
        i += 128


@T.macro
def in_chunks(y, n, t, bx):
    for i in range(t * 16, T.min(t * 16 + 16, n)):
        y[i] += y[t * 16]


@T.macro
def own_element(y, n, t, bx):
    for _ in range(y[t]):
        y[t] += n


@T.macro
def one_thread(y, n, t, bx):
    if t == 5:
        while y[0] < n:
            y[y[0]] += 1


@T.macro
def atomics_alone(y, n, t, bx):
    for i in range(t):
        T.atomic_add(y[i], 1)


@T.macro
def a_flag(y, n, t, bx):
    for i in range(t):
        if i == n:
            y[0] = 1


@T.macro
def overlapping_strides(y, n, t, bx):
    for i in range(t, n, 64):
        y[i] += 1


@pytest.mark.parametrize(
    "loop", [strided, strided_while, in_chunks, own_element, one_thread, atomics_alone, a_flag, overlapping_strides]
)
def test_it_stays_as_it_is_unless_threads_may_meet(loop):
    @T.prim_func
    def main(y: T.Tensor((4096,), "int32"), n: T.int32):
        with T.Kernel(4, threads=128) as bx:
            loop(y, n, T.get_thread_binding(), bx)

    kernel, meets = pytile.compile(main, arch="sm_80"), loop is overlapping_strides
    assert bool(barriers(kernel)) == meets
    assert ("lockstep" in fallback_ids(kernel)) == ("`y`" in remarks(kernel, "lockstep")) == meets
