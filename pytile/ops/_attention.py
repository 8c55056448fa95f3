"""Scaled dot-product attention, with the softmax taken online so that scores never leave registers."""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops import _attention_hopper as hopper
from pytile.ops._arrays import dense, empty_like, hopper_sm_count, require_flag
from pytile.ops._compile import compile_lazily

_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_MAX_SLICE = 256  # a larger head is taken in slices


class AttentionConfig(NamedTuple):
    queries: int
    keys: int
    width: int  # of a slice of the head
    threads: int
    stages: int = 2


def run_attention(q: Any, k: Any, v: Any, causal: bool) -> Any:
    arrays = {name: dense(value, name) for name, value in (("q", q), ("k", k), ("v", v))}
    for name, array in arrays.items():
        if len(array.shape) != 4:
            raise ArgumentError(f"`{name}` must have shape (batch, heads, sequence, head size), not {array.shape}")
        if array.dtype not in _DTYPES or array.dtype is not arrays["q"].dtype:
            raise ArgumentError(f"`{name}` is {array.dtype}; q, k and v must share one of {', '.join(_DTYPES)}")
    queries, keys, values = arrays.values()
    (batch, heads, length, size), key_heads = queries.shape, keys.shape[1]
    if keys.shape[::3] != (batch, size) or (heads % key_heads if key_heads else heads):
        raise ArgumentError(f"`k` must have the batch and head size of `q` {queries.shape}, and a divisor of its heads")
    if values.shape != keys.shape:
        raise ArgumentError(f"`v` must have the shape of `k`, {keys.shape}, not {values.shape}")
    out, causal = empty_like(queries), require_flag(causal, "causal")
    flat = [array.argument((batch * array.shape[1], *array.shape[2:])) for array in (queries, keys, values, out)]
    suits_wgmma = out.dtype.bytes == 2 and size <= hopper.MAX_SIZE
    if suits_wgmma and (sm_count := hopper_sm_count(queries, keys, values, out)):
        plan, blocks = hopper.choose_plan(batch * heads, length, size, causal, sm_count)
        hopper.attention_kernel(out.dtype, size, heads // key_heads, causal, plan)(*flat, blocks)
    elif out.size:
        attention_kernel(out.dtype, size, heads // key_heads, causal, choose_plan(length, size, out.dtype))(*flat)
    return out.value


def choose_plan(length: int, size: int, dtype: DType) -> AttentionConfig:
    """Every plan fits the 99 KB of shared memory that the smallest GPUs have."""
    width = min(-(-size // 16) * 16, _MAX_SLICE * 2 // dtype.bytes)
    if dtype.bytes > 2:
        return AttentionConfig(32, 32, width, 128)
    if width > 128:
        return AttentionConfig(64, 32, width, 128)
    return AttentionConfig(128 if length > 64 else 64, 64, width, 128)


@cache
def attention_kernel(dtype: DType, size: int, group: int, causal: bool, plan: AttentionConfig) -> Any:
    heads, key_heads, length, key_length = (T.dynamic(name) for name in ("heads", "key_heads", "length", "key_length"))
    like_q, like_k = T.Tensor((heads, length, size), dtype), T.Tensor((key_heads, key_length, size), dtype)
    rows, columns, width = plan[:3]
    wide, slices, scale = dtypes.accumulator(dtype), -(-size // width), math.log2(math.e) / math.sqrt(size)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attention(q: like_q, k: like_k, v: like_k, out: like_q) -> None:
        tiles = T.ceildiv(length, rows)
        with T.Kernel(tiles * heads, slices, threads=plan.threads) as (block, own_slice):
            q_tile, o_tile = (T.alloc_shared((rows, width), dtype) for _ in range(2))
            k_tile, v_tile = (T.alloc_shared((columns, width), dtype) for _ in range(2))
            score, weight = T.alloc_fragment((rows, columns), wide), T.alloc_fragment((rows, columns), dtype)
            sums = T.alloc_fragment((rows, width), wide)
            peak, shift, decay, total = (T.alloc_fragment((rows,), wide) for _ in range(4))

            # The last queries come first, since under a causal mask they have the most to do.
            head, first = block // tiles, (tiles - 1 - block % tiles) * rows
            seen = T.min(key_length, first + rows) if causal else key_length
            if slices == 1:
                T.copy(q[head, first, 0], q_tile)
            T.clear(sums)
            T.clear(total)
            T.fill(peak, -T.infinity(wide))
            for step in T.Pipelined(T.ceildiv(seen, columns), num_stages=plan.stages):
                start = step * columns
                for part in [0] if slices == 1 else T.serial(slices):
                    if slices > 1:
                        T.copy(q[head, first, part * width], q_tile)
                    T.copy(k[head // group, start, part * width], k_tile)
                    T.gemm(q_tile, k_tile, score, transpose_B=True, policy=by_rows, clear_accum=part == 0)
                if start + columns > (T.min(key_length, first + 1) if causal else key_length):
                    for i, j in T.Parallel(rows, columns):
                        if start + j >= key_length or (causal and start + j > first + i):
                            score[i, j] = -T.infinity(wide)
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(rows):
                    shift[i] = T.if_then_else(peak[i] == -T.infinity(wide), 0, peak[i] * scale)
                    decay[i] = T.exp2(decay[i] * scale - shift[i])
                    total[i] *= decay[i]
                for i, j in T.Parallel(rows, columns):
                    score[i, j] = T.exp2(score[i, j] * scale - shift[i])
                    weight[i, j] = score[i, j]
                T.reduce_sum(score, total, dim=1, clear=False)
                for i, j in T.Parallel(rows, width):
                    sums[i, j] *= decay[i]
                T.copy(v[head // group, start, own_slice * width], v_tile)
                T.gemm(weight, v_tile, sums, policy=by_rows)
            for i in T.Parallel(rows):
                total[i] = T.if_then_else(total[i] == 0, 0, 1 / total[i])
            for i, j in T.Parallel(rows, width):
                o_tile[i, j] = sums[i, j] * total[i]
            T.copy(o_tile, out[head, first, own_slice * width])

    # Fast math only flushes weights that float16 could not hold anyway.
    return compile_lazily(attention, fast_math=dtype is dtypes.float16)
