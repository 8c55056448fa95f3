"""The scans of h = a * h + b in floats, and of its gradient, in which no stretch of a line leaves the dtype's range.

The product of a stretch's gates, or the sum of its terms, can overflow or underflow where no state does. So stretches
are combined with their exponents apart. A thread walks its own run in plain floats, unless that could go wrong.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._floats import format_of, power_of_two, scaled, select, split, split_normal
from pytile.ops._scan_operations import Operation, Shortcut, State, Step

_NEGLIGIBLE = 100  # binades below the other term of a sum


class Recurrence(Operation):
    """The state (b, s, m, d) is the map from h to 2^s * (m * 2^d * h + b), where `split` has made `m` and `b`.

    An infinite gate has an infinite exponent. It so leaves a state of 0 alone, and `d` still tells which of the two
    terms had the upper hand before it.
    """

    operands: tuple[str, ...] = ("b", "a")
    results: tuple[str, ...] = ("h",)
    width = 4

    def __init__(self) -> None:
        self.shortcut = _InRange(self)

    def lift(self, *elements: Any) -> State:
        term, gate = elements
        (b, s), (m, e), is_infinite = split(term), split(gate), T.isinf(gate)
        return b, s, select(is_infinite, T.copysign(gate.dtype(1), gate), m), select(is_infinite, math.inf, e - s)

    def combine(self, earlier: State, later: State) -> State:
        (b1, s1, m1, d1), (b2, s2, m2, d2) = earlier, later
        passed, lead = self.times(m2, b1), T.bind(s1 + d2)
        leads = T.bind((b2 == 0) | (lead >= 0) & (passed != 0))
        ratio = power_of_two(-T.min(T.abs(lead), _NEGLIGIBLE))
        b, rise = split_normal(T.fma(select(leads, b2, passed), ratio, select(leads, passed, b2)))
        m = T.bind(m1 * m2)
        carries = T.bind(T.abs(m) >= 2)
        d = d1 + select(leads, 0, lead) + select(carries, 1, 0)
        return b, s2 + select(leads, lead, 0) + rise, select(carries, m * 0.5, m), d - rise

    def finish(self, step: Step) -> State:
        return (scaled(*step.total[:2]),)

    def times(self, gate: Any, state: Any) -> Any:
        return T.bind(gate * state)

    def plain_step(self, before: Any, elements: State, is_first: Any) -> Any:
        """The sequential loop's."""
        term, gate = elements
        return select(is_first, term, T.fma(gate, before, term))

    def plain_finish(self, step: Step) -> State:
        return step.total[:1]


class ProductGradient(Recurrence):
    """A zero gate also ends an infinite state: the products past a zero add nothing, however large they are."""

    def times(self, gate: Any, state: Any) -> Any:
        return select((gate == 0) & T.isinf(state), 0, gate * state)


class RecurrenceGradient(Recurrence):
    """Against the recurrence's direction: db[t] = dh[t] + a[t + 1] * db[t + 1], and da[t] = db[t] * h[t - 1].

    It scans a[t] * db[t], so that the gates need no shift.
    """

    operands, results, looks_ahead = ("dh", "a", "h"), ("db", "da"), True

    def lift(self, *elements: Any) -> State:
        dh, gate, _ = elements
        return self.combine(super().lift(dh, gate.dtype(1)), super().lift(dh.dtype(0), gate))

    def finish(self, step: Step) -> State:
        return self.plain_finish(step._replace(before=[scaled(*step.before[:2])]))

    def plain_step(self, before: Any, elements: State, is_first: Any) -> Any:
        dh, gate, _ = elements
        return gate * select(is_first, dh, dh + before)

    def plain_finish(self, step: Step) -> State:
        dh, _, h = step.elements
        db = select(step.is_first, dh, dh + step.before[0])
        return db, select(step.is_last, 0, db * h)


class _InRange(Shortcut):
    """The sequential loop. Its state is (h, probe, m, e, least), and only the first walk needs more than `h`.

    `probe` is the same loop from a large state: if it stays finite, so will any that starts well below it. The gates'
    product is m * 2^e, provided that the `least` of their magnitudes is not close to subnormal.
    """

    def __init__(self, whole: Recurrence) -> None:
        self._whole = whole

    def state(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        (dtype,) = self.carried(stored)[:1]
        return dtype, dtype, dtype, dtypes.int32, dtype

    def start(self, dtype: DType) -> State:
        return 0, _large(dtype), 0.5, 1, 1

    def advance(self, before: State, elements: State, is_first: Any) -> State:
        (h, probe, m, e, least), gate, step = before, elements[1], self._whole.plain_step
        integer, digits, bias = format_of(gate.dtype)
        bits, field = T.reinterpret(m * gate, integer), 2 * bias + 1
        m = T.reinterpret(integer(bits & ~(field << digits) | bias - 1 << digits), gate.dtype)
        e = T.int32(e + T.int32(bits >> digits & field) - (bias - 1))
        return step(h, elements, is_first), step(probe, elements, False), m, e, T.min(least, T.abs(gate))

    def finish(self, step: Step) -> State:
        return self._whole.plain_finish(step)

    def widened(self, total: State) -> tuple[State, Any]:
        h, probe, m, e, least = total
        (b, s), is_normal = split(h), least >= 2.0 ** (2 - format_of(h.dtype).bias)
        holds = T.isfinite(h) & T.isfinite(probe) & (is_normal | (least == 0))
        return (b, s, select(least == 0, 0, 2 * m), h.dtype(e - 1) - s), holds

    def narrowed(self, carry: State) -> tuple[State, Any]:
        h = T.bind(scaled(*carry[:2]))
        return (h, *self.start(h.dtype)[1:]), T.abs(h) < _large(h.dtype) / 256


def _large(dtype: DType) -> float:
    return 2.0 ** (format_of(dtype).bias * 3 // 4)


RECURRENCE, RECURRENCE_GRADIENT, PRODUCT_GRADIENT = Recurrence(), RecurrenceGradient(), ProductGradient()
