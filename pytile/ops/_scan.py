"""Scans of whole arrays in one pass over memory.

A block scans a tile in shared memory. Where lines are longer than a tile, the tiles along them
form a chain (decoupled look-back, after Merrill and Garland): a block publishes its tile's own
totals, folds those of the tiles before it back to the nearest one that knows its whole prefix, and
publishes its own prefix in turn. Blocks draw their tiles from a counter, so none waits for a block
that has not started.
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

# A link of a chain is 64-bit words, each holding a state above 32 bits of the value, so it needs no fence.
_EMPTY, _TOTAL, _PREFIX = 0, 1, 2

_NARROW = 32  # arrays with up to this many columns are compiled for their exact width
_TILE_BYTES = 16 * 1024  # what short lines are gathered to
_WHOLE_LINE_BYTES = 48 * 1024  # the longest lines that take one tile
_CHAINED_ROW_BYTES, _CHAINED_COLUMN_BYTES = 44 * 1024, 32 * 1024  # of a tile in a chain: the best on an H100
_WIDE = 1024  # columns, from which a strip of 64 wastes little at the edge


class Plan(NamedTuple):
    tile: Lines
    chained: bool
    threads: int = 256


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
    return scan_kernel(op, dtype, lines.kind(_NARROW), plan, reverse, in_order)


def choose_plan(lines: Lines, dtype: DType) -> Plan:
    inner = lines.inner if lines.inner <= _NARROW else 32 if dtype.bytes >= 4 and lines.inner < _WIDE else 64
    length = rounded_up(lines.length)
    if length * inner * dtype.bytes > _WHOLE_LINE_BYTES:
        size = _CHAINED_ROW_BYTES if inner == 1 else _CHAINED_COLUMN_BYTES
        return Plan(Lines(1, size // (inner * dtypes.accumulator(dtype).bytes) // 16 * 16, inner), chained=True)
    while inner < lines.inner and 2 * inner * length * dtype.bytes <= _TILE_BYTES:
        inner *= 2
    outer = 1 if lines.outer == 1 else max(1, _TILE_BYTES // (length * inner * dtype.bytes))
    return Plan(Lines(1 << outer.bit_length() - 1, length, inner), chained=False)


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
    tensor, (slices, steps, columns) = kind.tensor(dtype), plan.tile
    held = dtypes.accumulator(dtype) if plan.chained else dtype
    strips, tiles, last = T.ceildiv(inner, columns), T.ceildiv(length, steps), 0 if reverse else steps - 1

    @T.macro
    def scanned_tile(x: Any, origin: tuple[Any, ...], op: _Operator) -> Any:
        tile = T.alloc_shared(plan.tile, held)
        T.copy(x[origin], tile)
        if reverse and not op.is_sum and origin[1] + steps > length:  # the zeros past the end would come first
            for o, i, c in T.Parallel(*plan.tile):
                if origin[1] + i >= length:
                    tile[o, i, c] = op.identity
        op.scan(tile, reverse)
        return tile

    def scan_whole(x: tensor, y: tensor) -> None:
        with T.Kernel(T.ceildiv(outer, slices) * strips, threads=plan.threads) as strip:
            origin = strip // strips * slices, 0, strip % strips * columns
            T.copy(scanned_tile(x, origin, _Operator(name, held)), y[origin])

    def scan_chained(x: tensor, y: tensor) -> None:
        chains, words = outer * strips, columns * max(1, held.bytes // 4)
        links, counter = T.alloc_global((tiles, chains, words), T.uint64), T.alloc_global((1,), T.int32)
        per_block = T.ceildiv(1024, words)
        with T.Kernel(T.ceildiv(tiles * chains, per_block), threads=256) as block:
            for n, c in T.Parallel(per_block, words):
                number = block * per_block + n
                links[number // chains, number % chains, c] = _EMPTY
            if block == 0:
                counter[0] = 0

        with T.Kernel(tiles * chains, threads=plan.threads):
            op, ticket, carries = _Operator(name, held), T.alloc_shared(1, T.int32), T.alloc_shared(columns, held)
            if T.get_thread_binding() == 0:
                ticket[0] = T.atomic_add(counter[0], 1, return_prev=True)
            drawn = T.clamp(ticket[0], 0, tiles * chains)  # which gives it the range and the width of an index
            position, chain = drawn // chains, drawn % chains
            start = (tiles - 1 - position if reverse else position) * steps
            origin = chain // strips, start, chain % strips * columns
            tile = scanned_tile(x, origin, op)
            _look_back(links[:, chain, :], position, tile[0, last, :], carries, op, plan, in_order)
            for i, c in T.Parallel(steps, columns):
                y[origin[0], start + i, origin[2] + c] = op(carries[c], tile[0, i, c])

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
            _publish(links, position, column, _TOTAL, total)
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
            _publish(links, position, column, _PREFIX, op(carry, total))
            carries[column] = carry


def _unsigned(dtype: DType) -> DType:
    return T.dtype(f"uint{dtype.bits}")


@T.macro
def _publish(links: Any, position: Any, column: Any, state: int, value: Any) -> None:
    bits = T.uint64(T.reinterpret(value, _unsigned(value.dtype)) if value.dtype.is_float else value)
    words = max(1, value.dtype.bytes // 4)
    for word in list(range(words)):
        T.atomic_store(links[position, column * words + word], bits >> 32 * word & 0xFFFFFFFF | state << 32, "relaxed")


@T.macro
def _read(links: Any, position: Any, column: Any, op: _Operator) -> tuple[Any, Any]:
    """Wait for a link, and give whether it is a prefix, and its value. Before the chain lies the empty prefix."""
    is_prefix, value = T.alloc_var(T.bool, init=True), T.alloc_var(op.dtype, init=op.identity)
    count = max(1, op.dtype.bytes // 4)
    while position >= 0:
        words = [T.atomic_load(links[position, column * count + word], "relaxed") for word in range(count)]
        if words[0] >> 32 != _EMPTY and words[0] >> 32 == words[-1] >> 32:
            bits = words[0] & 0xFFFFFFFF | words[-1] << 32 if count > 1 else words[0] & 0xFFFFFFFF
            is_prefix = words[0] >> 32 == _PREFIX
            value = T.reinterpret(_unsigned(op.dtype)(bits), op.dtype) if op.dtype.is_float else op.dtype(bits)
            break
    return is_prefix, value
