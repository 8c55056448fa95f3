"""Scans and reductions with the program's own function, and the positions of extrema."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend import tiles
from pytile.frontend.blocks import nest
from pytile.frontend.branches import if_then_else
from pytile.frontend.buffers import Array
from pytile.frontend.builder import current
from pytile.frontend.tiled import Tiled
from pytile.frontend.tiles import Point, Tile, as_tile, new_fragment
from pytile.frontend.values import Value, as_index, as_tuple, cast, convert, describe, is_scalar, named, operand
from pytile.irtools import combines
from pytile.language import _regions as regions
from pytile.language._arguments import axis_number, flag
from pytile.language._values import method
from pytile.target import VECTOR_BYTES, WARP

Function = Callable[..., Any]

_MOST_HELD = 64  # elements of a thread, beyond which a search for an extremum keeps only the best so far


def associative_scan(
    inputs: Any,
    dim: int,
    combine: Function,
    reverse: bool = False,
    *,
    initial: Any = None,
    exclusive: bool = False,
    return_total: bool = False,
) -> Any:
    """The inclusive scan of a tile, or of a tuple of tiles, along `dim`; from the far end if `reverse`.

    `combine(*earlier, *later)` returns a scalar for each input. It must be associative, but need not commute.
    `initial` comes before each line. An `exclusive` scan leaves out each element itself, and begins with `initial`
    or 0. With `return_total`, the result is a pair: the scan, and what T.associative_reduce would give.
    """
    leaves = "exclusive" if flag(exclusive, "exclusive") else "inclusive"
    wants_total = flag(return_total, "return_total")
    both = _scan("T.associative_scan", inputs, dim, combine, reverse, initial, leaves, wants_total)
    return both if wants_total else both[0]


def associative_reduce(inputs: Any, dim: int, combine: Function, reverse: bool = False, *, initial: Any = None) -> Any:
    """The last element of T.associative_scan, without `dim`: a scalar if no axis is left."""
    return _scan("T.associative_reduce", inputs, dim, combine, reverse, initial, "nothing", True)[1]


def combined(combine: ir.Combine, earlier: Sequence[Value], later: Sequence[Value]) -> tuple[Value, ...]:
    """One call of a scan's traced function on scalars. The results have the dtypes of `earlier`."""
    builder = current()
    operands = [cast(each, var.dtype).pure() for each, var in zip((*earlier, *later), combine.earlier * 2, strict=True)]
    bindings, results = combines.applied(combine, [*operands, *combine.free])
    for binding in bindings:
        builder.emit(ir.Let, *binding)
    return tuple(Value(result, builder.block) for result in results)


# ---------------------------------------------------------------------------------- the function


def trace_combine(function: Function, kinds: Sequence[DType]) -> ir.Combine:
    builder, count = current(), len(kinds)
    loc, example = builder.loc, ", ".join(f"{'abcdefgh'[at % 8]}{side}" for side in (1, 2) for at in range(count))
    if not callable(function):
        raise CompileError(f"`combine` must be a function, such as `lambda {example}: ...`, not {describe(function)}")
    try:
        with suppress(ValueError):  # a built-in function may have no signature
            inspect.signature(function).bind(*range(2 * count))
    except TypeError:
        raise CompileError(
            f"`combine` gets {2 * count} scalars, the earlier one of each input and then the later; "
            f"write `def combine({example})`"
        ) from None
    earlier, later = ([ir.Var(side, kind) for kind in kinds] for side in ("earlier", "later"))
    block = builder.open("branch")
    builder.epoch += 1
    returned = function(*(Value(var, block) for var in earlier + later))
    builder.loc, results = loc, as_tuple(returned)
    if any(isinstance(each, Tiled) for each in results):
        raise CompileError(
            "`combine` works on scalars, but returns a tile; pass the tile that it uses as one more input"
        )
    if len(results) != count or not all(map(is_scalar, results)):
        got = f"{len(results)} values" if isinstance(returned, (tuple, list)) else describe(returned)
        got = next((describe(each) for each in results if not is_scalar(each)), got)
        raise CompileError(f"`combine` must return {count} scalar{'s' * (count > 1)}, one for each input, not {got}")
    names = [builder.let("both", _as_input(each, kind).use(), False) for each, kind in zip(results, kinds)]
    builder.close()
    builder.epoch += 1
    return combines.of_statements(earlier, later, block.freeze(), names)


def _as_input(result: object, kind: DType) -> Value:
    scalar = operand(result)
    if (scalar.dtype.is_float if isinstance(scalar, Value) else isinstance(scalar, float)) and not kind.is_float:
        raise CompileError(
            f"`combine` returns a float for an input of {kind}, and its results are its next arguments; "
            'convert that input first, as in `a.astype("float32")`'
        )
    return cast(scalar, kind)


