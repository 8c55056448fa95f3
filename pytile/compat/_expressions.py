"""TVM's spellings of scalar operations, which TileLang hands on: its node classes, keywords and rarer functions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.values import as_value, describe


def _as_in_tvm(function: Callable[..., Any], names: str = "") -> Callable[..., Any]:
    """`function`, whose operands may be given by these `names`. TVM takes a `span` and a `dtype`, and ignores both."""
    order = names.split()

    @functools.wraps(function)
    def call(*args: object, span: object = None, dtype: object = None, **options: object) -> Any:
        rest = order[len(args) :]
        given = [options.pop(name) for name in rest] if rest and options.keys() >= set(rest) else []
        return function(*args, *given, **options)

    return call


def _is_float(x: object) -> bool:
    return as_value(x).dtype.is_float


def _float_type(*operands: object) -> DType:
    total = as_value(sum(operands))  # type: ignore[arg-type]
    return total.dtype if total.dtype.is_float else T.float32


def hypot(x1: object, x2: object) -> Any:
    """Scaled by the greater operand, so that no square overflows."""
    dtype = _float_type(x1, x2)
    a, b = (abs(T.cast(x, T.float64 if dtype is T.float64 else T.float32)) for x in (x1, x2))
    most, least = T.max(a, b, nan_propagate=True), T.min(a, b)
    length = T.Select(most == 0, most, most * T.sqrt(1 + (least / most) ** 2))
    return T.cast(T.Select(T.isinf(a) | T.isinf(b), T.infinity(), length), dtype)


def ldexp(x1: object, x2: object) -> Any:
    """In float64, by three powers of two. The one that can make the result subnormal comes last."""
    if _is_float(x2):
        raise CompileError(f"the exponent of T.ldexp must be an integer, not {describe(x2)}")
    total = T.cast(T.clamp(x2, -3000, 3000), T.int64)
    last = T.clamp(total, -1022, 1023)
    middle = T.clamp(total - last, -1022, 1023)
    result = T.cast(x1, T.float64)
    for exponent in (total - last - middle, middle, last):
        result = result * T.reinterpret(T.cast((exponent + 1023) << 52, T.int64), T.float64)
    return T.cast(result, _float_type(x1))


def nextafter(x1: object, x2: object) -> Any:
    """Floats of one sign are in the order of their bits."""
    dtype = _float_type(x1, x2)
    x, goal, unsigned = T.cast(x1, dtype), T.cast(x2, dtype), T.dtype(f"uint{dtype.bits}")
    bits, sign = T.reinterpret(x, unsigned), 1 << dtype.bits - 1
    least = T.reinterpret(goal, unsigned) & sign | 1
    stepped = T.Select(x == 0, least, T.Select((goal > x) == (x > 0), bits + 1, bits - 1))
    moved = T.reinterpret(T.cast(stepped, unsigned), dtype)  # C's promotion may have widened it
    return T.Select(T.isnan(x), x, T.Select((x == goal) | T.isnan(goal), goal, moved))


class _Assertion:
    """`T.Assert(condition, message)`, as a statement or at the head of a `with`."""

    def __init__(self, condition: object, message: str | list[str] = "", error_kind: str = "RuntimeError") -> None:
        T.device_assert(condition, "".join(message))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


_UNARY = """
    abs acos acosh asin asinh atan atanh ceil clz cos cosh erf exp exp10 exp2 floor isfinite isinf isnan log log10 log1p
    log2 popcount rsqrt sigmoid sin sinh sqrt tan tanh trunc
"""
_OPERANDS = {
    **dict.fromkeys(_UNARY.split(), "x"),
    **dict.fromkeys(("floordiv", "floormod", "truncdiv", "truncmod", "min", "max"), "a b"),
    **dict.fromkeys(("fmod", "pow", "shift_left", "shift_right"), "x y"),
    **dict.fromkeys(("atan2", "copysign"), "x1 x2"),
    "ceildiv": "lhs rhs",
    "fma": "x y z",
}
_NODES = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "FloorDiv": T.floordiv, "FloorMod": T.floormod,
    "Div": lambda a, b: a / b if _is_float(a) or _is_float(b) else T.truncdiv(a, b), "Mod": T.truncmod,
    "EQ": operator.eq, "NE": operator.ne, "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
    "Min": T.min, "Max": T.max,
    "And": lambda a, b: as_condition(a) & as_condition(b), "Or": lambda a, b: as_condition(a) | as_condition(b),
}  # fmt: skip
_BITWISE = {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}

NAMES: dict[str, Any] = {
    **{name: _as_in_tvm(getattr(T, name), names) for name, names in _OPERANDS.items()},
    **{name: _as_in_tvm(function, "a b") for name, function in _NODES.items()},
    **{name: _as_in_tvm(function, "x y") for name, function in _BITWISE.items()},
    **{function.__name__: _as_in_tvm(function) for function in (hypot, ldexp, nextafter)},
    "Not": _as_in_tvm(lambda a: ~as_condition(a)),
    "bitwise_not": _as_in_tvm(lambda x: ~x),
    "cdiv": _as_in_tvm(T.ceildiv, "lhs rhs"),
    "fabs": _as_in_tvm(T.abs),
    "nearbyint": _as_in_tvm(T.round),
    "likely": _as_in_tvm(lambda cond: cond),
    "ignore_loop_partition": _as_in_tvm(lambda predicate: predicate),
    "StringImm": str,
    "Assert": _Assertion,
}
