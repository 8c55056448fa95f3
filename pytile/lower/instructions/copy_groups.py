"""Copies by hand: start them with cp.async, and tell each of the program's waits which tiles it completes.

    for i in Parallel(n), unawaited:         for i in Parallel(n), asynchronous:
        s[i] = x[i]                              s[i] = x[i]
    cp_async_commit()                 ->     cp_async_commit()
    cp_async_wait[0]()                       CpAsyncWait(0, [s])

Barriers, proxy fences and the tiles' lives then follow from the waits, as they do for the compiler's own copies. Its
own groups may come between the program's: that only makes a wait cover more. Nothing stays in flight into a warp
role, out of one, into its tile's next life, or past the kernel's end.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow
from pytile.lower import build
from pytile.lower.analysis.uniformity import outermost_divergent, varies
from pytile.lower.context import Context
from pytile.lower.instructions.cp_async import as_tile_load, commit, is_load_like
from pytile.lower.passes import lowering_pass


class Flight(NamedTuple):
    """Copies to or from a buffer, and how many commits have followed them."""

    buffer: Buffer
    commits: int


Flights = frozenset[Flight]


@lowering_pass(requires="parallel_loops", analyses="uniformity", provides="copy_groups", per_role=True)
def track_copy_groups(body: Body, ctx: Context) -> Body:
    if not any(_is_by_hand(stmt) or _is_group_call(stmt) for stmt in visit.walk(body)):
        return body
    body = _give_to_pipelines(body, ctx)
    body, missed = _with_groups_for_all(body, ctx)
    body = visit.rewrite(body, lambda stmt: _started(stmt, missed, ctx))
    flights = _Flights(body, ctx)
    left = flights.forward(body, frozenset())
    if not flights.tiles:
        return visit.rewrite(body, lambda stmt: () if _is_group_call(stmt) else None)

    def rule(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in flights.tiles:
            return _drain(flights.landing[stmt], stmt) if flights.landing.get(stmt) else ()
        if isinstance(stmt, ir.WarpRole) and flights.landing.get(stmt):
            return *_drain(flights.landing[stmt], stmt), ir.Barrier(loc=stmt.loc), stmt
        if Trait.COPY_WAIT in stmt.traits:
            return (ir.CpAsyncWait(_pending(stmt), _in_order(flights.landing.get(stmt, ())), loc=stmt.loc),)
        return None

    # A copy may outlive the scope of its tile.
    tiles = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate) and stmt.buffer in flights.tiles]
    return *tiles, *visit.rewrite(body, rule), *(_drain({flight.buffer for flight in left}, body[-1]) if left else ())


def _is_by_hand(stmt: Stmt) -> bool:
    if isinstance(stmt, ir.Parallel):
        return stmt.unawaited and is_load_like(stmt)
    return isinstance(stmt, ir.For) and stmt.kind == "async"


def _is_group_call(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Call) and not stmt.traits.isdisjoint((Trait.COPY_COMMIT, Trait.COPY_WAIT))


def _pending(wait: Stmt) -> int:
    assert isinstance(wait, ir.Call) and isinstance(wait.template[0], int)
    return wait.template[0]


def _in_order(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: buffer.name))


def _drain(buffers: Iterable[Buffer], at: Stmt) -> Body:
    return commit(), ir.CpAsyncWait(0, _in_order(buffers), loc=at.loc)


def _with_groups_for_all(body: Body, ctx: Context) -> tuple[Body, set[Stmt]]:
    """Where the compiler chooses a copy's threads, all must commit and wait. Where they cannot, it gives those copies.

    More commits and waits do no harm, so a branch that holds nothing else is dropped.
    """
    parted = list(outermost_divergent(body, ctx))
    if not (copies := set(_dealt_out(body, parted, ctx))):
        return body, set()
    bare: dict[Stmt, Body] = {s: s.then + s.otherwise for s in parted if isinstance(s, ir.If)}
    bare = {branch: calls for branch, calls in bare.items() if all(map(_is_group_call, calls))}
    by_some = visit.walk(stmt for stmt in parted if stmt not in bare)
    by_users = visit.walk(body) if ctx.threads != ctx.user_threads else by_some  # spare lanes do not arrive
    is_tracked_by_some = any(isinstance(stmt, ir.MBarrierArrive) and stmt.after_copies for stmt in by_users)
    is_missed = is_tracked_by_some or any(map(_is_group_call, by_some))
    return visit.rewrite(body, lambda stmt: bare.get(stmt)), copies if is_missed else set()


def _dealt_out(body: Body, parted: list[Stmt], ctx: Context) -> Iterator[Stmt]:
    """The copies of parallel loops, and those that are the same in every thread, which the first makes for all."""
    for stmt in body:
        if isinstance(stmt, ir.Parallel):
            yield from filter(_is_by_hand, visit.walk([stmt]))
        elif _is_by_hand(stmt):
            yield from [stmt] * (not varies(ctx, *visit.expressions([stmt])))
        elif stmt not in parted:
            for inner in visit.bodies(stmt):
                yield from _dealt_out(inner, parted, ctx)


def _started(stmt: Stmt, missed: set[Stmt], ctx: Context) -> Body | None:
    """A copy that cannot be asynchronous is a plain one, which is complete before any wait."""
    if not _is_by_hand(stmt):
        return None
    obstacle = "only some of the threads that make it would wait for it" if stmt in missed else None
    obstacle = obstacle if ctx.options.async_copy else "cp.async is switched off"
    obstacle = obstacle if ctx.target.has_cp_async else f"{ctx.target.arch} has no cp.async"
    if isinstance(stmt, ir.For):  # a vector's lanes have 32 bits in every variant
        var, body = stmt.var, stmt.body

        def element(lane: ir.Expr) -> Body:
            return visit.substitute_in(body, {var: ir.cast(lane, var.dtype)})

        if obstacle:
            ctx.remark("copy-synchronous", stmt.loc, f"the copy stays synchronous: {obstacle}", True)
        lanes = build.repeat(ctx, "v", ir.static(stmt.stop) or 1, element, "vector" if obstacle else "async")
        return tuple(replace(each, loc=stmt.loc) for each in lanes)
    assert isinstance(stmt, ir.Parallel)
    load = obstacle or as_tile_load(stmt, ctx)
    if isinstance(load, str):
        ctx.remark("copy-synchronous", stmt.loc, f"the copy stays synchronous: {load}", True)
        return (replace(stmt, unawaited=False),)
    ctx.remark("cp-async", stmt.loc, f"loads `{load.store.buffer.name}` with cp.async, until the program's wait")
    return (load.loop,)


def _give_to_pipelines(body: Body, ctx: Context) -> Body:
    """In a T.Pipelined loop, copies that their own iteration waits for become plain ones, which can start earlier."""
    loops = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1]
    if not loops:
        return body
    flights = _Flights(body, ctx)
    flights.forward(body, frozenset())

    def plain(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Parallel) and _is_by_hand(stmt):
            return (replace(stmt, unawaited=False, tma=None),)
        return () if _is_group_call(stmt) else None

    def rule(loop: Stmt) -> Iterable[Stmt] | None:
        if loop not in loops or flights.at_head(loop) or visit.jumps_out(visit.bodies(loop)[0]):
            return None
        by_threads = any(isinstance(stmt, ir.For) and _is_by_hand(stmt) for stmt in visit.walk([loop]))
        return None if by_threads else (visit.map_bodies(loop, visit.rewrite, plain),)

    return visit.rewrite(body, rule)


class _Flights(Flow[Flights]):
    """Forwards: what may be in flight. `landing` has the buffers for each wait, and for each place that needs one."""

    def __init__(self, body: Body, ctx: Context) -> None:
        super().__init__()
        self.ctx, self.written = ctx, visit.written(body)
        self.oldest = 1 + max(map(_pending, visit.calls(body, Trait.COPY_WAIT)), default=0)
        self.tiles: set[Buffer] = set()
        self.landing: dict[Stmt, set[Buffer]] = {}

    def at_head(self, loop: Stmt) -> Flights | None:
        return self._heads.get(loop)

    def enters(self, stmt: Stmt) -> bool:
        return not isinstance(stmt, ir.Parallel) and not _is_by_hand(stmt)

    def transfer(self, stmt: Stmt, flying: Flights) -> Flights:
        if Trait.COPY_COMMIT in stmt.traits:
            return frozenset(Flight(buffer, min(commits + 1, self.oldest)) for buffer, commits in flying)
        is_anew = isinstance(stmt, ir.Allocate) and any(each.buffer is stmt.buffer for each in flying)
        if (drains := is_anew or isinstance(stmt, ir.WarpRole)) or Trait.COPY_WAIT in stmt.traits:
            covered = {each for each in flying if drains or each.commits > _pending(stmt)}
            self.landing.setdefault(stmt, set()).update(each.buffer for each in covered)
            return flying - covered
        if isinstance(stmt, ir.Gemm):  # the program has waited for all that it reads, on whichever path
            whole = {region.buffer for region in (stmt.a, stmt.b) if _is_whole(region)}
            return frozenset(each for each in flying if each.buffer not in whole)
        return flying if self.enters(stmt) else flying | {Flight(buffer, 0) for buffer in self.busy(stmt)}

    def busy(self, unit: Stmt) -> Iterator[Buffer]:
        """The tiles that a statement starts to fill, and the tensors that single threads start to read."""
        for copy in filter(_is_by_hand, visit.walk([unit])):
            for access in visit.accesses([copy]):
                if access.writes:
                    self.tiles.add(access.buffer)
                    yield access.buffer
                elif access.buffer.scope == "global" and isinstance(copy, ir.For):
                    yield from [access.buffer] * self.ctx.may_change(access.buffer, self.written)


def _is_whole(region: ir.Region) -> bool:
    return ir.static(ir.product(region.shape)) == region.buffer.size
