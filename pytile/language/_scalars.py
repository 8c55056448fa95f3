"""Functions of scalars. Given only Python numbers, the arithmetic ones give Python numbers, even outside a kernel."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from functools import reduce
from operator import lshift, rshift
from typing import Any

import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.errors import CompileError
from pytile.frontend import tracked, values, vectors
from pytile.frontend.arithmetic import apply
from pytile.frontend.branches import if_then_else
from pytile.frontend.builder import current
from pytile.frontend.elementwise import elementwise
from pytile.frontend.pythonic import to_float
from pytile.frontend.tiled import Tiled
from pytile.frontend.values import Value, as_dtype, as_value, operand
from pytile.language import _rounding
from pytile.language._arguments import flag, keeping_nan
from pytile.support.tracebacks import entry_point

DType.cast = vectors.converted
DType.__call__ = entry_point(DType.__call__)  # type: ignore[method-assign]


def dtype(spec: object) -> DType:
    """The dtype that a string, or a NumPy or torch dtype, names."""
    return values.any_dtype(spec)


def cast(value: object, dtype: object, round: str = "", sat: bool = True, rbits: object = None) -> Any:
    """`value` converted: floats truncate to integers, and round to the nearest even narrower float.

    `round` chooses another way: "rn", "rz", "ru" or "rd". Without `sat`, an 8-bit float overflows to infinity or NaN.
    """
    kind = values.any_dtype(dtype)
    if round == "" and sat is True and rbits is None:
        return vectors.converted(value, kind)
    if round == "rs" or rbits is not None:
        raise CompileError("pytile has no stochastic rounding; add the random bits yourself, and cast with round='rz'")
    mode = _rounding.as_mode(round) if round != "" else None
    if not flag(sat, "sat") and kind.element in (dtypes.float8_e4m3fn, dtypes.float8_e5m2):
        if mode not in (None, "rn"):
            raise CompileError(f"a cast to {kind} that does not saturate rounds to the nearest; leave `round` out")
        value = _rounding.unsaturated(value, kind.element)
    elif mode:
        value = _rounding.rounded(value, kind.element, mode)
    return vectors.converted(value, kind)


def Cast(dtype: object, value: object) -> Any:
    """`cast`, with the dtype first."""
    return cast(value, dtype)


def reinterpret(value: object, dtype: object) -> Any:
    """The bits of `value` as a scalar or vector dtype of the same width. The arguments may come in either order."""
    if dtypes.lookup(value) or isinstance(value, str):
        value, dtype = dtype, value
    kind = values.any_dtype(dtype)
    is_regrouped = isinstance(value, Tiled) and (kind.lanes > 1 or kind.bits != value.dtype.bits)
    if is_regrouped or isinstance(value, vectors.Vector):
        return _regrouped(vectors.as_vector(value, "the value to reinterpret").lanes, kind)
    return _reinterpret(value, kind)


@elementwise
def _reinterpret(value: object, kind: DType) -> Any:
    return _regrouped([as_value(value)], kind)


def _regrouped(lanes: Sequence[Value], kind: DType) -> Any:
    source = lanes[0].dtype.with_lanes(len(lanes))
    is_ragged = 6 in (source.bits, kind.bits) and source.bits != kind.bits
    if source.bits * source.lanes != kind.bits * kind.lanes or kind.kind == "bool" or is_ragged:
        raise CompileError(f"cannot reinterpret {source} as {kind}: it takes a numeric dtype of the same width")
    result = vectors.regrouped(lanes, kind.element)
    return result[0] if kind.lanes == 1 else vectors.Vector(kind, result)


def bind(value: object) -> Any:
    """Evaluate `value` here, once, as `x = value` does."""
    builder, scalar = current("T.bind"), operand(value, "the value of T.bind")
    if not isinstance(scalar, Value):
        return scalar
    bound = values.named(scalar, "value")
    if isinstance(bound.expr, ir.Var) and bound.expr is not scalar.expr:
        builder.unnamed.add(bound.expr)
    return bound


def infinity(dtype: object = dtypes.float32) -> Any:
    """Positive infinity."""
    kind = as_dtype(dtype)
    if not kind.is_float or kind in (dtypes.float8_e4m3fn, *dtypes.STORAGE_ONLY):
        raise CompileError(f"{kind} has no infinity")
    if kind is dtypes.float8_e5m2:  # which a cast would saturate
        return reinterpret(values.cast(0x7C, dtypes.uint8), kind)
    return values.cast(math.inf, kind)


def Select(condition: object, if_true: Any, if_false: Any) -> Any:
    """One of two scalars. Unlike with `if_then_else`, the atomics and macro calls of both sides run."""
    return if_then_else(condition, if_true, if_false)


def _plain(*things: object) -> list[Any] | None:
    """The operands, if all are Python numbers."""
    operands = [operand(thing) for thing in things]
    return None if any(isinstance(each, Value) for each in operands) else operands


@elementwise
def _evaluate(name: str, *things: object) -> Any:
    """An entry of the operator table; in float64 if the operands are all Python numbers."""
    numbers = _plain(*things)
    if numbers is None:
        return apply(name, *things)
    with np.errstate(all="ignore"):
        return OPERATORS[name].numpy(*map(np.float64, numbers)).item()


@elementwise
def floordiv(a: Any, b: Any) -> Any:
    """`a // b`."""
    return operand(a) // operand(b)


@elementwise
def floormod(a: Any, b: Any) -> Any:
    """`a % b`, with the sign of `b`."""
    return operand(a) % operand(b)


def _truncating(name: str, a: object, b: object) -> Any:
    if (numbers := _plain(a, b)) is None:
        return apply(name, a, b)
    whole = abs(numbers[0]) // abs(numbers[1]) * (-1 if (numbers[0] < 0) != (numbers[1] < 0) else 1)
    return whole if name == "truncdiv" else numbers[0] - whole * numbers[1]


def _has_float(*things: object) -> bool:
    return any(
        each.dtype.is_float if isinstance(each, Value) else isinstance(each, float) for each in map(operand, things)
    )


@elementwise
def truncdiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded towards 0, as C divides integers."""
    if _has_float(a, b):
        return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))
    return _truncating("truncdiv", a, b)


