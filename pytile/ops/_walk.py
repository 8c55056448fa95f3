"""How a block meets the lines of an array: which tile it takes, and how the tile gets to registers and back.

A strip is a box of the array. A run is a tile with all the columns, and so a stretch of the flat array. It moves
through shared memory in aligned vectors, whatever the length of its lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import pytile.language as T
from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, index_dtype, rounded_up
from pytile.ops._window import Window
from pytile.target import SECTOR_BYTES, VECTOR_BYTES, WARP

# The best on an H100. Tiles are counted in float32 elements.
_NARROW = 32  # arrays with up to this many columns are compiled for their exact width
_STRIP, _WIDEST_STRIP = 32, 256  # columns
_PER_THREAD = 32
_GATHERED, _GATHERED_ODD = 4096, 8192  # what short lines are gathered to, if their rows are aligned and if not
_MOST_HELD = 32768  # in one block's registers
_LARGEST_RUN, _LARGEST_STRIP = 16384, 8192  # of several columns; larger ones do better in chunks
_SHORT = 256  # longer unaligned rows go straight to registers
_CHUNK_BYTES = 16 * 1024  # of a run
_STRIP_CHUNK, _CHUNK_THREADS = 8192, 128
_CROWDING_BYTES = 8 << 20  # of a line
_CUT_BYTES = 128  # a row is cut at cache lines, since warps that straddle them move a tenth less
_COLUMNS_HELD = 4  # by a thread, at most: each costs it a reduction

Element = Callable[[Any, Any, Any], Any]  # a value for each point of a tile


class LinesPlan(NamedTuple):
    """All that a kernel is compiled for, of an array's shape."""

    kind: Lines
    tile: Lines
    threads: int
    whole: bool  # a tile spans its lines; otherwise it is a chunk of them
    route: Literal["direct", "staged", "run"] = "direct"  # a strip straight to registers or through shared memory
    unit: int = 1  # a known divisor of the lines' length
    length_dtype: DType = dtypes.int32
    crowds_cache: bool = False  # a line hardly stays in L2 between its two reads
    l2_share: float = 1  # the target's, if that matters

    @property
    def is_run(self) -> bool:
        return self.route == "run"

    def weights(self, dtype: DType | None) -> Any:
        """The annotation for a value at each position in a line. An absent one has no size for a call to look for."""
        return T.Tensor((self.kind.symbolic()[1],), dtype) if dtype else T.Tensor((1,), T.float32)

    def tensor(self, dtype: DType) -> Any:
        return T.Tensor((T.dynamic("size"),), dtype) if self.is_run else self.kind.tensor(dtype)

    def shape(self, lines: Lines) -> tuple[int, ...]:
        """That of an argument. A kernel also takes the lines' length as a scalar, which a flat array does not show."""
        return (math.prod(lines),) if self.is_run else lines

    def extents(self, tensor: Any, length: Any) -> tuple[Any, ...]:
        if not self.is_run:
            return self.kind.symbolic()
        rows = tensor.shape[0] // self.kind.inner
        length = T.max(T.min(length, rows), 1)  # which gives it the range and the width of an index
        return rows // length, length, self.kind.inner


