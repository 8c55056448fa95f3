"""One wide access for the lanes of a vector loop: how wide it can be, which lanes take part, and its calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis import unaligned
from pytile.lower.analysis.address import in_bounds, step_along, vector_width
from pytile.lower.analysis.lanes import Mask, prefix_mask
from pytile.lower.analysis.tensors import is_readable
from pytile.lower.context import Context
from pytile.lower.threads import requests
from pytile.lower.threads.flatten import address, element_checks

Self = TypeVar("Self", bound="Lanes")
_Piece = Callable[[Expr, visit.Element, Mask], Body]


class Read(NamedTuple):
    """A wide load. It `peeks` if it loads lanes that the program may not; it is `shifted` if it is not aligned."""

    width: int
    mask: Mask
    peeks: bool = False
    shifted: bool = False
    fill: Expr | None = None  # for the lanes outside the mask, if not zero


def with_bound_limits(stmt: Stmt) -> Body:
    """A loop's bounds hold no `Load`: where a binding that became an array left one, read it first."""
    stmt = visit.map_bodies(stmt, visit.rewrite, with_bound_limits)
    if not isinstance(stmt, ir.For):
        return (stmt,)
    held = {bound: Var("limit", bound.dtype) for bound in visit.operands(stmt) if not visit.is_pure(bound)}
    lets = [ir.Let(var, bound, loc=stmt.loc) for bound, var in held.items()]
    return (*lets, visit.map_operands(stmt, lambda bound: held.get(bound, bound)))


