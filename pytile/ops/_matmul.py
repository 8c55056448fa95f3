"""`matmul`: check the arguments, see them as a batch of matrices, and choose the kernel."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops import _matmul_hopper as hopper
from pytile.ops import _matmul_plain as plain
from pytile.ops import _matmul_plans as plans
from pytile.ops._arrays import dense, empty_like, hopper_sm_count, require_flag, require_float, target_of
from pytile.ops._matmul_plain import BLOCK, Epilogue, Form, Scaling
from pytile.runtime import arrays
from pytile.runtime.library import Array, dense_strides
from pytile.runtime.replays import replayed
from pytile.target import SECTOR_BYTES

FP8 = dtypes.float8_e4m3fn, dtypes.float8_e5m2
_FLOATS = dtypes.float16, dtypes.bfloat16, dtypes.float32
RESULTS = {
    **{dtype: dtype for dtype in (*_FLOATS, dtypes.float64)},
    **dict.fromkeys((dtypes.int8, dtypes.uint8, dtypes.int32), dtypes.int32),
    **dict.fromkeys(FP8, dtypes.float32),
}


class Operand(NamedTuple):
    """A contiguous array, and the shape in which a kernel takes it. That of a `turned` one is its transpose's."""

    array: Array
    shape: tuple[int, ...]
    turned: bool

    def argument(self, rank: int = 3) -> Any:
        shape = self.shape[-rank:]
        return self.array.argument(None if shape == self.array.shape else shape)


@replayed
def run_matmul(
    a: Any,
    b: Any,
    tf32: bool,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    epilogue: Epilogue | None = None,
) -> Any:
    first, second = arrays.describe(a, "a"), arrays.describe(b, "b")
    held = operand_dtypes(first, second, tf32)
    shape, is_scaled = result_shape(first.shape, second.shape), scale_a is not None or scale_b is not None
    left, right = _operands(first, second, shape)
    (_, m, k), n = _upright(left), _upright(right)[2]
    batch = math.prod(shape[: len(shape) - 1 - (len(first.shape) > 1)]) if len(second.shape) > 2 else 1
    if is_scaled and len(second.shape) > 2:
        raise ArgumentError(f"with scales, `b` must be one matrix, not of shape {second.shape}")
    scales = _scales(scale_a, "scale_a", first.shape[:-1], m, k), _scales(scale_b, "scale_b", (), n, k)
    c = empty_like(first, shape, result_dtype(first.dtype, is_scaled, out_dtype))
    added = None if bias is None else _bias(bias, n, c.dtype)
    if not c.size:
        return c.value

    scalings, function = (scales[0][1], scales[1][1]), None if epilogue is None else plain.first_like(epilogue)
    form = Form(held, c.dtype, (left.turned, right.turned), scalings, added and added.dtype, function)
    result = Operand(c, (batch, m, n), False)
    if sm_count := wgmma_sm_count(held[0], left, right, result):
        promotes = held[0] in FP8 or form.scales_steps
        problem = plans.Problem(
            m, n, k * held[0].bytes, c.dtype, right.turned, (_straddles(left), _straddles(right)), promotes
        )
        is_plain = promotes or is_scaled or c.dtype.is_float != held[0].is_float or batch > 1 or m <= plans.FEW_ROWS
        if not is_plain and (schedule := plans.choose_schedule(problem, sm_count)):
            arguments = *(each.argument(2) for each in (left, right, result)), added and added.argument()
            plain.kernel_of(hopper.program, form, schedule.plan)(*arguments, schedule.clusters)
            return c.value
        plan, slices = plans.choose_plain(batch, problem, held[0], sm_count)
    else:
        plan, slices = plans.choose_portable(batch, m, n, held[0], target_of(c)), 1
    others = scales[0][0], scales[1][0], added and added.argument(), slices
    plain.kernel_of(plain.program, form, plan)(left.argument(), right.argument(), result.argument(), *others)
    return c.value


def operand_dtypes(a: Array, b: Array, tf32: bool) -> tuple[DType, DType]:
    """As the tiles hold them."""
    if a.dtype not in RESULTS:
        raise ArgumentError(f"`a` has dtype {a.dtype}; a matmul takes {', '.join(RESULTS)}")
    if b.dtype is not a.dtype and not (a.dtype in FP8 and b.dtype in FP8):
        raise ArgumentError(f"`b` must be {a.dtype}, to match `a`, not {b.dtype}")
    is_short = require_flag(tf32, "tf32") and a.dtype is dtypes.float32
    return (dtypes.tfloat32, dtypes.tfloat32) if is_short else (a.dtype, b.dtype)


def result_dtype(operand: DType, is_scaled: bool, asked: Any) -> DType:
    usual = dtypes.float32 if is_scaled and operand.is_integer else RESULTS[operand]
    if asked is not None and dtypes.lookup(asked) not in (usual, *_FLOATS):
        raise ArgumentError(f"`out_dtype` must be one of {', '.join(dict.fromkeys((usual, *_FLOATS)))}, not {asked!r}")
    return usual if asked is None else T.dtype(asked)


