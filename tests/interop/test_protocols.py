"""DLPack and the CUDA array interface, on mocks: what is read from each, and how streams are ordered."""

import gc
import sys
import weakref

import kernels
import numpy as np
import pytest
from arrays_like import Interface, Packed, download, mock_cupy, mock_numba, upload
from numpy.testing import assert_array_equal
from support import ints, poison

import pytile
from pytile.core import dtypes
from pytile.runtime import arrays

A, B = 0x7F00_0000_00A0, 0x7F00_0000_00B0  # streams


@pytest.fixture(scope="module")
def add():
    return lambda **options: pytile.compile(kernels.add(64), **options)


@pytest.fixture(params=["interface", "dlpack", "old dlpack"])
def wrap(request):
    if request.param == "interface":
        return Interface
    return lambda memory: Packed(memory, (2, 0), request.param == "dlpack", byte_offset=64)


def test_views_are_used_in_place(fake_gpu, wrap):
    kernel = pytile.compile(kernels.strided_copy())
    for view in [np.s_[:4, :8], np.s_[1:9:2, 25:1:-3], np.s_[:0]]:
        x, y, expected = upload(fake_gpu, ints(9, 32)), upload(fake_gpu, poison(9, 32)), poison(9, 32)
        blocks = len(fake_gpu.owners)
        kernel(wrap(x[view]), wrap(y[view]))
        expected[view] = x[view]
        assert_array_equal(y, expected)
        assert len(fake_gpu.owners) == blocks


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.ALL if dtype != "tfloat32"])
def test_every_dtype_is_recognised_and_exported(fake_gpu, wrap, dtype):
    array = arrays.describe(wrap(upload(fake_gpu, np.zeros((2, 3), dtype.numpy))), "x")
    assert (array.dtype, array.shape, array.strides, array.device) == (dtype, (2, 3), (3, 1), 0)
    result = array.library.allocate((4, 5), dtype, 1, zeroed=True)
    exported = Packed(None, (2, 1))
    exported.__dlpack__ = result.value.__dlpack__
    for again in (arrays.describe(each, "x") for each in (result.value, exported)):
        assert again[2:8] == (dtype, (4, 5), (5, 1), result.address, 1, True)
    assert not download(result.value).view("u1").any()


def test_results_are_freed_with_their_last_user(fake_gpu, wrap, add):
    x = wrap(upload(fake_gpu, ints(64)))
    y = add(out_idx=2)(x, x)
    assert_array_equal(download(y), x.memory * 2)
    capsule, argument = y.__dlpack__(stream=A), weakref.ref(x)
    assert fake_gpu.log[-1] == ("wait", A, 0)
    del x, y
    gc.collect()
    assert argument() is None and len(fake_gpu.memory) == 2
    del capsule
    assert len(fake_gpu.memory) == 1


@pytest.mark.parametrize("stream", [A, 2])
def test_a_result_outlives_the_stream_of_its_argument(fake_gpu, add, stream):
    """The interface promises a stream only while its array exists, and 2 is another stream in each thread."""
    x = Interface(upload(fake_gpu, ints(64)), stream=stream)
    y = add(out_idx=2)(x, x)
    assert fake_gpu.log[-2:] == [("launch", stream), ("wait", 0, stream)]
    assert y.__cuda_array_interface__["stream"] == 1
    y.__dlpack__(stream=B)
    assert fake_gpu.log[-1] == ("wait", B, 0)


def test_ops_and_fusions(fake_gpu, wrap):
    x = upload(fake_gpu, ints(6, 20))
    assert_array_equal(download(pytile.ops.cumsum(wrap(x[::2, 1::3]), 1)), x[::2, 1::3].cumsum(1))
    assert_array_equal(download(pytile.ops.matmul(wrap(x), wrap(x.T))), x @ x.T)
    fused = pytile.fuse(lambda a: a.T + 1)
    for view in (x, x[:3]):
        assert_array_equal(download(fused(wrap(view))), view.T + 1)


@pytest.mark.parametrize("name", ["interpret", "emulate"])
def test_a_forced_cpu_back_end(fake_gpu, wrap, monkeypatch, name):
    monkeypatch.setenv("PYTILE_BACKEND", name)
    whole = upload(fake_gpu, ints(5, 40))
    expected = np.repeat(whole[:, ::2], 2, axis=1)
    pytile.compile(kernels.strided_copy())(wrap(whole[:, ::2]), wrap(whole[:, 1::2]))
    assert_array_equal(whole, expected)
    assert not fake_gpu.launches


