"""A copy gives the same values with TMA as without, on both sides of each of its limits."""

import numpy as np
import pytest
from inspection import remark_ids, remarks
from numpy.testing import assert_array_equal
from support import POISON, ints, poison, run

import pytile
import pytile.language as T


def verdicts(program):
    """For each copy that asks for TMA, whether it gets it."""
    return [id == "tma" for id in remark_ids(pytile.compile(program, arch="sm_90a")) if id in ("tma", "tma-declined")]


def reasons(program):
    return remarks(pytile.compile(program, arch="sm_90a"), "tma-declined").splitlines()


def round_trip(shape, box, start, dtype="float32", declared=None):
    """A box goes from x to y through shared memory, and all that the tile held goes to `seen`."""
    like = T.Tensor(declared or shape, dtype)
    place = tuple(slice(first, first + extent) for first, extent in zip(start, box))

    @T.prim_func
    def main(x: like, seen: T.Tensor(box, dtype), y: like):
        with T.Kernel(1, threads=100):
            tile = T.alloc_shared(box, dtype)
            T.copy(x[place], tile, prefer_instruction="tma")
            T.copy(tile, y[place], prefer_instruction="tma")
            T.copy(tile, seen, disable_tma=True)

    x, seen, y = ints(*shape, dtype=dtype, low=1, high=70), poison(*box, dtype=dtype), poison(*shape, dtype=dtype)
    pytile.compile(main)(x, seen, y)
    inside = tuple(slice(first, first + extent) for first, extent in zip(start, box))
    expected = poison(*shape, dtype=dtype)
    expected[inside] = x[inside]
    assert_array_equal(y, expected)
    assert_array_equal(seen, np.pad(x, [(0, first + extent) for first, extent in zip(start, box)])[inside])
    return main


CASES = {
    "rank 1": ((1000,), (512,), (768,), "float32", ""),
    "rank 3": ((3, 10, 48), (2, 8, 32), (2, 5, 32), "int8", ""),
    "rank 5": ((2, 3, 2, 5, 6), (2, 2, 2, 4, 4), (0, 2, 1, 3, 4), "int64", ""),
    "rank 6": ((2, 2, 2, 2, 2, 8), (2, 2, 2, 2, 2, 8), (0,) * 6, "float32", "more than 5 axes"),
    "264 rows": ((300, 8), (264, 8), (40, 0), "float32", ""),
    "257 rows": ((300, 8), (257, 8), (40, 0), "float32", "cannot be cut into a few boxes"),
    "a short tile row": ((8, 16), (8, 6), (0, 0), "float32", "not a multiple of 16 bytes"),
    "an odd pitch": ((8, 18), (8, 16), (0, 0), "float32", "not contiguous and aligned"),
    "an odd start": ((8, 32), (8, 16), (0, 2), "float32", "may not start at a multiple of 16 bytes"),
    "an odd end": ((1001,), (512,), (768,), "float32", "clips stores in units of 16 bytes"),
}


@pytest.mark.parametrize("case", CASES)
def test_limits(backend, case):
    *arguments, reason = CASES[case]
    main = round_trip(*arguments)
    assert len(verdicts(main)) == 2 and all(verdicts(main)) == (not reason)
    assert all(reason in text for text in reasons(main))


@pytest.mark.parametrize("shape", [(21, 40), (21, 41), (0, 40), (21, 0)])
def test_run_time_shapes(backend, shape):
    round_trip(shape, (16, 32), (8, 16), declared=(T.dynamic("rows"), T.dynamic("columns")))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100a", "sm_120"])
def test_each_target_that_has_tma_uses_it(interpret, arch):
    ptx = pytile.compile(round_trip((40, 64), (32, 64), (16, 0)), arch=arch).get_ptx()
    assert ("cp.async.bulk.tensor.2d" in ptx) == (arch != "sm_80")


def test_copies_in_loops_and_branches_from_negative_origins(backend):
    @T.prim_func
    def main(x: T.Tensor((40, 32), "float32"), y: T.Tensor((64, 32), "float32"), skipped: T.int32):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            for k in range(4):
                if k != skipped:
                    T.copy(x[k * 16 - 8, 0], tile, prefer_instruction="tma")
                for i, j in T.Parallel(16, 32):
                    tile[i, j] += 1
                T.copy(tile, y[k * 16, 0], prefer_instruction="tma")

    x = ints(40, 32)
    expected = np.pad(x, ((8, 16), (0, 0))) + 1
    expected[32:48] = expected[16:32] + 1
    assert_array_equal(run(main, x, poison(64, 32), 2), expected)
    assert verdicts(main) == [True, True]


