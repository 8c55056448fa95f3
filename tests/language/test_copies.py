"""T.copy, T.transpose and T.fill: edges, conversions, steps and overlaps."""

import numpy as np
import pytest
from inspection import remarks
from numpy.testing import assert_array_equal
from support import THREAD_COUNTS, call, ints, normal, poison, run, target_at_hand

import pytile
import pytile.language as T
from benchmarks import workloads


@pytest.mark.parametrize("threads", THREAD_COUNTS)
def test_a_copy_pads_with_zero_converts_and_drops_the_overhang(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((50, 37), "float16"), y: T.Tensor((60, 45), "float32")):
        with T.Kernel(2, 2, threads=threads) as (bx, by):
            tile, held = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "int16")
            T.copy(x[by * 32, bx * 32], tile)
            T.copy(tile, held)
            T.copy(held, y[by * 32, bx * 32])

    x = ints(50, 37, dtype="float16")
    assert_array_equal(run(main, x, poison(60, 45)), np.pad(x, [(0, 10), (0, 8)]))


def test_every_edge_is_checked_on_its_own_axis(backend):
    @T.prim_func
    def main(x: T.Tensor((8, 16), "float32"), row: T.int32, column: T.int32, y: T.Tensor((8, 16), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 16), "float32")
            T.copy(x[row, column * 4], tile)
            T.copy(tile, y)

    kernel, x = pytile.compile(main), ints(8, 16, low=1)
    for row, column in [(-3, 0), (0, -1), (5, 3), (-2, 1), (8, 0), (0, -4)]:
        want = np.pad(x, 16)[16 + row :, 16 + 4 * column :][:8, :16]
        assert_array_equal(call(kernel, x, row, column, poison(8, 16)), want)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_short_slice_is_not_overrun(backend, allocate):
    @T.prim_func
    def main(x: T.Tensor((100,), "float32"), n: T.int32, y: T.Tensor((2, 64), "float32")):
        with T.Kernel(1, threads=48):
            tile = allocate((64,), "float32")
            T.fill(tile, 9)
            T.copy(x[8 : 8 + n], tile)
            T.copy(tile, y[0, :])
            T.copy(tile, y[1, :n])

    kernel, x = pytile.compile(main), ints(100)
    for n in (0, 1, 30, 64):
        want = [[*x[8 : 8 + n], *[rest] * (64 - n)] for rest in (9, 77)]
        assert_array_equal(call(kernel, x, n, poison(2, 64)), want)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_steps_overlaps_and_partial_fills(backend, allocate):
    @T.prim_func
    def main(x: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=100):
            tile = allocate((32, 32), "float32")
            T.copy(x[::-1, :], tile)
            T.copy(tile[:31, :], tile[1:, :])
            T.transpose(tile, tile)
            T.copy(tile[::2, 1:9], tile[3:19, 31:7:-3])
            T.fill(tile[7:20, 4::5], 9)
            T.copy(tile, x)

    x = normal(32, 32)
    want = x[::-1].copy()
    want[1:] = want[:31].copy()
    want = want.T.copy()
    want[3:19, 31:7:-3] = want[::2, 1:9].copy()
    want[7:20, 4::5] = 9
    assert_array_equal(run(main, x), want)


def test_arguments_that_overlap(backend):
    @T.prim_func
    def main(x: T.Tensor((500,), "float32"), y: T.Tensor((500,), "float32")):
        with T.Kernel(1, threads=64):
            T.copy(x, y)

    whole = normal(504)
    want = np.concatenate([whole[:4], whole[:500]])
    pytile.compile(main)(whole[:500], whole[4:])
    assert_array_equal(whole, want)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("m, n, threads", [(128, 192, 256), (100, 77, 100)])
def test_transpose(backend, dtype, m, n, threads):
    x = ints(m, n, dtype=dtype, low=-100, high=100)
    assert_array_equal(run(workloads.transpose(m, n, 64, 32, threads, dtype), x, poison(n, m, dtype=dtype)), x.T)


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
def test_a_transpose_has_no_bank_conflicts(dtype):
    program = workloads.transpose(512, 512, dtype=dtype)
    assert remarks(pytile.compile(program, arch="sm_80"), "shared-layout").count("no bank conflicts") == 2
    dense = pytile.compile(program, arch="sm_80", pass_configs={"pytile.disable_swizzle": True})
    assert "times the conflict-free cycles" in remarks(dense, "shared-layout")


@pytest.mark.parametrize("row", [0, 64, -8, (2**32 + 8) // 3 // 8 * 8])
def test_narrow_rows_are_copied_as_one_run(backend, row):
    @T.prim_func
    def main(x: T.Tensor((2, 104, 3), "float32"), eighth: T.int32, y: T.Tensor((64, 3), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((64, 3), "float32")
            T.copy(x[1, eighth * 8, 0], tile)
            T.copy(tile, y)

    kernel, x = pytile.compile(main), ints(2, 104, 3)
    want = [x[1, i] if 0 <= i < 104 else np.zeros(3) for i in range(row, row + 64)]
    assert_array_equal(call(kernel, x, row // 8, poison(64, 3)), want)
    assert ("pt::cp_async<4>" if target_at_hand().has_cp_async else "pt::store<4>(tile") in kernel.get_kernel_source()


def test_a_run_of_narrow_rows_may_lie_past_32_bits():
    @T.prim_func
    def main(x: T.Tensor((2**30, 3), "int8"), y: T.Tensor((16, 3), "int8")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((16, 3), "int8")
            T.copy(x[2**30 - 16, 0], tile)
            T.copy(tile, y)

    source = pytile.compile(main, arch="sm_80").get_kernel_source()
    (load,) = (line for line in source.splitlines() if "cp_async<16>" in line)
    assert str(3 * (2**30 - 16)) in load and load.endswith("true);")


def test_a_program_without_automatic_barriers_keeps_the_one_inside_an_overlapping_copy(backend):
    @T.prim_func
    def main(x: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared(1024, "float32")
            T.copy(x, tile)
            T.sync_threads()
            T.copy(tile[::-1], tile)
            T.sync_threads()
            T.copy(tile, x)

    x = ints(1024)
    assert_array_equal(run(main, x, pass_configs={"tl.disable_thread_storage_sync": True}), x[::-1])


@pytest.mark.parametrize("row", [-1, 0, 2, 3, 2**31 - 1])
def test_a_prefetch_changes_nothing_and_stops_at_the_edge(backend, row):
    @T.prim_func
    def main(x: T.Tensor((3, T.dynamic("n")), "float32"), at: T.int32, y: T.Tensor((40,), "float32")):
        with T.Kernel(1, threads=33):
            for k in T.Parallel(8):
                T.prefetch(x[at, k * 32 - 32])
            T.prefetch(y[T.get_thread_binding() * 2])
            T.copy(x[1, 0:40], y)

    kernel, x = pytile.compile(main), ints(3, 100)
    assert_array_equal(call(kernel, x, row, poison(40)), x[1, :40])
    assert "prefetch.global.L2" in kernel.get_ptx()


@pytest.mark.parametrize("operand", [lambda x: x[0:4], lambda x: T.alloc_shared(4, "float32")[0], lambda x: x[0] + 1])
def test_a_prefetch_takes_an_element_of_a_tensor(operand):
    def main(x: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            T.prefetch(operand(x))

    with pytest.raises(pytile.CompileError, match=r"T\.prefetch takes"):
        pytile.compile(T.prim_func(main))
