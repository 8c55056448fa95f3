"""Refuse tile operations that only some threads would reach, and parallel loops that must race or leave a tile."""

from __future__ import annotations

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Access, Body, Expr, Stmt
from pytile.irtools import visit
from pytile.lower.analysis.uniformity import diverges, is_first_thread, varies
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.prepare.collisions import check_blocks, check_collisions
from pytile.lower.prepare.partials import check_partials
from pytile.target import WARP


@lowering_pass(requires="agreement", analyses="uniformity", provides="convergence", per_role=True)
def check_convergence(body: Body, ctx: Context) -> Body:
    _check_reached(body, ctx, None)
    return body


def _check_reached(body: Body, ctx: Context, parted_at: Stmt | None) -> None:
    for stmt in body:
        needs_all = isinstance(stmt, ir.Barrier) and ctx.threads != ctx.user_threads and not ctx.kernel.has_returns
        if isinstance(stmt, ir.Extern) and stmt.waits and ctx.threads != ctx.user_threads:
            raise CompileError(
                "the program's own C has a barrier, which the spare lanes of a block with tile operations would miss; "
                f"give the block a multiple of {WARP} threads, or use T.sync_threads between calls",
                stmt.loc,
            )
        if isinstance(stmt, ir.TmaLoad) and (stmt.leaders or (parted_at and is_first_thread(parted_at, ctx))):
            continue
        if parted_at and (needs_all or isinstance(stmt, ir.BLOCK_WIDE)):
            where = f" on line {parted_at.loc.line}" if parted_at.loc else ""
            raise CompileError(
                f"the whole block must run this together, but the branch or loop{where} can differ between threads; "
                "move it out, or decide by values that all threads share (a shared buffer can pass one on)",
                stmt.loc,
            )
        if isinstance(stmt, ir.BLOCK_WIDE):
            if varies(ctx, *visit.operands(stmt)):
                raise CompileError(
                    "the operands of a tile operation must be the same in every thread, and these can differ; "
                    "for per-thread data use T.alloc_local",
                    stmt.loc,
                )
        else:
            for inner in visit.bodies(stmt):
                _check_reached(inner, ctx, parted_at or (stmt if diverges(stmt, ctx) else None))


@lowering_pass(requires="convergence", analyses="uniformity", provides="checked_loops", per_role=True)
def check_loops(body: Body, ctx: Context) -> Body:
    for loop in visit.walk(body):
        if isinstance(loop, ir.Parallel):
            check_collisions(loop, ctx)
            for stmt, access in visit.certain_accesses(loop.body):
                _check_range(stmt, access, loop, ctx)
    check_partials(body, ctx)
    check_blocks(body, ctx)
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
