"""Scans along any axis but the last, where neighbouring threads take neighbouring columns.

A tile is a stretch of whole rows if those are narrow, and otherwise part of a strip of columns. Each thread walks a
run of a column twice: for its total, and then, knowing what came before, for its results.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, index_dtype, rounded_up
from pytile.ops._chains import SHORT_TILE_BYTES, THREADS, Chains, Scan, look_back, prefetch
from pytile.ops._compile import compile_lazily
from pytile.ops._window import Window
from pytile.target import BANK_ROW_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP

# What `python -m benchmarks sweep` decides. A wider tile has more links to read, and a narrower strip more edges.
_NARROW_BYTES, _NARROW_COLUMNS = 256, 160  # the longest rows that a tile takes whole: of whole sectors, and others
_STRIP_BYTES, _WIDE = 256, 1024  # an aligned array with fewer columns than that has strips of half the width


def plan_columns(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel and its scalars."""
    row = lines.inner * scan.dtype.bytes
    is_narrow = lines.inner <= _NARROW_COLUMNS if row % SECTOR_BYTES else row <= _NARROW_BYTES
    is_small = lines.length * row <= tile_bytes - VECTOR_BYTES
    return (_plan_stretches if is_narrow or is_small else _plan_strips)(scan, lines, tile_bytes)


# ---------------------------------------------------------------------------------- stretches of whole rows


