"""No barrier where no two threads meet, and only the warp's where its lanes alone do."""

import numpy as np
import pytest
from inspection import barriers, fallback_ids, remarks, warp_barriers
from numpy.testing import assert_array_equal
from support import call, ints, poison, rng, target_at_hand

import pytile
import pytile.language as T


def counts(kernel):
    return barriers(kernel), warp_barriers(kernel)


@pytest.mark.parametrize("rotates", [False, True])
def test_vector_stores_at_the_digits_of_a_threads_number(backend, rotates):
    def start(t, step):
        return t // 32 * 1024 + (step + t // 2 * rotates) % 8 * 128 + t % 32 * 4

    @T.prim_func
    def main(y: T.Tensor((4096,), "int32")):
        with T.Kernel(1, threads=128):
            tile, t = T.alloc_shared(4096, "int32"), T.get_thread_binding()
            for step in T.unroll(8):
                for lane in T.vectorized(4):
                    tile[start(t, step) + lane] = t * 32 + step * 4 + lane
            for i in T.Parallel(4096):
                y[i] = tile[4095 - i]

    kernel, (t, step, lane) = pytile.compile(main), np.indices((128, 8, 4))
    assert_array_equal(call(kernel, poison(4096, dtype="int32"))[::-1][start(t, step) + lane], t * 32 + step * 4 + lane)
    assert counts(kernel) == (1, 0)


@pytest.mark.parametrize("unit, needed", [(4, 0), (2, 1)])
def test_a_vector_stored_where_memory_says(backend, unit, needed):
    """Unless its start is a multiple of its length, a later lane may overwrite another thread's."""

    @T.prim_func
    def main(places: T.Tensor((64,), "int32"), y: T.Tensor((260,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            start = places[t] * unit
            for lane in T.vectorized(4):
                y[start + lane] = t * 4 + lane

    kernel, places, want = pytile.compile(main), rng().permutation(64).astype("int32"), poison(260, dtype="int32")
    for lane in range(4):
        want[places * unit + lane] = np.arange(64) * 4 + lane
    assert_array_equal(call(kernel, places, poison(260, dtype="int32")), want)
    assert barriers(kernel) == needed


@pytest.mark.parametrize("shift, needed", [(0, 0), (1, 1)])
def test_trips_that_each_have_a_row_of_their_own(backend, shift, needed):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(order: T.Tensor((256,), "int32"), y: T.Tensor((rows, 256), "int32")):
        with T.Kernel(1, threads=64):
            for row in range(shift, rows):
                for i in T.Parallel(256):
                    y[row, order[i]] = (y[row - 1, i] if shift else row) + i

    kernel, order = pytile.compile(main), rng().permutation(256).astype("int32")
    want = (y := ints(4, 256, dtype="int32")).copy()
    for row in range(shift, 4):
        want[row, order] = (want[row - 1] if shift else row) + np.arange(256)
    assert_array_equal(call(kernel, order, y), want)
    assert barriers(kernel) == needed


@pytest.mark.parametrize("flip, needed", [(3, (0, 0)), (64, (0, 1)), (128, (1, 0))])
def test_a_parallel_loop_and_per_thread_code(backend, flip, needed):
    @T.prim_func
    def main(x: T.Tensor((512,), "int32"), y: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=128):
            tile, t = T.alloc_shared(512, "int32"), T.get_thread_binding()
            for i in T.Parallel(512):
                tile[i] = x[i] + 1
            for lane in range(4):
                y[t * 4 + lane] = tile[(t * 4 + lane) ^ flip]

    kernel, x = pytile.compile(main), ints(512, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(512, dtype="int32")), x[np.arange(512) ^ flip] + 1)
    assert counts(kernel) == needed


@pytest.mark.parametrize("takers, needed", [(32, (0, 2)), (16, (0, 2)), (64, (2, 0))])
def test_a_branch_that_one_warp_takes(backend, takers, needed):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "int32"), y: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=128):
            tile, t = T.alloc_shared(64, "int32"), T.get_thread_binding()
            if t < takers:
                for row in range(3):
                    tile[t] = x[row, t]
                    y[row, t] = tile[takers - 1 - t]

    kernel, x = pytile.compile(main), ints(3, 64, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(3, 64, dtype="int32"))[:, :takers], x[:, :takers][:, ::-1])
    assert counts(kernel) == needed and ("taken" in kernel.get_kernel_source()) == (takers != 32)


