"""Expressions that the host can evaluate from a call's arguments alone, and checks of them."""

from __future__ import annotations

from collections.abc import Iterable

from pytile import ir
from pytile.errors import FailedCheck
from pytile.frontend.blocks import Block
from pytile.frontend.builder import current
from pytile.irtools import arith, visit


def in_sizes(expr: ir.Expr, others: Iterable[ir.Var] = ()) -> ir.Expr | None:
    """`expr` in terms of T.dynamic sizes, scalar parameters and `others`; None if it depends on anything else."""
    builder = current()
    *_, expr = builder.expansions(expr)
    known = {*builder.sizes, *builder.parameters.declared.values(), *others}
    return expr if visit.is_pure(expr) and visit.variables(expr) <= known else None


def host_block() -> Block:
    """The innermost block of host code around this point that may not run to its end, or else the whole function."""
    builder = current()
    start = builder.launch.block if builder.launch else builder.block
    conditional = (block for block in start.outwards() if block.kind != "kernel" and (block.runtime or block.has_exits))
    return next(conditional, builder.root)


def require(holds: ir.Expr, message: str) -> None:
    """Check a condition on sizes: now if that settles it, and else on the host, before the launch."""
    builder = current()
    if type(holds) is not ir.Const:
        facts = arith.Facts()
        for tensor in builder.parameters.declared.values():
            for extent in tensor.shape if isinstance(tensor, ir.Buffer) else ():
                if isinstance(extent, ir.Var):
                    facts.declare(extent, 0, extent.dtype.max)
        holds = facts.simplify(holds)
    if holds == ir.FALSE:
        raise FailedCheck(message)
    if holds != ir.TRUE:
        builder.insert(builder.mark(host_block()), ir.Assert, holds, message)
