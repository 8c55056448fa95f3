"""pytile.ops.matmul and attention."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, normal

import pytile
from pytile.testing import assert_close


@pytest.mark.parametrize(
    "m, n, k, dtype, result",
    [
        (200, 136, 200, "float16", "float16"),
        (101, 67, 53, "bfloat16", "bfloat16"),
        (5, 64, 160, "int8", "int32"),
        (70, 33, 40, "float32", "float32"),
        (20, 30, 17, "float64", "float64"),
        (64, 48, 64, "float8_e4m3fn", "float32"),
        (3, 4, 0, "float16", "float16"),
    ],
)
@pytest.mark.parametrize("order", ["CC", "FF"])
def test_matmul(backend, m, n, k, dtype, result, order):
    a, b = ints(m, k, low=-2, high=3), ints(k, n, low=-2, high=3)
    got = pytile.ops.matmul(a.astype(dtype, order=order[0]), b.astype(dtype, order=order[1]))
    assert got.dtype == result
    assert_array_equal(got, (a @ b).astype(result))


def test_float32_is_shortened_only_when_asked(backend):
    a, identity = np.full((16, 16), 1 + 3 * 2.0**-12, "float32"), np.eye(16, dtype="float32")
    assert_array_equal(pytile.ops.matmul(a, identity), a)
    assert_array_equal(pytile.ops.matmul(a, identity, tf32=True), np.ones_like(a))


def attention(q, k, v, causal):
    q, k, v = (np.repeat(x.astype("float64"), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    score = q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5
    score = np.where(np.tri(*score.shape[2:], dtype=bool) | (not causal), score, -np.inf)
    weight = np.exp(score - score.max(3, keepdims=True))
    return weight / weight.sum(3, keepdims=True) @ v


@pytest.mark.parametrize(
    "heads, key_heads, length, key_length, size, dtype, causal",
    [
        (2, 2, 200, 200, 64, "float16", True),
        (4, 2, 70, 131, 128, "float16", False),
        (2, 1, 40, 20, 40, "bfloat16", True),
        (1, 1, 1, 77, 7, "float16", False),
        (1, 1, 33, 50, 300, "float16", True),
        (2, 1, 45, 45, 24, "float32", True),
    ],
)
def test_attention(backend, heads, key_heads, length, key_length, size, dtype, causal):
    q = normal(2, heads, length, size, dtype=dtype)
    k, v = (normal(2, key_heads, key_length, size, dtype=dtype) for _ in range(2))
    tolerance = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 1e-5}[dtype]
    assert_close(
        pytile.ops.attention(q, k, v, causal).astype("float64"), attention(q, k, v, causal), rtol=0, atol=tolerance
    )


def test_attention_without_keys_is_zero(backend):
    none = np.zeros((1, 1, 0, 16), "float16")
    assert_array_equal(pytile.ops.attention(normal(1, 1, 3, 16, dtype="float16"), none, none), 0)


def test_bad_arguments_are_named():
    with pytest.raises(pytile.ArgumentError, match="`b`"):
        pytile.ops.matmul(normal(2, 3), normal(4, 2))
    with pytest.raises(pytile.ArgumentError, match="`k`"):
        pytile.ops.attention(normal(1, 3, 4, 8), normal(1, 2, 4, 8), normal(1, 2, 4, 8))


@pytest.mark.parametrize("sizes", [(8, 16, 16384), (200, 400, 384)])
def test_long_sums_of_8_bit_floats_are_carried_in_float32(backend, sizes):
    """wgmma keeps some 14 bits of such a sum, and would drop the ones that follow a large term."""
    m, n, k = sizes
    a, b = np.ones((m, k), "float8_e4m3fn"), np.ones((n, k), "float8_e4m3fn")
    a[:, :128], b[:, :128] = 256, 64
    assert_array_equal(pytile.ops.matmul(a, b.T), 128 * 256 * 64 + k - 128)
