"""Move what NVRTC would leave inside a loop or a branch, where it costs the most.

    for i in unrolled(32):                                part = b // n
        f[i] = g(x[b // n + i]) if p(i) else 1     ->     for i in unrolled(32):
                                                              loaded = x[part + i] if p(i) else 0
                                                              f[i] = g(loaded) if p(i) else 1

NVRTC does not take a division out of a loop, since it might trap. And a load whose value is used under
its own guard gets a branch, in which the thread waits for it before the next load can start. Nor does it
see that the trips of an unrolled loop repeat a guarded load, as where a tile's elements read one for their row.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import DIVISIONS, conjuncts, negate
from pytile.lower.build import unrolled_trips
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_KEPT_BYTES = 128  # of the loads that a thread makes ahead of an unrolled loop
_PLAIN = ir.For, ir.If, ir.Let, ir.Store, ir.Allocate


@lowering_pass(requires="scalars", provides="hoisted_divisions")
def hoist_divisions(body: Body, ctx: Context) -> Body:
    """Bind each division by a run-time integer before the outermost loop that it does not depend on."""

    def block(stmts: Body, names: dict[Expr, Expr]) -> Iterator[Stmt]:
        names = dict(names)
        for stmt in stmts:
            if not isinstance(stmt, ir.For):
                yield visit.map_bodies(stmt, block, names)
                continue
            if not _divides([stmt]):
                yield stmt
                continue
            inside = visit.definitions([stmt])
            lets: list[Stmt] = []

            def named(node: Expr, inside: set[Var] = inside, lets: list[Stmt] = lets) -> Expr:
                if _is_division(node) and node not in names and inside.isdisjoint(node.variables):
                    lets.append(let := ir.Let(Var("part", node.dtype), node))
                    names[node] = let.var
                return names.get(node, node)

            (loop,) = visit.map_exprs(
                [stmt], lambda expr: visit.transform(expr, named) if _has_division(expr) else expr
            )
            yield from (*lets, visit.map_bodies(loop, block, names))

    return tuple(block(body, {}))


def _divides(body: Iterable[Stmt]) -> bool:
    return any(map(_has_division, visit.expressions(body)))


def _has_division(expr: Expr) -> bool:
    return type(expr) is not Var and any(map(_is_division, visit.nodes(expr)))


def _is_division(node: Expr) -> bool:
    if type(node) is not ir.Op or node.name not in DIVISIONS or type(node.args[1]) is ir.Const:
        return False
    return node.dtype.is_integer and visit.is_pure(node)


@lowering_pass(requires="hoisted_divisions", provides="hoisted_loads")
def hoist_loads(body: Body, ctx: Context) -> Body:
    """Give each guarded load from global memory a binding of its own, unless it is all that its guard covers.

    One that each trip of an unrolled loop would repeat is made before that loop.
    """

    def statement(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, (ir.Store, ir.Let)):
            return None
        if not any(buffer.scope == "global" for operand in visit.operands(stmt) for buffer in operand.loaded):
            return (stmt,)
        lets: list[Stmt] = []

        def named(name: str, value: Expr) -> Var:
            lets.append(let := ir.Let(Var(name, value.dtype), value, loc=stmt.loc))
            return let.var

        def bound(load: Expr, guards: tuple[Expr, ...], default: Expr) -> Var:
            needed = ir.all_of(*(part for guard in guards for part in conjuncts(guard)))
            return named("loaded", ir.op("select", needed, load, default))

        def free(expr: Expr, guards: tuple[Expr, ...]) -> Expr:
            below = visit.children(expr)
            if not expr.loaded or (isinstance(expr, ir.Op) and expr.name in ("and", "or")):
                return expr
            if isinstance(expr, ir.Op) and expr.name == "select":
                test, then, otherwise = below
                is_bare = type(then) is ir.Load and otherwise == ir.const(0, expr.dtype)
                if not visit.is_pure(test) or (is_bare and not guards):
                    return expr
                if filled := _filled_load(then, otherwise):
                    inner, load, fill = filled
                    if inner != ir.TRUE:
                        fill = named("fill", ir.op("select", test, ir.const(0, fill.dtype), fill))
                    return ir.cast(bound(load, (*guards, test, inner), fill), expr.dtype)
                if is_bare and (loaded := free(then, (*guards, test))) is not then:
                    return loaded if isinstance(loaded, Var) else ir.op("select", test, loaded, otherwise)
                return ir.op("select", test, free(then, (*guards, test)), free(otherwise, (*guards, negate(test))))
            expr = visit.with_children(expr, [free(child, guards) for child in below])
            if guards and isinstance(expr, ir.Load) and expr.buffer.scope == "global":
                return bound(expr, guards, ir.const(0, expr.dtype))
            return expr

        freed = visit.map_operands(stmt, lambda expr: free(expr, ()))
        return (*lets, freed)

    def unrolled(stmt: Stmt) -> Body | None:
        if not (
            unrolled_trips(stmt)
            and any(buffer.scope == "global" for buffer in visit.loaded(*visit.expressions([stmt])))
        ):
            return None
        assert isinstance(stmt, ir.For)
        *ahead, loop = _with_repeated_loads_ahead(stmt, ctx)
        return *ahead, visit.map_bodies(loop, visit.rewrite, unrolled)

    return visit.rewrite(visit.rewrite(body, statement), unrolled)


def _with_repeated_loads_ahead(loop: ir.For, ctx: Context) -> Body:
    """Only those that every trip is sure to make. One that follows the variables of inner loops fills an array."""
    if unrolled_trips(loop) < 2 or not all(isinstance(stmt, _PLAIN) for stmt in visit.walk([loop])):
        return (loop,)
    inside, written = visit.definitions([loop]), visit.written([loop])
    ahead: list[Stmt] = []
    kept: dict[object, ir.Load] = {}

    def taken(expr: Expr, nest: tuple[ir.For, ...]) -> Expr:
        if not expr.loaded or not isinstance(expr, ir.Op) or expr.name in ("and", "or"):
            return expr
        if expr.name != "select":
            return visit.map_children(expr, lambda child: taken(child, nest))
        test, load, fill = expr.args
        if not (
            isinstance(load, ir.Load) and load.buffer.scope == "global" and visit.is_pure(test, fill, *load.indices)
        ):
            return visit.with_children(expr, (taken(test, nest), load, fill))
        followed = [each for each in nest if each.var in expr.variables]
        is_repeated = inside.intersection(expr.variables) == {each.var for each in followed}
        key = expr, *followed
        if key in kept or not is_repeated or ctx.may_change(load.buffer, written):
            return kept.get(key, expr)
        array = ir.on_chip(f"{load.buffer.name}_kept", expr.dtype, [math.prod(map(unrolled_trips, followed))], "local")
        if sum(each.size * each.dtype.bytes for each in (array, *(at.buffer for at in kept.values()))) > _KEPT_BYTES:
            return expr
        slot: Expr = ir.ZERO
        for each in followed:
            slot = slot * unrolled_trips(each) + ir.cast(each.var, slot.dtype)
        filling: Body = (ir.Store(array, (slot,), expr, loc=loop.loc),)
        for each in reversed(followed):
            var = replace(each.var)
            ctx.facts.declare(var, 0, unrolled_trips(each) - 1)
            filling = (replace(each, var=var, body=visit.substitute_in(filling, {each.var: var})),)
        ahead.extend((ir.Allocate(array, loc=loop.loc), *filling))
        return kept.setdefault(key, ir.Load(array, (slot,)))

    def block(stmts: Body, nest: tuple[ir.For, ...]) -> Iterator[Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.For):
                yield visit.map_bodies(stmt, block, (*nest, stmt)) if unrolled_trips(stmt) else stmt
            else:
                yield visit.map_operands(stmt, lambda expr: taken(expr, nest))

    changed = visit.map_bodies(loop, block, ())
    return *ahead, changed


def _filled_load(then: Expr, otherwise: Expr) -> tuple[Expr, ir.Load, Expr] | None:
    """(its own guard, the load, the constant in its dtype), for a choice between a load and a constant other than 0.

    The constant can then wait in the load's register. A choice made afterwards keeps a predicate for
    each load in flight, and a thread has only seven.
    """
    value = then.args[0] if isinstance(then, ir.Op) and then.name == "cast" else then
    guard: Expr = ir.TRUE
    if isinstance(value, ir.Op) and value.name == "select" and value.args[2] == ir.const(0, value.dtype):
        guard, value = value.args[:2]
    if not (isinstance(value, ir.Load) and value.buffer.scope == "global" and visit.is_pure(guard, *value.indices)):
        return None
    if not isinstance(otherwise, ir.Const) or not otherwise.value:
        return None
    fill = ir.cast(otherwise, value.dtype)
    return (guard, value, fill) if ir.cast(fill, otherwise.dtype) == otherwise else None