@pytest.mark.parametrize(
    "streams, log",
    [
        ((A, A, A), [("launch", A)]),
        ((None, None, None), [("launch", 0)]),
        ((2, None, 2), [("launch", 2)]),
        ((1, None, 1), [("launch", 0)]),
        ((A, B, B), [("wait", A, B), ("launch", A), ("wait", B, A)]),
        ((A, A, 1), [("wait", A, 0), ("launch", A), ("wait", 0, A)]),
        ((None, A, A), [("launch", A)]),
        ((A, "dlpack", A), [("wait", A, 0), ("launch", A), ("synchronize", A)]),
        (("dlpack",) * 3, [("launch", 0), ("synchronize", 0)]),
    ],
)
def test_streams_are_ordered_both_ways(fake_gpu, add, streams, log):
    fake_gpu.execute = False
    memories = [upload(fake_gpu, ints(64)) for _ in streams]
    given = [Packed(m, (2, 0)) if s == "dlpack" else Interface(m, stream=s) for m, s in zip(memories, streams)]
    add()(*given)
    assert fake_gpu.log == log
    assert set(fake_gpu.events) <= {"destroyed"}
    assert all(set(each.streams) == {1} for each in given if isinstance(each, Packed))


def test_torch_leads_arrays_of_no_library(fake_gpu, torch, add):
    fake_gpu.pretend_torch_has_cuda(torch)
    fake_gpu.thread.stream, x = B, upload(fake_gpu, ints(64))
    y = add(out_idx=2)(Interface(x, stream=A), torch.zeros(64, device="cuda:0"))
    assert isinstance(y, torch.Tensor) and y.tolist() == x.tolist()
    assert fake_gpu.log == [("wait", B, A), ("launch", B), ("wait", A, B)]


def test_a_capture_takes_one_stream_and_a_cold_kernel(fake_gpu, add):
    x, kernel = upload(fake_gpu, ints(64)), add()
    fake_gpu.capturing.add(A)
    captured = Interface(x, stream=A)
    for other in (Interface(x, stream=B), Packed(x, (2, 0))):
        with pytest.raises(pytile.ArgumentError, match="`b` is not on the stream"):
            kernel(captured, other, captured)
    kernel(captured, captured, captured)
    assert fake_gpu.log == [("launch", A)] and fake_gpu.thread.capture_mode == 0


def test_the_pointer_gives_the_device(fake_gpu, add):
    first, second = (Interface(upload(fake_gpu, ints(64), device)) for device in (0, 1))
    add()(second, second, second)
    assert fake_gpu.launches[-1].device == 1
    with pytest.raises(pytile.ArgumentError, match="`b` is on cuda:1, but `a` is on cuda:0"):
        add()(first, second, first)


def test_what_is_refused(fake_gpu, add):
    x, kernel = upload(fake_gpu, ints(64)), add()
    frozen = x.view()
    frozen.flags.writeable = False
    for bad, message in [
        (Interface(frozen), "read-only"),
        (Packed(frozen, (2, 0)), "read-only"),
        (Packed(frozen, (2, 0), versioned=False), "cannot be passed through DLPack"),
        (Packed(x, (10, 0)), "device has type 10"),
        (Packed(x.view("complex64"), (2, 0)), "do not support"),
        (Packed(x.view("float8_e4m3"), (2, 0)), "do not support"),
        (Interface(x, typestr=">f4"), "do not support"),
        (Interface(x, typestr="<V2"), "do not support"),
        (Interface(x, stream=0), "forbids"),
        (Interface(x, mask=Interface(x)), "masked"),
        (Interface(x, strides=(6,)), "not whole elements"),
        (Interface(x, strides=(4, 4)), "malformed"),
        (Interface(x, data=None), "malformed"),
        (Interface(x, data=(x.ctypes.data + 2, False)), "not aligned"),
        (Interface(ints(64)), "CUDA does not know"),
        (Interface, "must be a NumPy array"),
    ]:
        with pytest.raises(pytile.ArgumentError, match=f"`c`.*{message}"):
            kernel(Interface(frozen), Packed(frozen, (2, 0)), bad)
    assert not fake_gpu.launches


