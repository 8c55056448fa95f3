"""Note where each tile's elements ended up, for the pictures that a notebook shows."""

from __future__ import annotations

from typing import NamedTuple

from pytile import ir, visit
from pytile.errors import Loc
from pytile.ir import Body, Buffer
from pytile.layout import Layout, Panels, Swizzle
from pytile.lower.context import Context


class Placement(NamedTuple):
    """A fragment with its layout and its role's first thread, or a shared tile with its swizzle and its first byte."""

    buffer: Buffer
    loc: Loc | None
    layout: Layout | Swizzle | Panels | None
    start: int


def placements(body: Body, ctx: Context) -> tuple[Placement, ...]:
    """Those of a body in thread IR."""
    found: dict[Buffer, Placement] = {}
    firsts = {team.thread: first for first, team in ctx.teams.items()}

    def search(stmts: Body, first: int) -> None:
        for stmt in stmts:
            if isinstance(stmt, ir.Let):  # a role's code begins by numbering its threads
                first = firsts.get(stmt.var, first)
            elif isinstance(stmt, ir.Call) and stmt.name == "init_barrier":  # mbarriers are no tile
                found.pop(ctx.origins[visit.own_accesses(stmt)[0].buffer], None)
            elif isinstance(stmt, ir.Allocate) and (tile := ctx.origins.get(stmt.buffer)):
                if tile in ctx.layouts:
                    found[tile] = Placement(tile, stmt.loc, ctx.layouts[tile], first)
                elif tile in ctx.offsets:
                    found[tile] = Placement(tile, stmt.loc, ctx.swizzles.get(tile), ctx.offsets[tile])
            for inner in visit.bodies(stmt):
                search(inner, first)

    search(body, 0)
    return tuple(found.values())