def choose_plan(lines: Lines, dtype: DType, tiles: int, device: int | None = None) -> LinesPlan:
    """For an operation that holds that many `tiles` in registers."""
    length, vector = rounded_up(lines.length), VECTOR_BYTES // dtype.bytes
    words = dtypes.accumulator(dtype).bytes // 4 * tiles
    is_odd = (lines.length if lines.inner == 1 else lines.inner) % vector != 0
    if lines.inner > _NARROW:
        plan = _plan_strips(lines, words, is_odd)
        return plan if plan.whole else plan._replace(l2_share=backends.choose(device).target.l2_share)
    if length * lines.inner * words > (_MOST_HELD if lines.inner == 1 else _LARGEST_RUN):
        elements, cut = _CHUNK_BYTES // max(dtype.bytes, 2) // tiles, _rows_between_cuts(lines.inner, dtype)
        tile = Lines(1, max(elements // lines.inner // cut, 1) * cut, lines.inner)
        plan = LinesPlan(lines, tile, _CHUNK_THREADS, False, unit=1 if is_odd or lines.inner > 1 else vector)
        line, share = lines.length * lines.inner * dtype.bytes * tiles, backends.choose(device).target.l2_share
        plan = plan._replace(crowds_cache=line > _CROWDING_BYTES * share, l2_share=share)
    elif is_odd and (lines.inner > 1 or length <= _SHORT):
        plan = _plan_whole(lines, lines.inner, words, _GATHERED_ODD)
    else:
        return _plan_whole(lines, lines.inner, words, _GATHERED)
    return plan._replace(kind=Lines(0, 0, lines.inner), route="run", length_dtype=index_dtype(math.prod(lines)))


def are_long_columns(lines: Lines, dtype: DType, tiles: int = 1) -> bool:
    """Whether `_long_columns` beats the plan, which would read these twice in narrow strips."""
    return lines.inner > _NARROW and dtype.bits > 8 and not _is_whole(lines, dtype, tiles)


@lru_cache(REMEMBERED_SHAPES)
def _is_whole(lines: Lines, dtype: DType, tiles: int) -> bool:
    words = dtypes.accumulator(dtype).bytes // 4 * tiles
    return _plan_strips(lines, words, lines.inner * dtype.bytes % VECTOR_BYTES != 0).whole


def _plan_strips(lines: Lines, words: int, is_odd: bool) -> LinesPlan:
    """Unaligned strips share sectors with their neighbours, so they are as wide as they can be."""
    columns, column = _STRIP, rounded_up(lines.length) * words
    if columns * column > (_MOST_HELD if is_odd else _LARGEST_STRIP):
        tile = Lines(1, _STRIP_CHUNK // (columns * words), columns)
        if is_odd:  # cp.async would take no more than an element
            return LinesPlan(lines.kind(_NARROW), tile, _STRIP_CHUNK // _PER_THREAD, False)
        return LinesPlan(lines.kind(_NARROW), tile, _CHUNK_THREADS, False, "staged")
    while is_odd and columns < min(lines.inner, _WIDEST_STRIP) and 2 * columns * column <= _GATHERED_ODD:
        columns *= 2
    return _plan_whole(lines, columns, words, _GATHERED)


def _plan_whole(lines: Lines, columns: int, words: int, gathered: int) -> LinesPlan:
    length = rounded_up(lines.length)
    outer = 1 if lines.outer == 1 else 1 << max(1, gathered // (length * columns * words)).bit_length() - 1
    warps = T.ceildiv(outer * length * columns * words, WARP * _PER_THREAD)
    threads = WARP * (warps if outer == 1 else 1 << (warps - 1).bit_length())
    return LinesPlan(lines.kind(_NARROW), Lines(outer, length, columns), threads, True)


def _rows_between_cuts(inner: int, dtype: DType) -> int:
    """The fewest rows of `inner` columns that fill whole sectors; for single elements, a cache line."""
    span = _CUT_BYTES if inner == 1 else SECTOR_BYTES
    return span // math.gcd(span, inner * dtype.bytes)


def count_chunks(plan: LinesPlan, length: Any, dtype: DType) -> Any:
    """The first chunk of a run's line starts early, at a cut."""
    early = _rows_between_cuts(plan.tile.inner, dtype) - plan.unit if plan.is_run else 0
    return T.max(T.ceildiv(length + early, plan.tile.length), 1)  # a positive divisor is a cheap one


def walk_of(plan: LinesPlan, extents: tuple[Any, ...], like: Any, weight: Any, group: Any, chunk: Any) -> Walk:
    walk = (_Run if plan.is_run else _Strip)(plan, extents, like, group, chunk)
    if weight is not None:
        walk.weight = walk.along(weight)
    return walk


class Walk:
    """One block's tile of the lines. Its fragments are in the dtype that sums are carried in."""

    def __init__(self, plan: LinesPlan, extents: tuple[Any, ...], like: Any, group: Any, chunk: Any) -> None:
        (_, self.length, inner), dtype = extents, like.dtype
        self.plan, self.wide, strips = plan, dtypes.accumulator(dtype), T.ceildiv(inner, plan.tile.inner)
        self.dtype, self.tile, self.kept = dtype, plan.tile, (plan.tile.outer, plan.tile.inner)
        self.origin = group // strips * plan.tile.outer, chunk * plan.tile.length, group % strips * plan.tile.inner
        self.weight: Element = lambda *at: 1
        self.eviction = "evict_first" if plan.crowds_cache else None  # of what is read for the last time, or written
        self.width = _COLUMNS_HELD if plan.tile.inner > 1 and not plan.whole else None

    def fragment(self, element: Element | None = None) -> Any:
        """A tile of these values; without any, one value for each line."""
        return T.alloc_fragment(self.kept, self.wide) if element is None else _filled(self, element)

    def sums(self, element: Element) -> Any:
        """Each line's sum of these values."""
        T.reduce_sum(self.fragment(element), total := self.fragment(), dim=1)
        return total

    def along(self, vector: Any) -> Element:
        """The values of a tensor with one for each position in a line."""
        return lambda o, i, c: vector[self.origin[1] + i]

    def fetch(self, tensor: Any, is_last: bool = False) -> Any:
        """Start to bring in a tensor's tile. The result is for `read` and `write`. `is_last`: of two reads."""
        raise NotImplementedError

    def read(self, fetched: Any, padding: float | None) -> Any:
        """The tile as a fragment, with `padding` outside the lines; with None, anything may stand there."""
        raise NotImplementedError

    def write(self, tensor: Any, element: Element, spent: Any) -> None:
        """Store the tile's results. They may pass through `spent`, something fetched that has been read."""
        raise NotImplementedError


@T.macro
def _filled(walk: Walk, element: Element) -> Any:
    tile = T.alloc_fragment(walk.tile, walk.wide)
    for o, i, c in T.Parallel(*walk.tile, coalesced_width=walk.width):
        tile[o, i, c] = element(o, i, c)
    return tile


class _Strip(Walk):
    def fetch(self, tensor: Any, is_last: bool = False) -> Any:
        if self.plan.route == "direct":
            return tensor
        held = T.alloc_shared(self.tile, tensor.dtype)
        T.copy(tensor[self.origin], held)
        return held

    @T.macro
    def read(self, fetched: Any, padding: float | None) -> Any:
        first, start, column = self.origin if self.plan.route == "direct" else (0, 0, 0)

        def element(o: Any, i: Any, c: Any) -> Any:
            inside = not padding or self.origin[1] + i < self.length
            return fetched[first + o, start + i, column + c] if inside else padding

        return self.fragment(element)

    @T.macro
    def write(self, tensor: Any, element: Element, spent: Any) -> None:
        first, start, column = self.origin
        for o, i, c in T.Parallel(*self.tile, coalesced_width=self.width):
            tensor[first + o, start + i, column + c] = element(o, i, c)


class _Run(Walk):
    """Its origin lies `shift` elements into its window. A line's first chunk has its origin before the line."""

    def __init__(self, plan: LinesPlan, extents: tuple[Any, ...], like: Any, group: Any, chunk: Any) -> None:
        super().__init__(plan, extents, like, group, chunk)
        (first, start, _), (lines, steps, inner) = self.origin, plan.tile
        vector, size = VECTOR_BYTES // self.dtype.bytes, math.prod(plan.tile)
        row, self.shift = first * self.length, 0
        if not plan.whole:
            cut = _rows_between_cuts(inner, self.dtype) // plan.unit
            start -= first * (self.length // plan.unit) % cut * plan.unit
            self.origin = first, start, 0
        elif lines * inner % vector:
            self.shift, size = row * inner % vector, size + vector
        low, high = T.max(-start, 0) * inner, lines * T.clamp(self.length - start, 0, steps) * inner
        self.window = Window(
            like.shape[0], like.dtype, (row + start) * inner, self.shift + low, self.shift + high, size
        )

    def _place(self, o: Any, i: Any, c: Any) -> Any:
        return self.shift + (o * self.length + i) * self.tile.inner + c

    def along(self, vector: Any) -> Element:
        if not self.plan.whole:
            return super().along(vector)
        T.copy(vector, held := T.alloc_shared(self.tile.length, vector.dtype))
        return lambda o, i, c: held[i]

    def fetch(self, tensor: Any, is_last: bool = False) -> Any:
        return tensor, self.window.fetch(tensor, None, self.eviction if is_last else None)

    @T.macro
    def read(self, fetched: Any, padding: float | None) -> Any:
        (tensor, held), window = fetched, self.window
        window.finish(tensor, held)

        def masked(o: Any, i: Any, c: Any) -> Any:
            return held[self._place(o, i, c)] if 0 <= self.origin[1] + i < self.length else padding

        if self.plan.whole or (padding and self.dtype.bits == 8):  # a cast to these gives no infinity
            return self.fragment(masked)
        if padding is not None and window.high - window.low < window.size:
            T.fill(held[: window.low], padding)
            T.fill(held[window.high : window.size], padding)
        return self.fragment(lambda *at: held[self._place(*at)])

    @T.macro
    def write(self, tensor: Any, element: Element, spent: Any) -> None:
        _, held = spent
        for o, i, c in T.Parallel(*self.tile, coalesced_width=self.width):
            if not self.plan.whole or i < self.length:
                held[self._place(o, i, c)] = element(o, i, c)
        self.window.store(held, tensor, self.eviction)