def test_host_arrays_through_dlpack(backend, add):
    x, whole = ints(64), poison(2, 64)
    add()(Packed(x), Packed(x, versioned=False), Packed(whole[1], (3, 0)))
    assert_array_equal(whole, [poison(64), x * 2])
    assert_array_equal(add(out_idx=2)(Packed(x), Packed(x)), x * 2)
    assert_array_equal(pytile.ops.cumsum(Packed(x[::2]), 0), x[::2].cumsum())


def test_results_come_from_an_array_api_namespace(interpret, add):
    class Standard(Packed):
        float32 = np.float32

        def __array_namespace__(self):
            return self

        def empty(self, shape, *, dtype, device):
            return Standard(np.empty(shape, dtype), device)

    x = Standard(ints(64))
    y = add(out_idx=2)(x, x)
    assert type(y) is Standard
    assert_array_equal(y.memory, x.memory * 2)
    with pytest.raises(pytile.ArgumentError, match="int8, which Standard cannot hold"):
        pytile.ops.cumsum(Standard(ints(4, dtype="int8")), 0, dtype="int8")
    x.empty = lambda shape, dtype, device: Standard(np.empty(shape, dtype)[::-1])
    with pytest.raises(pytile.ArgumentError, match="did not allocate a contiguous result"):
        add(out_idx=2)(x, x)


def test_cupy_repeats_are_quick_and_follow_its_stream_and_device(fake_gpu, monkeypatch):
    cupy, thorough, call = mock_cupy(fake_gpu), [], pytile.JITKernel._run
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(pytile.JITKernel, "_run", lambda *args: thorough.append(None) or call(*args))
    kernel = pytile.compile(kernels.doubled_rows(), out_idx=1)
    for device, stream, rows in [(0, 0, 1), (0, A, 2), (1, B, 3), (1, 2, 4), (0, 1, 5)]:
        with cupy.cuda.Device(device):
            x = cupy.asarray(ints(rows, 8))
        with cupy.on_stream(stream):
            y = kernel(x)
        assert_array_equal(y.get(), x.get() * 2)
        assert (y.device.id, *fake_gpu.launches[-1][2:4]) == (device, device, 0 if stream == 1 else stream)
    assert len(thorough) == 2
    for bad in (x[:, ::2], x.view("int32"), x[0]):
        with pytest.raises(pytile.ArgumentError, match="`x`"):
            kernel(bad)
    assert_array_equal(pytile.ops.cumsum(x[:, ::2], 0).get(), x.get()[:, ::2].cumsum(0))


def test_numba_repeats_are_quick_and_follow_its_streams(fake_gpu, monkeypatch):
    numba, thorough, call = mock_numba(fake_gpu), [], pytile.JITKernel._run
    monkeypatch.setitem(sys.modules, "numba.cuda", numba)
    monkeypatch.setattr(pytile.JITKernel, "_run", lambda *args: thorough.append(None) or call(*args))
    kernel = pytile.compile(kernels.doubled_rows(), out_idx=1)
    for stream, rows in [(0, 1), (A, 2), (B, 3)]:
        x = numba.to_device(ints(rows, 8), stream)
        for y in (kernel(x), kernel(arrays.describe(x, "x"))):  # the second is how pytile.ops passes it
            assert_array_equal(download(y), x.gpu_data * 2)
            assert y.stream == fake_gpu.launches[-1].stream == stream
    assert len(thorough) == 1
    x.gpu_data = upload(fake_gpu, ints(2, 8) + 9)
    assert_array_equal(download(kernel(x)), x.gpu_data * 2)
    for bad in (x[:, ::2], numba.to_device(ints(2, 8, dtype="int32")), x[0]):
        with pytest.raises(pytile.ArgumentError, match="`x`"):
            kernel(bad)
    memory = weakref.ref(x.gpu_data)
    del x, bad
    gc.collect()
    assert memory() is None


def test_numba_arrays_on_other_streams_or_devices_are_no_repeats(fake_gpu, monkeypatch, add):
    numba, kernel = mock_numba(fake_gpu), add()
    a, b, c = (numba.to_device(ints(64), A) for _ in range(3))
    for b.stream, waits in [(A, []), (A, []), (B, [("wait", A, B)])]:
        fake_gpu.log.clear()
        kernel(a, b, c)
        assert fake_gpu.log[: len(waits) + 1] == [*waits, ("launch", A)]
    with pytest.raises(pytile.ArgumentError, match="all tensors must be on one device"):
        kernel(a, numba.to_device(ints(64), A, device=1), c)
