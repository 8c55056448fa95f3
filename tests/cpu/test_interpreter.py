"""The interpreter on hand-built tile IR, against plain Python and NumPy."""

import itertools
import math

import numpy as np
import pytest
import support
from hypothesis import given, settings
from hypothesis import strategies as st

from pytile import ir
from pytile.core import dtypes
from pytile.cpu import interpreter
from pytile.errors import KernelFault, Loc
from pytile.ir import ONE, ZERO, Load, Region, Span, Store, Var, const, equal, less, op

THREAD, BLOCK, ROW, COLUMN = Var("thread"), Var("block"), Var("i"), Var("j")
HERE = Loc("user.py", 7)


class Tensors(dict):
    def __call__(self, array, dtype=None):
        shape = tuple(map(const, array.shape))
        buffer = ir.Buffer("x", dtype or dtypes.lookup(array.dtype), shape, "global", ir.dense_strides(shape))
        self[buffer] = array
        return buffer

    def run(self, *body, threads=8, blocks=1):
        kernel = ir.Kernel("k", (const(blocks),), (BLOCK,), (threads, 1, 1), (THREAD,), body)
        interpreter.run(ir.Program("p", tuple(self), (), (kernel,)), self)


@pytest.fixture
def tensors():
    return Tensors()


def variable(name="v"):
    buffer = ir.on_chip(name, dtypes.int32, (), "local")
    return buffer, Load(buffer, ()), ir.Allocate(buffer, zeroed=True)


def test_loops_and_jumps_differ_between_threads(tensors):
    def reference(t):
        total = 0
        for i in range(t % 7, t * 2 - 9, t % 4 - 1) if t % 4 != 1 else ():
            if i % 3 == 0:
                continue
            while True:
                total += i
                if total % 2 == 0 or abs(total) > 50:
                    break
            if total > 3 * t:
                break
            total += 1
        return total

    y, (cell, total, allocate) = np.zeros(40, np.int32), variable()
    done = op("or", equal(total % 2, 0), less(50, op("abs", total)))
    body = (
        ir.If(equal(ROW % 3, 0), (ir.Continue(),)),
        ir.Loop((Store(cell, (), total + ROW), ir.If(done, (ir.Break(),)))),
        ir.If(less(THREAD * 3, total), (ir.Break(),)),
        Store(cell, (), total + 1),
    )
    loop = ir.For(ROW, THREAD % 7, THREAD * 2 - 9, THREAD % 4 - 1, body)
    tensors.run(allocate, loop, Store(tensors(y), (THREAD,), total), threads=40)
    assert y.tolist() == [reference(t) for t in range(40)]


def test_a_parallel_that_updates_a_local_deals_its_points_to_threads(tensors):
    y, (cell, total, allocate) = np.zeros(8, np.int32), variable()
    loop = ir.Parallel((ROW, COLUMN), (const(5), const(7)), (Store(cell, (), total + ROW * 7 + COLUMN),))
    tensors.run(allocate, loop, Store(tensors(y), (THREAD,), total))
    assert y.tolist() == [sum(range(t, 35, 8)) for t in range(8)]


def test_a_parallel_sees_its_threads_values_and_has_locals_of_its_own(tensors):
    y, (cell, value, allocate) = np.zeros((5, 7), np.int32), variable()
    body = allocate, ir.If(less(ROW, COLUMN), (Store(cell, (), THREAD),)), Store(tensors(y), (ROW, COLUMN), value)
    tensors.run(ir.Parallel((ROW, COLUMN), (const(5), const(7)), body))
    np.testing.assert_array_equal(y, np.triu(np.arange(35).reshape(5, 7) % 8, 1))


