"""Hold arrays of any library against an expected one, under a tolerance."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pytile.core import dtypes
from pytile.runtime import arrays
from pytile.testing import _report, _sizes
from pytile.testing._report import NDArray

_CHUNK = 1 << 24  # elements compared at once, which bounds the temporaries
_PEAK_SAMPLES = 1 << 20
_RARE = 0.01  # the share of elements that may be in the tail of the errors


class Tolerance(NamedTuple):
    """An element may be off by `atol + max(rtol * abs(expected), of_typical * the typical size there)`.

    Errors of rounding have a tail, and faults do not end with it: a few elements may be as far off as `tail` allows.
    A share of them, `excused`, may be off by any number.
    """

    rtol: float
    atol: float
    excused: float = 0.0
    of_typical: float = 0.0
    tail: Tolerance | None = None

    def __str__(self) -> str:
        size = " of their own or the typical size" if self.of_typical else ""
        return f"rtol={self.rtol:g}{size}, atol={self.atol:g}"


class _Suspects(NamedTuple):
    """Some elements: their flat positions, how far off they are, and how large they should be."""

    at: NDArray
    distance: NDArray
    size: NDArray

    def where(self, chosen: NDArray) -> _Suspects:
        return _Suspects(*(column[chosen] for column in self))


class Expected:
    """An array, or one number for every element. What is found out about it serves each comparison."""

    def __init__(self, values: Any, label: str = "") -> None:
        self.values, self.label = values, label
        self.dtype = None if isinstance(values, (int, float)) else dtype_name(values, "expected")

    @cached_property
    def host(self) -> NDArray:
        return on_host(self.values, "expected")

    @cached_property
    def typical(self) -> _sizes.TypicalSizes:
        return _sizes.TypicalSizes(self.host)

    @cached_property
    def peak(self) -> float:
        """The greatest magnitude; of a sample, if there are very many values."""
        flat = (self.values if on_gpu(self.values) else self.host).reshape(-1)
        return _sizes.peak(on_host(flat[:: len(flat) // _PEAK_SAMPLES | 1], "expected"))

    def failure(self, text: str) -> AssertionError:
        return AssertionError(f"{self.label}: {text}" if self.label else text)

    def require(self, actual: Any, tolerance: Tolerance, equal_nan: bool = True, ignored: NDArray | None = None) -> int:
        """Raise an AssertionError that says where `actual` differs. Gives the number of elements that were excused."""
        __tracebackhide__ = True
        expected = self.values
        if not (on_gpu(actual) and on_gpu(expected) and actual.device == expected.device):
            actual, expected = on_host(actual, "actual"), self.host
        if isinstance(self.values, (int, float, np.generic)):
            expected = np.broadcast_to(expected, actual.shape)
        if (shape := tuple(actual.shape)) != tuple(expected.shape):
            raise self.failure(f"actual has shape {shape}, but expected has {tuple(expected.shape)}")

        floor = tolerance.atol + (tolerance.of_typical and tolerance.of_typical * self.typical.least)
        size, suspects = int(np.prod(shape)), _suspects(actual, expected, tolerance, floor, equal_nan)
        if ignored is not None:
            suspects = suspects.where(~ignored.reshape(-1)[suspects.at])
        wrong = self._beyond(suspects, tolerance)
        if tolerance.tail and len(wrong.at) <= _RARE * size:
            wrong = self._beyond(wrong, tolerance.tail)
        count, is_nan = len(wrong.at), bool(np.isnan(wrong.distance).any())
        if count <= tolerance.excused * size and not is_nan:
            return count

        allowance = f", and at most {tolerance.excused:.3%} may" + ", but not by a NaN" * is_nan
        summary = f"{count} of {size} elements ({count / size:.3%}) differ{allowance * bool(tolerance.excused)}"
        mask = np.zeros(shape, bool)
        mask.flat[wrong.at] = True
        values = _report.values(on_host(actual, "actual"), np.broadcast_to(self.host, shape), mask)
        raise self.failure("\n  ".join([f"{summary}, at {tolerance}", *_report.places(mask), *values]))

    def difference(self, actual: Any, tolerance: Tolerance, ignored: NDArray | None = None) -> str:
        """What `require` would say, or ""."""
        try:
            self.require(actual, tolerance, ignored=ignored)
        except AssertionError as error:
            return str(error)
        return ""

    def _beyond(self, suspects: _Suspects, tolerance: Tolerance) -> _Suspects:
        with np.errstate(all="ignore"):
            reach = tolerance.rtol * suspects.size
            if tolerance.of_typical and len(suspects.at):
                reach = np.maximum(reach, tolerance.of_typical * self.typical[suspects.at % self.host.size])
            return suspects.where(~np.isfinite(suspects.distance) | (suspects.distance > tolerance.atol + reach))


def on_gpu(value: Any) -> bool:
    """Whether torch can compare it where it is, which saves a copy to the host that takes far longer."""
    return arrays.TORCH.owns(value) and value.is_cuda and value.is_floating_point()


def on_host(value: Any, name: str) -> NDArray:
    if arrays.TORCH.owns(value):
        value = value.detach().resolve_neg().cpu()
    if isinstance(value, np.ndarray) or arrays.library_of(value) is None:
        host = np.asarray(value)
        if host.dtype.kind not in "biuf" and dtypes.lookup(host.dtype) is None:
            raise TypeError(f"`{name}` must hold real numbers, but is a {type(value).__name__} of {host.dtype}")
        return host
    array = arrays.describe(value, name)
    return array.library.read(array)


def dtype_name(value: Any, name: str) -> str:
    if isinstance(value, np.ndarray) or arrays.library_of(value) is None:
        return str(on_host(value, name).dtype)
    return str(value.dtype if arrays.TORCH.owns(value) else arrays.describe(value, name).dtype).removeprefix("torch.")


def _suspects(actual: Any, expected: Any, tolerance: Tolerance, floor: float, equal_nan: bool) -> _Suspects:
    """The elements that neither their own size nor `floor` clears, of two NumPy arrays or two torch tensors."""
    actual, expected, found = actual.reshape(-1), expected.reshape(-1), []
    for start in range(0, max(len(actual), 1), _CHUNK):
        got, want = actual[start : start + _CHUNK], expected[start : start + _CHUNK]
        if isinstance(got, np.ndarray):
            at = _unequal(got, want, equal_nan)
            got, want = got[at], want[at]
        else:
            got, want = got.detach().double(), want.detach().double()
            is_clear = got.isclose(want, tolerance.rtol, tolerance.atol, equal_nan) | ((got - want).abs_() < floor)
            at = (~is_clear).nonzero()[:, 0]
            at, got, want = (each.cpu().numpy() for each in (at, got[at], want[at]))
        with np.errstate(all="ignore"):
            chunk = _Suspects(at + start, _distance(got, want), abs(want.astype(float)))
            is_close = np.isfinite(chunk.distance) & (chunk.distance <= tolerance.atol + tolerance.rtol * chunk.size)
            is_close |= chunk.distance < floor
            if equal_nan:
                is_close |= (got != got) & (want != want)
        found.append(chunk.where(~is_close))
    return _Suspects(*map(np.concatenate, zip(*found)))


def _unequal(got: NDArray, want: NDArray, equal_nan: bool) -> NDArray:
    """The positions that may differ. Bits compare far faster than narrow floats do."""
    if got.dtype != want.dtype or got.itemsize > 8 or not equal_nan:
        return np.arange(len(got))
    return np.flatnonzero(got.view(f"u{got.itemsize}") != want.view(f"u{got.itemsize}"))


def _distance(got: NDArray, want: NDArray) -> NDArray:
    """Above 2^53, float64 cannot tell neighbouring integers apart."""
    a, b = got.astype(float), want.astype(float)
    rough = np.where(a == b, 0, abs(a - b))  # equal infinities are no distance apart
    if got.dtype.kind in "biu" and want.dtype.kind in "biu":
        return np.where(rough < 2**62, abs(got.astype(np.int64) - want.astype(np.int64)), rough)
    return rough
