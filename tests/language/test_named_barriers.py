"""Barriers among some of a block's warps: `T.sync_threads(id, count)` and `T.named_barrier_arrive`."""

import numpy as np
import pytest
from support import ints, poison, run

import pytile
import pytile.language as T


@pytest.mark.parametrize(("makers", "threads"), [(32, 64), (96, 160), (128, 384)])
def test_a_producer_and_a_consumer_take_turns_at_two_stages(backend, makers, threads):
    @T.prim_func
    def main(x: T.Tensor((5, 70), "int32"), y: T.Tensor((5, 70), "int32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_shared((2, 70), "int32")
            if T.get_thread_binding() < makers:
                for k in range(5):
                    if k >= 2:
                        T.sync_threads(100 + k % 2, threads)
                    T.copy(x[k, :], tile[k % 2, :])
                    T.named_barrier_arrive(7 + k % 2, threads)
            else:
                for k in range(5):
                    T.sync_threads(7 + k % 2, threads)
                    T.cumsum(tile[k % 2, :], y[k, :])
                    if k < 3:
                        T.named_barrier_arrive(100 + k % 2, threads)

    x = ints(5, 70, dtype="int32")
    assert np.array_equal(run(main, x, poison(5, 70, dtype="int32")), x.cumsum(1))


@pytest.mark.parametrize("threads", [128, 150])
def test_warps_that_are_no_neighbours_meet(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((128,), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(128, "int32")
            if t // 32 == 1 or t // 32 == 3:
                T.sync_threads(0, 128)
                y[t] = tile[t - 32]
            elif t < 128:
                tile[t] = x[t]
                T.named_barrier_arrive(0, 128)

    x, t = ints(128, dtype="int32"), np.arange(128)
    assert np.array_equal(run(main, x, poison(128, dtype="int32")), np.where(t & 32, x[t - 32], 77))


@pytest.mark.parametrize("is_bounded", [True, False])
def test_each_pair_of_warps_has_a_barrier_and_a_pace_of_its_own(backend, is_bounded):
    @T.prim_func
    def main(first: T.int32, x: T.Tensor((192,), "int32")):
        with T.Kernel(1, threads=192):
            t = T.get_thread_binding()
            name = t // 64 + (1 if is_bounded else first)
            for _ in range(t // 64 + 1):
                other = x[t ^ 33]
                T.sync_threads(name, 64)
                x[t] = other + 1
                T.sync_threads(name, 64)

    x, t = ints(192, dtype="int32"), np.arange(192)
    assert np.array_equal(run(main, 4, x), np.where(t // 64 == 1, x, x[t ^ 33]) + t // 64 + 1)


def handing_over(arrival):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(1, threads=96):
            t = T.get_thread_binding()
            if t < 32:
                arrival(x, t)
            elif t < 64:
                T.sync_threads(1, 64)
                x[t] = x[t - 32]

    kernel(ints(64))


@T.macro
def too_early(x, t):
    T.named_barrier_arrive(1, 64)
    x[t] = 9


@T.macro
def by_one_lane(x, t):
    if x[t] == x[0]:
        T.named_barrier_arrive(1, 64)


@pytest.mark.parametrize(
    ("name", "arrival", "message"),
    [
        ("emulate", too_early, "data race"),
        ("emulate", lambda x, t: T.named_barrier_arrive(2, 64), "deadlock(.|\n)*32 of 64 threads"),
        ("interpret", lambda x, t: T.named_barrier_arrive(2, 64), "deadlock.*32 of its 64 threads"),
        ("emulate", lambda x, t: T.named_barrier_arrive(1, 96), "barrier misuse"),
        ("interpret", lambda x, t: T.named_barrier_arrive(1, 96), "barrier misuse"),
        ("emulate", lambda x, t: T.named_barrier_arrive(1 + t % 2, 64), "different barriers"),
        ("interpret", lambda x, t: T.named_barrier_arrive(1 + t % 2, 64), "different barriers"),
        ("interpret", by_one_lane, "part of a warp"),
    ],
)
def test_mistakes_are_faults(cxx, monkeypatch, name, arrival, message):
    monkeypatch.setenv("PYTILE_BACKEND", name)
    with pytest.raises(pytile.KernelFault, match=message):
        handing_over(arrival)


@pytest.mark.parametrize(
    ("arrival", "message"),
    [
        (lambda x, t: T.named_barrier_arrive(1, 48), "whole warps"),
        (lambda x, t: T.named_barrier_arrive(1, 128), "1 to 96 threads"),
        (lambda x, t: [T.named_barrier_arrive(name, 64) for name in range(16)], "15 named barriers"),
    ],
)
def test_what_the_hardware_lacks_is_refused(arrival, message):
    with pytest.raises(pytile.CompileError, match=message):
        handing_over(arrival)


def test_branches_on_data_cannot_wait_for_each_other():
    @pytile.kernel
    def kernel(x):
        with T.Kernel(1, threads=64):
            if x[T.get_thread_binding() // 32] > 0:
                T.sync_threads(1, 64)
            else:
                T.named_barrier_arrive(1, 64)

    with pytest.raises(pytile.CompileError, match="side by side"):
        kernel(ints(2))


@pytest.mark.parametrize(("threads", "returns"), [(112, False), (128, True), (100, True)])
def test_spare_lanes_and_those_that_have_returned_do_not_hold_up_their_warp(backend, threads, returns):
    @T.prim_func
    def main(x: T.Tensor((128,), "int32"), y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(128, "int32")
            T.clear(tile)
            for _ in range(2):
                if returns and t % 32 > 0 and x[t] < 0:
                    T.thread_return()
                tile[t] += x[t]
                T.sync_threads(1 + t // 64, 64)
                y[t] = tile[t ^ 33]

    x, t = ints(128, dtype="int32"), np.arange(128)
    stays = (t < threads) & ~(returns & (t % 32 > 0) & (x < 0))
    assert np.array_equal(run(main, x, poison(128, dtype="int32")), np.where(stays, (2 * x * stays)[t ^ 33], 77))


def test_two_loops_with_a_pace_for_each_pair_of_warps_share_a_barrier(backend):
    @T.prim_func
    def main(x: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            for step in (1, 10):
                for _ in range(t // 64 + 1):
                    x[t] += step
                    T.sync_threads(1 + t // 64, 64)

    x = ints(128, dtype="int32")
    assert np.array_equal(run(main, x), x + 11 * (np.arange(128) // 64 + 1))


@pytest.mark.parametrize("last", [1, 15])
def test_run_time_ids_beside_a_pipeline_that_may_get_a_producer(hopper, last):
    @T.prim_func
    def main(a: T.Tensor((64, 128), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(a[0, k * 64], tile)
                T.gemm(tile, tile, acc, transpose_B=True)
            T.copy(acc, y)
            for turn in range(last):
                T.sync_threads(1 + turn, 128)
            T.sync_threads(1 + T.get_thread_binding() // 64, 64)

    a = ints(64, 128, dtype="float16")
    np.testing.assert_array_equal(run(main, a, poison(64, 64)), a.astype("float32") @ a.T)
