"""When a ready-made kernel must run as a torch operator. torch.compile traces all of this."""

from __future__ import annotations

import sys
from typing import Any

from pytile.runtime import autograd, tracers


def must_see(*values: object) -> bool:
    """Whether torch is recording what happens to these arguments, for autograd, a compiler or a tracer."""
    torch = sys.modules.get("torch")
    tensors = [value for value in values if isinstance(value, torch.Tensor)] if torch else []
    if torch is None or not tensors:
        return False
    if torch.compiler.is_compiling():
        return True
    return autograd.is_recording(tensors) or autograd.in_forward_mode() or tracers.are_watching()


def operators() -> Any:
    from pytile.ops import _operators

    return _operators
