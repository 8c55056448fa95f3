"""Keep T.vectorized loops whose iterations are independent, cut to a vector's length; unroll the others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.coalesce import MAX_LANES, atomic_width
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="checked_loops", provides="vector_loops", on=ir.For)
def check_vector_loops(body: Body, ctx: Context) -> Body:
    def check(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For) or loop.kind != "vector":
            return None
        loop = visit.map_bodies(loop, visit.rewrite, check)
        extent = ir.static(loop.stop) or 0
        lanes = min(extent & -extent, MAX_LANES)
        simple = ir.static(loop.start) == 0 and ir.static(loop.step) == 1 and lanes > 1
        if not simple or visit.jumps_out(loop.body) or not _independent(loop, ctx):
            return (replace(loop, kind="unrolled" if 0 < extent <= build.MAX_UNROLLED_SLOTS else "serial"),)
        var, inner = loop.var, loop.body

        def at(index: Expr) -> Body:
            return visit.substitute_in(inner, {var: ir.cast(index, var.dtype)})

        def vector(major: Expr) -> Body:
            return build.repeat(ctx, "v", lanes, lambda v: at(major * lanes + v), "vector")

        return build.repeat(ctx, var.name, extent // lanes, vector)

    return visit.rewrite(body, check)


def _independent(loop: ir.For, ctx: Context) -> bool:
    if not all(isinstance(s, (ir.Let, ir.Store, ir.If)) or atomic_width(s, ctx) > 1 for s in visit.walk(loop.body)):
        return False
    inner = visit.definitions(loop.body)
    accesses = visit.accesses(loop.body)
    for store in visit.walk(loop.body):
        if isinstance(store, (ir.Store, ir.Atomic)):
            related = [access for access in accesses if ctx.may_alias(access.buffer, store.buffer)]
            own = [access for access in visit.own_accesses(store) if access.buffer is store.buffer]
            if store.buffer.scope == "local" and len(own) == len(related):
                continue  # one statement, which keeps the order of its lanes
            moves = any(step_along(ctx.facts.linear(index), loop.var) for index in store.indices)
            fixed = visit.is_pure(*store.indices) and not visit.variables(*store.indices) & inner
            if not (moves and fixed and all((a.buffer, a.indices) == (store.buffer, store.indices) for a in related)):
                return False
    return True
