"""The main launch of attention's backward pass on sm_90a, warp-specialised by hand, for heads of up to 128.

A persistent block has one thread that loads, and two warpgroups with 64 keys each. Scores have the keys as their rows,
so the weights and the scores' gradients go from registers into the GEMMs of dv and dk. Only dq's GEMM needs what both
warpgroups have found, and it runs a trip late. So they drift apart, and one's arithmetic runs beside the other's GEMMs.
The threads add to dq from their registers, which leaves shared memory room for a third stage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytile.language as T
from pytile.ops._attention_forms import BATCH, HEADS, KEY_HEADS, KEYS, LOG2E, QUERIES, AttentionConfig, Form
from pytile.ops._attention_masks import Mask, Visit
from pytile.ops._attention_queue import TileQueue
from pytile.ops._stages import StageBuffer, warp_arrives
from pytile.target import WARP, WARPGROUP

MAX_SIZE = 128  # of a head
_ROWS, _SIDES = 64, 2  # of a warpgroup, and the warpgroups
_EVERY = slice(None)
_PARTING = 1.15  # the cost of parting a group, as a factor


def choose_plan(form: Form) -> AttentionConfig:
    width = max(form.widths(64))
    return AttentionConfig(_SIDES * _ROWS, 128 if width == 64 else 64, (width, width), _SIDES * WARPGROUP, 3)


def parts_groups(form: Form, key_heads: int, keys: int, sm_count: int) -> bool:
    """Whether each query head of a group should have blocks of its own, whose results another launch sums.

    Under a causal mask, blocks that went through a group would soon be at different heads, too many for L2.
    """
    if form.is_bounded == (False, True) and not form.may_part_sequences:
        return form.group > 1
    tiles = key_heads * T.ceildiv(keys, _SIDES * _ROWS)
    return _PARTING * T.ceildiv(tiles * form.group, sm_count) < T.ceildiv(tiles, sm_count) * form.group


def place_in_sums(i: Any, j: Any, width: int) -> tuple[Any, Any]:
    """Where an element lies in the sums of dq. Each 16 x 8 are together, so that a warp adds to whole lines of L2."""
    return i // 16 * 16 + j // 8 * (128 // width) + i % 16 * 8 // width, i % 16 * 8 % width + j % 8


def _release(buffer: StageBuffer) -> None:
    buffer.advance()
    T.sync_warp()  # since its threads have read numbers from the stage
    buffer.release()


@T.macro
def differentiate(
    mask: Mask, tensors: Any, scale: Any, numbers: Sequence[Any], dq_sums: Any, counter: Any, sm_count: int, parts: bool
) -> None:
    """If it `parts` the groups, dk and dv have all the query heads."""
    dtype, group, (rows, columns, (width, _)) = mask.form.dtype, mask.form.group, mask.plan[:3]
    heads, members, tiles = HEADS if parts else KEY_HEADS, 1 if parts else group, T.ceildiv(KEYS, rows)
    blocks = T.min(BATCH * heads * tiles, sm_count)

    @T.macro
    def for_each_visit(b: Any, head: Any, tile: Any, work: Callable[[Visit], None]) -> None:
        for member in T.serial(members) if members != 1 else [0]:
            walk = mask.walk(b, head * members + member, tile, masks_overhang=True)
            for step in range(walk.begin, walk.end):
                work(walk.visit(step))

    with T.Kernel(blocks, threads=(1 + _SIDES) * WARPGROUP) as block:
        warps, stage = _SIDES * WARPGROUP // WARP, [(columns, width), (columns,)]
        keys, values = (StageBuffer(1, [(rows, width)], dtype, warps) for _ in range(2))
        queries, douts = (StageBuffer(mask.plan.stages, stage, [dtype, T.float32], warps) for _ in range(2))
        dscores = T.alloc_shared((2, rows, columns), dtype)
        written, read = T.alloc_barrier([_SIDES * WARPGROUP] * 2), T.alloc_barrier([warps] * 2)
        queue = TileQueue(heads, tiles, mask.is_bounded[0], counter, blocks, _SIDES * WARPGROUP)

        def load_queries(at: Visit) -> None:
            queries.fill(tensors["q"][at.b, at.h, at.start, 0], numbers[0][at.b, at.h, at.start])
            douts.fill(tensors["dout"][at.b, at.h, at.start, 0], numbers[1][at.b, at.h, at.start])

        def load(b: Any, head: Any, tile: Any) -> None:
            for buffer, name in (values, "v"), (keys, "k"):
                buffer.fill(tensors[name][b, head * members // group, tile * rows, 0])
            for_each_visit(b, head, tile, load_queries)

        @T.macro
        def compute(side: int) -> None:
            weight, dweight = (T.alloc_fragment((_ROWS, columns), T.float32) for _ in range(2))
            short_weight, dscore = (T.alloc_fragment((_ROWS, columns), dtype) for _ in range(2))
            dk, dv = (T.alloc_fragment((_ROWS, width), T.float32) for _ in range(2))
            dq, own = T.alloc_fragment((_ROWS, _ROWS), T.float32), slice(side * _ROWS, (side + 1) * _ROWS)
            down, across = (slice(0, _ROWS), own)[:: 1 if columns == _ROWS else -1]  # its part of a tile of dq
            trips = T.alloc_local((1,), T.int32)
            owed = T.alloc_local((2,), T.int32)  # the head and the tile of queries that the last trip had, or -1
            trips[0] = 0

            def start_dq(trip: Any) -> None:
                T.barrier_wait(written[trip % 2], trip // 2)
                T.wgmma_gemm(dscores[trip % 2, :, down], keys.tile(0, (_EVERY, across)), dq, True, clear_accum=True)

            @T.macro
            def add_dq(b: Any) -> None:
                warp_arrives(read[(trips[0] + 1) % 2])
                h, top = T.max(owed[0], 0), T.clamp(owed[1], 0, QUERIES // columns) * columns + down.start
                if (b < BATCH) & (h < HEADS) & (top + _ROWS <= dq_sums.shape[2]):  # one test for all the elements
                    for i, j in T.Parallel(_ROWS, _ROWS):
                        row, column = place_in_sums(i, across.start + j, width)
                        T.atomic_add(dq_sums[b, h, top + row, column], dq[i, j])

            @T.macro
            def visit(at: Visit) -> None:
                for fixed, moving, product in (keys, queries, weight), (values, douts, dweight):
                    moving.wait()
                    T.wgmma_gemm(fixed.tile(0, (own, _EVERY)), moving.tile(), product, False, True, clear_accum=True)
                T.wait_wgmma(1)
                for i, j in T.Parallel(_ROWS, columns):
                    weight[i, j] = T.exp2(weight[i, j] * (scale * LOG2E) - queries.tile(1, [j]))
                T.wait_wgmma(0)
                for i, j in T.Parallel(_ROWS, columns):
                    dweight[i, j] = weight[i, j] * (dweight[i, j] - douts.tile(1, [j]))
                mask.hide(at._replace(top=at.top + own.start), [weight, dweight], 0)
                T.copy(weight, short_weight)
                T.copy(dweight, dscore)
                T.wgmma_gemm(short_weight, douts.tile(), dv)
                now = T.bind(trips[0])
                T.barrier_wait(read[now % 2], now // 2 + 1)
                T.copy(dscore, dscores[now % 2, own, :])
                T.barrier_arrive(written[now % 2])
                start_dq(T.if_then_else(owed[0] < 0, now, (now + 3) % 4))  # in a branch, ptxas would serialise it
                T.wgmma_gemm(dscore, queries.tile(), dk)
                T.wait_wgmma(1)
                _release(douts)
                if owed[0] >= 0:
                    add_dq(at.b)
                owed[0], owed[1] = at.h, at.start // columns
                T.wait_wgmma(0)
                _release(queries)
                trips[0] = (now + 1) % 4

            @T.macro
            def own_keys(b: Any, head: Any, tile: Any) -> None:
                T.clear(dk)
                T.clear(dv)
                owed[0] = -1
                keys.wait()
                values.wait()
                for_each_visit(b, head, tile, visit)
                _release(values)
                if owed[0] >= 0:
                    start_dq((trips[0] + 3) % 4)
                    T.wait_wgmma(0)
                    add_dq(b)
                _release(keys)
                results = T.alloc_shared((_ROWS, width), dtype)
                for name, sums, factor in ("dv", dv, 1), ("dk", dk, scale):
                    for i, j in T.Parallel(_ROWS, width):
                        results[i, j] = sums[i, j] * factor
                    T.copy(results, tensors[name][b, head, tile * rows + own.start, 0])

            queue.take(own_keys)

        with T.ws(0):
            T.set_max_nreg(24, 0)
            if T.get_thread_binding() == 0:
                queue.deal(block, load)
        for side in tuple(range(_SIDES)):
            with T.ws(1 + side):
                T.set_max_nreg(240, 1)
                compute(side)