def _plan_stretches(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    (outer, length, inner), itemsize = lines, scan.dtype.bytes
    capacity = (SHORT_TILE_BYTES if 4 * length * inner * itemsize < SHORT_TILE_BYTES else tile_bytes) // itemsize
    room = capacity - VECTOR_BYTES // itemsize  # a tile starts anywhere in its first vector
    slices = min(max(room // (length * inner), 1), outer)
    columns = 0 if length * inner <= room else 1 << (inner - 1).bit_length()
    # Narrow elements are more work for their bytes, so they must not leave half of the threads idle.
    threads = 2 * THREADS if columns > THREADS // (2 if itemsize > 2 else 4) else THREADS
    runs = max(threads // (slices * inner), 1)
    if columns:
        run = _best_run(room // (runs * inner), inner, itemsize)
    else:
        run = T.ceildiv(length, runs) | 1
        runs = T.ceildiv(length, run)
    kernel = _stretches_kernel(scan, capacity, columns, threads, index_dtype(math.prod(lines) + capacity))
    return kernel, *lines, slices, runs, run


def _best_run(most: int, inner: int, itemsize: int) -> int:
    """The length, a little below `most`, at which a warp's runs crowd the banks least."""

    def crowding(run: int) -> int:
        words = {(lane // inner * run * inner + lane % inner) * itemsize // 4 for lane in range(WARP)}
        banks = [word % (BANK_ROW_BYTES // 4) for word in words]
        return max(map(banks.count, banks))

    return min(range(most, most * 7 // 8, -1), key=crowding)


@cache
def _stretches_kernel(scan: Scan, capacity: int, columns: int, threads: int, index: DType) -> Any:
    """A tile is `runs * run` rows of each of some `slices`. With `columns`, the most in a row, tiles form chains."""
    size, vector = T.dynamic("size"), VECTOR_BYTES // scan.dtype.bytes
    source, flat = T.Tensor((size,), scan.source), T.Tensor((size,), scan.dtype)

    @T.prim_func
    def scan_columns(
        x: source, y: flat, outer: index, length: index, inner: T.int32, slices: T.int32, runs: T.int32, run: T.int32
    ) -> None:
        steps, lines, width = T.int32(runs) * run, T.int32(slices) * inner, T.clamp(inner, 1, threads)
        chains = Chains(scan, T.ceildiv(outer, slices), T.ceildiv(length, steps) if columns else 1, columns, threads)

        def origin_of(position: Any, chain: Any, _: Any = 0) -> Any:
            return (chain * length * slices + scan.nth(position, chains.tiles) * index(steps)) * inner

        with T.Kernel(chains.blocks, threads=threads) as block:
            (position, chain), thread = chains.take(block), T.get_thread_binding()
            rows = T.int32(T.min(length - scan.nth(position, chains.tiles) * index(steps), steps))
            origin, elements = origin_of(position, chain), T.min(outer - chain * slices, slices) * rows * inner
            prefetch(x, chains, position, chain, (1, capacity), origin_of)
            low = T.int32(origin % vector)
            window = Window(y, origin, low, T.clamp(low + T.int32(elements), 0, capacity), capacity)
            tile = window.fetch(x)
            window.finish(x, tile)
            group, first_column = divmod(thread, width)
            number, first_slice = divmod(group, T.max(slices, 1))  # of the thread's run
            count = T.min(run, rows - number * run) if group < threads // width else 0

            @T.macro
            def walk(o: Any, c: Any, carry: Any = None) -> Any:
                total = T.alloc_var(scan.held, init=scan.identity if carry is None else carry)
                first = low + (o * rows + scan.nth(number * run, rows)) * inner + c
                for step in T.serial(count):
                    at = first + (-step if scan.reverse else step) * inner
                    total = scan(total, scan.held(tile[at]))
                    if carry is not None:
                        tile[at] = total
                return total

            carry = T.alloc_var(scan.held, init=scan.identity)
            if columns > 0 or runs > 1:  # then each thread has one run at most
                through = _across_runs(scan, walk(first_slice, first_column), lines, runs, threads)
                if thread >= lines:
                    carry = through[thread - lines]
                if columns:
                    last = (runs - 1) * lines
                    carry = scan(look_back(chains, position, chain, through[last : last + inner])[first_column], carry)
            o, c = T.alloc_var(T.int32, init=first_slice), T.alloc_var(T.int32, init=first_column)
            while o < slices:
                walk(o, c, carry)
                c += threads
                if c >= inner:
                    c = first_column
                    o += threads // width
            window.store(tile, y)

    return compile_lazily(scan_columns)


@T.macro
def _across_runs(scan: Scan, total: Any, lines: Any, runs: Any, threads: int) -> Any:
    """A shared tile with, for each thread, the reduction of its total and those of every `lines`th thread before it."""
    through, thread = T.alloc_shared(threads, scan.held), T.get_thread_binding()
    through[thread] = total
    distance = T.alloc_var(T.int32, init=lines)
    while distance < runs * lines:
        earlier = through[T.max(thread - distance, 0)]
        if thread >= distance:
            through[thread] = scan(earlier, through[thread])
        distance *= 2
    return through


# ---------------------------------------------------------------------------------- strips of columns


def _plan_strips(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    (outer, length, inner), itemsize = lines, scan.dtype.bytes
    sector, vector, is_skewed = SECTOR_BYTES // itemsize, VECTOR_BYTES // itemsize, inner * itemsize % SECTOR_BYTES != 0
    halo, rows = sector * is_skewed, length + is_skewed
    most = _STRIP_BYTES // itemsize // (1 if is_skewed or inner >= _WIDE else 2)
    while (2 * most + vector) * rounded_up(rows) * itemsize <= tile_bytes:
        most *= 2
    strips = T.ceildiv(inner, most - halo)
    columns = min(most, rounded_up(T.ceildiv(inner, strips * sector)) * sector + halo)
    runs = max(1, THREADS // columns)
    longest = tile_bytes // ((columns + vector * is_skewed) * itemsize * runs)
    tiles = T.ceildiv(rows, longest * runs)
    run = min(longest, rounded_up(T.ceildiv(rows, tiles * runs)))
    index = index_dtype(math.prod(lines) + run * runs * inner)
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
    size, vector = T.dynamic("size"), VECTOR_BYTES // scan.dtype.bytes
    halo, unit = (SECTOR_BYTES // scan.dtype.bytes,) * 2 if is_skewed else (0, vector)
    source, flat = T.Tensor((size,), scan.source), T.Tensor((size,), scan.dtype)
    steps, owned = runs * run, columns - halo

    @T.prim_func
    def scan_strips(x: source, y: flat, outer: index, length: index, width: index) -> None:
        inner, rows = (width, length + 1) if is_skewed else (width * vector, length)
        strips = T.max(T.ceildiv(inner, owned), 1)
        chains = Chains(scan, outer * strips, T.ceildiv(rows, steps) if is_chained else 1, columns)

        def origin_of(position: Any, chain: Any, i: Any = 0) -> Any:
            row = chain // strips * length + scan.nth(position, chains.tiles) * index(steps)
            return T.bind(row * inner + chain % strips * owned - halo) + i * inner

        with T.Kernel(chains.blocks, threads=THREADS) as block:
            position, chain = chains.take(block)
            top, left = scan.nth(position, chains.tiles) * index(steps), chain % strips * owned
            low, corner = chain // strips * length * inner, origin_of(position, chain)
            high = low + length * inner
            prefetch(x, chains, position, chain, (steps, columns), origin_of)
            tile = T.alloc_shared((steps, columns + vector * is_skewed), scan.dtype)

            def loaded_from(i: Any) -> Any:
                return (corner + i * inner) // vector

            for i, k in T.Parallel(*tile.shape):
                at = T.clamp(loaded_from(i) + k // vector, 0, size // vector) * vector
                tile[i, k] = x[at + k % vector] if top + i < rows and at + vector <= size else 0
            if is_skewed and top + steps >= length and high > size // vector * vector:
                for last, k in T.Parallel(2, tile.shape[1]):  # the array ends within a vector of these rows
                    i = length - 1 + last - top
                    if 0 <= i < steps:
                        tile[i, k] = x[loaded_from(T.clamp(i, 0, steps - 1)) * vector + k]  # to stay in 32 bits
            if top + steps > length if scan.reverse else is_skewed and corner < low:
                first = T.int32(T.clamp(length - top, 0, steps)) if scan.reverse else 0  # these precede the lines
                for i, k in T.Parallel(steps - first if scan.reverse else 1, tile.shape[1]):
                    if not low <= loaded_from(first + i) * vector + k < high:
                        tile[first + i, k] = scan.identity

            @T.macro
            def walk(r: Any, c: Any, carry: Any = None) -> Any:
                total = T.alloc_var(scan.held, init=scan.identity if carry is None else carry)
                for turn in T.unroll(run):
                    first, step = scan.nth(r, runs) * run, scan.nth(turn, run)
                    at = first + step, (corner + (first + step % vector) * inner) % vector + c
                    total = scan(total, scan.held(tile[at]))
                    if carry is not None:
                        tile[at] = total
                return total

            through = T.alloc_shared((runs, columns), scan.held)  # the reduction of a column up to each run's end
            if is_chained or runs > 1:
                for r, c in T.Parallel(runs, columns, coalesced_width=1):
                    through[r, c] = walk(r, c)
                for c in T.Parallel(columns, coalesced_width=1):
                    for r in T.unroll(1, runs):
                        through[r, c] = scan(through[r - 1, c], through[r, c])
            if is_chained:
                carries = look_back(chains, position, chain, through[runs - 1, :])
            for r, c in T.Parallel(runs, columns, coalesced_width=1):
                carry = through[r - 1, c] if runs > 1 and r > 0 else scan.identity
                walk(r, c, scan(carries[c], carry) if is_chained else carry)
            for i, chunk in T.Parallel(steps, owned // vector, coalesced_width=1):
                row = low + (top + i) * inner
                to = ((row + left) // unit * unit // vector + chunk) * vector
                at = (halo // vector - (row + left) % unit // vector + chunk) * vector
                if to < (row + inner) // unit * unit and top + i < rows:
                    inside = T.clamp(to // vector, 0, size // vector) * vector
                    if inside + vector <= size and (not is_skewed or low <= to <= high - vector):
                        for v in T.vectorized(vector):
                            y[inside + v] = tile[i, at + v]
                    elif is_skewed:
                        for v in T.serial(T.max(low - to, 0), T.min(high - to, vector)):
                            y[to + v] = tile[i, at + v]

    return compile_lazily(scan_strips)
