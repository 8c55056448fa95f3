"""A program's own choice of the threads that hold a tile or run a loop, as a table; and the digits that fit one."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pytile.core.layout import Digit, Layout, joined
from pytile.target import WARP

_SLOT = 1 << 24  # a step in slots, where one number holds both a thread and a slot


class Step(NamedTuple):
    """A mixed-radix digit of an argument, each unit of which adds `weight` to a function's value."""

    extent: int
    stride: int
    weight: int


def steps_of(values: Any) -> Iterator[Step]:
    """The only digits that can make up a function of one argument, given its values. The caller checks that they do."""
    stride = 1
    while stride < len(values):
        rises = values[::stride] - values[0]
        bends = np.flatnonzero(rises != rises[1] * np.arange(len(rises)))
        yield Step(extent := int(bends[0]) if len(bends) else len(rises), stride, int(rises[1]))
        stride *= extent


def digit_formula(table: Any) -> Callable[[Sequence[Any]], Any] | None:
    """The table as a weighted sum of its indices' digits, or of their number's; None if it is none."""
    first = int(table.flat[0])
    for view in (table, table.reshape(-1)):
        lines = (view[(0,) * axis + (slice(None),) + (0,) * (view.ndim - axis - 1)] for axis in range(view.ndim))
        terms = [(axis, step) for axis, line in enumerate(lines) for step in steps_of(line) if step.weight]

        def formula(indices: Sequence[Any], shape: tuple[int, ...] = view.shape, terms: Any = terms) -> Any:
            at, total = indices if len(shape) == table.ndim else [joined(indices, table.shape)], first
            for axis, (extent, stride, weight) in terms:
                digit = at[axis] // stride
                total = (digit % extent if extent * stride < shape[axis] else digit) * weight + total
            return total

        if (formula(np.indices(table.shape, sparse=True)) == table).all():
            return formula
    return None


