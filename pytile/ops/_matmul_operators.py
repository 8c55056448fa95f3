"""`matmul` and `grouped_matmul` as operators. Their backward passes are made of the same two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.fusion import fuse
from pytile.ops import _grouped_matmul, _matmul
from pytile.ops._arrays import require_flag
from pytile.ops._matmul_plain import BLOCK, Epilogue, first_like
from pytile.ops._registration import Batching, Framework, Gradient, along, as_rows, define, optional, wide, widened
from pytile.runtime import dynamo


def matmul(
    F: Framework, a: Any, b: Any, tf32: bool, bias: Any, scale_a: Any, scale_b: Any, out_dtype: Any, epilogue: Any
) -> Any:
    others = optional(F, bias, "bias"), optional(F, scale_a, "scale_a"), optional(F, scale_b, "scale_b")
    arguments = F.as_array(a, "a"), F.as_array(b, "b"), require_flag(tf32, "tf32"), *others, _own_dtype(F, out_dtype)
    return F.apply("matmul", *arguments) if epilogue is None else F.matmul_with_epilogue(F, arguments, epilogue)


def grouped_matmul(F: Framework, a: Any, b: Any, offsets: Any, tf32: bool, out_dtype: Any) -> Any:
    tensors = F.as_array(a, "a"), F.as_array(b, "b"), F.as_array(offsets, "offsets")
    return F.apply("grouped_matmul", *tensors, require_flag(tf32, "tf32"), _own_dtype(F, out_dtype))


def before_epilogue(F: Framework, arguments: Sequence[Any]) -> tuple[Any, bool]:
    """The sums; and whether they are float32 in place of float16, into whose range an epilogue may bring one back."""
    widens = (arguments[6] or arguments[0].dtype) == F.xp.float16
    return F.apply("matmul", *arguments[:6], F.xp.float32 if widens else arguments[6], widens), widens


def then_epilogue(F: Framework, arguments: Sequence[Any], epilogue: Epilogue) -> Any:
    """With the epilogue as a launch of its own, which has a gradient."""
    sums, narrows = before_epilogue(F, arguments)
    return _apply_epilogue(sums, epilogue, narrows)


@dynamo.opaque
def _apply_epilogue(c: Any, epilogue: Epilogue, narrows: bool) -> Any:
    return _applied(c, first_like(epilogue), narrows)


@fuse
def _applied(x: Any, epilogue: Epilogue, narrows: bool) -> Any:
    return epilogue(x.astype(dtypes.accumulator(x.dtype))).astype(dtypes.float16 if narrows else x.dtype)


def _own_dtype(F: Framework, dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, F.xp.dtype):
        return dtype
    found = getattr(F.xp, str(getattr(dtype, "__name__", dtype)), None)
    if not isinstance(found := getattr(found, "dtype", found), F.xp.dtype):
        raise ArgumentError(f"`out_dtype` must be a dtype, not {dtype!r}")
    return found


def _empty_result(a: Any, shape: tuple[int, ...], is_scaled: bool, out_dtype: Any) -> Any:
    dtype = dtypes.lookup(a.dtype)
    known = dtype and dtype in _matmul.RESULTS and _matmul.result_dtype(dtype, is_scaled, out_dtype).as_torch()
    return a.new_empty(shape, dtype=known or a.dtype)


def _matmul_like(
    F: Framework,
    a: Any,
    b: Any,
    tf32: bool,
    bias: Any = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out_dtype: Any = None,
    widens: bool = False,
) -> Any:
    is_scaled = scale_a is not None or scale_b is not None
    return _empty_result(a, _matmul.result_shape(a.shape, b.shape), is_scaled, out_dtype)


def _grouped_like(F: Framework, a: Any, b: Any, offsets: Any, tf32: bool, out_dtype: Any = None) -> Any:
    return _empty_result(a, _grouped_matmul.result_shape(a.shape, b.shape, offsets.shape), False, out_dtype)


def _common(F: Framework, dy: Any, a: Any, is_scaled: bool = False) -> Any:
    """The dtype of a backward pass's products: the operands' if it has the range, and else one as precise as `dy`."""
    lacks_range = a.dtype == F.xp.float16 and (is_scaled or dy.dtype != a.dtype)
    if a.dtype.itemsize > 1 and F.is_float(a) and not lacks_range:
        return a.dtype
    return F.xp.bfloat16 if dy.dtype == F.xp.bfloat16 else F.xp.float32


def _allows_tf32(F: Framework, dy: Any, a: Any) -> bool:
    """Whether only the range of `dy` keeps the products from float16, whose precision tf32 has."""
    return a.dtype == F.xp.float16 and dy.dtype == F.xp.float32


def _products(F: Framework, needed: tuple[bool, bool], dy: Any, a: Any, b: Any, tf32: bool) -> tuple[Any, Any]:
    """The gradients of a @ b, for operands of two axes or more."""

    def times(x: Any, y: Any) -> Any:
        return F.apply("matmul", x, y, tf32)

    da = F.sum_to(times(dy, b.mT), a.shape) if needed[0] else None
    if not needed[1]:
        return da, None
    if b.ndim == 2:
        a, dy = as_rows(a), as_rows(dy)
    # As with x @ weight.T: the weight's gradient then needs no copy.
    return da, F.sum_to(times(dy.mT, a).mT if F.is_transposed(b) else times(a.mT, dy), b.shape)


def _spread(F: Framework, scales: Any, x: Any) -> Any:
    """An operand's scales, so that they broadcast over it."""
    if math.prod(scales.shape) == 1:
        return scales.reshape(())
    if scales.ndim < x.ndim:  # for the rows of all its leading axes
        return F.xp.broadcast_to(_spread(F, scales, as_rows(x)), as_rows(x).shape).reshape(x.shape)
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, x.shape[axis]):
            scales = F.repeat(scales, BLOCK, axis)[along(axis, slice(x.shape[axis]))]
    return scales


