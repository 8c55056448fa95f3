"""What a call accepts and refuses, and how host arrays and scalars reach each back end."""

import gc
import weakref

import kernels
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile
import pytile.language as T
from pytile.core import dtypes


@pytest.fixture(params=["interpret", "emulate", "fake cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request, monkeypatch):
    """The three back ends, and the copies to and from the GPU on a mock of the driver."""
    if request.param in ("emulate", "fake cuda"):
        request.getfixturevalue("fake_gpu")
    monkeypatch.setenv("PYTILE_BACKEND", request.param.split()[-1])


BAD_TENSORS = {
    r"shape \(64,\), not \(65,\)": lambda: ints(65),
    "dtype float32, not float64": lambda: ints(64, dtype="float64"),
    "1-dimensional": lambda: ints(8, 8),
    "strides .* contiguous": lambda: ints(128)[::2],
    r"strides \(1,\), not \(-1,\)": lambda: ints(64)[::-1],
    "None, but": lambda: None,
    "not list": lambda: [0.0] * 64,
    "complex64, which": lambda: ints(64, dtype="complex64"),
    ">f4, which": lambda: ints(64, dtype=">f4"),
    "masked": lambda: np.ma.array(ints(64)),
    "not aligned": lambda: np.zeros(260, np.uint8)[1:257].view(np.float32),
    "not whole elements": lambda: np.zeros(64, [("a", "f4"), ("b", "u1")])["a"],
}


@pytest.mark.parametrize("message", BAD_TENSORS)
def test_a_bad_tensor_is_named_and_nothing_is_written(backend, message):
    out = poison(64)
    with pytest.raises(pytile.ArgumentError, match=f"`b`.*{message}"):
        pytile.compile(kernels.add(64))(ints(64), BAD_TENSORS[message](), out)
    assert_array_equal(out, poison(64))


def test_torch_tensors_without_plain_memory_are_refused(interpret, torch):
    kernel, good = pytile.compile(kernels.add(4), out_idx=2), torch.ones(4)
    for bad, message in [(good.to("meta"), "meta"), (good.to_sparse(), "sparse"), (torch._neg_view(good), "negated")]:
        with pytest.raises(pytile.ArgumentError, match=f"`b`.*{message}"):
            kernel(good, bad)


def test_arguments_by_keyword_and_in_the_wrong_number(interpret):
    kernel, a = pytile.compile(kernels.add(8), out_idx=2), ints(8)
    assert_array_equal(kernel(b=a, a=a * 2), a * 3)
    for args, kwargs, message in [
        ((a,), {}, "missing `b`"),
        ((a, a, a), {}, r"main\(a, b\) takes 2 arguments, not 3"),
        ((a, a), {"a": a}, "two values for `a`"),
        ((a, a), {"c": a}, "no parameter `c`"),
    ]:
        with pytest.raises(pytile.ArgumentError, match=message):
            kernel(*args, **kwargs)


def test_a_size_that_disagrees_says_where_it_came_from(interpret):
    with pytest.raises(pytile.ArgumentError, match=r"`b` must have shape \(5,\) \(with n = 5 from `a`\), not \(6,\)"):
        pytile.compile(kernels.add(T.dynamic("n")))(ints(5), ints(6), poison(5))


def test_outputs_must_be_writable_and_inputs_need_not_be(anywhere):
    kernel, row, out = pytile.compile(kernels.strided_copy()), np.broadcast_to(ints(8), (3, 8)), poison(3, 8)
    kernel(row, out)
    assert_array_equal(out, row)
    with pytest.raises(pytile.ArgumentError, match="`y` is read-only"):
        kernel(out, row)
    with pytest.raises(pytile.ArgumentError, match="`y` is broadcast"):
        kernel(out, as_strided(poison(8), (3, 8), (0, 4)))


def test_negative_strides(anywhere):
    x, y = ints(3, 8), poison(3, 8)
    pytile.compile(kernels.strided_copy())(x[::-1], y[:, ::-1])
    assert_array_equal(y, x[::-1, ::-1])


@pytest.mark.parametrize("view", [np.s_[:4, :8], np.s_[1:9:2, 1:25:3], np.s_[2:3, 5:6], np.s_[:0, :5]], ids=str)
def test_only_the_elements_of_a_view_are_written(anywhere, view):
    x, whole, expected = ints(9, 30), poison(9, 30), poison(9, 30)
    expected[view] = x[view]
    pytile.compile(kernels.strided_copy())(x[view], whole[view])
    assert_array_equal(whole, expected)


def test_interleaved_views_of_one_array(anywhere):
    whole = ints(5, 40)
    expected = np.repeat(whole[:, ::2], 2, axis=1)
    pytile.compile(kernels.strided_copy())(whole[:, ::2], whole[:, 1::2])
    assert_array_equal(whole, expected)


def test_strides_that_address_nothing_need_not_match(anywhere):
    kernel, x = pytile.compile(kernels.doubled_rows(), out_idx=1), ints(6, 20)
    for view in (x[::7, :9], x[:, 3:4].copy(order="F"), x[:0, ::2], x[:, :0]):
        assert_array_equal(kernel(view), view * 2)


@pytest.mark.parametrize("offset", [0, 1, 2, 3])
def test_any_alignment(anywhere, offset):
    a, b, whole = ints(260)[offset:][:256], ints(256), poison(260)
    pytile.compile(kernels.add(256))(a, b, whole[offset:][:256])
    assert_array_equal(whole, np.concatenate([poison(offset), a + b, poison(4 - offset)]))


@pytest.mark.parametrize("shift", [0, 3, 64])
def test_overlap_between_arguments_is_kept(anywhere, shift):
    memory, z = np.zeros(128, np.int32), poison(64, dtype="int32")
    pytile.compile(kernels.write_then_read())(memory[:64], memory[shift:][:64], z)
    assert_array_equal(z, np.arange(64) >= shift)
    assert memory.sum() == 64


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int64"])
def test_outputs_are_of_the_inputs_library(anywhere, torch, dtype):
    kernel, a = pytile.compile(kernels.add(10, dtype), out_idx=2), ints(10, dtype=dtype)
    got = kernel(a, a)
    assert type(got) is np.ndarray and got.dtype == a.dtype
    assert_array_equal(got.astype("float32"), a.astype("float32") * 2)
    tensor = torch.from_numpy(a.astype("float32")).to(getattr(torch, dtype)).requires_grad_(dtype == "float32")
    got = kernel(tensor, tensor)
    assert got.dtype == tensor.dtype and got.device == tensor.device
    assert torch.equal(got.float(), tensor.float() * 2)


def test_none_for_a_tensor_that_is_never_touched(anywhere):
    n, spare = T.dynamic("n"), T.dynamic("spare")

    @T.prim_func
    def main(unused: T.Tensor((spare,), "int8"), measured: T.Tensor((n,), "int8"), y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.view(unused, (spare // 4, 2), "int16")
            y[0] = n

    kernel = pytile.compile(main, out_idx=2)
    assert kernel(None, ints(7, dtype="int8")) == [7]
    with pytest.raises(pytile.ArgumentError, match="`measured` is None, but the kernel takes the size n"):
        kernel(None, None)


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_scalars_of_every_dtype(anywhere, dtype):
    kernel = pytile.compile(kernels.store_scalar(dtype), out_idx=1)
    if dtype.is_float:
        values = [0.3, -0.0, 3, True, np.float16(1.5), np.int8(-2), np.float64(0.7)]
    else:
        values = [dtype.min, dtype.max, True, np.uint8(1), np.True_]
    for value in values:
        assert kernel(value).tobytes() == np.array([value]).astype(dtype.numpy).tobytes()


@pytest.mark.parametrize(
    "dtype, value",
    [
        *[("int8", 128), ("uint32", -1), ("int64", 2**63), ("int32", np.int64(2**31)), ("bool", 2)],
        *[("int32", 1.0), ("int32", "1"), ("float32", None), ("float32", 1j), ("float32", np.ones(1))],
        pytest.param("float64", 10**5000, id="huge"),
    ],
)
def test_a_bad_scalar_is_named(interpret, dtype, value):
    with pytest.raises(pytile.ArgumentError, match=f"`value`.*{dtype}"):
        call(pytile.compile(kernels.store_scalar(dtype)), value, poison(1, dtype=dtype))


def test_a_kernel_keeps_no_array_alive(anywhere):
    kernel, a = pytile.compile(kernels.add(8), out_idx=2), ints(8)
    references = [weakref.ref(a), weakref.ref(kernel(a, a))]
    del a
    gc.collect()
    assert [reference() for reference in references] == [None, None]
