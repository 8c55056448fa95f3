"""A fusion's dtypes and values are NumPy's; and what they are where NumPy has none."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pytile
import pytile.language as T

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()
EXACT = [
    *((getattr(operator, name),) * 2 for name in "add sub mul truediv floordiv mod and_ xor lt ge eq ne".split()),
    (T.max, np.maximum),
    (lambda a, b: T.if_then_else(a != 1, a, b), lambda a, b: np.where(a != 1, a, b)),
]


def extremes(dtype):
    if np.dtype(dtype).kind not in "iu":
        return np.array([1, 0, -10, 2.5, 3], dtype)
    return np.array([n % 2**64 for n in (1, np.iinfo(dtype).max, np.iinfo(dtype).min, -1, 5)], "uint64").astype(dtype)


def agree(functions, *operands):
    """One fusion of all the functions that NumPy allows on these operands."""
    allowed, expected = [], []
    for ours, theirs in functions:
        try:
            with np.errstate(all="ignore"):
                expected.append(theirs(*operands))
            allowed.append(ours)
        except TypeError:
            pass
    for at, (got, want) in enumerate(zip(pytile.fuse(lambda *xs: [f(*xs) for f in allowed])(*operands), expected)):
        assert_array_equal(got, want, strict=True, err_msg=f"{allowed[at]} of {operands}")


@pytest.mark.parametrize("left", DTYPES)
def test_every_pair_of_dtypes(interpret, left):
    for right in DTYPES:
        agree(EXACT, extremes(left)[:, None], extremes(right))


@pytest.mark.parametrize("left, right", [("uint8", "int8"), ("int32", "uint32"), ("uint64", "int64"), ("bool", "bool")])
def test_unlike_integers_on_every_back_end(backend, left, right):
    agree(EXACT, extremes(left)[:, None], extremes(right))


@pytest.mark.parametrize("dtype", DTYPES)
def test_python_numbers_are_weak_and_numpy_scalars_are_not(interpret, dtype):
    for number in (True, 3, 0.1, np.int16(3), np.float32(0.1)):
        agree(EXACT, extremes(dtype), number)
    inside = [lambda x, f=f, n=n: f(n, x) for f in (operator.mul, operator.truediv) for n in (3, 0.1, np.float64(2))]
    agree(list(zip(inside, inside)), extremes(dtype))


def test_integers_become_the_floats_that_hold_them(interpret):
    functions = [(T.sqrt, np.sqrt), (T.floor, np.floor), (T.isnan, np.isnan), (abs, abs), (lambda x: x**x,) * 2]
    for dtype in DTYPES:
        agree(functions, np.array([1, 0, 4], dtype))
    for pair in itertools.combinations(["int8", "uint8", "int16", "int64", "float16"], 2):
        agree([(T.copysign, np.copysign)], *(np.array([3], dtype) for dtype in pair))


@pytest.mark.parametrize(
    "function, dtype, values, result, expected",
    [
        (lambda x: x + 1000, "int8", [-100], "int32", [900]),
        (lambda x: x * -1, "uint32", [2**32 - 1], "int64", [1 - 2**32]),
        (lambda x: x > -1, "uint64", [0, 2**63], "bool", [True, True]),
        (lambda x: x == 2**70, "int64", [0], "bool", [False]),
        (lambda x: x / 2**70, "int64", [2**60], "float64", [2**-10]),
        (lambda x: x**-1, "int32", [4], "float64", [0.25]),
        (lambda x: x / 100_000, "float16", [1000], "float32", [0.01]),
        (lambda x: T.if_then_else(x > 0, x, -1e9), "float16", [-1], "float32", [-1e9]),
        (lambda x: x * 1e-8, "float16", [4096], "float16", [4.096e-5]),
        (lambda x: x * 1e300, "float32", [2], "float64", [2e300]),
        (lambda x: (x > 0) - (x < 0), "float32", [-2, 0, 2], "int32", [-1, 0, 1]),
        (lambda x: x * T.if_then_else(x > 1, 0.1, 0.3), "float64", [1, 2], "float64", [0.3, 0.2]),
        (lambda x: x * T.Select(x > 1, 0.5, T.Select(x > 0, 1, 2)), "float16", [1, 4], "float16", [1, 2]),
        (lambda x: x + T.Select(x > 1, 1, 1000), "int8", [1, 4], "int32", [1001, 5]),
        (lambda x: T.if_then_else(condition=x, if_true=1, if_false=0), "float16", [0, 4], "int64", [0, 1]),
        (lambda x: x * 0.5 + x.astype("int8"), "bfloat16", [2], "bfloat16", [3]),
        (lambda x: x + x.astype("int16"), "bfloat16", [2], "float32", [4]),
        (lambda x: x + x.astype("float16"), "bfloat16", [2], "float32", [4]),
    ],
)
def test_where_numpy_has_no_answer(interpret, function, dtype, values, result, expected):
    got = pytile.fuse(function)(np.array(values, getattr(ml_dtypes, dtype, dtype)))
    assert got.dtype == result
    assert_allclose(got.astype("float64"), np.array(expected, got.dtype).astype("float64"), rtol=1e-15)


@pytest.mark.parametrize("shape", [(5,), (40, 72), (259, 67)])
def test_a_negative_power_of_an_integer_is_a_fault(backend, shape):
    fused, x = pytile.fuse(lambda x: 2 ** (x.T - 1) * (-1) ** -x.T), np.full(shape, 3, "int32")
    assert_array_equal(fused(x), np.full(shape[::-1], -4, "int32"), strict=True)  # whatever lies past the edge
    x.flat[-1] = 0
    with pytest.raises(pytile.KernelFault, match="make the base a float") as caught:
        fused(x)
    assert caught.value.loc.file == __file__
