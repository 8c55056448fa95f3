"""Build an export's C, and call it from here, on the same mock of the driver that Python's launcher uses."""

import ctypes
import functools
import math
import struct
import subprocess
from ctypes import POINTER, byref, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from fake_gpu import FakeGpu

from pytile import ir
from pytile.cpu import toolchain
from pytile.runtime import hostcode

OK, BAD_ARGUMENT, BAD_EXPORT, WRONG_GPU, DRIVER_ERROR, ASSERTION_FAILED = range(6)
WARNINGS = "-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror".split()
LANGUAGES = {"c": ["-xc", "-std=c11"], "c++": ["-xc++", "-std=c++11"]}
DTYPES = "_ bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64".split()

# The driver's functions that C calls, and each parameter: an int, a handle, a string, a cubin, an array of 64 or of
# 32 bits, or (in capitals) the place for a result.
_DRIVER = {
    "cuInit": "i",
    "cuGetErrorName": "iS",
    "cuDriverGetVersion": "I",
    "cuDeviceGet": "Ii",
    "cuDeviceGetAttribute": "Iid",
    "cuDevicePrimaryCtxRetain": "Hd",
    "cuCtxGetCurrent": "H",
    "cuCtxGetDevice": "I",
    "cuCtxSetCurrent": "h",
    "cuCtxPushCurrent_v2": "h",
    "cuCtxPopCurrent_v2": "H",
    "cuModuleLoadData": "Hc",
    "cuModuleUnload": "h",
    "cuModuleGetFunction": "Hhs",
    "cuFuncSetAttribute": "hii",
    "cuPointerGetAttribute": "Iih",
    "cuMemAlloc_v2": "Hh",
    "cuMemsetD8Async": "hbhh",
    "cuMemcpyHtoD_v2": "hhh",
    "cuMemcpyDtoH_v2": "hhh",
    "cuStreamSynchronize": "h",
    "cuTensorMapEncodeTiled": "hiihwwnniiii",
    "cuLaunchKernelEx": "hhhi",
    # The program names these, and calls them only on a GPU.
    **dict.fromkeys(["cuStreamCreate", "cuStreamBeginCapture_v2", "cuStreamEndCapture"], "h"),
    **dict.fromkeys(["cuGraphInstantiateWithFlags", "cuGraphLaunch"], "h"),
}
_PLAIN = {
    "i": lambda word: c_int(word).value,
    "b": lambda word: word & 255,
    "d": c_int,
    "h": c_void_p,
    "s": ctypes.string_at,
    "w": lambda word: ctypes.cast(word, POINTER(c_uint64)),
    "n": lambda word: ctypes.cast(word, POINTER(c_uint32)),
    "I": lambda word: byref(c_int.from_address(word)),
    "H": lambda word: byref(c_void_p.from_address(word)),
    "S": lambda word: byref(c_char_p.from_address(word)),
}
_FORWARD = ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_uint64))


@functools.cache
def cuda_headers():
    from cuda import pathfinder

    found = [getattr(pathfinder, "find_nvidia_header_directory", lambda _: None)("cudart"), "/usr/local/cuda/include"]
    return next((each for each in found if each and Path(each, "cuda.h").exists()), None)


