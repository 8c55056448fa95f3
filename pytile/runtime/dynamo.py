"""Keep torch.compile from tracing into pytile: a bare kernel breaks its graph, and then runs as usual."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
_ADVICE = "a pytile kernel enters a graph only as an operator; register it with pytile.torch.custom_op"
_untold: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


def opaque(function: F) -> F:
    """What `torch.compiler.disable` does, with no wrapper to slow a call, and with no import of torch."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_ADVICE)
    _untold[id(function.__code__)] = function.__code__
    tell_torch()
    return function


def tell_torch() -> None:
    """Have the opaque functions' frames skipped, and all that they call, if torch has been imported by now."""
    with suppress(KeyError, AttributeError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
        while True:  # until the KeyError of an empty dictionary
            frames.set_code_exec_strategy(_untold.popitem()[1], skip)
