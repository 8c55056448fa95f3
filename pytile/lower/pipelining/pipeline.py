"""Software pipelining: overlap a T.Pipelined loop's loads with its work, keeping the serial loop's result.

    for k in Pipelined(n, stages=3):        for k in range(2): if k < n: s[k] = x[k]; commit
        s[:] = x[k]                  ->     for k in range(n):
        use(s)                                  wait(1); barrier
                                                if k + 2 < n: s[(k + 2) % 3] = x[k + 2]
                                                commit
                                                use(s[k % 3])

Every iteration commits a group, even an empty one, so the wait count is constant and short loops
need no epilogue. Given four stages, a final wgmma stays in flight and holds one of them, so the
tensor cores work on through the barrier and the next copies.

A loop with little arithmetic spends its time in the wait. With two stages it starts the next copy
before that, so that both are in flight meanwhile, for the price of a second barrier.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.shapes import blocks_on_an_sm, has_known_grid
from pytile.lower.context import Context
from pytile.lower.instructions import wgmma
from pytile.lower.instructions.cp_async import commit
from pytile.lower.passes import lowering_pass
from pytile.lower.pipelining.depth import bytes_as_asked, deepened, may_be_given_stages, tile_bytes
from pytile.lower.pipelining.gathers import Indices
from pytile.lower.pipelining.producers import (
    Producer,
    Stretch,
    at_trip,
    find_producers,
    only_producers,
    over_trips,
    report_synchronous,
    stage_buffers_for,
    stretches_of,
)
from pytile.lower.pipelining.prologues import start_early
from pytile.target import REGISTER_FILE, RESERVED_SHARED_BYTES

_STAGES_TO_SPARE_ONE = 4  # with fewer, a GEMM in flight costs the loads more than it gains
_ENOUGH_BYTES, _LIKELY_REGISTERS = 96 << 10, 128  # in flight on an SM; of a thread
_LITTLE_ARITHMETIC = 16  # multiply-adds for each byte loaded. Tensor cores take less time for fewer than memory does


def stage_count(loop: ir.For, ctx: Context) -> int:
    stages = min(loop.stages, max(ctx.stage_limit, 1))
    if stages < loop.stages:
        text = f"{loop.stages} stages do not fit in shared memory; the loop has {stages}, and hides less of each load"
        ctx.remark("fewer-stages", loop.loc, f"{text}. Smaller tiles would fit", True)
    return stages


def _trailing_gemms(work: list[Stmt], staged: Container[Buffer]) -> list[Stmt]:
    """The GEMMs that end an iteration, if the next can begin while they run."""
    gemms: list[Stmt] = []
    for stmt in reversed(work):
        if not (isinstance(stmt, ir.Gemm) and wgmma.runs(stmt.plan) and stmt.a.buffer.scope == "shared"):
            break
        gemms.append(stmt)
    others = [stmt for stmt in work if stmt not in gemms]
    touched = {access.buffer for access in visit.accesses(others)}
    touched |= {s.buffer for s in visit.walk(others) if isinstance(s, ir.Allocate) and s.buffer not in staged}
    disturbed = any(access.buffer in touched for access in visit.accesses(gemms)) or visit.contains(others, ir.Gemm)
    return [] if disturbed else gemms


def kept_in_flight(
    loop: ir.For, stages: int, work: list[Stmt], staged: Container[Buffer], ctx: Context, at_any_cost: bool = False
) -> list[Stmt]:
    """Those GEMMs, if the loop can spare the stage that they hold."""
    orderly = not visit.jumps_out(loop.body) and not visit.contains(ctx.kernel.body, (ir.MBarrierInit, ir.WgmmaWait))
    spares = stages >= (2 if at_any_cost else _STAGES_TO_SPARE_ONE)
    return _trailing_gemms(work, staged) if orderly and spares else []


def unawaited(stmts: Iterable[Stmt], gemms: list[Stmt]) -> list[Stmt]:
    return [replace(s, asynchronous=True) if isinstance(s, ir.Gemm) and s in gemms else s for s in stmts]


def drained(loop: ir.For, *afterwards: Stmt) -> Stmt:
    """A loop over trips, and the wait for the GEMMs that it leaves in flight.

    If the way round an empty loop led to that wait too, ptxas could serialise every wgmma.
    """
    return ir.If(ir.less(0, loop.stop), (loop, ir.WgmmaWait(0, loc=loop.loc), *afterwards), loc=loop.loc)


@lowering_pass(requires="prefetches", analyses="uniformity", provides="pipelines", on=ir.For, per_role=True)
def pipeline_loops(body: Body, ctx: Context) -> Body:
    outer = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1)
    nested = {stmt for loop in outer for stmt in visit.walk(loop.body)}

    prologues: dict[Stmt, int] = {}

    def pipelined(loop: ir.For, producers: dict[Stmt, Producer], asked: int) -> Body | None:
        tiles = {producer.load.store.buffer for producer in producers.values()}
        if not tiles or (stages := deepened([loop], tiles, asked, ctx.target.sm_blocks, ctx)) < 2:
            return None
        stretches = [s._replace(work=list(visit.rewrite(s.work, pipeline))) for s in stretches_of(loop, producers)]
        *prologue, main, last_wait = _pipelined(replace(loop, stages=max(loop.stages, stages)), stretches, stages, ctx)
        prologues[prologue[0]] = len(prologue)
        return *prologue, main, last_wait

    def pipeline(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For):
            return None
        if loop.stages < 2:
            if loop in nested or not ctx.options.async_copy or not may_be_given_stages(loop, ctx):
                return None
            nested.update(visit.walk(loop.body))
            return pipelined(loop, only_producers(find_producers(loop, body, ctx)), 1)
        stages = stage_count(loop, ctx)
        if stages < 2 or not ctx.options.async_copy:
            return (replace(loop, body=visit.rewrite(loop.body, pipeline), stages=0),)
        verdicts = find_producers(loop, body, ctx)
        report_synchronous(loop, verdicts, ctx)
        return pipelined(loop, only_producers(verdicts), stages)

    result = visit.rewrite(body, pipeline)
    return start_early(result, prologues) if prologues else result


def _waits_for_memory(loop: ir.For, tiles: Collection[Buffer]) -> bool:
    """Whether a trip does little with what it loads: it has no inner loop but over their rows, and no large GEMM."""
    stmts = visit.walk(loop.body)
    inner = [stmt for stmt in stmts if isinstance(stmt, (ir.For, ir.Loop)) and visit.contains(stmt.body, ir.BLOCK_WIDE)]
    if not all(_goes_through_once(each, tiles) for each in inner):
        return False
    products = sum(math.prod(wgmma.extents(stmt)) for stmt in stmts if isinstance(stmt, ir.Gemm))
    return products < _LITTLE_ARITHMETIC * sum(tile.size * tile.dtype.bytes for tile in tiles)


def _has_enough_in_flight(loop: ir.For, tiles: Collection[Buffer], ctx: Context) -> bool:
    """Whether one stage of each of an SM's blocks keeps memory busy, so that a GEMM loop can spare a barrier."""
    if not (ctx.target.has_wgmma and has_known_grid(ctx.kernel) and visit.contains(loop.body, ir.Gemm)):
        return False
    room = ctx.target.sm_shared_bytes // (sum(bytes_as_asked(ctx.whole).values()) + RESERVED_SHARED_BYTES)
    by_grid = blocks_on_an_sm(ctx.kernel, ctx.facts, ctx.target.sm_count)
    blocks = min(room, by_grid, REGISTER_FILE // (_LIKELY_REGISTERS * ctx.threads))
    return blocks > 2 and blocks * sum(map(tile_bytes, tiles)) >= _ENOUGH_BYTES


def _goes_through_once(loop: ir.For | ir.Loop, tiles: Collection[Buffer]) -> bool:
    if (
        not isinstance(loop, ir.For)
        or not ir.static(loop.step)
        or visit.contains(loop.body, (ir.Gemm, ir.For, ir.Loop))
    ):
        return False
    points = [ir.product((build.trip_count(loop), *s.extents)) for s in loop.body if isinstance(s, ir.Parallel)]
    return len(points) == 1 and 0 < (ir.static(points[0]) or 0) <= sum(tile.size for tile in tiles)


def _pipelined(loop: ir.For, stretches: list[Stretch], stages: int, ctx: Context) -> Iterator[Stmt]:
    producers = [producer for stretch in stretches for producer in stretch.producers]
    main, staged, loc = over_trips(loop, ctx), stage_buffers_for(producers, stages), loop.loc
    ctx.remark(
        "pipeline",
        loc,
        f"pipelines {', '.join(f'`{tile.name}`' for tile in staged)} through cp.async, in {stages} stages",
    )

    indices = Indices(loop, producers, ctx.threads, ctx)

    def in_trip(stmts: Iterable[Stmt], trip: Expr) -> Body:
        moved = at_trip(stmts, loop, trip, staged, trip % stages)
        return (ir.If(ir.less(trip, main.stop), moved, loc=loc),) if moved else ()

    def issue(some: list[Producer], trip: Expr) -> Body:
        reading = (indices.producers[each] for each in some)
        copies = in_trip((stmt for load, condition in reading for stmt in build.when(condition, [load.loop])), trip)
        return *copies, *in_trip(indices.loads(changing=True) if some[-1] is producers[-1] else (), trip + 1)

    flying = kept_in_flight(loop, stages, [stmt for stretch in stretches for stmt in stretch.work], staged, ctx)
    is_brief = ctx.facts.bounds(build.trip_count(loop))[1] <= stages  # so that all its loads can be in flight at once
    ahead, is_eager = stages - 1 - bool(flying), stages == 2 and (is_brief or _waits_for_memory(loop, staged))
    is_eager = is_eager and not _has_enough_in_flight(loop, staged, ctx)
    tiles = tuple(staged.values())
    body = [ir.Barrier(tiles=tiles, loc=loc), *issue(producers, main.var + ahead), commit()] if is_eager else []
    body += [ir.CpAsyncWait(ahead - 1 + is_eager, tiles, loc=loc), ir.Barrier(tiles=tiles, loc=loc)]
    for stretch in stretches:
        body += issue(stretch.producers, main.var + ahead) if stretch.producers and not is_eager else ()
        body += [commit()] if stretch is stretches[-1] and not is_eager else []
        body += at_trip(unawaited(stretch.work, flying), loop, main.var, staged, main.var % stages)
    body += [ir.WgmmaWait(len(flying), loc=loc)] if flying else []
    yield from (ir.Allocate(buffer, loc=loc) for buffer in staged.values())
    yield from indices.allocations()
    yield from in_trip((*indices.loads(changing=False), *indices.loads(changing=True)), ir.const(0, main.var.dtype))
    yield from build.repeat(ctx, "prologue", ahead, lambda trip: (*issue(producers, trip), commit()), "rolled")
    main = replace(main, body=tuple(body))
    yield drained(main) if flying else main
    yield ir.CpAsyncWait(0, tiles, loc=loc)
