"""A fusion as a function that torch can differentiate, in either mode and to any order. This imports torch."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from pytile.errors import CompileError
from pytile.fusion import derivatives
from pytile.fusion.derivatives import Derived
from pytile.fusion.executable import Executable, where
from pytile.runtime import autograd, binding

Values = Sequence[Any]  # one for each of a graph's arguments or outputs; None where there is no derivative


def call(executable: Executable, values: Values) -> Any:
    results, graph = Fusion.apply(executable, *values), executable.graph
    if not isinstance(results[0], torch.Tensor) and any(output.dtype.is_float for output in graph.outputs):
        autograd.refuse_other_library(executable.name, {each.label: x for each, x in zip(graph.arguments, values)})
    return executable.packed(results)


def pull_back(executable: Executable, values: Values, wanted: Sequence[bool], gradients: Values) -> list[Any]:
    """The gradients of the wanted arguments, given those of the outputs. Only the values that it reads are needed."""
    totals: list[Any] = [None] * len(values)
    derivative = executable.derivative(derivatives.reverse, where(wanted), where(map(_is_given, gradients)))
    for at, term in _evaluate(*derivative, values, gradients):
        term = term.sum_to_size(executable.graph.arguments[at].shape)
        totals[at] = term if totals[at] is None else totals[at] + term
    dtypes = (argument.dtype.as_torch() for argument in executable.graph.arguments)
    return [None if total is None else total.to(dtype) for total, dtype in zip(totals, dtypes)]


class Fusion(torch.autograd.Function):
    @staticmethod
    def forward(executable: Executable, *values: Any) -> tuple[Any, ...]:
        return tuple(binding.listed(executable(*values)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        """Keep only what the gradient reads: a transpose needs nothing, and its argument may be overwritten."""
        executable, *values = inputs
        reads: Sequence[int] = ()
        if wanted := where(ctx.needs_input_grad[1:]):
            with suppress(CompileError):  # it is for a backward pass to raise, if there is ever one
                reads = executable.derivative(derivatives.reverse, wanted, tuple(range(len(output))))[1].reads
        tensors = [value if isinstance(value, torch.Tensor) else None for value in values]
        ctx.executable = executable
        ctx.others = {at: copy.copy(value) for at, value in enumerate(values) if tensors[at] is None}
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(tensor if at in reads else None for at, tensor in enumerate(tensors)))
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *pull_back(ctx.executable, saved(ctx), ctx.needs_input_grad[1:], gradients)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
        linear, derived = ctx.executable.derivative(derivatives.forward, where(map(_is_given, tangents)))
        found = dict(_evaluate(linear, derived, saved(ctx), tangents))
        zeros = next(each for each in tangents if each is not None).new_zeros
        for at, output in enumerate(ctx.executable.graph.outputs):
            if at not in found:  # torch takes None only for an output that can have no tangent
                found[at] = zeros(output.shape, dtype=output.dtype.as_torch()) if output.dtype.is_float else None
        return tuple(found[at] for at in sorted(found))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], executable: Executable, *values: Any) -> tuple[Any, Any]:
        axes, size = in_dims[1:], info.batch_size
        batched, out_dims = executable.batched(where(axis is not None for axis in axes), size)
        arguments = [
            value if axis is None else value.movedim(axis, 0).view(argument.shape)
            for value, axis, argument in zip(values, axes, batched.graph.arguments)
        ]
        results, plain = _run(batched, arguments), executable.graph.outputs
        views = (y if axis is None else y.view(size, *old.shape) for y, axis, old in zip(results, out_dims, plain))
        return tuple(views), out_dims


def _evaluate(executable: Executable, derived: Derived, values: Values, seeds: Values) -> list[tuple[int, Any]]:
    """The terms of a derivative, each after the position of its owner."""
    if not derived.owners:
        return []
    arguments = [*(seeds[at].resolve_neg() for at in derived.seeds), *(values[at] for at in derived.reads)]
    return list(zip(derived.owners, _run(executable, arguments)))


def _run(executable: Executable, values: Values) -> tuple[Any, ...]:
    return Fusion.apply(executable, *values) if autograd.may_differentiate(values) else executable(*values)


def saved(ctx: Any) -> list[Any]:
    return [ctx.others.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]


def _is_given(derivative: Any) -> bool:
    return derivative is not None and not derivative._is_zerotensor()
