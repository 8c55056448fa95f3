"""Scans of whole arrays in one pass over memory.

A block scans a tile in shared memory. Where lines are longer than a tile, the tiles along them
form a chain (decoupled look-back, after Merrill and Garland): a block publishes its tile's own
totals, folds those of the tiles before it back to the nearest one that knows its whole prefix, and
publishes its own prefix in turn.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.errors import ArgumentError
from pytile.jit import compile
from pytile.ops import _torch
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, dense, empty_like, require_flag, rounded_up
from pytile.ops._links import draw_ticket, empty_links, publish, receive
from pytile.target import BANK_ROW_BYTES, VECTOR_BYTES

_TOTAL, _PREFIX = 1, 2  # the states of a link

_NARROW = 32  # arrays with up to this many columns are compiled for their exact width
_TILE_BYTES = 16 * 1024  # what short lines are gathered to
_WHOLE_LINE_BYTES = 48 * 1024  # the longest lines that take one tile
_SHORT = 64  # the longest unaligned rows that a thread takes alone
_THREADS = 256
_ROW_VECTORS = 13, 5  # for each thread in a chain along a row, with cp.async and without: the best on an H100
_WIDE = 1024  # columns, from which a strip of 64 wastes little at the edge


class Plan(NamedTuple):
    tile: Lines
    chained: bool
    run: int = 0  # how much of a line each thread walks alone; with 0, the tile gets a T.cumsum
    threads: int = _THREADS


def cumsum(x: Any, dim: int, reverse: bool = False, *, deterministic: bool = False) -> Any:
    """The running sum along `dim`, from the far end if `reverse`. Integers wrap at their own width.

    Long lines of floats are summed in an order that depends on timing, unless `deterministic`.
    """
    if _torch.must_see(x):
        return _torch.operators().scan("sum", x, dim, reverse, deterministic)
    return run_scan("sum", x, dim, reverse, deterministic)


def cummax(x: Any, dim: int, reverse: bool = False, *, deterministic: bool = False) -> Any:
    """The running maximum along `dim`, from the far end if `reverse`. NaN spreads. Every run gives the same values."""
    if _torch.must_see(x):
        return _torch.operators().scan("max", x, dim, reverse, deterministic)
    return run_scan("max", x, dim, reverse, deterministic)


def run_scan(op: str, value: Any, dim: int, reverse: bool, deterministic: bool) -> Any:
    x = dense(value, "x")
    lines, flags = Lines.along(x, dim), (require_flag(reverse, "reverse"), require_flag(deterministic, "deterministic"))
    if x.dtype is dtypes.bool_ and op == "sum":
        raise ArgumentError("`x` holds bools, whose sums do not fit; convert it to an integer type")
    y = empty_like(x)
    if x.size:
        _kernel_for(op, x.dtype, lines, *flags)(x.argument(lines), y.argument(lines))
    return y.value


@lru_cache(REMEMBERED_SHAPES)
def _kernel_for(op: str, dtype: DType, lines: Lines, reverse: bool, deterministic: bool) -> Any:
    plan = choose_plan(lines, dtype)
    in_order = deterministic and plan.chained and dtype.is_float
    kind = Lines(0, lines.length, 1) if plan.run and not plan.chained else lines.kind(_NARROW)
    return scan_kernel(op, dtype, kind, plan, reverse, in_order)


def choose_plan(lines: Lines, dtype: DType) -> Plan:
    inner = lines.inner if lines.inner <= _NARROW else 32 if dtype.bytes >= 4 and lines.inner < _WIDE else 64
    length, vector = rounded_up(lines.length), VECTOR_BYTES // dtype.bytes
    if length * inner * dtype.bytes > _WHOLE_LINE_BYTES:
        # These lengths start the runs of neighbouring threads in different banks, and each tile on a whole vector.
        run = _row_vectors(lines, dtype) * vector if inner == 1 else BANK_ROW_BYTES // dtype.bytes + 1
        unit = vector // math.gcd(inner, vector)
        return Plan(Lines(1, run * max(unit, _THREADS // inner // unit * unit), inner), True, run)
    if lines.has_short_odd_rows(dtype, _SHORT):
        rows = _THREADS * max(1, _TILE_BYTES // (_THREADS * lines.length * dtype.bytes))
        return Plan(Lines(rows // (1 + dtype.bytes // 8), lines.length, 1), False, lines.length)
    while inner < lines.inner and 2 * inner * length * dtype.bytes <= _TILE_BYTES:
        inner *= 2
    outer = 1 if lines.outer == 1 else max(1, _TILE_BYTES // (length * inner * dtype.bytes))
    return Plan(Lines(1 << outer.bit_length() - 1, length, inner), False)


def _row_vectors(lines: Lines, dtype: DType) -> int:
    """An odd number for each thread: the least that cuts a row into as few tiles as the most would."""
    is_synchronous = dtype.bytes < 4 and lines.outer > 1 and lines.length * dtype.bytes % VECTOR_BYTES
    vectors = T.ceildiv(lines.length * dtype.bytes, _THREADS * VECTOR_BYTES)
    return T.ceildiv(vectors, T.ceildiv(vectors, _ROW_VECTORS[bool(is_synchronous)])) | 1


class _Operator:
    """A scan's operator on values of one dtype."""

    def __init__(self, name: str, dtype: DType) -> None:
        self.is_sum, self.dtype = name == "sum", dtype
        self.identity = dtype(-0.0 if self.is_sum else -math.inf if dtype.is_float else dtype.min)

    def __call__(self, a: Any, b: Any) -> Any:
        return a + b if self.is_sum else T.max(a, b, nan_propagate=True)

    def scan(self, tile: Any, reverse: bool) -> None:
        (T.cumsum if self.is_sum else T.cummax)(tile, dim=1, reverse=reverse, nan_propagate=True)


