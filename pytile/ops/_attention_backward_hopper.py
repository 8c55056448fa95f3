"""The main launch of attention's backward pass on sm_90a, warp-specialised by hand, for heads of up to 128.

A persistent block has one thread that loads, and two warpgroups with 64 keys each. Scores have the keys as their rows,
so the weights and the scores' gradients go from registers into the GEMMs of dv and dk. Only dq's GEMM needs what both
warpgroups have found, and it comes last. So they may drift apart, and one's arithmetic runs beside the other's GEMMs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytile.language as T
from pytile.ops._attention_forms import BATCH, HEADS, KEY_HEADS, KEYS, LOG2E, AttentionConfig, Form
from pytile.ops._attention_masks import Mask, Visit
from pytile.ops._attention_queue import TileQueue
from pytile.ops._stages import StageBuffer
from pytile.target import WARP, WARPGROUP

MAX_SIZE = 128  # of a head
_ROWS, _SIDES = 64, 2  # of a warpgroup, and the warpgroups
_EVERY = slice(None)


def choose_plan(form: Form) -> AttentionConfig:
    width = max(form.widths(64))
    return AttentionConfig(_SIDES * _ROWS, 128 if width == 64 else 64, (width, width), _SIDES * WARPGROUP)


def parts_groups(form: Form, key_heads: int, keys: int, sm_count: int) -> bool:
    """Whether the tiles of keys are so few that each query head of a group should have a block of its own."""
    tiles = key_heads * T.ceildiv(keys, _SIDES * _ROWS)

    def time(tiles: int) -> float:
        """Under a causal mask, the first tile takes twice as long as the mean."""
        return max(tiles / sm_count, 2) if form.is_bounded == (False, True) else T.ceildiv(tiles, sm_count)

    return 1.15 * time(tiles * form.group) < time(tiles) * form.group


def row_of_sums(query: Any) -> Any:
    """Where a query lies in the sums of dq, so that the four which half a warp writes meet no bank twice."""
    return query // 8 * 8 + query % 4 * 2 + query % 8 // 4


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
        dscores, written = T.alloc_shared((2, rows, columns), dtype), T.alloc_barrier([_SIDES * WARPGROUP] * 2)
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
            trips[0] = 0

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
                # The other warpgroup wrote the last trip's half after it had read the one before, so that is free.
                half, phase = trips[0] % 2, trips[0] // 2
                T.copy(dscore, dscores[half, own, :])
                T.barrier_arrive(written[half])
                T.wgmma_gemm(dscore, queries.tile(), dk)
                T.barrier_wait(written[half], phase)
                T.wgmma_gemm(dscores[half, :, down], keys.tile(0, (_EVERY, across)), dq, True, clear_accum=True)
                T.wait_wgmma(1)
                _release(douts)
                _release(queries)
                T.wait_wgmma(0)
                terms, top = T.alloc_shared((_ROWS, _ROWS), T.float32), at.start + down.start
                for i, j in T.Parallel(_ROWS, _ROWS):
                    terms[row_of_sums(i), j] = dq[i, j]
                T.atomic_add(dq_sums[at.b, at.h, top : top + _ROWS, across], terms)
                trips[0] += 1

            @T.macro
            def own_keys(b: Any, head: Any, tile: Any) -> None:
                T.clear(dk)
                T.clear(dv)
                keys.wait()
                values.wait()
                for_each_visit(b, head, tile, visit)
                _release(values)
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
