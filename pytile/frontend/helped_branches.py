"""Write a branch that only some threads take for all of their block or role, who help with its tile operations.

    if tx < 64:                         if tx < 64: wait(full)
        wait(full)                      barrier
        for k in range(n[0]):   ->      for k in range(n[0]):
            T.copy(a[k], tile)              T.copy(a[k], tile)
            y[k, tx] = tile[tx]             if tx < 64: y[k, tx] = tile[tx]

The helpers repeat the scalar code on which the takers agree. The takers' waits and arrivals hold for them too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytile import ir
from pytile.frontend.meetings import BareBarrier
from pytile.frontend.spreads import Spread
from pytile.frontend.thread_sets import SIGNALS, WAITS, ThreadBlock, Threads, fragments_in, is_tile_operation, span_of
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import dependence, visit
from pytile.irtools.predication import guarded

ONLY_IN_ROLES = ir.SetMaxNReg, ir.WarpRole


class Declined(Exception):
    """The others cannot help."""


@dataclass(frozen=True, eq=False, slots=True)
class OwnBarrier(Stmt):
    """A named barrier of just the threads that get there. It is a plain one if they are a role, or are helped."""

    id: Expr
    count: Expr


class Side(NamedTuple):
    """One of a branch's two, with the threads that take it, and the condition that they meet."""

    body: Body
    threads: Threads
    guard: Expr


class Branches(NamedTuple):
    """A kernel, and for each of its branches on the thread's index the threads in which the condition holds."""

    body: Body
    block: ThreadBlock
    takers: Mapping[Stmt, Threads]

    def sides(self, branch: Stmt, threads: Threads, guard: Expr = ir.TRUE) -> list[Side]:
        """Those that any of `threads` take."""
        assert isinstance(branch, ir.If)
        taking, test = self.takers[branch], branch.condition
        then = Side(branch.then, threads & taking, ir.all_of(guard, test))
        otherwise = Side(branch.otherwise, threads - taking, ir.all_of(guard, ir.op("not", test)))
        return [side for side in (then, otherwise) if side.body and side.threads]


def has_tiles(body: Sequence[Stmt]) -> bool:
    return any(is_tile_operation(stmt) or isinstance(stmt, (BareBarrier, OwnBarrier)) for stmt in visit.walk(body))


def helped(side: Side, span: range, kernel: Branches) -> Body:
    """What the takers of `side` do, written for all the threads of `span`."""
    if visit.contains(side.body, ONLY_IN_ROLES) or visit.jumps_out(side.body):
        raise Declined
    return _without_repeated_barriers(_Helpers(side, span, kernel).run(*side))


class _Helpers:
    def __init__(self, side: Side, span: range, kernel: Branches) -> None:
        self.kernel = kernel
        self.personal = _personal(side, span, kernel)
        tiles = [stmt for stmt in visit.walk(side.body) if is_tile_operation(stmt)]
        reads = any(access.reads and access.buffer.scope == "shared" for access in visit.accesses(side.body))
        self.are_idle = span.start in side.threads and not reads and all(isinstance(s, ir.TmaLoad) for s in tiles)

    def is_personal(self, *exprs: Expr) -> bool:
        return not self.personal.isdisjoint(dependence.sources(*exprs))

    def is_repeated(self, stmt: Stmt) -> bool:
        """Whether the helpers need what it leaves in a local buffer."""
        return any(buffer.scope == "local" and buffer not in self.personal for buffer in visit.written([stmt]))

    def run(self, body: Body, threads: Threads, guard: Expr) -> Iterator[Stmt]:
        for stmt in body:
            if stmt in self.kernel.takers and has_tiles([stmt]):
                for side in self.kernel.sides(stmt, threads, guard):
                    yield from self.run(*side)
            elif isinstance(stmt, ir.Parallel) and not self.personal.isdisjoint(dependence.inputs(stmt)):
                yield ir.If(guard, (stmt if isinstance(stmt, Spread) else self.dealt_out(stmt, threads),), loc=stmt.loc)
            elif isinstance(stmt, OwnBarrier):
                yield ir.Barrier(loc=stmt.loc)
            elif is_tile_operation(stmt) or isinstance(stmt, (ir.Allocate, ir.Barrier)):
                if self.is_personal(*visit.operands(stmt)):
                    raise Declined
                yield stmt
            elif isinstance(stmt, ir.Let):
                yield from guarded(stmt, guard if self.is_personal(stmt.value) else ir.TRUE)
            elif has_tiles([stmt]) or self.is_repeated(stmt) or visit.jumps_out([stmt]):
                if self.is_personal(*dependence.deciders(stmt)):
                    raise Declined
                yield visit.map_bodies(stmt, self.run, threads, guard)
            else:
                yield from [ir.Barrier(loc=stmt.loc)] * (visit.contains([stmt], SIGNALS) and not self.are_idle)
                yield from guarded(stmt, guard)
                yield from [ir.Barrier(loc=stmt.loc)] * visit.contains([stmt], WAITS)

    def dealt_out(self, loop: ir.Parallel, threads: Threads) -> Stmt:
        span = range(min(threads), max(threads) + 1)
        if len(span) > len(threads) or fragments_in([loop]) or loop.layout:
            raise Declined
        return self.kernel.block.dealt_out(loop, span)


def _personal(side: Side, span: range, kernel: Branches) -> set[object]:
    """The variables and local buffers in which the helpers cannot follow the takers."""

    def as_run(stmt: Stmt) -> Body | None:
        if isinstance(stmt, ir.WarpRole):
            return visit.rewrite(stmt.body, as_run) if {*span} <= {*span_of(stmt)} else None
        for body in visit.bodies(stmt) if stmt in kernel.takers else ():
            if side.body[0] in visit.walk(body):
                return visit.rewrite(body, as_run)
        return None

    block, inside = kernel.block, {*visit.walk(side.body)}
    found: set[object] = {*block.ids}
    if any(access.buffer.scope == "local" for access in visit.accesses(kernel.body)):
        others = (stmt for stmt in visit.walk(kernel.body) if stmt not in inside)
        read = {access.buffer for stmt in others for access in visit.own_accesses(stmt) if access.reads}
        kept = [buffer for buffer in visit.written(side.body) if buffer.scope == "local" and buffer in read]
        graph = dependence.Dependences(visit.rewrite(kernel.body, as_run), block.ids, len(block.everyone))
        found |= graph.dependents(*kept)
    for stmt in visit.walk(kernel.body):
        if isinstance(stmt, (ir.Atomic, ir.Call)) or not found.isdisjoint(dependence.sources(*visit.operands(stmt))):
            found.update(visit.defined(stmt))
    return found


def _without_repeated_barriers(body: Iterable[Stmt]) -> Body:
    kept: list[Stmt] = []
    for stmt in body:
        if not (kept and all(type(each) is ir.Barrier for each in (kept[-1], stmt))):
            kept.append(visit.map_bodies(stmt, _without_repeated_barriers))
    return tuple(kept)
