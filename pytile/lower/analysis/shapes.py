"""How large grids, regions and loops can be, and whether two regions can meet."""

from __future__ import annotations

import math

from pytile import ir
from pytile.ir import Region, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts
from pytile.lower.context import Context

MAX_BOUND = 1 << 20  # a run-time extent whose known bound is larger counts as unbounded


def has_known_grid(kernel: ir.Kernel) -> bool:
    return {var.name for var in visit.variables(*kernel.grid)}.issubset(dict(kernel.hints.typical))


def most_blocks(kernel: ir.Kernel, facts: Facts) -> int:
    """The size of the grid, for a choice that changes only speed: a version for inferred sizes may get a larger one."""
    typical = dict(kernel.hints.typical)
    values = {
        var: ir.const(typical[var.name], var.dtype) for var in visit.variables(*kernel.grid) if typical.get(var.name)
    }
    return math.prod(max(facts.bounds(visit.substitute(extent, values))[1], 0) for extent in kernel.grid)


def blocks_on_an_sm(kernel: ir.Kernel, facts: Facts, sms: int) -> int:
    """The most that the grid can give to one."""
    return -(-max(most_blocks(kernel, facts), 1) // sms)


def extent_bounds(ctx: Context, *regions: Region) -> list[int | None]:
    """The most that each axis of some equally shaped regions can hold, where that is known."""
    bounds = []
    for spans in zip(*(region.spans for region in regions), strict=True):
        limits = [r.buffer.extents[s.axis] for r, s in zip(regions, spans, strict=True) if r.buffer.scope != "global"]
        most = max(1, min([ctx.facts.bounds(spans[0].extent)[1], *limits]))
        bounds.append(most if most <= MAX_BOUND else None)
    return bounds


def loop_shape(loop: ir.Parallel, ctx: Context) -> tuple[int, ...]:
    """The most that each extent can be, going by its range and by the on-chip buffers that it indexes."""
    shape = [max(1, ctx.facts.bounds(extent)[1]) for extent in loop.extents]
    for _, access in visit.certain_accesses(loop.body):
        if access.buffer.scope != "global":
            for index, extent in zip(access.indices or (), access.buffer.extents, strict=False):
                if index in loop.vars:
                    shape[loop.vars.index(index)] = min(shape[loop.vars.index(index)], extent)
    return tuple(shape)


def may_overlap(src: Region, dst: Region, ctx: Context) -> bool:
    """Whether writing an element of `dst` may change another element of `src`."""
    if src.buffer is not dst.buffer or src == dst:
        return src != dst and ctx.may_alias(src.buffer, dst.buffer)
    points = [[Var("i", extent.dtype) for extent in region.shape] for region in (src, dst)]
    for point, region in zip(points, (src, dst), strict=True):
        ctx.facts.declare_below(point, region.shape)
    gaps = [ctx.facts.bounds(a - b) for a, b in zip(src.at(points[0]), dst.at(points[1]), strict=True)]
    return all(low <= 0 <= high for low, high in gaps)
