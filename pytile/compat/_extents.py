"""TileLang gives a fragment the registers that the loops over it need, whatever shape it was declared with.

f = fragment([8])                              f = fragment([64])
for i in Parallel(64): f[i] = x[i]     ->      for i in Parallel(64): f[i] = x[i]
"""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.frontend.launches import Launch
from pytile.irtools import visit


def fit_fragments_to_loops(launch: Launch, body: ir.Body) -> ir.Body:
    stmts, shapes = visit.walk(body), dict[ir.Buffer, tuple[int, ...]]()
    for loop in (stmt for stmt in stmts if isinstance(stmt, ir.Parallel)):
        reach: dict[ir.Expr, int] = {var: ir.static(n) or 0 for var, n in zip(loop.vars, loop.extents, strict=True)}
        for store in (stmt for stmt in loop.body if isinstance(stmt, ir.Store) and stmt.buffer.scope == "fragment"):
            old = shapes.get(store.buffer, store.buffer.extents)
            if (new := tuple(max(n, reach.get(at, 0)) for n, at in zip(old, store.indices, strict=True))) != old:
                shapes[store.buffer] = new
    if not shapes:
        return body
    # A tile operation, a pointer, a view and a layout each mean the shape that was declared.
    wholes = (
        a for stmt in stmts for a in visit.own_accesses(stmt) if a.indices is None or a.buffer.storage is not a.buffer
    )
    fixed = {*launch.pins.layouts, *(access.buffer.storage for access in wholes)}
    grown = {f: replace(f, shape=tuple(map(ir.const, shape))) for f, shape in shapes.items() if f.storage not in fixed}
    return visit.rename(body, grown)
