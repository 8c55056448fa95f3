"""The arrays of CuPy, Numba and JAX, and any other with DLPack or the CUDA array interface."""

from __future__ import annotations

import math
import operator
import sys
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal

import numpy as np

from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime import dlpack, driver
from pytile.runtime.dlpack import LEGACY_STREAM
from pytile.runtime.library import Array, Library, dense_strides, dtype_of, element_strides, host_bytes, tidy_array
from pytile.runtime.traced import TRACED

_INTERFACE = "__cuda_array_interface__"


class CuPy(Library):
    has_views = True

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))

    def fingerprint(self, value: Any) -> Hashable:
        return value.dtype, value.shape, value.strides, value.data.device_id

    def describe(self, value: Any, name: str) -> Array:
        dtype = dtype_of(value.dtype, name)
        strides = element_strides(value.shape, value.strides, dtype, name)
        return tidy_array(value, self, dtype, value.shape, strides, value.data.ptr, value.device.id, True)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device), _holding("CuPy", dtype):
            return self.describe((cupy.zeros if zeroed else cupy.empty)(shape, dtype.numpy), "result")

    def copy(self, destination: Any, source: Any) -> None:
        bits = f"u{source.itemsize}"  # so that CuPy needs no code for the dtype
        with destination.device:
            destination.view(bits)[...] = source.view(bits)

    def stream(self, device: int) -> int:
        return _handle(sys.modules["cupy"].cuda.get_current_stream(device).ptr)


class Numba(Library):
    """A result has the stream of the array that it was allocated for.

    Numba is slow to tell an array's address, and does not tell its device. So each living array is described once.
    """

    known: ClassVar[dict[int, Array]] = {}  # by the array's id. The `owner` of each is that array's `gpu_data`

    def __init__(self, own_stream: Any = 0) -> None:
        self._stream = own_stream

    def owns(self, value: object) -> bool:
        return getattr(type(value), "__cuda_ndarray__", False) is True and hasattr(type(value), _INTERFACE)

    def describe(self, value: Any, name: str) -> Array:
        return self.learn(value, name)._replace(value=value, library=Numba(value.stream))

    def learn(self, value: Any, name: str = "") -> Array:
        """The description, without the array or its stream."""
        array = self.known.get(id(value))
        if array is None or array.owner is not value.gpu_data:
            found = _from_interface(value, getattr(value, _INTERFACE), self, name)
            if array is None and found.size:  # an empty one is on whichever device is current
                weakref.finalize(value, self.known.pop, id(value), None).atexit = False
            array = found._replace(value=None, owner=value.gpu_data)
            if array.size:
                self.known[id(value)] = array
        return array

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        cuda = sys.modules["numba.cuda"]
        with cuda.gpus[device], _holding("Numba", dtype):
            array = self.describe(cuda.device_array(shape, dtype.numpy, stream=self._stream), "result")
        return _cleared(_as_result(array, device), zeroed)

    def stream(self, device: int) -> int:
        return _handle(int(self._stream))


class Jax(Library):
    """Its arrays are immutable. A result is written before anything else has seen it."""

    ordering = "blocking"

    def __init__(self, place: Any = None) -> None:
        self._place = place

    def owns(self, value: object) -> bool:
        return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))

    def describe(self, value: Any, name: str) -> Array:
        if value.is_deleted():
            raise ArgumentError(f"`{name}` has been deleted, or donated to a JAX function")
        array = dlpack.describe(value, self, name)
        return array._replace(library=Jax(*value.devices()), writable=False)

    def holds(self, dtype: DType) -> bool:
        return TRACED.holds(dtype)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        TRACED.require(dtype)
        jax = sys.modules["jax"]
        with jax.ensure_compile_time_eval():  # a call on constants alone runs at once, even inside jax.jit
            value = jax.numpy.zeros(shape, dtype.numpy, device=self._place)
            return _as_result(self.describe(value if shape else value.copy(), "result"), device)  # scalars are shared


