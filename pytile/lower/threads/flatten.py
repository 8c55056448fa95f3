"""Turn indices into offsets and guards. This is the last word on addresses.

    y[i, j] = x[i, j]     ->     if i < m: y[i * 64 + j] = (i < k ? x[i * 64 + j] : 0)
    y[0] = tile[0, j]     ->     check 0 <= j < 4; y[0] = tile[j]

Only the emulator's variant has the checks of on-chip axes. Nothing that decides an access comes after them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower.analysis.address import dense_offset, in_bounds
from pytile.lower.analysis.axis_checks import axis_checks, statement_checks
from pytile.lower.build import guarded
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="vectors", provides="addresses")
def flatten(body: Body, ctx: Context) -> Body:
    tiles: list[Buffer] = []  # those so far whose indices the emulator must check

    def on_element(node: ir.Load | ir.Address) -> Expr:
        if node.buffer in ctx.origins:
            return node
        if isinstance(node, ir.Address):
            return ir.Address(*address(node.buffer, node.indices, ctx), node.mode)
        exists = ir.all_of(*in_bounds(node.buffer, node.indices, ctx))
        return ir.op("select", exists, ir.Load(*address(node.buffer, node.indices, ctx)), ir.const(0, node.dtype))

    def flattened(stmt: Stmt) -> Stmt:
        return visit.map_operands(stmt, lambda expr: visit.map_elements(expr, on_element))

    def on_stmt(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, ir.Allocate):
            tiles.extend([stmt.buffer] * _has_axes(stmt.buffer, ctx))
            return (replace(stmt, buffer=ctx.flat(stmt.buffer), offset=ctx.offsets.get(stmt.buffer)),)
        needed = statement_checks(stmt, lambda buffer: _has_axes(buffer, ctx), ctx.facts) if tiles else ()
        checks = [flattened(replace(check, loc=stmt.loc)) for check in needed]
        stmt = flattened(stmt)
        if isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.buffer not in ctx.origins:
            exists = ir.all_of(*in_bounds(stmt.buffer, stmt.indices, ctx))
            buffer, indices = address(stmt.buffer, stmt.indices, ctx)
            checks = [each for check in checks for each in guarded(check, exists)]
            return (*checks, *guarded(replace(stmt, buffer=buffer, indices=indices), exists))
        return (*checks, visit.map_bodies(stmt, visit.rewrite, on_stmt))

    return visit.rewrite(body, on_stmt)


def address(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> visit.Element:
    """An element's place in thread IR."""
    flat = ctx.flat(buffer)
    if flat is buffer or not flat.shape:
        return flat, tuple(indices)
    offset = dense_offset(buffer, indices, ctx)
    if swizzle := ctx.swizzles.get(buffer):
        offset = swizzle.apply(ctx.facts.simplify(offset), lambda a, b: ir.op("bitxor", a, b))
    return flat, (indices[0], offset) if buffer.is_indirect else (offset,)


def _has_axes(buffer: Buffer, ctx: Context) -> bool:
    """Whether an index can leave its axis and stay within the flat array, whose ends the emulator knows."""
    is_tile = ctx.emulated and buffer.scope != "global" and buffer not in ctx.origins
    return is_tile and (len(buffer.shape) > 1 or buffer in ctx.swizzles)


def element_checks(buffer: Buffer, indices: Sequence[Expr], made: Expr, ctx: Context) -> Iterator[Stmt]:
    """For an access that is `made` under some condition."""
    return axis_checks(buffer, indices, made, ctx.facts) if _has_axes(buffer, ctx) else iter(())
