"""Whether a kernel's blocks may run in any order."""

from __future__ import annotations

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body
from pytile.irtools import visit

_PLAIN = *ir.BLOCK_WIDE, ir.Let, ir.Allocate, ir.Store, ir.If, ir.For, ir.Break, ir.Continue, ir.Barrier


def are_independent(body: Body) -> bool:
    """Whether no block that runs these statements can wait for another, or see when it started."""
    return all(map(_is_plain, visit.walk(body)))


def _is_plain(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Atomic):
        return not (stmt.result or stmt.orders)
    return isinstance(stmt, _PLAIN) or Trait.HINT in stmt.traits
