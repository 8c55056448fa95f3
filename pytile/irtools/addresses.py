"""What a program does with addresses that come from outside, to memory that no call can see or copy.

An address that the program takes of its own tensor is none of those. It is good on a copy, as long as the call lasts.
"""

from __future__ import annotations

from typing import NamedTuple

from pytile import ir
from pytile.ir import Expr, Var
from pytile.irtools import visit


class Outside(NamedTuple):
    """The accesses through such addresses, each with its statement, and the stores of the program's own addresses."""

    accesses: list[tuple[ir.Stmt, ir.Access]]
    stores: list[ir.Stmt]

    @property
    def first(self) -> ir.Stmt | None:
        """A statement that would be wrong on copies of the arrays."""
        return next(iter([*(stmt for stmt, _ in self.accesses), *self.stores]), None)

    @property
    def write(self) -> ir.Stmt | None:
        return next((stmt for stmt, access in self.accesses if access.writes), None)

    @property
    def update(self) -> ir.Stmt | None:
        """A write to a tensor that is also read, which a second run would not merely repeat."""
        read = {access.buffer for _, access in self.accesses if access.reads}
        return next((stmt for stmt, access in self.accesses if access.writes and access.buffer in read), None)


def outside(program: ir.Program) -> Outside:
    own: set[Var] = set()
    found = Outside([], [])

    def is_own(expr: Expr) -> bool:
        return any(map(is_own, expr.args)) if isinstance(expr, ir.Op) else expr in own

    for stmt in visit.walk(program.body):
        if isinstance(stmt, ir.Call) and stmt.name == "address_of" and stmt.result:
            own.add(stmt.result)
        elif own and isinstance(stmt, ir.Let) and is_own(stmt.value):
            own.add(stmt.var)
        elif own and isinstance(stmt, (ir.Store, ir.Atomic)) and stmt.value and stmt.value.dtype.bits == 64:
            found.stores.extend([stmt] * is_own(stmt.value))
        if indirect := [access for access in visit.own_accesses(stmt) if access.buffer.is_indirect]:
            starts = _starts(stmt)
            found.accesses.extend((stmt, access) for access in indirect if not is_own(starts[access.buffer]))
    return found


def _starts(stmt: ir.Stmt) -> dict[ir.Buffer, Expr]:
    """The address of each indirect tensor that a statement uses."""
    found: dict[ir.Buffer, Expr] = {}

    def note(buffer: ir.Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        if buffer.is_indirect:
            found[buffer] = indices[0]
        return buffer, indices

    visit.redirect([visit.map_bodies(stmt, lambda body: ())], note)
    return found
