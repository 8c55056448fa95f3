"""What a Python object holds, found without running any of its class's code."""

from __future__ import annotations

import operator
from collections import deque
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any

ABSENT: Any = object()
CONTAINERS = (dict, list, set, deque)


def inherited(kind: type, name: str) -> Any:
    """What a class, or the first of its bases that has it, holds under a name."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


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
    except AttributeError:
        return ABSENT


def in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def attributes(thing: object) -> dict[str, Any]:
    """An instance's own attributes, whether in slots or not."""
    found = dict(namespace(thing) or ())
    for slot in slots(type(thing)):
        with suppress(AttributeError):
            found[slot.__name__] = slot.__get__(thing)
    return found


def contents(container: Any) -> tuple[Any, ...]:
    """The items of one of `CONTAINERS`. A dict's keys come before its values."""
    return (*container, *dict.values(container)) if isinstance(container, dict) else tuple(container)


def identical(a: tuple[object, ...], b: tuple[object, ...]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
