"""A stand-in for libcuda and for torch's CUDA tensors, so that the GPU path runs where there is no GPU.

Device memory is host memory, and launches go to the emulator. Like the real driver, it fails a call
that is made in the wrong context, and a launch that has not asked for the shared memory that it uses.
"""

import ctypes
import functools
import struct
import threading
from typing import NamedTuple

import numpy as np

from pytile.backends.specialisation import Specialisation
from pytile.cpu import emulator
from pytile.runtime import driver

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, INVALID_CLUSTER_SIZE = 1, 201, 400, 912
CAPTURE_UNSUPPORTED, RELAXED = 900, 2
SM_COUNT, L2_BYTES = 6, 50 << 20
_CONTEXT_BASE = 0x7F00_0000_1000  # handles need all 64 bits


class Launch(NamedTuple):
    name: str
    code: Specialisation
    device: int
    stream: int
    grid: tuple
    block: tuple
    shared_bytes: int
    attributes: dict


class _Thread(threading.local):
    stream = capture_mode = 0

    def __init__(self):
        self.contexts = [None]


def _give(reference, value):
    reference._obj.value = value
    return 0


class FakeGpu:
    """Two GPUs, alike unless the `second` has a capability of its own. Without `execute`, it only records launches."""

    def __init__(self, monkeypatch, capability=(9, 0), version=13000, second=None):
        self.capability, self.second, self.version = capability, second, version
        self.execute, self.init_status, self.sync_status = True, 0, 0
        self.launches, self.modules, self.functions, self.memory = [], [], [], {}
        self.images = []  # the cubin or the PTX of each module
        self.tensor_maps = []  # the arguments of each encoding
        self.thread = _Thread()
        self.log = []  # ("launch", stream), ("wait", stream, the stream waited for) and ("synchronize", stream)
        self.owners, self.events, self.capturing = {}, [], set()
        self._monkeypatch, self._code, self._storages = monkeypatch, {}, {}
        binary = Specialisation.binary

        def remember(code):
            self._code[binary(code).cubin] = self._code[binary(code).ptx.encode()] = code
            return binary(code)

        monkeypatch.delenv("PYTILE_GPU_ARCH", raising=False)  # which is meant for the real one
        monkeypatch.setattr(Specialisation, "binary", remember)
        monkeypatch.setattr(driver, "_open_library", lambda: self)
        monkeypatch.setattr(driver, "_start", functools.cache(driver._start.__wrapped__))

    @property
    def current(self):
        """The device whose context is current in this thread, or None."""
        context = self.thread.contexts[-1]
        return context and context - _CONTEXT_BASE

    def pretend_torch_has_cuda(self, torch):
        """Make `torch.empty` and `torch.zeros` give tensors that claim to be on the CUDA device that they name."""
        storages = self._storages

        class CudaTensor(torch.Tensor):
            is_cuda, is_cpu = True, False

            def get_device(self):
                return storages.get(self.untyped_storage().data_ptr(), (0, None))[0]

        def placing(make):
            def place(*args, device=None, **kwargs):
                tensor = make(*args, **kwargs)
                if device is None or torch.device(device).type == "cpu":
                    return tensor
                storages[tensor.untyped_storage().data_ptr()] = torch.device(device).index, tensor.untyped_storage()
                return tensor.as_subclass(CudaTensor)

            return place

        for name in ("empty", "zeros"):
            self._monkeypatch.setattr(torch, name, placing(getattr(torch, name)))
        self._monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.thread.stream, raising=False)

    def allocate(self, nbytes, device=0):
        """Bytes that count as the memory of a device."""
        block = np.full(nbytes + 256, 0xCD, np.uint8)
        block = block[-block.ctypes.data % 256 :][:nbytes]
        self.memory[block.ctypes.data], self.owners[block.ctypes.data] = block, device
        return block

    # The driver's functions.

    def cuInit(self, flags):
        return self.init_status

    def cuGetErrorName(self, status, name):
        return _give(name, b"CUDA_ERROR_%d" % status)

    def cuDriverGetVersion(self, version):
        return _give(version, self.version)

    def cuDeviceGet(self, device, ordinal):
        return _give(device, ordinal) if ordinal < 2 else INVALID_VALUE

    def cuDeviceGetAttribute(self, value, attribute, device):
        answers = (2 * SM_COUNT, *self.second) if self.second and device.value else None
        known = dict(zip((16, 75, 76), answers or (SM_COUNT, *self.capability))) | {38: L2_BYTES}
        return _give(value, known[attribute])

    def cuDevicePrimaryCtxRetain(self, context, device):
        return _give(context, _CONTEXT_BASE + device.value)

    def cuCtxGetCurrent(self, context):
        return _give(context, self.thread.contexts[-1])

    def cuCtxGetDevice(self, device):
        return INVALID_CONTEXT if self.current is None else _give(device, self.current)

    def cuCtxSetCurrent(self, context):
        self.thread.contexts[-1] = context.value
        return 0

    def cuCtxPushCurrent_v2(self, context):
        self.thread.contexts.append(context.value)
        return 0

    def cuCtxPopCurrent_v2(self, context):
        return _give(context, self.thread.contexts.pop())

    def cuModuleLoadData(self, module, cubin):
        if self.current is None:
            return INVALID_CONTEXT
        if self.capturing and self.thread.capture_mode != RELAXED:
            return CAPTURE_UNSUPPORTED
        self.modules.append((self._code[cubin], self.current))
        self.images.append(cubin)
        return _give(module, len(self.modules))

    def cuModuleGetFunction(self, handle, module, name):
        code, device = self.modules[module.value - 1]
        (function,) = (function for function in code.functions if function.name == name.decode())
        self.functions.append([code, function, device, 48 * 1024])
        return _give(handle, len(self.functions))

    def cuFuncSetAttribute(self, handle, attribute, value):
        assert attribute == 8 or (attribute, value) == (14, 1)  # dynamic shared memory; large clusters
        if attribute == 8:
            self.functions[handle.value - 1][3] = value
        return 0

    def cuMemAlloc_v2(self, address, nbytes):
        if self.current is None or not nbytes.value:
            return INVALID_VALUE
        return _give(address, self.allocate(nbytes.value, self.current).ctypes.data)

    def cuPointerGetAttribute(self, ordinal, attribute, address):
        assert attribute == 9
        starts = [start for start, block in list(self.memory.items()) if 0 <= address.value - start < block.size]
        return _give(ordinal, self.owners[starts[0]]) if starts else INVALID_VALUE

    def cuMemsetD8Async(self, address, byte, nbytes, stream):
        ctypes.memset(address.value, byte, nbytes.value)
        return 0

    def cuMemFree_v2(self, address):
        del self.memory[address.value]
        return 0

    def cuMemcpyHtoD_v2(self, address, host, nbytes):
        return self._copy(address.value, host.value, nbytes.value, on_device=address.value)

    def cuMemcpyDtoH_v2(self, host, address, nbytes):
        return self._copy(host.value, address.value, nbytes.value, on_device=address.value)

    def _copy(self, destination, source, nbytes, on_device):
        assert any(start <= on_device <= start + block.size - nbytes for start, block in list(self.memory.items()))
        ctypes.memmove(destination, source, nbytes)
        return 0

    def cuStreamSynchronize(self, stream):
        self.log.append(("synchronize", stream.value or 0))
        return self.sync_status

    def cuEventCreate(self, event, flags):
        self.events.append(None)
        return _give(event, len(self.events))

    def cuEventRecord(self, event, stream):
        self.events[event.value - 1] = stream.value or 0
        return 0

    def cuStreamWaitEvent(self, stream, event, flags):
        self.log.append(("wait", stream.value or 0, self.events[event.value - 1]))
        return 0

    def cuEventDestroy_v2(self, event):
        self.events[event.value - 1] = "destroyed"
        return 0

    def cuStreamIsCapturing(self, stream, status):
        return _give(status, (stream.value or 0) in self.capturing)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.thread.capture_mode, mode._obj.value = mode._obj.value, self.thread.capture_mode
        return 0

    def cuTensorMapEncodeTiled(self, result, dtype, rank, address, dims, strides, box, steps, *modes):
        (interleave, swizzle, _, fill), itemsize = modes, {0: 1, 1: 2, 7: 4, 4: 8}[dtype]
        dims, strides, box, span = dims[:rank], strides[: rank - 1], box[:rank], (0, 32, 64, 128)[swizzle]
        assert (steps[:rank], interleave, fill) == ([1] * rank, 0, 0)
        if self.current is None:
            return INVALID_CONTEXT
        if (
            result.value % 64
            or not 1 <= rank <= 5
            or any(nbytes % 16 for nbytes in (address.value, box[0] * itemsize, *strides))
            or not all(1 <= dim <= 2**32 for dim in dims)
            or not all(0 < stride < 2**40 for stride in strides)
            or not all(1 <= extent <= 256 for extent in box)
            or 0 < span < box[0] * itemsize
        ):
            return INVALID_VALUE
        self.tensor_maps.append((address.value, itemsize, dims, strides, box, span))
        ctypes.memmove(result, emulator.encode_tensor_map(*self.tensor_maps[-1]), 128)
        return 0

    def cuLaunchKernelEx(self, config, handle, params, extra):
        *sizes, stream, attributes, attribute_count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        code, function, device, shared_limit = self.functions[handle.value - 1]
        given = dict(struct.iter_unpack("i4xi60x", ctypes.string_at(attributes, 72 * attribute_count)))
        launch = Launch(function.name, code, device, stream, tuple(sizes[:3]), tuple(sizes[3:6]), sizes[6], given)
        if self.current != device:
            return INVALID_CONTEXT if self.current is None else INVALID_HANDLE
        if 0 in sizes[:6] or launch.shared_bytes > shared_limit or given.keys() - {2, 6} or extra:
            return INVALID_VALUE
        if any(extent % size for extent, size in zip(launch.grid, function.cluster_dims)):
            return INVALID_CLUSTER_SIZE
        self.launches.append(launch)
        self.log.append(("launch", stream))
        if self.execute:
            blocks = [(start, block.size) for start, block in self.memory.items()]
            blocks += [(start, storage.nbytes()) for start, (_, storage) in self._storages.items() if start]
            with code.emulated().run([emulator.Allocation("memory", *block, True) for block in blocks]) as run:
                run.launch(function, launch.grid, params.value)
        return 0
