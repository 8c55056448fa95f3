"""What each scan computes, on scalars. The kernels know only the interface of `Operation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._floats import scaled, select, split

State = Sequence[Any]


def choose(condition: Any, first: State, second: State) -> State:
    return [select(condition, a, b) for a, b in zip(first, second, strict=True)]


class Step(NamedTuple):
    """What a scan knows at one place of a sequence. The first has no `before`, and the last nothing ahead."""

    elements: State
    before: State
    total: State
    is_first: Any
    is_last: Any


class Operation:
    """Elements are lifted to states, states are combined, and each place's state is finished into results.

    `combine` is associative. It need not commute, and there is no identity: a sequence starts from its first element.
    """

    operands: tuple[str, ...] = ("x",)
    results: tuple[str, ...] = ("y",)  # these have the dtypes, and take the tiles, of the first operands
    width = 1  # of a state
    looks_ahead = False  # the last operand is read one place further on, and only by `finish`
    shortcut: Shortcut | None = None

    def carried(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        """The dtypes that elements are converted to."""
        return (dtypes.accumulator(*stored),) * len(stored)

    def state(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        return self.carried(stored)[:1] * self.width

    def lift(self, *elements: Any) -> State:
        return elements

    def combine(self, earlier: State, later: State) -> State:
        raise NotImplementedError

    def advance(self, before: State, elements: State, is_first: Any) -> State:
        """The state after one more place. If that `is_first` in its sequence, nothing comes before it."""
        own = self.lift(*elements)
        return choose(is_first, own, self.combine(before, own))

    def finish(self, step: Step) -> State:
        return step.total


class Shortcut(Operation):
    """A cheaper way for a thread to advance along its run, with a state of its own. It combines nothing."""

    def start(self, dtype: DType) -> State:
        """The state before a run's first walk."""
        raise NotImplementedError

    def widened(self, total: State) -> tuple[State, Any]:
        """The operation's own total of a run, and whether the shortcut holds along that."""
        raise NotImplementedError

    def narrowed(self, carry: State) -> tuple[State, Any]:
        """The state before the second walk, and whether the shortcut holds from there."""
        raise NotImplementedError


class Sum(Operation):
    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] + later[0],)


class Maximum(Operation):
    def combine(self, earlier: State, later: State) -> State:
        return (T.max(earlier[0], later[0], nan_propagate=True),)


class IntegerProduct(Operation):
    def combine(self, earlier: State, later: State) -> State:
        return (earlier[0] * later[0],)


class FloatProduct(Operation):
    """The state (m, e) is m * 2^e, with |m| in [1, 2) unless it is 0, infinite or NaN.

    The product of a stretch in the middle of a line can be out of range where no result is.
    """

    width = 2

    def lift(self, *elements: Any) -> State:
        return split(*elements)

    def combine(self, earlier: State, later: State) -> State:
        mantissa, scale = earlier[0] * later[0], earlier[1] + later[1]
        carries = T.abs(mantissa) >= 2
        return select(carries, mantissa * 0.5, mantissa), select(carries, scale + 1, scale)

    def finish(self, step: Step) -> State:
        return (scaled(*step.total),)


class LogSumExp(Operation):
    """The state (m, r) is m + log(1 + r), where m is the greatest element."""

    width = 2

    def lift(self, *elements: Any) -> State:
        return elements[0], elements[0].dtype(0)

    def combine(self, earlier: State, later: State) -> State:
        (m1, r1), (m2, r2) = earlier, later
        ratio = select(m1 == m2, 1, T.exp(-T.abs(m1 - m2)))  # which equal infinities need
        kept, scaled = select(m1 < m2, r2, r1), select(m1 < m2, r1, r2)
        return T.max(m1, m2, nan_propagate=True), kept + (1 + scaled) * ratio

    def finish(self, step: Step) -> State:
        return (step.total[0] + T.log1p(step.total[1]),)


class IntegerRecurrence(Operation):
    """The state (b, a) is the map from h to a * h + b."""

    operands, results, width = ("b", "a"), ("h",), 2

    def combine(self, earlier: State, later: State) -> State:
        (b1, a1), (b2, a2) = earlier, later
        return a2 * b1 + b2, a1 * a2

    def finish(self, step: Step) -> State:
        return step.total[:1]


SUM, MAXIMUM, LOG_SUM_EXP = Sum(), Maximum(), LogSumExp()
INTEGER_PRODUCT, FLOAT_PRODUCT, INTEGER_RECURRENCE = IntegerProduct(), FloatProduct(), IntegerRecurrence()
