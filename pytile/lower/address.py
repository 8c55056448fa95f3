"""Where an element lies, whether it exists, and how wide an access to it may be.

`flatten` is the last word on addresses:

    y[i, j] = x[i, j]     ->     if i < m: y[i * 64 + j] = (i < k ? x[i * 64 + j] : 0)
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytile import dtypes, ir, visit
from pytile.arith import Linear
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.lower.axes import has_axes, statement_checks
from pytile.lower.build import guarded
from pytile.lower.context import Context
from pytile.target import VECTOR_BYTES


def shown_aligned(size: Expr, ctx: Context) -> Expr:
    """An extent or a stride, written so that what the variant promises about it shows."""
    return ctx.pitches.get(ctx.facts.simplify(size), size) if ctx.pitches else size


def dense_offset(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> Expr:
    """The element's offset before any swizzle."""
    if buffer.scope == "global":
        dtype, strides = ctx.index_dtype, [shown_aligned(stride, ctx) for stride in buffer.strides]
    else:
        dtype, strides = dtypes.int32, [*ir.dense_strides(buffer.shape)]
    offset: Expr = ir.const(0, dtype)
    for index, stride in zip(indices, strides, strict=True):
        if index is not ir.ZERO:
            offset = offset + ir.cast(index, dtype) * ir.cast(stride, dtype)
    return offset


def address(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> visit.Element:
    """An element's place in thread IR."""
    flat = ctx.flat(buffer)
    if flat is buffer or not flat.shape:
        return flat, tuple(indices)
    offset = dense_offset(buffer, indices, ctx)
    if swizzle := ctx.swizzles.get(buffer):
        offset = swizzle.apply(ctx.facts.simplify(offset), lambda a, b: ir.op("bitxor", a, b))
    return flat, (offset,)


def in_bounds(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> list[Expr]:
    """The conditions, not yet proved, under which an element of a global tensor exists."""
    if buffer.scope != "global" or buffer in ctx.origins:
        return []
    conditions = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        conditions += [ir.index_op("le", 0, index), ir.less(index, shown_aligned(extent, ctx))]
    return [condition for condition in map(ctx.facts.simplify, conditions) if condition != ir.TRUE]


def step_along(form: Linear, var: Var) -> int | None:
    """How much a form grows with `var`; None if not at a constant rate."""
    return None if any(var in atom.variables and atom is not var for atom in form.terms) else form.terms.get(var, 0)


def vector_width(buffer: Buffer, indices: Sequence[Expr], lane: Var, ctx: Context) -> int:
    """How many elements one access can take as `lane` counts up from 0; 0 if they are not neighbours."""
    form = ctx.facts.linear(dense_offset(buffer, indices, ctx))
    if step_along(form, lane) != 1:
        return 0
    if buffer.storage in ctx.unaligned or not ctx.options.vectorize:
        return 1
    swizzle = ctx.swizzles.get(buffer)
    alignment = form.without(lane).content | (swizzle.unit if swizzle else 0) | VECTOR_BYTES // buffer.dtype.bytes
    return alignment & -alignment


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
            tiles.extend([stmt.buffer] * has_axes(stmt.buffer, ctx))
            return (replace(stmt, buffer=ctx.flat(stmt.buffer), offset=ctx.offsets.get(stmt.buffer)),)
        checks = [flattened(replace(check, loc=stmt.loc)) for check in statement_checks(stmt, ctx)] if tiles else []
        stmt = flattened(stmt)
        if isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.buffer not in ctx.origins:
            exists = ir.all_of(*in_bounds(stmt.buffer, stmt.indices, ctx))
            buffer, indices = address(stmt.buffer, stmt.indices, ctx)
            checks = [each for check in checks for each in guarded(check, exists)]
            return (*checks, *guarded(replace(stmt, buffer=buffer, indices=indices), exists))
        return (*checks, visit.map_bodies(stmt, visit.rewrite, on_stmt))

    return visit.rewrite(body, on_stmt)