@cache
def scan_kernel(name: str, dtype: DType, kind: Lines, plan: Plan, reverse: bool, in_order: bool) -> Any:
    outer, length, inner = kind.symbolic()
    tensor, (slices, steps, columns), held = kind.tensor(dtype), plan.tile, dtypes.accumulator(dtype)
    strips, tiles = T.ceildiv(inner, columns), T.ceildiv(length, steps)

    @T.macro
    def loaded(x: Any, origin: tuple[Any, ...]) -> Any:
        tile = T.alloc_shared(plan.tile, dtype)
        T.copy(x[origin], tile)
        if reverse and name == "max" and origin[1] + steps > length:  # the zeros past the end would come first
            for o, i, c in T.Parallel(*plan.tile):
                if origin[1] + i >= length:
                    tile[o, i, c] = x[origin[0] + o, length - 1, origin[2] + c]
        return tile

    @T.macro
    def walk(tile: Any, o: Any, first: Any, c: Any, op: _Operator, carry: Any = None) -> Any:
        """One thread folds a run of a line; given what came before it, the thread also writes the run's scan."""
        width = math.gcd(plan.run, VECTOR_BYTES // dtype.bytes) if columns == 1 else 1
        total, values = T.alloc_var(held, init=op.identity if carry is None else carry), T.alloc_local(width, dtype)
        for turn in T.unroll(plan.run // width):
            at = first + (plan.run - (turn + 1) * width if reverse else turn * width)
            for v in T.vectorized(width):
                values[v] = tile[o, at + v, c]
            for v in T.unroll(width):
                total = op(total, held(values[width - 1 - v if reverse else v]))
                values[width - 1 - v if reverse else v] = total
            if carry is not None:
                for v in T.vectorized(width):
                    tile[o, at + v, c] = values[v]
        return total

    def scan_whole(x: tensor, y: tensor) -> None:
        with T.Kernel(T.ceildiv(outer, slices) * strips, threads=plan.threads) as strip:
            origin = strip // strips * slices, 0, strip % strips * columns
            tile, op = loaded(x, origin), _Operator(name, held)
            if plan.run:
                for o in T.Parallel(slices, coalesced_width=1):
                    walk(tile, o, 0, 0, op, op.identity)
            else:
                op.scan(tile, reverse)
            T.copy(tile, y[origin])

    def scan_chained(x: tensor, y: tensor) -> None:
        chains = outer * strips
        links, counter = empty_links((tiles, chains, columns), held)
        with T.Kernel(tiles * chains, threads=plan.threads):
            op, carries = _Operator(name, held), T.alloc_shared(columns, held)
            drawn = draw_ticket(counter, tiles * chains)
            position, chain = drawn // chains, drawn % chains
            start = (tiles - 1 - position if reverse else position) * steps
            origin = chain // strips, start, chain % strips * columns
            tile, runs = loaded(x, origin), steps // plan.run
            through = T.alloc_shared((1, runs, columns), held)  # the fold of the tile up to each run's end
            for r, c in T.Parallel(runs, columns, coalesced_width=1):
                through[0, r, c] = walk(tile, 0, r * plan.run, c, op)
            op.scan(through, reverse)
            totals = through[0, 0 if reverse else runs - 1, :]
            _look_back(links[:, chain, :], position, totals, carries, op, plan, in_order)
            for r, c in T.Parallel(runs, columns, coalesced_width=1):
                before = r + 1 if reverse else r - 1
                carry = op(carries[c], through[0, before, c] if 0 <= before < runs else op.identity)
                walk(tile, 0, r * plan.run, c, op, carry)
            T.copy(tile, y[origin])

    return compile(T.prim_func(scan_chained if plan.chained else scan_whole))


@T.macro
def _look_back(links: Any, position: Any, totals: Any, carries: Any, op: _Operator, plan: Plan, in_order: bool) -> None:
    """Put the fold of all earlier tiles into `carries`. A team of lanes reads a window of each column's chain."""
    columns, thread = plan.tile.inner, T.get_thread_binding()
    window = min(32, 1 << (plan.threads // columns).bit_length() - 1)
    lane, column = thread % window, T.min(thread // window, columns - 1)
    leads = lane == 0 and thread < columns * window  # spare teams shadow the last one
    if thread < T.ceildiv(columns * window, 32) * 32:
        total = totals[column]
        if leads and position > 0:
            publish(links, position, column, total, _TOTAL)
        carry = T.alloc_var(op.dtype, init=op.identity)
        start = T.alloc_var(position.dtype, init=position)
        searching = T.alloc_var(T.bool, init=position > 0)
        while T.ballot(searching) != 0:
            if searching:
                start -= window
            is_prefix, value = _read(links, T.if_then_else(searching, start + lane, -1), column, op)
            prefixes = T.ballot(is_prefix) >> (thread % 32 - lane) & (1 << window) - 1
            if not in_order:
                part = T.if_then_else(prefixes >> lane > 1, op.identity, value)
                for distance in [1 << bit for bit in range(window.bit_length() - 1)]:
                    part = op(part, T.shfl_xor(part, distance))
                carry = op(part, carry)
            searching = prefixes == 0
        # Every prefix is the left fold of the totals before it, so folding on from any of them gives the same bits.
        while in_order and T.ballot(start < position) != 0:
            is_prefix, value = _read(links, T.if_then_else(start < position, start + lane, -1), column, op)
            prefixes = T.ballot(is_prefix) >> (thread % 32 - lane)
            for other in T.unroll(window):
                next_value = T.shfl_sync(value, other, window)
                if start < position:
                    carry = T.if_then_else(prefixes >> other & 1 == 1, next_value, op(carry, next_value))
            start += window
        if leads:
            publish(links, position, column, op(carry, total), _PREFIX)
            carries[column] = carry


@T.macro
def _read(links: Any, position: Any, column: Any, op: _Operator) -> tuple[Any, Any]:
    """Whether a link is a prefix, and its value. Before the chain lies the empty prefix."""
    state, value = receive(links, position, column, op.identity)
    return state != _TOTAL, value