@elementwise
def truncmod(a: Any, b: Any) -> Any:
    """What `truncdiv` leaves, with the sign of `a`."""
    return _evaluate("fmod", a, b) if _has_float(a, b) else _truncating("truncmod", a, b)


@elementwise
def ceildiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up, for integers."""
    a, b = operand(a), operand(b)
    if _has_float(a, b):
        raise CompileError("T.ceildiv takes integers; for floats use T.ceil(a / b)")
    if (tracked.is_tracked(a) or tracked.is_tracked(b)) and isinstance(a, int) and isinstance(b, int) and b > 0:
        return (a + (b - 1)) // b  # a comparison would end the formula
    return a // b + (a % b != 0)  # unlike (a + b - 1) // b, this holds for any signs and cannot overflow


@elementwise
def shift_left(a: Any, b: Any) -> Any:
    """`a << b`."""
    return lshift(operand(a), operand(b))


@elementwise
def shift_right(a: Any, b: Any) -> Any:
    """`a >> b`, which keeps the sign of a signed integer."""
    return rshift(operand(a), operand(b))


def _extremum(name: str, things: tuple[object, ...], nan_propagate: object) -> Any:
    numbers = _plain(*things)
    operator = keeping_nan(name, nan_propagate)
    if numbers is not None and not any(number != number for number in numbers):
        return tracked.extremum(name, numbers)
    return reduce(lambda a, b: _evaluate(operator, a, b), things)


@elementwise
def min(a: object, b: object, *more: object, nan_propagate: bool = False) -> Any:
    """The least operand. NaN is skipped unless `nan_propagate`."""
    return _extremum("min", (a, b, *more), nan_propagate)


@elementwise
def max(a: object, b: object, *more: object, nan_propagate: bool = False) -> Any:
    """The greatest operand. NaN is skipped unless `nan_propagate`."""
    return _extremum("max", (a, b, *more), nan_propagate)


def clamp(x: object, low: object, high: object) -> Any:
    """`min(max(x, low), high)`."""
    return min(max(x, low), high)


@elementwise
def abs(x: Any) -> Any:
    """The absolute value."""
    return builtins.abs(operand(x))


@elementwise
def pow(base: Any, exponent: Any) -> Any:
    """`base ** exponent`."""
    numbers = _plain(base, exponent)
    if numbers is not None and any(isinstance(number, float) for number in numbers):
        return _evaluate("pow", *numbers)
    return operand(base) ** operand(exponent)


def _in_float32(x: object, formula: Callable[[Any], Any]) -> Any:
    """A formula of several steps, rounded once to the operand's own float type."""
    scalar = operand(x)
    if not isinstance(scalar, Value) or not scalar.dtype.is_narrow_float:
        return formula(scalar if not isinstance(scalar, Value) else to_float(scalar))
    return values.cast(formula(to_float(scalar)), scalar.dtype)


@elementwise
def sigmoid(x: object) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _in_float32(x, lambda wide: 1 / (1 + _evaluate("exp", -wide)))


@elementwise
def isfinite(x: object) -> Any:
    """Whether `x` is neither infinite nor NaN."""
    scalar = operand(x)
    if not isinstance(scalar, Value):
        return math.isfinite(scalar)
    return ~(apply("isnan", scalar) | apply("isinf", scalar))


def popcount(x: object) -> Any:
    """The number of bits that are set in an integer."""
    return _bit_count("popcount", x)


