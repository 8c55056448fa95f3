"""Compare a kernel's results with a reference, and say where they differ."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytile import dtypes
from pytile.runtime import arrays

__all__ = ["assert_close"]

# rtol and atol, by the format's name. Each allows for a few roundings.
_TOLERANCES = {
    "float8_e5m2": (0.25, 2**-15),
    "float8_e4m3fn": (0.125, 2**-9),
    "bfloat16": (1.6e-2, 1e-5),
    "float16": (1e-3, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_CHUNK = 1 << 24  # elements compared at once, which bounds the temporaries
_SHOWN = 5  # elements, and runs of indices

_NDArray = np.ndarray[Any, Any]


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
    dtypes, and are 0 for integers. `max_mismatched_ratio` is the share of elements that may differ all the same.
    """
    __tracebackhide__ = True  # pytest then ends its traceback at the caller
    for name, value in ("rtol", rtol), ("atol", atol), ("max_mismatched_ratio", max_mismatched_ratio):
        if value is not None and not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value!r}")
    for label, got, want in _pairs(actual, expected, msg):
        _require_close(got, want, rtol, atol, equal_nan, max_mismatched_ratio, check_dtype, label)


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


def _require_close(
    actual: Any,
    expected: Any,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool = True,
    allowed_share: float = 0.0,
    check_dtype: bool = False,
    label: str = "",
) -> int:
    """The number of elements that differ, if the allowance covers them."""
    __tracebackhide__ = True

    def failure(text: str) -> AssertionError:
        return AssertionError(f"{label}: {text}" if label else text)

    is_plain, is_number = isinstance(expected, (int, float)), isinstance(expected, (int, float, np.generic))
    if not (_on_gpu(actual) and _on_gpu(expected) and actual.device == expected.device):
        actual, expected = _on_host(actual, "actual"), _on_host(expected, "expected")
    kinds = [str(each.dtype).removeprefix("torch.") for each in ((actual,) if is_plain else (actual, expected))]
    if check_dtype and kinds[0] != kinds[-1]:
        raise failure(f"actual has dtype {kinds[0]}, but expected has {kinds[1]}")
    if is_number:
        expected = np.broadcast_to(expected, actual.shape)
    if tuple(actual.shape) != tuple(expected.shape):
        raise failure(f"actual has shape {tuple(actual.shape)}, but expected has {tuple(expected.shape)}")
    usual = next((pair for kind, pair in _TOLERANCES.items() if kind in kinds), (0.0, 0.0))
    rtol, atol = usual[0] if rtol is None else rtol, usual[1] if atol is None else atol
    wrong = _mismatches(actual, expected, rtol, atol, equal_nan)
    count = int(wrong.sum())
    if count <= allowed_share * len(wrong):
        return count
    allowance = f", and at most {allowed_share:.3%} may" if allowed_share else ""
    summary = f"{count} of {len(wrong)} elements ({count / len(wrong):.3%}) differ{allowance}, at {rtol=:g}, {atol=:g}"
    actual, expected, wrong = (_on_host(each, "actual") for each in (actual, expected, wrong))
    raise failure("\n  ".join([summary, *_places(actual, expected, wrong.reshape(actual.shape))]))


def _on_gpu(value: Any) -> bool:
    """Whether torch can compare it where it is, which saves a copy to the host that takes far longer."""
    return arrays.TORCH.owns(value) and value.is_cuda and value.is_floating_point()


def _on_host(value: Any, name: str) -> _NDArray:
    if arrays.TORCH.owns(value):
        value = value.detach().resolve_neg().cpu()
    if isinstance(value, np.ndarray) or arrays.library_of(value) is None:
        host = np.asarray(value)
        if host.dtype.kind not in "biuf" and dtypes.lookup(host.dtype) is None:
            raise TypeError(f"`{name}` must hold real numbers, but is a {type(value).__name__} of {host.dtype}")
        return host
    array = arrays.describe(value, name)
    return array.library.read(array)


def _mismatches(actual: Any, expected: Any, rtol: float, atol: float, equal_nan: bool) -> Any:
    """A flat mask, from two NumPy arrays or two torch tensors."""
    module = np if isinstance(actual, np.ndarray) else arrays.TORCH.module
    actual, expected, masks = actual.reshape(-1), expected.reshape(-1), []
    for start in range(0, max(len(actual), 1), _CHUNK):
        got, want = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
        if module is not np:
            got, want = got.detach().double(), want.detach().double()
        elif got.dtype.kind in "biu" and want.dtype.kind in "biu":
            masks.append(_integer_distance(got, want) > atol + rtol * abs(want.astype(float)))
            continue
        else:
            got, want = got.astype(float), want.astype(float)
        with np.errstate(all="ignore"):
            masks.append(~module.isclose(got, want, rtol=rtol, atol=atol, equal_nan=equal_nan))
    return module.concatenate(masks)


def _integer_distance(got: _NDArray, want: _NDArray) -> _NDArray:
    """Above 2^53, float64 cannot tell neighbours apart."""
    rough = abs(got.astype(float) - want.astype(float))
    return np.where(rough < 2**62, abs(got.astype(np.int64) - want.astype(np.int64)), rough)


def _places(actual: _NDArray, expected: _NDArray, wrong: _NDArray) -> list[str]:
    """Where the wrong elements lie, what they have in common, and the first and the worst of them."""
    lines = []
    for axis in range(wrong.ndim):
        indices = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        lines.append(f"axis {axis}: {_pattern(indices, wrong.shape[axis])}")
    got, want = actual[wrong].astype(float), expected[wrong].astype(float)
    if len(got) > 1 and (np.isnan(got).all() or (got == got[0]).all()):
        lines.append(f"actual is {actual[wrong][0]!s} at every one")
    with np.errstate(all="ignore"):
        worst = int(np.argmax(abs(got - want)))  # a NaN counts as the greatest
    offsets = np.flatnonzero(wrong)
    for at in sorted({*range(min(_SHOWN, len(got))), worst}):
        index = tuple(int(each) for each in np.unravel_index(offsets[at], wrong.shape))
        note = " (the worst)" if at == worst and len(got) > 1 else ""
        lines.append(f"{list(index)}: {actual[index]!s}, expected {expected[index]!s}{note}")
    return lines


def _pattern(indices: _NDArray, extent: int) -> str:
    """Sorted indices as slices. A fault in a tile repeats with the tile, so a period is named."""
    if len(indices) == extent:
        return f"all {extent}"
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    texts = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else str(run[0]) for run in runs[:_SHOWN]]
    periods = set(np.diff([run[0] for run in runs]).tolist())
    if len(runs) > 2 and len(periods) == 1 and len({len(run) for run in runs}) == 1:
        return f"{texts[0]}, and again every {periods.pop()} up to {indices[-1]}, of {extent}"
    more = f", ... {indices[-1]} ({len(indices)} indices)" if len(runs) > _SHOWN else ""
    return f"{', '.join(texts)}{more} of {extent}"


def __dir__() -> list[str]:
    return __all__
