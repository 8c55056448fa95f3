"""Let a function of scalars take whole arrays too, such as those that `pytile.fuse` traces."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


class WholeArray:
    """An operand that stands for many scalars."""

    __slots__ = ()
    dtype: Any

    def lift(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """`function(*args, **options)` at every element, where this array is among the arguments."""
        raise NotImplementedError


def elementwise(function: F) -> F:
    """Hand a call over to the first `WholeArray` among its arguments, if there is one."""

    @functools.wraps(function)
    def dispatch(*args: Any, **options: Any) -> Any:
        for argument in (*args, *options.values()) if options else args:
            if isinstance(argument, WholeArray):
                return argument.lift(function, *args, **options)
        return function(*args, **options)

    return cast(F, dispatch)
