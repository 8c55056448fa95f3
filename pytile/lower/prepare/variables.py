"""Read an integer variable by the name of the value that it was last given, wherever only one can have been.

    start = local([], int32)
    for k in range(n):                      for k in range(n):
        start = k * 64              ->          start_1 = k * 64
        Copy(x[start], tile)                    Copy(x[start_1], tile)

Nothing is known of what a variable holds, while a name has its value's range and factors.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.prepare.partials import carried


@lowering_pass(provides="variables")
def name_variables(body: Body, ctx: Context) -> Body:
    stmts = visit.walk(body)
    cells = {stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate) and _is_variable(stmt.buffer)}
    if not cells:
        return body
    # An address may outlive its statement, and an index that is not 0 is the emulator's to find.
    cells -= {a.buffer for a in visit.accesses(body) if a.buffer in cells and not _is_first(a.indices)}
    cells -= carried(body).keys()  # whose updates `check_partials` must see as they were written
    used: set[Expr] = set()

    def block(stmts: Body, outer: dict[Buffer, Expr]) -> Iterator[Stmt]:
        values, done = dict(outer), list[tuple[Stmt, Var | None]]()

        def name_of(load: ir.Load | ir.Address) -> Expr:
            used.add(value := values.get(load.buffer, load))
            return value

        def named(expr: Expr) -> Expr:
            return expr if values.keys().isdisjoint(expr.loaded) else visit.map_elements(expr, name_of)

        for stmt in stmts:
            stmt, name = visit.map_operands(stmt, named) if values else stmt, None
            if isinstance(stmt, ir.Store) and stmt.buffer in cells:
                name = None if isinstance(stmt.value, ir.Const) else Var(stmt.buffer.name, stmt.buffer.dtype)
                values[stmt.buffer] = name or stmt.value
            elif visit.bodies(stmt):
                changed = visit.written([stmt]) if values else set()
                kept = {cell: value for cell, value in values.items() if cell not in changed}
                runs_once = isinstance(stmt, (ir.If, ir.WarpRole))
                stmt, values = visit.map_bodies(stmt, block, values if runs_once else kept), kept
            done.append((stmt, name))
        for stmt, name in done:
            if isinstance(stmt, ir.Store) and name and name in used:
                yield ir.Let(name, stmt.value, loc=stmt.loc)
                stmt = replace(stmt, value=name)
            yield stmt

    body = tuple(block(body, {}))
    unread = cells - {access.buffer for access in visit.accesses(body) if access.reads}

    def without(stmt: Stmt) -> Body | None:
        return () if isinstance(stmt, (ir.Allocate, ir.Store)) and stmt.buffer in unread else None

    return visit.rewrite(body, without) if unread else body


def _is_variable(buffer: Buffer) -> bool:
    return buffer.scope == "local" and buffer.size == 1 and not buffer.dtype.is_float


def _is_first(indices: tuple[Expr, ...] | None) -> bool:
    return indices is not None and all(ir.static(index) == 0 for index in indices)
