"""Cache keys for static arguments: equal only where a kernel could not tell the values apart."""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pytile.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime import arrays

PLAIN = frozenset({int, bool, str, bytes, DType, type(None)})  # their type and == say everything


def freeze(value: Any, name: str) -> Hashable:
    """The key of the argument for parameter `name`. 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind: type = type(value)
    if kind in PLAIN:
        return kind, value
    if isinstance(value, np.generic):
        return kind, value.dtype, value.tobytes()
    if isinstance(value, (float, complex)):
        return kind, struct.pack("dd", value.real, value.imag)
    if isinstance(value, (tuple, list)):
        return kind, tuple(freeze(item, name) for item in value)
    if isinstance(value, (set, frozenset)):
        return kind, frozenset(freeze(item, name) for item in value)
    if isinstance(value, Mapping):
        return kind, tuple(freeze(item, name) for item in value.items())
    if isinstance(value, slice):
        return kind, freeze((value.start, value.stop, value.step), name)
    if dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
        return kind, freeze([getattr(value, field.name) for field in dataclasses.fields(kind)], name)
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
    return kind, value
