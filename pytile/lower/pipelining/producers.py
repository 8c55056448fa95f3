"""Which copies of a T.Pipelined loop may start in an earlier iteration, and the multi-stage buffers that they fill.

A producer is a copy that overwrites its whole tile before anything reads it, from addresses that
the loop cannot change. Several copies that each fill a part of one tile are producers together, or not at all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.irtools.clusters import written_by_peers
from pytile.irtools.dataflow import Flow
from pytile.irtools.points import follows_from, index_values
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.instructions.cp_async import TileLoad, as_tile_load, is_load_like


class Candidate(NamedTuple):
    """A load-like loop, the branches that lead to it, and the uses of its tile from there to its body's end."""

    loop: ir.Parallel
    conditions: tuple[Expr, ...]
    uses: int


class _Survey(NamedTuple):
    """What a loop's body does: found once, and asked about for each candidate."""

    bindings: dict[Var, Expr]
    defined: set[Var]
    allocated: set[Buffer]
    changed: set[Buffer]
    uses: Counter[Buffer]


class Producer(NamedTuple):
    """A copy, and the condition under which an iteration makes it."""

    load: TileLoad
    condition: Expr


class Stretch(NamedTuple):
    """Part of an iteration: some producers, and the work up to the next ones."""

    producers: list[Producer]
    work: list[Stmt]


def candidates(body: Body, conditions: tuple[Expr, ...]) -> Iterator[Candidate]:
    remaining = _count_uses(body)
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from candidates(stmt.then, (*conditions, stmt.condition))
            yield from candidates(stmt.otherwise, (*conditions, negate(stmt.condition)))
        elif isinstance(stmt, ir.Parallel) and not stmt.asynchronous and is_load_like(stmt):
            yield Candidate(stmt, conditions, sum(remaining[tile] for tile in visit.written(stmt.body)))
        remaining.subtract(_count_uses((stmt,)))


def find_producers(loop: ir.For, kernel: Body, ctx: Context) -> dict[Stmt, Producer | str]:
    """For each load-like statement of the loop: the producer that it is, or why it is none."""
    inside = list(visit.walk(loop.body))
    changed = visit.written(loop.body)
    if visit.contains(loop.body, (ir.Atomic, ir.ClusterBarrier, *ir.WAITS)):  # these may wait for what others write
        changed |= visit.written(ctx.kernel.body)
    if visit.calls(loop.body, Trait.GRID_WAIT):  # and this for an earlier launch, which may write anything
        changed |= {access.buffer.storage for access in visit.accesses(loop.body) if access.buffer.scope == "global"}
    survey = _Survey(
        {stmt.var: stmt.value for stmt in inside if isinstance(stmt, ir.Let)},
        {var for stmt in inside for var in visit.defined(stmt)},
        {stmt.buffer for stmt in inside if isinstance(stmt, ir.Allocate)},
        changed,
        _count_uses(loop.body),
    )
    found = list(candidates(loop.body, ()))
    verdicts: dict[Stmt, Producer | str] = {}
    for group in _by_tile(found):
        own: dict[Stmt, Producer | str] = {c.loop: _as_producer(c, group, loop, survey, kernel, ctx) for c in group}
        reason = next((verdict for verdict in own.values() if isinstance(verdict, str)), None)
        verdicts |= dict.fromkeys(own, reason) if reason else own
    return {each.loop: verdicts[each.loop] for each in found}


def _by_tile(found: list[Candidate]) -> Iterator[list[Candidate]]:
    """The candidates alone, but for those that share out one tile, with no other use of it between them."""
    groups: dict[frozenset[Buffer], list[Candidate]] = {}
    for each in found:
        groups.setdefault(frozenset(visit.written([each.loop])), []).append(each)
    for (tile, *others), group in groups.items():
        in_a_row = all(
            a.conditions == b.conditions and a.uses - b.uses == _count_uses((a.loop,))[tile] for a, b in pairwise(group)
        )
        together = len(group) > 1 and not others and in_a_row and _tile_together([each.loop for each in group], tile)
        yield from [group] if together else ([each] for each in group)


def report_synchronous(loop: ir.For, verdicts: Mapping[Stmt, Producer | str], ctx: Context) -> None:
    if not verdicts:
        text = "the loop copies nothing from global to shared memory, so each trip waits for its own loads"
        ctx.remark("pipeline-empty", loop.loc, f"{text}; T.copy them into a shared tile first", True)
    for copy, verdict in verdicts.items():
        if isinstance(verdict, str):
            text = f"the copy stays synchronous, and each trip waits for memory: {verdict}"
            ctx.remark("copy-synchronous", copy.loc, text, True)


