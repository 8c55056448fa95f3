"""The backward pass of attention, which works out the weights again from each query's log-sum-exp.

A block owns a tile of keys, sums their gradients and those of their values, and adds its part of the queries' to
memory, in no fixed order. For a fixed one it leaves that out, and in another launch a block owns a tile of queries.
The two are one program, with the parts of q and k exchanged, and those of dout and v.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile.ops import _mods
from pytile.ops._attention_forms import BATCH, HEADS, LOG2E, QUERIES, AttentionConfig, Form, dot_products
from pytile.ops._attention_masks import Mask
from pytile.ops._compile import compile_lazily

_PREPARED = 32  # queries of a block, in the launches before and after
_PADDING = 128  # of the numbers that are kept for each query, so that tiles of them are whole and aligned


def choose_plan(form: Form, on_hopper: bool) -> AttentionConfig:
    """Those that are not for Hopper fit the 99 KB of shared memory that the smallest GPUs have."""
    widths = form.widths(64 if on_hopper else 16)
    if on_hopper and max(widths) > 128:
        return AttentionConfig(64, 64, widths, 256, by_rows=False)
    if on_hopper:
        return AttentionConfig(128, 128 if max(widths) <= 64 and not form.score_mod else 64, widths, 256)
    if form.dtype.bytes > 2 or max(widths) > 128:
        return AttentionConfig(32, 32, widths, 256, stages=0, by_rows=False)
    return AttentionConfig(64, 64 if max(widths) <= 64 else 32, widths, 128)


@cache
def backward_kernel(form: Form, plan: AttentionConfig, deterministic: bool, learned: tuple[int, ...]) -> Any:
    """`learned` are the captured arrays that need gradients, which it adds to."""
    dtype, wide, (rows, columns, widths) = form.dtype, form.wide, plan[:3]
    slices = max(1, *(T.ceildiv(size, width) for size, width in zip((form.key_size, form.value_size), widths)))
    policy = T.GemmWarpPolicy.FullRow if plan.by_rows else T.GemmWarpPolicy.Square
    kinds = form.tensors("q", "k", "v", "out", "dout", "dq", "dk", "dv") | {"dlse": form.per_query()} | form.logs()
    kinds |= form.tables() | {f"dcaptured{at}": T.Tensor(form.captured_shape(at), wide) for at in learned}

    @T.macro
    def prepare(tensors: Any, outer: float, dq_sums: Any) -> list[Any]:
        """For each query, what to take off its scores, and what softmax takes off the gradients of its weights.

        With a `score_mod`, the rest of the first comes third.
        """
        padded = T.ceildiv(QUERIES, _PADDING) * _PADDING
        shifts, deltas, *rests = (T.alloc_global((BATCH, HEADS, padded), wide) for _ in range(1 + len(form.logs())))
        with T.Kernel(padded // _PREPARED, HEADS, BATCH) as (block, h, b):
            part = slice(block * _PREPARED, (block + 1) * _PREPARED)
            delta, lse = -tensors["dlse"][b, h, part], tensors["lse"][b, h, part]
            for left in range(0, form.value_size, widths[1]):
                out, dout = (tensors[name][b, h, part, left : left + widths[1]] for name in ("out", "dout"))
                delta += (out.astype(wide) * dout).sum(1)
            shifts[b, h, part], deltas[b, h, part] = T.where(lse == -math.inf, math.inf, lse * (LOG2E / outer)), delta
            for each in rests:
                each[b, h, part] = tensors["lse_rest"][b, h, part] * LOG2E
            if not deterministic:
                T.clear(dq_sums[b, h, part, :])
        return [shifts, deltas, *rests]

    @T.macro
    def differentiate(tensors: Any, mask: Mask, scale: Any, numbers: list[Any], dq_sums: Any = None) -> None:
        by_keys, (inner, outer) = mask.by_keys, form.factors(scale)
        sides = [tensors["q"], tensors["dout"]], [tensors["k"], tensors["v"]]
        own, other = sides[::-1] if by_keys else sides
        results = [tensors["dk"], tensors["dv"]] if by_keys else [tensors["dq"]]
        grid = T.ceildiv(mask.height, rows), own[0].shape[1], BATCH * slices
        with T.Kernel(*grid, threads=plan.threads) as (tile, own_head, which):
            own_tiles, other_tiles = ([T.alloc_shared((n, each), dtype) for each in widths] for n in (rows, columns))
            shift, delta, *rests = (T.alloc_shared((columns if by_keys else rows,), wide) for _ in numbers)
            weight, dweight = (T.alloc_fragment((rows, columns), wide) for _ in range(2))
            short_weight = (T.alloc_fragment if plan.by_rows else T.alloc_shared)((rows, columns), dtype)
            dscore = (T.alloc_fragment if plan.by_rows and dq_sums is None else T.alloc_shared)((rows, columns), dtype)
            sums = [T.alloc_fragment((rows, width), wide) for width, _ in zip(widths, results)]
            (b, own_slice), top = divmod(which, slices), tile * rows
            lefts = [own_slice * width for width in widths]

            def load(sources: Any, tiles: Any, head: Any, first: Any) -> None:
                for source, into, left in zip(sources, tiles, lefts):
                    T.copy(source[b, head, first, left], into)

            def load_numbers(h: Any, first: Any) -> None:
                for source, into in zip(numbers, (shift, delta, *rests)):
                    T.copy(source[b, h, first], into)

            def weigh(walk: Any, step: Any, h: Any) -> None:
                """Turn scores into weights, and the weights' gradients into the scores'."""
                if not form.scales_first:
                    mask.hide(walk, step, b, h, top, [weight], -math.inf)
                    for i, j in T.Parallel(rows, columns):
                        weight[i, j] = T.exp2(weight[i, j] * inner - shift[j if by_keys else i])
                        dweight[i, j] = weight[i, j] * (dweight[i, j] - delta[j if by_keys else i])
                    return
                start = walk.tile(step) * columns
                for i, j in T.Parallel(rows, columns):
                    arguments = weight[i, j] * scale, *mask.place(b, h, top + i, start + j)
                    call = _mods.Call(form.score_mod, arguments, mask.captured, wide)
                    power = (call.result - shift[j if by_keys else i]) * outer
                    found = T.exp2(power - rests[0][j if by_keys else i] if rests else power)
                    gradient, terms = call.gradients(found * (dweight[i, j] - delta[j if by_keys else i]), learned)
                    if learned and by_keys and own_slice == 0 and mask.sees(b, h, top + i, start, j):
                        for at, indices, term in terms:
                            T.atomic_add(tensors[f"dcaptured{at}"][indices], term)
                    weight[i, j], dweight[i, j] = found, gradient
                mask.hide(walk, step, b, h, top, [weight, dweight], 0)

            if slices == 1:
                load(own, own_tiles, own_head, top)
            if not by_keys:
                load_numbers(own_head, top)
            for each in sums:
                T.clear(each)
            for member in T.serial(form.group) if by_keys and form.group != 1 else [0]:
                h = own_head * form.group + member if by_keys else own_head
                other_head, walk = h if by_keys else h // form.group, mask.walk(b, h, tile, masks_overhang=True)
                for step in T.Pipelined(walk.begin, walk.end, num_stages=plan.stages):
                    start = walk.tile(step) * columns
                    if by_keys:
                        load_numbers(h, start)
                    for at, product in enumerate((weight, dweight)):
                        places = (own[at], b, own_head, top), (other[at], b, other_head, start)
                        dot_products(*places, own_tiles[at], other_tiles[at], product, policy, slices > 1)
                    weigh(walk, step, h)
                    if slices > 1:
                        load(own[:1], own_tiles, own_head, top)
                        load(other, other_tiles, other_head, start)
                    if by_keys:
                        T.copy(weight, short_weight)
                    T.copy(dweight, dscore)
                    if by_keys:
                        T.gemm(short_weight, other_tiles[1], sums[1], policy=policy)
                    T.gemm(dscore, other_tiles[0], sums[0], policy=policy)
                    if dq_sums is not None:
                        dq_part = T.alloc_fragment((columns, widths[0]), wide)
                        T.gemm(dscore, own_tiles[0], dq_part, transpose_A=True, clear_accum=True)
                        T.atomic_add(dq_sums[b, h, start : start + columns, lefts[0] : lefts[0] + widths[0]], dq_part)
            for i, j in T.Parallel(rows, widths[0]):
                sums[0][i, j] *= scale
            for each, result, left in zip(sums, results, lefts):
                T.copy(each, result[b, own_head, top, left])

    @T.prim_func
    def attention_backward(scale: wide, low: T.int32, high: T.int32, **tensors: kinds) -> None:
        dq_sums = None if deterministic else T.alloc_global((BATCH, HEADS, QUERIES, form.key_size), wide)
        numbers = prepare(tensors, form.factors(scale)[1], dq_sums)
        differentiate(tensors, Mask(form, plan, tensors, low, high, by_keys=True), scale, numbers, dq_sums)
        if dq_sums is None:
            differentiate(tensors, Mask(form, plan, tensors, low, high), scale, numbers)
        else:
            with T.Kernel(T.ceildiv(QUERIES, _PREPARED), HEADS, BATCH) as (block, h, b):
                for i, j in T.Parallel(_PREPARED, form.key_size):
                    tensors["dq"][b, h, block * _PREPARED + i, j] = dq_sums[b, h, block * _PREPARED + i, j] * scale

    # A persistent block would keep tiles for dk and dv, and leave none for TMA to add dq from.
    return compile_lazily(attention_backward, fast_math=dtype.bytes == 2, persistent=False)
