"""Threads fence their use of a shared tile before TMA overwrites it, which the emulator checks, and only then."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T

TRIPS = 5
TALL, TILE = T.Tensor((TRIPS * 64, 64), "float32"), T.Tensor((64, 64), "float32")


def fences(program, arch="sm_90a"):
    return pytile.compile(program, arch=arch).get_kernel_source().count("pt::fence_proxy_async()")


def check_sum_of_tiles(program):
    x = ints(TRIPS * 64, 64)
    assert_array_equal(run(program, x, poison(64, 64)), x.reshape(TRIPS, 64, 64).sum(0))


@pytest.mark.parametrize("release", ["every thread", "after a fence by hand", "one thread, after a barrier"])
def test_a_pipeline_by_hand(hopper, release):
    @T.prim_func
    def main(x: TALL, y: TILE):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((64, 64), "float32")
            full, empty = T.alloc_barrier(128), T.alloc_barrier(1 if "one" in release else 128)
            with T.ws(0):
                for step in range(TRIPS):
                    T.barrier_wait(empty, step + 1)
                    T.tma_copy(x[step * 64, 0], tile, barrier=full)
                    T.barrier_arrive(full)
            with T.ws(1):
                total = T.alloc_fragment((64, 64), "float32")
                T.clear(total)
                for step in range(TRIPS):
                    T.barrier_wait(full, step)
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += tile[i, j]
                    if "hand" in release:
                        T.fence_proxy_async()
                    if "one" in release:
                        T.sync_threads()
                    if "one" not in release or T.get_thread_binding() == 128:
                        T.barrier_arrive(empty)
                T.copy(total, y)

    check_sum_of_tiles(main)
    assert fences(main) == 1


@pytest.mark.parametrize("jump", ["none", "continue"])
def test_a_plain_loop_fences_once_a_trip(hopper, jump):
    @T.prim_func
    def main(x: TALL, y: TILE):
        with T.Kernel(1):
            tile, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in range(TRIPS):
                T.copy(x[step * 64, 0], tile, prefer_instruction="tma")
                for part in range(4):
                    for i, j in T.Parallel(64, 64):
                        total[i, j] += tile[i, j] / 4
                    T.sync_threads()
                if jump == "continue" and step % 2:
                    continue
                T.sync_threads()
            T.copy(total, y)

    check_sum_of_tiles(main)
    assert fences(main) == 1


def test_a_tile_that_takes_over_the_bytes_of_one_that_was_read(hopper):
    @T.prim_func
    def main(x: TALL, y: TILE):
        with T.Kernel(1):
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in tuple(range(TRIPS)):
                tile = T.alloc_shared((64, 64), "float32")
                T.copy(x[step * 64, 0], tile, prefer_instruction="tma")
                for i, j in T.Parallel(64, 64):
                    total[i, j] += tile[i, j]
            T.copy(total, y)

    check_sum_of_tiles(main)
    assert fences(main) >= TRIPS - 1


@pytest.mark.parametrize("threads_read", [False, True])
def test_the_compilers_own_pipeline(hopper, threads_read):
    @T.prim_func
    def main(a: T.Tensor((64, TRIPS * 64), "float16"), b: T.Tensor((TRIPS * 64, 64), "float16"), c: TILE):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            held, total = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(TRIPS, num_stages=2):
                T.copy(a[0, step * 64], left)
                T.copy(b[step * 64, 0], right)
                if threads_read:
                    T.copy(left, held)
                T.gemm(held if threads_read else left, right, total)
            T.copy(total, c)

    a, b = ints(64, TRIPS * 64, dtype="float16"), ints(TRIPS * 64, 64, dtype="float16")
    assert_array_equal(run(main, a, b, poison(64, 64)), a.astype("float32") @ b.astype("float32"))
    assert fences(main) == threads_read


def test_a_tile_that_is_loaded_once_needs_none():
    @T.prim_func
    def main(x: TILE, y: TILE):
        with T.Kernel(1):
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(x, tile, prefer_instruction="tma")
            for i, j in T.Parallel(64, 64):
                y[i, j] = tile[63 - i, j]
            T.sync_threads()

    assert fences(main) == 0


@pytest.mark.parametrize(("arch", "count"), [("sm_80", 0), ("sm_90a", 1), ("sm_120", 1)])
def test_a_fence_by_hand_is_made_where_there_is_an_async_proxy(arch, count):
    @T.prim_func
    def main(y: TILE):
        with T.Kernel(1):
            T.fence_proxy_async()
            T.clear(y)

    assert pytile.compile(main, arch=arch).get_ptx().count("fence.proxy.async") == count


@pytest.mark.parametrize("arch", ["sm_120", "sm_121a"])
def test_consumer_blackwell_loads_without_calling_the_driver(arch, cxx, monkeypatch):
    @T.prim_func
    def main(x: TILE, y: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(2, cluster_dims=2) as block:
            tile, landed = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
            T.tma_copy(x, tile, barrier=landed, multicast=True)
            T.barrier_arrive(landed)
            T.barrier_wait(landed, 0)
            T.copy(tile, y[block, :, :])

    kernel = pytile.compile(main, arch=arch)
    assert set(re.findall(r"cp\.async\.bulk\.tensor\.\dd\.(shared::\w+)", kernel.get_ptx())) == {"shared::cta"}
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    x = ints(64, 64)
    assert_array_equal(run(main, x, poison(2, 64, 64), arch=arch), np.stack([x, x]))
