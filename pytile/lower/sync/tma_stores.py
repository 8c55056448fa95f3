"""Let a TMA store run on until its tile, or its place in the tensor, is needed again.

TmaStore(s, y)              TmaStore(s, y)
z[:] = f            ->      z[:] = f
s[:] = f                    if tid == 0: tma_store_wait
                            barrier
                            s[:] = f
"""

from __future__ import annotations

from typing import NamedTuple

from pytile import ir
from pytile.ir import Body, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow
from pytile.lower.analysis.shapes import may_overlap
from pytile.lower.analysis.uniformity import diverges
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.shared_alloc import share_bytes


class Flight(NamedTuple):
    """A store that has not been waited for."""

    store: ir.TmaStore
    earlier: bool = False  # it is from an earlier iteration of some loop
    has_read: bool = False  # its tile is free, but the tensor may not be written yet


InFlight = frozenset[Flight]


@lowering_pass(requires="offsets", analyses="uniformity", provides="store_waits", on=ir.TmaStore, per_role=True)
def await_tma_stores(body: Body, ctx: Context) -> Body:
    def wait(written: bool, before: Stmt) -> Stmt:
        call = ir.Call("tma_store_wait", template=(written,))
        return ir.ThreadCode((ir.If(ir.equal(ctx.thread, 0), (call,)),), loc=before.loc)

    def waits(stmt: Stmt) -> Body | None:
        return (wait(flights.waits[stmt], stmt), ir.Barrier(loc=stmt.loc), stmt) if stmt in flights.waits else None

    flights = _Flights(ctx)
    last = [wait(False, body[-1])] if flights.forward(body, frozenset()) else []
    return (*visit.rewrite(body, waits), *last)


class _Flights(Flow[InFlight]):
    """Forwards: the stores in flight. `waits` has the statements that must wait, and whether for the tensor too."""

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        self.ctx, self.waits = ctx, dict[Stmt, bool]()

    def enters(self, stmt: Stmt) -> bool:
        """A branch or a loop in which all threads could wait."""
        is_control = isinstance(stmt, (ir.If, ir.For, ir.Loop))
        return is_control and visit.contains([stmt], ir.BLOCK_WIDE) and not diverges(stmt, self.ctx)

    def transfer(self, stmt: Stmt, flying: InFlight) -> InFlight:
        if self.enters(stmt):
            repeated = visit.walk([] if isinstance(stmt, ir.If) else [stmt])
            return flying | {Flight(store, earlier=True) for store in repeated if isinstance(store, ir.TmaStore)}
        if any(self.needs_tensor(stmt, each) or (not each.has_read and self.needs_tile(stmt, each)) for each in flying):
            # An earlier iteration's stores are long written, so waiting for that now costs nothing.
            written = self.waits.get(stmt) or any(each.earlier or self.needs_tensor(stmt, each) for each in flying)
            self.waits[stmt] = written
            flying = frozenset(() if written else (each._replace(has_read=True) for each in flying))
        return flying | {Flight(stmt)} if isinstance(stmt, ir.TmaStore) else flying

    def needs_tile(self, stmt: Stmt, flight: Flight) -> bool:
        tile = flight.store.src.buffer
        hands_over = tile in self.ctx.foreign and visit.contains([stmt], (ir.MBarrierArrive, ir.Barrier))
        hands_over |= isinstance(stmt, ir.WarpRole)  # whose body is out of sight, and may reuse the bytes
        return hands_over or any(b.scope == "shared" and share_bytes(b, tile, self.ctx) for b in visit.written([stmt]))

    def needs_tensor(self, stmt: Stmt, flight: Flight) -> bool:
        store, earlier, _ = flight
        if not isinstance(stmt, ir.TmaStore) or stmt.dst.buffer is not store.dst.buffer:
            return False
        return earlier or stmt.dst == store.dst or may_overlap(stmt.dst, store.dst, self.ctx)
