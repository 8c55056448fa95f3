"""Normalisations along one axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import Lines, dense, empty_like, require_float, require_number
from pytile.ops._compile import compile_lazily
from pytile.ops._lines import Operation, kernel_for, over_lines
from pytile.ops._walk import Element, LinesPlan, Walk


def run_softmax(x: Any, dim: int) -> Any:
    array = dense(x, "x")
    require_float(array, "x")
    lines, y = Lines.along(array, dim), empty_like(array)
    if array.size:
        run, shape = kernel_for(softmax_kernel, lines, array.dtype)
        run(array.argument(shape), y.argument(shape), lines.length)
    return y.value


def run_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    array = dense(x, "x")
    require_float(array, "x")
    lines, scale = Lines.along(array, -1), None if weight is None else dense(weight, "weight")
    if scale and scale.shape != (lines.length,):
        raise ArgumentError(f"`weight` must have shape {(lines.length,)}, like the last axis of `x`, not {scale.shape}")
    eps, y = require_number(eps, "eps"), empty_like(array)
    if array.size:
        run, shape = kernel_for(rms_norm_kernel, lines, array.dtype, scale and scale.dtype)
        run(array.argument(shape), scale and scale.argument(), y.argument(shape), lines.length, eps)
    return y.value


def _shift(peak: Any) -> Any:
    """What to take off before exp: the peak, unless everything so far is masked."""
    return T.Select(peak == -math.inf, 0, peak)


@T.macro
def _weigh(walk: Walk, tile: Any, peak: Any) -> None:
    for o, i, c in T.Parallel(*walk.tile):
        below = tile[o, i, c] - _shift(peak[o, c])
        tile[o, i, c] = T.exp2(below * math.log2(math.e)) if walk.dtype.is_narrow_float else T.exp(below)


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
        totals[o, i, c] *= T.exp(peaks[o, i, c] - _shift(top[o, c]))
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


@T.macro
def to_factors(walk: Walk, squares: Any, eps: Any) -> None:
    """Turn each line's sum of squares into 1 / sqrt(mean + eps)."""
    for o, c in T.Parallel(*walk.kept):
        squares[o, c] = T.rsqrt(squares[o, c] / walk.length + eps)


@cache
def rms_norm_kernel(dtype: DType, weight_dtype: DType | None, plan: LinesPlan) -> Any:
    tensor, index, wide = plan.tensor(dtype), plan.length_dtype, dtypes.accumulator(dtype)
    weights = plan.weights(weight_dtype)

    @T.prim_func
    def rms_norm(x: tensor, weight: weights, y: tensor, steps: index, eps: wide) -> None:
        def summarise(walk: Walk, tile: Any) -> list[Any]:
            return [walk.sums(lambda *at: tile[at] * tile[at])]

        def transform(walk: Walk, tile: Any, factor: Any) -> Element:
            to_factors(walk, factor, eps)
            return lambda o, i, c: tile[o, i, c] * factor[o, c] * walk.weight(o, i, c)

        over_lines(plan, Operation(summarise, transform, weight=weight if weight_dtype else None), [x], y, steps)

    return compile_lazily(rms_norm)
