"""Scans along any axis but the last, where neighbouring threads take neighbouring columns.

A tile is a stretch of whole rows if those are narrow, and otherwise part of a strip of columns. Tiles are cut in the
order of the scan, so only the last one is short.
"""

from __future__ import annotations

import math
from functools import cache, partial
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, index_dtype, rounded_up
from pytile.ops._chains import RESIDENT_BLOCKS, SHORT_TILE_BYTES, THREADS, Chains, Scan, prefetch
from pytile.ops._compile import compile_lazily
from pytile.ops._runs import Runs, Walk, walk_whole_line
from pytile.ops._starts import Starts, mark_starts
from pytile.ops._window import Window
from pytile.target import BANK_ROW_BYTES, SECTOR_BYTES, WARP

# What `python -m benchmarks sweep` decides. A wider tile has more links to read, and a narrower strip more edges.
_NARROW_BYTES, _NARROW_COLUMNS = 256, 160  # the longest rows that a tile takes whole: of whole sectors, and others
_NARROW_SHORT_COLUMNS = 320  # of 8 or 16 bits, which a strip's halo weighs more on, if a total is one number
_STRIP_BYTES, _WIDE = 256, 1024  # aligned strips have half the width with fewer columns, or with several operands
# Steps whose loads come before their stores, which ptxas cannot arrange where it does not know their distances.
_BATCH, _SKEWED_BATCH = 8, 16


