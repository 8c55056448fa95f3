"""The ready-made kernels as torch operators, in the namespace `pytile`, with their gradients.

The functions check what the dispatcher would otherwise refuse in its own words.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from pytile import dtypes
from pytile.errors import ArgumentError
from pytile.ops import _attention, _gradients, _matmul, _rows, _scan
from pytile.ops._arrays import axis_of, require_flag, require_number
from pytile.ops._torch import needs_gradient

_OPS = torch.ops.pytile


def scan(op: str, x: Any, dim: Any, reverse: bool, deterministic: bool) -> Any:
    options = axis_of(x.dim(), dim), require_flag(reverse, "reverse"), require_flag(deterministic, "deterministic")
    if op == "sum":
        return _OPS.cumsum.default(x, *options)
    return _without_gradient("cummax", [x], *options)


def softmax(x: Any, dim: Any) -> Any:
    return _OPS.softmax.default(x, axis_of(x.dim(), dim))


def rms_norm(x: Any, weight: Any, eps: float) -> Any:
    scale = None if weight is None else _tensor(weight, "weight")
    return _OPS.rms_norm.default(_tensor(x, "x"), scale, require_number(eps, "eps"))


def matmul(a: Any, b: Any, tf32: bool) -> Any:
    return _OPS.matmul.default(_tensor(a, "a"), _tensor(b, "b"), require_flag(tf32, "tf32"))


def attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    tensors = [_tensor(q, "q"), _tensor(k, "k"), _tensor(v, "v")]
    return _without_gradient("attention", tensors, require_flag(causal, "causal"))


def _tensor(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_dlpack(value)
    except Exception as error:
        raise ArgumentError(f"`{name}` must be a torch tensor, as torch is recording this call") from error


def _without_gradient(name: str, tensors: list[Any], *options: object) -> Any:
    if not torch.compiler.is_compiling() and needs_gradient(tensors):
        warnings.warn(
            f"pytile.ops.{name} has no gradient, so nothing before it will be trained through it. "
            "If that is meant, detach its inputs or use torch.no_grad()",
            RuntimeWarning,
            stacklevel=4,
        )
        tensors = [tensor.detach() for tensor in tensors]
    return getattr(_OPS, name).default(*tensors, *options)


def _like_first(x: Any, *rest: object) -> Any:
    return x.new_empty(x.shape)


def _define(
    declaration: str,
    run: Callable[..., Any],
    fake: Callable[..., Any] = _like_first,
    backward: Callable[..., Any] | None = None,
    save: Callable[..., tuple[Any, ...]] = lambda inputs, output: (),
) -> None:
    """`backward` takes which gradients are needed, the result's gradient, what `save` gave, and the options."""
    name, rest = declaration.split("(", 1)
    operator = torch.library.custom_op(f"pytile::{name}", run, mutates_args=(), schema=f"({rest}")
    operator.register_fake(fake)
    tensors = rest.split("->")[0].count("Tensor")

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*save(inputs, output))
        ctx.options = inputs[tensors:]

    def differentiate(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        assert backward is not None
        gradients = backward(ctx.needs_input_grad, gradient, *ctx.saved_tensors, *ctx.options)
        return *gradients, *[None] * len(ctx.options)

    if backward:
        operator.register_autograd(differentiate, setup_context=remember)


def _product_like(a: Any, b: Any, tf32: bool) -> Any:
    result = _matmul.RESULTS.get(dtypes.lookup(a.dtype) or dtypes.bool_)
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=result.as_torch() if result else a.dtype)


def _matmul_backward(needed: tuple[bool, ...], dy: Any, a: Any, b: Any, tf32: bool) -> tuple[Any, ...]:
    """The product of 8-bit floats is float32, and so are the products here."""
    da = _OPS.matmul.default(dy, b.to(dy.dtype).T, tf32) if needed[0] else None
    if not needed[1]:
        return da, None
    if b.stride(0) < b.stride(1):  # as with x @ weight.T: the weight's gradient then needs no copy
        return da, _OPS.matmul.default(dy.T, a.to(dy.dtype), tf32).T
    return da, _OPS.matmul.default(a.to(dy.dtype).T, dy, tf32)


def _rms_norm_backward(needed: tuple[bool, ...], dy: Any, x: Any, weight: Any, eps: float) -> tuple[Any, ...]:
    dy, x = dy.contiguous(), x.contiguous()
    dx, factors = _OPS.rms_norm_backward.default(dy, x, weight, eps)
    return dx, _OPS.rms_norm_weight_backward.default(weight, dy, x, factors) if needed[1] else None


def _with_factors(dy: Any, *rest: object) -> tuple[Any, Any]:
    wide = torch.float64 if dy.dtype == torch.float64 else torch.float32
    return dy.new_empty(dy.shape), dy.new_empty(dy.shape[:-1], dtype=wide)


_SCAN = "(Tensor x, int dim, bool reverse, bool deterministic) -> Tensor"
_define(
    f"cumsum{_SCAN}",
    lambda *arguments: _scan.run_scan("sum", *arguments),
    backward=lambda _, dy, dim, reverse, deterministic: (_OPS.cumsum.default(dy, dim, not reverse, deterministic),),
)
_define(f"cummax{_SCAN}", lambda *arguments: _scan.run_scan("max", *arguments))
_define(
    "softmax(Tensor x, int dim) -> Tensor",
    _rows.run_softmax,
    backward=lambda _, dy, y, dim: (_OPS.softmax_backward.default(dy, y, dim),),
    save=lambda inputs, output: (output,),
)
_define("softmax_backward(Tensor dy, Tensor y, int dim) -> Tensor", _gradients.softmax_backward)
_define(
    "rms_norm(Tensor x, Tensor? weight, float eps) -> Tensor",
    _rows.run_rms_norm,
    backward=_rms_norm_backward,
    save=lambda inputs, output: inputs[:2],
)
_define(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _gradients.rms_norm_backward,
    _with_factors,
)
_define(
    "rms_norm_weight_backward(Tensor weight, Tensor dy, Tensor x, Tensor factors) -> Tensor",
    _gradients.rms_norm_weight_backward,
)
_define(
    "matmul(Tensor a, Tensor b, bool tf32) -> Tensor",
    _matmul.run_matmul,
    _product_like,
    _matmul_backward,
    lambda inputs, output: inputs[:2],
)
_define("attention(Tensor q, Tensor k, Tensor v, bool causal) -> Tensor", _attention.run_attention)
