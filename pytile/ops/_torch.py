"""When a ready-made kernel must run as a torch operator. torch.compile traces all of this."""

from __future__ import annotations

import sys
from typing import Any

from pytile.errors import ArgumentError
from pytile.runtime import tracers


def must_see(*values: object) -> bool:
    """Whether torch is recording what happens to these arguments, for autograd, a compiler or a tracer."""
    torch = sys.modules.get("torch")
    tensors = [value for value in values if isinstance(value, torch.Tensor)] if torch else []
    if torch is None or not tensors:
        return False
    if torch.compiler.is_compiling():
        return True
    forward = torch.autograd.forward_ad
    if forward._current_level >= 0 and any(forward.unpack_dual(each).tangent is not None for each in tensors):
        raise ArgumentError("pytile.ops has no forward-mode derivatives, and would drop a tangent; pass the primal")
    return needs_gradient(tensors) or tracers.are_watching()


def needs_gradient(tensors: list[Any]) -> bool:
    return sys.modules["torch"].is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def operators() -> Any:
    from pytile.ops import _operators

    return _operators
