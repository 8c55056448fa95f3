"""The default tolerances: those for a few roundings, and those for a whole kernel against another way to its result."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes

from pytile.core import dtypes
from pytile.testing._compare import Expected, Tolerance


class _Format(NamedTuple):
    rtol: float  # for a few roundings
    atol: float  # the same, among values near 1
    kernel_rtol: float  # for another order of summing, other intermediate roundings, or approximate functions


_FORMATS = {  # the coarsest first
    "float8_e5m2": _Format(0.25, 2**-15, 0.25),
    "float8_e4m3fn": _Format(0.125, 2**-9, 0.125),
    "bfloat16": _Format(1.6e-2, 1e-5, 2e-2),
    "float16": _Format(1e-3, 1e-5, 1e-2),
    "tfloat32": _Format(1e-3, 1e-5, 1e-2),  # never stored: a kernel may round on its way, in no format that is known
    "float32": _Format(1.3e-6, 1e-5, 1e-3),
    "float64": _Format(1e-7, 1e-7, 1e-3),
}
_TAIL = 4  # times the tolerance: how far off the rare elements are that meet many coarse roundings of one sign


# TileLang excuses some elements whatever they are, so its programs state tolerances that no kernel could always meet.
# Importing `tilelang` lets the tail of the errors reach the default tolerances.
tail_reaches_default = False


class Asked(NamedTuple):
    """The caller's tolerances. None leaves the choice to the dtypes and the expected values."""

    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None

    @staticmethod
    def checked(rtol: float | None, atol: float | None, max_mismatched_ratio: float | None) -> Asked:
        asked = Asked(rtol, atol, max_mismatched_ratio)
        for name, value in asked._asdict().items():
            if value is not None and not (isinstance(value, numbers.Real) and float(value) >= 0):
                raise ValueError(f"{name} must be 0 or more, not {value!r}")
        return asked


def _coarsest(names: Collection[str | None]) -> str | None:
    return next((name for name in _FORMATS if name in names), None)


def _resolution(name: str) -> float:
    """What no result of a format can be finer than. Fast math flushes the subnormals of float32's range."""
    limits = ml_dtypes.finfo(dtypes.lookup(name).numpy)  # type: ignore[union-attr]
    return float(limits.smallest_subnormal if limits.nexp < 8 else limits.tiny)


def shrunk(atol: float, actual: str, expected: Expected) -> float:
    """An `atol` that is meant for values near 1, for these. Where 0 is expected there is no size to go by."""
    name = _coarsest({actual, expected.dtype})
    if name is None or not 0 < expected.peak < 1:
        return atol
    return min(atol, max(atol * expected.peak, _resolution(name)))


def for_rounding(asked: Asked, actual: str, expected: Expected) -> Tolerance:
    """For results that took the same steps."""
    name = _coarsest({actual, expected.dtype})
    rtol, atol = _FORMATS[name][:2] if name else (0.0, 0.0)
    return Tolerance(
        rtol if asked.rtol is None else asked.rtol,
        shrunk(atol, actual, expected) if asked.atol is None else asked.atol,
        asked.max_mismatched_ratio or 0.0,
    )


def for_kernel(asked: Asked, actual: str, expected: Expected, working: Collection[str]) -> Tolerance:
    """For the output of a kernel that rounds to the `working` formats on its way. A given ratio replaces the tail."""
    excused, has_tail = asked.max_mismatched_ratio or 0.0, asked.max_mismatched_ratio is None
    if actual not in _FORMATS:
        is_quantised = actual in ("int8", "uint8") and _coarsest(working)  # a near tie may go either way
        step = Tolerance(0, 1) if is_quantised and has_tail and asked.atol != 0 else None
        return Tolerance(asked.rtol or 0, asked.atol or 0, excused, tail=step)
    stored, coarsest = _coarsest({actual, expected.dtype}), _coarsest({actual, expected.dtype, *working})
    assert stored and coarsest
    rtol = _FORMATS[coarsest].kernel_rtol if asked.rtol is None else asked.rtol
    if asked.atol is None:
        usual = Tolerance(
            rtol, _resolution(stored) if expected.typical.overall else _FORMATS[stored].atol, excused, rtol
        )
    else:
        usual = Tolerance(rtol, asked.atol, excused)
    reach = rtol if coarsest in ("tfloat32", "float32", "float64") else _TAIL * rtol
    tail = usual._replace(of_typical=reach)
    if tail_reaches_default:
        least = _FORMATS[coarsest].kernel_rtol
        tail = tail._replace(rtol=max(rtol, least), of_typical=max(reach, least))
    return usual._replace(tail=tail) if has_tail else usual
