"""Any index into a fragment works, and every statement sees the effects of those before it."""

import numpy as np
import pytest
from inspection import barriers, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, run

import pytile
import pytile.language as T
from benchmarks import workloads

INDICES = {
    "same": lambda i: i,
    "shifted": lambda i: (i + 1) % 256,
    "reversed": lambda i: 255 - i,
    "halved": lambda i: i // 2,
    "constant": lambda i: 0 * i + 3,
}


@pytest.mark.parametrize("name", INDICES)
def test_a_fragment_read_at_another_index_is_repaired_with_a_remark(backend, name):
    @T.prim_func
    def main(x: T.Tensor((256,), "float32"), y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=96):
            held = T.alloc_fragment((256,), "float32")
            T.copy(x, held)
            for i in T.Parallel(256):
                y[i] = held[i] - 2 * held[INDICES[name](i)]

    kernel, x = pytile.compile(main), ints(256)
    assert_array_equal(call(kernel, x, poison(256)), x - 2 * x[INDICES[name](np.arange(256))])
    moves = remarks(kernel, "fragment-staged") + remarks(kernel, "fragment-shuffled")
    assert "`held`" in moves if name != "same" else not moves


def test_gathers_scatters_and_single_elements_of_fragments(backend):
    @T.prim_func
    def main(x: T.Tensor((100,), "float32"), order: T.Tensor((100,), "int32"), y: T.Tensor((100,), "float32")):
        with T.Kernel(1, threads=48):
            first, second = T.alloc_fragment((100,), "float32"), T.alloc_fragment((100,), "float32")
            T.copy(x, first)
            first[7] = first[99] + 1
            for i in T.Parallel(100):
                second[order[i]] = first[order[99 - i]]
            T.copy(second, y)

    x, order, want = ints(100), ints(100, low=0, high=999).argsort().astype("int32"), poison(100)
    want[order] = np.where(np.arange(100) == 7, x[99] + 1, x)[order[::-1]]
    assert_array_equal(run(main, x, order, poison(100)), want)


@pytest.mark.parametrize("m, n, threads", [(16, 64, 128), (7, 13, 33), (100, 3, 1024)])
def test_rows_and_columns_broadcast_and_each_iteration_takes_effect_once(backend, m, n, threads):
    @T.prim_func
    def main(x: T.Tensor((m, n), "float32"), seen: T.Tensor((m,), "float32"), y: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((m, n), "float32")
            rows, columns = T.alloc_fragment((m,), "float32"), T.alloc_fragment((n,), "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, rows, dim=1)
            T.reduce_max(tile, columns, dim=0)
            for i in T.Parallel(m):
                seen[i] += 1
                rows[i] += seen[i]
            for i, j in T.Parallel(m, n):
                y[i, j] += rows[i] * columns[j] + tile[i, j]

    x, seen, y = ints(m, n), np.zeros(m, "float32"), poison(m, n)
    pytile.compile(main)(x, seen, y)
    assert_array_equal(seen, 1)
    assert_array_equal(y, 77 + np.outer(x.sum(1) + 1, x.max(0)) + x)


def test_run_time_extents_branches_and_loops_in_a_parallel_body(backend):
    @T.prim_func
    def main(m: T.int32, n: T.int32, y: T.Tensor((9, 50), "int32")):
        with T.Kernel(1, threads=100):
            for i, j in T.Parallel(m, n):
                if (i + j) % 3 == 0:
                    continue
                for k in range(i):
                    y[i, j] += k + j

    kernel, (i, j) = pytile.compile(main), np.indices((9, 50))
    for m, n in [(9, 50), (4, 7), (0, 5), (3, -1)]:
        want = 77 + ((i < m) & (j < n) & ((i + j) % 3 != 0)) * (i * (i - 1) // 2 + i * j)
        assert_array_equal(call(kernel, m, n, poison(9, 50, dtype="int32")), want)


@pytest.mark.parametrize("threads", [33, 128])
def test_a_barrier_on_the_back_edge_and_in_a_branch(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((6, 200), "float32"), y: T.Tensor((6, 200), "float32")):
        with T.Kernel(1, threads=threads):
            row = T.alloc_shared((200,), "float32")
            for k in range(6):
                if k % 3 != 1:
                    T.copy(x[k, :], row)
                T.copy(row[::-1], y[k, :])

    x = ints(6, 200)
    assert_array_equal(run(main, x, poison(6, 200)), x[[0, 0, 2, 3, 3, 5], ::-1])


def test_per_thread_code_gets_its_barriers_too(backend):
    @T.prim_func
    def main(x: T.Tensor((100,), "int32"), y: T.Tensor((100,), "int32")):
        with T.Kernel(1, threads=100):
            t, sums = T.get_thread_binding(), T.alloc_shared((100,), "int32")
            sums[t] = x[t]
            for level in range(7):
                if t >= 1 << level:
                    sums[t] = sums[t] + sums[t - (1 << level)]
            y[t] = sums[99 - t]

    x = ints(100, dtype="int32")
    assert_array_equal(run(main, x, poison(100, dtype="int32")), x.cumsum()[::-1])


def test_tiles_that_share_bytes_and_global_memory_read_back(backend):
    n = 16_000  # past the 48 KB that a launch has without asking

    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=256):
            for shift in (1, 2):
                tile = T.alloc_shared((n,), "float32")
                T.copy(x[::-1], tile)
                for i in T.Parallel(n):
                    x[i] = tile[(i + shift) % n]

    x = ints(n)
    assert_array_equal(run(main, x), np.roll(np.roll(x[::-1], -1)[::-1], -2))


def test_no_barrier_is_needless():
    def count(program):
        return barriers(pytile.compile(program, arch="sm_80"))

    assert count(workloads.vector_add(4096)) == 0
    assert count(workloads.softmax(64, 128, rows=4, threads=32)) == 0
    assert count(workloads.transpose(256, 256)) == 2


def test_a_race_and_a_divergent_tile_operation_are_refused(interpret):
    @T.prim_func
    def racy(x: T.Tensor((8, 8), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i, j in T.Parallel(8, 8):
                y[i] += x[i, j]

    @T.prim_func
    def divergent(y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            if y[T.get_thread_binding()] < 5:
                T.clear(y)

    for program, message, line in [(racy, "every value of `j`", "y[i] +="), (divergent, "whole block", "T.clear")]:
        with pytest.raises(pytile.CompileError, match=message) as error:
            pytile.compile(program)
        assert line in error.value.loc.text


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_loop_that_only_reads_a_tile_has_its_barrier_before_it(backend, rows):
    @T.prim_func
    def main(x: T.Tensor((4, 64), "float32"), count: T.int32, y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((4, 64), "float32"), T.alloc_var("float32")
            T.copy(x, tile)
            for row in T.serial(count):
                total += tile[row, 63 - T.get_thread_binding()]
            y[T.get_thread_binding()] = total + tile[3, 0]

    kernel, x = pytile.compile(main), ints(4, 64)
    assert_array_equal(call(kernel, x, rows, poison(64)), x[:rows, ::-1].sum(0) + x[3, 0])
    assert barriers(kernel) == 1 and "\n  pt::sync();" in kernel.get_kernel_source()
