"""The range of each integer of a traced program, given those of its sizes and scalar parameters.

Unlike `arith`, this follows exact values, which no type bounds. The launcher runs it too, on a call's own scalars.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, Loc
from pytile.ir import Expr, Op, Var
from pytile.irtools.arith import Range, fits, is_index, product_range
from pytile.irtools.proofs import Proof
from pytile.lower.widening.readings import COPIES, TYPED, Name, Reading, Readings, Use, is_arithmetic, name_of

PAST_64_BITS = (
    "this arithmetic on indices and sizes can pass 64 bits, so it cannot be exact; "
    "for a float, write `10.0 ** i`; for a hash, mask each step with `&`, or cast the index, as in T.uint64(i)"
)
_BITS = 128  # nothing is known of a value that may pass them
_UNKNOWN = -(2**_BITS), 2**_BITS
_REMEMBERED_CALLS = 1024
_LEADING_BITS = 6
_BY_WHOLE_VALUE = frozenset({"floordiv", "truncdiv", "shr", "min", "max", "abs", "pow"})
_ORDERS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}}  # the signs of a difference for which each holds


def within(bounds: Range, limits: Range) -> bool:
    return limits[0] <= bounds[0] and bounds[1] <= limits[1]


class Ranges:
    """`scalars` bounds the sizes and the parameters. Data is anything that its type holds, unless `data` says less."""

    def __init__(self, readings: Readings, scalars: Mapping[Var, Range], data: Range = _UNKNOWN) -> None:
        self._readings, self._data = readings, data
        self._known: dict[tuple[Expr, Use], Range] = {
            (var, use): bounds for var, bounds in scalars.items() for use in Use
        }

    def of(self, reading: Reading) -> Range:
        try:
            return self._of(reading)
        except RecursionError:  # an unrolled loop can chain thousands of names; in order, each takes one step
            for name in self._readings.values:
                for use in Use:
                    self._of(self._readings.reading(name if isinstance(name, Var) else ir.Load(name, ()), use))
            return self._of(reading)

    def _of(self, reading: Reading) -> Range:
        expr, use = reading
        if type(expr) is ir.Const:
            return int(expr.value), int(expr.value)
        if (bounds := self._known.get(reading)) is None:
            bounds = self._of_operation(expr, use) if type(expr) is Op else self._of_leaf(expr, use)
            self._known[reading] = bounds
        return bounds

    def _of_leaf(self, expr: Expr, use: Use) -> Range:
        if (name := name_of(expr)) and (values := self._readings.values.get(name)):
            return self._apply(hull, *[self._of(self._readings.reading(value, use)) for value in values])
        counter = name and self._readings.counters.get(name)
        return self._apply(counted, *map(self._of, counter)) if counter else self._of_data(expr)

    def _apply(self, rule: Callable[..., Range], *operands: object) -> Range:
        """No method but this looks into a range that may depend on the scalars, so an export can record the rules."""
        return rule(*operands)

    def proves(self, condition: Expr, truth: bool = True) -> bool:
        if type(condition) is Op and condition.name == "not":
            return self.proves(condition.args[0], not truth)
        if type(condition) is Op and condition.name == ("and" if truth else "or"):
            return all(self.proves(arg, truth) for arg in condition.args)
        return condition.value == truth if type(condition) is ir.Const else self._truth(condition) == (truth, truth)

    def _truth(self, condition: Expr) -> Range:
        """The range of a bool. For a call's own sizes this makes `T.ceildiv` exact."""
        if type(condition) is not Op or condition.name not in _ORDERS or not is_index(condition.args[0].dtype):
            return 0, 1
        a, b = (self._of(self._readings.compared(arg)) for arg in condition.args)
        return self._apply(compared, a, b, condition.name)

    def _of_data(self, expr: Expr) -> Range:
        return max(expr.dtype.min, self._data[0]), min(expr.dtype.max, self._data[1])

    def _of_operation(self, op: Op, use: Use) -> Range:
        if op.name in ("clz", "popcount"):
            return 0, op.dtype.bits
        source = op.args[-1]
        if source.dtype.is_float or not (is_arithmetic(op) or op.name in ("cast", "typed")):
            return self._of_data(op)
        if source.dtype is dtypes.bool_:
            return self._truth(source)
        if not is_index(source.dtype):
            return bounds if fits(bounds := self._of_data(source), op.dtype) else self._of_data(op)
        readings = self._readings.operands(op, use)[op.name == "select" :]
        a, b = self._of(readings[0]), self._of(readings[-1])
        is_exact, is_typed = self._readings.is_exact(op, use), self._readings.origin(op) & TYPED != 0
        return self._apply(operated, a, b, op.name if is_arithmetic(op) else "cast", op.dtype, is_exact, is_typed)


