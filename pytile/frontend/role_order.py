"""Where no thread waits for another, make warp roles use memory in the order of the text.

    role 0: tile[:] = x                 role 0: tile[:] = x
    role 1: y[:] = tile         ->      barrier
                                        role 1: y[:] = tile

A kernel that waits orders its roles itself, and a barrier might hold back one that another is waiting for.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.frontend.thread_sets import WAITS, ThreadBlock, roles_in, span_of
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import dependence, visit
from pytile.irtools.arith import Facts, Range
from pytile.irtools.dataflow import Flow, Jumps


class _Use(NamedTuple):
    """`role` is None where the threads are not those of one role. `box` has the range of each index."""

    role: range | None
    buffer: Buffer
    box: tuple[Range, ...]
    writes: bool

    def meets(self, other: _Use) -> bool:
        is_other_thread = self.role != other.role or self.role is None
        is_same_place = all(a <= d and c <= b for (a, b), (c, d) in zip(self.box, other.box, strict=False))
        # Roles that only write a tensor are sharing it out, in ways that no box would show.
        clash = self.writes != other.writes or (self.writes and self.buffer.scope == "shared")
        is_met = is_same_place if self.buffer is other.buffer else self.buffer.storage is other.buffer.storage
        return is_met and clash and is_other_thread


_Uses = frozenset[_Use]


def order_roles(body: Body, block: ThreadBlock) -> Body:
    if any(map(_may_wait, visit.walk(roles_in(body)))) or visit.contains(body, WAITS):
        return body
    holders = [at for at, stmt in enumerate(body) if visit.contains([stmt], ir.WarpRole)]
    start, stop = holders[0], holders[-1] + 1
    return *body[:start], *_Order(body, block).ordered(body[start:stop]), *body[stop:]


def _may_wait(stmt: Stmt) -> bool:
    polls = isinstance(stmt, (ir.For, ir.Loop)) and (isinstance(stmt, ir.Loop) or visit.jumps_out(stmt.body))
    return polls or isinstance(stmt, ir.Extern) or (isinstance(stmt, ir.Barrier) and bool(stmt.joins))


class _Order(Flow[_Uses]):
    """Carries the uses that no barrier has covered, and finds the statements that need one `before` them."""

    def __init__(self, body: Body, block: ThreadBlock) -> None:
        super().__init__()
        self.block, self.before, self.facts = block, set[Stmt](), Facts()
        self.facts.declare_below(block.ids, [ir.const(extent) for extent in block.extents[: len(block.ids)]])
        for stmt in visit.walk(body):
            self.facts.declare_defined(stmt)
        self.varying = dependence.Dependences(body, block.ids, len(block.everyone)).dependents()

    def ordered(self, body: Body) -> Body:
        def rule(stmt: Stmt) -> Body:
            new = stmt
            if isinstance(stmt, ir.WarpRole) and roles_in(stmt.body):
                new = replace(stmt, body=self.ordered(stmt.body))
            elif self.enters(stmt):
                new = visit.map_bodies(stmt, visit.rewrite, rule)
            return (ir.Barrier(loc=stmt.loc), new) if stmt in self.before else (new,)

        self.forward(body, frozenset())
        return visit.rewrite(body, rule)

    def enters(self, stmt: Stmt) -> bool:
        is_uniform = self.varying.isdisjoint(dependence.sources(*dependence.deciders(stmt)))
        return not isinstance(stmt, ir.WarpRole) and is_uniform and visit.contains([stmt], ir.WarpRole)

    def forward(self, body: Body, state: _Uses | None, jumps: Jumps[_Uses] | None = None) -> _Uses | None:
        for stmt in body:  # one by one, since roles do not start from one state here
            state = super().forward((stmt,), state, jumps)
        return state

    def transfer(self, stmt: Stmt, pending: _Uses) -> _Uses:
        uses = frozenset(self.uses(stmt))
        if any(use.meets(earlier) for use in uses for earlier in pending):
            self.before.add(stmt)
        return uses if stmt in self.before or isinstance(stmt, ir.Barrier) else pending | uses

    def uses(self, unit: Stmt) -> Iterator[_Use]:
        role = span_of(unit) if isinstance(unit, ir.WarpRole) and not roles_in(unit.body) else None
        facts = self.facts.assuming(self.block.among(role)) if role else self.facts
        for stmt in [unit] if self.enters(unit) else visit.walk([unit]):
            for access in visit.own_accesses(stmt):
                if access.buffer.in_memory and not access.atomic:
                    yield from (_Use(role, access.buffer, box, access.writes) for box in _boxes(stmt, access, facts))


def _boxes(stmt: Stmt, access: ir.Access, facts: Facts) -> Iterable[tuple[Range, ...]]:
    if access.indices is not None:
        return [tuple(map(facts.bounds, access.indices))]
    operands = (getattr(stmt, name, None) for name in ("src", "dst", "a", "b"))
    regions = [each for each in operands if isinstance(each, ir.Region) and each.buffer is access.buffer]
    corners = [(region.origin, region.at([extent - 1 for extent in region.shape])) for region in regions]
    ends = [[(*facts.bounds(a), *facts.bounds(b)) for a, b in zip(*pair, strict=True)] for pair in corners]
    return [tuple((min(axis), max(axis)) for axis in box) for box in ends] or [()]
