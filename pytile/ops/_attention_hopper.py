"""Attention on sm_90a, with the roles written out, after FlashAttention-3 (Shah et al.).

A persistent block has one thread that loads and two warpgroups with 64 queries each. A warpgroup
starts the next scores and the last weights' product together, and takes the softmax while the
second runs. The two take turns at starting, so one's softmax also hides behind the other's products.
Keys are walked from the last tile back, so only the first step needs a mask.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.jit import compile

ROWS = 128  # queries of a tile; and its keys, so that a causal mask cuts only one tile
_STAGES = 2
MAX_SIZE = 128  # of a head


def work_items(heads: int, length: int, causal: bool) -> int:
    """Under a causal mask an item is a late tile of queries and an early one, so that all items take as long."""
    return heads * T.ceildiv(T.ceildiv(length, ROWS), 2 if causal else 1)


@cache
def attention_kernel(dtype: DType, size: int, group: int, causal: bool) -> Any:
    heads, key_heads, length, key_length = (T.dynamic(name) for name in ("heads", "key_heads", "length", "key_length"))
    like_q, like_k = T.Tensor((heads, length, size), dtype), T.Tensor((key_heads, key_length, size), dtype)
    columns, width = ROWS, -(-size // 64) * 64
    scale, tiles = math.log2(math.e) / math.sqrt(size), T.ceildiv(length, ROWS)

    @T.macro
    def for_each_tile(block: Any, blocks: Any, work: Any) -> None:
        """Call `work(head, first query, number of key tiles)` for the block's share."""
        per_head = work_items(1, length, causal)
        for item in range(block, heads * per_head, blocks):
            head, early = T.max(item // per_head, 0), item % per_head
            late = tiles - 1 - early
            for half in T.serial(T.if_then_else(early < late, 2, 1)) if causal else [0]:
                first = T.clamp(T.if_then_else(half == 0, late, early), 0, tiles) * ROWS
                seen = T.min(key_length, first + ROWS) if causal else key_length
                work(head, first, T.ceildiv(seen, columns))

    @T.prim_func
    def attention(q: like_q, k: like_k, v: like_k, out: like_q, blocks: T.int32) -> None:
        with T.Kernel(blocks, threads=384) as block:
            queries = _Ring(1, ROWS, width, dtype)
            keys, values = (_Ring(_STAGES, columns, width, dtype) for _ in range(2))
            turns = T.alloc_barrier([4, 4])
            thread = T.get_thread_binding()

            @T.macro
            def load(head: Any, first: Any, steps: Any) -> None:
                # A tile of keys is needed a step before its values.
                _load(keys, k[head // group, (steps - 1) * columns, 0])
                _load(queries, q[head, first, 0])
                for step in range(steps - 1, -1, -1):
                    if step > 0:
                        _load(keys, k[head // group, (step - 1) * columns, 0])
                    _load(values, v[head // group, step * columns, 0])

            with T.ws(0):
                T.set_max_nreg(40, 0)
                if thread == 0:
                    for_each_tile(block, blocks, load)

            with T.ws(1, 2):
                T.set_max_nreg(232, 1)
                score, weight = T.alloc_fragment((ROWS, columns), T.float32), T.alloc_fragment((ROWS, columns), dtype)
                sums, o_tile = T.alloc_fragment((ROWS, width), T.float32), T.alloc_shared((ROWS, width), dtype)
                peak, shift, decay, total = (T.alloc_fragment((ROWS,), T.float32) for _ in range(4))
                side, turn = thread // 128 - 1, T.alloc_local((1,), T.int32)
                turn[0] = 1

                @T.macro
                def start_scores() -> None:
                    T.wgmma_gemm(_tile(queries), _await(keys), score, transpose_B=True, clear_accum=True)

                def await_turn() -> None:
                    T.barrier_wait(turns[side], turn[0] + side)

                def pass_turn() -> None:
                    _arrive(turns[1 - side])
                    turn[0] = 1 - turn[0]

                @T.macro
                def softmax() -> None:
                    T.copy(peak, decay)
                    T.reduce_max(score, peak, dim=1, clear=False)
                    for i in T.Parallel(ROWS):
                        shift[i] = T.if_then_else(peak[i] == -T.infinity(T.float32), 0, peak[i] * scale)
                        decay[i] = T.exp2(decay[i] * scale - shift[i])
                        total[i] *= decay[i]
                    for i, j in T.Parallel(ROWS, columns):
                        score[i, j] = T.exp2(score[i, j] * scale - shift[i])
                    T.reduce_sum(score, total, dim=1, clear=False)

                @T.macro
                def attend(head: Any, first: Any, steps: Any) -> None:
                    _await(queries)
                    start_scores()
                    T.clear(sums)
                    T.clear(total)
                    T.fill(peak, -T.infinity(T.float32))
                    T.wait_wgmma(0)
                    _release(keys)
                    start = (steps - 1) * columns
                    for i, j in T.Parallel(ROWS, columns):
                        if start + j >= key_length or (causal and start + j > first + i):
                            score[i, j] = -T.infinity(T.float32)
                    softmax()
                    T.copy(score, weight)
                    await_turn()
                    for _ in range(steps - 1):
                        start_scores()
                        T.wgmma_gemm(weight, _await(values), sums)
                        pass_turn()
                        T.wait_wgmma(1)
                        _release(keys)
                        softmax()
                        T.wait_wgmma(0)
                        _release(values)
                        for i, j in T.Parallel(ROWS, width):
                            sums[i, j] *= decay[i]
                        T.copy(score, weight)
                        await_turn()
                    _release(queries)
                    T.wgmma_gemm(weight, _await(values), sums)
                    pass_turn()
                    T.wait_wgmma(0)
                    _release(values)
                    for i in T.Parallel(ROWS):
                        total[i] = 1 / total[i]
                    for i, j in T.Parallel(ROWS, width):
                        o_tile[i, j] = sums[i, j] * total[i]
                    T.copy(o_tile, out[head, first, 0])

                for_each_tile(block, blocks, attend)

    # Fast math only flushes weights that are 2^126 times smaller than the largest.
    return compile(attention, pass_configs={"tl.enable_fast_math": True})


class _Ring:
    """Stages of a tile with their mbarriers. Each thread counts its uses through two rounds: a stage and a parity."""

    def __init__(self, stages: int, rows: int, columns: int, dtype: DType) -> None:
        self.stages, self.tiles = stages, T.alloc_shared((stages, rows, columns), dtype)
        self.full, self.empty = T.alloc_barrier([1] * stages), T.alloc_barrier([8] * stages)
        self.uses = T.alloc_local((1,), dtypes.int32)
        self.uses[0] = 0

    @property
    def stage(self) -> Any:
        return self.uses[0] % self.stages

    def advance(self) -> None:
        self.uses[0] = (self.uses[0] + 1) % (2 * self.stages)


def _tile(ring: _Ring) -> Any:
    return ring.tiles[ring.stage, :, :]


def _load(ring: _Ring, origin: Any) -> None:
    T.barrier_wait(ring.empty[ring.stage], ring.uses[0] // ring.stages + 1)
    T.tma_copy(origin, _tile(ring), barrier=ring.full[ring.stage])
    T.barrier_arrive(ring.full[ring.stage])
    ring.advance()


def _await(ring: _Ring) -> Any:
    T.barrier_wait(ring.full[ring.stage], ring.uses[0] // ring.stages)
    return _tile(ring)


def _release(ring: _Ring) -> None:
    _arrive(ring.empty[ring.stage])
    ring.advance()


@T.macro
def _arrive(barrier: Any) -> None:
    """One lane arrives for each warp."""
    if T.get_thread_binding() % 32 == 0:
        T.barrier_arrive(barrier)
