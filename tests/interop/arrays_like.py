"""Arrays that are known only by a protocol, and a mock of CuPy. With the fake driver they count as on a GPU."""

import ctypes
import struct
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e4m3": 8}


def upload(gpu, array, device=0):
    """A NumPy array in the memory of a fake GPU."""
    memory = gpu.allocate(max(array.nbytes, 1), device)[: array.nbytes].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


def download(array):
    """The elements of anything with the CUDA array interface, whose memory is really the host's."""
    interface = {**array.__cuda_array_interface__, "typestr": f"<u{array.dtype.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


class Interface:
    """It has `__cuda_array_interface__`, with these entries changed."""

    def __init__(self, memory, **entries):
        self.memory, self.dtype = memory, memory.dtype
        self.__cuda_array_interface__ = {**memory.__array_interface__, **entries}


class Packed:
    """It has DLPack. The offsets are dlpack.h's."""

    def __init__(self, memory, device=(1, 0), versioned=True, byte_offset=0):
        self.memory, self.device, self.versioned, self.byte_offset = memory, device, versioned, byte_offset
        self.streams = []  # that consumers have named

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        self.streams.append(stream)
        code = _CODES.get(self.memory.dtype.name)
        capsule = (self.memory.view(f"u{self.memory.itemsize}") if code else self.memory).__dlpack__(**options)
        start = _pointer(capsule, b"dltensor_versioned") + 32 if options else _pointer(capsule, b"dltensor")
        tensor = (ctypes.c_char * 48).from_address(start)
        struct.pack_into("Qii", tensor, 0, self.memory.ctypes.data - self.byte_offset, *self.device)
        struct.pack_into("Q", tensor, 40, self.byte_offset)
        if code:
            struct.pack_into("B", tensor, 20, code)
        return capsule


def mock_cupy(gpu):
    """As much of the module as pytile uses. `on_stream` makes a handle the current stream."""
    current = SimpleNamespace(stream=0, device=0)

    class Device:
        def __init__(self, id):
            self.id = id

        def __enter__(self):
            self.before, current.device = current.device, self.id

        def __exit__(self, *error):
            current.device = self.before

    class ndarray:
        def __init__(self, memory, device):
            self.memory, self.device = memory, Device(device)
            self.data = SimpleNamespace(ptr=memory.ctypes.data, device_id=device)
            for name in ("dtype", "itemsize", "shape", "strides", "flags"):
                setattr(self, name, getattr(memory, name))

        def get(self):
            return self.memory.copy()

        def view(self, dtype):
            return ndarray(self.memory.view(dtype), self.device.id)

        def reshape(self, shape):
            return ndarray(self.memory.reshape(shape), self.device.id)

        def __getitem__(self, index):
            return ndarray(self.memory[index], self.device.id)

        def __setitem__(self, index, other):
            self.memory[index] = other.memory

    @contextmanager
    def on_stream(handle):
        before, current.stream = current.stream, handle
        yield
        current.stream = before

    def asarray(array):
        return ndarray(upload(gpu, array, current.device), current.device)

    return SimpleNamespace(
        ndarray=ndarray,
        asarray=asarray,
        empty=lambda shape, dtype: asarray(np.ones(shape, dtype)),
        on_stream=on_stream,
        cuda=SimpleNamespace(Device=Device, get_current_stream=lambda device: SimpleNamespace(ptr=current.stream)),
    )


def mock_numba(gpu):
    """As much of `numba.cuda` as pytile uses. A stream is its handle."""

    class DeviceNDArray:
        __cuda_ndarray__ = True

        def __init__(self, memory, stream):
            self.gpu_data, self.stream, self.dtype = memory, stream, memory.dtype
            self.device_ctypes_pointer = ctypes.c_void_p(memory.ctypes.data)

        @property
        def __cuda_array_interface__(self):
            return self.gpu_data.__array_interface__

        def __getitem__(self, index):
            return DeviceNDArray(self.gpu_data[index], self.stream)

    def to_device(array, stream=0, device=0):
        return DeviceNDArray(upload(gpu, array, device), stream)

    return SimpleNamespace(
        to_device=to_device,
        device_array=lambda shape, dtype, stream: to_device(np.ones(shape, dtype), stream),
        gpus=[nullcontext()],
    )
