"""pytile.ops.cumsum and cummax, across the plans that they choose."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, normal, scan_reference

import pytile
from pytile.ops import _scan
from pytile.ops._arrays import Lines

SHAPES = [((100_003,), 0), ((300, 96), 1), ((1500, 96), 0), ((4, 50, 7), 1), ((2, 9000, 3), -2), ((3, 70), 0)]
SHAPES += [((700, 7), 1), ((2, 25_001), 1)]


@pytest.mark.parametrize("shape, dim", SHAPES)
@pytest.mark.parametrize("op, reverse", [("cumsum", False), ("cumsum", True), ("cummax", True)])
def test_any_shape_axis_and_direction(backend, op, reverse, shape, dim):
    x = ints(*shape, low=-900, high=-1) if op == "cummax" else ints(*shape)
    assert_array_equal(getattr(pytile.ops, op)(x, dim, reverse=reverse), scan_reference(x, op, dim, reverse))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float64"])
@pytest.mark.parametrize("op", ["cumsum", "cummax"])
def test_chains_carry_every_width(backend, op, dtype):
    x = (ints(140_000, dtype="int64", low=-(2**33), high=2**33)).astype(dtype)
    assert_array_equal(getattr(pytile.ops, op)(x, 0), scan_reference(x, op))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_are_summed_in_float32(backend, dtype):
    x = np.ones(40_000, dtype)
    assert_array_equal(pytile.ops.cumsum(x, 0), np.arange(1, 40_001, dtype="float32").astype(dtype))


def test_nan_spreads_along_a_chain(backend):
    x = normal(40_000)
    x[20_000] = np.nan
    assert_array_equal(pytile.ops.cummax(x, 0), np.maximum.accumulate(x))


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("columns", [1, 5, 32])
def test_chains_longer_than_a_window(backend, columns, in_order):
    x = ints(1, 8 * 70, columns)
    y, plan = np.empty_like(x), _scan.Plan(Lines(1, 8, columns), chained=True, run=2, threads=64)
    _scan.scan_kernel("sum", pytile.language.float32, Lines(1, 0, columns), plan, False, in_order)(x, y)
    assert_array_equal(y, x.cumsum(1))


def test_views_empty_arrays_and_scalars(backend):
    x = ints(12, 40)
    assert_array_equal(pytile.ops.cumsum(x.T[1::2], 1), x.T[1::2].cumsum(1))
    assert pytile.ops.cumsum(np.zeros((0, 3), "float32"), 1).shape == (0, 3)
    assert pytile.ops.cummax(np.array(3.0), 0) == 3
    assert_array_equal(pytile.ops.cummax(x > 3, 1), np.maximum.accumulate(x > 3, 1))


@pytest.mark.parametrize(
    "arguments, name", [((ints(4), 1), "dim"), ((ints(4), 0.0), "dim"), (([1], 0), "x"), ((ints(4) > 0, 0), "x")]
)
def test_bad_arguments_are_named(arguments, name):
    with pytest.raises(pytile.ArgumentError, match=f"`{name}`"):
        pytile.ops.cumsum(*arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1 << 25,), (1 << 18, 96), (1 << 22, 3)])
def test_deterministic_sums_repeat_their_bits(cuda_torch, shape):
    x = cuda_torch.randn(shape, device="cuda")
    first = pytile.ops.cumsum(x, 0, deterministic=True)
    assert all(cuda_torch.equal(pytile.ops.cumsum(x, 0, deterministic=True), first) for _ in range(20))
    assert_allclose(first.cpu(), x.cpu().double().cumsum(0), atol=0.1)


@pytest.mark.gpu
def test_more_than_two_billion_elements(cuda_torch):
    x = cuda_torch.randint(-3, 4, (2**31 + 12345,), device="cuda", dtype=cuda_torch.int8)
    y = pytile.ops.cumsum(x, 0)
    assert y[0] == x[0] and cuda_torch.equal(y[1:] - y[:-1], x[1:])
