"""How each tile along a line gets the reduction of those before it (decoupled look-back, after Merrill and Garland).

A block publishes its tile's own totals, combines those of the tiles before it back to the nearest one that
knows its whole prefix, and publishes its own prefix in turn.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.ops._links import draw_ticket, empty_links, peek, publish
from pytile.ops._scan_operations import Operation, State, choose
from pytile.target import LINE_BYTES, VECTOR_BYTES, WARP, Target

THREADS = 256
SHORT_TILE_BYTES = 20 << 10  # what short lines are gathered to

RESIDENT_BLOCKS = 4  # on an SM, so that some load while others scan or wait
_BESIDE_TILE_BYTES = 4 << 10  # a block's other shared memory
_TOTAL, _PREFIX = 1, 2  # the states of a link
_AHEAD_BYTES = 2 << 20  # of prefetches; from about three times that, L2 drops lines before they are used
_FEW_CHAINS = 128  # with more, a tile's predecessor has a head start, and prefetches only cost


def largest_tile(target: Target) -> int:
    """In bytes, for all the operands: 52 KB where an SM has 228, and 20 KB where it has 100."""
    return target.shared_bytes_among(RESIDENT_BLOCKS) - _BESIDE_TILE_BYTES


class Scan(NamedTuple):
    """What to compute. With `in_order`, the totals of tiles are combined in one order on every run.

    Each operand goes from its dtype in `sources` to that in `dtypes` as it is loaded. Packed sequences have `offsets`.
    """

    operation: Operation
    sources: tuple[DType, ...]
    dtypes: tuple[DType, ...]
    reverse: bool
    in_order: bool
    offsets: DType | None = None
    l2_share: float = 1  # the target's

    @property
    def state(self) -> tuple[DType, ...]:
        return self.operation.state(self.dtypes)

    @property
    def widest(self) -> DType:
        """The dtype in which vectors and sectors are measured."""
        return max(self.dtypes, key=lambda dtype: dtype.bytes)

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.widest.bytes

    @property
    def bytes(self) -> int:
        """Of one place in all the tiles."""
        return sum(dtype.bytes for dtype in self.dtypes)

    @property
    def shifts(self) -> list[int]:
        """How many steps along the axis from its place each operand is read."""
        return [0] * (len(self.dtypes) - 1) + [self.operation.looks_ahead * (-1 if self.reverse else 1)]

    def nth(self, number: Any, count: Any) -> Any:
        """The place, among `count`, of the one that the scan meets at `number`."""
        return count - 1 - number if self.reverse else number

    def tensors(self, size: Any) -> dict[str, Any]:
        """A kernel's flat operands, its results, and any offsets."""
        named = *zip(self.operation.operands, self.sources), *zip(self.operation.results, self.dtypes)
        offsets = {"offsets": T.Tensor((T.dynamic("count"),), self.offsets)} if self.offsets else {}
        return {name: T.Tensor((size,), dtype) for name, dtype in named} | offsets

    def split(self, tensors: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        return [tensors[name] for name in self.operation.operands], [tensors[name] for name in self.operation.results]


class Variables:
    """A mutable scalar of each dtype, for each thread."""

    def __init__(self, dtypes: Sequence[DType], values: State | None = None) -> None:
        self._cells = [T.alloc_local(1, dtype) for dtype in dtypes]
        self.set(values or [0] * len(dtypes))

    def get(self) -> State:
        return [T.bind(cell[0]) for cell in self._cells]

    def set(self, values: State) -> None:
        for cell, value in zip(self._cells, values, strict=True):
            cell[0] = value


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
            self.links, self.counter = empty_links((tiles, count, columns), *scan.state)

    def take(self, block: Any) -> tuple[Any, Any]:
        """The block's position and chain. All chains advance together, so where they are many no block waits."""
        return divmod(draw_ticket(self.counter, self.blocks), self.count) if self.are_linked else (0, block)


@T.macro
def prefetch(
    scan: Scan,
    operands: Sequence[Any],
    chains: Chains,
    position: Any,
    chain: Any,
    shape: tuple[int, int],
    row_of: Callable[..., Any],
) -> None:
    """Bring a later block's tiles into L2. Their row `i` starts at `row_of(position, chain, i)` in the flat operands.

    A block waits for the slowest load before its own, and meanwhile DRAM would idle.
    """
    if chains.are_linked and chains.count <= _FEW_CHAINS:
        ahead = int(_AHEAD_BYTES * scan.l2_share) // (math.prod(shape) * sum(x.dtype.bytes for x in operands))
        later, other = position + ahead // chains.count, chain + ahead % chains.count
        wraps = other >= chains.count
        later, other = later + wraps, other - chains.count if wraps else other
        if later < chains.tiles:
            # Both are in range already, but the launcher can prove that 32 bits suffice only if it sees that.
            later, other = T.min(later, chains.tiles - 1), T.clamp(other, 0, chains.count - 1)
            for x in operands:
                line = LINE_BYTES // x.dtype.bytes
                for i, k in T.Parallel(shape[0], T.ceildiv(shape[1], line)):
                    T.prefetch(x[row_of(later, other, i) + k * line])


@T.macro
def look_back(
    chains: Chains, position: Any, chain: Any, lines: Any, total_of: Callable[[Any], tuple[State, Any]], carries: State
) -> None:
    """Put in `carries` what the earlier tiles give each of the `lines`. A sub-warp reads a window of each one's links.

    `total_of(line)` is the tile's own total, and whether a sequence starts in it, so that this is its prefix already.
    """
    scan, links, thread = chains.scan, chains.links[:, chain, :], T.get_thread_binding()
    combine, window = scan.operation.combine, min(WARP, 1 << (chains.threads // chains.columns).bit_length() - 1)
    lane, line = thread % window, T.min(thread // window, lines - 1)
    leads = lane == window - 1 and thread < lines * window  # spare sub-warps shadow the last one

    def read(start: Any, wanted: Any) -> tuple[Any, State]:
        """Which lanes of the sub-warp found a prefix, and this lane's value. The chain's first link is a prefix."""
        value, state = Variables(scan.state), T.alloc_var(T.int32, init=0 if wanted else _PREFIX)
        while state == 0:
            found, values = peek(links, T.max(position.dtype(start + lane), 0), line, scan.state)
            state = found
            value.set(values)
        return T.ballot(state == _PREFIX) >> (thread % WARP - lane) & (1 << window) - 1, value.get()

    if thread < T.ceildiv(lines * window, WARP) * WARP:
        total, is_cut = total_of(line)
        is_whole = is_cut or position == 0
        if leads:
            publish(links, position, line, *total, state=T.if_then_else(is_whole, _PREFIX, _TOTAL))
        carry, start = Variables(scan.state), T.alloc_var(position.dtype, init=position)
        searching = T.alloc_var(T.bool, init=position > 0)
        while T.ballot(searching) != 0:
            if searching:
                start -= window
            prefixes, value = read(start, searching)
            if not scan.in_order:  # the last lane gathers the window from its latest prefix on
                behind = T.int32(lane + T.clz(prefixes | 1)) - (WARP - 1)
                for distance in [1 << bit for bit in range(window.bit_length() - 1)]:
                    earlier = [T.shfl_up(each, distance) for each in value]
                    value = choose(distance <= behind, combine(earlier, value), value)
                if searching:
                    carry.set(choose(start + window == position, value, combine(value, carry.get())))
            searching = prefixes == 0
        # Every prefix combines the totals before it from the left, so going on from any of them gives the same bits.
        while scan.in_order and T.ballot(start < position) != 0:
            prefixes, value = read(start, start < position)
            for other in T.unroll(window):
                later = [T.shfl_sync(each, other, window) for each in value]
                if start < position:
                    carry.set(choose(prefixes >> other & 1 == 1, later, combine(carry.get(), later)))
            start += window
        if leads:
            if not is_whole:
                publish(links, position, line, *combine(carry.get(), total), state=_PREFIX)
            for tile, each in zip(carries, carry.get()):
                tile[line] = each
