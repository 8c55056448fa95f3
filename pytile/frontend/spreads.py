"""Decide who makes an atomic update: the block, once, or each thread for itself.

    T.atomic_add(y, x[0])        ->     for i in Parallel(n): atomic add y[i], x[0]
    T.atomic_add(y, x[tid])      ->     for i in range(n): atomic add y[i], x[tid]
    T.atomic_add(y[0], v.sum())  ->     for i in Parallel(1): atomic add y[0], total

An atomic on one element is each thread's own, unless an operand comes from what the block has worked out as a whole.

Whether an operand differs between threads can depend on statements that come later, so this waits for the trace to end.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from pytile import ir
from pytile.frontend.blocks import nest
from pytile.ir import Body, Stmt, Var
from pytile.irtools import dependence, visit
from pytile.irtools.dependence import Level


@dataclass(frozen=True, eq=False, slots=True)
class Spread(ir.Parallel):
    """An atomic at each element of a region. It never leaves the front end."""


def settle_spreads(body: Body, thread_ids: Sequence[Var], threads: int) -> Body:
    if not visit.contains(body, Spread):
        return body

    @cache
    def varying(role: ir.WarpRole | None) -> set[object]:
        """In a role, only its own threads need agree."""
        graph = dependence.Dependences(body, thread_ids, threads, role)
        return dependence.reached((Level.WARP, Level.THREAD), graph.edges) if role else graph.dependents()

    def settle(stmt: Stmt, role: ir.WarpRole | None = None) -> Body | None:
        if isinstance(stmt, ir.WarpRole):
            return (visit.map_bodies(stmt, visit.rewrite, partial(settle, role=stmt)),)
        if not isinstance(stmt, Spread):
            return None
        if varying(role).isdisjoint(dependence.inputs(stmt)):
            return (ir.Parallel(stmt.vars, stmt.extents, stmt.body, loc=stmt.loc),)
        return nest(stmt.vars, stmt.extents, stmt.body, stmt.loc)

    return visit.rewrite(body, settle)


def settle_totals(body: Body, totals: Collection[ir.Buffer], thread_ids: Sequence[Var], threads: int) -> Body:
    """The block makes once an atomic whose threads all have one operand from a tile value, or from one of `totals`."""
    if not visit.contains(body, ir.Atomic):
        return body
    stmts = visit.walk(body)
    whole = [s.buffer for s in stmts if type(s) is ir.Allocate and s.buffer.scope == "fragment" and s.buffer.scratch]
    flows: list[tuple[object, object]] = []
    for stmt in stmts:
        if isinstance(stmt, ir.Let) or (isinstance(stmt, ir.Store) and stmt.buffer.scope == "local"):
            made = stmt.var if isinstance(stmt, ir.Let) else stmt.buffer
            flows += [(source, made) for source in dependence.sources(stmt.value)]
    derived = dependence.reached((*whole, *totals), flows)
    varying = dependence.reached((Level.WARP, Level.THREAD), dependence.Dependences(body, thread_ids, threads).edges)
    found: list[ir.Atomic] = []

    def block(stmts: Body) -> Iterator[Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.Atomic) and stmt.kind != "load":
                sources = dependence.sources(*visit.operands(stmt))
                if varying.isdisjoint(sources) and not derived.isdisjoint(sources):
                    found.append(stmt)
                    yield from _once(stmt)
                    continue
            yield stmt if isinstance(stmt, ir.Parallel) or stmt in varying else visit.map_bodies(stmt, block)

    body = tuple(block(body))
    return settle_totals(body, totals, thread_ids, threads) if any(each.result for each in found) else body


def _once(atomic: ir.Atomic) -> Body:
    """Every thread gets the old value."""
    point, loc = (Var("i"),), atomic.loc
    if not (result := atomic.result):
        return (ir.Parallel(point, (ir.ONE,), (atomic,), loc=loc),)
    old = Var("old", result.dtype)
    held = replace(ir.on_chip("old", old.dtype, (1,), "fragment"), scratch=True, is_value=True)
    loop = ir.Parallel(point, (ir.ONE,), (replace(atomic, result=old), ir.Store(held, point, old, loc=loc)), loc=loc)
    return ir.Allocate(held, loc=loc), loop, ir.Let(result, ir.Load(held, (ir.ZERO,)), loc=loc)