# ---------------------------------------------------------------------------------- scans


def _scan(
    what: str, inputs: Any, dim: object, function: Function, reverse: object, initial: Any, leaves: Any, totals: bool
) -> tuple[Any, Any]:
    """The scan and the totals, each in the form of `inputs`; None for what is not wanted."""
    current(what).on_device(what)
    given = [as_tile(each, f"an input of {what}").storable() for each in as_tuple(inputs)]
    if not given:
        raise CompileError(f"{what} needs at least one input")
    shape = tiles.broadcast(*(tile.shape for tile in given))
    axis = axis_number(dim, len(shape), f"a value of shape {shape}")
    kinds = [dtypes.accumulator(tile.dtype) if tile.dtype.is_float else tile.dtype for tile in given]
    if initial is not None and len(as_tuple(initial)) != len(given):
        raise CompileError(f"`initial` needs a scalar or a tile for each of the {len(given)} inputs, in a tuple")
    combine = trace_combine(function, kinds)
    scanned, carried = _run(given, axis, combine, leaves, totals, flag(reverse, "reverse"), initial)

    def results(values: list[Tile]) -> Any:
        each = [value if value.ndim else value.at(()) for value in values]
        each = [value if value.dtype is tile.dtype else value.astype(tile.dtype) for value, tile in zip(each, given)]
        return tuple(each) if isinstance(inputs, (tuple, list)) else each[0]

    return results(scanned) if leaves != "nothing" else None, results(carried) if totals else None


def _run(
    given: Sequence[Tile],
    axis: int,
    combine: ir.Combine,
    leaves: Any = "nothing",
    totals: bool = True,
    reverse: bool = False,
    initial: Any = None,
) -> tuple[list[Tile], list[Tile]]:
    builder, shape = current(), tiles.broadcast(*(tile.shape for tile in given))
    starts = () if initial is None else as_tuple(initial)
    is_local = any(isinstance(each, Tile) and each.is_local for each in (*given, *starts))

    def held(shape: tuple[int, ...], values: Sequence[object], name: str) -> list[Array]:
        arrays = [new_fragment(shape, x.dtype, is_local, tile.may_be_exact) for x, tile in zip(combine.earlier, given)]
        for array, value in zip(arrays, values):
            builder.name_once(array.buffer, name)
            tiles.store(array, value)
        return arrays

    arrays = held(shape, given, "terms")
    carries = held(shape[:axis] + shape[axis + 1 :], starts, "initial") if starts or totals else []
    whole = [tuple(array.region for array in each) for each in (arrays, carries)]
    continues = ir.TRUE if starts else ir.FALSE
    scan = ir.BlockScan(combine, whole[0], axis, reverse, leaves, whole[1], continues, totals, combine.free)
    if arrays[0].buffer.scope == "local":
        _per_thread(scan)
    else:
        builder.append(replace(scan, loc=builder.loc))
        builder.epoch += 1
    return list(map(Tile.held, arrays)), list(map(Tile.held, carries))


def _per_thread(scan: ir.BlockScan) -> None:
    """Serial loops for local arrays."""
    loc, axis, shape = current().loc, scan.axis, scan.tiles[0].shape
    cells = (replace(ir.on_chip("running", x.buffer.dtype, (), "local"), carries=x.buffer.carries) for x in scan.tiles)
    running = list(map(ir.Region.whole, cells))

    def line(others: regions.Point) -> ir.Body:
        (step,) = regions.counters([shape[axis]])
        point = (*others[:axis], shape[axis] - 1 - step if scan.reverse else step, *others[axis:])
        operands = [*(regions.load(each, ()) for each in running), *(regions.load(each, point) for each in scan.tiles)]
        bindings, both = combines.applied(scan.combine, [*operands, *scan.captured])
        before, own = ([var for var, _ in bindings[at : at + len(both)]] for at in (0, len(both)))
        through = [ir.op("select", ir.op("or", scan.continues, ir.less(0, step)), *pair) for pair in zip(both, own)]
        each: list[ir.Stmt] = [ir.Let(*binding, loc=loc) for binding in bindings]
        each += [regions.store(cell, (), value) for cell, value in zip(running, through)]
        each += [
            regions.store(t, point, v) for t, v in zip(scan.tiles, before if scan.leaves == "exclusive" else through)
        ]
        starts = zip(running, scan.carries if scan.continues == ir.TRUE else ())
        return (
            *(ir.Allocate(cell.buffer, zeroed=True, loc=loc) for cell in running),
            *(regions.store(cell, (), regions.load(carry, others)) for cell, carry in starts),
            *nest([step], [shape[axis]], tuple(each), loc),
            *(regions.store(carry, others, regions.load(cell, ())) for cell, carry in zip(running, scan.carries)),
        )

    regions.per_thread(shape[:axis] + shape[axis + 1 :], line)


