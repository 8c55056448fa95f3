"""Put one statement under a condition."""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit


def guarded(stmt: Stmt, condition: Expr) -> Body:
    """Run a statement only under `condition`, leaving what it defines in scope: as 0, where it did not run."""
    if condition == ir.TRUE or isinstance(stmt, ir.Allocate):
        return (stmt,)
    if isinstance(stmt, ir.Let):
        if visit.is_pure(stmt.value):
            return (stmt,)
        return (replace(stmt, value=ir.op("select", condition, stmt.value, ir.const(0, stmt.var.dtype))),)
    if isinstance(stmt, (ir.Atomic, ir.Call)) and stmt.result is not None:
        inner = Var(stmt.result.name, stmt.result.dtype)
        cell = Buffer(stmt.result.name, inner.dtype, (), "local")
        return (
            ir.Allocate(cell, zeroed=True, loc=stmt.loc),
            ir.If(condition, (replace(stmt, result=inner), ir.Store(cell, (), inner)), loc=stmt.loc),
            ir.Let(stmt.result, ir.Load(cell, ()), loc=stmt.loc),
        )
    return (ir.If(condition, (stmt,), loc=stmt.loc),)
