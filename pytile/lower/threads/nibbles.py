"""The stores of 4-bit elements that `tileops/packing` leaves, where no thread has both halves of the byte.

    y[i] = with_nibble(y[i], which, v)      ->      store_nibble(&y[i], which, v)

Another thread may be writing the other half, so the store is atomic. `vectorize` has taken the pairs before.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.lower import build
from pytile.lower.analysis.address import in_bounds
from pytile.lower.context import Context


def stored_half(stmt: Stmt) -> tuple[Expr, Expr] | None:
    """Of a store to half a byte of memory: which half, and its bits."""
    is_byte = isinstance(stmt, ir.Store) and stmt.buffer.dtype is dtypes.uint8 and stmt.buffer.in_memory
    return _half(stmt.value) if is_byte and isinstance(stmt, ir.Store) else None


def _half(value: Expr) -> tuple[Expr, Expr] | None:
    if not isinstance(value, ir.Op):
        return None
    if value.name == "select" and (a := _half(value.args[1])) and (b := _half(value.args[2])):  # two branches, merged
        which = a[0] if a[0] == b[0] else ir.op("select", value.args[0], a[0], b[0])
        return which, ir.op("select", value.args[0], a[1], b[1])
    return (value.args[1], value.args[2]) if value.name == "with_nibble" else None


def make_atomic(body: Body, ctx: Context) -> Body:
    def block(stmts: Body, around: set[ir.Load]) -> Iterator[Stmt]:
        contested = around | set(_bytes_stored(stmts))
        for stmt in stmts:
            stmt = visit.map_bodies(stmt, block, contested)
            if isinstance(stmt, ir.Store) and (half := stored_half(stmt)):
                text = (
                    f"`{stmt.buffer.name}` is written atomically: no thread stores both 4-bit halves of a byte at once"
                )
                ctx.remark("nibbles-atomic", stmt.loc, text, fallback=True)
                target = ir.Address(stmt.buffer, stmt.indices, "update")
                call = ir.Call("store_nibble", (target, *half), loc=stmt.loc)
                exists = ir.all_of(*in_bounds(stmt.buffer, stmt.indices, ctx))
                yield from build.when(exists, _with_atomic_loads(call, contested, ctx))
            elif contested and isinstance(stmt, (ir.Let, ir.Store, ir.If)):
                yield from _with_atomic_loads(stmt, contested, ctx)
            else:
                yield stmt

    return tuple(block(body, set())) if any(map(stored_half, visit.walk(body))) else body


def _bytes_stored(stmts: Body) -> Iterator[ir.Load]:
    for stmt in stmts:
        if isinstance(stmt, ir.If):
            yield from _bytes_stored(stmt.then + stmt.otherwise)
        elif isinstance(stmt, ir.Store) and stored_half(stmt):
            yield ir.Load(stmt.buffer, stmt.indices)


def _with_atomic_loads(stmt: Stmt, contested: set[ir.Load], ctx: Context) -> Body:
    """An update in place reads a byte whose other half may be changing."""
    loads: list[Stmt] = []
    names: dict[tuple[Expr, Expr], Var] = {}

    def rewritten(expr: Expr, when: Expr = ir.TRUE) -> Expr:
        """`when` says whether the program evaluates it."""
        if not expr.loaded:
            return expr
        if isinstance(expr, ir.Load) and expr in contested:
            if not (name := names.get((expr, ir.TRUE)) or names.get((expr, when))):
                name = names[expr, when] = Var("byte", expr.dtype)
                call = ir.Call("load_nibbles", (ir.Address(expr.buffer, expr.indices, "update"),), name, loc=stmt.loc)
                loads.extend(build.guarded(call, ir.all_of(when, *in_bounds(expr.buffer, expr.indices, ctx))))
            return name
        if not (isinstance(expr, ir.Op) and expr.name in ("select", "and", "or")):
            return visit.with_children(expr, [rewritten(child, when) for child in visit.children(expr)])
        test = rewritten(expr.args[0], when)
        ways = [negate(test)] if expr.name == "or" else [test, negate(test)]
        lazy = (rewritten(arg, ir.all_of(when, way)) for arg, way in zip(expr.args[1:], ways))
        return visit.with_children(expr, [test, *lazy])

    stmt = visit.map_operands(stmt, rewritten)
    return *loads, stmt
