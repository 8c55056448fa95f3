"""Python's numbers and functions mean in a kernel what they mean in Python."""

import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pytile
import pytile.language as T


def each(formulas, x, dtype):
    """Each `formula(i, x[i])`, stored as `dtype`."""
    macros = [T.macro(formula) for formula in formulas]

    @T.prim_func
    def main(x: T.Tensor(x.shape, x.dtype), y: T.Tensor((len(macros), len(x)), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(len(x)):
                for row, macro in enumerate(macros):
                    y[row, i] = macro(i, x[i])

    return pytile.compile(main, out_idx=1)(x)


def in_python(formulas, x):
    return [[formula(i, value) for i, value in enumerate(x.tolist())] for formula in formulas]


def test_python_floats_keep_their_precision_until_they_meet_a_dtype(backend):
    def chosen(i, v):
        return v * (0.1 if v > 1 else 0.3 if v > 0.5 else 1e300)

    def joined(i, v):
        if v > 1:
            slope = 0.1
        else:
            slope = i / 7
        half = slope / 2
        return v * half

    def returned(i, v):
        if i % 2:
            return 0.1
        return 1 / 3

    def by_functions(i, v):
        return v * T.if_then_else(v > 1, 0.1, 3) * min(i / 3, 0.7) * T.max(i * 0.1, 0.2) * float(i)

    def stepped(i, v):
        return int(i * 0.7) + math.floor((i + 2**25) / 2) + round(i * 0.35) + (i * 0.1 > 0.3) + (i * 0.1) // 0.1

    formulas, x = [chosen, joined, returned, by_functions, stepped], np.arange(32) / 4
    assert_array_equal(each(formulas, x, "float64"), in_python(formulas, x))


def test_python_floats_add_no_float64_to_float32_code():
    @T.prim_func
    def main(x: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                if x[i] > 0:
                    slope = 0.1
                else:
                    slope = T.sqrt(i / 3)
                x[i] *= slope * 2 if i else 0.5

    assert ".f64" not in pytile.compile(main, arch="sm_80").get_ptx()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn"])
def test_a_narrow_float_does_not_round_the_integer_that_it_meets(backend, dtype):
    def by_a_constant(i, v):
        return v / 100_000

    def by_an_index(i, v):
        return v * (i * 100_001)

    def chosen(i, v):
        return v if i else 100_001

    def compared(i, v):
        return v * 128 == 257

    formulas, x = [by_a_constant, by_an_index, chosen, compared], np.array([1, 2, 3], dtype)
    assert_allclose(each(formulas, x, "float32"), in_python(formulas, x.astype("float32")), rtol=1e-6)


def test_max_and_min_keep_a_nan_only_where_it_is_first(backend):
    def first(i, v):
        return max(v, 0.0) + min(v, 1)

    def second(i, v):
        return max(0.0, v) + min(1, v, 2)

    formulas, x = [first, second], np.array([np.nan, -2, 3], "float32")
    assert_array_equal(each(formulas, x, "float32"), in_python(formulas, x))


@pytest.mark.parametrize("dtype", ["uint32", "uint64"])
def test_unsigned_and_signed_values_compare_by_value(backend, dtype):
    def formula_of(function):
        def forwards(i, v):
            return function(v, i - 2)

        def backwards(i, v):
            return function(-1, v)

        return forwards, backwards

    def extrema(i, v):
        return min(v, i - 2) + (max(i - 2, v) == v) + T.min(i - 2, v)

    comparisons = operator.lt, operator.le, operator.gt, operator.eq, operator.ne
    formulas = [extrema, *(formula for function in comparisons for formula in formula_of(function))]
    x = np.array([5, np.iinfo(dtype).max, 0, 0, 2], dtype)
    assert_array_equal(each(formulas, x, "int64"), in_python(formulas, x))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_integer_powers_are_fractions_for_negative_exponents(backend, dtype):
    def of_two(i, v):
        return 2**-v

    def scaled(i, v):
        slope = 4 ** (2 - i)
        return slope * 64 + 1

    def compared(i, v):
        return (2**v > 0) + (2**v if i % 2 else 3)

    def large(i, v):
        return 3 ** (i * 5)

    formulas, x = [of_two, scaled, compared, large], np.array([-3, -1, 0, 1, 2, 5], "int32")
    want = np.array([[np.dtype(dtype).type(value) for value in row] for row in in_python(formulas, x)])
    assert_allclose(each(formulas, x, dtype), want, rtol=1e-6 if dtype == "float32" else 0)


def test_floats_become_whole_python_ints(backend):
    def rounded(i, v):
        return round(v) + int(v)

    def by_math(i, v):
        return math.floor(v) + math.ceil(v) * 2 + math.trunc(v) * 4

    formulas, x = [rounded, by_math], np.array([3e9, -2.5, 0.5, 1.5, -7e15])
    assert_array_equal(each(formulas, x, "int64"), in_python(formulas, x))


def test_int_frees_an_element_from_its_width(backend):
    def doubled(i, v):
        return int(v) * 2

    assert_array_equal(each([doubled], np.array([200], "uint8"), "int32"), 400)


def test_a_dtype_equals_numpys():
    for other in (np.float32, np.dtype("float32"), "float32"):
        assert T.float32 == other and other == T.float32 and not T.float32 != other
        assert T.float16 != other and other != T.float16
    assert T.int64 == np.longlong and T.float64 in [float] and T.bool in [bool]
    assert T.float32 not in (np.floating, np.generic, float, None, 4)


def test_a_dtype_equals_torchs(torch, interpret):
    assert T.bfloat16 == torch.bfloat16 and torch.bfloat16 == T.bfloat16 and T.float16 != torch.bfloat16

    def kinds(i, v):
        return (v.dtype in {torch.float16, torch.bfloat16}) + 2 * (v.dtype in {np.float32: 0})

    assert [each([kinds], np.ones(1, dtype), "int32").item() for dtype in ("float16", "float32")] == [1, 2]