def only_producers(verdicts: Mapping[Stmt, Producer | str]) -> dict[Stmt, Producer]:
    return {copy: verdict for copy, verdict in verdicts.items() if isinstance(verdict, Producer)}


def stretches_of(loop: ir.For, producers: Mapping[Stmt, Producer]) -> list[Stretch]:
    """Cut an iteration wherever copies follow work, and take the copies out of the work.

    Each copy then starts where it was written, which spreads the copies' addresses and traffic over
    the iteration. A jump could skip that place, and then all start at the top.
    """
    stretches, jumps = [Stretch([], [])], visit.jumps_out(loop.body)
    for part in loop.body:
        starting = [producers[inner] for inner in visit.walk([part]) if inner in producers]
        if starting and not jumps and not all(isinstance(s, (ir.Let, ir.Allocate)) for s in stretches[-1].work):
            stretches.append(Stretch([], []))
        stretches[-1].producers.extend(starting)
        stretches[-1].work.extend(visit.rewrite([part], lambda inner: () if inner in producers else None))
    return stretches


def stretches_by_use(loop: ir.For, producers: Mapping[Stmt, Producer]) -> list[Stretch]:
    """Cut an iteration before each tile's first use. Tiles stay together only if their last use is the same too."""
    work = visit.rewrite(loop.body, lambda stmt: () if stmt in producers else None)
    used = [{access.buffer for access in visit.accesses([stmt])} for stmt in work]
    groups: dict[tuple[int, int], list[Producer]] = {}
    for producer in producers.values():
        uses = [at for at, tiles in enumerate(used) if producer.load.store.buffer in tiles] or [0]
        groups.setdefault((uses[0], uses[-1]), []).append(producer)
    spans = sorted(groups)
    cuts = [0, *(first for first, _ in spans), len(work)]
    parts = zip([[], *(groups[span] for span in spans)], cuts, cuts[1:], strict=False)
    return [Stretch(some, list(work[start:stop])) for some, start, stop in parts if some or start < stop]


def stage_buffers_for(producers: Iterable[Producer], stages: int) -> dict[Buffer, Buffer]:
    """For each producer's tile, a buffer with one such tile for each stage."""
    tiles = [producer.load.store.buffer for producer in producers]
    return {tile: replace(tile, shape=(ir.const(stages), *tile.shape)) for tile in tiles}


def at_trip(stmts: Iterable[Stmt], loop: ir.For, trip: Expr, staged: Mapping[Buffer, Buffer], stage: Expr) -> Body:
    """Statements of the loop as they are in one of its trips, with its tiles in one stage of their buffers."""
    value = {loop.var: ir.cast(loop.start + trip * loop.step, loop.var.dtype)}
    moved = visit.map_exprs(stmts, lambda expr: visit.substitute(expr, value))
    return visit.redirect(
        moved, lambda buffer, at: (staged[buffer], (stage, *at)) if buffer in staged else (buffer, at)
    )


def over_trips(loop: ir.For, ctx: Context) -> ir.For:
    """An empty loop that counts the trips of `loop` from 0."""
    trips = ctx.facts.simplify(build.trip_count(loop))
    zero, one = ir.const(0, trips.dtype), ir.const(1, trips.dtype)
    counting = ir.For(Var(loop.var.name, trips.dtype), zero, trips, one, (), "rolled", loop.stages, loc=loop.loc)
    ctx.facts.declare_defined(counting)
    return counting


