"""Say where in an array some elements lie, and what they hold."""

from __future__ import annotations

from typing import Any

import numpy as np

NDArray = np.ndarray[Any, Any]
_SHOWN = 5  # elements, and runs of indices


def places(chosen: NDArray) -> list[str]:
    """A line for each axis of a mask."""
    lines = []
    for axis in range(chosen.ndim):
        indices = np.flatnonzero(chosen.any(tuple(other for other in range(chosen.ndim) if other != axis)))
        lines.append(f"axis {axis}: {_pattern(indices, chosen.shape[axis])}")
    return lines


def values(actual: NDArray, expected: NDArray, wrong: NDArray) -> list[str]:
    """What the wrong elements have in common, and the first and the worst of them."""
    lines = []
    got, want = actual[wrong].astype(float), expected[wrong].astype(float)
    if len(got) > 1 and (np.isnan(got).all() or (got == got[0]).all()):
        lines.append(f"actual is {actual[wrong][0]!s} at every one")
    with np.errstate(all="ignore"):
        worst = int(np.argmax(abs(got - want)))  # a NaN counts as the greatest
    offsets = np.flatnonzero(wrong)
    for at in sorted({*range(min(_SHOWN, len(got))), worst}):
        index = tuple(int(each) for each in np.unravel_index(offsets[at], wrong.shape))
        note = " (the worst)" if at == worst and len(got) > 1 else ""
        lines.append(f"{list(index)}: {actual[index]!s}, expected {expected[index]!s}{note}")
    return lines


def _pattern(indices: NDArray, extent: int) -> str:
    """Sorted indices as slices. A fault in a tile repeats with the tile, so a period is named."""
    if len(indices) == extent:
        return f"all {extent}"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs[:_SHOWN]]
    periods = set(np.diff([run[0] for run in runs]).tolist())
    if len(runs) > 2 and len(periods) == 1 and len({len(run) for run in runs}) == 1:
        return f"{texts[0]}, and again every {periods.pop()} up to {indices[-1]}, of {extent}"
    more = f", ... {indices[-1]} ({len(indices)} indices)" if len(runs) > _SHOWN else ""
    return f"{', '.join(texts)}{more} of {extent}"
