"""Scans along the last axis, as one scan of the flat array that restarts at each row.

Tiles are cut at whole vectors and not at rows, so rows of any length move 16 bytes at a time. Each thread walks
a run of its tile twice: for its total, and then, knowing what came before, for its results.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, index_dtype
from pytile.ops._chains import SHORT_TILE_BYTES, THREADS, Chains, Scan, look_back, prefetch
from pytile.ops._compile import compile_lazily
from pytile.ops._window import Window
from pytile.target import VECTOR_BYTES, WARP

_LONE_TILE_BYTES = 28 << 10  # of a single chain, whose blocks wait for the slowest of many loads
_MANY_CHAINS = 16  # of which a short last one leaves few blocks idle


def plan_rows(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel and its scalars. A chain of tiles spans some whole rows, which end on a whole vector."""
    vector, size = VECTOR_BYTES // scan.dtype.bytes, math.prod(lines)
    group, most = math.lcm(lines.length, vector) // vector, tile_bytes // VECTOR_BYTES
    span = max(group, SHORT_TILE_BYTES // VECTOR_BYTES // group * group)  # in vectors, as those are
    if size < span * vector * (_MANY_CHAINS if span > most else 1):
        span = T.ceildiv(size, vector)
    if span * vector >= size and not scan.in_order:  # whose longer look-back wants the fewest tiles
        most = min(most, _LONE_TILE_BYTES // VECTOR_BYTES)
    tiles = T.ceildiv(span, most)
    vectors = T.ceildiv(span, tiles * THREADS) | 1  # an odd number starts neighbouring runs in different banks
    # Restarts also keep out the zeros past the array's end, which come first in reverse.
    restarts = lines.outer > 1 or (scan.reverse and scan.operator != "sum")
    kernel = _kernel(scan, vectors, tiles > 1, restarts, index_dtype(size + (span + most) * vector))
    return kernel, lines.length, span, sum(1 << place for place in range(0, vector, lines.length))


@cache
def _kernel(scan: Scan, vectors: int, is_chained: bool, restarts: bool, index: DType) -> Any:
    """`heads` has a bit for each element that starts a row, in a vector whose first one does."""
    vector, size = VECTOR_BYTES // scan.dtype.bytes, T.dynamic("size")
    source, flat, run = T.Tensor((size,), scan.source), T.Tensor((size,), scan.dtype), vectors * vector
    capacity = THREADS * run

    @T.prim_func
    def scan_rows(x: source, y: flat, length: index, span: index, heads: T.int32) -> None:
        tiles = T.ceildiv(span, vectors * THREADS) if is_chained else 1
        chains = Chains(scan, T.ceildiv(size, span * vector), tiles, 1)

        def origin_of(position: Any, chain: Any, _: Any = 0) -> Any:
            return chain * span * vector + scan.nth(position, tiles) * index(capacity)

        def to_next_row(first: Any, count: int) -> Any:
            """How many of `count` elements from a chain's `first` the scan meets before one that starts a row."""
            return (first + count if scan.reverse else -first) % length if restarts else length

        with T.Kernel(chains.blocks, threads=THREADS) as block:
            (position, chain), thread = chains.take(block), T.get_thread_binding()
            origin, start = origin_of(position, chain), origin_of(position, 0)
            prefetch(x, chains, position, chain, (1, capacity), origin_of)
            window = Window(y, origin, 0, T.clamp(T.min(span * vector - start, size - origin), 0, capacity), capacity)
            tile, first = window.fetch(x), scan.nth(thread, THREADS) * run
            window.finish(x, tile)
            ahead = to_next_row(start + first, run)

            @T.macro
            def walk(carry: Any = None) -> Any:
                """Reduce the thread's run since its last restart; given what came before, also write its scan."""
                total = T.alloc_var(scan.held, init=scan.identity if carry is None else carry)
                values, to_head = T.alloc_local(vector, scan.dtype), T.alloc_var(T.int32, init=T.min(ahead, run))
                period = T.int32(T.min(length, run + vector))
                for turn in T.unroll(vectors):
                    at, starts = first + scan.nth(turn, vectors) * vector, heads << to_head if restarts else 0
                    for v in T.vectorized(vector):
                        values[v] = tile[at + v]
                    for v in T.unroll(vector):
                        value = scan.held(values[scan.nth(v, vector)])
                        total = T.if_then_else(starts >> v & 1 == 1, value, scan(total, value))
                        values[scan.nth(v, vector)] = total
                    to_head -= vector % period
                    to_head += T.if_then_else(to_head < 0, period, 0)
                    if carry is not None:
                        for v in T.vectorized(vector):
                            tile[at + v] = values[v]
                return total

            behind = -ahead % length if restarts else capacity  # elements of the run's first row
            runs_behind = T.int32(T.min(T.ceildiv(behind, run), THREADS))
            through = _across_threads(scan, walk(), 0 if restarts and ahead < run else runs_behind)
            carry = through[thread - 1] if thread > 0 and runs_behind > 0 else scan.identity
            if is_chained:
                is_cut = restarts and to_next_row(start, capacity) < capacity
                before = look_back(chains, position, chain, through[THREADS - 1 :], is_cut)
                carry = scan(before[0], carry) if runs_behind > thread else carry
            walk(carry)
            window.store(tile, y)

    return compile_lazily(scan_rows)


@T.macro
def _across_threads(scan: Scan, total: Any, reach: Any) -> Any:
    """A shared tile with, for each thread, the reduction of its total and those of the `reach` threads before it."""
    thread = T.get_thread_binding()
    warps, through = T.alloc_shared(THREADS // WARP, scan.held), T.alloc_shared(THREADS, scan.held)
    prefix = T.alloc_var(scan.held, init=total)
    for distance in [1 << bit for bit in range(WARP.bit_length() - 1)]:
        other = T.shfl_up(prefix, distance)
        if distance <= T.min(reach, thread % WARP):
            prefix = scan(other, prefix)
    if thread % WARP == WARP - 1:
        warps[thread // WARP] = prefix
    for warp in reversed(range(THREADS // WARP - 1)):
        other = warps[warp]
        if 0 < thread - (warp * WARP + WARP - 1) <= reach:
            prefix = scan(other, prefix)
    through[thread] = prefix
    return through
