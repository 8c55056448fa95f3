"""The narrow formats' conversions, casts with a rounding mode, and T.ieee_*, against rational arithmetic."""

import bisect
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import rng

import pytile
import pytile.language as T
from pytile import CompileError

MODES = ["rn", "rz", "ru", "rd"]
OPERATIONS = {
    "ieee_add": lambda a, b: a + b,
    "ieee_sub": lambda a, b: a - b,
    "ieee_mul": lambda a, b: a * b,
    "ieee_fdiv": lambda a, b: a / b,
    "ieee_fmaf": lambda a, b, c: a * b + c,
    "ieee_frcp": lambda a: 1 / a,
    "ieee_fsqrt": lambda a: Fraction(
        math.isqrt(int(a * 4**1200)) * 2 + (math.isqrt(int(a * 4**1200)) ** 2 != a * 4**1200), 2**1201
    ),
}


def rounded(exact, dtype, mode):
    """A rational number in a float format that has infinities."""
    info, size = ml_dtypes.finfo(np.dtype(dtype)), abs(exact)
    if not size:
        return 0.0
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent - (Fraction(2) ** exponent > size), int(info.minexp)) - int(info.nmant))
    outwards = mode == ("ru" if exact > 0 else "rd")
    size = (round if mode == "rn" else math.ceil if outwards else math.floor)(size / unit) * unit
    if size > float(info.max):
        size = math.inf if mode == "rn" or outwards else float(info.max)
    return float(size) if exact > 0 else -float(size)


def mapped(functions, result, *operands, **options):
    """A row for each function of the operands' elements."""

    @pytile.kernel(**options)
    def main(x):
        y = T.empty((len(functions), x.shape[1]), result)
        with T.Kernel(1, threads=64):
            for i in T.Parallel(x.shape[1]):
                for row, function in enumerate(functions):
                    y[row, i] = function(*(x[k, i] for k in range(len(operands))))
        return y

    return main(np.stack(operands))


