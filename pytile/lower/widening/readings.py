"""Which int32 and int64 operations of a traced program are exact, and which wrap.

The trace gives each one the type that its operands promote to. What it means follows from where they came from:

    i * n // m             indices and sizes: exact, as Python's ints are
    key[i] * 31            data: wraps
    ids[i] * 4096 + j      data in a sum with an index: exact, the product included
    table[ids[i] * 4096]   data that addresses memory: exact
    byte[i] * 4 + j        unsigned or short data: wraps, unless the sum addresses memory or is compared
    (key[i] + i) >> 16     the bits of anything that holds data: wraps first

So one expression may have several values, and its `Use` says which is meant.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.errors import Loc
from pytile.ir import Buffer, Expr, Op, Var
from pytile.irtools import visit
from pytile.irtools.arith import DIVISIONS, is_index

# What a value is made from, as a set of bits. With none of them, it is made from Python's ints.
INDEX = 1  # a block, thread or loop variable, or a size
DATA = 2  # an element, a mutable scalar, or a value of some other type
PARAMETER = 4
CAST = 8  # an integer whose width the program has spelt out
PRODUCT = 16
NARROW = 32  # arithmetic on unsigned or short data
TYPED = DATA | PARAMETER | CAST

MARKS = frozenset({"typed", "untyped", "promoted"})  # what the trace says to this pass
COPIES = frozenset({"cast", "untyped", "promoted"})
RING = COPIES | {"add", "sub", "mul", "neg", "invert", "shl", "select"}  # low bits give low bits
BITWISE = frozenset({"bitand", "bitor", "bitxor"})
_BY_LEFT = frozenset({*DIVISIONS, "shl", "shr", "pow"})  # the right operand only says by how much
_ADDRESSING = RING | {"floordiv", "truncdiv", "min", "max", "abs", "bitor"}
_ARITHMETIC = _ADDRESSING | BITWISE | _BY_LEFT

Name = Var | Buffer  # what a `Let` binds, or the cell in which the sides of a branch join


class Use(IntEnum):
    VALUE = 0
    TERM = 1  # of an exact sum or product
    ADDRESS = 2


class Reading(NamedTuple):
    expr: Expr
    use: Use


class Counter(NamedTuple):
    """The bounds of a block, thread or loop variable."""

    start: Reading
    stop: Reading
    step: Reading


def name_of(expr: Expr) -> Name | None:
    return expr if type(expr) is Var else expr.buffer if type(expr) is ir.Load else None


def is_join(buffer: Buffer) -> bool:
    return buffer.joins and is_index(buffer.dtype)


def counters(stmt: ir.Stmt) -> list[tuple[Var, Expr, Expr, Expr]]:
    """The block, thread and loop variables that a statement binds, each with its start, stop and step."""
    if type(stmt) is ir.For:
        return [(stmt.var, stmt.start, stmt.stop, stmt.step)]
    if isinstance(stmt, (ir.Parallel, ir.Kernel)):
        extents = stmt.extents if isinstance(stmt, ir.Parallel) else (*stmt.grid, *map(ir.const, stmt.threads))
        return [(var, ir.ZERO, extent, ir.ONE) for var, extent in zip(visit.defined(stmt), extents, strict=True)]
    return []


class Readings:
    """The integers of one program. `values` has those that each name may have, in program order."""

    def __init__(self, program: ir.Program, cells: Mapping[Buffer, int] | None = None) -> None:
        """`cells` has the origins of buffers that are not to count as data."""
        self.values: dict[Name, list[Expr]] = {}
        self.counters: dict[Name, Counter] = {}
        self._origins: dict[Expr | Name, int] = {var: PARAMETER for var in program.params if isinstance(var, Var)}
        self._inferred = {size for size in program.sizes if size.name in program.inferred}
        self._origins.update({size: 0 if size in self._inferred else INDEX for size in program.sizes})
        self._origins.update((cells or {}).items())
        self._operands: dict[tuple[Op, Use], list[Reading]] = {}
        self.places: dict[Name, Loc | None] = {}  # of the `Let` statements
        self.thread_ids: set[Var] = set()
        for stmt in visit.walk(program.body):
            if isinstance(stmt, ir.Let) and is_index(stmt.var.dtype):
                self._define(stmt.var, stmt.value)
                self.places[stmt.var] = stmt.loc
            elif isinstance(stmt, ir.Store) and is_join(stmt.buffer):
                self._define(stmt.buffer, stmt.value)
            elif isinstance(stmt, ir.Kernel):
                self.thread_ids.update(stmt.thread_ids)
            for var, *bounds in counters(stmt):
                self.counters[var], self._origins[var] = Counter(*map(self.as_bound, bounds)), INDEX

    def _define(self, name: Name, value: Expr) -> None:
        values = self.values.pop(name, [])  # a cell goes after all that it is given
        self.values[name] = values if value in values else [*values, value]
        self._origins[name] = self._origins.get(name, 0) | self.origin(value)

    def as_bound(self, expr: Expr) -> Reading:
        """An extent, or a loop's bound. It is read as an index is, but a length such as `end - start` stays data."""
        return self.reading(expr, Use.VALUE if self.origin(expr) == DATA else Use.ADDRESS)

    def reading(self, expr: Expr, use: Use) -> Reading:
        """Only typed values have more than one reading."""
        return Reading(expr, use if use and self.origin(expr) & TYPED else Use.VALUE)

    def origin(self, expr: Expr) -> int:
        if type(expr) is ir.Const:
            return 0
        if type(expr) is not Op:
            return self._origins.get(name_of(expr) or expr, DATA)
        if (origin := self._origins.get(expr)) is None:
            origin = self._origins[expr] = self._origin_of_operation(expr)
        return origin

    def _origin_of_operation(self, op: Op) -> int:
        name, operands = op.name, op.args[op.name == "select" :]
        if name in MARKS:
            return CAST if name == "typed" else INDEX if name == "untyped" else self.origin(operands[0]) | NARROW
        if not is_arithmetic(op):
            return 0 if operands[0].dtype is dtypes.bool_ else DATA
        left, right = self.origin(operands[0]), self.origin(operands[-1])
        if self._inferred and not left | right and op.variables <= self._inferred:
            return 0  # Python worked it out, and the program saw only the result
        origin = left if name in _BY_LEFT and left & ~PRODUCT else left | right
        if name in ("mul", "shl"):
            return origin | PRODUCT
        if name in BITWISE and origin & TYPED and not _aligns(op):
            return DATA | origin & CAST
        return DATA | origin & CAST if name == "shr" and origin & (DATA | CAST) else origin

    def is_exact(self, op: Op, use: Use) -> bool:
        """Whether an operation gives what it would on Python's ints."""
        if not is_arithmetic(op):
            return False
        origin = self.origin(op)
        if origin & INDEX or not origin & TYPED:
            return True
        if origin & CAST or use is Use.VALUE:
            return False
        if use is Use.TERM:
            return op.name in RING and bool(origin & PRODUCT or not origin & DATA)
        return op.name in _ADDRESSING or _aligns(op) or (op.name == "shr" and bool(self.origin(op.args[0]) & INDEX))

    def operands(self, op: Op, use: Use) -> list[Reading]:
        """How an operation reads each of its operands."""
        if (found := self._operands.get((op, use))) is None:
            found = self._operands[op, use] = self._find_operands(op, use)
        return found

    def _find_operands(self, op: Op, use: Use) -> list[Reading]:
        if op.name == "promoted":
            return [Reading(op.args[use is Use.ADDRESS], use)]
        if op.name == "untyped" or not self.is_exact(op, use):
            return [Reading(arg, Use.VALUE) for arg in op.args]
        if op.name in RING or _aligns(op):
            uses = [max(use, Use.TERM)] * len(op.args)
        elif use is Use.ADDRESS and op.name not in ("mod", "truncmod"):
            uses = [use] * len(op.args)
        else:
            return self._beside_an_index(op)
        return list(map(self.reading, op.args, [uses[0], Use.VALUE] if op.name in ("shl", "shr") else uses))

    def _beside_an_index(self, op: Op) -> list[Reading]:
        """Arithmetic on scalar parameters alone is exact where it divides an index, or the other way round."""
        has_index = any(self.origin(arg) & INDEX for arg in op.args)
        return [self.as_number(arg) if has_index else Reading(arg, Use.VALUE) for arg in op.args]

    def as_number(self, expr: Expr) -> Reading:
        """What becomes a float, or is compared. Only its data wraps."""
        return self.reading(expr, Use.VALUE if self.origin(expr) & DATA else Use.ADDRESS)

    def compared(self, expr: Expr) -> Reading:
        """A guard on a sum of narrow data and an index sees the value that the index has."""
        origin = self.origin(expr)
        return Reading(expr, Use.ADDRESS) if origin & NARROW and origin & INDEX else self.as_number(expr)


def is_arithmetic(op: Op) -> bool:
    """Whether an int32 or int64 operation has a meaning apart from its type."""
    if op.name == "cast":
        return op.args[0].dtype is dtypes.int32 and op.dtype is dtypes.int64
    return op.name in _ARITHMETIC


def _aligns(op: Op) -> bool:
    """Whether it is like `offset & ~15`."""
    return op.name == "bitand" and (ir.static(op.args[1]) or 0) < 0
