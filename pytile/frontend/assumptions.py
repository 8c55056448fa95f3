"""Move each T.assume of a kernel to the host, which checks it before the launch. Only then may the code rely on it.

    with Kernel(n // 64):                 if n != 0: assume(n % 64 == 0)
        assume(n % 64 == 0)       ->      with Kernel(n // 64):
        assume(ids[0] < n)                    ...

What the host cannot evaluate is dropped, as is an assumption whose place only the kernel knows that it reaches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from pytile import ir
from pytile.errors import Loc
from pytile.frontend import limits
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, negate


def hoist_assumptions(
    body: Body, grid: Sequence[Expr], indices: Iterable[Var]
) -> tuple[Body, list[Stmt], tuple[Loc | None, ...]]:
    """The body without its assumptions, the host's checks, and the places of those that are not checked in full."""
    on_device, values = {*indices, *visit.definitions(body)}, dict[Var, Expr]()
    checks: dict[Expr, dict[Expr, Stmt]] = {}  # by the condition under which they are reached
    unchecked: dict[Loc | None, None] = {}

    def on_host(expr: Expr) -> Expr | None:
        expr = visit.substitute(expr, values)
        return expr if visit.is_pure(expr) and on_device.isdisjoint(expr.variables) else None

    def block(stmts: Body, reached: Expr | None) -> Iterator[Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.Assert) and stmt.assumed:
                for part in conjuncts(stmt.condition):
                    if reached and (holds := on_host(part)):
                        checks.setdefault(reached, {}).setdefault(holds, replace(stmt, condition=holds))
                    else:
                        unchecked[stmt.loc] = None
                continue
            if isinstance(stmt, ir.Let) and (value := on_host(stmt.value)):
                values.update({stmt.var: value} if len(visit.nodes(value)) <= limits.MAX_EXPR_NODES else {})
            entries = (reached and test and on_host(test) for test in _entries(stmt))
            inner = iter([reached and test and ir.all_of(reached, test) for test in entries])
            yield visit.map_bodies(stmt, lambda part, inner=inner: block(part, next(inner, None)))
            reached = None if visit.jumps_out([stmt]) else reached

    body, on_the_host = tuple(block(body, ir.TRUE)), list[Stmt]()
    for reached, some in checks.items():
        applies = ir.all_of(negate(_is_empty_call(grid)), reached)
        on_the_host += some.values() if applies == ir.TRUE else [ir.If(applies, tuple(some.values()))]
    return body, on_the_host, tuple(unchecked)


def _entries(stmt: Stmt) -> list[Expr]:
    """For each body of a statement, a condition under which it is certain to be entered."""
    if isinstance(stmt, ir.If):
        return [stmt.condition, negate(stmt.condition)]
    if isinstance(stmt, ir.For) and (step := ir.static(stmt.step)):
        return [ir.less(stmt.start, stmt.stop) if step > 0 else ir.less(stmt.stop, stmt.start)]
    if isinstance(stmt, ir.Parallel):
        return [ir.all_of(*(ir.less(0, extent) for extent in stmt.extents))]
    return [ir.TRUE] if isinstance(stmt, (ir.Loop, ir.WarpRole)) else []


def _is_empty_call(grid: Sequence[Expr]) -> Expr:
    """Whether a size of 0 leaves no blocks. Nobody means such a call, whose strides may be anything, to be checked."""
    cases = []
    for extent in grid:
        sizes = dict.fromkeys(node for node in visit.nodes(extent) if isinstance(node, Var) and node.dtype.is_integer)
        is_zero = ir.TRUE if extent in sizes or not sizes else _any_of(*(ir.equal(size, 0) for size in sizes))
        cases.append(ir.all_of(ir.less(extent, 1), is_zero))
    return _any_of(*cases)


def _any_of(*conditions: Expr) -> Expr:
    return reduce(lambda rest, condition: ir.op("or", rest, condition), conditions)
