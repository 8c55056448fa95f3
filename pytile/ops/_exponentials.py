"""The exponentials of a softmax, for scalars and tile values."""

from __future__ import annotations

import math
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType

_LOG2E = math.log2(math.e)
_HEADROOM = 32  # binades, which keep the subnormals of bfloat16 from being flushed


def shift(peak: Any) -> Any:
    """What to take off before exp: the peak, unless everything so far is masked."""
    return T.where(peak == -math.inf, 0, peak)


def exp_for(dtype: DType, power: Any) -> Any:
    """exp, as closely as data of this dtype needs."""
    return T.exp2(power * _LOG2E) if dtype.is_narrow_float else T.exp(power)


def summand(power: Any) -> Any:
    """exp, for a sum that also has a term of 1. A term shrinks faster than its relative error grows."""
    return T.exp(power) if power.dtype is T.float64 else T.fast_exp2(power * _LOG2E)


def times_exp(dtype: DType, factor: Any, power: Any) -> Any:
    """factor * exp(power), as closely as data of this dtype needs, for a power of at most 0 and a factor near 1."""
    if not dtype.is_narrow_float:
        return factor * T.exp(power)
    return factor * 2.0**-_HEADROOM * T.fast_exp2(T.fma(power, _LOG2E, _HEADROOM))
