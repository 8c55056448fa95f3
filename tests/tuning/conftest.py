"""Tuning tests start with no stored results, and may use a GPU whose times are made up."""

import ctypes

import pytest


@pytest.fixture(autouse=True)
def results(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTILE_TUNING_DIR", str(tmp_path / "results"))
    return tmp_path / "results"


@pytest.fixture
def timed_gpu(fake_gpu):
    """The mock of the driver, with events. A launch takes `cost(launch)` ms, and a flush of L2 a whole second."""
    gpu, stamps = fake_gpu, {}
    gpu.now, gpu.flushes, gpu.model, gpu.cost = 0.0, 0, b"Mock GPU", lambda launch: 1.0
    launch, record, memset, allocate = gpu.cuLaunchKernelEx, gpu.cuEventRecord, gpu.cuMemsetD8Async, gpu.cuMemAlloc_v2

    def timed_launch(*args):
        status = launch(*args)
        gpu.now += gpu.cost(gpu.launches[-1])
        return status

    def stamp(event, stream):
        stamps[event.value] = gpu.now
        return record(event, stream)

    def elapsed(result, start, end):
        result._obj.value = stamps[end.value] - stamps[start.value]
        return 0

    def flush(address, byte, nbytes, stream):
        if nbytes.value < 1 << 20:
            return memset(address, byte, nbytes, stream)
        gpu.now, gpu.flushes = gpu.now + 1000, gpu.flushes + 1
        return 0

    def name(text, size, device):
        text.value = gpu.model
        return 0

    gpu.cuLaunchKernelEx, gpu.cuEventRecord, gpu.cuEventElapsedTime = timed_launch, stamp, elapsed
    gpu.cuMemsetD8Async, gpu.cuDeviceGetName = flush, name
    gpu.cuMemAlloc_v2 = lambda address, nbytes: allocate(address, ctypes.c_size_t(min(nbytes.value, 1 << 20)))
    gpu.cuEventSynchronize = gpu.cuCtxSynchronize = lambda *event: 0
    return gpu
