"""Attention on sm_90a, warp-specialised by hand, after FlashAttention-3 (Shah et al.).

A persistent block has one thread that loads, three warps that store, and two to four warpgroups with 64 queries each. A
warpgroup starts the GEMMs of the next scores and of the last weights together, and takes the softmax while
the second runs. That goes on from one tile of queries into the next, so a block's very first GEMM
is of zeros. The warpgroups take turns at starting, so one's softmax also hides behind the others'
GEMMs. Keys are walked from the last tile back, so that masks come first.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import REMEMBERED_SHAPES
from pytile.ops._compile import compile_lazily
from pytile.ops._stages import StageBuffer, warp_arrives
from pytile.target import WARP, WARPGROUP

MAX_SIZE = 256  # of a head
# By the number of warpgroups: the registers of the loading threads and of the others, and the speed at small heads,
# where a softmax takes longer than one other warpgroup's GEMMs.
_REGISTERS = {2: (24, 240), 3: (32, 160), 4: (32, 112)}
_SPEEDS = {2: 1.0, 3: 1.2, 4: 1.11}


class HopperAttentionConfig(NamedTuple):
    groups: int
    columns: int  # keys of a tile
    width: int  # the head size, padded

    @property
    def rows(self) -> int:
        return 64 * self.groups


class _Results(NamedTuple):
    """A shared tile on its way to the warps that store, so that the others need never meet."""

    tile: Any
    full: Any
    empty: Any


def plans(size: int) -> list[HopperAttentionConfig]:
    """Those that registers and shared memory have room for."""
    width = T.ceildiv(size, 32) * 32
    if width <= 64:
        return [
            HopperAttentionConfig(2, 128, width),
            HopperAttentionConfig(3, 128, width),
            HopperAttentionConfig(4, 64, width),
        ]
    return [HopperAttentionConfig(2, 128 if width <= 128 else 96 if width <= 192 else 64, width)]


@lru_cache(REMEMBERED_SHAPES)
def choose_plan(heads: int, length: int, size: int, causal: bool, sm_count: int) -> tuple[HopperAttentionConfig, int]:
    """The plan, and the number of its blocks."""

    def items(plan: HopperAttentionConfig) -> int:
        return heads * _items_of_head(T.ceildiv(length, plan.rows), causal)

    def time(plan: HopperAttentionConfig) -> float:
        return T.ceildiv(items(plan), sm_count) * plan.rows / _SPEEDS[plan.groups]

    best = min(plans(size), key=time)
    return best, min(items(best), sm_count)


def _items_of_head(tiles: Any, causal: bool) -> Any:
    """Under a causal mask an item is a late tile of queries and an early one, so that all items take as long."""
    return T.ceildiv(tiles, 2) if causal else tiles


@cache
def attention_kernel(
    dtype: DType, size: int, group: int, causal: bool, plan: HopperAttentionConfig, gives_lse: bool = False
) -> Any:
    """Its `scale` is positive, and includes log2(e)."""
    heads, key_heads, length, key_length = (T.dynamic(name) for name in ("heads", "key_heads", "length", "key_length"))
    like_q, like_k = T.Tensor((heads, length, size), dtype), T.Tensor((key_heads, key_length, size), dtype)
    rows, (groups, columns, width) = plan.rows, plan[:3]
    tiles, optional = T.ceildiv(length, rows), {"lse": T.Tensor((heads, length), T.float32)} if gives_lse else {}
    is_wide = width > 128  # and leaves shared memory room for only half of the results
    pieces = tuple(range(1 + is_wide))
    piece = width // len(pieces)
    # In registers, which spares shared memory's bandwidth. Without a mask, ptxas then has none for the log-sum-exp.
    holds_queries = groups == 2 and not is_wide and (causal or not gives_lse)

    def keys_seen(queries: Any) -> Any:
        return T.min(key_length, queries) if causal else key_length

    @T.macro
    def for_each_tile(block: Any, blocks: Any, work: Callable[[Any, Any, Any], None]) -> None:
        """Call `work(head, tile of queries, number of key tiles)` for the block's share."""
        per_head, halves = T.int32(T.max(_items_of_head(tiles, causal), 1)), 2 if causal else 1
        place = T.alloc_var(T.int32, init=block * halves)  # all that lasts through the work, to spare registers
        while place < heads * per_head * halves:
            item, half = divmod(place, halves)
            head = T.int32(T.uint32(item) // T.uint32(per_head))
            early = item - head * per_head
            late = T.int32(tiles) - 1 - early
            tile = T.clamp(T.if_then_else(half == 0, late, early), 0, tiles)
            place += T.if_then_else(causal and half == 0 and early < late, 1, blocks * halves - half)
            work(head, tile, T.ceildiv(keys_seen((tile + 1) * rows), columns))

    @T.macro
    def load(q: Any, k: Any, v: Any, buffers: list[StageBuffer], block: Any, blocks: Any) -> None:
        queries, keys, values = buffers
        owed = T.alloc_local((1,), T.int32)  # the head whose first values are due; beyond the last, they are zeros
        owed[0] = key_heads

        @T.macro
        def load_tile(head: Any, tile: Any, steps: Any) -> None:
            queries.fill(q[head, tile * rows, 0])
            keys.fill(k[head // group, (steps - 1) * columns, 0])
            values.fill(v[owed[0], 0, 0])
            for step in range(steps - 1, 0, -1):
                keys.fill(k[head // group, (step - 1) * columns, 0])
                values.fill(v[head // group, step * columns, 0])
            owed[0] = head // group

        for_each_tile(block, blocks, load_tile)
        values.fill(v[owed[0], 0, 0])

    @T.macro
    def store(out: Any, results: _Results, block: Any, blocks: Any) -> None:
        turn = T.alloc_local((1,), T.int32)
        turn[0] = 0

        @T.macro
        def store_tile(head: Any, tile: Any, _: Any) -> None:
            for at in pieces:
                T.barrier_wait(results.full, turn[0])
                T.copy(results.tile, out[T.max(head, 0), tile * rows, at * piece])  # so TMA sees no negative start
                warp_arrives(results.empty)
                turn[0] ^= 1

        for_each_tile(block, blocks, store_tile)

    @T.macro
    def attend(
        results: _Results, lse: Any, scale: Any, buffers: list[StageBuffer], turns: Any, block: Any, blocks: Any
    ) -> None:
        queries, keys, values = buffers
        score, weight = T.alloc_fragment((rows, columns), T.float32), T.alloc_fragment((rows, columns), dtype)
        sums = T.alloc_fragment((rows, width), T.float32)
        held = T.alloc_fragment((rows, width), dtype) if holds_queries else None
        peak, shift, decay, norm = (T.alloc_fragment((rows,), T.float32) for _ in range(4))
        totals = T.alloc_fragment((rows, 8), T.float32)  # each thread's own, until a tile ends
        side = T.get_thread_binding() // WARPGROUP - 1
        last = T.alloc_local((2,), T.int32)  # the head and the tile that `sums` belongs to
        last[0], last[1] = -1, 0
        for fragment in (weight, sums, totals, shift):
            T.clear(fragment)

        def start_values() -> None:
            values.wait()
            T.wgmma_gemm(weight, values.tile(), sums)

        def find_scores() -> None:
            """The next keys' scores. The GEMM of the last weights and their values is left in flight."""
            keys.wait()
            T.barrier_wait(turns[side], keys.uses + T.if_then_else(side == 0, 1, 0))
            left = held if holds_queries else queries.tile()
            T.wgmma_gemm(left, keys.tile(), score, transpose_B=True, clear_accum=True)
            start_values()
            warp_arrives(turns[(side + 1) % groups])
            T.wait_wgmma(1)
            keys.advance()
            keys.release()

        def finish_values() -> None:
            T.wait_wgmma(0)
            values.advance()
            values.release()

        @T.macro
        def mask(first: Any, start: Any) -> None:
            if start + columns > keys_seen(first + 1):
                for i, j in T.Parallel(rows, columns):
                    if j >= keys_seen(first + i + 1) - start:
                        score[i, j] = -T.infinity(T.float32)

        @T.macro
        def softmax(is_first: bool) -> None:
            if not is_first:
                T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=is_first)
            for i in T.Parallel(rows):
                shift[i] = T.if_then_else(peak[i] == -T.infinity(T.float32), 0, peak[i] * scale)
                if not is_first:
                    decay[i] = T.exp2(decay[i] * scale - shift[i])
            for i, j in T.Parallel(rows, columns):
                score[i, j] = T.exp2(score[i, j] * scale - shift[i])
            for i, j in T.Parallel(rows, 8):
                first, *others = (score[i, j + column] for column in range(0, columns, 8))
                totals[i, j] = sum(others, first if is_first else totals[i, j] * decay[i] + first)

        @T.macro
        def find_norm() -> None:
            T.reduce_sum(totals, norm, dim=1)
            for i in T.Parallel(rows):
                if gives_lse:  # before the first tile the head is -1, so nothing is written
                    lse[last[0], last[1] * rows + i] = (shift[i] + T.log2(norm[i])) * math.log(2)
                norm[i] = 1 / norm[i]

        @T.macro
        def hand_over(finished: Any) -> None:
            """The last of the tiles that are `finished`, of whose number only the low bit counts."""
            if last[0] >= 0:
                for at in pieces:
                    T.barrier_wait(results.empty, (finished + 1) * len(pieces) + at + 1)
                    for i, j in T.Parallel(rows, piece):
                        results.tile[i, j] = sums[i, at * piece + j] * norm[i]
                    T.barrier_arrive(results.full)

        @T.macro
        def attend_tile(head: Any, tile: Any, steps: Any) -> None:
            queries.wait()
            if holds_queries:
                T.copy(queries.tile(), held)
                queries.advance()
                queries.release(by_threads=True)
            find_scores()
            find_norm()
            mask(tile * rows, (steps - 1) * columns)
            softmax(is_first=True)
            finish_values()
            T.copy(score, weight)
            hand_over(queries.uses + holds_queries)
            T.clear(sums)
            last[0], last[1] = head, tile
            for step in range(steps - 2, -1, -1):
                find_scores()
                if causal and rows != columns:
                    mask(tile * rows, step * columns)
                softmax(is_first=False)
                finish_values()
                for i, j in T.Parallel(rows, width):
                    sums[i, j] *= decay[i]
                T.copy(score, weight)
            if not holds_queries:
                queries.advance()
                queries.release()

        for_each_tile(block, blocks, attend_tile)
        start_values()
        T.wait_wgmma(0)
        find_norm()
        hand_over(queries.uses)

    @T.prim_func
    def attention(
        q: like_q, k: like_k, v: like_k, out: like_q, blocks: T.int32, scale: T.float32, **more: optional
    ) -> None:
        with T.Kernel(blocks, threads=WARPGROUP * (1 + groups)) as block:
            readers = groups * (WARPGROUP if holds_queries else 4)
            buffers = [StageBuffer(1 if holds_queries or is_wide else 2, [(rows, width)], dtype, readers)]
            buffers += [StageBuffer(4 if groups == 4 else 2, [(columns, width)], dtype, 4 * groups) for _ in "kv"]
            turns = T.alloc_barrier([4] * groups)
            results = _Results(
                T.alloc_shared((rows, piece), dtype), T.alloc_barrier(groups * WARPGROUP), T.alloc_barrier(3)
            )
            thread = T.get_thread_binding()
            if thread < WARP:
                T.set_max_nreg(_REGISTERS[groups][0], 0)
                if thread == 0:
                    load(q, k, v, buffers, block, blocks)
            elif thread < WARPGROUP:
                T.set_max_nreg(_REGISTERS[groups][0], 0)
                store(out, results, block, blocks)
            with T.ws(*range(1, 1 + groups)):
                T.set_max_nreg(_REGISTERS[groups][1], 1)
                attend(results, more.get("lse"), scale, buffers, turns, block, blocks)

    # Fast math only flushes weights that are 2^126 times smaller than the largest.
    return compile_lazily(attention, fast_math=True, matrix_loads=False)  # ldmatrix for the queries would spill
