"""Keep T.vectorized loops whose iterations are independent, cut to a vector's length; unroll the others."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.coalesce import MAX_LANES
from pytile.lower.analysis.lanes import are_independent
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
        if not simple or visit.jumps_out(loop.body) or not are_independent(loop, ctx):
            return (replace(loop, kind="unrolled" if 0 < extent <= build.MAX_UNROLLED_SLOTS else "serial"),)
        var, inner = loop.var, loop.body

        def at(index: Expr) -> Body:
            return visit.substitute_in(inner, {var: ir.cast(index, var.dtype)})

        def vector(major: Expr) -> Body:
            return build.repeat(ctx, "v", lanes, lambda v: at(major * lanes + v), "vector")

        return build.repeat(ctx, var.name, extent // lanes, vector)

    return visit.rewrite(body, check)
