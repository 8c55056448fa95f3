"""In TileLang, an index that is provably negative counts from the end, though it is no constant.

    for i in range(4): y[i] = x[-i - 1]        ->        for i in range(4): y[i] = x[-i - 1 + 16]

One that is negative only sometimes is out of bounds, as in pytile.
"""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.frontend.launches import Launch
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Facts, negate


def count_from_the_end(launch: Launch, body: Body) -> Body:
    facts = Facts()
    facts.declare_below(launch.blocks + launch.thread_ids, (*launch.grid, *map(ir.const, launch.threads)))
    return _in_body(body, facts)


def _in_body(body: Body, facts: Facts) -> Body:
    return tuple([_in_stmt(stmt, facts) for stmt in body])


def _in_stmt(stmt: Stmt, facts: Facts) -> Stmt:
    def wrapped(buffer: Buffer, indices: tuple[Expr, ...], spans: tuple[ir.Span, ...] = ()) -> tuple[Expr, ...]:
        """A region moves only if all of it is before the start; otherwise it is a halo."""
        ends = {span.axis: indices[span.axis] + (span.extent - 1) * span.step for span in spans if span.step > 0}
        before = [facts.bounds(ends.get(axis, index))[1] < 0 for axis, index in enumerate(indices)]
        if not any(before):
            return indices
        return tuple(index + size if moves else index for index, size, moves in zip(indices, buffer.shape, before))

    def element(node: ir.Load | ir.Address) -> Expr:
        indices = wrapped(node.buffer, node.indices)
        return node if indices is node.indices else type(node)(node.buffer, indices)

    def region(box: Region) -> Region:
        origin = wrapped(box.buffer, box.origin, box.spans)
        return box if origin is box.origin else Region(box.buffer, origin, box.spans)

    stmt = visit.map_operands(stmt, lambda expr: visit.map_elements(expr, element), region)
    facts.declare_defined(stmt)
    if isinstance(stmt, (ir.Store, ir.Atomic)):
        indices = wrapped(stmt.buffer, stmt.indices)
        return stmt if indices is stmt.indices else replace(stmt, indices=indices)
    if isinstance(stmt, ir.If):
        then, otherwise = facts.assuming(stmt.condition), facts.assuming(negate(stmt.condition))
        return replace(stmt, then=_in_body(stmt.then, then), otherwise=_in_body(stmt.otherwise, otherwise))
    return visit.map_bodies(stmt, _in_body, facts)
