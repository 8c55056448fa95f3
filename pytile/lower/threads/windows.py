"""Hold neighbouring elements of memory in registers while some statements work on them.

A **window** is such a run of elements. It is loaded before the statements and stored after them, in the widest
pieces that its alignment allows. `neighbours` says which statements to try.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Linear, conjuncts, fits, is_index, negate
from pytile.lower import build
from pytile.lower.analysis.address import in_bounds, vector_width
from pytile.lower.analysis.coalesce import atomic_width, floor_power_of_two
from pytile.lower.analysis.lanes import Mask, prefix_mask
from pytile.lower.analysis.tensors import is_readable
from pytile.lower.context import Context
from pytile.lower.threads import requests
from pytile.target import VECTOR_BYTES

_MAX_BYTES = 128  # of a window, which takes registers
_PERHAPS = Var("perhaps", ir.TRUE.dtype)  # the condition of a loop that may make no trip


class Use(NamedTuple):
    """An access to memory, the statement that makes it, and the conditions under which it does. A loop `repeats` it."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool
    stmt: Stmt
    conditions: tuple[Expr, ...]
    repeats: bool = False


def uses_of(stmt: Stmt, conditions: tuple[Expr, ...] = ()) -> Iterator[Use]:
    """In the order in which they are made."""
    if not any(access.buffer.in_memory for access in visit.accesses((stmt,))):
        return
    for operand in visit.operands(stmt):
        yield from _loads(operand, stmt, conditions)
    if isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.buffer.in_memory:
        yield Use(stmt.buffer, stmt.indices, True, stmt, conditions)
    elif isinstance(stmt, ir.If):
        always_stores = bool(stmt.otherwise and build.as_one_store((stmt,)))
        for side, test in (stmt.then, stmt.condition), (stmt.otherwise, negate(stmt.condition)):
            for use in (use for inner in side for use in uses_of(inner, (*conditions, *conjuncts(test)))):
                yield use._replace(conditions=conditions) if use.writes and always_stores else use
    else:
        runs = isinstance(stmt, ir.For) and ir.less(stmt.start, stmt.stop) == ir.TRUE and ir.static(stmt.step) == 1
        for inner in (inner for body in visit.bodies(stmt) for inner in body):
            for use in uses_of(inner, conditions if runs else (*conditions, _PERHAPS)):
                yield use._replace(repeats=True)


def _loads(expr: Expr, stmt: Stmt, conditions: tuple[Expr, ...]) -> Iterator[Use]:
    if not any(buffer.in_memory for buffer in expr.loaded):
        return
    below = visit.children(expr)
    tests: Sequence[Expr] = [ir.TRUE] * len(below)
    if isinstance(expr, ir.Op) and expr.name in ("select", "and", "or"):
        tests = [ir.TRUE, negate(below[0])] if expr.name == "or" else [ir.TRUE, below[0], negate(below[0])]
    for child, test in zip(below, tests, strict=False):
        yield from _loads(child, stmt, (*conditions, *conjuncts(test)))
    if isinstance(expr, ir.Load) and expr.buffer.in_memory:
        yield Use(expr.buffer, expr.indices, False, stmt, conditions)


class Line(NamedTuple):
    """Elements that differ only by a constant in their last index, which is otherwise the sum of `terms`."""

    buffer: Buffer
    leading: tuple[Expr, ...]
    terms: frozenset[tuple[Expr, int]]


class Member(NamedTuple):
    """A use of a line's element at `offset`, plus `step` for each lane of the loop around it."""

    use: Use
    offset: int
    step: int

    def offsets(self, lanes: int) -> list[int]:
        return [self.offset + self.step * lane for lane in range(lanes)]


class Scope(NamedTuple):
    """What the statements around some uses bind and write. `lane` counts the `lanes` trips of a loop that they are."""

    defined: set[Var]
    written: set[Buffer]
    lane: Var | None = None
    lanes: int = 1

    @staticmethod
    def of(stmts: Sequence[Stmt], lane: Var | None = None, lanes: int = 1) -> Scope:
        allocated = {stmt.buffer for stmt in visit.walk(stmts) if isinstance(stmt, ir.Allocate)}
        return Scope(visit.definitions(stmts), visit.written(stmts) | allocated, lane, lanes)

    def is_fixed(self, expr: Expr, ctx: Context) -> bool:
        """Whether an expression has its value before the statements too."""
        is_known = self.defined.isdisjoint(expr.variables) and expr.variables.isdisjoint((self.lane, _PERHAPS))
        return is_known and not any(ctx.may_change(buffer, self.written) for buffer in expr.loaded)


