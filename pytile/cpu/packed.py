"""The interpreter's view of a tensor as 4-bit elements, two in each byte."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.cpu.lanes import Lanes
from pytile.cpu.memory import Memory, Window
from pytile.ir import Buffer


class Packed(Memory):
    """`array` is scratch with a byte for each element. An access first fetches its elements from `octets`, the real
    memory, and a write then puts them back. So other views of that memory always agree with this one.
    """

    blanks: Packed | None

    def __init__(self, buffer: Buffer, array: Any, octets: Any, blanks: Packed | None = None) -> None:
        super().__init__(buffer, array, blanks)
        self.octets = octets

    @staticmethod
    def of(base: Memory, buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> Packed:
        halves = (*shape[:-1], shape[-1] // 2), (*(stride // 2 for stride in strides[:-1]), 1)
        octets = base.view(replace(buffer, dtype=dtypes.uint8), *halves).array
        blanks = Packed.of(base.blanks, replace(buffer, dtype=dtypes.uint4), shape, strides) if base.blanks else None
        if not octets.size:
            return Packed(buffer, np.empty(shape, buffer.dtype.numpy), octets, blanks)
        low, high = np.lib.array_utils.byte_bounds(base.array)
        if base.scratch is None:  # one for all views, since the search for races goes by addresses
            base.scratch = np.empty(2 * (high - low), np.uint8)
        start = 2 * (octets.ctypes.data - low)
        return Packed(buffer, np.ndarray(shape, buffer.dtype.numpy, base.scratch, start, strides), octets, blanks)

    @staticmethod
    def over(octets: Memory, dtype: DType) -> Packed:
        """The elements in some bytes that have no other views."""
        *rows, length = octets.array.shape
        return Packed(replace(octets.buffer, dtype=dtype), np.empty((*rows, 2 * length), dtype.numpy), octets.array)

    def _fetch(self, where: Sequence[Any]) -> None:
        *rows, column = where
        self.array.view(np.uint8)[tuple(where)] = self.octets[(*rows, column // 2)] >> column % 2 * 4 & 15

    def _put_back(self, where: Sequence[Any]) -> None:
        for half in 0, 1:
            *rows, column = (index[where[-1] % 2 == half] for index in where)
            byte, new = (*rows, column // 2), self.array.view(np.uint8)[(*rows, column)] & 15
            self.octets[byte] = self.octets[byte] & (0xF0 >> 4 * half) | new << 4 * half

    def locate(self, indices: Sequence[Any], lanes: Lanes) -> tuple[Any, tuple[Any, ...]]:
        kept, where = super().locate(indices, lanes)
        self._fetch(where[1:])
        return kept, where

    def load(self, indices: Sequence[Any], lanes: Lanes) -> Any:
        self.locate(indices, lanes)
        return super().load(indices, lanes)

    def store(self, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
        super().store(indices, value, lanes)
        self._put_back(super().locate(indices, lanes)[1][1:])

    def window(self, origin: Sequence[int], spans: Sequence[tuple[int, int, int]]) -> Window:
        window = super().window(origin, spans)
        if window.view is not None:
            axes = (np.broadcast_to(axis, self.array.shape) for axis in np.indices(self.array.shape, sparse=True))
            where = [Memory(self.buffer, axis).window(origin, spans).view.reshape(-1) for axis in axes]
            self._fetch(where)
            window.after_write = [partial(each._put_back, where) for each in (self, self.blanks) if each]
        return window


class Halves:
    """One half of each of the bytes that an access reaches, however far apart they lie."""

    def __init__(self, octets: Memory, dtype: DType, which: Any) -> None:
        self.octets, self.dtype, self.shift = octets, dtype, np.uint8(which) * 4
        self.buffer = octets.buffer

    def load(self, indices: Sequence[Any], lanes: Lanes) -> Any:
        return np.asarray(self.octets.load(indices, lanes) >> self.shift & 15).view(self.dtype.numpy)[()]

    def store(self, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
        self.octets.update("bitand", indices, ~(np.uint8(15) << self.shift), lanes, False)
        self.octets.update("bitor", indices, (np.asarray(value).view(np.uint8) & 15) << self.shift, lanes, False)
