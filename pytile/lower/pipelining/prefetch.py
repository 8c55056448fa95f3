"""Pipeline through registers where there is no cp.async: the next tiles' loads are in flight during a trip's work.

                                            if 0 < n: r[:] = x[0]
    for k in Pipelined(n, stages=3):        for k in range(n):
        s[:] = x[k]                  ->         s[k % 2] = r[:]
        use(s)                                  if k + 1 < n: r[:] = x[k + 1]
                                                use(s[k % 2])

The registers are a stage themselves. A second one in shared memory only saves a barrier, so a loop has it only if
that costs the SM no block that it needs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.pipelining.depth import tile_bytes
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
from pytile.target import MAX_REGISTERS, REGISTER_FILE

_BESIDE_FRAGMENTS = 24  # registers for addresses, counters and operands


@lowering_pass(requires="block", analyses="uniformity", provides="prefetches", on=ir.For, per_role=True)
def prefetch_tiles(body: Body, ctx: Context) -> Body:
    def pipeline(loop: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(loop, ir.For) or loop.stages < 2:
            return None
        if not (producers := _chosen(loop, body, ctx)):
            return (replace(loop, body=visit.rewrite(loop.body, pipeline), stages=0),)
        stretches = [s._replace(work=list(visit.rewrite(s.work, pipeline))) for s in stretches_of(loop, producers)]
        return _pipelined(loop, stretches, ctx)

    return visit.rewrite(body, pipeline) if ctx.options.async_copy and not ctx.target.has_cp_async else body


def _chosen(loop: ir.For, body: Body, ctx: Context) -> dict[Stmt, Producer]:
    """The producers of those tiles for which there are registers, in the loop's order."""
    verdicts = find_producers(loop, body, ctx)
    room = min(REGISTER_FILE // ctx.threads, MAX_REGISTERS) - _BESIDE_FRAGMENTS - _held(loop, ctx)
    producers = only_producers(verdicts)
    for tile in dict.fromkeys(each.load.store.buffer for each in producers.values()):
        own = {copy: each.load.loop for copy, each in producers.items() if each.load.store.buffer is tile}
        words = _words(tile.dtype.bytes * sum(math.prod(_shape(each)) for each in own.values()), ctx)
        if not all(min(_shape(each)) for each in own.values()):
            verdicts |= dict.fromkeys(own, "its extents are not constant")
        elif words > room:
            verdicts |= dict.fromkeys(own, f"a thread has no {words} registers to spare for the next `{tile.name}`")
        else:
            room -= words
    report_synchronous(loop, verdicts, ctx)
    return only_producers(verdicts)


def _shape(copy: ir.Parallel) -> list[int]:
    return [ir.static(extent) or 0 for extent in copy.extents]


def _words(nbytes: int, ctx: Context) -> int:
    return -(-nbytes // (4 * ctx.threads))


def _held(loop: ir.For, ctx: Context) -> int:
    """About the registers of the loop's fragments. Narrow ones are most often made from others, and late."""
    fragments = {access.buffer for access in visit.accesses(loop.body) if access.buffer.scope == "fragment"}
    return sum(_words(tile_bytes(each), ctx) for each in fragments if each.dtype.bytes >= 4)


def _has_second_stage(loop: ir.For, tiles: Iterable[Buffer], ctx: Context) -> bool:
    shared = {access.buffer for access in visit.accesses(ctx.whole) if access.buffer.scope == "shared"}
    single, more = sum(map(tile_bytes, shared)), sum(map(tile_bytes, tiles))
    registers = _BESIDE_FRAGMENTS + _held(loop, ctx) + _words(more, ctx)
    by_threads = min(REGISTER_FILE // registers, ctx.target.sm_threads) // ctx.threads
    needed = max(min(ctx.target.blocks_with(single), by_threads), 1)
    return ctx.stage_limit >= loop.stages and ctx.target.blocks_with(single + more) >= needed


def _pipelined(loop: ir.For, stretches: list[Stretch], ctx: Context) -> Iterator[Stmt]:
    producers = [producer for stretch in stretches for producer in stretch.producers]
    main, loc = replace(over_trips(loop, ctx), stages=0), loop.loc
    tiles = stage_buffers_for(producers, 2)
    staged = tiles if _has_second_stage(loop, tiles, ctx) else {}
    names, stages = ", ".join(f"`{tile.name}`" for tile in tiles), "two stages" if staged else "one stage"
    ctx.remark("pipeline", loc, f"pipelines {names} through registers, and {stages} of shared memory")
    indices = Indices(loop, producers, ctx.threads, ctx)
    held = {
        each: ir.on_chip(f"{tile.name}_next", tile.dtype, _shape(each.load.loop), "fragment")
        for each in producers
        for tile in [each.load.store.buffer]
    }
    ctx.prefetches.update(held.values())

    def in_trip(stmts: Iterable[Stmt], trip: Expr) -> Body:
        moved = at_trip(stmts, loop, trip, {}, trip)
        return (ir.If(ir.less(trip, main.stop), moved, loc=loc),) if moved else ()

    def load(producer: Producer) -> Body:
        (copy, store, _), condition = indices.producers[producer]
        into = replace(store, buffer=held[producer], indices=copy.vars)
        return build.when(condition, [replace(copy, body=(into,), asynchronous=False)])

    def store(producer: Producer) -> Body:
        (copy, store, _), condition = producer
        out = replace(store, value=ir.Load(held[producer], copy.vars))
        return build.when(condition, [replace(copy, body=(out,), asynchronous=False, eviction=None)])

    def issue(some: list[Producer], trip: Expr) -> Body:
        loads = in_trip((stmt for each in some for stmt in load(each)), trip)
        return *loads, *in_trip(indices.loads(changing=True) if some[-1] is producers[-1] else (), trip + 1)

    def now(stmts: Iterable[Stmt]) -> Body:
        return at_trip(stmts, loop, main.var, staged, main.var % 2)

    # A store can come before the place where the loop allocates its tile.
    allocations = [s for s in visit.walk(loop.body) if isinstance(s, ir.Allocate) and s.buffer in tiles.keys() - staged]
    body: list[Stmt] = []
    for some, whole in stretches:
        work = visit.rewrite(whole, lambda stmt: () if stmt in allocations else None)
        body += now(stmt for each in some for stmt in store(each))
        body += (*(issue(some, main.var + 1) if some else ()), *now(work))
    first = ir.const(0, main.var.dtype)
    yield from (ir.Allocate(buffer, loc=loc) for buffer in (*staged.values(), *held.values()))
    yield from (*allocations, *indices.allocations())
    yield from in_trip((*indices.loads(changing=False), *indices.loads(changing=True)), first)
    yield from issue(producers, first)
    yield replace(main, body=tuple(body))