def test_a_tensor_that_is_read_and_written_is_left_to_the_threads(backend):
    @T.prim_func
    def main(x: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            T.copy(x[0, 0], tile, prefer_instruction="tma")
            T.copy(tile, x[8, 0], prefer_instruction="tma")

    x = ints(32, 32)
    assert_array_equal(run(main, x), np.concatenate([x[:8], x[:16], x[24:]]))
    assert verdicts(main) == [False, False]


@pytest.mark.parametrize("other", ["scan", "fill", "threads' copy"])
def test_tma_makes_all_the_writes_to_a_tensor_or_none(backend, other):
    @T.prim_func
    def main(y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1, threads=64):
            ones, zeros = T.alloc_shared((16, 32), "float32"), T.alloc_shared((16, 32), "float32")
            T.fill(ones, 1)
            T.clear(zeros)
            T.copy(ones, y, prefer_instruction="tma")
            if other == "scan":
                T.cumsum(zeros, y, dim=1)
            elif other == "fill":
                T.clear(y)
            else:
                T.copy(zeros, y, disable_tma=True)

    assert not run(main, poison(16, 32)).any()
    assert set(verdicts(main)) == {False}


@pytest.mark.parametrize(
    ("second", "stride", "apart"), [(16, 32, True), (48, 32, True), (24, 32, False), (16, 16, False)], ids=str
)
def test_roles_store_with_tma_only_where_they_cannot_meet(hopper, second, stride, apart):
    @T.prim_func
    def main(y: T.Tensor((96, 32), "float32")):
        with T.Kernel(1, threads=256):
            done = T.alloc_barrier(128)
            for role, first in [(0, 0), (1, second)]:
                with T.ws(role):
                    tile = T.alloc_shared((16, 32), "float32")
                    T.fill(tile, role + 1)
                    if role == 1:
                        T.barrier_wait(done, 0)
                    for turn in T.serial(2):
                        T.tma_copy(tile, y[turn * stride + first, 0])
                    T.sync_threads()
                    if role == 0:
                        T.barrier_arrive(done)

    want = poison(96, 32)
    for value, first in [(1, 0), (1, stride), (2, second), (2, second + stride)]:
        want[first : first + 16] = value
    assert_array_equal(run(main, poison(96, 32)), want)
    assert set(verdicts(main)) == {apart}


def test_a_release_covers_a_stored_tile(backend):
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32"), y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            T.fill(tile, POISON + 1)
            T.copy(tile, y, prefer_instruction="tma")
            if T.get_thread_binding() == 0:
                T.atomic_store(flag[0], 1, memory_order="release")

    assert (run(main, np.zeros(1, "int32"), poison(16, 32)) == POISON + 1).all()
    assert verdicts(main) == [False] and "ordered atomics" in reasons(main)[0]


def test_so_does_a_fence_in_the_programs_own_c():
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32"), y: T.Tensor((16, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            T.fill(tile, POISON + 1)
            T.copy(tile, y, prefer_instruction="tma")
            T.call_extern("handle", "__threadfence")
            T.atomic_add(flag[0], 1)

    assert verdicts(main) == [False] and "own C" in reasons(main)[0]


@pytest.mark.parametrize(("copied", "others"), [(24, 0), (40, 0), (24, 200)])
def test_tensor_maps_never_overflow_the_parameters(copied, others):
    @T.prim_func
    def main(y: T.Tensor((8, 32), "float32")):
        sources = [T.alloc_global((8, 32), "float32") for _ in range(copied + others)]
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 32), "float32")
            for source in sources[:copied]:
                T.copy(source, tile, prefer_instruction="tma")
            y[0, 0] = tile[0, 0] + sum(source[0, 1] for source in sources[: copied + others // 2])
            y[0, 1] = sum(source[0, 1] for source in sources[copied + others // 2 :])

    assert any(verdicts(main))


@pytest.mark.parametrize("start", [(0, 8, 0), (0, -5, 0), (0, -16, 0), (0, 3, -8), (-1, 0, 0), (1, 30, 16)], ids=str)
def test_a_store_may_start_wherever_memory_says(backend, start):
    @T.prim_func
    def main(at: T.Tensor((3,), "int32"), x: T.Tensor((16, 32), "float32"), y: T.Tensor((2, 40, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile, (matrix, row, column) = T.alloc_shared((16, 32), "float32"), (at[0], at[1], at[2] * 4)
            for _ in range(2):
                T.copy(x, tile, prefer_instruction="tma")
                T.copy(tile, y[matrix, row : row + 16, column : column + 32], prefer_instruction="tma")

    x, (matrix, row, column) = ints(16, 32), start
    want = poison(3, 120, 96)
    want[matrix + 1, row + 40 : row + 56, column + 32 : column + 64] = x
    at = np.array([matrix, row, column // 4], "int32")
    assert_array_equal(run(main, at, x, poison(2, 40, 32)), want[1:, 40:80, 32:64])
    assert verdicts(main) == [True, True]


@pytest.mark.parametrize("masked", [0, 1, 2, 5])
def test_the_threads_may_write_a_tensor_in_some_trips(backend, masked):
    @T.prim_func
    def main(which: T.int32, y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 32), "float32")
            for k in range(3):
                T.fill(tile, k)
                if k == which:
                    for i, j in T.Parallel(16, 32):
                        if j < 20:
                            y[k * 8 + i, j] = tile[i, j]
                else:
                    T.copy(tile, y[k * 8, 0], prefer_instruction="tma")
            y[31, 0] = 7

    want = poison(32, 32)
    for k in range(3):
        want[k * 8 : k * 8 + 16, : 20 if k == masked else 32] = k
    want[31, 0] = 7
    assert_array_equal(run(main, masked, poison(32, 32)), want)
    assert verdicts(main) == [True] and "fence.proxy.async;" in pytile.compile(main, arch="sm_90a").get_ptx()


def test_a_warp_stores_what_another_role_made_and_later_overwrites(hopper):
    @T.prim_func
    def main(y: T.Tensor((48, 32), "float32")):
        with T.Kernel(1, threads=160):
            tile, made, stored = T.alloc_shared((16, 32), "float32"), T.alloc_barrier(128), T.alloc_barrier(32)
            if T.get_thread_binding() < 128:
                for k in range(3):
                    T.fill(tile, k)
                    y[k * 16, 1] = 8
                    T.barrier_arrive(made)
                    T.barrier_wait(stored, k)
                    y[k * 16, 0] = 9
            else:
                for k in range(3):
                    T.barrier_wait(made, k)
                    T.copy(tile, y[k * 16, 0], prefer_instruction="tma")
                    T.barrier_arrive(stored)
            T.fill(y[47, :], 5)

    want = np.repeat(np.arange(3.0), 16 * 32).reshape(48, 32)
    want[::16, 0], want[47] = 9, 5
    assert_array_equal(run(main, poison(48, 32)), want)
    assert verdicts(main) == [True]
