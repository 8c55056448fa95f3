"""When a ready-made kernel must run as a torch operator. torch.compile traces all of this."""

from __future__ import annotations

import sys
from typing import Any


def must_see(*values: object) -> bool:
    """Whether torch is recording what happens to these arguments, for autograd or for a compiler."""
    torch = sys.modules.get("torch")
    if torch is not None:
        for value in values:
            if isinstance(value, torch.Tensor) and (
                (value.requires_grad and torch.is_grad_enabled()) or _is_traced(torch)
            ):
                return True
    return False


def _is_traced(torch: Any) -> bool:
    """make_fx, and whatever else watches the dispatcher, puts a mode on its stack."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def operators() -> Any:
    from pytile.ops import _operators

    return _operators
