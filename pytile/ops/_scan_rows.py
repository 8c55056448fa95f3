"""Scans along the last axis, as one scan of the flat array that restarts at each row.

Tiles are cut at whole vectors and not at rows, so rows of any length move 16 bytes at a time.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, index_dtype
from pytile.ops._chains import SHORT_TILE_BYTES, THREADS, Chains, Scan, prefetch
from pytile.ops._compile import compile_lazily
from pytile.ops._runs import Runs, Walk
from pytile.ops._starts import Starts, mark_starts
from pytile.ops._window import Window

_LONE_TILE_BYTES = 28 << 10  # of a single chain of one operand, whose blocks wait for the slowest of many loads
_MANY_CHAINS = 16  # of which a short last one leaves few blocks idle
# Several operands fill a tile with fewer runs, since each run has a cost beside its elements'.
_THREADS_FOR_SEVERAL = (128, 96, 160)
_SPARE_BYTES = 1 << 10  # which fewer threads do not need for their totals


def plan_rows(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel and its scalars. A chain of tiles spans some whole rows, which end on a whole vector.

    A run is an odd number of vectors, so that neighbouring runs start in different banks.
    """
    vector, size, unit = scan.vector, math.prod(lines), scan.vector * scan.bytes
    counts, room = (_THREADS_FOR_SEVERAL, tile_bytes + _SPARE_BYTES) if scan.dtypes[1:] else ((THREADS,), tile_bytes)
    group = math.lcm(lines.length, vector) // vector
    most = max(max((room // (unit * count) - 1 | 1) * count for count in counts), min(counts))
    span = max(group, SHORT_TILE_BYTES // unit // group * group)  # in vectors, as those are
    if size < span * vector * (_MANY_CHAINS if span > most else 1):
        span = T.ceildiv(size, vector)
    if span * vector >= size and not (scan.in_order or scan.dtypes[1:]):  # whose look-backs want the fewest tiles
        most = min(most, _LONE_TILE_BYTES // unit)
    tiles = T.ceildiv(span, most)
    threads, vectors = min(((count, T.ceildiv(span, tiles * count) | 1) for count in counts), key=math.prod)
    # Restarts also keep out the zeros past the array's end, which come first in reverse.
    restarts = lines.outer > 1 or scan.reverse or scan.operation.looks_ahead or scan.offsets is not None
    kernel = _kernel(scan, threads, vectors, tiles > 1, restarts, index_dtype(size + (span + most) * vector))
    return kernel, lines.length, span, sum(1 << place for place in range(0, vector + 1, lines.length))


@cache
def _kernel(scan: Scan, threads: int, vectors: int, is_chained: bool, restarts: bool, index: DType) -> Any:
    """`heads` has a bit for each element that starts a row, in and just past a vector whose first one does."""
    vector, size, run, shift = scan.vector, T.dynamic("size"), vectors * scan.vector, scan.shifts[-1]
    capacity, kinds = threads * run, scan.tensors(size)

    @T.prim_func
    def scan_rows(length: index, span: index, heads: T.int32, **tensors: kinds) -> None:
        (operands, results), tiles = scan.split(tensors), T.ceildiv(span, vectors * threads) if is_chained else 1
        length = T.max(length, 1)  # a divisor that is known to be positive is a cheap one
        period = T.int32(T.min(length, run + vector + 1))
        slip = vector % period
        marks = scan.offsets and mark_starts(tensors["offsets"], length, scan.reverse, run)
        chains = Chains(scan, T.ceildiv(size, span * vector), tiles, 1, threads)

        def origin_of(position: Any, chain: Any, _: Any = 0) -> Any:
            return chain * span * vector + scan.nth(position, tiles) * index(capacity)

        with T.Kernel(chains.blocks, threads=threads) as block:
            (position, chain), thread = chains.take(block), T.get_thread_binding()
            origin, start, first = origin_of(position, chain), origin_of(position, 0), scan.nth(thread, threads) * run
            prefetch(scan, operands, chains, position, chain, (1, capacity), origin_of)
            high = T.clamp(T.min(span * vector - start, size - origin), 0, capacity)
            window = Window(size, scan.widest, origin, 0, high, capacity)
            held = [window.fetch(x, dtype) for x, dtype in zip(operands, scan.dtypes)]
            # How many elements of the run the scan meets before one that starts a row.
            ahead = (start + first + run if scan.reverse else -(start + first)) % length if restarts else run + 1
            packed = scan.offsets and Starts(marks, -ahead % length, run + 1)
            beyond = shift and scan.dtypes[-1](operands[-1][origin + (capacity if shift > 0 else -1)])
            for x, tile in zip(operands, held):
                window.finish(x, tile)

            def go(walk: Walk) -> None:
                values = [T.alloc_local(vector, dtype) for dtype in scan.dtypes]
                to_head = T.alloc_var(T.int32, init=T.min(ahead, run + 1))
                for turn in walk.loop(vectors):
                    at, starts = first + scan.nth(turn, vectors) * vector, 0
                    if restarts and walk.is_careful:
                        starts = T.int32(packed.bits(turn * vector)) if packed else heads << to_head
                        to_head -= slip
                        to_head += T.if_then_else(to_head < 0, period, 0)
                    for tile, own in zip(held, values):
                        for v in T.vectorized(vector):
                            own[v] = tile[at + v]
                    if shift:  # the last operand moves up a place, and takes an element of the next vector
                        edge = at + (vector if shift > 0 else -1)
                        for v in T.unroll(vector - 1):
                            values[-1][scan.nth(v, vector)] = values[-1][scan.nth(v + 1, vector)]
                        values[-1][scan.nth(vector - 1, vector)] = held[-1][edge] if 0 <= edge < capacity else beyond
                    for v in T.unroll(vector):
                        is_head = starts & 1 << v != 0 or (turn == 0 and v == 0 and walk.is_first)
                        made = walk.step([own[scan.nth(v, vector)] for own in values], is_head, starts & 2 << v != 0)
                        for own, value in zip(values, made):
                            own[scan.nth(v, vector)] = value
                    for tile, own in zip(held, values[: len(results) * walk.has_results]):
                        for v in T.vectorized(vector):
                            tile[at + v] = own[v]

            reach = run + scan.operation.looks_ahead  # a sequence's end is seen as the next one's start
            if packed:
                is_first, is_cut, has_edge = packed[0], packed.any(0, run), packed.any(1, reach)
            else:
                is_first, is_cut = ahead == 0, ahead < run
                has_edge = restarts and (length if is_first else ahead) < reach
            runs = Runs(chains, (threads,), threads, has_flags=restarts, has_edges=restarts)
            runs.sum_up(0, thread, go, is_cut, restarts and T.any_sync(has_edge) != 0)  # a warp takes one path
            runs.join(position, chain, 1)
            runs.finish(position, 0, thread, go, is_first)
            for tile, y in zip(held, results):
                window.store(tile, y)

    return compile_lazily(scan_rows)
