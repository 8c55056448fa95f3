"""Scans along any axis but the last, where neighbouring threads take neighbouring columns.

A tile is a stretch of whole rows if those are narrow, and otherwise part of a strip of columns. Each thread walks a
run of a column twice: for its total, and then, knowing what came before, for its results.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import pytile.language as T
from pytile.dtypes import DType
from pytile.jit import compile
from pytile.ops._arrays import Lines, index_dtype, rounded_up
from pytile.ops._chains import SHORT_TILE_BYTES, THREADS, TILE_BYTES, Chains, Scan, look_back, prefetch
from pytile.target import BANK_ROW_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP

_NARROW = 128  # columns. Wider tiles have too many links to read, so strips take over
_STRIP_BYTES = 256


def plan_columns(scan: Scan, lines: Lines) -> tuple[Any, ...]:
    """A kernel and its scalars."""
    row = lines.inner * scan.dtype.bytes
    is_narrow = lines.inner <= _NARROW and (row <= _STRIP_BYTES or row % SECTOR_BYTES)
    return (_plan_stretches if is_narrow or lines.length * row <= TILE_BYTES - VECTOR_BYTES else _plan_strips)(
        scan, lines
    )


@T.macro
def _store(y: Any, to: Any, value: Callable[[Any], Any], low: Any, high: Any) -> None:
    """Store a vector at `to`, as far as that lies between `low` and `high`."""
    vector = VECTOR_BYTES // y.dtype.bytes
    if low <= to and to + vector <= high:
        for v in T.vectorized(vector):
            y[to + v] = value(v)
    else:
        for v in T.serial(T.max(low - to, 0), T.min(high - to, vector)):
            y[to + v] = value(v)


# ---------------------------------------------------------------------------------- stretches of whole rows


def _plan_stretches(scan: Scan, lines: Lines) -> tuple[Any, ...]:
    (outer, length, inner), itemsize = lines, scan.dtype.bytes
    capacity = (SHORT_TILE_BYTES if 4 * length * inner * itemsize < SHORT_TILE_BYTES else TILE_BYTES) // itemsize
    room = capacity - VECTOR_BYTES // itemsize  # a tile starts anywhere in its first vector
    slices = min(max(room // (length * inner), 1), outer)
    runs = max(THREADS // (slices * inner), 1)
    if length * inner <= room:
        run, columns = T.ceildiv(length, runs) | 1, 0
        runs = T.ceildiv(length, run)
    else:
        run, columns = _best_run(room // (runs * inner), inner, itemsize), 1 << (inner - 1).bit_length()
    return (
        _stretches_kernel(scan, capacity, columns, index_dtype(math.prod(lines) + capacity)),
        *lines,
        slices,
        runs,
        run,
    )


def _best_run(most: int, inner: int, itemsize: int) -> int:
    """The length, a little below `most`, at which a warp's runs crowd the banks least."""

    def crowding(run: int) -> int:
        words = {(lane // inner * run * inner + lane % inner) * itemsize // 4 for lane in range(WARP)}
        banks = [word % (BANK_ROW_BYTES // 4) for word in words]
        return max(map(banks.count, banks))

    return min(range(most, most * 7 // 8, -1), key=crowding)


@cache
def _stretches_kernel(scan: Scan, capacity: int, columns: int, index: DType) -> Any:
    """A tile is `runs * run` rows of each of some `slices`. With `columns`, the most in a row, tiles form chains."""
    size, vector = T.dynamic("size"), VECTOR_BYTES // scan.dtype.bytes
    flat = T.Tensor((size,), scan.dtype)

    @T.prim_func
    def scan_columns(
        x: flat, y: flat, outer: index, length: index, inner: T.int32, slices: T.int32, runs: T.int32, run: T.int32
    ) -> None:
        steps, lines, width = T.int32(runs) * run, T.int32(slices) * inner, T.min(inner, THREADS)
        chains = Chains(scan, T.ceildiv(outer, slices), T.ceildiv(length, steps) if columns else 1, columns)

        def origin_of(position: Any, chain: Any, _: Any = 0) -> Any:
            return (chain * length * slices + scan.nth(position, chains.tiles) * index(steps)) * inner

        with T.Kernel(chains.blocks, threads=THREADS) as block:
            (position, chain), thread = chains.take(block), T.get_thread_binding()
            rows = T.int32(T.min(length - scan.nth(position, chains.tiles) * index(steps), steps))
            low = origin_of(position, chain)
            high = low + T.min(outer - chain * slices, slices) * rows * inner
            prefetch(x, chains, position, chain, (1, capacity), origin_of)
            tile, start = T.alloc_shared(capacity, scan.dtype), low // vector * vector
            for k in T.Parallel(capacity):
                tile[k] = x[start + k] if k // vector * vector < high - start else 0
            team, first_column = divmod(thread, width)
            number, first_slice = divmod(team, slices)  # of the thread's run
            count = T.min(run, rows - number * run) if team < THREADS // width else 0

            @T.macro
            def walk(o: Any, c: Any, carry: Any = None) -> Any:
                total = T.alloc_var(scan.held, init=scan.identity if carry is None else carry)
                first = T.int32(low - start) + (o * rows + scan.nth(number * run, rows)) * inner + c
                for step in T.serial(count):
                    at = first + (-step if scan.reverse else step) * inner
                    total = scan(total, scan.held(tile[at]))
                    if carry is not None:
                        tile[at] = total
                return total

            carry = T.alloc_var(scan.held, init=scan.identity)
            if columns > 0 or runs > 1:  # then each thread has one run at most
                through = _across_runs(scan, walk(first_slice, first_column), lines, runs)
                if thread >= lines:
                    carry = through[thread - lines]
                if columns:
                    last = (runs - 1) * lines
                    carry = scan(look_back(chains, position, chain, through[last : last + inner])[first_column], carry)
            o, c = T.alloc_var(T.int32, init=first_slice), T.alloc_var(T.int32, init=first_column)
            while o < slices:
                walk(o, c, carry)
                c += THREADS
                if c >= inner:
                    c = first_column
                    o += THREADS // width
            for chunk in T.Parallel(capacity // vector, coalesced_width=1):
                if chunk * vector < high - start:
                    _store(y, start + chunk * vector, lambda v: tile[chunk * vector + v], low, high)

    return compile(scan_columns)


@T.macro
def _across_runs(scan: Scan, total: Any, lines: Any, runs: Any) -> Any:
    """A shared tile with, for each thread, the fold of its total and those of every `lines`th thread before it."""
    through, thread = T.alloc_shared(THREADS, scan.held), T.get_thread_binding()
    through[thread] = total
    distance = T.alloc_var(T.int32, init=lines)
    while distance < runs * lines:
        earlier = through[T.max(thread - distance, 0)]
        if thread >= distance:
            through[thread] = scan(earlier, through[thread])
        distance *= 2
    return through


# ---------------------------------------------------------------------------------- strips of columns


def _plan_strips(scan: Scan, lines: Lines) -> tuple[Any, ...]:
    (outer, length, inner), itemsize = lines, scan.dtype.bytes
    sector, vector, is_skewed = SECTOR_BYTES // itemsize, VECTOR_BYTES // itemsize, inner * itemsize % SECTOR_BYTES != 0
    halo, rows, most = sector * is_skewed, length + is_skewed, _STRIP_BYTES // itemsize
    while (2 * most + vector) * rounded_up(rows) * itemsize <= TILE_BYTES:
        most *= 2
    strips = T.ceildiv(inner, most - halo)
    columns = min(most, rounded_up(T.ceildiv(inner, strips * sector)) * sector + halo)
    runs = max(1, THREADS // columns)
    longest = TILE_BYTES // ((columns + vector * is_skewed) * itemsize * runs)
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
    flat, steps, owned = T.Tensor((size,), scan.dtype), runs * run, columns - halo

    @T.prim_func
    def scan_strips(x: flat, y: flat, outer: index, length: index, width: index) -> None:
        inner, rows = (width, length + 1) if is_skewed else (width * vector, length)
        strips = T.ceildiv(inner, owned)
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
                return (corner + i * inner) // vector * vector

            for i, k in T.Parallel(*tile.shape):
                tile[i, k] = x[loaded_from(i) + k] if top + i < rows else 0
            if top + steps >= length if scan.reverse else is_skewed and corner < low:
                for i, k in T.Parallel(steps if scan.reverse else 1, tile.shape[1]):  # what would come first
                    if not low <= loaded_from(i) + k < high:
                        tile[i, k] = scan.identity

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

            through = T.alloc_shared((runs, columns), scan.held)  # the fold of a column up to each run's end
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
                    _store(y, to, lambda v: tile[i, at + v], *((low, high) if is_skewed else (to, to + vector)))

    return compile(scan_strips)