def floats(dtype, count):
    """Finite and not zero: half of any size, and half near 1."""
    kind = np.dtype(dtype)
    wild = rng().integers(0, 256, 4 * count * kind.itemsize).astype(np.uint8).view(kind)
    with np.errstate(invalid="ignore"):
        wild = wild[np.isfinite(wild) & (wild != 0)]
    return np.concatenate([wild[: count // 2], rng().normal(size=count // 2).astype(kind)])


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_ieee_operations_are_exact_even_under_fast_math(backend, dtype):
    def call(name, mode):
        count = OPERATIONS[name].__code__.co_argcount
        return lambda *xs: getattr(T, name)(*xs[:count], mode)

    operands = abs(floats(dtype, 60)), floats(dtype, 60), floats(dtype, 60)
    cases = [(name, mode) for name in OPERATIONS for mode in MODES]
    fast = {"tl.enable_fast_math": dtype != "bfloat16"}  # whose subnormals are float32's, which fast math flushes
    got = mapped([call(*case) for case in cases], dtype, *operands, pass_configs=fast)
    exact = [[Fraction(float(x)) for x in column] for column in zip(*operands)]
    for row, (name, mode) in zip(got.astype(np.float64).tolist(), cases):
        function = OPERATIONS[name]
        assert row == [rounded(function(*xs[: function.__code__.co_argcount]), dtype, mode) for xs in exact], (
            name + mode
        )


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
def test_zeros_and_infinities(backend, dtype):
    a, b = np.array([1, 0, -0.0, np.inf, 1], dtype), np.array([1, 0, 0, np.inf, 0], dtype)
    functions = [lambda x, y, m=mode: T.ieee_sub(x, y, m) for mode in ("rz", "rd")] + [
        lambda x, y: T.ieee_fdiv(x, y, "rz")
    ]
    expected = [[0, 0, -0.0, np.nan, 1], [-0.0, -0.0, -0.0, np.nan, 1], [1, np.nan, np.nan, np.nan, np.inf]]
    assert str(mapped(functions, dtype, a, b).astype(float).tolist()) == str(np.float64(expected).tolist())


def test_roots_and_approximations(backend):
    x = rng().uniform(0.1, 1.5, 200).astype(np.float32)
    names = "exp exp10 log log2 log10 sin cos tan".split()
    got = mapped([T.ieee_frsqrt, T.fast_rcp, *(getattr(T, f"fast_{name}") for name in names)], "float32", x)
    wide = x.astype(np.float64)
    assert (got[0] == (wide**-0.5).astype(np.float32)).all()
    expected = [1 / wide, *(10**wide if name == "exp10" else getattr(np, name)(wide) for name in names)]
    np.testing.assert_allclose(got[1:], expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize(
    "source, dtype",
    [
        ("float32", "float16"),
        ("float32", "bfloat16"),
        ("float64", "float32"),
        ("float16", "bfloat16"),
        ("int64", "float32"),
        ("uint64", "float64"),
        ("int32", "float16"),
    ],
)
def test_casts_between_formats(backend, source, dtype):
    if source.startswith("float"):
        x = floats(source, 100)
    else:
        x = rng().integers(0, 256, 800).astype(np.uint8).view(source)[:100] >> np.arange(100).astype(source) % 31
    got = mapped([lambda v, m=mode: T.cast(v, dtype, round=m) for mode in MODES], dtype, x)
    assert got.astype(float).tolist() == [[rounded(Fraction(v), dtype, mode) for v in x.tolist()] for mode in MODES]


def test_casts_to_integers(backend):
    got = mapped(
        [lambda v, m=mode: T.cast(v, "int4", m) for mode in MODES], "int32", np.float32([2.5, -1.5, 9, np.nan])
    )
    assert got.tolist() == [[2, -2, 7, 0], [2, -1, 7, 0], [3, -1, 7, 0], [2, -2, 7, 0]]


def grid(dtype):
    """The finite values of a narrow format that are not negative, in the order of their bits."""
    every = np.arange(2 ** (T.dtype(dtype).bits - 1), dtype=np.uint8).view(dtype).astype(np.float32)
    return every[np.isfinite(every)]


@pytest.mark.parametrize("dtype", ["float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e4m3fn"])
def test_small_floats_saturate_and_round_ties_to_even(backend, dtype):
    steps = grid(dtype)
    ties = (steps[1:] + steps[:-1]) / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, 999), [1e-40, 1e30, np.inf]], dtype="f4")
    modes = MODES if T.dtype(dtype).bits != 6 else [""]
    got = mapped([lambda v, m=mode: T.cast(v, dtype, m) for mode in modes], "float32", np.concatenate([x, -x]))
    below = np.array([bisect.bisect_right(steps, v) - 1 for v in x])
    above = np.minimum(below + (steps[below] != x), len(steps) - 1)
    middle = (steps[below] + steps[above]) / 2
    near = np.where((x > middle) | ((x == middle) & (above % 2 == 0)), above, below)
    choices = [(near, near), (below, below), (above, below), (below, above)]
    expected = np.stack([np.concatenate([steps[up], -steps[down]]) for up, down in choices[: len(modes)]])
    assert got.tobytes() == expected.tobytes()


def test_nan_and_overflow_in_small_floats(backend):
    functions = [T.float4_e2m1fn, *(lambda v, d=d: T.cast(v, d, sat=False) for d in ("float8_e4m3fn", "float8_e5m2"))]
    got = mapped(functions, "float32", np.float32([np.nan, -np.nan, 464, -465, 61440]))
    nan = np.nan
    np.testing.assert_array_equal(got, [[6, 6, 6, -6, 6], [nan, nan, 448, nan, nan], [nan, nan, 448, -448, np.inf]])


def test_scales_round_up(backend):
    x = np.float32([0, 2.0**-127, 1.5 * 2.0**-127, 1, 1.0000001, -3, 2.0**127, 3e38, np.inf, np.nan])
    got = mapped([T.float8_e8m0fnu, lambda v: T.cast(v, "float8_e8m0fnu", "rz")], "float8_e8m0fnu", x)
    expected = [[0, 0, 1, 127, 128, 129, 254, 254, 254, 255], [0, 0, 0, 127, 127, 128, 254, 254, 254, 255]]
    assert got.view(np.uint8).tolist() == expected
    every = np.arange(256, dtype=np.uint8).view("float8_e8m0fnu")
    np.testing.assert_array_equal(mapped([lambda v: v], "float32", every)[0], every.astype(np.float32))


def test_what_is_only_for_storage_is_computed_wider():
    def meet(a, b):
        return (T.cast(1, a) * T.cast(1, b)).dtype

    assert meet("int4", "uint4") == meet("int4", "uint8") == "int32"
    assert meet("float4_e2m1fn", "float4_e2m1fn") == meet("float8_e8m0fnu", "float16") == "float32"
    assert meet("float4_e2m1fn", "bfloat16") == meet("int4", "bfloat16") == "bfloat16"
    assert (int(T.int4(9)), int(T.uint4(-1)), float(T.float4_e2m1fn(5)), float(T.float8_e8m0fnu(3))) == (-7, 15, 4, 4)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: T.ieee_add(1.0, 2.0, "up"), "Invalid rounding mode 'up'"),
        (lambda: T.ieee_frsqrt(T.float64(2)), "use T.rsqrt"),
        (lambda: T.cast(1.0, "float16", round="rs", rbits=1), "no stochastic rounding"),
        (lambda: T.cast(1.0, "float8_e8m0fnu", round="rn"), "rounds the magnitude"),
        (lambda: T.infinity("float4_e2m1fn"), "has no infinity"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(CompileError, match=message):
        mistake()


def test_rounding_modes_beside_inline_ptx(backend):
    if backend == "interpret":
        pytest.skip("the interpreter runs no PTX")
    steps = [lambda v: T.ieee_frcp(v, "rd"), lambda v: T.asm("rcp.rp.f32 %0, %1;", v, results="float32")]
    below, above = mapped(steps, "float32", np.float32([3]))
    assert below < np.float64(1 / 3) < above == np.nextafter(below, np.float32(1))
