"""Which values differ between the threads that a pass works for. To ask, it declares the analysis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pytile import ir
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import dependence, visit
from pytile.irtools.dependence import Dependences, Level
from pytile.lower.context import Context
from pytile.target import WARP


class Uniformity(NamedTuple):
    """`alike` are the values on which the whole group agrees. One that is not in `levels` counts as divergent."""

    graph: Dependences
    levels: dict[object, Level]
    alike: frozenset[object]

    def varies(self, *exprs: Expr) -> bool:
        return not self.alike.issuperset(filter(dependence.is_private, dependence.sources(*exprs)))


def uniformity(ctx: Context) -> Uniformity:
    return _uniformity(ctx.whole, ctx.thread, ctx.threads, ctx.user_threads, ctx.role, ctx.outer)


def uniformity_with(body: Body, ctx: Context) -> Uniformity:
    """For a pass that has made a new body for its group of threads, and asks again."""
    if ctx.role:
        body = tuple(replace(stmt, body=body) if stmt is ctx.role else stmt for stmt in ctx.whole)
    else:
        roles = {role.first: role for role in ctx.roles}
        body = tuple(roles[stmt.first] if isinstance(stmt, ir.WarpRole) else stmt for stmt in body)
    return _uniformity(body, ctx.thread, ctx.threads, ctx.user_threads, ctx.role, ctx.outer)


@lru_cache(8)  # most passes leave most kernels as they are
def _uniformity(
    body: Body, thread: Var, threads: int, user_threads: int, role: ir.WarpRole | None, outer: frozenset[Var]
) -> Uniformity:
    graph = Dependences(body, [thread], threads, role, is_ragged=user_threads % WARP != 0)
    levels = graph.levels(outer)
    group = Level.WARP if user_threads == WARP else Level.ROLE if role else Level.BLOCK
    return Uniformity(graph, levels, frozenset(item for item, level in levels.items() if level <= group))


def differ(ctx: Context, items: Iterable[object]) -> bool:
    """Whether any of some variables and buffers may hold another value in another thread."""
    private = [item for item in items if dependence.is_private(item) and item not in ctx.outer]
    return bool(private) and not ctx.analysis(uniformity).alike.issuperset(private)


def varies(ctx: Context, *exprs: Expr) -> bool:
    return differ(ctx, dependence.sources(*exprs))


def diverges(stmt: Stmt, ctx: Context) -> bool:
    """Whether threads that enter a branch or a loop together may part inside it."""
    return isinstance(stmt, (ir.If, ir.For, ir.Loop)) and varies(ctx, *dependence.deciders(stmt))


def parts_warps(stmt: Stmt, ctx: Context) -> bool:
    """As `diverges`, for the lanes of one warp."""
    if not diverges(stmt, ctx):
        return False
    graph, levels, _ = ctx.analysis(uniformity)
    causes = graph.causes(*dependence.deciders(stmt))
    private = (cause for cause in causes if dependence.is_private(cause))
    return dependence.LANE in causes or any(levels.get(cause, Level.THREAD) is Level.THREAD for cause in private)


def outermost_divergent(body: Body, ctx: Context) -> Iterator[Stmt]:
    """The branches and loops at which threads part, in the block or within a role."""
    for stmt in body:
        if diverges(stmt, ctx):
            yield stmt
        elif not isinstance(stmt, ir.BLOCK_WIDE):
            for inner in visit.bodies(stmt):
                yield from outermost_divergent(inner, ctx.in_role(stmt) if isinstance(stmt, ir.WarpRole) else ctx)


def ends_on_data(stmt: Stmt) -> bool:
    """Whether a statement is a loop that may never end, or that jumps on what memory holds."""
    return isinstance(stmt, ir.Loop) or (isinstance(stmt, ir.For) and not visit.is_pure(*dependence.deciders(stmt)))


def is_first_thread(branch: Stmt, ctx: Context) -> bool:
    """Whether a statement is a branch that the first thread takes, and no other."""
    if not isinstance(branch, ir.If) or branch.otherwise:
        return False
    at_first = ctx.facts.simplify(visit.substitute(branch.condition, {ctx.thread: ir.ZERO}))
    return at_first == ir.TRUE and ctx.facts.assuming(branch.condition).bounds(ctx.thread) == (0, 0)


def is_personal(loop: ir.Parallel, ctx: Context) -> bool:
    """Whether a parallel loop uses per-thread state from outside, which fixes the thread of each point."""
    return differ(ctx, dependence.inputs(loop))
