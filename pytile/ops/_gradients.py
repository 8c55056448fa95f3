"""The backward passes of the normalisations and of `cummax`."""

from __future__ import annotations

from functools import cache
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, dense, empty_like
from pytile.ops._compile import compile_lazily
from pytile.ops._lines import Operation, kernel_for, over_lines
from pytile.ops._rows import to_factors
from pytile.ops._walk import Element, LinesPlan, Walk

_ROWS, _COLUMNS = 16, 128  # of a tile, when columns are summed
_ENOUGH_BLOCKS = 1024
_FAN = 32  # partial sums of a segment that one thread adds up


def softmax_backward(dy: Any, y: Any, dim: int) -> Any:
    """y * (dy - sum(dy * y)) along `dim`."""
    gradient, result = dense(dy, "dy"), dense(y, "y")
    lines, dx = Lines.along(result, dim), empty_like(gradient)
    if dx.size:
        run, shape = kernel_for(softmax_backward_kernel, lines, dx.dtype, tiles=2)
        run(gradient.argument(shape), result.argument(shape), dx.argument(shape), lines.length)
    return dx.value


def rms_norm_backward(dy: Any, x: Any, weight: Any, eps: float) -> tuple[Any, Any]:
    """The gradient of `x`, and the factor 1 / sqrt(mean(x * x) + eps) of each line."""
    gradient, array, scale = dense(dy, "dy"), dense(x, "x"), None if weight is None else dense(weight, "weight")
    lines, dx = Lines.along(array, -1), empty_like(array)
    factors = empty_like(array, array.shape[:-1], dtypes.accumulator(array.dtype))
    if dx.size:
        run, shape = kernel_for(rms_norm_backward_kernel, lines, dx.dtype, scale and scale.dtype, tiles=2)
        inputs = gradient.argument(shape), array.argument(shape), scale and scale.argument()
        run(*inputs, dx.argument(shape), factors.argument(lines[:1]), lines.length, eps)
    return dx.value, factors.value


