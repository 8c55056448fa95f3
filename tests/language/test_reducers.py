"""Reducers: each iteration counts once, wherever the threads and their replicas are."""

import numpy as np
import pytest
from inspection import barriers, fallbacks, remark_ids
from support import call, ints, poison, run, target_at_hand
from tracing import assert_refused, device

import pytile
import pytile.language as T

UFUNCS = {
    "sum": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "bitand": np.bitwise_and,
    "bitor": np.bitwise_or,
    "bitxor": np.bitwise_xor,
}


@pytest.mark.parametrize("threads", [7, 96, 256])
def test_a_gemv_combines_once_after_its_loop(backend, threads):
    @T.prim_func
    def gemv(a: T.Tensor((20, 200), "float16"), x: T.Tensor((200,), "float16"), y: T.Tensor((20,), "float32")):
        with T.Kernel(2, threads=threads) as block:
            total, tile = T.alloc_reducer(16, "float32", replication="all"), T.alloc_shared((16, 64), "float16")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[block * 16, k * 64], tile)
                for i, j in T.Parallel(16, 64):
                    total[i] += tile[i, j] * x[k * 64 + j]
            T.finalize_reducer(total)
            T.copy(total, y[block * 16])

    a, x, kernel = ints(20, 200, dtype="float16"), ints(200, dtype="float16"), pytile.compile(gemv)
    assert np.array_equal(call(kernel, a, x, poison(20)), a.astype("float32") @ x)
    source, last = kernel.get_kernel_source(), "cp_async_wait" if target_at_hand().has_cp_async else "tile_next"
    assert not fallbacks(kernel) and source.index("pt::reduce_") > source.rindex(last)


@pytest.mark.parametrize(
    "op, dtype",
    [
        ("sum", "float16"),
        ("max", "bfloat16"),
        ("min", "uint8"),
        ("bitand", "int16"),
        ("bitor", "uint64"),
        ("bitxor", "int32"),
    ],
)
def test_each_operator_by_rows_by_columns_and_as_a_histogram(backend, op, dtype):
    @T.prim_func
    def main(x: T.Tensor((6, 10), dtype), bins: T.Tensor((6, 10), "int32"), y: T.Tensor((3, 10), dtype)):
        with T.Kernel(1, threads=70):
            tile = T.alloc_fragment((6, 10), dtype)
            reducers = [T.alloc_reducer(10, dtype, op) for _ in range(3)]
            T.copy(x, tile)
            for reducer, init in zip(reducers, (3, None, 3)):
                T.reducer_init(reducer, init)
            for i, j in T.Parallel(6, 10):
                for reducer, index in zip(reducers, (9 - i, j, bins[i, j])):
                    T.reducer_update(reducer[index], tile[i, j])
            for row, reducer in enumerate(reducers):
                T.finalize_reducer(reducer, y[row, :])

    x, bins, ufunc = ints(6, 10, dtype=dtype, low=1, high=16), ints(6, 10, dtype="int32", low=0, high=10), UFUNCS[op]
    expected = np.full((3, 10), 3).astype(dtype)
    ufunc.at(expected[0], 9 - np.indices(x.shape)[0], x)
    expected[1] = ufunc.reduce(x, 0)
    ufunc.at(expected[2], bins, x)
    assert np.array_equal(run(main, x, bins, poison(3, 10, dtype=dtype)), expected)


