"""Checks of the static arguments that several operations share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.values import Value, describe, static_int

T = TypeVar("T")
Annotations = Mapping[str, object] | None
_EVICTION_POLICIES = dict.fromkeys(("evict_normal", "evict_first", "evict_last"))
_KEEPS_NAN = {"max": "max_nan", "min": "min_nan"}


def flag(thing: object, what: str) -> bool:
    if isinstance(thing, Value) and isinstance(thing.expr, ir.Const):
        thing = thing.expr.value
    if not isinstance(thing, (int, np.integer, np.bool_)) or thing not in (0, 1):
        raise CompileError(f"{what} must be True or False, and known while tracing; not {describe(thing)}")
    return bool(thing)


def choice(thing: object, what: str, options: Mapping[str, T]) -> T:
    if not isinstance(thing, str) or thing not in options:
        raise CompileError(f"{what} must be one of {', '.join(map(repr, options))}; not {describe(thing)}")
    return options[thing]


def hints(annotations: object) -> Mapping[str, object]:
    """An `annotations=` argument. Its entries are hints, and those that mean nothing here are passed over."""
    if annotations is None:
        return {}
    if not isinstance(annotations, Mapping) or not all(isinstance(key, str) for key in annotations):
        raise CompileError(f"annotations must be a dict with string keys, not {describe(annotations)}")
    return annotations


def vector_width(coalesced_width: object, annotations: object) -> int | None:
    width = hints(annotations).get("coalesced_width", coalesced_width)
    return None if width is None else static_int(width, "coalesced_width", least=1)


def axis_number(dim: object, rank: int, what: str) -> int:
    number = static_int(dim, "dim")
    if not -rank <= number < rank:
        raise CompileError(f"dim={number} is out of range: {what} has {rank} {'axis' if rank == 1 else 'axes'}")
    return number % rank


def check_eviction_policy(eviction_policy: object) -> None:
    if eviction_policy is not None:
        choice(eviction_policy, "eviction_policy", _EVICTION_POLICIES)


def keeping_nan(op: str, nan_propagate: object) -> str:
    """The operator that keeps NaN, if that is asked for and `op` would skip it."""
    return _KEEPS_NAN.get(op, op) if flag(nan_propagate, "nan_propagate") else op
