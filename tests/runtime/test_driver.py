"""What pytile asks of the driver, seen through a mock: contexts, streams, variants, and a GPU that cannot be used."""

import gc
import math
import os
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import kernels
import pytest
from numpy.testing import assert_array_equal
from support import ints, poison

import pytile
import pytile.language as T
from pytile import backends
from pytile.core.options import Variant
from pytile.runtime import driver


@pytest.fixture
def empty(fake_gpu, torch):
    """A maker of CUDA tensors, on a GPU that records launches without running them."""
    fake_gpu.pretend_torch_has_cuda(torch)
    fake_gpu.execute = False
    return lambda *shape, device=0, dtype=torch.float32: torch.empty(shape, dtype=dtype, device=f"cuda:{device}")


def test_a_launch_has_its_geometry_and_the_current_stream(fake_gpu, empty):
    kernel, x = pytile.compile(kernels.doubled_rows(), out_idx=1), empty(3, 300)
    for stream in (0x7F12_3456_789A, 0, 0x7F00_0000_0010):
        fake_gpu.thread.stream = stream
        kernel(x)
        launch = fake_gpu.launches[-1]
        assert (launch.stream, math.prod(launch.grid), launch.block, launch.shared_bytes) == (stream, 9, (32, 1, 1), 0)
    kernel(empty(0, 300))
    assert len(fake_gpu.launches) == 3


def test_the_tensors_device_is_used_and_the_callers_survives(fake_gpu, empty):
    kernel = pytile.compile(kernels.add(8), out_idx=2)
    for device in (0, 1, 1, 0):
        assert kernel(empty(8, device=device), empty(8, device=device)).get_device() == device
        assert (fake_gpu.launches[-1].device, fake_gpu.current) == (device, 0)
    with pytest.raises(pytile.ArgumentError, match="`b` is on cuda:1, but `a` is on cuda:0"):
        kernel(empty(8), empty(8, device=1))
    with pytest.raises(pytile.ArgumentError, match="`a` is on the host, but `b` is on cuda:0"):
        kernel(ints(8), empty(8))


@pytest.mark.parametrize("device", [0, 1])
def test_a_warm_kernel_in_a_thread_that_has_no_context(fake_gpu, empty, device):
    kernel, x = pytile.compile(kernels.add(8), out_idx=2), empty(8, device=device)
    kernel(x, x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(kernel, x, x).result()
    assert [launch.device for launch in fake_gpu.launches] == [device, device]


def test_each_call_gets_exactly_its_variant(fake_gpu, empty):
    kernel, memory = pytile.compile(kernels.doubled_rows()), empty(1000)

    def at(offset, n=8):
        return memory[offset:][: 2 * n].view(2, n)

    cases = [
        (at(0), at(16), Variant()),
        (at(16), at(0), Variant()),
        (at(0), at(12), Variant(aliased=True)),
        (at(1), at(100), Variant(frozenset({0}))),
        (at(0), at(102), Variant(frozenset({1}))),
        (at(15), at(0), Variant(frozenset({0}), aliased=True)),
        (at(0, 7), at(100, 7), Variant(frozenset({0, 1}), odd_rows=frozenset({0, 1}))),
    ]
    for x, y, variant in cases + cases[::-1]:
        kernel(x, y)
        assert fake_gpu.launches[-1].code.variant == variant


@pytest.mark.parametrize("out_idx", [None, 1])
def test_a_narrow_view_counts_its_own_elements_for_64_bit_indices(fake_gpu, empty, torch, out_idx):
    m = T.dynamic("m")

    @T.prim_func
    def main(x: T.Tensor((m,), "int8"), y: T.Tensor((m, 2**13), "int64")):
        with T.Kernel(m, threads=1) as row:
            T.view(y, (m, 2**16), "int8")[row, 0] = x[row]

    kernel = pytile.compile(main, out_idx=out_idx)
    for rows, wide in [(2, False), (2**15, True), (2**15 - 2**9, False)] * 2:
        kernel(*[empty(rows, dtype=torch.int8), empty(rows, 2**13, dtype=torch.int64)][:out_idx])
        assert fake_gpu.launches[-1].code.variant.wide == wide


@pytest.mark.parametrize("out_idx", [None, 1])
def test_large_tensors_get_64_bit_indices(fake_gpu, empty, torch, out_idx):
    m, n = T.dynamic("m"), T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((m, n), "int8"), y: T.Tensor((n, m, 2), "int8")):
        with T.Kernel(m, threads=1) as row:
            y[0, row, 0] = x[row, 0]

    kernel = pytile.compile(main, out_idx=out_idx)
    for rows, wide in [(2, False), (2**15, True), (2**15 - 2**9, False)] * 2:
        shapes = [(rows, 2**15), (2**15, rows, 2)][:out_idx]
        kernel(*(empty(*shape, dtype=torch.int8) for shape in shapes))  # never touched, so never paged in
        assert (fake_gpu.launches[-1].code.variant.wide, fake_gpu.launches[-1].grid[0]) == (wide, rows)


