"""A statement's accesses to memory that can change, each with the threads that make it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import Literal, NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Layout, Sweep
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, is_index, negate
from pytile.lower.analysis.uniformity import differ, varies
from pytile.lower.context import Context
from pytile.lower.sync.lifetimes import is_cp_async
from pytile.target import VECTOR_BYTES

_ALL_MEMORY = Buffer("memory", dtypes.uint8, (), "global")  # what a fence touches
_ACTIVE = ir.Atomic, ir.Barrier, ir.ClusterBarrier, ir.MBarrierArrive, ir.MBarrierWait, ir.Break, ir.Continue
_MOST_STAGES = 8
_MAX_NODES = 64  # a larger value stays behind its name


class Owner(NamedTuple):
    """Who makes an access. Under equal keys, equal values of `vars` mean the same thread."""

    key: Hashable
    vars: tuple[Var, ...]


class Touch(NamedTuple):
    """An access to memory that no barrier has covered yet.

    It is made `by` the threads of a parallel loop or by each thread, where its `guards` hold; None if nobody knows.
    """

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    writes: bool
    owner: Owner | None
    by: ir.Parallel | Literal["thread"] | None = None
    guards: tuple[Expr, ...] = ()
    any_lane: bool = False  # another lane of that thread's warp may make it
    atomic: bool = False
    commutes: str = ""  # the kind of an atomic update whose result nobody sees
    orders: bool = False  # an acquire or a release, which speaks for all global memory
    stale: Stmt | None = None  # the loop in an earlier trip of which it was made
    in_warp: bool = False  # a barrier of its own warp has covered it
    arrivals: frozenset[Stmt] = frozenset()  # at mbarriers, which every thread has made since

    def vague(self) -> Touch:
        owner = self.owner if self.owner and not self.owner.vars else None
        return self._replace(indices=None, owner=owner, by=None, guards=(), any_lane=False, stale=None)


def _dealing(touch: Touch) -> frozenset[Var]:
    """The variables that decide which thread gets a point of a parallel loop."""
    match touch.owner:
        case Owner((Sweep(order), tuple(extents))):
            return frozenset(visit.variables(*(extents[axis] for axis in order[:-1])))
    return frozenset()


class Touches:
    """Indices are spelled out: bindings give way to their values, and a loop's variable to a count of its trips."""

    def __init__(self, body: Body, ctx: Context) -> None:
        self.ctx, self.stmts = ctx, visit.walk(body)
        self.column = functools.cache(lambda width: ctx.facts.counter("column", width))
        self.defined_in = functools.cache(lambda loop: visit.definitions([loop]))
        self.landing, self.rounds = functools.cache(self._landing), functools.cache(self._rounds)
        written = visit.written(body)
        used = {access.buffer for access in visit.accesses(body)}
        self.changing = {buffer for buffer in used if buffer.in_memory and ctx.may_change(buffer, written)}
        self.changing |= ctx.offsets.keys()
        self.sources: dict[Buffer, list[Buffer]] = {}  # of each tile's asynchronous copies, if they may change
        for copy in (stmt for stmt in self.stmts if isinstance(stmt, ir.Parallel) and stmt.asynchronous):
            read = [a.buffer for a in visit.accesses(copy.body) if a.buffer.scope == "global"]
            for tile in visit.written(copy.body):
                self.sources.setdefault(tile, []).extend(tensor for tensor in read if tensor in self.changing)
        self.active: set[Stmt] = set()  # the statements that access what can change, order it, or jump
        self._survey(body)
        self.values: dict[Var, Expr] = {}
        self.trips: dict[Var, Var] = {}
        self.counted: dict[Var, Var] = {}  # for a count of trips or of rounds, the variable that it stands for

    def _survey(self, body: Body) -> bool:
        for stmt in body:
            is_active = any([self._survey(inner) for inner in visit.bodies(stmt)]) or isinstance(stmt, _ACTIVE)
            if is_active or not stmt.traits.isdisjoint((Trait.FENCE, Trait.WARP_BARRIER)):
                self.active.add(stmt)
            elif any(access.buffer in self.changing for access in visit.own_accesses(stmt)):
                self.active.add(stmt)
        return not self.active.isdisjoint(body)

    @functools.cached_property
    def reused(self) -> set[Var]:
        """The variables that several statements bind, since a pass has repeated them."""
        counts = Counter(var for stmt in self.stmts for var in visit.defined(stmt))
        return {var for var, count in counts.items() if count > 1}

    @functools.cached_property
    def definers(self) -> dict[Var, Stmt]:
        return {s.var: s for s in self.stmts if isinstance(s, (ir.Let, ir.For)) and s.var not in self.reused}

    def is_steady(self, atom: Expr, since: Stmt | None) -> bool:
        """Whether all threads agree on a value, and it has not changed `since` an earlier trip of a loop."""
        names = {self.counted.get(var, var) for var in atom.variables}
        has_moved = since is not None and not names.isdisjoint(self.defined_in(since))
        return not (atom.loaded or has_moved or names & self.reused or differ(self.ctx, names))

    def counter(self, loop: Stmt | None) -> Var | None:
        """The variable in which any two trips of a loop differ."""
        if not isinstance(loop, ir.For) or differ(self.ctx, [loop.var]) or loop.var in self.reused:
            return None
        self.value(loop.var)
        return self.trips.get(loop.var, loop.var)

    def spelled_out(self, expr: Expr) -> Expr:
        values = {var: value for var in expr.variables if (value := self.value(var)) is not var}
        return visit.substitute(expr, values) if values else expr

    def value(self, var: Var) -> Expr:
        if var not in self.values:
            value: Expr = var
            definer = self.definers.get(var)
            if isinstance(definer, ir.Let) and visit.is_pure(definer.value) and varies(self.ctx, var):
                value = self.spelled_out(definer.value) if not var.dtype.is_float else var
            elif isinstance(definer, ir.For) and is_index(var.dtype) and (step := ir.static(definer.step) or 0) > 0:
                if step > 1 or varies(self.ctx, definer.start):
                    self.trips[var] = trip = Var("trip", var.dtype)
                    self.counted[trip] = var
                    reach = self.ctx.facts.bounds(definer.stop)[1] - self.ctx.facts.bounds(definer.start)[0]
                    self.ctx.facts.declare(trip, 0, min((reach - 1) // step, var.dtype.max))
                    value = self.spelled_out(definer.start) + trip * definer.step
            self.values[var] = value if isinstance(definer, ir.For) or len(visit.nodes(value)) <= _MAX_NODES else var
        return self.values[var]

    def assuming(self, guards: tuple[Expr, ...], condition: Expr) -> tuple[Expr, ...]:
        return *guards, *(self.spelled_out(part) for part in conjuncts(condition) if visit.is_pure(part))

    def of(self, unit: Stmt, owner: Owner | None, guards: tuple[Expr, ...], inside: bool = True) -> Iterator[Touch]:
        """The accesses of a statement that `owner` runs, and of those `inside` it. Read-only tensors are left out."""
        if isinstance(unit, ir.CpAsyncWait):  # a copy may read as late as this, whatever barriers came between
            yield from (Touch(read, None, False, None) for tile in unit.buffers for read in self.sources.get(tile, ()))
            yield from (touch for tile in unit.buffers for touch in self.landing(tile))
        elif isinstance(unit, ir.Parallel):
            yield from self._within(unit, Owner((unit.layout, unit.extents), unit.vars), unit, guards, inside)
        elif isinstance(unit, ir.BLOCK_WIDE):
            yield from self._within(unit, None, None, (), inside)
        else:
            yield from self._within(unit, owner, "thread", guards, inside)

    def by_tile(self, stmts: Iterable[Stmt]) -> dict[Buffer, list[Touch]]:
        """The statements' accesses to each buffer."""
        found: dict[Buffer, list[Touch]] = {}
        for stmt in stmts:
            for touch in self.of(stmt, Owner("thread", (self.ctx.thread,)), ()):
                found.setdefault(touch.buffer, []).append(touch)
        return found

    def at_any_time(self, touch: Touch) -> Touch:
        touch = touch if _dealing(touch) <= self.ctx.outer else touch._replace(owner=None)
        return self._renamed(touch, visit.variables(*touch.indices or ()) - self.ctx.outer, {})

    def after_trip(self, touch: Touch, loop: Stmt) -> Touch:
        """A parallel loop whose rows change their length deals its points to other threads in the next trip."""
        names = _dealing(touch)
        return touch if not names or names.isdisjoint(self.defined_in(loop)) else touch._replace(owner=None)

    def in_last_trip(self, touch: Touch, loop: Stmt, counter: Var) -> Touch:
        """An access as it was made one trip ago."""
        inner = self.defined_in(loop)
        moved = {var for var in visit.variables(*touch.indices or ()) if self.counted.get(var, var) in inner}
        return self._renamed(touch, moved, {counter: counter - 1})

    def _renamed(self, touch: Touch, moved: set[Var], values: dict[Var, Expr]) -> Touch:
        """With new names, of which only the ranges are known, for what has `moved` and has no other `values`."""
        own = {self.ctx.thread, *values, *(touch.by.vars if isinstance(touch.by, ir.Parallel) else ())}
        names = {var: Var(var.name, var.dtype) for var in moved - own}
        for var, new in names.items():
            if not var.dtype.is_float:
                self.ctx.facts.declare(new, *self.ctx.facts.bounds(var))
        indices = touch.indices and tuple(visit.substitute(index, values | names) for index in touch.indices)
        return touch._replace(indices=indices, guards=())

    def cycle(self, *indices: Expr) -> tuple[Var, int] | None:
        """A variable that all threads agree on and that the indices take modulo a small number, as stages do."""
        for node in visit.nodes(*map(self.ctx.facts.simplify, indices)):
            if (
                isinstance(node, ir.Op)
                and node.name == "mod"
                and 1 < (length := ir.static(node.args[1]) or 0) <= _MOST_STAGES
            ):
                if len(node.variables) == 1 and self.is_steady(node, None):
                    return next(iter(node.variables)), length
        return None

    def _rounds(self, var: Var, length: int) -> Var:
        """The quotient of a variable by the length of its cycle."""
        self.counted[rounds := Var("round", var.dtype)] = self.counted.get(var, var)
        self.ctx.facts.declare(rounds, *(bound // length for bound in self.ctx.facts.bounds(var)))
        return rounds

    @functools.cached_property
    def _copied(self) -> dict[Buffer, list[Touch]]:
        copies = [stmt for stmt in self.stmts if is_cp_async(stmt)]
        inner = set(visit.walk(stmt for copy in copies for body in visit.bodies(copy) for stmt in body))
        return self.by_tile(copy for copy in copies if copy not in inner)

    def _landing(self, tile: Buffer) -> list[Touch]:
        """The writes that a wait for a tile's cp.async copies ends."""
        writes = [self.at_any_time(touch) for touch in self._copied.get(tile, ()) if touch.writes]
        return writes or [Touch(tile, None, True, None)]

    def _within(
        self,
        stmt: Stmt,
        owner: Owner | None,
        by: ir.Parallel | Literal["thread"] | None,
        guards: tuple[Expr, ...],
        inside: bool,
    ) -> Iterator[Touch]:
        if Trait.FENCE in stmt.traits:
            yield Touch(_ALL_MEMORY, None, False, owner, orders=True)
        if Trait.SEND in stmt.traits:
            return
        layout = by.layout if isinstance(by, ir.Parallel) and isinstance(by.layout, Layout) else None
        for buffer, indices, _, writes, atomic in visit.own_accesses(stmt):
            is_atomic = atomic and isinstance(stmt, ir.Atomic)
            if not buffer.in_memory or not (is_atomic or buffer in self.changing):
                continue
            maker = None if layout and not writes and layout.replicas > 1 else owner
            touch = Touch(buffer, indices and tuple(map(self.spelled_out, indices)), writes, maker, by, guards)
            if is_atomic and isinstance(stmt, ir.Atomic):
                commutes = stmt.kind if stmt.result is None and stmt.kind != "store" else ""
                yield touch._replace(atomic=True, commutes=commutes, orders=stmt.order != "relaxed")
            elif writes and owner is not None and Trait.MATRIX_ACCESS in stmt.traits:
                yield self._row(stmt, touch)
            elif indices is None:
                stage = self._stage(stmt, buffer) if Trait.MATRIX_ACCESS in stmt.traits and not writes else None
                yield touch._replace(indices=stage, owner=None if stage else maker, by=None, guards=())
            elif layout and self.ctx.accumulators and (buffer.scope, buffer.dtype.bytes) == ("shared", 2):
                yield touch._replace(any_lane=True)  # it may become ldmatrix or stmatrix
            else:
                yield touch
        for side, body in enumerate(visit.bodies(stmt) if inside else ()):
            if self.active.isdisjoint(body):
                continue
            known = guards
            if by and isinstance(stmt, ir.If):
                known = self.assuming(guards, negate(stmt.condition) if side else stmt.condition)
            for inner in filter(self.active.__contains__, body):
                is_nested = isinstance(inner, ir.BLOCK_WIDE)
                yield from self._within(inner, owner, None if is_nested else by, known, True)

    def _stage(self, ldmatrix: Stmt, tile: Buffer) -> tuple[Expr, ...] | None:
        """Any element of the stage that a lane points into, if the tile has stages that a loop takes in turn."""
        row = next(each for each in visit.operands(ldmatrix) if isinstance(each, ir.Address) and each.buffer is tile)
        if len(row.indices) < 3 or tile.extents[-1] * tile.dtype.bytes % VECTOR_BYTES:
            return None
        stage = self.spelled_out(row.indices[0])
        return (
            (stage, *map(self.column, tile.extents[1:])) if self.cycle(stage) and self.is_steady(stage, None) else None
        )

    def _row(self, stmatrix: Stmt, touch: Touch) -> Touch:
        """What a lane points at. Its warp writes it, so only other such rows have the same owner."""
        row, width = visit.operands(stmatrix)[0], VECTOR_BYTES * 8 // touch.buffer.dtype.bits
        if not isinstance(row, ir.Address) or touch.buffer.extents[-1] % width:
            return touch._replace(by=None)
        indices = tuple(map(self.spelled_out, (*row.indices[:-1], row.indices[-1] + self.column(width))))
        return touch._replace(indices=indices, owner=Owner("row", (self.ctx.thread,)), any_lane=True)
