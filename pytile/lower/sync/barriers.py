"""Insert the barriers that make each statement see the effects of those before it.

    for k in range(n):                 for k in range(n):
        s[:] = x[k, :]                     barrier            (for the loop's back edge)
        y[k, :] = s[::-1]       ->         s[:] = x[k, :]
                                           barrier
                                           y[k, :] = s[::-1]

The walk carries the accesses that no barrier has covered. Where only lanes of one warp meet, the barrier is the
warp's, and what it covers stays pending for the other warps. A loop that threads still leave at different times
needs none of the block's inside: `lockstep` has rewritten those that do.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from pytile import ir
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import conjuncts, negate
from pytile.irtools.dataflow import Flow, Jumps
from pytile.lower.analysis.uniformity import diverges, ends_on_data, parts_warps
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.hazards import Hazards
from pytile.lower.sync.inserter import Inserter, Plan, merged_half
from pytile.lower.sync.touches import Owner, Touch
from pytile.lower.sync.trial import Scope
from pytile.lower.sync.warp_scope import is_warp_loop, syncs_warp
from pytile.target import WARP

Pending = dict[Touch, None]  # an ordered set
_MAX_PENDING = 48  # beyond this, indices are forgotten, so that the walk stays linear


@lowering_pass(requires="rendezvous", analyses="uniformity", provides="barriers", per_role=True)
def insert_barriers(body: Body, ctx: Context) -> Body:
    if ctx.threads == 1:
        return body
    placer = _Placer(body, ctx)
    placer.forward(body, {})
    if placer.causes and ctx.threads > WARP:
        _explain(body, placer, ctx)
    plan = Plan(placer.before, placer.split, placer.scopes, placer.parts)
    return Inserter(plan, ctx).block(body) if plan.before or plan.split or plan.scopes else body


def _explain(body: Body, placer: _Placer, ctx: Context) -> None:
    """Tell of the block's barriers in loops. One for a tensor is seldom meant: its indices have hidden who has what."""
    loops = (stmt for stmt in visit.walk(body) if isinstance(stmt, (ir.For, ir.Loop)))
    repeated = dict.fromkeys(stmt for loop in loops for stmt in visit.walk(loop.body))
    for stmt in (stmt for stmt in repeated if placer.before.get(stmt) is Scope.BLOCK):
        earlier, later = placer.causes[stmt]
        names = " and ".join(dict.fromkeys(f"`{touch.buffer.name}`" for touch in (earlier, later)))
        text = f"all warps wait for each other here in every trip: two threads may meet in {names}"
        is_hidden = later.buffer.scope == "global" and not any(t.atomic or t.orders for t in (earlier, later))
        if is_hidden:
            text += "; if they never do, index it by the thread or the trip, or set tl.disable_thread_storage_sync"
        ctx.remark("barrier", stmt.loc, text, is_hidden)


