"""Array libraries behind one description: NumPy, torch, and the list of all. To add one, put it in `_LIBRARIES`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime import autograd, foreign, tracers
from pytile.runtime.library import Array, Library, dtype_of, element_strides, host_bytes, tidy_array
from pytile.runtime.traced import TRACED
from pytile.target import VECTOR_BYTES


class NumPy(Library):
    has_views = True

    def owns(self, value: object) -> bool:
        return isinstance(value, np.ndarray)

    def fingerprint(self, value: Any) -> Hashable:
        return value.dtype, value.shape, value.strides

    def describe(self, value: Any, name: str) -> Array:
        dtype = dtype_of(value.dtype, name)
        if isinstance(value, np.ma.MaskedArray):
            raise ArgumentError(f"`{name}` is a masked array, and a kernel would ignore the mask; pass its filled()")
        strides = element_strides(value.shape, value.strides, dtype, name)
        return tidy_array(value, self, dtype, value.shape, strides, value.ctypes.data, None, value.flags.writeable)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        value = (np.zeros if zeroed else np.empty)(shape, dtype.numpy)
        if value.ctypes.data % VECTOR_BYTES:
            value = host_bytes(value.nbytes).view(dtype.numpy).reshape(shape)
        return self.describe(value, "result")

    scratch = allocate


class Torch(Library):
    has_views = True

    @property
    def module(self) -> Any:
        return sys.modules["torch"]

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))

    def fingerprint(self, value: Any) -> Hashable:
        try:
            if tracers.are_watching():  # whose extents may be symbols or tensors
                return value.dtype, tuple(map(int, value.shape)), tuple(map(int, value.stride())), value.get_device()
            return value.dtype, value.shape, value.stride(), value.get_device()
        except RuntimeError:  # sparse or nested, which `describe` will say
            return None

    def describe(self, value: Any, name: str) -> Array:
        dtype = dtype_of(value.dtype, name)
        if is_watched := tracers.are_watching():
            tracers.refuse_recording(name)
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
            raise ArgumentError(
                f"`{name}` is a tensor with no memory of its own, as under torch.compile or torch.func; "
                "register the kernel with pytile.torch.custom_op"
            )
        device = value.get_device() if value.is_cuda else None
        shape = tuple(map(int, value.shape)) if is_watched else value.shape  # jit.trace makes tensors of extents
        return tidy_array(value, self, dtype, shape, value.stride(), address, device, True)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        return self.describe(self.allocator(dtype, device, zeroed)(shape), "result")

    scratch = allocate

    def allocator(self, dtype: DType, device: int | None, zeroed: bool) -> Callable[[tuple[int, ...]], Any]:
        torch = self.module
        place = torch.device("cpu") if device is None else torch.device("cuda", device)
        return functools.partial(torch.zeros if zeroed else torch.empty, dtype=dtype.as_torch(), device=place)

    def copy(self, destination: Any, source: Any) -> None:
        destination.detach().copy_(source.detach())

    def read(self, array: Array) -> np.ndarray[Any, Any]:
        dense = self.allocate(array.shape, array.dtype, None)
        self.copy(dense.value, array.value)
        return dense.as_numpy()

    def write(self, array: Array, elements: np.ndarray[Any, Any]) -> None:
        dense = self.allocate(array.shape, array.dtype, None)
        dense.as_numpy()[...] = elements
        self.copy(array.value, dense.value)

    def announce_write(self, value: Any) -> None:
        autograd.version_counter()((value,))

    def stream(self, device: int) -> int:
        return self.stream_getter()(device)

    def stream_getter(self) -> Callable[[int], int]:
        """The private function makes no Stream object, and so takes a tenth of the public one's time."""
        torch = self.module
        private = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return private or (lambda device: torch.cuda.current_stream(device).cuda_stream)


NUMPY, TORCH, CUPY, NUMBA, JAX = NumPy(), Torch(), foreign.CuPy(), foreign.Numba(), foreign.Jax()
_LIBRARIES = (NUMPY, TORCH, CUPY, NUMBA, TRACED, JAX, foreign.Protocols())


def without_arguments() -> tuple[Library, int | None]:
    """The library and the device of the outputs of a call that is passed no array. `pytile.compat` replaces this."""
    return NUMPY, None


def library_of(value: object) -> Library | None:
    """The library of an array; None for anything else."""
    for library in _LIBRARIES:
        if library.owns(value):
            return library
    return None


def device_among(arguments: Mapping[str, object]) -> int | None:
    """The GPU of the first of these arguments that is an array on one."""
    devices = (describe(value, name).device for name, value in arguments.items() if library_of(value))
    return next((device for device in devices if device is not None), None)


def describe(value: object, name: str) -> Array:
    """The argument of a tensor parameter."""
    if type(value) is Array:
        return value
    library = library_of(value)
    if library is None:
        raise ArgumentError(
            f"`{name}` must be a NumPy array, a torch tensor, or an array with DLPack or the CUDA array interface, "
            f"not {type(value).__name__}"
        )
    array = library.describe(value, name)
    if array.address % array.dtype.bytes:
        raise ArgumentError(f"`{name}` is not aligned to its {array.dtype.bytes}-byte elements; pass a copy")
    return array
