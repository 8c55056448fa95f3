"""Choose how each integer operation is spelled: by C's own operator, wherever ranges show that it is right.

    x[add(mul(tid, 4), 512)] = floordiv(tid, 8)      ->      x[tid * 4 + 512] = tid >> 3

The part of a pointer that unrolling will make constant goes last, where it becomes an immediate,
and that of a guard goes to a side of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core.dtypes import int32, int64
from pytile.ir import Body, Expr, Op, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import DIVISIONS, Facts, Linear, Range, fits, is_index, product_range
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_COPIES_TO_CLAMP = 8  # a clamp takes about as many instructions, and saves one for each copy


class _Nest(NamedTuple):
    """Unrolled loops: their variables, all that the outermost binds, and the values to bind before it."""

    unrolled: frozenset[Var]
    inside: set[Var]
    limits: dict[Expr, Var]


@lowering_pass(requires="defined_registers", provides="operators")
def choose_operators(body: Body, ctx: Context) -> Body:
    return tuple(_block(body, ctx.facts, _Nest(frozenset(), set(), {})))


def _block(body: Body, facts: Facts, nest: _Nest) -> Iterator[Stmt]:
    def arranged(expr: Expr) -> Expr:
        return _constant_apart(_constant_last(expr, facts, nest.unrolled), facts, nest)

    for stmt in body:
        facts.declare_defined(stmt)
        if isinstance(stmt, ir.Store):
            offsets = tuple(_choose(index, facts, is_offset=True)[0] for index in stmt.indices)
            yield ir.Store(stmt.buffer, offsets, _choose(arranged(stmt.value), facts)[0], loc=stmt.loc)
            continue
        result = _equalities_hidden(stmt, facts, nest.unrolled) if isinstance(stmt, ir.If) else stmt
        result = visit.map_operands(result, lambda expr: _choose(arranged(expr), facts)[0])
        if isinstance(stmt, ir.If) and isinstance(result, ir.If):
            then = tuple(_block(stmt.then, facts.assuming(stmt.condition), nest))
            yield replace(result, then=then, otherwise=tuple(_block(stmt.otherwise, facts, nest)))
        elif not isinstance(stmt, ir.For) or stmt.kind != "unrolled":
            yield visit.map_bodies(result, _block, facts, nest)
        elif nest.unrolled:
            yield visit.map_bodies(result, _block, facts, nest._replace(unrolled=nest.unrolled | {stmt.var}))
        else:
            outermost = _Nest(frozenset([stmt.var]), visit.definitions([stmt]), {})
            result = visit.map_bodies(result, _block, facts, outermost)
            yield from (ir.Let(var, _choose(value, facts)[0], loc=stmt.loc) for value, var in outermost.limits.items())
            yield result


def _equalities_hidden(branch: ir.If, facts: Facts, unrolled: frozenset[Var]) -> Stmt:
    """Under `if k == lane`, NVRTC would index registers by the lane for `k`, and so put them in local memory."""

    def hidden(test: Expr) -> Expr:
        if type(test) is not Op or test.name != "eq" or not (gap := facts.gap(test)):
            return test
        constant = _constant_part(gap, unrolled)
        rest, counters = constant.plus(gap, -1), visit.variables(*constant.terms)
        (low, high), (other_low, other_high) = facts.span(constant), facts.span(rest)
        low, high = min(low, other_low), max(high, other_high)
        held = (access.indices or () for access in visit.accesses([branch]) if not access.buffer.in_memory)
        if not rest.terms or high - low > 30 or all(counters.isdisjoint(visit.variables(*at)) for at in held):
            return test
        known, unknown = (ir.cast(side.build(test.args[0].dtype) - low, int32) for side in (constant, rest))
        return ir.op("ne", ir.op("bitand", ir.op("shr", ir.op("shl", ir.ONE, unknown), known), ir.ONE), ir.ZERO)

    if unrolled.isdisjoint(branch.condition.variables):
        return branch
    return replace(branch, condition=visit.transform(branch.condition, hidden))


def _constant_last(pointer: Expr, facts: Facts, unrolled: frozenset[Var]) -> Expr:
    if not isinstance(pointer, ir.Address) or not pointer.buffer.in_memory:
        return pointer
    *address, offset = pointer.indices
    form, dtype = facts.linear(offset), offset.dtype
    constant = _constant_part(form, unrolled)
    return replace(pointer, indices=(*address, form.plus(constant, -1).build(dtype) + constant.build(dtype)))


def _constant_apart(expr: Expr, facts: Facts, nest: _Nest) -> Expr:
    """In guards, `i * 32 + lane < n` becomes `i * 32 < n - lane`, which takes one instruction for each i.

    Beyond the range of the left side, all values of the right are alike. So one of 64 bits is clamped, once, to 32.
    """
    if type(expr) is not Op or nest.unrolled.isdisjoint(expr.variables):
        return expr
    if expr.name in ("lt", "le") and (gap := facts.gap(expr)):
        constant, dtype = _constant_part(gap, nest.unrolled), expr.args[0].dtype
        rest, (low, high) = constant.plus(gap, -1), facts.span(constant)
        if constant.terms and rest.terms and fits((low, high), dtype) and fits(facts.span(rest), dtype):
            is_shared = dtype is int64 and nest.unrolled.isdisjoint(visit.variables(*rest.terms))
            if is_shared and fits((low - 1, high + 1), int32) and _copies(constant, facts) >= _COPIES_TO_CLAMP:
                clamped = ir.index_op("min", ir.index_op("max", rest.build(dtype), low - 1), high + 1)
                limit = ir.cast(clamped, int32)
                if visit.is_pure(limit) and nest.inside.isdisjoint(limit.variables):  # or && and || become branches
                    limit = nest.limits.setdefault(limit, Var("limit"))
                return ir.op(expr.name, constant.build(int32), limit)
            if len(rest.terms) > 1 and visit.is_pure(expr):
                return ir.op(expr.name, constant.build(dtype), rest.build(dtype))
    return visit.with_children(expr, [_constant_apart(arg, facts, nest) for arg in expr.args])


def _copies(constant: Linear, facts: Facts) -> int:
    """How many values unrolling gives a form."""
    return math.prod(high - low + 1 for low, high in map(facts.bounds, visit.variables(*constant.terms)))


def _constant_part(form: Linear, unrolled: frozenset[Var]) -> Linear:
    known = {atom: c for atom, c in form.terms.items() if not atom.loaded and atom.variables <= unrolled}
    return Linear(known, form.constant)


def _choose(expr: Expr, facts: Facts, is_offset: bool = False) -> tuple[Expr, Range]:
    """The expression with its exact operations marked, and its range.

    An offset that is used lies within its buffer, so no sum or product of non-negative parts in it overflows.
    """
    if type(expr) is ir.Const:
        return expr, (0, 0) if expr.dtype.is_float else (int(expr.value), int(expr.value))
    if not isinstance(expr, Op):
        result = visit.map_children(expr, lambda index: _choose(index, facts, is_offset=True)[0])
        return result, facts.bounds(expr) if expr.dtype.is_integer else (0, 0)
    name, dtype = expr.name, expr.dtype
    within_offset = is_offset and name in ("add", "mul", "select")
    args, ranges = zip(*[_choose(arg, facts, within_offset) for arg in expr.args])
    if not dtype.is_integer:
        return Op(name, args, dtype), (0, 0)
    a, b = ranges[0], ranges[-1]
    if name in ("add", "sub", "mul"):
        addend = (-b[1], -b[0]) if name == "sub" else b
        span = product_range(a, b) if name == "mul" else (a[0] + addend[0], a[1] + addend[1])
        if is_offset and name != "sub" and a[0] >= 0 and b[0] >= 0:
            span = span[0], min(span[1], dtype.max)
        if fits(span, dtype):
            return Op(name, args, dtype, exact=True), span
        return Op(name, args, dtype, exact=dtype.kind == "uint" and dtype.bits >= 32), (dtype.min, dtype.max)
    bounds, divisor = facts.bounds(expr), ir.static(args[-1]) or 0
    if name in ("floordiv", "mod") and is_index(dtype) and divisor > 0 and divisor & (divisor - 1) == 0:
        name, operand = ("shr", divisor.bit_length() - 1) if name == "floordiv" else ("bitand", divisor - 1)
        return Op(name, (args[0], ir.const(operand, dtype)), dtype, exact=name == "shr"), bounds
    if name in DIVISIONS:
        is_exact = b[0] > 0 and (a[0] >= 0 or name.startswith("trunc"))
        if dtype is int64 and fits(a, int32) and fits(b, int32) and a[0] > int32.min:  # a fifth of the instructions
            return ir.cast(Op(name, tuple(ir.cast(arg, int32) for arg in args), int32, is_exact), dtype), bounds
        if dtype is int64 and name in ("floordiv", "mod") and not is_exact and type(args[1]) is not ir.Const:
            name = f"long_{name}"  # C's own is a subroutine, so no two would overlap
        return Op(name, args, dtype, is_exact), bounds
    return Op(name, args, dtype, exact=name == "shr" and 0 <= b[0] and b[1] < dtype.bits), bounds
