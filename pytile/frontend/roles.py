"""Flatten warp roles, so that no two share a thread and every tile operation among them is in one.

The threads are cut at the edges of all roles. A role that spans several parts becomes a branch, and what its threads,
or the block's, would do together is lent to one part. They meet around it where another part uses the same memory:

    for k in range(n):                  for k in range(n):
        Copy(x[k], tile)                    barrier; role 0: Copy(x[k], tile); barrier
        role 0: use(tile)       ->          role 0: use(tile)
        role 1: use(tile)                   role 1: use(tile)

A fragment lies in the registers of one part, which so gets every statement that touches it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.role_order import order_roles
from pytile.frontend.thread_sets import (
    SIGNALS,
    WAITS,
    ThreadBlock,
    Threads,
    fragments_in,
    is_tile_operation,
    roles_in,
    span_of,
    warp_mask,
)
from pytile.ir import Body, Buffer, Stmt, Var
from pytile.irtools import dependence, visit


def flatten_roles(body: Body, thread_ids: Sequence[Var], extents: Sequence[int]) -> Body:
    if not visit.contains(body, ir.WarpRole):
        return body
    block = ThreadBlock(thread_ids, extents)
    return _Flattener(order_roles(body, block), block).result()


def _units(body: Iterable[Stmt], span: range) -> Iterator[tuple[Stmt, Sequence[ir.Access], range]]:
    """Each statement, with its accesses and the threads of its role. A tile operation is one statement."""
    for stmt in body:
        if isinstance(stmt, ir.BLOCK_WIDE):
            yield stmt, visit.accesses([stmt]), span
            continue
        yield stmt, visit.own_accesses(stmt), span
        for inner in visit.bodies(stmt):
            yield from _units(inner, span_of(stmt) if isinstance(stmt, ir.WarpRole) else span)


def _holds(outer: range, inner: range) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


class _Flattener:
    def __init__(self, body: Body, block: ThreadBlock) -> None:
        self.body, self.block, self.roles = body, block, roles_in(body)
        spans = [block.everyone, *map(span_of, self.roles)]
        edges = sorted({edge for span in spans for edge in (span.start, span.stop)})
        self.parts = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        holders = [at for at, stmt in enumerate(body) if visit.contains([stmt], ir.WarpRole)]
        self.written = self.stretch = range(holders[0], holders[-1] + 1)
        self.holders: dict[Buffer, range] = {}  # the threads that are at every use of a fragment
        self.place_fragments()
        self.units = list(_units(body[self.written.start : self.written.stop], block.everyone))
        self.is_apart = True  # False for the statements before and after the written roles, which keep their order
        self.varying: dict[range, set[object]] = {}

    def place_fragments(self) -> None:
        """Fragments that meet in a statement stay together. The stretch of roles grows over all their uses."""
        uses = [
            (at, stmt, fragments, span)
            for at, top in enumerate(self.body)
            for stmt, accesses, span in _units([top], self.block.everyone)
            if (fragments := [access.buffer for access in accesses if access.buffer.scope == "fragment"])
        ]
        links = [pair for _, _, fragments, _ in uses for pair in itertools.permutations(set(fragments), 2)]
        while seeds := [use[2][0] for use in uses if use[0] in self.stretch and use[2][0] not in self.holders]:
            family, common = dependence.reached(seeds[:1], links), self.block.everyone
            for at, stmt, fragments, span in (use for use in uses if use[2][0] in family):
                common = range(max(common.start, span.start), min(common.stop, span.stop))
                if not common:
                    raise CompileError(
                        f"two warp roles use the fragment `{fragments[0].name}`, which lies in the registers of one; "
                        "give each its own, or pass the data through shared memory",
                        stmt.loc,
                    )
                self.stretch = range(min(self.stretch.start, at), max(self.stretch.stop, at + 1))
            self.holders |= {fragment: common for fragment in family if isinstance(fragment, Buffer)}

    def result(self) -> Body:
        body, everyone, written, stretch = self.body, self.block.everyone, self.written, self.stretch
        middle = tuple(self.flattened(body[written.start : written.stop], everyone))
        self.is_apart = False
        if before := body[stretch.start : written.start]:
            middle = (*self.flattened(before, everyone), ir.Barrier(loc=middle[0].loc), *middle)
        if after := body[written.stop : stretch.stop]:
            middle = (*middle, ir.Barrier(loc=after[0].loc), *self.flattened(after, everyone))
        return *body[: stretch.start], *_tidied(middle), *body[stretch.stop :]

    @cached_property
    def takers(self) -> dict[Stmt, Threads]:
        return self.block.takers(self.body)

    @cached_property
    def repeated(self) -> set[Stmt]:
        loops = (stmt for stmt, _, _ in self.units if isinstance(stmt, (ir.For, ir.Loop)))
        return {stmt for loop in loops for stmt in visit.walk(loop.body)}

    def parts_of(self, span: range) -> list[range]:
        return [part for part in self.parts if _holds(span, part)]

    def lender(self, span: range) -> range:
        """The part of `span` with the most registers."""
        requests = {span_of(r): s for r in self.roles for s in r.body if isinstance(s, ir.SetMaxNReg)}
        lean = [threads for threads, request in requests.items() if not request.increase]
        return max(self.parts_of(span), key=lambda part: (not any(_holds(each, part) for each in lean), len(part)))

    def differs(self, span: range, items: Iterable[object]) -> bool:
        """Whether any of some variables and buffers may differ among the threads of `span`."""

        def seen(stmt: Stmt) -> Body | None:
            if not isinstance(stmt, ir.WarpRole) or not _holds(span_of(stmt), span):
                return () if isinstance(stmt, ir.WarpRole) and not set(span_of(stmt)).intersection(span) else None
            return visit.rewrite(stmt.body, seen)

        if span not in self.varying:
            graph = dependence.Dependences(visit.rewrite(self.body, seen), self.block.ids, len(self.block.everyone))
            self.varying[span] = graph.dependents()
        return not self.varying[span].isdisjoint(items)

    def meeting(self, span: range, at: Stmt) -> Stmt:
        return ir.Barrier(joins=0 if span == self.block.everyone else warp_mask(span), loc=at.loc)

    def flattened(self, body: Body, span: range) -> Iterator[Stmt]:
        """What the threads of `span`, in several parts or all of the block, make of `body`."""
        for stmt in body:
            if isinstance(stmt, ir.WarpRole):
                yield from self.role(stmt)
            elif isinstance(stmt, ir.Barrier):
                yield stmt if stmt.joins else self.meeting(span, stmt)
            elif is_tile_operation(stmt):
                yield from self.tile_operation(stmt, span)
            elif self.is_one_store(stmt, span):
                part = self.lender(self.holders_of(stmt, span))
                yield from self.ordered([_given(part, (stmt,), stmt)], stmt, span, part)
            elif fragments_in([_head(stmt)]):
                yield from self.flattened(_through_shared(stmt), span)
            elif not visit.bodies(stmt) or self.differs(span, dependence.sources(*dependence.deciders(stmt))):
                yield from self.per_thread(stmt, span)
            else:
                yield visit.map_bodies(stmt, self.flattened, span)

    def is_one_store(self, stmt: Stmt, span: range) -> bool:
        """Whether all the threads write one value to one element, which happens once."""
        is_shared = isinstance(stmt, ir.Store) and stmt.buffer.scope != "local"
        return is_shared and not self.differs(span, dependence.sources(*visit.operands(stmt)))

    def holders_of(self, stmt: Stmt, span: range) -> range:
        return next((self.holders[fragment] for fragment in fragments_in([stmt])), span)

    def role(self, role: ir.WarpRole) -> Iterator[Stmt]:
        span = span_of(role)
        if span in self.parts:
            yield replace(role, body=visit.rewrite(role.body, _opened))
            return
        requests = tuple(stmt for stmt in role.body if isinstance(stmt, ir.SetMaxNReg))
        rest = tuple(self.flattened(tuple(stmt for stmt in role.body if stmt not in requests), span))
        yield from (_given(part, requests, role) for part in self.parts_of(span))
        yield ir.If(self.block.among(span), rest, loc=role.loc)
        yield _given(self.parts_of(span)[0], (), role)  # so that the block does not meet before the branch

    def tile_operation(self, stmt: Stmt, span: range) -> Iterable[Stmt]:
        holders = self.holders_of(stmt, span)
        if not visit.accesses([stmt]) and not isinstance(stmt, ir.Parallel):  # a wait for each thread's own work
            return [_given(part, (stmt,), stmt) for part in self.parts_of(span)]
        if holders != span and self.is_apart:  # it belongs to the role of its fragment
            return self.role(_given(holders, (stmt,), stmt))
        if holders == span and isinstance(stmt, ir.Parallel) and self.differs(span, dependence.inputs(stmt)):
            *copies, loop = _through_shared(stmt)
            assert isinstance(loop, ir.Parallel)
            if loop.layout:
                raise CompileError("a loop with a layout needs all its threads in one warp role", stmt.loc)
            return *self.flattened(tuple(copies), span), *self.ordered([self.block.dealt_out(loop, span)], loop, span)
        part = self.parts_of(span)[0] if isinstance(stmt, ir.TmaLoad) else self.lender(holders)
        work = replace(_given(part, (stmt,), stmt), lent=part != holders and not isinstance(stmt, ir.TmaLoad))
        return self.ordered([work], stmt, span, part)

    def per_thread(self, stmt: Stmt, span: range) -> Iterable[Stmt]:
        """A statement that each thread runs for itself, or a branch or a loop in which they part."""
        accesses = [access for access in visit.accesses([stmt]) if access.buffer.in_memory and not access.atomic]
        if _holds_group_work(stmt) or fragments_in([stmt]):
            return self.parted(stmt, span)
        if visit.contains([stmt], (*WAITS, *SIGNALS)) or (self.is_apart and not any(a.writes for a in accesses)):
            return [stmt]  # the program orders these itself
        if not _has_exchange(accesses, lambda indices: self.differs(span, dependence.sources(*indices))):
            return self.ordered([stmt], stmt, span)
        if not isinstance(stmt, ir.Store):
            return self.parted(stmt, span)
        held = {expr: Var("value", expr.dtype) for expr in visit.operands(stmt) if not visit.is_pure(expr)}
        reads = [ir.Let(var, expr, loc=stmt.loc) for expr, var in held.items()]
        store = visit.map_operands(stmt, lambda expr: held.get(expr, expr))
        return self.meeting(span, stmt), *reads, self.meeting(span, stmt), store, self.meeting(span, stmt)

    def parted(self, stmt: Stmt, span: range) -> Iterable[Stmt]:
        """A branch or a loop in which the threads go different ways, though its work is not each thread's alone."""
        if visit.contains([stmt], ir.WarpRole):
            inner = visit.map_bodies(stmt, self.flattened, span)
            if _meetings(inner) == _meetings(stmt):
                return [inner]  # each role follows its own threads' values
        elif isinstance(stmt, ir.If) and not stmt.otherwise and not visit.jumps_out([stmt]):
            taking = self.takers.get(stmt, frozenset(span)).intersection(span)
            parts = {part for part in self.parts if taking.intersection(part)}
            if len(parts := parts | {self.lender(self.holders[each]) for each in fragments_in([stmt])}) == 1:
                return self.ordered([_given(parts.pop(), (stmt,), stmt)], stmt, span)
        if fragments_in([stmt]) and not _holds_group_work(stmt):
            return self.flattened(_through_shared(stmt), span)
        raise CompileError(
            "threads of several warp roles may go different ways here, and then cannot work together; put this inside "
            "a role, or decide by values that all threads share (a shared buffer can pass one on)",
            stmt.loc,
        )

    def ordered(self, work: Sequence[Stmt], source: Stmt, span: range, part: range | None = None) -> Sequence[Stmt]:
        """The work of `part`, or of all of `span`, between meetings if other threads of `span` use the same memory."""
        own = [access for access in visit.accesses([source]) if access.buffer.in_memory]
        inside = {*visit.walk([source])} if part or source not in self.repeated else set()
        others = [
            access
            for stmt, accesses, threads in self.units
            if stmt not in inside and threads != part and threads.start < span.stop and span.start < threads.stop
            for access in accesses
        ]
        clash = any(a.buffer.storage is b.buffer.storage and (a.writes or b.writes) for a in own for b in others)
        if span != part and (clash or any(access.buffer.scratch or not self.is_apart for access in own)):
            return self.meeting(span, source), *work, self.meeting(span, source)
        return work


