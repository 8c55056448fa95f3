"""Which threads meet in two accesses, found by trying every thread, slot and trip.

    for n in unrolled(64):
        s[tid // 32 * 16 + n % 4 // 2 * 8 + tid % 32 // 4, n // 4 * 8 + tid % 4 * 2 + n % 2] = c[n]

Indices like these, and loops of unlike layouts, are beyond what linear forms can tell apart. Terms that have one value
in both accesses cancel. Those with too many values to try leave an index known only modulo their common factor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np

from pytile import ir
from pytile.core.layout import Layout, Sweep, split
from pytile.ir import Expr, Var
from pytile.irtools.arith import Linear
from pytile.irtools.points import index_values
from pytile.lower.context import Context
from pytile.lower.sync.touches import Touch, Touches
from pytile.target import WARP

_MOST_POINTS = 1 << 17
_HUGE = 1 << 31
_NOBODY, _SEVERAL = -1, -2


class Scope(IntEnum):
    """The threads that may meet: a thread only itself, lanes of one warp, or any."""

    THREAD, WARP, BLOCK = range(3)


class _Side:
    """The points of one access, in arrays with an axis for its threads or elements, and one for each other unknown."""

    def __init__(self, touch: Touch, ctx: Context) -> None:
        self.ctx, self.touch = ctx, touch
        self.threads: Any = np.arange(ctx.threads)
        self.values: dict[Any, Any] = {}
        self.is_known = touch.by == "thread" or (isinstance(touch.by, ir.Parallel) and self.follow(touch.by))
        self.values[ctx.thread] = self.threads
        self.shape: tuple[int, ...] = self.threads.shape

    def follow(self, loop: ir.Parallel) -> bool:
        run, extents = loop.layout, tuple(self.ctx.facts.bounds(extent)[1] for extent in loop.extents)
        if isinstance(run, Sweep) and any(ir.static(loop.extents[axis]) is None for axis in run.order[:-1]):
            return False
        if not isinstance(run, (Layout, Sweep)) or not (found := _points(run, extents, self.touch.writes)):
            return False
        self.threads, *point = found
        self.values = dict(zip(loop.vars, point, strict=True))
        return True

    def admits(self, unknowns: Iterable[Expr]) -> bool:
        """Give each of some integers an axis for its values, if there is room."""
        new = [name for name in unknowns if name not in self.values]
        if any(name.dtype.is_float for name in new):
            return False
        bounds = [self.ctx.facts.bounds(name) for name in new]
        counts = [*self.shape, *(high - low + 1 for low, high in bounds)]  # 0 or less, in a loop that never runs
        if min(counts) < 1 or math.prod(counts) > _MOST_POINTS:
            return False
        for name, (low, high) in zip(new, bounds, strict=True):
            self.values[name] = np.arange(low, high + 1).reshape(-1, *[1] * len(self.shape))
            self.shape = high - low + 1, *self.shape
        return True

    def term(self, atom: Expr) -> Any:
        """An atom's values; failing that, all those in its range; failing that, None."""
        if atom not in self.values and not atom.loaded and self.admits(atom.variables):
            return index_values(atom, self.values).astype(np.int64)
        return self.values[atom].astype(np.int64) if self.admits([atom]) else None

    def flat(self, *arrays: Any) -> list[Any]:
        made: Any = True
        for guard in self.touch.guards:
            if guard.variables <= self.values.keys():
                made = made & index_values(guard, self.values)
        whole = [np.broadcast_to(each, self.shape).reshape(-1) for each in arrays]
        return whole if made is True else [each[np.broadcast_to(made, self.shape).reshape(-1)] for each in whole]


