"""`matmul` and `grouped_matmul` as torch operators. Their backward passes are made of the same two."""

from __future__ import annotations

from typing import Any

import torch

from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.fusion import fuse
from pytile.ops import _epilogue_operators, _grouped_matmul, _matmul
from pytile.ops._arrays import require_flag
from pytile.ops._matmul_plain import BLOCK, Epilogue, first_like
from pytile.ops._registration import OPS, as_tensor, define, define_gradient, wide
from pytile.runtime import dynamo


def matmul(a: Any, b: Any, tf32: bool, bias: Any, scale_a: Any, scale_b: Any, out_dtype: Any, epilogue: Any) -> Any:
    others = _optional(bias, "bias"), _optional(scale_a, "scale_a"), _optional(scale_b, "scale_b")
    operands, out_dtype = (as_tensor(a, "a"), as_tensor(b, "b")), _torch_dtype(out_dtype)
    tf32, text = require_flag(tf32, "tf32"), _epilogue_operators.text_of(epilogue)
    needs_gradient = any(each is not None and each.requires_grad for each in (*operands, *others))
    if text and not (needs_gradient and torch.is_grad_enabled()):
        return OPS.matmul_with_epilogue.default(*operands, tf32, *others, out_dtype, text)
    # An epilogue may bring a sum back into the range of float16.
    widens = epilogue is not None and (out_dtype or operands[0].dtype) == torch.float16
    c = OPS.matmul.default(*operands, tf32, *others, torch.float32 if widens else out_dtype, widens)
    if text:
        return OPS.epilogue.default(c, text, widens)
    return c if epilogue is None else _apply_epilogue(c, epilogue, widens)


def grouped_matmul(a: Any, b: Any, offsets: Any, tf32: bool, out_dtype: Any) -> Any:
    tensors = as_tensor(a, "a"), as_tensor(b, "b"), as_tensor(offsets, "offsets")
    return OPS.grouped_matmul.default(*tensors, require_flag(tf32, "tf32"), _torch_dtype(out_dtype))


@dynamo.opaque
def _apply_epilogue(c: Any, epilogue: Epilogue, narrows: bool) -> Any:
    """As a launch of its own, which has a gradient."""
    return _applied(c, first_like(epilogue), narrows)


@fuse
def _applied(x: Any, epilogue: Epilogue, narrows: bool) -> Any:
    return epilogue(x.astype(dtypes.accumulator(x.dtype))).astype(dtypes.float16 if narrows else x.dtype)


def _optional(value: Any, name: str) -> Any:
    return None if value is None else as_tensor(value, name)


