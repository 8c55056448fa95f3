"""How a block meets the lines of an array: which tile it takes, and how the tile gets to registers and back.

A strip is a box of the array. A run is a tile with all the columns, and so a stretch of the flat array. It moves
through shared memory in aligned vectors, whatever the length of its lines.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.ops._arrays import Lines, rounded_up
from pytile.target import VECTOR_BYTES, WARP, WIDE_ELEMENTS

_NARROW = 32  # arrays with up to this many columns are compiled for their exact width
_STRIP, _WIDEST_STRIP = 32, 256  # columns
_PER_THREAD = 32  # float32 elements, like the next two
_GATHERED, _GATHERED_RUN = 4096, 8192  # what short lines are gathered to
_LONGEST_ROW, _MOST_HELD = 32768, 16384  # of a tile that spans its lines
_SHORT = 256  # longer unaligned rows go straight to registers
_CHUNK_BYTES, _CHUNK_THREADS = 16 * 1024, 128
_CUT_BYTES = 128  # a row is cut at cache lines, since a warp that straddles them moves a tenth less
_COLUMN_VECTOR = 2  # each of a thread's columns costs it a reduction

Element = Callable[[Any, Any, Any], Any]  # a value for each point of a tile


class Plan(NamedTuple):
    """All that a kernel is compiled for, of an array's shape."""

    kind: Lines
    tile: Lines
    threads: int
    whole: bool  # a tile spans its lines; otherwise it is a chunk of them
    is_run: bool = False
    unit: int = 1  # a known divisor of the lines' length
    length_dtype: DType = dtypes.int32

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


