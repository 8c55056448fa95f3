"""Bring all lanes of a warp to a named barrier that any of them comes to.

    if not returned:                    lanes = ballot(all, not returned)
        named_barrier(id, 64)    ->     if lanes != 0:
                                            named_barrier(shuffle(all, id, one of lanes), 64)

The hardware counts a warp only when each lane has arrived or exited. Lanes that have returned do not exit before the
block's last barrier, and neither do the spare lanes of a block that is no multiple of a warp.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower.analysis.uniformity import parts_warps
from pytile.lower.build import when
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.lockstep import Predicator
from pytile.lower.sync.warp_scope import ALL_LANES
from pytile.target import WARP


@lowering_pass(
    requires="thread_guards", analyses="uniformity", provides="whole_warps", on=ir.NamedBarrier, per_role=True
)
def gather_lanes(body: Body, ctx: Context) -> Body:
    if not ctx.kernel.has_returns and ctx.threads == ctx.user_threads:
        return body
    chosen = {stmt for stmt in visit.walk(body) if parts_warps(stmt, ctx) and visit.contains([stmt], ir.NamedBarrier)}
    return tuple(_Gatherer(chosen, ctx).block(body, ir.TRUE, None)) if chosen else body


class _Gatherer(Predicator):
    barriers = (ir.NamedBarrier,)

    def barrier(self, stmt: Stmt, active: Expr) -> Iterable[Stmt]:
        assert isinstance(stmt, ir.NamedBarrier)
        if active == ir.TRUE:
            return (stmt,)
        lanes, shuffles = Var("lanes", dtypes.uint32), list[Stmt]()

        def of_an_active_lane(operand: Expr) -> Expr:
            if isinstance(operand, ir.Const):
                return operand
            lane = WARP - 1 - ir.cast(ir.op("clz", lanes), dtypes.int32)
            told = Var("told", operand.dtype)
            shuffles.append(ir.Call("shuffle", (ALL_LANES, operand, lane, ir.const(WARP)), told, loc=stmt.loc))
            return told

        whole = replace(stmt, id=of_an_active_lane(stmt.id), count=of_an_active_lane(stmt.count))
        vote = ir.Call("ballot", (ALL_LANES, active), lanes, loc=stmt.loc)
        return vote, *when(ir.op("ne", lanes, ir.const(0, lanes.dtype)), [*shuffles, whole])

    def can_follow(self, stmt: Stmt, active: Expr) -> bool:
        return active == ir.TRUE and not parts_warps(stmt, self.ctx)

    def vote(self, staying: Expr, begun: Expr) -> tuple[Body, Body]:
        lanes = Var("lanes", dtypes.uint32)
        ends = when(ir.op("eq", lanes, ir.const(0, lanes.dtype)), [ir.Break()])
        return (), (ir.Call("ballot", (ALL_LANES, staying), lanes), *ends)
