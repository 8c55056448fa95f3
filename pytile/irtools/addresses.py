"""Whether a program would still be right on copies of its arrays, as a back end in other memory makes them."""

from __future__ import annotations

from pytile import ir
from pytile.ir import Expr, Var
from pytile.irtools import visit


def needing_originals(program: ir.Program) -> ir.Stmt | None:
    """The first statement that follows an address which came from outside, or that stores one for the outside.

    An address that the program takes of its own tensor leads to the copy, and is good for as long as the call lasts.
    """
    own: set[Var] = set()

    def is_own(expr: Expr) -> bool:
        return any(map(is_own, expr.args)) if isinstance(expr, ir.Op) else expr in own

    for stmt in visit.walk(program.body):
        if isinstance(stmt, ir.Call) and stmt.name == "address_of" and stmt.result:
            own.add(stmt.result)
        elif isinstance(stmt, ir.Let) and is_own(stmt.value):
            own.add(stmt.var)
        elif isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.value and stmt.value.dtype.bits == 64:
            if is_own(stmt.value):
                return stmt
        if not all(map(is_own, _starts(stmt))):
            return stmt
    return None


def _starts(stmt: ir.Stmt) -> list[Expr]:
    """The addresses of the indirect tensors that a statement uses."""
    found: list[Expr] = []

    def note(buffer: ir.Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        found.extend(indices[:1] if buffer.is_indirect else ())
        return buffer, indices

    visit.redirect([visit.map_bodies(stmt, lambda body: ())], note)
    return found
