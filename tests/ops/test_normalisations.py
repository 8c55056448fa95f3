"""pytile.ops.softmax and rms_norm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import normal

import pytile
import pytile.language as T
from pytile.ops import _lines, _rows, _walk
from pytile.ops._arrays import Lines

TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5, "float64": 1e-12}


def softmax(x, dim):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x.astype("float64") - x.astype("float64").max(dim, keepdims=True))
    return weights / weights.sum(dim, keepdims=True)


@pytest.mark.parametrize(
    "shape, dim, dtype",
    [
        ((70, 100), -1, "float32"),
        ((700, 7), 1, "float16"),
        ((3, 1001), 1, "float16"),
        ((2, 40_001), 1, "float32"),
        ((50, 70), 0, "bfloat16"),
        ((2, 2400, 40), 1, "float32"),
        ((1, 17_000), 1, "float64"),
        ((5, 9, 3), 1, "float64"),
        ((131, 97), 1, "bfloat16"),
        ((7, 97, 31), 1, "float16"),
        ((3, 5471, 3), 1, "bfloat16"),
        ((3, 5, 301), 1, "float16"),
    ],
)
def test_softmax(backend, shape, dim, dtype):
    x = normal(*shape, dtype=dtype)
    got = pytile.ops.softmax(x, dim)
    assert got.dtype == x.dtype
    assert_allclose(got.astype("float64"), softmax(x, dim), rtol=TOLERANCES[dtype], atol=1e-7)


@pytest.mark.parametrize("shape", [(3, 36_863), (2, 1100, 33)])
def test_a_block_summarises_one_chunk_and_transforms_another(backend, monkeypatch, shape):
    """With no more lag than a line, as in a large array. One row leaves its last chunk empty, and the others do not."""
    monkeypatch.setattr(_lines, "_MOST_LAG", 0)
    monkeypatch.setattr(_lines, "_LEAST_LAG", 0)
    monkeypatch.setattr(_walk, "_CROWDING_BYTES", 0)
    monkeypatch.setattr(_rows, "run_long_columns", lambda *arguments: False)
    monkeypatch.setattr(_rows, "softmax_kernel", _rows.softmax_kernel.__wrapped__)
    x = normal(*shape)
    assert_allclose(pytile.ops.softmax(x, 1), softmax(x, 1), rtol=1e-5)


@pytest.mark.parametrize("length", [97, 33_001])
def test_an_array_that_starts_off_a_vector(backend, length):
    x = normal(2 * length + 1, dtype="float16")[1:].reshape(2, length)
    assert_allclose(pytile.ops.softmax(x), softmax(x, 1), rtol=TOLERANCES["float16"], atol=1e-7)


def test_a_dtype_without_infinities_is_padded_too(backend):
    x = np.full((1, 33_001), -448.0)
    x[0, -1] = -416
    assert_allclose(pytile.ops.softmax(x.astype("float8_e4m3fn")).astype("float64"), x > -448)


def test_lengths_share_kernels():
    plans = {_walk.choose_plan(Lines(1000, length, 1), T.bfloat16, 1) for length in range(1, 70_000)}
    assert len(plans) <= 128


@pytest.mark.parametrize("length", [50, 40_001])
def test_softmax_with_masked_huge_and_nan_rows(backend, length):
    x = normal(4, length)
    x[0, : length - 3], x[1], x[2, 7], x[3] = -np.inf, -np.inf, np.nan, x[3] - 1e4
    assert_allclose(pytile.ops.softmax(x), softmax(x, 1), rtol=1e-5)


@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((3, 5, 96), "float32"),
        ((150, 37), "float32"),
        ((4, 1001), "bfloat16"),
        ((2, 40_000), "float16"),
        ((2, 33_003), "bfloat16"),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(backend, shape, dtype, weighted):
    x, weight = normal(*shape, dtype=dtype), normal(shape[-1]) if weighted else None
    exact = x.astype("float64")
    want = exact / np.sqrt((exact**2).mean(-1, keepdims=True) + 0.01) * (weight if weighted else 1)
    assert_allclose(pytile.ops.rms_norm(x, weight, 0.01).astype("float64"), want, rtol=TOLERANCES[dtype], atol=1e-7)


@pytest.mark.parametrize("length", [97, 33_001])
def test_a_repeated_call_without_a_weight_takes_the_fast_path(fake_gpu, torch, monkeypatch, length):
    fake_gpu.pretend_torch_has_cuda(torch)
    x = torch.zeros((2, length), device="cuda:0").fill_(3)
    for _ in range(2):  # the second is recorded
        pytile.ops.rms_norm(x)
    monkeypatch.delattr(pytile.JITKernel, "_prepare")
    assert_allclose(pytile.ops.rms_norm(x).tolist(), 1, rtol=1e-6)


def test_bad_arguments_are_named():
    with pytest.raises(pytile.ArgumentError, match="`x` must hold floats"):
        pytile.ops.softmax(np.arange(4))
    with pytest.raises(pytile.ArgumentError, match="`weight`"):
        pytile.ops.rms_norm(normal(2, 4), normal(2))
