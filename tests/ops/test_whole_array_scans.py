"""pytile.ops.cumsum and cummax, across the plans that they choose."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ints, normal, scan_reference

import pytile
from pytile.ops import _chains, _scan, _scan_columns, _scan_rows

SHAPES = [((100_003,), 0), ((300, 96), 1), ((1500, 96), 0), ((4, 50, 7), 1), ((2, 9000, 3), -2), ((3, 70), 0)]
SHAPES += [((700, 7), 1), ((2, 25_001), 1), ((230, 131), 0)]


@pytest.mark.parametrize("shape, dim", SHAPES)
@pytest.mark.parametrize("op, reverse", [("cumsum", False), ("cumsum", True), ("cummax", True)])
def test_any_shape_axis_and_direction(backend, op, reverse, shape, dim):
    x = ints(*shape, low=-900, high=-1) if op == "cummax" else ints(*shape)
    assert_array_equal(getattr(pytile.ops, op)(x, dim, reverse=reverse), scan_reference(x, op, dim, reverse))


def in_own_dtype(op, x, dim, **options):
    return (
        pytile.ops.cumsum(x, dim, dtype=x.dtype, **options) if op == "cumsum" else pytile.ops.cummax(x, dim, **options)
    )


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float64"])
@pytest.mark.parametrize("op", ["cumsum", "cummax"])
def test_chains_carry_every_width(backend, op, dtype):
    x = (ints(140_000, dtype="int64", low=-(2**33), high=2**33)).astype(dtype)
    assert_array_equal(in_own_dtype(op, x, 0), scan_reference(x, op))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_are_summed_in_float32(backend, dtype):
    x = np.ones(40_000, dtype)
    assert_array_equal(pytile.ops.cumsum(x, 0), np.arange(1, 40_001, dtype="float32").astype(dtype))


def test_nan_spreads_along_a_chain(backend):
    x = normal(40_000)
    x[20_000] = np.nan
    assert_array_equal(pytile.ops.cummax(x, 0), np.maximum.accumulate(x))


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of one vector a thread, so that small arrays have many."""
    for module in (_scan_rows, _scan_columns):
        monkeypatch.setattr(module, "SHORT_TILE_BYTES", 4096)
    monkeypatch.setattr(_scan, "largest_tile", lambda target: 4096)
    monkeypatch.setattr(_chains, "_AHEAD_BYTES", 8192)
    monkeypatch.setattr(_scan, "_plan", _scan._plan.__wrapped__)


@pytest.mark.parametrize(
    "dtype, op, reverse, shapes",
    [
        (
            "int16",
            "cumsum",
            False,
            [(n * 3 % 140 + 1, n) for n in (1, 2, 3, 7, 8, 9, 15, 16, 17, 255, 257, 2047, 2049)],
        ),
        ("float32", "cummax", True, [(n * 3 % 70 + 2, n) for n in (2, 3, 4, 5, 255, 1023, 1024, 1025, 2500)]),
        ("int8", "cumsum", True, [(2, n, 5) for n in (1, 2, 3, 816, 817, 1700)] + [(99, 3, 33), (5, 3, 700)]),
        ("float32", "cummax", True, [(2, 61, n) for n in (159, 161, 162, 167, 168, 169)] + [(2, 2, 999)]),
        ("float16", "cummax", False, [(2, 43, n) for n in (319, 321, 335, 336, 337)] + [(2, 90, 65), (1, 3, 1001)]),
    ],
)
def test_no_line_leaks_into_the_next_wherever_tiles_end(backend, small_tiles, dtype, op, reverse, shapes):
    for shape in shapes:
        x = ints(*shape, low=-120, high=-1, dtype=dtype)
        got = in_own_dtype(op, x, 1, reverse=reverse, deterministic=True)
        assert_array_equal(got, scan_reference(x, op, 1, reverse), str(shape))


@pytest.mark.parametrize("shape, dim", [((9, 1001), 1), ((700, 7), 0), ((40, 131), 0), ((40, 160), 0)])
@pytest.mark.parametrize("dtype", ["int16", None])
def test_an_array_that_starts_anywhere(backend, small_tiles, shape, dim, dtype):
    x = ints(np.prod(shape) + 1, dtype="int16", low=0, high=30_000)[1:].reshape(shape)
    assert_array_equal(pytile.ops.cumsum(x, dim, dtype=dtype), x.cumsum(dim, dtype))


@pytest.mark.parametrize(
    "dtype, shape, reverse",
    [
        ("int32", (1, 5001, 1), False),
        ("bool", (37, 101, 1), True),
        ("uint8", (2, 401, 3), True),
        ("int8", (2, 50, 163), True),
        ("uint32", (2, 50, 64), False),
    ],
)
def test_integers_are_summed_in_64_bits_as_in_numpy(backend, small_tiles, dtype, shape, reverse):
    x, order = ints(*shape, low=-(2**31), high=2**31, dtype="int64"), np.s_[:, :: -1 if reverse else 1]
    x = x > 0 if dtype == "bool" else x.astype(dtype)
    got, expected = pytile.ops.cumsum(x, 1, reverse), x[order].cumsum(1)[order]
    assert got.dtype == expected.dtype
    assert_array_equal(got, expected)


