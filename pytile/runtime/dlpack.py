"""Reading and making DLPack capsules."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime.library import Array, Library, dense_strides, tidy_array

# From dlpack.h.
CUDA = 2
_ON_HOST, _ON_GPU = (1, 3), (CUDA, 13)  # with pinned memory, and with managed memory
_READ_ONLY, _COPIED = 1, 2
_KINDS = {"int": 0, "uint": 1, "float": 2, "bool": 6}
_FORMATS = dict(bfloat16=4, float8_e4m3fn=10, float8_e5m2=12, float8_e8m0fnu=14, float6_e2m3fn=15, float6_e3m2fn=16)


def code_of(dtype: DType) -> int:
    return 17 if dtype is dtypes.float4_e2m1fn else _FORMATS.get(dtype, _KINDS[dtype.kind])


_DTYPES = {(code_of(d), d.bits, 1): d for d in (*dtypes.ALL, dtypes.float8_e8m0fnu) if d is not dtypes.tfloat32}
_DTYPES |= {(code_of(d), 4, 2): d.carrier for d in dtypes.STORAGE_ONLY if d.carrier}
LEGACY_STREAM = 1  # how both protocols spell the default stream


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: the attributes of `pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def describe(value: Any, library: Library, name: str) -> Array:
    """An array on a GPU is then ready for work on the default stream. The capsule is held, and never consumed."""
    try:
        kind = value.__dlpack_device__()[0]
        if kind not in _ON_HOST + _ON_GPU:
            raise BufferError(f"its device has type {int(kind)}, and kernels take arrays on the host or a CUDA GPU")
        options = {"stream": LEGACY_STREAM} if kind in _ON_GPU else {}
        try:
            capsule = value.__dlpack__(**options, max_version=(1, 0), copy=False)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = value.__dlpack__(**options)
        tensor, flags = _open(capsule)
    except Exception as error:
        raise ArgumentError(f"`{name}` cannot be passed through DLPack: {error}") from error
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        spelt = getattr(value, "dtype", f"code {tensor.code} of DLPack, with {tensor.lanes} x {tensor.bits} bits")
        raise ArgumentError(f"`{name}` has dtype {spelt}, which kernels do not support")
    shape = tensor.shape[: tensor.ndim]
    strides = tensor.strides[: tensor.ndim] if tensor.strides else dense_strides(shape)
    address, device = (tensor.data or 0) + tensor.byte_offset, tensor.device_id if kind in _ON_GPU else None
    writable = not flags & (_READ_ONLY | _COPIED)
    return tidy_array(value, library, dtype, shape, strides, address, device, writable)._replace(owner=capsule)


def export(array: Array) -> object:
    """A capsule of a GPU array. It is NumPy's, relabelled, so that its deleter is C and safe in any thread."""
    capsule = array.as_numpy().view(f"u{array.dtype.bytes}").__dlpack__()
    tensor, _ = _open(capsule)
    tensor.data, tensor.device_type, tensor.device_id = array.address, CUDA, array.device
    tensor.code = code_of(array.dtype)
    return capsule


def _open(capsule: object) -> tuple[_Tensor, int]:
    """A capsule's tensor and flags."""
    label = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, label)
    if label == b"dltensor":
        return _Tensor.from_address(pointer), 0
    if label != b"dltensor_versioned" or (managed := _Versioned.from_address(pointer)).major != 1:
        raise BufferError("its capsule has been used, or is of a version after 1")
    return managed.tensor, managed.flags
