"""Overlap a T.Pipelined loop's loads with its work, keeping the serial loop's result.

    for k in Pipelined(n, stages=3):        for k in range(2): if k < n: s[k] = x[k]; commit
        s[:] = x[k]                  ->     for k in range(n):
        use(s)                                  wait(1); barrier
                                                if k + 2 < n: s[(k + 2) % 3] = x[k + 2]
                                                commit
                                                use(s[k % 3])

Every iteration commits a group, even an empty one, so the wait count is constant and short loops
need no epilogue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir, visit
from pytile.ir import Body, Expr, Stmt
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.copies import commit
from pytile.lower.producers import Producer, Stretch, at_trip, find_producers, over_trips, rings_for, stretches_of


def stage_count(loop: ir.For, ctx: Context) -> int:
    stages = min(loop.stages, ctx.stage_limit)
    if stages < loop.stages:
        ctx.remark(loop.loc, f"{loop.stages} stages do not fit in shared memory; the loop has {stages}", True)
    return stages


def pipeline_loops(body: Body, ctx: Context) -> Body:
    def pipeline(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For) or loop.stages < 2:
            return None
        stages = stage_count(loop, ctx)
        if stages < 2 or not ctx.options.async_copy:
            return (replace(loop, body=visit.rewrite(loop.body, pipeline), stages=0),)
        verdicts = find_producers(loop, body, ctx)
        if not verdicts:
            ctx.remark(loop.loc, "the loop copies nothing from global to shared memory, so it stays serial", True)
        for copy, verdict in verdicts.items():
            if isinstance(verdict, str):
                ctx.remark(copy.loc, f"the copy stays synchronous: {verdict}", True)
        producers = {copy: verdict for copy, verdict in verdicts.items() if isinstance(verdict, Producer)}
        if not producers:
            return None
        stretches = [s._replace(work=list(visit.rewrite(s.work, pipeline))) for s in stretches_of(loop, producers)]
        return _pipelined(loop, stretches, stages, ctx)

    return visit.rewrite(body, pipeline)


def _pipelined(loop: ir.For, stretches: list[Stretch], stages: int, ctx: Context) -> Iterator[Stmt]:
    producers = [producer for stretch in stretches for producer in stretch.producers]
    main, rings, loc = over_trips(loop, ctx), rings_for(producers, stages, ctx), loop.loc
    ctx.remark(loc, f"pipelines {', '.join(f'`{tile.name}`' for tile in rings)} through cp.async, in {stages} stages")

    def issue(some: list[Producer], trip: Expr) -> Stmt:
        copies = [stmt for load, condition in some for stmt in build.when(condition, [load.loop])]
        return ir.If(ir.less(trip, main.stop), at_trip(copies, loop, trip, rings, trip % stages), loc=loc)

    body: list[Stmt] = [ir.Wait(stages - 2, tuple(rings.values()), loc=loc), ir.Barrier(loc=loc)]
    for stretch in stretches:
        body += [issue(stretch.producers, main.var + (stages - 1))] if stretch.producers else []
        body += [commit()] if stretch is stretches[-1] else []
        body += at_trip(stretch.work, loop, main.var, rings, main.var % stages)
    yield from (ir.Allocate(ring, loc=loc) for ring in rings.values())
    yield from build.repeat(ctx, "ahead", stages - 1, lambda trip: (issue(producers, trip), commit()), "rolled")
    yield replace(main, body=tuple(body))
    yield ir.Wait(0, tuple(rings.values()), loc=loc)
