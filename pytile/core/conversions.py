"""Casts on NumPy values: the definition that folded constants, the interpreter and the headers share."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DType

_LARGEST = {dtypes.float8_e4m3fn: np.float32(448), dtypes.float8_e5m2: np.float32(57344)}


def convert(value: Any, to: DType) -> Any:
    """A NumPy array or scalar, cast to `to`.

    Integers wrap. Floats become integers by truncation, saturating, with NaN as 0. Everything
    becomes a float by one rounding to nearest even. An 8-bit float saturates, infinities included.
    """
    source = value.dtype
    if source == to.numpy:
        return value
    from_float = source.kind not in "biu"
    with np.errstate(all="ignore"):
        if from_float and source.itemsize < 4:
            value = value.astype(np.float32)
        if from_float and to.is_integer:
            return _truncate(value, to)
        if to.is_narrow_float:
            value = _to_odd_float32(value)
        if largest := _LARGEST.get(to):
            value = np.clip(value, -largest, largest)
        return value.astype(to.numpy)


def _truncate(value: Any, to: DType) -> Any:
    whole = np.trunc(value.astype(np.float64))
    above, below = whole >= float(to.max), whole <= float(to.min)
    inside = np.where(above | below | np.isnan(whole), 0, whole).astype(to.numpy)
    return np.where(above, to.numpy.type(to.max), np.where(below, to.numpy.type(to.min), inside))[()]


def _to_odd_float32(value: Any) -> Any:
    """Round to float32 with inexact results made odd, so that a second rounding equals a single one."""
    if value.dtype == np.float32 or value.dtype.itemsize < 4:
        return value.astype(np.float32)
    if value.dtype.kind in "iu" and value.dtype.itemsize == 8:
        low = value & value.dtype.type(0xFFF)
        sticky = (value - low) | np.where(low != 0, 0x800, 0).astype(value.dtype)
        value = np.where(np.abs(value.astype(np.float64)) >= 2.0**53, sticky, value)
    exact = np.asarray(value, np.float64)
    near = exact.astype(np.float32)
    inexact = (near != exact) & ~np.isnan(exact)
    bits = near.view(np.uint32) - (np.abs(near) > np.abs(exact)).astype(np.uint32)
    return np.asarray(bits | inexact.astype(np.uint32)).view(np.float32)[()]


def scalar(value: int | float, dtype: DType) -> Any:
    """A Python number as a NumPy scalar of `dtype`, by the rules of `convert`."""
    if dtype.is_float and abs(value) <= 256 and (dtype.bits >= 32 or value == int(value)):
        return dtype.numpy.type(float(value))  # the usual constants: these cannot overflow, or round twice
    if isinstance(value, int):
        if dtype.is_integer:
            return dtype.numpy.type(dtype.wrap(value))
        if dtypes.int64.min <= value <= dtypes.uint64.max:
            return convert(np.int64(value) if value < 0 else np.uint64(value), dtype)
    return convert(np.float64(value), dtype)


def python_value(value: Any, dtype: DType) -> int | float:
    """A NumPy scalar of `dtype` as the Python number that equals it."""
    return float(value) if dtype.is_float else int(value) if dtype.is_integer else bool(value)
