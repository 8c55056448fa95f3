"""wgmma adds 8-bit floats with fewer bits than float32, so it is given only short sums, and threads add those up.

    Gemm(a, b, c)   ->   for each 128 of K:
                             Gemm(a[:, k], b[k, :], part, clear)
                             for i, j in Parallel(M, N): c[i, j] += part[i, j]

Where registers are scarce, `part` takes some of the columns at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.instructions import sparse, wgmma
from pytile.lower.instructions.registers import room_for_fragments

_DEPTH = 128  # terms of one short sum
_NARROWEST = 32  # columns of a part that is not all of them: with fewer, wgmma mostly waits for its first operand


def find_long(body: Body, ctx: Context) -> set[ir.Gemm]:
    """The GEMMs of 8-bit floats whose sums may have more terms than wgmma should be given."""
    if ctx.options.fast_math or not ctx.target.has_wgmma or not any(map(_is_at_risk, visit.walk(body))):
        return set()
    flow = _Zeros(ctx)
    flow.forward(body, frozenset())
    return {gemm for gemm, trips in flow.trips.items() if trips * wgmma.extents(gemm)[2] > _DEPTH}


def _is_at_risk(stmt: Stmt) -> bool:
    """An asynchronous GEMM names its instruction, and so means whatever that does."""
    if not isinstance(stmt, ir.Gemm) or stmt.asynchronous:
        return False
    return stmt.a.buffer.dtype.is_float and stmt.a.buffer.dtype.bytes == 1


class _Zeros(Flow[frozenset[Buffer]]):
    """The buffers that hold only zeros on every path. It notes how many `trips` of each GEMM may go into one sum."""

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        self.ctx = ctx
        self.trips: dict[ir.Gemm, float] = {}
        self.periods: dict[ir.Gemm, float] = {}

    def join(self, *states: frozenset[Buffer]) -> frozenset[Buffer]:
        return frozenset.intersection(*states)

    def transfer(self, stmt: Stmt, state: frozenset[Buffer]) -> frozenset[Buffer]:
        if isinstance(stmt, ir.Allocate):
            return state | {stmt.buffer} if stmt.zeroed else state - {stmt.buffer}
        if cleared := _cleared(stmt):
            return state | {cleared}
        if isinstance(stmt, ir.For):
            for gemm in stmt.body:
                if isinstance(gemm, ir.Gemm) and _is_at_risk(gemm):
                    self.periods[gemm] = _clearing_period(gemm, stmt, gemm.c.buffer in state, self.ctx)
        if isinstance(stmt, ir.Gemm) and _is_at_risk(stmt):
            starts_from_zero = stmt.clear == ir.TRUE or stmt.c.buffer in state
            trips = 1 if starts_from_zero else self.periods.get(stmt, math.inf)
            self.trips[stmt] = max(trips, self.trips.get(stmt, 1))
        return state - {access.buffer for access in stmt.effects() if access.writes}


def _cleared(stmt: Stmt) -> Buffer | None:
    if not isinstance(stmt, ir.Fill) or stmt.dst != Region.whole(stmt.dst.buffer):
        return None
    return stmt.dst.buffer if isinstance(stmt.value, ir.Const) and stmt.value.value == 0 else None


def _clearing_period(gemm: ir.Gemm, loop: ir.For, enters_with_zeros: bool, ctx: Context) -> float:
    """The most trips of a loop between two clearings, for a program that adds up short sums itself."""
    sums = gemm.c.buffer
    others = (stmt for stmt in visit.walk(loop.body) if stmt is not gemm and not _cleared(stmt))
    if any(access.writes and access.buffer is sums for stmt in others for access in stmt.effects()):
        return math.inf
    at_first = ctx.facts.simplify(visit.substitute(gemm.clear, {loop.var: loop.start}))
    if loop.step != ir.ONE or visit.jumps_out(loop.body) or not (enters_with_zeros or at_first == ir.TRUE):
        return math.inf
    branches = [stmt for stmt in loop.body if isinstance(stmt, ir.If) and sums in map(_cleared, stmt.then)]
    return min(_period(each, loop.var, ctx) for each in (gemm.clear, *(stmt.condition for stmt in branches)))


def _period(condition: Expr, counter: ir.Var, ctx: Context) -> float:
    """`p`, of `(counter + c) % p == r`."""
    match condition:
        case ir.Op(name="eq", args=(ir.Op(name="mod", args=(count, ir.Const(value=p))), ir.Const(value=r))):
            return p if 0 <= r < p and ctx.facts.linear(count).terms == {counter: 1} else math.inf
    return math.inf


def columns_at_a_time(gemm: ir.Gemm, ctx: Context) -> int | str:
    """The width of the widest part that fits the registers, or why there is none."""
    m, n, k = wgmma.extents(gemm)
    across, is_held = wgmma.warpgroup_grid(m, ctx)[1], gemm.a.buffer.scope == "fragment"
    if is_held and k > _DEPTH:
        return f"its sums of 8-bit floats are precise only {_DEPTH} terms at a time, and a fragment cannot be cut there"
    spare = room_for_fragments(ctx) * ctx.threads - m * n - is_held * m * k * across // 4
    narrower = range(n - 8, _NARROWEST - 1, -8) if across == 1 else ()  # or its threads would not be those of the sums
    fitting = (width for width in (n, *narrower) if n % width == 0 and m * width <= spare)
    return next(fitting, "precise sums of 8-bit floats need a second accumulator, which does not fit the registers")


def in_parts(gemm: ir.Gemm, ctx: Context) -> Iterator[Stmt]:
    """For a GEMM whose plan is wgmma, into a whole fragment."""
    (m, n, k), width, c, loc = wgmma.extents(gemm), columns_at_a_time(gemm, ctx), gemm.c.buffer, gemm.loc
    assert gemm.plan and isinstance(width, int)
    part = ir.on_chip(f"{c.name}_part", c.dtype, (m, width), "fragment")
    ctx.accumulators[part], ctx.pinned_layouts[part] = gemm.plan, wgmma.accumulator_layout((m, width), gemm.plan.grid)
    ctx.remark(
        "fp8-sums", loc, f"adds up the 8-bit products in float32, {min(k, _DEPTH)} of K and {width} columns at a time"
    )

    def add_part(left: int) -> Stmt:
        def add(at: tuple[Expr, ...]) -> Body:
            to = at[0], at[1] + left
            return (ir.Store(c, to, ir.op("add", ir.Load(c, to), ir.Load(part, at)), loc=loc),)

        return build.parallel(ctx, (m, width), add, loc, ctx.pinned_layouts[part])

    if gemm.clear != ir.FALSE:
        yield from build.when(gemm.clear, [ir.Fill(gemm.c, ir.const(0, c.dtype), loc=loc)])
    yield ir.Allocate(part, loc=loc)
    for first in range(0, k, _DEPTH):
        depth, spread = min(_DEPTH, k - first), 2 if gemm.metadata else 1
        for left in range(0, n, width):
            a, b = _box(gemm.a, (0, first), (m, depth)), _box(gemm.b, (first * spread, left), (depth * spread, width))
            metadata = sparse.part(gemm, first, depth)
            yield replace(gemm, a=a, b=b, c=Region.whole(part), clear=ir.TRUE, metadata=metadata)
            yield add_part(left)


def _box(region: Region, start: tuple[int, int], shape: tuple[int, int]) -> Region:
    spans = tuple(span._replace(extent=ir.const(extent)) for span, extent in zip(region.spans, shape, strict=True))
    return Region(region.buffer, region.at([ir.const(at) for at in start]), spans)
