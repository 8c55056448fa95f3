"""Tidy thread IR: fold indices, drop the guards that ranges prove, and remove what nothing uses.

    if tid < 128:                                 (of 128 threads)
        y[tid // 8 * 8 + tid % 8] = 0     ->      y[tid] = 0

`choose_operators` then marks the integer operations that C's own operators get right.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import dtypes, ir, visit
from pytile.arith import Facts, Range, fits, is_index, negate, product_range
from pytile.ir import Body, Buffer, Expr, Op, Stmt, Var
from pytile.lower.context import Context


def simplify_body(body: Body, ctx: Context) -> Body:
    return _prune(tuple(_simplify(body, ctx.facts, {}, {})), set())


def _inside(stmt: Stmt, facts: Facts) -> Facts:
    if isinstance(stmt, ir.For) and not isinstance(stmt.stop, ir.Const) and (ir.static(stmt.step) or 0) > 0:
        return facts.assuming(ir.less(stmt.var, stmt.stop))
    return facts


def _simplify(body: Body, facts: Facts, values: dict[Var, Expr], names: dict[Expr, Var]) -> Iterator[Stmt]:
    """`values` are variables to replace, and `names` the bindings in scope, by their values."""
    names = dict(names)

    def named(expr: Expr) -> Expr:
        return names.get(expr) or visit.with_children(expr, [named(child) for child in visit.children(expr)])

    for stmt in body:
        stmt = visit.map_operands(stmt, lambda expr: facts.simplify(visit.substitute(expr, values) if values else expr))
        if isinstance(stmt, ir.If):
            test = stmt.condition
            if isinstance(test, ir.Const):
                yield from _simplify(stmt.then if test.value else stmt.otherwise, facts, values, names)
            else:
                then = tuple(_simplify(stmt.then, facts.assuming(test), values, names))
                otherwise = stmt.otherwise and tuple(
                    _simplify(stmt.otherwise, facts.assuming(negate(test)), values, names)
                )
                yield ir.If(named(test), then, otherwise, loc=stmt.loc)
        elif isinstance(stmt, ir.For) and (counted := _counted(stmt, facts)):
            yield from _simplify(counted, facts, values, names)
        elif isinstance(stmt, ir.For) and _runs_once(stmt):
            yield from _simplify(stmt.body, facts, values | {stmt.var: stmt.start}, names)
        elif isinstance(stmt, ir.Phase):
            yield from (replace(s, loc=s.loc or stmt.loc) for s in _simplify(stmt.body, facts, values, names))
        else:
            facts.declare_defined(stmt)
            inner = _inside(stmt, facts)
            result = visit.map_operands(stmt, named) if names else stmt
            yield visit.map_bodies(result, lambda block, inner=inner: _simplify(block, inner, values, names))  # type: ignore[misc]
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
    trips = facts.simplify(ir.index_op("max", 0 - (start - stop) // stride, 0))
    dtype = dtypes.int32 if fits(facts.bounds(trips), dtypes.int32) else dtypes.int64
    count = Var("trip", dtype)
    value = ir.Let(loop.var, ir.cast(loop.start + count * loop.step, loop.var.dtype), loc=loop.loc)
    first, last, one = ir.const(0, dtype), ir.cast(trips, dtype), ir.const(1, dtype)
    return (replace(loop, var=count, start=first, stop=last, step=one, body=(value, *loop.body)),)


def _prune(body: Body, used: set[Var | Buffer]) -> Body:
    """Walk backwards, dropping unused bindings and buffers and empty blocks."""
    kept: list[Stmt] = []
    for stmt in reversed(body):
        stmt = visit.map_bodies(stmt, lambda block: _prune(block, used))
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
        for node in visit.nodes(*visit.operands(stmt)):
            if isinstance(node, (Var, ir.Load, ir.Address)):
                used.add(node if isinstance(node, Var) else node.buffer)
        kept.append(stmt)
    return tuple(reversed(kept))


def choose_operators(body: Body, facts: Facts) -> Body:
    def choose(stmt: Stmt) -> Stmt:
        facts.declare_defined(stmt)
        result = visit.map_operands(stmt, lambda expr: _choose(expr, facts)[0])
        if isinstance(stmt, ir.Store) and isinstance(result, ir.Store):
            result = replace(result, indices=tuple(_choose(index, facts, is_offset=True)[0] for index in stmt.indices))
        if isinstance(stmt, ir.If) and isinstance(result, ir.If):
            then = choose_operators(stmt.then, facts.assuming(stmt.condition))
            return replace(result, then=then, otherwise=choose_operators(stmt.otherwise, facts))
        return visit.map_bodies(result, lambda block: choose_operators(block, facts))

    return tuple(map(choose, body))


def _choose(expr: Expr, facts: Facts, is_offset: bool = False) -> tuple[Expr, Range]:
    """The expression with its exact operations marked, and its range.

    An offset that is used lies within its buffer, so no sum or product of non-negative parts in it overflows.
    """
    below = visit.children(expr)
    if not isinstance(expr, Op):
        result = visit.with_children(expr, [_choose(child, facts, is_offset=True)[0] for child in below])
        return result, facts.bounds(expr) if expr.dtype.is_integer else (0, 0)
    name, dtype = expr.name, expr.dtype
    chosen = [_choose(child, facts, is_offset and name in ("add", "mul", "select")) for child in below]
    args = tuple(arg for arg, _ in chosen)
    if not dtype.is_integer:
        return Op(name, args, dtype), (0, 0)
    a, b = chosen[0][1], chosen[-1][1]
    if name in ("add", "sub", "mul"):
        span = {"add": (a[0] + b[0], a[1] + b[1]), "sub": (a[0] - b[1], a[1] - b[0]), "mul": product_range(a, b)}[name]
        if is_offset and name != "sub" and a[0] >= 0 and b[0] >= 0:
            span = span[0], min(span[1], dtype.max)
        if fits(span, dtype):
            return Op(name, args, dtype, exact=True), span
        return Op(name, args, dtype, exact=dtype.kind == "uint" and dtype.bits >= 32), (dtype.min, dtype.max)
    bounds, divisor = facts.bounds(expr), ir.static(args[-1]) or 0
    if name in ("floordiv", "mod") and is_index(dtype) and divisor > 0 and divisor & (divisor - 1) == 0:
        name, operand = ("shr", divisor.bit_length() - 1) if name == "floordiv" else ("bitand", divisor - 1)
        return Op(name, (args[0], ir.const(operand, dtype)), dtype, exact=name == "shr"), bounds
    if name in ("floordiv", "mod"):
        return Op(name, args, dtype, exact=a[0] >= 0 and b[0] > 0), bounds
    return Op(name, args, dtype, exact=name == "shr" and 0 <= b[0] and b[1] < dtype.bits), bounds
