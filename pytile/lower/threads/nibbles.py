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
    def block(stmts: Body) -> Iterator[Stmt]:
        contested = {ir.Load(s.buffer, s.indices) for s in stmts if isinstance(s, ir.Store) and stored_half(s)}
        for stmt in stmts:
            stmt = visit.map_bodies(stmt, block)
            if isinstance(stmt, ir.Store) and (half := stored_half(stmt)):
                text = (
                    f"`{stmt.buffer.name}` is written atomically: no thread stores both 4-bit halves of a byte at once"
                )
                ctx.remark("nibbles-atomic", stmt.loc, text, fallback=True)
                target = ir.Address(stmt.buffer, stmt.indices, "update")
                call = ir.Call("store_nibble", (target, *half), loc=stmt.loc)
                exists = ir.all_of(*in_bounds(stmt.buffer, stmt.indices, ctx))
                yield from build.when(exists, _with_atomic_loads(call, contested, ctx))
            elif contested and isinstance(stmt, (ir.Let, ir.Store)):
                yield from _with_atomic_loads(stmt, contested, ctx)
            else:
                yield stmt

    return tuple(block(body)) if any(map(stored_half, visit.walk(body))) else body


def _with_atomic_loads(stmt: Stmt, contested: set[ir.Load], ctx: Context) -> Iterator[Stmt]:
    """An update in place reads a byte whose other half may be changing."""
    certain = {ir.Load(a.buffer, a.indices) for _, a in visit.certain_accesses((stmt,)) if a.reads and a.indices}
    names = {
        load: Var("byte", load.dtype) for load in visit.elements(*visit.operands(stmt)) if load in certain & contested
    }
    for load, var in names.items():
        call = ir.Call("load_nibbles", (ir.Address(load.buffer, load.indices, "update"),), var, loc=stmt.loc)
        yield from build.guarded(call, ir.all_of(*in_bounds(load.buffer, load.indices, ctx)))
    yield visit.map_operands(stmt, lambda expr: visit.map_elements(expr, lambda node: names.get(node, node)))
