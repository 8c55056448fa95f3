"""Learn which points of a space will be refused, so that few are traced or lowered in vain.

Most refusals are down to one value or to two: a tile that is too large, or rows that the threads cannot share. So
each value and each pair of values is a possible cause, and a point is refused if any of its causes strikes. Their
chances are fitted by expectation-maximisation, which moves the blame to the causes that explain the most.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pytile.autotuner._space import Point
from pytile.testing._report import NDArray

_ROUNDS = 8
_DOUBT = 0.5  # points that count as accepted for each cause, so that one refusal is no certainty


class Refusals:
    def __init__(self, lengths: Sequence[int]) -> None:
        pairs = np.array(list(itertools.combinations_with_replacement(range(len(lengths)), 2)))
        self._first, self._second, self._length = pairs[:, 0], pairs[:, 1], max(lengths)
        self._accepted: Counter[int] = Counter()
        self._refused: list[NDArray] = []

    def causes(self, points: Sequence[Point]) -> NDArray:
        """A row of numbers for each point."""
        at, kinds = np.array(points, int), np.arange(len(self._first))
        return (kinds * self._length + at[:, self._first]) * self._length + at[:, self._second]

    def add(self, point: Point, is_refused: bool) -> None:
        (causes,) = self.causes([point])
        if is_refused:
            self._refused.append(causes)
        else:
            self._accepted.update(causes.tolist())

    def risks(self, causes: NDArray) -> NDArray:
        """For each row, the chance of a refusal."""
        if not self._refused:
            return np.zeros(len(causes))
        suspects, places = np.unique(self._refused, return_inverse=True)
        places = places.reshape(len(self._refused), -1)
        trials = np.bincount(places.ravel()) + [self._accepted[cause] for cause in suspects.tolist()] + _DOUBT
        chances = np.full(len(suspects), 0.1)
        for _ in range(_ROUNDS):
            blame = chances[places] / (1 - (1 - chances[places]).prod(1, keepdims=True))
            chances = np.bincount(places.ravel(), blame.ravel()) / trials
        at = np.searchsorted(suspects, causes).clip(max=len(suspects) - 1)
        return 1 - np.where(suspects[at] == causes, 1 - chances[at], 1).prod(1)
