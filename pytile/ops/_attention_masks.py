"""Which keys each query sees, and so which tiles a block of attention must visit, and which of those it must mask.

Causality, a window and packed sequences give each query a span of keys, and each key a span of queries. Neither end of
a span ever falls from one row to the next, so a tile's first and last rows speak for all. A `mask_mod` has no such
order: a launch beforehand tries it on every tile within the spans, and lists those of which anything is seen.
Where that takes little memory, it also keeps a bit for each score of the tiles that are partly seen.

Tiles lie at multiples of their size, whatever the offsets are. So no offset decides where a block writes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.ops import _mods
from pytile.ops._attention_forms import BATCH, HEADS, KEYS, QUERIES, AttentionConfig, Form

_HIDDEN, _PARTIAL, _WHOLE = range(3)  # how much of a tile is seen
_LISTED = 128  # tiles at a time
_WORD = 32  # bits


class Visit(NamedTuple):
    """The scores of the rows from `top` and the columns from `start`, which may need a mask."""

    b: Any
    h: Any
    top: Any
    start: Any
    is_partial: Any = True


class Walk(NamedTuple):
    """The steps of a block's loop."""

    begin: Any
    end: Any
    visit: Callable[[Any], Visit]


class Bounds:
    """Query i sees keys i + low to i + high at most. With offsets, a launch finds the spans of the `sides` given.

    A side is True for the keys. Make this, and a mask, in host code.
    """

    def __init__(self, form: Form, tensors: Mapping[str, Any], low: Any, high: Any, sides: Sequence[bool]) -> None:
        self.form, self.tensors, self.low, self.high = form, tensors, low, high
        self.spans = self._find_spans(sides) if form.offsets else {}

    def reach(self, by_keys: bool) -> tuple[Any, Any]:
        """The first and the last column of a row, from its own place."""
        return (-self.high, -self.low) if by_keys else (self.low, self.high)

    @T.macro
    def _find_spans(self, sides: Sequence[bool]) -> dict[bool, Any]:
        spans = {side: T.alloc_global((2, KEYS if side else QUERIES), T.int32) for side in sides}
        with T.Kernel(T.ceildiv(T.max(QUERIES, KEYS), 256), len(sides), threads=256) as (block, which):
            for at, side in enumerate(sides):
                if which == at:
                    self._find_span(block * 256 + T.get_thread_binding(), side, spans[side])
        return spans

    @T.macro
    def _find_span(self, row: Any, by_keys: bool, spans: Any) -> None:
        """The first column that a row sees, and the end. A row of no sequence has an empty span."""
        order, (low, high) = -1 if by_keys else 1, self.reach(by_keys)
        own, other = (self.tensors["offsets"], self.tensors["key_offsets"])[::order]
        (height, width), is_bounded, last = (QUERIES, KEYS)[::order], self.form.is_bounded[::order], own.shape[0] - 1
        before, after = T.int32(-1), T.int32(last + 1)  # the offsets on either side of the row
        while after - before > 1:
            middle = (before + after) // 2
            if own[middle] <= row:
                before = middle
            else:
                after = middle
        edges = T.max(before, 0), T.min(after, last)
        top, bottom = (T.int64(T.clamp(own[at], 0, height)) for at in edges)
        left, right = (T.int64(T.clamp(other[at], 0, width)) for at in edges)
        diagonal = row + (right - bottom if self.form.aligns_ends else left - top)
        spans[0, row] = T.clamp(diagonal + low, left, right) if is_bounded[0] else left
        spans[1, row] = T.clamp(diagonal + high + 1, left, right) if is_bounded[1] else right


