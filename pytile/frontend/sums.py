"""Make a sum of the updates that several points of a parallel loop make to one element of a fragment.

    for i, j in Parallel(64, 64):               for i, j in Parallel(64, 64):
        part[i, j % 2] += x[i, j]       ->          atomic add part[i, j % 2], x[i, j]

That is a reducer's update. It needs the loop to do nothing else with the fragment.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pytile import ir
from pytile.core.operators import evaluate
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit

_MAX_POINTS = 1 << 18


def settle_sums(body: Body) -> Body:
    def rule(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        stores = (s for s in visit.walk(stmt.body) if isinstance(s, ir.Store) and s.buffer.scope == "fragment")
        sums = {s: atomic for s in stores if s.indices != stmt.vars and (atomic := _as_sum(s, stmt))}
        return visit.rewrite([stmt], lambda each: (sums[each],) if each in sums else None) if sums else (stmt,)

    return visit.rewrite(body, rule)


def _as_sum(store: ir.Store, loop: ir.Parallel) -> Stmt | None:
    value, old = store.value, ir.Load(store.buffer, store.indices)
    if not isinstance(value, ir.Op) or value.name not in ("add", "sub") or value.args[0] != old:
        return None
    uses = [access for access in visit.accesses(loop.body) if access.buffer is store.buffer]
    if len(uses) > 2 or store.buffer.dtype.bytes < 4 or not _points_meet(store, loop):
        return None
    term = value.args[1] if value.name == "add" else ir.op("neg", value.args[1])
    return ir.Atomic("add", store.buffer, store.indices, term, loc=store.loc)


def _points_meet(store: ir.Store, loop: ir.Parallel) -> bool:
    """Whether an unconditional store's indices follow from the point alone, and are equal at two points."""
    shape = [ir.static(extent) or 0 for extent in loop.extents]
    if store not in loop.body or not 1 < math.prod(shape) <= _MAX_POINTS:
        return False
    known: dict[Expr, Any] = {
        var: axis.astype(var.dtype.numpy) for var, axis in zip(loop.vars, np.indices(shape), strict=True)
    }
    names: dict[Expr, Expr] = {stmt.var: stmt.value for stmt in loop.body if isinstance(stmt, ir.Let)}

    def values(expr: Expr) -> Any:
        if isinstance(expr, ir.Op):
            return evaluate(expr.name, [values(arg) for arg in expr.args], expr.dtype)
        if isinstance(expr, ir.Const):
            return expr.dtype.numpy.type(expr.value)
        if expr not in known and expr in names:
            known[expr] = values(names[expr])
        return known[expr]

    place = np.zeros(shape, np.int64)
    try:
        for index, extent in zip(store.indices, store.buffer.extents, strict=True):
            place = place * extent + values(index)
    except KeyError:  # a load, or a variable from outside
        return False
    return len(np.unique(place)) < place.size
