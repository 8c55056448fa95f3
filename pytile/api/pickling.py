"""Send a decorated function to another process: by name where that process can import it, else as its parts."""

from __future__ import annotations

import importlib
import linecache
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType
from typing import Any

from pytile.api import dependencies
from pytile.frontend.imported import Text, keep, text_of
from pytile.frontend.prompts import SHARED_NAMES


class NeverCopied:
    """As for a plain function, a copy is the thing itself. So a model that holds a kernel can be deep-copied."""

    __slots__ = ()

    def __deepcopy__(self, memo: object = None) -> Any:
        return self

    __copy__ = __deepcopy__


def reduce(decorated: object, make: Callable[..., object], function: object, *options: object) -> tuple[object, ...]:
    """The `__reduce__` of an object that was made as `make(function, *options)`."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    if module is not None and hasattr(module, "__file__"):  # a notebook's `__main__` has none
        names = [getattr(function, "__qualname__", ""), *(k for k, v in vars(module).items() if v is decorated)]
        for name in names:
            with suppress(AttributeError):
                if operator.attrgetter(name)(module) is decorated:
                    return _imported, (module.__name__, name)
    if not isinstance(function, FunctionType):
        return make, (function, *options)
    # A pickler that sends functions by value, as cloudpickle does, sends neither their text nor what only
    # their annotations name.
    namespace = function.__globals__
    read = (
        dependencies.global_names(function) if "<" in function.__qualname__ or not hasattr(module, "__file__") else ()
    )
    text = text_of(function.__code__, namespace)
    values = {name: namespace[name] for name in read if name in namespace and namespace[name] is not decorated}
    return _remade, (make, function, options, values, list(text.lines if text else ()))


def _imported(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def _remade(
    make: Callable[..., object],
    function: FunctionType,
    options: tuple[object, ...],
    values: dict[str, Any],
    lines: list[str],
) -> object:
    file = function.__code__.co_filename
    if file in SHARED_NAMES:
        keep(function.__code__, Text(lines, is_sure=True))
    elif not linecache.getlines(file):
        linecache.cache[file] = sum(map(len, lines)), None, lines, file
    for name, value in values.items():
        function.__globals__.setdefault(name, value)
    return make(function, *options)
