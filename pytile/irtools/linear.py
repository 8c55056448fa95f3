"""A linear form: how `arith` holds an index. Its atoms are the variables, and the operations that are not linear."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ir import Expr, Op

Range = tuple[int, int]  # both ends included
Terms = frozenset[tuple[Expr, int]]  # a sum of coefficient x atom


@dataclass(slots=True)
class Linear:
    """`constant` plus the sum of coefficient x atom. No coefficient is 0."""

    terms: Mapping[Expr, int]
    constant: int = 0

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        terms = dict(self.terms)
        for atom, coefficient in other.terms.items():
            if total := terms.get(atom, 0) + coefficient * factor:
                terms[atom] = total
            else:
                terms.pop(atom, None)
        return Linear(terms, self.constant + other.constant * factor)

    def times(self, factor: int) -> Linear:
        terms = {atom: coefficient * factor for atom, coefficient in self.terms.items()} if factor else {}
        return Linear(terms, self.constant * factor)

    def without(self, atom: Expr) -> Linear:
        return Linear({a: c for a, c in self.terms.items() if a != atom}, self.constant)

    def divided(self, divisor: int) -> tuple[Linear, Linear]:
        """(q, r) with self = q x divisor + r, where q takes the terms that are multiples."""
        quotient, rest = {}, {}
        for atom, coefficient in self.terms.items():
            if coefficient % divisor:
                rest[atom] = coefficient
            else:
                quotient[atom] = coefficient // divisor
        return Linear(quotient, self.constant // divisor), Linear(rest, self.constant % divisor)

    @property
    def content(self) -> int:
        """The largest number that is known to divide it; 0 for zero."""
        return math.gcd(self.constant, *self.terms.values())

    @property
    def atom(self) -> Expr | None:
        """The atom that it equals, if it is just that."""
        if self.constant or len(self.terms) != 1:
            return None
        ((atom, coefficient),) = self.terms.items()
        return atom if coefficient == 1 else None

    def build(self, dtype: DType) -> Expr:
        """The form as an expression: positive terms first, larger steps first."""
        terms = [*self.terms.items()]
        if len(terms) > 1:
            terms.sort(key=lambda term: (term[1] < 0, -abs(term[1])))
        leads = not terms or (self.constant > 0 and terms[0][1] < 0)
        result: Expr = ir.const(self.constant if leads else 0, dtype)
        for atom, coefficient in terms:
            term = ir.cast(atom, dtype)
            if coefficient not in (1, -1):
                term = ir.index_op("mul", term, ir.const(abs(coefficient), dtype))
            is_first = result is ir.ZERO and coefficient > 0
            result = term if is_first else ir.index_op("add" if coefficient > 0 else "sub", result, term)
        if leads or not self.constant:
            return result
        rest = ir.const(abs(self.constant), dtype)
        return result + rest if self.constant > 0 else result - rest


def is_index(dtype: DType) -> bool:
    return dtype is dtypes.int32 or dtype is dtypes.int64


def by_constant(atom: Expr | None, name: str) -> tuple[Expr, int] | None:
    """(x, d) if the atom is `name`(x, d) for a positive constant d."""
    if type(atom) is Op and atom.name == name and (divisor := ir.static(atom.args[1]) or 0) > 0:
        return atom.args[0], divisor
    return None
