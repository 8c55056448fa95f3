"""Integer simplification from range and divisibility facts.

An int32 or int64 expression is held as a linear form over atoms. The form always equals the
expression modulo 2^bits; rules that need more (division, comparison) apply only where the ranges
show that nothing wraps. What ranges leave open goes to `relations`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ir import Const, Expr, Op, Var
from pytile.irtools import visit
from pytile.irtools.linear import Linear, Range, Terms, by_constant, is_index
from pytile.irtools.relations import Relations, without_extrema

DIVISIONS = frozenset(("floordiv", "mod", "truncdiv", "truncmod"))
_BOTH, _EITHER = ("and", "bitand"), ("or", "bitor")  # of conditions


def fits(bounds: Range, dtype: DType) -> bool:
    return dtype.min <= bounds[0] and bounds[1] <= dtype.max


def product_range(a: Range, b: Range) -> Range:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)


def ceildiv(a: Expr, b: Expr | int) -> Expr:
    """For a >= 0 and b > 0."""
    return (a + (b - 1)) // b


def negate(condition: Expr) -> Expr:
    if isinstance(condition, Op) and not condition.args[0].dtype.is_float:
        if condition.name in ("lt", "le"):
            return ir.op("le" if condition.name == "lt" else "lt", *reversed(condition.args))
        if condition.name in ("eq", "ne"):
            return ir.op("ne" if condition.name == "eq" else "eq", *condition.args)
        if condition.name == "not":
            return condition.args[0]
    return ir.op("not", condition)


def conjuncts(condition: Expr) -> list[Expr]:
    if isinstance(condition, Op) and condition.name in _BOTH:
        return conjuncts(condition.args[0]) + conjuncts(condition.args[1])
    if isinstance(condition, Op) and condition.name == "not":
        if isinstance(either := condition.args[0], Op) and either.name in _EITHER:
            return [part for side in either.args for part in conjuncts(negate(side))]
    return [] if condition == ir.TRUE else [condition]


class Facts:
    """What is known about integer values at some point of a program.

    Facts made by `assuming` leave to their `outer` ones every expression whose variables the assumption does not name.
    """

    def __init__(self, outer: Facts | None = None, limits: Mapping[Terms, int] | None = None) -> None:
        self._outer = outer
        self._ranges: dict[Var, Range] = outer._ranges if outer else {}
        self._fixed: set[Var] = outer._fixed if outer else set()
        self._limits: dict[Terms, int] = {**(outer._limits if outer else {}), **(limits or {})}  # of sums, from above
        self._limited_atoms = {atom for terms in self._limits for atom, _ in terms}
        self._units: Mapping[Expr, int] = outer._units if outer else {}  # what divides a variable
        self._narrowed = visit.variables(*(atom for terms in limits or () for atom, _ in terms))
        self._relations: Relations | None = None
        self._forms: dict[Expr, Linear] = {}
        self._atom_bounds: dict[Expr, Range] = {}
        self._simplified: dict[Expr, Expr] = {}

    def declare(self, var: Var, low: int, high: int) -> None:
        if var in self._fixed:
            return
        new = (low, max(low, high))
        if self._ranges.setdefault(var, new) != new:
            self._ranges[var] = new
            self._forget()

    def _forget(self) -> None:
        self._forms.clear()
        self._atom_bounds.clear()
        self._simplified.clear()
        if self._outer:
            self._outer._forget()

    def _deciding(self, expr: Expr) -> Facts:
        """The outermost facts that know as much about the expression as these."""
        facts = self
        while facts._outer and facts._narrowed.isdisjoint(expr.variables):
            facts = facts._outer
        return facts

    def fix(self, var: Var) -> None:
        """Keep a variable's range, however it is later defined."""
        self._fixed.add(var)

    def counter(self, name: str, extent: int) -> Var:
        """A new variable that runs from 0 up to `extent`."""
        var = Var(name)
        self.declare(var, 0, extent - 1)
        self.fix(var)
        return var

    def declare_defined(self, stmt: ir.Stmt) -> None:
        """Note the range of each integer variable that a statement binds."""
        if isinstance(stmt, ir.Let) and stmt.var.dtype.is_integer:
            self.declare(stmt.var, *self.bounds(stmt.value))
        elif isinstance(stmt, ir.For):
            start, stop, step = self.bounds(stmt.start), self.bounds(stmt.stop), self.bounds(stmt.step)
            low = start[0] if step[0] >= 0 else min(start[0], stop[0] + 1)
            self.declare(stmt.var, low, start[1] if step[1] <= 0 else max(start[1] * (step[0] < 0), stop[1] - 1))
        elif isinstance(stmt, ir.Parallel):
            self.declare_below(stmt.vars, stmt.extents)
        elif isinstance(stmt, ir.Kernel):
            self.declare_below(stmt.blocks, stmt.grid)

    def declare_below(self, names: Iterable[Var], extents: Iterable[Expr]) -> None:
        """Note that each variable runs from 0 up to its extent."""
        for var, extent in zip(names, extents, strict=True):
            self.declare(var, 0, self.bounds(extent)[1] - 1)

    def assuming(self, condition: Expr) -> Facts:
        """The facts where `condition` holds."""
        limits: dict[Terms, int] = {}
        for part in conjuncts(condition):
            if (gap := self.gap(part)) is not None and gap.terms and visit.is_pure(part):
                assert isinstance(part, Op)
                forms = {"lt": [gap], "le": [gap], "eq": [gap, gap.times(-1)]}.get(part.name, [])
                for form in (*forms, *(weaker for each in forms for weaker in without_extrema(each, self))):
                    unit = math.gcd(*form.terms.values())
                    key = frozenset((atom, coefficient // unit) for atom, coefficient in form.terms.items())
                    most = (-form.constant - (part.name == "lt")) // unit
                    limits[key] = min(most, limits.get(key, most), self._limits.get(key, most))
        return Facts(self, limits) if limits else self

    def with_multiples(self, condition: Expr) -> Facts:
        """As `assuming`, and with what the condition says of divisibility: if 4 divides n, then n is `n // 4 * 4`.

        Earlier assumptions that relate such a variable to others are lost, so this is for the outermost facts.
        """
        assert not self._units
        if not (units := {var: unit for var, unit in self._divisors(condition).items() if 1 < unit <= var.dtype.max}):
            return self.assuming(condition)
        facts = Facts(self.assuming(condition))
        facts._units, facts._narrowed = units, visit.variables(*units)
        return facts.assuming(condition)

    def _divisors(self, condition: Expr) -> dict[Expr, int]:
        if type(condition) is Op and condition.name in _BOTH + _EITHER:
            a, b = map(self._divisors, condition.args)
            join = math.lcm if condition.name in _BOTH else math.gcd
            return {var: join(a.get(var, 1), b.get(var, 1)) for var in a | b}
        if type(condition) is Op and condition.name == "eq" and (gap := self.gap(condition)):
            remainder = by_constant(next(iter(gap.terms)), "mod") if len(gap.terms) == 1 else None
            if remainder and not gap.constant and type(remainder[0]) is Var:
                return {remainder[0]: remainder[1]}
            for var, factor in gap.terms.items():  # as in n == 4 * m
                if type(var) is Var and abs(factor) == 1 and (unit := gap.without(var).content) > 1:
                    return {var: unit}
        return {}

    # ------------------------------------------------------------------ ranges

    def bounds(self, expr: Expr) -> Range:
        """The range of an integer or bool expression's value."""
        if type(expr) is Const or type(expr) is Var or not is_index(expr.dtype):
            return self._bounds_of_atom(expr)
        bounds = self.span(self.linear(expr))
        return bounds if fits(bounds, expr.dtype) else (expr.dtype.min, expr.dtype.max)

    def span(self, form: Linear) -> Range:
        """The range of a form, without wrapping."""
        low = high = 0
        for atom, coefficient in form.terms.items():
            a, b = self._atom_bounds.get(atom) or self._bounds_of_atom(atom)
            low += coefficient * (a if coefficient > 0 else b)
            high += coefficient * (b if coefficient > 0 else a)
        if len(form.terms) > 1 and self._limited_atoms.issuperset(form.terms):
            low, high = self._limited(form.terms, low, high)
        return low + form.constant, high + form.constant

    def _limited(self, terms: Mapping[Expr, int], low: int, high: int) -> Range:
        unit = math.gcd(*terms.values())
        if (most := self._limits.get(frozenset((a, c // unit) for a, c in terms.items()))) is not None:
            high = min(high, most * unit)
        if (most := self._limits.get(frozenset((a, -c // unit) for a, c in terms.items()))) is not None:
            low = max(low, -most * unit)
        return low, max(low, high)

    def _bounds_of_atom(self, atom: Expr) -> Range:
        if type(atom) is Const:
            return int(atom.value), int(atom.value)
        if (bounds := self._atom_bounds.get(atom)) is None:
            facts = self._deciding(atom)
            bounds = self._atom_bounds[atom] = self._find_bounds(atom) if facts is self else facts._bounds_of_atom(atom)
        return bounds

    def _find_bounds(self, atom: Expr) -> Range:
        whole = atom.dtype.min, atom.dtype.max
        if type(atom) is Var:
            bounds: Range | None = self._ranges.setdefault(atom, whole)  # so that a later declaration is a change
        else:
            bounds = self._operator_bounds(atom) if type(atom) is Op else None
        if bounds is None or not fits(bounds, atom.dtype):
            bounds = whole
        return self._limited({atom: 1}, *bounds) if atom in self._limited_atoms else bounds

    def _operator_bounds(self, expr: Op) -> Range | None:
        if expr.args[-1].dtype.is_float:
            return None
        a, b = self.bounds(expr.args[-2 if len(expr.args) > 1 else 0]), self.bounds(expr.args[-1])
        match expr.name:
            case "cast" if expr.dtype.is_integer:
                return a
            case "select":
                return min(a[0], b[0]), max(a[1], b[1])
            case "min":
                return min(a[0], b[0]), min(a[1], b[1])
            case "max":
                return max(a[0], b[0]), max(a[1], b[1])
            case "mul":
                return product_range(a, b)
            case "floordiv" if self._units and b[0] == b[1] == self._units.get(expr.args[0]):
                return min(-(-a[0] // b[0]), a[1] // b[0]), a[1] // b[0]
            case "floordiv" if b[0] > 0:
                return min(a[0] // b[0], a[0] // b[1]), max(a[1] // b[0], a[1] // b[1])
            case "floordiv" if b[0] == 0:
                return min(a[0], 0), max(a[1], 0)
            case "mod" if b[0] >= 0:
                return 0, max(0, min(b[1] - 1, a[1] if a[0] >= 0 else b[1]))
            case "truncdiv" if b[0] > 0:
                return min(-(-a[0] // b[0]), 0), max(a[1] // b[0], 0)
            case "truncmod" if b[0] > 0:
                return 1 - b[1], b[1] - 1
            case "shr" if a[0] >= 0:
                return 0, a[1]
            case "bitand" if a[0] >= 0 or b[0] >= 0:
                return 0, min(high for low, high in (a, b) if low >= 0)
            case "bitor" | "bitxor" if a[0] >= 0 and b[0] >= 0:
                return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        return None

    def exact(self, expr: Expr) -> Linear:
        """A form that equals an index expression outright.

        Arithmetic that may wrap becomes one atom. It wraps at a multiple of every vector length, so
        the position within an aligned vector stays in sight.
        """
        form, dtype = self.linear(expr), expr.dtype
        if fits(self.span(form), dtype):
            return form
        for unit in (16, 8, 4, 2):
            major, minor = form.divided(unit)
            low, high = self.span(minor)
            if major.terms and low >= 0 and high < unit:
                return minor.plus(Linear({major.times(unit).build(dtype) // unit: unit}))
        return Linear({form.build(dtype): 1})

    def _is_below(self, form: Linear, limit: int) -> bool:
        low, high = self.span(form)
        if high < limit or low >= limit or (len(form.terms) == 1 and not self._limits):
            return high < limit
        self._relations = self._relations or Relations(self._limits, self)
        return self._relations.is_negative(Linear(form.terms, form.constant - limit))

    def gap(self, comparison: Expr) -> Linear | None:
        """Left minus right, for a comparison of indices."""
        if (
            type(comparison) is Op
            and comparison.name in ("lt", "le", "eq", "ne")
            and is_index(comparison.args[0].dtype)
        ):
            return self.exact(comparison.args[0]).plus(self.exact(comparison.args[1]), -1)
        return None

    # ------------------------------------------------------------------ simplification

    def simplify(self, expr: Expr) -> Expr:
        if type(expr) is Const:
            return expr
        if (known := self._simplified.get(expr)) is None:
            if (facts := self._deciding(expr)) is not self:
                known = facts.simplify(expr)
            elif is_index(expr.dtype) and type(expr) in (Op, Var):
                form = self.linear(expr)
                known = form.build(expr.dtype)
                self._forms.setdefault(known, form)
            else:
                known = self._simplify_node(expr)
            self._simplified[expr] = known
        return known

    def _simplify_node(self, expr: Expr) -> Expr:
        expr = visit.map_children(expr, self.simplify)
        if type(expr) is not Op:
            return expr
        if expr.name == "select" and expr.args[1] == expr.args[2]:
            return expr.args[1]
        if expr.name == "not":
            return negate(expr.args[0])
        if expr.dtype is dtypes.bool_ and (gap := self.gap(expr)) is not None:
            if expr.name in ("lt", "le"):
                if self._is_below(gap, limit := int(expr.name == "le")):
                    return ir.TRUE
                return ir.FALSE if self._is_below(gap.times(-1), 1 - limit) else expr
            low, high = self.span(gap)
            signs = range(max(min(low, 1), -1), min(max(high, -1), 1) + 1)
            outcomes = {ir.op(expr.name, ir.const(sign), ir.ZERO) for sign in signs}
            return outcomes.pop() if len(outcomes) == 1 else expr
        return expr

    def linear(self, expr: Expr) -> Linear:
        """The form of an int32 or int64 expression."""
        if type(expr) is Const:
            return Linear({}, +expr.value)  # type: ignore[arg-type]
        if (form := self._forms.get(expr)) is None:
            if (facts := self._deciding(expr)) is not self:
                form = facts.linear(expr)
            else:
                form = self._linear_op(expr) if type(expr) is Op else self._opaque(expr)
            self._forms[expr] = form
        return form

    def _opaque(self, expr: Expr) -> Linear:
        atom = self._simplify_node(expr)
        if type(expr) is Op and not (type(atom) is Op and atom.name == expr.name):
            return self.linear(atom)
        return self._of_atom(atom)

    def _of_atom(self, atom: Expr) -> Linear:
        low, high = self._bounds_of_atom(atom)
        if low != high and self._units and (unit := self._units.get(atom)):
            return self._of_atom(atom // unit).times(unit)
        return Linear({}, low) if low == high else Linear({atom: 1})

    def _linear_op(self, expr: Op) -> Linear:
        name, dtype = expr.name, expr.dtype
        if name == "reinterpret" or not is_index(expr.args[0].dtype):
            return self._opaque(expr)
        a = self.linear(expr.args[0])
        if name == "cast":
            return a if dtype is dtypes.int32 else self.exact(expr.args[0])
        if name in ("typed", "untyped"):
            return a
        if name == "neg":
            return a.times(-1)
        if name in ("truncdiv", "truncmod") and all(self.bounds(arg)[0] >= 0 for arg in expr.args):
            return self.linear(ir.op("floordiv" if name == "truncdiv" else "mod", *expr.args))
        b = self.linear(expr.args[-1])
        n = None if b.terms else dtype.wrap(b.constant)
        if name in ("add", "sub"):
            total = a.plus(b, 1 if name == "add" else -1)
            return self._rejoin(total) if len(total.terms) > 1 else total
        if name == "mul":
            if not a.terms or not b.terms:
                return a.times(b.constant) if a.terms else b.times(a.constant)
            factors = (form.divided(form.content)[0].build(dtype) for form in (a, b))
            return self._of_atom(ir.op("mul", *factors)).times(a.content * b.content)
        if name in ("min", "max"):
            gap = self.exact(expr.args[0]).plus(self.exact(expr.args[1]), -1)
            for chosen, other, sign in ((a, b, 1), (b, a, -1)):
                excess = gap.times(sign if name == "min" else -sign)
                # A clamp to a constant is all that shows a value's range, so relations do not remove it.
                if self._is_below(excess, 1) if other.terms else self.span(excess)[1] <= 0:
                    return chosen
        elif n is not None and n >= 0:
            if name == "shl" and n < dtype.bits:
                return a.times(1 << n)
            if name == "shr" and n < dtype.bits - 1:
                return self._divide("floordiv", a, 1 << n, dtype)
            if name == "bitand" and n & (n + 1) == 0 and n < dtype.max:
                return self._divide("mod", a, n + 1, dtype)
            if name in ("bitor", "bitxor") and n == 0:
                return a
            if name in ("floordiv", "mod") and n > 0:
                return self._divide(name, a, n, dtype)
        return self._opaque(expr)

    def _divide(self, name: str, form: Linear, divisor: int, dtype: DType) -> Linear:
        """The quotient or the remainder by a positive constant."""
        quotient, rest = form.divided(divisor)
        low, high = self.span(rest)
        survives_wrapping = name == "mod" and divisor & (divisor - 1) == 0
        if divisor > 1 and not survives_wrapping and not (fits(self.span(form), dtype) and fits((low, high), dtype)):
            form = self._without_low_bits(form, divisor & -divisor) if name == "floordiv" else form
            return self._of_atom(ir.op(name, form.build(dtype), ir.const(divisor, dtype)))
        whole = quotient if name == "floordiv" else Linear({})
        if low // divisor == high // divisor:
            carry = Linear({}, low // divisor)
            return whole.plus(carry) if name == "floordiv" else rest.plus(carry, -divisor)
        for unit in sorted({math.gcd(c, divisor) for c in rest.terms.values()} - {1}, reverse=True):
            major, minor = rest.divided(unit)
            low, high = self.span(minor)
            if low >= 0 and high < unit:
                part = self._divide(name, major, divisor // unit, dtype)
                return whole.plus(part) if name == "floordiv" else minor.plus(part, unit)
        # Nested divisions are kept in the form x // a % b.
        if name == "floordiv" and (inner := by_constant(rest.atom, "floordiv")):
            if inner[1] * divisor <= inner[0].dtype.max and self._units.get(inner[0]) != inner[1]:
                return whole.plus(self._redivide("floordiv", inner[0], inner[1] * divisor))
        elif (inner := by_constant(rest.atom, "mod")) and inner[1] % divisor == 0:
            if name == "mod":
                return self._redivide("mod", inner[0], divisor)
            above = self._redivide("floordiv", inner[0], divisor)
            return whole.plus(self._divide("mod", above, inner[1] // divisor, inner[0].dtype))
        return whole.plus(self._of_atom(ir.op(name, rest.build(dtype), ir.const(divisor, dtype))))

    def _without_low_bits(self, form: Linear, most: int) -> Linear:
        """Without the terms that only fill the bits below a power of two up to `most`, which no wrapping changes."""
        for unit in sorted({math.gcd(c, most) for c in form.terms.values()} - {1}, reverse=True):
            major, minor = form.divided(unit)
            low, high = self.span(minor)
            if low >= 0 and high < unit:
                return major.times(unit)
        return form

    def _redivide(self, name: str, value: Expr, divisor: int) -> Linear:
        return self._divide(name, self.linear(value), divisor, value.dtype)

    def _rejoin(self, form: Linear) -> Linear:
        """Put digits back together: x // d * d + x % d is x, and x // d % e * d + x % d is x % (d * e)."""
        for atom, coefficient in form.terms.items():
            if type(atom) is not Op or (low := by_constant(atom, "mod")) is None:
                continue
            value, place = low
            for other, factor in form.terms.items():
                if factor != coefficient * place or type(other) is not Op or other.dtype is not value.dtype:
                    continue
                above, digit = self._redivide("floordiv", value, place).atom, by_constant(other, "mod")
                if other == above:
                    joined = self.exact(value)
                elif digit and digit[0] == above and place * digit[1] <= value.dtype.max:
                    joined = self._redivide("mod", value, place * digit[1])
                else:
                    continue
                return self._rejoin(form.without(atom).without(other).plus(joined, coefficient))
        return form


def simplify(expr: Expr) -> Expr:
    """Simplify, knowing nothing about the variables."""
    return Facts().simplify(expr)


class Multiple(NamedTuple):
    """`factor * size + offset`."""

    size: Var
    factor: int
    offset: int


def as_multiple(expr: Expr) -> Multiple | None:
    """The expression in that form, if it has it: an array's extent then tells what the size is."""
    if expr.dtype not in (dtypes.int32, dtypes.int64):
        return None
    form = Facts().linear(expr)
    terms = list(form.terms.items())
    if len(terms) != 1 or not isinstance(size := terms[0][0], Var):
        return None
    return Multiple(size, terms[0][1], form.constant)
