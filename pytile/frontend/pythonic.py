"""Python's own functions of numbers, on run-time values."""

from __future__ import annotations

from pytile.core import dtypes
from pytile.frontend.arithmetic import apply
from pytile.frontend.values import Scalar, Value, cast, operand


def extremum(name: str, a: object, b: object) -> object:
    """`min(a, b)` or `max(a, b)`: the first, unless the second is beyond it. So a NaN is kept only if it is first."""
    operands = [operand(a), operand(b)]
    if not any(isinstance(each, Value) for each in operands):
        return {"min": min, "max": max}[name](operands)
    return apply(f"{name}_first", *operands)


def to_float(scalar: Scalar) -> Value:
    """`float(x)`."""
    value = scalar.value()
    if value.dtype.is_float:
        return value if value.dtype.bits >= 32 else cast(value, dtypes.float32)
    return apply("mul", value, 1.0)
