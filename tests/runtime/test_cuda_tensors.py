"""Calls on torch CUDA tensors, whose repeats skip the thorough checks. They run on a mock, and on a GPU if any."""

from concurrent.futures import ThreadPoolExecutor

import kernels
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, poison

import pytile
import pytile.language as T
from pytile.core import dtypes


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def put(request, torch):
    """A function that copies a NumPy array to the GPU."""
    if request.param == "fake":
        request.getfixturevalue("fake_gpu").pretend_torch_has_cuda(torch)
    else:
        request.getfixturevalue("cuda_torch")
    return lambda array: torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cuda:0").copy_(
        torch.from_numpy(array)
    )


@pytest.fixture
def thorough(monkeypatch):
    """A list that grows with each call that takes the thorough path."""
    calls, call = [], pytile.JITKernel._run
    monkeypatch.setattr(pytile.JITKernel, "_run", lambda *args: calls.append(None) or call(*args))
    return calls


def get(tensor):
    return tensor.detach().cpu().numpy()


def test_repeats_are_quick_and_right(put, thorough):
    kernel = pytile.compile(kernels.add(300))
    for _ in range(3):
        a, b, c = ints(300), ints(300), put(poison(300))
        assert kernel(put(a), put(b), c) is None
        assert_array_equal(get(c), a + b)
    assert len(thorough) == 1


def test_a_warm_kernel_still_refuses_bad_arguments(put):
    kernel, good, out = pytile.compile(kernels.add(64)), put(ints(64)), put(poison(64))
    kernel(good, good, put(poison(64)))
    tensors = [put(ints(65)), put(ints(64, 1)), put(ints(64, dtype="int32")), put(ints(128))[::2]]
    for bad in (*tensors, ints(64), None, 3):
        with pytest.raises(pytile.ArgumentError, match="`b`"):
            kernel(good, bad, out)
    assert_array_equal(get(out), poison(64))


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_warm_kernel_refuses_a_tensor_whose_storage_is_freed(put, is_dynamic):
    kernel = pytile.compile(kernels.doubled_rows() if is_dynamic else kernels.reverse_through_shared(8))
    x, y = (put(ints(3, 8) if is_dynamic else ints(8)) for _ in range(2))
    kernel(x, y)
    y.untyped_storage().resize_(0)
    with pytest.raises(pytile.ArgumentError, match="`y` is a tensor with no memory"):
        kernel(x, y)


def test_a_warm_kernel_is_not_left_out_of_a_trace(put, torch):
    kernel, x = pytile.compile(kernels.doubled_rows(), out_idx=1), put(ints(3, 8))
    kernel(x)
    with pytest.raises(pytile.ArgumentError, match="being traced"):
        torch.jit.trace(lambda x: kernel(x), x)


def test_dynamic_shapes_and_allocated_outputs(put, thorough):
    kernel = pytile.compile(kernels.doubled_rows(), out_idx=1)
    for shape in [(3, 8), (2, 7), (5, 200), (1, 1), (4, 129), (0, 4), (3, 0)]:
        x = ints(*shape)
        y = kernel(put(x))
        assert y.is_cuda and y.get_device() == 0
        assert_array_equal(get(y), x * 2)
    assert len(thorough) == 2  # rows that are aligned, and rows that are not


def test_sizes_that_disagree_on_a_warm_kernel(put):
    kernel = pytile.compile(kernels.doubled_rows())
    kernel(put(ints(3, 8)), put(poison(3, 8)))
    for shape in [(4, 8), (3, 4), (24,), (3, 8, 1)]:
        with pytest.raises(pytile.ArgumentError, match="`y`"):
            kernel(put(ints(3, 8)), put(poison(*shape)))


def test_strided_views(put, thorough):
    kernel = pytile.compile(kernels.strided_copy())
    for view in [np.s_[:4, :8], np.s_[1:9:2, 1:25:3], np.s_[2:3, 5:6], np.s_[:, 4::4]] * 2:
        x, whole, expected = ints(9, 32), put(poison(9, 32)), poison(9, 32)
        expected[view] = x[view]
        kernel(put(x)[view], whole[view])
        assert_array_equal(get(whole), expected)
    assert len(thorough) == 2
    with pytest.raises(pytile.ArgumentError, match="`y` is broadcast"):
        kernel(put(ints(4, 8)), put(poison(8)).expand(4, 8))