# ---------------------------------------------------------------------------------- extrema


@method
def argmax(tile: Tile, dim: object = None, keepdim: bool = False) -> Any:
    return _position(tile, dim, keepdim, lambda a, b: a >= b)


@method
def argmin(tile: Tile, dim: object = None, keepdim: bool = False) -> Any:
    return _position(tile, dim, keepdim, lambda a, b: a <= b)


def _position(tile: Tile, dim: object, keepdim: object, matches: Function) -> Any:
    """Of the first element that `matches` all the others; without `dim`, in row-major order. NaN beats any number."""
    tile = tile.storable()
    shape, kind = tile.shape, dtypes.accumulator(tile.dtype) if tile.dtype.is_float else tile.dtype
    axes = list(range(tile.ndim)) if dim is None else [axis_number(dim, tile.ndim, f"a value of shape {shape}")]

    def beats(new: Value, old: Value) -> Value:
        return ~matches(old, new) & (old == old) if kind.is_float else ~matches(old, new)

    def better(a: Value, i: Value, b: Value, j: Value) -> tuple[Value, Value]:
        is_b = named(if_then_else(j < i, ~beats(a, b), beats(b, a)), "is_better")
        return if_then_else(is_b, b, a), if_then_else(is_b, j, i)

    def number(point: Point) -> Value:
        terms = (point[at] * math.prod(shape[a] for a in axes if a > at) for at in axes)
        return convert(sum(terms, as_index(0, "an index")), dtypes.int32)

    pair = _best_of_strides(tile, max(axes, key=shape.__getitem__), kind, beats, number) if axes else None
    pair = pair or [tile, tiles.formula(shape, dtypes.int32, number, tile.is_local)]
    for axis in reversed(axes):
        pair = _run(pair, axis, trace_combine(better, [kind, dtypes.int32])._replace(commutes=True))[1]
    if flag(keepdim, "keepdim") and tile.ndim:
        return pair[1][tuple(None if axis in axes else slice(None) for axis in range(tile.ndim))]
    return pair[1] if pair[1].ndim else pair[1].at(())


def _best_of_strides(tile: Tile, axis: int, kind: DType, beats: Function, number: Function) -> list[Tile] | None:
    """For a tile that would crowd the registers: one with a short `axis`, whose points have each walked the long one.

    A walk meets the elements in order, so it compares no indices.
    """
    builder, length, size = current(), tile.shape[axis], math.prod(tile.shape)
    threads = -(-math.prod(builder.on_device("argmax").threads) // WARP) * WARP
    vector = VECTOR_BYTES // max(tile.dtype.bytes, 2)
    unit = 8 * vector if axis == tile.ndim - 1 else 1  # a line of the cache
    stride = max(1, threads * vector * length // size // unit) * unit
    if tile.is_local or builder.block.in_parallel or size <= _MOST_HELD * threads or 2 * stride > length:
        return None

    def walk(point: Point) -> tuple[Value, Value]:
        def at(step: Value) -> Point:
            return *point[:axis], step * stride + point[axis], *point[axis + 1 :]

        best, found = (ir.on_chip(*each, (), "local") for each in (("best", kind), ("found", dtypes.int32)))
        builder.emit(ir.Allocate, best := replace(best, carries=tile.may_be_exact))
        builder.emit(ir.Allocate, found, True)
        builder.emit(ir.Store, best, (), cast(tile.at(at(Value(ir.ZERO))), kind).use())
        steps = length // stride
        for first, end, has_all in ((1, steps, True), (steps, -(-length // stride), False)):
            if first == end:
                continue
            block = builder.open("loop")
            step = Value(ir.Var("step"), block)
            new = named(cast(tile.at(at(step)), kind), "element")
            is_new = named(beats(new, Value(builder.let("so_far", ir.Load(best, ()), False), block)), "is_better").use()
            for cell, value in ((best, new), (found, step)):
                builder.emit(ir.Store, cell, (), ir.op("select", is_new, value.use(), ir.Load(cell, ())))
            builder.close()
            assert isinstance(step.expr, ir.Var)
            loop = ir.For(step.expr, ir.const(first), ir.const(end), ir.ONE, block.freeze(), "batched", loc=builder.loc)
            if has_all:
                builder.append(loop)
            else:
                builder.emit(ir.If, (point[axis] < length % stride).use(), (loop,))
        last, step = (Value(builder.let(cell.name, ir.Load(cell, ()), False), builder.block) for cell in (best, found))
        return last, number(at(step))

    return list(tiles.define((*tile.shape[:axis], stride, *tile.shape[axis + 1 :]), walk))
