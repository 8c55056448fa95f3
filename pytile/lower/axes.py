"""Note where an on-chip index may leave its axis, before the buffer is flattened and the axes are lost.

    y[0] = tile[0, j]       ->       check 0 <= j < 4
                                     y[0] = tile[0, j]

Only the emulator's text has the checks. Nothing that decides the GPU's code comes after them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pytile import ir, visit
from pytile.arith import negate
from pytile.ir import Buffer, Expr, Stmt
from pytile.lower.context import Context


def has_axes(buffer: Buffer, ctx: Context) -> bool:
    """Whether an index can leave its axis and stay within the flat array, whose ends the emulator knows."""
    return buffer.scope != "global" and buffer not in ctx.origins and (len(buffer.shape) > 1 or buffer in ctx.swizzles)


def element_checks(buffer: Buffer, indices: Sequence[Expr], made: Expr, ctx: Context) -> Iterator[Stmt]:
    """For an access that is `made` under some condition."""
    if not has_axes(buffer, ctx):
        return
    for axis, (index, extent) in enumerate(zip(indices, buffer.extents, strict=True)):
        low, high = ctx.facts.bounds(index)
        if low < 0 or high >= extent:
            inside = ir.all_of(ir.less(-1, index), ir.less(index, extent))
            what = f"an index is out of range for axis {axis} of '{buffer.name}', of shape {buffer.extents}"
            yield ir.Check(ir.op("or", negate(made), inside), f"out-of-range access: {what}")


def statement_checks(stmt: Stmt, ctx: Context) -> Iterator[Stmt]:
    """For the accesses that a statement makes itself, in the order in which it makes them."""
    for operand in visit.operands(stmt):
        yield from _load_checks(operand, ir.TRUE, ctx)
    if isinstance(stmt, (ir.Store, ir.Atomic)):
        yield from element_checks(stmt.buffer, stmt.indices, ir.TRUE, ctx)


def _load_checks(expr: Expr, made: Expr, ctx: Context) -> Iterator[Stmt]:
    if not any(has_axes(buffer, ctx) for buffer in expr.loaded):
        return
    below = visit.children(expr)
    conditions: list[Expr] = [ir.TRUE] * len(below)
    if isinstance(expr, ir.Op) and expr.name in ("select", "and", "or"):
        conditions[1:] = [negate(below[0])] if expr.name == "or" else [below[0], negate(below[0])]
    for child, condition in zip(below, conditions, strict=False):
        yield from _load_checks(child, ir.all_of(made, condition), ctx)
    if isinstance(expr, ir.Load):
        yield from element_checks(expr.buffer, expr.indices, made, ctx)
