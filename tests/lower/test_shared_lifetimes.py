"""Shared tiles that fit only because their lifetimes do not meet, and those that must not share."""

import numpy as np
import pytest
from inspection import remark_ids
from support import ints

import pytile
import pytile.language as T

N = 512  # the elements in use, of a tile of any size


def large():
    """The int32 elements of a tile of which one fits, and two do not."""
    return pytile.device_properties().shared_bytes * 2 // 3 // 4


@pytile.kernel
def in_turn(x, size: int, second_reads: int = N):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=96):
        first, second = T.alloc_shared((size,), x.dtype), T.alloc_shared((size,), x.dtype)
        held = T.alloc_fragment((N,), x.dtype)
        for k in range(len(x)):
            T.copy(x[k, :], first[:N])
            for i in T.Parallel(N):
                held[i] = first[N - 1 - i]
            T.copy(held, second[:N])
            for i in T.Parallel(N):
                y[k, i] = second[(i + 40) % second_reads]
    return y


def test_tiles_take_turns_in_a_loop(backend):
    x = ints(3, N, dtype="int32", high=999)
    assert np.array_equal(in_turn(x, large()), np.roll(x[:, ::-1], -40, 1))
    assert "shared-reuse" in remark_ids(in_turn.compile(x, large()))
    assert "shared-reuse" not in remark_ids(in_turn.compile(x, N))


def test_an_element_that_a_trip_does_not_write_keeps_its_tile_alive():
    with pytest.raises(pytile.CompileError, match="bytes of shared memory"):
        in_turn.compile(ints(3, N, dtype="int32"), large(), N + 1)


def test_a_write_under_a_condition_keeps_its_tile_alive(backend):
    @pytile.kernel
    def sometimes(x, size: int):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=64):
            kept, a, b = (T.alloc_shared((size,), x.dtype) for _ in range(3))
            for k in range(len(x)):
                if k % 2 == 0:
                    T.copy(x[k, :], kept[:N])
                for i in T.Parallel(N):
                    a[i] = kept[N - 1 - i] + k
                T.copy(a[:N], y[k, :])
                T.copy(y[k, :], b[:N])
                for i in T.Parallel(N):
                    y[k, i] = b[N - 1 - i]
        return y

    x = ints(4, N, dtype="int32", high=999)
    assert np.array_equal(sometimes(x, large() * 2 // 3), x[[0, 0, 2, 2]] + np.arange(4)[:, None])


@pytest.mark.parametrize("waits_first", [True, False])
def test_a_copy_that_nothing_reads_still_lands(backend, waits_first):
    """A pipeline by hand fetches one tile too many."""

    @pytile.kernel
    def ahead(x):
        y = T.empty((N,), x.dtype)
        with T.Kernel(1, threads=64):
            stages, last = T.alloc_shared((2, N), x.dtype), T.alloc_shared((2 * N,), x.dtype)
            total = T.alloc_fragment((N,), x.dtype)
            T.clear(total)
            T.async_copy(x[0, :], stages[0, :])
            T.ptx_commit_group()
            for k in range(len(x) - 1):
                T.async_copy(x[k + 1, :], stages[(k + 1) % 2, :])
                T.ptx_commit_group()
                T.ptx_wait_group(1)
                for i in T.Parallel(N):
                    total[i] += stages[k % 2, i]
            if waits_first:
                T.ptx_wait_group(0)
            T.copy(total, last[:N])
            T.copy(total, last[N:])
            for i in T.Parallel(N):
                y[i] = last[N - 1 - i] + last[2 * N - 1 - i]
        return y

    x = ints(4, N, dtype="int32", high=999)
    assert np.array_equal(ahead(x), 2 * x[:3].sum(0)[::-1])


@pytest.mark.parametrize("spare", [256, 2048])
def test_the_compilers_own_tiles_take_what_is_left(backend, spare):
    @pytile.kernel
    def turned(x, size: int):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=128):
            filler = T.alloc_shared((size,), "int8")
            a, b = T.alloc_fragment(x.shape, x.dtype), T.alloc_fragment(x.shape, x.dtype)
            filler[size - 1] = 5
            T.copy(x, a)
            T.copy(x, b)
            for i, j in T.Parallel(*x.shape):
                b[i, j] -= 2 * a[j, 31 - i]
            for i, j in T.Parallel(*x.shape):
                y[i, j] = b[i, j] + filler[size - 1]
        return y

    x = ints(32, 32, dtype="int32", high=999)
    assert np.array_equal(turned(x, pytile.device_properties().shared_bytes - spare), x - 2 * x.T[::-1] + 5)


def test_a_wish_for_more_blocks_makes_tiles_share(backend):
    @pytile.kernel
    def twice(x, blocks: int):
        with T.Kernel(1, threads=64):
            T.annotate_min_blocks_per_sm(blocks)
            tiles = [T.alloc_shared((large() // 2,), x.dtype) for _ in range(2)]
            for k in range(len(x)):
                for step, tile in enumerate(tiles):
                    T.copy(x[k, :], tile[:N])
                    for i in T.Parallel(N):
                        x[k, i] = tile[N - 1 - i] + step

    x = ints(2, N, dtype="int32", high=999)
    assert ["shared-reuse" in remark_ids(twice.compile(x, blocks)) for blocks in (1, 2)] == [False, True]
    twice(y := x.copy(), 2)
    assert np.array_equal(y, x + 1)
