"""The backward pass of attention, which works out the weights again from each query's log-sum-exp.

A block owns a tile of keys, sums their gradients and those of their values, and adds its part of the queries' to
memory, in no fixed order. For a fixed one it leaves that out, and in another launch a block owns a tile of queries.
The two are one program, with the parts of q and k exchanged, and those of dout and v.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops import _attention_backward_hopper as hopper
from pytile.ops import _mods
from pytile.ops._attention_forms import (
    BATCH,
    HEADS,
    KEY_HEADS,
    KEYS,
    LOG2E,
    QUERIES,
    AttentionConfig,
    Form,
    dot_products,
)
from pytile.ops._attention_masks import Bounds, Mask, Visit
from pytile.ops._attention_repair import Repair
from pytile.ops._compile import compile_lazily
from pytile.target import USUAL_SHARED_BYTES, Target

_PREPARED = 32  # queries of a block, in the launches before and after
_PADDING = 128  # of the numbers that are kept for each query, so that tiles of them are whole and aligned


class Plan(NamedTuple):
    """With tiles `by_queries`, those find dq. With an `sm_count`, the launch that is scheduled by hand serves."""

    by_keys: AttentionConfig
    by_queries: AttentionConfig | None = None
    sm_count: int = 0
    parts_groups: bool = False


def choose_plan(form: Form, deterministic: bool, key_heads: int, keys: int, sm_count: int, target: Target) -> Plan:
    """`key_heads` counts those of the whole batch. `sm_count` is 0 unless TMA and wgmma can serve."""
    widths = form.widths(64)
    if not sm_count:
        tiles = _portable_tiles(form, target)
    elif max(widths) > hopper.MAX_SIZE:  # registers hold only 64 keys, and L2 is too slow to add to dq for so few
        return Plan(AttentionConfig(64, 64, widths, 256, by_rows=False), AttentionConfig(128, 48, widths, 256))
    elif deterministic or form.scales_first:
        tiles = AttentionConfig(128, 128 if max(widths) <= 64 and not form.score_mod else 64, widths, 256)
    else:
        return Plan(hopper.choose_plan(form), None, sm_count, hopper.parts_groups(form, key_heads, keys, sm_count))
    return Plan(tiles, tiles if deterministic else None)


def _portable_tiles(form: Form, target: Target) -> AttentionConfig:
    """They fit 99 KB of shared memory, or else 64."""
    widths = form.widths(16)
    is_tight = target.shared_bytes < USUAL_SHARED_BYTES
    if form.dtype.bytes > 2 or max(widths) > 128:
        columns = 16 if is_tight and max(widths) * form.dtype.bytes > 256 else 32
        return AttentionConfig(32, columns, widths, 256, stages=0, by_rows=False)
    return AttentionConfig(64, (64 if max(widths) <= 64 else 32) // (1 + is_tight), widths, 128)


def _padded_queries() -> Any:
    return T.ceildiv(QUERIES, _PADDING) * _PADDING


@T.macro
def _prepare(form: Form, tensors: Any, scale: Any, dq_sums: Any, counter: Any) -> list[Any]:
    """For each query, what to take off its scores, and what softmax takes off the gradients of its weights.

    With a `score_mod`, the rest of the first comes third. It also clears `dq_sums` and `counter`, if there are any.
    """
    padded, outer, width = _padded_queries(), form.factors(scale)[1], form.widths(16)[1]
    shifts, deltas, *rests = (T.alloc_global((BATCH, HEADS, padded), form.wide) for _ in range(1 + len(form.logs())))
    with T.Kernel(padded // _PREPARED, HEADS, BATCH) as (block, h, b):
        part = slice(block * _PREPARED, (block + 1) * _PREPARED)
        delta, lse = -tensors["dlse"][b, h, part], tensors["lse"][b, h, part]
        for left in range(0, form.value_size, width):
            out, dout = (tensors[name][b, h, part, left : left + width] for name in ("out", "dout"))
            delta += (out.astype(form.wide) * dout).sum(1)
        shifts[b, h, part], deltas[b, h, part] = T.where(lse == -math.inf, math.inf, lse * (LOG2E / outer)), delta
        for each in rests:
            each[b, h, part] = tensors["lse_rest"][b, h, part] * LOG2E
        if dq_sums is not None:
            T.clear(dq_sums[b, h, part, :])
        if counter is not None and block + h + b == 0:
            T.clear(counter)
    return [shifts, deltas, *rests]


@T.macro
def _differentiate(
    mask: Mask, tensors: Any, scale: Any, numbers: list[Any], learned: tuple[int, ...] = (), dq_sums: Any = None
) -> None:
    form, plan, by_keys = mask.form, mask.plan, mask.by_keys
    dtype, wide, (rows, columns, widths), (inner, outer) = form.dtype, form.wide, plan[:3], form.factors(scale)
    slices = max(1, *(T.ceildiv(size, width) for size, width in zip((form.key_size, form.value_size), widths)))
    sides = [tensors["q"], tensors["dout"]], [tensors["k"], tensors["v"]]
    own, other = sides[::-1] if by_keys else sides
    results = [tensors["dk"], tensors["dv"]] if by_keys else [tensors["dq"]]

    @T.macro
    def work(b: Any, own_head: Any, tile: Any, own_slice: Any) -> None:
        own_tiles, other_tiles = ([T.alloc_shared((n, each), dtype) for each in widths] for n in (rows, columns))
        shift, delta, *rests = (T.alloc_shared((columns if by_keys else rows,), wide) for _ in numbers)
        weight, dweight = (T.alloc_fragment((rows, columns), wide) for _ in range(2))
        short_weight = (T.alloc_fragment if plan.by_rows else T.alloc_shared)((rows, columns), dtype)
        dscore = (T.alloc_fragment if plan.by_rows and dq_sums is None else T.alloc_shared)((rows, columns), dtype)
        sums = [T.alloc_fragment((rows, width), wide) for width, _ in zip(widths, results)]
        top, lefts = tile * rows, [own_slice * width for width in widths]

        def load(sources: Any, tiles: Any, head: Any, first: Any) -> None:
            for source, into, left in zip(sources, tiles, lefts):
                T.copy(source[b, head, first, left], into)

        def load_numbers(h: Any, first: Any) -> None:
            for source, into in zip(numbers, (shift, delta, *rests)):
                T.copy(source[b, h, first], into)

        def find_weights(at: Visit) -> None:
            """Turn scores into weights, and the weights' gradients into the scores'."""
            for i, j in T.Parallel(rows, columns):
                query = j if by_keys else i
                if form.scales_first:
                    call = _mods.Call(
                        form.score_mod, (weight[i, j] * scale, *mask.place(at, i, j)), mask.captured, wide
                    )
                    power = (call.result - shift[query]) * outer
                    found = T.exp2(power - rests[0][query] if rests else power)
                    gradient, terms = call.gradients(found * (dweight[i, j] - delta[query]), learned)
                    if learned and own_slice == 0 and mask.sees(at, i, j):
                        for array, indices, term in terms:
                            T.atomic_add(tensors[f"dcaptured{array}"][indices], term)
                    weight[i, j], dweight[i, j] = found, gradient
                else:
                    weight[i, j] = T.exp2(weight[i, j] * inner - shift[query])
                    dweight[i, j] = weight[i, j] * (dweight[i, j] - delta[query])
            mask.hide(at, [weight, dweight], 0)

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
                at = walk.visit(step)
                if by_keys:
                    load_numbers(h, at.start)
                for n, product in enumerate((weight, dweight)):
                    places = (own[n], b, own_head, top), (other[n], b, other_head, at.start)
                    dot_products(*places, own_tiles[n], other_tiles[n], product, plan.policy, slices > 1)
                find_weights(at)
                if slices > 1:
                    load(own[:1], own_tiles, own_head, top)
                    load(other, other_tiles, other_head, at.start)
                if by_keys:
                    T.copy(weight, short_weight)
                T.copy(dweight, dscore)
                if by_keys:
                    mask.weigh(at, short_weight, other_tiles[1], sums[1])
                mask.weigh(at, dscore, other_tiles[0], sums[0])
                if dq_sums is not None:
                    dq_part = T.alloc_fragment((columns, widths[0]), wide)
                    T.gemm(dscore, own_tiles[0], dq_part, transpose_A=True, clear_accum=True)
                    queries = slice(at.start, at.start + columns)
                    T.atomic_add(dq_sums[b, h, queries, lefts[0] : lefts[0] + widths[0]], dq_part)
        for i, j in T.Parallel(rows, widths[0]):
            sums[0][i, j] *= scale
        for each, result, left in zip(sums, results, lefts):
            T.copy(each, result[b, own_head, top, left])

    mask.launch(list(zip(results, widths)), slices, work)


@T.macro
def _by_hand(mask: Mask, plan: Plan, tensors: Any, scale: Any, numbers: list[Any], dq_sums: Any, counter: Any) -> None:
    form, names = mask.form, ("dk", "dv") if plan.parts_groups else ()
    parts = {name: T.alloc_global((BATCH, HEADS, KEYS, tensors[name].shape[3]), form.dtype) for name in names}
    hopper.differentiate(mask, tensors | parts, scale, numbers, dq_sums, counter, plan.sm_count, plan.parts_groups)
    if parts:
        with T.Kernel(T.ceildiv(KEYS, _PREPARED), KEY_HEADS, BATCH, threads=256) as (block, head, b):
            rows = slice(block * _PREPARED, (block + 1) * _PREPARED)
            for name, part in parts.items():
                total = T.zeros((_PREPARED, part.shape[3]), form.wide)
                for member in range(form.group):
                    total += part[b, head * form.group + member, rows, :]
                tensors[name][b, head, rows, :] = total


@cache
def backward_kernel(form: Form, plan: Plan, learned: tuple[int, ...]) -> Any:
    """`learned` are the captured arrays that need gradients, which it adds to."""
    wide = form.wide
    kinds = form.tensors("q", "k", "v", "out", "dout", "dq", "dk", "dv") | {"dlse": form.per_query()} | form.logs()
    kinds |= form.tables() | {f"dcaptured{at}": T.Tensor(form.captured_shape(at), wide) for at in learned}

    @T.prim_func
    def attention_backward(scale: wide, low: T.int32, high: T.int32, **tensors: kinds) -> None:
        shape = BATCH, HEADS, _padded_queries(), plan.by_keys.widths[0] if plan.sm_count else form.key_size
        dq_sums = None if plan.by_queries else T.alloc_global(shape, wide)
        counter = T.alloc_global((1,), T.int32) if plan.sm_count else None
        bounds = Bounds(form, tensors, low, high, [True, False])
        mask, numbers = Mask(bounds, plan.by_keys, by_keys=True), _prepare(form, tensors, scale, dq_sums, counter)
        if plan.sm_count:
            _by_hand(mask, plan, tensors, scale, numbers, dq_sums, counter)
        else:
            _differentiate(mask, tensors, scale, numbers, learned, dq_sums)
        if plan.by_queries:
            _differentiate(Mask(bounds, plan.by_queries), tensors, scale, numbers)
        else:
            with T.Kernel(T.ceildiv(QUERIES, _PREPARED), HEADS, BATCH) as (block, h, b):
                for i, j in T.Parallel(_PREPARED, form.key_size):
                    row, column = hopper.place_in_sums(i, j, shape[3]) if plan.sm_count else (i, j)
                    tensors["dq"][b, h, block * _PREPARED + i, j] = (
                        dq_sums[b, h, block * _PREPARED + row, column] * scale
                    )
        for by_keys in (True, False) if form.may_part_sequences else ():
            _differentiate(Repair(bounds, plan.by_keys, min(plan.by_keys[:2]), by_keys), tensors, scale, numbers)

    # A persistent block would leave no shared memory for the results, or for TMA to add dq from.
    return compile_lazily(attention_backward, fast_math=form.dtype.bytes == 2, persistent=False)
