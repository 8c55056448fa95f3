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
# Gets a batch: for each line of the thread's, each operand's elements. It gives each line's results, or nothing.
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
    def pitch(self) -> int:
        return self.lines + self.vector * self.is_skewed

    @property
    def turn(self) -> int:
        """The steps that the block moves with a vector for each thread. Rows that far apart have one skew."""
        return THREADS * self.vector // self.lines

    @property
    def sharers(self) -> int:
        """The threads that each walk a part of one line."""
        return THREADS if self.lines == 1 else WARPS

    @property
    def halo(self) -> int:
        """The columns that a strip has in common with the next.

        A sector that two blocks write costs a read of DRAM, so they part each row where one begins.
        """
        return SECTOR_BYTES // self.dtype.bytes * self.is_skewed

    def strips(self, inner: Any) -> Any:
        return T.max(T.ceildiv(inner - self.halo, self.lines - self.halo), 1)


class Slab:
    """The `chunk`-th `steps` of a `group` of lines, in arrays of `size` elements. Its tiles are flat."""

    own = 1  # lines that a thread walks

    def __init__(self, shape: Shape, size: Any) -> None:
        self.shape, self.size = shape, size

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        """The thread's number among those that share one of its lines, and that line's in the slab."""
        raise NotImplementedError

    def fetch(self, tensor: Any, held: Any) -> None:
        """Start the copies of the whole vectors."""
        raise NotImplementedError

    def finish(self, tensor: Any, held: Any, padding: float) -> None:
        """Once those have landed, add the last elements of an array that ends within a vector."""
        raise NotImplementedError

    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        """Take a thread through its elements. Any results replace those of the first tile."""
        raise NotImplementedError

    def store(self, held: Any, tensor: Any) -> None:
        raise NotImplementedError

    def _at(self, number: Any) -> Any:
        """Where a tensor's vector starts. The clamp keeps the guards in 32 bits."""
        return T.clamp(number, 0, self.size // self.shape.vector) * self.shape.vector

    def _start_copy(self, held: Any, place: Any, tensor: Any, number: Any, is_wanted: Any = True) -> None:
        """A vector that is not wanted, or that the array ends in, gives zeros."""
        at, vector = self._at(number), self.shape.vector
        exists = is_wanted & (at + vector <= self.size)
        T.ptx_cp_async(T.access_ptr(held[place], "w"), T.access_ptr(tensor[at], "r"), vector, exists)


@T.macro
def _walk(
    tiles: Sequence[Any], count: Any, place: Callable[..., Any], width: int, is_wide: bool, lines: int, visit: Visit
) -> None:
    """A thread's `count` steps, each of `width` elements: of that many `lines`, or of one."""
    dtype, lanes = tiles[0].dtype, T.vectorized if is_wide else T.unroll
    most = _BATCH_BYTES // (width * dtype.bytes * len(tiles))

    def take(step: Any, batch: int) -> None:
        values = [T.alloc_local(batch * width, dtype) for _ in tiles]
        for k in T.unroll(batch):
            for tile, loaded in zip(tiles, values):
                for v in lanes(width):
                    loaded[k * width + v] = tile[place(step + k, v)]
        places = [list(range(line, batch * width, lines)) for line in list(range(lines))]
        wide = dtypes.accumulator(dtype)
        results = visit([[[T.bind(wide(each[at])) for at in line] for each in values] for line in places])
        for line, found in zip(places, results):
            for at, result in zip(line, found):
                values[0][at] = result
        for k in T.unroll(batch if results else 0):
            for v in lanes(width):
                tiles[0][place(step + k, v)] = values[0][k * width + v]

    for batch in T.serial(count // most):
        take(batch * most, most)
    for step in T.serial(count // most * most, count):
        take(step, 1)


class Columns(Slab):
    """Some rows of a strip of columns. A warp walks every eighth row, so that all of its rows have one skew."""

    def __init__(self, shape: Shape, size: Any, length: Any, inner: Any, steps: Any, group: Any, chunk: Any) -> None:
        super().__init__(shape, size)
        outer, strip = divmod(group, shape.strips(inner))
        left, self.inner, self.own = strip * (shape.lines - shape.halo), inner, shape.lines // WARP
        self.is_first, self.is_last = T.bind(strip == 0), T.bind(left + shape.lines >= inner)
        self.corner = T.bind((outer * length + chunk * steps) * inner + left)
        self.rows = T.bind(T.int32(T.clamp(length - chunk * steps, 0, T.min(steps, shape.steps))))
        self.columns = T.bind(T.int32(T.clamp(inner - left, 0, shape.lines)))

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        warp, lane = divmod(thread, WARP)
        return warp, lane + line * WARP if self.shape.is_skewed else lane * self.own + line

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

    def fetch(self, tensor: Any, held: Any) -> None:
        self._each_vector(
            lambda row, left: left < self._skew(row) + self.columns,
            lambda place, number, is_wanted: self._start_copy(held, place, tensor, number, is_wanted),
        )

    @T.macro
    def finish(self, tensor: Any, held: Any, padding: float) -> None:
        last, vector = T.max(self.rows - 1, 0), self.shape.vector
        if self.shape.is_skewed and self.corner + last * self.inner + self.columns > self.size // vector * vector:
            for k in T.Parallel(self.shape.pitch):
                held[last * self.shape.pitch + k] = tensor[
                    self._at(self._first_vector(last) + k // vector) + k % vector
                ]

    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        shape, (warp, column) = self.shape, self.place_of(thread, 0)
        first, apart = warp * shape.pitch + self._skew(warp) + column, WARP if shape.is_skewed else 1

        def place(step: Any, v: Any) -> Any:
            return first + step * WARPS * shape.pitch + v * apart

        _walk(tiles, (self.rows - warp + WARPS - 1) // WARPS, place, self.own, apart == 1, self.own, visit)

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


class Row(Slab):
    """A stretch of one contiguous line. The first of a line starts early, so that all are cut at cache lines."""

    def __init__(self, shape: Shape, size: Any, length: Any, inner: Any, steps: Any, group: Any, chunk: Any) -> None:
        super().__init__(shape, size)
        start, line = group * length, LINE_BYTES // shape.dtype.bytes
        origin = (start // line + chunk * (steps // line)) * line
        low = T.int32(T.clamp(start - origin, 0, line))
        high = T.int32(T.clamp(start + length - origin, 0, T.min(steps, shape.steps)))
        self.window = Window(size, shape.dtype, origin, low, high, shape.steps)

    def place_of(self, thread: Any, line: int) -> tuple[Any, Any]:
        return thread, 0

    @T.macro
    def fetch(self, tensor: Any, held: Any) -> None:
        vector = self.shape.vector
        for k in T.Parallel(self.shape.steps // vector, coalesced_width=1):
            if k * vector < self.window.high:
                self._start_copy(held, k * vector, tensor, self.window.base // vector + k)

    @T.macro
    def finish(self, tensor: Any, held: Any, padding: float) -> None:
        window, turn = self.window, self.shape.turn
        window.finish(tensor, held)
        if window.low > 0 or window.high % turn != 0:
            T.fill(held[: window.low], padding)
            T.fill(held[window.high : T.ceildiv(window.high, turn) * turn], padding)

    def walk(self, thread: Any, tiles: Sequence[Any], visit: Visit) -> None:
        turn, vector = self.shape.turn, self.shape.vector
        count = T.ceildiv(self.window.high, turn)
        _walk(tiles, count, lambda step, v: step * turn + thread * vector + v, vector, True, 1, visit)

    def store(self, held: Any, tensor: Any) -> None:
        self.window.store(held, tensor)
