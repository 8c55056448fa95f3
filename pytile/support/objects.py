"""What a Python object holds, found without running any of its class's code."""

from __future__ import annotations

import functools
import gc
import operator
from collections import deque
from collections.abc import Callable
from types import CellType, MemberDescriptorType
from typing import Any, TypeVar

R = TypeVar("R")
ABSENT: Any = object()
CONTAINERS = (dict, list, set, deque)
CACHED = type(functools.cache(len))


def per_class(find: Callable[[type], R]) -> Callable[[type], R]:
    """Remember what `find` says of each class."""
    return functools.lru_cache(1024)(find)  # type: ignore[return-value]


def inherited(kind: type, name: str) -> Any:
    """What a class, or the first of its bases that has it, holds under a name."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def module_of(kind: type) -> str:
    return str(getattr(kind, "__module__", ""))


def package_of(kind: type) -> str:
    return module_of(kind).partition(".")[0]


def namespace(thing: object) -> dict[str, Any] | None:
    """An instance's `__dict__`."""
    if not type(thing).__dictoffset__ or isinstance(thing, type):
        return None
    try:
        return object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return None


def slots(kind: type) -> list[MemberDescriptorType]:
    """The slots that a class and its bases declare in Python."""
    declaring = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [each for base in declaring for each in vars(base).values() if type(each) is MemberDescriptorType]


def in_slot(slot: MemberDescriptorType, thing: object) -> Any:
    try:
        return slot.__get__(thing)
    except (AttributeError, ValueError):  # the second from a cell
        return ABSENT


def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def attributes(thing: object) -> dict[str, Any]:
    """An instance's own attributes, whether in slots or not."""
    filled = {slot.__name__: held for slot in slots(type(thing)) if (held := in_slot(slot, thing)) is not ABSENT}
    return {**(namespace(thing) or {}), **filled}


def contents(container: Any) -> tuple[Any, ...]:
    """The items of one of `CONTAINERS`. A dict's keys come before its values."""
    return (*container, *dict.values(container)) if isinstance(container, dict) else tuple(container)


def identical(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def cached(function: Any) -> tuple[object, ...]:
    """The keys and results in a `functools.cache`, in an order that a hit does not change."""
    parts = [
        each for each in gc.get_referents(function) if each is not vars(function) and each is not function.__wrapped__
    ]
    items = [item for each in parts for item in (contents(each) if type(each) is dict else (each,))]
    return tuple(sorted((item for item in items if type(item).__name__ != "_lru_list_elem"), key=id))
