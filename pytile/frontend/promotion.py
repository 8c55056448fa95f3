"""The dtype in which an operation is done, when some operands are Python numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from pytile.core import dtypes
from pytile.core.conversions import scalar
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.errors import CompileError

Number = int | float
_MODULAR = frozenset({"add", "sub", "mul", "bitand", "bitor", "bitxor"})  # a wrapped operand gives the same result
_KEEP_BOOL = frozenset({"bitand", "bitor", "bitxor", "min", "max", "and", "or", "not"}) | {
    f"{extremum}_{kind}" for extremum in ("min", "max") for kind in ("nan", "first")
}
BY_VALUE = frozenset({"lt", "le", "eq", "ne"})


def _holding(low: int, high: int) -> DType | None:
    return next((d for d in (dtypes.int32, dtypes.int64, dtypes.uint64) if d.min <= low and high <= d.max), None)


def _holds_integers(dtype: DType, typed: Sequence[DType], numbers: Sequence[Number]) -> bool:
    """Whether a narrow float holds each integer among the operands exactly."""
    if any(each.is_integer and each.bytes >= dtype.bytes for each in typed):
        return False
    return all(float(scalar(number, dtype)) == number for number in numbers)


def common_dtype(typed: Sequence[DType], numbers: Sequence[Number], modular: bool = False) -> DType:
    """Where typed values and Python numbers meet. An integer that does not fit widens the type."""
    dtype = reduce(dtypes.promote, typed).computed_as if typed else dtypes.bool_
    if any(type(number) is float for number in numbers):
        return dtype if dtype is dtypes.float64 else dtypes.float32
    if dtype.is_float:
        return dtypes.float32 if dtype.is_narrow_float and not _holds_integers(dtype, typed, numbers) else dtype
    for number in numbers:
        if dtype.min <= number <= dtype.max and (dtype.is_integer or type(number) is bool):
            continue
        wider = _holding(int(min(dtype.min, *numbers)), int(max(dtype.max, *numbers)))
        if wider is not None:
            return wider
        if not (modular and dtype.bits == 64 and dtypes.int64.min <= number <= dtypes.uint64.max):
            raise CompileError(f"no integer type holds both {number} and every {dtype}; cast one of them")
    return dtype


def operation_dtype(name: str, typed: Sequence[DType], numbers: Sequence[Number]) -> DType:
    """The dtype to which the operands of an entry of the operator table are cast."""
    if name == "bitand" and any(dtypes.int64.max < number <= dtypes.uint64.max for number in numbers):
        typed = [dtypes.uint64 if each.is_integer else each for each in typed]  # whatever it masks, that is the result
    dtype = common_dtype(typed, numbers, name in _MODULAR)
    operator = OPERATORS[name]
    if dtype.is_float:
        if not operator.c_float:
            raise CompileError(f"the operation `{name}` takes integers, not {dtype}; cast or reinterpret the value")
        return dtype
    if name in BY_VALUE:
        # C would compare -1 with an unsigned value as a huge number.
        if dtype.kind == "uint" and any(operand.kind == "int" for operand in typed):
            return _holding(-1, dtype.max) or dtype
        return dtype
    if dtype is dtypes.bool_ and name in _KEEP_BOOL:
        return dtype
    if not operator.c_int:
        return dtypes.float32
    return dtypes.int32 if dtype is dtypes.bool_ else dtype