def rms_norm_weight_backward(weight: Any, dy: Any, x: Any, factors: Any) -> Any:
    """The sum of dy * x * factor over all lines, in an order that only the shape decides."""
    gradient, array, dw = dense(dy, "dy"), dense(x, "x"), empty_like(dense(weight, "weight"))
    rows, columns = shape = Lines.along(array, -1)[:2]
    if columns:
        groups = max(1, min(T.ceildiv(rows, 4 * _ROWS), _ENOUGH_BLOCKS // T.ceildiv(columns, _COLUMNS)))
        inputs = gradient.argument(shape), array.argument(shape), dense(factors, "factors").argument((rows,))
        weight_backward_kernel(array.dtype, dw.dtype)(*inputs, dw.argument(), groups)
    return dw.value


def sum_segments(values: Any, ages: Any, dim: int, reverse: bool) -> None:
    """Leave each segment's sum at its first element, in the dense `values`. `ages` counts from there, along `dim`.

    Each launch is one level of a tree, so the order is fixed and rounding does not grow with a segment's length.
    """
    sums, offsets = dense(values, "dy"), dense(ages, "ages")
    _, length, inner = Lines.along(sums, dim)
    stride, flat = 1, (sums.size,)
    while stride < length and sums.size:
        kernel, distance = sum_segments_kernel(sums.dtype, offsets.dtype), stride * (-inner if reverse else inner)
        kernel(sums.argument(flat), offsets.argument(flat), stride, distance, stride * _FAN - 1)
        stride *= _FAN


@cache
def sum_segments_kernel(dtype: DType, age_dtype: DType) -> Any:
    """Partial sums lie `stride` steps, or `distance` elements, apart. Where `age & mask` is 0, one takes the next."""
    size = T.dynamic("size")
    values, offsets = T.Tensor((size,), dtype), T.Tensor((size,), age_dtype)

    @T.prim_func
    def sum_segments(sums: values, ages: offsets, stride: T.int64, distance: T.int64, mask: T.int64) -> None:
        with T.Kernel(T.ceildiv(size, 256), threads=256) as block:
            at = block * 256 + T.get_thread_binding()
            if at < size and ages[at] & mask == 0:
                total = T.alloc_var(dtype, init=sums[at])
                for k in T.serial(1, _FAN):
                    other = at + k * distance
                    if not 0 <= other < size or ages[other] != ages[at] + k * stride:
                        break
                    total += sums[other]
                sums[at] = total

    return compile_lazily(sum_segments)


@cache
def softmax_backward_kernel(dtype: DType, plan: LinesPlan) -> Any:
    tensor, index = plan.tensor(dtype), plan.length_dtype

    def summarise(walk: Walk, dy: Any, y: Any) -> list[Any]:
        return [walk.sums(lambda *at: dy[at] * y[at])]

    def transform(walk: Walk, dy: Any, y: Any, total: Any) -> Element:
        return lambda o, i, c: y[o, i, c] * (dy[o, i, c] - total[o, c])

    @T.prim_func
    def softmax_backward(dy: tensor, y: tensor, dx: tensor, steps: index) -> None:
        over_lines(plan, Operation(summarise, transform), [dy, y], dx, steps)

    return compile_lazily(softmax_backward)


@cache
def rms_norm_backward_kernel(dtype: DType, weight_dtype: DType | None, plan: LinesPlan) -> Any:
    tensor, index, wide = plan.tensor(dtype), plan.length_dtype, dtypes.accumulator(dtype)
    weights, per_line = plan.weights(weight_dtype), T.Tensor(plan.kind.symbolic()[:1], wide)

    @T.prim_func
    def rms_norm_backward(
        dy: tensor, x: tensor, weight: weights, dx: tensor, factors: per_line, steps: index, eps: wide
    ) -> None:
        def weigh(walk: Walk, scaled: Any) -> None:
            for o, i, c in T.Parallel(*walk.tile):
                scaled[o, i, c] *= walk.weight(o, i, c)

        def summarise(walk: Walk, scaled: Any, values: Any) -> list[Any]:
            weigh(walk, scaled)
            return [walk.sums(lambda *at, other=other: values[at] * other[at]) for other in (values, scaled)]

        def transform(walk: Walk, scaled: Any, values: Any, factor: Any, pull: Any) -> Element:
            if not plan.whole:  # or it is weighed already
                weigh(walk, scaled)
            to_factors(walk, factor, eps)
            for o, c in T.Parallel(*walk.kept):
                pull[o, c] *= factor[o, c] * factor[o, c] / walk.length
                if walk.origin[1] <= 0:
                    factors[walk.origin[0] + o] = factor[o, c]
            return lambda o, i, c: (scaled[o, i, c] - values[o, i, c] * pull[o, c]) * factor[o, c]

        operation = Operation(summarise, transform, 2, weight=weight if weight_dtype else None)
        over_lines(plan, operation, [dy, x], dx, steps)

    return compile_lazily(rms_norm_backward)


@cache
def weight_backward_kernel(dtype: DType, weight_dtype: DType) -> Any:
    rows, columns, wide = T.dynamic("rows"), T.dynamic("columns"), dtypes.accumulator(dtype)
    tensor, per_line = T.Tensor((rows, columns), dtype), T.Tensor((rows,), wide)
    weights = T.Tensor((columns,), weight_dtype)

    @T.macro
    def sum_columns(term: Any, tile: tuple[int, int], first: Any, stop: Any, step: Any) -> Any:
        """The sums of `term` over the tiles whose top rows are range(first, stop, step)."""
        sums, total = T.alloc_fragment(tile, wide), T.alloc_fragment(tile[1:], wide)
        T.clear(sums)
        for top in T.serial(first, stop, step):
            for i, j in T.Parallel(*tile):
                sums[i, j] += term(top + i, j)
        T.reduce_sum(sums, total, dim=0)
        return total

    @T.prim_func
    def rms_norm_weight_backward(dy: tensor, x: tensor, factors: per_line, dw: weights, groups: T.int32) -> None:
        parts = T.alloc_global((groups, columns), wide)
        with T.Kernel(T.ceildiv(columns, _COLUMNS), groups, threads=128) as (strip, group):
            left = strip * _COLUMNS

            def term(row: Any, j: Any) -> Any:
                return wide(dy[row, left + j]) * (x[row, left + j] * factors[row])

            T.copy(sum_columns(term, (_ROWS, _COLUMNS), group * _ROWS, rows, groups * _ROWS), parts[group, left])

        with T.Kernel(T.ceildiv(columns, 32), threads=256) as strip:
            T.copy(sum_columns(lambda row, j: parts[row, strip * 32 + j], (32, 32), 0, groups, 32), dw[strip * 32])

    return compile_lazily(rms_norm_weight_backward)
