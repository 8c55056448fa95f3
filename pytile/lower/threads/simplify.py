"""Tidy thread IR: fold indices, drop the guards that ranges prove, and remove what nothing uses.

if tid < 128:                                 (of 128 threads)
    y[tid // 8 * 8 + tid % 8] = 0     ->      y[tid] = 0
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Expr, Op, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts, fits, negate
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="whole_words barrier_calls lane_masks", provides="simplified")
def simplify_body(body: Body, ctx: Context) -> Body:
    return _prune(tuple(_simplify(body, ctx.facts, {}, {})), set())


def _inside(stmt: Stmt, facts: Facts) -> Facts:
    if not isinstance(stmt, ir.For) or not (step := ir.static(stmt.step)):
        return facts
    var, start, stop = stmt.var, stmt.start, stmt.stop
    sides = [("le", start, var), ("lt", var, stop)] if step > 0 else [("le", var, start), ("lt", stop, var)]
    return facts.assuming(ir.all_of(*(ir.op(name, a, b) for name, a, b in sides if a.variables and b.variables)))


def _simplify(body: Body, facts: Facts, values: dict[Var, Expr], names: dict[Expr, Var]) -> Iterator[Stmt]:
    """`values` are variables to replace, and `names` the bindings in scope, by their values."""
    names = dict(names)

    def named(expr: Expr) -> Expr:
        return names.get(expr) or visit.map_children(expr, named)

    def simplified(expr: Expr) -> Expr:
        return facts.simplify(visit.substitute(expr, values))

    for stmt in body:
        stmt = visit.map_operands(stmt, simplified)
        if isinstance(stmt, ir.If):
            test = stmt.condition
            if isinstance(test, ir.Const):
                yield from _simplify(stmt.then if test.value else stmt.otherwise, facts, values, names)
            else:
                then = tuple(_simplify(stmt.then, facts.assuming(test), values, names))
                otherwise = stmt.otherwise and tuple(
                    _simplify(stmt.otherwise, facts.assuming(negate(test)), values, names)
                )
                yield ir.If(named(test) if names else test, then, otherwise, loc=stmt.loc)
                if then and isinstance(then[-1], (ir.Break, ir.Continue)):
                    facts = facts.assuming(negate(test))
        elif isinstance(stmt, ir.Check) and stmt.condition == ir.TRUE:
            continue
        elif isinstance(stmt, ir.For) and (counted := _counted(stmt, facts)):
            yield from _simplify(counted, facts, values, names)
        elif isinstance(stmt, ir.For) and _runs_once(stmt):
            yield from _simplify(stmt.body, facts, values | {stmt.var: stmt.start}, names)
        elif isinstance(stmt, ir.ThreadCode):
            yield from (s if s.loc else replace(s, loc=stmt.loc) for s in _simplify(stmt.body, facts, values, names))
        else:
            facts.declare_defined(stmt)
            result = visit.map_operands(stmt, named) if names else stmt
            yield visit.map_bodies(result, _simplify, _inside(stmt, facts), values, names)
            if isinstance(stmt, ir.Let) and isinstance(stmt.value, Op) and visit.is_pure(stmt.value):
                names[stmt.value] = stmt.var


def _runs_once(loop: ir.For) -> bool:
    bounds = [bound for bound in map(ir.static, (loop.start, loop.stop, loop.step)) if bound is not None]
    return len(bounds) == 3 and len(range(*bounds)) == 1 and not visit.jumps_out(loop.body)


def _counted(loop: ir.For, facts: Facts) -> Body:
    """A loop whose direction is unknown, or whose variable could wrap past its end, as a loop over its trips."""
    if step := ir.static(loop.step):
        low, high = facts.bounds(loop.stop)
        if fits((low + step + 1, high + step - 1), loop.var.dtype) or abs(step) == 1:
            return ()
    start, stop, stride = (ir.cast(bound, dtypes.int64) for bound in (loop.start, loop.stop, loop.step))
    if loop.var.dtype.bytes == 8:  # the distance back to the start of an empty range could wrap
        stop = ir.op("select", ir.less(0, stride), ir.op("max", start, stop), ir.op("min", start, stop))
    trips = facts.simplify(ir.index_op("max", 0 - (start - stop) // stride, 0))
    dtype = dtypes.int32 if fits(facts.bounds(trips), dtypes.int32) else dtypes.int64
    count = Var("trip", dtype)
    value = ir.Let(loop.var, ir.cast(loop.start + count * loop.step, loop.var.dtype), loc=loop.loc)
    first, last, one = ir.const(0, dtype), Var("trips", dtype), ir.const(1, dtype)
    facts.declare_defined(loop)
    facts.fix(loop.var)
    counted = replace(loop, var=count, start=first, stop=last, step=one, body=(value, *loop.body))
    return ir.Let(last, ir.cast(trips, dtype), loc=loop.loc), counted


def _prune(body: Body, used: set[Var | Buffer]) -> Body:
    """Walk backwards, dropping unused bindings and buffers and empty blocks."""
    kept: list[Stmt] = []
    for stmt in reversed(body):
        stmt = visit.map_bodies(stmt, _prune, used)
        if isinstance(stmt, ir.Let) and stmt.var not in used:
            continue
        if isinstance(stmt, ir.Allocate) and stmt.buffer not in used:
            continue
        if isinstance(stmt, (ir.If, ir.For)) and not any(visit.bodies(stmt)):
            continue
        if isinstance(stmt, ir.If) and not stmt.then:
            stmt = ir.If(negate(stmt.condition), stmt.otherwise, loc=stmt.loc)
        if isinstance(stmt, (ir.Store, ir.Atomic)):
            used.add(stmt.buffer)
        for operand in visit.operands(stmt):
            used.update(operand.variables, operand.loaded, [operand.buffer] if type(operand) is ir.Address else ())
        kept.append(stmt)
    return tuple(reversed(kept))