def _head(stmt: Stmt) -> Stmt:
    return visit.map_bodies(stmt, lambda _: ())


def _meetings(stmt: Stmt) -> int:
    """The barriers in a statement that are outside all roles."""
    outside = visit.rewrite([stmt], lambda each: () if isinstance(each, ir.WarpRole) else None)
    return sum(isinstance(each, ir.Barrier) for each in visit.walk(outside))


def _holds_group_work(stmt: Stmt) -> bool:
    return any(isinstance(each, ir.WarpRole) or is_tile_operation(each) for each in visit.walk([stmt]))


def _given(part: range, body: Body, at: Stmt) -> ir.WarpRole:
    return ir.WarpRole(part.start, len(part), body, loc=at.loc)


def _opened(stmt: Stmt) -> Body | None:
    """Within a part, a role is all of it."""
    return visit.rewrite(stmt.body, _opened) if isinstance(stmt, ir.WarpRole) else None


def _has_exchange(accesses: Sequence[ir.Access], differs: Callable[[Sequence[ir.Expr]], bool]) -> bool:
    """Whether one thread may access an element that another writes."""
    return any(
        a.buffer.storage is b.buffer.storage and (a.indices != b.indices or not a.indices or not differs(a.indices))
        for a, b in itertools.permutations(accesses, 2)
        if a.writes
    )


