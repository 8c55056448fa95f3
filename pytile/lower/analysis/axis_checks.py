"""The emulator's checks that each index of an on-chip buffer stays on its axis."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from pytile import ir
from pytile.ir import Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Facts, negate


def axis_checks(buffer: Buffer, indices: Sequence[Expr], made: Expr, facts: Facts) -> Iterator[Stmt]:
    """For an access that is `made` under some condition."""
    for axis, (index, extent) in enumerate(zip(indices, buffer.extents, strict=True)):
        low, high = facts.bounds(index)
        if low < 0 or high >= extent:
            inside = ir.all_of(ir.less(-1, index), ir.less(index, extent))
            what = f"an index is out of range for axis {axis} of '{buffer.name}', of shape {buffer.extents}"
            yield ir.Check(ir.op("or", negate(made), inside), f"out-of-range access: {what}")


def statement_checks(stmt: Stmt, is_checked: Callable[[Buffer], bool], facts: Facts) -> Iterator[Stmt]:
    """For the accesses that a statement makes itself, in the order in which it makes them."""

    def of_loads(expr: Expr, made: Expr) -> Iterator[Stmt]:
        if not any(map(is_checked, expr.loaded)):
            return
        below = visit.children(expr)
        conditions: list[Expr] = [ir.TRUE] * len(below)
        if isinstance(expr, ir.Op) and expr.name in ("select", "and", "or"):
            conditions[1:] = [negate(below[0])] if expr.name == "or" else [below[0], negate(below[0])]
        for child, condition in zip(below, conditions, strict=False):
            yield from of_loads(child, ir.all_of(made, condition))
        if isinstance(expr, ir.Load) and is_checked(expr.buffer):
            yield from axis_checks(expr.buffer, expr.indices, made, facts)

    for operand in visit.operands(stmt):
        yield from of_loads(operand, ir.TRUE)
    if isinstance(stmt, (ir.Store, ir.Atomic)) and is_checked(stmt.buffer):
        yield from axis_checks(stmt.buffer, stmt.indices, ir.TRUE, facts)
