"""Put a proxy fence between the threads' own accesses to a shared tile and those of TMA or wgmma.

    s[:] = f                    s[:] = f                    f[:] = s                f[:] = s
    barrier             ->      fence; barrier              arrive(empty)   ->      fence; arrive(empty)
    TmaStore(s, y)              TmaStore(s, y)

A barrier or an arrival orders nothing across proxies, whether the threads wrote the tile or only read what TMA will
overwrite. Each thread fences as late as it can: at the last handover before the asynchronous access, and ahead of a
loop for what came before the loop. So a loop in which only wgmma reads the stages has no fence.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow
from pytile.lower.analysis.uniformity import outermost_divergent
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.shared_alloc import share_bytes


class _Use(NamedTuple):
    tile: Buffer
    writes: bool


Uses = frozenset[_Use]
_NONE: Uses = frozenset()


@lowering_pass(requires="barriers", analyses="uniformity", provides="fences")
def insert_fences(body: Body, ctx: Context) -> Body:
    if not ctx.target.has_tma:
        return visit.rewrite(body, lambda stmt: () if _is_fence(stmt) else None)
    if not ctx.async_tiles:
        return body
    handovers = _Handovers(body, ctx)
    handovers.backward(body, _NONE)
    unfenced = _Unfenced(body, handovers, ctx)
    unfenced.forward(body, _NONE)

    def fenced(stmt: Stmt) -> Iterable[Stmt] | None:
        if stmt not in unfenced.fenced:
            return None
        return ir.Call("fence_proxy_async", loc=stmt.loc), visit.map_bodies(stmt, visit.rewrite, fenced)

    return visit.rewrite(body, fenced) if unfenced.fenced else body


def _is_fence(stmt: Stmt) -> bool:
    return Trait.PROXY_FENCE in stmt.traits


def _is_asynchronous(stmt: Stmt) -> bool:
    """Whether a statement's own accesses go through the async proxy."""
    return isinstance(stmt, (ir.TmaLoad, ir.TmaStore, ir.WgmmaWait)) or Trait.ASYNC_PROXY in stmt.traits


def _uses(stmts: Iterable[Stmt]) -> Uses:
    accesses = (access for stmt in stmts for access in visit.own_accesses(stmt))
    return frozenset(_Use(access.buffer, access.writes) for access in accesses if access.buffer.scope == "shared")


@lru_cache(256)  # the walk meets a statement in a loop several times
def _synchronous_uses(stmt: Stmt) -> Uses:
    return _uses(inner for inner in visit.walk([stmt]) if not _is_asynchronous(inner))


def _asynchronous_uses(body: Iterable[Stmt]) -> Uses:
    return _uses(stmt for stmt in visit.walk(body) if _is_asynchronous(stmt) and not isinstance(stmt, ir.WgmmaWait))


class _Handovers(Flow[Uses]):
    """Backwards: the asynchronous uses that may come before the next barrier. `wanted` has them for each handover.

    An `open` handover reaches threads whose way the walk does not follow, so any asynchronous use may come next.
    """

    def __init__(self, body: Body, ctx: Context) -> None:
        super().__init__()
        self.every = _asynchronous_uses(body)
        self.divergent = set(outermost_divergent(body, ctx))
        self.open = {stmt for stmt in visit.walk(body) if _is_open(stmt, ctx)}
        self.open |= {stmt for stmt in visit.walk(self.divergent) if isinstance(stmt, ir.Barrier)}
        self.meetings = ctx.rendezvous
        self.by_all = {stmt for role in ctx.roles for stmt in _arrivals_of_all(role, body)}
        self.by_all -= set(visit.walk(self.divergent))
        self.wanted: dict[Stmt, Uses] = {}

    def enters(self, stmt: Stmt) -> bool:
        return not isinstance(stmt, ir.Parallel)

    def transfer(self, stmt: Stmt, coming: Uses) -> Uses:
        if stmt in self.open:
            self.wanted[stmt] = self.every
            return coming if stmt in self.by_all else self.every  # where some hand over for all, all fence earlier
        if isinstance(stmt, ir.Barrier):
            self.wanted[stmt] = self.wanted.get(stmt, _NONE) | coming
            return _NONE
        if stmt in self.meetings:  # whose arrival is the handover
            return _NONE
        if isinstance(stmt, ir.WarpRole):  # whose barriers do not stop the other threads
            is_closed = self.open.isdisjoint(visit.walk(stmt.body))
            return coming | _asynchronous_uses(stmt.body) if is_closed else self.every
        return coming | _asynchronous_uses([stmt]) if _is_asynchronous(stmt) else coming


