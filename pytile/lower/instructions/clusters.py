"""Copies to the shared memory of another block of the cluster.

RemoteCopy(s, d, rank, full)   ->   for at in range(tid, 256, 128):
                                        copy_to_block<4>(&d[at * 4], &s[at * 4], rank)
                                    barrier
                                    if tid == 0: arrive(full, rank)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeGuard

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower.analysis.address import dense_offset
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import VECTOR_BYTES


def moves_data(stmt: Stmt) -> TypeGuard[ir.RemoteCopy]:
    """Whether it is a copy to another block, and more than an arrival there."""
    return isinstance(stmt, ir.RemoteCopy) and 0 not in map(ir.static, stmt.dst.shape)


@lowering_pass(requires="tma_loads", provides="remote_arrivals", on=ir.RemoteCopy, per_role=True)
def split_remote_copies(body: Body, ctx: Context) -> Body:
    """Spell out the arrival, so that the passes which order accesses see it."""

    def steps(copy: ir.RemoteCopy) -> Iterator[Stmt]:
        if moves_data(copy):
            yield replace(copy, mbarriers=None, index=None)
        if copy.mbarriers and copy.index is not None:
            arrival = ir.MBarrierArrive(copy.mbarriers, copy.index, copy.rank)
            yield ir.Barrier(loc=copy.loc)
            yield ir.ThreadCode((ir.If(ir.equal(ctx.thread, 0), (arrival,)),), loc=copy.loc)

    return visit.rewrite(body, lambda stmt: steps(stmt) if isinstance(stmt, ir.RemoteCopy) else None)


@lowering_pass(requires="placements", provides="remote_calls", on=ir.RemoteCopy, per_role=True)
def expand_remote_copies(body: Body, ctx: Context) -> Body:
    def expand(copy: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(copy, ir.RemoteCopy):
            return None
        width = math.gcd(_widest(copy.src, ctx), _widest(copy.dst, ctx))
        *outer, last = (ir.cast(ir.index_op("max", extent, 0), dtypes.int32) for extent in copy.dst.shape)
        counts = [*outer, last // width]
        loop = ir.For(Var("at"), ctx.thread, ctx.facts.simplify(ir.product(counts)), ir.const(ctx.threads), ())
        ctx.facts.declare_defined(loop)
        point: list[Expr] = [loop.var // ir.product(counts[axis + 1 :]) % count for axis, count in enumerate(counts)]
        point[0] = loop.var // ir.product(counts[1:])
        point[-1] *= width
        to, source = (
            ir.Address(copy.dst.buffer, copy.dst.at(point), "write"),
            ir.Address(copy.src.buffer, copy.src.at(point)),
        )
        text = f"copies to `{copy.dst.buffer.name}` of another block, {width * to.buffer.dtype.bytes} bytes at a time"
        ctx.remark("remote-copy", copy.loc, text)
        call = ir.Call("copy_to_block", (to, source, copy.rank), template=(width,))
        return (replace(loop, body=(call,), loc=copy.loc),)

    return visit.rewrite(body, expand)


def _widest(region: Region, ctx: Context) -> int:
    """How many elements along a region's last span are always neighbours in memory, and aligned."""
    tile, (axis, extent, step) = region.buffer, region.spans[-1]
    if axis != len(tile.shape) - 1 or step != 1:
        return 1
    start = ctx.facts.linear(dense_offset(tile, region.origin, ctx)).content
    pitch = tile.extents[-1] if len(region.spans) > 1 else 0
    unit = swizzle.unit if (swizzle := ctx.swizzles.get(tile)) else 0
    return math.gcd(VECTOR_BYTES // tile.dtype.bytes, start, pitch, unit, ctx.facts.linear(extent).content)
