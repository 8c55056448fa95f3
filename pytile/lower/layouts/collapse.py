"""Merge a serial loop over a fragment's rows into the parallel loops inside it, where no trip needs another.

    for i in range(16):                           for i, j in Parallel(16, 256):
        for j in Parallel(256):           ->          f[i, j] = exp(f[i, j] - top[i])
            f[i, j] = exp(f[i, j] - top[i])

Every thread would otherwise have to hold a part of every row.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Stmt
from pytile.irtools import points, visit
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_PLAIN = ir.Let, ir.Allocate, ir.Store, ir.If, ir.For


@lowering_pass(requires="pinned_loops", analyses="uniformity", provides="collapsed_loops", on=ir.For, per_role=True)
def collapse_loops(body: Body, ctx: Context) -> Body:
    def collapse(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.For):
            return (stmt,) if isinstance(stmt, ir.BLOCK_WIDE) else None
        stmt = visit.map_bodies(stmt, visit.rewrite, collapse)
        if not (_walks_rows(stmt) and _is_independent(stmt, ctx)):
            return (stmt,)
        lets, loops = list[Stmt](), []
        for inner in stmt.body:
            if not isinstance(inner, ir.Parallel):
                lets.append(inner)
                continue
            fresh = {var: ir.Var(var.name, var.dtype) for var in (stmt.var, *visit.definitions(lets))}
            own = [replace(let, var=fresh[let.var]) for let in lets if isinstance(let, ir.Let)]
            loop = replace(inner, vars=(fresh[stmt.var], *inner.vars), extents=(stmt.stop, *inner.extents))
            loops.append(replace(loop, body=visit.substitute_in((*own, *inner.body), fresh)))
            for each in (loops[-1], *loops[-1].body[: len(own)]):
                ctx.facts.declare_defined(each)
        return loops

    return visit.rewrite(body, collapse)


def _walks_rows(loop: ir.For) -> bool:
    """Whether it holds only bindings and parallel loops, and counts along an axis of one of their fragments."""
    trips, inner = points.constant_range(loop), [stmt for stmt in loop.body if isinstance(stmt, ir.Parallel)]
    if not inner or not trips or trips != range(len(trips)) or len(trips) < 2 or loop.kind == "rolled":
        return False
    if not all(isinstance(stmt, (ir.Let, ir.Parallel)) for stmt in loop.body):
        return False
    rows = (a for a in visit.accesses(inner) if a.buffer.scope == "fragment" and loop.var in (a.indices or ()))
    return any(len(access.buffer.shape) > 1 for access in rows)


def _is_independent(loop: ir.For, ctx: Context) -> bool:
    """Whether each trip keeps to its own part of all that is written, and the loops could run one after another."""
    own = {loop.var, *visit.definitions(stmt for stmt in loop.body if isinstance(stmt, ir.Let))}
    written, accesses = visit.written(loop.body), visit.accesses(loop.body)
    for stmt in loop.body:
        if isinstance(stmt, ir.Let):
            is_plain = not any(ctx.may_change(buffer, written) for buffer in stmt.value.loaded)
        else:
            assert isinstance(stmt, ir.Parallel)
            is_plain = not (stmt.layout or stmt.reductions or stmt.asynchronous or is_personal(stmt, ctx))
            is_plain &= own.isdisjoint(visit.variables(*stmt.extents))
            is_plain &= all(isinstance(inner, _PLAIN) for inner in visit.walk(stmt.body))
        if not is_plain:
            return False
    inner = visit.definitions(loop.body)
    for buffer in {access.buffer for access in accesses if access.writes and access.buffer.scope != "local"}:
        same = [access for access in accesses if ctx.may_alias(access.buffer, buffer)]
        if buffer.is_indirect or any(access.buffer is not buffer or access.indices is None for access in same):
            return False
        columns = ({*column} for column in zip(*(access.indices or () for access in same), strict=True))
        fixed = (index for index, *others in columns if not others and visit.is_pure(index))
        steps = (step_along(ctx.facts.linear(index), loop.var) for index in fixed if inner.isdisjoint(index.variables))
        if not any(steps):
            return False
    return True
