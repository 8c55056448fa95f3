"""Join an operator to its backward function, keeping only the tensors that the function names."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from pytile.errors import ArgumentError, CompileError
from pytile.torch._kernels import Kernel
from pytile.torch._schema import Schema


class Rule:
    """Making one checks the function's parameters, so that a mistake is found before anything is registered."""

    def __init__(self, schema: Schema, backward: Any) -> None:
        self._schema = schema
        outputs = ["output"] if schema.results == 1 else [f"output{at}" for at in range(schema.results)]
        self._available = [*(parameter.name for parameter in schema.parameters), *outputs]
        parameters = _parameters(backward)
        usage = (
            f"the backward of {schema.name} takes {schema.results} gradient{'s' * (schema.results > 1)}, "
            f"and then any of {', '.join(self._available)} by name"
        )
        if len(parameters) < schema.results:
            raise CompileError(usage)
        self._wanted = []
        for name, is_optional in parameters[schema.results :]:
            if name in self._available:
                self._wanted.append(name)
            elif not is_optional:
                raise CompileError(f"{usage}; not `{name}`")

    def register(self, operator: Any, function: Any) -> None:
        schema = self._schema

        def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            values = dict(zip(self._available, [*inputs, *(output if schema.results > 1 else [output])]))
            ctx.names = [name for name in self._wanted if isinstance(values[name], torch.Tensor)]
            ctx.others = {name: values[name] for name in self._wanted if name not in ctx.names}
            ctx.save_for_backward(*(values[name] for name in ctx.names))

        def differentiate(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
            returned = function(*gradients, **dict(zip(ctx.names, ctx.saved_tensors)), **ctx.others)
            given = list(returned) if isinstance(returned, (tuple, list)) else [returned]
            tensors = [parameter.name for parameter in schema.parameters if parameter.kind == "Tensor"]
            needs = {each.name: needed for each, needed in zip(schema.parameters, ctx.needs_input_grad)}
            if len(given) > len(tensors) or any(map(needs.get, tensors[len(given) :])):
                raise ArgumentError(
                    f"the backward of {schema.name} must return a gradient for each of {', '.join(tensors)}, "
                    f"and returned {len(given)}"
                )
            found = dict(zip(tensors, given))
            return tuple(found.get(name) if needed else None for name, needed in needs.items())

        operator.register_autograd(differentiate, setup_context=remember)


def _parameters(backward: Any) -> list[tuple[str, bool]]:
    """Each parameter's name, and whether it may be left out."""
    if isinstance(backward, torch.library.CustomOpDef):
        return [(each.name, each.has_default_value()) for each in backward._opoverload._schema.arguments]
    if not isinstance(backward, Kernel) and not callable(backward):
        raise CompileError(f"`backward` must be a kernel or a function, not {backward!r}")
    signature = backward.signature if isinstance(backward, Kernel) else inspect.signature(backward)
    return [(name, each.default is not each.empty) for name, each in signature.parameters.items()]