def plan_columns(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel and its scalars."""
    totals = 3 * THREADS * sum(dtype.bytes for dtype in scan.state[1:])  # beyond what `largest_tile` leaves room for
    places = max(tile_bytes - totals, tile_bytes // 2) // (scan.bytes * scan.vector) * scan.vector
    row = lines.inner * scan.widest.bytes
    most = _NARROW_SHORT_COLUMNS if scan.widest.bytes <= 2 and len(scan.state) == 1 else _NARROW_COLUMNS
    is_narrow = lines.inner <= most if row % SECTOR_BYTES else row <= _NARROW_BYTES
    fits = (1 if is_narrow else lines.length) * lines.inner <= places - scan.vector
    return (_plan_stretches if fits else _plan_strips)(scan, lines, places)


# ---------------------------------------------------------------------------------- stretches of whole rows


class _Stretch(NamedTuple):
    """A tile: `runs * run` rows of `inner` columns, of each of some `slices`."""

    inner: Any
    slices: Any
    runs: Any
    run: Any


def _plan_stretches(scan: Scan, lines: Lines, places: int) -> tuple[Any, ...]:
    (outer, length, inner), itemsize, short = lines, scan.widest.bytes, SHORT_TILE_BYTES // scan.bytes
    is_chained, threads = length * inner > places - scan.vector, THREADS
    # Narrow elements are more work for their bytes, so they must not leave half of the threads idle.
    if is_chained and inner > THREADS // (2 if itemsize > 2 else 4):
        threads, places = 2 * THREADS, places * 4 // 3  # three of these blocks share an SM
    capacity = (min(short, places) if 4 * length * inner < short else places) // scan.vector * scan.vector
    room = capacity - scan.vector  # a tile starts anywhere in its first vector
    slices = 1 if is_chained else min(max(room // (length * inner), 1), outer)
    runs = max(min(threads, room) // (slices * inner), 1)
    if is_chained:
        run = _best_run(room // (runs * inner), inner, itemsize)
    else:
        run = T.ceildiv(length, runs) | 1
        runs = T.ceildiv(length, run)
    stretch, index = _Stretch(inner, slices, runs, run), index_dtype(math.prod(lines) + capacity)
    return _stretches_kernel(scan, capacity, threads, stretch if is_chained else None, index), outer, length, *stretch


def _best_run(most: int, inner: int, itemsize: int) -> int:
    """The length, a little below `most`, at which a warp's runs crowd the banks least."""

    def crowding(run: int) -> int:
        words = {(lane // inner * run * inner + lane % inner) * itemsize // 4 for lane in range(WARP)}
        banks = [word % (BANK_ROW_BYTES // 4) for word in words]
        return max(map(banks.count, banks))

    return min(range(most, most * 7 // 8, -1), key=crowding)


@cache
def _stretches_kernel(scan: Scan, capacity: int, threads: int, chained: _Stretch | None, index: DType) -> Any:
    """Tiles that form chains are compiled for their shape. One that holds whole lines gets it at each call."""
    size, columns = T.dynamic("size"), 1 << (chained.inner - 1).bit_length() if chained else 0
    kinds = scan.tensors(size)

    @T.prim_func
    def scan_columns(
        outer: index, length: index, inner: T.int32, slices: T.int32, runs: T.int32, run: T.int32, **tensors: kinds
    ) -> None:
        inner, slices, runs, run = chained or _Stretch(inner, slices, runs, run)
        steps, lines, width = T.int32(runs) * run, T.int32(slices) * inner, T.clamp(inner, 1, threads)
        operands, results = scan.split(tensors)
        marks = scan.offsets and mark_starts(tensors["offsets"], length, scan.reverse, 1)
        chains = Chains(scan, T.ceildiv(outer, slices), T.ceildiv(length, steps) if columns else 1, columns, threads)

        def origin_of(position: Any, chain: Any, _: Any = 0) -> Any:
            passed = position * index(steps)
            return (chain * length * slices + (T.max(length - passed - steps, 0) if scan.reverse else passed)) * inner

        with T.Kernel(chains.blocks, threads=threads) as block:
            position, chain = chains.take(block)
            origin, rows = origin_of(position, chain), T.int32(T.min(length - position * index(steps), steps))
            elements = T.int32(T.min(outer - chain * slices, slices) * rows * inner)
            prefetch(scan, operands, chains, position, chain, (1, capacity), origin_of)

            def window_at(start: Any) -> Window:
                low = T.int32(start % scan.vector if start >= 0 else start)
                return Window(size, scan.widest, start, low, T.clamp(low + elements, 0, capacity), capacity)

            window = window_at(T.max(origin, 0))
            windows = [window_at(origin + shift * inner) if shift else window for shift in scan.shifts]
            held = [each.fetch(x, dtype) for each, x, dtype in zip(windows, operands, scan.dtypes)]
            for each, x, tile in zip(windows, operands, held):
                each.finish(x, tile)

            def read(which: int, at: Any) -> Any:
                at += windows[which].low
                return T.bind(held[which][T.max(at, 0) if scan.shifts[which] < 0 else at])

            def go(o: Any, c: Any, number: Any, walk: Walk) -> None:
                first = (o * rows + scan.nth(number * run, rows)) * inner + c
                count, passed = T.clamp(rows - number * run, 0, run), position * index(steps) + number * run

                def advance(step: Any, batch: int) -> None:
                    starts = Starts(marks, passed + step, batch + 1).bits(0) if scan.offsets else 0
                    places = [first + (step + k) * inner * (-1 if scan.reverse else 1) for k in list(range(batch))]
                    loaded = [[read(which, at) for which in list(range(len(held)))] for at in places]
                    for k, at in enumerate(places):
                        is_head = starts & 1 << k != 0 or (k == 0 and step == 0 and walk.is_first)
                        is_tail = starts & 2 << k != 0 or passed + step + k == length - 1
                        for tile, value in zip(held, walk.step(loaded[k], is_head, is_tail)):
                            tile[window.low + at] = value

                batches = 0 if walk.is_rare else count // _BATCH
                for batch in T.serial(batches):
                    advance(batch * _BATCH, _BATCH)
                for step in T.serial(batches * _BATCH, count):
                    advance(step, 1)

            def run_of(thread: Any) -> tuple[Any, Any, Any, Any]:
                """Its slice, column, number and line. A spare thread's is past the last run, and so empty."""
                group, c = divmod(thread, width)
                number, o = divmod(group, T.max(slices, 1))
                return o, c, number, o * inner + c

            # Parallel loops tell the compiler that the runs keep apart; it would put barriers between their steps.
            if columns > 0 or runs > 1:  # then each thread has one run at most
                in_tile = Runs(chains, (threads,), T.max(runs, 1), has_flags=True, has_edges=False)
                for thread in T.Parallel(threads, coalesced_width=1):
                    o, c, number, line = run_of(thread)
                    passed, is_cut = position * index(steps) + number * run, T.alloc_var(T.bool)
                    for step in T.serial(0, run, WARP) if scan.offsets else ():
                        past_the_run = T.uint32(T.max(step + WARP - run, 0))
                        is_cut |= Starts(marks, passed + step, WARP).bits(0) << past_the_run != 0
                    line, place = (line, number) if thread < lines * runs else (0, thread)
                    in_tile.sum_up(line, place, partial(go, o, c, number), is_cut, is_cut)
                in_tile.join(position, chain, inner)
                for thread in T.Parallel(threads, coalesced_width=1):
                    o, c, number, line = run_of(thread)
                    if thread < lines * runs:
                        in_tile.finish(position, line, number, partial(go, o, c, number))
            else:
                for thread in T.Parallel(threads, coalesced_width=1):
                    first_slice, first_column = divmod(thread, width)
                    for o in T.serial(first_slice, slices if first_slice < threads // width else 0, threads // width):
                        for c in T.serial(first_column, inner, threads):
                            walk_whole_line(scan, partial(go, o, c, 0))
            for tile, y in zip(held, results):
                window.store(tile, y)

    return compile_lazily(scan_columns)


# ---------------------------------------------------------------------------------- strips of columns


def _plan_strips(scan: Scan, lines: Lines, places: int) -> tuple[Any, ...]:
    (outer, length, inner), itemsize, vector = lines, scan.widest.bytes, scan.vector
    sector, is_skewed = SECTOR_BYTES // itemsize, inner * itemsize % SECTOR_BYTES != 0
    halo, rows = sector * is_skewed, length + is_skewed
    most = _STRIP_BYTES // itemsize // (1 if is_skewed or (inner >= _WIDE and len(scan.dtypes) == 1) else 2)
    while (2 * most + vector) * rounded_up(rows) <= places:
        most *= 2
    strips = T.ceildiv(inner, most - halo)
    columns = min(most, rounded_up(T.ceildiv(inner, strips * sector)) * sector + halo)
    runs = max(1, THREADS // columns)
    longest = max(places // ((columns + vector * is_skewed) * runs), 1)
    tiles = T.ceildiv(rows, longest * runs)
    run = min(longest, rounded_up(T.ceildiv(rows, tiles * runs)))
    index = index_dtype(math.prod(lines) + (run * runs + 1) * inner)
    kernel = _strips_kernel(scan, runs, run, columns, is_skewed, tiles > 1, index)
    return kernel, outer, length, inner if is_skewed else inner // vector


@cache
def _strips_kernel(
    scan: Scan, runs: int, run: int, columns: int, is_skewed: bool, is_chained: bool, index: DType
) -> Any:
    """A tile is `runs * run` rows of some columns. The array's `width` is in vectors, unless the tile is skewed.

    It is where rows are not whole sectors. Each row then keeps its place within a vector, so that it loads as whole
    ones. A sector that two blocks write costs a read of DRAM, so a block stores each row from a sector's boundary.
    For that it also scans a sector's worth of columns before its own, which for the first strip end the row above.
    """
    size, vector = T.dynamic("size"), scan.vector
    halo, unit = (SECTOR_BYTES // scan.widest.bytes,) * 2 if is_skewed else (0, vector)
    steps, owned, kinds = runs * run, columns - halo, scan.tensors(size)

    @T.prim_func
    def scan_strips(outer: index, length: index, width: index, **tensors: kinds) -> None:
        inner, rows = (width, length + 1) if is_skewed else (width * vector, length)
        strips, (operands, results) = T.max(T.ceildiv(inner, owned), 1), scan.split(tensors)
        marks = scan.offsets and mark_starts(tensors["offsets"], length, scan.reverse, 1)
        chains = Chains(scan, outer * strips, T.ceildiv(rows, steps) if is_chained else 1, columns)

        def top_of(position: Any) -> Any:
            return rows - steps - position * index(steps) if scan.reverse else position * index(steps)

        def origin_of(position: Any, chain: Any, i: Any = 0) -> Any:
            row = chain // strips * length + top_of(position)
            return T.bind(row * inner + chain % strips * owned - halo) + i * inner

        with T.Kernel(chains.blocks, threads=THREADS) as block:
            if is_skewed and (is_chained or runs > 1):  # or ptxas saves registers, by working out each row's place anew
                T.annotate_min_blocks_per_sm(RESIDENT_BLOCKS)
            position, chain = chains.take(block)
            top, left = top_of(position), chain % strips * owned
            low, corner = chain // strips * length * inner, origin_of(position, chain)
            high = low + length * inner
            prefetch(scan, operands, chains, position, chain, (steps, columns), origin_of)
            held = [T.alloc_shared((steps, columns + vector * is_skewed), dtype) for dtype in scan.dtypes]

            def exists(i: Any) -> Any:
                return top + i >= 0 if scan.reverse else top + i < rows

            def loaded_from(i: Any) -> Any:
                return (corner + i * inner) // vector

            for x, tile, shift in zip(operands, held, scan.shifts):
                for i, k in T.Parallel(*tile.shape):
                    at = T.clamp(loaded_from(i + shift) + k // vector, 0, size // vector) * vector
                    tile[i, k] = x[at + k % vector] if exists(i) and at + vector <= size else 0
            if is_skewed and top + steps + 1 >= length and high > size // vector * vector:
                for x, tile, shift in zip(operands, held, scan.shifts):
                    for last, k in T.Parallel(2, tile.shape[1]):  # the array ends within a vector of these rows
                        i = length - 1 + last - top - shift
                        if 0 <= i < steps:  # the clamp keeps the index in 32 bits
                            tile[i, k] = x[loaded_from(T.clamp(i, 0, steps - 1) + shift) * vector + k]

            def passed(r: Any, c: Any) -> Any:
                """How many elements of its line come before a run; -1 if the run begins with one of another line."""
                wraps = left + c < halo  # so that the tile has the column a row lower
                return position * index(steps) + r * run - (is_skewed and wraps != scan.reverse)

            def go(r: Any, c: Any, walk: Walk) -> None:
                before, batch = passed(r, c), min(run, _SKEWED_BATCH) if is_skewed and not walk.is_rare else 1
                packed = scan.offsets and walk.is_careful and Starts(marks, before, run + 1)
                loaded = [T.alloc_local(batch, dtype) for dtype in scan.operation.carried(scan.dtypes)]

                def place(turn: Any, shift: int = 0) -> tuple[Any, Any]:
                    first, step = scan.nth(r, runs) * run, scan.nth(turn, run)
                    return first + step, (corner + (first + step % vector + shift) * inner) % vector + c

                for start in walk.loop(0, run, batch):
                    for k in T.unroll(batch):
                        for own, tile, shift in zip(loaded, held, scan.shifts):
                            own[k] = tile[place(T.min(start + k, run - 1), shift)]
                    for k in T.unroll(batch):
                        turn = start + k
                        if turn < run:
                            if packed:
                                is_head, is_tail = packed[turn], packed[turn + 1]
                            else:
                                is_head = is_skewed and turn < 2 and before + turn == 0
                                is_tail = walk.is_careful and before + turn == length - 1
                            is_head = is_head or (turn == 0 and walk.is_first)
                            for tile, value in zip(held, walk.step([own[k] for own in loaded], is_head, is_tail)):
                                tile[place(turn)] = value

            if is_chained or runs > 1:
                has_edges = bool(scan.offsets) or scan.operation.looks_ahead
                in_tile = Runs(chains, (runs, columns), runs, bool(scan.offsets) or is_skewed, has_edges)
                for r, c in T.Parallel(runs, columns, coalesced_width=1):
                    if scan.offsets:
                        packed = Starts(marks, passed(r, c), run + 1)
                        is_cut, has_edge = packed.any(0, run), packed.any(0, run + 1)
                    else:
                        is_cut, has_edge = -run < passed(r, c) <= 0, has_edges and passed(r, c) + run >= length
                    in_tile.sum_up(c, r, partial(go, r, c), is_cut, has_edge)
                in_tile.join(position, chain, columns)
                for r, c in T.Parallel(runs, columns, coalesced_width=1):
                    in_tile.finish(position, c, r, partial(go, r, c))
            else:
                for c in T.Parallel(columns, coalesced_width=1):
                    walk_whole_line(scan, partial(go, 0, c))

            def stored(i: Any, chunk: Any) -> tuple[Any, Any, Any]:
                """Where a vector of a row goes, where it lies in the tile, and whether this strip has it."""
                row = low + (top + i) * inner
                to = T.bind((row + left) // unit * unit // vector + chunk) * vector
                at = (halo // vector - (row + left) % unit // vector + chunk) * vector
                return to, at, (to < (row + inner) // unit * unit) & exists(i)

            for i, chunk in T.Parallel(steps, owned // vector, coalesced_width=1):
                to, at, is_own = stored(i, chunk)
                inside = T.clamp(to // vector, 0, size // vector) * vector
                if is_own & (inside + vector <= size) & (not is_skewed or (low <= to) & (to <= high - vector)):
                    for tile, y in zip(held, results):
                        for v in T.vectorized(vector):
                            y[inside + v] = tile[i, at + v]
            if is_skewed and (top <= 0 or top + steps >= length):  # the vectors that other slices share
                for edge, chunk in T.Parallel(3, owned // vector, coalesced_width=1):
                    row = length - 2 + edge if edge > 0 else 0  # the first, and the last two
                    i = T.int32(T.clamp(row - top, 0, steps - 1))
                    to, at, is_own = stored(i, chunk)
                    if top + i == row and (edge == 0 or row > 0) and is_own and not low <= to <= high - vector:
                        for v in T.serial(T.max(low - to, 0), T.min(high - to, vector)):
                            for tile, y in zip(held, results):
                                y[to + v] = tile[i, at + v]

    return compile_lazily(scan_strips)
