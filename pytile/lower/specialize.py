"""Give the loads of pipelined wgmma loops to a producer warp beside the user's threads.

    for k in Pipelined(n, stages=3):       role 0:  for k in range(n):
        s[:] = x[k]                 ->                  await(full[k % 3]); gemm(s[k % 3])
        gemm(s)                                         arrive(empty[k % 3])
                                           role 1:  for k in range(n):
                                                        await(empty[k % 3])
                                                        BulkLoad(x[k], s[k % 3], full[k % 3])

The producer repeats the scalar code that leads to its loops. Stage and parity run on across an
outer loop, so it loads for the next tile while the others finish this one. A loop that ends in
GEMMs whose results it does not touch leaves them in flight, and frees each stage one trip later.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import dtypes, ir, visit
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.lower import build, engine, wgmma
from pytile.lower.context import Context
from pytile.lower.pipeline import stage_count
from pytile.lower.producers import Producer, Stretch, at_trip, find_producers, over_trips, rings_for, stretches_of
from pytile.lower.signals import make_signals
from pytile.target import MAX_THREADS, WARP, WARPGROUP


class Split(NamedTuple):
    """What replaces a loop: in the block, in the user's threads, and in the producer."""

    shared: Body
    counter: Body
    consumer: Body
    producer: Body


def specialize_warps(body: Body, ctx: Context) -> Body:
    if ctx.teams or not (ctx.options.warp_specialize and ctx.options.async_copy and ctx.options.tma):
        return body
    splits: dict[Stmt, Split] = {}
    for loop, path in _pipelined_loops(body, ()):
        if any(isinstance(stmt, ir.Gemm) and wgmma.runs(stmt.plan) for stmt in visit.walk(loop.body)):
            verdict = _split(loop, path, body, ctx)
            if isinstance(verdict, str):
                ctx.remark(loop.loc, f"the loop gets no producer warp: {verdict}", True)
            else:
                splits[loop] = verdict
    if not splits:
        return body
    counters = [stmt for split in splits.values() for stmt in split.counter]
    consumer = visit.rewrite(body, lambda stmt: splits[stmt].consumer if stmt in splits else None)
    consumers = ctx.team(0, ctx.threads, ctx.thread).threads
    ctx.teams[0].foreign = frozenset(ctx.rings)
    ctx.threads = ctx.user_threads = consumers + WARPGROUP
    ctx.thread = ctx.facts.counter("block_tid", ctx.threads)
    ctx.varying.add(ctx.thread)
    first = ir.equal(ctx.team(consumers, WARPGROUP).thread, 0)
    producer = ir.If(first, (*counters, *_skeleton(body, splits, _knowable(body, ctx))))
    return (
        *(stmt for split in splits.values() for stmt in split.shared),
        ir.Role(0, consumers, (*counters, *consumer), loc=ctx.kernel.loc),
        ir.Role(consumers, WARPGROUP, (producer,), loc=ctx.kernel.loc),
    )


def _pipelined_loops(body: Body, path: Body) -> Iterator[tuple[ir.For, Body]]:
    """The innermost pipelined loops, each with the branches and loops around it."""
    for stmt in body:
        inner = [found for block in visit.bodies(stmt) for found in _pipelined_loops(block, (*path, stmt))]
        yield from inner
        if isinstance(stmt, ir.For) and stmt.stages > 1 and not inner:
            yield stmt, path


def _knowable(body: Body, ctx: Context) -> set[Stmt]:
    """The bindings that a producer can repeat: from pure values, and tensors that the kernel leaves alone."""
    written = visit.written(body)
    hidden: set[Var] = set()
    lets: set[Stmt] = set()
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.Let) and _can_know([stmt.value], hidden, written, ctx):
            lets.add(stmt)
        elif not isinstance(stmt, ir.For):
            hidden.update(visit.defined(stmt))
    return lets


def _can_know(exprs: Iterable[Expr], hidden: set[Var], written: set[Buffer], ctx: Context) -> bool:
    for node in visit.nodes(*exprs):
        if node in hidden or node is ctx.thread or (ctx.teams and node is ctx.teams[0].thread):
            return False
        if isinstance(node, ir.Load) and (
            node.buffer.scope != "global" or any(ctx.may_alias(node.buffer, w) for w in written)
        ):
            return False
    return True


