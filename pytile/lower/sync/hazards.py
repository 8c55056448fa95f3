"""Whether two accesses, by different threads of a block, can meet at one address; and if so, how near the threads are.

Linear forms settle the usual pairs, whatever their sizes. The rest go to a `trial`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Linear, Range
from pytile.lower.context import Context
from pytile.lower.sync.shared_alloc import share_bytes
from pytile.lower.sync.touches import Touch, Touches
from pytile.lower.sync.trial import Scope, tried_scope
from pytile.target import WARP


class Hazards:
    def __init__(self, body: Body, ctx: Context) -> None:
        self.ctx, self.body, self.touches = ctx, body, Touches(body, ctx)
        self.by_hand = set() if ctx.options.barriers else _ordered_by_hand(ctx.kernel.body)
        self.tried = functools.cache(lambda earlier, later: tried_scope(earlier, later, self.touches))

    def scope(self, earlier: Touch, later: Touch) -> Scope:
        """That of the barrier which must come between two accesses."""
        same_owner = earlier.owner is not None and later.owner is not None and earlier.owner.key == later.owner.key
        if same_owner and earlier.owner and not earlier.owner.vars:
            return Scope.THREAD
        if earlier.buffer is not later.buffer and (earlier.orders or later.orders):
            return Scope.BLOCK
        if not (earlier.writes or later.writes):
            return Scope.THREAD
        if earlier.buffer is not later.buffer:
            return Scope.BLOCK if share_bytes(earlier.buffer, later.buffer, self.ctx) else Scope.THREAD
        if earlier.buffer in self.by_hand or (earlier.commutes and earlier.commutes == later.commutes):
            return Scope.THREAD
        if earlier.indices is None or later.indices is None:
            is_of_threads = all(touch.owner for touch in (earlier, later))
            scope = Scope.WARP if is_of_threads and self.ctx.threads <= WARP else Scope.BLOCK
        elif earlier.buffer.is_indirect and not self._are_equal(earlier.indices[0], later.indices[0], earlier.stale):
            scope = Scope.BLOCK  # its other indices tell elements apart only at one address
        elif not self._may_meet(earlier, later, same_owner):
            return Scope.THREAD
        else:
            scope = self.tried(earlier._replace(in_warp=False, arrivals=frozenset()), later)
        if scope is Scope.WARP and earlier.buffer in self.ctx.async_tiles:  # whose fences need barriers
            return Scope.BLOCK
        return Scope.THREAD if scope is Scope.WARP and earlier.in_warp else scope

    @functools.cached_property
    def _by_tile(self) -> dict[Buffer, list[Touch]]:
        return self.touches.by_tile(_units(self.body))

    def tile_scope(self, tile: Buffer) -> Scope:
        """Who may meet, at any time, at the elements that cp.async brings to a tile."""
        if not self.ctx.options.barriers or self.ctx.kernel.has_returns or tile in self.ctx.foreign:
            return Scope.BLOCK
        widest = Scope.THREAD
        others = sorted(self._by_tile.get(tile, ()), key=lambda touch: (touch.by is not None, touch.writes))
        for other in map(self.touches.at_any_time, others):  # the likeliest to meet come first
            for write in self.touches.landing(tile):
                if (widest := max(widest, self.scope(write, other))) is Scope.BLOCK:
                    return widest
        return widest

    def _are_equal(self, a: Expr, b: Expr, stale: Stmt | None) -> bool:
        first, second = self.ctx.facts.linear(a), self.ctx.facts.linear(b)
        return first.constant == second.constant and not self._difference(first, second, stale)

    def _may_meet(self, earlier: Touch, later: Touch, same_owner: bool) -> bool:
        """Not if an index differs, nor if equal elements mean the same thread, or the same trip of a loop."""
        facts, stale = self.ctx.facts, earlier.stale
        owners = zip(earlier.owner.vars, later.owner.vars) if same_owner and earlier.owner and later.owner else ()
        undecided = {pair for pair in owners if facts.bounds(pair[0])[1] > 0}
        trips = [(counter, counter)] if (counter := self.touches.counter(stale)) else []
        for a, b in zip(earlier.indices or (), later.indices or (), strict=True):
            first, second = facts.linear(a), facts.linear(b)
            if not _can_be_zero(self._difference(first, second, stale), first.constant - second.constant):
                return False
            if first != second and stale is None and self._are_other_stages(a, b):
                return False
            for x, y in [*undecided, *trips]:
                if (step := first.terms.get(x)) and step == second.terms.get(y):
                    rest, (low, high) = self._difference(first.without(x), second.without(y), stale), facts.bounds(x)
                    if _pins(abs(step), high - low, rest, first.constant - second.constant):
                        if x is counter:
                            return False
                        undecided.remove((x, y))
        return not same_owner or bool(undecided)

    def _are_other_stages(self, a: Expr, b: Expr) -> bool:
        """Whether two indices differ at each step of a cycle, as `k % 2` and `(k + 1) % 2` do."""
        if not (cycle := self.touches.cycle(a, b)):
            return False
        var, length = cycle
        for step in range(length):
            value = {var: self.touches.rounds(var, length) * length + step}
            first, second = (self.ctx.facts.linear(visit.substitute(index, value)) for index in (a, b))
            if _can_be_zero(self._difference(first, second, None), first.constant - second.constant):
                return False
        return True

    def _difference(self, first: Linear, second: Linear, stale: Stmt | None) -> list[tuple[int, Range]]:
        """The terms of first - second, as (coefficient, range). Only atoms with one value in both cancel."""
        common: dict[Expr, int] = {}
        terms = []
        for form, sign in ((first, 1), (second, -1)):
            for atom, coefficient in form.terms.items():
                if self.touches.is_steady(atom, stale):
                    common[atom] = common.get(atom, 0) + sign * coefficient
                else:
                    terms.append((sign * coefficient, self.ctx.facts.bounds(atom)))
        return terms + [(c, self.ctx.facts.bounds(atom)) for atom, c in common.items() if c]


def _units(body: Body) -> Iterator[Stmt]:
    """The statements, with those that hold tile operations taken apart."""
    for stmt in body:
        if isinstance(stmt, ir.BLOCK_WIDE) or not visit.contains([stmt], ir.BLOCK_WIDE):
            yield stmt
        else:
            yield visit.map_bodies(stmt, lambda _: ())
            yield from (unit for inner in visit.bodies(stmt) for unit in _units(inner))


def _ordered_by_hand(body: Body) -> set[Buffer]:
    """The buffers that a program with its own barriers can look after.

    It cannot know of scratch, or of tiles that share bytes, nor put a barrier inside one operation.
    """
    own = {access.buffer for access in visit.accesses(body) if access.buffer.in_memory and not access.buffer.scratch}
    for stmt in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.BLOCK_WIDE)):
        used = {access.buffer for access in visit.accesses([stmt])}
        moves_within = isinstance(stmt, (ir.Copy, ir.Scan, ir.Reduce)) and len(used) == 1 and stmt.src != stmt.dst
        own -= used if moves_within or any(buffer.scratch for buffer in used) else set()
    return own


def _total(terms: list[tuple[int, Range]]) -> Range:
    return sum(min(c * a, c * b) for c, (a, b) in terms), sum(max(c * a, c * b) for c, (a, b) in terms)


def _can_be_zero(terms: list[tuple[int, Range]], constant: int) -> bool:
    low, high = _total(terms)
    return low <= -constant <= high and constant % (math.gcd(*(c for c, _ in terms)) or 1) == 0


def _pins(step: int, reach: int, terms: list[tuple[int, Range]], constant: int) -> bool:
    """Whether step x d + terms + constant = 0, with |d| <= reach, forces d = 0: d is a digit of its own."""
    low, high = _total([term for term in terms if abs(term[0]) < step])
    period = math.gcd(*(c for c, _ in terms if abs(c) >= step))
    if period:
        constant = (constant + period // 2) % period - period // 2
    slack = max(abs(low + constant), abs(high + constant))
    return slack < step and (not period or period > step * reach + slack)
