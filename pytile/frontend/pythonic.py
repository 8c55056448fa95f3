"""Python's own functions of numbers, on run-time values."""

from __future__ import annotations

from pytile import dtypes
from pytile.frontend.values import Scalar, Value, apply, cast, operand, split


def extremum(name: str, a: object, b: object) -> object:
    """`min(a, b)` or `max(a, b)`: the first, unless the second is beyond it. So a NaN is kept only if it is first."""
    operands = [operand(a), operand(b)]
    if not any(isinstance(each, Value) for each in operands):
        return {"min": min, "max": max}[name](operands)
    typed, _ = split(operands)
    if {"int", "uint"} <= {dtype.kind for dtype in typed} and dtypes.promote(*typed).kind == "uint":
        wider = dtypes.promote(*typed)
        if wider is dtypes.uint64:  # no type holds both, but the result is like one of them
            signed, unsigned = operands if typed[0].kind == "int" else operands[::-1]
            if name == "max":
                return apply("max", cast(apply("max", signed, 0), wider), unsigned)
            return apply("min", cast(apply("min", unsigned, dtypes.int64.max), dtypes.int64), signed)
        operands = [cast(each, dtypes.int64 if wider.bits == 32 else dtypes.int32) for each in operands]
    return apply(f"{name}_first", *operands)


def to_float(scalar: Scalar) -> Value:
    """`float(x)`."""
    value = scalar.value()
    if value.dtype.is_float:
        return value if value.dtype.bits >= 32 else cast(value, dtypes.float32)
    return apply("mul", value, 1.0)
