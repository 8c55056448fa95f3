"""An operation that summarises each column and then transforms it, and its steps on one slab."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._chains import Variables
from pytile.ops._scan_operations import State
from pytile.ops._slabs import THREADS, WARPS, Slab


class Fold(NamedTuple):
    """It is written in scalars. Each of the `batches` has some elements of one operand.

    `absorb(summary, *batches)` adds those to a summary, which begins as `empty`. `merge(*one, *other)` joins two
    summaries. `prepare(summary)` gives what `result(dtype, that, *elements)` needs.
    """

    operands: int
    empty: tuple[float, ...]
    absorb: Callable[..., State]
    merge: Callable[..., State]
    prepare: Callable[[State], State]
    result: Callable[..., Any]

    def state(self, dtype: DType) -> tuple[DType, ...]:
        return (dtypes.accumulator(dtype),) * len(self.empty)

    def tensors(self, dtype: DType, size: Any) -> dict[str, Any]:
        """A kernel's flat operands, and then its result."""
        return dict.fromkeys([*(f"x{number}" for number in range(self.operands)), "y"], T.Tensor((size,), dtype))


@T.macro
def absorb(fold: Fold, slab: Slab, tiles: Sequence[Any], parts: Sequence[Any], resumes: bool = False) -> None:
    """Put each warp's summaries in its row of `parts`. If it `resumes`, they go on from those that are there."""

    def visit(summaries: Sequence[Variables], batches: Any) -> tuple[()]:
        for summary, batch in zip(summaries, batches):
            summary.set(fold.absorb(summary.get(), *batch))
        return ()

    for thread in T.Parallel(THREADS, coalesced_width=1):
        places = [slab.place_of(thread, line) for line in list(range(slab.own))]
        starts = [[part[place] for part in parts] if resumes else fold.empty for place in places]
        summaries = [Variables([part.dtype for part in parts], start) for start in starts]
        slab.walk(thread, tiles, partial(visit, summaries))
        for place, summary in zip(places, summaries):
            for part, value in zip(parts, summary.get()):
                part[place] = value


def total(fold: Fold, parts: Sequence[Any], line: Any, first: int = 0, count: int = WARPS) -> State:
    """A line's summary, from those of some warps."""
    if count == 1:
        return [T.bind(part[first, line]) for part in parts]
    halves = [total(fold, parts, line, start, count // 2) for start in (first, first + count // 2)]
    return [T.bind(each) for each in fold.merge(*halves[0], *halves[1])]


@T.macro
def transform(fold: Fold, slab: Slab, tiles: Sequence[Any], ready: Sequence[Any]) -> None:
    """Put the results in the first tile, given what has been prepared for each line."""

    def visit(prepared: Sequence[State], batches: Any) -> list[list[Any]]:
        dtype = slab.shape.dtype
        return [[fold.result(dtype, its, *at) for at in zip(*batch)] for its, batch in zip(prepared, batches)]

    for thread in T.Parallel(THREADS, coalesced_width=1):
        lines = [slab.place_of(thread, line)[1] for line in list(range(slab.own))]
        slab.walk(thread, tiles, partial(visit, [[T.bind(each[line]) for each in ready] for line in lines]))
