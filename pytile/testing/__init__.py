"""Compare a kernel's results with a reference, and say where they differ."""

from __future__ import annotations

from typing import Any

from pytile.runtime import arrays
from pytile.testing import _tolerances
from pytile.testing._compare import Expected, dtype_name
from pytile.testing._nibbles import pack_nibbles, unpack_nibbles

__all__ = ["assert_close", "pack_nibbles", "unpack_nibbles"]


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    equal_nan: bool = True,
    max_mismatched_ratio: float = 0.0,
    check_dtype: bool = False,
    msg: str = "",
) -> None:
    """Raise an AssertionError that says where the arrays differ by more than `atol + rtol * abs(expected)`.

    They may come from different libraries and devices. Shapes must be equal, unless `expected` is one number.
    Lists, tuples and dicts of arrays are compared item by item. The default tolerances suit the coarser of the two
    dtypes, and are 0 for integers; `atol` shrinks with the expected values if all of them are under 1.
    `max_mismatched_ratio` is the share of elements that may differ all the same, though not by being NaN.
    """
    __tracebackhide__ = True  # pytest then ends its traceback at the caller
    asked = _tolerances.Asked.checked(rtol, atol, max_mismatched_ratio)
    for label, got, want in _pairs(actual, expected, msg):
        kind, reference = dtype_name(got, "actual"), Expected(want, label)
        if check_dtype and reference.dtype not in (None, kind):
            raise reference.failure(f"actual has dtype {kind}, but expected has {reference.dtype}")
        reference.require(got, _tolerances.for_rounding(asked, kind, reference), equal_nan)


def _pairs(actual: Any, expected: Any, label: str) -> list[tuple[str, Any, Any]]:
    """The arrays that two containers hold at the same places."""
    __tracebackhide__ = True
    if isinstance(actual, dict) and isinstance(expected, dict):
        keys, others = list(actual), list(expected)
    elif isinstance(actual, (list, tuple)) and isinstance(expected, (list, tuple)) and _holds_arrays(actual):
        keys, others = list(range(len(actual))), list(range(len(expected)))
    else:
        return [(label, actual, expected)]
    if set(keys) != set(others):
        raise AssertionError(f"{label and label + ': '}actual has the items {keys}, but expected has {others}")
    return [pair for key in keys for pair in _pairs(actual[key], expected[key], f"{label} [{key!r}]".lstrip())]


def _holds_arrays(items: Any) -> bool:
    return any(
        arrays.library_of(item) or isinstance(item, dict) or (isinstance(item, (list, tuple)) and _holds_arrays(item))
        for item in items
    )


def __dir__() -> list[str]:
    return __all__