def choose_plan(lines: Lines, dtype: DType, tiles: int) -> Plan:
    """For an operation that holds that many `tiles` in registers."""
    inner, length = lines.inner if lines.inner <= _NARROW else _STRIP, rounded_up(lines.length)
    words, vector = dtypes.accumulator(dtype).bytes // 4 * tiles, VECTOR_BYTES // dtype.bytes
    whole = length * inner * words <= (_LONGEST_ROW if inner == 1 else _MOST_HELD)
    is_odd = inner % vector and (inner > 1 or (length <= _SHORT and lines.length % vector))
    is_run = lines.inner <= _NARROW and bool(is_odd or not whole)
    if whole:
        while inner < min(lines.inner, _WIDEST_STRIP) and 2 * inner * length * words <= _GATHERED:
            inner *= 2
        gathered = max(1, (_GATHERED_RUN if is_run else _GATHERED) // (length * inner * words))
        tile = Lines(1 if lines.outer == 1 else 1 << gathered.bit_length() - 1, length, inner)
        warps = T.ceildiv(math.prod(tile) * words, WARP * _PER_THREAD)
        threads = WARP * (warps if tile.outer == 1 else 1 << (warps - 1).bit_length())
    else:
        elements, cut = _CHUNK_BYTES // max(dtype.bytes, 2) // tiles, _rows_between_cuts(inner, dtype)
        tile, threads = Lines(1, max(elements // inner // cut, 1) * cut, inner), _CHUNK_THREADS
    if not is_run:
        return Plan(lines.kind(_NARROW), tile, threads, whole)
    unit = vector if not whole and inner == 1 and lines.length % vector == 0 else 1
    index = dtypes.int64 if math.prod(lines) >= WIDE_ELEMENTS else dtypes.int32
    return Plan(Lines(0, 0, inner), tile, threads, whole, True, unit, index)


def _rows_between_cuts(inner: int, dtype: DType) -> int:
    """The fewest rows of `inner` columns that fill whole vectors; for single elements, a cache line."""
    span = _CUT_BYTES if inner == 1 else 2 * VECTOR_BYTES
    return span // math.gcd(span, inner * dtype.bytes)


def count_chunks(plan: Plan, length: Any, dtype: DType) -> Any:
    """The first chunk of a run's line starts early, at a cut."""
    early = _rows_between_cuts(plan.tile.inner, dtype) - plan.unit if plan.is_run else 0
    return T.max(T.ceildiv(length + early, plan.tile.length), 1)  # a positive divisor is a cheap one


def walk_of(plan: Plan, extents: tuple[Any, ...], like: Any, group: Any, chunk: Any) -> Walk:
    return (_Run if plan.is_run else _Strip)(plan, extents, like, group, chunk)


class Walk:
    """One block's tile of the lines. Its fragments are in the dtype that sums are carried in."""

    def __init__(self, plan: Plan, extents: tuple[Any, ...], like: Any, group: Any, chunk: Any) -> None:
        (_, self.length, inner), dtype = extents, like.dtype
        self.plan, self.wide, strips = plan, dtypes.accumulator(dtype), T.ceildiv(inner, plan.tile.inner)
        self.dtype, self.tile, self.kept = dtype, plan.tile, (plan.tile.outer, plan.tile.inner)
        self.origin = group // strips * plan.tile.outer, chunk * plan.tile.length, group % strips * plan.tile.inner
        self.width = _COLUMN_VECTOR if plan.tile.inner > 1 else None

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

    def fetch(self, tensor: Any) -> Any:
        """Start to bring in a tensor's tile. The result is for `read` and `write`."""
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
    def fetch(self, tensor: Any) -> Any:
        if self.plan.whole:
            return tensor
        T.copy(tensor[self.origin], held := T.alloc_shared(self.tile, tensor.dtype))
        return held

    @T.macro
    def read(self, fetched: Any, padding: float | None) -> Any:
        first, start, column = self.origin if self.plan.whole else (0, 0, 0)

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
    """Its shared tile is a window of the flat array from `base`, in which its own elements lie from `low` to `high`."""

    def __init__(self, plan: Plan, extents: tuple[Any, ...], like: Any, group: Any, chunk: Any) -> None:
        super().__init__(plan, extents, like, group, chunk)
        (first, start, _), (lines, steps, inner), dtype = self.origin, plan.tile, self.dtype
        self.vector, self.size = VECTOR_BYTES // dtype.bytes, math.prod(plan.tile)
        row, self.shift = first * self.length, 0  # among all the array's rows; the origin's place in the window
        if not plan.whole:
            cut = _rows_between_cuts(inner, dtype) // plan.unit
            start -= first * (self.length // plan.unit) % cut * plan.unit
            self.origin = first, start, 0
        elif lines * inner % self.vector:
            self.shift, self.size = row * inner % self.vector, self.size + self.vector
        self.end = like.shape[0]
        self.base = T.bind(T.clamp((row + start) * inner // self.vector, 0, self.end // self.vector)) * self.vector
        self.low = T.bind(self.shift + T.max(-start, 0) * inner)
        rest = T.clamp(self.length - start, 0, steps)
        self.high = T.bind(T.clamp(self.end - self.base, 0, self.shift + lines * rest * inner))

    def _exists(self, k: Any) -> Any:
        """Whether the array holds all of the vector at a place. Said this way, it spares a guard for each element."""
        return self.base + (k // self.vector + 1) * self.vector <= self.end

    def _place(self, o: Any, i: Any, c: Any) -> Any:
        return self.shift + (o * self.length + i) * self.tile.inner + c

    def along(self, vector: Any) -> Element:
        if not self.plan.whole:
            return super().along(vector)
        T.copy(vector, held := T.alloc_shared(self.tile.length, vector.dtype))
        return lambda o, i, c: held[i]

    @T.macro
    def fetch(self, tensor: Any) -> Any:
        held = T.alloc_shared(self.size, tensor.dtype)
        for k in T.Parallel(self.size):
            held[k] = tensor[self.base + k] if k // self.vector * self.vector < self.high and self._exists(k) else 0
        return tensor, held

    @T.macro
    def read(self, fetched: Any, padding: float | None) -> Any:
        tensor, held = fetched
        if self.base + self.high > self.end // self.vector * self.vector:  # the array ends within a vector
            last = self.high // self.vector * self.vector
            T.copy(tensor[self.base + last : self.base + last + self.vector], held[last : last + self.vector])
        if self.plan.whole:
            return self.fragment(lambda o, i, c: _chosen(i < self.length, held, self._place(o, i, c), padding))
        if padding is not None and self.high - self.low < self.size:
            T.fill(held[: self.low], padding)
            T.fill(held[self.high : self.size], padding)
        return self.fragment(lambda *at: held[self._place(*at)])

    @T.macro
    def write(self, tensor: Any, element: Element, spent: Any) -> None:
        held, vector = spent[1], self.vector
        for o, i, c in T.Parallel(*self.tile, coalesced_width=self.width):
            if not self.plan.whole or i < self.length:
                held[self._place(o, i, c)] = element(o, i, c)
        first, stop = T.ceildiv(self.low, vector), self.high // vector
        for k in T.Parallel(self.size):
            if first <= k // vector < stop and self._exists(k):
                tensor[self.base + k] = held[k]
        for end, k in T.Parallel(2, vector, coalesced_width=1):  # the vectors that it shares with its neighbours
            place = (stop if end else first - 1) * vector + k
            if self.low <= place < self.high and (end or first <= stop):
                tensor[self.base + place] = held[place]


@T.macro
def _chosen(inside: Any, held: Any, place: Any, padding: float | None) -> Any:
    return held[place] if inside else padding