def run_compiler(*arguments):
    if not cuda_headers():
        pytest.skip("cuda.h is not installed")
    command = [*toolchain.compiler(), "-isystem", cuda_headers(), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def build(*arguments):
    done = run_compiler(*arguments)
    assert done.returncode == 0 and not done.stderr, done.stderr


def on_mock(gpu, library, *sources):
    """Link sources, as one library, with a libcuda that passes each call on to `gpu`."""
    lines = ["typedef unsigned long long word;", "int (*forward)(const char *, word *);"]
    for name, kinds in _DRIVER.items():
        words = [f"a{at}" for at in range(len(kinds))]
        body = f'word all[] = {{{", ".join(words)}}}; return forward("{name}", all);'
        lines.append(f"int {name}({', '.join(f'word {each}' for each in words)}) {{ {body} }}")
    (shim := library.with_name("shim.c")).write_text("\n".join(lines))
    build("-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library, *sources, "-xc", shim, "-lm")
    loaded = ctypes.CDLL(str(library))

    def forward(name, words):
        plain = {**_PLAIN, "c": gpu.cubin_at}
        return getattr(gpu, name.decode())(*(plain[kind](words[at]) for at, kind in enumerate(_DRIVER[name.decode()])))

    loaded.callback = _FORWARD(forward)
    c_void_p.in_dll(loaded, "forward").value = ctypes.cast(loaded.callback, c_void_p).value
    return loaded


class Mock(FakeGpu):
    """With the functions that only C calls."""

    unloaded = 0

    def cubin_at(self, address):
        (cubin,) = (each for each in self._code if _begins_with(address, each))
        return cubin

    def cuModuleUnload(self, module):
        self.unloaded += 1
        return 0

    def cuGetErrorName(self, status, name):
        self.error_name = name._obj.value = b"CUDA_ERROR_%d" % status  # which must outlast the call
        return 0


def _begins_with(address, data):
    """A little at a time, since what lies there may be shorter."""
    return all(
        ctypes.string_at(address + at, len(data[at : at + 16])) == data[at : at + 16] for at in range(0, len(data), 16)
    )


class Recorder(Mock):
    """Notes every byte of each launch, and runs none. No memory lies behind its addresses, so tensors may be huge."""

    START, HOST = 1 << 50, 1 << 20  # its allocations begin at one; addresses below the other are not a GPU's

    def __init__(self, monkeypatch, capability=(9, 0)):
        super().__init__(monkeypatch, capability)
        self.execute, self.record, self.allocated, self.next = False, [], [], self.START

    def take(self):
        """What has happened since the last time. Allocation starts again."""
        record, self.record, self.allocated, self.next = self.record, [], [], self.START
        return record

    def cuMemAlloc_v2(self, address, nbytes):
        address._obj.value = self.next
        self.allocated.append((self.next, nbytes.value))
        self.next += -(-nbytes.value // 256) * 256
        return 0

    def cuMemFree_v2(self, address):
        return 0

    def cuPointerGetAttribute(self, ordinal, attribute, address):
        ordinal._obj.value = address.value >> 60
        return int(address.value < self.HOST)

    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        self.record.append(("clear", address.value, byte, nbytes.value))
        return 0

    def cuTensorMapEncodeTiled(self, result, *rest):
        status = super().cuTensorMapEncodeTiled(result, *rest)
        ctypes.memmove(
            result, b"\xff" * 16 + repr((rest[0], rest[-4:], hash(repr(self.tensor_maps[-1])))).encode().ljust(112), 128
        )
        return status

    def cuLaunchKernelEx(self, config, handle, params, extra):
        if status := super().cuLaunchKernelEx(config, handle, params, extra):
            return status
        launch = self.launches[-1]
        (stmt,) = (each for each in hostcode.launches(launch.code.program) if each.function.name == launch.name)
        places = struct.unpack(f"{len(stmt.arguments)}P", ctypes.string_at(params, 8 * len(stmt.arguments)))
        sizes = [{ir.Buffer: 8, ir.TensorMap: 128}.get(type(each), each.dtype.bytes) for each, _ in stmt.arguments]
        self.record.append((launch._replace(code=launch.code.binary().cubin), *map(ctypes.string_at, places, sizes)))
        return 0


class Tensor(NamedTuple):
    """An argument for both Python and C."""

    address: int
    shape: tuple
    dtype: str = "float32"
    strides: tuple | None = None


class _Array:
    def __init__(self, tensor, stream):
        steps = tensor.strides and tuple(each * np.dtype(tensor.dtype).itemsize for each in tensor.strides)
        self.__cuda_array_interface__ = dict(
            version=3, shape=tensor.shape, typestr=np.dtype(tensor.dtype).str, data=(tensor.address, False)
        ) | dict(strides=steps, stream=stream)


def for_python(args, stream=None):
    return [_Array(each, stream) if isinstance(each, Tensor) else each for each in args]


class _CTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_int),
        ("ndim", c_int),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


def _for_c(value):
    if not isinstance(value, Tensor):
        return None if value is None else c_double(value) if isinstance(value, float) else c_int64(value)
    shape, strides = (each and (c_int64 * len(each))(*each) or None for each in (value.shape, value.strides))
    return byref(_CTensor(value.address, DTYPES.index(value.dtype), len(value.shape), shape, strides))


class Refused(Exception):
    """With the status and the message."""


class CKernel:
    """An export's four functions. It is built as C, and must compile without a warning as C++ too."""

    def __init__(self, gpu, folder):
        (source,) = folder.glob("*.c")
        self.gpu, self.folder, self.stem, self.handle = gpu, folder, source.name.removesuffix("_kernel.c"), c_void_p()
        build(*WARNINGS, *LANGUAGES["c++"], "-fsyntax-only", source)
        build(*WARNINGS, *LANGUAGES["c"], "-fPIC", "-c", source, "-o", built := folder.with_suffix(".o"))
        self.library = on_mock(gpu, folder.with_suffix(".so"), built)

    def _call(self, verb, *args):
        message = ctypes.create_string_buffer(1024)
        if status := getattr(self.library, f"{self.stem}_{verb}")(*args, message):
            raise Refused(status, message.value.decode())

    def load(self, folder=None):
        self._call("load", byref(self.handle), bytes(folder or self.folder))
        return self

    def unload(self):
        getattr(self.library, f"{self.stem}_unload")(self.handle)

    def plan(self, *args, ranks=()):
        """The outputs' shapes, and the bytes of the workspace."""
        words = (c_int64 * (sum(ranks) + 1))()
        self._call("plan", self.handle, *map(_for_c, args), words)
        rest = iter(words)
        return [tuple(next(rest) for _ in range(rank)) for rank in ranks], next(rest)

    def launch(self, *args, workspace=0, nbytes=0, stream=0):
        self._call("launch", self.handle, *map(_for_c, args), c_void_p(workspace), c_size_t(nbytes), c_void_p(stream))

    def call(self, *args, outputs=(), stream=0):
        """Allocate as Python does, for a kernel whose outputs come before its scratch. `outputs`: ranks and dtypes."""
        shapes, nbytes = self.plan(*args, ranks=[rank for rank, _ in outputs])
        made, address = [], Recorder.START
        for shape, (_, dtype) in zip(shapes, outputs):
            made.append(Tensor(address, shape, dtype))
            address += -(-math.prod(shape) * np.dtype(dtype).itemsize // 256) * 256
        self.launch(*args, *made, workspace=address, nbytes=nbytes, stream=stream)
