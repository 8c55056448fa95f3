"""The real libraries: CuPy, Numba and torch on a GPU, and JAX wherever it runs."""

import gc
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import kernels
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, normal, poison, why_no_gpu

import pytile
import pytile.language as T
from pytile import ops
from pytile.runtime import arrays

gpu = pytest.mark.gpu


class Adapter(NamedTuple):
    name: str
    put: Any
    get: Any


class Only:
    """One protocol of another array, and nothing else."""

    def __init__(self, array, protocol):
        self.array = array
        for name in {"dlpack": ["__dlpack__", "__dlpack_device__"], "interface": ["__cuda_array_interface__"]}[
            protocol
        ]:
            setattr(self, name, getattr(array, name))


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def numba():
    return pytest.importorskip("numba.cuda")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(params=["jax on the host", *(pytest.param(n, marks=gpu) for n in ["jax", "cupy", "numba"])])
def library(request):
    module = request.getfixturevalue(request.param.split()[0])
    if request.param == "cupy":
        return Adapter("cupy", module.asarray, module.asnumpy)
    if request.param == "numba":
        return Adapter("numba", module.to_device, lambda array: array.copy_to_host())
    if request.param == "jax" and module.default_backend() != "gpu":
        pytest.skip("this JAX cannot use the GPU")
    device = module.devices("gpu" if request.param == "jax" else "cpu")[0]
    return Adapter("jax", lambda array: module.device_put(array, device), np.asarray)


@pytile.kernel
def doubled(x):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(1, threads=64):
        for i, j in T.Parallel(*x.shape):
            y[i, j] = x[i, j] * 2
    return y


