"""Dependent launch exists from sm_90 on. Before that launches never overlap, so its calls have nothing to do."""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body
from pytile.irtools import visit
from pytile.lower.analysis.uniformity import outermost_divergent
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="tma_loads", analyses="uniformity", provides="dependent_launch", on=ir.Call)
def settle_dependent_launch(body: Body, ctx: Context) -> Body:
    if not (calls := visit.calls(body, Trait.DEPENDENT_LAUNCH)):
        return body
    if ctx.target.has_tma:
        for wait in visit.calls(calls, Trait.GRID_WAIT)[:1]:
            ctx.remark("dependent-launch", wait.loc, "may start before the launch ahead of it has ended")
        return _with_waits_for_all(body, ctx)
    ctx.remark("dependent-launch-declined", calls[0].loc, f"launches do not overlap on {ctx.target.arch}", True)
    return visit.rewrite(body, lambda stmt: () if stmt in calls else None)


def _with_waits_for_all(body: Body, ctx: Context) -> Body:
    """Threads that skip a wait may yet help with the tile operations of those that made it, so they wait too."""
    if not visit.contains(body, ir.BLOCK_WIDE):
        return body
    waits = {stmt: visit.calls([stmt], Trait.GRID_WAIT) for stmt in outermost_divergent(body, ctx)}
    return visit.rewrite(body, lambda stmt: (stmt, replace(waits[stmt][0])) if waits.get(stmt) else None)
