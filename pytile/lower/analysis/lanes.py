"""The lanes of a vector loop: whether they can run side by side, and which of them a condition leaves active."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts, Linear, conjuncts, fits
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.coalesce import atomic_width
from pytile.lower.context import Context


class Mask(NamedTuple):
    """The active lanes: none unless `enabled`, and otherwise only the `first` few (None: all)."""

    enabled: Expr = ir.TRUE
    first: Expr | None = None


def prefix_mask(conditions: Iterable[Expr], lane: Var, lanes: int, count: Expr | None, facts: Facts) -> Mask | None:
    """The lanes, among the first `count`, where all the conditions hold; None if they are not a prefix."""
    enabled = []
    for part in (part for condition in conditions for part in conjuncts(condition)):
        if lane not in part.variables:
            enabled.append(part)
            continue
        gap = facts.gap(part)
        step = None if gap is None else step_along(gap, lane)
        if gap is None or step is None or not isinstance(part, ir.Op) or part.name not in ("lt", "le"):
            return None
        # The condition is now: step x lane < room.
        room = gap.without(lane).times(-1)
        room = Linear(room.terms, room.constant + (part.name == "le"))
        if step == 0 or (abs(step) == 1 and Linear(room.terms, room.constant - (step < 0)).content % lanes == 0):
            enabled.append(facts.simplify(visit.substitute(part, {lane: ir.ZERO})))
        elif step == 1:
            reach = facts.assuming(ir.all_of(*enabled)).span(room)  # the count matters only where they hold
            if reach[0] >= lanes:
                continue
            exact = room.build(dtypes.int32 if fits(reach, dtypes.int32) else dtypes.int64)
            first = ir.cast(ir.index_op("max", ir.index_op("min", exact, lanes), 0), dtypes.int32)
            count = facts.simplify(first if count is None else ir.op("min", count, first))
        else:
            return None
    return Mask(ir.all_of(*enabled), count)


def are_independent(loop: ir.For, ctx: Context) -> bool:
    """Whether each statement can run for all the iterations before the next one starts."""
    private = {s.buffer for s in loop.body if isinstance(s, ir.Allocate) and s.buffer.scope == "local"}
    for stmt in visit.walk(loop.body):
        is_private = isinstance(stmt, ir.Allocate) and stmt.buffer in private
        if not (isinstance(stmt, (ir.Let, ir.Store, ir.If)) or is_private or atomic_width(stmt, ctx) > 1):
            return False
    inner = visit.definitions(loop.body)
    accesses = visit.accesses(loop.body)
    for store in visit.walk(loop.body):
        if isinstance(store, (ir.Store, ir.Atomic)) and store.buffer not in private:
            related = [access for access in accesses if ctx.may_alias(access.buffer, store.buffer)]
            own = [access for access in visit.own_accesses(store) if access.buffer is store.buffer]
            if store.buffer.scope == "local" and len(own) == len(related):
                continue  # one statement, which keeps the order of its lanes
            moves = any(step_along(ctx.facts.linear(index), loop.var) for index in store.indices)
            fixed = visit.is_pure(*store.indices) and not visit.variables(*store.indices) & inner
            if not (moves and fixed and all((a.buffer, a.indices) == (store.buffer, store.indices) for a in related)):
                return False
    return True
