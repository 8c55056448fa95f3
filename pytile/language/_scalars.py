"""Functions of scalars. Given only Python numbers, the arithmetic ones give Python numbers, even outside a kernel."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import reduce
from operator import lshift, rshift
from typing import Any

import numpy as np

from pytile import dtypes, ir
from pytile.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend import values
from pytile.frontend.branches import if_then_else
from pytile.frontend.builder import current
from pytile.frontend.elementwise import elementwise
from pytile.frontend.values import Value, apply, as_dtype, as_value, build, operand
from pytile.language._arguments import flag
from pytile.operators import OPERATORS

DType.cast = values.cast


def dtype(spec: object) -> DType:
    """The dtype that a string, or a NumPy or torch dtype, names."""
    return as_dtype(spec)


def cast(value: object, dtype: object) -> Any:
    """`value` converted: floats truncate to integers, and round to the nearest even narrower float."""
    return values.cast(value, as_dtype(dtype))


def Cast(dtype: object, value: object) -> Any:
    """`cast`, with the dtype first."""
    return cast(value, dtype)


@elementwise
def reinterpret(value: object, dtype: object) -> Any:
    """The bits of `value` as another dtype of the same width. The arguments may come in either order."""
    if not values.is_scalar(value):
        value, dtype = dtype, value
    source, kind = as_value(value), as_dtype(dtype)
    if source.dtype.bits != kind.bits or kind is dtypes.bool_:
        raise CompileError(f"cannot reinterpret {source.dtype} as {kind}: it takes a numeric dtype of the same width")
    return build(ir.op("reinterpret", source.use(), dtype=kind), source)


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
    if not kind.is_float or kind is dtypes.float8_e4m3fn:
        raise CompileError(f"{kind} has no infinity")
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


@elementwise
def ceildiv(a: Any, b: Any) -> Any:
    """`a / b`, rounded up, for integers."""
    a, b = operand(a), operand(b)
    if any(each.dtype.is_float if isinstance(each, Value) else isinstance(each, float) for each in (a, b)):
        raise CompileError("T.ceildiv takes integers; for floats use T.ceil(a / b)")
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
    operator = f"{name}_nan" if flag(nan_propagate, "nan_propagate") else name
    if numbers is not None and not any(number != number for number in numbers):
        return getattr(builtins, name)(numbers)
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


@elementwise
def _in_float32(x: object, formula: Callable[[Any], Any]) -> Any:
    """A formula of several steps, rounded once to the operand's own float type."""
    scalar = operand(x)
    if not isinstance(scalar, Value):
        return formula(scalar)
    result = formula(values.cast(scalar, dtypes.promote(scalar.dtype, dtypes.float32)))
    return values.cast(result, scalar.dtype) if scalar.dtype.is_float else result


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


def fma(a: object, b: object, c: object) -> Any:
    """`a * b + c` for floats, rounded once."""
    return _evaluate("fma", a, b, c)


def _published(function: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(name: str, doc: str) -> Callable[[Any], Any]:
    return _published(lambda x: _evaluate(name, x), name, doc)


def _binary(name: str, doc: str) -> Callable[[Any, Any], Any]:
    return _published(lambda a, b: _evaluate(name, a, b), name, doc)


def _rounding(name: str, operator: str, doc: str) -> Callable[[Any], Any]:
    @elementwise
    def function(x: object) -> Any:
        scalar = operand(x)
        is_float = scalar.dtype.is_float if isinstance(scalar, Value) else isinstance(scalar, float)
        return _evaluate(operator, scalar) if is_float else scalar

    return _published(function, name, f"{doc} The dtype is kept.")


floor = _rounding("floor", "floor", "The greatest whole number not above `x`.")
ceil = _rounding("ceil", "ceil", "The least whole number not below `x`.")
trunc = _rounding("trunc", "trunc", "`x` without its fraction.")
round = _rounding("round", "rint", "The nearest whole number, ties to even.")
exp = _unary("exp", "e to the power `x`.")
exp2 = _unary("exp2", "2 to the power `x`.")
exp10 = _unary("exp10", "10 to the power `x`.")
expm1 = _unary("expm1", "`exp(x) - 1`, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine of `x` radians.")
cos = _unary("cos", "The cosine of `x` radians.")
tan = _unary("tan", "The tangent of `x` radians.")
asin = _unary("asin", "The inverse sine, in radians.")
acos = _unary("acos", "The inverse cosine, in radians.")
atan = _unary("atan", "The inverse tangent, in radians.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
isnan = _unary("isnan", "Whether `x` is NaN.")
isinf = _unary("isinf", "Whether `x` is infinite.")
atan2 = _binary("atan2", "The angle of the point (b, a), in radians.")
fmod = _binary("fmod", "The remainder of `a / b` for floats, with the sign of `a`.")
copysign = _binary("copysign", "The magnitude of `a` with the sign of `b`.")
