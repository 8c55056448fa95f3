"""Find the mbarriers that a program uses as barriers, which spare its threads any other.

    for k in range(n):
        s[:] = f
        arrive(m)                  (and so does every other role that arrives at `m`)
        wait(m, k % 2)
        g[:] = s[::-1]             (no barrier: the phase has ended, so each thread has arrived after its write)

That holds if a phase takes as many arrivals as there are threads that arrive, and none can arrive twice in one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower.analysis.uniformity import diverges
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="store_waits", analyses="uniformity", provides="rendezvous", on=ir.MBarrierWait)
def find_rendezvous(body: Body, ctx: Context) -> Body:
    inits = [stmt for stmt in body if isinstance(stmt, ir.MBarrierInit) and len(stmt.counts) == 1]
    if not inits or ctx.kernel.cluster > 1:
        return body
    outside = tuple(stmt for stmt in body if not isinstance(stmt, ir.WarpRole))
    groups = [_Group(role.count, role.body, ctx.in_role(role)) for role in ctx.roles]
    groups.append(_Group(0 if ctx.roles else ctx.threads, outside, ctx))
    for init in inits:
        arriving = [group for group in groups if init.buffer in group.arrivals]
        counts = [group.threads for group in arriving]
        if all(counts) and sum(counts) == init.counts[0]:
            pairs = [pair for group in arriving if (pair := group.wait_and_arrival(init.buffer))]
            ctx.rendezvous.update(pairs if len(pairs) == len(arriving) else ())
    return body


class _Group:
    """Some threads and their code. `arrivals` has all that may arrive at each mbarrier, in order."""

    def __init__(self, threads: int, body: Body, ctx: Context) -> None:
        self.threads, self.ctx, self.facts, self.bodies = threads, ctx, ctx.facts, list(_run_once(body))
        self.counts_phases = functools.cache(self._counts_phases)
        self.arrivals: dict[Buffer, list[Stmt]] = {}
        for stmt in visit.walk(body):
            if isinstance(stmt, ir.MBarrierArrive) or (isinstance(stmt, ir.TmaLoad) and stmt.arrives):
                self.arrivals.setdefault(stmt.mbarriers, []).append(stmt)
            elif isinstance(stmt, ir.Call):
                for access in visit.own_accesses(stmt):
                    self.arrivals.setdefault(access.buffer, []).append(stmt)

    def wait_and_arrival(self, mbarrier: Buffer) -> tuple[Stmt, Stmt] | None:
        """If the group arrives and then waits for that phase, once or in each trip. One more arrival may follow."""
        first, *last = arrivals = self.arrivals[mbarrier]
        once = [stmt for body in self.bodies for stmt in body]
        if len(last) > 1 or not all(stmt in once for stmt in last) or not all(map(_is_plain, arrivals)):
            return None
        loop = next((stmt for stmt in once if isinstance(stmt, ir.For) and first in stmt.body), None)
        around = (stmt for stmt in once if first in visit.walk([stmt]))
        if any(diverges(stmt, self.ctx) for stmt in around):  # the threads that go another way do not wait
            return None
        body = loop.body if loop else next((body for body in self.bodies if first in body), (first,))
        for wait in body[body.index(first) :]:
            if isinstance(wait, ir.MBarrierWait) and wait.mbarriers is mbarrier:
                if self.counts_phases(wait.parity, loop) if loop else ir.static(wait.parity) == 0:
                    return wait, first
        return None

    def _counts_phases(self, parity: Expr, loop: ir.For) -> bool:
        if (ir.static(loop.start), ir.static(loop.step)) != (0, 1) or visit.jumps_out(loop.body):
            return False
        self.facts.declare(pairs := Var("pairs", loop.var.dtype), 0, self.facts.bounds(loop.var)[1] // 2)
        parities = (visit.substitute(parity % 2, {loop.var: pairs * 2 + odd}) for odd in (0, 1))
        return [ir.static(self.facts.simplify(each)) for each in parities] == [0, 1]


def _is_plain(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.MBarrierArrive) and stmt.counts and not stmt.after_copies


def _run_once(body: Body) -> Iterator[Body]:
    """The bodies that a thread runs at most once."""
    yield body
    for stmt in body:
        if isinstance(stmt, ir.If):
            yield from (*_run_once(stmt.then), *_run_once(stmt.otherwise))
