"""A Gaussian process over the points of a space, which predicts the logarithm of a point's time.

The covariance is a product over the axes of `1 + weight * likeness`. That is a sum of the effects of single axes, of
pairs, and of ever larger groups with ever less weight, so what one axis does near one point carries over to others.
The weights are fitted, and so an argument that hardly matters draws few trials.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytile.autotuner._space import Axis, Point
from pytile.testing._report import NDArray

_LENGTH = 1.5  # doublings of one argument, over which times stay alike
_SPREAD, _NOISE = 0.2, 0.025  # of the logarithm of a time: the model's scale, and what no smooth function explains
_WEIGHT, _STEP = 0.5, 2.0  # of an axis at first, and the factor by which a fit may change it
_MINOR_WEIGHT = 0.03
_DOUBT = 1.5  # the deviation of a weight's logarithm, before anything is known


class Model:
    """After `fit`, `mean` and `deviation` have an element for each point on offer."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._likeness = [_likeness(axis) for axis in axes]
        self._priors = np.array([_MINOR_WEIGHT if axis.is_minor else _WEIGHT for axis in axes])
        self._weights = self._priors.copy()
        self._fits = 0

    def fit(self, known: list[Point], values: NDArray, pending: list[Point], offers: list[Point]) -> None:
        """The pending points have no values yet, but narrow the deviations as if they had."""
        centre = values.mean() if known else 0.0
        self._reweigh(known, values - centre)
        given, count, self._offers = [*known, *pending], len(known), np.array(offers)
        whitener = np.linalg.inv(self._factor(given))
        self._basis = whitener @ self._covariance(given, self._offers)
        self._variance = _SPREAD**2 * (1 + self._weights).prod() - (self._basis**2).sum(0)
        self.mean = centre + whitener[:count, :count] @ (values - centre) @ self._basis[:count]

    @property
    def deviation(self) -> NDArray:
        return np.sqrt(self._variance.clip(0))

    def expect(self, at: int) -> None:
        """The offer at that position is now pending."""
        covariance = self._covariance([self._offers[at]], self._offers)[0] - self._basis[:, at] @ self._basis
        row = covariance / math.sqrt(max(covariance[at], 0) + _NOISE**2)
        self._basis, self._variance = np.vstack([self._basis, row]), self._variance - row**2

    def _reweigh(self, known: list[Point], values: NDArray) -> None:
        """One step for each of two axes in turn, towards the most probable weights."""

        def surprise() -> float:
            lower = self._factor(known)
            fit = (np.linalg.solve(lower, values) ** 2).sum() + (
                np.log(self._weights / self._priors) ** 2
            ).sum() / _DOUBT**2
            return float(fit / 2 + np.log(lower.diagonal()).sum())

        least = surprise()
        for _ in range(2):
            axis, self._fits = self._fits % len(self._weights), self._fits + 1
            for factor in 1 / _STEP, _STEP:
                self._weights[axis] *= factor
                if (now := surprise()) < least:
                    least = now
                    break
                self._weights[axis] /= factor

    def _factor(self, points: list[Point]) -> NDArray:
        return np.linalg.cholesky(self._covariance(points, points) + _NOISE**2 * np.eye(len(points)))

    def _covariance(self, these: list[Point], those: list[Point] | NDArray) -> NDArray:
        a, b = (np.array(points, int).reshape(-1, len(self._weights)) for points in (these, those))
        result = np.full((len(a), len(b)), _SPREAD**2)
        for axis, (weight, likeness) in enumerate(zip(self._weights, self._likeness)):
            result *= (1 + weight * likeness)[a[:, axis]][:, b[:, axis]]
        return result


def _likeness(axis: Axis) -> NDArray:
    """Between each two values: Matern's function of order 3/2, or none at all if they have no order."""
    if not axis.scale:
        return np.eye(len(axis.values))
    apart = abs(np.subtract.outer(axis.scale, axis.scale)) * math.sqrt(3) / _LENGTH
    return (1 + apart) * np.exp(-apart)
