"""Integer operators, casts and division mean the same in the folder, in generated code and in NumPy."""

import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, ints, rng, run

import pytile
import pytile.language as T
from pytile import ir
from pytile.core import dtypes

# Each is written for Python's unbounded integers; wrapping comes afterwards.
INTEGER_OPERATORS = {
    "add": (operator.add, operator.add),
    "sub": (operator.sub, operator.sub),
    "mul": (operator.mul, operator.mul),
    "floordiv": (operator.floordiv, lambda a, b: a // b if b else 0),
    "mod": (operator.mod, lambda a, b: a % b if b else 0),
    "truncdiv": (T.truncdiv, lambda a, b: abs(a) // abs(b) * (-1) ** ((a < 0) != (b < 0)) if b else 0),
    "truncmod": (T.truncmod, lambda a, b: abs(a) % abs(b) * (-1) ** (a < 0) if b else 0),
    "ceildiv": (T.ceildiv, lambda a, b: -(-a // b) if b else 0),
    "shl": (operator.lshift, lambda a, b: a << b if 0 <= b < 64 else 0),
    "shr": (operator.rshift, lambda a, b: a >> (b if 0 <= b < 64 else 64)),
    "bitxor": (operator.xor, operator.xor),
    "min": (T.min, min),
    "lt": (operator.lt, operator.lt),
}


def wrapped(name, a, b, dtype):
    exact = np.frompyfunc(INTEGER_OPERATORS[name][1], 2, 1)(a.astype(object), b.astype(object))
    return (exact % 2**64).astype("uint64").astype(dtype)


def operands(dtype):
    """Every 8-bit value; for a wider type, those around zero and around both ends."""
    limits = np.iinfo(dtype)
    if limits.bits == 8:
        return np.arange(limits.min, limits.max + 1).astype(dtype)
    near = [centre + step for centre in (limits.min, 0, 32, 64, limits.max) for step in range(-3, 4)]
    return np.array(sorted({value for value in near if limits.min <= value <= limits.max}), dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integer_operators_at_run_time(backend, dtype):
    values = operands(dtype)
    n = len(values)

    @T.prim_func
    def main(x: T.Tensor((n,), dtype), y: T.Tensor((len(INTEGER_OPERATORS), n, n), dtype)):
        with T.Kernel(n, threads=32) as i:
            for j in T.Parallel(n):
                for number, (function, _) in enumerate(INTEGER_OPERATORS.values()):
                    y[number, i, j] = function(x[i], x[j])

    for name, got in zip(INTEGER_OPERATORS, pytile.compile(main, out_idx=1)(values)):
        assert_array_equal(got, wrapped(name, values[:, None], values, dtype), name)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "truncdiv", "truncmod", "shl", "shr", "min"])
def test_integer_operators_when_folded(name, dtype):
    values = operands(dtype)
    values = values[::5] if name in ("shl", "shr") and len(values) == 256 else values
    constants = [ir.const(int(value), getattr(dtypes, dtype)) for value in values]
    folded = [[ir.op(name, a, b).value for b in constants] for a in constants]
    assert_array_equal(np.array(folded, dtype), wrapped(name, values[:, None], values, dtype))


# What the simplifier meets: indices of known range, with constants on either side of zero.
INDEX_FORMULAS = [
    lambda i: (i - 100) // 7,
    lambda i: (i - 100) % -6,
    lambda i: (i * 6 + 3) % 4 + i % 12 % 8,
    lambda i: (200 - i) // 4 // -3,
    lambda i: i // 8 * 8 + i % 8 - (i * 4 + 2) // 8,
    lambda i: i * 2**24 // 2**24,
    lambda i: (i * 2**24 + 5) % 3,
    lambda i: (i + 2147483600 < i) * 1,
    lambda i: (i * 2**24 + 2**30) % 7 + (i << 25 >> 26),
    lambda i: (i - 128 >> 2) + (i - 128 & 7),
]


@pytest.mark.parametrize("cast, model", [(lambda i: i, object), (T.int32, "int32")], ids=["exact", "wrapping"])
def test_index_arithmetic_is_simplified_without_changing_it(backend, cast, model):
    @T.prim_func
    def main(y: T.Tensor((len(INDEX_FORMULAS), 256), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(256):
                for number, formula in enumerate(INDEX_FORMULAS):
                    y[number, i] = formula(cast(i))

    want = [formula(np.arange(256).astype(model)) for formula in INDEX_FORMULAS]
    assert_array_equal(pytile.compile(main, out_idx=0)(), want)


NARROW_FLOATS = ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16"]


def patterns(dtype):
    size = np.dtype(dtype).itemsize
    return np.arange(256**size).astype(f"uint{8 * size}").view(dtype)


def converted(x, targets):
    """x as each of the dtypes."""
    source = str(x.dtype)

    @pytile.kernel
    def convert(x):
        results = [T.empty(x.shape, target) for target in targets]
        with T.Kernel(T.ceildiv(len(x), 4096)) as bx:
            held = T.alloc_fragment((4096,), source)
            T.copy(x[bx * 4096], held)
            for y in results:
                T.copy(held, y[bx * 4096])
        return results

    return convert(x)


def assert_same_floats(got, want, message=""):
    """Bit for bit, but that any NaN is as good as another."""
    with np.errstate(invalid="ignore"):
        got, want = (np.where(np.isnan(x), np.nan, x.astype("float64")).view("uint64") for x in (got, want))
    assert_array_equal(got, want, message)


def rounded(x, dtype):
    """As NumPy converts, but that 8-bit floats saturate."""
    largest = float(ml_dtypes.finfo(dtype).max) if "float8" in dtype else np.inf
    return np.clip(x, -largest, largest).astype(dtype)


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    exact = [0 if value != value else int(max(min(value, limits.max), limits.min)) for value in x.tolist()]
    return np.array(exact, dtype)


@pytest.mark.parametrize("source", [*NARROW_FLOATS, "int8", "uint16", "int16"])
def test_every_narrow_pattern_to_every_kind_of_dtype(backend, source):
    x, targets = patterns(source), [*NARROW_FLOATS, "float32", "float64", "int8", "uint16", "int32", "uint64", "bool"]
    with np.errstate(invalid="ignore", over="ignore"):
        exact = x.astype("float32")
        for target, got in zip(targets, converted(x, targets)):
            if "float" in target:
                assert_same_floats(got, x if source == target else rounded(exact, target), target)
            elif "float" in source and target != "bool":
                assert_array_equal(got, saturated(exact, target), target)
            else:
                assert_array_equal(got, (exact if "float" in source else x).astype(target), target)


@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("target", NARROW_FLOATS)
def test_floats_round_once_on_both_sides_of_every_tie(backend, source, target):
    check_every_tie(source, target)


@pytest.mark.parametrize("target", NARROW_FLOATS[:2])
def test_8_bit_floats_round_alike_with_and_without_their_instruction(cxx, monkeypatch, target):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")
    check_every_tie("float32", target)

    @T.prim_func
    def main(x: T.Tensor((1,), "float64"), y: T.Tensor((1,), target)):
        with T.Kernel(1, threads=1):
            y[0] = x[0]

    assert "satfinite" in pytile.compile(main, arch="sm_89").get_ptx()
    assert "satfinite" not in pytile.compile(main, arch="sm_80").get_ptx()


def test_8_bit_constants_and_arguments_saturate_and_infinity_can_be_named(backend):
    @T.prim_func
    def main(given: T.float8_e5m2, y: T.Tensor((5,), "float8_e5m2")):
        with T.Kernel(1, threads=1):
            y[0], y[1], y[2] = given, -1e9, np.inf
            y[3], y[4] = T.infinity(y.dtype), -T.infinity(y.dtype)

    got = run(main, 1e6, np.zeros(5, "float8_e5m2"))
    assert got.astype("float32").tolist() == [57344, -57344, 57344, np.inf, -np.inf]


def check_every_tie(source, target):
    codes = patterns(target)[: len(patterns(target)) // 2]
    with np.errstate(invalid="ignore"):
        count = np.isfinite(codes).sum()
    # The code after the largest finite one is what overflow gives, but 8-bit floats saturate.
    low, high, grid = codes[:count], codes[1 : count + 1].copy(), codes[:count].astype("float64")
    if "float8" in target:
        high[-1] = low[-1]
    ties = (grid + np.diff(grid, append=2 * grid[-1] - grid[-2]) / 2).astype(source)
    x = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), np.array([np.inf], source)])
    want = np.concatenate([low, np.where(np.arange(count) % 2, high, low), high, high[-1:]])
    (got,) = converted(np.concatenate([x, -x]), [target])
    assert_same_floats(got, np.concatenate([want, -want]))


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
def test_long_integers_round_once(backend, source):
    targets, top = ["bfloat16", "float32", "float64"], np.iinfo(source).max
    digits = [ml_dtypes.finfo(target).nmant + 1 for target in targets]
    ties = [2**e + odd * 2 ** (e - d) for d in digits for e in range(d, top.bit_length()) for odd in (1, 3)]
    values = [top, *(tie + step for tie in ties for step in (-1, 0, 1))]
    values += [-value for value in values if source[0] != "u"]
    for d, got in zip(digits, converted(np.array(values, source), targets)):
        units = [2 ** max(value.bit_length() - d, 0) for value in values]
        want = [float(round(Fraction(value, unit)) * unit) for value, unit in zip(values, units)]
        assert_array_equal(got.astype("float64"), want)


@pytest.mark.parametrize("source", ["int32", "uint64"])
def test_integers_reach_the_short_ranges_without_float64(backend, source):
    x = np.array([0, 17, 464, 465, 2049, 2051, 61439, 61440, 65519, 65520, 2**24 + 1, 2**31 - 1], source)
    with np.errstate(over="ignore"):
        for target, got in zip(NARROW_FLOATS, converted(x, NARROW_FLOATS)):
            assert_same_floats(got, rounded(x.astype("float64"), target), target)

    @T.prim_func
    def main(x: T.Tensor((1,), source), y: T.Tensor((1,), "float16")):
        with T.Kernel(1, threads=1):
            y[0] = x[0]

    assert ".f64" not in pytile.compile(main, arch="sm_80").get_ptx()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_arithmetic_in_16_bits_rounds_after_each_operation(backend, dtype):
    formulas = [operator.add, operator.sub, operator.mul, lambda a, b: a * b - a]

    @pytile.kernel
    def compute(a, b):
        y = T.empty((len(formulas), len(a)), dtype)
        with T.Kernel(T.ceildiv(len(a), 4096)) as bx:
            for i in T.Parallel(4096):
                for number, formula in enumerate(formulas):
                    y[number, bx * 4096 + i] = formula(a[bx * 4096 + i], b[bx * 4096 + i])
        return y

    special = np.array([0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan], dtype)
    a = np.concatenate([patterns(dtype), special.repeat(7)])
    b = np.concatenate([rng().permutation(patterns(dtype)), np.tile(special, 7)])
    with np.errstate(all="ignore"):
        assert_same_floats(compute(a, b), np.array([formula(a, b) for formula in formulas]))


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_floats_truncate_and_saturate(backend, source):
    edges = np.array([0, 0.5, 1, *(2.0**n for n in (7, 8, 15, 16, 31, 32, 63, 64)), np.inf, np.nan], source)
    x = np.concatenate([np.nextafter(edges, 0), edges, np.nextafter(edges, np.inf)])
    x, targets = np.concatenate([x, -x]), [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
    for target, got in zip(targets, converted(x, targets)):
        assert_array_equal(got, saturated(x, target), target)


def test_constants_are_cast_as_values_are(backend):
    values, targets = [1 + 2**-11 + 2**-40, 65520.0, -1e30, 2.9, float("inf")], ["float16", "float8_e5m2", "int16"]

    @T.prim_func
    def main(x: T.Tensor((len(values),), "float64"), y: T.Tensor((2, len(targets), len(values)), "float64")):
        with T.Kernel(1, threads=1):
            for i, target in enumerate(targets):
                for j, value in enumerate(values):
                    y[0, i, j], y[1, i, j] = T.cast(T.float64(value), target), T.cast(x[j], target)

    folded, computed = run(main, np.array(values), np.zeros((2, len(targets), len(values))))
    assert_array_equal(folded, computed)
    assert folded[0, 0] == 1 + 2**-10


def floats_between(low, high, *shape):
    """Random signs and mantissas, with biased exponents from `low` up to `high`."""
    bits = rng().integers(0, 2**32, shape, "uint32") & 0x807FFFFF
    return (bits | ints(*shape, dtype="uint32", low=low, high=high) << 23).view("float32")


def test_division_by_a_shared_divisor_is_correctly_rounded(backend):
    rows = T.dynamic("rows")

    @T.prim_func
    def main(x: T.Tensor((rows, 256), "float32"), d: T.Tensor((rows,), "float32"), y: T.Tensor((rows, 256), "float32")):
        with T.Kernel(T.ceildiv(rows, 64), threads=32) as bx:
            for i, j in T.Parallel(64, 256):
                y[bx * 64 + i, j] = x[bx * 64 + i, j] / d[bx * 64 + i]

    kernel = pytile.compile(main)
    assert "pt::divide_all<4>" in kernel.get_kernel_source()
    mantissas = [0, 1, 0x400000, 0x7FFFFE, 0x7FFFFF]
    exponents = [0, 1, 2, 6, 7, 8, 26, 27, 28, 126, 127, 226, 227, 228, 253, 254, 255]
    edges = np.array([s << 31 | e << 23 | m for s in (0, 1) for e in exponents for m in mantissas], "uint32")
    edges, moderate = edges.view("float32"), floats_between(100, 154, 4096)
    # The hardest quotients lie next to a tie between two floats.
    ties = floats_between(127, 128, 4096, 256).astype("float64")
    cases = [
        (floats_between(100, 154, 4096, 256), moderate),
        (((ties + np.copysign(2.0**-24, ties)) * moderate[:, None]).astype("float32"), moderate),
        (floats_between(0, 256, 1024, 256), floats_between(0, 256, 1024)),
        (floats_between(100, 154, len(edges), 256), edges),
        (np.resize(np.repeat(np.resize(edges, 192), 4), (3 * len(edges), 256)), np.repeat(edges, 3)),
    ]
    for x, d in cases:
        with np.errstate(all="ignore"):
            assert_same_floats(call(kernel, x, d, np.zeros_like(x)), x / d[:, None])


@pytest.mark.gpu
def test_the_reciprocal_of_a_shared_divisor_is_correctly_rounded_for_every_mantissa():
    hardest = 2 - 2.0**-23  # also as a constant, which ptxas may fold in a way of its own

    @T.prim_func
    def main(x: T.Tensor((2**23,), "float32"), y: T.Tensor((2**23,), "float32"), z: T.Tensor((1,), "float32")):
        with T.Kernel(2**13, threads=256) as bx:
            for i in T.Parallel(1024):
                y[bx * 1024 + i] = T.call_pure_extern("float32", "pt::moderate_reciprocal", x[bx * 1024 + i])
            if bx == 0:
                z[0] = T.call_pure_extern("float32", "pt::moderate_reciprocal", T.float32(hardest))

    kernel = pytile.compile(main)
    for sign, exponent in [(0, 127), (1, 128), (0, 27), (1, 226)]:
        x = (np.arange(2**23, dtype="uint32") | np.uint32(sign << 31 | exponent << 23)).view("float32")
        y, z = np.zeros_like(x), np.zeros(1, "float32")
        kernel(x, y, z)
        assert_array_equal(y, 1 / x)
        assert z[0] == 1 / np.float32(hardest)


@pytest.mark.parametrize("length, shared", [(1215, 8), (159, 4)])
def test_a_ragged_row_in_registers_shares_its_divisor(backend, length, shared):
    @T.prim_func
    def main(x: T.Tensor((2, length), "float32"), d: T.float32, y: T.Tensor((2, length), "float32")):
        with T.Kernel(2, threads=32) as bx:
            tile = T.alloc_fragment((length,), "float32")
            T.copy(x[bx, :], tile)
            for j in T.Parallel(length):
                twice = tile[j] + tile[j]
                tile[j] = twice / d
            T.copy(tile, y[bx, :])

    kernel, x = pytile.compile(main), floats_between(100, 154, 2, length)
    assert f"pt::divide_all<{shared}>" in kernel.get_kernel_source()
    assert_same_floats(call(kernel, x, 3.0, np.zeros_like(x)), (x + x) / np.float32(3))


def test_constants_that_differ_only_in_sign_stay_apart(backend):
    @T.prim_func
    def main(y: T.Tensor((2, 2), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                y[0, i] = T.copysign(1.0, T.if_then_else(i == 0, T.float32(np.nan), T.float32(-np.nan)))
                y[1, i] = T.copysign(1.0, T.if_then_else(i == 0, T.float32(0.0), T.float32(-0.0)))

    assert_array_equal(run(main, np.zeros((2, 2), "float32")), [[1, -1], [1, -1]])
