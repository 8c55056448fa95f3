"""Casts on NumPy values: the definition that folded constants, the interpreter and the headers share."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DType

_SATURATING = (dtypes.float8_e4m3fn, dtypes.float8_e5m2, *(each for each in dtypes.STORAGE_ONLY if each.is_float))
_LARGEST = {dtype: np.float32(ml_dtypes.finfo(dtype.numpy).max) for dtype in _SATURATING}
_NIBBLES = (dtypes.int4.numpy, dtypes.uint4.numpy)


def convert(value: Any, to: DType) -> Any:
    """A NumPy array or scalar, cast to `to`.

    Integers wrap. Floats become integers by truncation, saturating, with NaN as 0. Everything
    becomes a float by one rounding to nearest even. A float of 8 bits or fewer saturates, infinities included,
    and one that has no NaN gives its largest value instead. float8_e8m0fnu rounds the magnitude up.
    """
    source = value.dtype
    if source == to.numpy:
        return value
    if source.kind == "V" and source in _NIBBLES:
        return convert(value.astype(np.int8), to)
    from_float = source.kind not in "biu"
    with np.errstate(all="ignore"):
        if from_float and source.itemsize < 4:
            value = value.astype(np.float32)
        if from_float and to.is_integer:
            return _truncate(value, to)
        if to.is_narrow_float:
            value = _to_odd_float32(value)
        if to is dtypes.float8_e8m0fnu:
            return _power_above(value)
        if largest := _LARGEST.get(to):
            value = np.clip(value, -largest, largest) if to.bits == 8 else np.fmax(np.fmin(value, largest), -largest)
        return value.astype(to.numpy)


def _power_above(value: Any) -> Any:
    size = np.asarray(value).view(np.uint32) & 0x7FFFFFFF
    code = np.where(size <= 0x400000, 0, np.minimum((size + 0x7FFFFF) >> 23, 0xFE))  # 2**-127 is subnormal
    return np.where(np.isnan(value), 0xFF, code).astype(np.uint8).view(dtypes.float8_e8m0fnu.numpy)[()]


def _truncate(value: Any, to: DType) -> Any:
    whole = np.trunc(value.astype(np.float64))
    if to.is_packed:
        return np.clip(np.nan_to_num(whole), to.min, to.max).astype(np.int8).astype(to.numpy)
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
    if dtype.is_float and abs(value) <= 256 and (dtype.bits >= 32 or (dtype.bits == 16 and value == int(value))):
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