def operated(a: Range, b: Range, name: str, dtype: DType, is_exact: bool, is_typed: bool) -> Range:
    """The range of an operation's result. One that has a single operand is given it twice."""
    if name in _BY_WHOLE_VALUE and not fits(hull(a, b), dtypes.int64):
        if name not in ("floordiv", "truncdiv", "shr") or is_typed or _UNKNOWN in (a, b):
            a = b = _UNKNOWN  # an operand that 64 bits cannot hold may have wrapped
    bounds = OPERATIONS[name](a, b)
    if not within(bounds, _UNKNOWN) or (_UNKNOWN in (a, b) and name not in ("mod", "truncmod", "bitand")):
        bounds = _UNKNOWN
    return bounds if is_exact or fits(bounds, dtype) else (dtype.min, dtype.max)


def compared(a: Range, b: Range, name: str) -> Range:
    if not fits(hull(a, b), dtypes.int64):
        return 0, 1
    signs = {sign for sign, can in ((-1, a[0] < b[1]), (0, a[0] <= b[1] and b[0] <= a[1]), (1, a[1] > b[0])) if can}
    return int(signs <= _ORDERS[name]), int(not signs.isdisjoint(_ORDERS[name]))


def hull(*ranges: Range) -> Range:
    lows, highs = zip(*ranges)
    return min(lows), max(highs)


def counted(start: Range, stop: Range, step: Range) -> Range:
    low = start[0] if step[0] >= 0 else stop[0] + 1 if step[1] < 0 else min(start[0], stop[0] + 1)
    high = start[1] if step[1] <= 0 else stop[1] - 1 if step[0] > 0 else max(start[1], stop[1] - 1)
    return low, max(low, high)


def _magnitude(a: Range) -> int:
    return max(-a[0], a[1])


