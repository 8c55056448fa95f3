"""Note where each tile's elements ended up, for the pictures that a notebook shows."""

from __future__ import annotations

from pytile import ir
from pytile.ir import Body
from pytile.irtools import visit
from pytile.lower.context import Context, Placement
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="swizzles", provides="placements")
def record_placements(body: Body, ctx: Context) -> Body:
    mbarriers = {stmt.buffer for stmt in body if isinstance(stmt, ir.MBarrierInit)}
    used = {ctx.origins.get(access.buffer) for access in visit.accesses(body)} if ctx.layouts else set()
    for top in body:
        for stmt in (stmt for stmt in visit.walk([top]) if isinstance(stmt, ir.Allocate)):
            if (tile := stmt.buffer) in ctx.layouts and tile in used:
                first = top.first if isinstance(top, ir.WarpRole) else 0
                ctx.placements.append(Placement(tile, stmt.loc, ctx.layouts[tile], first))
            elif tile in ctx.offsets and tile not in mbarriers:
                ctx.placements.append(Placement(tile, stmt.loc, ctx.swizzles.get(tile), ctx.offsets[tile]))
    return body
