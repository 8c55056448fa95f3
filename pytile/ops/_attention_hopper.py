"""Attention on sm_90a, warp-specialised by hand, after FlashAttention-3 (Shah et al.).

A persistent block has one thread that loads, three warps that store, and two to four warpgroups with 64 queries each. A
warpgroup starts the GEMMs of the next scores and of the last weights together, and takes the softmax while
the second runs. That goes on from one tile of queries into the next, so a block's very first GEMM
is of zeros. The warpgroups take turns at starting, so one's softmax also hides behind the others'
GEMMs.

With no mask or a causal one, the blocks have equal shares, and walk the keys from the last tile back, so that masks
come first. Packed sequences and a `mask_mod` have tiles of any length, which the blocks take from a queue.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops._arrays import REMEMBERED_SHAPES
from pytile.ops._attention_forms import BATCH, HEADS, KEYS, LOG2E, QUERIES, AttentionConfig, Form
from pytile.ops._attention_forward import repair
from pytile.ops._attention_masks import Bounds, Mask, Visit, Walk
from pytile.ops._attention_queue import TileQueue
from pytile.ops._compile import compile_lazily
from pytile.ops._stages import StageBuffer, warp_arrives
from pytile.target import WARP, WARPGROUP

MAX_SIZE = 256  # of a head
_STORERS = WARPGROUP - WARP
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


def serves(form: Form, high: int) -> bool:
    """A window, or a causal mask that is not on the diagonal, is left to the plain kernel."""
    is_simple = not (form.is_bounded[0] or high)
    return form.key_size == form.value_size and not form.scales_first and (form.may_part_sequences or is_simple)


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
def choose_plan(
    heads: int, length: int, size: int, causal: bool, sm_count: int, is_queued: bool = False
) -> tuple[HopperAttentionConfig, int]:
    """The plan, and the number of its blocks. Only two warpgroups have registers for any mask."""

    def items(plan: HopperAttentionConfig) -> int:
        return heads * _items_of_head(T.ceildiv(length, plan.rows), causal and not is_queued)

    def time(plan: HopperAttentionConfig) -> float:
        return T.ceildiv(items(plan), sm_count) * plan.rows / _SPEEDS[plan.groups]

    best = plans(size)[0] if is_queued else min(plans(size), key=time)
    return best, min(items(best), sm_count)


def _items_of_head(tiles: Any, causal: bool) -> Any:
    """Under a causal mask an item is a late tile of queries and an early one, so that all items take as long."""
    return T.ceildiv(tiles, 2) if causal else tiles


def _place(head: Any) -> list[Any]:
    """The batch and the head, from a head's number among all. The clamps show TMA that neither is negative."""
    parts = divmod(T.uint32(head), T.uint32(T.max(HEADS, 1)))
    return [T.clamp(T.int32(each), 0, most) for each, most in zip(parts, (BATCH, HEADS))]


