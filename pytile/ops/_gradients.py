"""The backward passes of the normalisations. Like the forward ones, they read a line once if it fits in registers."""

from __future__ import annotations

from functools import cache
from typing import Any

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.jit import compile
from pytile.ops._arrays import Lines, dense, empty_like
from pytile.ops._rows import Plan, Walk, kernel_for

_ROWS, _COLUMNS = 16, 128  # of a tile, when columns are summed
_ENOUGH_BLOCKS = 1024


def softmax_backward(dy: Any, y: Any, dim: int) -> Any:
    """y * (dy - sum(dy * y)) along `dim`."""
    gradient, result = dense(dy, "dy"), dense(y, "y")
    lines, dx = Lines.along(result, dim), empty_like(gradient)
    if dx.size:
        run = kernel_for(softmax_backward_kernel, lines, dx.dtype, tiles=2)
        run(gradient.argument(lines), result.argument(lines), dx.argument(lines))
    return dx.value


def rms_norm_backward(dy: Any, x: Any, weight: Any, eps: float) -> tuple[Any, Any]:
    """The gradient of `x`, and the factor 1 / sqrt(mean(x * x) + eps) of each line."""
    gradient, array, scale = dense(dy, "dy"), dense(x, "x"), None if weight is None else dense(weight, "weight")
    lines, dx = Lines.along(array, -1), empty_like(array)
    factors = empty_like(array, array.shape[:-1], dtypes.accumulator(array.dtype))
    if dx.size:
        run = kernel_for(rms_norm_backward_kernel, lines, dx.dtype, scale and scale.dtype, tiles=2)
        inputs = gradient.argument(lines), array.argument(lines), scale and scale.argument()
        run(*inputs, dx.argument(lines), factors.argument(lines[:1]), eps)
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


@cache
def softmax_backward_kernel(dtype: DType, kind: Lines, plan: Plan) -> Any:
    tensor, wide = kind.tensor(dtype), dtypes.accumulator(dtype)

    @T.prim_func
    def softmax_backward(dy: tensor, y: tensor, dx: tensor) -> None:
        walk = Walk(kind, plan)
        with T.Kernel(walk.blocks, threads=plan.threads) as block:
            weights, products = T.alloc_fragment(plan.tile, wide), T.alloc_fragment(plan.tile, wide)
            total = T.alloc_fragment((plan.tile.outer, plan.tile.inner), wide)

            @T.macro
            def load(first: Any, start: Any, column: Any) -> None:
                for o, i, c in T.Parallel(*plan.tile):
                    weights[o, i, c] = y[first + o, start + i, column + c]
                    products[o, i, c] = weights[o, i, c] * dy[first + o, start + i, column + c]

            T.clear(total)
            for step in walk.steps:
                load(*walk.origin(block, step))
                T.reduce_sum(products, total, dim=1, clear=False)
            for step in walk.steps:
                first, start, column = walk.origin(block, step)
                if not plan.whole:
                    load(first, start, column)
                for o, i, c in T.Parallel(*plan.tile):
                    dx[first + o, start + i, column + c] = products[o, i, c] - weights[o, i, c] * total[o, c]

    return compile(softmax_backward)


@cache
def rms_norm_backward_kernel(dtype: DType, weight_dtype: DType | None, kind: Lines, plan: Plan) -> Any:
    tensor, wide, shape = kind.tensor(dtype), dtypes.accumulator(dtype), plan.tile[:2]
    outer, length, _ = kind.symbolic()
    weights, per_line = T.Tensor((length,), weight_dtype or dtype), T.Tensor((outer,), wide)

    @T.prim_func
    def rms_norm_backward(dy: tensor, x: tensor, weight: weights, dx: tensor, factors: per_line, eps: wide) -> None:
        walk = Walk(kind, plan)
        with T.Kernel(walk.blocks, threads=plan.threads) as block:
            values, scaled, terms = (T.alloc_fragment(shape, wide) for _ in range(3))
            factor, pull = T.alloc_fragment(shape[:1], wide), T.alloc_fragment(shape[:1], wide)

            @T.macro
            def load(first: Any, start: Any, _: Any) -> None:
                for o, i in T.Parallel(*shape):
                    values[o, i] = x[first + o, start + i, 0]
                    scaled[o, i] = wide(dy[first + o, start + i, 0]) * (weight[start + i] if weight_dtype else 1)

            T.clear(factor)
            T.clear(pull)
            for step in walk.steps:
                load(*walk.origin(block, step))
                for other, total in [(values, factor), (scaled, pull)]:
                    for o, i in T.Parallel(*shape):
                        terms[o, i] = values[o, i] * other[o, i]
                    T.reduce_sum(terms, total, dim=1, clear=False)
            for o in T.Parallel(shape[0]):
                factor[o] = T.rsqrt(factor[o] / length + eps)
                pull[o] *= factor[o] * factor[o] / length
                factors[walk.origin(block, 0)[0] + o] = factor[o]
            for step in walk.steps:
                first, start, column = walk.origin(block, step)
                if not plan.whole:
                    load(first, start, column)
                for o, i in T.Parallel(*shape):
                    dx[first + o, start + i, 0] = (scaled[o, i] - values[o, i] * pull[o]) * factor[o]

    return compile(rms_norm_backward)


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

            def product(row: Any, j: Any) -> Any:
                return wide(dy[row, left + j]) * (x[row, left + j] * factors[row])

            T.copy(sum_columns(product, (_ROWS, _COLUMNS), group * _ROWS, rows, groups * _ROWS), parts[group, left])

        with T.Kernel(T.ceildiv(columns, 32), threads=256) as strip:
            T.copy(sum_columns(lambda row, j: parts[row, strip * 32 + j], (32, 32), 0, groups, 32), dw[strip * 32])

    return compile(rms_norm_weight_backward)
