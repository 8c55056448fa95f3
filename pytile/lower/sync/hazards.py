"""Whether two accesses, by different threads of a block, can meet at one address."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Layout
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Linear, Range
from pytile.lower.analysis.uniformity import differ
from pytile.lower.context import Context
from pytile.lower.sync.ownership import has_one_owner
from pytile.lower.sync.shared_alloc import share_bytes
from pytile.target import VECTOR_BYTES

_ALL_MEMORY = Buffer("memory", dtypes.uint8, (), "global")  # what a fence touches


class Owner(NamedTuple):
    """Who makes an access. Under equal keys, equal values of `vars` mean the same thread."""

    key: Hashable
    vars: tuple[Var, ...]


class Touch(NamedTuple):
    """An access to memory that no barrier has covered yet."""

    buffer: Buffer
    indices: tuple[Expr, ...] | None
    writes: bool
    owner: Owner | None
    commutes: str = ""  # the kind of an atomic update whose result nobody sees
    orders: bool = False  # an acquire or a release, which speaks for all global memory
    stale: bool = False  # it was made in an earlier iteration of some loop
    in_warp: bool = False  # a barrier of its own warp has covered it


class Hazards:
    def __init__(self, body: Body, ctx: Context) -> None:
        self.ctx = ctx
        stmts = visit.walk(body)
        self.in_loops = visit.definitions(stmt for stmt in stmts if isinstance(stmt, (ir.For, ir.Loop)))
        self.has_one_owner = functools.cache(lambda indices: has_one_owner(indices, self.in_loops, ctx))
        self.column = functools.cache(lambda width: ctx.facts.counter("column", width))
        self.by_hand = set() if ctx.options.barriers else _ordered_by_hand(ctx.kernel.body)
        written = visit.written(body)
        self.changing = {a.buffer for a in visit.accesses(body) if ctx.may_change(a.buffer, written)}
        self.changing |= ctx.offsets.keys()
        self.sources: dict[Buffer, list[Buffer]] = {}  # of each tile's asynchronous copies, if they may change
        for copy in (stmt for stmt in stmts if isinstance(stmt, ir.Parallel) and stmt.asynchronous):
            read = [a.buffer for a in visit.accesses(copy.body) if a.buffer.scope == "global"]
            for tile in visit.written(copy.body):
                self.sources.setdefault(tile, []).extend(tensor for tensor in read if tensor in self.changing)

    def touches(self, unit: Stmt, owner: Owner | None, inside: bool = True) -> Iterator[Touch]:
        """The accesses of a statement that `owner` runs, and of those `inside` it. Read-only tensors are left out."""
        readers = owner
        if isinstance(unit, ir.BLOCK_WIDE):
            owner = readers = None
        if isinstance(unit, ir.CpAsyncWait):  # a copy may read as late as this, whatever barriers came between
            yield from (Touch(read, None, False, None) for tile in unit.buffers for read in self.sources.get(tile, ()))
        if isinstance(unit, ir.Parallel):
            owner = Owner((unit.layout, unit.extents), unit.vars)
            readers = None if isinstance(unit.layout, Layout) and unit.layout.replicas > 1 else owner
        for stmt in visit.walk([unit]) if inside else [unit]:
            if Trait.FENCE in stmt.traits:
                yield Touch(_ALL_MEMORY, None, False, owner, orders=True)
            for access in visit.own_accesses(stmt):
                if not access.buffer.in_memory:
                    continue
                touch = Touch(access.buffer, access.indices, access.writes, owner if access.writes else readers)
                if access.atomic and isinstance(stmt, ir.Atomic):
                    commutes = stmt.kind if stmt.result is None and stmt.kind != "store" else ""
                    yield touch._replace(commutes=commutes, orders=stmt.order != "relaxed")
                elif access.buffer in self.changing:
                    by_rows = access.writes and owner is not None and Trait.MATRIX_ACCESS in stmt.traits
                    yield self._row(stmt, touch) if by_rows else touch

    def _row(self, stmatrix: Stmt, touch: Touch) -> Touch:
        """What a lane points at. Its warp writes it, so only other such rows have the same owner."""
        row, width = visit.operands(stmatrix)[0], VECTOR_BYTES * 8 // touch.buffer.dtype.bits
        if not isinstance(row, ir.Address) or touch.buffer.extents[-1] % width:
            return touch
        indices = (*row.indices[:-1], row.indices[-1] + self.column(width))
        return touch._replace(indices=indices, owner=Owner("row", (self.ctx.thread,)))

    def conflict(self, earlier: Touch, later: Touch) -> bool:
        same_owner = earlier.owner is not None and later.owner is not None and earlier.owner.key == later.owner.key
        if same_owner and earlier.owner and not earlier.owner.vars:
            return False
        if earlier.buffer is not later.buffer and (earlier.orders or later.orders):
            return True
        if not (earlier.writes or later.writes):
            return False
        if earlier.buffer is not later.buffer:
            return share_bytes(earlier.buffer, later.buffer, self.ctx)
        if earlier.buffer in self.by_hand or (earlier.commutes and earlier.commutes == later.commutes):
            return False
        if earlier.indices is None or later.indices is None:
            return True
        if earlier.buffer.is_indirect:  # its other indices tell elements apart only at one address
            first, second = (self.ctx.facts.linear(indices[0]) for indices in (earlier.indices, later.indices))
            if first.constant != second.constant or self._difference(first, second, earlier.stale):
                return True
        pairs = (
            list(zip(earlier.owner.vars, later.owner.vars, strict=True))
            if same_owner and earlier.owner and later.owner
            else []
        )
        undecided = {pair for pair in pairs if self.ctx.facts.bounds(pair[0])[1] > 0}
        for a, b in zip(earlier.indices, later.indices, strict=True):
            first, second = self.ctx.facts.linear(a), self.ctx.facts.linear(b)
            if not _can_be_zero(self._difference(first, second, earlier.stale), first.constant - second.constant):
                return False
            for x, y in list(undecided):
                if (step := first.terms.get(x)) and step == second.terms.get(y):
                    rest = self._difference(first.without(x), second.without(y), earlier.stale)
                    if _pins(abs(step), self.ctx.facts.bounds(x)[1], rest, first.constant - second.constant):
                        undecided.remove((x, y))
        is_repeated = earlier.stale and earlier.writes and later.writes and earlier.indices == later.indices
        if is_repeated and undecided == {(self.ctx.thread, self.ctx.thread)} and len(pairs) == 1:
            return not self.has_one_owner(later.indices)
        return not same_owner or bool(undecided)

    def _difference(self, first: Linear, second: Linear, stale: bool) -> list[tuple[int, Range]]:
        """The terms of first - second, as (coefficient, range). Only atoms with one value in both cancel."""
        common: dict[Expr, int] = {}
        terms = []
        for form, sign in ((first, 1), (second, -1)):
            for atom, coefficient in form.terms.items():
                names = atom.variables
                if atom.loaded or (stale and names & self.in_loops) or differ(self.ctx, names):
                    terms.append((sign * coefficient, self.ctx.facts.bounds(atom)))
                else:
                    common[atom] = common.get(atom, 0) + sign * coefficient
        return terms + [(c, self.ctx.facts.bounds(atom)) for atom, c in common.items() if c]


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