def test_alignment_is_checked_at_every_call(put, thorough):
    kernel = pytile.compile(kernels.add(256), out_idx=2)
    for first, second in [(0, 0), (1, 0), (4, 0), (2, 4), (0, 3), (4, 1)]:
        a, b = ints(260), ints(260)
        got = kernel(put(a)[first:][:256], put(b)[second:][:256])
        assert_array_equal(get(got), a[first:][:256] + b[second:][:256])
    assert len(thorough) == 3


def test_overlap_is_checked_at_every_call(put, thorough):
    kernel = pytile.compile(kernels.write_then_read(), out_idx=2)
    for shift in (64, 60, -64, 0, -60):
        memory = put(np.zeros(192, np.int32))
        z = kernel(memory[64:128], memory[64 + shift :][:64])
        assert_array_equal(get(z), [shift <= i < shift + 64 for i in range(64)])
    assert len(thorough) == 2


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float32", "float64"])
def test_scalars(put, torch, thorough, dtype):
    kernel, dtype = pytile.compile(kernels.store_scalar(dtype)), dtypes.lookup(dtype)
    y = put(np.zeros(dtype.bytes, np.uint8))
    values = [1, 0.1, -0.0, 1e300, np.float32(2.5)] if dtype.is_float else [1, dtype.min, dtype.max, True, np.int8(0)]
    for value in values:
        kernel(value, y.view(dtype.as_torch()))
        with np.errstate(over="ignore"):
            assert get(y).tobytes() == np.array([value]).astype(dtype.numpy).tobytes()
    assert len(thorough) == 1
    with pytest.raises(pytile.ArgumentError, match="`value`"):
        kernel("1" if dtype.is_float else dtype.max + 1, y.view(dtype.as_torch()))


def test_the_decorator_tells_calls_apart_once_warm(put, thorough):
    @pytile.kernel
    def affine(x, factor, offset: T.int32, bias=None):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(x.shape[0]):
                y[i] = x[i] * factor + offset + (0 if bias is None else bias[i])
        return y

    cases = [(8, 2, False), (8, 3, False), (12, 3, False), (12, 3, True)]
    for offset, (n, factor, biased) in enumerate(case for case in cases * 2 for _ in range(2)):
        x = ints(n)
        got = affine(put(x), factor, offset, put(x) if biased else None)
        assert_array_equal(get(got), x * (factor + biased) + offset)
    assert len(thorough) == len(cases)


@pytest.mark.parametrize("name", ["interpret", "emulate"])
def test_a_forced_cpu_back_end_copies_to_the_host_and_back(put, thorough, monkeypatch, name):
    copy, overlap = pytile.compile(kernels.strided_copy()), pytile.compile(kernels.write_then_read(), out_idx=2)
    for _ in range(2):
        x, memory = ints(5, 40), put(np.zeros(128, np.int32))
        whole = put(x)
        copy(whole[:, 1::4], whole[:, 2::4])
        x[:, 2::4] = x[:, 1::4]
        assert_array_equal(get(whole), x)
        z = overlap(memory[:64], memory[3:67])
        assert z.is_cuda
        assert_array_equal(get(z), np.arange(64) >= 3)
        monkeypatch.setenv("PYTILE_BACKEND", name)
    assert len(thorough) == 4


def test_parameters_may_have_any_names(put, thorough):
    @pytile.kernel
    def named(entry, /, type: int, *, result, k1=(1,)):
        with T.Kernel(1, threads=1):
            result[0] = entry[0] * type + k1[0]

    x, y = put(np.ones(1, np.int32)), put(np.zeros(1, np.int32))
    for factor in (2, 2, 3, 3, 2):
        named(x, factor, result=y)
        assert get(y) == factor + 1
    assert len(thorough) == 2


def test_more_than_48_kb_of_shared_memory(put):
    kernel, x = pytile.compile(kernels.reverse_through_shared(20_000), out_idx=1), ints(20_000)
    for _ in range(2):
        assert_array_equal(get(kernel(put(x))), x[::-1])


def test_threads_compile_and_launch_at_once(put):
    kernel = pytile.compile(kernels.store_scalar("int32"))
    cells = put(np.zeros((32, 4), np.int32))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: kernel(n, cells[n, :1]), range(32)))
    assert_array_equal(get(cells)[:, 0], np.arange(32))
