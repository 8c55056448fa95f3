"""The operators of softmax, the norms and cross-entropy, with their gradients.

The backward kernels have no gradients of their own, so for a second derivative the framework's functions replace them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.ops import _cross_entropy, _gradients, _norms, _rows
from pytile.ops._arrays import axis_of, require_number
from pytile.ops._cross_entropy import Options
from pytile.ops._registration import Batching, Framework, Gradient, along, define, optional, wide, widened


def softmax(F: Framework, x: Any, dim: Any) -> Any:
    return F.apply("softmax", x := F.as_array(x, "x"), axis_of(x.ndim, dim))


def _softmax_backward(F: Framework, _: object, dy: Any, y: Any, dim: int) -> tuple[Any, ...]:
    dy, y = F.cast(dy, wide(F, y)), widened(F, y)
    return (y * (dy - _sums(dy * y, dim)),)


def _sums(x: Any, axis: int) -> Any:
    return x.sum(axis, keepdims=True) if x.ndim else x


define(
    "softmax(Tensor x, int dim)",
    _rows.run_softmax,
    gradient=Gradient(
        _softmax_backward, lambda F, y, x: (y,), lambda F, _, *rest: (F.apply("softmax_backward", *rest),)
    ),
    batching=[Batching(("x",))],
)
define("softmax_backward(Tensor dy, Tensor y, int dim)", _gradients.softmax_backward, batching=[Batching(("dy", "y"))])

# ---------------------------------------------------------------------------------- norms


def norm(F: Framework, x: Any, residual: Any, weight: Any, bias: Any, eps: float, centres: bool) -> Any:
    others = optional(F, residual, "residual"), optional(F, weight, "weight"), optional(F, bias, "bias")
    return F.apply("norm", F.as_array(x, "x"), *others, require_number(eps, "eps"), centres)


def _norm_like(F: Framework, x: Any, residual: Any, *rest: object) -> tuple[Any, Any, Any]:
    summed = x.new_empty(0)
    if residual is not None:
        kinds = (dtypes.lookup(each.dtype) or dtypes.bool_ for each in (x, residual))
        summed = x.new_empty(x.shape, dtype=_norms.sum_dtype(*kinds).as_torch())
    return x.new_empty(x.shape), summed, x.new_empty((x.shape[:-1].numel(), 2), dtype=wide(F, x))


def _save_norm(F: Framework, results: Sequence[Any], x: Any, residual: Any, weight: Any, bias: Any) -> Sequence[Any]:
    return x if residual is None else results[1], weight, bias, results[2]


def _wanted(needed: Sequence[bool], dx: Any, dw: Any = None, db: Any = None) -> list[Any]:
    return [each if is_needed else None for each, is_needed in zip((dx, dx, dw, db), needed)]


def _fused_norm_backward(F: Framework, needed: Sequence[bool], dy: Any, dsum: Any, _: None, *rest: Any) -> list[Any]:
    x, weight, bias, moments, _, centres = rest
    if dy is None:
        return _wanted(needed, dsum)
    dy, x = F.contiguous(dy), F.contiguous(x)
    if not (vectors := [each for each, wanted in zip((weight, bias), needed[2:]) if wanted]):
        return _wanted(needed, F.apply("norm_backward", dy, x, dsum, weight, moments, centres))
    like = vectors[0] if vectors[0].dtype == vectors[-1].dtype else F.cast(vectors[0], wide(F, *vectors))
    if needed[0] or needed[1]:
        dx, sums = F.apply("norm_and_affine_backward", like, dy, x, dsum, weight, moments, centres, 1 + needed[3])
    else:
        dx, sums = None, F.apply("affine_backward", like, dy, x, moments, 1 + needed[3])
    return _wanted(needed, dx, *sums)


def _norm_backward(F: Framework, needed: Sequence[bool], dy: Any, dsum: Any, _: None, *rest: Any) -> list[Any]:
    x, weight, _, _, eps, centres = rest
    if dy is None:
        return _wanted(needed, dsum)
    dy, x = F.cast(dy, wide(F, x)), widened(F, x)

    def mean(values: Any) -> Any:
        return values.mean(-1, keepdims=True) if values.ndim else values

    def centred(values: Any) -> Any:
        return values - mean(values) if centres else values

    factor = (mean(F.xp.square(centred(x))) + eps) ** -0.5
    unit, scaled = centred(x) * factor, dy if weight is None else dy * F.cast(weight, x.dtype)
    dx = (centred(scaled) - unit * mean(unit * scaled)) * factor
    dw, db = (F.sum_to(each, each.shape[-1:]) for each in F.xp.atleast_1d(dy * unit, dy))
    return _wanted(needed, dx if dsum is None else dx + F.cast(dsum, dx.dtype), dw, db)


define(
    "norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, float eps, bool centres)"
    " -> (Tensor, Tensor, Tensor)",
    partial(_norms.run_norm, keeps_moments=True),
    _norm_like,
    Gradient(
        _norm_backward, _save_norm, _fused_norm_backward, lambda x, residual, *_: 1 + (residual is not None), True
    ),
    [Batching(("x", "residual"))],
)
define(
    "norm_backward(Tensor dy, Tensor x, Tensor? dsum, Tensor? weight, Tensor moments, bool centres)",
    _norms.norm_backward,
    lambda F, dy, x, *rest: x.new_empty(x.shape),
    batching=[Batching(("dy", "x", "dsum"), ("moments",))],
)
define(
    "affine_backward(Tensor like, Tensor dy, Tensor x, Tensor moments, int count)",
    _norms.affine_backward,
    lambda F, like, dy, x, moments, count: like.new_empty((count, *like.shape)),
)
define(
    "norm_and_affine_backward(Tensor like, Tensor dy, Tensor x, Tensor? dsum, Tensor? weight, Tensor moments, "
    "bool centres, int count) -> (Tensor, Tensor)",
    _norms.both_backward,
    lambda F, like, dy, x, *rest: (x.new_empty(x.shape), like.new_empty((rest[-1], *like.shape))),
)

# ---------------------------------------------------------------------------------- cross-entropy


def cross_entropy(F: Framework, x: Any, target: Any, weight: Any, options: Options, widens: bool) -> Any:
    tensors = F.as_array(x, "input"), F.as_array(target, "target"), optional(F, weight, "weight")
    _refuse_weights(F.needs_gradient(tensors[2]))
    return F.apply("cross_entropy", *tensors, *options, widens)[0]


def _refuse_weights(needs_gradient: bool) -> None:
    if needs_gradient:
        raise ArgumentError("the `weight` of cross_entropy has no gradient; detach() it, or apply stop_gradient")


def _run_cross_entropy(x: Any, target: Any, weight: Any, *rest: Any) -> tuple[Any, Any, Any]:
    return _cross_entropy.run_cross_entropy(x, target, weight, Options(*rest[:3]), rest[3])


def _loss_like(F: Framework, x: Any, target: Any, weight: Any, _: int, reduction: str, __: float, widens: bool) -> Any:
    batch, dtype = x.shape[:1] + x.shape[2:] if x.ndim > 1 else (), wide(F, x)
    loss = x.new_empty(batch if reduction == "none" else (), dtype=dtype if widens else x.dtype)
    return loss, x.new_empty((math.prod(batch[:1]), math.prod(batch[1:]), 2), dtype=dtype), x.new_empty(1, dtype=dtype)


def _fused_cross_entropy_backward(F: Framework, needed: Sequence[bool], seed: Any, *rest: Any) -> Sequence[Any]:
    if seed is None or needed[1] or needed[2]:
        return _cross_entropy_backward(F, needed, seed, *rest)
    _, _, x, target, weight, summaries, divisor, *options, _ = rest
    return (F.apply("cross_entropy_backward", x, target, weight, seed, summaries, divisor, *options),)


def _cross_entropy_backward(F: Framework, needed: Sequence[bool], seed: Any, *rest: Any) -> Sequence[Any]:
    _refuse_weights(needed[2])
    if seed is None:
        return ()
    _, _, x, target, weight, _, divisor, ignore_index, _, smoothing, _ = rest
    x, axis = widened(F, x), min(x.ndim - 1, 1)
    along_classes, seed = (-1, *[1] * (x.ndim - axis - 1)), F.cast(seed, x.dtype) / divisor[0]
    seed = seed[along(axis, None)] if seed.ndim else seed
    if not F.is_float(target):
        labels = F.as_indices(target)[along(axis, None)]
        is_ignored = labels == ignore_index
        is_sound = F.xp.where((labels >= 0) & (labels < x.shape[axis]) | is_ignored, 1, math.nan)
        seed = F.xp.where(is_ignored, 0, seed * is_sound)
        target = labels == F.arange(x.shape[axis], x).reshape(along_classes)
    weights, logs = 1 if weight is None else F.cast(weight, x.dtype).reshape(along_classes), F.log_softmax(x, axis)
    shares = (F.cast(target, x.dtype) * (1 - smoothing) + smoothing / x.shape[axis]) * weights
    dx = (F.xp.exp(logs) * _sums(shares, axis) - shares) * seed
    return dx, logs * weights * (smoothing - 1) * seed if needed[1] else None


_OPTIONS = "int ignore_index, str reduction, float smoothing"
define(
    f"cross_entropy(Tensor x, Tensor target, Tensor? weight, {_OPTIONS}, bool widens) -> (Tensor, Tensor, Tensor)",
    _run_cross_entropy,
    _loss_like,
    Gradient(
        _cross_entropy_backward,
        lambda F, results, *tensors: (*tensors, *results[1:]),
        _fused_cross_entropy_backward,
        takes_none=True,
    ),
)
define(
    "cross_entropy_backward(Tensor x, Tensor target, Tensor? weight, Tensor seed, Tensor summaries, Tensor divisor, "
    f"{_OPTIONS})",
    lambda *arguments: _cross_entropy.cross_entropy_backward(Options(*arguments[6:]), *arguments[:6]),
)