def test_short_loops_conditions_and_run_time_extents(backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int32"), y: T.Tensor((6,), "int32")):
        with T.Kernel(1, threads=64):
            few, total = T.alloc_fragment(8, "int32"), T.alloc_reducer(6, "int32")
            T.copy(x[0], few)
            T.reducer_init(total)
            for i in T.Parallel(8):
                total[0] = few[i] + total[0] - 1
                few[i] = few[i] * 2
            for i in T.Parallel(n):
                if x[i] > 0:
                    total[1] += x[i]
            for i in T.Parallel(8):
                if i < 2:
                    for k in range(3):
                        total[i + 4] -= few[i] * k
            for k in range(2, 4):
                for i in T.Parallel(8):
                    total[k] += few[i] + k
            T.finalize_reducer(total, y)

    x = ints(700, dtype="int32")
    few, kernel = x[:8].sum(), pytile.compile(main)
    expected = [few - 8, x[x > 0].sum(), 2 * few + 16, 2 * few + 24, -6 * x[0], -6 * x[1]]
    assert call(kernel, x, poison(6, dtype="int32")).tolist() == expected
    assert "reducer-atomics" not in remark_ids(kernel)


def test_rows_and_columns_that_are_both_counted_at_run_time(backend):
    m, n = T.dynamic("m, n")

    @T.prim_func
    def main(x: T.Tensor((m, n), "int32"), y: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=64):
            rows, first = T.alloc_reducer(8, "int32"), T.alloc_reducer(8, "int32")
            for i, j in T.Parallel(m, n):
                rows[i] += x[i, j]
                if j < 8:
                    first[j] += x[i, j]
            T.finalize_reducer(rows, y[0, :])
            T.finalize_reducer(first, y[1, :])

    x = ints(5, 300, dtype="int32")
    assert np.array_equal(run(main, x, poison(2, 8, dtype="int32")), [np.pad(x.sum(1), (0, 3)), x.sum(0)[:8]])


def test_a_reducer_that_each_trip_starts_and_reads(backend):
    @T.prim_func
    def main(x: T.Tensor((3, 50), "float32")):
        with T.Kernel(1):
            greatest = T.alloc_reducer(1, "float32", "max")
            for k in range(3):
                for i in T.Parallel(50):
                    greatest[0] = T.max(greatest[0], x[k, i])
                T.finalize_reducer(greatest)
                for i in T.Parallel(50):
                    x[k, i] -= greatest[0]

    x = ints(3, 50) + np.float32([[-20], [5], [-9]])
    assert np.array_equal(run(main, x), x - np.maximum.accumulate(x.max(1))[:, None])


@pytest.mark.parametrize(
    "body, words",
    [
        ("T.alloc_reducer(1, 'float32', 'mean')", "op must be one of"),
        ("T.alloc_reducer(1, 'float32', 'bitor')", "integer dtype"),
        ("T.reducer_init(T.alloc_fragment(1, 'int32'))", "what T.alloc_reducer gave"),
        ("T.reducer_update(x[0], 1)", "element of a reducer"),
        ("r = T.alloc_reducer(1, 'int32')\nT.reducer_update(r[0], 1)", "put it inside one"),
        ("r = T.alloc_reducer(1, 'int32')\nfor i in T.Parallel(8):\n    r[0] = T.max(r[0], x[i])", "not an update"),
        ("r = T.alloc_reducer(1, 'int32')\nfor i in T.Parallel(8):\n    r[0] = x[i] - r[0]", "not an update"),
        ("T.finalize_reducer(T.alloc_reducer(1, 'int32'), batch=0)", "at least 1"),
    ],
)
def test_refusals(body, words):
    assert_refused(device, body, words)


def test_a_reducer_is_updated_through_its_slices_and_references(backend):
    @T.macro
    def bump(place: T.Ref):
        place += 100

    @T.prim_func
    def main(x: T.Tensor((2, 50), "int32"), y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=48):
            bins = T.alloc_reducer((2, 4), "int32")
            for i, j in T.Parallel(2, 50):
                bins[i][x[i, j]] += 1
                T.reducer_update(bins[:, ::-1][i][3 - x[i, j]], 10)
                bump(bins[i, x[i, j]])
            T.finalize_reducer(bins, y)

    x = ints(2, 50, dtype="int32", low=0, high=4)
    assert np.array_equal(run(main, x, poison(2, 4, dtype="int32")), [111 * np.bincount(row, minlength=4) for row in x])


def test_an_update_may_add_what_a_macro_with_effects_gives(backend):
    @T.macro
    def noted(seen, i, j, value):
        seen[i, j] = value
        return value * 2

    @T.prim_func
    def main(x: T.Tensor((8, 9), "int32"), seen: T.Tensor((8, 9), "int32"), y: T.Tensor((2, 8), "int32")):
        with T.Kernel(1, threads=48):
            rows, bins = T.alloc_reducer((8,), "int32"), T.alloc_reducer((8,), "int32", op="max")
            T.reducer_init(bins, 0)
            for i, j in T.Parallel(8, 9):
                rows[i] += noted(seen, i, j, x[i, j])
                bins[j % 8] = T.max(bins[j % 8], noted(seen, i, j, x[i, j]))
            T.finalize_reducer(rows, y[0, :])
            T.finalize_reducer(bins, y[1, :])

    x = ints(8, 9, dtype="int32", low=0, high=99)
    most = [x[:, j::8].max() for j in range(8)]
    assert np.array_equal(run(main, x, x * 0, poison(2, 8, dtype="int32")), 2 * np.stack([x.sum(1), most]))


@pytest.mark.parametrize("threads", [20, 96, 128])
@pytest.mark.parametrize("op", ["sum", "max"])
def test_computed_indices_go_to_bins_in_registers(backend, op, threads):
    @T.prim_func
    def main(x: T.Tensor((3, 6, 48), "float32"), bins: T.Tensor((6, 48), "int32"), y: T.Tensor((3, 6, 5), "float32")):
        with T.Kernel(1, threads=threads):
            thirds, by_data, by_rows = (T.alloc_reducer((6, 5), "float32", op) for _ in range(3))
            for k in range(3):
                for i, j in T.Parallel(6, 48):
                    T.reducer_update(thirds[4, 1 + T.min(2, j // 8)], x[k, i, j])
                    T.reducer_update(by_data[j % 2, bins[i, j]], x[k, i, j])
                    T.reducer_update(by_rows[i, bins[i, j]], x[k, i, j])
            for row, reducer in enumerate((thirds, by_data, by_rows)):
                T.finalize_reducer(reducer, y[row, :, :])

    x, bins, kernel = ints(3, 6, 48, low=-99, high=99), ints(6, 48, dtype="int32", low=0, high=5), pytile.compile(main)
    (i, j), expected = np.indices((6, 48)), np.full((3, 6, 5), 0 if op == "sum" else -np.inf, "float32")
    for result, at in zip(expected, [(i * 0 + 4, 1 + np.minimum(2, j // 8)), (j % 2, bins), (i, bins)]):
        UFUNCS[op].at(result, at, UFUNCS[op].reduce(x))
    assert np.array_equal(call(kernel, x, bins, poison(3, 6, 5)), expected)
    assert "reducer-atomics" not in remark_ids(kernel)


def test_short_serial_loops_name_the_bins_and_all_are_combined_once(backend):
    @T.prim_func
    def main(a: T.Tensor((4, 1024), "float32"), blocks: T.int32, y: T.Tensor((5, 4), "float32")):
        with T.Kernel(1, threads=128):
            products, sums = T.alloc_reducer((4, 4), "float32"), T.alloc_reducer(4, "float32")
            for block in range(blocks):
                for row in T.serial(4):
                    for column in T.serial(4):
                        for k in T.Parallel(512):
                            products[row, column] += a[row, block * 512 + k] * a[column, block * 512 + k]
                for k in T.Parallel(512):
                    for row in T.serial(4):
                        sums[3 - row] += a[row, block * 512 + k]
            T.finalize_reducer(products, y[:4, :])
            T.finalize_reducer(sums, y[4, :])

    a, kernel = ints(4, 1024), pytile.compile(main)
    assert np.array_equal(call(kernel, a, 2, poison(5, 4)), [*(a @ a.T), a.sum(1)[::-1]])
    assert barriers(kernel) == 1 and not fallbacks(kernel)


def test_too_many_bins_are_updated_by_atomics_and_say_so():
    @T.prim_func
    def main(bins: T.Tensor((4096,), "int32"), y: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            counts = T.alloc_reducer(256, "int32")
            for i in T.Parallel(4096):
                counts[bins[i]] += 1
            T.finalize_reducer(counts, y)

    assert "reducer-atomics" in remark_ids(pytile.compile(main, arch="sm_80"))
