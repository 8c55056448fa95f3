"""The interpreter's buffers: elements, regions and atomics, with the rules for what lies past an edge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pytile.core import dtypes
from pytile.core.conversions import convert, scalar
from pytile.core.dtypes import DType
from pytile.core.operators import OPERATORS, evaluate
from pytile.cpu.lanes import Lanes, Space, rows
from pytile.errors import KernelFault
from pytile.ir import Buffer

_WORDS = {word.bytes: word for word in (dtypes.uint8, dtypes.uint16, dtypes.uint32, dtypes.uint64)}


def poison(dtype: DType) -> Any:
    """What stands in for an undefined value: something that no test expects."""
    return scalar(float("nan") if dtype.is_float else 0xCDCDCDCDCDCDCDCD, dtype)


def _view_of(base: Any, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """The bytes of `base`, seen as `buffer`. `strides` count elements."""
    if 0 in shape:
        return np.empty(shape, buffer.dtype.numpy)
    steps = [stride * buffer.dtype.bytes for stride in strides]
    low, high = _reach(base.shape, base.strides, base.itemsize) if base.size else (0, 0)
    view_low, view_high = _reach(shape, steps, buffer.dtype.bytes)
    if view_low < low or view_high > high:
        raise KernelFault(f"the view '{buffer.name}' reaches outside the memory of '{buffer.storage.name}'")
    lowest = base[(*(slice(None, None, -1 if step < 0 else 1) for step in base.strides), None)]
    words = lowest.view(f"u{base.itemsize}")
    memory = np.lib.stride_tricks.as_strided(words, ((high - low) // base.itemsize,), (base.itemsize,))
    return np.ndarray(tuple(shape), buffer.dtype.numpy, memory, -low, steps)


def _reach(shape: Sequence[int], steps: Sequence[int], itemsize: int) -> tuple[int, int]:
    ends = [(extent - 1) * step for extent, step in zip(shape, steps, strict=True)]
    return sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + itemsize


def _inside(buffer: Buffer, shape: Sequence[int], indices: Sequence[Any]) -> Any:
    """Which lanes are within the buffer; None if all are. Only a global buffer forgives the others."""
    inside = None
    for axis, (index, extent) in enumerate(zip(indices, shape, strict=True)):
        if index.shape:
            if index.astype(np.uint64).max() < extent:
                continue
        elif 0 <= int(index) < extent:
            continue
        valid = index.astype(np.uint64) < np.uint64(extent)
        if buffer.scope != "global":
            raise _out_of_range(buffer, f"index {np.ravel(index)[np.argmin(valid)]}", axis)
        inside = valid if inside is None else inside & valid
    return inside


def _out_of_range(buffer: Buffer, what: str, axis: int) -> KernelFault:
    return KernelFault(
        f"{what} is out of range for axis {axis} of {buffer.scope} buffer '{buffer.name}', of shape {buffer.extents}"
    )


def _twin(buffer: Buffer) -> Buffer:
    return replace(buffer, dtype=_WORDS[buffer.dtype.bytes])


def _unwritten(buffer: Buffer) -> KernelFault:
    history = "nothing has written" if buffer.scope == "global" else "is a copy of one that nothing had written"
    return KernelFault(
        f"uninitialised read: this uses an element of '{buffer.storage.name}' that {history}; T.empty and "
        "T.alloc_global do not clear their memory, so write it first, in an earlier T.Kernel if blocks share it"
    )


def _scatter(array: Any, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
    if value.shape and np.broadcast(value, *indices).shape != np.broadcast(0, *indices).shape:
        if not indices:
            value = value.flat[-1]
        indices = [np.broadcast_to(index, lanes.shape) for index in indices]
    array[tuple(indices)] = value


class Local:
    """A per-thread buffer. One copy serves all its owners until they first differ."""

    def __init__(self, buffer: Buffer, initial: Any, owner: Space) -> None:
        self.buffer, self.array, self.owner, self.uniform = buffer, initial, owner, True
        self.shape = initial.shape

    def load(self, indices: Sequence[Any], lanes: Lanes) -> Any:
        _inside(self.buffer, self.shape, indices)
        return self.array[tuple(indices) if self.uniform else (rows(self.owner, lanes), *indices)]

    def store(self, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
        _inside(self.buffer, self.shape, indices)
        if self.uniform:
            if lanes is self.owner.everyone and not value.shape and not any(index.shape for index in indices):
                self.array[tuple(indices)] = value
                return
            self.array, self.uniform = np.repeat(self.array[None], self.owner.size, axis=0), False
        self.array[(rows(self.owner, lanes), *indices)] = value


class Memory:
    """A buffer of which the block has one: a global tensor, a shared tile or a fragment.

    If it has `blanks`, that is a twin in which only the bytes that nothing has written yet are not 0.
    """

    scratch: Any = None  # for its `Packed` views

    def __init__(self, buffer: Buffer, array: Any, blanks: Memory | None = None) -> None:
        self.buffer, self.array, self.blanks = buffer, array, blanks

    @classmethod
    def unwritten(cls, buffer: Buffer, array: Any) -> Memory:
        """A dense tensor of which no element may be read before it is written."""
        twin = _twin(buffer)
        return cls(buffer, array, cls(twin, np.full(array.shape, twin.dtype.max, twin.dtype.numpy)))

    def keep_blanks(self) -> None:
        if self.blanks is None:
            self.blanks = Memory(twin := _twin(self.buffer), np.zeros(self.array.shape, twin.dtype.numpy))

    def view(self, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Memory:
        blanks = self.blanks and self.blanks.view(_twin(buffer), shape, strides)
        return Memory(buffer, _view_of(self.array, buffer, shape, strides), blanks)

    def locate(self, indices: Sequence[Any], lanes: Lanes) -> tuple[Any, tuple[Any, ...]]:
        """The lanes that are within the buffer, and their indices into `array[None]`, which always has an axis."""
        inside = _inside(self.buffer, self.array.shape, indices)
        kept = slice(None) if inside is None else lanes.flat(inside)
        return kept, tuple(lanes.flat(index)[kept].astype(np.intp) for index in (np.intp(0), *indices))

    def _is_whole(self, indices: Sequence[Any], lanes: Lanes) -> bool:
        """Whether this is `tile[i, j]` in a loop over all of `tile`, which needs no index arrays."""
        return self.array.shape == lanes.shape and all(a is b for a, b in zip(indices, lanes.space.axes, strict=False))

    def load(self, indices: Sequence[Any], lanes: Lanes) -> Any:
        if self.blanks and self.blanks.load(indices, lanes).any():
            raise _unwritten(self.buffer)
        if self._is_whole(indices, lanes):
            return self.array.copy()
        inside, zero = _inside(self.buffer, self.array.shape, indices), np.zeros((), self.array.dtype)[()]
        if inside is None:
            return self.array[tuple(indices)]
        if not inside.any():
            return zero
        return np.where(inside, self.array[tuple(np.where(inside, index, 0) for index in indices)], zero)

    def store(self, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
        if self.blanks:
            self.blanks.store(indices, np.uint8(0), lanes)
        if self._is_whole(indices, lanes):
            self.array[...] = value
        elif (inside := _inside(self.buffer, self.array.shape, indices)) is None:
            _scatter(self.array, indices, value, lanes)
        elif inside.any():
            kept = lanes.flat(inside)
            self.array[tuple(lanes.flat(index)[kept] for index in indices)] = lanes.flat(value)[kept]

    def update(
        self, name: str, indices: Sequence[Any], value: Any, lanes: Lanes, want_old: bool, expected: Any = None
    ) -> Any:
        """Combine each lane's value with its element by the atomic `name`, in lane order."""
        kept, where = self.locate(indices, lanes)
        dtype, array, values = self.buffer.dtype, self.array[None], lanes.flat(value)[kept]
        if self.blanks and name == "store":
            self.blanks.array[None][where] = 0
        elif self.blanks and self.blanks.array[None][where].any():
            raise _unwritten(self.buffer)
        if not want_old and not dtype.is_narrow_float and name != "store":
            with np.errstate(all="ignore"):
                OPERATORS[name].numpy.at(array, where, values)  # type: ignore[attr-defined]
            return None
        before = np.empty_like(values)
        for turn in _turns(np.ravel_multi_index(where, array.shape)) if values.size else ():
            cells = tuple(index[turn] for index in where)
            before[turn] = array[cells]
            new = values[turn]
            if name == "cas":
                bits = f"u{dtype.bytes}"
                new = np.where(
                    before[turn].view(bits) == lanes.flat(expected)[kept][turn].view(bits), new, before[turn]
                )
            array[cells] = new if name in ("store", "exch", "cas") else evaluate(name, (before[turn], new), dtype)
        old = np.zeros(lanes.shape, dtype.numpy)
        old.reshape(-1)[kept] = before
        return old

    def window(self, origin: Sequence[int], spans: Sequence[tuple[int, int, int]]) -> Window:
        """A region, given its origin and each span's axis, extent and step."""
        shape = tuple(max(extent, 0) for _, extent, _ in spans)
        if 0 in shape:
            return Window(self.buffer, shape, None, ())
        limits, forgiving = self.array.shape, self.buffer.scope == "global"
        where: list[Any] = list(origin)
        part = []
        for axis, extent, step in spans:
            start = origin[axis]
            near, far = (-start, limits[axis] - 1 - start) if step > 0 else (start - limits[axis] + 1, start)
            first, end = max(-(-near // abs(step)), 0), min(far // abs(step) + 1, extent)
            if (first, end) != (0, extent) and not forgiving:
                raise _out_of_range(self.buffer, f"the region from {start} to {start + (extent - 1) * step}", axis)
            stop = start + end * step
            where[axis] = slice(start + first * step, stop if stop >= 0 else None, step) if first < end else slice(0)
            part.append(slice(first, max(first, end)))
        for axis, index in enumerate(where):
            if type(index) is int and not 0 <= index < limits[axis]:
                if not forgiving:
                    raise _out_of_range(self.buffer, f"index {index}", axis)
                return Window(self.buffer, shape, None, ())
        axes = sorted(span[0] for span in spans)
        view = self.array[(*where, ...)].transpose([axes.index(span[0]) for span in spans])
        return Window(self.buffer, shape, view, tuple(part), self.blanks and self.blanks.window(origin, spans).view)


def _turns(cells: Any) -> list[Any]:
    """Split lanes into turns: the first to reach each cell, then the second, and so on."""
    by_cell = np.argsort(cells, kind="stable")
    ordered = cells[by_cell]
    rank = np.arange(len(cells)) - np.searchsorted(ordered, ordered)
    return np.split(by_cell[np.argsort(rank, kind="stable")], np.cumsum(np.bincount(rank))[:-1])


class Window:
    """A region as a tile of `shape`. `view` is the memory that exists, and `part` its place in the tile."""

    after_write: Sequence[Callable[[], None]] = ()

    def __init__(
        self, buffer: Buffer, shape: tuple[int, ...], view: Any, part: tuple[slice, ...], blanks: Any = None
    ) -> None:
        self.buffer, self.dtype, self.shape = buffer, buffer.dtype, shape
        self.view, self.part, self.blanks = view, part, blanks

    @property
    def has_blanks(self) -> bool:
        return self.blanks is not None and self.blanks.any()

    def take_with_blanks(self, src: Window) -> None:
        """Copy into a tile that lies wholly within its buffer, and note which elements nothing had written."""
        blanks = np.where(src.blanks.astype(bool), ~self.blanks.dtype.type(0), 0)
        self.write(convert(src._tile(), self.dtype))
        self.blanks[src.part] = blanks

    def read(self) -> Any:
        if self.has_blanks:
            raise _unwritten(self.buffer)
        return self._tile()

    def _tile(self) -> Any:
        if self.view is not None and self.view.shape == self.shape:
            return self.view
        tile = np.zeros(self.shape, self.dtype.numpy)
        if self.view is not None:
            tile[self.part] = self.view
        return tile

    def write(self, tile: Any) -> None:
        """Store a tile of this shape, or a scalar, that has this dtype."""
        if self.blanks is not None:
            self.blanks[...] = 0
        if self.view is not None:
            # NumPy mishandles an overlap between vectors whose steps differ.
            tile = tile.copy() if np.may_share_memory(tile, self.view) else tile
            self.view[...] = tile[self.part] if tile.shape else tile
        for action in self.after_write:
            action()
