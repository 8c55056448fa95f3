"""The forward pass of attention, with the softmax taken online so that scores never leave registers."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile.ops import _mods
from pytile.ops._attention_forms import BATCH, HEADS, LOG2E, QUERIES, AttentionConfig, Form, dot_products
from pytile.ops._attention_masks import Mask
from pytile.ops._compile import compile_lazily


def choose_plan(form: Form, length: int, on_hopper: bool) -> AttentionConfig:
    """Those that are not for Hopper fit the 99 KB of shared memory that the smallest GPUs have."""
    widths = form.widths(32 if on_hopper else 16)
    if on_hopper:
        rows = 64 if length <= 64 else 192 if max(widths) <= 64 and not (form.score_mod or form.mask_mod) else 128
        return AttentionConfig(rows, 128 if max(widths) <= 128 else 64, widths, 2 * rows)
    if form.dtype.bytes > 2:
        return AttentionConfig(32, 32, widths, 128)
    if max(widths) > 128:
        return AttentionConfig(64, 32, widths, 128)
    return AttentionConfig(128 if length > 64 else 64, 64, widths, 128)


@cache
def forward_kernel(form: Form, plan: AttentionConfig, gives_lse: bool) -> Any:
    dtype, wide, (rows, columns, (key_width, value_width)) = form.dtype, form.wide, plan[:3]
    is_sliced, slices = form.key_size > key_width, max(T.ceildiv(form.value_size, value_width), 1)
    by_rows = T.GemmWarpPolicy.FullRow
    kinds = form.tensors("q", "k", "v", "out") | (form.logs() if gives_lse else {}) | form.tables()

    @T.prim_func
    def attention(scale: wide, low: T.int32, high: T.int32, **tensors: kinds) -> None:
        q, k, v, out = (tensors[name] for name in ("q", "k", "v", "out"))
        mask, tiles = Mask(form, plan, tensors, low, high), T.ceildiv(QUERIES, rows)
        inner, outer = form.factors(scale)
        with T.Kernel(tiles, HEADS, BATCH * slices, threads=plan.threads) as (block, h, which):
            q_tile, k_tile = (T.alloc_shared((height, key_width), dtype) for height in (rows, columns))
            o_tile, v_tile = (T.alloc_shared((height, value_width), dtype) for height in (rows, columns))
            score, weight = T.alloc_fragment((rows, columns), wide), T.alloc_fragment((rows, columns), dtype)
            sums = T.alloc_fragment((rows, value_width), wide)
            peak, shift, decay, total = (T.alloc_fragment((rows,), wide) for _ in range(4))

            # The last queries come first, since under a causal mask they have the most to do.
            tile, (b, own_slice), key_head = tiles - 1 - block, divmod(which, slices), h // form.group
            top, walk = tile * rows, mask.walk(b, h, tile)
            if not is_sliced:
                T.copy(q[b, h, top, 0], q_tile)
            T.clear(sums)
            T.clear(total)
            T.fill(peak, -math.inf)
            for step in T.Pipelined(walk.begin, walk.end, num_stages=plan.stages):
                start = walk.tile(step) * columns
                dot_products((q, b, h, top), (k, b, key_head, start), q_tile, k_tile, score, by_rows, is_sliced)
                if form.scales_first:
                    for i, j in T.Parallel(rows, columns):
                        arguments = score[i, j] * scale, b, h, top + i, start + j
                        score[i, j] = _mods.Call(form.score_mod, arguments, mask.captured, wide).result
                mask.hide(walk, step, b, h, top, [score], -math.inf)
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(rows):
                    shift[i] = T.if_then_else(peak[i] == -math.inf, 0, peak[i] * inner)
                    decay[i] = T.exp2((decay[i] * inner - shift[i]) * outer)
                    total[i] *= decay[i]
                for i, j in T.Parallel(rows, columns):
                    score[i, j] = T.exp2((score[i, j] * inner - shift[i]) * outer)
                T.reduce_sum(score, total, dim=1, clear=False)
                T.copy(score, weight)
                for i, j in T.Parallel(rows, value_width):
                    sums[i, j] *= decay[i]
                T.copy(v[b, key_head, start, own_slice * value_width], v_tile)
                T.gemm(weight, v_tile, sums, policy=by_rows)
            for i in T.Parallel(rows):
                if gives_lse and own_slice == 0:
                    log = T.log(total[i])
                    tensors["lse"][b, h, top + i] = lse = peak[i] * inner * (outer / LOG2E) + log
                    if form.score_mod:
                        tensors["lse_rest"][b, h, top + i] = T.if_then_else(total[i] == 0, 0, peak[i] - lse + log)
                total[i] = T.if_then_else(total[i] == 0, 0, 1 / total[i])
            for i, j in T.Parallel(rows, value_width):
                o_tile[i, j] = sums[i, j] * total[i]
            T.copy(o_tile, out[b, h, top, own_slice * value_width])

    # The errors of fast math are below those of rounding a weight to 16 bits.
    return compile_lazily(attention, fast_math=dtype.bytes == 2)
