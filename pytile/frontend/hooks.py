"""Everything that rewritten code calls, and Python's built-in functions as they work on run-time values."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

from pytile import ir
from pytile.core.dtypes import DType
from pytile.errors import FailedCheck
from pytile.frontend import tracked
from pytile.frontend.arithmetic import apply, truth
from pytile.frontend.bindings import Unusable, assign, assign_nonlocal, bind, read, reference, target, update
from pytile.frontend.branches import Branch, both, call_lazily, choose, compare, either, negate
from pytile.frontend.buffers import View
from pytile.frontend.builder import current
from pytile.frontend.calls import Call
from pytile.frontend.forecast import foresee
from pytile.frontend.identity import get
from pytile.frontend.loops import Range, While, for_loop
from pytile.frontend.names import annotated_reference, arrived, counted, drawn, load
from pytile.frontend.pythonic import extremum, to_float
from pytile.frontend.values import Scalar, Value, convert, to_int

# fmt: off
__all__ = [
    "Branch", "Call", "While", "assign", "assign_nonlocal", "bind", "both", "builtin", "call_lazily", "check", "choose",
    "compare", "declare", "either", "for_loop", "negate", "operator", "read", "reference", "target", "truth",
    "typed", "unassigned", "annotated_reference", "arrived", "counted", "drawn", "get", "load", "foresee", "update",
]
# fmt: on


def unassigned(*names: str) -> list[Unusable]:
    return [Unusable(f"`{name}` is not assigned on every path that leads here") for name in names]


def check(test: object, message: Callable[[], object]) -> None:
    """An `assert` statement: checked now if it can be, else when the program runs."""
    condition = truth(test)
    if isinstance(condition, Value):
        current().emit(ir.Assert, condition.use(), str(message()))
    elif not condition:
        raise FailedCheck(f"assertion failed: {message()}")


def declare(name: str, held: object, annotation: object) -> Any:
    """The statement `name: annotation`."""
    return current().parameters.declare(name, held, annotation)


def typed(value: object, annotation: object) -> object:
    """The value of `name: annotation = value`."""
    return convert(value, annotation) if isinstance(annotation, DType) else value


def _any_symbolic(things: Iterable[object]) -> bool:
    return any(isinstance(thing, Scalar) for thing in things)


def _range(*bounds: Any) -> Any:
    is_known = all(not isinstance(bound, Scalar) or isinstance(bound.value().expr, ir.Const) for bound in bounds)
    return tracked.range_of(*bounds) if is_known or len(bounds) > 3 else Range.of(*bounds)


def _extremum(name: str, *things: Any, **options: Any) -> Any:
    items = list(things[0] if len(things) == 1 else things)
    if "key" in options or not _any_symbolic(items):
        return tracked.extremum(name, items, **options)
    return reduce(partial(extremum, name), items)


def _quantifier(name: str, decisive: bool, things: Iterable[object]) -> Any:
    result: Any = not decisive
    for thing in things:
        condition = truth(thing)
        if condition is decisive:
            return decisive
        if isinstance(condition, Value):
            result = apply(name, result, condition)
    return result


def _conversion(plain: Callable[..., Any], symbolic: Callable[[Scalar], Any]) -> Callable[..., Any]:
    def converted(*args: Any, **options: Any) -> Any:
        return symbolic(args[0]) if len(args) == 1 and isinstance(args[0], Scalar) else plain(*args, **options)

    return converted


BUILTINS: dict[str, Callable[..., Any]] = {
    "range": _range,
    "min": partial(_extremum, "min"),
    "max": partial(_extremum, "max"),
    "any": partial(_quantifier, "or", True),
    "all": partial(_quantifier, "and", False),
    "bool": _conversion(bool, truth),
    "int": _conversion(int, to_int),
    "float": _conversion(float, to_float),
    "print": lambda *things, **options: None if tracked.is_running() else print(*things, **options),  # it has run once
    "len": lambda sized: sized.__len__() if isinstance(sized, View) else len(sized),
}


def builtin(name: str, function: object) -> Any:
    """What to call for a name that is a built-in's, unless the user has given it another meaning."""
    return BUILTINS[name] if function is getattr(builtins, name) else function
