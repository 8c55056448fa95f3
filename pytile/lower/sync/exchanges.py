"""Whether two threads can meet at an element within a loop that each goes through at its own pace.

An index is split into the part that follows from the thread, which is tried for every pair of threads, and the rest,
of which only ranges and common factors are known. In `for i in range(tid, n, 128): y[i] += 1` it is
`tid + 128 * trip`, and no two of 128 threads differ by a multiple of 128.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Range, conjuncts, is_index, negate
from pytile.lower.analysis.address import index_values
from pytile.lower.analysis.uniformity import differ, parts_warps, uniformity
from pytile.lower.context import Context
from pytile.lower.sync.warp_scope import syncs_warp
from pytile.target import WARP

_MAX_PAIRS = 4096  # of accesses. Beyond that the threads are taken to meet, so that compiling stays quick
_MAX_NODES = 64  # a larger value stays behind its name


class _Use(NamedTuple):
    """An access, with the conditions on the thread's index under which it is made."""

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    writes: bool
    guards: frozenset[Expr]
    commutes: object  # two accesses for which this is equal and not None may come in any order
    phase: int = 0  # a barrier of the warp lies between any two accesses for which this differs


def exchanged_buffer(
    loop: Stmt, guards: tuple[Expr, ...], kernel: Body, ctx: Context, across_warps: bool = False
) -> Buffer | None:
    """A buffer that needs a barrier within the loop, which stands under `guards`; or one that needs the block's."""
    tiles = [s.buffer for s in visit.walk([loop]) if isinstance(s, ir.Allocate) and s.buffer.scope == "shared"]
    if len(tiles) > 1:  # they may be given the same bytes
        return tiles[0]
    written = {buffer for buffer in visit.written([loop]) if buffer.in_memory}
    if not written:
        return None
    finder = _Finder(loop, kernel, ctx)
    found = (use._replace(phase=n) for n, part in _phases(loop, ctx) for use in finder.uses(part, guards))
    uses = dict.fromkeys(use for use in found if ctx.may_change(use.buffer, written))
    pairs = ((a, b) for a in uses if a.writes for b in uses if ctx.may_alias(a.buffer, b.buffer))
    return next((a.buffer for n, (a, b) in enumerate(pairs) if n > _MAX_PAIRS or finder.meet(a, b, across_warps)), None)


def _phases(loop: Stmt, ctx: Context) -> list[tuple[int, Body]]:
    """A loop's body, cut at the barriers that whole warps pass in each trip. The last part leads into the first."""
    (body,) = visit.bodies(loop)
    cuts = [at for at, stmt in enumerate(body) if syncs_warp(stmt)]
    if not cuts or parts_warps(loop, ctx) or visit.contains(body, ir.Continue):
        return [(0, (loop,))]
    parts = [(n % len(cuts), body[a:b]) for n, (a, b) in enumerate(itertools.pairwise([0, *cuts, len(body)]))]
    return [(0, (visit.map_bodies(loop, lambda _: ()),)), *parts]  # its bounds may read memory too