@pytest.mark.parametrize(
    "source, dtype", [("float16", "float32"), ("float32", np.int16), ("int64", "int8"), ("bool", float), ("int8", int)]
)
def test_each_element_is_converted_to_the_dtype_first(backend, source, dtype):
    x = (ints(3, 301, low=0, high=2000) / 4).astype(source)
    got, expected = pytile.ops.cumsum(x, 1, dtype=dtype), x.cumsum(1, dtype)
    assert got.dtype == expected.dtype
    assert_array_equal(got, expected)


def test_torchs_integers_are_summed_in_int64(interpret, torch):
    for dtype in (torch.bool, torch.uint8, torch.int32):
        x = torch.full((300,), 200).to(dtype)
        torch.testing.assert_close(pytile.ops.cumsum(x, 0), x.cumsum(0))
    torch.testing.assert_close(pytile.ops.cumsum(x, 0, dtype=torch.int8), x.cumsum(0, dtype=torch.int8))


@pytest.mark.parametrize("dtype, large", [("int32", 2**30), ("int32", -(2**30)), ("uint32", 2**31 - 1)])
def test_jax_without_64_bits_gets_32_unless_they_overflow(interpret, dtype, large):
    jnp = pytest.importorskip("jax.numpy")
    fits = pytile.ops.cumsum(jnp.array([large, 0, large - 1 if large > 0 else large], dtype), 0)
    assert fits.dtype == dtype and fits[2] == jnp.array(2 * large - (large > 0), dtype)
    x = jnp.full(5, large, dtype)
    with pytest.raises(pytile.ArgumentError, match=f'jax_enable_x64.*dtype="{dtype}"'):
        pytile.ops.cumsum(x, 0)
    assert_array_equal(pytile.ops.cumsum(x, 0, dtype=dtype), x.cumsum())


def test_views_empty_arrays_and_scalars(backend):
    x = ints(12, 40)
    assert_array_equal(pytile.ops.cumsum(x.T[1::2], 1), x.T[1::2].cumsum(1))
    assert pytile.ops.cumsum(np.zeros((0, 3), "float32"), 1).shape == (0, 3)
    assert pytile.ops.cummax(np.array(3.0), 0) == 3
    assert_array_equal(pytile.ops.cummax(x > 3, 1), np.maximum.accumulate(x > 3, 1))


@pytest.mark.parametrize("name, value", [("dim", 1), ("dim", 0.0), ("x", [1]), ("dtype", bool), ("dtype", "complex64")])
def test_bad_arguments_are_named(name, value):
    with pytest.raises(pytile.ArgumentError, match=f"`{name}`"):
        pytile.ops.cumsum(**{"x": ints(4), "dim": 0, name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1 << 25,), (1 << 18, 96), (1 << 22, 3), (1 << 16, 259)])
def test_deterministic_sums_repeat_their_bits(cuda_torch, shape):
    x = cuda_torch.randn(shape, device="cuda")
    first = pytile.ops.cumsum(x, 0, deterministic=True)
    assert all(cuda_torch.equal(pytile.ops.cumsum(x, 0, deterministic=True), first) for _ in range(20))
    assert_allclose(first.cpu(), x.cpu().double().cumsum(0), atol=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtype, result, reverse",
    [("int16", "int16", False), ("int32", None, False), ("int64", None, True), ("float32", None, True)],
)
def test_blocks_that_wait_for_one_another(cuda_torch, dtype, result, reverse):
    """Only a GPU runs blocks together, so that a tile has to look back further than one link."""
    for shape in [(1, 9_000_001, 1), (70, 130_003, 1), (1, 3_000_001, 3), (2, 50_001, 97), (1, 35_001, 259)]:
        x = cuda_torch.randint(-3, 4, shape, device="cuda").to(getattr(cuda_torch, dtype))
        y = pytile.ops.cumsum(x, 1, reverse, dtype=result, deterministic=True)
        x, y = (each.flip(1) if reverse else each for each in (x.to(y.dtype), y))
        assert cuda_torch.equal(y[:, 0], x[:, 0]) and cuda_torch.equal(y[:, 1:] - y[:, :-1], x[:, 1:]), shape


@pytest.mark.gpu
@pytest.mark.parametrize("row", [(), (3,), (259,), (2**28 + 1,)])
def test_more_than_two_billion_elements(cuda_torch, row):
    shape = (2**31 + 12345) // math.prod(row) + 1, *row
    x = cuda_torch.randint(-3, 4, shape, device="cuda", dtype=cuda_torch.int8)
    y = pytile.ops.cumsum(x, 0, dtype=x.dtype)
    assert cuda_torch.equal(y[0], x[0]) and cuda_torch.equal(y[1:] - y[:-1], x[1:])