def test_threads_that_have_returned_are_not_waited_for_by_their_warp(backend):
    @T.prim_func
    def main(y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared(64, "int32"), T.get_thread_binding()
            if t % 32 >= 16:
                T.thread_return()
            tile[t] = T.shfl_xor(t, 1)
            y[t] = tile[t ^ 2]

    t = np.arange(64)
    assert_array_equal(call(pytile.compile(main), poison(64, dtype="int32")), np.where(t % 32 < 16, t ^ 3, 77))


@pytest.mark.parametrize("stages, lag, needed", [(2, 0, 1), (3, 1, 1), (2, 1, 1), (1, 0, 2)])
def test_trips_that_take_turns_at_stages(backend, stages, lag, needed):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 64), "int32"), y: T.Tensor((rows, 64), "int32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared((stages, 64), "int32"), T.get_thread_binding()
            for row in range(T.min(rows, 1 << 20) + lag):
                tile[row % stages, t] = x[row, t]
                if not lag:
                    T.sync_threads()
                if row >= lag:
                    y[row - lag, t] = tile[(row - lag) % stages, 63 - t]
                if lag:
                    T.sync_threads()

    kernel, x = pytile.compile(main), ints(5, 64, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(5, 64, dtype="int32")), x[:, ::-1])
    assert counts(kernel) == (needed, 0)


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("flip, scope", [(0, None), (4, "warp"), (128, "block")])
def test_threads_that_read_only_what_they_have_copied(backend, stages, flip, scope):
    @T.prim_func
    def main(x: T.Tensor((6, 1024), "int32"), y: T.Tensor((1024,), "int32")):
        with T.Kernel(1, threads=128):
            row, total = T.alloc_shared(1024, "int32"), T.alloc_fragment(1024, "int32")
            T.clear(total)
            for k in T.Pipelined(6, num_stages=stages):
                T.copy(x[k, :], row, disable_tma=True)
                for i in T.Parallel(1024):
                    total[i] += row[(i // 4 ^ flip // 4) * 4 + i % 4]
            T.copy(total, y)

    kernel, x = pytile.compile(main), ints(6, 1024, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(1024, dtype="int32")), x.sum(0)[np.arange(1024) ^ flip])
    assert tuple(map(bool, counts(kernel))) == (scope == "block", scope == "warp")
    assert ("cp_async" in kernel.get_kernel_source()) == target_at_hand().has_cp_async


def test_a_scatter_in_a_loop_says_what_its_barrier_is_for():
    @T.prim_func
    def main(places: T.Tensor((8, 64), "int32"), y: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=64):
            for k in range(8):
                y[places[k, T.get_thread_binding()]] = k

    kernel = pytile.compile(main, arch="sm_80")
    assert fallback_ids(kernel) == ["barrier"] and "`y`" in remarks(kernel, "barrier")


@pytest.mark.parametrize("case, needed", [("both wait", 0), ("written late", 2), ("one only arrives", 1)])
def test_an_mbarrier_at_which_all_arrive_and_wait(hopper, case, needed):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "int32"), y: T.Tensor((3, 64), "int32")):
        with T.Kernel(1, threads=96):
            tile, t = T.alloc_shared(64, "int32"), T.get_thread_binding()
            written, read = T.alloc_barrier(96), T.alloc_barrier(96)
            if t < 64:
                for k in range(3):
                    for step in ("arrive", "write") if case == "written late" else ("write", "arrive"):
                        if step == "write":
                            tile[t] = x[k, t]
                        else:
                            T.barrier_arrive(written)
                    T.barrier_wait(written, k % 2)
                    if case == "written late":
                        T.barrier_arrive(read)
                    y[k, t] = tile[63 - t]
                    if case != "written late":
                        T.barrier_arrive(read)
                    T.barrier_wait(read, k % 2)
            else:
                for k in range(3):
                    for each in (written, read):
                        T.barrier_arrive(each)
                        if case != "one only arrives" or each is read:
                            T.barrier_wait(each, k % 2)

    kernel, x = pytile.compile(main), ints(3, 64, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(3, 64, dtype="int32")), x[:, ::-1])
    assert kernel.get_kernel_source().count("sync_named") == needed


