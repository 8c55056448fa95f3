"""Which values differ between threads, and what follows for the statements that use them.

`find_divergence` refuses block-wide statements that only some threads would reach.
`assign_threads` keeps per-thread code to the threads that should run it:

    y[0] = y[0] + 1            if tid == 0: y[0] = y[0] + 1        (the same for every thread)
    y[tid] = 2          ->     if tid < 97: y[tid] = 2             (97 threads, launched as 128)
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import dtypes, influence, ir, visit
from pytile.errors import CompileError
from pytile.influence import Value
from pytile.ir import Body, Expr, Stmt
from pytile.lower.build import guarded
from pytile.lower.context import Context
from pytile.target import WARP


def varies(ctx: Context, *exprs: Expr) -> bool:
    return not ctx.varying.isdisjoint(influence.sources(*exprs))


def diverges(stmt: Stmt, ctx: Context) -> bool:
    """Whether threads that enter a branch or a loop together may part inside it."""
    return varies(ctx, *influence.deciders(stmt))


def ends_on_data(stmt: Stmt) -> bool:
    """Whether a statement is a loop that may never end, or that jumps on what memory holds."""
    return isinstance(stmt, ir.Loop) or (isinstance(stmt, ir.For) and not visit.is_pure(*influence.deciders(stmt)))


def is_first_thread(branch: Stmt, ctx: Context) -> bool:
    """Whether a statement is a branch that the first thread takes, and no other."""
    if not isinstance(branch, ir.If) or branch.otherwise:
        return False
    at_first = ctx.facts.simplify(visit.substitute(branch.condition, {ctx.thread: ir.ZERO}))
    return at_first == ir.TRUE and ctx.facts.assuming(branch.condition).bounds(ctx.thread) == (0, 0)


def is_personal(loop: ir.Parallel, ctx: Context) -> bool:
    """Whether a parallel loop uses per-thread state from outside, which fixes the thread of each point."""
    return not ctx.varying.isdisjoint(influence.inputs(loop))


def find_divergence(body: Body, ctx: Context) -> Body:
    if ctx.threads > 1:
        ctx.varying.add(ctx.thread)
    ctx.varying |= dependents(ctx.varying, body, ctx)
    _check(body, ctx, None)
    return body


def dependents(roots: Iterable[Value], body: Body, ctx: Context) -> set[Value]:
    """The roots, and the variables and locals that depend on them or on which thread runs."""
    return influence.dependents(roots, body, ctx.threads)


def prerequisites(exprs: Iterable[Expr], body: Body, ctx: Context) -> set[Value]:
    """The variables and buffers that some expressions depend on, through values and through control flow."""
    return influence.prerequisites(exprs, body, ctx.threads)


def _check(body: Body, ctx: Context, parted_at: Stmt | None) -> None:
    for stmt in body:
        needs_all = isinstance(stmt, ir.Barrier) and ctx.threads != ctx.user_threads
        if isinstance(stmt, ir.Extern) and stmt.waits and ctx.threads != ctx.user_threads:
            raise CompileError(
                "the program's own C has a barrier, which the spare lanes of a block with tile operations would miss; "
                f"give the block a multiple of {WARP} threads, or use T.sync_threads between calls",
                stmt.loc,
            )
        if isinstance(stmt, ir.Role):
            _check(stmt.body, ctx.teams[stmt.first], None)
            continue
        if parted_at and isinstance(stmt, ir.BulkLoad) and is_first_thread(parted_at, ctx):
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
                _check(inner, ctx, parted_at or (stmt if diverges(stmt, ctx) else None))


def assign_threads(body: Body, ctx: Context) -> Body:
    def place(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, (*ir.BLOCK_WIDE, ir.Allocate)) or (type(stmt) is ir.Call and stmt.result is None):
            return (stmt,)
        per_thread = isinstance(stmt, (ir.Atomic, ir.Call, ir.Print, ir.Assert, ir.Arrive)) or diverges(stmt, ctx)
        if per_thread or varies(ctx, *visit.operands(stmt)):
            return guarded(stmt, ctx.is_user_thread)
        if isinstance(stmt, ir.Store) and stmt.buffer.in_memory and ctx.threads > 1:
            return guarded(stmt, ir.equal(ctx.thread, 0))
        return None

    def trim_mask(stmt: Stmt) -> Iterable[Stmt] | None:
        if type(stmt) is not ir.Call or stmt.result is None:
            return (stmt,) if isinstance(stmt, ir.BLOCK_WIDE) else None
        whole, lanes = divmod(ctx.user_threads, WARP)
        last = ir.op("bitand", stmt.args[0], ir.const((1 << lanes) - 1, dtypes.uint32))
        mask = ir.op("select", ir.less(ctx.thread, whole * WARP), stmt.args[0], last)
        return (replace(stmt, args=(mask, *stmt.args[1:])),)

    return visit.rewrite(visit.rewrite(body, trim_mask) if ctx.user_threads % WARP else body, place)
