"""T.Pipelined gives the serial values. They cannot show a lost overlap, so the remarks and the PTX are read too."""

import re

import numpy as np
import pytest
from inspection import fallback_ids, fallbacks, portable, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, target_at_hand

import pytile
import pytile.language as T
from benchmarks import workloads

ROWS, WIDTH = 10, 256
Rows, Row = T.Tensor((ROWS, WIDTH), "float32"), T.Tensor((WIDTH,), "float32")


@T.macro
def absorb(total, tile):
    """Reads what other threads loaded, and gives each iteration a weight of its own."""
    for i in T.Parallel(WIDTH):
        total[i] = 2 * total[i] + tile[WIDTH - 1 - i]


def absorbed(tiles):
    total = np.zeros(WIDTH)
    for tile in tiles:
        total = 2 * total + tile[::-1]
    return total


def around(body):
    """The program that runs a macro on x, a scalar n, a shared tile full of fives, and a total."""

    @T.prim_func
    def main(x: Rows, n: T.int32, y: Row):
        with T.Kernel(1, threads=48):
            tile, total = T.alloc_shared((WIDTH,), "float32"), T.alloc_fragment((WIDTH,), "float32")
            T.clear(total)
            T.fill(tile, 5)
            body(x, n, tile, total)
            T.copy(total, y)

    return main


def assert_absorbs(body, tiles, scalars):
    """`tiles(x, n)` lists what the serial loop absorbs."""
    kernel, x = portable(around(body)), ints(ROWS, WIDTH)
    for n in scalars:
        assert_array_equal(call(kernel, x, n, poison(WIDTH)), absorbed(tiles(x.copy(), n)), f"n = {n}")


@pytest.mark.parametrize("stages", range(5))
def test_every_trip_count_up_to_twice_the_stages(backend, stages):
    @T.macro
    def body(x, n, tile, total):
        for k in T.Pipelined(n, num_stages=stages):
            T.copy(x[k, :], tile)
            absorb(total, tile)

    assert_absorbs(body, lambda x, n: x[: max(n, 0)], range(-1, 2 * stages + 2))


@pytest.mark.parametrize("stages", [2, 4])
def test_consecutive_loops_with_constant_trip_counts(backend, stages):
    @T.macro
    def body(x, n, tile, total):
        for trips in (0, 1, 3, 9):
            for k in T.Pipelined(trips, num_stages=stages):
                T.copy(x[k, :], tile)
                absorb(total, tile)

    assert_absorbs(body, lambda x, n: [*x[:1], *x[:3], *x[:9]], [0])


# Loops whose copies must be asynchronous, and what each absorbs.

ASYNCHRONOUS = {}
LIMITS = [0, 2 * WIDTH + 128, 2 * WIDTH + 129, 6 * WIDTH + 3, ROWS * WIDTH]
TRIPS = [0, 1, 2, 5, 9]


def asynchronous(tiles, scalars, level="cg"):
    """Copies of 16 bytes have the cache level "cg", and narrower ones "ca"."""

    def register(body):
        ASYNCHRONOUS[body.__name__] = T.macro(body), tiles, scalars, level

    return register


def below(x, n, otherwise=0):
    return np.where(np.arange(x.size).reshape(x.shape) < n, x, otherwise)


