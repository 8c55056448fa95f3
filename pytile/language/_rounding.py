"""Arithmetic and casts that say how they round: IEEE 754's four modes, and the hardware's approximations."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS
from pytile.core.rounding import MODES
from pytile.errors import CompileError, FailedCheck
from pytile.frontend.arithmetic import apply, select
from pytile.frontend.elementwise import elementwise
from pytile.frontend.promotion import operation_dtype
from pytile.frontend.values import Value, as_value, build, cast, convert, describe, operand
from pytile.frontend.vectors import in_pairs
from pytile.irtools import bits

_SYNONYMS = {"rp": "ru", "rm": "rd"}  # as PTX spells them
_TO_INTEGER = {"rn": "rint", "rz": "trunc", "ru": "ceil", "rd": "floor"}


def as_mode(name: object) -> str:
    if not isinstance(name, str) or _SYNONYMS.get(name, name) not in MODES:
        raise FailedCheck(
            f'Invalid rounding mode {describe(name)}; choose "rn" (nearest), "rz", "ru" (up) or "rd" (down)'
        )
    return _SYNONYMS.get(name, name)


def _reinterpreted(value: Value, dtype: DType) -> Value:
    return build(bits.reinterpret(value.use(), dtype), value)


# --------------------------------------------------------------------------------------- casts


@elementwise
def rounded(thing: object, dtype: DType, mode: str) -> Value:
    """`thing` converted under a rounding mode."""
    x = cast(thing, dtypes.float64) if isinstance(thing, float) else as_value(thing)
    if not dtype.is_float:
        return convert(apply(_TO_INTEGER[mode], x) if x.dtype.is_float and dtype.is_integer else x, dtype)
    if dtype is dtypes.float8_e8m0fnu:
        return _scale(x, mode)
    if mode == "rn" or dtype is x.dtype:
        return cast(x, dtype)
    if dtype.bits == 6:
        raise CompileError(f"a cast to {dtype} rounds to the nearest; leave `round` out")
    if x.dtype.is_integer and x.dtype.bits == 64:  # each half is exact in a float64
        halves = cast(x >> 32, dtypes.float64) * 2.0**32, cast(x & 0xFFFFFFFF, dtypes.float64)
        x = select(x == 0, 0.0, apply(f"add_{mode}", *halves))
    x = cast(x, dtypes.float32 if x.dtype.is_float and x.dtype.bits <= 32 else dtypes.float64)
    if x.dtype.bits <= dtype.bits:
        return cast(x, dtype)
    if x.dtype is dtypes.float32 and (name := f"to_{dtype}_{mode}") in OPERATORS:
        return _reinterpreted(cast(apply(name, _reinterpreted(x, dtypes.uint32)), dtypes.uint16), dtype)
    near = cast(x, dtype)
    size, reached = abs(x), abs(cast(near, x.dtype))
    outwards = as_value(False) if mode == "rz" else x > 0 if mode == "ru" else x < 0
    grows = (reached < size) & (size < float(ml_dtypes.finfo(dtype.numpy).max)) if dtype.bits <= 8 else reached < size
    return _stepped(near, select(outwards, cast(grows, dtypes.int32), -cast(reached > size, dtypes.int32)))


def _stepped(value: Value, steps: Value) -> Value:
    """The float that is so many places further from zero."""
    word = bits.UNSIGNED[value.dtype.bits]
    return _reinterpreted(cast(cast(_reinterpreted(value, word), dtypes.int32) + steps, word), value.dtype)


def _scale(x: Value, mode: str) -> Value:
    above = cast(x, dtypes.float8_e8m0fnu)
    if mode == "rn":
        raise CompileError('a cast to float8_e8m0fnu rounds the magnitude up ("ru") or down ("rz")')
    is_beyond = (cast(above, dtypes.float64) > abs(cast(x, dtypes.float64))) & (above > 2.0**-127)
    return above if mode == "ru" else _stepped(above, -cast(is_beyond, dtypes.int32))


@elementwise
def unsaturated(thing: object, dtype: DType) -> Value:
    """A cast to an 8-bit float, in which an overflow gives infinity, or NaN if there is none."""
    x = as_value(thing)
    near, size = cast(x, dtype), abs(cast(x, dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32))
    overflows = (
        size > 464 if dtype is dtypes.float8_e4m3fn else size >= 61440
    )  # halfway to the next; a tie goes to even
    return _stepped(near, cast(overflows, dtypes.int32))


# ---------------------------------------------------------------------------------- arithmetic


@elementwise
def _operate(name: str, mode: str, *things: object) -> Any:
    operands = [operand(thing) for thing in things]
    typed = [each.dtype for each in operands if isinstance(each, Value)]
    if not typed:
        with np.errstate(all="ignore"):
            return float(OPERATORS[f"{name}_{mode}"].numpy(*map(np.float64, operands)))
    dtype = operation_dtype("div", typed, [each for each in operands if not isinstance(each, Value)])
    if dtype.bits == 16 and mode == "rn" and name in ("add", "mul", "fma"):
        result = apply(name, *(cast(each, dtype) for each in operands))
        return in_pairs([result, result])[0] if name == "fma" else result  # only that one rounds once
    wide = dtypes.float32 if dtype.is_narrow_float else dtype
    values = [cast(each, wide) for each in operands]
    return rounded(build(ir.op(f"{name}_{mode}", *(value.use() for value in values)), *values), dtype, mode)


def ieee_add(x: object, y: object, rounding_mode: str = "rn") -> Any:
    """`x + y`, rounded to the nearest ("rn"), towards zero ("rz"), up ("ru") or down ("rd"), and never fused."""
    return _operate("add", as_mode(rounding_mode), x, y)


def ieee_sub(x: object, y: Any, rounding_mode: str = "rn") -> Any:
    """`x - y`, rounded as by `ieee_add`."""
    return _operate("add", as_mode(rounding_mode), x, _negated(y))


def ieee_mul(x: object, y: object, rounding_mode: str = "rn") -> Any:
    """`x * y`, rounded as by `ieee_add`."""
    return _operate("mul", as_mode(rounding_mode), x, y)


def ieee_fmaf(x: object, y: object, z: object, rounding_mode: str = "rn") -> Any:
    """`x * y + z`, rounded once, as by `ieee_add`."""
    return _operate("fma", as_mode(rounding_mode), x, y, z)


def ieee_fdiv(x: object, y: object, rounding_mode: str = "rn") -> Any:
    """`x / y`, rounded as by `ieee_add`, even under fast math."""
    return _operate("div", as_mode(rounding_mode), x, y)


def ieee_frcp(x: object, rounding_mode: str = "rn") -> Any:
    """`1 / x`, rounded as by `ieee_add`, even under fast math."""
    return _operate("div", as_mode(rounding_mode), 1, x)


def ieee_fsqrt(x: object, rounding_mode: str = "rn") -> Any:
    """The square root, rounded as by `ieee_add`, even under fast math."""
    return _operate("sqrt", as_mode(rounding_mode), x)


def ieee_frsqrt(x: object) -> Any:
    """`1 / sqrt(x)`, rounded once, to the nearest. It takes no float64."""
    return _in_float32("rsqrt_rn", x, None)


@elementwise
def _negated(thing: object) -> Any:
    x = operand(thing)
    return -(cast(x, dtypes.float32) if isinstance(x, Value) and not x.dtype.is_float else x)


@elementwise
def _in_float32(name: str, thing: object, for_float64: str | None) -> Any:
    """An operator that the hardware has for float32 alone."""
    x = operand(thing)
    if not isinstance(x, Value):
        with np.errstate(all="ignore"):
            return float(OPERATORS[name].numpy(np.float64(x)))
    if x.dtype is not dtypes.float64:
        return cast(apply(name, cast(x, dtypes.float32)), operation_dtype("div", [x.dtype], []))
    if for_float64 is None:
        raise CompileError("T.ieee_frsqrt is not supported for float64, which has no such instruction; use T.rsqrt")
    return 1 / x if for_float64 == "rcp" else apply(for_float64, x)


def fast_rcp(x: object) -> Any:
    """`1 / x` in one instruction, within one unit in the last place. Subnormals count as zero."""
    return _in_float32("fast_rcp", x, "rcp")


def fast_exp(x: object) -> Any:
    """`exp`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_exp", x, "exp")


def fast_exp2(x: object) -> Any:
    """`exp2` in one instruction, within two units in the last place. A result that would be subnormal is zero."""
    return _in_float32("flushed_exp2", x, "exp2")


def fast_exp10(x: object) -> Any:
    """`exp10`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_exp10", x, "exp10")


def fast_log(x: object) -> Any:
    """`log`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_log", x, "log")


def fast_log2(x: object) -> Any:
    """`log2`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_log2", x, "log2")


def fast_log10(x: object) -> Any:
    """`log10`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_log10", x, "log10")


def fast_sin(x: object) -> Any:
    """`sin`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_sin", x, "sin")


def fast_cos(x: object) -> Any:
    """`cos`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_cos", x, "cos")


def fast_tan(x: object) -> Any:
    """`tan`, by the hardware's approximation, as under fast math."""
    return _in_float32("fast_tan", x, "tan")
