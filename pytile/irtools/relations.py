"""Prove a linear form negative from how its atoms are related, where their ranges alone leave that open.

    block < n // 64,  n // 64 * 64 <= n       give       block * 64 + 63 - n < 0

This is Fourier-Motzkin elimination, along a few paths only. Its inequalities are the conditions in force, and the
definitions of quotients, remainders, minima and maxima.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Protocol

from pytile import ir
from pytile.ir import Expr, Op
from pytile.irtools import visit
from pytile.irtools.linear import Linear, Range, Terms, by_constant, is_index

_STEPS, _DEPTH = 16, 6  # most comparisons that come this far are real guards, so a search gives up soon
_RELATING = frozenset(("floordiv", "mod", "min", "max", "cast"))


class Ranges(Protocol):
    """What is asked of `arith.Facts`."""

    def span(self, form: Linear) -> Range: ...

    def exact(self, expr: Expr) -> Linear: ...


class Relations:
    """`limits` bound some sums from above."""

    def __init__(self, limits: Mapping[Terms, int], ranges: Ranges) -> None:
        self._span, self._exact, self._is_searching = ranges.span, ranges.exact, False
        self._known = [Linear(dict(terms), -most) for terms, most in limits.items() if len(terms) > 1]
        self._related = visit.variables(*(atom for form in self._known for atom in form.terms))

    def is_negative(self, form: Linear) -> bool:
        if self._is_searching:  # a relation can lead back to the expression that asks
            return False
        self._is_searching = True
        holds = self._search(form, _DEPTH, iter(range(_STEPS)))
        self._is_searching = False
        return holds

    def _search(self, form: Linear, depth: int, steps: Iterator[int]) -> bool:
        low, high = self._span(form)
        if high < 0 or low >= 0 or not depth:
            return high < 0
        ways = [
            [_eliminated(form, atom, bound) for bound in cases]
            for atom, factor in form.terms.items()
            for cases in self._bounding(atom, factor, form)
        ]
        ways.sort(key=lambda cases: sum(len(case.terms) for case in cases))
        return any(all(self._search(case, depth - 1, steps) for case in cases) for cases, _ in zip(ways, steps))

    def _bounding(self, atom: Expr, factor: int, form: Linear) -> Iterator[list[Linear]]:
        """Ways to bound a term from above. Each has forms that hold the atom, of which one or more is at most 0."""
        yield from ([known] for known in self._known if known.terms.get(atom, 0) * factor > 0)
        if type(atom) is not Op or atom.name not in _RELATING or atom.loaded:
            return
        opposed = (other for other, its in form.terms.items() if its * factor < 0)
        if self._related.isdisjoint(atom.variables) and all(o.variables.isdisjoint(atom.variables) for o in opposed):
            return  # nothing could cancel
        own, sign = Linear({atom: 1}), 1 if factor > 0 else -1
        if atom.name in ("min", "max"):
            sides = [own.plus(self._exact(arg), -1).times(sign) for arg in atom.args]
            yield from ([side] for side in sides) if (atom.name == "min") == (factor > 0) else [sides]
        elif atom.name == "mod":
            if factor > 0 and (divisor := self._exact(atom.args[1])).terms and self._span(divisor)[0] > 0:
                yield [own.plus(divisor, -1).plus(Linear({}, 1))]
        elif found := self._excess(atom):
            excess, low, high = found
            if excess.terms.get(atom, 0) > 0:
                yield [excess.plus(Linear({}, -(high if factor > 0 else low))).times(sign)]

    def _excess(self, atom: Op) -> tuple[Linear, int, int] | None:
        """For the parts of a rounded quotient: by how much its multiple exceeds the dividend, and that range."""
        if quotient := by_constant(atom, "floordiv"):
            dividend, divisor = quotient
            return Linear({atom: divisor}).plus(self._exact(dividend), -1), 1 - divisor, 0
        test = atom.args[0]  # T.ceildiv is x // d + (x % d != 0)
        if atom.name == "cast" and type(test) is Op and test.name == "ne" and ir.static(test.args[1]) == 0:
            if is_index(test.args[0].dtype) and (remainder := by_constant(test.args[0], "mod")):
                dividend, divisor = remainder
                rounded = Linear({atom: 1}).plus(self._exact(dividend // divisor))
                return rounded.times(divisor).plus(self._exact(dividend), -1), 0, divisor - 1
        return None


def without_extrema(form: Linear, ranges: Ranges) -> Iterator[Linear]:
    """Forms that are no greater: `i - min(a, b)` gives `i - a` and `i - b`."""
    for atom, factor in form.terms.items():
        if type(atom) is Op and atom.name == ("min" if factor < 0 else "max"):
            yield from (less for arg in atom.args if (less := form.without(atom).plus(ranges.exact(arg), factor)).terms)


def _eliminated(form: Linear, atom: Expr, bound: Linear) -> Linear:
    """A form without the atom. If it is negative, and `bound` is at most 0, then `form` is negative too."""
    if (its := bound.terms.get(atom, 0)) * form.terms[atom] <= 0:
        return Linear({})
    unit = math.gcd(*form.terms.values())  # a multiple of 4 that is below 3 is below 0
    whole = Linear({each: factor // unit for each, factor in form.terms.items()}, form.constant // unit)
    return whole.times(abs(its)).plus(bound, -abs(whole.terms[atom]))