class Protocols(Library):
    """Arrays that are known only by a protocol.

    Results come from their array API namespace if they have one, and are otherwise NumPy's or `DeviceArray`s.
    """

    def __init__(
        self, like: Any = None, ordering: Literal["stream", "none", "blocking"] = "none", own_stream: int = 0
    ) -> None:
        self._like, self.ordering, self._stream = like, ordering, own_stream
        self.has_arrays = hasattr(like, "__array_namespace__")

    def owns(self, value: object) -> bool:
        return not isinstance(value, (type, np.generic)) and (_has(value, "__dlpack__") or _has(value, _INTERFACE))

    def describe(self, value: Any, name: str) -> Array:
        """Version 3 of the interface names a stream, so that the call need not wait. Older ones order nothing."""
        interface: Mapping[str, Any] = {}
        try:
            interface = getattr(value, _INTERFACE)
        except Exception as error:  # as a property may for an array on the host
            if not _has(value, "__dlpack__"):
                raise ArgumentError(f"`{name}` cannot give its {_INTERFACE}: {error}") from error
        if not isinstance(interface, Mapping):
            raise ArgumentError(f"the {_INTERFACE} of `{name}` is not a dict")
        stream = interface.get("stream")
        if stream is None and _has(value, "__dlpack__"):
            array = dlpack.describe(value, Protocols(value, "blocking"), name)
            return array._replace(writable=array.writable and not interface.get("data", (0, False))[1])
        if stream is not None and (not isinstance(stream, int) or stream < 1):
            raise ArgumentError(f"the {_INTERFACE} of `{name}` has the stream {stream!r}, which the protocol forbids")
        library = Protocols(value) if stream is None else Protocols(value, "stream", _handle(stream))
        return _from_interface(value, interface, library, name)

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        if self.has_arrays:
            namespace = self._like.__array_namespace__()
            with _holding(type(self._like).__name__, dtype):
                make = namespace.zeros if zeroed else namespace.empty
                value = make(shape, dtype=getattr(namespace, dtype.numpy.name), device=self._like.device)
            return _as_result(self.describe(value, "result"), device)
        nbytes, strides = math.prod(shape) * dtype.bytes, dense_strides(shape)
        if device is None:
            value = host_bytes(nbytes).view(dtype.numpy).reshape(shape)
            return tidy_array(value, self, dtype, shape, strides, value.ctypes.data, None, True)
        gpu, address = driver.get().device(device), 0
        if nbytes:
            with gpu.current():
                address = gpu.allocate(nbytes)
        array = tidy_array(None, Protocols(ordering="stream"), dtype, shape, strides, address, device, True)
        return _cleared(array._replace(value=DeviceArray(array)), zeroed)

    def stream(self, device: int) -> int:
        return self._stream


class DeviceArray:
    """A dense result on a GPU, for a caller whose library pytile cannot allocate in. It has both protocols.

    It belongs to the default stream, which is made to wait for the kernel. An argument's stream would not do: that
    is promised to exist only as long as the argument does.
    """

    def __init__(self, array: Array) -> None:
        assert array.device is not None
        self.shape, self.dtype = array.shape, array.dtype.numpy
        self._array, self._gpu = array, driver.get().device(array.device)
        if array.address:
            weakref.finalize(self, self._gpu.free, array.address).atexit = False

    def __repr__(self) -> str:
        return f"<pytile array {self.shape} of {self.dtype} on cuda:{self._gpu.ordinal}>"

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self._array.address, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": LEGACY_STREAM}

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._gpu.ordinal

    def __dlpack__(
        self, *, stream: int | None = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
    ) -> object:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("this array is exported only as it is; copy it afterwards")
        if stream and stream not in (-1, LEGACY_STREAM):
            with self._gpu.current():
                self._gpu.order(0, stream)
        return dlpack.export(self._array._replace(owner=self))


def _from_interface(value: Any, interface: Mapping[str, Any], library: Library, name: str) -> Array:
    try:
        shape = tuple(map(operator.index, interface["shape"]))
        (address, read_only), steps = interface["data"], interface.get("strides")
        address, steps = operator.index(address or 0), steps and tuple(map(operator.index, steps))
        if min(shape, default=0) < 0 or (steps and len(steps) != len(shape)):
            raise ValueError(f"the shape is {shape}, and the strides are {steps}")
        spec = _element_type(value, interface["typestr"])
    except (KeyError, TypeError, ValueError) as error:
        raise ArgumentError(f"the {_INTERFACE} of `{name}` is malformed: {error!r}") from error
    if interface.get("mask") is not None:
        raise ArgumentError(f"`{name}` is a masked array, and a kernel would ignore the mask")
    dtype = dtype_of(spec, name)
    strides = element_strides(shape, steps, dtype, name) if steps else dense_strides(shape)
    device = driver.get().device_of(address) if 0 not in shape else driver.get().device().ordinal
    if device is None:
        raise ArgumentError(f"the {_INTERFACE} of `{name}` points at memory that CUDA does not know")
    return tidy_array(value, library, dtype, shape, strides, address, device, not read_only)


def _element_type(value: Any, typestr: str) -> object:
    """The interface has no names for bfloat16 and the 8-bit floats, so the array's own dtype must give them."""
    if typestr[1:] not in ("V1", "V2", "f1"):
        return np.dtype(typestr)
    with suppress(AttributeError):
        if value.dtype.itemsize == int(typestr[2:]):
            return value.dtype
    return typestr


def _has(value: object, attribute: str) -> bool:
    """Unlike `hasattr`, this runs no property and no `__getattr__`."""
    return hasattr(type(value), attribute) or attribute in getattr(value, "__dict__", ())


def _handle(stream: int) -> int:
    """One handle for the default stream."""
    return 0 if stream == LEGACY_STREAM else stream


def _as_result(array: Array, device: int | None) -> Array:
    """What a library has allocated in its own way, once it is seen to be what was asked for."""
    if array.size and (array.device != device or array.strides != dense_strides(array.shape)):
        raise ArgumentError(
            f"{type(array.value).__name__} did not allocate a contiguous result on the device of the arguments"
        )
    return array._replace(device=device, writable=True)


def _cleared(array: Array, zeroed: bool) -> Array:
    if zeroed and array.size:
        gpu = driver.get().device(array.device)
        with gpu.current():
            gpu.clear(array.address, array.size * array.dtype.bytes, array.library.stream(gpu.ordinal))
    return array


@contextmanager
def _holding(library: str, dtype: DType) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError) as error:
        raise ArgumentError(f"a result has dtype {dtype}, which {library} cannot hold: {error}") from error
