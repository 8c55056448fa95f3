"""Hand each parallel loop's points to the threads, and each fragment's elements to their registers.

for i in Parallel(1024):           for r in unrolled(2):
    f[i] = x[i]             ->         for v in vector(4):
                                           f[r * 4 + v] = x[r * 512 + tid * 4 + v]
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core.layout import Layout, Sweep, split
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import ceildiv
from pytile.lower import build
from pytile.lower.analysis.coalesce import MAX_LANES, arithmetic, floor_power_of_two
from pytile.lower.context import Context
from pytile.lower.instructions import wgmma
from pytile.lower.passes import lowering_pass

_SHARED_DIVISIONS = 8
_MAX_UNROLLED_TRIPS = 8
_MAX_STREAMED_SLOTS = 1024
_MUCH_WORK = 128  # operations of one thread
_MAX_UNROLLED_COPIES = 24  # asynchronous copies hold no registers, and fold their addresses when unrolled
_BYTES_IN_FLIGHT = 32  # for each thread


@lowering_pass(requires="stmatrix", provides="thread_code", per_role=True)
def distribute_loops(body: Body, ctx: Context) -> Body:
    def distribute(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.ThreadCode):
            return (stmt,)
        if isinstance(stmt, ir.CpAsyncWait):
            return (ir.Call("cp_async_wait", template=(stmt.pending,), loc=stmt.loc),)
        if isinstance(stmt, ir.WgmmaWait):
            return (ir.ThreadCode(wgmma.wait(stmt.pending, stmt.results, ctx), loc=stmt.loc),)
        if not isinstance(stmt, ir.Parallel):
            return None
        assert isinstance(stmt.layout, (Layout, Sweep))
        ctx.remark(
            "loop-layout",
            stmt.loc,
            f"loop over {[ir.static(e) or '?' for e in stmt.extents]}: {stmt.layout}".replace("'", ""),
        )
        _explain_idle_threads(stmt, stmt.layout, ctx)
        thread_code = (
            _swept(stmt, stmt.layout, ctx) if isinstance(stmt.layout, Sweep) else _held(stmt, stmt.layout, ctx)
        )
        if stmt.eviction:
            thread_code = visit.rewrite(thread_code, lambda inner: _evicting(inner, stmt.eviction))
        return (ir.ThreadCode(thread_code, loc=stmt.loc),)

    return _to_registers(visit.rewrite(body, distribute), lambda held, indices: held.slot(indices), ctx)


def _evicting(stmt: Stmt, eviction: ir.Eviction | None) -> Body | None:
    if isinstance(stmt, ir.For) and stmt.kind in ("vector", "async"):
        return (replace(stmt, eviction=eviction),)
    return None


def _explain_idle_threads(loop: ir.Parallel, layout: Layout | Sweep, ctx: Context) -> None:
    """Of a loop that gives much work to a few threads."""
    each = layout.slot_count if isinstance(layout, Layout) else layout.width
    busy = -(-math.prod(max(ctx.facts.bounds(extent)[1], 1) for extent in loop.extents) // each)
    if 4 * busy <= ctx.threads and (work := each * arithmetic(loop.body)) >= _MUCH_WORK:
        cure = "give T.Parallel more points, as with T.reduce_sum or T.cumsum in place of a serial loop"
        if each > 1 and isinstance(layout, Layout):
            cure = "it follows fragments that a pin or another loop has laid out; on shared tiles all would take part"
        text = f"{busy} of {ctx.threads} threads do this loop's work, about {work:,} operations each; {cure}"
        ctx.remark("threads-idle", loop.loc, text)


def _to_registers(body: Body, slot: Callable[[Layout, tuple[Expr, ...]], Expr | int], ctx: Context) -> Body:
    def register(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        if buffer.scope != "fragment":
            return buffer, indices
        return ctx.flat(buffer), (ir.as_index(slot(ctx.layouts[buffer], indices)),)

    return visit.redirect(body, register)


def _point(loop: ir.Parallel, coordinates: Sequence[Expr | int]) -> dict[Var, Expr]:
    return {var: ir.cast(ir.as_index(c), var.dtype) for var, c in zip(loop.vars, coordinates, strict=True)}


def _at(body: Body, loop: ir.Parallel, point: dict[Var, Expr], axes: Iterable[int], ctx: Context) -> Body:
    """The body at a point, if that lies within the loop's extents on these axes."""
    inside = ir.all_of(*(ir.less(point[loop.vars[axis]], loop.extents[axis]) for axis in axes))
    return build.when(ctx.facts.simplify(inside), visit.substitute_in(body, point))


