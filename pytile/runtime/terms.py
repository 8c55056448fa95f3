"""Stand-ins for the integers of a call that is yet to come. Operators on them print Python, or give a constant."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn


class Symbol:
    """What a stand-in does besides Python's operators. An export has its own, which print C."""

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self} is not known until the call; yield it as a condition")

    def negated(self) -> Any:
        raise NotImplementedError

    def is_multiple_of(self, step: int) -> Any:
        raise NotImplementedError

    def is_between(self, low: Any, high: Any) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class Term(Symbol):
    """An integer from `low` to `high` that is a multiple of `step`, or a condition, on which `|` means `or`.

    Once a condition is required, `learn` tells its operands, so that what it implies is not printed too.
    """

    text: str
    low: float = -math.inf
    high: float = math.inf
    step: int = 1
    learn: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return self.text

    def __sub__(self, other: Any) -> Term:
        return Term(f"({self} - {other})")

    def __mul__(self, other: Any) -> Term:
        return self if str(other) == "1" else Term(f"({self} * {other})")

    def __or__(self, other: Any) -> Any:
        return Term(f"({self} or {other})") if isinstance(other, Term) else other or self

    __rmul__, __ror__ = __mul__, __or__

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, Term):
            return self.text == other.text or Term(f"{self} == {other}", learn=lambda: self._become(other))
        return self.low <= other <= self.high and self.implies(f"{self} == {other}", low=other, high=other)

    def __ge__(self, bound: int) -> Any:
        return self.low >= bound or (self.high >= bound and self.implies(f"{self} >= {bound}", low=bound))

    def __le__(self, bound: int) -> Any:
        return self.high <= bound or (self.low <= bound and self.implies(f"{self} <= {bound}", high=bound))

    def __gt__(self, bound: int) -> Any:
        return self >= bound + 1

    def __lt__(self, bound: int) -> Any:
        return self <= bound - 1

    def negated(self) -> Term:
        return Term(f"(not {self})")

    def is_multiple_of(self, step: int) -> Any:
        return self.step % step == 0 or self.implies(f"not {self} % {step}", step=step)

    def is_between(self, low: Any, high: Any) -> Term:
        return Term(f"{low} < {self} < {high}")

    def implies(self, condition: str, **facts: int) -> Term:
        return Term(condition, learn=lambda: vars(self).update(facts))

    def _become(self, other: Term) -> None:
        other.low = max(self.low, other.low)
        self.__dict__ = other.__dict__


def negated(condition: Any) -> Any:
    return condition.negated() if isinstance(condition, Symbol) else not condition


def divides(step: int, value: Any) -> Any:
    return value.is_multiple_of(step) if isinstance(value, Symbol) else value % step == 0


def between(low: Any, value: Any, high: Any) -> Any:
    return value.is_between(low, high) if isinstance(value, Symbol) else low < value < high