class Mask:
    """The tiles of a plan. Rows are queries, or keys if `by_keys`."""

    lists_tiles = True

    def __init__(self, bounds: Bounds, plan: AttentionConfig, by_keys: bool = False) -> None:
        form, order = bounds.form, -1 if by_keys else 1
        self.form, self.plan, self.by_keys, self.rows, self.columns = form, plan, by_keys, plan.rows, plan.columns
        self.height, self.width = (QUERIES, KEYS)[::order]
        (self.low, self.high), self.spans = bounds.reach(by_keys), bounds.spans.get(by_keys)
        self.is_bounded = form.is_bounded[::order]
        self.captured = [bounds.tensors[f"captured{at}"] for at in range(len(form.captured))]
        self.bits = None
        if form.mask_mod and self.lists_tiles:
            self.varies = [_mods.reads(form.mask_mod, axis) for axis in (0, 1)]  # with the batch, and with the head
            self.counts, self.lists = self._list_tiles(self._classify_tiles())

    @T.macro
    def launch(self, results: Sequence[tuple[Any, int]], slices: int, work: Callable[..., None]) -> None:
        """Call `work(b, head, tile, slice)` for each tile of the `results`, which are tensors with a slice's width."""
        tiles = T.ceildiv(self.height, self.rows)
        with T.Kernel(tiles, results[0][0].shape[1], BATCH * slices, threads=self.plan.threads) as (block, head, which):
            # Under a causal mask, the first keys and the last queries have the most to do.
            work(which // slices, head, block if self.by_keys else tiles - 1 - block, which % slices)

    def weigh(self, at: Visit, weights: Any, rows: Any, sums: Any) -> None:
        """Add to each row's `sums` the `rows` of the columns that it sees, by their `weights`."""
        T.gemm(weights, rows, sums, policy=self.plan.policy)

    def place(self, at: Visit, i: Any, j: Any) -> tuple[Any, ...]:
        """The indices that the user's functions take."""
        return at.b, at.h, *(at.top + i, at.start + j)[:: -1 if self.by_keys else 1]

    def first(self, row: Any) -> Any:
        if self.form.offsets:
            return self.spans[0, row]
        return row + self.low if self.is_bounded[0] else 0

    def end(self, row: Any) -> Any:
        if self.form.offsets:
            return self.spans[1, row]
        return T.min(row + self.high + 1, self.width) if self.is_bounded[1] else self.width

    def sees(self, at: Visit, i: Any, j: Any) -> Any:
        """All but `j` is the row's own, so an element costs one comparison for each end."""
        row = at.top + i
        end = T.int32(T.if_then_else(row < self.height, self.end(row), 0) - at.start)
        if self.form.offsets or self.is_bounded[0]:
            first = T.int32(self.first(row) - at.start)
            seen = T.uint32(j - first) < T.uint32(T.max(end - first, 0))
        else:
            seen = j < end
        if self.form.mask_mod:
            seen &= _mods.Call(self.form.mask_mod, self.place(at, i, j), self.captured, self.form.wide).result != 0
        return seen

    def walk(self, b: Any, h: Any, tile: Any, masks_overhang: bool = False) -> Walk:
        """`masks_overhang` says that the rows beyond the last must see nothing."""
        if not (self.form.mask_mod and self.lists_tiles):
            return self._within_spans(b, h, tile, masks_overhang)
        at = *self._own(b, h), tile
        partial, count = (T.bind(self.counts[(*at, which)]) for which in (0, 1))

        def visit(step: Any) -> Visit:
            return Visit(b, h, tile * self.rows, self._clamped(self.lists[(*at, step)]) * self.columns, step < partial)

        return Walk(0, count, visit)

    def _own(self, b: Any, h: Any) -> tuple[Any, Any]:
        return b if self.varies[0] else 0, h if self.varies[1] else 0

    def _clamped(self, tile: Any) -> Any:
        """It changes nothing, but shows the compiler that the tile's indices fit in 32 bits."""
        return T.clamp(tile, 0, self.width // self.columns)

    def _within_spans(self, b: Any, h: Any, tile: Any, masks_overhang: bool = False) -> Walk:
        top, bottom = tile * self.rows, T.min((tile + 1) * self.rows, self.height) - 1
        begin, end = T.max(self.first(top), 0) // self.columns, T.ceildiv(T.max(self.end(bottom), 0), self.columns)
        if self.form.offsets:
            begin, end = self._clamped(begin), T.min(end, T.ceildiv(self.width, self.columns))
        left, right = T.bind(self.first(bottom)), T.bind(self.end(top))  # of what all the rows see
        if masks_overhang:
            right = T.if_then_else(top + self.rows > self.height, 0, right)

        def visit(step: Any) -> Visit:
            start = step * self.columns
            return Visit(b, h, top, start, bool(self.form.mask_mod) or (start < left) | (start + self.columns > right))

        return Walk(begin, end, visit)

    @T.macro
    def hide(self, at: Visit, fragments: list[Any], value: float) -> None:
        """Put `value` wherever a row does not see a column."""
        lefts, span = ((0,), self.columns) if self.bits is None else (tuple(range(0, self.columns, _WORD)), _WORD)
        if at.is_partial:
            for left in lefts:
                for i, j in T.Parallel(fragments[0].shape[0], span):
                    if self.bits is None:
                        seen = self.sees(at, i, j)
                    else:
                        word = self.bits[(*self._own(at.b, at.h), at.start // self.columns, at.top + i, left // _WORD)]
                        seen = word & T.uint32(1) << j != 0
                    for fragment in fragments:
                        fragment[i, left + j] = T.if_then_else(seen, fragment[i, left + j], value)

    @T.macro
    def _classify_tiles(self) -> Any:
        batch, heads = (extent if varies else 1 for extent, varies in zip((BATCH, HEADS), self.varies))
        (rows, columns), down = self.plan[:2], T.ceildiv(self.height, self.rows)
        across, span = T.ceildiv(self.width, columns), math.gcd(columns, _WORD)
        kinds = T.alloc_global((batch, heads, down, across), T.int8)
        if self.form.keeps_mask and self.plan.by_rows and span == _WORD:
            self.bits = T.alloc_global((batch, heads, across, down * rows, columns // _WORD), T.uint32)
        with T.Kernel(across, down, batch * heads, threads=128) as (step, tile, which):
            b, h = divmod(which, heads)
            walk, count = self._within_spans(b, h, tile), T.int32(0)
            if (walk.begin <= step < walk.end) or step == 0:
                seen = T.alloc_fragment((rows, columns // span, span), T.uint32)
                for i, word, j in T.Parallel(*seen.shape):
                    seen[i, word, j] = T.uint32(self.sees(walk.visit(step), i, word * span + j)) << j
                words = seen.sum(2).astype(T.uint32)
                count = T.int32(T.popcount(words).sum())
                if self.bits is not None and (0 < count < rows * columns or step == 0):
                    self.bits[b, h, step, tile * rows : (tile + 1) * rows, :] = words
            kinds[b, h, tile, step] = _HIDDEN if count == 0 else _PARTIAL if count < rows * columns else _WHOLE
        return kinds

    @T.macro
    def _list_tiles(self, kinds: Any) -> tuple[Any, Any]:
        """For each tile of rows, how many tiles are partial and how many are seen; and those, partial ones first.

        If none is seen, step 0 still has a tile, which is partial.
        """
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
            if count == 0:
                lists[b, h, tile, 0], counts[b, h, tile, 0] = 0, 1
        return counts, lists
