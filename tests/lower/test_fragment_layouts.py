"""Layouts follow what a fragment's indices walk; what cannot follow moves by shuffles, or is staged once."""

import re

import numpy as np
import pytest
from inspection import access_widths, barriers, fallback_ids, remark_ids, remarks
from numpy.testing import assert_allclose, assert_array_equal
from support import call, ints, poison, scan_reference, target_at_hand

import pytile
import pytile.language as T


def shuffles(kernel):
    return len(re.findall(r"shfl\.sync", kernel.get_ptx()))


def assert_in_registers(kernel):
    assert not re.search(r"\.shared|bar\.sync", kernel.get_ptx()) and not fallback_ids(kernel)
    assert not any(used.stack_bytes for used in kernel.resources().values())


@pytest.mark.parametrize("rows, columns", [(8, 512), (32, 128), (3, 100)])
@pytest.mark.parametrize("is_constant", [True, False])
def test_rows_that_a_serial_loop_walks_stay_in_each_threads_registers(backend, rows, columns, is_constant):
    @T.prim_func
    def main(x: T.Tensor((rows, columns), "float32"), count: T.int32):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((rows, columns), "float32")
            T.copy(x, tile)
            for row in T.serial(1, rows if is_constant else count):
                for j in T.Parallel(columns):
                    tile[row, j] += tile[row - 1, j]
            T.copy(tile, x)

    kernel, x = pytile.compile(main), ints(rows, columns)
    assert_array_equal(call(kernel, x.copy(), rows), x.cumsum(0))
    if is_constant or rows < 8:
        assert_in_registers(kernel)
    else:  # whichever is cheaper, no trip copies the tile
        assert "every trip" not in remarks(kernel, "fragment-staged")


