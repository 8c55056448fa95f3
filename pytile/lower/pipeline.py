"""Overlap a T.Pipelined loop's loads with its work, keeping the serial loop's result.

    for k in Pipelined(n, stages=3):        for k in range(2): if k < n: s[k] = x[k]; commit
        s[:] = x[k]                  ->     for k in range(n):
        use(s)                                  wait(1); barrier
                                                if k + 2 < n: s[(k + 2) % 3] = x[k + 2]
                                                commit
                                                use(s[k % 3])

A producer is a copy that overwrites its whole tile before anything reads it, from addresses that
the loop cannot change. Every iteration commits a group, even an empty one, so the wait count is
constant and short loops need no epilogue.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir, visit
from pytile.arith import negate
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.copies import TileLoad, as_tile_load, commit, is_load_like


class Candidate(NamedTuple):
    """A load-like loop, the branches that lead to it, and the statements that follow it in its body."""

    loop: ir.Parallel
    conditions: tuple[Expr, ...]
    followers: Body


class Stretch(NamedTuple):
    """Part of an iteration: copies for a later one, then this one's own work."""

    copies: list[Stmt]
    work: list[Stmt]


def pipeline_loops(body: Body, ctx: Context) -> Body:
    def pipeline(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.For) or stmt.stages < 2:
            return None
        stages = min(stmt.stages, ctx.stage_limit)
        if stages < stmt.stages:
            ctx.remark(stmt.loc, f"{stmt.stages} stages do not fit in shared memory; the loop has {stages}", True)
        wanted = stages > 1 and ctx.options.async_copy
        producers = dict(_producers(stmt, body, ctx)) if wanted else {}
        if not producers:
            if wanted and not any(_candidates(stmt.body, ())):
                ctx.remark(stmt.loc, "the loop copies nothing from global to shared memory, so it stays serial", True)
            return (replace(stmt, body=visit.rewrite(stmt.body, pipeline), stages=stmt.stages if wanted else 0),)
        # Each copy starts where it was written, which spreads the copies' addresses and traffic over
        # the iteration. A jump could skip that place, and then all start at the top.
        stretches = [Stretch([], [])]
        for part in stmt.body:
            starting = [producers[inner] for inner in visit.walk([part]) if inner in producers]
            if starting and stretches[-1].work and not visit.jumps_out(stmt.body):
                stretches.append(Stretch([], []))
            stretches[-1].copies.extend(s for load, test in starting for s in build.when(test, [load.loop]))
            stretches[-1].work.extend(
                visit.rewrite([part], lambda inner: () if inner in producers else pipeline(inner))
            )
        return _pipelined(stmt, stretches, [load.store.buffer for load, _ in producers.values()], stages, ctx)

    return visit.rewrite(body, pipeline)


def _candidates(body: Body, conditions: tuple[Expr, ...]) -> Iterator[Candidate]:
    for position, stmt in enumerate(body):
        if isinstance(stmt, ir.If):
            yield from _candidates(stmt.then, (*conditions, stmt.condition))
            yield from _candidates(stmt.otherwise, (*conditions, negate(stmt.condition)))
        elif isinstance(stmt, ir.Parallel) and is_load_like(stmt):
            yield Candidate(stmt, conditions, body[position + 1 :])


def _producers(loop: ir.For, kernel: Body, ctx: Context) -> Iterator[tuple[Stmt, tuple[TileLoad, Expr]]]:
    for candidate in _candidates(loop.body, ()):
        verdict = _as_producer(candidate, loop, kernel, ctx)
        if isinstance(verdict, str):
            ctx.remark(candidate.loop.loc, f"the copy stays synchronous: {verdict}", True)
        else:
            yield candidate.loop, verdict


def _as_producer(candidate: Candidate, loop: ir.For, kernel: Body, ctx: Context) -> tuple[TileLoad, Expr] | str:
    """The copy and its condition in terms that hold ahead of their iteration; or why there are none."""
    if not ir.static(loop.step):
        return "the loop's step is not a constant"
    inside = list(visit.walk(loop.body))
    bindings = {stmt.var: stmt.value for stmt in inside if isinstance(stmt, ir.Let)}

    def resolve(expr: Expr) -> Expr:
        for _ in range(8):  # a longer chain of bindings stays unresolved, and is declined below
            if not visit.variables(expr) & bindings.keys():
                break
            expr = visit.substitute(expr, bindings)
        return expr

    load = as_tile_load(candidate.loop, ctx)
    if isinstance(load, str):
        return load
    tile = load.store.buffer
    if not overwrites(load.loop, tile):
        return f"it may write only part of `{tile.name}`"
    store, condition = visit.map_operands(load.store, resolve), resolve(ir.all_of(*candidate.conditions))
    needs = [*visit.operands(store), condition]
    changed = visit.written(loop.body)
    if visit.contains(loop.body, ir.Atomic):  # these may wait for what other blocks write
        changed |= visit.written(kernel)
    for read in (node.buffer for node in visit.nodes(*needs) if isinstance(node, ir.Load)):
        if any(ctx.may_alias(read, buffer) for buffer in changed):
            return f"it depends on `{read.name}`, which the loop may change"
        if read.scope != "global" and (
            read.shape or any(isinstance(s, ir.Allocate) and s.buffer is read for s in inside)
        ):
            return f"its guard or indices depend on `{read.name}`"
    defined = {var for stmt in inside if stmt is not candidate.loop for var in visit.defined(stmt)}
    if late := visit.variables(*needs) & defined:
        return f"it depends on `{min(var.name for var in late)}`, which the loop computes"
    if _count_uses(loop.body, tile) != _count_uses((candidate.loop, *candidate.followers), tile):
        return f"the loop uses `{tile.name}` before the copy, or outside its branch"
    if _Liveness(loop, tile).is_read_afterwards(kernel):
        return f"`{tile.name}` is read after the loop"
    return load._replace(loop=replace(load.loop, body=(store,)), store=store), condition


