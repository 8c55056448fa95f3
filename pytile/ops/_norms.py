"""RMS and layer normalisation along the last axis, of an array or of its sum with a residual, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import (
    Lines,
    ceil_power_of_two,
    dense,
    empty_like,
    require_float,
    require_number,
    rounded_up,
    target_of,
)
from pytile.ops._compile import compile_lazily
from pytile.ops._lines import Operation, add_up, kernel_for, over_lines
from pytile.ops._walk import Element, LinesPlan, Walk
from pytile.runtime.library import Array
from pytile.runtime.replays import replayed

_ROWS, _COLUMNS = 16, 128  # of a tile, when columns are summed
_ENOUGH_BLOCKS = 1024
_PIPELINED, _STAGES, _SHORTEST = (
    4096,
    3,
    128,
)  # elements of a tile, and of a row, where both gradients are found at once
_WALKERS = 264  # blocks that share those tiles. It is not the GPU's, since it fixes the order of the sums
_ABSENT = T.Tensor((1,), T.float32)  # it has no size for a call to look for


class Operands(NamedTuple):
    """What a kernel is compiled for, beside its shape. A dtype is None where there is no such array."""

    centres: bool  # it takes the mean off, as layer normalisation does
    residual: DType | None
    weight: DType | None
    bias: DType | None = None
    keeps_moments: bool = False


def sum_dtype(x: DType, residual: DType) -> DType:
    return dtypes.promote(x, residual)


def _optional(value: Any, name: str, shape: tuple[int, ...], like: str) -> Array | None:
    array = None if value is None else dense(value, name)
    if array and array.shape != shape:
        raise ArgumentError(f"`{name}` must have shape {shape}, like {like}, not {array.shape}")
    return array


@replayed
def run_norm(
    x: Any, residual: Any, weight: Any, bias: Any, eps: float, centres: bool, keeps_moments: bool = False
) -> tuple[Any, Any, Any]:
    """The result; x + residual, or None; and each line's mean and 1 / sqrt(variance + eps), or None."""
    array = dense(x, "x")
    require_float(array, "x")
    lines, eps = Lines.along(array, -1), require_number(eps, "eps")
    scale = _optional(weight, "weight", (lines.length,), "the last axis of `x`")
    offset = _optional(bias, "bias", (lines.length,), "the last axis of `x`")
    if other := _optional(residual, "residual", array.shape, "`x`"):
        require_float(other, "residual")
    y, summed = empty_like(array), other and empty_like(array, dtype=sum_dtype(array.dtype, other.dtype))
    moments = empty_like(array, (lines.outer, 2), dtypes.accumulator(array.dtype)) if keeps_moments else None
    if array.size:
        operands = Operands(
            centres, other and other.dtype, scale and scale.dtype, offset and offset.dtype, keeps_moments
        )
        run, shape = kernel_for(norm_kernel, lines, array.dtype, operands, device=y.device)
        rows = [each and each.argument(lines[:2]) for each in (other, summed)]
        vectors = [each and each.argument() for each in (scale, offset, moments)]
        run(array.argument(shape), y.argument(shape), *rows, *vectors, lines.length, eps)
    return y.value, summed and summed.value, moments and moments.value


def norm_backward(dy: Any, x: Any, dsum: Any, weight: Any, moments: Any, centres: bool) -> Any:
    """The gradient of what was normalised, `x`. `dsum` is what reaches that by other ways."""
    gradient, array = dense(dy, "dy"), dense(x, "x")
    other, scale = (None if each is None else dense(each, "a gradient") for each in (dsum, weight))
    lines, dx = Lines.along(array, -1), empty_like(array)
    if dx.size:
        operands = Operands(centres, other and other.dtype, scale and scale.dtype)
        kinds = dx.dtype, gradient.dtype, operands
        run, shape = kernel_for(norm_backward_kernel, lines, *kinds, tiles=2, device=dx.device)
        more = other and other.argument(lines[:2]), scale and scale.argument(), moments
        run(gradient.argument(shape), array.argument(shape), dx.argument(shape), *more, lines.length)
    return dx.value


