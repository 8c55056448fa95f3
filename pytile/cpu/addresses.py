"""The interpreter's indirect tensors: arrays over the host's own memory, at the addresses that a kernel gives.

Nothing says which array an address belongs to. So this checks what the GPU does: that the memory is there.
"""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pytile import ir
from pytile.cpu.memory import Memory, Window
from pytile.cpu.packed import Halves, Packed
from pytile.errors import KernelFault
from pytile.ir import Buffer
from pytile.irtools import bits


class AddressSpace:
    """The pages that one run has found to exist."""

    def __init__(self) -> None:
        self._pages: set[int] = set()

    def elements(
        self, buffer: Buffer, shape: Sequence[int], strides: Sequence[int], indices: Sequence[Any]
    ) -> tuple[Any, list[Any]]:
        """The memory that some lanes reach, and their indices into it. The first of `indices` is the address."""
        if buffer.dtype.is_packed:
            *rows, last = indices
            octets, at = self.elements(*_in_bytes(buffer, shape, strides), (*rows, last // 2))
            return Halves(octets, buffer.dtype, last % 2), at
        address, *point = (index.astype(np.int64) for index in indices)
        inside: Any = np.True_
        places = address
        for index, extent, stride, declared in zip(point, shape[1:], strides[1:], buffer.shape[1:], strict=True):
            places = places + index * (stride * buffer.dtype.bytes)
            inside = inside if declared == ir.UNBOUNDED else inside & (index >= 0) & (index < extent)
        address, inside, places = np.broadcast_arrays(address, inside, places)
        reached = places[inside]
        self._check(buffer, address[inside], reached)
        if reached.size and not indices[0].shape and ir.UNBOUNDED not in buffer.shape[1:]:
            return _memory(buffer, int(indices[0]), shape[1:], strides[1:]), list(indices[1:])
        low, high = (int(reached.min()), int(reached.max())) if reached.size else (0, -1)
        memory = _memory(buffer, low, [(high - low) // buffer.dtype.bytes + 1], [1])
        return memory, [np.where(inside, (places - low) // buffer.dtype.bytes, -1)[()]]

    def window(
        self,
        buffer: Buffer,
        shape: Sequence[int],
        strides: Sequence[int],
        origin: Sequence[int],
        spans: Sequence[tuple[int, int, int]],
    ) -> Window:
        """As `Memory.window`."""
        spans = [(axis - 1, extent, step) for axis, extent, step in spans]
        address = origin[0] or buffer.alignment  # NumPy takes no null pointer
        if buffer.dtype.is_packed:
            octets, shape, strides = _in_bytes(buffer, shape, strides)
            memory = _memory(octets, address, shape[1:], strides[1:])
            if memory.array.size:
                self._check(
                    buffer, np.array([origin[0]], np.int64), np.array(byte_bounds(memory.array), np.int64) - [0, 1]
                )
            return Packed.over(memory, buffer.dtype).window(origin[1:], spans)
        memory = _memory(buffer, address, shape[1:], strides[1:])
        window = memory.window(origin[1:], spans)
        if (view := window.view) is not None and view.size:
            steps = (index * step for index, step in zip(np.indices(view.shape, sparse=True), view.strides))
            self._check(buffer, np.array([origin[0]], np.int64), np.ravel(sum(steps, np.int64(view.ctypes.data))))
        return window

    def _check(self, buffer: Buffer, starts: Any, places: Any) -> None:
        for start in starts[starts % buffer.alignment != 0][:1]:
            raise KernelFault(
                f"misaligned access: '{buffer.name}' starts at {start:#x}, which is no multiple of {buffer.alignment}; "
                "give T.make_tensor the `alignment` that its addresses have"
            )
        pages, firsts = np.unique(places // mmap.PAGESIZE, return_index=True)
        for page, place in zip(pages.tolist(), places[firsts].tolist(), strict=True):
            if page not in self._pages and not _is_readable(place):
                raise KernelFault(f"illegal address: '{buffer.name}' reaches {place:#x}, where the host has no memory")
            self._pages.add(page)


def _in_bytes(buffer: Buffer, shape: Sequence[int], strides: Sequence[int]) -> tuple[Buffer, list[int], list[int]]:
    return bits.in_bytes(buffer), [*shape[:-1], shape[-1] // 2], [*(stride // 2 for stride in strides[:-1]), 1]


def _memory(buffer: Buffer, address: int, shape: Sequence[int], strides: Sequence[int]) -> Memory:
    dtype, direct = buffer.dtype, replace(buffer, alignment=0)
    if 0 in shape:
        return Memory(direct, np.empty(shape, dtype.numpy))
    interface = {
        "version": 3,
        "data": (address % 2**64, False),
        "typestr": f"|V{dtype.bytes}",
        "shape": tuple(shape),
        "strides": tuple(stride * dtype.bytes for stride in strides),
    }
    return Memory(direct, np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype.numpy))


def _is_readable(address: int) -> bool:
    """The system refuses to write such a byte to a pipe, where a load would end the process."""
    reader, writer = os.pipe()
    try:
        return address > 0 and os.write(writer, (ctypes.c_char * 1).from_address(address)) == 1
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
