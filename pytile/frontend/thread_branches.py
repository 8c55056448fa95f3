"""Give a meaning to tile operations under a condition on the thread's index alone.

Such an operation happens once, if any thread meets the condition. So the condition moves to the
per-thread statements, and the whole block does the rest:

    if tx < 64:                     T.copy(a, tile)
        T.copy(a, tile)     ->      if tx < 64: y[tx] = tile[tx]
        y[tx] = tile[tx]

In a kernel with mbarriers the branches wait for each other, so those of whole warpgroups become warp roles.
What fits neither rule is left as it is, and lowering refuses it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.meetings import OWN_BARRIER, BareBarrier
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import dependence, visit
from pytile.target import WARPGROUP

Threads = frozenset[int]
MISPLACED_REGISTERS = "T.set_max_nreg belongs directly in a `with T.ws(...)`, outside its loops and conditions"
_OF_WARP_ROLES = (ir.MBarrierArrive, ir.MBarrierWait, ir.TmaLoad, ir.SetMaxNReg, ir.WarpRole)


class _Declined(Exception):
    pass


def settle_thread_branches(body: Body, thread_ids: Sequence[Var], extents: Sequence[int]) -> Body:
    if any(_is_counted(stmt) or (isinstance(stmt, ir.If) and _has_tiles([stmt])) for stmt in visit.walk(body)):
        branches = _Branches(body, thread_ids, extents)
        body = branches.settle(body, frozenset(range(len(branches.points))), in_role=False)
    if not visit.contains(body, ir.MBarrierInit):
        body = _lend_a_role(body)
    in_roles = {stmt for role in visit.walk(body) if isinstance(role, ir.WarpRole) for stmt in role.body}
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.SetMaxNReg) and stmt not in in_roles:
            raise CompileError(MISPLACED_REGISTERS, stmt.loc)
        if _is_counted(stmt):
            raise CompileError(
                "arrive_count must be the number of threads that get here: those of the block, of a T.ws, or of a "
                "branch on the thread's index that has no jumps, atomics with results or mbarriers",
                stmt.loc,
            )
    return body


def _lend_a_role(body: Body) -> Body:
    """Give the first role the work on memory that stands between roles, with all of them meeting before and after.

    Only without mbarriers can no role be waiting for another at that moment.
    """
    holders = [at for at, stmt in enumerate(body) if visit.contains([stmt], ir.WarpRole)]
    if not holders:
        return body
    first = min((stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole)), key=lambda role: role.first)

    def rule(stmt: Stmt) -> Body | None:
        if isinstance(stmt, (ir.Copy, ir.Fill)) and all(access.buffer.in_memory for access in stmt.effects()):
            return ir.Barrier(loc=stmt.loc), replace(first, body=(stmt,), loc=stmt.loc), ir.Barrier(loc=stmt.loc)
        return (stmt,) if isinstance(stmt, ir.WarpRole) else None

    start, stop = holders[0], holders[-1] + 1
    return *body[:start], *visit.rewrite(body[start:stop], rule), *body[stop:]


def _is_counted(stmt: Stmt) -> bool:
    """Whether it is a barrier with an `arrive_count`, which is in its `named` until it has been checked."""
    return isinstance(stmt, ir.Barrier) and stmt.named is not None


def _checked(stmt: Stmt, threads: Threads) -> Stmt:
    return replace(stmt, named=None) if isinstance(stmt, ir.Barrier) and stmt.named == (0, len(threads)) else stmt


def _has_tiles(body: Sequence[Stmt]) -> bool:
    return any(isinstance(stmt, (*ir.BLOCK_WIDE, BareBarrier)) or _is_counted(stmt) for stmt in visit.walk(body))


class _Branches:
    def __init__(self, body: Body, thread_ids: Sequence[Var], extents: Sequence[int]) -> None:
        self.ids = tuple(thread_ids)
        self.points = [point[::-1] for point in itertools.product(*map(range, reversed(extents)))]
        self.is_flat, self.has_mbarriers = tuple(extents[1:]) == (1, 1), visit.contains(body, ir.MBarrierInit)
        self.roles = {range(s.first, s.first + s.count) for s in visit.walk(body) if isinstance(s, ir.WarpRole)}
        self.of_thread: dict[Var, Expr] = {}  # the names that follow from the thread's index alone
        self.personal: set[Var] = set(self.ids)  # those that may differ between threads
        for stmt in visit.walk(body):
            if isinstance(stmt, ir.Let):
                if visit.is_pure(stmt.value) and visit.variables(stmt.value) <= {*self.ids, *self.of_thread}:
                    self.of_thread[stmt.var] = stmt.value
                if self.is_personal(dependence.sources(stmt.value)):
                    self.personal.add(stmt.var)
            elif isinstance(stmt, (ir.Atomic, ir.Call)):
                self.personal.update(visit.defined(stmt))
        bare = dict(self.bare_barriers(body, frozenset(range(len(self.points)))))
        takers = set(bare.values())
        # These stand in branches that wait for each other.
        self.joining = {stmt for stmt, threads in bare.items() if any(map(threads.isdisjoint, takers))}

    def bare_barriers(self, body: Body, threads: Threads) -> Iterator[tuple[Stmt, Threads]]:
        """Each with the threads that may come to it."""
        for stmt in body if threads and visit.contains(body, BareBarrier) else ():
            if isinstance(stmt, BareBarrier):
                yield stmt, threads
            elif isinstance(stmt, ir.WarpRole):
                yield from self.bare_barriers(stmt.body, frozenset(range(stmt.first, stmt.first + stmt.count)))
            elif isinstance(stmt, ir.If) and (taking := self.takers(stmt, threads)) is not None:
                yield from self.bare_barriers(stmt.then, taking)
                yield from self.bare_barriers(stmt.otherwise, threads - taking)
            else:
                for inner in visit.bodies(stmt):
                    yield from self.bare_barriers(inner, threads)

    def is_personal(self, sources: Iterable[object]) -> bool:
        """Whether any of these variables and buffers may differ between threads."""
        return any(dependence.is_private(each) and (type(each) is not Var or each in self.personal) for each in sources)

    def takers(self, stmt: Stmt, threads: Threads) -> Threads | None:
        """Which of `threads` take a branch that holds tile operations, if their indices alone decide it."""
        if not isinstance(stmt, ir.If) or not _has_tiles([stmt]) or not visit.is_pure(stmt.condition):
            return None
        needed = visit.variables(stmt.condition)
        if not needed or not needed <= {*self.ids, *self.of_thread}:
            return None
        for var, value in reversed(self.of_thread.items()):
            needed |= visit.variables(value) if var in needed else set()

        def holds(thread: int) -> bool:
            values: dict[Var, Expr] = {var: ir.const(index) for var, index in zip(self.ids, self.points[thread])}
            for var, value in self.of_thread.items():
                if var in needed:
                    values[var] = visit.substitute(value, values)
            return visit.substitute(stmt.condition, values) == ir.TRUE

        return frozenset(filter(holds, threads))

    def settle(self, body: Body, threads: Threads, in_role: bool) -> Body:
        """`body` as `threads` run it together."""

        def rule(stmt: Stmt) -> Body | None:
            if isinstance(stmt, ir.WarpRole):
                inner = self.settle(stmt.body, frozenset(range(stmt.first, stmt.first + stmt.count)), in_role=True)
                return (replace(stmt, body=inner),)
            if isinstance(stmt, (ir.Parallel, ir.Barrier)):
                return (_checked(stmt, threads),)
            if self.takers(stmt, threads) is None:
                return None
            waits = self.has_mbarriers or not self.joining.isdisjoint(visit.walk([stmt]))
            for way in (self.as_roles, self.shared) if waits and self.is_flat and not in_role else (self.shared,):
                try:
                    return tuple(way([stmt], threads))
                except _Declined:
                    continue
            return (stmt,)

        return visit.rewrite(body, rule)

    def as_roles(self, body: Sequence[Stmt], threads: Threads) -> Iterator[Stmt]:
        if not body or not threads:
            return
        *lead, last = body
        taking = self.takers(last, threads)
        if taking is not None and all(isinstance(stmt, ir.Let) and stmt.var in self.of_thread for stmt in lead):
            assert isinstance(last, ir.If)
            yield from (*lead, *self.as_roles(last.then, taking), *self.as_roles(last.otherwise, threads - taking))
            return
        span = range(min(threads), max(threads) + 1)
        overlaps = any(other != span and threads.intersection(other) for other in self.roles)
        if len(span) != len(threads) or span.start % WARPGROUP or len(span) % WARPGROUP or overlaps:
            raise _Declined
        if visit.jumps_out(body) or visit.contains(body, ir.WarpRole):
            raise _Declined
        self.roles.add(span)
        yield ir.WarpRole(span.start, len(span), self.settle(tuple(body), threads, in_role=True), loc=body[0].loc)

    def shared(self, body: Sequence[Stmt], threads: Threads, guard: Expr = ir.TRUE) -> Iterator[Stmt]:
        """What `threads`, which are those that meet `guard`, do in `body`, written for the whole block."""
        if visit.contains(body, _OF_WARP_ROLES) or visit.jumps_out(body):
            raise _Declined
        for stmt in body if threads else ():
            if (taking := self.takers(stmt, threads)) is not None:
                assert isinstance(stmt, ir.If)
                yield from self.shared(stmt.then, taking, ir.all_of(guard, stmt.condition))
                yield from self.shared(stmt.otherwise, threads - taking, ir.all_of(guard, ir.op("not", stmt.condition)))
            elif isinstance(stmt, ir.Parallel) and self.is_personal(dependence.inputs(stmt)):
                raise _Declined  # its points would go to threads that are not in the branch
            elif stmt in self.joining:
                raise CompileError(
                    "branches on the thread's index can meet at a bare T.sync_threads() only if each is taken by whole "
                    f"neighbouring warpgroups; move it between two such sets of branches, or, {OWN_BARRIER}",
                    stmt.loc,
                )
            elif isinstance(stmt, (*ir.BLOCK_WIDE, ir.Allocate, ir.Barrier)):
                yield _checked(stmt, threads)
            elif isinstance(stmt, ir.Let):
                is_safe = visit.is_pure(stmt.value) or not self.is_personal(dependence.sources(stmt.value))
                chosen = stmt.value if is_safe else ir.op("select", guard, stmt.value, ir.const(0, stmt.var.dtype))
                yield replace(stmt, value=chosen)
            elif _has_tiles([stmt]):
                yield visit.map_bodies(stmt, lambda inner: self.shared(inner, threads, guard))
            elif visit.defined(stmt) and not visit.bodies(stmt):
                raise _Declined  # an atomic's or a shuffle's result must stay in scope
            else:
                yield ir.If(guard, (stmt,), loc=stmt.loc)
