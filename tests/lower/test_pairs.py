"""A vector's lanes are converted, combined and divided together, with the bits that one at a time gives."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, normal, poison, rng, target_at_hand

import pytile
import pytile.language as T
from pytile.core import dtypes
from pytile.core.conversions import convert

FP8 = ["float8_e4m3fn", "float8_e5m2"]
HALVES = ["float16", "bfloat16"]


def mapped(source, result, n, function=lambda x, y: x, **hint):
    @T.prim_func
    def main(x: T.Tensor((n,), source), y: T.Tensor((n,), source), z: T.Tensor((n,), result)):
        with T.Kernel(T.ceildiv(n, 2048), threads=128) as bx:
            for i in T.Parallel(2048, **hint):
                z[bx * 2048 + i] = function(x[bx * 2048 + i], y[bx * 2048 + i])

    return main


def patterns(dtype):
    """Every value of 8 bits; or of 16, every sign and exponent with the mantissas round each tie."""
    if dtype in FP8:
        return np.arange(256, dtype=np.uint8).view(dtype)
    if dtype == "float32":
        exact = patterns("bfloat16").astype(np.float32).view(np.uint32)
        return np.concatenate([exact[::3], exact[::3] + 1, exact[::3] - 1]).view(np.float32)
    ties = np.arange(0, 1 << 16, 16 if dtype == "bfloat16" else 64, dtype=np.uint16)
    return np.concatenate([ties, ties + 1, ties - 1, ties + 8]).view(dtype)


def assert_same_bits(got, want):
    """Any NaN will do for a NaN."""
    got, want = got.astype(np.float32), want.astype(np.float32)
    assert_array_equal(got, want)
    assert_array_equal(np.signbit(got) | np.isnan(got), np.signbit(want) | np.isnan(want))


@pytest.mark.parametrize("fp8", FP8)
@pytest.mark.parametrize("other, width", [("float32", 16), ("bfloat16", 16), ("float16", 2)])
@pytest.mark.parametrize("narrows", [True, False])
def test_every_8_bit_float_converts_as_it_does_alone(backend, fp8, other, width, narrows):
    source, result = (other, fp8) if narrows else (fp8, other)
    x = np.append(patterns(source), patterns(source)[:5])  # the last vector is not whole
    kernel = pytile.compile(mapped(source, result, len(x), coalesced_width=width))
    assert_same_bits(call(kernel, x, x, poison(len(x), dtype=result)), convert(x, getattr(dtypes, result)))


@pytest.mark.parametrize(
    "source, result, instruction",
    [
        ("float32", "float8_e4m3fn", "cvt.rn.satfinite.e4m3x2.f32"),
        ("bfloat16", "float8_e5m2", "cvt.rn.satfinite.e5m2x2.f32"),
        ("float8_e4m3fn", "bfloat16", "cvt.rn.f16x2.e4m3x2"),
    ],
)
def test_one_instruction_converts_two(source, result, instruction):
    assert pytile.compile(mapped(source, result, 2048), arch="sm_90a").get_ptx().count(instruction) == 8
    assert instruction not in pytile.compile(mapped(source, result, 2048), arch="sm_80").get_ptx()


def test_a_double_is_rounded_once(backend):
    x = np.full(64, 17 + 2.0**-40)  # as a float32 it would be a tie, and go down
    got = call(pytile.compile(mapped("float64", FP8[0], 64)), x, x, poison(64, dtype=FP8[0]))
    assert_array_equal(got.astype(np.float32), np.full(64, 18))


@pytest.mark.parametrize("result", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "int8", "uint8", "int16"])
def test_the_other_narrow_results_round_and_saturate(backend, result):
    x, dtype = patterns("float32"), getattr(dtypes, result)
    kernel = pytile.compile(mapped("float32", "float32", len(x), lambda x, _: T.cast(x, dtype)))
    assert_same_bits(call(kernel, x, x, poison(len(x))), convert(x, dtype))


OPERATORS = {
    "max": (T.max, np.fmax),
    "min": (T.min, np.fmin),
    "abs": (lambda x, _: T.abs(x), lambda x, _: np.abs(x)),
    "neg": (lambda x, _: -x, lambda x, _: -x),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_on_16_bits_stay_there(backend, dtype, name):
    function, reference = OPERATORS[name]
    x = patterns(dtype)
    kernel, y = pytile.compile(mapped(dtype, dtype, len(x), function)), np.roll(x, 1031)
    with np.errstate(invalid="ignore"):
        want = reference(*(np.where(np.isnan(a), np.nan, a) for a in (x.astype(np.float32), y.astype(np.float32))))
    assert_same_bits(call(kernel, x, y, poison(len(x), dtype=dtype)), want)
    if target_at_hand().has_bfloat16 or (dtype, name) == ("float16", "neg"):
        assert ".f32" not in kernel.get_ptx()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name, keeps_nan", [("absmax", False), ("min", False), ("max", True)])
def test_an_extremum_of_16_bit_floats_is_found_in_pairs(backend, dtype, name, keeps_nan):
    @T.prim_func
    def main(x: T.Tensor((4, 256), dtype), y: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=64):
            tile, found = T.alloc_fragment((4, 256), dtype), T.alloc_fragment((4,), "float32")
            T.copy(x, tile)
            getattr(T, f"reduce_{name}")(tile, found, dim=1, nan_propagate=keeps_nan)
            T.copy(found, y)

    kernel, x = pytile.compile(main), normal(4, 256, dtype=dtype)
    x[1, 77], x[2, 8:16], x[3, 5] = np.nan, np.nan, -np.inf
    wide = np.abs(x.astype(np.float32)) if name == "absmax" else x.astype(np.float32)
    want = np.max(wide, 1) if keeps_nan else (np.fmin if name == "min" else np.fmax).reduce(wide, 1)
    assert_array_equal(call(kernel, x, poison(4)), want)
    assert "pt::extremum<" in kernel.get_kernel_source()


def any_floats(low, high, n):
    """With any sign and mantissa, and exponent fields from `low` up to `high`."""
    bits = rng().integers(0, 2**32, n, "uint32") & 0x807FFFFF
    return (bits | rng().integers(low, high, n, "uint32") << 23).view("float32")


@pytest.mark.parametrize("is_reciprocal", [False, True])
def test_lanes_with_divisors_of_their_own_are_correctly_rounded(backend, is_reciprocal):
    n = 1 << 15
    kernel = pytile.compile(mapped("float32", "float32", n, lambda x, y: (1 if is_reciprocal else x) / y))
    assert f"pt::divide_each<4, {str(is_reciprocal).lower()}>" in kernel.get_kernel_source()
    moderate, ties = any_floats(110, 144, n), any_floats(127, 128, n).astype("float64")
    edges = np.array(
        [e << 23 | m for e in (0, 1, 26, 27, 77, 78, 127, 177, 226, 227, 253, 255) for m in (0, 1, 0x7FFFFF)]
    )
    edges = edges.astype("uint32").view("float32")
    cases = [
        (any_floats(110, 144, n), moderate),
        (((ties + np.copysign(2.0**-24, ties)) * moderate).astype("float32"), moderate),  # quotients next to a tie
        (np.repeat(any_floats(0, 256, n // 4), 4), np.repeat(any_floats(0, 256, n // 4), 4)),
        (np.resize(np.repeat(edges, 4 * len(edges)), n), np.resize(np.repeat(edges, 4), n)),
    ]
    for x, y in cases:
        with np.errstate(all="ignore"):
            assert_same_bits(call(kernel, x, y, poison(n)), (np.float32(1) if is_reciprocal else x) / y)


def test_an_unrolled_loop_with_variables_of_its_own_divides_together(backend):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "float32"), y: T.Tensor((32, 8), "float32")):
        with T.Kernel(1, threads=32):
            t, held = T.get_thread_binding(), T.alloc_local((8,), "float32")
            T.copy(x[t, :], held)
            for k in T.unroll(8):
                value = T.alloc_var("float32")
                value = T.min(held[k], 1.0)
                held[k] = value / (2 + T.abs(value))
            T.copy(held, y[t, :])

    kernel, x = pytile.compile(main), normal(32, 8)
    assert_array_equal(call(kernel, x, poison(32, 8)), np.minimum(x, 1) / (2 + np.abs(np.minimum(x, 1))))
    assert "pt::divide_each<8" in kernel.get_kernel_source()
