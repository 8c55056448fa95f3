"""Array libraries behind one description. To support another library, add it to `_LIBRARIES`."""

from __future__ import annotations

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pytile import dtypes
from pytile.dtypes import DType
from pytile.errors import ArgumentError
from pytile.target import VECTOR_BYTES


class Array(NamedTuple):
    """An array as kernels see it. `strides` count elements; `device` is a GPU's number, or None for the host."""

    value: Any
    library: Library
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: int
    device: int | None = None
    writable: bool = True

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
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self.value)).view(self.dtype.numpy)


class Library(ABC):
    """What pytile needs of an array library."""

    @abstractmethod
    def owns(self, value: object) -> bool:
        """Whether this is one of its arrays. The library itself is never imported to find out."""

    @abstractmethod
    def fingerprint(self, value: Any) -> Hashable:
        """A cheap value that differs whenever the dtype, shape or strides do."""

    @abstractmethod
    def describe(self, value: Any, name: str) -> Array:
        """Describe the argument for parameter `name`, or raise ArgumentError."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        """A dense array, aligned for vector accesses."""

    @abstractmethod
    def copy(self, destination: Any, source: Any) -> None:
        """Copy between two of its arrays, wherever they are."""

    def stream(self, device: int) -> int:
        """The handle of the stream on which the library would now work."""
        return 0


class NumPy(Library):
    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def fingerprint(self, value: Any) -> Hashable:
        return value.dtype, value.shape, value.strides

    def describe(self, value: Any, name: str) -> Array:
        dtype = _dtype(value.dtype, name)
        if isinstance(value, np.ma.MaskedArray):
            raise ArgumentError(f"`{name}` is a masked array, and a kernel would ignore the mask; pass its filled()")
        if value.size and any(extent > 1 and step % dtype.bytes for extent, step in zip(value.shape, value.strides)):
            raise ArgumentError(f"the strides of `{name}` are not whole elements; pass a copy")
        strides = [step // dtype.bytes for step in value.strides]
        return _array(value, self, dtype, value.shape, strides, value.ctypes.data, None, value.flags.writeable)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        value = (np.zeros if zeroed else np.empty)(shape, dtype.numpy)
        if value.ctypes.data % VECTOR_BYTES:
            value = host_bytes(value.nbytes).view(dtype.numpy).reshape(shape)
        return self.describe(value, "result")

    def copy(self, destination: Any, source: Any) -> None:
        destination[...] = source


class Torch(Library):
    @property
    def module(self) -> Any:
        return sys.modules["torch"]

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))

    def fingerprint(self, value: Any) -> Hashable:
        try:
            return value.dtype, value.shape, value.stride()
        except RuntimeError:  # sparse or nested, which `describe` will say
            return None

    def describe(self, value: Any, name: str) -> Array:
        dtype = _dtype(value.dtype, name)
        if not (value.is_cuda or value.is_cpu):
            raise ArgumentError(f"`{name}` is on the device {value.device}; kernels take CUDA and CPU tensors")
        if value.is_nested or value.layout is not self.module.strided:
            raise ArgumentError(f"`{name}` is a sparse or nested tensor; pass a dense one")
        if value.is_neg():
            raise ArgumentError(f"`{name}` is negated lazily; pass {name}.resolve_neg()")
        try:
            address = value.data_ptr()
        except RuntimeError:
            address = 0
        if not address and value.numel():
            raise ArgumentError(f"`{name}` is a tensor with no memory of its own, as under torch.compile or vmap")
        device = value.get_device() if value.is_cuda else None
        return _array(value, self, dtype, value.shape, value.stride(), address, device, True)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        return self.describe(self.allocator(dtype, device, zeroed)(shape), "result")

    def allocator(self, dtype: DType, device: int | None, zeroed: bool) -> Callable[[tuple[int, ...]], Any]:
        torch = self.module
        place = torch.device("cpu") if device is None else torch.device("cuda", device)
        return functools.partial(torch.zeros if zeroed else torch.empty, dtype=dtype.as_torch(), device=place)

    def copy(self, destination: Any, source: Any) -> None:
        destination.detach().copy_(source.detach())

    def stream(self, device: int) -> int:
        return self.stream_getter()(device)

    def stream_getter(self) -> Callable[[int], int]:
        """The private function makes no Stream object, and so takes a tenth of the public one's time."""
        torch = self.module
        private = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return private or (lambda device: torch.cuda.current_stream(device).cuda_stream)


NUMPY, TORCH = NumPy(), Torch()
_LIBRARIES = (NUMPY, TORCH)


def library_of(value: object) -> Library | None:
    """The library of an array; None for anything else."""
    for library in _LIBRARIES:
        if library.owns(value):
            return library
    return None


def describe(value: object, name: str) -> Array:
    """The argument of a tensor parameter."""
    library = library_of(value)
    if library is None:
        raise ArgumentError(f"`{name}` must be a NumPy array or a torch tensor, not {type(value).__name__}")
    array = library.describe(value, name)
    if array.address % array.dtype.bytes:
        raise ArgumentError(f"`{name}` is not aligned to its {array.dtype.bytes}-byte elements; pass a copy")
    return array


def host_bytes(nbytes: int, like: int = 0) -> np.ndarray[Any, Any]:
    """Zeroed host memory that is as far from a vector boundary as the address `like`."""
    block = np.zeros(nbytes + VECTOR_BYTES, np.uint8)
    start = (like - block.ctypes.data) % VECTOR_BYTES
    return block[start : start + nbytes]


def _dtype(spec: object, name: str) -> DType:
    dtype = dtypes.lookup(spec)
    if dtype is None or str(spec).removeprefix("torch.") != dtype:  # ml_dtypes' float8_e4m3 is not CUDA's
        raise ArgumentError(f"`{name}` has dtype {spec}, which kernels do not support")
    return dtype


def _array(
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
