"""How large an array's values are, which is what an error must be judged against.

A sum that cancels to nearly 0 is as far off as its neighbours are, so its own size says nothing. Nor does one figure
for a whole array: the rows of a causal attention, or the channels of a GEMM, differ by orders of magnitude. So the
array is taken for a matrix, whose last axis gives the columns, and

    typical[row, column] = of_row[row] * of_column[column] / overall

Each figure is an upper quartile, which neither outliers nor a dead half of the values can move.
"""

from __future__ import annotations

import numpy as np

from pytile.testing._report import NDArray

_QUANTILE = 0.75
_SAMPLES, _LINES, _SAMPLES_OF_A_LINE = 4096, 128, 48
_FEWEST = 12  # of a line's values, for it to have a size of its own
_APART = 256  # a greatest value that is this far above the next is a mask's, such as -1e30


def _some(length: int, count: int) -> NDArray:
    """Positions at random, since a stride could fall in with the data's own period. They are the same each time."""
    return np.arange(length) if length <= count else np.random.default_rng(0).choice(length, count, replace=False)


def _magnitudes(values: NDArray) -> NDArray:
    """With 0 for what is not finite."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(abs(values.astype(float)), posinf=0)


def _ceiling(magnitudes: NDArray) -> float:
    """The greatest magnitude that is not a mask's."""
    greatest = magnitudes.max(initial=0)
    below = magnitudes[magnitudes < greatest].max(initial=0)
    return float(below if 0 < below < greatest / _APART else greatest)


def peak(values: NDArray) -> float:
    return _ceiling(_magnitudes(values))


class TypicalSizes:
    """Indexed by flat positions. Zeros do not count, so `overall` is 0 only if there is nothing else."""

    def __init__(self, values: NDArray) -> None:
        flat = values.reshape(-1)
        sample = _magnitudes(flat[_some(len(flat), _SAMPLES)])
        if np.count_nonzero(sample) < _FEWEST:
            nonzero = flat[flat != 0]
            sample = _magnitudes(nonzero[_some(len(nonzero), _SAMPLES)])
        greatest = sample.max(initial=0)
        self._mask = greatest if greatest > _ceiling(sample) else np.inf
        self.overall = float(self._quartiles(sample[None], 1, 0.0)[0]) if sample.size else 0.0
        self._matrix = flat.reshape(-1, values.shape[-1] if values.ndim and flat.size else 1)
        self._whole: list[NDArray | None] = [None, None]  # the factors of all the rows, and of all the columns

    @property
    def least(self) -> float:
        """No element's is smaller. It is 0 until so many have been asked for that every line has its factor."""
        rows, columns = self._whole
        return 0.0 if rows is None or columns is None else float(rows.min() * columns.min() * self.overall)

    def __getitem__(self, at: NDArray) -> NDArray:
        rows, columns = np.divmod(at, self._matrix.shape[1])
        return self._along(0, rows) * self._along(1, columns) * self.overall

    def _along(self, axis: int, wanted: NDArray) -> NDArray:
        lines, whole = self._matrix.T if axis else self._matrix, self._whole[axis]
        if whole is None and len(wanted) < len(lines):
            distinct, inverse = np.unique(wanted, return_inverse=True)
            return self._factors(lines, distinct)[inverse]
        if whole is None:
            whole = self._whole[axis] = self._factors(lines, np.arange(len(lines)))
        return whole[wanted]

    def _factors(self, lines: NDArray, wanted: NDArray) -> NDArray:
        """How some lines compare with all of them, at the same places."""
        if lines.shape[1] < _FEWEST or not self.overall:
            return np.ones(len(wanted))
        places = _some(lines.shape[1], _SAMPLES_OF_A_LINE)
        own, others = (_magnitudes(lines[np.ix_(each, places)]) for each in (wanted, _some(len(lines), _LINES)))
        common = self._quartiles(others.reshape(1, -1), 1, self.overall)[0]
        return self._quartiles(own, _FEWEST, common) / common

    def _quartiles(self, lines: NDArray, fewest: int, otherwise: float) -> NDArray:
        ordered = np.sort(np.where(lines == self._mask, 0, lines))
        counts = np.count_nonzero(ordered, axis=1)
        at = lines.shape[1] - 1 - (np.maximum(counts - 1, 0) * (1 - _QUANTILE)).astype(int)
        return np.where(counts < fewest, otherwise, ordered[np.arange(len(lines)), at])