def clz(x: object) -> Any:
    """The number of zero bits above an integer's highest set bit. A Python int counts as an int32 if it fits."""
    return _bit_count("clz", x)


@elementwise
def _bit_count(name: str, x: object) -> Any:
    result = apply(name, as_value(x))
    return result if _plain(x) is None else int(result)


@elementwise
def mulhi(a: object, b: object) -> Any:
    """The upper half of the full product of two integers of one width. Python ints count as int32 if they fit."""
    result = apply("mulhi", a, b)
    return result if _plain(a, b) is None else int(result)


def fma(a: object, b: object, c: object) -> Any:
    """`a * b + c` for floats, rounded once."""
    return _evaluate("fma", a, b, c)


@elementwise
def _rounded(operator: str, x: object) -> Any:
    scalar = operand(x)
    if isinstance(scalar, Value):
        is_float = scalar.dtype.is_float or isinstance(scalar.weak, values.Power)
    else:
        is_float = isinstance(scalar, float)
    return _evaluate(operator, scalar) if is_float else scalar


def floor(x: object) -> Any:
    """The greatest whole number not above `x`. The dtype is kept."""
    return _rounded("floor", x)


def ceil(x: object) -> Any:
    """The least whole number not below `x`. The dtype is kept."""
    return _rounded("ceil", x)


def trunc(x: object) -> Any:
    """`x` without its fraction. The dtype is kept."""
    return _rounded("trunc", x)


def round(x: object) -> Any:
    """The nearest whole number, ties to even. The dtype is kept."""
    return _rounded("rint", x)


def exp(x: object) -> Any:
    """e to the power `x`."""
    return _evaluate("exp", x)


def exp2(x: object) -> Any:
    """2 to the power `x`."""
    return _evaluate("exp2", x)


def exp10(x: object) -> Any:
    """10 to the power `x`."""
    return _evaluate("exp10", x)


def expm1(x: object) -> Any:
    """`exp(x) - 1`, accurate near 0."""
    return _evaluate("expm1", x)


def log(x: object) -> Any:
    """The natural logarithm."""
    return _evaluate("log", x)


def log2(x: object) -> Any:
    """The logarithm to base 2."""
    return _evaluate("log2", x)


def log10(x: object) -> Any:
    """The logarithm to base 10."""
    return _evaluate("log10", x)


def log1p(x: object) -> Any:
    """`log(1 + x)`, accurate near 0."""
    return _evaluate("log1p", x)


def sqrt(x: object) -> Any:
    """The square root."""
    return _evaluate("sqrt", x)


def rsqrt(x: object) -> Any:
    """`1 / sqrt(x)`."""
    return _evaluate("rsqrt", x)


def erf(x: object) -> Any:
    """The error function."""
    return _evaluate("erf", x)


def sin(x: object) -> Any:
    """The sine of `x` radians."""
    return _evaluate("sin", x)


def cos(x: object) -> Any:
    """The cosine of `x` radians."""
    return _evaluate("cos", x)


def tan(x: object) -> Any:
    """The tangent of `x` radians."""
    return _evaluate("tan", x)


def asin(x: object) -> Any:
    """The inverse sine, in radians."""
    return _evaluate("asin", x)


def acos(x: object) -> Any:
    """The inverse cosine, in radians."""
    return _evaluate("acos", x)


def atan(x: object) -> Any:
    """The inverse tangent, in radians."""
    return _evaluate("atan", x)


def sinh(x: object) -> Any:
    """The hyperbolic sine."""
    return _evaluate("sinh", x)


def cosh(x: object) -> Any:
    """The hyperbolic cosine."""
    return _evaluate("cosh", x)


def tanh(x: object) -> Any:
    """The hyperbolic tangent."""
    return _evaluate("tanh", x)


def asinh(x: object) -> Any:
    """The inverse hyperbolic sine."""
    return _evaluate("asinh", x)


def acosh(x: object) -> Any:
    """The inverse hyperbolic cosine."""
    return _evaluate("acosh", x)


def atanh(x: object) -> Any:
    """The inverse hyperbolic tangent."""
    return _evaluate("atanh", x)


def isnan(x: object) -> Any:
    """Whether `x` is NaN."""
    return _evaluate("isnan", x)


def isinf(x: object) -> Any:
    """Whether `x` is infinite."""
    return _evaluate("isinf", x)


def atan2(a: object, b: object) -> Any:
    """The angle of the point (b, a), in radians."""
    return _evaluate("atan2", a, b)


def fmod(a: object, b: object) -> Any:
    """The remainder of `a / b` for floats, with the sign of `a`."""
    return _evaluate("fmod", a, b)


def copysign(a: object, b: object) -> Any:
    """The magnitude of `a` with the sign of `b`."""
    return _evaluate("copysign", a, b)
