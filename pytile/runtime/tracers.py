"""torch's tracers record operators. A kernel that is called directly would be missing from their graphs."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable

from pytile.errors import ArgumentError


def probes() -> tuple[Callable[[], bool], Callable[[], bool]]:
    """Functions that are quick enough for every launch. One is true under a dispatch mode, and one under jit.trace."""
    torch = sys.modules["torch"]
    return torch.utils._python_dispatch.is_in_torch_dispatch_mode, torch._C._is_tracing


def are_watching() -> bool:
    """Whether anything watches torch's dispatcher. It may only be counting, as a FlopCounterMode is."""
    has_mode, is_tracing = probes()
    return has_mode() or is_tracing()


def refuse_recording(name: str) -> None:
    """Raise if the tensor `name` is going into a graph that would lack the kernel."""
    torch = sys.modules["torch"]
    proxy = torch._C._TorchDispatchModeKey.PROXY
    if torch._C._get_dispatch_mode(proxy) or torch._ops._get_dispatch_mode_pre_dispatch(proxy):
        tracer = "make_fx or torch.export"
    elif torch._C._is_tracing() and not _inside_autograd_function():
        tracer = "torch.jit.trace"
    else:
        return
    raise ArgumentError(
        f"`{name}` is being traced by {tracer}, and the graph would lack a kernel that is called directly; "
        "register the kernel with pytile.torch.custom_op, and call the operator"
    )


def _inside_autograd_function() -> bool:
    """jit.trace records one as a whole, and its graph calls it again."""
    apply = sys.modules["torch"].autograd.Function.apply.__code__
    return any(frame.f_code is apply for frame, _ in traceback.walk_stack(sys._getframe()))
