"""The gradient of an operator that is a fusion and was given no `backward`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from pytile.errors import CompileError
from pytile.fusion import gradients
from pytile.fusion.executable import Executable
from pytile.runtime import autograd
from pytile.torch._kernels import Fused
from pytile.torch._schema import Schema


def register(name: str, operator: Any, fused: Fused, schema: Schema) -> None:
    """Eagerly, the fusion's own derivatives serve, to any order. A tracer records the operator `name_backward`."""
    names, count = [parameter.name for parameter in schema.parameters], schema.results

    def pull_back(executable: Executable, inputs: Sequence[Any], wanted: Sequence[bool], seeds: Any) -> list[Any]:
        places = [names.index(each.label) for each in executable.graph.arguments]
        totals = gradients.pull_back(executable, [inputs[at] for at in places], [wanted[at] for at in places], seeds)
        return list(map(dict(zip(places, totals)).get, range(len(names))))

    def run(wanted: list[bool], *rest: Any) -> list[Any]:
        seeds, inputs = rest[:count], rest[count:]
        traced = fused.traced(schema.bind(inputs))
        if fused.function._may_have_changed(traced):  # so this trace may not be the forward pass's
            raise CompileError(
                f"something that {fused.name} reads has changed, and a compiled backward pass cannot tell which value "
                "its forward pass used; pass that as an argument",
                traced.executable.loc,
            )
        found = zip(inputs, pull_back(traced.executable, inputs, wanted, seeds), wanted)
        return [x.new_zeros(x.shape) if dx is None else dx.contiguous() for x, dx, is_wanted in found if is_wanted]

    leading = "".join(f"Tensor? _gradient{at}, " for at in range(count))
    declaration = f"(bool[] _wanted, {leading}{str(schema)[1:].rpartition('->')[0]}-> Tensor[]"
    backward = torch.library.custom_op(f"{name}_backward", run, mutates_args=(), schema=declaration)
    backward.register_fake(
        lambda wanted, *rest: [x.new_empty(x.shape) for x, flag in zip(rest[count:], wanted) if flag]
    )
    autograd.guard_operator(backward)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.traced = None if _is_traced() else fused.traced(schema.bind(inputs))
        ctx.others = {at: value for at, value in enumerate(inputs) if not isinstance(value, torch.Tensor)}
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(None if at in ctx.others else value for at, value in enumerate(inputs)))

    def differentiate(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        inputs, wanted = gradients.saved(ctx), list(ctx.needs_input_grad)
        if ctx.traced and not _is_traced():
            return tuple(pull_back(ctx.traced.executable, inputs, wanted, seeds)[: len(wanted)])
        found = iter(backward(wanted, *seeds, *inputs))
        return tuple(next(found) if is_wanted else None for is_wanted in wanted)

    operator.register_autograd(differentiate, setup_context=remember)


def _is_traced() -> bool:
    """Whether this thread is under a dispatch mode, as it is in torch.compile, torch.export and make_fx."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._ops._len_torch_dispatch_stack_pre_dispatch())
