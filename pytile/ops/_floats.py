"""Floats with their exponents apart, which no product takes out of range. An exponent is a float as well."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import pytile.language as T
from pytile.core.dtypes import DType


class Format(NamedTuple):
    integer: DType  # of the same width
    digits: int  # of the fraction
    bias: int


def format_of(dtype: DType) -> Format:
    info = np.finfo(dtype.numpy)
    return Format(T.dtype(f"int{dtype.bits}"), info.nmant, info.maxexp - 1)


def select(condition: Any, first: Any, second: Any) -> Any:
    """Both sides are computed first, so that the choice is one instruction and no branch."""
    return T.bind(T.Select(T.bind(condition), T.bind(first), T.bind(second)))


def split(x: Any) -> tuple[Any, Any]:
    """(m, e) for which x is m * 2^e, with |m| in [1, 2). Zeros, infinities and NaN have an `e` of 0."""
    _, digits, bias = format_of(x.dtype)
    is_subnormal = T.bind((T.abs(x) < 2.0 ** (1 - bias)) & (x != 0))
    mantissa, exponent = split_normal(select(is_subnormal, x * 2.0**digits, x))
    return mantissa, exponent - select(is_subnormal, digits, 0)


def split_normal(x: Any) -> tuple[Any, Any]:
    """The same, for an `x` that is not subnormal."""
    integer, digits, bias = format_of(x.dtype)
    bits = T.reinterpret(x := T.bind(x), integer)
    exponent = select((x != 0) & T.isfinite(x), (bits >> digits & 2 * bias + 1) - bias, 0)
    return T.reinterpret(integer(bits - (exponent << digits)), x.dtype), x.dtype(exponent)


def power_of_two(exponent: Any) -> Any:
    """Exactly, for a whole number that gives a normal one. The sum leaves it in the lowest bits."""
    integer, digits, bias = format_of(exponent.dtype)
    return T.reinterpret(integer(T.reinterpret(exponent + (2.0**digits + bias), integer) << digits), exponent.dtype)


def scaled(mantissa: Any, exponent: Any) -> Any:
    """The inverse of `split`, which overflows and underflows as any rounding does."""
    bias = format_of(mantissa.dtype).bias
    first = T.bind(T.clamp(exponent, 1 - bias, bias))
    return mantissa * power_of_two(first) * power_of_two(T.clamp(exponent - first, 1 - bias, bias))
