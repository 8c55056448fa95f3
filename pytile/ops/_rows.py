"""Softmax along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, dense, empty_like, require_float
from pytile.ops._compile import compile_lazily
from pytile.ops._exponentials import exp_for, shift, summand, times_exp
from pytile.ops._folds import Fold
from pytile.ops._lines import Operation, kernel_for, over_lines
from pytile.ops._long_columns import run_long_columns
from pytile.ops._walk import Element, LinesPlan, Walk, are_long_columns


def run_softmax(x: Any, dim: int) -> Any:
    array = dense(x, "x")
    require_float(array, "x")
    lines, y = Lines.along(array, dim), empty_like(array)
    if array.size and not (are_long_columns(lines, array.dtype) and run_long_columns(_SOFTMAX, lines, [array], y)):
        run, shape = kernel_for(softmax_kernel, lines, array.dtype, device=y.device)
        run(array.argument(shape), y.argument(shape), lines.length)
    return y.value


def _absorb(summary: Sequence[Any], values: Sequence[Any]) -> tuple[Any, Any]:
    peak, total = summary
    top = T.bind(reduce(T.max, values, peak))
    base = T.bind(shift(top))
    return top, sum((summand(value - base) for value in values), total * summand(peak - base))


def _merge(peak1: Any, total1: Any, peak2: Any, total2: Any) -> tuple[Any, Any]:
    top = T.max(peak1, peak2)
    return top, total1 * summand(peak1 - shift(top)) + total2 * summand(peak2 - shift(top))


_SOFTMAX = Fold(
    operands=1,
    empty=(-math.inf, 0),
    absorb=_absorb,
    merge=_merge,
    prepare=lambda summary: (shift(summary[0]), 1 / summary[1]),
    result=lambda dtype, ready, x: times_exp(dtype, ready[1], x - ready[0]),
)


@T.macro
def _weigh(walk: Walk, tile: Any, peak: Any) -> None:
    for o, i, c in T.Parallel(*walk.tile):
        tile[o, i, c] = exp_for(walk.dtype, tile[o, i, c] - shift(peak[o, c]))


@T.macro
def _peak_and_total(walk: Walk, tile: Any) -> tuple[Any, Any]:
    peak, total = walk.fragment(), walk.fragment()
    T.reduce_max(tile, peak, dim=1)
    _weigh(walk, tile, peak)
    T.reduce_sum(tile, total, dim=1)
    return peak, total


@T.macro
def _merge_softmax(parts: Sequence[Any], merged: Sequence[Any]) -> None:
    (peaks, totals), (peak, total) = parts, merged
    T.reduce_max(peaks, peak, dim=1)
    top = T.alloc_shared(peak.shape, peak.dtype)
    T.copy(peak, top)
    for o, i, c in T.Parallel(*totals.shape):
        totals[o, i, c] *= T.exp(peaks[o, i, c] - shift(top[o, c]))
    T.reduce_sum(totals, total, dim=1)


@T.macro
def _normalised(walk: Walk, tile: Any, peak: Any, total: Any) -> Element:
    if not walk.plan.whole:  # or the tile holds the weights already
        _weigh(walk, tile, peak)
    for o, c in T.Parallel(*walk.kept):
        total[o, c] = 1 / total[o, c]
    return lambda o, i, c: tile[o, i, c] * total[o, c]


@cache
def softmax_kernel(dtype: DType, plan: LinesPlan) -> Any:
    tensor, index = plan.tensor(dtype), plan.length_dtype

    @T.prim_func
    def softmax(x: tensor, y: tensor, steps: index) -> None:
        over_lines(plan, Operation(_peak_and_total, _normalised, 2, _merge_softmax, -math.inf), [x], y, steps)

    return compile_lazily(softmax)
