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

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.role_order import order_roles
from pytile.frontend.thread_sets import (
    SIGNALS,
    WAITS,
    ThreadBlock,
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
                yield stmt if stmt.joins or span == self.block.everyone else self.meeting(span, stmt)
            elif is_tile_operation(stmt):
                yield from self.tile_operation(stmt, span)
            elif fragments_in(self.own(stmt)) and not self.is_one_store(stmt, span):
                copies, stmt = _reading_copies(stmt)
                yield from self.flattened((*copies, stmt), span) if copies else self.refuse_store(stmt)
            elif not visit.bodies(stmt) or self.parts_at(stmt, span):
                yield from self.per_thread(stmt, span)
            else:
                yield visit.map_bodies(stmt, self.flattened, span)

    @staticmethod
    def own(stmt: Stmt) -> list[Stmt]:
        return [visit.map_bodies(stmt, lambda _: ())]

    def refuse_store(self, stmt: Stmt) -> Iterator[Stmt]:
        raise CompileError(
            "the threads of several warp roles write a fragment here, which lies in the registers of one; "
            "put this inside a role, or use a T.Parallel",
            stmt.loc,
        )

    def is_one_store(self, stmt: Stmt, span: range) -> bool:
        """Whether all the threads write one value to one element, which happens once."""
        is_shared = isinstance(stmt, ir.Store) and stmt.buffer.scope != "local"
        return is_shared and not self.differs(span, dependence.sources(*visit.operands(stmt)))

    def parts_at(self, stmt: Stmt, span: range) -> bool:
        return self.differs(span, dependence.sources(*dependence.deciders(stmt)))

    def role(self, role: ir.WarpRole) -> Iterator[Stmt]:
        span = span_of(role)
        if span in self.parts:
            yield replace(role, body=visit.rewrite(role.body, _opened))
            return
        own = tuple(stmt for stmt in role.body if isinstance(stmt, ir.SetMaxNReg))
        yield from (_given(part, own, role) for part in self.parts_of(span))
        rest = tuple(self.flattened(tuple(stmt for stmt in role.body if stmt not in own), span))
        yield ir.If(self.block.among(span), rest, loc=role.loc)

    def tile_operation(self, stmt: Stmt, span: range) -> Iterator[Stmt]:
        holders = next((self.holders[fragment] for fragment in fragments_in([stmt])), span)
        if not visit.accesses([stmt]) and not isinstance(stmt, ir.Parallel):  # a wait for each thread's own work
            yield from (_given(part, (stmt,), stmt) for part in self.parts_of(span))
        elif holders != span and self.is_apart:  # it stands outside the role of its fragment only for short
            yield from self.lent(stmt, holders, holders)
        elif holders == span and isinstance(stmt, ir.Parallel) and self.differs(span, dependence.inputs(stmt)):
            copies, loop = _reading_copies(stmt)
            if fragments_in([loop]):
                yield from self.refuse_store(stmt)
            assert isinstance(loop, ir.Parallel)
            yield from self.flattened(copies, span)
            yield from self.ordered([self.block.dealt_out(loop, span)], stmt, span, None, bool(copies))
        else:
            yield from self.lent(stmt, holders, span)

    def lent(self, stmt: Stmt, holders: range, span: range) -> Iterator[Stmt]:
        part = self.parts_of(span)[0] if isinstance(stmt, ir.TmaLoad) else self.lender(holders)
        work = replace(_given(part, (stmt,), stmt), lent=part != holders and not isinstance(stmt, ir.TmaLoad))
        return self.ordered([work], stmt, span, part)

    def per_thread(self, stmt: Stmt, span: range) -> Iterator[Stmt]:
        """A statement that each thread runs for itself, or a branch or a loop in which they part."""
        if self.is_one_store(stmt, span):
            holders = next((self.holders[fragment] for fragment in fragments_in([stmt])), span)
            return self.ordered([_given(part := self.lender(holders), (stmt,), stmt)], stmt, span, part)
        if _holds_group_work(stmt) or fragments_in([stmt]):
            return self.within_one_part(stmt, span)
        if visit.contains([stmt], (*WAITS, *SIGNALS)):  # it orders its own accesses
            return iter([stmt])
        accesses = [access for access in visit.accesses([stmt]) if access.buffer.in_memory and not access.atomic]
        if not any(access.writes for access in accesses):
            return self.ordered([stmt], stmt, span, None) if accesses and not self.is_apart else iter([stmt])
        if not _has_exchange(accesses, lambda indices: self.differs(span, dependence.sources(*indices))):
            return self.ordered([stmt], stmt, span, None)
        if not isinstance(stmt, ir.Store):
            return self.within_one_part(stmt, span)
        held = {expr: Var("value", expr.dtype) for expr in visit.operands(stmt) if not visit.is_pure(expr)}
        lets = [ir.Let(var, expr, loc=stmt.loc) for expr, var in held.items()]
        store = visit.map_operands(stmt, lambda expr: held.get(expr, expr))
        return self.ordered([*lets, self.meeting(span, stmt), store], stmt, span, None, True)

    def within_one_part(self, stmt: Stmt, span: range) -> Iterator[Stmt]:
        """Only there can lowering order what its threads do, or give them a fragment."""
        taking = self.block.takers(self.body).get(stmt, frozenset(span)).intersection(span)
        is_simple = isinstance(stmt, ir.If) and not stmt.otherwise and not visit.jumps_out([stmt])
        parts = [part for part in self.parts if taking.intersection(part)]
        homes = {self.lender(self.holders[fragment]) for fragment in fragments_in([stmt])}
        if is_simple and len({*parts, *homes}) == 1 and not visit.contains([stmt], ir.WarpRole):
            return self.ordered([_given(part, (stmt,), stmt) for part in parts], stmt, span, None)
        if visit.bodies(stmt) and visit.contains([stmt], ir.WarpRole):
            inner = visit.map_bodies(stmt, self.flattened, span)
            if not visit.contains([inner], ir.Barrier):
                return iter([inner])  # each role follows its own threads' values
        if is_simple and fragments_in([stmt]) and not _holds_group_work(stmt):
            copies, reader = _reading_copies(stmt)
            if not fragments_in([reader]):
                return self.flattened((*copies, reader), span)
        raise CompileError(
            "threads of several warp roles may go different ways here, and then cannot work together; put this inside "
            "a role, or decide by values that all threads share (a shared buffer can pass one on)",
            stmt.loc,
        )

    def ordered(
        self, work: Sequence[Stmt], source: Stmt, span: range, part: range | None, always: bool = False
    ) -> Iterator[Stmt]:
        """The work of `part`, or of all of `span`, between meetings if other threads of `span` use the same memory."""
        own = [access for access in visit.accesses([source]) if access.buffer.in_memory]
        inside = {*visit.walk([source])}
        others = [
            access
            for stmt, accesses, threads in self.units
            if stmt not in inside and threads != part and threads.start < span.stop and span.start < threads.stop
            for access in accesses
        ]
        clash = any(a.buffer.storage is b.buffer.storage and (a.writes or b.writes) for a in own for b in others)
        is_needed = always or clash or any(a.buffer.scratch for a in own) or (own and not self.is_apart)
        if part is None and any(a.writes and a.buffer.in_memory for a in own) and source in self.repeated:
            is_needed = True
        meetings = [self.meeting(span, source)] if is_needed and span != part else []
        return iter([*meetings, *work, *map(replace, meetings)])

    @property
    def repeated(self) -> set[Stmt]:
        loops = (stmt for stmt, _, _ in self.units if isinstance(stmt, (ir.For, ir.Loop)))
        return {stmt for loop in loops for stmt in visit.walk(loop.body)}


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


def _reading_copies(stmt: Stmt) -> tuple[Body, Stmt]:
    """Copies in shared memory of the fragments that a statement only reads, and the statement reading those."""
    is_whole = isinstance(stmt, ir.Parallel) or not _holds_group_work(stmt)
    head = stmt if is_whole else visit.map_bodies(stmt, lambda _: ())
    read = dict.fromkeys(f for f in fragments_in([head]) if f not in visit.written([head]))
    tiles = {fragment: replace(fragment, scope="shared", scratch=True) for fragment in read}
    copies: list[Stmt] = []
    for fragment, tile in tiles.items():
        copies += ir.Allocate(tile), ir.Copy(ir.Region.whole(fragment), ir.Region.whole(tile), loc=stmt.loc)
    (new,) = visit.redirect([head], lambda buffer, at: (tiles.get(buffer, buffer), at))
    bodies = iter(visit.bodies(stmt))
    return tuple(copies), new if is_whole else visit.map_bodies(new, lambda _: next(bodies))


def _tidied(body: Iterable[Stmt]) -> Body:
    """Without a meeting that follows the same one, or that stands between two pieces of one part's work."""
    kept: list[Stmt] = []
    for stmt in body:
        match [*kept[-3:], stmt]:
            case [*_, ir.Barrier() as last, ir.Barrier() as again] if last.joins == again.joins == 0:
                continue
            case [ir.Barrier(joins=0), ir.WarpRole() as last, ir.Barrier(joins=0), ir.WarpRole() as role]:
                if last.first == role.first and last.lent and role.lent:
                    kept.pop()
        kept.append(stmt if isinstance(stmt, ir.WarpRole) else visit.map_bodies(stmt, _tidied))
    return tuple(kept)