@pytile.kernel
def slow_copy(x, y):
    """It reads after some tens of milliseconds, so that unordered work overtakes it."""
    with T.Kernel(1, threads=32):
        zero = T.alloc_var(T.float32, init=T.get_thread_binding())
        for _ in range(4_000_000):
            zero = zero * 0.5 * 0.5
        for i in T.Parallel(x.shape[0]):
            y[i] = x[i + T.int32(zero)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_results_are_of_the_callers_library(library, dtype):
    for shape in [(5, 12), (5, 12), (0, 3)]:
        host = ints(*shape, dtype=dtype)
        try:
            x = library.put(host)
        except (TypeError, ValueError, NotImplementedError) as error:
            pytest.skip(f"{library.name} has no {dtype}: {error}")
        y = doubled(x)
        assert type(y) is type(x) and y.dtype == x.dtype and getattr(y, "device", None) == getattr(x, "device", None)
        assert_array_equal(library.get(y).astype("float32"), host.astype("float32") * 2)


def test_ops_and_fusions(library):
    host = normal(24, 32)
    x, get = library.put(host), library.get
    assert_allclose(get(ops.cumsum(x[::2, 1:], 1)), host[::2, 1:].cumsum(1), atol=1e-5)
    assert_allclose(get(ops.softmax(x)), np.exp(host) / np.exp(host).sum(1, keepdims=True), atol=1e-6)
    assert_allclose(get(ops.rms_norm(x, x[0])), host / np.sqrt((host**2).mean(1, keepdims=True)) * host[0], atol=1e-4)
    assert_allclose(get(ops.matmul(x[:, :24], x)), host[:, :24] @ host, atol=1e-4)
    assert_array_equal(get(pytile.fuse(lambda a, b: a.T + b)(x, x[:, 0])), host.T + host[:, 0])
    line = ints(40_000, dtype="int32")  # whose scan has 64-bit scratch
    for _ in range(2):
        assert_array_equal(get(ops.cumsum(library.put(line), 0)), line.cumsum())
    half = normal(1, 2, 64, 64, dtype="float16")
    assert_allclose(get(ops.attention(*[library.put(half)] * 3)), ops.attention(half, half, half), atol=1e-2)


def test_writes_go_to_the_array_itself_unless_it_is_immutable(library):
    host, kernel = ints(9, 32), pytile.compile(kernels.strided_copy())
    x, whole, expected = library.put(host), library.put(poison(9, 32)), poison(9, 32)
    if library.name == "jax":
        with pytest.raises(pytile.ArgumentError, match="`y` is read-only"):
            kernel(x, whole)
    else:
        kernel(x[1::2, 3::5], whole[1::2, 3::5])
        expected[1::2, 3::5] = host[1::2, 3::5]
    assert_array_equal(library.get(whole), expected)


@pytest.mark.parametrize("name", ["interpret", "emulate"])
def test_a_forced_cpu_back_end(library, monkeypatch, name):
    monkeypatch.setenv("PYTILE_BACKEND", name)
    host = ints(5, 12)
    assert_array_equal(library.get(doubled(library.put(host)[:, 1::2])), host[:, 1::2] * 2)


def test_jax_is_read_in_place_and_its_results_are_fresh(jax):
    x = jax.numpy.arange(6.0).reshape(2, 3)
    assert arrays.describe(x, "x").address == x.unsafe_buffer_pointer()
    first, second = (ops.cumsum(jax.numpy.float32(n), 0) for n in (3, 4))
    assert (first, second, jax.numpy.zeros(())) == (3, 4, 0)
    assert jax.jit(lambda a: a + 1, donate_argnums=0)(doubled(x)).tolist() == [[1, 3, 5], [7, 9, 11]]


def test_what_jax_cannot_give_or_hold(jax):
    x = jax.numpy.ones((2, 3))
    with pytest.raises(pytile.ArgumentError, match="jax_enable_x64"):
        pytile.fuse(lambda a: a.astype("float64"))(x)
    x.delete()
    with pytest.raises(pytile.ArgumentError, match="`x`.*deleted"):
        doubled(x)


def test_jax_work_in_flight_is_waited_for(jax):
    steps = 20 if why_no_gpu() else 5000
    count = jax.jit(lambda a: jax.lax.fori_loop(0, steps, lambda _, b: b[::-1] + 1, a))
    for start in range(3):
        assert (doubled(count(jax.numpy.full((5, 12), start, "float32"))) + 1 == 2 * (start + steps) + 1).all()


@gpu
@pytest.mark.parametrize("route", ["cupy", "interface", "dlpack", "numba"])
def test_another_librarys_stream_is_ordered_both_ways_with_torchs(cuda_torch, cupy, request, route):
    torch, theirs = cuda_torch, cupy.cuda.Stream(non_blocking=True)
    ours, source, middle = torch.cuda.Stream(), cupy.zeros(64, "float32"), cupy.zeros(64, "float32")
    seen, fresh = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")

    def given():
        if route == "numba":
            return request.getfixturevalue("numba").as_cuda_array(middle, sync=False)
        return middle if route == "cupy" else Only(middle, route)

    add = pytile.compile(kernels.add(64))
    for value in (1, 2, 3):  # the first round compiles, and so hides any race
        source.fill(value)
        fresh.fill_(-value)
        torch.cuda.synchronize()
        with theirs, torch.cuda.stream(ours):
            slow_copy(source, middle)
            add(fresh, given(), seen)
            slow_copy(fresh, given())
            after = middle + 0
        torch.cuda.synchronize()
        assert seen.tolist() == [0] * 64 and after.tolist() == [-value] * 64


@gpu
def test_a_new_thread_whose_first_use_of_cuda_is_a_pointer(cupy):
    x = cupy.ones((5, 12), "float32")
    with ThreadPoolExecutor(1) as pool:
        assert (cupy.asarray(pool.submit(doubled, Only(x, "interface")).result()) == 2).all()


@gpu
def test_a_numba_result_has_its_arguments_stream(numba):
    stream = numba.stream()
    y = doubled(numba.to_device(np.ones((5, 12), "float32"), stream=stream))
    host = y.copy_to_host(stream=stream)
    stream.synchronize()
    assert y.stream is stream and (host == 2).all()
    for again in (doubled(y), doubled(y.bind(0))):  # repeats, which are quick
        numba.synchronize()
        assert (again.copy_to_host() == 4).all()
    assert doubled(y).stream is stream and doubled(y.bind(0)).stream == 0


@gpu
@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
def test_every_library_takes_the_result_for_an_unknown_one(cuda_torch, cupy, numba, jax, protocol):
    host = ints(5, 12)
    y = doubled(Only(cupy.asarray(host), protocol))
    views = [cuda_torch.from_dlpack(y), cupy.asarray(y), cupy.from_dlpack(y), jax.numpy.from_dlpack(y)]
    assert views[0].data_ptr() == views[1].data.ptr == views[2].data.ptr
    assert_array_equal(numba.as_cuda_array(y).copy_to_host(), host * 2)
    del y
    gc.collect()
    assert all(view.tolist() == (host * 2).tolist() for view in views)


@gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torchs_own_dlpack_and_its_parameters(cuda_torch, dtype):
    torch, host = cuda_torch, ints(10, 24)
    x = torch.tensor(host, device="cuda").to(getattr(torch, dtype))
    for y in (torch.from_dlpack(doubled(Only(x[::2, 1::2], "dlpack"))), doubled(torch.nn.Parameter(x)[::2, 1::2])):
        assert y.dtype == x.dtype and y.float().tolist() == (host[::2, 1::2] * 2).tolist()


@gpu
def test_cupy_captures_a_cold_kernel(cupy):
    x, y, stream = cupy.zeros(96, "float32"), cupy.zeros(96, "float32"), cupy.cuda.Stream(non_blocking=True)
    kernel = pytile.compile(kernels.add(96, block=96))
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        kernel(x, x, y)
        kernel(x, y, y)
        graph = stream.end_capture()
        for value in (1, 2):
            x.fill(value)
            graph.launch(stream)
            assert (y == 3 * value).all()
