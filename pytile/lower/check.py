"""Refuse parallel loops that are certain to race or to leave a tile."""

from __future__ import annotations

from pytile import ir, visit
from pytile.errors import CompileError
from pytile.ir import Access, Body, Expr, Stmt
from pytile.lower.collisions import check_collisions
from pytile.lower.context import Context
from pytile.lower.partials import check_partials


def check_loops(body: Body, ctx: Context) -> Body:
    for loop in visit.walk(body):
        if isinstance(loop, ir.Parallel):
            check_collisions(loop, ctx)
            for stmt, access in visit.certain_accesses(loop.body):
                _check_range(stmt, access, loop, ctx)
    check_partials(body, ctx)
    return body


def _check_range(stmt: Stmt, access: Access, loop: ir.Parallel, ctx: Context) -> None:
    if access.buffer.scope == "global" or not all(isinstance(extent, ir.Const) for extent in loop.extents):
        return
    swept: set[Expr] = set(loop.vars)
    for axis, (index, extent) in enumerate(zip(access.indices or (), access.buffer.extents, strict=False)):
        form = ctx.facts.linear(index)
        low, high = ctx.facts.span(form)
        if swept.issuperset(form.terms) and (low < 0 or high >= extent):
            raise CompileError(
                f"index {low if low < 0 else high} is outside axis {axis} of `{access.buffer.name}`, "
                f"which has {extent} elements",
                stmt.loc,
            )
