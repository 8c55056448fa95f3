"""The ready-made kernels as torch operators, in the namespace `pytile`, with their gradients.

The functions check what the dispatcher would otherwise refuse in its own words. A backward pass is made of
operators that have gradients themselves; where the fused kernel has none, `create_graph=True` gets torch's own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.ops import _attention, _gradients, _matmul, _rows, _scan
from pytile.ops._arrays import axis_of, require_flag, require_number
from pytile.runtime import arrays, autograd
from pytile.runtime.library import dtype_of

_OPS = torch.ops.pytile


def cumsum(x: Any, dim: Any, reverse: bool, deterministic: bool, dtype: Any) -> Any:
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = _as_torch(dtype)
    return _OPS.cumsum.default(x, *_scan_options(x, dim, reverse, deterministic), dtype)


def cummax(x: Any, dim: Any, reverse: bool, deterministic: bool) -> Any:
    return _OPS.cummax.default(x, *_scan_options(x, dim, reverse, deterministic))


def softmax(x: Any, dim: Any) -> Any:
    return _OPS.softmax.default(x, axis_of(x.dim(), dim))


def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    scale = None if weight is None else _tensor(weight, "weight")
    return _OPS.rms_norm.default(_tensor(x, "x"), scale, require_number(eps, "eps"))


def matmul(a: Any, b: Any, tf32: bool) -> Any:
    return _OPS.matmul.default(_tensor(a, "a"), _tensor(b, "b"), require_flag(tf32, "tf32"))


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    return _OPS.attention.default(_tensor(q, "q"), _tensor(k, "k"), _tensor(v, "v"), require_flag(causal, "causal"))


def _scan_options(x: Any, dim: Any, reverse: bool, deterministic: bool) -> tuple[int, bool, bool]:
    return axis_of(x.dim(), dim), require_flag(reverse, "reverse"), require_flag(deterministic, "deterministic")


@torch.compiler.assume_constant_result
def _as_torch(dtype: Any) -> Any:
    return _scan.require_sum_dtype(dtype).as_torch()


def _tensor(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_dlpack(value)
    except Exception as error:
        raise ArgumentError(f"`{name}` must be a torch tensor, as torch is recording this call") from error


def _like_first(x: Any, *rest: object) -> Any:
    return x.new_empty(x.shape)


def _stand_in(x: Any) -> Any:
    """What to save of a tensor whose shape and dtype are all that a backward pass needs."""
    return x.new_empty(()).expand(x.shape)


def _define(declaration: str, run: Callable[..., Any], fake: Callable[..., Any] = _like_first) -> None:
    """A declaration that names no results has one tensor."""
    name, rest = declaration.split("(", 1)
    schema = f"({rest}" if "->" in rest else f"({rest} -> Tensor"
    operator = torch.library.custom_op(f"pytile::{name}", run, mutates_args=(), schema=schema)
    operator.register_fake(fake)
    autograd.guard_operator(operator)


def _define_gradient(name: str, backward: Callable[..., Any], save: Callable[..., tuple[Any, ...]]) -> None:
    """`save` takes the result and the tensor arguments.

    `backward` takes which gradients are needed, the result's gradient, what `save` gave, and the options.
    """
    tensors = sum("Tensor" in str(each.type) for each in getattr(_OPS, name).default._schema.arguments)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*save(output, *inputs[:tensors]))
        ctx.options = inputs[tensors:]

    def differentiate(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        gradients = backward(ctx.needs_input_grad, gradient, *ctx.saved_tensors, *ctx.options)
        return *gradients, *[None] * len(ctx.options)

    torch.library.register_autograd(f"pytile::{name}", differentiate, setup_context=remember)


def _wide(*tensors: Any) -> Any:
    """The dtype in which sums over these are carried."""
    return torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32


def _sums_like(x: Any, dim: int, reverse: bool, deterministic: bool, dtype: Any = None) -> Any:
    return x.new_empty(x.shape, dtype=dtype or _scan.default_sum_dtype(dtype_of(x.dtype, "x"), arrays.TORCH).as_torch())


def _cumsum_backward(_: object, dy: Any, like: Any, dim: int, reverse: bool, deterministic: bool, *rest: object) -> Any:
    dtype = None if dy.dtype == like.dtype else _wide(dy, like)
    return (_OPS.cumsum.default(dy, dim, not reverse, deterministic, dtype),)


def _cummax_backward(_: object, dy: Any, x: Any, dim: int, reverse: bool, deterministic: bool) -> tuple[Any, ...]:
    if not x.dim():
        return (dy,)
    ages = _OPS.cummax_ages.default(x.detach(), dim, reverse)
    return (_OPS.cummax_backward.default(dy.to(_wide(dy)), ages, dim, reverse),)


def _ages(x: Any, dim: int, reverse: bool) -> Any:
    """How many steps ago the scan met each of its results: as in torch, the last element that equals it or is NaN.

    This is an operator so that torch.compile cannot compare an `x` that it has left unrounded.
    """
    x = x.half() if x.element_size() == 1 else x  # torch cannot compare 8-bit floats
    is_peak = (x == _scan.run_cummax(x, dim, reverse, False)) | x.isnan()
    steps = _places(x, dim, _age_dtype(x, dim))
    steps = steps.flip(0) if reverse else steps
    return (steps - _scan.run_cummax(torch.where(is_peak, steps, 0), dim, reverse, False)).contiguous()


def _age_dtype(x: Any, dim: int) -> Any:
    return torch.int32 if x.shape[dim] < 2**31 else torch.int64


def _places(x: Any, dim: int, dtype: Any) -> Any:
    """The index along `dim`, to broadcast with `x`."""
    return torch.arange(x.shape[dim], dtype=dtype, device=x.device).view(-1, *[1] * (x.dim() - 1 - dim % x.dim()))


def _sum_at_peaks(dy: Any, ages: Any, dim: int, reverse: bool) -> Any:
    sums = dy.clone(memory_format=torch.contiguous_format)
    _gradients.sum_segments(sums, ages, dim, reverse)
    return sums.masked_fill_(ages != 0, 0)


def _spread_from_peaks(_: object, gradient: Any, ages: Any, dim: int, reverse: bool) -> tuple[Any, ...]:
    """The transpose of `_sum_at_peaks`."""
    return gradient.gather(dim, _places(ages, dim, torch.int64) + (ages if reverse else -ages)), None


def _softmax_backward(_: object, dy: Any, y: Any, dim: int) -> tuple[Any, ...]:
    if not torch.is_grad_enabled():
        return (_OPS.softmax_backward.default(dy, y, dim),)
    dy, y = dy.to(_wide(y)), y.to(_wide(y))
    return (y * (dy - (dy * y).sum(dim, keepdim=True)),)


def _matmul_like(a: Any, b: Any, tf32: bool) -> Any:
    result = _matmul.RESULTS.get(dtypes.lookup(a.dtype) or dtypes.bool_)
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=result.as_torch() if result else a.dtype)


def _matmul_backward(needed: tuple[bool, ...], dy: Any, a: Any, b: Any, tf32: bool) -> tuple[Any, ...]:
    """A matmul of 8-bit floats gives float32, so the matmuls here take that."""
    da = _OPS.matmul.default(dy, b.to(dy.dtype).T, tf32) if needed[0] else None
    if not needed[1]:
        return da, None
    if b.stride(0) < b.stride(1):  # as with x @ weight.T: the weight's gradient then needs no copy
        return da, _OPS.matmul.default(dy.T, a.to(dy.dtype), tf32).T
    return da, _OPS.matmul.default(a.to(dy.dtype).T, dy, tf32)


def _rms_norm_backward(needed: tuple[bool, ...], dy: Any, x: Any, weight: Any, eps: float) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        dy, x = dy.to(_wide(x)), x.to(_wide(x))
        factor = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        unit, scaled = x * factor, dy if weight is None else dy * weight.to(x.dtype)
        dx = (scaled - unit * (unit * scaled).mean(-1, keepdim=True)) * factor
        return dx, torch.atleast_1d(dy * unit).sum_to_size(weight.shape) if needed[1] else None
    dy, x = dy.contiguous(), x.contiguous()
    dx, factors = _OPS.rms_norm_backward.default(dy, x, weight, eps)
    return dx, _OPS.rms_norm_weight_backward.default(weight, dy, x, factors) if needed[1] else None


def _with_factors(dy: Any, *rest: object) -> tuple[Any, Any]:
    return dy.new_empty(dy.shape), dy.new_empty(dy.shape[:-1], dtype=_wide(dy))


def _refuse_attention_backward(*tensors: Any) -> NoReturn:
    """An operator, so that torch.compile can trace the backward pass, and only running it fails."""
    raise RuntimeError(
        "pytile.ops.attention has no gradient, and this backward pass goes through it. To train, use "
        "torch.nn.functional.scaled_dot_product_attention, or a kernel of your own with pytile.torch.custom_op; "
        "if no gradient is meant to pass, detach() q, k and v"
    )


_define(
    "cumsum(Tensor x, int dim, bool reverse, bool deterministic, ScalarType? dtype=None)", _scan.run_cumsum, _sums_like
)
_define("cummax(Tensor x, int dim, bool reverse, bool deterministic)", _scan.run_cummax)
_define(
    "cummax_ages(Tensor x, int dim, bool reverse)",
    _ages,
    lambda x, dim, _: x.new_empty(x.shape, dtype=_age_dtype(x, dim)),
)
_define("cummax_backward(Tensor dy, Tensor ages, int dim, bool reverse)", _sum_at_peaks)
_define("softmax(Tensor x, int dim)", _rows.run_softmax)
_define("softmax_backward(Tensor dy, Tensor y, int dim)", _gradients.softmax_backward)
_define("rms_norm(Tensor x, Tensor? weight, float eps)", _rows.run_rms_norm)
_define(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _gradients.rms_norm_backward,
    _with_factors,
)
_define(
    "rms_norm_weight_backward(Tensor weight, Tensor dy, Tensor x, Tensor factors)", _gradients.rms_norm_weight_backward
)
_define("matmul(Tensor a, Tensor b, bool tf32)", _matmul.run_matmul, _matmul_like)
_define("attention(Tensor q, Tensor k, Tensor v, bool causal)", _attention.run_attention)
_define(
    "attention_backward(Tensor dy, Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor, Tensor)",
    _refuse_attention_backward,
    lambda dy, *inputs: tuple(map(_like_first, inputs)),
)

_define_gradient("cumsum", _cumsum_backward, lambda y, x: (_stand_in(x),))
_define_gradient("cummax", _cummax_backward, lambda y, x: (x,))
_define_gradient("cummax_backward", _spread_from_peaks, lambda dx, dy, ages: (ages,))
_define_gradient("softmax", _softmax_backward, lambda y, x: (y,))
_define_gradient("rms_norm", _rms_norm_backward, lambda y, x, weight: (x, weight))
_define_gradient("matmul", _matmul_backward, lambda c, a, b: (a, b))
_define_gradient(
    "attention",
    lambda _, dy, q, k, v, causal: _OPS.attention_backward.default(dy, q, k, v),
    lambda out, *inputs: tuple(map(_stand_in, inputs)),
)
