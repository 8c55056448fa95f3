"""Let a TMA store run on until its tile, or its place in the tensor, is needed again.

BulkStore(s, y)             BulkStore(s, y)
z[:] = f            ->      z[:] = f
s[:] = f                    if tid == 0: wait_stores
                            barrier
                            s[:] = f
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from pytile import ir, visit
from pytile.ir import Body, Stmt
from pytile.lower.context import Context
from pytile.lower.divergence import diverges
from pytile.lower.place import share_bytes
from pytile.lower.tiles import may_overlap


class Flight(NamedTuple):
    """A store that has not been waited for."""

    store: ir.BulkStore
    earlier: bool = False  # it is from an earlier iteration of some loop
    has_read: bool = False  # its tile is free, but the tensor may not be written yet


InFlight = frozenset[Flight]


def _is_control(stmt: Stmt, ctx: Context) -> bool:
    """Whether a statement is a branch or a loop in which all threads could wait."""
    is_control = isinstance(stmt, (ir.If, ir.For, ir.Loop))
    return is_control and visit.contains([stmt], ir.BLOCK_WIDE) and not diverges(stmt, ctx)


def await_stores(body: Body, ctx: Context) -> Body:
    if not visit.contains(body, ir.BulkStore):
        return body

    def wait(written: bool, before: Stmt) -> Stmt:
        call = ir.Call("wait_stores", template=(written,))
        return ir.Phase((ir.If(ir.equal(ctx.thread, 0), (call,)),), loc=before.loc)

    def needs_tile(stmt: Stmt, flight: Flight) -> bool:
        tile = flight.store.src.buffer
        hands_over = tile in ctx.foreign and visit.contains([stmt], (ir.Arrive, ir.Barrier))
        hands_over |= isinstance(stmt, ir.Role)  # whose body is out of sight, and may reuse the bytes
        return hands_over or any(b.scope == "shared" and share_bytes(b, tile, ctx) for b in visit.written([stmt]))

    def needs_tensor(stmt: Stmt, flight: Flight) -> bool:
        store, earlier, _ = flight
        if not isinstance(stmt, ir.BulkStore) or stmt.dst.buffer is not store.dst.buffer:
            return False
        return earlier or stmt.dst == store.dst or may_overlap(stmt.dst, store.dst, ctx)

    def block(stmts: Body, flying: InFlight) -> tuple[Body, InFlight]:
        result: list[Stmt] = []
        for stmt in stmts:
            if isinstance(stmt, ir.If) and _is_control(stmt, ctx):
                (then, a), (otherwise, b) = block(stmt.then, flying), block(stmt.otherwise, flying)
                stmt, flying = replace(stmt, then=then, otherwise=otherwise), a | b
            elif isinstance(stmt, (ir.For, ir.Loop)) and _is_control(stmt, ctx):
                flying |= {
                    Flight(store, earlier=True) for store in visit.walk(stmt.body) if isinstance(store, ir.BulkStore)
                }
                stmt = replace(stmt, body=block(stmt.body, flying)[0])
            elif any(needs_tensor(stmt, each) or (not each.has_read and needs_tile(stmt, each)) for each in flying):
                # An earlier iteration's stores are long written, so waiting for that now costs nothing.
                written = any(each.earlier or needs_tensor(stmt, each) for each in flying)
                result += [wait(written, stmt), ir.Barrier(loc=stmt.loc)]
                flying = frozenset(() if written else (each._replace(has_read=True) for each in flying))
            result.append(stmt)
            flying |= {Flight(stmt)} if isinstance(stmt, ir.BulkStore) else set()
        return tuple(result), flying

    body, flying = block(body, frozenset())
    return (*body, wait(False, body[-1])) if flying else body
