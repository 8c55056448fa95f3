"""Give TileLang's bare `T.sync_threads()` its meaning among warp roles: where each has one, they meet there.

    role 0: s[0] = 5; barrier               role 0: s[0] = 5; barrier of 256 threads
    role 1: barrier; y[0] = s[0]     ->     role 1: barrier of 256 threads; y[0] = s[0]

Where one role alone has any, they are its own. A role that came to fewer of them than another would leave that one
waiting for ever, so the numbers must be equal as expressions.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.thread_sets import roles_in, span_of, warp_mask
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index, simplify

Count = Counter[tuple[object, ...]]  # a sum of products; a factor is a loop's bounds, or a side of a branch
OWN_BARRIER = "for a barrier among some threads only, give their number: T.sync_threads(barrier_id, arrive_count)"
_MAX_NODES = 64  # a larger value stays behind its name


@dataclass(frozen=True, eq=False, slots=True)
class BareBarrier(ir.Barrier):
    """A barrier that does not say who waits at it. It never leaves the front end."""


def settle_meetings(body: Body, thread_ids: Sequence[Var]) -> Body:
    if not visit.contains(body, BareBarrier):
        return body
    # Outer roles come first, so that the innermost is kept.
    holders = {s: span_of(role) for role in roles_in(body) for s in visit.walk(role.body) if isinstance(s, BareBarrier)}
    spans = set(holders.values())
    meet = any(not set(a).intersection(b) for a in spans for b in spans)
    threads = {thread for span in spans for thread in span}
    if meet:
        edges = {edge for role in roles_in(body) for edge in (role.first, role.first + role.count)}
        first, *others = (_Counter(thread, thread_ids).count(body, 0) for thread in edges & threads)
        if any(other != first for other in others):
            raise CompileError(
                "a bare T.sync_threads() waits for every warp role, and these may not all come to it equally often; "
                f"put it in the same loops and conditions in each role, or, {OWN_BARRIER}",
                next(iter(holders)).loc,
            )

    def settle(stmt: Stmt) -> Body | None:
        joins = warp_mask(threads) if meet and stmt in holders else 0
        return (ir.Barrier(joins=joins, loc=stmt.loc),) if isinstance(stmt, BareBarrier) else None

    return visit.rewrite(body, settle)


class _Counter:
    """How often one thread comes to a bare barrier, in terms that mean the same in every role."""

    def __init__(self, thread: int, thread_ids: Sequence[Var]) -> None:
        self.thread, self.thread_ids = thread, thread_ids
        self.values: dict[Var, Expr] = {}

    def shared_by_all(self, expr: Expr) -> Expr | None:
        expr = visit.substitute(expr, self.values)
        if expr.variables.isdisjoint(self.thread_ids) and all(buffer.scope == "global" for buffer in expr.loaded):
            return simplify(expr) if is_index(expr.dtype) else expr
        return None

    def factor(self, stmt: Stmt) -> object:
        operands = tuple(map(self.shared_by_all, visit.operands(stmt)))
        is_counted = isinstance(stmt, ir.If) or (isinstance(stmt, ir.For) and not visit.jumps_out(stmt.body))
        return operands if is_counted and None not in operands else stmt

    def count(self, body: Body, depth: int, inside: bool = False) -> Count:
        total: Count = Counter()
        for stmt in body:
            if isinstance(stmt, ir.Let):
                if (value := self.shared_by_all(stmt.value)) is not None and len(visit.nodes(value)) <= _MAX_NODES:
                    self.values[stmt.var] = value
            elif isinstance(stmt, BareBarrier) and inside:
                total[()] += 1
            elif isinstance(stmt, ir.WarpRole) and self.thread in span_of(stmt):
                total += self.count(stmt.body, depth, True)
            elif isinstance(stmt, ir.If):
                then, otherwise = (self.count(side, depth, inside) for side in (stmt.then, stmt.otherwise))
                test, both = self.factor(stmt), then & otherwise
                total += both + _times(then - both, (test, True)) + _times(otherwise - both, (test, False))
            elif isinstance(stmt, (ir.For, ir.Loop)):
                total += self.loop(stmt, depth, inside)
        return total

    def loop(self, loop: ir.For | ir.Loop, depth: int, inside: bool) -> Count:
        bounds = self.factor(loop)
        if isinstance(loop, ir.For):
            self.values[loop.var] = ir.cast(_LEVELS[depth], loop.var.dtype)
        each = self.count(loop.body, depth + 1, inside)
        if isinstance(bounds, tuple) and set(each) <= {()} and all(isinstance(b, ir.Const) for b in bounds):
            start, stop, step = (bound.value for bound in bounds)
            return Counter({(): each[()] * len(range(start, stop, step))} if step else {})
        return _times(each, bounds)


_LEVELS = [Var("level") for _ in range(64)]  # stand for the variables of the loops at each depth


def _times(count: Count, factor: object) -> Count:
    return Counter({(factor, *product): n for product, n in count.items()})