def test_global_edges_are_checked_on_each_axis(tensors):
    x, parent = support.ints(3, 4), support.poison(9, 9)
    expected = parent.copy()
    expected[2:6, 2:7] = np.pad(x, 1)[:4, :5]
    copy = Store(tensors(parent[2:6, 2:7]), (ROW - 1, COLUMN - 1), Load(tensors(x), (ROW - 2, COLUMN - 2)))
    tensors.run(ir.Parallel((ROW, COLUMN), (const(8), const(8)), (copy,)))
    np.testing.assert_array_equal(parent, expected)


spans = st.tuples(st.integers(-7, 9), st.integers(-1, 6), st.sampled_from([-3, -1, 1, 2]))


@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(spans, spans, st.integers(-1, 2), st.booleans())
def test_regions_mean_what_their_address_function_says(rows, columns, plane, transposed):
    x = np.arange(1, 61, dtype=np.int32).reshape(5, 2, 6)
    tensors, y, tile = Tensors(), np.zeros_like(x), np.full((6, 6), -1, np.int32)
    axes = (Span(0, const(rows[1]), rows[2]), Span(2, const(columns[1]), columns[2]))[:: -1 if transposed else 1]
    source, target = (Region(tensors(a), (const(rows[0]), const(plane), const(columns[0])), axes) for a in (x, y))
    box = Region(tensors(tile), (ZERO, ZERO), tuple(Span(*span) for span in enumerate(source.shape)))
    expected_tile, expected_y = tile.copy(), y.copy()
    for point in itertools.product(*(range(extent.value) for extent in source.shape)):
        at = tuple(index.value for index in source.at([const(c) for c in point]))
        if inside := all(0 <= index < extent for index, extent in zip(at, x.shape, strict=True)):
            expected_y[at] = x[at]
        expected_tile[point] = x[at] if inside else 0
    tensors.run(ir.Copy(source, box), ir.Copy(box, target))
    np.testing.assert_array_equal(tile, expected_tile)
    np.testing.assert_array_equal(y, expected_y)


@pytest.mark.parametrize("scope", ["shared", "fragment", "local"])
def test_on_chip_indices_are_checked_only_where_they_are_evaluated(tensors, scope):
    tile, y = ir.on_chip("tile", dtypes.float32, (5,), scope), np.zeros(8, np.float32)
    guarded = op("select", less(THREAD, 5), Load(tile, (THREAD,)), const(1, dtypes.float32))
    tensors.run(ir.Allocate(tile), Store(tensors(y), (THREAD,), guarded))
    np.testing.assert_array_equal(y, [np.nan] * 5 + [1] * 3)
    with pytest.raises(KernelFault, match=r"index 5 .*'tile'") as caught:
        tensors.run(ir.Allocate(tile), ir.Let(Var("v", dtypes.float32), Load(tile, (THREAD,)), loc=HERE))
    assert caught.value.loc == HERE


TILE = ir.on_chip("tile", dtypes.int32, (5,), "shared")


@pytest.mark.parametrize(
    ("message", "stmt"),
    [
        ("region from 2 to 5", ir.Fill(Region(TILE, (BLOCK + 1,), (Span(0, const(4)),)), ONE, loc=HERE)),
        ("only 7 of", ir.If(less(THREAD + BLOCK, 8), (ir.Barrier(loc=HERE),))),
        ("too far", ir.Assert(less(THREAD + BLOCK, 8), "too far", loc=HERE)),
    ],
)
def test_faults_name_the_line_and_the_block(tensors, message, stmt):
    with pytest.raises(KernelFault, match=f"{message}.*block 1") as caught:
        tensors.run(ir.Allocate(TILE), stmt, blocks=2)
    assert caught.value.loc == HERE