def _quotient(a: Range, b: Range) -> Range:
    if b[0] > 0:
        return min(a[0] // b[0], a[0] // b[1]), max(a[1] // b[0], a[1] // b[1])
    return hull(a, (0, 0)) if b[0] == 0 else (-_magnitude(a), _magnitude(a))


def _remainder(a: Range, b: Range) -> Range:
    if b[0] == b[1] > 0 and a[0] // b[0] == a[1] // b[0]:
        return a[0] % b[0], a[1] % b[0]
    most = max(b[1] - 1, 0)
    return min(b[0] + 1, 0), min(most, a[1]) if a[0] >= 0 else most


def _left_over(a: Range, b: Range) -> Range:
    most = max(_magnitude(b) - 1, 0)
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _powers_of_two(count: Range) -> Range:
    return 1 << min(max(count[0], 0), _BITS + 1), 1 << min(max(count[1], 0), _BITS + 1)


def _shifted_left(a: Range, count: Range) -> Range:
    bounds = product_range(a, _powers_of_two(count))
    return bounds if count[0] >= 0 else hull(bounds, (0, 0))


def _shifted_right(a: Range, count: Range) -> Range:
    bounds = _quotient(a, _powers_of_two(count))
    return bounds if count[0] >= 0 else hull(bounds, (-(a[0] < 0), 0))


def _power(base: Range, exponent: Range) -> Range:
    most = max(_magnitude(base), 1) ** min(max(exponent[1], 0), _BITS + 1)
    return 0 if base[0] >= 0 else -most, most


def _mixed_bits(a: Range, b: Range) -> Range:
    low, high = hull(a, b)
    span = 1 << max(high, ~low).bit_length()
    return 0 if low >= 0 else -span, span - 1


def _masked(a: Range, b: Range) -> Range:
    masks = [high for low, high in (a, b) if low >= 0]
    return (0, min(masks)) if masks else _mixed_bits(a, b)


OPERATIONS: dict[str, Callable[[Range, Range], Range]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "mul": product_range,
    "neg": lambda a, _: (-a[1], -a[0]),
    "invert": lambda a, _: (~a[1], ~a[0]),
    "abs": lambda a, _: (0, _magnitude(a)),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    **dict.fromkeys(("select", *COPIES), hull),
    "floordiv": _quotient,
    "mod": _remainder,
    "truncdiv": lambda a, b: hull(_quotient(a, b), (0, 0)) if a[0] < 0 else _quotient(a, b),
    "truncmod": _left_over,
    "shl": _shifted_left,
    "shr": _shifted_right,
    "pow": _power,
    "bitand": _masked,
    **dict.fromkeys(("bitor", "bitxor"), _mixed_bits),
}


class Assumption(NamedTuple):
    """That a value stays within limits, whatever the data is within `data`."""

    reading: Reading
    limits: Range
    data: Range = _UNKNOWN


class Grounds(NamedTuple):
    """What a proof is made from. `scalars` are its arguments, as they were traced."""

    assumptions: Mapping[Assumption, Loc | None]
    readings: Readings
    scalars: Sequence[Var]


def proof_of(assumptions: Mapping[Assumption, Loc | None], readings: Readings, scalars: Mapping[Var, Var]) -> Proof:
    """The check of a call. `scalars` gives, for each size and parameter as it was traced, what it is in the variant."""
    named: set[Name] = set()
    pending = [assumption.reading.expr for assumption in assumptions]
    for expr in pending:
        for name in (expr.variables | expr.loaded) - named:
            named.add(name)
            pending += readings.values.get(name) or [bound.expr for bound in readings.counters.get(name, ())]
    needed = [var for var in scalars if var in named]

    @functools.lru_cache(_REMEMBERED_CALLS)
    def broken(*bounds: Range) -> Assumption | None:
        known = dict(zip(needed, bounds, strict=True))
        ranges = {data: Ranges(readings, known, data) for data in {each.data for each in assumptions}}
        return next((each for each in assumptions if not within(ranges[each.data].of(each.reading), each.limits)), None)

    @functools.lru_cache(_REMEMBERED_CALLS)
    def holds_for_lengths(*lengths: int) -> bool:
        return not broken(*((1 << length >> 1, (1 << length) - 1) for length in lengths))

    @functools.lru_cache(_REMEMBERED_CALLS)
    def holds(*values: int) -> bool:
        """A repeated call costs one look-up, and most new ones two: sizes of one length in bits share a proof."""
        if min((0, *values)) == 0 and holds_for_lengths(*map(int.bit_length, values)):
            return True
        return not broken(*map(_neighbours, values)) or not broken(*zip(values, values))

    def refusal(*values: int) -> ArgumentError:
        assumption = broken(*zip(values, values))
        return past_64_bits(needed, values, assumptions[assumption] if assumption else None)

    return Proof(tuple(scalars[var] for var in needed), holds, refusal, Grounds(assumptions, readings, needed))


def past_64_bits(scalars: Sequence[Var], values: Sequence[object], loc: Loc | None) -> ArgumentError:
    sizes = ", ".join(f"{var.name} = {value}" for var, value in zip(scalars, values, strict=True))
    return ArgumentError(f"with {sizes}, {PAST_64_BITS}", loc)


def _neighbours(value: int) -> Range:
    """The numbers that begin with the same bits. They too share a proof, unless they are very near the limit."""
    rest = max(value.bit_length() - _LEADING_BITS, 0)
    return value >> rest << rest, value | (1 << rest) - 1
