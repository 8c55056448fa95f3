"""Cache keys for static arguments: equal only where a kernel could not tell the values apart."""

from __future__ import annotations

import dataclasses
import struct
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime import arrays
from pytile.support import objects

PLAIN = frozenset({int, bool, str, bytes, DType, type(None)})  # their type and == say everything
_DEEPEST = 4  # attributes of attributes, which may be a cycle
_LARGEST = 1 << 16  # bytes of an array in an attribute that is compared by its contents


class Identity:
    """A key that is equal only for the same object. `dependencies` watches what that holds."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def has_identity(value: object) -> bool:
    """Whether only this very object has its key."""
    return type(value).__eq__ is object.__eq__


def freeze(value: Any, name: str, depth: int = 0) -> Hashable:
    """The key of the argument for parameter `name`. 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind: type = type(value)
    if kind in PLAIN:
        return kind, value
    key = _compared(value, name, depth)
    if not _may_hide_state(kind):
        return kind, key
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else ()
    hidden = [(each, held) for each, held in objects.attributes(value).items() if each not in fields]
    return kind, key, *[(each, _attribute(held, depth + 1)) for each, held in hidden]


def _compared(value: Any, name: str, depth: int) -> Hashable:
    """The part of a key that stands for what `==` compares."""
    kind: type = type(value)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if isinstance(value, (float, complex)):
        return struct.pack("dd", value.real, value.imag)
    if isinstance(value, (tuple, list)):
        return tuple([freeze(item, name, depth) for item in value])
    if isinstance(value, (set, frozenset)):
        return frozenset(freeze(item, name, depth) for item in value)
    if isinstance(value, Mapping):
        items = tuple(freeze(item, name, depth) for item in value.items())
        return (items, value.default_factory) if isinstance(value, defaultdict) else items
    if isinstance(value, slice):
        return freeze((value.start, value.stop, value.step), name, depth)
    if dataclasses.is_dataclass(kind) and not has_identity(value):
        return freeze([getattr(value, field.name) for field in dataclasses.fields(kind)], name, depth)
    if arrays.library_of(value):
        raise ArgumentError(
            f"`{name}` is a static argument, and cannot hold an array. Give each array a parameter of its own "
            "in the function that holds T.Kernel"
        )
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"`{name}` is a static argument, so it must be hashable, and {kind.__name__} is not"
        ) from None
    return value


@objects.per_class
def _may_hide_state(kind: type) -> bool:
    """Whether two instances may be equal and still differ in an attribute."""
    if kind.__eq__ is object.__eq__ or not (kind.__dictoffset__ or objects.slots(kind)):
        return False
    package = objects.package_of(kind)
    return package != "pytile" and package not in sys.stdlib_module_names and not issubclass(kind, Enum)


def _attribute(value: object, depth: int) -> Hashable:
    """The key of an attribute that `==` leaves out. The user did not offer it as a key, so nothing is refused."""
    if type(value) is np.ndarray and value.nbytes <= _LARGEST and not value.dtype.hasobject:
        return value.shape, value.dtype, value.tobytes()
    if depth < _DEEPEST:
        with suppress(ArgumentError, RecursionError):
            return freeze(value, "", depth)
    return Identity(value)