class _Placer(Flow[Pending]):
    """Finds the statements that need a barrier `before` them, and the stores that must be `split` by one.

    With `records` off the walk only carries what it was given, as round a back edge.
    """

    def __init__(self, body: Body, ctx: Context) -> None:
        super().__init__()
        self.ctx, self.hazards = ctx, Hazards(body, ctx)
        self.owner, self.records = Owner("thread", (ctx.thread,)), True
        self.guards: tuple[Expr, ...] = ()
        self.in_warp_loop = False
        self.absent: Pending = {}  # made before a branch, by lanes that may not be in it
        self.before: dict[Stmt, Scope] = {}
        staging = (stmt for stmt in self.hazards.touches.stmts if isinstance(stmt, ir.Barrier) and stmt.tiles)
        tile_scope = functools.cache(self.hazards.tile_scope)
        self.scopes: dict[Stmt, Scope] = {
            stmt: max(map(tile_scope, stmt.tiles)) for stmt in staging
        }  # what a pipeline's barriers need
        self.arrivals = set(ctx.rendezvous.values())
        self.causes: dict[Stmt, tuple[Touch, Touch]] = {}  # of the block's barriers
        self.split: dict[Stmt, Scope] = {}
        self.private: set[Stmt] = set()  # loops that the threads outside their branch cannot follow

    def parts(self, stmt: Stmt) -> bool:
        return stmt in self.private or diverges(stmt, self.ctx)

    def enters(self, stmt: Stmt) -> bool:
        if stmt not in self.hazards.touches.active:
            return False
        if not isinstance(stmt, ir.If) or not self.parts(stmt):
            return isinstance(stmt, (ir.If, ir.For, ir.Loop)) and not self.parts(stmt)
        return self.records or any(s in self.before or s in self.split or syncs_warp(s) for s in visit.walk([stmt])[1:])

    def join(self, *states: Pending) -> Pending:
        result = dict.fromkeys(touch for state in states for touch in state)
        if len(result) > _MAX_PENDING:
            result = dict.fromkeys(touch.vague() for touch in result)
        return result

    def needed(self, stmt: Stmt, pending: Iterable[Touch], touches: Iterable[Touch]) -> Scope:
        """The barrier that must part them. A thread that has returned comes only to the block's."""
        widest = Scope.THREAD
        for later in touches:
            for earlier in pending:
                if earlier.in_warp and self.in_warp_loop:
                    continue
                widest = max(widest, self.hazards.scope(earlier, later))
                if widest and self.in_warp_loop:
                    return Scope.WARP
                if widest is Scope.BLOCK or (widest and self.ctx.kernel.has_returns):
                    self.causes[stmt] = earlier, later
                    return Scope.BLOCK
        return widest

    def transfer(self, stmt: Stmt, pending: Pending) -> Pending:
        if stmt not in self.hazards.touches.active:
            return pending
        pending = _past(self.barrier_at(stmt), pending)
        if (not pending and not self.records) or isinstance(stmt, ir.Barrier):
            return pending
        if stmt in self.ctx.rendezvous:
            return {touch: None for touch in pending if self.ctx.rendezvous[stmt] not in touch.arrivals}
        if stmt in self.arrivals:
            return dict.fromkeys(touch._replace(arrivals=touch.arrivals | {stmt}) for touch in pending)
        if syncs_warp(stmt):
            return dict.fromkeys(t if t in self.absent else t._replace(in_warp=True) for t in pending)
        parts, enters, find = self.parts(stmt), self.enters(stmt), self.hazards.touches.of
        owner = self.narrowed(stmt) if parts else self.owner
        touches = list(find(stmt, owner, self.guards, inside=not enters or (parts and self.records)))
        # A wait accesses nothing itself: it makes earlier asynchronous accesses pending.
        if not isinstance(stmt, (ir.CpAsyncWait, ir.WgmmaWait)) and (scope := self.needed(stmt, pending, touches)):
            self.before[stmt] = scope
            pending = _past(scope, pending)
        if not self.records or isinstance(stmt, ir.TmaStore):  # whose wait brings its own barrier
            return _past(self.split.get(stmt), pending)
        if isinstance(stmt, ir.Store) and (scope := self.reads_what_others_write(stmt, touches)):
            self.split[stmt] = scope
            pending = _past(scope, self.join(pending, dict.fromkeys(touch for touch in touches if not touch.writes)))
            return self.join(pending, dict.fromkeys(touch for touch in touches if touch.writes))
        if parts and isinstance(stmt, ir.For) and is_warp_loop(stmt):
            self.warp_loop(stmt)
        made = find(stmt, owner, self.guards, inside=False) if parts and enters else touches
        in_flight = isinstance(stmt, ir.TmaLoad) or (isinstance(stmt, ir.Parallel) and stmt.asynchronous)
        return self.join(pending, dict.fromkeys(touch for touch in made if not (in_flight and touch.writes)))

    def through(self, stmt: Stmt, before: Pending, entering: Pending, jumps: Jumps[Pending]) -> Pending | None:
        if not entering and not self.records:
            return entering
        if isinstance(stmt, (ir.For, ir.Loop)):
            return self.loop(stmt, entering)
        if not self.parts(stmt):
            return super().through(stmt, before, entering, jumps)
        # The two sides of a branch that only some threads take run one after the other.
        self.private.update(filter(ends_on_data, visit.walk([stmt])))
        assert isinstance(stmt, ir.If)
        outer = self.owner, self.guards, self.absent
        self.owner = self.narrowed(stmt)
        for side, condition in ((stmt.then, stmt.condition), (stmt.otherwise, negate(stmt.condition))):
            if side:
                self.guards = self.hazards.touches.assuming(outer[1], condition)
                self.absent = outer[2] | entering if parts_warps(stmt, self.ctx) else outer[2]
                after = self.forward(side, entering) or {}
                # A barrier of the warp in it does nothing for the lanes, or the warps, that stay outside.
                if parts_warps(stmt, self.ctx):
                    after = {t if t in entering else t._replace(in_warp=False): None for t in after}
                entering = self.join(after, {t: None for t in entering if t._replace(in_warp=True) in after})
        self.owner, self.guards, self.absent = outer
        return entering

    def loop(self, loop: ir.For | ir.Loop, pending: Pending) -> Pending:
        """Its body gets the barriers that it needs itself; what came earlier gets one before it."""

        def trip(entering: Pending, records: bool) -> Pending:
            outer, self.records = self.records, records
            end = self.forward(loop.body, entering, jumps := Jumps[Pending]())
            self.records = outer
            return self.joined(end, jumps.leaving, jumps.repeating) or {}

        after = trip({}, records=True) if self.records else {}
        if not (isinstance(loop, ir.For) and loop.kind == "async"):  # which is one copy
            trip(self.aged(after, loop), records=False)
        needed = dict(self.before)
        survivors = trip(pending, records=False)
        if self.before != needed:
            first = max((s for s in self.before if needed.get(s) != self.before[s]), key=self.before.__getitem__)
            self.before = needed | {loop: (scope := self.before[first])}
            self.causes |= {loop: self.causes[first]} if first in self.causes else {}
            survivors = trip(pending := _past(scope, pending), records=False)
        runs = isinstance(loop, ir.Loop) or (
            loop.step == ir.ONE and self.ctx.facts.simplify(ir.less(loop.start, loop.stop)) == ir.TRUE
        )
        return self.join(after, survivors if runs else pending)

    def warp_loop(self, loop: ir.For) -> None:
        """Each warp goes through it at its own pace, and no two meet there. Its head covers the back edge."""
        self.in_warp_loop = True
        self.forward(loop.body, {})
        self.in_warp_loop = False

    def aged(self, pending: Pending, loop: ir.For | ir.Loop) -> Pending:
        """As a later trip finds them. If every trip has a barrier, that is the next one, which tells stages apart."""
        touches = self.hazards.touches
        pending = dict.fromkeys(touches.after_trip(touch, loop) for touch in pending)
        scopes = (self.barrier_at(stmt) for stmt in loop.body)
        if not pending or Scope.BLOCK not in scopes or not isinstance(loop, ir.For) or visit.jumps_out(loop.body):
            return dict.fromkeys(touch._replace(stale=loop) for touch in pending)
        counter = touches.counter(loop)
        counts_up = counter is not loop.var or ir.static(loop.step) == 1
        return dict.fromkeys(
            touches.in_last_trip(touch, loop, counter)
            if counter and counts_up and touch.indices and (touches.cycle(*touch.indices) or [None])[0] is counter
            else touch._replace(stale=loop)
            for touch in pending
        )

    def barrier_at(self, stmt: Stmt) -> Scope | None:
        if isinstance(stmt, ir.ClusterBarrier) and stmt.arrives and stmt.waits and not stmt.relaxed:
            return Scope.BLOCK
        return self.scopes.get(stmt, Scope.BLOCK) if isinstance(stmt, ir.Barrier) else self.before.get(stmt)

    def narrowed(self, stmt: Stmt) -> Owner:
        """The owner inside a branch: one thread, if the condition names it."""
        while isinstance(stmt, ir.If) and not stmt.otherwise and visit.is_pure(stmt.condition):
            for part in conjuncts(stmt.condition):
                gap = self.ctx.facts.gap(part)
                if isinstance(part, ir.Op) and part.name == "eq" and gap and list(gap.terms) == [self.ctx.thread]:
                    return Owner(-gap.constant / gap.terms[self.ctx.thread], ())
            if len(stmt.then) != 1:
                break
            stmt = stmt.then[0]
        return self.owner

    def reads_what_others_write(self, store: ir.Store, touches: list[Touch]) -> Scope:
        own = None if _reads_other_half(store) else (store.buffer, store.indices)
        reads = [t for t in touches if not t.writes and (t.buffer, t.indices) != own]
        return self.needed(store, reads, (touch for touch in touches if touch.writes))


def _reads_other_half(store: ir.Store) -> bool:
    if not (merge := merged_half(store)):
        return False
    byte, which, value = merge.args
    halves = (node.args for node in visit.nodes(value) if isinstance(node, ir.Op) and node.name == "nibble")
    return any(whole == byte and half != which for whole, half in halves)


def _past(barrier: Scope | None, pending: Pending) -> Pending:
    if barrier is Scope.WARP:
        return dict.fromkeys(touch._replace(in_warp=True) for touch in pending)
    return {} if barrier else pending
