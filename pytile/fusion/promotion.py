"""The dtypes of a fusion's operations, which are NumPy's and not those of a kernel's scalars.

The two differ only where NumPy has no answer. bfloat16 and the 8-bit floats, which it lacks, follow its rules for
float16. A Python number that is too large for an array, at which NumPy raises or warns, widens the result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from functools import cache, reduce
from typing import Any

import ml_dtypes
import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.frontend.values import Value, as_dtype, as_value, cast

Number = int | float
_COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne)
_LOGICAL = (operator.add, operator.mul, operator.abs)  # of bools, these give bools
_SIGNED = (operator.sub, operator.neg)  # of bools, NumPy refuses these


def result_type(typed: Sequence[DType], numbers: Collection[Number] = ()) -> DType:
    """Where arrays and Python numbers meet. A number has a say only if it is of a higher kind, or does not fit."""
    dtype = reduce(_promote, typed) if typed else dtypes.bool_
    if not dtype.is_float and any(type(number) is float for number in numbers):
        return dtypes.float64
    if dtype is dtypes.bool_ and any(type(number) is int for number in numbers):
        dtype = dtypes.int64
    if all(_holds(dtype, number) for number in numbers):
        return dtype
    if dtype.is_float:
        return dtypes.float32 if all(_holds(dtypes.float32, number) for number in numbers) else dtypes.float64
    wanted = [*numbers, *((dtype.min, dtype.max) if typed else ())]
    wider = (dtypes.int32, dtypes.int64, dtypes.uint64)
    return next((each for each in wider if all(_holds(each, number) for number in wanted)), dtype)


def evaluate(
    function: Callable[..., Any], call: Callable[..., Any], operands: Sequence[Value | Number], dtype: DType
) -> Value:
    """`call(*operands)`, which applies a function of scalars, as NumPy would if the operands meet in `dtype`."""
    typed = [each.dtype for each in operands if isinstance(each, Value)]
    numbers = [each for each in operands if not isinstance(each, Value)]
    are_whole = not any(each.is_float for each in typed) and float not in map(type, numbers)
    if are_whole and function in _COMPARISONS:
        if dtype.is_float or not all(_holds(dtype, number) for number in numbers):
            return _compare_unlike(function, *operands)
    if not dtype.is_float and function is operator.truediv:
        dtype = dtypes.float64
    result = _in_dtype(call, operands, dtype)
    if result.dtype.is_float and not dtype.is_float:
        floats = [dtypes.float64] if function is operator.pow else [_float_for(each) for each in typed]
        return _in_dtype(call, operands, result_type(floats, numbers))
    if dtype is dtypes.bool_ and result.dtype.is_integer and function not in _SIGNED:
        return cast(result, dtype if function in _LOGICAL else dtypes.int8)
    return result


def _in_dtype(call: Callable[..., Any], operands: Sequence[Value | Number], dtype: DType) -> Value:
    """A number that would vanish in `dtype`, as 1e-8 does in float16, has the work done in a wider one."""
    least = min((abs(each) for each in operands if type(each) is float and each), default=math.inf)
    choices = (dtype, dtypes.promote(dtype, dtypes.float32)) if dtype.is_float else ()
    working = next((each for each in choices if least >= _range(each)[0]), dtypes.float64 if choices else dtype)
    result = as_value(call(*(each if isinstance(each, int) else cast(each, working) for each in operands)))
    return cast(result, dtype) if result.dtype.kind == dtype.kind else result


def _compare_unlike(comparison: Callable[..., Any], a: Value | Number, b: Value | Number) -> Value:
    """Compare integers that no one dtype holds."""
    if not isinstance(a, Value) or not isinstance(b, Value):  # the number is beyond every element, and so beyond 0
        return as_value(comparison(*(0 if isinstance(each, Value) else each for each in (a, b))))
    return comparison(a, b)  # which the language does by value


@cache
def _promote(a: DType, b: DType) -> DType:
    if not a.is_float and not b.is_float:
        return as_dtype(np.promote_types(a.numpy, b.numpy))
    kind, other = (a, b) if a.is_float else (b, a)
    if other.is_integer and not (kind is dtypes.bfloat16 and other.bits == 8):
        other = _float_for(other)
    return dtypes.promote(kind, other)


def _float_for(dtype: DType) -> DType:
    """The narrowest of NumPy's floats that it takes to hold an integer type."""
    return as_dtype(np.promote_types(dtype.numpy, np.float16))


def _holds(dtype: DType, number: Number) -> bool:
    if dtype.is_float:
        return not _range(dtype)[1] < abs(number) < math.inf
    return dtype.min <= number <= dtype.max


@cache
def _range(dtype: DType) -> tuple[float, float]:
    """The least normal magnitude of a float type, and the greatest."""
    info = ml_dtypes.finfo(dtype.numpy)
    return float(info.smallest_normal), float(info.max)
