"""Refuse an unrolled loop as soon as it is certain to pass the limit on statements. Nothing is extrapolated.

for k, row in enumerate(rows):        # every iteration runs, since nothing jumps or can shorten `rows`,
    y[k] += row                       # and each makes a store, since `y` is a buffer
"""

from __future__ import annotations

import ast
import gc
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from pytile.frontend.buffers import View
from pytile.frontend.builder import current

_SIZED = (list, tuple, range, *(type(start(each)) for start in (iter, reversed) for each in ([0], (0,), range(1))))
_JUMPS = (ast.Break, ast.Continue, ast.Return)


def certain_stores(loop: ast.For, is_language: Callable[[ast.expr], bool]) -> tuple[list[str], int]:
    """The names through which the body assigns, and how many stores each iteration makes if they are all buffers."""
    names = []
    for node in (node for stmt in loop.body for node in ast.walk(stmt)):
        may_shorten = isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult) and not _is_store(node)
        if may_shorten or isinstance(node, _JUMPS) or (isinstance(node, ast.Call) and not is_language(node.func)):
            return [], 0
        if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.ctx, ast.Store):
            if not isinstance(node.value, ast.Name):
                return [], 0
            names.append(node.value.id)
    return names, sum(map(_is_store, loop.body))


def _is_store(stmt: ast.stmt) -> bool:
    targets = stmt.targets if isinstance(stmt, ast.Assign) else [getattr(stmt, "target", None)]
    return isinstance(stmt, (ast.Assign, ast.AugAssign)) and isinstance(targets[0], ast.Subscript)


def foresee(over: Any, stores: int, targets: Callable[[], Sequence[object]]) -> Any:
    """What a `for` runs over. Before each item, there must be room for the stores that are certain to come."""
    trips = 0 if isinstance(over, range) else _least_length(over)
    with suppress(NameError):  # which is no error under a condition that never holds
        if trips and all(isinstance(target, View) for target in targets()):
            return _with_room(over, trips, stores)
    return over


def _with_room(items: Iterable[Any], trips: int, stores: int) -> Iterator[Any]:
    builder = current()
    for done, item in enumerate(items):
        builder.require_room((trips - done) * stores)
        yield item


def _least_length(items: Any) -> int:
    if type(items) is enumerate:
        return _least_length(items.__reduce__()[1][0])
    if type(items) is zip and len(set(parts := items.__reduce__()[1])) == len(parts):
        return min(map(_least_length, parts), default=0)
    if type(items) is itertools.compress and current().allowance in (held := gc.get_referents(items)):
        return max(map(_least_length, held))  # a range that `names.counted` has wrapped
    return operator.length_hint(items) if type(items) in _SIZED else 0