def _through_shared(stmt: Stmt) -> Body:
    """Copy the fragments that the threads of several parts read to shared memory, and read them there."""
    is_whole = isinstance(stmt, ir.Parallel) or not _holds_group_work(stmt)
    reader = stmt if is_whole else _head(stmt)
    tiles = {fragment: replace(fragment, scope="shared", scratch=True) for fragment in fragments_in([reader])}
    if not tiles.keys().isdisjoint(visit.written([reader])):
        raise CompileError(
            "the threads of several warp roles write a fragment here, which lies in the registers of one; "
            "put this inside a role, or use a shared tile",
            stmt.loc,
        )
    copies: list[Stmt] = []
    for fragment, tile in tiles.items():
        copies += ir.Allocate(tile), ir.Copy(ir.Region.whole(fragment), ir.Region.whole(tile), loc=stmt.loc)
    (reader,) = visit.redirect([reader], lambda buffer, at: (tiles.get(buffer, buffer), at))
    bodies = iter(visit.bodies(stmt))
    return *copies, reader if is_whole else visit.map_bodies(reader, lambda _: next(bodies))


def _tidied(body: Iterable[Stmt]) -> Body:
    """Without a meeting that follows the same one, or that stands between two pieces of one part's work."""
    kept: list[Stmt] = []
    for stmt in body:
        match [*kept[-4:], stmt]:
            case [*_, ir.Barrier(joins=0), ir.Barrier(joins=0)]:
                continue
            case [
                ir.Barrier(joins=0),
                ir.WarpRole() as a,
                ir.Barrier(joins=0),
                ir.WarpRole() as b,
                ir.Barrier(joins=0),
            ]:
                if a.first == b.first and a.lent and b.lent:
                    del kept[-2]
        kept.append(stmt if isinstance(stmt, ir.WarpRole) else visit.map_bodies(stmt, _tidied))
    return tuple(kept)