def _skeleton(body: Body, splits: dict[Stmt, Split], lets: set[Stmt]) -> Iterator[Stmt]:
    for stmt in body:
        if stmt in splits:
            yield from splits[stmt].producer
        elif stmt in lets:
            yield stmt
        elif any(inner in splits for inner in visit.walk([stmt])):
            around = visit.map_bodies(stmt, lambda inner: _skeleton(inner, splits, lets))
            yield replace(around, stages=0) if isinstance(around, ir.For) else around


def _split(loop: ir.For, path: Body, kernel: Body, ctx: Context) -> Split | str:
    stages = min(loop.stages, ctx.stage_limit)
    if ctx.threads + WARPGROUP > MAX_THREADS or stages < 2:
        return "the block has no room for it"
    if visit.contains(kernel, (ir.Signals, ir.WaitGemms)):
        return "the kernel orders its own asynchronous work"
    if any(isinstance(s, ir.Loop) or (isinstance(s, ir.For) and visit.jumps_out(s.body)) for s in (*path, loop)):
        return "it, or a loop around it, may end early"
    producers = {
        copy: verdict for copy, verdict in find_producers(loop, kernel, ctx).items() if isinstance(verdict, Producer)
    }
    if not producers:
        return "none of its copies can run ahead"
    regions, allowed = {}, {}
    for load, _ in producers.values():
        pair, tile = engine.regions_of(load.loop, ctx), load.store.buffer
        verdict = engine.legal_layouts(*pair, ctx) if pair else "it is not a plain copy of a box"
        if load.loop.tma is False or isinstance(verdict, str) or not pair:
            return f"TMA cannot load `{tile.name}`: {'the copy forbids it' if load.loop.tma is False else verdict}"
        if not (
            verdict := [layout for layout in verdict if tile.size * layout.itemsize % (8 * layout.span or 128) == 0]
        ):
            return f"the stages of `{tile.name}` would not be aligned for TMA"
        regions[tile], allowed[tile] = pair, verdict
    lets = _knowable(kernel, ctx)
    hidden = {v for s in visit.walk(kernel) if s not in lets and not isinstance(s, ir.For) for v in visit.defined(s)}
    needs = [expr for stmt in (*path, loop) for expr in visit.operands(stmt)]
    needs += [start for src, _ in regions.values() for start in src.origin]
    if not _can_know([*needs, *(test for _, test in producers.values())], hidden, visit.written(kernel), ctx):
        return "its bounds or addresses depend on values that only the user's threads have"
    if obstacle := engine.claim(list(regions.values()), ctx):
        return obstacle
    ctx.allowed.update(allowed)
    repeats = any(isinstance(stmt, ir.For) for stmt in path)
    return _Ring(loop, stretches_of(loop, producers), regions, stage_count(loop, ctx), repeats, ctx).split()