class _Shares:
    """Equal shares of the tiles of queries, with no mask or a causal one."""

    def __init__(self, plan: HopperAttentionConfig, causal: bool, block: Any, blocks: Any) -> None:
        self.plan, self.causal, self.block, self.blocks = plan, causal, block, blocks

    def _keys_seen(self, queries: Any) -> Any:
        return T.min(KEYS, queries) if self.causal else KEYS

    @T.macro
    def for_each_tile(self, work: Callable[[Any, Any, Walk], None], loads: bool = False) -> None:
        """Call `work(head, tile of queries, walk)`, where the heads of the whole batch are counted through."""
        causal, (rows, columns) = self.causal, (self.plan.rows, self.plan.columns)
        tiles, halves = T.ceildiv(QUERIES, rows), 2 if causal else 1
        per_head = T.int32(T.max(_items_of_head(tiles, causal), 1))
        place = T.alloc_var(T.int32, init=self.block * halves)  # all that lasts through the work, to spare registers
        while place < BATCH * HEADS * per_head * halves:
            item, half = divmod(place, halves)
            head = T.int32(T.uint32(item) // T.uint32(per_head))
            early = item - head * per_head
            late = T.int32(tiles) - 1 - early
            tile = T.clamp(T.if_then_else(half == 0, late, early), 0, tiles)
            place += T.if_then_else(causal and half == 0 and early < late, 1, self.blocks * halves - half)
            steps = T.ceildiv(self._keys_seen((tile + 1) * rows), columns)
            work(head, tile, Walk(1 - steps, 1, partial(self._visit, tile * rows)))

    def _visit(self, top: Any, step: Any) -> Visit:
        return Visit(0, 0, top, -step * self.plan.columns)

    @T.macro
    def hide(self, at: Visit, score: Any, is_first: bool) -> None:
        rows, columns = self.plan.rows, self.plan.columns
        if is_first or (self.causal and rows != columns):
            if at.start + columns > self._keys_seen(at.top + 1):
                for i, j in T.Parallel(rows, columns):
                    if j >= self._keys_seen(at.top + i + 1) - at.start:
                        score[i, j] = -math.inf


class _Queued:
    """The same for any mask."""

    def __init__(self, mask: Mask, counter: Any, block: Any, blocks: Any) -> None:
        self.mask, self.block, self.tiles = mask, block, T.ceildiv(QUERIES, mask.rows)
        self.queue = TileQueue(HEADS, self.tiles, True, counter, blocks, mask.plan.threads + _STORERS)

    def for_each_tile(self, work: Callable[[Any, Any, Walk], None], loads: bool = False) -> None:
        def last_first(b: Any, h: Any, number: Any) -> None:
            tile = T.max(self.tiles - 1 - number, 0)
            work(T.int32(b * HEADS + h), tile, self.mask.walk(b, h, tile))

        self.queue.deal(self.block, last_first) if loads else self.queue.take(last_first)

    def hide(self, at: Visit, score: Any, is_first: bool) -> None:
        self.mask.hide(at, [score], -math.inf)


@cache
def attention_kernel(form: Form, plan: HopperAttentionConfig, gives_lse: bool = False) -> Any:
    """For a form that it `serves`. Each tile of queries takes one step at least."""
    dtype, group, causal, is_queued = form.dtype, form.group, form.is_bounded[1], form.may_part_sequences
    rows, (groups, columns, width) = plan.rows, plan[:3]
    kinds = form.tensors("q", "k", "v", "out") | (form.logs() if gives_lse else {}) | form.tables()
    is_wide = width > 128  # and leaves shared memory room for only half of the results
    registers = (40, 232) if is_queued else _REGISTERS[groups]
    pieces = tuple(range(1 + is_wide))
    piece = width // len(pieces)
    # The values' GEMM ends soon after the maximum, and the work that waits for it can run among the exponentials.
    waits_early = not is_wide
    # In registers, which spares shared memory's bandwidth. Without a mask, ptxas then has none for the log-sum-exp.
    holds_queries = groups == 2 and not (is_wide or is_queued) and (causal or not gives_lse)

    @T.macro
    def load(tensors: Any, buffers: list[StageBuffer], tiles: _Shares | _Queued) -> None:
        (queries, keys, values), (q, k, v) = buffers, (tensors[name] for name in "qkv")
        owed = T.alloc_local((3,), T.int32)  # the place of the values that are due; beyond the batch, they are zeros
        owed[0], owed[1], owed[2] = BATCH, 0, 0

        @T.macro
        def load_tile(head: Any, tile: Any, walk: Walk) -> None:
            b, h = _place(head)
            queries.fill(q[b, h, tile * rows, 0])
            for step in range(walk.begin, T.max(walk.end, walk.begin + 1)):
                start = walk.visit(step).start
                keys.fill(k[b, h // group, start, 0])
                values.fill(v[owed[0], owed[1], owed[2], 0])
                owed[0], owed[1], owed[2] = b, h // group, start

        tiles.for_each_tile(load_tile, loads=True)
        values.fill(v[owed[0], owed[1], owed[2], 0])

    @T.macro
    def store(out: Any, results: _Results, tiles: _Shares | _Queued) -> None:
        turn = T.alloc_local((1,), T.int32)
        turn[0] = 0

        @T.macro
        def store_tile(head: Any, tile: Any, _: Walk) -> None:
            b, h = _place(head)
            for at in pieces:
                T.barrier_wait(results.full, turn[0])
                T.copy(results.tile, out[b, h, tile * rows, at * piece])
                warp_arrives(results.empty)
                turn[0] ^= 1

        tiles.for_each_tile(store_tile)

    @T.macro
    def attend(
        results: _Results, lse: Any, scale: Any, buffers: list[StageBuffer], turns: Any, tiles: _Shares | _Queued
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
        def softmax(is_first: bool) -> None:
            if not is_first:
                T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=is_first)
            for i in T.Parallel(rows):
                shift[i] = T.if_then_else(peak[i] == -T.infinity(T.float32), 0, peak[i] * scale)
                if not is_first:
                    decay[i] = T.exp2(decay[i] * scale - shift[i])
            if waits_early and not is_first:
                finish_values()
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
                norm[i] = 0 if is_queued and norm[i] == 0 else 1 / norm[i]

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
        def attend_tile(head: Any, tile: Any, walk: Walk) -> None:
            queries.wait()
            if holds_queries:
                T.copy(queries.tile(), held)
                queries.advance()
                queries.release(by_threads=True)
            find_scores()
            find_norm()
            tiles.hide(walk.visit(walk.begin), score, is_first=True)
            softmax(is_first=True)
            finish_values()
            T.copy(score, weight)
            hand_over(queries.uses + holds_queries)
            T.clear(sums)
            last[0], last[1] = head, tile
            for step in range(walk.begin + 1, walk.end):
                find_scores()
                tiles.hide(walk.visit(step), score, is_first=False)
                softmax(is_first=False)
                if not waits_early:
                    finish_values()
                for i, j in T.Parallel(rows, width):
                    sums[i, j] *= decay[i]
                T.copy(score, weight)
            if not holds_queries:
                queries.advance()
                queries.release()

        tiles.for_each_tile(attend_tile)
        start_values()
        T.wait_wgmma(0)
        find_norm()
        hand_over(queries.uses)

    @T.prim_func
    def attention(scale: T.float32, low: T.int32, high: T.int32, blocks: T.int32, **tensors: kinds) -> None:
        lse = T.reshape(tensors["lse"], (BATCH * HEADS, QUERIES)) if gives_lse else None
        bounds, factor = Bounds(form, tensors, low, high, [False]), scale * LOG2E
        mask = Mask(bounds, AttentionConfig(rows, columns, (width, width), groups * WARPGROUP))
        counter = T.alloc_global((1,), T.int32) if is_queued else None
        if is_queued:
            with T.Kernel(1, threads=WARP):
                T.clear(counter)
        with T.Kernel(blocks, threads=WARPGROUP * (1 + groups)) as block:
            tiles = _Queued(mask, counter, block, blocks) if is_queued else _Shares(plan, causal, block, blocks)
            readers = groups * (WARPGROUP if holds_queries else 4)
            buffers = [StageBuffer(1 if holds_queries or is_wide else 2, [(rows, width)], dtype, readers)]
            buffers += [StageBuffer(4 if groups == 4 else 2, [(columns, width)], dtype, 4 * groups) for _ in "kv"]
            turns = T.alloc_barrier([4] * groups)
            results = _Results(
                T.alloc_shared((rows, piece), dtype),
                T.alloc_barrier(groups * WARPGROUP),
                T.alloc_barrier(_STORERS // WARP),
            )
            thread = T.get_thread_binding()
            if thread < WARP:
                T.set_max_nreg(registers[0], 0)
                if thread == 0:
                    load(tensors, buffers, tiles)
            elif thread < WARPGROUP:
                T.set_max_nreg(registers[0], 0)
                store(tensors["out"], results, tiles)
            with T.ws(*range(1, 1 + groups)):
                T.set_max_nreg(registers[1], 1)
                attend(results, lse, factor, buffers, turns, tiles)
        repair(bounds, mask.plan, scale)

    # Fast math only flushes weights that are 2^126 times smaller than the largest.
    return compile_lazily(attention, fast_math=True, matrix_loads=False)  # ldmatrix for the queries would spill
