"""Refuse parallel loops that are certain to race or to leave a tile."""

from __future__ import annotations

from pytile import ir, visit
from pytile.errors import CompileError
from pytile.ir import Access, Body, Expr, Stmt
from pytile.lower.context import Context


def check_loops(body: Body, ctx: Context) -> Body:
    for loop in visit.walk(body):
        if isinstance(loop, ir.Parallel):
            _check_races(loop, ctx)
            for stmt, access in visit.certain_accesses(loop.body):
                _check_range(stmt, access, loop, ctx)
    return body


def _check_races(loop: ir.Parallel, ctx: Context) -> None:
    moving = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if ctx.facts.bounds(extent)[1] > 1}
    inner = visit.definitions(loop.body)
    for store in loop.body:
        if not isinstance(store, ir.Store) or store.buffer.scope == "local" or not visit.is_pure(*store.indices):
            continue
        addressed = visit.variables(*store.indices)
        if addressed & inner or ctx.thread in addressed:
            continue
        ignored = moving - addressed
        updates = ir.Load(store.buffer, store.indices) in visit.nodes(store.value)
        if culprits := ignored if updates else ignored & visit.variables(store.value):
            name = min(var.name for var in culprits)
            raise CompileError(
                f"every value of `{name}` writes the same element of `{store.buffer.name}`, and the iterations of "
                f"T.Parallel have no order; use a reduction, T.atomic_add, or a serial loop over `{name}`",
                store.loc,
            )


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