def at_slot(body: Body, loop: ir.Parallel, layout: Layout, digits: Sequence[Expr], ctx: Context) -> Body:
    """Statements of a loop, at the point that each thread has in one slot."""
    own: dict[tuple[Expr, int, int], Expr] = {
        (loop.vars[axis or 0], extent, stride): digit for (extent, axis, stride), digit in zip(layout.slots, digits)
    }

    def slot(held: Layout, indices: tuple[Expr, ...]) -> Expr | int:
        wanted = [(indices[axis or 0], extent, stride) for extent, axis, stride in held.slots]
        if all(digit in own for digit in wanted):
            return _join([own[digit] for digit in wanted], [digit.extent for digit in held.slots])
        # An element's slot is the same in all the threads, so thread 0's point will do to find it.
        point = _point(loop, layout.coordinates(0, digits))
        return held.slot([visit.substitute(index, point) for index in indices])

    body = _to_registers(body, slot, ctx)
    assert layout.thread_count == ctx.threads
    ragged = [axis for axis, extent in enumerate(loop.extents) if layout.coverage(axis) > (ir.static(extent) or 0)]
    if not ragged and visit.variables(*visit.expressions(body)).isdisjoint(loop.vars):
        return body
    return _at(body, loop, _point(loop, layout.coordinates(ctx.thread, digits)), ragged, ctx)


def _join(digits: Sequence[Expr], extents: Sequence[int]) -> Expr:
    """The number that has these mixed-radix digits, minor first."""
    number, place = ir.as_index(0), 1
    for digit, extent in zip(digits, extents, strict=True):
        number, place = digit * place + number, place * extent
    return number


class _Part(NamedTuple):
    """Some values of a layout's first slot digit, and how much of each slot digit their vector loop takes."""

    first: range
    factors: list[int]