COLUMNS = {
    "windows": (lambda j, k: j + 4 * k, 4),
    "interleaved": (lambda j, k: 4 * j + k, 16),
    "halves": (lambda j, k: (j + 32 * k) % 64, 64),
    "pairs": (lambda j, k: j ^ k % 2, 64),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_columns_that_one_point_combines_lie_on_one_thread(backend, name):
    column, count = COLUMNS[name]

    @T.prim_func
    def main(x: T.Tensor((32, 64), "float32"), y: T.Tensor((32, count), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((32, 64), "float32")
            T.copy(x, tile)
            for i, j in T.Parallel(32, count):
                y[i, j] = tile[i, column(j, 0)] * tile[i, column(j, 3)]

    kernel, x, j = pytile.compile(main), ints(32, 64), np.arange(count)
    assert_array_equal(call(kernel, x, poison(32, count)), x[:, column(j, 0)] * x[:, column(j, 3)])
    assert_in_registers(kernel)


def test_a_long_walk_along_a_gemms_operand_is_unrolled(backend):
    @T.prim_func
    def main(a: T.Tensor((32, 128), "tfloat32"), c: T.Tensor((32, 32), "float32"), y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=128):
            left, right = T.alloc_fragment((32, 128), "tfloat32"), T.alloc_shared((32, 128), "tfloat32")
            product, squares = T.alloc_fragment((32, 32), "float32"), T.alloc_fragment((32, 4), "float32")
            T.copy(a, left)
            T.copy(a, right)
            T.clear(squares)
            for group in T.serial(32):
                for i, j in T.Parallel(32, 4):
                    squares[i, j] += left[i, group * 4 + j] * left[i, group * 4 + j]
            T.gemm(left, right, product, transpose_B=True, clear_accum=True)
            T.copy(product, c)
            T.copy(squares, y)

    kernel, a = pytile.compile(main), ints(32, 128)
    assert_array_equal(call(kernel, a, poison(32, 32), poison(32, 4)), (a * a).reshape(32, 32, 4).sum(1))
    if target_at_hand().has_ampere_mma:
        assert not fallback_ids(kernel) and not shuffles(kernel) and barriers(kernel) == 1


@pytest.mark.parametrize("threads", [1, 40, 96])
def test_scalar_code_keeps_small_fragments_in_every_thread(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((16, 4), "float32"), n: T.int32, y: T.Tensor((256,), "float32")):
        with T.Kernel(1, threads=threads):
            total, weights = T.alloc_fragment((1,), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(x[0, :], weights)
            total[0] = 0
            for k in T.serial(n):
                total[0] += x[k, 1] * weights[k % 4]
                if total[0] > 9:
                    total[0] -= 9
            weights[n % 4] = total[0]
            for i in T.Parallel(256):
                y[i] = weights[i % 4] + total[0]

    kernel, x, total = pytile.compile(main), ints(16, 4), 0
    for k in range(14):
        total += x[k, 1] * x[0, k % 4]
        total -= 9 * (total > 9)
    assert_array_equal(call(kernel, x, 14, poison(256)), np.tile([*x[0, :2], total, x[0, 3]], 64) + total)
    assert_in_registers(kernel)


def test_a_computed_index_selects_among_a_threads_own_registers(backend):
    @T.prim_func
    def main(x: T.Tensor((128, 4), "float32"), at: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((128, 4), "float32")
            T.copy(x, tile)
            for i in T.Parallel(128):
                tile[i, at[i]] += tile[i, 3 - at[i]]
            T.copy(tile, x)

    kernel, x, at, i = pytile.compile(main), ints(128, 4), ints(128, dtype="int32", low=0, high=4), np.arange(128)
    got = x.copy()
    kernel(got, at)
    x[i, at] += x[i, 3 - at]
    assert_array_equal(got, x)
    assert_in_registers(kernel)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
def test_lanes_of_one_warp_exchange_by_shuffles(backend, dtype):
    @T.prim_func
    def main(x: T.Tensor((4, 32), dtype), shift: T.int32, y: T.Tensor((4, 32), dtype)):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((4, 32), dtype)
            T.copy(x, tile)
            for i, j in T.Parallel(4, 32):
                y[i, j] = tile[i, j] - tile[i, (j + shift) % 32]

    kernel, x = pytile.compile(main), ints(4, 32, dtype=dtype)
    assert_array_equal(call(kernel, x, 45, poison(4, 32, dtype=dtype)), x - np.roll(x, -13, 1))
    assert_in_registers(kernel)
    assert "`tile`" in remarks(kernel, "fragment-shuffled") and shuffles(kernel) == (2 if dtype == "float64" else 1)


def test_a_reduction_ends_before_its_results_are_shuffled(backend):
    @T.prim_func
    def main(x: T.Tensor((32, 16), "float32"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            tile, sums = T.alloc_fragment((32, 16), "float32"), T.alloc_fragment((32,), "float32")
            T.annotate_layout({tile: T.Fragment((32, 16), lambda i, j: (i % 16 * 2 + j // 8, i // 16 * 8 + j % 8))})
            T.annotate_layout({sums: T.Fragment((32,), lambda i: (i, 0))})
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            T.copy(sums, y)

    kernel, x = pytile.compile(main), ints(32, 16)
    assert_array_equal(call(kernel, x, poison(32)), x.sum(1))
    assert "`sums_part`" in remarks(kernel, "fragment-shuffled")


def test_a_loop_is_laid_out_around_a_fragment_that_all_its_rows_read(backend):
    @T.prim_func
    def main(mix: T.Tensor((4, 4), "float32"), x: T.Tensor((4, 256), "float16"), y: T.Tensor((4, 256), "float16")):
        with T.Kernel(1, threads=128):
            weights, rows = T.alloc_fragment((4, 4), "float32"), T.alloc_fragment((4, 256), "float32")
            mixed = T.alloc_fragment((4, 256), "float32")
            T.copy(mix, weights)
            T.copy(x, rows)
            T.clear(mixed)
            for i, j in T.Parallel(4, 256):
                for k in T.serial(4):
                    mixed[i, j] += weights[i, k] * rows[k, j]
            T.copy(mixed, y)

    kernel, mix, x = pytile.compile(main), ints(4, 4), ints(4, 256, dtype="float16")
    assert_array_equal(call(kernel, mix, x, poison(4, 256, dtype="float16")), mix @ x)
    assert_in_registers(kernel)


@pytest.mark.parametrize("threads", [97, 128])
def test_one_element_is_stored_by_the_thread_that_holds_it(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((1024,), "float32"), at: T.Tensor((3,), "int32"), y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=threads):
            tile = T.alloc_fragment((1024,), "float32")
            T.copy(x, tile)
            for k in T.serial(3):
                tile[at[k]] = 50 + k
            T.copy(tile, y)

    kernel, x, at = pytile.compile(main), ints(1024), np.array([1023, 0, 421], "int32")
    got = call(kernel, x, at, poison(1024))
    x[at] = 50, 51, 52
    assert_array_equal(got, x)
    assert_in_registers(kernel)


@pytest.mark.parametrize("writes", [False, True])
def test_staging_leaves_the_loops_that_change_no_register(backend, writes):
    @T.prim_func
    def main(x: T.Tensor((1024,), "float32"), n: T.int32, y: T.Tensor((8, 1024), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((1024,), "float32")
            T.copy(x, tile)
            for k in T.serial(n):
                for i in T.Parallel(1024):
                    y[k, i] = tile[(i + 77 * k) % 1024]
                    if writes:
                        tile[(i + 77 * k) % 1024] += i
            T.copy(tile, y[7, :])

    kernel, x = pytile.compile(main), ints(1024)
    got = call(kernel, x, 7, poison(8, 1024))
    for k in range(7):
        assert_array_equal(got[k], np.roll(x, -77 * k))
        x += writes * np.roll(np.arange(1024), 77 * k)
    assert_array_equal(got[7], x)
    assert f"(4,096 bytes {'there and back' if writes else 'one way'}, " in remarks(kernel, "fragment-staged")
    assert remark_ids(kernel).count("fragment-staged") == 1


def test_a_fragment_that_changes_in_every_trip_stages_only_the_row_that_is_read(backend):
    @T.prim_func
    def main(x: T.Tensor((64, 64), "int32"), n: T.int32):
        with T.Kernel(1, threads=256):
            tile, row = T.alloc_fragment((64, 64), "int32"), T.alloc_shared((64,), "int32")
            T.copy(x, tile)
            for k in T.serial(n):
                for j in T.Parallel(64):
                    row[j] = tile[k, 63 - j] - tile[k, j]
                for i, j in T.Parallel(64, 64):
                    tile[i, j] += row[j] * i
            T.copy(tile, x)

    kernel, x = pytile.compile(main), ints(64, 64, dtype="int32")
    got = call(kernel, x.copy(), 5)
    for k in range(5):
        x += np.outer(np.arange(64, dtype="int32"), x[k, ::-1] - x[k])
    assert_array_equal(got, x)
    assert "(256 bytes one way in every trip" in remarks(kernel, "fragment-staged")


def test_a_small_tile_fills_the_threads(backend):
    @T.prim_func
    def main(x: T.Tensor((8, 128), "float16"), y: T.Tensor((128,), "float32"), z: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=128):
            total = T.alloc_fragment((128,), "float32")
            T.clear(total)
            for row in T.serial(8):
                for j in T.Parallel(128):
                    total[j] += T.exp(T.cast(x[row, j], "float32"))
            T.copy(total, y)
            for j in T.Parallel(128):
                z[j] = T.exp(T.cast(x[0, j], "float32"))

    kernel, x, y, z = pytile.compile(main), ints(8, 128, dtype="float16"), poison(128), poison(128)
    kernel(x, y, z)
    assert_allclose(z, np.exp(x[0], dtype="float32"), rtol=1e-6)
    assert_allclose(y, np.exp(x, dtype="float32").sum(0), rtol=1e-6)
    assert access_widths(kernel, "ld.global") == {2} and access_widths(kernel, "st.global") == {4}


def test_a_tiny_tile_takes_one_warp_and_reduces_over_the_lanes_that_hold_it(backend):
    @T.prim_func
    def main(x: T.Tensor((4, 4), "float32"), y: T.Tensor((4, 4), "float32")):
        with T.Kernel(1, threads=128):
            tile = T.alloc_fragment((4, 4), "float32")
            across, down = T.alloc_fragment((4,), "float32"), T.alloc_fragment((4,), "float32")
            T.copy(x, tile)
            for _ in T.serial(2):
                T.reduce_max(tile, across, dim=1)
                T.reduce_max(tile, down, dim=0)
                for i, j in T.Parallel(4, 4):
                    tile[i, j] += across[i] - down[j]
            T.copy(tile, y)

    kernel, x = pytile.compile(main), ints(4, 4)
    got = call(kernel, x, poison(4, 4))
    for _ in range(2):
        x += x.max(1, keepdims=True) - x.max(0)
    assert_array_equal(got, x)
    assert shuffles(kernel) <= 2 * 4 and "32 of the 128" in remarks(kernel, "fewer-threads")


def test_more_slots_than_registers_need_no_stack_if_few_are_live(backend):
    @T.prim_func
    def main(x: T.Tensor((160, 256), "float16"), y: T.Tensor((160,), "float32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_fragment((160, 256), "float32"), T.alloc_fragment((160,), "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums, dim=1)
            T.copy(sums, y)

    kernel, x = pytile.compile(main), ints(160, 256, dtype="float16")
    assert_array_equal(call(kernel, x, poison(160)), x.sum(1, dtype="float32"))
    assert not any(used.stack_bytes for used in kernel.resources().values())


@pytest.mark.parametrize("shape, axis", [((8, 256), 1), ((16, 24), 1), ((5, 100), 1), ((16, 128), 0), ((30,), 0)])
@pytest.mark.parametrize("op, reverse", [("cumsum", False), ("cummax", True)])
def test_a_fragment_is_scanned_where_it_lies(backend, shape, axis, op, reverse):
    @T.prim_func
    def main(x: T.Tensor(shape, "float16"), y: T.Tensor(shape, "float32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_fragment(shape, "float16"), T.alloc_fragment(shape, "float32")
            T.copy(x, tile)
            getattr(T, op)(tile, sums, dim=axis, reverse=reverse)
            T.copy(sums, y)

    kernel, x = pytile.compile(main), ints(*shape, dtype="float16", low=-99, high=99)
    assert_array_equal(call(kernel, x, poison(*shape)), scan_reference(x.astype("float32"), op, axis, reverse))
    if shape == (16, 128):  # a warp takes whole rows, in vectors, so the warps' totals must meet
        assert kernel.get_ptx().count("bar.sync") == 1 and not fallback_ids(kernel)
    else:
        assert_in_registers(kernel)


def test_a_loop_over_part_of_an_accumulator_runs_where_that_part_lies(backend):
    @T.prim_func
    def main(a: T.Tensor((64, 16), "float16"), k: T.int32, y: T.Tensor((34, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, product = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, product, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(16, 32):
                product[i + 40, 63 - 2 * j] += i
            T.copy(product[32:64, :], y[0:32, :])
            T.copy(product[k, :], y[32, :])
            T.copy(product[:, k], y[33, :])

    kernel, a = pytile.compile(main), ints(64, 16, dtype="float16")
    want = a.astype("float32") @ a.T
    want[40:56, ::-2] += np.arange(16)[:, None]
    assert_array_equal(call(kernel, a, 43, poison(34, 64)), np.vstack([want[32:], want[43], want[:, 43]]))
    assert not fallback_ids(kernel) and "fragment-shuffled" not in remark_ids(kernel)
    assert "st.shared" not in kernel.get_ptx() or not target_at_hand().has_cp_async


def test_a_serial_loop_over_independent_rows_leaves_each_row_to_a_warp(backend):
    @T.prim_func
    def main(x: T.Tensor((16, 128), "float32"), scale: T.Tensor((16,), "float32"), y: T.Tensor((16, 128), "float32")):
        with T.Kernel(1, threads=128):
            tile, top = T.alloc_fragment((16, 128), "float32"), T.alloc_fragment((16,), "float32")
            for i in T.serial(16):
                factor = scale[i]
                for j in T.Parallel(128):
                    tile[i, j] = x[i, j] * factor
            T.reduce_max(tile, top, dim=1)
            for i in T.serial(16):
                for j in T.Parallel(128):
                    tile[i, j] -= top[i]
                T.copy(tile[i, :], y[i, :])

    kernel, x, scale = pytile.compile(main), ints(16, 128), ints(16)
    want = x * scale[:, None]
    assert_array_equal(call(kernel, x, scale, poison(16, 128)), want - want.max(1, keepdims=True))
    assert_in_registers(kernel)
    assert access_widths(kernel, "st.global") == {16}


@pytest.mark.parametrize("rows", [2, 128])
def test_much_work_for_few_threads_is_explained(rows):
    @T.prim_func
    def main(x: T.Tensor((rows, 512), "float32"), y: T.Tensor((512,), "float32")):
        with T.Kernel(1, threads=128):
            T.clear(y)
            for i in T.Parallel(rows):
                for j in T.serial(512):
                    y[i] += x[i, j]

    told = remarks(pytile.compile(main, arch="sm_90a"), "threads-idle")
    assert "2 of 128 threads" in told and "512 operations" in told if rows == 2 else not told


def test_slots_that_the_lane_picks_by_equality_stay_in_registers(backend):
    @T.prim_func
    def main(x: T.Tensor((2, 64, 8), "float32"), y: T.Tensor((64, 16), "float32")):
        with T.Kernel(1, threads=64):
            t, held = T.get_thread_binding(), T.alloc_local((16,), "float32")
            padded = T.alloc_shared((2, 64, 9), "float32")
            T.copy(x, padded[:, :, :8])
            T.clear(held)
            for k in T.unroll(2):
                for v in T.unroll(8):
                    if k == t // 2 % 2:
                        held[k * 8 + v] = padded[k, t, v]
            for v in T.unroll(16):
                y[t, v] = held[v]

    kernel, x = pytile.compile(main), ints(2, 64, 8)
    want = np.hstack([x[k] * (np.arange(64) // 2 % 2 == k)[:, None] for k in range(2)])
    assert_array_equal(call(kernel, x, poison(64, 16)), want)
    assert [used.stack_bytes for used in kernel.resources().values()] == [0]
