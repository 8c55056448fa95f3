"""Warp roles of any whole warps, one inside another, and the work that stands between them."""

import numpy as np
import pytest
from inspection import remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, run

import pytile
import pytile.language as T

ROUNDS = np.array([3], "int32")


@T.prim_func
def three_producers(
    rounds: T.Tensor((1,), "int32"),
    a: T.Tensor((192, 64), "float16"),
    b: T.Tensor((192, 64), "float16"),
    y: T.Tensor((3, 64, 64), "float32"),
):
    with T.Kernel(1, threads=512):
        tx, count = T.get_thread_binding(), T.alloc_var("int32", rounds[0])
        left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        out, total = T.alloc_shared((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
        full, empty, made, stored = (T.alloc_barrier(count) for count in (64, 128, 128, 32))
        if tx < 128:
            T.set_max_nreg(200, 1)
            for k in range(count):
                T.barrier_wait(full, k)
                T.gemm(left, right, total, clear_accum=True)
                T.barrier_arrive(empty)
                T.barrier_wait(stored, k + 1)
                T.copy(total, out)
                T.barrier_arrive(made)
        elif tx >= 384:
            T.set_max_nreg(40, 0)
            if tx < 416:
                for k in range(count):
                    T.barrier_wait(empty, k + 1)
                    T.tma_copy(a[k * 64, 0], left, barrier=full)
                    T.barrier_arrive(full)
            elif tx < 448:
                for k in range(count):
                    T.barrier_wait(empty, k + 1)
                    for i, j in T.Parallel(64, 64):
                        right[i, j] = b[k * 64 + j, i]
                    T.barrier_arrive(full)
            elif tx < 480:
                for k in range(count):
                    T.barrier_wait(made, k)
                    T.copy(out, y[k])
                    T.barrier_arrive(stored)


def test_single_warps_of_a_warpgroup_are_roles(hopper):
    a, b = ints(2, 192, 64, dtype="float16")
    want = a.reshape(3, 64, 64).astype("float32") @ b.reshape(3, 64, 64).transpose(0, 2, 1).astype("float32")
    assert_array_equal(run(three_producers, ROUNDS, a, b, poison(3, 64, 64)), want)


def test_the_warps_of_a_warpgroup_share_one_setmaxnreg():
    kernel = pytile.compile(three_producers, arch="sm_90a")
    assert kernel.get_ptx().count("setmaxnreg") == 2 and not remarks(kernel, "setmaxnreg-declined")


def test_a_request_of_part_of_a_warpgroup_is_declined():
    @T.prim_func
    def main(y: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=384):
            if T.get_thread_binding() < 32:
                T.set_max_nreg(40, 0)
                T.clear(y)

    kernel = pytile.compile(main, arch="sm_90a")
    assert "alike" in remarks(kernel, "setmaxnreg-declined") and "setmaxnreg" not in kernel.get_ptx()


@pytest.mark.parametrize("loaders", [1, 32, 40])
@pytest.mark.parametrize("by_tma", [False, True])
def test_some_threads_load_within_the_whole_blocks_loop(hopper, loaders, by_tma):
    @T.prim_func
    def main(a: T.Tensor((192, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier(loaders), T.alloc_barrier(128)
            T.clear(total)
            for k in range(4):
                if k > 0:
                    T.barrier_wait(full, k - 1)
                    T.gemm(tile, tile, total)
                    T.barrier_arrive(empty)
                if T.get_thread_binding() < loaders and k < 3:
                    T.barrier_wait(empty, k + 1)
                    T.tma_copy(a[k * 64, 0], tile, barrier=full) if by_tma else T.copy(a[k * 64, 0], tile)
                    T.barrier_arrive(full)
            T.copy(total, y)

    a = ints(192, 64, dtype="float16")
    tiles = a.reshape(3, 64, 64).astype("float32")
    assert_array_equal(run(main, a, poison(64, 64)), (tiles @ tiles).sum(0))
    assert "wgmma" in pytile.compile(main, arch="sm_90a").get_ptx()


@pytest.mark.parametrize("issuer", [128, 133])
def test_one_thread_has_a_loop_of_its_own_ahead_of_the_others(hopper, issuer):
    @T.prim_func
    def main(x: T.Tensor((24, 64), "float32"), y: T.Tensor((24, 64), "float32")):
        with T.Kernel(1, threads=160):
            tx, tile = T.get_thread_binding(), T.alloc_shared((8, 64), "float32")
            full, empty = T.alloc_barrier(1), T.alloc_barrier(128)
            if tx == issuer:
                row = T.alloc_var("int32")
                for k in range(3):
                    T.barrier_wait(empty, k + 1)
                    T.tma_copy(x[row, 0], tile, barrier=full)
                    T.barrier_arrive(full)
                    row += 8
            if T.shfl_sync(tx // 128, 0) == 0:
                for k in range(3):
                    T.barrier_wait(full, k)
                    T.cumsum(tile, y[k * 8 : k * 8 + 8, :], dim=1)
                    T.barrier_arrive(empty)

    x = ints(24, 64)
    assert_array_equal(run(main, x, poison(24, 64)), x.cumsum(1))


def test_every_other_warp_waits_for_its_neighbour(hopper):
    @T.prim_func
    def main(y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=(32, 4)):
            (lane, warp, _), sent, done = T.get_thread_bindings(), T.alloc_shared(128, "int32"), T.alloc_barrier(64)
            if warp % 2 == 0:
                T.barrier_wait(done, 0)
                y[warp * 32 + lane] = sent[warp * 32 + 32 + lane]
            else:
                sent[warp * 32 + lane] = y[warp * 32 + lane]
                T.barrier_arrive(done)

    t = np.arange(128, dtype="int32")
    assert_array_equal(run(main, t), t | 32)


def test_any_work_may_stand_between_roles(backend):
    @T.prim_func
    def main(x: T.Tensor((3, 32, 32), "float16"), y: T.Tensor((3, 256), "float32")):
        with T.Kernel(1, threads=256):
            tx, tile, sums = T.get_thread_binding(), T.alloc_shared((32, 32), "float16"), T.alloc_shared(256, "float32")
            product, rows = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment(32, "float32")
            for k in range(3):
                with T.ws(1):
                    T.copy(x[k], tile)
                T.gemm(tile, tile, product, clear_accum=True)
                T.reduce_sum(product, rows, dim=1)
                sums[tx] = rows[tx % 32] + tx
                sums[tx] = sums[255 - tx]
                if rows[0] > -1000:
                    sums[0] += 1
                with T.ws(0):
                    T.copy(sums, y[k, :])

    x, t = ints(3, 32, 32, dtype="float16", low=-2, high=3), np.arange(256)
    want = ((x @ x).astype("float32").sum(2)[:, t % 32] + t)[:, ::-1] + (t == 0)
    assert_array_equal(run(main, x, poison(3, 256)), want)
    assert "threads 0 to 127" in remarks(pytile.compile(main, arch="sm_90a"), "work-lent")


def test_roles_that_never_wait_keep_the_order_of_the_text(backend):
    @T.prim_func
    def main(x: T.Tensor((3, 300), "int32"), y: T.Tensor((3, 300), "int32")):
        with T.Kernel(1, threads=280):
            tile = T.alloc_shared(300, "int32")
            for k in range(3):
                with T.ws(2):
                    T.copy(x[k, :], tile)
                with T.ws(0, 1):
                    with T.ws(1):
                        T.cumsum(tile)
                    T.copy(tile[::-1], y[k, :])

    x = ints(3, 300, dtype="int32")
    assert_array_equal(run(main, x, poison(3, 300, dtype="int32")), x.cumsum(1)[:, ::-1])


def test_roles_that_keep_to_their_own_rows_do_not_meet():
    @T.prim_func
    def main(x: T.Tensor((2, 300), "int32"), y: T.Tensor((2, 300), "int32")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((2, 300), "int32")
            for side in (0, 1):
                with T.ws(side):
                    T.copy(x[side, :], tile[side, :])
                    T.copy(tile[side, ::-1], y[side, :])

    assert ", 256>" not in pytile.compile(main, arch="sm_90a").get_kernel_source()


def test_what_is_read_between_roles_lasts_beyond_them(backend):
    @T.prim_func
    def main(x: T.Tensor((256,), "int32"), y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            tx = T.get_thread_binding()
            with T.ws(0):
                pass
            mine, count = x[tx] % 4 + tx, x[0] % 2 + 1
            with T.ws(1):
                pass
            T.clear(y)
            for _ in range(count):
                T.cummax(y)
                y[tx] += mine // 128

    x, want = ints(256, dtype="int32"), np.zeros(256, "int32")
    for _ in range(x[0] % 2 + 1):
        want = np.maximum.accumulate(want) + (x % 4 + np.arange(256)) // 128
    assert_array_equal(run(main, x, poison(256, dtype="int32")), want)


def test_a_branch_with_variables_of_its_own_becomes_a_role(backend):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=128):
            tx, row, held = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_fragment(100, x.dtype)
            if tx // 32 == 2:
                row = x[0, 0] % 2 + tx // 32
                T.copy(x[row, :], held)
                for i in T.Parallel(100):
                    y[i] = held[i] + tx
            y[100 + tx] = row

    x, t = ints(4, 100, dtype="int32"), np.arange(128)
    row = x[0, 0] % 2 + 2
    want = [*x[row] + 64 + t[:100] % 32, *row * (t // 32 == 2)]
    assert_array_equal(call(kernel, x, poison(228, dtype="int32")), want)


def test_work_between_roles_needs_a_condition_that_they_share():
    def main(x: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=256):
            with T.ws(0):
                pass
            if x[T.get_thread_binding()] > 0:
                T.clear(x)
            with T.ws(1):
                pass

    with pytest.raises(pytile.CompileError, match="may go different ways") as error:
        T.prim_func(main)
    assert "if x[" in error.value.loc.text


def test_the_block_runs_out_of_barriers():
    @T.prim_func
    def main(y: T.Tensor((16, 200), "int32")):
        with T.Kernel(1, threads=1024):
            tx, go = T.get_thread_binding(), T.alloc_barrier(1)
            T.barrier_arrive(go) if tx == 0 else None
            for pair in tuple(range(16)):
                if tx // 64 == pair:
                    T.barrier_wait(go, 0)
                    T.cumsum(y[pair, :])
                    T.sync_threads()

    with pytest.raises(pytile.CompileError, match="16 different sets of warps"):
        pytile.compile(main, arch="sm_90a").get_kernel_source()


def test_points_that_add_to_one_element_of_a_fragment_make_a_sum(backend):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=96):
            sums = T.alloc_fragment((5, 2), "float32")
            T.fill(sums, 1)
            for i, j in T.Parallel(20, 14):
                sums[i % 5, j % 2] -= x[i, j]
            T.copy(sums, y)

    x = ints(20, 14)
    assert_array_equal(call(kernel, x, poison(5, 2)), 1 - x.reshape(4, 5, 7, 2).sum((0, 2)))


def test_an_accumulator_is_read_from_and_written_to_one_tile(hopper):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), x.dtype), T.alloc_shared((64, 64), x.dtype)
            total, old = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.copy(x, b)
            T.gemm(a, a, total, clear_accum=True)
            T.copy(b, old)
            for i, j in T.Parallel(64, 64):
                b[i, j] = total[i, j] + old[i, j]  # by stmatrix, in which a lane writes its neighbours' elements
            for i, j in T.Parallel(64, 64):
                y[i, j] = b[i, j] + total[i, j]

    x = ints(64, 64, dtype="float16", low=-2, high=3)
    assert_array_equal(call(kernel, x, poison(64, 64)), 2 * (x @ x) + x)


def test_a_role_starts_a_relay_by_arriving_for_its_partner(backend):
    @T.prim_func
    def main(y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            with T.ws(0):
                T.named_barrier_arrive(1, 256)
                for _ in range(3):
                    T.sync_threads(1, 256)
                    y[0] = y[0] * 2
                    T.named_barrier_arrive(2, 256)
            with T.ws(1):
                for k in range(3):
                    T.sync_threads(2, 256)
                    y[0] = y[0] + 1
                    if k < 2:
                        T.named_barrier_arrive(1, 256)

    assert run(main, np.ones(1, "int32"))[0] == 15
