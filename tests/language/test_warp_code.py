"""Code written for warps and threads: warp barriers, active lanes, returns and jumps."""

import numpy as np
import pytest
from support import ints, poison, run

import pytile
import pytile.language as T


def bits(flags):
    return sum(int(flag) << lane for lane, flag in enumerate(flags))


def warp_of(t, threads):
    return np.arange(t // 32 * 32, min(t // 32 * 32 + 32, threads))


@pytest.mark.parametrize("threads", [32, 40, 96])
def test_lanes_exchange_through_shared_memory(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((threads,), "int32"), y: T.Tensor((2, threads), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(threads, "int32")
            T.clear(y)
            tile[t] = x[t]
            T.sync_warp()
            y[0, t] = tile[t ^ 7]
            if t % 32 < 4:
                T.sync_warp(0xF)
                y[1, t] = tile[t ^ 1]

    x, t = ints(threads, dtype="int32"), np.arange(threads)
    expected = [x[t ^ 7], np.where(t % 32 < 4, x[t ^ 1], 0)]
    assert np.array_equal(run(main, x, poison(2, threads, dtype="int32")), expected)


@pytest.mark.parametrize("threads", [7, 64, 77])
def test_active_lanes_follow_branches_and_loops(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((threads,), "int32"), y: T.Tensor((8, threads), "int64")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            if x[t] > 2:
                y[0, t] = T.activemask()
            else:
                y[0, t] = T.activemask()
            for k in range(x[t]):
                if (t + k) % 5 == 0:
                    continue
                if t % 7 == k:
                    break
                y[1 + k, t] = T.activemask()
            y[7, t] = T.activemask()

    x, expected = ints(threads, dtype="int32", low=0, high=7), poison(8, threads, dtype="int64")
    for t in range(threads):
        lanes = warp_of(t, threads)
        expected[0, t], expected[7, t] = bits((x[lanes] > 2) == (x[t] > 2)), bits(lanes >= 0)
        staying = lanes >= 0
        for k in range(6):
            going = staying & (k < x[lanes]) & ((lanes + k) % 5 != 0)
            staying &= ~(going & (lanes % 7 == k))
            if (going & staying)[t % 32]:
                expected[1 + k, t] = bits(going & staying)
    assert np.array_equal(run(main, x, poison(8, threads, dtype="int64")), expected)


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
def test_matches_compare_bits(backend, dtype):
    @T.prim_func
    def main(x: T.Tensor((50,), dtype), y: T.Tensor((50,), "uint32")):
        with T.Kernel(1, threads=50):
            t = T.get_thread_binding()
            y[t] = T.match_any_sync(x[t])

    x = (ints(50, dtype="int64", low=0, high=3) << 33 * (dtype == "int64")).astype(dtype)
    assert run(main, x, poison(50, dtype="uint32")).tolist() == [bits(x[warp_of(t, 50)] == x[t]) for t in range(50)]


@T.macro
def leave_unless(condition):
    if not condition:
        T.thread_return()


@pytest.mark.parametrize("threads", [20, 96, 100])
def test_returned_threads_hold_up_no_barrier_or_vote(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((threads,), "int32"), y: T.Tensor((4, threads), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(threads, "int32")
            T.clear(tile)
            leave_unless(x[t] > 0)
            y[0, t] = T.popcount(T.ballot(True))
            for _ in range(2):
                tile[t] += x[t]
                T.sync_warp()
                T.sync_threads()
            y[1, t] = tile[threads - 1 - t]
            y[2, t] = T.syncthreads_count(x[t] > 1)
            k = T.alloc_var("int32")
            while True:
                k += 1
                leave_unless(k < x[t])
                y[3, t] = T.syncthreads_count(True)

    x, expected = ints(threads, dtype="int32"), poison(4, threads, dtype="int32")
    x[32:64] = 0
    for t in np.flatnonzero(x > 0):
        expected[:3, t] = (x[warp_of(t, threads)] > 0).sum(), 2 * max(x[::-1][t], 0), (x > 1).sum()
        if x[t] > 1:
            expected[3, t] = (x >= x[t]).sum()
    assert np.array_equal(run(main, x, poison(4, threads, dtype="int32")), expected)


def test_a_return_that_all_take_drops_the_rest(backend):
    def finish():
        T.thread_return()

    @T.prim_func
    def main(y: T.Tensor((3, 8), "int32")):
        with T.Kernel(3) as row:
            leave_unless(row != 1)
            T.fill(y[row, :], row)
            finish()
            T.fill(y[row, :], 9)

    assert run(main, poison(3, 8, dtype="int32"))[:, 5].tolist() == [0, 77, 2]


def test_a_warp_role_returns(backend):
    @T.prim_func
    def main(y: T.Tensor((2, 8), "int32")):
        with T.Kernel(2, threads=256) as row:
            with T.ws(0):
                leave_unless(row == 0)
            with T.ws(1):
                T.fill(y[row, 4:], 2)
            with T.ws(0):
                T.fill(y[row, :4], 1)

    assert run(main, poison(2, 8, dtype="int32"))[:, ::4].tolist() == [[1, 2], [77, 2]]


def test_loop_break_leaves_the_run_time_loop_of_its_caller(backend):
    @T.macro
    def stop_at(condition):
        for each in (False, condition):
            if each:
                T.loop_break()

    @T.prim_func
    def main(y: T.Tensor((9,), "int32")):
        with T.Kernel(1, threads=9):
            t, total = T.get_thread_binding(), T.alloc_var("int32")
            for k in range(100):
                stop_at(k == t)
                total += k
            while True:
                total += 100
                T.loop_break()
                total += 1000
            y[t] = total

    assert run(main, poison(9, dtype="int32")).tolist() == [sum(range(t)) + 100 for t in range(9)]


@pytest.mark.parametrize(
    ("jump", "in_parallel", "message"),
    [
        (T.loop_break, False, "inside a run-time loop"),
        (T.loop_break, True, "have no order"),
        (T.thread_return, True, "cannot leave a T.Parallel"),
        (T.sync_warp, True, "done by threads"),
    ],
)
def test_misplaced_calls_are_refused(jump, in_parallel, message):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(1):
            for _ in T.Parallel(4) if in_parallel else [0]:
                jump()

    with pytest.raises(pytile.CompileError, match=message) as caught:
        kernel(ints(4))
    assert "jump()" in caught.value.loc.text


def test_finding_set_bits(backend):
    @T.prim_func
    def main(x: T.Tensor((40,), "uint32"), y: T.Tensor((40, 11), "int64")):
        with T.Kernel(1, threads=40):
            t = T.get_thread_binding()
            y[t, 9], y[t, 10] = T.ffs(x[t]), T.ffs(T.int64(x[t]) << 20)
            for k in range(9):
                y[t, k] = T.fns(x[t], t % 32, k - 4)

    def nth(mask, base, offset):
        places = range(base, 32) if offset > 0 else range(base, -1, -1) if offset else [base]
        return [*(place for place in places if mask >> place & 1), *[2**32 - 1] * 4][max(abs(offset) - 1, 0)]

    x = ints(40, dtype="uint32", low=0, high=2**32)
    x[:3] = 0, 2**31, 2**32 - 1
    for t, (mask, row) in enumerate(zip(x.tolist(), run(main, x, poison(40, 11, dtype="int64")).tolist())):
        lowest = mask & -mask
        assert row == [*(nth(mask, t % 32, k) for k in range(-4, 5)), lowest.bit_length(), (lowest << 20).bit_length()]


def test_a_warp_size_below_32_changes_nothing(backend):
    @T.prim_func
    def main(y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            y[t] = T.tvm_warp_shuffle(0xFF, t * 10, t ^ 3, 8, 8)

    assert np.array_equal(run(main, poison(8, dtype="int32")), (np.arange(8) ^ 3) * 10)


def test_returned_lanes_that_wait_for_their_cluster_hold_up_no_vote(hopper):
    @T.prim_func
    def main(x: T.Tensor((64,), "int32"), y: T.Tensor((2, 64), "int32")):
        with T.Kernel(2, threads=64, cluster_dims=2) as block:
            t, own, heard = T.get_thread_binding(), T.alloc_shared(64, "int32"), T.alloc_shared(64, "int32")
            T.copy(x, own)
            T.copy_cluster(own, heard, dst_block=1 - block)
            T.cluster_sync()
            leave_unless(heard[t] > 0)
            y[block, t] = T.popcount(T.ballot(True))

    x = ints(64, dtype="int32")
    expected = np.where(x > 0, (x > 0).reshape(2, 32).sum(1).repeat(32), 77)
    assert np.array_equal(run(main, x, poison(2, 64, dtype="int32")), [expected] * 2)