class _Finder:
    def __init__(self, loop: Stmt, kernel: Body, ctx: Context) -> None:
        self.ctx, self.kernel = ctx, kernel
        self.steady = ctx.analysis(uniformity).alike - visit.definitions([loop])  # the same at any two accesses
        self.values: dict[Expr, Expr] = {}  # of variables and counters, written to show how they advance
        for stmt in visit.walk(kernel):
            if isinstance(stmt, ir.For) and stmt.var not in self.steady and is_index(stmt.var.dtype):
                self.define(stmt.var, stmt.start + self.trip(stmt.var, self.last_trip(stmt)) * stmt.step)
            elif isinstance(stmt, ir.Let) and stmt.var not in self.steady and is_index(stmt.var.dtype):
                self.define(stmt.var, stmt.value)
            elif isinstance(stmt, ir.Allocate) and not stmt.buffer.shape and differ(ctx, [stmt.buffer]):
                self.follow_counter(stmt)

    def define(self, name: Expr, value: Expr) -> None:
        if len(visit.nodes(value := self.spelled_out(value))) <= _MAX_NODES:
            self.values[name] = value

    def spelled_out(self, expr: Expr) -> Expr:
        return visit.transform(expr, lambda node: self.values.get(node, node))

    def trip(self, counter: Expr, last: int, first: int = 0) -> Var:
        trip = Var("trip", counter.dtype)
        self.ctx.facts.declare(trip, first, min(last, counter.dtype.max))
        return trip

    def last_trip(self, loop: ir.For) -> int:
        facts = self.ctx.facts
        step = facts.bounds(loop.step)[0]
        if step <= 0:
            return loop.var.dtype.max
        stops = loop.stop.args if isinstance(loop.stop, ir.Op) and loop.stop.name == "min" else (loop.stop,)
        return (min(facts.span(facts.exact(stop).plus(facts.exact(loop.start), -1))[1] for stop in stops) - 1) // step

    def follow_counter(self, allocation: ir.Allocate) -> None:
        """A scalar that is set once, where it is allocated, and then only moves by multiples of some step."""
        counter = ir.Load(allocation.buffer, ())
        if not is_index(counter.dtype) or allocation.buffer.addressed:
            return
        stmts = visit.walk(self.kernel)
        start = next(iter(stmts[stmts.index(allocation) + 1 :]), None)
        stores = [stmt for stmt in stmts if isinstance(stmt, ir.Store) and stmt.buffer is counter.buffer]
        if not stores or stores[0] is not start or not visit.is_pure(stores[0].value):
            return
        reads: dict[Expr, Expr] = {s.var: counter for s in stmts if isinstance(s, ir.Let) and s.value == counter}
        moves = [self.ctx.facts.linear(visit.substitute(store.value, reads) - counter) for store in stores[1:]]
        step = math.gcd(*(move.content for move in moves))
        trip = self.trip(counter, counter.dtype.max, counter.dtype.min)
        self.define(counter, stores[0].value + trip * ir.const(step, counter.dtype))

    def uses(self, body: Body, guards: tuple[Expr, ...]) -> Iterator[_Use]:
        known = frozenset(part for guard in guards for part in conjuncts(guard) if self.is_of_thread(part))
        for stmt in body:
            for buffer, indices, _, writes, atomic in visit.own_accesses(stmt):
                is_flag = writes and isinstance(stmt, ir.Store) and isinstance(stmt.value, ir.Const)
                commutes = "atomic" if atomic else visit.operands(stmt)[-1] if is_flag else None
                if buffer.in_memory:
                    yield _Use(buffer, indices and tuple(map(self.spelled_out, indices)), writes, known, commutes)
            if isinstance(stmt, ir.If):
                yield from self.uses(stmt.then, (*guards, stmt.condition))
                yield from self.uses(stmt.otherwise, (*guards, negate(stmt.condition)))
            else:
                yield from itertools.chain.from_iterable(self.uses(inner, guards) for inner in visit.bodies(stmt))

    def is_of_thread(self, expr: Expr) -> bool:
        return expr.variables == {self.ctx.thread} and visit.is_pure(expr)

    def by_thread(self, expr: Expr) -> Any:
        return index_values(expr, {self.ctx.thread: np.arange(self.ctx.threads)})

    def meet(self, a: _Use, b: _Use, across_warps: bool) -> bool:
        if a.commutes is not None and a.commutes == b.commutes:
            return False
        pairs = ~np.eye(self.ctx.threads, dtype=bool)  # the thread of `a` down the rows, and that of `b` along them
        if across_warps or a.phase != b.phase:
            warps = np.arange(self.ctx.threads) // WARP
            pairs &= warps[:, None] != warps
        for guards, allowed in ((a.guards, pairs.T), (b.guards, pairs)):
            for guard in guards:
                allowed &= self.by_thread(guard)
        if a.buffer is b.buffer and a.indices is not None and b.indices is not None:
            if a.buffer.is_indirect and not a.indices[0].variables <= self.steady:  # its addresses may be any two
                return bool(pairs.any())
            for first, second in zip(a.indices, b.indices, strict=True):
                pairs &= self.may_be_equal(first, second)
        return bool(pairs.any())

    def may_be_equal(self, first: Expr, second: Expr) -> Any:
        """For each pair of threads, whether the first's index can equal the second's."""
        facts = self.ctx.facts
        gap: Any = np.zeros((1, 1), np.int64)
        common: dict[Expr, int] = {}
        terms: list[tuple[int, Range]] = []
        for form, shape in ((facts.linear(first), (-1, 1)), (facts.linear(second).times(-1), (1, -1))):
            gap = gap + form.constant
            for atom, factor in form.terms.items():
                if self.is_of_thread(atom):
                    gap = gap + factor * self.by_thread(atom).astype(np.int64).reshape(shape)
                elif visit.is_pure(atom) and atom.variables <= self.steady:
                    common[atom] = common.get(atom, 0) + factor
                else:
                    terms.append((factor, facts.bounds(atom)))
        terms += [(factor, facts.bounds(atom)) for atom, factor in common.items() if factor]
        terms.sort(key=lambda term: abs(term[0]))

        # However the terms are cut in two, the small ones must bring the gap to a multiple of the large ones.
        possible: Any = True
        for cut in range(len(terms) + 1):
            low, high = (sum(end(c * a, c * b) for c, (a, b) in terms[:cut]) for end in (min, max))
            period = math.gcd(*(factor for factor, _ in terms[cut:]))
            if max(-low, high, period) < 2**62:
                slack = -gap - low
                possible &= slack % period <= high - low if period else (slack >= 0) & (slack <= high - low)
        return possible
