"""Votes, warp reductions, vector atomics, and the other spellings of indices, buffers and shifts."""

import numpy as np
import pytest
from support import call, ints, poison, run
from tracing import assert_refused, device

import pytile
import pytile.language as T


@pytest.mark.parametrize("threads", [5, 64, 77])
def test_votes_and_warp_reductions(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((threads,), "int8"), y: T.Tensor((15, threads), "int64")):
        with T.Kernel(1, threads=threads):
            t = T.thread_binding(threads, "threadIdx.x")
            v = x[t]
            results = [
                *(T.any_sync(v > 3), T.all_sync(v > -4), T.ballot_sync(v & 1), T.activemask()),
                *(T.match_any_sync(v), T.match_all_sync(T.int8(t // 40))),
                *(T.warp_reduce_sum(T.int32(v)), T.warp_reduce_max(v), T.warp_reduce_min(T.float16(v))),
                *(T.warp_reduce_bitand(v | 3), T.warp_reduce_bitor(v & 6)),
                *(T.syncthreads_count(v > 0), T.syncthreads_and(v > -5), T.syncthreads_or(v > 4)),
                T.tvm_warp_shuffle(T.tvm_warp_activemask(), v, 2, 32, 32),
            ]
            for row, result in enumerate(results):
                y[row, t] = result

    def bits(flags):
        return sum(int(flag) << lane for lane, flag in enumerate(flags))

    def expected(t):
        lanes = np.arange(t // 32 * 32, min(t // 32 * 32 + 32, threads))
        warp, all_lanes = x[lanes], bits(lanes >= 0)
        return [
            *((warp > 3).any(), (warp > -4).all(), bits(warp & 1), all_lanes),
            *(bits(warp == x[t]), all_lanes * (len(set(lanes // 40)) == 1)),
            *(warp.sum(), warp.max(), warp.min(), np.bitwise_and.reduce(warp | 3), np.bitwise_or.reduce(warp & 6)),
            *((x > 0).sum(), 1, 0, warp[2]),
        ]

    x = ints(threads, dtype="int8")
    assert run(main, x, poison(15, threads, dtype="int64")).T.tolist() == list(map(expected, range(threads)))


def test_a_vote_of_the_block_can_end_a_loop_with_tile_operations(backend):
    @T.prim_func
    def main(x: T.Tensor((70,), "int32")):
        with T.Kernel(1, threads=70):
            t = T.get_thread_binding()
            while T.syncthreads_or(x[t] > 9):
                for i in T.Parallel(70):
                    x[i] = T.shift_right(x[i], 1)

    x = np.arange(70, dtype="int32")
    assert np.array_equal(run(main, x), x >> 3)


def test_other_spellings(backend):
    @T.macro
    def put(source: T.LocalBuffer([1], "int32"), tile: T.SharedBuffer[(2, 32), T.int32], row, lane):
        up, down = (shuffle(-1, source[0], 1, 32, 32) for shuffle in (T.tvm_warp_shuffle_up, T.tvm_warp_shuffle_down))
        tile[row, lane] = T.shift_left(up + down, 8) + T.tvm_warp_shuffle_xor(-1, source[0], 1, 32, 32)

    @T.prim_func
    def main(x: T.Buffer((2, 32), "int32", strides=(1, 2)), y: T.Buffer((3, 2, 32), "int32")):
        scratch = T.alloc_buffer((3, 2, 32), "int32")
        with T.Kernel(3, threads=(32, 2)):
            T.disable_warp_group_reg_alloc()
            T.no_set_max_nreg()
            own, tile = T.alloc_buffer(1, "int32", scope="local"), T.alloc_buffer((2, 32), "int32", scope="shared.dyn")
            row, block = T.thread_binding(0, 2, thread="threadIdx.y"), T.thread_binding(3, thread="blockIdx.x")
            T.assume(row < 2)
            for lane in T.thread_binding(32, thread="threadIdx.x"):
                own[0] = x[row, lane] + block
                put(own, tile, row, lane)
            T.copy(tile, scratch[block, :, :])
        with T.Kernel(1):
            T.copy(scratch, y)

    x, y, lane = ints(32, 2, dtype="int32").T, poison(3, 2, 32, dtype="int32"), np.arange(32)
    pytile.compile(main)(x, y)
    own = x + np.arange(3)[:, None, None]
    assert np.array_equal(
        y, (own[..., np.maximum(lane - 1, 0)] + own[..., np.minimum(lane + 1, 31)]) * 256 + own[..., lane ^ 1]
    )


def test_a_bindings_run_time_extent_must_be_the_launchs(backend):
    @pytile.kernel
    def kernel(y, n: T.int32):
        with T.Kernel(1, threads=8):
            for i in T.thread_binding(0, n, thread="threadIdx.x"):
                y[i] = i

    assert call(kernel, poison(8), 8).tolist() == list(range(8))
    with pytest.raises(pytile.KernelFault, match="runs from 0 to 8"):
        kernel(poison(8), 4)


@pytest.mark.parametrize("dtype, count", [("float16", 2), ("float32", 4), ("int32", 4)])
def test_vector_atomics(backend, dtype, count):
    add = T.atomic_addx2 if count == 2 else T.atomic_addx4

    @T.prim_func
    def main(x: T.Tensor((3, 62), dtype), old: T.Tensor((62,), dtype), y: T.Tensor((62,), dtype)):
        with T.Kernel(1, threads=32):
            i = T.get_thread_binding() * count
            T.copy(add(y[i : i + count], x[0, i : i + count], return_prev=True), old[i])
        with T.Kernel(2) as block:
            for k in T.Parallel(32):
                add(y[k * count], x[block + 1, k * count])

    x, old, y = ints(3, 62, dtype=dtype), poison(62, dtype=dtype), ints(62, dtype=dtype)
    before = y.copy()
    pytile.compile(main)(x, old, y)
    assert np.array_equal(old, before) and np.array_equal(y, before + x.sum(0))
    source = pytile.compile(main, arch="sm_90a").get_kernel_source()
    assert ("pt::accumulate" in source) == (dtype != "int32")


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.thread_binding(0, 4, thread='threadIdx.x')", "runs from 0 to 8"),
        ("T.thread_binding(1, 8, thread='threadIdx.x')", "runs from 0 to 8"),
        ("T.thread_binding(1, thread='blockIdx.y')", "thread must be one of"),
        ("T.alloc_buffer(4, 'int8', scope='texture')", "scope must be one of"),
        ("T.alloc_buffer(4, 'int8')", "top level"),
        ("T.assume(len(x) == 9)", "is false"),
        ("T.atomic_addx4(x[0:2], y[0:2])", "takes 4 elements"),
        ("T.atomic_addx2(T.alloc_local(2, 'int32'), y[0])", "global or shared"),
        ("T.tvm_warp_shuffle(-1, t, 0, 32, 64)", "32 lanes"),
        ("T.warp_reduce_bitor(m[0, 0])", "float32"),
        ("for i in T.Parallel(8):\n    T.syncthreads_or(x[i])", "whole block"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)


def test_a_vote_of_the_block_needs_no_automatic_barriers(backend):
    @pytile.kernel(pass_configs={"tl.disable_thread_storage_sync": True})
    def kernel(y):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            for turn in range(3):
                y[turn, tx] = T.syncthreads_count(tx < 20 * turn)

    assert (call(kernel, poison(3, 64)).T == [0, 20, 40]).all()
