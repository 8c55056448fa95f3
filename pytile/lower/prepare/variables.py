"""Give each value of an integer variable a name, if no branch or loop assigns it.

    start = local([], int32)
    start = 0                               start = 0
    start = bx * 64                 ->      start_1 = bx * 64
    Copy(x[start], tile)                    Copy(x[start_1], tile)

Nothing is known of what a variable holds, while a name has its value's range and factors.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(provides="variables")
def name_variables(body: Body, ctx: Context) -> Body:
    if not (plain := _plain_variables(body)):
        return body
    values: dict[Buffer, Expr] = {}

    def named(expr: Expr) -> Expr:
        is_affected = not plain.isdisjoint(expr.loaded)
        return visit.map_elements(expr, lambda load: values.get(load.buffer, load)) if is_affected else expr

    def block(stmts: Body) -> Iterator[Stmt]:
        for stmt in stmts:
            stmt = visit.map_operands(stmt, named)
            if isinstance(stmt, ir.Store) and stmt.buffer in plain:
                values[stmt.buffer] = name = Var(stmt.buffer.name, stmt.buffer.dtype)
                yield ir.Let(name, stmt.value, loc=stmt.loc)
            elif not (isinstance(stmt, ir.Allocate) and stmt.buffer in plain):
                yield visit.map_bodies(stmt, block)

    return tuple(block(body))


def _plain_variables(body: Body) -> set[Buffer]:
    """Those that are set right after their allocation, and later only by stores beside it."""
    stmts, stores = visit.walk(body), Counter[Buffer]()
    for block in (body, *(inner for stmt in stmts for inner in visit.bodies(stmt))):
        own = set()
        for before, stmt in zip(block, block[1:], strict=False):
            if isinstance(stmt, ir.Store) and stmt.buffer.scope == "local" and not stmt.indices:
                is_first = isinstance(before, ir.Allocate) and before.buffer is stmt.buffer
                if is_first and not stmt.buffer.dtype.is_float and stmt.buffer not in stmt.value.loaded:
                    own.add(stmt.buffer)
                stores[stmt.buffer] += stmt.buffer in own
    if not stores.total():
        return set()
    others = Counter(access.buffer for access in visit.accesses(body) if access.writes or access.indices is None)
    return {buffer for buffer, count in stores.items() if count == others[buffer]}
