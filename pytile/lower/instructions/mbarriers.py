"""mbarriers: one initialisation for all of a kernel's, and the calls that arrive and wait, there and in a cluster."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.instructions.clusters import moves_data
from pytile.lower.passes import lowering_pass

_USES = ir.MBarrierInit, ir.ClusterBarrier, ir.RemoteCopy


def make_mbarriers(name: str, counts: Iterable[int], loc: ir.Loc | None) -> ir.MBarrierInit:
    counts = tuple(counts)
    return ir.MBarrierInit(ir.on_chip(name, dtypes.uint64, [len(counts)], "shared"), counts, loc=loc)


def pointer(mbarriers: Buffer, index: Expr) -> ir.Address:
    return ir.Address(mbarriers, (index,), "update")


@lowering_pass(requires="thread_guards", provides="mbarriers")
def gather_mbarriers(body: Body, ctx: Context) -> Body:
    """Bring all mbarriers to the top of the kernel, where one barrier makes them ready."""
    uses = [stmt for stmt in visit.walk(body) if isinstance(stmt, _USES)]
    inits = [stmt for stmt in uses if isinstance(stmt, ir.MBarrierInit)]
    if (uses or ctx.kernel.cluster > 1) and not ctx.target.has_tma:
        what, loc = ("mbarriers", inits[0].loc) if inits else ("clusters", (*uses, ctx.kernel)[0].loc)
        raise CompileError(f"{what} need sm_90 or later, and this is compiled for {ctx.target.arch}", loc)
    if not inits:
        return body
    rest = visit.rewrite(body, lambda stmt: () if isinstance(stmt, ir.MBarrierInit) else None)
    return (*(ir.Allocate(stmt.buffer, loc=stmt.loc) for stmt in inits), *inits, *rest)


@lowering_pass(requires="remote_calls", provides="mbarrier_calls")
def expand_mbarriers(body: Body, ctx: Context) -> Body:
    stmts = visit.walk(body)
    if ctx.kernel.cluster == 1 and not any(isinstance(stmt, _USES) for stmt in stmts):
        return body
    inits = [stmt for stmt in body if isinstance(stmt, ir.MBarrierInit)]
    remote = {stmt.dst.buffer for stmt in visit.walk(ctx.kernel.body) if moves_data(stmt)}
    across = (True,) * bool(remote)  # only then does an arrival or a wait pay for ordering the whole cluster's memory
    reaches_peers = ctx.kernel.cluster > 1 and bool(inits or remote)
    # What another block writes, or a cp.async that an mbarrier tracks, lands where its writer cannot fence it.
    tracking = {stmt.mbarriers for stmt in stmts if isinstance(stmt, ir.MBarrierArrive) and stmt.after_copies}
    fences_always = not remote.isdisjoint(ctx.async_tiles)

    def calls(stmt: Stmt) -> Iterator[ir.Call]:
        if isinstance(stmt, ir.MBarrierArrive):
            yield _arrival(stmt, across, ctx)
        elif isinstance(stmt, ir.MBarrierWait):
            yield ir.Call("mbarrier_wait", (pointer(stmt.mbarriers, stmt.index), stmt.parity % 2), template=across)
            if fences_always or (ctx.async_tiles and stmt.mbarriers in tracking):
                yield ir.Call("fence_proxy_async")
        elif isinstance(stmt, ir.ClusterBarrier):
            yield from [ir.Call("cluster_arrive", template=(stmt.relaxed,))] * stmt.arrives
            yield from [ir.Call("cluster_wait"), *[ir.Call("fence_proxy_async")] * fences_always] * stmt.waits

    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.MBarrierInit):
            return _made_ready(inits, ctx) if stmt is inits[-1] else ()
        return [replace(call, loc=stmt.loc) for call in calls(stmt)] or None

    # A block's shared memory must be there for as long as others may reach it.
    first = [ir.Call("start_cluster", loc=ctx.kernel.loc)] * (reaches_peers and not inits)
    is_awaited = bool(visit.calls(body, Trait.SEND))  # each block has then waited for all that it was sent
    last = [ir.Call("sync_cluster", loc=ctx.kernel.loc)] * (reaches_peers and not is_awaited)
    return *first, *visit.rewrite(body, expand), *last


def _arrival(stmt: ir.MBarrierArrive, across: tuple[bool, ...], ctx: Context) -> ir.Call:
    at = pointer(stmt.mbarriers, stmt.index)
    if stmt.after_copies:
        return ir.Call("mbarrier_track_copies", (at,), template=(stmt.counts,))
    if stmt.bytes is not None:
        return ir.Call("mbarrier_arrive_expect_tx" if stmt.counts else "mbarrier_expect_tx", (at, stmt.bytes))
    if stmt.rank is None or ctx.kernel.cluster == 1:
        return ir.Call("mbarrier_arrive", (at,))
    return ir.Call("mbarrier_arrive_at", (at, stmt.rank), template=across)


def _made_ready(inits: list[ir.MBarrierInit], ctx: Context) -> Body:
    loc = inits[-1].loc
    setup = [
        ir.Call("mbarrier_init", (pointer(each.buffer, ir.const(index)), ir.const(count)), loc=each.loc)
        for each in inits
        for index, count in enumerate(each.counts)
    ]
    ready = ir.Call("start_cluster", loc=loc) if ctx.kernel.cluster > 1 else ir.Barrier(loc=loc)
    return *build.when(ir.equal(ctx.thread, 0), [*setup, ir.Call("fence_mbarrier_init", loc=loc)]), ready
