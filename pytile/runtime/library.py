"""One description for the arrays of every library, and what pytile needs of a library."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime import driver
from pytile.target import VECTOR_BYTES


class Array(NamedTuple):
    """An array as kernels see it. `strides` count elements; `device` is a GPU's number, or None for the host.

    A compiled kernel takes one in place of its `value`. `owner` is whatever else keeps the memory valid.
    """

    value: Any
    library: Library
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: int | None = None
    writable: bool = True
    owner: object = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and the one after its last."""
        if not self.size:
            return self.address, self.address
        reaches = [(extent - 1) * stride * self.dtype.bytes for extent, stride in zip(self.shape, self.strides)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return self.address + below, self.address + above + self.dtype.bytes

    @property
    def footprint(self) -> tuple[int, int]:
        """The address of its first byte, and how many elements it spans from there."""
        start, stop = self.bounds
        return start, (stop - start) // self.dtype.bytes

    @property
    def reach(self) -> int:
        return reach(self.shape, self.strides)

    def as_numpy(self) -> np.ndarray[Any, Any]:
        """A NumPy view of a host array."""
        if not self.size:
            return np.empty(self.shape, self.dtype.numpy)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": np.dtype(f"u{self.dtype.bytes}").str,  # the interface has no name for bfloat16
            "shape": self.shape,
            "strides": tuple(stride * self.dtype.bytes for stride in self.strides),
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self)).view(self.dtype.numpy)

    def argument(self, shape: tuple[int, ...] | None = None) -> Any:
        """What to give a compiled kernel for this array, or for this dense array in another shape."""
        if self.library.has_views:
            return self.value if shape is None else self.value.reshape(shape)
        return self if shape is None else self._replace(shape=tuple(shape), strides=dense_strides(shape))


class Library(ABC):
    """What pytile needs of an array library. Where arrays have streams of their own, each has its own instance."""

    has_views = False  # its arrays can be reshaped, transposed and assigned to, all in their own memory
    has_arrays = True  # what it allocates is of the caller's kind
    # Its work on an array is queued on `stream`; or it reports none; or it cannot be made to wait for a kernel.
    ordering: Literal["stream", "none", "blocking"] = "stream"

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether this is one of its arrays. The library itself is never imported to find out."""

    def fingerprint(self, value: Any) -> Hashable:
        """A cheap value that differs whenever the dtype, shape, strides or device do."""
        try:
            array = self.describe(value, "")
        except ArgumentError:  # which will be raised again, with the parameter's name
            return None
        return Library, array.dtype, array.shape, array.strides, array.device

    @abstractmethod
    def describe(self, value: Any, name: str) -> Array:
        """Describe the argument for parameter `name`, or raise ArgumentError."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        """A dense array, aligned for vector accesses."""

    def holds(self, dtype: DType) -> bool:
        """False for the 64-bit dtypes of a library that is set to do without them."""
        return True

    def scratch(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        """An array that the caller never sees, so that the library need not know its dtype."""
        memory = self.allocate((math.prod(shape) * dtype.bytes,), dtypes.uint8, device, zeroed)
        return memory._replace(dtype=dtype, shape=shape, strides=dense_strides(shape))

    def copy(self, destination: Any, source: Any) -> None:
        """Copy between two of its arrays, if it `has_views`."""
        destination[...] = source

    def read(self, array: Array) -> np.ndarray[Any, Any]:
        """The elements of an array, on the host."""
        return self._mirror(array).as_numpy()

    def write(self, array: Array, elements: np.ndarray[Any, Any]) -> None:
        """Set the elements of an array from the host."""
        mirror = self._mirror(array)
        mirror.as_numpy()[...] = elements
        if mirror is not array:
            device, (start, stop) = driver.get().device(array.device), array.bounds
            with device.current():
                device.upload(start, mirror.bounds[0], stop - start)
                device.synchronize()

    def _mirror(self, array: Array) -> Array:
        """The array on the host, with the gaps between its elements."""
        if array.device is None or not array.size:
            return array
        device, (start, stop) = driver.get().device(array.device), array.bounds
        memory = host_bytes(stop - start)
        with device.current():
            device.synchronize(self.stream(array.device))
            device.download(memory.ctypes.data, start, stop - start)
        return array._replace(address=memory.ctypes.data + array.address - start, device=None, owner=memory)

    def stream(self, device: int) -> int:
        """The handle of the stream on which the library would now work."""
        return 0

    def announce_write(self, value: Any) -> None:  # noqa: B027 (few libraries care)
        """Tell the library that a kernel is about to write to one of its arrays."""


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's lowest address to its highest."""
    return 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The largest of a tensor's extents, its strides and its span, in elements."""
    return max((span(shape, strides), *shape, *map(abs, strides)))


def element_strides(shape: Sequence[int], byte_strides: Sequence[int], dtype: DType, name: str) -> list[int]:
    if 0 not in shape and any(extent > 1 and step % dtype.bytes for extent, step in zip(shape, byte_strides)):
        raise ArgumentError(f"the strides of `{name}` are not whole elements; pass a copy")
    return [step // dtype.bytes for step in byte_strides]


def host_bytes(nbytes: int, like: int = 0) -> np.ndarray[Any, Any]:
    """Zeroed host memory that is as far from a vector boundary as the address `like`."""
    block = np.zeros(nbytes + VECTOR_BYTES, np.uint8)
    start = (like - block.ctypes.data) % VECTOR_BYTES
    return block[start : start + nbytes]


def dtype_of(spec: object, name: str) -> DType:
    dtype = dtypes.lookup(spec)
    if dtype is None or str(spec).removeprefix("torch.") != dtype:  # ml_dtypes' float8_e4m3 is not CUDA's
        raise ArgumentError(f"`{name}` has dtype {spec}, which kernels do not support")
    if dtype.is_packed:
        raise ArgumentError(
            f"`{name}` has one {dtype} in each byte, but a kernel takes two; pass pytile.testing.pack_nibbles({name})"
        )
    return dtype


def tidy_array(
    value: Any,
    library: Library,
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int],
    address: int,
    device: int | None,
    writable: bool,
) -> Array:
    """Give dense values to the strides that address nothing, so that arrays laid out alike are described alike."""
    empty = 0 in shape
    tidy, dense = list(strides), 1
    for axis in reversed(range(len(shape))):
        if empty or shape[axis] == 1:
            tidy[axis] = dense
        dense = abs(tidy[axis]) * shape[axis]
    return Array(value, library, dtype, tuple(shape), tuple(tidy), 0 if empty else address, device, writable)
