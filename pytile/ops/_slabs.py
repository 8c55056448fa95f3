"""A block's share of some long columns, in shared memory: how it gets there and back, and which thread walks what.

Every access to a tensor is an aligned vector, but for the elements at the ends of the array's rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._arrays import Lines, ceil_power_of_two, index_dtype
from pytile.target import SECTOR_BYTES, VECTOR_BYTES, WARP

THREADS = 256
WARPS = THREADS // WARP
STRIP_BYTES = 256  # of a slab's row
_BATCH_BYTES = 64  # that a thread takes at once
# Gets a batch: for each line of the thread's, each operand's elements. It gives each line's results, or nothing.
Visit = Callable[[Sequence[Sequence[Sequence[Any]]]], Sequence[Sequence[Any]]]


class Shape(NamedTuple):
    """A slab has up to `steps` of each of `lines` lines. It `is_skewed` if rows may start within a sector."""

    dtype: DType
    steps: int
    lines: int
    is_skewed: bool

    @staticmethod
    def of(lines: Lines, dtype: DType, row_bytes: int) -> Shape:
        """It has no steps yet."""
        columns = max(min(row_bytes // dtype.bytes, ceil_power_of_two(lines.inner)), WARP)
        return Shape(dtype, 0, columns, lines.inner * dtype.bytes % SECTOR_BYTES != 0)

    def within(self, room: int) -> Shape:
        """With as many steps as fit in that many bytes."""
        return self._replace(steps=room // (self.pitch * self.dtype.bytes * self.turn) * self.turn)

    def index_dtype(self, lines: Lines) -> DType:
        return index_dtype(math.prod(lines) + 2 * self.steps * (lines.inner + self.lines))

    @property
    def unit(self) -> int:
        """A known divisor of the array's columns."""
        return 1 if self.is_skewed else self.vector

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def pitch(self) -> int:
        return self.lines + self.vector * self.is_skewed

    @property
    def turn(self) -> int:
        """The steps that the block moves with a vector for each thread. Rows that far apart have one skew."""
        return THREADS * self.vector // self.lines

    @property
    def halo(self) -> int:
        """The columns that a strip has in common with the next.

        A sector that two blocks write costs a read of DRAM, so they part each row where one begins.
        """
        return SECTOR_BYTES // self.dtype.bytes * self.is_skewed

    def strips(self, inner: Any) -> Any:
        return T.max(T.ceildiv(inner - self.halo, self.lines - self.halo), 1)


