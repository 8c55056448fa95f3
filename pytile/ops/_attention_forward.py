"""The forward pass of attention, with the softmax taken online so that scores never leave registers."""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any

import pytile.language as T
from pytile.ops import _mods
from pytile.ops._attention_forms import LOG2E, AttentionConfig, Form, dot_products
from pytile.ops._attention_masks import Bounds, Mask
from pytile.ops._attention_repair import Repair
from pytile.ops._compile import compile_lazily
from pytile.target import USUAL_SHARED_BYTES, Target


def choose_plan(form: Form, length: int, on_hopper: bool, target: Target) -> AttentionConfig:
    """Those that are not for Hopper fit 99 KB of shared memory, or else 64."""
    widths = form.widths(32 if on_hopper else 16)
    if on_hopper:
        rows = 64 if length <= 64 else 192 if max(widths) <= 64 and not (form.score_mod or form.mask_mod) else 128
        return AttentionConfig(rows, 128 if max(widths) <= 128 else 64, widths, 2 * rows)
    if form.dtype.bytes > 2:
        return AttentionConfig(32, 32, widths, 128)
    if target.shared_bytes < USUAL_SHARED_BYTES and max(widths) > 64:
        return AttentionConfig(64, 32 if max(widths) <= 128 else 16, widths, 128)
    if max(widths) > 128:
        return AttentionConfig(64, 32, widths, 128)
    return AttentionConfig(128 if length > 64 else 64, 64, widths, 128)


@T.macro
def _attend(mask: Mask, tensors: Any, scale: Any, gives_lse: bool, b: Any, h: Any, tile: Any, own_slice: Any) -> None:
    form, plan, (q, k, v, out) = mask.form, mask.plan, (tensors[name] for name in ("q", "k", "v", "out"))
    dtype, wide, (rows, columns, (key_width, value_width)) = form.dtype, form.wide, plan[:3]
    q_tile, k_tile = (T.alloc_shared((height, key_width), dtype) for height in (rows, columns))
    o_tile, v_tile = (T.alloc_shared((height, value_width), dtype) for height in (rows, columns))
    score, weight = T.alloc_fragment((rows, columns), wide), T.alloc_fragment((rows, columns), dtype)
    sums = T.alloc_fragment((rows, value_width), wide)
    peak, shift, decay, total = (T.alloc_fragment((rows,), wide) for _ in range(4))

    is_sliced, (inner, outer) = form.key_size > key_width, form.factors(scale)
    top, key_head, walk = tile * rows, h // form.group, mask.walk(b, h, tile)
    if not is_sliced:
        T.copy(q[b, h, top, 0], q_tile)
    T.clear(sums)
    T.clear(total)
    T.fill(peak, -math.inf)
    for step in T.Pipelined(walk.begin, walk.end, num_stages=plan.stages):
        at = walk.visit(step)
        dot_products((q, b, h, top), (k, b, key_head, at.start), q_tile, k_tile, score, plan.policy, is_sliced)
        if form.scales_first:
            for i, j in T.Parallel(rows, columns):
                arguments = score[i, j] * scale, *mask.place(at, i, j)
                score[i, j] = _mods.Call(form.score_mod, arguments, mask.captured, wide).result
        mask.hide(at, [score], -math.inf)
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
        T.copy(v[b, key_head, at.start, own_slice * value_width], v_tile)
        mask.weigh(at, weight, v_tile, sums)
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


def repair(bounds: Bounds, plan: AttentionConfig, scale: Any) -> None:
    """After a launch that has had this plan."""
    if bounds.form.may_part_sequences:
        _launch(Repair(bounds, plan, plan.rows), bounds.tensors, scale, False)


def _launch(mask: Mask, tensors: Any, scale: Any, gives_lse: bool) -> None:
    width = mask.plan.widths[1]
    slices = max(T.ceildiv(mask.form.value_size, width), 1)
    mask.launch([(tensors["out"], width)], slices, partial(_attend, mask, tensors, scale, gives_lse))


@cache
def forward_kernel(form: Form, plan: AttentionConfig, gives_lse: bool) -> Any:
    wide = form.wide
    kinds = form.tensors("q", "k", "v", "out") | (form.logs() if gives_lse else {}) | form.tables()

    @T.prim_func
    def attention(scale: wide, low: T.int32, high: T.int32, **tensors: kinds) -> None:
        bounds = Bounds(form, tensors, low, high, [False])
        _launch(Mask(bounds, plan), tensors, scale, gives_lse)
        repair(bounds, plan, scale)

    # The errors of fast math are below those of rounding a weight to 16 bits.
    return compile_lazily(attention, fast_math=form.dtype.bytes == 2)