def affine_backward(like: Any, dy: Any, x: Any, moments: Any, count: int) -> Any:
    """The gradient of the weight, and if `count` is 2 that of the bias, in an order that only the shape decides."""
    gradient, array, vector = dense(dy, "dy"), dense(x, "x"), dense(like, "weight")
    rows, columns = shape = Lines.along(array, -1)[:2]
    sums = empty_like(vector, (count, columns))
    if columns:
        groups = max(1, min(T.ceildiv(rows, 4 * _ROWS), _ENOUGH_BLOCKS // T.ceildiv(columns, _COLUMNS)))
        kernel = affine_backward_kernel(gradient.dtype, array.dtype, sums.dtype, count)
        kernel(gradient.argument(shape), array.argument(shape), moments, sums.argument(), groups)
    return sums.value


def both_backward(
    like: Any, dy: Any, x: Any, dsum: Any, weight: Any, moments: Any, centres: bool, count: int
) -> tuple[Any, Any]:
    """What `norm_backward` and `affine_backward` give. They share one reading of rows that suit a pipeline."""
    gradient, array, vector = dense(dy, "dy"), dense(x, "x"), dense(like, "weight")
    rows, columns = shape = Lines.along(array, -1)[:2]
    other, scale = (None if each is None else dense(each, "a gradient") for each in (dsum, weight))
    width, sizes = rounded_up(columns), [each.dtype.bytes for each in (gradient, array, other) if each]
    height, target = max(_PIPELINED // ceil_power_of_two(max(width, 1)), 1), target_of(array)
    fits = target.has_cp_async and _STAGES * height * width * sum(sizes) < target.shared_bytes * 0.9
    if not (fits and _SHORTEST <= columns <= 2 * _PIPELINED and max(sizes) <= 4 and columns % 8 == 0 and rows):
        return norm_backward(dy, x, dsum, weight, moments, centres), affine_backward(like, dy, x, moments, count)
    dx, sums = empty_like(array), empty_like(vector, (count, columns))
    operands = Operands(centres, other and other.dtype, scale and scale.dtype)
    kernel = both_backward_kernel(gradient.dtype, array.dtype, sums.dtype, operands, count, (height, width))
    matrices = (each and each.argument(shape) for each in (gradient, array, other, dx))
    kernel(*matrices, scale and scale.argument(), moments, sums.argument(), min(T.ceildiv(rows, height), _WALKERS))
    return dx.value, sums.value


def _matrix(plan: LinesPlan, dtype: DType | None, columns: int | None = None) -> Any:
    outer, length, _ = plan.kind.symbolic()
    return T.Tensor((outer, columns or length), dtype) if dtype else _ABSENT


@T.macro
def _moments(walk: Walk, tile: Any) -> list[Any]:
    """Each line's mean, and its sum of squares about that; for a chunk, also how many elements those are of."""
    start = walk.origin[1]
    count = walk.length if walk.plan.whole else T.min(start + walk.tile.length, walk.length) - T.max(start, 0)
    mean, counts = walk.sums(lambda *at: tile[at]), walk.fragment()
    for o, c in T.Parallel(*walk.kept):
        mean[o, c] /= T.max(count, 1)
        counts[o, c] = T.max(count, 0)
    squares = walk.sums(lambda o, i, c: (tile[o, i, c] - mean[o, c]) ** 2 if 0 <= start + i < walk.length else 0)
    return [mean, squares] if walk.plan.whole else [mean, squares, counts]


def _merge_moments(parts: Sequence[Any], merged: Sequence[Any]) -> None:
    means, squares, counts = parts
    count = counts.sum(1)
    mean = (means * counts).sum(1) / T.max(count, 1)
    for fragment, value in zip(merged, (mean, (squares + counts * (means - mean[:, None]) ** 2).sum(1), count)):
        fragment[...] = value


@cache
def norm_kernel(dtype: DType, operands: Operands, plan: LinesPlan) -> Any:
    tensor, index, wide = plan.tensor(dtype), plan.length_dtype, dtypes.accumulator(dtype)
    residuals = _matrix(plan, operands.residual)
    stored = operands.residual and sum_dtype(dtype, operands.residual)
    sums = _matrix(plan, stored)
    weights, biases = plan.weights(operands.weight), plan.weights(operands.bias)
    pairs = _matrix(plan, wide if operands.keeps_moments else None, 2)

    @T.prim_func
    def norm(
        x: tensor,
        y: tensor,
        residual: residuals,
        summed: sums,
        weight: weights,
        bias: biases,
        moments: pairs,
        steps: index,
        eps: wide,
    ) -> None:
        def add_residual(walk: Walk, tile: Any, stores: bool) -> None:
            """What is normalised is the sum as it is stored, since that is what the backward pass reads."""
            for o, i, c in T.Parallel(*walk.tile):
                at = walk.origin[0] + o, walk.origin[1] + i
                tile[o, i, c] = total = T.cast(tile[o, i, c] + residual[at], stored)
                if stores:
                    summed[at] = total

        def summarise(walk: Walk, tile: Any) -> list[Any]:
            if operands.residual:
                add_residual(walk, tile, stores=True)
            return _moments(walk, tile) if operands.centres else [walk.sums(lambda *at: tile[at] * tile[at])]

        def transform(walk: Walk, tile: Any, *summaries: Any) -> Element:
            if operands.residual and not plan.whole:
                add_residual(walk, tile, stores=False)
            mean, factor = summaries[:2] if operands.centres else (None, *summaries)
            for o, c in T.Parallel(*walk.kept):
                factor[o, c] = T.rsqrt(factor[o, c] / walk.length + eps)
                if operands.keeps_moments and walk.origin[1] <= 0:
                    moments[walk.origin[0] + o, 0] = mean[o, c] if operands.centres else 0
                    moments[walk.origin[0] + o, 1] = factor[o, c]
            offset = walk.along(bias) if operands.bias else None

            def element(o: Any, i: Any, c: Any) -> Any:
                centred = tile[o, i, c] - mean[o, c] if operands.centres else tile[o, i, c]
                scaled = centred * factor[o, c] * walk.weight(o, i, c)
                return scaled + offset(o, i, c) if offset else scaled

            return element

        count, merge = (3, _merge_moments) if operands.centres else (1, add_up)
        operation = Operation(summarise, transform, count, merge, weight=weight if operands.weight else None)
        over_lines(plan, operation, [x], y, steps)

    return compile_lazily(norm)


@cache
def norm_backward_kernel(dtype: DType, gradient_dtype: DType, operands: Operands, plan: LinesPlan) -> Any:
    tensor, gradients, index = plan.tensor(dtype), plan.tensor(gradient_dtype), plan.length_dtype
    others, weights = _matrix(plan, operands.residual), plan.weights(operands.weight)
    pairs = _matrix(plan, dtypes.accumulator(gradient_dtype), 2)

    @T.prim_func
    def norm_backward(
        dy: gradients, x: tensor, dx: tensor, dsum: others, weight: weights, moments: pairs, steps: index
    ) -> None:
        def prepare(walk: Walk, scaled: Any, unit: Any) -> None:
            """Take `dy` back through the weight, and normalise `x`."""
            for o, i, c in T.Parallel(*walk.tile):
                row = walk.origin[0] + o
                scaled[o, i, c] *= walk.weight(o, i, c)
                unit[o, i, c] = (unit[o, i, c] - (moments[row, 0] if operands.centres else 0)) * moments[row, 1]

        def summarise(walk: Walk, scaled: Any, unit: Any) -> list[Any]:
            prepare(walk, scaled, unit)
            pull = walk.sums(lambda *at: scaled[at] * unit[at])
            return [pull, walk.sums(lambda *at: scaled[at])] if operands.centres else [pull]

        def transform(walk: Walk, scaled: Any, unit: Any, pull: Any, drift: Any = None) -> Element:
            if not plan.whole:
                prepare(walk, scaled, unit)
            share = 1 / walk.wide(walk.length)

            def element(o: Any, i: Any, c: Any) -> Any:
                row, along = walk.origin[0] + o, unit[o, i, c] * pull[o, c]
                own = (scaled[o, i, c] - (along + drift[o, c] if operands.centres else along) * share) * moments[row, 1]
                return own + dsum[row, walk.origin[1] + i] if operands.residual else own

            return element

        operation = Operation(summarise, transform, 1 + operands.centres, weight=weight if operands.weight else None)
        over_lines(plan, operation, [dy, x], dx, steps)

    return compile_lazily(norm_backward)


@cache
def affine_backward_kernel(gradient_dtype: DType, dtype: DType, result_dtype: DType, count: int) -> Any:
    rows, columns, wide = T.dynamic("rows"), T.dynamic("columns"), dtypes.accumulator(dtype)
    gradients, tensor = T.Tensor((rows, columns), gradient_dtype), T.Tensor((rows, columns), dtype)
    pairs, vectors = T.Tensor((rows, 2), dtypes.accumulator(gradient_dtype)), T.Tensor((count, columns), result_dtype)

    @T.prim_func
    def affine_backward(dy: gradients, x: tensor, moments: pairs, sums: vectors, groups: T.int32) -> None:
        parts = T.alloc_global((count, groups, columns), wide)
        with T.Kernel(T.ceildiv(columns, _COLUMNS), groups, threads=128) as (strip, group):
            across, totals = slice(strip * _COLUMNS, (strip + 1) * _COLUMNS), [T.zeros((_ROWS, _COLUMNS), wide)] * count
            for top in range(group * _ROWS, rows, groups * _ROWS):
                down = slice(top, top + _ROWS)
                seeds = dy[down, across].astype(wide)
                unit = (x[down, across].astype(wide) - moments[down, 0:1]) * moments[down, 1:2]
                totals = [total + term for total, term in zip(totals, (seeds * unit, seeds))]
            for which, total in enumerate(totals):
                parts[which, group, across] = total.sum(0)
        _add_groups(parts, sums)

    return compile_lazily(affine_backward)


@T.macro
def _add_groups(parts: Any, sums: Any) -> None:
    count, groups, columns = parts.shape
    with T.Kernel(T.ceildiv(columns, 32), count, threads=256) as (strip, which):
        across, total = slice(strip * 32, strip * 32 + 32), T.zeros((96, 32), parts.dtype)
        for top in range(0, groups, 96):
            total += parts[which, top : top + 96, across]
        sums[which, across] = total.sum(0)


@cache
def both_backward_kernel(
    gradient_dtype: DType, dtype: DType, result_dtype: DType, operands: Operands, count: int, tile: tuple[int, int]
) -> Any:
    rows, columns, (height, width) = T.dynamic("rows"), T.dynamic("columns"), tile
    gradients, tensor, others = (
        T.Tensor((rows, columns), each) if each else _ABSENT for each in (gradient_dtype, dtype, operands.residual)
    )
    weights = T.Tensor((columns,), operands.weight) if operands.weight else _ABSENT
    pairs, vectors = T.Tensor((rows, 2), T.float32), T.Tensor((count, columns), result_dtype)

    @T.prim_func
    def both_backward(
        dy: gradients,
        x: tensor,
        dsum: others,
        dx: tensor,
        weight: weights,
        moments: pairs,
        sums: vectors,
        groups: T.int32,
    ) -> None:
        parts = T.alloc_global((count, groups, columns), T.float32)
        with T.Kernel(groups, threads=256 if width <= _PIPELINED else 512) as group:
            sources: list[Any] = [dy, x, *[dsum] * bool(operands.residual)]
            tiles, stats = (
                [T.alloc_shared(tile, each.dtype) for each in sources],
                T.alloc_shared((height, 2), T.float32),
            )
            totals = [T.zeros(tile, T.float32)] * count
            gains = weight[0:width].astype(T.float32) if operands.weight else 1
            for step in T.Pipelined(T.ceildiv(rows - group * height, groups * height), num_stages=_STAGES):
                top = (step * groups + group) * height
                for source, held in zip([*sources, moments], [*tiles, stats]):
                    T.copy(source[top, 0], held)
                seeds, values, *more = (each[:, :].astype(T.float32) for each in tiles)
                unit = (values - stats[:, 0:1] if operands.centres else values) * stats[:, 1:2]
                totals = [total + term for total, term in zip(totals, (seeds * unit, seeds))]
                scaled, share = seeds * gains, 1 / T.float32(columns)
                along = unit * (scaled * unit).sum(1)[:, None]
                if operands.centres:
                    along += scaled.sum(1)[:, None]
                dx[top : top + height, 0:width] = sum(more, (scaled - along * share) * stats[:, 1:2])
            for which, total in enumerate(totals):
                parts[which, group, 0:width] = total.sum(0)
        _add_groups(parts, sums)

    return compile_lazily(both_backward)