def test_host_arrays_leave_no_device_memory_behind(fake_gpu):
    kernel, a = pytile.compile(kernels.add(8), out_idx=2), ints(8)
    assert_array_equal(kernel(a, a), a * 2)
    fake_gpu.sync_status = 700
    with pytest.raises(pytile.KernelFault, match="CUDA_ERROR_700.*PYTILE_BACKEND=emulate"):
        kernel(a, a)
    assert len(fake_gpu.launches) == 2 and not fake_gpu.memory


def test_copying_back_leaves_the_gaps_of_a_view_alone(fake_gpu, monkeypatch):
    x, whole = ints(4, 4), poison(4, 8)
    monkeypatch.setattr(fake_gpu, "cuStreamSynchronize", lambda stream: whole[:, 1::2].fill(5) or 0)
    pytile.compile(kernels.strided_copy())(x, whole[:, ::2])
    assert_array_equal(whole[:, ::2], x)
    assert_array_equal(whole[:, 1::2], 5)


def test_equal_kernels_share_one_module(fake_gpu, empty):
    for _ in range(3):
        pytile.compile(kernels.add(8))(empty(8), empty(8), empty(8))
    assert len(fake_gpu.modules) == 1


@pytest.mark.parametrize(
    "capability, arch, runs",
    [((9, 0), "sm_90", True), ((8, 9), "sm_80", True), ((8, 0), "sm_86", False), ((9, 0), "sm_80", False)]
    + [((10, 3), "sm_100a", False)],
)
def test_code_for_another_architecture(fake_gpu, capability, arch, runs):
    fake_gpu.capability = capability
    kernel, a = pytile.compile(kernels.add(8), out_idx=2, arch=arch), ints(8)
    if runs:
        assert_array_equal(kernel(a, a), a * 2)
    else:
        with pytest.raises(pytile.BackendError, match=f"compiled for {arch}, which GPU 0 .* cannot run"):
            kernel(a, a)


def test_the_gpu_decides_the_architecture(fake_gpu, monkeypatch):
    fake_gpu.capability = 8, 6
    monkeypatch.setenv("PYTILE_ARCH", "sm_120")
    assert ".target sm_86" in pytile.compile(kernels.add(8)).get_ptx()


@pytest.mark.parametrize(
    "defect, message",
    [
        ({"missing": True}, "no NVIDIA driver was found; a GPU needs driver 580"),
        ({"init_status": 100}, "CUDA_ERROR_100"),
        ({"version": 11080}, "too old .* Install driver 5[0-9]+ or later"),
        ({"capability": (7, 0)}, "sm_70"),
    ],
)
def test_without_a_usable_gpu_the_interpreter_says_so_once(fake_gpu, monkeypatch, caplog, defect, message):
    def no_library():
        raise OSError("libcuda.so.1: cannot open shared object file")

    vars(fake_gpu).update(defect)
    if "missing" in defect:
        monkeypatch.setattr(driver, "_open_library", no_library)
    backends._announce.cache_clear()
    kernel, a = pytile.compile(kernels.add(8), out_idx=2), ints(8)
    for forced, notes in [("interpret", 0), ("", 1), ("", 1)]:
        monkeypatch.setenv("PYTILE_BACKEND", forced)
        assert_array_equal(kernel(a, a), a * 2)
        assert len(caplog.messages) == notes
    monkeypatch.setenv("PYTILE_BACKEND", "cuda")
    with pytest.raises(pytile.BackendError, match=message) as caught:
        kernel(a, a)
    assert "interpreter" in caplog.text and caught.value.message in caplog.text


def test_a_fork_after_the_driver_has_started(fake_gpu, monkeypatch):
    kernel, a = pytile.compile(kernels.add(8), out_idx=2), ints(8)
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    with pytest.raises(pytile.BackendError, match="forked.*spawn"):
        kernel(a, a)


def test_a_fork_after_another_library_has_started_the_driver(fake_gpu):
    fake_gpu.init_status = 3
    with pytest.raises(pytile.BackendError, match="forked.*spawn"):
        pytile.compile(kernels.add(8))


def test_no_tensor_is_kept_and_memory_stays_flat(fake_gpu, empty, monkeypatch):
    @pytile.kernel
    def fill(y, value: T.int32):
        with T.Kernel(1, threads=32):
            T.fill(y, value)

    monkeypatch.setattr(fake_gpu, "cuLaunchKernelEx", lambda *args: 0)
    y = empty(8)

    def memory_after(calls):
        for value in range(calls):
            fill(y, value)
        gc.collect()
        sys._clear_type_cache()  # it holds up to 4096 names that torch makes afresh for the mock's tensors
        return tracemalloc.get_traced_memory()[0]

    fill(y, 0)
    tracemalloc.start()
    try:
        assert memory_after(2000) < 16_000  # less than a pointer for each call
    finally:
        tracemalloc.stop()
    reference = weakref.ref(y)
    y = None
    gc.collect()
    assert reference() is None
