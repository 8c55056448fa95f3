"""Give a loop more stages than it asks for, where shared memory would lie unused.

An SM hides the latency of a load behind the trips that are loaded already, of all its blocks. A small grid, or a block
that takes all the registers, leaves it few blocks, and then each needs a deeper pipeline. No stage is added that could
cost an SM a block.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.context import Context
from pytile.lower.instructions import wgmma
from pytile.lower.pipelining.producers import candidates
from pytile.target import BANK_ROW_BYTES, RESERVED_SHARED_BYTES

_LATENCY = 1536  # cycles from the release of a stage until it is full again, on a busy GPU
_BYTES, _PRODUCTS, _POINTS = 64, 4096, 48  # for each cycle of an SM: from L2, of tensor cores, of parallel loops
_MOST_STAGES = 8
_WORTHWHILE_TRIPS = 4  # of a loop that asks for no pipeline
_PATTERN_BYTES = 1024  # the hardware's swizzles repeat after this many
_LATER_BYTES = 4096  # for the mbarriers, reductions and alignment that later passes add


def may_be_given_stages(loop: ir.For, ctx: Context) -> bool:
    """For a loop of one stage or none: whether it loads tiles, in a grid too small for other blocks to cover that."""
    if loop.kind != "serial" or not ir.static(loop.step) or not _has_room(ctx):
        return False
    if blocks_on_an_sm(ctx.kernel, ctx.facts, ctx.target.sm_count) > 2:
        return False
    if not loop.stages and (not visit.contains(loop.body, ir.Gemm) or _trips(loop, ctx) < _WORTHWHILE_TRIPS):
        return False
    if any(isinstance(stmt, ir.For) and stmt.stages for stmt in visit.walk(loop.body)):
        return False
    held = (access for access in visit.accesses(loop.body) if not access.buffer.in_memory)
    if any(loop.var in visit.variables(*access.indices or ()) for access in held):  # which unrolling keeps in registers
        return False
    has_own_groups = any(visit.calls(ctx.whole, trait) for trait in (Trait.COPY_COMMIT, Trait.COPY_WAIT))
    return not has_own_groups and any(candidates(loop.body, ()))


def deepened(loops: Sequence[ir.For], tiles: Collection[Buffer], stages: int, most_blocks: int, ctx: Context) -> int:
    """The stages for loops that load `tiles`, where registers let an SM hold at most `most_blocks`."""
    if not _has_room(ctx) or (stages == 1 and not all(map(_stacks, tiles))):
        return stages
    stage = sum(map(tile_bytes, tiles))
    resident = max(min(most_blocks, ctx.target.sm_shared_bytes // (stages * stage)), 1)
    likely, possible = (
        min(resident, blocks_on_an_sm(ctx.kernel, ctx.facts, sms))
        for sms in (ctx.target.sm_count, ctx.target.fewest_sms)
    )
    wanted = max(math.ceil(_LATENCY / likely / max(stage / _BYTES, _cycles_of_work(loops[0]))), 2)
    if (wanted := min(wanted, max(_trips(loop, ctx) for loop in loops), _MOST_STAGES)) <= stages:
        return stages
    taken = sum(bytes_as_asked(ctx.whole).values())
    rivals = sum(isinstance(stmt, ir.For) and any(candidates(stmt.body, ())) for stmt in visit.walk(ctx.whole))
    room = ctx.target.sm_shared_bytes // possible - RESERVED_SHARED_BYTES - _LATER_BYTES - taken
    if (deeper := min(wanted, stages + room // max(rivals - len(loops) + 1, 1) // stage)) <= stages:
        return stages
    text = f"has {deeper} stages, more than it asks for, in shared memory that no other block could use"
    ctx.remark("more-stages", loops[0].loc, text)
    return deeper


def _has_room(ctx: Context) -> bool:
    """Not where the program plans its own occupancy, nor once the kernel has failed to fit."""
    kernel = ctx.kernel
    if not (ctx.options.extra_stages and ctx.target.has_wgmma) or ctx.staging_limit or not ctx.stage_limit:
        return False
    if ctx.roles or kernel.cooperative or kernel.hints.min_blocks_per_sm:
        return False
    return not any(isinstance(stmt, ir.For) and stmt.stages > ctx.stage_limit for stmt in visit.walk(kernel.body))


def _trips(loop: ir.For, ctx: Context) -> int:
    return ctx.facts.bounds(build.trip_count(loop))[1]


def tile_bytes(tile: Buffer) -> int:
    return tile.size * tile.dtype.bytes


def _stacks(tile: Buffer) -> bool:
    """Whether stages of it are aligned under every layout that it may have been given for one."""
    return tile_bytes(tile) % (_PATTERN_BYTES if len(tile.extents) > 1 else BANK_ROW_BYTES) == 0


def _cycles_of_work(loop: ir.For) -> float:
    copies = {found.loop for found in candidates(loop.body, ())}
    work = [stmt for stmt in visit.walk(loop.body) if stmt not in copies]
    products = sum(math.prod(wgmma.extents(stmt)) for stmt in work if isinstance(stmt, ir.Gemm))
    points = sum(ir.static(ir.product(stmt.extents)) or 0 for stmt in work if isinstance(stmt, ir.Parallel))
    return products / _PRODUCTS + points / _POINTS


def bytes_as_asked(body: Body) -> dict[Buffer, int]:
    """The most shared memory that each tile takes with the program's own stages."""
    copies = {access.buffer: 1 for access in visit.accesses(body) if access.buffer.scope == "shared"}
    for loop in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1):
        tiles = visit.written(found.loop for found in candidates(loop.body, ()))
        copies |= {tile: max(copies[tile], loop.stages) for tile in tiles}
    return {tile: tile_bytes(tile) * count for tile, count in copies.items()}
