"""Operations that cost less on all the lanes of a vector at once, and give the same bits.

    for v in vector(8):                     for v in unrolled(8): operands[v] = x[v] * s
        y[v] = float8(x[v] * s)     ->      narrow_all<8>(results, operands)
                                            for v in unrolled(8): y[v] = results[v]

They are conversions from and to 8-bit floats, divisions, and an extremum of 16-bit floats.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ir import Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index
from pytile.lower.context import Context

_FP8 = dtypes.float8_e4m3fn, dtypes.float8_e5m2
_HALVES = dtypes.float16, dtypes.bfloat16
_EXTREMA = "max", "min", "max_nan", "min_nan"
_LEAST_FOLDED, _LEAST_DIVIDED = 8, 4  # lanes; fewer gain nothing


class Group(NamedTuple):
    """A primitive that takes an array for each of the lanes' `operands`, and then `shared`.

    Without a `result` dtype it works in place. It `divides` if a zero operand would send it the slow way.
    """

    name: str
    operands: tuple[Expr, ...]
    result: DType | None = None
    shared: tuple[Expr, ...] = ()
    template: tuple[int, ...] = ()

    @property
    def divides(self) -> bool:
        return self.result is None


def as_group(expr: Expr, lane: Var, lanes: int, ctx: Context) -> Group | None:
    """The call whose results, cast to the expression's dtype, are its values."""
    if not isinstance(expr, ir.Op) or not ctx.options.vectorize or lane not in expr.variables or lanes < 2:
        return None
    first = expr.args[0]
    if expr.name == "cast" and ctx.target.has_fp8_mma:  # the conversions came with it
        if first.dtype in _FP8:
            return Group("widen_all", (first,), dtypes.float16)
        if expr.dtype in _FP8 and (first.dtype is dtypes.float32 or first.dtype.bits <= 16):  # or it would round twice
            return Group("narrow_all", (ir.cast(first, dtypes.float32),), expr.dtype)
    if (expr.name, expr.dtype) == ("div", dtypes.float32) and not ctx.options.fast_math:
        divisor = ctx.facts.simplify(expr.args[1])
        is_scaling = isinstance(divisor, ir.Const) and abs(math.frexp(divisor.value)[0]) == 0.5  # becomes a product
        if lane not in divisor.variables:
            return (
                None if is_scaling or lane not in first.variables else Group("divide_all", (first,), shared=(divisor,))
            )
        if lanes >= _LEAST_DIVIDED:
            return Group("divide_each", (first, divisor), template=(first == ir.const(1, first.dtype),))
    return None


def may_run_ahead(expr: Expr, store: ir.Store | ir.Atomic, lane: Var, lanes: int, ctx: Context) -> bool:
    """Whether all the lanes can compute an operand of a store first: none needs what another has stored."""
    if store.buffer not in expr.loaded:
        return True
    stored = [load for load in visit.elements(expr) if load.buffer is store.buffer]
    if any(load.indices != store.indices for load in stored) or lane not in visit.variables(*store.indices):
        return False
    return store.buffer.in_memory or _differ_by_lane(store.indices, lane, lanes, ctx)


def _differ_by_lane(indices: tuple[Expr, ...], lane: Var, lanes: int, ctx: Context) -> bool:
    """Whether no two lanes have the same element. In registers they may, as in `total[v // 2]`."""
    places: list[list[int]] = [[] for _ in range(lanes)]
    for index in (index for index in indices if is_index(index.dtype)):
        forms = [ctx.facts.linear(visit.substitute(index, {lane: ir.const(v, lane.dtype)})) for v in range(lanes)]
        if all(form.terms == forms[0].terms for form in forms):
            places = [[*place, form.constant] for place, form in zip(places, forms, strict=True)]
    return len(set(map(tuple, places))) == lanes


def as_extremum(store: ir.Store, lane: Var, lanes: int, ctx: Context) -> tuple[str, Expr] | None:
    """For `m = max(m, float32(x[lane]))` and its like: the operator, and each lane's 16-bit operand."""
    value = store.value
    if not isinstance(value, ir.Op) or value.name not in _EXTREMA or lanes < _LEAST_FOLDED or not ctx.options.vectorize:
        return None
    total, other = ir.Load(store.buffer, store.indices), value.args[1]
    if value.args[0] != total or store.buffer.in_memory or store.buffer in visit.loaded(other, *store.indices):
        return None
    if lane in ctx.facts.simplify(total).variables or (operand := _in_16_bits(other)) is None:
        return None
    return value.name, operand


def _in_16_bits(value: Expr) -> Expr | None:
    if value.dtype in _HALVES:
        return value
    if not isinstance(value, ir.Op) or value.dtype is not dtypes.float32:
        return None
    if value.name == "cast":
        return value.args[0] if value.args[0].dtype in _HALVES else None
    return ir.op("abs", inner) if value.name == "abs" and (inner := _in_16_bits(value.args[0])) else None
