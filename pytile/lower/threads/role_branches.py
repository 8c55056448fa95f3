"""The warp roles become the branches of one if-else chain, which is what setmaxnreg needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.ir import Body, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.uniformity import is_first_thread
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

_JOINING = 14  # the named barrier at which roles meet from within; each has one of its own too, from 1 up


@lowering_pass(requires="tma_calls min_blocks_per_sm mbarrier_calls", provides="role_branches", on=ir.WarpRole)
def open_roles(body: Body, ctx: Context) -> Body:
    roles = ctx.roles
    warp, find_warp = build.warp_index(ctx)

    def own_code(role: ir.WarpRole) -> Iterator[Stmt]:
        group, number = ctx.in_role(role), roles.index(role) + 1

        def name_barrier(stmt: Stmt) -> Iterable[Stmt] | None:
            if not isinstance(stmt, ir.Barrier):
                return None
            if stmt.joins:
                return (replace(stmt, named=(_JOINING, stmt.joins)),)
            return (replace(stmt, named=(stmt.named[0], ctx.threads) if stmt.named else (number, role.count)),)

        yield ir.Let(group.thread, ctx.thread - role.first)
        for stmt in visit.rewrite(role.body, name_barrier):
            if isinstance(stmt, ir.If) and visit.calls([stmt], Trait.TMA_LOAD) and is_first_thread(stmt, group):
                # Only after an election does ptxas know that one lane is left, and issue TMA without a loop over lanes.
                elected = Var("elected", dtypes.bool_)
                alone = visit.substitute_in(stmt.then, {group.thread: ir.ZERO})
                election = ir.Call("elect", result=elected), ir.If(elected, alone)
                stmt = ir.If(ir.equal(warp, role.first // WARP), election, loc=stmt.loc)
            yield stmt

    chain = tuple(own_code(roles[-1]))
    for role in reversed(roles[:-1]):
        chain = (ir.If(ir.less(warp, (role.first + role.count) // WARP), tuple(own_code(role)), chain, loc=role.loc),)
    return visit.rewrite(
        body, lambda stmt: (find_warp, *chain) if stmt is roles[0] else () if stmt in roles else (stmt,)
    )
