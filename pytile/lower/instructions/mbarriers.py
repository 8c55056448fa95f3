"""mbarriers: one initialisation for all of a kernel's, and the calls that arrive and wait."""

from __future__ import annotations

from collections.abc import Iterable

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


def make_mbarriers(name: str, counts: Iterable[int], loc: ir.Loc | None) -> ir.MBarrierInit:
    counts = tuple(counts)
    return ir.MBarrierInit(ir.on_chip(name, dtypes.uint64, [len(counts)], "shared"), counts, loc=loc)


def pointer(mbarriers: Buffer, index: Expr) -> ir.Address:
    return ir.Address(mbarriers, (index,), "update")


@lowering_pass(requires="thread_guards", provides="mbarriers")
def gather_mbarriers(body: Body, ctx: Context) -> Body:
    """Bring all mbarriers to the top of the kernel, where one barrier makes them ready."""
    inits = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.MBarrierInit)]
    if (inits or ctx.kernel.cluster > 1) and not ctx.target.has_tma:
        what, loc = ("mbarriers", inits[0].loc) if inits else ("clusters", ctx.kernel.loc)
        raise CompileError(f"{what} need sm_90 or later, and this is compiled for {ctx.target.arch}", loc)
    if not inits:
        return body
    rest = visit.rewrite(body, lambda stmt: () if isinstance(stmt, ir.MBarrierInit) else None)
    return (*(ir.Allocate(stmt.buffer, loc=stmt.loc) for stmt in inits), *inits, *rest)


@lowering_pass(requires="placements", provides="mbarrier_calls", on=ir.MBarrierInit)
def expand_mbarriers(body: Body, ctx: Context) -> Body:
    inits = [stmt for stmt in body if isinstance(stmt, ir.MBarrierInit)]
    in_cluster = ctx.kernel.cluster > 1

    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.MBarrierArrive):
            name, rank = (
                ("mbarrier_arrive", ()) if stmt.rank is None or not in_cluster else ("mbarrier_arrive_at", (stmt.rank,))
            )
            return (ir.Call(name, (pointer(stmt.mbarriers, stmt.index), *rank), loc=stmt.loc),)
        if isinstance(stmt, ir.MBarrierWait):
            return (ir.Call("mbarrier_wait", (pointer(stmt.mbarriers, stmt.index), stmt.parity % 2), loc=stmt.loc),)
        if stmt is inits[-1]:
            setup = [
                ir.Call("mbarrier_init", (pointer(each.buffer, ir.const(index)), ir.const(count)), loc=each.loc)
                for each in inits
                for index, count in enumerate(each.counts)
            ]
            ready = ir.Call("start_cluster", loc=stmt.loc) if in_cluster else ir.Barrier(loc=stmt.loc)
            return (*build.when(ir.equal(ctx.thread, 0), [*setup, ir.Call("fence_mbarrier_init", loc=stmt.loc)]), ready)
        return () if isinstance(stmt, ir.MBarrierInit) else None

    # A block's shared memory must last while others may still arrive there.
    return (*visit.rewrite(body, expand), *([ir.Call("sync_cluster", loc=ctx.kernel.loc)] if in_cluster else []))
