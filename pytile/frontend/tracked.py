"""Ints that remember how they follow from a call's extents, and where Python looks at them.

    m, n = x.shape                  m is 300, and "size 0"
    T.ceildiv(m, 128)               3, and ("floordiv", ("add", size 0, 127), 128)
    if m > 100:                     True, and the line is noted

They are ints, so a trace runs as it would without them, and they end up as the values of its constants. C code that
reads one, as `np.prod` does, loses the formula unseen. So such a trace only suggests a program for other sizes.
"""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import reduce
from typing import Any, NamedTuple

from pytile.errors import Loc
from pytile.frontend.builder import active

Formula = Any  # an int, a `Symbol`, or a tuple of an operator's name and two formulas
OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")},
    "min": min,
    "max": max,
}
_MOST_OPERATIONS = 64  # in a formula. A Python loop could make it of any length
# The functions of the front end that do what the user's syntax says.
_ON_BEHALF = frozenset({"truth", "compare", "converted", "get", "__contains__"})


class Symbol(NamedTuple):
    number: int


class Need(NamedTuple):
    """Why a size must be a constant. `text` completes "... because this line"."""

    loc: Loc | None
    text: str


class Tracker:
    """The sizes of one trace, and the first look at each."""

    def __init__(self) -> None:
        self.needs: dict[Symbol, Need] = {}
        self.is_running = False
        self.ranges: dict[int, tuple[range, Sequence[int], Need]] = {}

    def size(self, symbol: Symbol, value: int) -> Size:
        return Size(value, symbol, frozenset((symbol,)), 0, self)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Afterwards the sizes are plain ints to whatever has kept them."""
        self.is_running, token = True, _RUNNING.set(self)
        try:
            yield
        finally:
            _RUNNING.reset(token)
            self.is_running = False
            for _, bounds, need in self.ranges.values():
                self.note(need, *bounds)
            self.ranges.clear()

    def note(self, need: Need, *numbers: object) -> None:
        for number in numbers:
            for symbol in number.symbols if type(number) is Size else ():
                self.needs.setdefault(symbol, need)


_RUNNING: ContextVar[Tracker | None] = ContextVar("tracker", default=None)


def is_running() -> bool:
    return _RUNNING.get() is not None


def _here(text: str) -> Need:
    return Need(active.builder.loc if active.builder else None, text)


def is_tracked(thing: object) -> bool:
    return type(thing) is Size and thing.tracker.is_running


def needed(text: str, *numbers: Any) -> None:
    """The statement that is being traced needs these to be constants."""
    for number in filter(is_tracked, numbers):
        number.tracker.note(_here(text), number)


def _is_users_look() -> bool:
    """Whether the program called the method that asks. An `assert` is no look, since each new shape meets it."""
    caller, builder = sys._getframe(2), active.builder
    if str(caller.f_globals.get("__name__")).startswith("pytile.") and caller.f_code.co_name not in _ON_BEHALF:
        return False
    return builder is None or not builder.loc.text[builder.loc.column :].startswith(("assert ", "assert("))


def _formula(number: Any) -> Formula:
    return number.formula if is_tracked(number) else int.__int__(number)


def _combined(name: str, a: Any, b: Any) -> int:
    value = OPERATIONS[name](int.__int__(a), int.__int__(b))
    sizes = [each for each in (a, b) if is_tracked(each)]
    if not sizes:
        return value
    if (operations := 1 + sum(size.operations for size in sizes)) > _MOST_OPERATIONS:
        needed("computes with it at length", *sizes)
        return value
    symbols = sizes[0].symbols | sizes[-1].symbols
    return Size(value, (name, _formula(a), _formula(b)), symbols, operations, sizes[0].tracker)


def _arithmetic(name: str) -> tuple[Any, Any]:
    def applied(size: Size, a: object, b: object) -> Any:
        if isinstance(a, int) and isinstance(b, int):
            return _combined(name, a, b)
        if isinstance(a, float) or isinstance(b, float):
            needed("makes a float of it", size)
        return NotImplemented

    return (lambda a, b: applied(a, a, b)), (lambda a, b: applied(a, b, a))


def _look(name: str, text: str) -> Any:
    plain = getattr(int, name)

    def method(size: Size, *others: object) -> Any:
        result = plain(size, *others)
        if result is not NotImplemented and _is_users_look():
            needed(text, size, *others)
        return result

    return method


def _comparison(name: str) -> Any:
    plain = getattr(int, name)

    def method(size: Size, other: Any) -> Any:
        is_itself = type(other) is Size and other.formula == size.formula
        if isinstance(other, (int, float)) and not is_itself and _is_users_look():
            needed("compares it in Python", size, other)
        return plain(size, other)

    return method


class Size(int):
    formula: Formula
    symbols: frozenset[Symbol]
    operations: int
    tracker: Tracker

    def __new__(
        cls, value: int, formula: Formula, symbols: frozenset[Symbol], operations: int, tracker: Tracker
    ) -> Size:
        size = super().__new__(cls, value)
        size.formula, size.symbols, size.operations, size.tracker = formula, symbols, operations, tracker
        return size

    def __reduce__(self) -> tuple[object, ...]:
        return int, (int.__int__(self),)

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("__lt__", "__le__", "__gt__", "__ge__"))
    __eq__, __ne__ = map(_comparison, ("__eq__", "__ne__"))
    __bool__ = _look("__bool__", "tests it in Python")
    __hash__ = _look("__hash__", "makes it a key")
    __int__ = _look("__int__", "converts it to a Python int")
    __repr__, __format__ = (_look(name, "makes text of it") for name in ("__repr__", "__format__"))
    __float__, __truediv__, __rtruediv__ = (
        _look(name, "makes a float of it") for name in ("__float__", "__truediv__", "__rtruediv__")
    )
    __and__, __or__, __xor__, bit_length, bit_count = (
        _look(name, "looks at its bits") for name in ("__and__", "__or__", "__xor__", "bit_length", "bit_count")
    )

    def __pos__(self) -> int:
        """As for any int, a plain int; but the formula stays while the trace runs."""
        return self if self.tracker.is_running else int.__int__(self)

    def __neg__(self) -> int:
        return 0 - self

    def __divmod__(self, other: Any) -> Any:
        return (self // other, self % other) if isinstance(other, int) else NotImplemented

    def __lshift__(self, bits: Any) -> Any:
        return self * (1 << bits) if type(bits) is int else int.__lshift__(self, bits)

    def __rshift__(self, bits: Any) -> Any:
        return self // (1 << bits) if type(bits) is int else int.__rshift__(self, bits)


def extremum(name: str, items: Sequence[Any], **options: Any) -> Any:
    """Python's `min` or `max`."""
    if options or not any(map(is_tracked, items)) or not all(isinstance(item, int) for item in items):
        return getattr(builtins, name)(items, **options)
    return reduce(lambda a, b: _combined(name, a, b), items)


def range_of(*bounds: Any) -> range:
    """Python's `range`. It counts as a look at its bounds, unless a `for` statement takes them with `bounds_of`."""
    steps = range(*bounds)
    for size in filter(is_tracked, bounds):
        size.tracker.ranges[id(steps)] = steps, bounds, _here("has Python count up to it")
    return steps


def bounds_of(steps: range) -> Sequence[Any]:
    tracker = _RUNNING.get()
    made = tracker.ranges.pop(id(steps), None) if tracker else None
    return made[1] if made else (steps.start, steps.stop, steps.step)
