"""mbarriers whose bytes the program counts, and TMA loads that single threads or groups of them start."""

import pytest
from inspection import remark_ids, remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T


def counted(columns=64, fused=True, missing=0, threads=100):
    """One count for two loads."""

    @T.prim_func
    def main(x: T.Tensor((16, columns), "float32"), y: T.Tensor((8, columns), "float32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((8, columns), "float32"), T.alloc_shared((8, columns), "float32")
            full, size = T.alloc_barrier(1), 16 * columns * 4 + missing
            if T.get_thread_binding() == 0:
                if fused:
                    T.mbarrier_arrive_expect_tx(full, size)
                else:
                    T.mbarrier_expect_tx(full, size)
                    T.barrier_arrive(full)
            T.tma_copy(x[0, 0], a, barrier=full, expect=False)
            T.tma_copy(x[8, 0], b, barrier=full, expect=False)
            T.barrier_wait(full, 0)
            for i, j in T.Parallel(8, columns):
                y[i, j] = a[i, j] - b[7 - i, j]

    return main


@pytest.mark.parametrize(("columns", "fused"), [(64, True), (64, False), (7, True)])
def test_the_program_counts_the_bytes(hopper, columns, fused):
    x = ints(16, columns)
    assert_array_equal(run(counted(columns, fused), x, poison(8, columns)), x[:8] - x[:7:-1])


def test_expecting_and_arriving_are_one_instruction():
    text = pytile.compile(counted(), arch="sm_90a").get_ptx()
    assert text.count("expect_tx") == text.count("mbarrier.arrive.expect_tx") == 1


@pytest.mark.parametrize("backend_name", ["interpret", "emulate"])
def test_bytes_that_never_come_are_a_deadlock(cxx, monkeypatch, backend_name):
    monkeypatch.setenv("PYTILE_BACKEND", backend_name)
    monkeypatch.setenv("PYTILE_ARCH", "sm_90a")
    with pytest.raises(pytile.KernelFault, match=r"(?s)deadlock.*(lacks 16|4096 of 4112) bytes"):
        run(counted(missing=16), ints(16, 64), poison(8, 64))


def by_groups(group, columns, threads):
    """Each group of threads loads a row with an mbarrier of its own, and stores its neighbour's."""
    rows = -(-threads // group)

    @T.prim_func
    def main(x: T.Tensor((rows, columns), "float32"), y: T.Tensor((rows, columns), "float32")):
        with T.Kernel(1, threads=threads):
            tile, full = T.alloc_shared((rows, columns), "float32"), T.alloc_barrier([1] * rows)
            row = T.get_thread_binding() // group
            T.tma_copy(x[row, :], tile[row, :], barrier=full[row], arrive=True, leader_scope_threads=group)
            T.barrier_wait(full[(row + 1) % rows], 0)
            T.tma_copy(tile[(row + 1) % rows, :], y[row, :], leader_scope_threads=group)

    return main


@pytest.mark.parametrize(("group", "columns", "threads"), [(32, 256, 128), (32, 5, 100), (1, 32, 7), (64, 64, 96)])
def test_each_group_makes_a_copy_of_its_own(hopper, group, columns, threads):
    x = ints(-(-threads // group), columns)
    y = run(by_groups(group, columns, threads), x, poison(*x.shape))
    assert_array_equal(y, x[[*range(1, len(x)), 0]])


def test_a_groups_load_is_tma_where_that_is_legal():
    assert "tma" in remark_ids(pytile.compile(by_groups(32, 256, 128), arch="sm_90a"))
    assert "one thread copies" in remarks(pytile.compile(by_groups(32, 5, 100), arch="sm_90a"), "tma-declined")


def test_an_mbarrier_in_a_loop_is_made_once(hopper):
    @T.prim_func
    def main(x: T.Tensor((3, 64), "float32"), y: T.Tensor((3, 64), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64,), "float32")
            for row in range(3):
                full = T.alloc_barrier(32)
                T.tma_copy(x[row, :], tile, barrier=full)
                T.barrier_arrive(full)
                T.barrier_wait(full, row)
                T.copy(tile, y[row, :])

    x = ints(3, 64)
    assert_array_equal(run(main, x, poison(3, 64)), x)


def in_parts(shape, width, dtype):
    """A tile comes and goes a few columns at a time, last first."""

    @T.prim_func
    def main(x: T.Tensor(shape, dtype), y: T.Tensor(shape, dtype), seen: T.Tensor(shape, dtype)):
        with T.Kernel(1, threads=64):
            tile, full, parts = T.alloc_shared(shape, dtype), T.alloc_barrier(64), shape[-1] // width
            for part in range(parts):
                start = (parts - 1 - part) * width
                columns = (*[slice(None)] * (len(shape) - 1), slice(start, start + width))
                T.tma_copy(x[columns], tile[columns], barrier=full)
                T.barrier_arrive(full)
                T.barrier_wait(full, part)
                T.tma_copy(tile[columns], y[columns])
            T.copy(tile, seen, disable_tma=True)

    return main


@pytest.mark.parametrize(
    ("shape", "width", "dtype", "by_tma"),
    [
        ((16, 256), 64, "float16", True),
        ((2, 8, 64), 16, "float32", True),
        ((1024,), 512, "float32", True),
        ((8, 48), 12, "float32", False),
    ],
)
def test_tma_takes_whole_panels_of_a_tile(hopper, shape, width, dtype, by_tma):
    program, x, y = in_parts(shape, width, dtype), ints(*shape, dtype=dtype, high=99), poison(*shape, dtype=dtype)
    pytile.compile(program)(x, y, seen := y.copy())
    assert_array_equal([y, seen], [x, x])
    assert remark_ids(pytile.compile(program, arch="sm_90a")).count("tma") == 2 * by_tma