def _parts(loop: ir.Parallel, layout: Layout) -> list[_Part]:
    """A vector is usually a run of neighbouring elements.

    Work within registers needs no neighbours, so there the rest of the row joins in, and more lanes share
    what is common to them. A division gains so much from it that a row's ragged end gets a loop of its own.
    """
    if not layout.slots:
        return [_Part(range(1), [])]
    (extent, axis, stride), factors = layout.slots[0], [1] * len(layout.slots)
    in_registers = not any(access.buffer.in_memory for access in visit.accesses(loop.body))
    whole = min(extent, layout.shape[axis or 0] // stride)
    if in_registers and layout.width == 1 and whole > 1 and _divides(loop):
        lanes = min(floor_power_of_two(whole), _SHARED_DIVISIONS)
        cut = whole - whole % lanes
        parts = _Part(range(cut), [lanes, *factors[1:]]), _Part(range(cut, extent), factors)
        return [part for part in parts if part.first]
    if layout.width > 1:
        factors[0] = math.gcd(layout.width, floor_power_of_two(loop.width or MAX_LANES), MAX_LANES)
    if in_registers and not layout.is_padded:
        for position, digit in enumerate(layout.slots):
            if digit.axis == axis and factors[position] == 1:
                factors[position] = math.gcd(digit.extent, MAX_LANES // math.prod(factors))
    return [_Part(range(extent), factors)]


def _divides(loop: ir.Parallel) -> bool:
    nodes = visit.nodes(*visit.expressions(loop.body))
    return any(isinstance(node, ir.Op) and node.name == "div" for node in nodes)


def _held(loop: ir.Parallel, layout: Layout, ctx: Context) -> Body:
    """A loop with a fragment's kind of layout: one nested loop for each slot digit, around a vector loop."""
    on_fragments = [access for access in visit.accesses(loop.body) if access.buffer.scope == "fragment"]
    indexing = visit.variables(*(index for access in on_fragments for index in access.indices or ()))
    picks_register = [digit.axis is not None and loop.vars[digit.axis] in indexing for digit in layout.slots]
    registers = math.prod(digit.extent for digit, picks in zip(layout.slots, picks_register, strict=True) if picks)
    # More slots than registers can still stay out of local memory, if few are live at once. An accumulator's all are.
    is_accumulator = any(access.buffer in ctx.accumulators for access in on_fragments)
    most = build.MAX_UNROLLED_SLOTS if is_accumulator else _MAX_STREAMED_SLOTS

    replica = zip(layout.threads, layout.thread_digits(ctx.thread), strict=True) if layout.replicas > 1 else ()
    is_first = ir.all_of(*(ir.equal(value, 0) for digit, value in replica if digit.axis is None))
    every_replica = any(access.writes for access in on_fragments)

    def once(stmt: Stmt) -> Iterable[Stmt] | None:
        seen = isinstance(stmt, (ir.Atomic, ir.Print, ir.Assert)) or (
            isinstance(stmt, ir.Store) and stmt.buffer.in_memory
        )
        return build.guarded(stmt, is_first) if seen else None

    body = visit.rewrite(loop.body, once) if every_replica and layout.replicas > 1 else loop.body

    def nest(part: _Part, majors: tuple[Expr, ...] = ()) -> Body:
        first, factors = part
        position = len(layout.slots) - len(majors) - 1
        if position < 0:

            def lane(v: Expr) -> Body:
                digits = [m * f + minor for m, f, minor in zip(majors, factors, split(v, [*factors, 1]))]
                return at_slot(body, loop, layout, [d + first.start for d in digits[:1]] + digits[1:], ctx)

            return build.repeat(ctx, "v", math.prod(factors), lane, "async" if loop.asynchronous else "vector")
        extent, axis, _ = layout.slots[position]
        if picks_register[position]:
            kind: ir.LoopKind = "unrolled" if registers <= most else "rolled"
        else:
            kind = "unrolled" if layout.slot_count <= 8 * _MAX_UNROLLED_TRIPS else "batched"
        name = loop.vars[axis or 0].name
        count = (extent if position else len(first)) // factors[position]
        return build.repeat(ctx, name, count, lambda major: nest(part, (major, *majors)), kind)

    stmts = tuple(stmt for part in _parts(loop, layout) for stmt in nest(part))
    return stmts if every_replica else build.when(is_first, stmts)


def _swept(loop: ir.Parallel, sweep: Sweep, ctx: Context) -> Body:
    """A loop whose vectors are dealt to the threads in turn."""
    facts = ctx.facts
    counts = [ir.index_op("max", extent, 0) for extent in loop.extents]
    counts = [facts.simplify(ceildiv(c, sweep.width) if axis == sweep.axis else c) for axis, c in enumerate(counts)]
    total = facts.simplify(ir.product(counts))

    def deal(number: Expr) -> Body:
        coordinates: list[Expr] = [ir.ZERO] * len(counts)
        moving = [axis for axis in sweep.order if counts[axis] != ir.const(1, counts[axis].dtype)]
        for axis in moving:
            coordinates[axis], number = (
                (number if axis == moving[-1] else number % counts[axis]),
                number // counts[axis],
            )

        def element(v: Expr) -> Body:
            point = [c * sweep.width + v if axis == sweep.axis else c for axis, c in enumerate(coordinates)]
            ragged = counts and facts.simplify(counts[sweep.axis] * sweep.width - loop.extents[sweep.axis])
            return _at(
                loop.body, loop, _point(loop, point), [sweep.axis] if ragged and ir.static(ragged) != 0 else [], ctx
            )

        return build.repeat(ctx, "v", sweep.width, element, "async" if loop.asynchronous else "vector")

    takes_part = ir.less(ctx.thread, sweep.threads) if sweep.threads < ctx.threads else ir.TRUE
    return build.when(takes_part, _in_turns(total, sweep.threads, deal, loop, ctx))


def _in_turns(total: Expr, threads: int, deal: Callable[[Expr], Body], loop: ir.Parallel, ctx: Context) -> Body:
    def turn(count: Expr) -> Body:
        number = count * threads + ctx.thread
        return build.when(ir.less(number, total), deal(number))

    light = not visit.contains(loop.body, (ir.For, ir.Loop))
    trips, batch = ctx.facts.simplify(ceildiv(total, threads)), _narrow_batch(loop) if light else 1
    most = _MAX_UNROLLED_COPIES if loop.asynchronous or batch > 1 else _MAX_UNROLLED_TRIPS
    if (fixed := ir.static(trips)) is not None and fixed <= most:
        return build.repeat(ctx, "turn", fixed, turn, "unrolled" if light else "rolled")
    trips = ctx.facts.simplify(ceildiv(trips, batch))
    count = Var("turn", trips.dtype)
    bounds = ir.const(0, trips.dtype), trips, ir.const(1, trips.dtype)
    ctx.facts.declare_defined(ir.For(count, *bounds, ()))
    body = build.repeat(ctx, "turn", batch, lambda part: turn(count * batch + part))
    return (ir.For(count, *bounds, body, "batched" if light and batch == 1 else "rolled"),)


def _narrow_batch(loop: ir.Parallel) -> int:
    """How many turns of a loop with narrow loads it takes to keep enough bytes in flight; 1 for any other loop."""
    assert isinstance(loop.layout, Sweep)
    reads = {access for access in visit.accesses(loop.body) if access.reads and access.buffer.scope == "global"}
    size = loop.layout.width * sum(access.buffer.dtype.bytes for access in reads)
    return _BYTES_IN_FLIGHT // max(size, 2) if 0 < size <= 4 and not loop.asynchronous else 1