def _arrivals_of_all(role: ir.WarpRole, body: Body) -> Iterable[Stmt]:
    """Those at mbarriers that can wait for each of a role's threads."""
    counts = {stmt.buffer: min(stmt.counts) for stmt in body if isinstance(stmt, ir.MBarrierInit)}
    arrivals = (stmt for stmt in _outside_tile_operations(role.body) if isinstance(stmt, ir.MBarrierArrive))
    return (stmt for stmt in arrivals if counts.get(stmt.mbarriers, 0) >= role.count)


def _outside_tile_operations(body: Body) -> Iterable[Stmt]:
    for stmt in body:
        yield stmt
        for inner in () if isinstance(stmt, ir.BLOCK_WIDE) else visit.bodies(stmt):
            yield from _outside_tile_operations(inner)


def _is_open(stmt: Stmt, ctx: Context) -> bool:
    releases = stmt.orders and not (isinstance(stmt, ir.Atomic) and stmt.order == "acquire") and bool(ctx.roles)
    return (
        releases
        or (isinstance(stmt, ir.MBarrierArrive) and stmt.counts and not stmt.after_copies)  # whose waiters fence
        or isinstance(stmt, ir.NamedBarrier)
        or (isinstance(stmt, ir.ClusterBarrier) and stmt.arrives)
        or (isinstance(stmt, ir.Barrier) and bool(stmt.named or stmt.joins))
    )


class _Unfenced(Flow[Uses]):
    """Forwards: a thread's own uses since its last fence. `fenced` are the statements that get one before them."""

    def __init__(self, body: Body, handovers: _Handovers, ctx: Context) -> None:
        super().__init__()
        self.wanted, self.divergent, self.ctx = handovers.wanted, handovers.divergent, ctx
        self.loaded_once = _loaded_once(body)
        self.fenced: set[Stmt] = set()
        self.stops = {*self.wanted, *filter(_is_fence, visit.walk(body))}

    def enters(self, stmt: Stmt) -> bool:
        return not isinstance(stmt, ir.Parallel) and not self.stops.isdisjoint(visit.walk([stmt]))

    def transfer(self, stmt: Stmt, unfenced: Uses) -> Uses:
        if _is_fence(stmt):
            return _NONE
        if not self.enters(stmt):
            return unfenced | _synchronous_uses(stmt)
        # One lane may hand over for its warp, so all threads fence before they part.
        is_ahead = not isinstance(stmt, (ir.If, ir.WarpRole)) or stmt in self.divergent
        if unfenced and is_ahead:
            coming = _NONE.union(*(self.wanted.get(inner, _NONE) for inner in visit.walk([stmt])))
            if any(self.clash(own, later) for own in unfenced for later in coming):
                self.fenced.add(stmt)
        return (_NONE if stmt in self.fenced else unfenced) | _uses([stmt])

    def clash(self, own: _Use, later: _Use) -> bool:
        if own.tile is later.tile:
            return own.writes or (later.writes and own.tile not in self.loaded_once)
        return (own.writes or later.writes) and share_bytes(own.tile, later.tile, self.ctx)


def _loaded_once(body: Body) -> set[Buffer]:
    """The tiles that one TMA load, outside all loops, alone writes. No read of them comes before it."""
    stmts = visit.walk(body)
    loads = {stmt.dst.buffer: stmt for stmt in stmts if isinstance(stmt, ir.TmaLoad)}
    others = (stmt for stmt in stmts if not (isinstance(stmt, ir.TmaLoad) and loads[stmt.dst.buffer] is stmt))
    rewritten = visit.written(stmt for stmt in stmts if isinstance(stmt, (ir.For, ir.Loop)))
    return loads.keys() - rewritten - {use.tile for use in _uses(others) if use.writes}
