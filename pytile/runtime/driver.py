"""The CUDA driver: devices, their primary contexts, modules, memory and launches.

It is called through ctypes. Its C interface is stable, and a launch with four prebuilt pointers
costs less than one whose eleven arguments are converted by the bindings.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from typing import Any

from pytile import ir, target
from pytile.errors import BackendError, Error, KernelFault, Unexported
from pytile.runtime import environment, nvrtc, tensormaps
from pytile.target import TENSOR_MAP_BYTES, Target

_OLDEST_DRIVER = {12: 525, 13: 580}  # for the cubins of each major version of NVRTC
_DEFAULT_SHARED_BYTES = 48 * 1024  # a function must opt in to more
_DEFAULT_CLUSTER = 8  # and so here

# From cuda.h.
_INVALID_VALUE, _NOT_INITIALIZED, _PTX_TOO_NEW = 1, 3, 222
_WRONG_CONTEXT = (201, 400)  # invalid context, invalid handle
_FAULTS = (700, 702, 710, 714, 715, 716, 717, 718, 719)
_CAPTURE_ERRORS = range(900, 909)
_SM_COUNT, _L2_BYTES, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 38, 75, 76
_MAX_DYNAMIC_SHARED_BYTES, _ALLOWS_LARGE_CLUSTERS = 8, 14
_POINTER_DEVICE, _EVENT_WITHOUT_TIMING, _RELAXED_CAPTURE = 9, 2, 2
_MAP_TYPES = {1: 0, 2: 1, 4: 7, 8: 4}  # a copy keeps the bits of any type. 7 is float32, which TMA can add
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NOT_INTERLEAVED, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0

_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA had started. "
    'Use multiprocessing\'s "spawn" start method, or fork before the first kernel is compiled'
)


class Driver:
    """The loaded and initialised driver library."""

    def __init__(self, library: Any) -> None:
        self.library = library
        self.process = os.getpid()
        self._devices: dict[int, Device] = {}
        self.call("cuInit", 0)
        self.version: int = self.query("cuDriverGetVersion", c_int).value  # 1000 x major + 10 x minor, of CUDA

    def require(self, major: int, what: str, other_way: str = "") -> None:
        """Refuse `what`, which has or makes cubins of that version of CUDA, if the driver is too old for them."""
        if (supported := self.version // 1000) < major:
            driver = f"driver {_OLDEST_DRIVER[major]} or later" if major in _OLDEST_DRIVER else "a newer driver"
            raise BackendError(
                f"the NVIDIA driver supports CUDA {supported}, which is too old for {what}. Install {driver}{other_way}"
            )

    @functools.cached_property
    def lack_of_nvrtc(self) -> str:
        """Why nothing can be compiled for this driver; "" if it can."""
        other_way = ', or NVRTC 12 with `pip install ".[cu12]"` in pytile\'s source folder'
        try:
            major = nvrtc.version()[0]
            self.require(major, f"NVRTC {major}", other_way * (self.version // 1000 == 12))
        except BackendError as error:
            return f"the GPU cannot be used: {error}"
        return ""

    def call(self, name: str, *args: object) -> None:
        """Call a function of the driver. A Python int passes as a C int: wrap anything wider."""
        self.check(getattr(self.library, name)(*args), name)

    def query(self, name: str, kind: Any, *args: object) -> Any:
        """Call a function whose first parameter receives its result."""
        result = kind()
        self.call(name, byref(result), *args)
        return result

    def check(self, status: int, action: str) -> None:
        if not status:
            return
        if status == _NOT_INITIALIZED or os.getpid() != self.process:
            raise ForkError(_FORKED)
        name = c_char_p()
        self.library.cuGetErrorName(status, byref(name))
        error = name.value.decode() if name.value else f"error {status}"
        if status in _FAULTS:
            raise KernelFault(
                f"a kernel has failed on the GPU with {error}, and CUDA is unusable until this process restarts. "
                "To find the line, run with PYTILE_BACKEND=emulate"
            )
        hint = "; a CUDA graph can capture only calls on torch's or CuPy's GPU arrays" * (status in _CAPTURE_ERRORS)
        hint += "; PYTILE_GPU_ARCH needs a driver that is as new as NVRTC" * (status == _PTX_TOO_NEW)
        raise BackendError(f"{action} failed with {error}{hint}")

    def device(self, ordinal: int | None = None) -> Device:
        """A device by number; by default the one whose context is current in this thread, or else the first."""
        if ordinal is None:
            ordinal = self.query("cuCtxGetDevice", c_int).value if self.current_context() else 0
        return self._devices.get(ordinal) or self._devices.setdefault(ordinal, Device(self, ordinal))

    def devices(self) -> Iterator[Device]:
        """All the GPUs that pytile supports. Listing them makes no context."""
        for ordinal in itertools.count():
            if self.library.cuDeviceGet(byref(c_int()), ordinal):
                return
            with suppress(BackendError):
                yield self.device(ordinal)

    def device_of(self, address: int) -> int | None:
        """The number of the GPU that a pointer belongs to; None if CUDA does not know the pointer."""
        ordinal = c_int()
        status = self.library.cuPointerGetAttribute(byref(ordinal), _POINTER_DEVICE, c_uint64(address))
        if status == _INVALID_VALUE:
            return None
        self.check(status, "cuPointerGetAttribute")
        return ordinal.value

    def current_context(self) -> int | None:
        return self.query("cuCtxGetCurrent", c_void_p).value


class ForkError(BackendError, metaclass=Unexported):
    """There is a GPU, but this process has lost the use of it."""


class Device:
    """One GPU, used through its primary context, which torch and other libraries share."""

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal = driver, ordinal
        self.launch = driver.library.cuLaunchKernelEx
        self._handle = driver.query("cuDeviceGet", c_int, ordinal)
        self.sm_count, major, minor = map(self.attribute, (_SM_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR))
        if f"sm_{major}{minor}" not in target.TARGETS:
            raise BackendError(f"GPU {ordinal} is an sm_{major}{minor}, and pytile supports sm_75 to sm_121")
        self.hardware = target.of_device(major, minor)
        treated_as = environment.target_on(self.hardware)
        self.target = replace(treated_as, sm_count=self.sm_count, l2_bytes=self.attribute(_L2_BYTES))
        # Modules are never unloaded: a launch in flight or a captured graph may outlive its Python object.
        self._functions: dict[tuple[bytes, tuple[int, ...]], tuple[c_void_p, ...]] = {}
        self._lock = threading.Lock()

    def attribute(self, number: int) -> int:
        return self.driver.query("cuDeviceGetAttribute", c_int, number, self._handle).value

    @functools.cached_property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        self.driver.call("cuDeviceGetName", text, len(text), self._handle)
        return text.value.decode(errors="replace")

    @functools.cached_property
    def _context(self) -> c_void_p:
        return self.driver.query("cuDevicePrimaryCtxRetain", c_void_p, self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this device current for a while, so that the caller's choice of device survives."""
        before = self.driver.current_context()
        if before is None and self.ordinal == 0:
            # A new thread. CUDA's runtime would choose the same, and later launches need not come this way.
            self.driver.call("cuCtxSetCurrent", self._context)
            before = self._context.value
        if before == self._context.value:
            yield
            return
        self.driver.call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self.driver.library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def require(self, compiled: Target, functions: Sequence[ir.Function]) -> None:
        """Refuse code for an architecture that this device cannot run."""
        runs = self.target.runs_cubins_of(compiled) and (self.hardware.runs_cubins_of(compiled) or compiled.is_portable)
        if not runs or any(function.shared_bytes > self.target.shared_bytes for function in functions):
            raise BackendError(
                f"this kernel was compiled for {compiled.arch}, which GPU {self.ordinal} ({self.target.arch}) "
                "cannot run; leave `arch` out to compile for the GPU at hand"
            )

    def load(self, cubin: bytes, functions: Sequence[ir.Function]) -> tuple[c_void_p, ...]:
        """The handles of a cubin's functions, ready to launch. The driver compiles PTX that is given in its place."""
        with self._lock:
            key = cubin, tuple(function.shared_bytes for function in functions)  # which a cubin does not tell
            if key not in self._functions:
                with self.current(), self._outside_capture():
                    module = self.driver.query("cuModuleLoadData", c_void_p, cubin)
                    self._functions[key] = tuple(self._function(module, function) for function in functions)
            return self._functions[key]

    @contextmanager
    def _outside_capture(self) -> Iterator[None]:
        """Allow calls that have no bearing on a graph, which a capture in any thread would otherwise forbid."""
        mode = c_int(_RELAXED_CAPTURE)
        self.driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.driver.library.cuThreadExchangeStreamCaptureMode(byref(mode))

    def _function(self, module: c_void_p, function: ir.Function) -> c_void_p:
        handle = self.driver.query("cuModuleGetFunction", c_void_p, module, function.name.encode())
        if function.shared_bytes > _DEFAULT_SHARED_BYTES:
            self.driver.call("cuFuncSetAttribute", handle, _MAX_DYNAMIC_SHARED_BYTES, function.shared_bytes)
        if function.cluster > _DEFAULT_CLUSTER:
            self.driver.call("cuFuncSetAttribute", handle, _ALLOWS_LARGE_CLUSTERS, 1)
        return handle

    def encode_tensor_map(
        self, address: int, itemsize: int, dims: Sequence[int], strides: Sequence[int], box: Sequence[int], swizzle: int
    ) -> bytes:
        """A `tensormaps.Encoder`."""
        memory, rank = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES), len(dims)
        result = c_void_p(ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES)
        wide, narrow = c_uint64 * rank, c_uint32 * rank
        tensor = _MAP_TYPES[itemsize], rank, c_void_p(address), wide(*dims), wide(*strides)
        tile = narrow(*box), narrow(*[1] * rank), _NOT_INTERLEAVED, _MAP_SWIZZLES[swizzle]
        with self.current():
            self.driver.call("cuTensorMapEncodeTiled", result, *tensor, *tile, _PROMOTE_128_BYTES, _FILL_WITH_ZEROS)
        encoded = ctypes.string_at(result, TENSOR_MAP_BYTES)
        is_at_risk = self.hardware.has_tensor_map_erratum
        return tensormaps.confined(encoded, itemsize, dims, strides) if is_at_risk else encoded

    def recover(self, status: int, config: c_void_p, function: c_void_p, params: c_void_p) -> None:
        """Deal with a failed `launch`. Launches do not ask which context is current: the wrong one fails them."""
        if status in _WRONG_CONTEXT:
            with self.current():
                status = self.launch(config, function, params, None)
        self.driver.check(status, "the launch")

    # The device must be current for the rest. Copies wait for the default stream, and it for them.

    @contextmanager
    def memory(self, nbytes: int) -> Iterator[int]:
        address = self.allocate(nbytes)
        try:
            yield address
        finally:
            self.free(address)

    def allocate(self, nbytes: int) -> int:
        return self.driver.query("cuMemAlloc_v2", c_uint64, c_size_t(nbytes)).value

    def free(self, address: int) -> None:
        """Free memory once the device has finished with it. This needs no current device, and never fails."""
        if os.getpid() == self.driver.process:
            with suppress(Error), self.current(), self._outside_capture():
                self.driver.call("cuMemFree_v2", c_uint64(address))

    def clear(self, address: int, nbytes: int, stream: int, byte: int = 0) -> None:
        self.driver.call("cuMemsetD8Async", c_uint64(address), byte, c_size_t(nbytes), c_void_p(stream))

    def upload(self, address: int, host_address: int, nbytes: int) -> None:
        self.driver.call("cuMemcpyHtoD_v2", c_uint64(address), c_void_p(host_address), c_size_t(nbytes))

    def download(self, host_address: int, address: int, nbytes: int) -> None:
        self.driver.call("cuMemcpyDtoH_v2", c_void_p(host_address), c_uint64(address), c_size_t(nbytes))

    def synchronize(self, stream: int = 0) -> None:
        self.driver.call("cuStreamSynchronize", c_void_p(stream))

    def order(self, first: int, then: int) -> None:
        """Make the stream `then` wait for all that the stream `first` has been given so far."""
        event = self.driver.query("cuEventCreate", c_void_p, _EVENT_WITHOUT_TIMING)
        try:
            self.driver.call("cuEventRecord", event, c_void_p(first))
            self.driver.call("cuStreamWaitEvent", c_void_p(then), event, 0)
        finally:
            self.driver.library.cuEventDestroy_v2(event)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self.driver.call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return bool(status.value)


def get() -> Driver:
    """The driver, if kernels can run on a GPU. Otherwise a BackendError says what is missing."""
    driver = _start()
    if isinstance(driver, str):
        raise BackendError(driver)
    if driver.process != os.getpid():
        raise ForkError(_FORKED)
    return driver


def with_nvrtc() -> Driver:
    """The driver, if kernels can also be compiled for it. Only an export does without that."""
    if lack := (driver := get()).lack_of_nvrtc:
        raise BackendError(lack)
    return driver


def _open_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


@functools.cache
def _start() -> Driver | str:
    """The driver, or the reason why there is none to use."""
    try:
        library = _open_library()
    except OSError:
        return f"no NVIDIA driver was found; a GPU needs driver {_OLDEST_DRIVER[13]} or later"
    try:
        return Driver(library)
    except ForkError:
        raise
    except BackendError as error:
        return f"the GPU cannot be used: {error}"
