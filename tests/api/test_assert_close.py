"""pytile.testing.assert_close: its verdicts, and what it says of a difference."""

import numpy as np
import pytest
from support import normal

from pytile.testing import assert_close


def complaint(*args, **options):
    with pytest.raises(AssertionError) as caught:
        assert_close(*args, **options)
    return str(caught.value)


def test_it_names_the_region_the_first_elements_and_the_worst():
    want = np.arange(64 * 100, dtype="float32").reshape(64, 100)
    got = want.copy()
    got[32:, 96:] = 0
    assert complaint(got, want, msg="c").splitlines() == [
        "c: 128 of 6400 elements (2.000%) differ, at rtol=1.3e-06, atol=1e-05",
        "  axis 0: 32:64 of 64",
        "  axis 1: 96:100 of 100",
        "  actual is 0.0 at every one",
        "  [32, 96]: 0.0, expected 3296.0",
        "  [32, 97]: 0.0, expected 3297.0",
        "  [32, 98]: 0.0, expected 3298.0",
        "  [32, 99]: 0.0, expected 3299.0",
        "  [33, 96]: 0.0, expected 3396.0",
        "  [63, 99]: 0.0, expected 6399.0 (the worst)",
    ]


@pytest.mark.parametrize(
    "wrong, said",
    [
        (np.s_[31::32], "31, and again every 32 up to 127, of 128"),
        ([0, 1, 48, 49, 96, 97], "0:2, and again every 48 up to 97, of 128"),
        ([1, 3, 4, 9], "1, 3:5, 9 of 128"),
        ([1, 3, 7, 9, 20, 22, 90], "1, 3, 7, 9, 20, ... 90 (7 indices) of 128"),
        (np.s_[:], "all 128"),
    ],
)
def test_it_finds_the_pattern_on_an_axis(wrong, said):
    got = np.zeros(128, "int32")
    got[wrong] = 1
    assert f"axis 0: {said}\n" in complaint(got, 0)


@pytest.mark.parametrize(
    "dtype, within, beyond",
    [("float8_e4m3fn", 1.1, 1.3), ("bfloat16", 1.01, 1.03), ("float16", 1.0005, 1.002), ("float32", 1 + 5e-6, 1.0001)],
)
def test_default_tolerances_suit_the_coarser_dtype(dtype, within, beyond):
    one = np.ones(3, dtype)
    assert_close(one, np.full(3, within))
    assert_close(np.full(3, within), one)
    assert "3 of 3" in complaint(one, np.full(3, beyond))


def test_integers_are_exact_at_any_size():
    big = np.array([2**63 - 1, -(2**63)])
    assert_close(big, big.copy())
    assert "1 of 2" in complaint(big, big - [1, 0])
    assert "2 of 2" in complaint(big, big[::-1], atol=5)
    assert "1 of 1" in complaint(np.array([2**64 - 1], "uint64"), np.array([-1]))
    assert_close(np.array([3], "uint8"), np.array([4], "uint8"), atol=1)
    assert "True, expected False" in complaint([True, False], [False, False])


def test_nan_and_infinity():
    odd = np.array([np.nan, np.inf, -np.inf, 1])
    assert_close(odd, odd.copy())
    assert "1 of 4" in complaint(odd, odd, equal_nan=False)
    assert "4 of 4" in complaint(odd, odd[::-1], rtol=1e9, atol=1e9)
    assert "actual is nan at every one" in complaint(np.full(4, np.nan), 1.0)


def test_shapes_never_broadcast_and_dtypes_are_checked_on_request():
    assert "shape (4, 1), but expected has (4,)" in complaint(np.ones((4, 1)), np.ones(4))
    assert "float32, but expected has float64" in complaint(np.ones(2, "float32"), np.ones(2), check_dtype=True)
    assert_close(np.ones((0, 3)), np.ones((0, 3)))
    assert "[]: 1.0, expected 2.0" in complaint(np.float32(1), 2.0)


def test_an_allowance_of_mismatches():
    got = np.zeros(200)
    got[:2] = 1
    assert_close(got, 0, max_mismatched_ratio=0.01)
    assert "at most 0.500% may" in complaint(got, 0, max_mismatched_ratio=0.005)


def test_containers_are_compared_item_by_item():
    a, b = normal(3), normal(2, 2)
    assert_close((a, {"x": b}), [a, {"x": b}])
    assert complaint((a, {"x": b}), (a, {"x": b + 1})).startswith("[1] ['x']: 4 of 4")
    assert "items [0], but expected has [0, 1]" in complaint([a], [a, a])


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(TypeError, match="`actual` must hold real numbers, but is a NoneType"):
        assert_close(None, None)
    with pytest.raises(ValueError, match="atol must be 0 or more"):
        assert_close(1, 1, atol=float("nan"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e5m2", "int64"])
def test_torch_tensors_against_each_other_and_numpy(request, device, dtype):
    torch = request.getfixturevalue("cuda_torch" if device == "cuda" else "torch")
    want = np.arange(6.0).reshape(2, 3)
    got = torch.tensor(want.T.copy(), device=device, requires_grad=True).to(getattr(torch, dtype)).T
    assert_close(got, want)
    assert_close(got, got.clone())
    want[1, 2] = 50
    for other in want, torch.tensor(want, device=device):
        assert "axis 0: 1 of 2\n  axis 1: 2 of 3\n  [1, 2]: 5" in complaint(got, other)


def test_a_numpy_scalar_is_one_number():
    x = np.full(5, 2, "float32")
    assert_close(x, x.mean(), check_dtype=True)
    with pytest.raises(AssertionError, match="5 of 5 elements"):
        assert_close(x, x.sum())


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_the_default_atol_shrinks_with_small_values(dtype):
    small = np.full(9, 4e-6 if dtype == "float16" else 4e-8).astype(dtype)
    assert "9 of 9" in complaint(np.zeros(9, dtype), small)
    assert_close(np.zeros(9, dtype), small, atol=1e-5)
    assert_close(small, 0)


def test_no_allowance_excuses_a_nan():
    got = np.ones(200)
    got[7] = np.nan
    assert "but not by a NaN" in complaint(got, 1, max_mismatched_ratio=0.5)