class _Ring:
    """One loop's stages, with a full and an empty mbarrier for each stage of each stretch."""

    def __init__(
        self,
        loop: ir.For,
        stretches: list[Stretch],
        regions: dict[Buffer, tuple[Region, Region]],
        stages: int,
        repeats: bool,
        ctx: Context,
    ) -> None:
        self.loop, self.stretches, self.regions, self.stages, self.ctx = loop, stretches, regions, stages, ctx
        self.loc, self.trips = loop.loc, replace(over_trips(loop, ctx), stages=0)
        self.rings = rings_for([producer for stretch in stretches for producer in stretch.producers], stages, ctx)
        self.full = make_signals("full", [1] * stages * len(stretches), self.loc)
        self.empty = make_signals("empty", [ctx.threads // WARP] * stages * len(stretches), self.loc)
        self.counter = Buffer("trips_made", dtypes.int32, (), "local") if repeats else None
        self.start = Var("earlier_trips")

    def number(self, trip: Expr) -> Expr:
        """A trip's place among all the trips of this loop, as far as stage and parity go."""
        trip = ir.cast(trip % (2 * self.stages), dtypes.int32)
        return trip + self.start % (2 * self.stages) if self.counter else trip

    def index(self, stretch: int, trip: Expr) -> Expr:
        return self.number(trip) % self.stages + stretch * self.stages

    def now(self, stmts: Iterable[Stmt]) -> Body:
        return at_trip(stmts, self.loop, self.trips.var, self.rings, self.index(0, self.trips.var))

    def counted(self, body: Iterable[Stmt], after: Iterable[Stmt] = ()) -> Body:
        loop = (replace(self.trips, body=tuple(body)), *after)
        if not self.counter:
            return loop
        made = self.number(ir.index_op("max", self.trips.stop, 0))
        return ir.Let(self.start, ir.Load(self.counter, ()), loc=self.loc), *loop, ir.Store(self.counter, (), made)

    def split(self) -> Split:
        names = ", ".join(f"`{tile.name}`" for tile in self.rings)
        self.ctx.remark(self.loc, f"a producer warp loads {names} with TMA, in {self.stages} stages")
        self.ctx.rings.update(self.rings.values())
        shared = (*(ir.Allocate(ring, loc=self.loc) for ring in self.rings.values()), self.full, self.empty)
        counter = (ir.Allocate(self.counter, zeroed=True, loc=self.loc),) if self.counter else ()
        return Split(shared, counter, self.consumer(), self.counted(self.producer()))

    def producer(self) -> Iterator[Stmt]:
        for at, stretch in enumerate(self.stretches):
            if stretch.producers:
                index, parity = self.index(at, self.trips.var), self.number(self.trips.var) // self.stages
                yield ir.Await(self.empty.buffer, index, parity + 1, loc=self.loc)
                for load, test in stretch.producers:
                    copy = ir.BulkLoad(*self.regions[load.store.buffer], self.full.buffer, index, loc=load.loop.loc)
                    yield from self.now(build.when(test, [copy]))
                yield ir.Arrive(self.full.buffer, index, loc=self.loc)

    def release(self, stretches: Iterable[int], trip: Expr) -> Stmt:
        """One lane speaks for each warp."""
        arrivals = tuple(ir.Arrive(self.empty.buffer, self.index(at, trip)) for at in stretches)
        return ir.Phase((ir.Call("sync_warp"), ir.If(ir.equal(self.ctx.thread % WARP, 0), arrivals)), loc=self.loc)

    def consumer(self) -> Body:
        trip, work = self.trips.var, [stmt for stretch in self.stretches for stmt in stretch.work]
        flying = self.left_in_flight(work)
        last_use: dict[int, Stmt | None] = {}
        for at, stretch in enumerate(self.stretches):
            tiles = {producer.load.store.buffer for producer in stretch.producers}
            users = [stmt for stmt in work if any(access.buffer in tiles for access in visit.accesses([stmt]))]
            last_use |= {at: users[-1] if users else None} if tiles else {}
        late = [at for at, stmt in last_use.items() if stmt in flying]
        body: list[Stmt] = []
        for at, stretch in enumerate(self.stretches):
            if stretch.producers:
                body.append(
                    ir.Await(self.full.buffer, self.index(at, trip), self.number(trip) // self.stages, loc=self.loc)
                )
                body += [self.release([at], trip)] if last_use[at] is None else []
            for stmt in stretch.work:
                body += self.now(
                    [replace(stmt, asynchronous=True) if isinstance(stmt, ir.Gemm) and stmt in flying else stmt]
                )
                done = [number for number, last in last_use.items() if last is stmt and number not in late]
                body += [self.release(done, trip)] if done else []
        if not flying:
            return self.counted(body)
        body += [ir.WaitGemms(len(flying), loc=self.loc), ir.If(ir.less(0, trip), (self.release(late, trip - 1),))]
        final = ir.If(ir.less(0, self.trips.stop), (self.release(late, self.trips.stop - 1),))
        return self.counted(body, [ir.WaitGemms(0, loc=self.loc), *([final] if self.counter else [])])

    def left_in_flight(self, work: list[Stmt]) -> list[Stmt]:
        """The GEMMs that end an iteration, if the next can begin while they run."""
        if self.stages < 4 and self.ctx.threads > WARPGROUP:
            return []  # they would hold a stage that the producer needs, and the warpgroups cover each other's waits
        gemms: list[Stmt] = []
        for stmt in reversed(work):
            if not (isinstance(stmt, ir.Gemm) and wgmma.runs(stmt.plan) and stmt.a.buffer.scope == "shared"):
                break
            gemms.append(stmt)
        others = [stmt for stmt in work if stmt not in gemms]
        touched = {access.buffer for access in visit.accesses(others)}
        touched |= {stmt.buffer for stmt in visit.walk(others) if isinstance(stmt, ir.Allocate)} - self.rings.keys()
        disturbed = any(access.buffer in touched for access in visit.accesses(gemms)) or visit.contains(others, ir.Gemm)
        return [] if disturbed else gemms
