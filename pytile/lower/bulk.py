"""Hand to the copy engine the single copies that it makes faster, or that the program asks it to make.

    for i, j in Parallel(64, 64):          BulkLoad(x[...], s, loaded)
        s[i, j] = x[r + i, c + j]    ->    if tid == 0: arrive(loaded)
                                           await(loaded)

Neighbouring loads share one mbarrier. A load by hand that the engine cannot make becomes a plain copy.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pytile import dtypes, ir, visit
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Region, Stmt, Var
from pytile.lower import engine, wgmma
from pytile.lower.context import Context
from pytile.lower.divergence import diverges, is_personal
from pytile.lower.signals import make_signals
from pytile.lower.tiles import may_overlap
from pytile.target import MAX_TENSOR_MAPS

_MIN_BYTES = 16 * 1024  # below this the threads' own copies are as fast, or faster
_MIN_BYTES_WITH_WGMMA = 4096  # where the threads have better uses for their registers


def check_bulk_loads(body: Body, ctx: Context) -> Body:
    def check(stmt: Stmt, alone: bool) -> Iterable[Stmt] | None:
        if not alone and diverges(stmt, ctx):
            return (visit.map_bodies(stmt, lambda inner: visit.rewrite(inner, lambda s: check(s, True))),)
        if not isinstance(stmt, ir.BulkLoad):
            return None
        verdict = engine.legal_layouts(stmt.src, stmt.dst, ctx, ctx.kernel.cluster if stmt.multicast else 1)
        if not isinstance(verdict, str):
            ctx.allowed[stmt.dst.buffer] = verdict
            return None
        if alone:
            raise CompileError(
                f"TMA cannot make this copy: {verdict}. Run it on all the role's threads, "
                "which can then make it themselves",
                stmt.loc,
            )
        ctx.remark(stmt.loc, f"the threads copy instead of TMA: {verdict}", True)
        return ir.Copy(stmt.src, stmt.dst, tma=False, loc=stmt.loc), ir.Barrier(loc=stmt.loc)

    return visit.rewrite(body, lambda stmt: check(stmt, False)) if visit.contains(body, ir.BulkLoad) else body


def use_copy_engine(body: Body, ctx: Context) -> Body:
    counters: list[Stmt] = []
    taken: list[tuple[Region, Region]] = []

    def choose(loop: Stmt) -> tuple[Region, Region] | None:
        if not isinstance(loop, ir.Parallel) or loop.asynchronous or loop.tma is False or loop.width:
            return None
        regions = engine.regions_of(loop, ctx)
        if (
            regions is None
            or {region.buffer.scope for region in regions} != {"global", "shared"}
            or is_personal(loop, ctx)
        ):
            if loop.tma:
                ctx.remark(loop.loc, "the threads copy instead of TMA: it is no plain copy of a box", True)
            return None
        tile = next(region for region in regions if region.buffer.scope == "shared")
        if not loop.tma and not (ctx.target.has_tma and ctx.options.tma and _is_faster(tile, body, ctx)):
            return None
        verdict = engine.legal_layouts(*regions, ctx) if len(taken) < MAX_TENSOR_MAPS else "too many tensor maps"
        if (
            not isinstance(verdict, str)
            and regions[0] is tile
            and not _is_only_writer(loop, regions[1].buffer, body, ctx)
        ):
            verdict = f"not every write to `{regions[1].buffer.name}` can be made by it"
        if isinstance(verdict, str):
            ctx.remark(loop.loc, f"the threads copy instead of TMA: {verdict}", bool(loop.tma))
            return None
        ctx.allowed[tile.buffer] = verdict
        taken.append(regions)
        return regions

    def block(stmts: Body, repeats: bool) -> Iterator[Stmt]:
        loads: list[tuple[Region, Region, Stmt]] = []
        for stmt in (*stmts, None):
            regions = choose(stmt) if stmt else None
            is_load = regions and regions[1].buffer.scope == "shared"
            distinct = regions and not any(_may_meet(dst, regions[1], ctx) for _, dst, _ in loads)
            if loads and not (isinstance(stmt, ir.Allocate) or (is_load and distinct)):
                yield from _load_together(loads, repeats, counters, ctx)
                loads = []
            if regions and stmt and is_load:
                loads.append((*regions, stmt))
            elif regions and stmt:
                yield ir.BulkStore(*regions, loc=stmt.loc)
            elif isinstance(stmt, (ir.Parallel, ir.Phase)):
                yield stmt
            elif stmt:
                again = repeats or not isinstance(stmt, ir.If)
                yield visit.map_bodies(stmt, lambda inner, again=again: block(inner, again))  # type: ignore[misc]

    result = tuple(block(body, False))
    return (*counters, *result)


def _is_faster(tile: Region, body: Body, ctx: Context) -> bool:
    """For a copy whose program says nothing: a large matrix that is not transposed in shared memory.

    Long single rows would take many small boxes, and so would a swizzle against column-wise accesses.
    """
    size = (ir.static(ir.product(tile.shape)) or 0) * tile.buffer.dtype.bytes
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


def _is_only_writer(store: ir.Parallel, tensor: Buffer, body: Body, ctx: Context) -> bool:
    """Whether all the kernel's writes to a tensor are stores like this one, so that the engine makes them all."""
    writers = [
        loop
        for loop in visit.walk(body)
        if isinstance(loop, ir.Parallel) and tensor.storage in visit.written(loop.body)
    ]
    tile = engine.regions_of(store, ctx)
    for loop in writers:
        regions = engine.regions_of(loop, ctx)
        alike = regions and tile and (loop.tma, loop.width, regions[0].shape) == (store.tma, store.width, tile[0].shape)
        if not (alike and regions and regions[0].buffer.scope == "shared") or isinstance(
            engine.legal_layouts(*regions, ctx), str
        ):
            return False
    return tensor not in ctx.foreign


def _load_together(
    loads: list[tuple[Region, Region, Stmt]], repeats: bool, counters: list[Stmt], ctx: Context
) -> Iterator[Stmt]:
    loc = loads[-1][2].loc
    signals = make_signals(f"{loads[0][1].buffer.name}_loaded", [1], loc)
    parity: ir.Expr = ir.ZERO
    yield signals
    if repeats:
        phases, parity = Buffer("phase", dtypes.int32, (), "local"), Var("parity")
        counters.append(ir.Allocate(phases, zeroed=True, loc=loc))
        yield ir.Let(parity, ir.Load(phases, ()), loc=loc)
        yield ir.Store(phases, (), 1 - parity, loc=loc)
        yield ir.Barrier(loc=loc)  # so that no thread is still waiting for the last phase
    yield from (ir.BulkLoad(src, dst, signals.buffer, ir.ZERO, loc=stmt.loc) for src, dst, stmt in loads)
    yield ir.Phase((ir.If(ir.equal(ctx.thread, 0), (ir.Arrive(signals.buffer, ir.ZERO),)),), loc=loc)
    yield ir.Phase((ir.Await(signals.buffer, ir.ZERO, parity),), loc=loc)
