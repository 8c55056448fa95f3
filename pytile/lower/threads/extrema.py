"""Take a thread's maximum or minimum of many values in a tree, in a kernel with wgmma.

    for v in unrolled(16):                 for v in unrolled(4):
        m = max(m, s[v])           ->          m = max(m, max(max(s[4 * v], s[4 * v + 1]), max(s[4 * v + 2], ...)))

Each step of a chain waits for the one before, and such a kernel has too few warps to fill those waits. NVRTC keeps the
order that it is given, though no order changes an extremum.
"""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_EXTREMA = "max", "min", "max_nan", "min_nan"
_LEAVES = 4


@lowering_pass(requires="addresses", provides="extrema", on=ir.Call, switches="overlap_gemms")
def branch_extrema(body: Body, ctx: Context) -> Body:
    return visit.rewrite(body, lambda stmt: _in_trees(stmt, ctx)) if visit.calls(body, Trait.WGMMA) else body


def _in_trees(loop: Stmt, ctx: Context) -> Body | None:
    if not isinstance(loop, ir.For) or not (trips := build.unrolled_trips(loop)) or trips % _LEAVES:
        return None
    store = loop.body[0] if len(loop.body) == 1 else None
    if not (isinstance(store, ir.Store) and isinstance(step := store.value, ir.Op) and step.name in _EXTREMA):
        return None
    so_far, term = step.args
    if (
        so_far != ir.Load(store.buffer, store.indices)
        or loop.var in so_far.variables
        or not visit.is_pure(*store.indices)
    ):
        return None
    if any(buffer.scope != "local" for buffer in step.loaded) or store.buffer.storage in {
        b.storage for b in term.loaded
    }:
        return None

    def tree(first: Expr, count: int) -> Expr:
        if count == 1:
            return visit.substitute(term, {loop.var: ir.cast(first, loop.var.dtype)})
        return visit.with_children(step, (tree(first, count // 2), tree(first + count // 2, count // 2)))

    def group(number: Expr) -> Body:
        return (replace(store, value=visit.with_children(step, (so_far, tree(number * _LEAVES, _LEAVES)))),)

    return tuple(replace(stmt, loc=loop.loc) for stmt in build.repeat(ctx, loop.var.name, trips // _LEAVES, group))
