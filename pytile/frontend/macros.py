"""What `@T.macro` gives."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from pytile.errors import Loc
from pytile.frontend import references
from pytile.frontend.builder import current
from pytile.frontend.rewrite import rewritten
from pytile.frontend.source import Surroundings, capture


class Macro:
    """A rewritten function. It is not itself a function, whose code `%autoreload` would replace with the plain one."""

    _places: object = None

    def __init__(self, function: FunctionType) -> None:
        self.surroundings = Surroundings(function, capture(function), references.names_in_signature(function))
        self._rewritten = rewritten(function, self.surroundings, self._places)
        functools.update_wrapper(self, function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._rewritten(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<macro {self._rewritten.__name__}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """By name, as a function is, where another process can import it."""
        module, name = sys.modules.get(self.__module__), vars(self)["__qualname__"]
        with suppress(AttributeError):
            if hasattr(module, "__file__") and operator.attrgetter(name)(module) is self:
                return name
        return super().__reduce_ex__(protocol)


class _CallersLine:
    def __getitem__(self, statement: int) -> Loc:
        return current().loc


class BuiltInMacro(Macro):
    """One of pytile's own. Its errors, faults and remarks are at the line that called it, which the user can change."""

    _places = _CallersLine()

    def __init__(self, function: Callable[..., Any]) -> None:
        assert isinstance(function, FunctionType)
        super().__init__(function)
