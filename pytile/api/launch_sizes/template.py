"""Turn the constants of a tracked trace back into their formulas.

    with Kernel(3):  y[bx * 128 + i] = x[299 - i]      ->      with Kernel((n + 127) // 128):  ... = x[(n - 1) - i]

A *hole* is such a formula: an expression of those sizes alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from pytile import ir
from pytile.core.dtypes import int64
from pytile.core.options import Options
from pytile.errors import Loc
from pytile.frontend import tracked
from pytile.frontend.equivalence import same_program
from pytile.frontend.tracked import Formula, Size, Symbol
from pytile.irtools import visit

Sizes = Mapping[ir.Var, int]


def templated(program: ir.Program, values: Mapping[Symbol, int], free: Mapping[Symbol, ir.Var]) -> ir.Program:
    """The program with sizes for the `free` symbols. The others keep their `values`."""
    done: dict[int, Any] = {}

    def spelt(formula: Formula) -> Any:
        if type(formula) is not tuple:
            return free.get(formula, values[formula]) if type(formula) is Symbol else formula
        name, a, b = formula[0], spelt(formula[1]), spelt(formula[2])
        return tracked.OPERATIONS[name](a, b) if type(a) is type(b) is int else ir.index_op(name, a, b)

    def rebuilt(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = rebuild(node)
        return done[id(node)]

    def rebuild(node: Any) -> Any:
        kind = type(node)
        if kind is ir.Const and type(node.value) is Size:
            hole = spelt(node.value.formula)
            return ir.Const(+node.value, node.dtype) if type(hole) is int else ir.cast(hole, node.dtype)
        if kind is Size:
            return +node
        if isinstance(node, tuple):
            items = tuple(map(rebuilt, node))
            return node if all(a is b for a, b in zip(items, node)) else getattr(kind, "_make", tuple)(items)
        if not dataclasses.is_dataclass(kind) or kind in (ir.Var, ir.Const, Loc, Options):
            return node
        old = {field.name: getattr(node, field.name) for field in dataclasses.fields(kind) if field.init}
        new = {name: rebuilt(value) for name, value in old.items()}
        if kind is ir.Buffer and node.scope == "global" and node.strides == ir.dense_strides(node.shape):
            new["strides"] = node.strides if new["shape"] is node.shape else ir.dense_strides(new["shape"])
        return node if all(new[name] is old[name] for name in old) else kind(**new)

    return rebuilt(program)


def value_of(hole: ir.Expr, sizes: Sizes) -> int | None:
    """As Python works it out; None if it is no hole, or if a step passes 64 bits, which only Python's ints can."""
    if type(hole) is not ir.Op:
        return sizes.get(hole) if type(hole) is ir.Var else ir.static(hole)
    operands = [value_of(arg, sizes) for arg in hole.args]
    if None in operands or (hole.name in ("floordiv", "mod") and not operands[1]):
        return None
    value = operands[0] if hole.name == "cast" else tracked.OPERATIONS.get(hole.name, lambda *_: None)(*operands)
    return value if value is not None and int64.min <= value <= int64.max else None


def holes(expr: ir.Expr, sizes: Sizes) -> Iterator[ir.Expr]:
    if sizes.keys().isdisjoint(expr.variables):
        return
    if sizes.keys() >= expr.variables and value_of(expr, sizes) is not None:
        yield expr
    else:
        for child in visit.children(expr):
            yield from holes(child, sizes)


def gives(template: ir.Program, sizes: Sizes, program: ir.Program) -> bool:
    """Whether the template with these sizes is the program."""
    return same_program(template, program, lambda hole, constant: value_of(hole, sizes) == constant.value)


def first_difference(template: ir.Program, sizes: Sizes, program: ir.Program) -> Loc | None:
    """For a program that it does not give: the likely line."""

    def constants(expr: ir.Expr) -> list[object]:
        if (value := expr.value if type(expr) is ir.Const else value_of(expr, sizes)) is not None:
            return [repr(value)]
        return [each for child in visit.children(expr) for each in constants(child)]

    def outline(stmt: ir.Stmt) -> object:
        exprs = stmt.buffer.shape if isinstance(stmt, ir.Allocate) else visit.operands(stmt)
        return type(stmt), stmt.loc, list(map(constants, exprs))

    pairs = zip(visit.walk(template.body), visit.walk(program.body))
    return next((ours.loc for ours, theirs in pairs if outline(ours) != outline(theirs)), program.loc)
