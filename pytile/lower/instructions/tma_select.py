"""Hand to TMA the single copies that it makes faster, or that the program asks it to make.

    for i, j in Parallel(64, 64):          TmaLoad(x[...], s, loaded)
        s[i, j] = x[r + i, c + j]    ->    if tid == 0: arrive(loaded)
                                           mbarrier_wait(loaded)

Neighbouring loads share one mbarrier. A load by hand that TMA cannot make becomes a plain copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.shapes import may_overlap
from pytile.lower.analysis.uniformity import diverges, is_personal, outermost_divergent, varies
from pytile.lower.context import Context
from pytile.lower.instructions import tma, wgmma
from pytile.lower.instructions.mbarriers import make_mbarriers, pointer
from pytile.lower.passes import lowering_pass

_MIN_BYTES = 16 * 1024  # below this the threads' own copies are as fast, or faster
_MIN_BYTES_WITH_WGMMA = 4096  # where the threads have better uses for their registers


@lowering_pass(
    requires="accumulators shares",
    analyses="uniformity tile_claims",
    provides="tma_loads",
    on=ir.TmaLoad,
    per_role=True,
)
def check_tma_loads(body: Body, ctx: Context) -> Body:
    def check(stmt: Stmt, alone: bool) -> Iterable[Stmt] | None:
        if not alone and diverges(stmt, ctx):
            return (visit.map_bodies(stmt, lambda inner: visit.rewrite(inner, lambda s: check(s, True))),)
        if not isinstance(stmt, ir.TmaLoad):
            return None
        if stmt.leaders >= ctx.threads and not varies(ctx, *visit.operands(stmt)):
            stmt = replace(stmt, leaders=0)
        arrival = ir.If(tma.is_leader(stmt, ctx), (ir.MBarrierArrive(stmt.mbarriers, stmt.index),))
        return *_load(replace(stmt, arrives=False), alone, ctx), *[
            ir.ThreadCode((arrival,), loc=stmt.loc)
        ] * stmt.arrives

    return visit.rewrite(body, lambda stmt: check(stmt, False))


def _load(load: ir.TmaLoad, alone: bool, ctx: Context) -> Iterator[Stmt]:
    """The load with its tile's layouts, or else the threads' own copy. If `alone`, not all of them get here."""
    loc, obstacle = load.loc, None if ctx.target.has_multicast else f"{ctx.target.arch} has no multicast"
    if load.multicast and obstacle:
        ctx.remark("multicast-declined", loc, f"each block loads the whole tile: {obstacle}", True)
        load = replace(load, multicast=False)
    parts = ctx.kernel.cluster if load.multicast else 1
    verdict = obstacle if load.mask and obstacle else tma.claim([(load.src, load.dst)], ctx, parts)
    if verdict is None:
        yield replace(load, panels=tma.claimed(load.dst, ctx))
        return
    if load.mask:
        raise CompileError(
            f"only TMA can load a tile for the blocks of a cluster_mask, and it cannot make this copy: {verdict}. "
            "Let each block load its own",
            loc,
        )
    if alone or load.leaders:
        ctx.remark("tma-declined", loc, f"one thread copies instead of TMA: {verdict}", True)
        yield ir.ThreadCode(build.when(tma.is_leader(load, ctx), tma.by_one_thread(load, ctx)), loc=loc)
    else:
        ctx.remark("tma-declined", loc, f"the threads copy instead of TMA: {verdict}", True)
        yield from (ir.Copy(load.src, load.dst, tma=False, loc=loc), ir.Barrier(loc=loc))
    if not load.expects:
        size = ir.cast(ir.product(load.dst.shape) * load.dst.buffer.dtype.bytes, dtypes.int32)
        landed = ir.Call("mbarrier_complete_tx", (pointer(load.mbarriers, load.index), size))
        yield ir.ThreadCode(build.when(tma.is_leader(load, ctx), [landed]), loc=loc)


@lowering_pass(requires="pipelines", analyses="uniformity tile_claims", provides="tma_copies", per_role=True)
def select_tma(body: Body, ctx: Context) -> Body:
    counters: list[Stmt] = []
    chosen = _choose(body, ctx)

    def block(stmts: Body, repeats: bool) -> Iterator[Stmt]:
        loads: list[tuple[Region, Region, ir.Parallel]] = []
        for stmt in (*stmts, None):
            regions = chosen.get(stmt) if stmt else None
            is_load = regions and regions[1].buffer.scope == "shared"
            distinct = regions and not any(_may_meet(dst, regions[1], ctx) for _, dst, _ in loads)
            if loads and not (isinstance(stmt, ir.Allocate) or (is_load and distinct)):
                yield from _load_together(loads, repeats, counters, ctx)
                loads = []
            if regions and isinstance(stmt, ir.Parallel) and is_load:
                loads.append((*regions, stmt))
            elif regions and isinstance(stmt, ir.Parallel):
                panels = tma.claimed(regions[0], ctx)
                yield ir.TmaStore(*regions, panels, stmt.unawaited, eviction=stmt.eviction, loc=stmt.loc)
            elif isinstance(stmt, (ir.Parallel, ir.ThreadCode)):
                yield stmt
            elif stmt:
                again = repeats or not isinstance(stmt, ir.If)
                yield visit.map_bodies(stmt, lambda inner, again=again: block(inner, again))  # type: ignore[misc]

    result = tuple(block(body, False))
    return (*counters, *result)


def _choose(body: Body, ctx: Context) -> dict[Stmt, tuple[Region, Region]]:
    """The loops that TMA takes, with their sources and destinations."""
    loops = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel)]
    asked_for = {loop for loop in loops if loop.tma}
    chosen: dict[Stmt, tuple[Region, Region]] = {loop: pair for loop in loops if (pair := _wanted(loop, body, ctx))}

    def refuse(loop: Stmt, reason: str) -> None:
        ctx.remark("tma-declined", loop.loc, f"the threads copy instead of TMA: {reason}", loop in asked_for)
        del chosen[loop]

    def decline(verdict_on: Callable[[Region, Region], object]) -> None:
        for loop in loops:
            if loop in chosen and isinstance(verdict := verdict_on(*chosen[loop]), str):
                refuse(loop, verdict)

    def decline_mixed_writes() -> None:
        """Other writes to its tensor must wait for the whole of a store, so TMA takes it only where that is rare."""
        for store, beside in _writes_beside_stores(body, chosen, ctx).items():
            tile, tensor = (region.buffer for region in chosen[store])
            is_handed_on = tile in ctx.foreign and ctx.options.mixed_tma_stores  # which waits for the store in any case
            if tensor.storage in beside or (tensor.storage in ctx.foreign and not is_handed_on):
                refuse(store, f"not every write to `{tensor.name}` is by TMA")

    decline(lambda src, dst: tma.legal_layouts(src, dst, ctx))
    if any(loop.unawaited and loop in chosen for loop in loops) and _others_wait_for_stores(body, ctx):
        decline(lambda _, dst: dst.buffer.scope == "global" and "the first thread may skip a T.tma_store_wait")
    if chosen:
        decline_mixed_writes()
        decline(lambda src, dst: tma.claim([(src, dst)], ctx))  # one copy's layout may rule out another's
        decline_mixed_writes()
    return chosen


def _writes_beside_stores(
    body: Body, chosen: dict[Stmt, tuple[Region, Region]], ctx: Context
) -> dict[Stmt, set[Buffer]]:
    """For each chosen store, what the threads write whenever it runs."""
    stores = {loop for loop, (_, dst) in chosen.items() if dst.buffer.scope == "global"}
    if not stores or not ctx.options.mixed_tma_stores:
        rest = visit.written(visit.rewrite(body, lambda stmt: () if stmt in chosen else None)) if stores else set()
        return {loop: rest for loop in chosen if loop in stores}
    found: dict[Stmt, set[Buffer]] = {}
    for stmts in (body, *(inner for stmt in visit.walk(body) for inner in visit.bodies(stmt))):
        if not stores.isdisjoint(stmts):
            beside = visit.written(s for s in stmts if s not in chosen and isinstance(s, (*ir.BLOCK_WIDE, ir.Store)))
            found |= {stmt: beside for stmt in stmts if stmt in stores}
    return found


def _others_wait_for_stores(body: Body, ctx: Context) -> bool:
    """Only the thread that starts a store can wait for it, and that is the first."""
    for stmt in outermost_divergent(body, ctx):
        if not isinstance(stmt, ir.If):
            skipped = visit.bodies(stmt)[0]
        else:
            taken = ctx.facts.simplify(visit.substitute(stmt.condition, {ctx.thread: ir.ZERO}))
            if taken == ir.TRUE and _others_wait_for_stores(stmt.then, ctx):
                return True
            skipped = stmt.otherwise if taken == ir.TRUE else stmt.then + stmt.otherwise
        if visit.calls(skipped, Trait.STORE_WAIT):
            return True
    return False


def _wanted(loop: ir.Parallel, body: Body, ctx: Context) -> tuple[Region, Region] | None:
    if loop.asynchronous or loop.tma is False or loop.width:
        return None
    regions = tma.regions_of(loop, ctx)
    if not regions or {region.buffer.scope for region in regions} != {"global", "shared"} or is_personal(loop, ctx):
        if loop.tma:
            ctx.remark("tma-declined", loop.loc, "the threads copy instead of TMA: it is no plain copy of a box", True)
        return None
    tile = next(region for region in regions if region.buffer.scope == "shared")
    is_better = ctx.target.has_tma and ctx.options.tma and (loop.eviction or _is_faster(tile, body, ctx))
    return regions if loop.tma or is_better else None


def _is_faster(tile: Region, body: Body, ctx: Context) -> bool:
    """For a copy whose program says nothing: whole rows of a large matrix that is not transposed in shared memory.

    Long single rows would take many small boxes, and so would a swizzle against column-wise accesses.
    """
    size = (ir.static(ir.product(tile.shape)) or 0) * tile.buffer.dtype.bytes
    if not tile.spans or ir.static(tile.shape[-1]) != tile.buffer.extents[-1]:
        return False
    if any(wgmma.runs(plan) for plan in ctx.accumulators.values()):
        return size >= _MIN_BYTES_WITH_WGMMA and len(tile.spans) > 1
    for loop in visit.walk(body) if size >= _MIN_BYTES else ():
        accesses = visit.accesses(loop.body) if isinstance(loop, ir.Parallel) else []
        rows = {
            frozenset(visit.variables(*a.indices[-1:])) for a in accesses if a.indices and a.buffer.scope == "shared"
        }
        if len(rows) > 1 and any(access.buffer is tile.buffer for access in accesses):
            return False
    return size >= _MIN_BYTES and len(tile.spans) > 1


def _may_meet(a: Region, b: Region, ctx: Context) -> bool:
    return a == b or may_overlap(a, b, ctx)


def _load_together(
    loads: list[tuple[Region, Region, ir.Parallel]], repeats: bool, counters: list[Stmt], ctx: Context
) -> Iterator[Stmt]:
    loc = loads[-1][2].loc
    mbarrier = make_mbarriers(f"{loads[0][1].buffer.name}_loaded", [1], loc)
    parity: ir.Expr = ir.ZERO
    yield mbarrier
    if repeats:
        phases, parity = Buffer("phase", dtypes.int32, (), "local"), Var("parity")
        counters.append(ir.Allocate(phases, zeroed=True, loc=loc))
        yield ir.Let(parity, ir.Load(phases, ()), loc=loc)
        yield ir.Store(phases, (), 1 - parity, loc=loc)
        yield ir.Barrier(loc=loc)  # so that no thread is still waiting for the last phase
    for src, dst, stmt in loads:
        panels = tma.claimed(dst, ctx)
        yield ir.TmaLoad(src, dst, mbarrier.buffer, ir.ZERO, panels=panels, eviction=stmt.eviction, loc=stmt.loc)
    yield ir.ThreadCode((ir.If(ir.equal(ctx.thread, 0), (ir.MBarrierArrive(mbarrier.buffer, ir.ZERO),)),), loc=loc)
    yield ir.ThreadCode((ir.MBarrierWait(mbarrier.buffer, ir.ZERO, parity),), loc=loc)
