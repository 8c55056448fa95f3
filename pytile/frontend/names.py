"""What rewritten code does when it reads a name, takes a parameter, or runs through a collection."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from pytile.frontend import helpers, references
from pytile.frontend.bindings import read
from pytile.frontend.buffers import Array, View
from pytile.frontend.builder import active, current
from pytile.frontend.snapshots import is_inert
from pytile.frontend.values import LoneIndex, Value

_SETTLED = frozenset({Value, LoneIndex, Array, View, int, float, bool, str})
_BOUNDLESS = (
    *(range, type(reversed(range(1))), type(iter(int, 1)), itertools.count, itertools.cycle, itertools.repeat),
    *(itertools.product, itertools.permutations, itertools.combinations, itertools.chain, itertools.accumulate),
)


def load(held: Any) -> Any:
    """Evaluate a name, through which Python state may then change."""
    if type(held) in _SETTLED:
        return held
    value = read(held)
    if not is_inert(type(value)) and (builder := active.builder):
        builder.watcher.reached(value, builder.loc)
        helpers.reach(value, builder.loc.file)
        if type(value) is FunctionType:
            references.check_helper(value)
    return value


def arrived(*arguments: object) -> None:
    """A macro's arguments. One that has had no name was made for the call."""
    for argument in arguments:
        if not is_inert(type(argument)):
            current().watcher.created(argument)


def annotated_reference(*candidates: tuple[str, Callable[[], object]]) -> bool:
    """For a `def` in a kernel: whether an annotation with these `references.candidates` is `T.Ref`."""
    return any(references.names_reference(*each) for each in candidates)


def counted(items: Iterable[Any]) -> Iterable[Any]:
    """The same items, each of which counts towards the trace's limit."""
    builder = active.builder
    return itertools.compress(items, builder.allowance) if builder else items


def drawn(argument: Any, function: object, name: str) -> Any:
    """An argument of `sum`, `list` or their like. It is counted if it makes its items from nothing."""
    return counted(argument) if isinstance(argument, _BOUNDLESS) and function is getattr(builtins, name) else argument
