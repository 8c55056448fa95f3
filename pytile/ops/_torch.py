"""The operators in torch's namespace `pytile`, and what their descriptions ask of a framework."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from pytile.errors import ArgumentError
from pytile.ops import _epilogue_operators, _matmul_operators, _scan, _torch_graphs
from pytile.ops._registration import OPERATORS, Gradient, Operator
from pytile.runtime import autograd
from pytile.runtime.replays import replayed

xp = torch
INTEGERS = int, torch.SymInt
key_of_combine = _torch_graphs.key_of_combine
trace = _torch_graphs.trace


def apply(name: str, *arguments: Any) -> Any:
    return getattr(torch.ops.pytile, name).default(*arguments)


def as_array(value: Any, name: str) -> Any:
    if isinstance(value, torch.Tensor):
        return value
    try:
        return torch.from_dlpack(value)
    except Exception as error:
        raise ArgumentError(f"`{name}` must be a torch tensor, as torch is recording this call") from error


def sum_dtype(dtype: Any) -> Any:
    return dtype if dtype is None or isinstance(dtype, torch.dtype) else _as_torch(dtype)


@torch.compiler.assume_constant_result
def _as_torch(dtype: Any) -> Any:
    return _scan.require_sum_dtype(dtype).as_torch()


def needs_gradient(x: Any) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def matmul_with_epilogue(F: Any, arguments: Sequence[Any], epilogue: Any) -> Any:
    """A graph holds the function as text if it can."""
    if not (text := _epilogue_operators.text_of(epilogue)):
        return _matmul_operators.then_epilogue(F, arguments, epilogue)
    if not any(isinstance(each, torch.Tensor) and needs_gradient(each) for each in arguments):
        return apply("matmul_with_epilogue", *arguments, text)
    sums, narrows = _matmul_operators.before_epilogue(F, arguments)
    return apply("epilogue", sums, text, narrows)


# ---------------------------------------------------------------------------------- arrays


def cast(x: Any, dtype: Any) -> Any:
    return x.to(dtype)


def is_float(x: Any) -> bool:
    return x.is_floating_point()


def stand_in(x: Any) -> Any:
    """What to save of an array whose shape and dtype are all that a backward pass needs."""
    return x.new_empty(()).expand(x.shape)


def constant(x: Any) -> Any:
    """With no gradient."""
    return x.detach()


def writable(x: Any) -> Any:
    """A contiguous copy that a kernel may write to. `[...]` reads it."""
    return x.clone(memory_format=torch.contiguous_format)


def contiguous(x: Any) -> Any:
    return x.contiguous()


def is_transposed(x: Any) -> bool:
    return x.stride(-2) < x.stride(-1)


def arange(count: int, like: Any, dtype: Any = torch.int64) -> Any:
    """By default in the dtype of indices."""
    return torch.arange(count, dtype=dtype, device=like.device)


def as_indices(x: Any) -> Any:
    return x.long()


def zeros(shape: Sequence[int], like: Any) -> Any:
    return like.new_zeros(shape)


def filled(x: Any, mask: Any, value: float) -> Any:
    return x.masked_fill(mask, value)


def sum_to(x: Any, shape: Sequence[int]) -> Any:
    return x.sum_to_size(shape)


def repeat(x: Any, count: int, axis: int) -> Any:
    return x.repeat_interleave(count, axis)


def gather(x: Any, axis: int, indices: Any) -> Any:
    return x.gather(axis, indices)


def scatter(shape: Sequence[int], axis: int, indices: Any, values: Any) -> Any:
    """Zeros, but for the values at their indices along an axis."""
    return values.new_zeros(shape).scatter(axis, indices, values)


def log_softmax(x: Any, axis: int) -> Any:
    return x.log_softmax(axis)


# ---------------------------------------------------------------------------------- registration


def _register(F: Any, operator: Operator) -> None:
    is_pure = not operator.is_composite and "combine" not in operator.names  # whose function may read anything
    body = replayed(operator.run) if is_pure else partial(operator.run, *[F] * operator.is_composite)

    def run(*arguments: Any) -> Any:
        results = body(*arguments)
        if not isinstance(results, tuple):
            return results
        return tuple(arguments[0].new_empty(0) if each is None else each for each in results)

    registered = torch.library.custom_op(f"pytile::{operator.name}", run, mutates_args=(), schema=operator.schema)
    registered.register_fake(lambda *arguments: operator.fake(F, *arguments))
    autograd.guard_operator(registered, run)
    if gradient := operator.gradient or _torch_graphs.REFUSALS.get(operator.name):
        _register_gradient(F, operator, gradient)


def _register_gradient(F: Any, operator: Operator, gradient: Gradient) -> None:
    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = [inputs[at] for at in operator.tensors]
        ctx.save_for_backward(*gradient.save(F, output, *tensors))
        ctx.options, ctx.results = operator.options(inputs), gradient.results(*tensors)
        ctx.set_materialize_grads(not gradient.takes_none)
        if isinstance(output, tuple):
            ctx.mark_non_differentiable(*output[ctx.results :])

    def differentiate(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        backward = gradient.fused if gradient.fused and not torch.is_grad_enabled() else gradient.backward
        seeds = *seeds[: ctx.results], *[None] * (len(seeds) - ctx.results)
        found = backward(F, ctx.needs_input_grad, *seeds, *ctx.saved_tensors, *ctx.options)
        return *found, *[None] * (len(operator.names) - len(found))

    torch.library.register_autograd(f"pytile::{operator.name}", differentiate, setup_context=remember)


for _operator in OPERATORS.values():
    _register(sys.modules[__name__], _operator)
