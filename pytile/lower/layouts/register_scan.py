"""Scan a fragment where it lies, if each of its lines is within one warp.

Scan(add, f, f, axis=1)   ->   for each line, and each run of neighbouring elements that a thread has of it:
                                   scan the run; scan the runs' totals over the lanes, by shuffles
                                   add what came before, in the lanes and in the earlier runs
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Layout, joined, split
from pytile.core.operators import IDENTITIES
from pytile.ir import Body, Expr, Region, Stmt, Var
from pytile.lower import build
from pytile.lower.context import Context
from pytile.target import WARP


class Lines(NamedTuple):
    """A line is `runs` stretches, in each of which `lanes` lanes, `place` apart, have `width` elements each."""

    width: int
    lanes: int
    place: int
    runs: int
    owned: int  # the lines of which a thread has parts

    @property
    def shuffles(self) -> int:
        each = self.lanes.bit_length() - 1 + (self.width > 1)
        return self.owned * (self.runs * (each + 1) - 1) if self.lanes > 1 else 0


def is_in_place(stmt: Stmt) -> bool:
    """Whether a statement scans a whole fragment into itself."""
    if not isinstance(stmt, ir.Scan) or stmt.src.buffer.scope != "fragment":
        return False
    return stmt.src == stmt.dst == Region.whole(stmt.src.buffer)


def lines_of(held: Layout, axis: int) -> Lines | None:
    """None unless the threads that share a line are one digit of the lane."""
    found = [position for position, digit in enumerate(held.threads) if digit.axis == axis]
    lanes, _, stride = held.threads[found[0]] if found else (1, None, held.coverage(axis))
    place = math.prod(digit.extent for digit in held.threads[: found[0]]) if found else 1
    if len(found) > 1 or WARP % (place * lanes) or held.slot_count > build.MAX_UNROLLED_SLOTS:
        return None
    own = math.prod(digit.extent for digit in held.slots if digit.axis == axis)
    return Lines(stride, lanes, place, own // stride, held.slot_count // own)


def scan_in_registers(scan: ir.Scan, ctx: Context) -> Body:
    fragment, loc = scan.src.buffer, scan.loc
    held, registers, dtype = (
        ctx.layouts[fragment],
        ctx.flat(fragment),
        dtypes.accumulator(fragment.dtype, fragment.dtype),
    )
    lines = lines_of(held, scan.axis)
    assert lines
    width, lanes, place, runs, _ = lines
    identity = ir.const(IDENTITIES[scan.op](dtype), dtype)
    values, carry = ir.on_chip("values", dtype, [width], "local"), ir.on_chip("carry", dtype, [], "local")
    extents, digit = [each.extent for each in held.slots], ctx.thread // place % lanes
    rank = lanes - 1 - digit if scan.reverse else digit
    # The slot digits as they count a thread's elements of a line, and then its lines.
    positions = sorted(range(len(extents)), key=lambda p: (held.slots[p].axis != scan.axis, held.slots[p].stride))

    def element(line: Expr, run: Expr, v: Expr) -> tuple[Expr, Expr]:
        """Its slot, and whether it exists."""
        number = line * (runs * width) + (runs * width - 1 - (run * width + v) if scan.reverse else run * width + v)
        found = dict(zip(positions, split(number, [extents[p] for p in positions]), strict=True))
        digits = [found[position] for position in range(len(extents))]
        exists = ir.all_of(*map(ir.less, held.coordinates(ctx.thread, digits), held.shape))
        return ir.as_index(joined(digits[::-1], extents[::-1])), ctx.facts.simplify(exists)

    def shuffle(name: str, value: Expr, operand: Expr) -> tuple[Var, Stmt]:
        other = Var("other", dtype)
        return other, ir.Call(name, (ir.const(-1, dtypes.uint32), value, operand, ir.const(place * lanes)), other)

    def stretch(line: Expr, run: Expr) -> Iterator[Stmt]:
        def read(v: Expr) -> Body:
            slot, exists = element(line, run, v)
            return (
                ir.Store(values, (v,), ir.op("select", exists, ir.cast(ir.Load(registers, (slot,)), dtype), identity)),
            )

        def step(v: Expr) -> Body:
            return (ir.Store(values, (v + 1,), ir.op(scan.op, ir.Load(values, (v,)), ir.Load(values, (v + 1,)))),)

        yield from (*build.repeat(ctx, "v", width, read), *build.repeat(ctx, "v", width - 1, step))
        yield ir.Let(through := Var("through", dtype), ir.Load(values, (ir.const(width - 1),)))
        from_earlier = "shuffle_down" if scan.reverse else "shuffle_up"
        for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
            other, call = shuffle(from_earlier, through, ir.const(distance * place))
            value = ir.op("select", ir.less(rank, distance), through, ir.op(scan.op, other, through))
            yield from (call, ir.Let(through := Var("through", dtype), value))
        before: Expr = ir.Load(carry, ())
        if width == 1:
            yield ir.Store(values, (ir.ZERO,), through)
        elif lanes > 1:
            other, call = shuffle(from_earlier, through, ir.const(place))
            value = ir.op("select", ir.equal(rank, 0), before, ir.op(scan.op, before, other))
            yield from (call, ir.Let(before := Var("before", dtype), value))

        def write(v: Expr) -> Body:
            value = ir.cast(ir.op(scan.op, before, ir.Load(values, (v,))), fragment.dtype)
            slot, exists = element(line, run, v)
            return build.when(exists, [ir.Store(registers, (slot,), value)])

        yield from build.repeat(ctx, "v", width, write)
        if runs > 1:
            total, call = shuffle("shuffle", through, ctx.thread % place + (0 if scan.reverse else (lanes - 1) * place))
            onward = ir.Store(carry, (), ir.op(scan.op, ir.Load(carry, ()), total))
            yield ir.If(ir.less(run, runs - 1), (call, onward))

    def line(number: Expr) -> Body:
        return ir.Store(carry, (), identity), *build.repeat(ctx, "run", runs, lambda run: stretch(number, run))

    ctx.remark("scan", loc, f"scans in registers, with sub-warps of {lanes} lanes, {width} elements a lane")
    code = ir.ThreadCode(build.repeat(ctx, "line", lines.owned, line), loc=loc)
    return ir.Allocate(values, loc=loc), ir.Allocate(carry, loc=loc), code
