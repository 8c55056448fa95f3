"""Attention of one new token in each sequence to a paged cache. Reading the cache is all that takes time.

The heads that share a key head are the rows of a tile. The tiles of all the sequences are counted through, and each
block takes an equal share of them, so it may serve several sequences or a part of one. A second launch merges the
parts. Each block finds its share itself, and the host never reads the lengths.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import ceil_power_of_two, dense, empty_like, require_number
from pytile.ops._compile import compile_lazily
from pytile.runtime import arrays
from pytile.runtime.library import Array
from pytile.runtime.replays import replayed

_DTYPES = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
_MAX_HEAD_BYTES = 1024
_MAX_LENGTH = 1 << 30  # which keeps a token's number in 32 bits
_COUNTED = 512  # sequences whose tiles are counted at a time
_LEAST_SHARE = 2  # tiles
_STAGE_BYTES = 32 << 10
_MOST_BLOCKS = 2  # of an SM. A third makes more parts to merge, and reads no faster
_MERGED = 2048  # elements of the parts that a block merges at a time
_LOWEST = -3e38  # the peak of no scores; -infinity would make NaN of the difference of two


class Cache(NamedTuple):
    """What a kernel is compiled for, beside its plan."""

    dtype: DType
    page_size: int
    group: int
    key_size: int
    value_size: int
    table_dtype: DType
    length_dtype: DType


class DecodingConfig(NamedTuple):
    rows: int  # query heads of a tile
    tokens: int
    parts: int  # that a block merges at a time
    blocks_per_sm: int
    stages: int = 2
    threads: int = 128


@replayed
def run_paged_attention(q: Any, k: Any, v: Any, table: Any, lengths: Any, scale: float | None) -> Any:
    queries, pages, counts = dense(q, "q"), dense(table, "page_table"), dense(lengths, "lengths")
    keys, values = _in_rows(k, "k_cache"), _in_rows(v, "v_cache")
    _check(queries, keys, values, pages, counts)
    (batch, heads, size), key_heads, value_size = queries.shape, keys.shape[2], values.shape[3]
    scale = max(size, 1) ** -0.5 if scale is None else require_number(scale, "scale")
    out = empty_like(queries, (batch, heads, value_size))
    if out.size:
        kind = Cache(out.dtype, keys.shape[1], heads // key_heads, size, value_size, pages.dtype, counts.dtype)
        plan, shares = choose_plan(kind, batch, key_heads, backends.choose(out.device))
        grouped = [each.argument((batch, key_heads, kind.group, each.shape[2])) for each in (queries, out)]
        inputs = (each.argument() for each in (keys, values, pages, counts))
        paged_attention_kernel(kind, plan)(*grouped, *inputs, shares, scale * math.log2(math.e))
    return out.value


def _in_rows(cache: Any, name: str) -> Array:
    """A cache is too large to copy, so any strides will do but the last."""
    array = arrays.describe(cache, name)
    return array if array.strides[-1:] == (1,) else dense(cache, name)


def _check(q: Array, k: Array, v: Array, table: Array, lengths: Array) -> None:
    for name, array, axes in (
        ("q", q, "batch, heads, head size"),
        ("k_cache", k, "pages, page size, key heads, head size"),
        ("v_cache", v, "pages, page size, key heads, value size"),
        ("page_table", table, "batch, pages of a sequence"),
        ("lengths", lengths, "batch"),
    ):
        if len(array.shape) != axes.count(",") + 1:
            raise ArgumentError(f"`{name}` must have shape ({axes}), not {array.shape}")
        if name in ("page_table", "lengths"):
            if array.dtype not in (dtypes.int32, dtypes.int64):
                raise ArgumentError(f"`{name}` must hold int32 or int64, not {array.dtype}")
            if array.shape[0] != q.shape[0]:
                raise ArgumentError(f"`{name}` must have the batch of `q`, {q.shape[0]}, not {array.shape[0]}")
        elif array.dtype not in _DTYPES or array.dtype is not q.dtype:
            raise ArgumentError(f"`{name}` is {array.dtype}; q and the caches must share one of {', '.join(_DTYPES)}")
        elif not 0 < array.shape[-1] <= (most := _MAX_HEAD_BYTES // array.dtype.bytes):
            raise ArgumentError(f"a head of `{name}` must have 1 to {most} elements, not {array.shape[-1]}")
    if k.shape[3] != q.shape[2] or not k.shape[2] or q.shape[1] % k.shape[2]:
        raise ArgumentError(f"`k_cache` must have the head size of `q` {q.shape}, and a divisor of its heads")
    if not k.shape[1]:
        raise ArgumentError("the pages of `k_cache` must hold at least one token")
    if v.shape[:3] != k.shape[:3]:
        raise ArgumentError(f"`v_cache` must have the pages and heads of `k_cache`, {k.shape[:3]}, not {v.shape[:3]}")


def choose_plan(kind: Cache, batch: int, key_heads: int, backend: Any) -> tuple[DecodingConfig, int]:
    """And into how many shares the tokens are cut, so that all the blocks run at once."""
    token_bytes = ceil_power_of_two((kind.key_size + kind.value_size) * kind.dtype.bytes)
    rows = min(-(-kind.group // 16) * 16, 64 if token_bytes <= 512 else 16)
    stage_bytes = _STAGE_BYTES if backend.target.shared_bytes > 2 * _STAGE_BYTES else _STAGE_BYTES // 4
    tokens = min(max(stage_bytes // token_bytes, 16), 128)
    shared_bytes = 2 * tokens * token_bytes + rows * (kind.key_size + tokens + 32) * kind.dtype.bytes + 2048
    blocks_per_sm = min(max(backend.target.sm_shared_bytes // shared_bytes, 1), _MOST_BLOCKS)
    shares = max(blocks_per_sm * backend.sm_count // (key_heads * -(-kind.group // rows)), 1)
    return DecodingConfig(rows, tokens, min(ceil_power_of_two(shares // batch + 2), 128), blocks_per_sm), shares


@cache
def paged_attention_kernel(kind: Cache, plan: DecodingConfig) -> Any:
    dtype, page_size, group = kind[:3]
    rows, tokens, wide = plan.rows, plan.tokens, dtypes.accumulator(dtype)
    batch, key_heads, pages, most_pages = map(T.dynamic, ("batch", "key_heads", "pages", "most_pages"))
    key_width, value_width = (-(-size // 16) * 16 for size in (kind.key_size, kind.value_size))

    def paged(name: str, size: int) -> Any:
        strides = (T.dynamic(f"{name}_{axis}_stride") for axis in ("page", "token", "head"))
        return T.StridedTensor((pages, page_size, key_heads, size), (*strides, 1), dtype)

    like_q, like_out = (T.Tensor((batch, key_heads, group, size), dtype) for size in (kind.key_size, kind.value_size))
    like_k, like_v = paged("k", kind.key_size), paged("v", kind.value_size)
    like_table, like_lengths = T.Tensor((batch, most_pages), kind.table_dtype), T.Tensor((batch,), kind.length_dtype)

    def valid(length: Any) -> Any:
        return T.clamp(T.int32(T.clamp(length, 0, T.min(most_pages * page_size, _MAX_LENGTH))), 0, _MAX_LENGTH)

    def count_tiles(length: Any) -> Any:
        """An empty sequence has one too, so that some block writes its result."""
        return T.max(T.ceildiv(valid(length), tokens), 1)

    @T.macro
    def find_share(lengths: Any, number: Any, shares: Any) -> tuple[Any, ...]:
        """The tiles of a share, its first and its end; and its first sequence, with that one's first tile."""

        def tiles(at: Any) -> Any:
            counts = count_tiles(lengths[at : at + _COUNTED]).astype(T.int64)
            return T.where(at + T.arange(_COUNTED) < batch, counts, 0)

        total = before = start = T.int64(0)
        for at in range(0, batch, _COUNTED):
            total += tiles(at).sum()
        share, sequence = T.max(T.ceildiv(total, shares), _LEAST_SHARE), T.int32(0)
        first = number * share
        for at in range(0, batch, _COUNTED):
            ends = before + tiles(at).cumsum(0)
            sequence += (ends <= first).sum()
            start, before = T.max(start, T.where(ends <= first, ends, 0).max()), ends.max()
        return share, first, T.min(first + share, total), sequence, start

    @T.macro
    def attend(q: Any, k: Any, v: Any, table: Any, head: Any, length: Any, steps: Any, scale: Any) -> tuple[Any, Any]:
        """The result over some tiles of a sequence, and the base-2 logarithm of their weights' sum."""
        q_tile, weight = T.alloc_shared((rows, key_width), dtype), T.alloc_shared((rows, tokens), dtype)
        k_tile, v_tile = (T.alloc_shared((tokens, width), dtype) for width in (key_width, value_width))
        score, sums = (T.alloc_fragment((rows, width), wide) for width in (tokens, value_width))
        peak, totals = T.full((rows,), _LOWEST, wide), T.zeros((rows, tokens), wide)
        T.copy(q, q_tile)
        T.clear(sums)
        for step in T.Pipelined(steps[0], steps[1], num_stages=plan.stages):
            for tile, source in (k_tile, k), (v_tile, v):
                for i, j in T.Parallel(*tile.shape):
                    token = step * tokens + i  # past the length it has no page, so that stale NaN reads as 0
                    tile[i, j] = source[table[token // page_size] if token < length else -1, token % page_size, head, j]
            T.gemm(q_tile, k_tile, score, transpose_B=True, clear_accum=True)
            scaled = T.where(step * tokens + T.arange(tokens) < length, score * scale, -math.inf)
            new_peak = T.max(peak, scaled.max(1))
            decay, weights = T.exp2(peak - new_peak)[:, None], T.exp2(scaled - new_peak[:, None])
            peak, totals, weight[:, :] = new_peak, totals * decay + weights, weights
            sums *= decay
            T.gemm(weight, v_tile, sums)
        total = totals.sum(1)
        return sums * T.where(total == 0, 0, 1 / total)[:, None], peak + T.log2(total)

    @T.macro
    def merge(results: Any, logs: Any, spans: Any, out: Any) -> None:
        size, columns = kind.value_size, _MERGED // plan.parts
        flat, flat_out = (T.reshape(each, (each.shape[0], key_heads * group * size)) for each in (results, out))
        flat_logs = T.reshape(logs, (logs.shape[0], key_heads * group))
        with T.Kernel(T.ceildiv(flat.shape[1], columns), batch, threads=256) as (strip, sequence):
            T.pdl_sync()
            first, end, left = spans[sequence, 0], spans[sequence, 1], strip * columns
            if end - first > 1:
                peak = T.full((columns,), _LOWEST, wide)
                total, sums = T.zeros((columns,), wide), T.zeros((columns,), wide)
                for top in range(first, end, plan.parts):
                    log, result = (T.alloc_fragment((plan.parts, columns), wide) for _ in range(2))
                    for i, j in T.Parallel(plan.parts, columns):
                        log[i, j] = flat_logs[top + i, (left + j) // size] if top + i < end else -math.inf
                        result[i, j] = flat[top + i, left + j] if top + i < end else 0
                    new_peak = T.max(peak, log.max(0))
                    decay, weights = T.exp2(peak - new_peak), T.exp2(log - new_peak)
                    peak, total = new_peak, total * decay + weights.sum(0)
                    sums = sums * decay + (weights * result).sum(0)
                flat_out[sequence, left : left + columns] = T.where(total == 0, 0, sums / total)

    @T.prim_func
    def paged_attention(
        q: like_q,
        out: like_out,
        k: like_k,
        v: like_v,
        table: like_table,
        lengths: like_lengths,
        shares: T.int32,
        scale: wide,
    ) -> None:
        slices = T.ceildiv(group, rows)
        # A part is numbered by its share and its sequence, of which at least one grows from part to part.
        results = T.alloc_global((shares + batch, key_heads, group, kind.value_size), wide)
        logs, spans = T.alloc_global((shares + batch, key_heads, group), wide), T.alloc_global((batch, 2), T.int32)
        with T.Kernel(key_heads * slices, shares, threads=plan.threads) as (which, number):
            T.annotate_min_blocks_per_sm(plan.blocks_per_sm)
            T.pdl_trigger()
            head, top = which // slices, which % slices * rows
            heads = slice(top, top + rows)
            share, first, end, sequence, start = find_share(lengths, number, shares)
            while T.max(first, start) < end:
                length, tiles, part = valid(lengths[sequence]), count_tiles(lengths[sequence]), number + sequence
                steps = [
                    T.clamp(T.int32(T.clamp(at - start, 0, tiles)), 0, _MAX_LENGTH // tokens) for at in (first, end)
                ]
                queries = q[sequence, head, heads, 0:key_width]
                result, log = attend(queries, k, v, table[sequence, :], head, length, steps, scale)
                if steps[1] - steps[0] == tiles:
                    out[sequence, head, heads, 0:value_width] = result
                else:
                    results[part, head, heads, 0:value_width], logs[part, head, heads] = result, log
                if which == 0 and steps[1] == tiles:
                    spans[sequence, 0], spans[sequence, 1] = start // share + sequence, part + 1
                sequence, start = sequence + 1, start + tiles
        merge(results, logs, spans, out)

    return compile_lazily(paged_attention)