class Slab:
    """The `chunk`-th `steps` rows of a `group` of columns, in arrays of `size` elements. Its tiles are flat.

    A warp walks every eighth row, so that all of its rows have one skew, and each of its threads `own` columns.
    """

    def __init__(self, shape: Shape, size: Any, length: Any, inner: Any, steps: Any, group: Any, chunk: Any) -> None:
        outer, strip = divmod(group, shape.strips(inner))
        left = strip * (shape.lines - shape.halo)
        self.shape, self.size, self.inner, self.own = shape, size, inner, shape.lines // WARP
        self.is_first, self.is_last = T.bind(strip == 0), T.bind(left + shape.lines >= inner)
        self.corner = T.bind((outer * length + chunk * steps) * inner + left)
        self.rows = T.bind(T.int32(T.clamp(length - chunk * steps, 0, T.min(steps, shape.steps))))
        self.columns = T.bind(T.int32(T.clamp(inner - left, 0, shape.lines)))

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        """The thread's warp, and which of the slab's columns one of its own is."""
        warp, lane = divmod(thread, WARP)
        return warp, lane + line * WARP if self.shape.is_skewed else lane * self.own + line

    def _at(self, number: Any) -> Any:
        """Where a tensor's vector starts. The clamp keeps the guards in 32 bits."""
        return T.clamp(number, 0, self.size // self.shape.vector) * self.shape.vector

    def _skew(self, row: Any) -> Any:
        return T.int32((self.corner + row * self.inner) % self.shape.vector) if self.shape.is_skewed else 0

    def _first_vector(self, row: Any) -> Any:
        return (self.corner + row * self.inner) // self.shape.vector

    def _stored(self, row: Any) -> tuple[Any, Any]:
        """The places in a row from which, and up to which, this slab's results are stored."""
        skew, halo = self._skew(row), self.shape.halo
        if not halo:
            return 0, self.columns
        cut = T.int32(-(self.corner + row * self.inner) % halo)
        high = T.Select(self.is_last, self.columns, cut + self.shape.lines - halo)
        return skew + T.Select(self.is_first, 0, cut), skew + high

    @T.macro
    def _each_vector(self, is_wanted: Callable[[Any, Any], Any], move: Callable[[Any, Any, Any], None]) -> None:
        """`move(place, number, is_wanted(row, column))` for each vector of the slab's rows."""
        shape, vector = self.shape, self.shape.vector
        apart = shape.turn // vector * self.inner
        for first, k in T.Parallel(shape.turn, shape.lines // vector, coalesced_width=1):
            start, wanted = T.bind(self._first_vector(first) + k), T.bind(is_wanted(first, k * vector))
            for turn in T.serial((self.rows - first + shape.turn - 1) // shape.turn):
                move((turn * shape.turn + first) * shape.pitch + k * vector, start + turn * apart, wanted)
        for row in T.Parallel(shape.steps if shape.is_skewed else 0, coalesced_width=1):
            if row < self.rows:
                last = self._first_vector(row) + shape.lines // vector
                move(row * shape.pitch + shape.lines, last, is_wanted(row, shape.lines))

    def fetch(self, tensors: Sequence[Any], tiles: Sequence[Any]) -> None:
        """Start the copies. A vector of other columns, or one that the array ends in, gives zeros."""

        def move(place: Any, number: Any, is_wanted: Any) -> None:
            at, vector = self._at(number), self.shape.vector
            for tensor, held in zip(tensors, tiles):
                to, source = T.access_ptr(held[place], "w"), T.access_ptr(tensor[at], "r")
                T.ptx_cp_async(to, source, vector, is_wanted & (at + vector <= self.size))

        self._each_vector(lambda row, left: left < self._skew(row) + self.columns, move)

    @T.macro
    def finish(self, tensors: Sequence[Any], tiles: Sequence[Any]) -> None:
        """Once the copies have landed, add the last elements of an array that ends within a vector."""
        last, vector = T.max(self.rows - 1, 0), self.shape.vector
        if self.shape.is_skewed and self.corner + last * self.inner + self.columns > self.size // vector * vector:
            for k in T.Parallel(self.shape.pitch):
                at = self._at(self._first_vector(last) + k // vector) + k % vector
                for tensor, held in zip(tensors, tiles):
                    held[last * self.shape.pitch + k] = tensor[at]

    @T.macro
    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        """Take a thread through its elements. Any results replace those of the first tile."""
        shape, own, (warp, column) = self.shape, self.own, self.place_of(thread, 0)
        first, count = warp * shape.pitch + self._skew(warp) + column, (self.rows - warp + WARPS - 1) // WARPS
        lanes, apart = (T.unroll, WARP) if shape.is_skewed else (T.vectorized, 1)
        most, wide = _BATCH_BYTES // (own * shape.dtype.bytes * len(tiles)), dtypes.accumulator(shape.dtype)

        def take(step: Any, batch: int) -> None:
            values, rows = [T.alloc_local((batch, own), shape.dtype) for _ in tiles], list(range(batch))
            for k in T.unroll(batch):
                for tile, loaded in zip(tiles, values):
                    for v in lanes(own):
                        loaded[k, v] = tile[first + (step + k) * WARPS * shape.pitch + v * apart]
            results = visit([[[T.bind(wide(each[k, v])) for k in rows] for each in values] for v in list(range(own))])
            for v, found in enumerate(results):
                for k, result in enumerate(found):
                    values[0][k, v] = result
            for k in T.unroll(batch if results else 0):
                for v in lanes(own):
                    tiles[0][first + (step + k) * WARPS * shape.pitch + v * apart] = values[0][k, v]

        for batch in T.serial(count // most):
            take(batch * most, most)
        for step in T.serial(count // most * most, count):
            take(step, 1)

    @T.macro
    def store(self, held: Any, tensor: Any) -> None:
        vector = self.shape.vector

        def is_whole(row: Any, left: Any) -> Any:
            low, high = self._stored(row)
            return (left >= low) & (left + vector <= high)

        def move(place: Any, number: Any, is_wanted: Any) -> None:
            at = self._at(number)
            if is_wanted & (at + vector <= self.size):
                for v in T.vectorized(vector):
                    tensor[at + v] = held[place + v]

        self._each_vector(is_whole, move)
        if self.shape.is_skewed and (self.is_first or self.is_last):  # the vectors that two rows share
            for i, is_end, k in T.Parallel(self.shape.steps, 2, vector, coalesced_width=1):
                low, high = self._stored(i)
                place = (high // vector * vector if is_end else 0) + k
                if (i < self.rows) & (low <= place) & (place < high) & (is_end or 0 < low < vector <= high):
                    tensor[self._at(self._first_vector(i) + place // vector) + k] = held[i * self.shape.pitch + place]