def _count_uses(body: Body, tile: Buffer) -> int:
    return sum(access.buffer is tile for access in visit.accesses(body))


def overwrites(stmt: Stmt, tile: Buffer) -> bool:
    """Whether a statement is a parallel loop that writes every element of a tile, and reads none."""
    if not isinstance(stmt, ir.Parallel) or not (store := build.as_one_store(stmt.body)) or store.buffer is not tile:
        return False
    extents: dict[Expr, int | None] = {var: ir.static(e) for var, e in zip(stmt.vars, stmt.extents, strict=True)}
    covered = all(
        extents.pop(index, None) == size or size == 1 for index, size in zip(store.indices, tile.extents, strict=True)
    )
    runs = all((ir.static(extent) or 0) > 0 for extent in stmt.extents)
    return covered and runs and not any(a.buffer is tile and a.reads for a in visit.accesses([store]))


class _Liveness:
    """Whether anything may read what one loop leaves in a tile."""

    def __init__(self, loop: ir.For, tile: Buffer) -> None:
        self.loop, self.tile, self.is_read = loop, tile, False

    def is_read_afterwards(self, kernel: Body) -> bool:
        self.flow(kernel, False)
        return self.is_read

    def flow(self, body: Body, holds: bool) -> bool:
        """Given whether the tile may hold the loop's data before `body`: whether it may after."""
        for stmt in body:
            if stmt is self.loop:
                holds = True
            elif overwrites(stmt, self.tile) or (isinstance(stmt, ir.Allocate) and stmt.buffer is self.tile):
                holds = False
            else:
                self.is_read |= holds and any(a.buffer is self.tile and a.reads for a in visit.own_accesses(stmt))
                if isinstance(stmt, ir.If):
                    holds = self.flow(stmt.then, holds) | self.flow(stmt.otherwise, holds)
                elif inner := visit.bodies(stmt):
                    # A loop may begin with what its last iteration left, and may end before any overwrite.
                    holds |= self.loop in visit.walk(inner[0])
                    self.flow(inner[0], holds)
        return holds


def _pipelined(
    loop: ir.For, stretches: list[Stretch], tiles: list[Buffer], stages: int, ctx: Context
) -> Iterator[Stmt]:
    trips, loc = ctx.facts.simplify(build.trip_count(loop)), loop.loc
    rings = {tile: replace(tile, shape=(ir.const(stages), *tile.shape)) for tile in tiles}
    names = ", ".join(f"`{tile.name}`" for tile in tiles)
    ctx.remark(loc, f"pipelines {names} through cp.async, in {stages} stages")

    def iteration(stmts: Iterable[Stmt], number: Expr) -> Body:
        value = {loop.var: ir.cast(loop.start + number * loop.step, loop.var.dtype)}
        moved = visit.map_exprs(stmts, lambda expr: visit.substitute(expr, value))
        return visit.redirect(moved, lambda b, at: (rings[b], (number % stages, *at)) if b in rings else (b, at))

    def issue(copies: list[Stmt], number: Expr) -> Stmt:
        return ir.If(ir.less(number, trips), iteration(copies, number), loc=loc)

    count = Var(loop.var.name, trips.dtype)
    main = replace(
        loop, var=count, start=ir.const(0, count.dtype), stop=trips, step=ir.const(1, count.dtype), kind="rolled"
    )
    ctx.facts.declare_defined(main)
    body: list[Stmt] = [ir.Wait(stages - 2, tuple(rings.values()), loc=loc), ir.Barrier(loc=loc)]
    for stretch in stretches:
        body += [issue(stretch.copies, count + (stages - 1))] if stretch.copies else []
        body += [commit()] if stretch is stretches[-1] else []
        body += iteration(stretch.work, count)
    copies = [copy for stretch in stretches for copy in stretch.copies]
    yield from (ir.Allocate(ring, loc=loc) for ring in rings.values())
    yield from build.repeat(ctx, "ahead", stages - 1, lambda number: (issue(copies, number), commit()), "rolled")
    yield replace(main, body=tuple(body))
    yield ir.Wait(0, tuple(rings.values()), loc=loc)
