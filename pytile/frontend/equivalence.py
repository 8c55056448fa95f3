"""Whether two traces gave the same program."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from pytile import ir
from pytile.errors import Loc
from pytile.support import objects


def same_program(
    first: ir.Program, second: ir.Program, stands_for: Callable[[ir.Expr, ir.Const], bool] | None = None
) -> bool:
    """Whether they are equal, once each variable and buffer of one is paired with one of the other.

    `stands_for` says whether an expression of the first may be taken for a constant of the second.
    """
    forwards: dict[int, object] = {}
    backwards: dict[int, object] = {}
    compared: set[tuple[int, int]] = set()  # an expression is a graph, and may be far larger as a tree
    pending: list[tuple[Any, Any]] = [(first, second)]
    while pending:
        a, b = pending.pop()
        kind = type(a)
        if kind is not type(b):
            if (
                stands_for
                and type(b) is ir.Const
                and isinstance(a, ir.Expr)
                and a.dtype is b.dtype
                and stands_for(a, b)
            ):
                continue
            return False
        if kind is ir.Var or kind is ir.Buffer:
            if forwards.setdefault(id(a), b) is not b or backwards.setdefault(id(b), a) is not a:
                return False
        if isinstance(a, tuple):
            if len(a) != len(b):
                return False
            pending += zip(a, b, strict=True)
        elif not (fields := _fields(kind)):
            if a is not b and a != b:
                return False
        elif (id(a), id(b)) not in compared:
            compared.add((id(a), id(b)))
            pending += [(getattr(a, field), getattr(b, field)) for field in fields]
    return True


@objects.per_class
def _fields(kind: type) -> tuple[str, ...]:
    """Those to compare; none where `==` says it all."""
    is_node = dataclasses.is_dataclass(kind) and kind not in (ir.Const, Loc)
    return tuple(field.name for field in dataclasses.fields(kind) if field.init) if is_node else ()
