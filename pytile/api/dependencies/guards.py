"""Facts about what a trace could read, printed as one chain of tests that is quick enough for every call:

get("BLOCK", absent) is k1 and get("gelu", absent) is k2 and k2.__code__ is k3 and ...
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from pytile.runtime import statics
from pytile.runtime.pysource import PySource
from pytile.support.objects import ABSENT, identical, in_cell
from pytile.support.tracebacks import callers_level

MANY_TRACES = 1000  # that gave the same program again, at which it warns
SCALARS = frozenset({*statics.PLAIN, float, complex})

# "variable": the same object, unless the name has been deleted, which leaves nothing to trace again with.
Comparison = Literal["variable", "object", "items", "value"]


class Unwatchable(Exception):
    """No quick test could tell that `name` is unchanged."""

    def __init__(self, name: str) -> None:
        self.name = name


class Fact(NamedTuple):
    """`read(*operands)` gave `value`."""

    name: str
    read: Callable[..., Any]
    operands: tuple[object, ...]
    value: Any
    comparison: Comparison

    def holds(self) -> bool:
        try:
            now = self.read(*self.operands)
        except Exception:  # the trace will meet it too, and say where
            return False
        return alike(now, self.value) or (now is ABSENT and self.comparison == "variable")

    def test(self, source: PySource) -> str:
        """An expression that is true only if the fact holds, and usually is if it does."""
        constant = source.constant
        read = f"{constant(self.read)}({', '.join(map(constant, self.operands))})"
        if self.comparison == "value":
            return f"{constant(alike)}({read}, {constant(self.value)})"
        now = self.read(*self.operands)
        now = now if alike(now, self.value) or (now is ABSENT and self.comparison == "variable") else self.value
        if self.comparison == "items":
            return f"{constant(identical)}({read}, {constant(now)})"
        if self.read is in_cell and now is not ABSENT:
            read = f"{constant(self.operands[0])}.cell_contents"
        elif self.read is getattr and self.operands[1] in ("__code__", "__defaults__", "__wrapped__"):
            read = f"{constant(self.operands[0])}.{self.operands[1]}"
        return f"{read} is {constant(now)}"


def alike(a: Any, b: Any) -> bool:
    """Whether they are one object, or are numbers, strings or tuples that only `is` could tell apart."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(alike, a, b))
    if type(a) in statics.PLAIN:
        return a == b
    return (type(a) in SCALARS or isinstance(a, np.generic)) and statics.freeze(a, "") == statics.freeze(b, "")


class Dependencies:
    """The guard of one trace. `doubt` names something that it reads, and that the facts do not cover.

    While `untouched()` is true, tracing again would give the same program.
    """

    untouched: Callable[[], bool]

    def __init__(self, facts: Iterable[Fact], doubt: str = "") -> None:
        self._facts, self._doubt, self._renewals = list(facts), doubt, 0
        self._arm()

    def changed(self) -> str:
        """The name of something that may be different now, or "" if nothing is."""
        if self.untouched():
            return ""
        change = self._doubt or self.broken()
        if not change:
            self._arm()
        return change

    def broken(self) -> str:
        """The name of something that is known to be different now, or ""."""
        return next((fact.name for fact in self._facts if not fact.holds()), "")

    def renew(self, later: Dependencies) -> None:
        """Take over the guard of a later trace, which gave the same program."""
        self._renewals += 1
        if self._renewals == MANY_TRACES:
            warnings.warn(
                f"a kernel has been traced {MANY_TRACES} times to see whether `{self.changed()}` changes it, which is "
                "slow; read that outside the kernel and pass the value, or in a helper under functools.cache",
                RuntimeWarning,
                stacklevel=callers_level(),
            )
        self._facts, self._doubt, self.untouched = later._facts, later._doubt, later.untouched

    def test(self, source: PySource) -> str:
        """What `untouched` now evaluates. It may raise, which counts as false."""
        return "False" if self._doubt else " and ".join(fact.test(source) for fact in self._facts) or "True"

    def _arm(self) -> None:
        if self._doubt:
            self.untouched = lambda: False
            return
        source = PySource()
        with source.block("try"):
            source.line(f"return {self.test(source)}")
        with source.block("except Exception"):
            source.line("return False")
        self.untouched = source.define("untouched")