@functools.lru_cache(16)
def _points(run: Layout | Sweep, extents: tuple[int, ...], writes: bool) -> list[Any]:
    """The threads that `distribute` will give a loop's points to, and the coordinates; or nothing, if too many."""
    if isinstance(run, Sweep):
        if not extents or not 0 < math.prod(max(n, 0) for n in extents) <= _MOST_POINTS:
            return []
        point, number = [*np.indices(extents, np.int32).reshape(len(extents), -1)], np.zeros((), np.int32)
        for axis in reversed(run.order):
            width = run.width if axis == run.axis else 1
            number = number * -(-extents[axis] // width) + point[axis] // width
        return [number % run.threads, *point]
    if run.thread_count * run.slot_count > _MOST_POINTS:
        return []
    threads = np.arange(run.thread_count, dtype=np.int32)
    if writes:  # only the first replica does
        copies = (value for digit, value in zip(run.threads, run.thread_digits(threads)) if digit.axis is None)
        threads = threads[sum(copies, threads * 0) == 0]
    slots = split(np.arange(run.slot_count, dtype=np.int32), [digit.extent for digit in run.slots])
    threads, *point = np.broadcast_arrays(threads[:, None], *run.coordinates(threads[:, None], slots))
    made = np.logical_and.reduce([threads >= 0, *(c < n for c, n in zip(point, extents, strict=True))])
    return [each[made] for each in (threads, *point)]


def tried_scope(earlier: Touch, later: Touch, touches: Touches) -> Scope:
    """For two accesses to one buffer, of known indices."""
    ctx, since = touches.ctx, earlier.stale
    if earlier.by is None or later.by is None or earlier.indices is None or later.indices is None:
        return Scope.BLOCK
    sides = _Side(earlier, ctx), _Side(later, ctx)
    if not all(side.is_known for side in sides):
        return Scope.BLOCK
    own = {name for side in sides for name in side.values}
    axes: list[list[tuple[int, Expr, int]]] = []  # the terms that do not cancel: the side, the atom and its factor
    places: list[list[Any]] = []
    for indices in zip(earlier.indices, later.indices, strict=True):
        first, second = map(ctx.facts.linear, indices)
        common = Linear({a: c for a, c in first.terms.items() if a in second.terms and touches.is_steady(a, since)})
        forms = first.plus(common, -1), second.plus(common, -1)
        if any(abs(n) >= _HUGE for form in forms for n in (form.constant, *form.terms.values())):
            continue  # as in a hash. Such an index tells nothing apart
        axes.append([(side, *term) for side, form in enumerate(forms) for term in form.terms.items()])
        places.append([form.constant for form in forms])
    periods = [0] * len(axes)

    def add(axis: int, side: int, atom: Expr, factor: int) -> None:
        is_lost = periods[axis] and factor % periods[axis] == 0
        if is_lost or (values := sides[side].term(atom)) is None:
            periods[axis] = math.gcd(periods[axis], factor)
        else:
            places[axis][side] = places[axis][side] + values * factor

    # The terms that follow from the thread come first. Then those that only repeat the pattern need no trying.
    for axis, terms in enumerate(axes):
        for term in (term for term in terms if not term[1].variables.isdisjoint(own)):
            add(axis, *term)
    for axis, terms in enumerate(axes):
        rest = sorted((term for term in terms if term[1].variables.isdisjoint(own)), key=lambda term: abs(term[2]))
        for position, (side, atom, factor) in enumerate(rest):
            is_free = atom.variables.isdisjoint(sides[side].values) and not touches.is_steady(atom, since)
            period = math.gcd(*(term[2] for term in rest[position:]))
            if is_free and all(np.ptp(place) < period for place in places[axis]):
                periods[axis] = math.gcd(periods[axis], period)
            add(axis, side, atom, factor)
    shared = sides[0].values.keys() & sides[1].values.keys() - own
    steady = [[side.values[n] for side in sides] for n in shared if isinstance(n, Var) and touches.is_steady(n, since)]
    told = [
        [p % period if period else p & 0xFFFFFFFF for p in pair]
        for pair, period in zip(places, periods, strict=True)
        if period != 1
    ]
    (writers, *these), (others, *those) = (
        side.flat(side.threads, *(pair[number] for pair in told + steady)) for number, side in enumerate(sides)
    )
    if not writers.size or not others.size:
        return Scope.THREAD
    elements = _numbered([np.concatenate(pair) for pair in zip(these, those, strict=True)], writers.size + others.size)
    first, second = elements[: writers.size], elements[writers.size :]
    if _differ(first, writers // WARP, second, others // WARP):
        return Scope.BLOCK
    are_rows = all(touch.any_lane and touch.by == "thread" for touch in (earlier, later))  # as one lane's, in effect
    if (earlier.any_lane or later.any_lane) and not are_rows:
        others = np.full_like(others, ctx.threads)  # which differs from every thread
    return Scope.WARP if _differ(first, writers, second, others) else Scope.THREAD


def _numbered(columns: list[Any], count: int) -> Any:
    """A small number for each row, equal where the rows are."""
    numbers, limit = np.zeros(count, np.int64), 1
    for column in columns:
        column = column - column.min()
        if (extent := int(column.max()) + 1) > _MOST_POINTS:
            column = np.unique(column, return_inverse=True)[1]
            extent = int(column.max()) + 1
        numbers, limit = numbers * extent + column, limit * extent
        if limit > 4 * _MOST_POINTS:
            numbers, limit = np.unique(numbers, return_inverse=True)[1], count
    return numbers


def _differ(first: Any, makers: Any, second: Any, others: Any) -> bool:
    """Whether an element is in both lists, with different makers."""
    table = np.full(max(first.max(), second.max()) + 1, _NOBODY, np.int16)
    table[first] = makers
    table[first[table[first] != makers]] = _SEVERAL
    found = table[second]
    return bool(((found != _NOBODY) & (found != others)).any())
