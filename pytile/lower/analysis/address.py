"""Where an element lies, whether it exists, and how wide an access to it may be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.conversions import scalar
from pytile.core.operators import evaluate
from pytile.ir import Buffer, Expr, Var
from pytile.irtools.arith import Linear
from pytile.lower.context import Context
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS


def shown_aligned(size: Expr, ctx: Context) -> Expr:
    """An extent or a stride, written so that what the variant promises about it shows."""
    return ctx.pitches.get(ctx.facts.simplify(size), size) if ctx.pitches else size


def dense_offset(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> Expr:
    """The element's offset before any swizzle."""
    if buffer.scope == "global":
        dtype = _offset_dtype(buffer, ctx) if buffer.is_indirect else ctx.index_dtype
        strides = [shown_aligned(stride, ctx) for stride in buffer.strides]
    else:
        dtype, strides = dtypes.int32, [*ir.dense_strides(buffer.shape)]
    offset: Expr = ir.const(0, dtype)
    for index, stride in zip(indices, strides, strict=True):
        if index is not ir.ZERO:
            offset = offset + ir.cast(index, dtype) * ir.cast(stride, dtype)
    return offset


def _offset_dtype(tensor: Buffer, ctx: Context) -> dtypes.DType:
    """The launcher never sees an indirect tensor, so no variant says how large it is."""
    most = [max(map(abs, ctx.facts.bounds(size))) for size in (*tensor.shape, *tensor.strides)]
    reach = sum(extent * stride for extent, stride in zip(most, most[len(tensor.shape) :]))
    return dtypes.int32 if reach < WIDE_ELEMENTS else dtypes.int64


def in_bounds(buffer: Buffer, indices: Sequence[Expr], ctx: Context) -> list[Expr]:
    """The conditions, not yet proved, under which an element of a global tensor exists."""
    if buffer.scope != "global" or buffer in ctx.origins:
        return []
    conditions = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        if extent != ir.UNBOUNDED:
            conditions += [ir.index_op("le", 0, index), ir.less(index, shown_aligned(extent, ctx))]
    return [condition for condition in map(ctx.facts.simplify, conditions) if condition != ir.TRUE]


def step_along(form: Linear, var: Var) -> int | None:
    """How much a form grows with `var`; None if not at a constant rate."""
    return None if any(var in atom.variables and atom is not var for atom in form.terms) else form.terms.get(var, 0)


def starts_aligned(buffer: Buffer, ctx: Context) -> bool:
    """Whether the first element is as aligned as a buffer of its kind can be."""
    return buffer.storage not in ctx.unaligned or buffer.storage in ctx.odd_rows


def vector_width(buffer: Buffer, indices: Sequence[Expr], lane: Var, ctx: Context) -> int:
    """How many elements one access can take as `lane` counts up from 0, unswizzled; 0 if they lie apart."""
    form = ctx.facts.linear(dense_offset(buffer, indices, ctx))
    if step_along(form, lane) != 1 or (buffer.is_indirect and lane in indices[0].variables):
        return 0
    if not starts_aligned(buffer, ctx) or not ctx.options.vectorize:
        return 1
    most = min(buffer.alignment or VECTOR_BYTES, VECTOR_BYTES) // buffer.dtype.bytes
    return _alignment(form.without(lane), most, ctx)


def _alignment(form: Linear, most: int, ctx: Context) -> int:
    """The largest power of two, up to `most`, that is known to divide a form. In `i - i % 8`, the remainder counts."""
    bits = form.content | most
    for atom, factor in form.terms.items() if bits % most else ():
        if type(atom) is ir.Op and atom.name == "mod" and (period := (ir.static(atom.args[1]) or 0) * factor) % 2 == 0:
            congruent = form.without(atom).plus(ctx.facts.linear(atom.args[0]), factor).content | most | abs(period)
            bits = max(bits & -bits, congruent & -congruent) if period and factor % most else bits
    return bits & -bits


def index_values(expr: Expr, values: dict[Var, Any]) -> Any:
    """An expression's values over arrays of variable values. Other variables, and loads, count as 0."""
    if isinstance(expr, ir.Op):
        return evaluate(expr.name, [index_values(arg, values) for arg in expr.args], expr.dtype)
    if isinstance(expr, Var) and expr in values:
        return np.asarray(values[expr]).astype(expr.dtype.numpy)
    return scalar(expr.value if isinstance(expr, ir.Const) else 0, expr.dtype)
