"""Let the trips of a GEMM loop whose mask hides nothing skip it. In attention that is all but those on the diagonal.

    for i, j in Parallel(64, 64):                       if k * 64 + 63 <= row:
        s[i, j] = 0 if k * 64 + j <= row + i     ->         for i, j in Parallel(64, 64): s[i, j] = 0
                  else -inf                             else: the loop as it was

A mask costs a comparison and a choice for each element, and the test of the corner one for the tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, negate
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.uniformity import varies
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_LEAST_SLOTS = 16  # of a thread; with fewer, the branch costs what it saves
_MOST_NODES = 12  # of the value that is kept, which the code then has twice


@lowering_pass(
    requires="wgmmas accumulators",
    analyses="uniformity",
    provides="masks",
    on=ir.For,
    switches="skip_masks",
    per_role=True,
)
def skip_idle_masks(body: Body, ctx: Context) -> Body:
    def block(stmts: Body, counter: Var | None) -> Iterator[Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.BLOCK_WIDE):
                yield _versioned(stmt, counter, ctx) if counter and isinstance(stmt, ir.Parallel) else stmt
            elif isinstance(stmt, ir.For):  # a branch beside a wgmma in flight can make ptxas wait for it
                yield visit.map_bodies(stmt, block, None if visit.contains(stmt.body, ir.WgmmaWait) else stmt.var)
            else:
                yield visit.map_bodies(stmt, block, counter)

    return tuple(block(body, None)) if ctx.accumulators else body


def _versioned(loop: ir.Parallel, counter: Var, ctx: Context) -> Stmt:
    store, extents = loop.body[0] if len(loop.body) == 1 else None, [ir.static(extent) or 0 for extent in loop.extents]
    if not isinstance(store, ir.Store) or store.buffer not in ctx.accumulators or loop.reductions:
        return loop
    if math.prod(extents) < _LEAST_SLOTS * ctx.threads or not (mask := _as_mask(store.value)):
        return loop
    test, kept = mask
    if not visit.is_pure(test) or len(visit.nodes(kept)) > _MOST_NODES or any(each.in_memory for each in kept.loaded):
        return loop
    corners = [_at_worst(part, dict(zip(loop.vars, extents, strict=True)), ctx) for part in conjuncts(test)]
    is_idle = ctx.facts.simplify(ir.all_of(*(corner or ir.FALSE for corner in corners)))
    if counter not in is_idle.variables or test.variables.isdisjoint(loop.vars) or varies(ctx, is_idle):
        return loop
    ctx.remark("mask-skipped", loop.loc, "the trips in which this hides no element skip the choice")
    return ir.If(is_idle, (replace(loop, body=(replace(store, value=kept),)),), (loop,), loc=loop.loc)


def _as_mask(value: Expr) -> tuple[Expr, Expr] | None:
    """(where an element is kept, its value there). What hides it is a constant, and of two the lower."""
    if isinstance(value, ir.Op) and value.name == "cast" and (mask := _as_mask(value.args[0])):
        return mask[0], ir.cast(mask[1], value.dtype)
    if not isinstance(value, ir.Op) or value.name != "select":
        return None
    test, *sides = value.args
    then, otherwise = (side.value if isinstance(side, ir.Const) else math.inf for side in sides)
    if then == otherwise:
        return None
    return (test, sides[0]) if otherwise < then else (negate(test), sides[1])


def _at_worst(condition: Expr, extents: dict[Var, int], ctx: Context) -> Expr | None:
    """The condition at the point where it is the first to fail; None if no one point is."""
    if condition.variables.isdisjoint(extents):
        return condition
    gap = ctx.facts.gap(condition) if isinstance(condition, ir.Op) and condition.name in ("lt", "le") else None
    corner: dict[Var, Expr] = {}
    for var, extent in extents.items():
        if gap is None or (step := step_along(gap, var)) is None:
            return None
        corner[var] = ir.const(extent - 1 if step > 0 else 0, var.dtype)
    return visit.substitute(condition, corner)
