"""What a `T.*` function does with its errors when it is called outside a kernel, where no trace catches them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from pytile.errors import Error
from pytile.frontend.builder import active, only_in_kernels
from pytile.support import tracebacks


def export(namespace: dict[str, Any]) -> None:
    """Wrap the functions that `__all__` lists, but for those that trim their own tracebacks."""
    for name in namespace["__all__"]:
        if inspect.isfunction(namespace[name]) and not tracebacks.is_entry_point(namespace[name]):
            namespace[name] = _exported(namespace[name], namespace["__name__"])


@functools.cache  # an alias stays the same object
def _exported(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    works_on_numbers = function.__module__.endswith(("._scalars", "._rounding", "._vectors"))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Error as error:
            if active.builder is None:
                if not works_on_numbers:  # no other operands would have done
                    error.args = ((message := only_in_kernels(f"T.{function.__name__}")),)
                    error.message = message
                tracebacks.trim(error)
            raise

    call.__module__ = module  # where pickle finds it
    return call