@pytest.mark.parametrize("flip", [31, 63])
def test_warps_that_each_take_rows_at_their_own_pace(backend, flip):
    @T.prim_func
    def main(x: T.Tensor((8, 32), "int32"), rows: T.int32, y: T.Tensor((8, 32), "int32")):
        with T.Kernel(1, threads=128):
            tile, t = T.alloc_shared(128, "int32"), T.get_thread_binding()
            for row in range(t // 32, rows, 4):
                tile[t] = x[row, t % 32]
                tile[t] += tile[t ^ flip] * 2
                y[row, t % 32] = tile[t ^ 1]

    kernel, x, t = pytile.compile(main), ints(8, 32, dtype="int32", high=999), np.arange(256)
    want = (x.ravel() + 2 * x.ravel()[t ^ flip])[t ^ 1].reshape(8, 32)
    assert_array_equal(call(kernel, x, 6, poison(8, 32, dtype="int32"))[:6], want[:6])
    assert (barriers(kernel) == 0) == (not fallback_ids(kernel)) == (flip == 31)


def test_a_hashed_index_is_not_taken_for_a_threads_own(backend):
    @T.prim_func
    def main(seed: T.Tensor((1,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared(64, "int32"), T.get_thread_binding()
            tile[t] = t
            y[t] = tile[((seed[0] + t) * 1103515245 * 1103515245 * 1103515245) & 63]

    kernel = pytile.compile(main)
    assert_array_equal(
        call(kernel, np.int32([5]), poison(64, dtype="int32")), [(5 + t) * 1103515245**3 & 63 for t in range(64)]
    )
    assert barriers(kernel) == 1


@pytest.mark.parametrize("threads, needed", [(32, (0, 1)), (64, (1, 0))])
@pytest.mark.parametrize("lanes", [T.vectorized, T.unroll, T.serial])
def test_vectors_that_overlap_their_neighbours_are_stored_lane_by_lane(backend, lanes, threads, needed):
    @T.prim_func
    def main(x: T.Tensor((threads, 4), "int32"), y: T.Tensor((2 * threads + 2,), "int32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            for lane in lanes(4):
                y[2 * t + lane] = x[t, lane]

    kernel, x = pytile.compile(main), ints(threads, 4, dtype="int32", high=999)
    assert_array_equal(call(kernel, x, poison(2 * threads + 2, dtype="int32")), [*x[0, :2], *x[:, 2:].ravel()])
    assert counts(kernel) == needed


def test_rows_that_change_their_length_go_to_other_threads(backend):
    @T.prim_func
    def main(trips: T.int32, y: T.Tensor((8, 40), "int32")):
        with T.Kernel(1, threads=128):
            for k in T.serial(trips):
                for i, j in T.Parallel(8, k * 7 + 3):
                    y[i, j] += 1

    row = sum(np.arange(40) < k * 7 + 3 for k in range(5))
    assert_array_equal(call(pytile.compile(main), 5, np.zeros((8, 40), np.int32)), [row] * 8)


@pytest.mark.parametrize("way", ["branch", "loop"])
def test_a_wait_that_only_some_threads_come_to_is_no_barrier(hopper, backend, way):
    if backend == "interpret":
        pytest.skip("the interpreter runs one side of a branch to its end before the other")

    @T.prim_func
    def main(x: T.Tensor((64,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            tile, t, written = T.alloc_shared(64, "int32"), T.get_thread_binding(), T.alloc_barrier(64)
            tile[t] = x[t]
            if way == "loop":
                for k in range(x[t] // 32):
                    T.barrier_arrive(written)
                    T.barrier_wait(written, k % 2)
            elif x[t] >= 32:
                T.barrier_arrive(written)
                T.barrier_wait(written, 0)
            if x[t] < 32:
                T.barrier_arrive(written)
            y[t] = tile[63 - t]

    x = np.arange(64, dtype="int32")
    assert_array_equal(call(pytile.compile(main), x, poison(64, dtype="int32")), x[::-1])
