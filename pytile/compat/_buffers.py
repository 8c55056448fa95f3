"""What TileLang's helpers ask of a buffer: its class, its scope and its size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn

import pytile.language as T
from pytile.compat._facades import Facade
from pytile.errors import CompileError
from pytile.frontend.buffers import Array, Element, View
from pytile.frontend.values import describe


class Buffer(metaclass=Facade):
    make = staticmethod(T.Buffer)
    holds = staticmethod(lambda thing: isinstance(thing, Array))


class BufferRegion(metaclass=Facade):
    holds = staticmethod(lambda thing: isinstance(thing, View) and not isinstance(thing, Array))

    @staticmethod
    def make(*args: object) -> NoReturn:
        raise CompileError("a region is written as a slice, such as `x[i, 0:64]`")


class BufferLoad(metaclass=Facade):
    make = staticmethod(lambda buffer, indices: buffer[tuple(indices)])
    holds = staticmethod(lambda thing: isinstance(thing, Element))


def buffer_store(buffer: Any, value: object, indices: object, predicate: object = None) -> None:
    if predicate is not None:
        raise CompileError("T.buffer_store takes no predicate; put it under an `if`")
    buffer[indices] = value


def _view(thing: object) -> View:
    view = thing.view if isinstance(thing, Element) else thing
    if not isinstance(view, View):
        raise CompileError(f"expected a buffer, a slice or an element, not {describe(thing)}")
    return view


def _in_scope(scope: str) -> Callable[..., bool]:
    return lambda buffer: _view(buffer).buffer.scope == scope and not is_local_var(buffer)


def is_local_var(buffer: object) -> bool:
    held = _view(buffer).buffer
    return held.scope == "local" and not held.shape


is_global, is_shared, is_fragment, is_local = map(_in_scope, ("global", "shared", "fragment", "local"))


def retrieve_shape(obj: object) -> list[Any]:
    return list(_view(obj).shape)


def retrieve_dtype(obj: object) -> Any:
    return _view(obj).dtype


def get_buffer_elems(buffer: object) -> Any:
    return math.prod(_view(buffer).shape)
