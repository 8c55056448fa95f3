"""A block's share of some long lines, in shared memory: how it gets there and back, and which thread walks what.

Every access to a tensor is an aligned vector, but for the elements at the ends of the array's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._window import Window
from pytile.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP

THREADS = 256
WARPS = THREADS // WARP
_BATCH_BYTES = 64  # that a thread takes at once
# Gets a batch: for each line of the thread's, each operand's elements. It may give results in the same form.
Visit = Callable[[Sequence[Sequence[Sequence[Any]]]], Sequence[Sequence[Any]]]


class Shape(NamedTuple):
    """A slab has up to `steps` of each of `lines` lines. It `is_skewed` if rows may start within a sector."""

    dtype: DType
    steps: int
    lines: int
    is_skewed: bool

    @property
    def vector(self) -> int:
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def halo(self) -> int:
        """The columns that a strip has in common with the next.

        A sector that two blocks write costs a read of DRAM, so they part each row where one begins.
        """
        return SECTOR_BYTES // self.dtype.bytes * self.is_skewed

    def strips(self, inner: Any) -> Any:
        return T.max(T.ceildiv(inner - self.halo, self.lines - self.halo), 1)


class Columns:
    """Some rows of a strip of columns. A warp takes every eighth row, so that all of its rows have one skew."""

    def __init__(self, shape: Shape, size: Any, length: Any, inner: Any, steps: Any, group: Any, chunk: Any) -> None:
        slice_, strip = divmod(group, shape.strips(inner))
        left = strip * (shape.lines - shape.halo)
        self.is_first, self.is_last = T.bind(strip == 0), T.bind(left + shape.lines >= inner)
        self.shape, self.size, self.inner, self.own = shape, size, inner, shape.lines // WARP
        self.pitch, self.sharers = shape.lines + shape.vector * shape.is_skewed, WARPS
        self.corner = T.bind((slice_ * length + chunk * steps) * inner + left)
        self.rows = T.bind(T.int32(T.clamp(length - chunk * steps, 0, T.min(steps, shape.steps))))
        self.columns = T.bind(T.int32(T.clamp(inner - left, 0, shape.lines)))

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        """The thread's number among those that share one of its lines, and that line's in the slab."""
        warp, lane = divmod(thread, WARP)
        return warp, lane + line * WARP if self.shape.is_skewed else lane * self.own + line

    def _skew(self, row: Any) -> Any:
        return T.int32((self.corner + row * self.inner) % self.shape.vector) if self.shape.is_skewed else 0

    def _start(self, row: Any, place: Any) -> Any:
        """Of the tensor's vector that lies at a place in a row. The clamp keeps the guards in 32 bits."""
        vector = self.shape.vector
        return T.clamp((self.corner + row * self.inner) // vector + place // vector, 0, self.size // vector) * vector

    @T.macro
    def fetch(self, tensor: Any) -> Any:
        held, vector = T.alloc_shared((self.shape.steps, self.pitch), self.shape.dtype), self.shape.vector
        for i, k in T.Parallel(*held.shape):
            at, is_wanted = self._start(i, k), (i < self.rows) & (k // vector * vector < self._skew(i) + self.columns)
            held[i, k] = tensor[at + k % vector] if is_wanted and at + vector <= self.size else 0
        return held

    @T.macro
    def finish(self, tensor: Any, held: Any, padding: float) -> None:
        """Add the last elements of an array that ends within a vector."""
        last, vector = T.max(self.rows - 1, 0), self.shape.vector
        if self.shape.is_skewed and self.corner + last * self.inner + self.columns > self.size // vector * vector:
            for k in T.Parallel(self.pitch):
                held[last, k] = tensor[self._start(last, k) + k % vector]

    @T.macro
    def prefetch(self, tensor: Any, share: float) -> None:
        line = LINE_BYTES // self.shape.dtype.bytes
        for i, k in T.Parallel(int(self.shape.steps * share), T.ceildiv(self.pitch, line)):
            if i < self.rows:
                T.prefetch(tensor[self._start(i, T.min(k * line, self.pitch - 1))])

    @T.macro
    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        warp, own, dtype = thread // WARP, self.own, self.shape.dtype
        first, apart = self._skew(warp) + self.place_of(thread, 0)[1], WARP if self.shape.is_skewed else 1
        count, most = (self.rows - warp + WARPS - 1) // WARPS, _BATCH_BYTES // (own * dtype.bytes * len(tiles))

        def take(step: Any, batch: int) -> None:
            values, lanes = [T.alloc_local((batch, own), dtype) for _ in tiles], T.unroll if apart > 1 else T.vectorized
            for k in T.unroll(batch):
                for tile, loaded in zip(tiles, values):
                    for v in lanes(own):
                        loaded[k, v] = tile[(step + k) * WARPS + warp, first + v * apart]
            results = visit(
                [[_widened(each[k, v] for k in list(range(batch))) for each in values] for v in list(range(own))]
            )
            for v, column in enumerate(results):
                for k, result in enumerate(column):
                    values[0][k, v] = result
            for k in T.unroll(batch if results else 0):
                for v in lanes(own):
                    tiles[0][(step + k) * WARPS + warp, first + v * apart] = values[0][k, v]

        for batch in T.serial(count // most):
            take(batch * most, most)
        for step in T.serial(count // most * most, count):
            take(step, 1)

    def _stored(self, row: Any) -> tuple[Any, Any]:
        """The places in a row from which, and up to which, this slab's results are stored."""
        skew, halo = self._skew(row), self.shape.halo
        if not halo:
            return 0, self.columns
        cut = T.int32(-(self.corner + row * self.inner) % halo)
        high = T.Select(self.is_last, self.columns, cut + self.shape.lines - halo)
        return skew + T.Select(self.is_first, 0, cut), skew + high

    @T.macro
    def store(self, held: Any, tensor: Any) -> None:
        vector = self.shape.vector
        for i, k in T.Parallel(*held.shape):
            at, left, (low, high) = self._start(i, k), k // vector * vector, self._stored(i)
            if (i < self.rows) & (left >= low) & (left + vector <= high) & (at + vector <= self.size):
                tensor[at + k % vector] = held[i, k]
        if self.shape.is_skewed and (self.is_first or self.is_last):  # the vectors that two rows share
            for i, is_end, k in T.Parallel(self.shape.steps, 2, vector, coalesced_width=1):
                low, high = self._stored(i)
                place = (high // vector * vector if is_end else 0) + k
                if (i < self.rows) & (low <= place) & (place < high) & (is_end or 0 < low < vector <= high):
                    tensor[self._start(i, place) + k] = held[i, place]


class Row:
    """A stretch of one contiguous line. The first of a line starts early, so that all are cut at cache lines."""

    own, sharers = 1, THREADS

    def __init__(self, shape: Shape, size: Any, length: Any, inner: Any, steps: Any, group: Any, chunk: Any) -> None:
        start, line = group * length, LINE_BYTES // shape.dtype.bytes
        origin = (start // line + chunk * (steps // line)) * line
        low = T.int32(T.clamp(start - origin, 0, line))
        high = T.int32(T.clamp(start + length - origin, 0, T.min(steps, shape.steps)))
        self.shape, self.window = shape, Window(size, shape.dtype, origin, low, high, shape.steps)
        self.turn = THREADS * shape.vector

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        return thread, 0

    def fetch(self, tensor: Any) -> Any:
        return self.window.fetch(tensor)

    @T.macro
    def finish(self, tensor: Any, held: Any, padding: float) -> None:
        window = self.window
        window.finish(tensor, held)
        if window.low > 0 or window.high % self.turn != 0:
            T.fill(held[: window.low], padding)
            T.fill(held[window.high : T.ceildiv(window.high, self.turn) * self.turn], padding)

    @T.macro
    def prefetch(self, tensor: Any, share: float) -> None:
        line = LINE_BYTES // self.shape.dtype.bytes
        for k in T.Parallel(int(self.shape.steps * share) // line):
            if k * line < self.window.high:
                T.prefetch(tensor[self.window.base + k * line])

    @T.macro
    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        vector, count = self.shape.vector, T.ceildiv(self.window.high, self.turn)
        most = _BATCH_BYTES // (VECTOR_BYTES * len(tiles))

        def take(step: Any, batch: int) -> None:
            values = [T.alloc_local(batch * vector, self.shape.dtype) for _ in tiles]
            for k in T.unroll(batch):
                for tile, loaded in zip(tiles, values):
                    for v in T.vectorized(vector):
                        loaded[k * vector + v] = tile[(step + k) * self.turn + thread * vector + v]
            results = visit([[_widened(each[k] for k in list(range(batch * vector))) for each in values]])
            for k, result in enumerate(results[0] if results else ()):
                values[0][k] = result
            for k in T.unroll(batch if results else 0):
                for v in T.vectorized(vector):
                    tiles[0][(step + k) * self.turn + thread * vector + v] = values[0][k * vector + v]

        for batch in T.serial(count // most):
            take(batch * most, most)
        for step in T.serial(count // most * most, count):
            take(step, 1)

    def store(self, held: Any, tensor: Any) -> None:
        self.window.store(held, tensor)


def _widened(elements: Any) -> list[Any]:
    return [T.bind(dtypes.accumulator(each.dtype)(each)) for each in elements]
