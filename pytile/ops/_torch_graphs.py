"""What only torch's graphs need: ways to hold a user's function, and backward passes that fail only when they run."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any, NoReturn

import torch

from pytile.ops._mod_tracing import Trace, trace_of
from pytile.ops._registration import Framework, Gradient, define, like_first
from pytile.ops._scan_operators import key_as_it_is
from pytile.ops._user_operations import key_of
from pytile.runtime import tracers


def key_of_combine(combine: Any, tensors: Sequence[Any]) -> int:
    """A graph keeps the function itself, and so follows the values that it reads."""
    if not (torch.compiler.is_compiling() or tracers.are_watching()):
        return key_as_it_is(combine, tensors)
    code = combine.__code__ if isinstance(combine, FunctionType) else None
    # torch.compile guards only a function's code, unless it sees more of it used.
    if not code:
        id(combine.__self__ if isinstance(combine, MethodType) else combine)
    elif code.co_freevars or code.co_argcount + code.co_kwonlyargcount > 2 * len(tensors):
        id(combine), combine.__closure__  # which leaves a closure that is made in its graph to us
        _remember(combine)
        return combine.pytile_key
    return _remember(combine)


@torch.compiler.assume_constant_result
def _remember(function: Any) -> int:
    key = key_of(function)
    if isinstance(function, FunctionType):
        vars(function)["pytile_key"] = key
    return key


# ---------------------------------------------------------------------------------- functions of scalars


def trace(function: Any, name: str, count: int, captured: list[Any]) -> str:
    """As `_mod_tracing.trace`, for a function that may index tensors and call torch."""
    with _Tracing():
        return _TorchTrace(name, count, captured).text(function)


class _TorchTrace(Trace):
    def constant(self, number: Any) -> Any:
        """torch.compile may have made a symbol of its own of a number, and must now compile for each value."""
        return torch.fx.experimental.symbolic_shapes.guard_scalar(number) if torch.compiler.is_compiling() else number


class _Tracing(torch.overrides.TorchFunctionMode):
    """Without a mode, torch.compile would miss the symbols in a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        run = trace_of(*args, *options.values())
        return function(*args, **options) if run is None else run.apply(_name(function), *args, **options)


@torch.compiler.assume_constant_result
def _name(function: Any) -> str:
    name = function.__name__.removeprefix("__").removesuffix("__")
    if name == "where" and "Tensor" in function.__qualname__:
        return "where_method"
    return f"{name}imum" if name in ("min", "max") else name


# ---------------------------------------------------------------------------------- refusals


def _define_refusal(name: str, message: str) -> None:
    """An operator raises it, so that torch.compile can trace the backward pass."""

    def refuse(*tensors: Any) -> NoReturn:
        raise RuntimeError(message)

    def fake(F: Framework, gradients: Any, inputs: Any) -> list[Any]:
        return [like_first(F, each) for each in inputs]

    define(f"{name}(Tensor[] gradients, Tensor[] inputs) -> Tensor[]", refuse, fake)


_define_refusal(
    "paged_attention_backward",
    "pytile.ops.paged_attention is for decoding and has no gradient, but this backward pass goes through it; "
    "if no gradient is meant to pass, call it under torch.no_grad()",
)
REFUSALS = {
    "paged_attention": Gradient(
        lambda F, _, dy, q, k, v, scale: F.apply("paged_attention_backward", [dy], [q, k, v]),
        lambda F, out, q, k, v, table, lengths: [*map(F.stand_in, (q, k, v))],
    ),
}
