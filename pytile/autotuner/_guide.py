"""Choose which point of a space to try next, from the times of those tried so far.

The points on offer are the neighbours of the fastest. A Gaussian process predicts the logarithm of each one's time,
and the next is the one that could well be the fastest: its mean, less some deviations, is the least. Points that are
being compiled have no time yet, but count as known, so that those in flight together differ.

Two changes that each do harm may help together, as with more rows and more threads, and a smooth model never expects
that. So every few turns go to a neighbour of the best that has a pair of values which no point has had yet.
"""

from __future__ import annotations

import itertools
import math
import random

import numpy as np

from pytile.autotuner._space import Point, Space
from pytile.testing._report import NDArray

_ANCHORS = 6  # the fastest points, whose neighbours are on offer
_STRIDE = 3  # the most steps along one axis alone, if its values have an order
_MOST_MOVES = 400  # from one anchor
_MOST_KNOWN = 160  # points that a fit takes. Its cost grows as the cube of this
_TURNS = 3  # of which one goes to a new pair of values
_FRESH = 6  # results between fits
_WORST = math.log(2.0)  # a point that is slower than the best by more, or that fails, counts as this
_LENGTH = 2.5  # doublings of one argument, over which times stay alike
_SPREAD, _NOISE = 0.5, 0.04  # of the logarithm of a time: between far points, and beside a smooth function
_SHARED = 0.3  # the correlation of points that are far apart on one axis alone
_OPTIMISM = 1.0  # deviations


class Guide:
    """Each point that `propose` gives is either dropped, or passed to `begin` and later to `tell`."""

    def __init__(self, space: Space) -> None:
        self._start, self._scales = space.start, [axis.scale for axis in space.axes]
        self._lengths = [len(axis.values) for axis in space.axes]
        self._moves = _moves(len(space.axes))
        self._seen: dict[Point, None] = {}
        self._times: dict[Point, float] = {}  # infinite for those that failed
        self._pending: set[Point] = set()
        self._around: dict[Point, list[Point]] = {}
        self._offers: list[Point] = []
        self._unfitted = 0
        self._pairs: set[object] = set()  # each is two (axis, position)
        self._pairings: list[tuple[int, int, object]] = []  # offers that differ from the best in a pair: how far, which

    def propose(self) -> Point | None:
        """None if nothing is left to try, unless a result leads somewhere new."""
        point = self._start
        if self._seen:
            if self._unfitted >= _FRESH or not self._offers or np.isinf(self._mean).all():
                self._fit()
            if not self._offers:
                return None
            hopes = self._mean - _OPTIMISM * np.sqrt(self._variance.clip(0))
            novel = [(steps, hopes[at], at) for steps, at, pair in self._pairings if pair not in self._pairs]
            is_due = (len(self._times) + len(self._pending)) % _TURNS == 0
            novel = [each for each in novel if is_due and each[1] < math.inf]
            self._last = at = min(novel)[-1] if novel else int(np.argmin(hopes))
            point, self._mean[at] = self._offers[at], math.inf
        self._seen[point] = None
        return point

    def begin(self, point: Point) -> None:
        """The point that was proposed last will be timed."""
        self._pending.add(point)
        self._pairs.update(itertools.combinations(enumerate(point), 2))
        if self._offers:
            at = self._last
            covariance = self._covariance([point], self._offers)[0] - self._basis[:, at] @ self._basis
            row = covariance / math.sqrt(max(covariance[at], 0) + _NOISE**2)
            self._basis, self._variance = np.vstack([self._basis, row]), self._variance - row**2

    def tell(self, point: Point, latency: float | None) -> None:
        self._pending.discard(point)
        self._times[point] = math.inf if latency is None else math.log(max(latency, 1e-9))
        self._unfitted += 1

    def _fit(self) -> None:
        ranked = sorted(self._times, key=self._times.__getitem__)
        timed = [point for point in ranked if self._times[point] < math.inf]
        distinct = list({self._times[point]: point for point in reversed(timed)}.values())[::-1]  # twins share a time
        offers = self._neighbours([*distinct[:_ANCHORS], *timed[:_ANCHORS]]) or self._neighbours(timed)
        self._offers, self._unfitted = offers or self._neighbours([self._start] if timed else list(self._seen)), 0
        if not self._offers:
            return
        moved = np.array(self._offers) - (timed[0] if timed else self._start)
        self._pairings = [
            (
                abs(moved[at]).sum(),
                at,
                tuple((axis, self._offers[at][axis]) for axis in moved[at].nonzero()[0].tolist()),
            )
            for at in np.flatnonzero((np.count_nonzero(moved, axis=1) == 2) & (abs(moved).sum(1) <= 3)).tolist()
        ]
        known = list(dict.fromkeys([*ranked[: _MOST_KNOWN // 2], *reversed(self._times)]))[:_MOST_KNOWN]
        best = self._times[timed[0]] if timed else 0.0
        excess = np.array([min(self._times[point] - best, _WORST) for point in known])
        given = [*known, *self._pending]
        lower = np.linalg.cholesky(self._covariance(given, given) + _NOISE**2 * np.eye(len(given)))
        whitener, count = np.linalg.inv(lower), len(known)
        self._basis = whitener @ self._covariance(given, self._offers)
        self._variance = _SPREAD**2 - (self._basis**2).sum(0)
        self._mean = _WORST + whitener[:count, :count] @ (excess - _WORST) @ self._basis[:count]
        if not timed:  # stay near the user's own choice
            self._mean = -self._covariance([self._start], self._offers)[0] / _SPREAD

    def _neighbours(self, anchors: list[Point]) -> list[Point]:
        for anchor in anchors:
            if anchor not in self._around:
                moved = self._moves + anchor
                near = moved[((moved >= 0) & (moved < self._lengths)).all(1)].tolist()
                self._around[anchor] = [*map(tuple, near)] + [
                    (*anchor[:axis], at, *anchor[axis + 1 :])
                    for axis, length in enumerate(self._lengths)
                    for at in range(length)
                    if abs(at - anchor[axis]) <= _STRIDE or not self._scales[axis]
                ]
        found = dict.fromkeys(point for anchor in anchors for point in self._around[anchor])
        return [point for point in found if point not in self._seen]

    def _covariance(self, these: list[Point], those: list[Point]) -> NDArray:
        """A product over the axes, each of Matérn's function of order 3/2."""
        a, b = (np.array(points, int).reshape(-1, len(self._lengths)) for points in (these, those))
        result = np.full((len(a), len(b)), _SPREAD**2)
        for axis, (scale, length) in enumerate(zip(self._scales, self._lengths)):
            apart = (abs(np.subtract.outer(scale, scale)) if scale else 1 - np.eye(length)) * math.sqrt(3) / _LENGTH
            result *= (_SHARED + (1 - _SHARED) * (1 + apart) * np.exp(-apart))[a[:, axis]][:, b[:, axis]]
        return result


def _moves(axes: int) -> NDArray:
    """Steps along a few axes at once: a larger tile may pay only with more threads, and fit only with fewer stages."""
    moves = []
    for count, steps in (2, (-2, -1, 1, 2)), (3, (-1, 1)):
        for chosen in itertools.combinations(range(axes), count):
            for step in itertools.product(steps, repeat=count):
                moves.append([dict(zip(chosen, step)).get(axis, 0) for axis in range(axes)])
    return np.array(random.Random(0).sample(moves, min(len(moves), _MOST_MOVES)), int).reshape(-1, axes)
