"""Small constructors for the statements that several passes make."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Layout
from pytile.errors import Loc
from pytile.ir import Body, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.predication import guarded as guarded
from pytile.lower.context import Context
from pytile.target import WARP

MAX_UNROLLED_SLOTS = 256  # a thread has 255 registers; beyond that, unrolling only costs compile time


def parallel(
    ctx: Context,
    extents: Sequence[Expr | int],
    body: Callable[[tuple[Expr, ...]], Iterable[Stmt]],
    loc: Loc | None,
    layout: Layout | None = None,
) -> ir.Parallel:
    """A parallel loop whose statements are `body(coordinates)`."""
    bounds = tuple(map(ir.as_index, extents))
    names = tuple(Var("ijkl"[min(axis, 3)], bound.dtype) for axis, bound in enumerate(bounds))
    ctx.facts.declare_below(names, bounds)
    point = tuple(ir.ZERO if bound == ir.ONE else name for name, bound in zip(names, bounds, strict=True))
    return ir.Parallel(names, bounds, tuple(body(point)), layout=layout, loc=loc)


def copy(ctx: Context, src: Region, dst: Region, loc: Loc | None, layout: Layout | None = None) -> ir.Parallel:
    def move(point: tuple[Expr, ...]) -> Body:
        value = ir.cast(ir.Load(src.buffer, src.at(point)), dst.buffer.dtype)
        return (ir.Store(dst.buffer, dst.at(point), value, loc=loc),)

    return parallel(ctx, dst.shape, move, loc, layout)


def repeat(
    ctx: Context, name: str, extent: int, body: Callable[[Expr], Iterable[Stmt]], kind: ir.LoopKind | None = None
) -> Body:
    """`body(i)` for each i below `extent`: by default unrolled, so that it can index registers."""
    if extent <= 1 and kind != "async":
        return tuple(body(ir.ZERO)) if extent else ()
    var = ctx.facts.counter(name, max(extent, 2))
    kind = kind or ("unrolled" if extent <= MAX_UNROLLED_SLOTS else "rolled")
    return (ir.For(var, ir.ZERO, ir.const(extent), ir.ONE, tuple(body(var)), kind),)


def when(condition: Expr, body: Iterable[Stmt]) -> Body:
    return tuple(body) if condition == ir.TRUE else (ir.If(condition, tuple(body)),)


def selected(values: Sequence[Expr], number: Expr) -> Expr:
    """A tree of selects, with one test for each bit of the number."""
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    is_low = ir.equal(number // half % 2, 0)
    return ir.op("select", is_low, selected(values[:half], number), selected(values[half:], number))


def warp_index(ctx: Context) -> tuple[Var, Stmt]:
    """The warp's number, by way of a shuffle, after which ptxas keeps what follows from it in uniform registers."""
    warp = ctx.facts.counter("warp", ctx.threads // WARP)
    operands = ir.const(-1, dtypes.uint32), ctx.thread // WARP, ir.ZERO, ir.const(WARP)
    return warp, ir.Call("shuffle", operands, warp)


def trip_count(loop: ir.For) -> Expr:
    """For a loop with a constant step. It may be negative."""
    step = ir.static(loop.step)
    assert step
    low, high = (loop.start, loop.stop) if step > 0 else (loop.stop, loop.start)
    distance = high - low
    if ir.static(low) != 0:  # that of an empty range could wrap
        distance = ir.index_op("max", low, high) - low
    return (distance + (abs(step) - 1)) // abs(step)


def unrolled_trips(stmt: Stmt) -> int:
    """Of an unrolled loop that counts up from 0 in ones; else 0."""
    if not isinstance(stmt, ir.For) or (stmt.kind, ir.static(stmt.start), ir.static(stmt.step)) != ("unrolled", 0, 1):
        return 0
    return max(ir.static(stmt.stop) or 0, 0)


def as_one_store(body: Body) -> ir.Store | None:
    """A body that writes one element on every path, as a single store of a conditional expression."""
    if not body:
        return None
    first, rest = body[0], body[1:]
    if isinstance(first, ir.Let) and len(rest) < 4 and (store := as_one_store(rest)):
        return visit.map_operands(store, lambda expr: visit.substitute(expr, {first.var: first.value}))
    if isinstance(first, ir.If) and not rest:
        a, b = as_one_store(first.then), as_one_store(first.otherwise)
        if a and b and (a.buffer, a.indices) == (b.buffer, b.indices):
            return replace(a, value=ir.op("select", first.condition, a.value, b.value))
    return first if isinstance(first, ir.Store) and not rest else None