def result_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """A vector counts as a row of `a`, or as a column of `b`, and that axis is left out."""
    if not a or not b:
        raise ArgumentError(f"`{'b' if a else 'a'}` must have an axis")
    if (depth := b[max(len(b) - 2, 0)]) != a[-1]:
        raise ArgumentError(f"`b` must have {a[-1]} rows, to match `a`, not {depth}")
    rank = max(len(a), len(b)) - 2
    ours, theirs = ((1,) * (rank - len(shape[:-2])) + tuple(shape[:-2]) for shape in (a, b))
    if any(x != y and x != 1 and y != 1 for x, y in zip(ours, theirs)):
        raise ArgumentError(f"the batch axes of `b`, {tuple(b[:-2])}, do not broadcast with {tuple(a[:-2])} of `a`")
    return *(y if x == 1 else x for x, y in zip(ours, theirs)), *a[-2:-1], *b[1:][-1:]


def _operands(a: Array, b: Array, result: tuple[int, ...]) -> tuple[Operand, Operand]:
    """Each with the result's batch, or with a batch of 1. Against one matrix, all of `a` is one too."""
    if len(b.shape) > 2:
        batch = result[: len(result) - 1 - (len(a.shape) > 1)]
        return matrices(_broadcast(a, batch, "a"), "a"), matrices(_broadcast(b, batch, "b"), "b")
    left = (
        matrices(a, "a")
        if len(a.shape) < 3
        else Operand(dense(a, "a"), (1, math.prod(a.shape[:-1]), a.shape[-1]), False)
    )
    return left, matrices(b, "b") if b.shape[1:] else Operand(dense(b, "b"), (1, 1, *b.shape), True)


def _broadcast(array: Array, batch: tuple[int, ...], name: str) -> Array:
    """A copy, if it is repeated along only some of the batch's axes."""
    if math.prod(array.shape[:-2]) in (1, math.prod(batch)):
        return array
    shape, added = (*batch, *array.shape[-2:]), len(batch) + 2 - len(array.shape)
    strides = [0] * added + [step * (extent > 1) for extent, step in zip(array.shape, array.strides)]
    return dense(array._replace(shape=shape, strides=tuple(strides)), name)


def matrices(array: Array, name: str, turned: bool | None = None) -> Operand:
    """The array itself if it or its transpose is contiguous, and `turned` allows that one; otherwise a copy."""
    *batch, rows, columns = array.shape if array.shape[1:] else (1, *array.shape)
    shape = (*batch, columns, rows)
    strides = (*array.strides[:-2], *array.strides[:-3:-1])
    if turned is None:
        steps = zip(shape, strides, dense_strides(shape))
        turned = min(rows, columns) > 1 and all(own == usual for extent, own, usual in steps if extent > 1)
    if turned:
        value = array.value.swapaxes(-1, -2) if array.library.has_views else array.value
        array = (
            arrays.describe(value, name) if array.library.has_views else array._replace(shape=shape, strides=strides)
        )
    return Operand(dense(array, name), (math.prod(batch), *(shape[-2:] if turned else (rows, columns))), turned)


def _upright(operand: Operand) -> tuple[int, int, int]:
    batch, rows, columns = operand.shape
    return (batch, columns, rows) if operand.turned else (batch, rows, columns)


def wgmma_sm_count(dtype: DType, a: Operand, b: Operand, c: Operand) -> int:
    """How many SMs there are, if TMA and wgmma can serve; else 0. wgmma reads only 16-bit operands across K."""
    suits = dtype.bytes == 2 or ((dtype.bytes == 1 or dtype is dtypes.tfloat32) and b.turned and not a.turned)
    return hopper_sm_count(*(each.array._replace(shape=each.shape) for each in (a, b, c))) if suits else 0


def _straddles(operand: Operand) -> bool:
    return bool((operand.array.address | operand.shape[2] * operand.array.dtype.bytes) % SECTOR_BYTES)


def _bias(value: Any, columns: int, result: DType) -> Array:
    bias = dense(value, "bias")
    if bias.shape != (columns,):
        raise ArgumentError(f"`bias` must have shape ({columns},), not {bias.shape}")
    if result.is_float:
        require_float(bias, "bias")
    elif not bias.dtype.is_integer:
        raise ArgumentError(f"`bias` must hold integers, as the result does, not {bias.dtype}; or give an `out_dtype`")
    return bias


def _scales(value: Any, name: str, leading: tuple[int, ...], outer: int, k: int) -> tuple[Any, Scaling | None]:
    """The kernel's argument, and its meaning. `leading` are the axes of the operand that count as its rows."""
    if value is None:
        return None, None
    array = arrays.describe(value, name)
    if array.dtype is not dtypes.float32:
        raise ArgumentError(f"`{name}` must be float32, not {array.dtype}")
    if array.size == 1 or (len(leading) > 1 and array.shape[:-1] == leading):
        shape: tuple[int, ...] = (1, 1) if array.size == 1 else (outer, array.shape[-1])
        argument = dense(array, name).argument(shape)
    else:
        shape, argument = array.shape, array.argument()
    order = slice(None, None, 1 if name == "scale_a" else -1)
    sharers, steps = {T.ceildiv(outer, BLOCK): BLOCK, outer: 1, 1: 0}, dict.fromkeys((1, T.ceildiv(k, BLOCK)))
    if len(shape) != 2 or shape[order][0] not in sharers or shape[order][1] not in steps:
        choices = " by ".join([" or ".join(map(str, each)) for each in (sorted(sharers), steps)][order])
        raise ArgumentError(f"`{name}` must have one element, or be {choices}, not of shape {array.shape}")
    return argument, Scaling(sharers[shape[order][0]], shape[order][1] > 1)