def _as_producer(
    candidate: Candidate, group: list[Candidate], loop: ir.For, survey: _Survey, kernel: Body, ctx: Context
) -> Producer | str:
    """The copy and its condition in terms that hold ahead of their iteration; or why there are none."""
    if not ir.static(loop.step):
        return "the loop's step is not a constant"

    def resolve(expr: Expr) -> Expr:
        for _ in range(8):  # a longer chain of bindings stays unresolved, and is declined below
            if survey.bindings.keys().isdisjoint(visit.variables(expr)):
                break
            expr = visit.substitute(expr, survey.bindings)
        return expr

    load = as_tile_load(candidate.loop, ctx)
    if isinstance(load, str):
        return load
    tile = load.store.buffer
    if len(group) == 1 and not overwrites(load.loop, tile):
        return f"it may write only part of `{tile.name}`; let the copies to a tile fill all of it, each element once"
    store, condition = visit.map_operands(load.store, resolve), resolve(ir.all_of(*candidate.conditions))
    needs = [*visit.operands(store), condition]
    for read in (node.buffer for node in visit.nodes(*needs) if isinstance(node, ir.Load)):
        if ctx.may_change(read, survey.changed):
            return f"it depends on `{read.name}`, which the loop may change"
        if read.is_indirect and visit.jumps_out(loop.body):  # no guard keeps a load from a bad address harmless
            return f"`{read.name}` may not exist in a trip that a jump skips; put the copy in an `if` instead"
        if read.scope != "global" and (read.shape or read in survey.allocated):
            return f"its guard or indices depend on `{read.name}`; read them from a tensor"
    producer = Producer(load._replace(loop=replace(load.loop, body=(store,)), store=store), condition)
    if late := visit.variables(*needs).difference(candidate.loop.vars) & survey.defined:
        return f"it depends on `{min(var.name for var in late)}`, which the loop computes"
    if candidate is not group[0]:
        return producer
    if survey.uses[tile] != candidate.uses:
        return f"the loop uses `{tile.name}` before the copy, or outside its branch; give the copy its own tile"
    if tile in ctx.foreign:
        return f"other threads of the block use `{tile.name}` too"
    if ctx.kernel.cluster > 1 and tile in written_by_peers(ctx.whole):
        return f"other blocks write `{tile.name}` too"
    if tile not in survey.allocated and _Liveness(loop, tile, kernel).is_read_after:
        return f"`{tile.name}` is read after the loop; give the loop its own tile"
    return producer


def _count_uses(body: Body) -> Counter[Buffer]:
    return Counter(access.buffer for access in visit.accesses(body))


def overwrites(stmt: Stmt, tile: Buffer) -> bool:
    """Whether a statement is a parallel loop that writes every element of a tile, and reads none."""
    if not isinstance(stmt, ir.Parallel) or not (store := build.as_one_store(stmt.body)) or store.buffer is not tile:
        return False
    extents: dict[Expr, int | None] = {var: ir.static(e) for var, e in zip(stmt.vars, stmt.extents, strict=True)}
    covered = all(
        extents.pop(index, None) == size or size == 1 for index, size in zip(store.indices, tile.extents, strict=True)
    ) or _tile_together([stmt], tile)
    runs = all((ir.static(extent) or 0) > 0 for extent in stmt.extents)
    return covered and runs and not any(a.buffer is tile and a.reads for a in visit.accesses([store]))


def _tile_together(loops: Sequence[ir.Parallel], tile: Buffer) -> bool:
    """Whether some loops write each element once. Indices such as [k // 64, k % 64] are tried at every point."""
    shapes = [[ir.static(extent) or 0 for extent in loop.extents] for loop in loops]
    if any(min(shape, default=0) < 1 for shape in shapes) or sum(map(math.prod, shapes)) != tile.size:
        return False
    reached = np.zeros(tile.extents, bool)
    for loop, shape in zip(loops, shapes, strict=True):
        if not (store := build.as_one_store(loop.body)) or not follows_from(loop.vars, *store.indices):
            return False
        point = dict(zip(loop.vars, np.indices(shape, sparse=True), strict=True))
        indices = np.broadcast_arrays(*(index_values(index, point) for index in store.indices))
        if any(index.min() < 0 or index.max() >= size for index, size in zip(indices, tile.extents, strict=True)):
            return False
        reached[tuple(indices)] = True
    return bool(reached.all())


class _Liveness(Flow[bool]):
    """Backwards: whether a tile may be read before it is overwritten. `is_read_after` says so for the loop's end."""

    def __init__(self, loop: ir.For, tile: Buffer, kernel: Body) -> None:
        super().__init__()
        self.loop, self.tile, self.is_read_after = loop, tile, False
        self.backward(kernel, False)

    def enters(self, stmt: Stmt) -> bool:
        return stmt is not self.loop and not isinstance(stmt, ir.Parallel)

    def transfer(self, stmt: Stmt, is_live: bool) -> bool:
        self.is_read_after |= is_live and stmt is self.loop
        if overwrites(stmt, self.tile) or (isinstance(stmt, ir.Allocate) and stmt.buffer is self.tile):
            return False
        accesses = visit.accesses([stmt]) if isinstance(stmt, ir.Parallel) else visit.own_accesses(stmt)
        return is_live or any(access.buffer is self.tile and access.reads for access in accesses)