def place(use: Use, scope: Scope, ctx: Context) -> tuple[Line, Member] | None:
    if not use.indices or not is_index(use.indices[-1].dtype) or use.buffer in ctx.origins:
        return None
    form = ctx.facts.linear(use.indices[-1])
    terms = {atom: factor for atom, factor in form.terms.items() if atom is not scope.lane}
    leading = tuple(map(ctx.facts.simplify, use.indices[:-1]))
    if not all(scope.is_fixed(expr, ctx) for expr in (*leading, *terms)) or abs(form.constant) >> 30:
        return None
    step = form.terms.get(scope.lane, 0) if scope.lane else 0
    return Line(use.buffer, leading, frozenset(terms.items())), Member(use, form.constant, step)


class Window(NamedTuple):
    """What goes before and after the statements, and the register that stands for each element."""

    before: Body
    after: Body
    registers: dict[visit.Element, ir.Load]


def open_window(members: Sequence[Member], others: Sequence[Use], scope: Scope, ctx: Context) -> Window | None:
    """The window for some uses of one line, among `others`; None if it would be wrong, or no wider."""
    first = members[0].use
    buffer, loc = first.buffer, first.stmt.loc
    touched = {offset for each in members for offset in each.offsets(scope.lanes)}
    span = range(min(touched), max(touched) + 1)
    if not 1 < len(span) <= min(_MAX_BYTES // buffer.dtype.bytes, 2 * len(touched)):
        return None
    terms = {
        atom: factor for atom, factor in ctx.facts.linear(first.indices[-1]).terms.items() if atom is not scope.lane
    }
    start = (*map(ctx.facts.simplify, first.indices[:-1]), Linear(terms, span.start).build(first.indices[-1].dtype))

    guard = _common_guard([each.use for each in members], scope, ctx)
    certain = [each for each in members if len(set(each.use.conditions)) == len(guard)]
    read, stored = ([at for e in certain if e.use.writes == w for at in e.offsets(scope.lanes)] for w in (False, True))
    reads, writes = (any(each.use.writes == w for each in members) for w in (False, True))
    peeks = reads and len(set(read)) < len(span)
    if writes and (len(set(stored)) < len(span) or (reads and not _reads_first(members))):
        return None
    atomics = [each.use for each in members if each.use.writes and isinstance(each.use.stmt, ir.Atomic)]
    adds_once = len(atomics) == len(members) == len(certain) and len(stored) == len(span)
    if atomics and (not adds_once or any(use.repeats for use in atomics)):
        return None
    most = min((atomic_width(use.stmt, ctx) for use in atomics), default=VECTOR_BYTES // buffer.dtype.bytes)
    is_own = writes and buffer.scope == "global" and not buffer.is_indirect  # no other thread may touch what it writes
    may_peek = peeks and visit.is_pure(*start) and (is_own or is_readable(buffer, ctx))
    pieces = [*_pieces(buffer, start, len(span), most, ctx)]
    if len(pieces) == len(span) or (peeks and not may_peek):
        return None
    rivals = (use for use in others if (writes or use.writes) and ctx.may_alias(use.buffer, buffer))
    if not all(_lies_apart(use, buffer, start, len(span), scope, ctx) for use in rivals):
        return None

    held, lane = ir.on_chip(f"{buffer.name}_w", buffer.dtype, [len(span)], "local"), scope.lane or ir.ZERO
    loads = [stmt for piece in pieces for stmt in piece.load(held, peeks, loc)] if reads else []
    stores = [stmt for piece in pieces for stmt in piece.store(held, bool(atomics), loc)] if writes else []
    return Window(
        (ir.Allocate(held, loc=loc), *(build.when(ir.all_of(*guard), loads) if loads else ())),
        build.when(ir.all_of(*guard), stores) if stores else (),
        {(buffer, e.use.indices): ir.Load(held, (lane * e.step + (e.offset - span.start),)) for e in members},
    )


def _reads_first(members: Sequence[Member]) -> bool:
    """Whether no element is read after it is written. Past a tensor's edge, a register would keep what is dropped."""
    offsets, step = [each.offset for each in members], members[0].step
    if (step and max(offsets) - min(offsets) >= step) or any(each.use.repeats for each in members):
        return False
    return not any(a.use.writes and not b.use.writes and a.offset == b.offset for a, b in combinations(members, 2))


def _common_guard(uses: Sequence[Use], scope: Scope, ctx: Context) -> list[Expr]:
    """The conditions that all the uses have, and that can be tested before them."""
    guard: list[Expr] = []
    for position, condition in enumerate(dict.fromkeys(uses[0].conditions)):
        is_safe = visit.is_pure(condition) or position == len(guard)  # a load may rely on the tests before it
        if is_safe and scope.is_fixed(condition, ctx) and all(condition in use.conditions for use in uses):
            guard.append(condition)
    return guard


def _lies_apart(use: Use, buffer: Buffer, start: Sequence[Expr], length: int, scope: Scope, ctx: Context) -> bool:
    """Whether a use misses a window, and so would any window of its own."""
    if use.buffer is not buffer or not all(is_index(index.dtype) for index in (*use.indices, *start)):
        return False
    if any(ctx.may_change(each, scope.written) for each in visit.loaded(*use.indices)):
        return False
    gaps = [ctx.facts.linear(a).plus(ctx.facts.linear(b), -1) for a, b in zip(use.indices, start, strict=True)]
    *rows, (low, high) = spans = [ctx.facts.span(gap) for gap in gaps]
    same_row = all(row == (0, 0) for row in rows)
    is_dense = buffer.scope == "shared" or buffer.strides == ir.dense_strides(buffer.shape)
    if not (same_row or is_dense) or not all(fits(span, dtypes.int32) for span in spans):
        return False
    same_line = low == high and [*map(ctx.facts.simplify, use.indices[:-1])] == [*start[:-1]]  # its windows never meet
    margin = 0 if scope.lane or same_line else VECTOR_BYTES
    return high < -margin or low >= length + margin or any(above < 0 or below > 0 for below, above in rows)


class _Piece(NamedTuple):
    """The `width` elements of a window from `position` on, as `lane` counts them."""

    position: int
    width: int
    lane: Var
    element: ir.Load
    mask: Mask

    def each(self, stmt: Stmt) -> Body:
        if self.width == 1:
            return visit.substitute_in((stmt,), {self.lane: ir.ZERO})
        return (ir.For(self.lane, ir.ZERO, ir.const(self.width), ir.ONE, (stmt,), "vector"),)

    def load(self, held: Buffer, peeks: bool, loc: Loc | None) -> Body:
        if not peeks:
            return self.each(ir.Store(held, (self.lane + self.position,), self.element, loc=loc))
        start = tuple(visit.substitute(index, {self.lane: ir.ZERO}) for index in self.element.indices)
        pointers = ir.Address(held, (ir.const(self.position),), "write"), ir.Address(self.element.buffer, start)
        return requests.load(*pointers, self.width, self.mask, loc, peeks=True)

    def store(self, held: Buffer, adds: bool, loc: Loc | None) -> Body:
        target, value = (self.element.buffer, self.element.indices), ir.Load(held, (self.lane + self.position,))
        return self.each(ir.Atomic("add", *target, value, loc=loc) if adds else ir.Store(*target, value, loc=loc))


def _pieces(buffer: Buffer, start: Sequence[Expr], length: int, most: int, ctx: Context) -> Iterator[_Piece]:
    *leading, base = start
    position = 0
    while position < length:
        width = floor_power_of_two(min(most, length - position))
        while True:
            lane = ctx.facts.counter("v", max(width, 2))
            element = ir.Load(buffer, (*leading, ctx.facts.simplify(base + position + lane)))
            if width == 1:
                only = [visit.substitute(index, {lane: ir.ZERO}) for index in element.indices]
                mask: Mask | None = Mask(ir.all_of(*in_bounds(buffer, only, ctx)))
            elif (allowed := vector_width(buffer, element.indices, lane, ctx)) < width:
                width = max(allowed, 1)
                continue
            else:
                mask = prefix_mask(in_bounds(buffer, element.indices, ctx), lane, width, None, ctx.facts)
            if mask:
                break
            width //= 2
        yield _Piece(position, width, lane, element, mask)
        position += width


def in_registers(body: Sequence[Stmt], registers: dict[visit.Element, ir.Load]) -> Body:
    """The statements, with registers for those elements."""
    buffers = {buffer for buffer, _ in registers}

    def held(expr: Expr) -> Expr:
        if isinstance(expr, ir.Load) and (register := registers.get((expr.buffer, expr.indices))):
            return register
        return expr if buffers.isdisjoint(expr.loaded) else visit.map_children(expr, held)

    def statement(stmt: Stmt) -> Body:
        if isinstance(stmt, (ir.Store, ir.Atomic)) and (register := registers.get((stmt.buffer, stmt.indices))):
            assert stmt.value is not None
            return (ir.Store(register.buffer, register.indices, held(stmt.value), loc=stmt.loc),)
        return (visit.map_bodies(visit.map_operands(stmt, held), visit.rewrite, statement),)

    return visit.rewrite(body, statement)
