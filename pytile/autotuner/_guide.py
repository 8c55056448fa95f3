"""Choose which point of a space to try next, from what has become of those tried so far.

The points on offer are the neighbours of the fastest. The next is the one that could well be the fastest of all, and
is unlikely to be refused: the model's mean, less some deviations, plus the risk, is the least.

Two changes that each do harm may help together, as with more rows and more threads, and a smooth model never expects
that. So every few turns go to a neighbour of the best that has a pair of values which no point has had yet.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable

import numpy as np

from pytile.autotuner._model import Model
from pytile.autotuner._refusals import Refusals
from pytile.autotuner._space import Point, Space
from pytile.testing._report import NDArray

_ANCHORS = 4  # the fastest points, whose neighbours along several axes at once are on offer
_RUNNERS_UP = 30  # and whose neighbours along one axis are
_STRIDE = 2  # the most steps along one axis, if its values have an order
_MOST_MOVES = 400  # from one anchor
_MOST_KNOWN = 128  # points that a fit takes. Its cost grows as the cube of this
_FRESH = 5  # results between fits
_TURNS = 3  # of which one goes to a new pair of values
_WORST = math.log(2.0)  # a point that is slower than the best by more, or that fails, counts as this
_OPTIMISM = 1.5  # deviations
_CAUTION = 0.3  # a time counts as divided by the chance of getting it, to this power
_REMOTENESS = 0.1  # and each step from the start, until something has been timed
_DARING = 2  # the steps that a certain refusal takes off a new pair's distance: ridges lie among cliffs


class Guide:
    """Each point that `propose` gives goes to `refuse` at once, or to `begin` and later to `tell` or `refuse`."""

    def __init__(self, space: Space) -> None:
        self._start, self._axes = space.start, space.axes
        self._lengths = [len(axis.values) for axis in space.axes]
        self._model, self._refusals = Model(space.axes), Refusals(self._lengths)
        self._moves = _moves(len(space.axes))
        self._seen: dict[Point, None] = {}
        self._times: dict[Point, float] = {}  # their logarithms, which are infinite for those that failed
        self._pending: dict[Point, None] = {}
        self._pairs: Counter[object] = Counter()  # of (axis, position), among the timed and the pending
        self._unfitted = 0
        self._offers: list[Point] = []
        self._taken = np.zeros(0, bool)  # this and the rest are by the positions of the offers
        self._risks: NDArray | None = None
        self._pairings: list[tuple[int, int, object]] = []  # those that differ from the best in a pair, and how far

    def propose(self) -> Point | None:
        """None if nothing is left to try, unless a result leads somewhere new."""
        point = self._start
        if self._seen:
            if self._unfitted >= _FRESH or self._taken.all():
                self._fit()
            if not self._offers:
                return None
            at = self._most_promising()
            point, self._taken[at] = self._offers[at], True
        self._seen[point] = None
        return point

    def begin(self, point: Point) -> None:
        """It is on its way to being timed."""
        self._pending[point] = None
        self._pairs.update(_pairs(point))
        if point in self._offers:
            self._model.expect(self._offers.index(point))

    def tell(self, point: Point, latency: float | None) -> None:
        del self._pending[point]
        self._refusals.add(point, is_refused=False)
        self._times[point] = math.inf if latency is None else math.log(max(latency, 1e-9))
        self._unfitted += 1

    def refuse(self, point: Point) -> None:
        """It is past a limit or off a fast path, which says nothing of its neighbours' times."""
        self._refusals.add(point, is_refused=True)
        self._risks = None
        if point in self._pending:
            del self._pending[point]
            self._pairs.subtract(_pairs(point))
            self._unfitted += 1

    def _most_promising(self) -> int:
        if self._risks is None:
            self._risks = self._refusals.risks(self._causes)
        hopes = self._model.mean - _OPTIMISM * self._model.deviation + self._remoteness
        hopes -= _CAUTION * np.log(1.01 - self._risks)
        hopes[self._taken] = math.inf
        if len(self._seen) % _TURNS == 0:
            new = [(at, far) for at, far, pair in self._pairings if not (self._taken[at] or self._pairs[pair])]
            if new:
                return min((far - _DARING * self._risks[at], hopes[at], at) for at, far in new)[-1]
        return int(np.argmin(hopes))

    def _fit(self) -> None:
        ranked = sorted(self._times, key=self._times.__getitem__)
        timed = [point for point in ranked if self._times[point] < math.inf]
        best = timed[0] if timed else self._start
        self._offers = (
            self._unseen(self._around(timed[:_ANCHORS] or [best]), self._beside(timed[:_RUNNERS_UP] or [best]))
            or self._unseen(self._around(timed), self._beside(timed))
            or self._unseen(self._beside(self._seen))
        )
        self._taken, self._risks, self._unfitted = np.zeros(len(self._offers), bool), None, 0
        if not self._offers:
            return
        known = list(dict.fromkeys([*ranked[: _MOST_KNOWN // 2], *reversed(self._times)]))[:_MOST_KNOWN]
        excess = [min(self._times[point] - self._times[best], _WORST) if timed else _WORST for point in known]
        self._model.fit(known, np.array(excess), list(self._pending), self._offers)
        self._causes, moved = self._refusals.causes(self._offers), np.array(self._offers) - best
        steps, minor = abs(moved).sum(1), [axis.is_minor for axis in self._axes]
        self._remoteness = steps * (0 if timed else _REMOTENESS)
        self._pairings = [
            (at, steps[at], tuple((axis, self._offers[at][axis]) for axis in moved[at].nonzero()[0].tolist()))
            for at in np.flatnonzero((np.count_nonzero(moved, axis=1) == 2) & ~moved[:, minor].any(1)).tolist()
        ]

    def _unseen(self, *points: Iterable[Point]) -> list[Point]:
        return [point for point in dict.fromkeys(itertools.chain(*points)) if point not in self._seen]

    def _around(self, anchors: Iterable[Point]) -> Iterable[Point]:
        for anchor in anchors:
            moved = self._moves + anchor
            yield from map(tuple, moved[((moved >= 0) & (moved < self._lengths)).all(1)].tolist())

    def _beside(self, anchors: Iterable[Point]) -> Iterable[Point]:
        strides = [_STRIDE if axis.scale else len(axis.values) for axis in self._axes]
        for anchor in anchors:
            for axis, (at, stride, length) in enumerate(zip(anchor, strides, self._lengths)):
                near = range(max(at - stride, 0), min(at + stride + 1, length))
                yield from ((*anchor[:axis], other, *anchor[axis + 1 :]) for other in near)


def _pairs(point: Point) -> Iterable[object]:
    return itertools.combinations(enumerate(point), 2)


def _moves(axes: int) -> NDArray:
    """Steps along a few axes at once: a larger tile may pay only with more threads, and fit only with fewer stages."""
    moves = []
    for count, steps in (2, (-2, -1, 1, 2)), (3, (-1, 1)):
        for chosen in itertools.combinations(range(axes), count):
            for step in itertools.product(steps, repeat=count):
                moves.append([dict(zip(chosen, step)).get(axis, 0) for axis in range(axes)])
    return np.array(random.Random(0).sample(moves, min(len(moves), _MOST_MOVES)), int).reshape(-1, axes)