class Lanes:
    """Those of a vector loop. It has `improved` once something is done for them all at once."""

    def __init__(self, loop: ir.For, ctx: Context) -> None:
        self.ctx, self.facts = ctx, ctx.facts
        self.lane, self.lanes = loop.var, ir.static(loop.stop) or 1
        self.improved = False
        self._body, self._evicts = loop.body, loop.eviction == "evict_first"

    @cached_property
    def divides(self) -> bool:
        nodes = () if self.ctx.options.fast_math else visit.nodes(*visit.expressions(self._body))
        return any(type(node) is ir.Op and node.name == "div" for node in nodes)

    def streams(self, buffer: Buffer, is_read: bool) -> tuple[bool, ...]:
        """The last template argument of an access whose lines the caches are to drop first; or else none."""
        if not self._evicts or buffer.scope != "global" or buffer in self.ctx.common_tensors:
            return ()
        return (True,) if not is_read or is_readable(buffer, self.ctx) else ()

    def moves(self, *exprs: Expr) -> bool:
        return self.lane in visit.variables(*exprs)

    def at(self, exprs: Sequence[Expr], lane: Expr | int) -> tuple[Expr, ...]:
        return tuple(visit.substitute(expr, {self.lane: ir.as_index(lane)}) for expr in exprs)

    def each(self, stmt: Stmt, count: Expr | None) -> Stmt:
        active = build.when(ir.TRUE if count is None else ir.less(self.lane, count), with_bound_limits(stmt))
        return ir.For(self.lane, ir.ZERO, ir.const(self.lanes), ir.ONE, active, "unrolled", loc=stmt.loc)

    def array(self, name: str, dtype: dtypes.DType) -> Buffer:
        return ir.on_chip(name, dtype, [self.lanes], "local")

    def gathered(self, name: str, value: Expr, count: Expr | None, loc: Loc | None, ahead: list[Stmt]) -> Buffer:
        """An array of each lane's value, and 0 beyond `count`, which statements added to `ahead` fill."""
        values = self.array(name, value.dtype)
        ahead.append(ir.Allocate(values, zeroed=count is not None, loc=loc))
        ahead.append(self.each(ir.Store(values, (self.lane,), value, loc=loc), count))
        return values

    def mask(self, conditions: Iterable[Expr], count: Expr | None) -> Mask | None:
        return prefix_mask(conditions, self.lane, self.lanes, count, self.facts)

    def for_some_lane(self, conditions: Iterable[Expr]) -> list[Expr]:
        """Conditions that make a mask, and hold in every lane in which these do."""
        wider = []
        for part in conditions:
            if self.mask([part], None):
                wider.append(part)
            elif self.is_monotonic(part):
                wider.append(ir.op("or", *self.at([part], 0), *self.at([part], self.lanes - 1)))
        return wider

    def is_monotonic(self, test: Expr) -> bool:
        gap = self.facts.gap(test) if isinstance(test, ir.Op) and test.name in ("lt", "le") else None
        return gap is not None and step_along(gap, self.lane) is not None and visit.is_pure(test)

    def plan(
        self, buffer: Buffer, indices: Sequence[Expr], when: Sequence[Expr], count: Expr | None
    ) -> tuple[int, Mask]:
        """The width and the lanes of a vector access; width 0 if the lanes must go one by one."""
        most = min(self.lanes, swizzle.unit) if (swizzle := self.ctx.swizzles.get(buffer)) else self.lanes
        if buffer.in_memory and (width := min(most, vector_width(buffer, indices, self.lane, self.ctx))):
            if mask := self.mask([*when, *in_bounds(buffer, indices, self.ctx)], count):
                return width, mask
        return 0, Mask()

    def plan_read(self, element: ir.Load, when: Sequence[Expr], count: Expr | None) -> Read | None:
        buffer, indices = element.buffer, element.indices
        width, mask = self.plan(buffer, indices, when, count)
        is_narrow = width * buffer.dtype.bytes < 4
        if is_narrow and (wider := unaligned.width(buffer, indices, self.lane, self.lanes, self.ctx)):
            if some := self.mask_within_row(element, when, count):
                return Read(wider, some, shifted=True)
        return Read(width, mask) if width > 1 else None

    def mask_within_row(self, element: ir.Load, when: Sequence[Expr], count: Expr | None) -> Mask | None:
        """That of a shifted load, which itself skips the lanes before the row's start."""
        start = self.facts.simplify(ir.index_op("le", 0, element.indices[-1]))
        bounds = [each for each in in_bounds(element.buffer, element.indices, self.ctx) if each != start]
        if mask := self.mask([*when, *bounds], count):
            return mask
        (first,) = self.at(element.indices[-1:], 0)  # which may be so large that a later lane's index wraps
        room = element.buffer.shape[-1] - ir.index_op("max", first, -self.lanes)
        room = ir.index_op("max", ir.index_op("min", room, self.lanes if count is None else count), 0)
        return self.mask([*when, *(each for each in bounds if not self.moves(each))], ir.cast(room, dtypes.int32))

    def report_narrow(self, buffer: Buffer, indices: Sequence[Expr], loc: Loc | None) -> None:
        """Say why the lanes go one by one, if they are neighbours in a tensor."""
        if (
            buffer.scope != "global"
            or self.lanes < 4
            or not self.ctx.options.vectorize
            or not self.moves(*indices[-1:])
        ):
            return
        if width := vector_width(buffer, indices, self.lane, self.ctx):
            why = "a condition or the tensor's edge may cut them anywhere; use one that keeps the first few, or none"
            if width == 1:
                why = "their start is not known to be aligned; write it as a multiple, such as `first // 8 * 8`"
            text = f"a thread's {self.lanes} neighbours in `{buffer.name}` take an instruction each: {why}"
            self.ctx.remark("access-narrow", loc, text)

    def in_pieces(self, element: visit.Element, width: int, mask: Mask, piece: _Piece) -> Body:
        """`piece` for the first lane and the address of each run of `width` lanes, and its own mask."""
        self.improved = True

        def numbered(number: Expr) -> Body:
            start = number * width
            place = address(element[0], self.at(element[1], start), self.ctx)
            return piece(start, place, mask._replace(first=None if mask.first is None else mask.first - start))

        return build.repeat(self.ctx, "piece", self.lanes // width, numbered)

    def write(self, name: str, element: visit.Element, registers: Buffer, width: int, mask: Mask) -> Body:
        template = width, *(self.streams(element[0], False) if name == "store" else ())

        def piece(start: Expr, place: visit.Element, own: Mask) -> Body:
            pointers = ir.Address(*place, "write" if name == "store" else "update"), ir.Address(registers, (start,))
            if own.first is None:
                return (ir.Call(name, pointers, template=template),)
            return (ir.Call(f"{name}_first", (*pointers, own.first), template=template),)

        return build.when(
            mask.enabled, (*self.checks(element, mask.first), *self.in_pieces(element, width, mask, piece))
        )

    def read(self, element: ir.Load, plan: Read, loc: Loc | None, stmts: list[Stmt]) -> Buffer:
        """Add a wide load to the statements, and give its registers."""
        width, mask, peeks, shifted, fill = plan
        at, values = (element.buffer, element.indices), self.array(f"{element.buffer.name}_v", element.dtype)
        is_plain = not (peeks or shifted or fill) and mask.first is None
        is_plain = is_plain and (mask.enabled == ir.TRUE or element.dtype.bytes >= 4)
        is_plain = is_plain and not (self.divides and is_readable(element.buffer, self.ctx))  # a request can go first
        streams = self.streams(element.buffer, True)

        def piece(start: Expr, place: visit.Element, own: Mask) -> Body:
            pointers = ir.Address(values, (start,), "write"), ir.Address(*place)
            if is_plain:
                return (ir.Call("load", pointers, template=(width, *streams)),)
            first = self.at(element.indices, start)
            shift = unaligned.shift(element.buffer, first, width, self.ctx) if shifted else None
            return requests.load(*pointers, width, own, loc, peeks, fill, shift, () if shifted else streams)

        checks, pieces = [*self.checks(at, mask.first)], self.in_pieces(at, width, mask, piece)
        stmts.append(ir.Allocate(values, zeroed=is_plain and mask.enabled != ir.TRUE, loc=loc))
        if is_plain:
            stmts += build.when(mask.enabled, (*checks, *pieces))
        else:
            stmts += (*(build.when(mask.enabled, checks) if checks else ()), *pieces)
        return values

    def checks(self, element: visit.Element, count: Expr | None) -> Iterator[Stmt]:
        """Those of a vector access's first lane and its last."""
        buffer, indices = element
        some, last = (ir.TRUE, self.lanes - 1) if count is None else (ir.less(0, count), count - 1)
        if next(element_checks(buffer, indices, some, self.ctx), None):
            for lane in (0, last):
                yield from element_checks(buffer, self.at(indices, lane), some, self.ctx)

    def by_bytes(self: Self, indices: Sequence[Expr], which: Expr) -> tuple[Self, tuple[Expr, ...]] | None:
        """If each pair of lanes has the two halves of one byte: a loop over those bytes, and their indices in it."""
        pairs = self.in_pairs()
        low, high = ([*map(self.facts.simplify, self.at([*indices, which], pairs.lane * 2 + half))] for half in (0, 1))
        if self.lanes % 2 or low[:-1] != high[:-1] or (ir.static(low[-1]), ir.static(high[-1])) != (0, 1):
            return None
        if not self.moves(*indices) or not visit.is_pure(*indices):
            return None
        return pairs, tuple(low[:-1])

    def in_pairs(self: Self) -> Self:
        pair = self.facts.counter("pair", max(self.lanes // 2, 2))
        return type(self)(ir.For(pair, ir.ZERO, ir.const(self.lanes // 2), ir.ONE, (), "vector"), self.ctx)
