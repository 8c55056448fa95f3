"""Deal tiles of unequal work to persistent blocks: the thread that loads takes the next one, and tells the others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytile.language as T
from pytile.ops._attention_forms import BATCH

_SLOTS = 2
_WAVES = 2  # of the blocks, in a band


class TileQueue:
    """Each of `BATCH * heads` heads has `tiles`. `counter` starts from 0, and `readers` threads take every tile.

    The heads go in bands, few enough that L2 holds what their tiles share. If the tiles are `uneven`, a band's first
    tiles, which are the longest under a causal mask, all go before its second ones. So the last to end are short.
    """

    def __init__(self, heads: Any, tiles: Any, uneven: bool, counter: Any, blocks: Any, readers: int) -> None:
        self._extents, self._counter, self._blocks = (BATCH, heads, tiles), counter, blocks
        self._band = T.ceildiv(_WAVES * blocks, T.max(tiles, 1)) if uneven else 1
        self._slots = T.alloc_shared((_SLOTS, 4), T.int32)
        self._full, self._empty = T.alloc_barrier([1] * _SLOTS), T.alloc_barrier([readers] * _SLOTS)

    @T.macro
    def deal(self, block: Any, work: Callable[..., None]) -> None:
        """In one thread, call `work(b, head, tile)` for each of the block's tiles."""
        batch, heads, tiles, band = (T.uint32(T.max(each, 1)) for each in (*self._extents, self._band))
        number, turn = T.uint32(block), T.int32(0)
        while True:
            # It counts from the end, so that the last band is a whole one.
            bands, within = divmod(batch * heads * tiles - 1 - number, band * tiles)
            shorter, member = divmod(within, T.clamp(batch * heads - bands * band, 1, band))
            b, head = (T.int32(each) for each in divmod(bands * band + member, heads))
            tile = T.int32(tiles - 1 - shorter) if number < batch * heads * tiles else -1
            T.barrier_wait(self._empty[turn % _SLOTS], turn // _SLOTS + 1)
            for at, value in enumerate((b, head, tile)):
                self._slots[turn % _SLOTS, at] = value
            T.barrier_arrive(self._full[turn % _SLOTS])
            if tile < 0:
                break
            work(*self._clamped(b, head, tile))
            number, turn = T.uint32(self._blocks + T.atomic_add(self._counter[0], 1, return_prev=True)), turn + 1

    @T.macro
    def take(self, work: Callable[..., None]) -> None:
        """The same calls, in the readers."""
        turn = T.int32(0)
        while True:
            T.barrier_wait(self._full[turn % _SLOTS], turn // _SLOTS)
            b, head, tile = (T.bind(self._slots[turn % _SLOTS, at]) for at in range(3))
            T.barrier_arrive(self._empty[turn % _SLOTS])
            if tile < 0:
                break
            turn += 1
            work(*self._clamped(b, head, tile))

    def _clamped(self, *place: Any) -> list[Any]:
        """It changes nothing, but shows that a store of TMA starts at no negative index."""
        return [T.clamp(index, 0, extent) for index, extent in zip(place, self._extents)]
