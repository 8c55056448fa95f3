"""The interpreter's lockstep: who is running a statement, and the values that differ between them.

A value is a NumPy scalar if it is the same in every lane. Otherwise it is an array that broadcasts
to `Lanes.shape`. Branches narrow the lanes, so a lane that is switched off computes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np


class Space:
    """Everything that runs together: the threads of a block, or points of a `Parallel`.

    Its points are dealt out in turn to `threads` threads, from thread `first` of the block on.
    """

    def __init__(self, shape: tuple[int, ...], threads: int, first: int = 0) -> None:
        self.shape, self.size, self.threads, self.first = shape, math.prod(shape), threads, first
        self.everyone = Lanes(self, None)

    def close(self) -> None:
        """Break the cycle through `everyone`, so that its arrays go now and not at some later collection."""
        del self.everyone

    @cached_property
    def axes(self) -> tuple[Any, ...]:
        """The coordinates, as one thin array for each axis."""
        return tuple(axis.astype(np.int32) for axis in np.indices(self.shape, sparse=True))


class Lanes:
    """A part of a space that is not empty. `active` lists its row-major positions; None means all."""

    def __init__(self, space: Space, active: Any) -> None:
        self.space, self.active = space, active
        self.shape: tuple[int, ...] = space.shape if active is None else active.shape

    @cached_property
    def positions(self) -> Any:
        return np.arange(self.space.size).reshape(self.shape) if self.active is None else self.active

    @cached_property
    def threads(self) -> Any:
        """The thread that runs each lane."""
        return self.space.first + self.positions % self.space.threads

    def flat(self, value: Any) -> Any:
        """A value with one element for each lane, in order."""
        return (value if value.shape == self.shape else np.broadcast_to(value, self.shape)).reshape(-1)

    def where(self, condition: Any) -> Lanes | None:
        """The lanes in which `condition` holds, if there are any."""
        if not condition.shape:
            return self if condition else None
        count = np.count_nonzero(condition)
        if count in (0, condition.size):
            return self if count else None
        return Lanes(self.space, self.positions.reshape(-1)[self.flat(condition)])


def union(parts: Iterable[Lanes | None]) -> Lanes | None:
    """Disjoint lanes of one space, together again."""
    present = [part for part in parts if part is not None]
    if len(present) < 2:
        return present[0] if present else None
    space, active = present[0].space, np.concatenate([part.active for part in present])
    return space.everyone if len(active) == space.size else Lanes(space, np.sort(active))


class Varying:
    """A variable's value in each of the lanes that defined it."""

    def __init__(self, value: Any, lanes: Lanes) -> None:
        self.value, self.lanes = value, lanes

    @cached_property
    def _by_position(self) -> Any:
        if self.lanes.active is None:
            return self.lanes.flat(self.value)
        spread = np.zeros(self.lanes.space.size, self.value.dtype)
        spread[self.lanes.active] = self.value
        return spread

    def seen_by(self, lanes: Lanes) -> Any:
        return self.value if lanes is self.lanes else self._by_position[rows(self.lanes.space, lanes)]


def rows(owner: Space, lanes: Lanes) -> Any:
    """Where each lane finds state that belongs to `owner`: its own space, or the block's threads."""
    return lanes.positions if owner is lanes.space else lanes.threads
