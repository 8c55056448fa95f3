"""What is known of the host's values wherever a block of a kernel runs.

    assert n % 64 == 0                     n is n // 64 * 64
    blocks = ceildiv(n, 64)        ->      blocks == n // 64
    with Kernel(blocks) as bx:             bx < blocks

Host code evaluates every one of these conditions before it launches, so none is taken on trust.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pytile import ir
from pytile.ir import Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts, negate

_MAX_DEFINITIONS = 32  # an unrolled loop can chain thousands


def established(stmt: ir.Stmt) -> list[Expr]:
    """What holds after a statement of host code: an assertion, or a branch of nothing else."""
    if isinstance(stmt, ir.If) and all(isinstance(inner, ir.Assert) for inner in stmt.then):
        return [ir.op("or", negate(stmt.condition), each) for inner in stmt.then for each in established(inner)]
    return [stmt.condition] if isinstance(stmt, ir.Assert) else []


def facts_in(kernel: ir.Kernel, conditions: Iterable[Expr], values: Mapping[Var, Expr], facts: Facts) -> Facts:
    """`conditions` hold at the launch, and `values` define the host's integers."""
    grid = [(ir.less(block, extent), ir.less(0, extent)) for block, extent in zip(kernel.blocks, kernel.grid)]
    launched = facts.assuming(in_grid := ir.all_of(*(part for parts in grid for part in parts)))
    known = [launched.simplify(condition) for condition in conditions if visit.is_pure(condition)]
    named = list(visit.variables(*known, *visit.expressions([kernel])) & values.keys()) if values else []
    named.sort(key=list(values).index, reverse=True)
    for var in named:
        if len(known) < _MAX_DEFINITIONS:
            known.append(ir.equal(var, values[var]))
            named += [more for more in values if more in values[var].variables and more not in named]
    return facts.with_multiples(ir.all_of(*known)).assuming(in_grid) if known else launched
