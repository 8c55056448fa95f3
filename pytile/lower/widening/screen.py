"""One cheap pass of intervals, which spares most programs, and most statements of the others, the rest of `widen`.

Where no operation can leave its type, it does not matter which are exact and which wrap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pytile import ir
from pytile.ir import Expr, Op, Var
from pytile.irtools import visit
from pytile.irtools.arith import Range, is_index
from pytile.lower.widening.ranges import OPERATIONS, counted, hull
from pytile.lower.widening.readings import MARKS, Name, counters, is_join


class _MayOverflow(Exception):
    pass


def find_doubts(program: ir.Program, sizes: Mapping[Var, Range]) -> set[ir.Stmt | Name]:
    """The statements, names and tensors that rest on a value which some data or scalars may take out of its type."""
    known: dict[Any, Range] = {**sizes}
    doubts: set[ir.Stmt | Name] = set()

    def ranges(exprs: Sequence[Expr]) -> list[Range]:
        if doubts and not all(doubts.isdisjoint(expr.variables) and doubts.isdisjoint(expr.loaded) for expr in exprs):
            raise _MayOverflow
        return [_range(expr, known) for expr in exprs]

    for stmt in visit.walk(program.body):
        cell = stmt.buffer if type(stmt) is ir.Store and is_join(stmt.buffer) else None
        try:
            bounds = ranges(visit.operands(stmt))
        except _MayOverflow:
            names = [cell] if cell else visit.defined(stmt)
            doubts.update((stmt, *(name for name in names if is_index(name.dtype))))
            continue
        if type(stmt) is ir.Let:
            known[stmt.var] = bounds[0]
        elif cell:
            known[cell] = hull(bounds[0], known.get(cell, bounds[0]))
        for var, start, stop, step in counters(stmt):
            known[var] = counted(_range(start, known), _range(stop, known), _range(step, known))
    for tensor in tensors_and_views(program):
        if visit.variables(*tensor.shape, *tensor.strides):
            is_dense = tensor.strides == ir.dense_strides(tensor.shape)  # then the launcher checks the whole size
            try:
                ranges(tensor.shape if is_dense else tensor.shape + tensor.strides)
            except _MayOverflow:
                doubts.add(tensor)
    return doubts


def tensors_and_views(program: ir.Program) -> dict[ir.Buffer, None]:
    used = [access.buffer for access in visit.accesses(program.body) if access.buffer.scope == "global"]
    return dict.fromkeys((*program.tensors, *used))


def _range(expr: Expr, known: Mapping[Name, Range]) -> Range:
    """Of an integer or a bool. Any other expression is only searched, and its range means nothing."""
    dtype = expr.dtype
    if type(expr) is Var:
        found = known.get(expr)
    elif type(expr) is ir.Const:
        return expr.value, expr.value  # type: ignore[return-value]
    elif type(expr) is Op:
        found = _of_operation(expr, known)
    else:
        for index in visit.children(expr):
            _range(index, known)
        found = known.get(expr.buffer) if type(expr) is ir.Load else None
    return found or ((0, 0) if dtype.is_float else (dtype.min, dtype.max))


def _of_operation(op: Op, known: Mapping[Name, Range]) -> Range | None:
    operands, dtype = [_range(arg, known) for arg in op.args], op.dtype
    if not is_index(dtype) or op.args[-1].dtype.is_float:
        return None
    if op.name in MARKS:
        raise _MayOverflow  # only `widen` removes them
    if op.name not in OPERATIONS:
        return None
    low, high = OPERATIONS[op.name](operands[op.name == "select"], operands[-1])
    if low < dtype.min or high > dtype.max:
        raise _MayOverflow
    return low, high