@asynchronous(below, LIMITS)
def if_and_else(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            if k * WIDTH + i < n:
                tile[i] = x[k, i]
            else:
                tile[i] = 0
        absorb(total, tile)


@asynchronous(below, LIMITS)
def zero_first_with_a_named_index(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        start = k * WIDTH
        for i in T.Parallel(WIDTH):
            index = start + i
            if index >= n:
                tile[i] = 0.0
            else:
                tile[i] = x[k, i]
        absorb(total, tile)


@asynchronous(below, LIMITS)
def if_then_else(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = T.if_then_else(k * WIDTH + i < n, x[k, i], 0)
        absorb(total, tile)


@asynchronous(lambda x, n: below(x, n) * (np.arange(ROWS) != 1)[:, None], LIMITS)
def conditional_expression(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = x[k, i] if k != 1 and i < n - k * WIDTH else 0
        absorb(total, tile)


@asynchronous(lambda x, n: below(x, n).reshape(ROWS, 4, 64)[:, ::-1].reshape(x.shape), LIMITS)
def with_computed_indices(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i, j in T.Parallel(4, 64):
            tile[(3 - i) * 64 + j] = x[k, i * 64 + j] if k * WIDTH + i * 64 + j < n else 0
        absorb(total, tile)


@asynchronous(lambda x, n: x - below(x, n), LIMITS, "ca")
def a_lower_bound_goes_element_by_element(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = x[k, i] if k * WIDTH + i >= n else 0
        absorb(total, tile)


@asynchronous(lambda x, n: np.pad(x, [(0, 3), (0, WIDTH)])[n : n + 4, 100 : 100 + WIDTH], TRIPS)
def past_both_edges(x, n, tile, total):
    for k in T.Pipelined(n, n + 4, num_stages=3):
        T.copy(x[k, 100], tile)
        absorb(total, tile)


@asynchronous(lambda x, n: [x[k] for outer in range(n) for k in range(outer)], [0, 1, 3, 5])
def inside_a_serial_loop(x, n, tile, total):
    for outer in range(n):
        for k in T.Pipelined(outer, num_stages=3):
            T.copy(x[k, :], tile)
            absorb(total, tile)


@asynchronous(lambda x, n: [x[k] for outer in range(n) for k in (*range(outer), 9 - outer)], [0, 1, 5])
def nested(x, n, tile, total):
    other = T.alloc_shared((WIDTH,), "float32")
    for outer in T.Pipelined(n, num_stages=2):
        T.copy(x[9 - outer, :], other)
        for k in T.Pipelined(outer, num_stages=3):
            T.copy(x[k, :], tile)
            absorb(total, tile)
        absorb(total, other)


@asynchronous(lambda x, n: [x[k] for k in range(n) if k % 3 != 1], TRIPS)
def in_a_branch(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        if k % 3 != 1:
            T.copy(x[k, :], tile)
            absorb(total, tile)


@asynchronous(lambda x, n: [x[k] for k in range(n) if k != 1], TRIPS)
def with_break_and_continue(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        T.copy(x[k, :], tile)
        if k >= n:
            break
        if k == 1:
            continue
        absorb(total, tile)


@asynchronous(lambda x, n: x[abs(x[0, :n]).astype(int)], TRIPS)
def through_a_table_that_nothing_changes(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[T.int32(abs(x[0, k])), :], tile)
        absorb(total, tile)


@asynchronous(lambda x, n: x[:n].cumsum(1), TRIPS)
def changed_after_the_copy(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[k, :], tile)
        T.cumsum(tile)
        absorb(total, tile)


@pytest.mark.parametrize("name", ASYNCHRONOUS)
def test_an_asynchronous_copy_gives_the_serial_values(backend, name):
    assert_absorbs(*ASYNCHRONOUS[name][:3])


@pytest.mark.parametrize("name", ASYNCHRONOUS)
def test_an_asynchronous_copy_is_in_the_remarks_and_the_ptx(name):
    body, _, _, level = ASYNCHRONOUS[name]
    kernel = pytile.compile(around(body), arch="sm_80")
    assert "`tile`" in remarks(kernel, "pipeline") and "3 stages" in remarks(kernel, "pipeline")
    assert not fallbacks(kernel)
    assert f"cp.async.{level}.shared.global" in kernel.get_ptx() and "cp.async.wait_group 1" in kernel.get_ptx()


# Loops whose copies must not be, and the reason that explain() gives.

SYNCHRONOUS = {}


def synchronous(reason, tiles, scalars):
    def register(body):
        SYNCHRONOUS[body.__name__] = T.macro(body), tiles, scalars, reason

    return register


@synchronous("write zero where the guard fails", lambda x, n: np.where(np.arange(WIDTH) < n, x, 5), [0, 129, WIDTH])
def no_fallback(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            if i < n:
                tile[i] = x[k, i]
        absorb(total, tile)


@synchronous("unchanged or write zero", lambda x, n: below(x, n, 1), LIMITS)
def a_fallback_of_one(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = x[k, i] if k * WIDTH + i < n else 1
        absorb(total, tile)


@synchronous("unchanged or write zero", below, LIMITS)
def a_fallback_of_negative_zero(x, n, tile, total):
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = x[k, i] if k * WIDTH + i < n else -0.0
        absorb(total, tile)


@synchronous("only part of `tile`", lambda x, n: np.where(np.arange(WIDTH) < 128, x, 5)[:n], TRIPS)
def half_of_the_tile(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[k, :128], tile[:128])
        absorb(total, tile)


@synchronous("only part of `tile`", lambda x, n: np.where(np.arange(WIDTH) < 128, x, 5)[:n], TRIPS)
def half_of_the_tile_twice(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i % 128] = x[k, i % 128]
        absorb(total, tile)


@synchronous("`row`, which the loop may change", lambda x, n: x[np.arange(n) * 3 % ROWS], TRIPS)
def an_index_that_the_loop_changes(x, n, tile, total):
    row = T.alloc_var("int32")
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[row, :], tile)
        row = (row + 3) % ROWS
        absorb(total, tile)


@synchronous("`left`, which the loop may change", below, LIMITS)
def a_guard_that_the_loop_changes(x, n, tile, total):
    left = T.alloc_var("int32", init=n)
    for k in T.Pipelined(ROWS, num_stages=3):
        for i in T.Parallel(WIDTH):
            tile[i] = x[k, i] if i < left else 0
        left -= WIDTH
        absorb(total, tile)


@synchronous("`x`, which the loop may change", lambda x, n: x.cumsum(0)[:n], TRIPS)
def reads_what_it_wrote(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[k, :], tile)
        for i in T.Parallel(WIDTH):
            x[k + 1, i] += tile[i]
        absorb(total, tile)


@synchronous("before the copy", lambda x, n: [np.full(WIDTH, 5), *x][:n], TRIPS)
def read_before_the_copy(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        absorb(total, tile)
        T.copy(x[k, :], tile)


@synchronous("outside its branch", lambda x, n: x[np.arange(n) // 2 * 2], TRIPS)
def kept_from_an_earlier_iteration(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        if k % 2 == 0:
            T.copy(x[k, :], tile)
        absorb(total, tile)


@synchronous("read after the loop", lambda x, n: [*x[:n], x[n - 1] if n else np.full(WIDTH, 5)], TRIPS)
def read_after_the_loop(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[k, :], tile)
        absorb(total, tile)
    absorb(total, tile)


@synchronous("contiguous and aligned", lambda x, n: x[:n, ::-1], TRIPS)
def reversed_rows(x, n, tile, total):
    for k in T.Pipelined(n, num_stages=3):
        T.copy(x[k, ::-1], tile)
        absorb(total, tile)


@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_a_synchronous_copy_gives_the_serial_values(backend, name):
    assert_absorbs(*SYNCHRONOUS[name][:3])


@pytest.mark.parametrize("name", SYNCHRONOUS)
def test_a_synchronous_copy_says_why_at_its_line(name):
    body, _, _, reason = SYNCHRONOUS[name]
    kernel = pytile.compile(around(body), arch="sm_80")
    (remark,) = (remark for remark in kernel.remarks if remark.fallback)
    assert remark.id == "copy-synchronous" and reason in remark.text
    assert remark.loc.text.strip().startswith(("T.copy(x", "for i in T.Parallel"))
    assert "cp.async" not in kernel.get_ptx()


@pytest.mark.parametrize("dtype", ["int8", "float16", "bfloat16", "float8_e5m2", "float64"])
@pytest.mark.parametrize("zero", [0, 0.0])
def test_a_zero_of_any_spelling_keeps_any_dtype_asynchronous(dtype, zero):
    @T.prim_func
    def main(x: T.Tensor((8, 16, 64), dtype), n: T.int32, y: T.Tensor((8, 16, 64), dtype)):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((16, 64), dtype)
            for k in T.Pipelined(8, num_stages=3):
                for i, j in T.Parallel(16, 64):
                    tile[i, j] = T.if_then_else(i < n and j < n, x[k, i, j], zero)
                T.copy(tile, y[k, ::-1, :])

    kernel = pytile.compile(main, arch="sm_80")
    assert not fallbacks(kernel)
    assert "cp.async.cg.shared.global" in kernel.get_ptx()


def test_a_tensor_that_is_also_the_output_is_not_prefetched(backend):
    @T.prim_func
    def main(x: Rows, y: Rows):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((WIDTH,), "float32")
            for k in T.Pipelined(ROWS - 1, num_stages=3):
                T.copy(x[k, :], tile)
                T.copy(tile[::-1], y[k + 1, :])

    x = ints(ROWS, WIDTH)
    want = [x[0, :: (-1) ** k].copy() for k in range(ROWS)]
    portable(main)(x, x)
    assert_array_equal(x, want)


def too_many_stages():
    return workloads.matmul(128, 128, 1024, bk=128, stages=8)  # 64 KB a stage


@pytest.mark.parametrize("arch, stages", [("sm_86", 1), ("sm_80", 2), ("sm_90a", 3)])
def test_stages_that_do_not_fit_are_dropped_with_a_remark(arch, stages):
    kernel = portable(too_many_stages(), arch=arch)
    assert fallback_ids(kernel) == ["fewer-stages"]
    assert re.findall(r"\d+", remarks(kernel, "fewer-stages")) == ["8", str(stages)]


def test_stages_that_do_not_fit_change_no_value(backend):
    a, b = ints(128, 1024, dtype="float16", low=-1, high=2), ints(1024, 128, dtype="float16", low=-1, high=2)
    got = call(portable(too_many_stages()), a, b, poison(128, 128, dtype="float16"))
    assert_array_equal(got, a.astype("float32") @ b.astype("float32"))


@pytest.mark.parametrize("low", [0, 67])
def test_a_flat_hand_written_copy_feeds_a_gemm(backend, low):
    @T.prim_func
    def main(x: T.Tensor((64, 512), "float16"), n: T.int32, c: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(sums)
            for k in T.Pipelined(8, num_stages=3):
                for e in T.Parallel(64 * 64):
                    column = k * 64 + e % 64
                    tile[e // 64, e % 64] = x[e // 64, column] if low <= column < n else 0
                T.gemm(tile, tile, sums, transpose_B=True)
            T.copy(sums, c)

    kernel, x = pytile.compile(main), ints(64, 512)
    assert_array_equal(call(kernel, x.astype("float16"), 301, poison(64, 64)), x[:, low:301] @ x[:, low:301].T)
    # cp.async can cut a vector short, but cannot skip its start, nor copy a single 16-bit element.
    kernel = pytile.compile(main, arch="sm_80")
    assert fallback_ids(kernel) == (["copy-synchronous"] if low else [])
    assert not low or "prefix of each vector" in remarks(kernel, "copy-synchronous")


@pytest.mark.parametrize("guarded", [False, True])
def test_one_parallel_loop_may_load_two_tiles(backend, guarded):
    @T.macro
    def body(x, n, tile, total):
        other = T.alloc_shared((WIDTH,), "float32")
        for k in T.Pipelined(n, num_stages=3):
            for i in T.Parallel(WIDTH):
                if not guarded or k != 1:
                    tile[i] = x[k, i]
                    other[i] = x[k + 1, i]
                else:
                    tile[i] = 0
                    other[i] = 0
            absorb(total, tile)
            absorb(total, other)

    def tiles(x, n):
        return [x[k + side] * (not guarded or k != 1) for k in range(n) for side in (0, 1)]

    assert "`tile`, `other`" in remarks(portable(around(body)), "pipeline")
    assert_absorbs(body, tiles, [0, 1, 7])


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize("rows", [1, 3])
def test_only_the_vector_that_ends_a_tensor_is_copied_by_elements(backend, dtype, rows):
    @T.prim_func
    def main(x: T.StridedTensor((rows, 203), (208, 1), dtype), y: T.Tensor((rows, 256), dtype)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((rows, 64), dtype)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(x[0, k * 64], tile, coalesced_width=4)
                T.copy(tile, y[0, k * 64])

    kernel, x = portable(main), ints(rows, 208, dtype=dtype)[:, :203]
    assert not fallbacks(kernel)
    if target_at_hand().has_cp_async:
        assert "pt::cp_async_last<4>" in kernel.get_kernel_source() and "pt::cp_async<4>" in kernel.get_kernel_source()
    kernel(x, y := poison(rows, 256, dtype=dtype))
    assert_array_equal(y, np.pad(x, ((0, 0), (0, 53))))


@pytest.mark.parametrize("rows, in_flight", [(16, 1), (128, 0)])
def test_a_loop_with_little_arithmetic_starts_a_copy_before_it_waits(backend, rows, in_flight):
    @T.prim_func
    def main(
        a: T.Tensor((rows, 32), "float16"), b: T.Tensor((5, 32, 32), "float16"), c: T.Tensor((rows, 32), "float32")
    ):
        with T.Kernel(1, threads=64):
            left, right = T.alloc_shared((rows, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((rows, 32), "float32")
            T.copy(a, left)
            T.clear(total)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(b[k, :, :], right)
                T.gemm(left, right, total)
            T.copy(total, c)

    kernel, a, b = portable(main), ints(rows, 32, dtype="float16"), ints(5, 32, 32, dtype="float16")
    assert_array_equal(call(kernel, a, b, poison(rows, 32)), a.astype("float32") @ b.sum(0))
    if target_at_hand().has_cp_async:
        assert max(map(int, re.findall(r"cp.async.wait_group (\d)", kernel.get_ptx()))) == in_flight


@pytest.mark.parametrize("scope", ["shared", "fragment"])
@pytest.mark.parametrize("change", [None, "table", "tensor"])
def test_a_table_of_rows_is_read_from_its_tensor_unless_either_changes(backend, scope, change):
    @T.prim_func
    def main(x: Rows, rows: T.Tensor((2, 6), "int32"), y: Row):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((WIDTH,), "float32"), T.alloc_fragment((WIDTH,), "float32")
            wanted = getattr(T, f"alloc_{scope}")((6,), "int32")
            T.copy(rows[1, :], wanted)
            T.clear(total)
            if change:
                T.fill(wanted if change == "table" else rows[1, :], 2)
            for k in T.Pipelined(6, num_stages=3):
                if wanted[k] >= 0:
                    T.copy(x[wanted[k], :], tile)
                    absorb(total, tile)
            T.copy(total, y)

    kernel, x, rows = portable(main), ints(ROWS, WIDTH), np.int32([[0] * 6, [9, -1, 3, 3, -1, 0]])
    want = absorbed(x[[2] * 6 if change == "table" else [9, 3, 3, 0]])
    assert_array_equal(call(kernel, x, rows, poison(WIDTH)), want)
    assert bool(remarks(kernel, "pipeline")) == (change is None)


def test_the_first_copies_start_before_earlier_loads_are_awaited(backend):
    @T.prim_func
    def main(x: Rows, count: T.Tensor((1,), "int32"), y: Row):
        with T.Kernel(1, threads=64):
            first, tile = T.alloc_shared((WIDTH,), "float32"), T.alloc_shared((WIDTH,), "float32")
            total = T.alloc_fragment((WIDTH,), "float32")
            T.copy(x[9, :], first)
            T.clear(total)
            trips = count[0]
            for k in T.Pipelined(trips, num_stages=3):
                T.copy(x[k, :], tile)
                absorb(total, tile)
            absorb(total, first)
            T.copy(total, y)

    kernel, x = portable(main), ints(ROWS, WIDTH)
    for trips in (0, 1, 5):
        assert_array_equal(call(kernel, x, np.int32([trips]), poison(WIDTH)), absorbed([*x[:trips], x[9]]))
    source = kernel.get_kernel_source()
    if target_at_hand().has_cp_async:
        assert source.index("cp_async<4>(tile") < source.index("cp_async_wait")