@pytest.mark.parametrize("dtype", ["int32", "float16", "bfloat16", "float64"])
@pytest.mark.parametrize(("kind", "combine"), [("add", lambda a, b: a + b), ("max", max), ("store", lambda a, b: b)])
@pytest.mark.parametrize("returns", [False, True])
def test_atomics_happen_once_each_in_thread_order(tensors, dtype, kind, combine, returns):
    bins, values = support.ints(100, dtype="int32", low=-1, high=5), support.ints(100, dtype=dtype)
    cells, olds, old = np.ones(4, dtype), np.zeros(100, dtype), Var("old", dtypes.lookup(dtype))
    expected, expected_olds = cells.copy(), olds.copy()
    for thread, (index, value) in enumerate(zip(bins, values, strict=True)):
        if 0 <= index < 4:
            expected_olds[thread], expected[index] = expected[index], combine(expected[index], value)
    index, value = Load(tensors(bins), (THREAD,)), Load(tensors(values), (THREAD,))
    atomic = ir.Atomic(kind, tensors(cells), (index,), value, result=old if returns else None)
    tensors.run(atomic, *([Store(tensors(olds), (THREAD,), old)] if returns else []), threads=100)
    assert cells.tolist() == expected.tolist() and (not returns or olds.tolist() == expected_olds.tolist())


def test_reductions_and_scans_accumulate_widely_and_skip_nan(tensors):
    x = np.array([[2048, 1, 1, -1], [3, np.nan, -5, 0]], np.float16)
    sums, peaks, scanned = np.full(2, 3, np.float16), np.zeros(4, np.float16), np.zeros_like(x)
    source, *targets = (Region.whole(tensors(array)) for array in (x, sums, peaks, scanned))
    tensors.run(
        ir.Reduce("add", source, targets[0], 1, clear=False, absolute=True),
        ir.Reduce("max", source, targets[1], 0),
        ir.Scan("max_nan", source, targets[2], 1, reverse=True),
    )
    np.testing.assert_array_equal(sums, [2054, np.nan])
    np.testing.assert_array_equal(peaks, [2048, 1, 1, 0])
    np.testing.assert_array_equal(scanned, [[2048, 1, 1, -1], [np.nan, np.nan, 0, 0]])


def test_tfloat32_operands_lose_their_low_bits(tensors):
    a, b, c = (
        np.float32([[1 + 3 * 2**-11], [-1 - 3 * 2**-11], [1 + 2**-11]]),
        np.float32([[2]]),
        np.ones((3, 1), np.float32),
    )
    regions = [Region.whole(tensors(array, dtypes.tfloat32)) for array in (a, b)]
    tensors.run(ir.Gemm(*regions, Region.whole(tensors(c))))
    assert c.ravel().tolist() == [3 + 2**-9, -1 - 2**-9, 3]


def test_a_ballot_counts_the_active_lanes_of_each_warp(tensors):
    y, votes = np.zeros(40, np.uint32), Var("votes", dtypes.uint32)
    ballot = ir.Call("ballot", (const(-1, dtypes.uint32), equal(THREAD % 2, 1)), votes)
    tensors.run(ir.If(less(3, THREAD), (ballot, Store(tensors(y), (THREAD,), votes))), threads=40)
    assert y.tolist() == [0] * 4 + [0xAAAAAAA0] * 28 + [0xAA] * 8


def test_a_view_shares_its_bases_bytes_and_stays_inside_them(tensors):
    x = np.zeros((2, 2), np.float32)
    base = tensors(x)
    view, too_long = (ir.Buffer("view", dtypes.uint16, (const(n),), "global", (ONE,), base) for n in (8, 9))
    tensors.run(Store(view, (const(5),), const(0x7F80, dtypes.uint16)))
    assert x.tolist() == [[0, 0], [math.inf, 0]]
    with pytest.raises(KernelFault, match="outside the memory"):
        tensors.run(ir.Fill(Region.whole(too_long), const(0, dtypes.uint16)))


def test_print_writes_a_line_for_each_thread(tensors, capsys):
    third = op("div", ir.cast(THREAD, dtypes.float32), const(3, dtypes.float32))
    tensors.run(ir.If(less(0, THREAD), (ir.Print(("100% ", THREAD, " ", third)),)), threads=3)
    assert capsys.readouterr().out == "100% 1 0.333333\n100% 2 0.666667\n"