class ThreadMap:
    """`threads[i, j, ..., r]` has replica r of point (i, j, ...). A thread takes its points in the order of `slots`.

    Threads are counted from the first of the block, or of the warp role.
    """

    def __init__(self, threads: Any, slots: Any) -> None:
        self.threads, self.slots = threads, slots

    @staticmethod
    def of(threads: Any, slots: Any = None) -> ThreadMap:
        """Without `slots`, a thread takes its points in row-major order."""
        threads = np.ascontiguousarray(threads, np.int64)
        if slots is None:
            slots = _ranks(threads[..., 0].reshape(-1), np.arange(threads[..., 0].size)).reshape(threads.shape[:-1])
        return ThreadMap(threads, np.array(np.broadcast_to(slots, threads.shape[:-1]), np.int64))

    @staticmethod
    def gathered(shape: Sequence[int], elements: Sequence[Any], threads: Any) -> ThreadMap | None:
        """The map in which each of the elements lies on the thread beside it; None unless all lie on equally many."""
        if not threads.size or any(at.min() < 0 or at.max() >= n for at, n in zip(elements, shape, strict=True)):
            return None
        numbers = np.ravel_multi_index(tuple(elements), tuple(shape)) if shape else np.zeros_like(threads)
        numbers, threads = np.divmod(np.unique(numbers * _SLOT + threads), _SLOT)
        counts = np.bincount(numbers, minlength=math.prod(shape))
        return ThreadMap.of(threads.reshape(*shape, -1), 0) if (counts == counts[0]).all() else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape

    @property
    def replicas(self) -> int:
        return self.threads.shape[-1]

    @cached_property
    def thread_count(self) -> int:
        return int(self.threads.max()) + 1

    def reshaped(self, shape: Sequence[int]) -> ThreadMap:
        return ThreadMap(self.threads.reshape(*shape, -1), self.slots.reshape(shape))

    def viewed(self, shape: Sequence[int]) -> ThreadMap | None:
        """For the same bytes in elements of another size; None if one of those would lie on two threads."""
        size, rows = math.prod(shape), self.threads.reshape(-1, self.replicas)
        pieces, group = max(size // len(rows), 1), max(len(rows) // size, 1)
        if (rows.reshape(-1, group, self.replicas) != rows[::group, None]).any():
            return None
        slots = (self.slots.reshape(-1, 1)[::group] * pieces + np.arange(pieces)) // group
        return ThreadMap.of(rows[::group].repeat(pieces, 0), slots.reshape(-1)).reshaped(shape)

    def rounds(self, shape: Sequence[int]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
        """The threads that have an n-th point below `shape`, and those points, for each n. Replicas are left out."""
        for numbers in ThreadMap.of(self.threads[..., :1], self.slots).turns:
            point = np.unravel_index(numbers.clip(0), self.shape)
            inside = np.logical_and.reduce([numbers >= 0, *(at < n for at, n in zip(point, shape, strict=True))])
            if inside.any():
                yield np.flatnonzero(inside), tuple(at[inside] for at in point)

    def transposed(self, axes: Sequence[int]) -> ThreadMap:
        return ThreadMap.of(self.threads.transpose(*axes, len(axes)), self.slots.transpose(axes))

    @cached_property
    def turns(self) -> Any:
        """`turns[n, t]` is the row-major number of thread t's n-th point, or -1."""
        threads, points = self.threads.reshape(-1), np.arange(self.threads.size) // self.replicas
        ranks = _ranks(threads, self.slots.reshape(-1)[points])
        table = np.full((ranks.max() + 1, self.thread_count), -1)
        table[ranks, threads] = points
        return table

    def digits(self, threads: int) -> Layout | None:
        """The same map as a layout of at least this many threads, if digits can say it. The others get padding."""
        slots = self.slots[..., None] * _SLOT
        return _fitted(self.threads + slots, self.threads, threads) or _fitted(self.threads, self.threads, threads)

    def layout(self, threads: int) -> Layout | None:
        """Those digits, if they are of exactly this many threads and none straddles a warp, as reductions need."""
        found = self.digits(threads)
        if not found or found.thread_count != threads:
            return None
        places = np.cumprod([1, *(digit.extent for digit in found.threads)])
        return found if all(WARP % place == 0 or place % WARP == 0 for place in places) else None

    @cached_property
    def _key(self) -> tuple[object, ...]:
        return self.threads.shape, self.threads.tobytes(), self.slots.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ThreadMap) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        checksum = zlib.crc32(self.threads.tobytes() + self.slots.tobytes())
        return str(self.digits(self.thread_count) or f"{self.thread_count} threads by table {checksum:08x}")


def _ranks(threads: Any, keys: Any) -> Any:
    """Each entry's place among those of its thread, in the order of `keys`."""
    order = np.lexsort((keys, threads))
    ranks = np.empty(len(order), np.int64)
    ranks[order] = np.arange(len(order)) - np.searchsorted(threads[order], threads[order])
    return ranks


def _fitted(keys: Any, table: Any, threads: int) -> Layout | None:
    """Read the digits off each axis of `keys` alone, and then check them on the whole `table`."""
    *shape, _ = table.shape
    found: list[tuple[int, Digit]] = []
    rebuilt = np.zeros_like(table)
    for axis, positions in enumerate(np.indices(table.shape, sparse=True)):
        line = keys[tuple(slice(None) if each == axis else 0 for each in range(table.ndim))]
        for extent, stride, weight in steps_of(line):
            found.append((weight, Digit(extent, axis, stride) if axis < len(shape) else Digit(extent, None)))
            rebuilt = rebuilt + positions // stride % extent * (weight % _SLOT)
    slots = sorted((-(digit.axis or 0), weight, digit) for weight, digit in found if weight % _SLOT == 0)
    slots.sort(key=lambda each: each[1])
    reach = [1] * len(shape)
    for _, (extent, along, stride) in found:
        if along is not None:
            reach[along] = max(reach[along], extent * stride)
    if (rebuilt != table).any() or any(digit.axis is None for *_, digit in slots) or not shape:
        return None

    digits, place = list[Digit](), 1
    placed = sorted(((weight % _SLOT, digit) for weight, digit in found if weight % _SLOT), key=lambda each: each[0])
    for weight, digit in [*placed, (threads, Digit(1, None))]:
        is_end = digit.extent == 1
        last = digits[-1] if digits else Digit(1, None)
        if weight % place and last.axis is not None and last.extent * last.stride == reach[last.axis]:
            unit = place // last.extent  # an axis ends within the digit, which goes on as padding
            digits[-1] = last._replace(extent=max(last.extent, -(-weight // unit)))
            place, reach[last.axis] = unit * digits[-1].extent, digits[-1].extent * last.stride
        if weight % place and not is_end:
            return None
        if (idle := -(-weight // place)) > 1:
            digits.append(Digit(idle, 0, reach[0]))
            reach[0] *= idle
        digits.append(digit)
        place = weight * digit.extent
    return Layout.of(shape, digits, [digit for *_, digit in slots])
