"""Decide who makes an atomic update of a region: the block, once, or each thread for itself.

    T.atomic_add(y, x[0])        ->     for i in Parallel(n): atomic add y[i], x[0]
    T.atomic_add(y, x[tid])      ->     for i in range(n): atomic add y[i], x[tid]

Whether an operand differs between threads can depend on statements that come later, so this waits for the trace to end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytile import ir
from pytile.frontend.blocks import nest
from pytile.ir import Body, Stmt, Var
from pytile.irtools import dependence, visit


@dataclass(frozen=True, eq=False, slots=True)
class Spread(ir.Parallel):
    """An atomic at each element of a region. It never leaves the front end."""


def settle_spreads(body: Body, thread_ids: Sequence[Var], threads: int) -> Body:
    if not visit.contains(body, Spread):
        return body
    varying = dependence.Dependences(body, thread_ids, threads).dependents()

    def settle(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, Spread):
            return None
        if varying.isdisjoint(dependence.inputs(stmt)):
            return (ir.Parallel(stmt.vars, stmt.extents, stmt.body, loc=stmt.loc),)
        return nest(stmt.vars, stmt.extents, stmt.body, stmt.loc)

    return visit.rewrite(body, settle)
