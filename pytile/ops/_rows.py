"""Normalisations along one axis. A line that fits in registers is read once, and a longer one twice."""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.errors import ArgumentError
from pytile.jit import compile
from pytile.ops import _torch
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, dense, empty_like, require_float, require_number, rounded_up

_STRIP = 32  # columns of a tile, when the axis is not the last
_PER_THREAD = 32  # elements
_GATHERED, _MOST_HELD, _STRETCH = 4096, 32768, 8192  # float32 elements of a tile


class Plan(NamedTuple):
    tile: Lines
    whole: bool  # a tile spans its lines
    threads: int


def softmax(x: Any, dim: int = -1) -> Any:
    """exp(x) / sum(exp(x)) along `dim`, computed stably, in float32 or wider."""
    if _torch.must_see(x):
        return _torch.operators().softmax(x, dim)
    return run_softmax(x, dim)


def run_softmax(x: Any, dim: int) -> Any:
    array = dense(x, "x")
    require_float(array, "x")
    lines, y = Lines.along(array, dim), empty_like(array)
    if array.size:
        run = kernel_for(softmax_kernel, lines, array.dtype)
        run(array.argument(lines), y.argument(lines))
    return y.value


def rms_norm(x: Any, weight: Any = None, eps: float = 1e-6) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight along the last axis, computed in float32 or wider."""
    if _torch.must_see(x, weight):
        return _torch.operators().rms_norm(x, weight, eps)
    return run_rms_norm(x, weight, eps)


def run_rms_norm(x: Any, weight: Any, eps: float) -> Any:
    array = dense(x, "x")
    require_float(array, "x")
    lines, scale = Lines.along(array, -1), None if weight is None else dense(weight, "weight")
    if scale and scale.shape != (lines.length,):
        raise ArgumentError(f"`weight` must have shape {(lines.length,)}, like the last axis of `x`, not {scale.shape}")
    eps, y = require_number(eps, "eps"), empty_like(array)
    if array.size:
        run = kernel_for(rms_norm_kernel, lines, array.dtype, scale and scale.dtype)
        run(array.argument(lines), scale and scale.argument(), y.argument(lines), eps)
    return y.value


@lru_cache(REMEMBERED_SHAPES)
def kernel_for(factory: Any, lines: Lines, dtype: DType, *more: object, tiles: int = 1) -> Any:
    """The kernel that `factory` makes for these lines, if it holds that many `tiles` in registers."""
    return factory(dtype, *more, lines.kind(_STRIP), _plan(lines, dtype, tiles))


def _plan(lines: Lines, dtype: DType, tiles: int = 1) -> Plan:
    inner, length = min(lines.inner, _STRIP), rounded_up(lines.length)
    words = dtypes.accumulator(dtype).bytes // 4 * tiles
    if length * inner * words > _MOST_HELD:
        return Plan(Lines(1, _STRETCH // (inner * words) // 8 * 8, inner), False, 256)
    outer = 1 if lines.outer == 1 else 1 << max(1, _GATHERED // (length * inner * words)).bit_length() - 1
    warps = -(-outer * length * inner * words // (32 * _PER_THREAD))
    return Plan(Lines(outer, length, inner), True, 32 * warps)


class Walk:
    """How a block meets its lines: the grid, and the tiles along a line."""

    def __init__(self, kind: Lines, plan: Plan) -> None:
        outer, self.length, inner = kind.symbolic()
        self.tile, self.strips = plan.tile, T.ceildiv(inner, plan.tile.inner)
        self.blocks = T.ceildiv(outer, plan.tile.outer) * self.strips
        self.steps = [0] if plan.whole else T.serial(T.ceildiv(self.length, plan.tile.length))

    def origin(self, block: Any, step: Any) -> tuple[Any, ...]:
        return block // self.strips * self.tile.outer, step * self.tile.length, block % self.strips * self.tile.inner


@cache
def softmax_kernel(dtype: DType, kind: Lines, plan: Plan) -> Any:
    tensor, wide, kept = kind.tensor(dtype), dtypes.accumulator(dtype), (plan.tile.outer, plan.tile.inner)

    @T.prim_func
    def softmax(x: tensor, y: tensor) -> None:
        walk = Walk(kind, plan)
        with T.Kernel(walk.blocks, threads=plan.threads) as block:
            tile = T.alloc_fragment(plan.tile, wide)
            peak, shift, total = (T.alloc_fragment(kept, wide) for _ in range(3))
            T.fill(peak, -T.infinity(wide))
            T.clear(total)
            for step in walk.steps:
                first, start, column = walk.origin(block, step)
                for o, i, c in T.Parallel(*plan.tile):
                    tile[o, i, c] = (
                        x[first + o, start + i, column + c] if start + i < walk.length else -T.infinity(wide)
                    )
                T.copy(peak, shift)
                T.reduce_max(tile, peak, dim=1, clear=False)
                for o, c in T.Parallel(*kept):
                    finite = T.if_then_else(peak[o, c] == -T.infinity(wide), 0, peak[o, c])
                    total[o, c] *= T.exp(shift[o, c] - finite)
                    shift[o, c] = finite
                for o, i, c in T.Parallel(*plan.tile):
                    tile[o, i, c] = T.exp(tile[o, i, c] - shift[o, c])
                T.reduce_sum(tile, total, dim=1, clear=False)
            for o, c in T.Parallel(*kept):
                total[o, c] = 1 / total[o, c]
            for step in walk.steps:
                first, start, column = walk.origin(block, step)
                for o, i, c in T.Parallel(*plan.tile):
                    weight = tile[o, i, c] if plan.whole else T.exp(x[first + o, start + i, column + c] - shift[o, c])
                    y[first + o, start + i, column + c] = weight * total[o, c]

    return compile(softmax)


@cache
def rms_norm_kernel(dtype: DType, weight_dtype: DType | None, kind: Lines, plan: Plan) -> Any:
    tensor, wide, shape = kind.tensor(dtype), dtypes.accumulator(dtype), plan.tile[:2]
    weights = T.Tensor((kind.symbolic()[1],), weight_dtype or dtype)

    @T.prim_func
    def rms_norm(x: tensor, weight: weights, y: tensor, eps: wide) -> None:
        walk = Walk(kind, plan)
        with T.Kernel(walk.blocks, threads=plan.threads) as block:
            tile, squares = T.alloc_fragment(shape, wide), T.alloc_fragment(shape, wide)
            factor = T.alloc_fragment(shape[:1], wide)
            T.clear(factor)
            for step in walk.steps:
                first, start, _ = walk.origin(block, step)
                for o, i in T.Parallel(*shape):
                    tile[o, i] = x[first + o, start + i, 0]
                    squares[o, i] = tile[o, i] * tile[o, i]
                T.reduce_sum(squares, factor, dim=1, clear=False)
            for o in T.Parallel(shape[0]):
                factor[o] = T.rsqrt(factor[o] / walk.length + eps)
            for step in walk.steps:
                first, start, _ = walk.origin(block, step)
                for o, i in T.Parallel(*shape):
                    scaled = (tile[o, i] if plan.whole else x[first + o, start + i, 0]) * factor[o]
                    y[first + o, start + i, 0] = scaled * weight[start + i] if weight_dtype else scaled

    return compile(rms_norm)