def _torch_dtype(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if not isinstance(found := getattr(torch, str(getattr(dtype, "__name__", dtype)), None), torch.dtype):
        raise ArgumentError(f"`out_dtype` must be a dtype, not {dtype!r}")
    return found


def _empty_result(a: Any, shape: tuple[int, ...], is_scaled: bool, out_dtype: Any) -> Any:
    dtype = dtypes.lookup(a.dtype)
    known = dtype and dtype in _matmul.RESULTS and _matmul.result_dtype(dtype, is_scaled, out_dtype).as_torch()
    return a.new_empty(shape, dtype=known or a.dtype)


def _matmul_like(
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


def _grouped_like(a: Any, b: Any, offsets: Any, tf32: bool, out_dtype: Any = None) -> Any:
    return _empty_result(a, _grouped_matmul.result_shape(a.shape, b.shape, offsets.shape), False, out_dtype)


def _common(dy: Any, a: Any, is_scaled: bool = False) -> Any:
    """The dtype of a backward pass's products: the operands' if it has the range, and else one as precise as `dy`."""
    lacks_range = a.dtype == torch.float16 and (is_scaled or dy.dtype != a.dtype)
    if a.dtype.itemsize > 1 and a.is_floating_point() and not lacks_range:
        return a.dtype
    return torch.bfloat16 if dy.dtype == torch.bfloat16 else torch.float32


def _allows_tf32(dy: Any, a: Any) -> bool:
    """Whether only the range of `dy` keeps the products from float16, whose precision tf32 has."""
    return a.dtype == torch.float16 and dy.dtype == torch.float32


def _products(needed: tuple[bool, bool], dy: Any, a: Any, b: Any, tf32: bool) -> tuple[Any, Any]:
    """The gradients of a @ b, for operands of two axes or more."""

    def times(x: Any, y: Any) -> Any:
        return OPS.matmul.default(x, y, tf32)

    da = times(dy, b.mT).sum_to_size(a.shape) if needed[0] else None
    if not needed[1]:
        return da, None
    if b.dim() == 2:
        a, dy = a.flatten(0, -2), dy.flatten(0, -2)
    # As with x @ weight.T: the weight's gradient then needs no copy.
    return da, (times(dy.mT, a).mT if b.stride(-2) < b.stride(-1) else times(a.mT, dy)).sum_to_size(b.shape)


def _spread(scales: Any, x: Any) -> Any:
    """An operand's scales, so that they broadcast over it."""
    if scales.numel() == 1:
        return scales.reshape(())
    if scales.dim() < x.dim():  # for the rows of all its leading axes
        return _spread(scales, x.flatten(0, -2)).expand(x.flatten(0, -2).shape).reshape(x.shape)
    for axis in (-2, -1):
        if scales.shape[axis] not in (1, x.shape[axis]):
            scales = scales.repeat_interleave(BLOCK, axis).narrow(axis, 0, x.shape[axis])
    return scales


def _gathered(gradient: Any, scales: Any) -> Any:
    """The sum over the elements that share each scale."""
    if scales.numel() == 1:
        return gradient.sum().reshape(scales.shape)
    gradient = gradient.flatten(0, -2) if scales.dim() < gradient.dim() else gradient
    for axis in (-2, -1):
        if (count := scales.shape[axis]) not in (1, gradient.shape[axis]):
            padding = (0, 0) * (-1 - axis) + (0, count * BLOCK - gradient.shape[axis])
            gradient = torch.nn.functional.pad(gradient, padding).unflatten(axis, (count, BLOCK)).sum(axis)
    return gradient.sum_to_size(scales.shape)


def _matmul_backward(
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
    dy = dy.half() if widens else dy
    needs_a, needs_b, _, needs_bias, needs_scale_a, needs_scale_b = (*needed, False, False, False)[:6]
    dtype, tf32 = _common(dy, a, scale_a is not None or scale_b is not None), tf32 or _allows_tf32(dy, a)
    rows = (dy.unsqueeze(-1) if b.dim() == 1 else dy).unsqueeze(0)
    dbias = rows.flatten(0, -2).sum(0, dtype=wide(dy)) if needs_bias else None
    dy, left, right = dy.to(dtype), a.to(dtype), b.to(dtype)
    if b.dim() == 1:
        dy, right = dy.unsqueeze(-1), right.unsqueeze(-1)
    if a.dim() == 1:
        dy, left = dy.unsqueeze(-2), left.unsqueeze(0)
    pairs = (left, scale_a), (right, scale_b)
    factors = [None if scales is None else _spread(scales, x) for x, scales in pairs]
    first, second = (x if factor is None else (x * factor).to(dtype) for (x, _), factor in zip(pairs, factors))
    da, db = _products((needs_a or needs_scale_a, needs_b or needs_scale_b), dy, first, second, tf32)

    def of_operand(gradient: Any, factor: Any, shape: tuple[int, ...]) -> Any:
        return (gradient if factor is None else gradient * factor).reshape(shape)

    return (
        of_operand(da, factors[0], a.shape) if needs_a else None,
        of_operand(db, factors[1], b.shape) if needs_b else None,
        None,
        dbias,
        _gathered(da.to(wide(da)) * left, scale_a) if needs_scale_a else None,
        _gathered(db.to(wide(db)) * right, scale_b) if needs_scale_b else None,
    )


def _grouped_backward(
    needed: tuple[bool, ...], dy: Any, a: Any, b: Any, offsets: Any, tf32: bool, _: Any
) -> tuple[Any, ...]:
    def times(x: Any, y: Any) -> Any:
        return OPS.grouped_matmul.default(x, y, offsets, tf32)

    tf32 = tf32 or _allows_tf32(dy, a)
    dy, a, b = (each.to(_common(dy, a)) for each in (dy, a, b))
    if b.dim() == 2:
        return times(b, dy.mT).mT if needed[0] else None, times(a.mT, dy) if needed[1] else None
    da = times(dy, b.mT) if needed[0] else None
    if not needed[1]:
        return da, None
    return da, times(dy.mT, a).mT if b.stride(1) < b.stride(2) else times(a.mT, dy)


define(
    "matmul(Tensor a, Tensor b, bool tf32, Tensor? bias=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    "ScalarType? out_dtype=None, bool widens=False)",
    lambda *arguments: _matmul.run_matmul(*arguments[:7]),
    _matmul_like,
)
define(
    "grouped_matmul(Tensor a, Tensor b, Tensor offsets, bool tf32, ScalarType? out_dtype=None)",
    _grouped_matmul.run_grouped_matmul,
    _grouped_like,
)
define_gradient("matmul", _matmul_backward, lambda c, *tensors: tensors)
define_gradient("grouped_matmul", _grouped_backward, lambda c, *tensors: tensors)
