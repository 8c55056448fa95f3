"""Finish each reducing loop: slots combine in the loop itself, then lanes, then warps through shared memory.

                                     part[:] = identity                    (every register)
    for i, j in Parallel(m, n),      for i, j in Parallel(m, n): ...
      reducing into part: ...  ->    part[:] = reduce_lanes(part[:])
                                     warps[i, w] = part[i]                 (if warps share a row)
                                     part[i] = warps[i, 0] + warps[i, 1] + ...

Lanes combine by a butterfly of shuffles for each value, by redux.sync, or by a reduce-scatter of all the values,
whichever takes the fewest instructions. The order is fixed, and every replica of the result ends with the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import reduce

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Digit, Layout, split
from pytile.core.operators import IDENTITIES
from pytile.errors import Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.layouts.ownership import link
from pytile.lower.layouts.warp_results import with_fewer_barriers
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

_FEW_WARPS = 12  # whose results a thread reads and combines in fewer instructions than a round of shuffles takes
_SHUFFLE, _REDUX, _FLOAT_REDUX = 2, 4, 10  # costs, in arithmetic instructions
_MOST_SCATTERED = 64  # values of one thread


@lowering_pass(requires="own_elements", provides="reductions", per_role=True)
def finish_reductions(body: Body, ctx: Context) -> Body:
    """A part starts where it is allocated, and is finished before the first other loop or shuffle that reads it."""
    loops = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel)]
    unfinished = {part: (loop, op) for loop in loops for part, op in loop.reductions}
    publishing: set[Stmt] = set()

    def finish(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in unfinished:
            return stmt, _start(stmt.buffer, unfinished[stmt.buffer][1], stmt.loc, ctx)
        if not isinstance(stmt, (ir.Parallel, ir.ThreadCode)):
            return None
        read = dict.fromkeys(ctx.origins.get(access.buffer, access.buffer) for access in visit.accesses(stmt.body))
        due = [part for part in read if part in unfinished and unfinished[part][0] is not stmt]
        before = [each for part in due for each in _Reduction(part, *unfinished.pop(part), ctx).finish(publishing)]
        return *before, replace(stmt, reductions=()) if isinstance(stmt, ir.Parallel) and stmt.reductions else stmt

    body = visit.rewrite(body, finish) if unfinished else body
    return with_fewer_barriers(body, publishing, ctx) if publishing else body


def _start(part: Buffer, op: str, loc: Loc | None, ctx: Context) -> Stmt:
    registers, identity = ctx.flat(part), ir.const(IDENTITIES[op](part.dtype), part.dtype)
    fill = build.repeat(ctx, "slot", registers.size, lambda slot: [ir.Store(registers, (slot,), identity)])
    return ir.ThreadCode(fill, loc=loc)


class _Reduction:
    """The threads that share a row differ in `lane_bits`, and lie in so many `warps`."""

    def __init__(self, part: Buffer, loop: ir.Parallel, op: str, ctx: Context) -> None:
        assert isinstance(loop.layout, Layout)
        self.part, self.op, self.loc, self.run, self.ctx = part, op, loop.loc, loop.layout, ctx
        self.registers, self.held = ctx.flat(part), ctx.layouts[part]
        kept = next(found for a in visit.accesses(loop.body) if a.buffer is part and (found := link(a, loop))).axes

        # The thread digits as the warps' results see them: a new last axis numbers the warps of a row.
        # In `dealt`, the lanes of a row take one of those results each.
        lane_bits, warps, place, last = 0, 1, 1, len(part.shape)
        digits: list[Digit] = []
        dealt: list[Digit] = []
        for digit in loop.layout.threads:
            if digit.axis is None or digit.axis in kept:
                digits.append(digit if digit.axis is None else digit._replace(axis=kept[digit.axis]))
                dealt.append(digits[-1])
            else:
                lanes = max(1, min(digit.extent, WARP // place))
                dealt += [Digit(lanes, last, 1 << lane_bits.bit_count()), Digit(digit.extent // lanes, None)]
                lane_bits |= (lanes - 1) * place
                digits += [Digit(lanes, None), Digit(digit.extent // lanes, last, warps)]
                warps *= digit.extent // lanes
            place *= digit.extent
        self.lane_bits, self.warps = lane_bits, warps
        self.scratch = ir.on_chip(f"{part.name}_warps", part.dtype, (*part.extents, warps), "shared")
        self.by_warps, self.dealt = (Layout.of(self.scratch.extents, each, self.held.slots) for each in (digits, dealt))
        is_word = part.dtype in (dtypes.int32, dtypes.uint32) and op != "mul"
        is_float_extremum = part.dtype is dtypes.float32 and op.startswith(("max", "min"))
        may_redux = ctx.target.has_redux and ctx.options.reduce_scatter
        self.has_redux = may_redux and lane_bits == WARP - 1 and (is_word or is_float_extremum)
        self.halvings = self.best_halvings() if ctx.options.reduce_scatter else 0

    def best_halvings(self) -> int:
        """How often a reduce-scatter halves a lane's values; 0 unless that pays for its longer chain."""
        count, levels = self.held.slot_count, self.lane_bits.bit_count()
        halvings = min((count & -count).bit_length() - 1, levels) if count <= _MOST_SCATTERED else 0
        left, step = count >> halvings, _SHUFFLE + 1
        scattered = (count - left) * (step + 2) + left * (levels - halvings) * step
        scattered += count * _SHUFFLE * (self.warps == 1)
        each = (_FLOAT_REDUX if self.part.dtype.is_float else _REDUX) if self.has_redux else levels * step
        return halvings if 4 * scattered <= 3 * count * each else 0

    def finish(self, publishing: set[Stmt]) -> Iterator[Stmt]:
        """The statement that writes the warps' results is added to `publishing`."""
        lanes = 1 << self.lane_bits.bit_count()
        way = "reduce-scatter" if self.halvings else "redux.sync" if self.has_redux else "shuffle"
        self.ctx.remark("reduce", self.loc, f"reduces over {lanes} lanes by {way}, and over {self.warps} warps")
        if self.lane_bits:
            yield self.scattering("reduce_scatter", self.combiner) if self.halvings else self.across_lanes()
        if self.warps == 1:
            yield from [self.scattering("all_gather")] if self.halvings else []
            return
        yield ir.Allocate(self.scratch, loc=self.loc)
        publishing.add(publish := self.publish())
        yield publish
        if self.halvings > 1 and self.warps > 2:
            yield self.in_share(lambda slot, at: [ir.Store(self.registers, (slot,), self.total(at[:-1]))])
            yield self.scattering("all_gather")
        elif _FEW_WARPS < self.warps <= lanes:
            yield _start(self.part, self.op, self.loc, self.ctx)
            yield self.loop(self.dealt, lambda at: ir.Store(self.part, at[:-1], ir.Load(self.scratch, at)))
            yield self.across_lanes()
        else:
            yield self.loop(self.held, lambda at: ir.Store(self.part, at, self.total(at)))

    @property
    def combiner(self) -> Expr:
        return ir.Combiner(self.op, self.part.dtype)

    def loop(self, layout: Layout, body: Callable[[tuple[Expr, ...]], Stmt]) -> Stmt:
        return build.parallel(self.ctx, layout.shape, lambda at: [body(at)], self.loc, layout)

    def across_lanes(self) -> Stmt:
        def combine(slot: Expr) -> Body:
            value, reduced = ir.Load(self.registers, (slot,)), Var("reduced", self.part.dtype)
            if self.has_redux:
                call = ir.Call(f"redux_{self.op}", (value,), reduced, (reduced.dtype,))
            else:
                call = ir.Call("reduce_lanes", (value, self.combiner), reduced, (self.lane_bits, reduced.dtype))
            return call, ir.Store(self.registers, (slot,), reduced)

        return ir.ThreadCode(build.repeat(self.ctx, "slot", self.held.slot_count, combine), loc=self.loc)

    def scattering(self, name: str, *more: Expr) -> Stmt:
        template = self.lane_bits, self.halvings, self.held.slot_count, self.part.dtype
        call = ir.Call(name, (ir.Address(self.registers, (ir.ZERO,), "update"), *more), template=template)
        return ir.ThreadCode((call,), loc=self.loc)

    @property
    def lane_digits(self) -> list[Expr]:
        """The bits in which the lanes of a row differ, the lowest first."""
        return [self.ctx.thread // (1 << bit) % 2 for bit in range(5) if self.lane_bits >> bit & 1]

    def in_share(self, body: Callable[[Expr, tuple[Expr, ...]], Iterable[Stmt]], *tests: Expr) -> Stmt:
        """`body(slot, element of the scratch)`, for each value that the reduce-scatter has left a thread."""
        facts, extents = self.ctx.facts, [digit.extent for digit in self.held.slots]

        def each(slot: Expr) -> Body:
            number = reduce(lambda high, bit: high * 2 + bit, reversed(self.lane_digits[: self.halvings]), slot)
            at = [ir.as_index(c) for c in self.by_warps.coordinates(self.ctx.thread, split(number, extents))]
            exists = facts.simplify(ir.all_of(*tests, *map(ir.less, at, self.scratch.extents)))
            return build.when(exists, body(slot, tuple(map(facts.simplify, at))))

        return ir.ThreadCode(build.repeat(self.ctx, "slot", self.held.slot_count >> self.halvings, each), loc=self.loc)

    def publish(self) -> Stmt:
        if not self.halvings:
            return self.loop(self.by_warps, lambda at: ir.Store(self.scratch, at, ir.Load(self.part, at[:-1])))
        digits = zip(self.run.threads, self.run.thread_digits(self.ctx.thread), strict=True)
        copies = [*(value for digit, value in digits if digit.axis is None), *self.lane_digits[self.halvings :]]
        is_first = (ir.equal(value, 0) for value in copies)
        return self.in_share(lambda slot, at: [ir.Store(self.scratch, at, ir.Load(self.registers, (slot,)))], *is_first)

    def total(self, at: tuple[Expr, ...]) -> Expr:
        values: list[Expr] = [ir.Load(self.scratch, (*at, ir.const(warp))) for warp in range(self.warps)]
        return reduce(lambda a, b: ir.op(self.op, a, b), values)
