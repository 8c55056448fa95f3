"""How each tile along a line gets the reduction of those before it (decoupled look-back, after Merrill and Garland).

A block publishes its tile's own totals, combines those of the tiles before it back to the nearest one that
knows its whole prefix, and publishes its own prefix in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._links import draw_ticket, empty_links, publish, receive
from pytile.target import LINE_BYTES, RESERVED_SHARED_BYTES, WARP, Target

THREADS = 256
SHORT_TILE_BYTES = 20 << 10  # what short lines are gathered to

_RESIDENT_BLOCKS = 4  # on an SM, so that some load while others scan or wait
_BESIDE_TILE_BYTES = 4 << 10  # a block's other shared memory
_TOTAL, _PREFIX = 1, 2  # the states of a link
_AHEAD_BYTES = 2 << 20  # of prefetches; from about three times that, L2 drops lines before they are used
_FEW_CHAINS = 128  # with more, a tile's predecessor has a head start, and prefetches only cost


def largest_tile(target: Target) -> int:
    """In bytes: 52 KB where an SM has 228, and 20 KB where it has 100."""
    return target.sm_shared_bytes // _RESIDENT_BLOCKS - RESERVED_SHARED_BYTES - _BESIDE_TILE_BYTES


class Scan(NamedTuple):
    """What to compute. With `in_order`, the totals of tiles are combined in one order on every run.

    Elements go from `source` to `dtype` as they are loaded, so tiles and vectors are measured in the result's.
    """

    operator: str
    source: DType
    dtype: DType
    reverse: bool
    in_order: bool

    @property
    def held(self) -> DType:
        return dtypes.accumulator(self.dtype)

    @property
    def identity(self) -> Any:
        return self.held(-0.0 if self.operator == "sum" else -math.inf if self.held.is_float else self.held.min)

    def __call__(self, a: Any, b: Any) -> Any:
        return a + b if self.operator == "sum" else T.max(a, b, nan_propagate=True)

    def nth(self, number: Any, count: Any) -> Any:
        """The place, among `count`, of the one that the scan meets at `number`."""
        return count - 1 - number if self.reverse else number


class Chains:
    """The tiles of a launch: `count` chains of `tiles` each, with up to `columns` lines side by side in a tile.

    Unless `tiles` is the constant 1, making this launches a kernel that clears the links.
    """

    def __init__(self, scan: Scan, count: Any, tiles: Any, columns: int, threads: int = THREADS) -> None:
        self.scan, self.tiles, self.columns, self.threads = scan, tiles, columns, threads
        self.count = T.max(count, 1)  # a divisor that is known to be positive is a cheap one
        self.blocks = count * tiles
        self.are_linked = not isinstance(tiles, int) or tiles > 1
        if self.are_linked:
            self.links, self.counter = empty_links((tiles, count, columns), scan.held)

    def take(self, block: Any) -> tuple[Any, Any]:
        """The block's position and chain. All chains advance together, so where they are many no block waits."""
        return divmod(draw_ticket(self.counter, self.blocks), self.count) if self.are_linked else (0, block)


@T.macro
def prefetch(
    x: Any, chains: Chains, position: Any, chain: Any, shape: tuple[int, int], row_of: Callable[..., Any]
) -> None:
    """Bring a later block's tile into L2. Its row `i` starts at `row_of(position, chain, i)` in the flat `x`.

    A block waits for the slowest load before its own, and meanwhile DRAM would idle.
    """
    if chains.are_linked and chains.count <= _FEW_CHAINS:
        ahead, line = _AHEAD_BYTES // (math.prod(shape) * x.dtype.bytes), LINE_BYTES // x.dtype.bytes
        later, other = position + ahead // chains.count, chain + ahead % chains.count
        wraps = other >= chains.count
        later, other = later + wraps, other - chains.count if wraps else other
        if later < chains.tiles:
            # Both are in range already, but the launcher can prove that 32 bits suffice only if it sees that.
            later, other = T.min(later, chains.tiles - 1), T.clamp(other, 0, chains.count - 1)
            for i, k in T.Parallel(shape[0], T.ceildiv(shape[1], line)):
                T.prefetch(x[row_of(later, other, i) + k * line])


@T.macro
def look_back(chains: Chains, position: Any, chain: Any, totals: Any, restarts: Any = False) -> Any:
    """The reduction of all earlier tiles, for each of the `totals`. A sub-warp reads a window of each one's links.

    Where a tile `restarts` the scan, its totals are its prefix already.
    """
    scan, links, (used,), thread = chains.scan, chains.links[:, chain, :], totals.shape, T.get_thread_binding()
    window = min(WARP, 1 << (chains.threads // chains.columns).bit_length() - 1)
    lane, column = thread % window, T.min(thread // window, used - 1)
    leads = lane == 0 and thread < used * window  # spare sub-warps shadow the last one
    carries = T.alloc_shared(chains.columns, scan.held)

    def read(start: Any, wanted: Any) -> tuple[Any, Any]:
        """Which lanes of the sub-warp found a prefix, and this lane's value. Before the chain lies the empty prefix."""
        state, value = receive(links, T.if_then_else(wanted, position.dtype(start + lane), -1), column, scan.identity)
        return T.ballot(state != _TOTAL) >> (thread % WARP - lane) & (1 << window) - 1, value

    if thread < T.ceildiv(used * window, WARP) * WARP:
        total = totals[column]
        if leads and (position > 0 or restarts):
            publish(links, position, column, total, T.if_then_else(restarts, _PREFIX, _TOTAL))
        carry = T.alloc_var(scan.held, init=scan.identity)
        start = T.alloc_var(position.dtype, init=position)
        searching = T.alloc_var(T.bool, init=position > 0)
        while T.ballot(searching) != 0:
            if searching:
                start -= window
            prefixes, value = read(start, searching)
            if not scan.in_order and prefixes >> lane <= 1:
                carry = scan(value, carry)
            searching = prefixes == 0
        # Every prefix combines the totals before it from the left, so going on from any of them gives the same bits.
        while scan.in_order and T.ballot(start < position) != 0:
            prefixes, value = read(start, start < position)
            for other in T.unroll(window):
                next_value = T.shfl_sync(value, other, window)
                if start < position:
                    carry = T.if_then_else(prefixes >> other & 1 == 1, next_value, scan(carry, next_value))
            start += window
        for distance in [] if scan.in_order else [1 << bit for bit in range(window.bit_length() - 1)]:
            carry = scan(carry, T.shfl_xor(carry, distance))
        if leads:
            if not restarts:
                publish(links, position, column, scan(carry, total), _PREFIX)
            carries[column] = carry
    return carries
