"""Let a tile operation depend on a value on which the threads may well agree, though nothing shows it.

    n = extern()                        n = extern()
    for k in range(n):          ->      if tid == 0: cell = n
        Copy(x[k], tile)                agreed = cell; assert n == agreed
                                        for k in range(agreed): Copy(x[k], tile)

Such values are the results of calls and shuffles, and variables that also hold other things. An atomic load needs no
assertion: that all threads see what the first does is one of the ways in which it can go.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import dependence, visit
from pytile.irtools.arith import Linear, is_index
from pytile.irtools.dependence import Level
from pytile.lower.analysis.uniformity import Uniformity, uniformity, uniformity_with, varies
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="indices", analyses="uniformity", provides="agreement", per_role=True)
def agree_on_values(body: Body, ctx: Context) -> Body:
    if not any(varies(ctx, *_deciding(stmt)) for stmt in _around_tiles(body)):
        return body
    known, refused = ctx.analysis(uniformity), set[Stmt]()
    body, known = _with_loads_broadcast(body, known, ctx)
    while doubtful := [s for s in _around_tiles(body) if s not in refused and known.varies(*_deciding(s))]:
        stmt = doubtful[0]
        if _plainly_differ(_deciding(stmt), body, known):
            refused.update(visit.walk([stmt]))  # by `check_convergence`
        else:
            body = _with_agreement(body, stmt, known, ctx)
            known = uniformity_with(body, ctx)
    return body


def _around_tiles(body: Body) -> Iterator[Stmt]:
    """The tile operations, and the branches and loops that hold them."""
    for stmt in body:
        if isinstance(stmt, ir.BLOCK_WIDE):
            yield from [] if isinstance(stmt, ir.TmaLoad) and stmt.leaders else [stmt]
        elif inside := [each for inner in visit.bodies(stmt) for each in _around_tiles(inner)]:
            yield from (stmt, *inside)


def _deciding(stmt: Stmt) -> list[Expr]:
    return visit.operands(stmt) if isinstance(stmt, ir.BLOCK_WIDE) else dependence.deciders(stmt)


def _broadcast(value: Expr, agreed: Var, at: Stmt, ctx: Context, first: Body = ()) -> Body:
    """The first thread runs `first`, and passes a value on. Later passes place the barriers."""
    cell = ir.Buffer("agreed", value.dtype, (ir.ONE,), "shared", scratch=True)
    post = ir.If(ir.equal(ctx.thread, 0), (*first, ir.Store(cell, (ir.ZERO,), value, loc=at.loc)), loc=at.loc)
    return ir.Allocate(cell, loc=at.loc), post, ir.Let(agreed, ir.Load(cell, (ir.ZERO,)), loc=at.loc)


def _with_loads_broadcast(body: Body, known: Uniformity, ctx: Context) -> tuple[Body, Uniformity]:
    """For the atomic loads that tile operations depend on, if all threads then make them together, at one address."""
    needed = known.graph.prerequisites(*(expr for stmt in _around_tiles(body) for expr in _deciding(stmt)))
    loads = {s for s in visit.walk(body) if isinstance(s, ir.Atomic) and s.kind == "load" and s.result in needed}

    def once(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.Atomic) or stmt not in loads or not stmt.result:
            return None
        seen = Var(stmt.result.name, stmt.result.dtype)
        return _broadcast(seen, stmt.result, stmt, ctx, (replace(stmt, result=seen),))

    while loads:
        found = uniformity_with(new := visit.rewrite(body, once), ctx)
        if not (apart := {load for load in loads if found.varies(*visit.defined(load), *visit.operands(load))}):
            return new, found
        loads -= apart
    return body, known


def _plainly_differ(values: Sequence[Expr], body: Body, known: Uniformity) -> bool:
    """Whether one comes from the thread's index or an atomic update: not by a call, nor by a variable set anew."""
    stmts = visit.walk(body)
    calls: set[object] = {stmt.result for stmt in stmts if isinstance(stmt, ir.Call)}
    calls |= {stmt.result for stmt in stmts if isinstance(stmt, ir.Atomic) and stmt.kind == "load"}
    calls |= {s.var for s in stmts if isinstance(s, ir.Let) and not calls.isdisjoint(s.value.variables)}

    def following(stops: set[object]) -> set[object]:
        edges = [edge for edge in known.graph.edges if edge[1] not in stops and edge[1] not in known.alike]
        return dependence.reached((Level.THREAD, Level.WARP), edges)

    def is_among(value: Expr, personal: set[object]) -> bool:
        return calls.isdisjoint(value.variables) and not personal.isdisjoint(dependence.sources(value))

    personal, met, reset = following(calls), set[object](), set[object]()
    parted = {*visit.walk(stmt for stmt in stmts if stmt in personal)}
    for store in (stmt for stmt in stmts if isinstance(stmt, ir.Store) and stmt.buffer.scope == "local"):
        is_initial = store.buffer.size == 1 and store.buffer not in met
        if not (is_initial or isinstance(store.value, ir.Const) or store in parted or is_among(store.value, personal)):
            reset.add(store.buffer)
        met.add(store.buffer)
    personal = following(calls | reset)
    return any(is_among(value, personal) for value in values)


def _with_agreement(body: Body, doubtful: Stmt, known: Uniformity, ctx: Context) -> Body:
    """`body` with agreed values for all that decides a statement, the conditions of a loop's jumps among them."""
    text = "the threads compare a value that a tile operation depends on, since nothing shows that they agree"
    ctx.remark("value-compared", doubtful.loc, text, True)

    def settled(stmt: Stmt) -> Body:
        steps: list[Stmt] = []

        def agreed(value: Expr) -> Expr:
            own, first = Var("own", value.dtype), Var("agreed", value.dtype)
            same = ir.op("eq", own, first)
            if value.dtype.is_float:
                same = ir.op("or", same, ir.all_of(ir.op("ne", own, own), ir.op("ne", first, first)))
            message = "a tile operation depends on a value that differs between the threads"
            steps.append(ir.Let(own, value, loc=stmt.loc))
            steps.extend((*_broadcast(own, first, stmt, ctx), ir.Assert(same, message, loc=stmt.loc)))
            return first

        def operand(expr: Expr) -> Expr:
            if not known.varies(expr):
                return expr
            if not is_index(expr.dtype):
                return agreed(expr)
            whole = ctx.facts.linear(expr)  # what divides the doubtful part still shows
            part = Linear({atom: factor for atom, factor in whole.terms.items() if known.varies(atom)})
            unit = part.content or 1
            first = agreed(part.divided(unit)[0].build(expr.dtype))
            return whole.plus(part, -1).plus(Linear({first: unit})).build(expr.dtype)

        new = visit.map_operands(stmt, operand)
        if not isinstance(stmt, ir.BLOCK_WIDE) and (stmt is not doubtful or not isinstance(stmt, ir.If)):
            new = visit.map_bodies(new, visit.rewrite, exits)
        return *steps, new

    def exits(stmt: Stmt) -> Body:
        return settled(stmt) if isinstance(stmt, ir.If) and visit.jumps_out([stmt]) else (stmt,)

    return visit.rewrite(body, lambda stmt: settled(stmt) if stmt is doubtful else None)
