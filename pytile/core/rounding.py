"""IEEE 754's operations under each rounding mode, on NumPy values, exactly.

A float32 result is first found in float64 with inexact results made odd, which no second rounding can then spoil.
A float64 result is found in rational numbers.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

MODES = ("rn", "rz", "ru", "rd")  # to the nearest even, towards zero, up and down
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
    "sqrt": np.sqrt,
}
ARITIES = {"add": 2, "mul": 2, "div": 2, "fma": 3, "sqrt": 1}


def operate(name: str, mode: str, *operands: Any) -> Any:
    """One of the operations, on float32s or on float64s."""
    if mode == "rd" and name in ("add", "fma"):  # only there does an exact sum of zero become -0
        first, *factors, last = operands
        return -operate(name, "ru", -first, *factors, -last)
    if operands[0].dtype == np.float64:
        return np.vectorize(lambda *xs: _in_rationals(name, mode, xs), otypes=[np.float64])(*operands)[()]
    return narrowed(to_odd(name, *operands), np.dtype(np.float32), mode)


def to_odd(name: str, *operands: Any) -> Any:
    """An operation on float32s, or on narrower floats, as a float64 that rounds as the true result does."""
    *factors, last = wide = [np.asarray(each).astype(np.float64) for each in operands]
    near = np.asarray(_FORMULAS[name](*wide))
    if name not in ("add", "fma"):
        return near  # a product is exact, and an inexact quotient or root is never so close to a float32
    first = math.prod(factors)
    taken = near - first
    error = (first - (near - taken)) + (last - taken)  # Knuth's two-sum
    is_even = near.view(np.uint64) % 2 == 0
    return np.where(np.isfinite(near) & (error != 0) & is_even, np.nextafter(near, error * np.inf), near)


def narrowed(value: Any, dtype: np.dtype[Any], mode: str) -> Any:
    """Floats, rounded to a narrower format that has infinities."""
    near = np.asarray(value).astype(dtype)
    if mode == "rn":
        return near[()]
    gap = np.abs(near.astype(value.dtype)) - np.abs(value)
    outwards = (mode != "rz") & (np.signbit(value) == (mode == "rd"))
    step = np.where(outwards, gap < 0, -(gap > 0).astype(np.int8))  # in the order of the bits, which is by magnitude
    bits = near.view(f"i{dtype.itemsize}")
    return np.asarray(bits + step.astype(bits.dtype)).view(dtype)[()]


def _in_rationals(name: str, mode: str, operands: tuple[float, ...]) -> float:
    near = float(_FORMULAS[name](*map(np.float64, operands)))
    if not all(map(math.isfinite, operands)):
        is_huge_product = name == "fma" and all(map(math.isfinite, operands[:2]))
        return operands[2] if is_huge_product else near
    if (name == "div" and not operands[1]) or (name == "sqrt" and operands[0] <= 0):
        return near
    if name == "sqrt":
        excess = Fraction(near) ** 2 - Fraction(operands[0])
    elif (exact := _FORMULAS[name](*map(Fraction, operands))) == 0:
        return near if near == 0 else 0.0
    else:
        overflows = abs(exact) >= Fraction(sys.float_info.max) + Fraction(math.ulp(sys.float_info.max)) / 2
        near = math.copysign(math.inf if overflows else float(exact), -1 if exact < 0 else 1)
        excess = Fraction(1 if exact > 0 else -1) if overflows else Fraction(near) - exact
    is_up = mode == "ru" or (mode == "rz" and math.copysign(1, near) < 0)
    if mode == "rn" or (excess >= 0 if is_up else excess <= 0):
        return near
    return math.nextafter(near, math.inf if is_up else -math.inf)
