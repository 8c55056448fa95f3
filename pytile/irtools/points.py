"""Which elements a statement's accesses reach, found by trying every value of the variables around them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core.conversions import scalar
from pytile.core.operators import evaluate
from pytile.ir import Access, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, negate

Ranges = Mapping[Var, range]
MAX_TRIED = 1 << 20  # combinations of values


class Use(NamedTuple):
    """An access, with the branches and the loops of constant bounds that lead to it.

    If it `is_sure`, it is made for every value in `ranges` under which `guard` holds.
    """

    access: Access
    guard: Expr = ir.TRUE
    ranges: Ranges = {}
    is_sure: bool = True

    def holds(self, values: dict[Var, Any]) -> tuple[Any, bool]:
        """Where the guard may hold, and whether the values decide that."""
        tests = conjuncts(self.guard)
        known = [test for test in tests if follows_from(values, test)]
        truths = np.broadcast_arrays(np.True_, *(index_values(test, values) for test in known))
        return np.logical_and.reduce(truths), len(known) == len(tests)


def index_values(expr: Expr, values: dict[Var, Any]) -> Any:
    """An expression's values over arrays of variable values. Other variables, and loads, count as 0."""
    if isinstance(expr, ir.Op):
        return evaluate(expr.name, [index_values(arg, values) for arg in expr.args], expr.dtype)
    if isinstance(expr, Var) and expr in values:
        return np.asarray(values[expr]).astype(expr.dtype.numpy)
    return scalar(expr.value if isinstance(expr, ir.Const) else 0, expr.dtype)


def follows_from(names: Iterable[Var], *exprs: Expr) -> bool:
    return visit.is_pure(*exprs) and visit.variables(*exprs).issubset(names)


def constant_range(loop: ir.For) -> range | None:
    start, stop, step = map(ir.static, (loop.start, loop.stop, loop.step))
    return range(start, stop, step) if start is not None and stop is not None and step else None


def every_value(ranges: Ranges, most: int = MAX_TRIED, trailing: int = 0) -> dict[Var, Any] | None:
    """Each variable's values, along an axis of its own and before `trailing` more; None if there are too many."""
    if math.prod(map(len, ranges.values())) > most:
        return None
    axes = np.ix_(*(np.arange(each.start, each.stop, each.step) for each in ranges.values()), *[[0]] * trailing)
    return dict(zip(ranges, axes, strict=False))


def uses(body: Iterable[Stmt]) -> Iterator[Use]:
    """All the accesses of some statements."""
    return _uses(body, ir.TRUE, {}, True)


def _uses(body: Iterable[Stmt], guard: Expr, ranges: Ranges, is_sure: bool) -> Iterator[Use]:
    for stmt in body:
        for operand in visit.operands(stmt):
            yield from (Use(access, test, ranges, is_sure) for access, test in _loads(operand, guard))
        yield from (Use(access, guard, ranges, is_sure) for access in stmt.effects())
        if isinstance(stmt, ir.If):
            for side, test in ((stmt.then, stmt.condition), (stmt.otherwise, negate(stmt.condition))):
                yield from _uses(side, ir.all_of(guard, test), ranges, is_sure)
        for inner in () if isinstance(stmt, ir.If) else visit.bodies(stmt):
            own = _own_ranges(stmt)
            runs = own is not None and all(own.values()) and not visit.jumps_out(inner)
            yield from _uses(inner, guard, {**ranges, **(own or {})}, is_sure and runs)
        is_sure = is_sure and not visit.jumps_out([stmt])


def _own_ranges(stmt: Stmt) -> Ranges | None:
    if isinstance(stmt, ir.For) and (trips := constant_range(stmt)) is not None:
        return {stmt.var: trips}
    if isinstance(stmt, ir.Parallel) and all(isinstance(extent, ir.Const) for extent in stmt.extents):
        return {var: range(ir.static(extent) or 0) for var, extent in zip(stmt.vars, stmt.extents, strict=True)}
    return {} if isinstance(stmt, ir.ThreadCode) else None


def _loads(expr: Expr, guard: Expr) -> Iterator[tuple[Access, Expr]]:
    if isinstance(expr, ir.Load):
        yield Access(expr.buffer, expr.indices, True, False), guard
    elif isinstance(expr, ir.Address):
        yield Access(expr.buffer, None, expr.mode != "write", expr.mode != "read"), guard
    is_choice = isinstance(expr, ir.Op) and expr.name == "select"
    for position, child in enumerate(below := visit.children(expr)):
        if child.loaded or isinstance(child, ir.Address):
            test = (below[0], negate(below[0]))[position - 1] if is_choice and position else ir.TRUE
            yield from _loads(child, ir.all_of(guard, test))
