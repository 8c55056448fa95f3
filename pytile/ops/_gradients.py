"""The backward passes of `softmax` and `cummax`."""

from __future__ import annotations

from functools import cache
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, dense, empty_like
from pytile.ops._compile import compile_lazily
from pytile.ops._folds import Fold
from pytile.ops._lines import Operation, kernel_for, over_lines
from pytile.ops._long_columns import run_long_columns
from pytile.ops._walk import Element, LinesPlan, Walk, are_long_columns

_FAN = 32  # partial sums of a segment that one thread adds up
_SOFTMAX_BACKWARD = Fold(
    operands=2,
    empty=(0,),
    absorb=lambda summary, dy, y: (sum((a * b for a, b in zip(dy, y)), *summary),),
    merge=lambda one, other: (one + other,),
    prepare=lambda summary: summary,
    result=lambda dtype, summary, dy, y: y * (dy - summary[0]),
)


def softmax_backward(dy: Any, y: Any, dim: int) -> Any:
    """y * (dy - sum(dy * y)) along `dim`."""
    gradient, result = dense(dy, "dy"), dense(y, "y")
    lines, dx = Lines.along(result, dim), empty_like(gradient)
    is_long = dx.size and are_long_columns(lines, dx.dtype, tiles=2)
    if dx.size and not (is_long and run_long_columns(_SOFTMAX_BACKWARD, lines, [gradient, result], dx)):
        run, shape = kernel_for(softmax_backward_kernel, lines, dx.dtype, tiles=2, device=dx.device)
        run(gradient.argument(shape), result.argument(shape), dx.argument(shape), lines.length)
    return dx.value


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
