"""Insert the barriers that make each statement see the effects of those before it.

    for k in range(n):                 for k in range(n):
        s[:] = x[k, :]                     barrier            (for the loop's back edge)
        y[k, :] = s[::-1]       ->         s[:] = x[k, :]
                                           barrier
                                           y[k, :] = s[::-1]

The walk carries the accesses that no barrier has covered. A branch that only some threads take is
cut in two around a barrier. A loop that threads still leave at different times needs none inside:
`lockstep` has rewritten those that do.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from pytile import dtypes, ir, visit
from pytile.arith import conjuncts, negate
from pytile.ir import Body, Expr, Stmt, Var
from pytile.lower.build import guarded
from pytile.lower.context import Context
from pytile.lower.divergence import diverges, ends_on_data
from pytile.lower.hazards import Hazards, Owner, Touch

Pending = dict[Touch, None]  # an ordered set
_MAX_PENDING = 24  # beyond this, indices are forgotten, so that the walk stays linear


def insert_barriers(body: Body, ctx: Context) -> Body:
    if ctx.threads == 1:
        return body
    walker = _Walker(ctx, Hazards(body, ctx))
    return walker.block(body, {}, _Scope(Owner("thread", (ctx.thread,))))[0]


@dataclass
class _Scope:
    """Where the walk is. With `records` off it only carries what it was given, as round a back edge."""

    owner: Owner
    records: bool = True
    jumps: Pending = field(default_factory=dict)  # what was pending at the innermost loop's jumps


class _Walker:
    def __init__(self, ctx: Context, hazards: Hazards) -> None:
        self.ctx, self.hazards = ctx, hazards
        self.inserted: set[Stmt] = set()
        self.private: set[Stmt] = set()  # loops that the threads outside their branch cannot follow

    def barrier(self, before: Stmt) -> Stmt:
        barrier = ir.Barrier(loc=before.loc)
        self.inserted.add(barrier)
        return barrier

    def clashes(self, pending: Pending, touches: Iterable[Touch]) -> bool:
        return any(self.hazards.conflict(earlier, later) for later in touches for earlier in pending)

    def block(self, body: Body, pending: Pending, scope: _Scope) -> tuple[Body, Pending]:
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            if not pending and not scope.records:
                return (*result, *body[position:]), pending
            if isinstance(stmt, ir.Barrier):
                pending = {}
            elif isinstance(stmt, (ir.Break, ir.Continue)):
                scope.jumps |= pending
            parts = stmt in self.private or diverges(stmt, self.ctx)
            is_control = isinstance(stmt, (ir.If, ir.For, ir.Loop))
            owner = self.narrowed(stmt, scope.owner) if parts else scope.owner
            touches = list(self.hazards.touches(stmt, owner, inside=parts or not is_control))
            # A wait accesses nothing itself: it makes earlier asynchronous accesses pending.
            if not isinstance(stmt, (ir.Wait, ir.WaitGemms)) and self.clashes(pending, touches):
                result.append(self.barrier(stmt))
                pending = {}
            stmts: Body = (stmt,)
            if isinstance(stmt, ir.If) and parts and scope.records:
                tested = self.hazards.touches(stmt, owner, inside=False)
                stmts, pending = self.partial_branch(stmt, self.merged(pending, tested), owner)
            elif isinstance(stmt, ir.Store) and scope.records and self.reads_what_others_write(stmt, touches):
                stmts, pending = self.split_store(stmt), dict.fromkeys(touch for touch in touches if touch.writes)
            elif scope.records and not isinstance(stmt, ir.BulkStore):  # whose wait brings its own barrier
                in_flight = isinstance(stmt, ir.BulkLoad) or (isinstance(stmt, ir.Parallel) and stmt.asynchronous)
                pending = self.merged(pending, (t for t in touches if not (in_flight and t.writes)))
            if isinstance(stmt, ir.If) and not parts:
                stmts, pending = self.branch(stmt, pending, scope)
            elif isinstance(stmt, (ir.For, ir.Loop)) and not parts:
                stmts, pending = self.loop(stmt, pending, scope)
            result += stmts
        return tuple(result), pending

    def merged(self, pending: Pending, more: Iterable[Touch]) -> Pending:
        result = pending | dict.fromkeys(more)
        if len(result) > _MAX_PENDING:
            vague = (t._replace(indices=None, owner=t.owner if t.owner and not t.owner.vars else None) for t in result)
            result = dict.fromkeys(vague)
        return result

    def branch(self, branch: ir.If, pending: Pending, scope: _Scope) -> tuple[Body, Pending]:
        """A branch that the threads present take together."""
        (then, after_then), (otherwise, after) = (
            self.block(b, pending, scope) for b in (branch.then, branch.otherwise)
        )
        return (replace(branch, then=then, otherwise=otherwise),), self.merged(after_then, after)

    def loop(self, loop: ir.For | ir.Loop, pending: Pending, scope: _Scope) -> tuple[Body, Pending]:
        """Likewise a loop. Its body gets the barriers that it needs itself; what came earlier gets one before it."""

        def through(body: Body, entering: Pending, records: bool) -> tuple[Body, Pending]:
            body, left = self.block(body, entering, inner := _Scope(scope.owner, records))
            return body, self.merged(left, inner.jumps)

        after: Pending = {}
        if scope.records:
            body, after = through(loop.body, {}, True)
            body, survivors = through(body, dict.fromkeys(touch._replace(stale=True) for touch in after), False)
            loop, after = replace(loop, body=body), self.merged(after, survivors)
        count = len(self.inserted)
        survivors = through(loop.body, pending, False)[1]
        if len(self.inserted) > count:
            return (self.barrier(loop), loop), after
        runs = isinstance(loop, ir.Loop) or (
            loop.step == ir.ONE and self.ctx.facts.simplify(ir.less(loop.start, loop.stop)) == ir.TRUE
        )
        return (loop,), self.merged(after, survivors if runs else pending)

    def narrowed(self, stmt: Stmt, owner: Owner) -> Owner:
        """The owner inside a branch: one thread, if the condition names it."""
        while isinstance(stmt, ir.If) and not stmt.otherwise and visit.is_pure(stmt.condition):
            for part in conjuncts(stmt.condition):
                gap = self.ctx.facts.gap(part)
                if isinstance(part, ir.Op) and part.name == "eq" and gap and list(gap.terms) == [self.ctx.thread]:
                    return Owner(-gap.constant / gap.terms[self.ctx.thread], ())
            if len(stmt.then) != 1:
                break
            stmt = stmt.then[0]
        return owner

    def partial_branch(self, branch: ir.If, pending: Pending, owner: Owner) -> tuple[Body, Pending]:
        """A branch that only some threads take. Its two sides run one after the other."""
        self.private.update(filter(ends_on_data, visit.walk([branch])))
        inner = _Scope(owner)
        then, pending = self.block(branch.then, pending, inner)
        otherwise, pending = self.block(branch.otherwise, pending, inner)
        if self.inserted.isdisjoint(visit.walk(then + otherwise)):
            return (branch,), pending
        return tuple(self.opened(replace(branch, then=then, otherwise=otherwise), ir.TRUE)), pending

    def under(self, condition: Expr, body: Body) -> Iterable[Stmt]:
        """The statements, with all threads reaching the inserted barriers and the rest under `condition`."""
        for stmt in body:
            jumps = visit.jumps_out([stmt])  # from a loop that holds a barrier, which all must leave together
            if not jumps and self.inserted.isdisjoint(visit.walk([stmt])):
                yield from guarded(stmt, condition)
            elif not jumps and isinstance(stmt, ir.If):
                yield from self.opened(stmt, condition)
            else:
                yield visit.map_bodies(stmt, lambda inner: self.under(condition, inner))

    def opened(self, branch: ir.If, condition: Expr) -> Iterable[Stmt]:
        taken = Var("taken", dtypes.bool_)
        self.ctx.varying.add(taken)
        yield ir.Let(taken, ir.all_of(condition, branch.condition), loc=branch.loc)
        yield from self.under(taken, branch.then)
        yield from self.under(ir.all_of(condition, negate(taken)), branch.otherwise)

    def reads_what_others_write(self, store: ir.Store, touches: list[Touch]) -> bool:
        reads = [t for t in touches if not t.writes and (t.buffer, t.indices) != (store.buffer, store.indices)]
        return self.clashes(dict.fromkeys(reads), (touch for touch in touches if touch.writes))

    def split_store(self, store: ir.Store) -> Body:
        """Have every thread read before any writes."""
        operands = (*store.indices, store.value)
        held = {expr: Var("value", expr.dtype) for expr in operands if not visit.is_pure(expr)}
        self.ctx.varying.update(held.values())
        lets = [ir.Let(var, expr, loc=store.loc) for expr, var in held.items()]
        return (*lets, self.barrier(store), visit.map_operands(store, lambda expr: held.get(expr, expr)))
