"""Keep torch's autograd from being silently wrong about a tensor that a kernel writes in place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn


@functools.cache
def version_counter() -> Callable[[Iterable[Any]], object]:
    """A function that counts a write to each of some tensors, so that a backward pass that saved one refuses to run."""
    torch = sys.modules["torch"]
    try:
        torch._C._increment_version(())
    except (AttributeError, TypeError):
        return lambda tensors: [torch.autograd.graph.increment_version(t) for t in tensors if not t.is_inference()]
    return torch._C._increment_version


def cut_history(tensor: Any) -> None:
    """The tensor's history no longer explains its values: make a backward pass through them an error.

    A leaf has no history, so writing to a parameter is like an optimiser's step.
    """
    whole = tensor if tensor._base is None else tensor._base
    if whole.grad_fn is not None and sys.modules["torch"].is_grad_enabled():
        _overwrite().apply(whole)


@functools.cache
def _overwrite() -> Any:
    def forward(context: Any, tensor: Any) -> Any:
        context.mark_dirty(tensor)
        return tensor

    def backward(context: Any, gradient: Any) -> NoReturn:
        raise RuntimeError(
            "a pytile kernel has written in place to a tensor that this backward pass goes through, so its gradient "
            "is unknown. Return a new tensor, and give pytile.torch.custom_op a `backward`"
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("WrittenByKernel", (sys.modules["torch"].autograd.Function,), methods)
