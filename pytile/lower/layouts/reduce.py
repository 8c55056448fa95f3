"""Finish each reducing loop: slots combine in the loop itself, lanes by shuffle, warps through shared memory.

                                     part[:] = identity                    (every register)
    for i, j in Parallel(m, n),      for i, j in Parallel(m, n): ...
      reducing into part: ...  ->    part[:] = reduce_lanes(part[:])
                                     warps[i, w] = part[i]                 (if warps share a row)
                                     part[i] = warps[i, 0] + warps[i, 1] + ...

The order is fixed, and every replica of the result ends with the same bits.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import reduce

from pytile import ir
from pytile.core.layout import Digit, Layout
from pytile.core.operators import IDENTITIES
from pytile.errors import Loc
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.layouts.ownership import link
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

_FEW_WARPS = 12  # whose results a thread reads and combines in fewer instructions than a round of shuffles takes


@lowering_pass(requires="own_elements", provides="reductions", per_role=True)
def finish_reductions(body: Body, ctx: Context) -> Body:
    """A part starts where it is allocated, and is finished before the first other loop that reads it."""
    loops = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel)]
    unfinished = {part: (loop, op) for loop in loops for part, op in loop.reductions}

    def finish(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in unfinished:
            return stmt, _start(stmt.buffer, unfinished[stmt.buffer][1], stmt.loc, ctx)
        if not isinstance(stmt, ir.Parallel):
            return None
        read = dict.fromkeys(access.buffer for access in visit.accesses(stmt.body))
        due = [part for part in read if part in unfinished and unfinished[part][0] is not stmt]
        before = [each for part in due for each in _finish(part, *unfinished.pop(part), ctx)]
        return *before, replace(stmt, reductions=()) if stmt.reductions else stmt

    return visit.rewrite(body, finish) if unfinished else body


def _start(part: ir.Buffer, op: str, loc: Loc | None, ctx: Context) -> Stmt:
    registers, identity = ctx.flat(part), ir.const(IDENTITIES[op](part.dtype), part.dtype)
    fill = build.repeat(ctx, "slot", registers.size, lambda slot: [ir.Store(registers, (slot,), identity)])
    return ir.ThreadCode(fill, loc=loc)


def _finish(part: ir.Buffer, loop: ir.Parallel, op: str, ctx: Context) -> Iterable[Stmt]:
    assert isinstance(loop.layout, Layout)
    loc = loop.loc
    kept = next(found for a in visit.accesses(loop.body) if a.buffer is part and (found := link(a, loop))).axes
    registers, held = ctx.flat(part), ctx.layouts[part]

    # The thread digits as the warps' results see them: a new last axis numbers the warps of a row.
    # In `dealt`, the lanes of a row take one of those results each.
    lane_bits, warps, place = 0, 1, 1
    digits: list[Digit] = []
    dealt: list[Digit] = []
    for digit in loop.layout.threads:
        if digit.axis is None or digit.axis in kept:
            digits.append(digit if digit.axis is None else digit._replace(axis=kept[digit.axis]))
            dealt.append(digits[-1])
        else:
            lanes = max(1, min(digit.extent, WARP // place))
            dealt += [Digit(lanes, len(held.shape), 1 << lane_bits.bit_count()), Digit(digit.extent // lanes, None)]
            lane_bits |= (lanes - 1) * place
            digits += [Digit(lanes, None), Digit(digit.extent // lanes, len(held.shape), warps)]
            warps *= digit.extent // lanes
        place *= digit.extent

    def across_lanes(slot: Expr) -> Body:
        reduced = Var("reduced", part.dtype)
        args = (ir.Load(registers, (slot,)), ir.Combiner(op, part.dtype))
        return ir.Call("reduce_lanes", args, reduced, (lane_bits, part.dtype)), ir.Store(registers, (slot,), reduced)

    shuffles = ir.ThreadCode(build.repeat(ctx, "slot", held.slot_count, across_lanes), loc=loc)
    if lane_bits:
        yield shuffles
    ctx.remark("reduce", loc, f"reduces over {1 << lane_bits.bit_count()} lanes by shuffle, and over {warps} warps")
    if warps > 1:
        scratch = ir.on_chip(f"{part.name}_warps", part.dtype, (*held.shape, warps), "shared")

        def publish(point: tuple[Expr, ...]) -> Body:
            return (ir.Store(scratch, point, ir.Load(part, point[:-1])),)

        def take(point: tuple[Expr, ...]) -> Body:
            return (ir.Store(part, point[:-1], ir.Load(scratch, point)),)

        def collect(point: tuple[Expr, ...]) -> Body:
            values: list[Expr] = [ir.Load(scratch, (*point, ir.const(warp))) for warp in range(warps)]
            return (ir.Store(part, point, reduce(lambda a, b: ir.op(op, a, b), values)),)

        yield ir.Allocate(scratch, loc=loc)
        yield build.parallel(ctx, scratch.extents, publish, loc, Layout.of(scratch.extents, digits, held.slots))
        if _FEW_WARPS < warps <= 1 << lane_bits.bit_count():
            yield _start(part, op, loc, ctx)
            yield build.parallel(ctx, scratch.extents, take, loc, Layout.of(scratch.extents, dealt, held.slots))
            yield replace(shuffles)
        else:
            yield build.parallel(ctx, held.shape, collect, loc, held)