def _gathered(F: Framework, gradient: Any, scales: Any) -> Any:
    """The sum over the elements that share each scale."""
    if math.prod(scales.shape) == 1:
        return gradient.sum().reshape(scales.shape)
    gradient = as_rows(gradient) if scales.ndim < gradient.ndim else gradient
    for axis in (gradient.ndim - 2, gradient.ndim - 1):
        if (count := scales.shape[axis]) not in (1, gradient.shape[axis]):
            before, after = gradient.shape[:axis], gradient.shape[axis + 1 :]
            padding = F.zeros((*before, count * BLOCK - gradient.shape[axis], *after), gradient)
            gradient = F.xp.concatenate([gradient, padding], axis).reshape(*before, count, BLOCK, *after).sum(axis + 1)
    return F.sum_to(gradient, scales.shape)


def _matmul_backward(
    F: Framework,
    needed: tuple[bool, ...],
    dy: Any,
    a: Any,
    b: Any,
    bias: Any,
    scale_a: Any,
    scale_b: Any,
    tf32: bool,
    _: Any,
    widens: bool,
) -> tuple[Any, ...]:
    """If it `widens`, the caller's result is float16, so the products need no more range than that."""
    dy = F.cast(dy, F.xp.float16) if widens else dy
    needs_a, needs_b, _, needs_bias, needs_scale_a, needs_scale_b = (*needed, False, False, False)[:6]
    dtype, tf32 = _common(F, dy, a, scale_a is not None or scale_b is not None), tf32 or _allows_tf32(F, dy, a)
    dbias = as_rows(dy[..., None] if b.ndim == 1 else dy).sum(0, dtype=wide(F, dy)) if needs_bias else None
    dy, left, right = (F.cast(each, dtype) for each in (dy, a, b))
    if b.ndim == 1:
        dy, right = dy[..., None], right[..., None]
    if a.ndim == 1:
        dy, left = dy[..., None, :], left[None]
    pairs = (left, scale_a), (right, scale_b)
    factors = [None if scales is None else _spread(F, scales, x) for x, scales in pairs]
    first, second = (x if factor is None else F.cast(x * factor, dtype) for (x, _), factor in zip(pairs, factors))
    da, db = _products(F, (needs_a or needs_scale_a, needs_b or needs_scale_b), dy, first, second, tf32)

    def of_operand(gradient: Any, factor: Any, shape: tuple[int, ...]) -> Any:
        return (gradient if factor is None else gradient * factor).reshape(shape)

    return (
        of_operand(da, factors[0], a.shape) if needs_a else None,
        of_operand(db, factors[1], b.shape) if needs_b else None,
        None,
        dbias,
        _gathered(F, widened(F, da) * left, scale_a) if needs_scale_a else None,
        _gathered(F, widened(F, db) * right, scale_b) if needs_scale_b else None,
    )


def _grouped_backward(
    F: Framework, needed: tuple[bool, ...], dy: Any, a: Any, b: Any, offsets: Any, tf32: bool, _: Any
) -> tuple[Any, ...]:
    def times(x: Any, y: Any) -> Any:
        return F.apply("grouped_matmul", x, y, offsets, tf32)

    tf32 = tf32 or _allows_tf32(F, dy, a)
    dy, a, b = (F.cast(each, _common(F, dy, a)) for each in (dy, a, b))
    if b.ndim == 2:
        return times(b, dy.mT).mT if needed[0] else None, times(a.mT, dy) if needed[1] else None
    da = times(dy, b.mT) if needed[0] else None
    if not needed[1]:
        return da, None
    return da, times(dy.mT, a).mT if F.is_transposed(b) else times(a.mT, dy)


def _is_unscaled(scale_a: Any, scale_b: Any, **_: object) -> bool:
    return scale_a is None and scale_b is None


MATMUL_BATCHING = (
    Batching(("a",), applies=lambda a, b, **rest: (b.ndim <= 2 or a.ndim >= b.ndim) and _is_unscaled(**rest)),
    Batching(("a", "b"), applies=lambda a, b, **rest: a.ndim == b.ndim > 1 and _is_unscaled(**rest)),
)
define(
    "matmul(Tensor a, Tensor b, bool tf32, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    "ScalarType? out_dtype=None, bool widens=False)",
    lambda *arguments: _matmul.run_matmul(*arguments[:7]),
    _matmul_like,
    Gradient(_matmul_backward, lambda F, c, *tensors: tensors),
    MATMUL_BATCHING,
    takes_transposes=True,
)
define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, bool tf32, ScalarType? out_dtype=None)",
    _grouped_matmul.run_grouped_matmul,
    _grouped_like,
    Gradient(_grouped_backward, lambda F, c, *tensors: tensors),
    takes_transposes=True,
)
