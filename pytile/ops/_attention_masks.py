"""Which keys each query sees, and so which tiles a block of attention must visit, and which of those it must mask.

Causality, a window and packed sequences give each query a span of keys, and each key a span of queries. Neither end of
a span ever falls from one row to the next, so a tile's first and last rows speak for all. A `mask_mod` has no such
order: a launch beforehand tries it on every tile within the spans, and lists those of which anything is seen.

Tiles lie at multiples of their size, whatever the offsets are. So no offset decides where a block writes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops import _mods
from pytile.ops._attention_forms import BATCH, HEADS, KEYS, QUERIES, AttentionConfig, Form

_HIDDEN, _PARTIAL, _WHOLE = range(3)  # how much of a tile is seen
_LISTED = 128  # tiles at a time


class Walk(NamedTuple):
    """The steps of a block's loop. Each has a tile, which may need a mask."""

    begin: Any
    end: Any
    tile: Callable[[Any], Any]
    is_partial: Callable[[Any], Any]


class Mask:
    """Query i sees keys i + low to i + high at most. Rows are queries, or keys if `by_keys`.

    Make it in host code, since it may launch kernels.
    """

    def __init__(
        self, form: Form, plan: AttentionConfig, tensors: Mapping[str, Any], low: Any, high: Any, by_keys: bool = False
    ) -> None:
        order = -1 if by_keys else 1
        self.form, self.by_keys, self.rows, self.columns = form, by_keys, plan.rows, plan.columns
        self.height, self.width = (QUERIES, KEYS)[::order]
        self.low, self.high = (-high, -low) if by_keys else (low, high)
        self.is_bounded = form.is_bounded[::order]
        self.captured = [tensors[f"captured{at}"] for at in range(len(form.captured))]
        if form.offsets:
            self.spans = self._find_spans(*(tensors["offsets"], tensors["key_offsets"])[::order])
        if form.mask_mod:
            self.varies = [_mods.reads(form.mask_mod, axis) for axis in (0, 1)]  # with the batch, and with the head
            self.counts, self.lists = self._list_tiles(self._classify_tiles())

    def place(self, b: Any, h: Any, row: Any, column: Any) -> tuple[Any, ...]:
        """The indices that the user's functions take."""
        return (b, h, column, row) if self.by_keys else (b, h, row, column)

    def first(self, row: Any) -> Any:
        if self.form.offsets:
            return self.spans[0, row]
        return row + self.low if self.is_bounded[0] else 0

    def end(self, row: Any) -> Any:
        if self.form.offsets:
            return self.spans[1, row]
        return T.min(row + self.high + 1, self.width) if self.is_bounded[1] else self.width

    def sees(self, b: Any, h: Any, row: Any, start: Any, j: Any) -> Any:
        """Whether a row sees column `start + j`. The rest is the row's own, so an element costs one comparison."""
        seen = j < T.int32(T.if_then_else(row < self.height, self.end(row), 0) - start)
        if self.form.offsets or self.is_bounded[0]:
            seen &= j >= T.int32(self.first(row) - start)
        if self.form.mask_mod:
            place = self.place(b, h, row, start + j)
            seen &= _mods.Call(self.form.mask_mod, place, self.captured, self.form.wide).result != 0
        return seen

    def walk(self, b: Any, h: Any, tile: Any, masks_overhang: bool = False) -> Walk:
        """`masks_overhang` says that the rows beyond the last must see nothing."""
        if not self.form.mask_mod:
            return self._within_spans(tile, masks_overhang)
        at = b if self.varies[0] else 0, h if self.varies[1] else 0, tile
        partial, count = (T.bind(self.counts[(*at, which)]) for which in (0, 1))
        return Walk(0, count, lambda step: self._clamped(self.lists[(*at, step)]), lambda step: step < partial)

    def _clamped(self, tile: Any) -> Any:
        """It changes nothing, but shows the compiler that the tile's indices fit in 32 bits."""
        return T.clamp(tile, 0, self.width // self.columns)

    def _within_spans(self, tile: Any, masks_overhang: bool = False) -> Walk:
        top, bottom = tile * self.rows, T.min((tile + 1) * self.rows, self.height) - 1
        begin, end = T.max(self.first(top), 0) // self.columns, T.ceildiv(T.max(self.end(bottom), 0), self.columns)
        if self.form.offsets:
            begin, end = self._clamped(begin), T.min(end, T.ceildiv(self.width, self.columns))
        left, right = T.bind(self.first(bottom)), T.bind(self.end(top))  # of what all the rows see
        if masks_overhang:
            right = T.if_then_else(top + self.rows > self.height, 0, right)

        def is_partial(step: Any) -> Any:
            return (step * self.columns < left) | ((step + 1) * self.columns > right)

        return Walk(begin, end, lambda step: step, is_partial)

    @T.macro
    def hide(self, walk: Walk, step: Any, b: Any, h: Any, top: Any, fragments: list[Any], value: float) -> None:
        """Put `value` wherever a row does not see a column. The fragments begin at row `top`."""
        if walk.is_partial(step):
            start = walk.tile(step) * self.columns
            for i, j in T.Parallel(*fragments[0].shape):
                seen = self.sees(b, h, top + i, start, j)
                for fragment in fragments:
                    fragment[i, j] = T.if_then_else(seen, fragment[i, j], value)

    @T.macro
    def _find_spans(self, own: Any, other: Any) -> Any:
        """The first column that each row sees, and the end. A row of no sequence has an empty span."""
        spans, last = T.alloc_global((2, self.height), T.int32), own.shape[0] - 1
        with T.Kernel(T.ceildiv(self.height, 256), threads=256) as block:
            row = block * 256 + T.get_thread_binding()
            before, after = T.int32(-1), T.int32(last + 1)  # the offsets on either side of the row
            while after - before > 1:
                middle = (before + after) // 2
                if own[middle] <= row:
                    before = middle
                else:
                    after = middle
            edges = T.max(before, 0), T.min(after, last)
            top, bottom = (T.int64(T.clamp(own[at], 0, self.height)) for at in edges)
            left, right = (T.int64(T.clamp(other[at], 0, self.width)) for at in edges)
            diagonal = row + (right - bottom if self.form.aligns_ends else left - top)
            spans[0, row] = T.clamp(diagonal + self.low, left, right) if self.is_bounded[0] else left
            spans[1, row] = T.clamp(diagonal + self.high + 1, left, right) if self.is_bounded[1] else right
        return spans

    @T.macro
    def _classify_tiles(self) -> Any:
        batch, heads = (extent if varies else 1 for extent, varies in zip((BATCH, HEADS), self.varies))
        down, across = T.ceildiv(self.height, self.rows), T.ceildiv(self.width, self.columns)
        kinds = T.alloc_global((batch, heads, down, across), T.int8)
        with T.Kernel(across, down, batch * heads, threads=128) as (step, tile, which):
            b, h = divmod(which, heads)
            walk, count = self._within_spans(tile), T.int32(0)
            if walk.begin <= step < walk.end:
                seen = T.alloc_fragment((self.rows, self.columns), T.int32)
                for i, j in T.Parallel(self.rows, self.columns):
                    seen[i, j] = self.sees(b, h, tile * self.rows + i, step * self.columns, j)
                count = seen.sum()
            kinds[b, h, tile, step] = (
                _HIDDEN if count == 0 else _PARTIAL if count < self.rows * self.columns else _WHOLE
            )
        return kinds

    @T.macro
    def _list_tiles(self, kinds: Any) -> tuple[Any, Any]:
        """For each tile of rows, how many tiles are partial and how many are seen; and those, partial ones first."""
        batch, heads, down, across = kinds.shape
        counts, lists = T.alloc_global((batch, heads, down, 2), T.int32), T.alloc_global(kinds.shape, T.int32)
        with T.Kernel(down, heads, batch, threads=_LISTED) as (tile, h, b):
            count = T.int32(0)
            for which, kind in enumerate((_PARTIAL, _WHOLE)):
                for at in range(0, across, _LISTED):
                    is_listed = kinds[b, h, tile, at : at + _LISTED] == kind
                    places = T.where(is_listed, count + is_listed.cumsum() - 1, -1)
                    lists[b, h, tile, places] = T.arange(at, at + _LISTED)
                    count += is_listed.sum()
                counts[b, h, tile, which] = count
        return counts, lists
