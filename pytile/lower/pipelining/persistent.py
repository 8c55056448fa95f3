"""Let one block on each SM take many tiles of a grid, so that its producer loads for the next during an epilogue.

    Kernel(16, 32) as (bx, by):           Kernel(workers) as block:
        body                       ->         for wave in range(waves):
                                                  tile = wave * workers + block
                                                  if tile < 512: bx, by = tile % 16, tile // 16; body

That pays where an SM holds only one block; otherwise its blocks cover each other's starts and ends.

Tiles whose work differs cannot be shared out in advance. They go in rounds of one block for each SM: the first takes
half of the waves, the next a quarter, and so on, and the hardware starts each block on the SM that is free first.
That takes about a dozen waves to even out, so with fewer each block keeps to one tile.

Where rows of a tensor straddle sectors, L2 cannot feed the tensor cores. Two blocks with an operand in common then form
a cluster, and each fetches half of that operand for both.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.dependence import deciders
from pytile.irtools.grids import SM_COUNT, in_panels
from pytile.lower import build
from pytile.lower.analysis.blocks import are_independent
from pytile.lower.analysis.shapes import most_blocks
from pytile.lower.analysis.uniformity import uniformity
from pytile.lower.context import Context
from pytile.lower.instructions import tma, wgmma
from pytile.lower.passes import lowering_pass
from pytile.lower.pipelining import epilogues
from pytile.lower.pipelining.plans import Box, WarpSpecPlan, is_alone, plan_loops
from pytile.lower.pipelining.producers import overwrites
from pytile.target import MAX_GRID_X, SECTOR_BYTES

_MOST_SMS = 1024
_MOST_TILES = 1 << 28  # beyond this, each block takes one, so that no tile's number nears 2^31
_MOST_ROUNDS = 8
_SMS_FOR_A_WAVE = 11  # uneven tiles even out over a wave for so many SMs; with fewer waves, each block takes one
_LONG_LOOP = 32  # trips, beside which an epilogue in parts costs little
_MANY_PAIRS = 8  # beside which a last one that is half idle counts for little
_PANEL = 16  # rows of tiles that are in work together, where the program does not say


class _Order(NamedTuple):
    """The grid's extents and T.use_swizzle's panel, both in pairs of tiles along the axis that is `paired`, if any."""

    extents: list[Expr]
    panel: int
    paired: int | None

    @property
    def cluster(self) -> int:
        return 1 if self.paired is None else 2


@lowering_pass(
    requires="accumulators barrier_ids tma_reductions remote_arrivals dependent_launch",
    analyses="uniformity tile_claims",
    provides="persistent paired host_values tile_number",
    on=ir.Gemm,
    switches="persistent warp_specialize async_copy tma barriers",
)
def make_persistent(body: Body, ctx: Context) -> Body:
    kernel = ctx.kernel
    if not ctx.target.has_wgmma or ctx.roles or not _may_take_turns(body, ctx):
        return body
    if visit.contains(body, ir.TmaStore):  # the tile of a loop's sums by TMA has the memory that an epilogue would need
        return body
    if (most := most_blocks(kernel, ctx.facts)) <= (sms := ctx.target.sm_count):
        return body
    if not (is_even := _is_even(body, ctx)) and most < sms * (sms // _SMS_FOR_A_WAVE):
        return body
    plans = [plan for plan in plan_loops(body, ctx).values() if isinstance(plan, WarpSpecPlan)]
    if not any(is_alone(plan.loop, ctx) for plan in plans):
        return body
    if (excess := epilogues.least_shared_bytes(body, ctx) - ctx.target.shared_bytes) > 0:
        text = (
            f"each block takes one tile: to load during its epilogue would take {excess:,} more bytes of shared memory"
        )
        ctx.remark("persistent-declined", kernel.loc, text)
        return body
    order = _order(plans, body, ctx)
    body = _with_a_fourth_stage(body, plans, ctx) if ctx.paired else body
    block, tile = Var("block"), ctx.facts.counter("tile", MAX_GRID_X)
    work = _at_tile(_cleared_by_gemms(body, ctx), tile, block % order.cluster, order, ctx)
    count, loop = _over_tiles(block, tile, work, is_even, order, ctx)
    ctx.provide(persistent=replace(kernel, grid=(count,), blocks=(block,), cluster=order.cluster, panel=0))
    ctx.provide(tile_number=tile)
    how = "each an equal share" if is_even else "ever fewer, since their work differs"
    ctx.remark("persistent", kernel.loc, f"a block takes many tiles, {how}, and loads for the next during an epilogue")
    return (loop,)


def _may_take_turns(body: Body, ctx: Context) -> bool:
    """Whether no block can wait for another, nor counts on when it starts or ends."""
    kernel = ctx.kernel
    if kernel.cluster > 1 or kernel.cooperative or kernel.has_returns or kernel.hints.min_blocks_per_sm > 1:
        return False
    return are_independent(body)


def _follows(exprs: Sequence[Expr], ctx: Context) -> set[object]:
    """The block indices on which some values depend."""
    return ctx.analysis(uniformity).graph.prerequisites(*exprs).intersection(ctx.kernel.blocks)


def _is_even(body: Body, ctx: Context) -> bool:
    """Whether every tile has the same GEMMs."""
    around = (stmt for stmt in visit.walk(body) if visit.bodies(stmt) and visit.contains([stmt], ir.Gemm))
    return not _follows([expr for stmt in around for expr in deciders(stmt)], ctx)


def _order(plans: Sequence[WarpSpecPlan], body: Body, ctx: Context) -> _Order:
    kernel = ctx.kernel
    extents, panel = [ir.index_op("max", extent, 0) for extent in kernel.grid], kernel.panel
    loads = [(box, plan) for plan in plans for boxes in plan.boxes.values() for box in boxes]
    follows = [_follows(src.origin, ctx) for (src, _), _ in loads]
    common = [[load for load, own in zip(loads, follows) if var not in own] for var in kernel.blocks[:2]]
    if not panel and len(common) == 2 and all(common) and ctx.facts.bounds(extents[0])[1] > _PANEL:
        panel = _PANEL
    if not (ctx.options.multicast and any(_straddles(box, ctx) for box, _ in loads)):
        return _Order(extents, panel, None)
    control = _follows([expr for plan in plans for expr in plan.control], ctx)
    if any(buffer.scope == "global" for buffer in visit.written(plan.loop for plan in plans)):
        return _Order(extents, panel, None)

    def saved(axis: int) -> int:
        """The bytes of a trip that a pair along this axis would share."""
        count = ir.static(extents[axis]) or 0
        if kernel.blocks[axis] in control or (count % 2 and count < _MANY_PAIRS * 2):
            return 0
        if (count % 2 or not count) and _reads_what_it_writes(
            body, ctx
        ):  # which a block that only helps would race for
            return 0
        legal = (box for box, plan in common[axis] if not isinstance(tma.legal_layouts(*box, ctx, 2, plan.stages), str))
        return sum((ir.static(ir.product(dst.shape)) or 0) * dst.buffer.dtype.bytes for _, dst in legal)

    if not saved(axis := max(range(len(common)), key=saved)):
        return _Order(extents, panel, None)
    ctx.provide(paired=kernel.blocks[axis])
    extents[axis] = extents[axis] // 2 + extents[axis] % 2
    return _Order(extents, -(-panel // 2) if axis == (kernel.panel_order == "row") else panel, axis)


def _reads_what_it_writes(body: Body, ctx: Context) -> bool:
    written = visit.written(body)
    reads = (access for access in visit.accesses(body) if access.reads and not access.atomic)
    return any(access.buffer.scope == "global" and ctx.may_change(access.buffer, written) for access in reads)


def _with_a_fourth_stage(body: Body, plans: Sequence[WarpSpecPlan], ctx: Context) -> Body:
    """A pair's stage is free only when both blocks are done with it, so three cover too little of a load."""
    (plan, *others), loop = plans, plans[0].loop
    if others or plan.stages != 3 or not ctx.options.extra_stages or ctx.staging_limit or loop.stages != 3:
        return body
    deeper = visit.rewrite(body, lambda stmt: (replace(loop, stages=4),) if stmt is loop else None)
    is_long = ctx.facts.bounds(build.trip_count(loop))[1] >= _LONG_LOOP
    if not is_long or epilogues.least_shared_bytes(deeper, ctx) > ctx.target.shared_bytes:
        return body
    ctx.remark("more-stages", loop.loc, "has 4 stages, more than it asks for, since it waits for two blocks")
    return deeper


def _straddles(box: Box, ctx: Context) -> bool:
    """Whether the rows of a box are known to start within sectors."""
    tensor = box[0].buffer
    strides = (ir.static(tensor.strides[span.axis]) or 0 for span in box[0].spans[:-1])
    return any(stride * tensor.dtype.bytes % SECTOR_BYTES for stride in strides)


def _over_tiles(block: Var, tile: Var, body: Body, is_even: bool, order: _Order, ctx: Context) -> tuple[Expr, Stmt]:
    """The number of blocks, and the loop in which one runs `body` for each of its tiles."""
    facts, loc, size = ctx.facts, ctx.kernel.loc, order.cluster

    def named(name: str, value: Expr) -> Expr:
        if ir.static(value := facts.simplify(value)) is not None:
            return value
        ctx.host_values.append(let := ir.Let(Var(name, value.dtype), value, loc=loc))
        facts.declare_defined(let)
        return let.var

    facts.declare(SM_COUNT, 1, _MOST_SMS)
    total: Expr = ir.const(1, dtypes.int64)
    for extent in order.extents:
        total = ir.index_op("min", total * ir.index_op("min", extent, 2**31), 2**31)
    total = named("total", total)
    tiles, is_huge = named("tiles", _positive(total, ctx)), facts.simplify(ir.less(_MOST_TILES, total))
    is_short = ir.FALSE if is_even else ir.less(tiles * size, SM_COUNT * (SM_COUNT // _SMS_FOR_A_WAVE))
    at_once = ir.index_op("max", SM_COUNT // size, 1)
    room = named("room", ir.op("select", ir.op("or", is_huge, is_short), tiles, at_once))
    waves = named("waves", (tiles - 1) // room + 1)
    # For even work, the fewest that need no more waves: idle SMs leave their power to the rest.
    workers = named("workers", (tiles - 1) // waves + 1 if is_even else ir.index_op("min", room, tiles))
    wave, worker = facts.counter("wave", facts.bounds(waves)[1]), block // size
    count, first, last, place = workers, ir.as_index(0), waves, worker
    if not is_even:
        count *= sum((ir.cast(ir.less(2**n - 1, waves), dtypes.int32) for n in range(1, _MOST_ROUNDS)), ir.as_index(1))
        left = ir.op("shr", waves, worker // workers)
        first, last = (
            waves - left,
            waves - ir.op("select", ir.less(worker // workers, _MOST_ROUNDS - 1), left // 2, ir.ZERO),
        )
        # Each wave is turned by about the golden ratio, so that no pattern in the grid keeps meeting one block.
        place = (worker + wave % workers * named("turn", workers * 5 // 8 + 1)) % workers
    count = ir.op("select", ir.all_of(ir.less(0, total), ir.op("not", is_huge)), ir.cast(count, total.dtype), total)
    facts.declare(block, 0, min(facts.bounds(count := named("clusters", count))[1] * size, MAX_GRID_X) - 1)
    trip = ir.Let(tile, wave * workers + place, loc=loc), ir.If(ir.less(tile, tiles), body, loc=loc)
    return count * size, ir.For(wave, first, last, ir.ONE, trip, "rolled", loc=loc)


def _positive(count: Expr, ctx: Context) -> Expr:
    """As an int32, for a count that is at least 1 wherever a block runs."""
    return ctx.facts.simplify(ir.cast(ir.index_op("min", ir.index_op("max", count, 1), MAX_GRID_X), dtypes.int32))


def _at_tile(body: Body, number: Expr, rank: Expr, order: _Order, ctx: Context) -> Body:
    """The body, after the program's own block indices."""
    kernel, facts = ctx.kernel, ctx.facts
    x, y = [*(_positive(extent, ctx) for extent in order.extents), ir.ONE][:2]
    rows = number // x
    indices = [number % x, rows % y if len(kernel.grid) > 2 else rows, rows // y]
    if order.panel > 1 and len(kernel.grid) > 1:
        wide = dtypes.int32 if max(facts.bounds(x)[1], facts.bounds(y)[1]) * order.panel < 2**31 else dtypes.int64
        within = ir.cast(number % (x * y) if len(kernel.grid) > 2 else number, wide)
        indices[:2] = in_panels(within, x, y, order.panel, kernel.panel_order)
    lets: list[Stmt] = []
    if (axis := order.paired) is not None:
        indices[axis], extent = indices[axis] * 2 + rank, kernel.grid[axis]
        if facts.simplify(extent % 2) != ir.const(0, extent.dtype):  # the last pair's second block only helps to load
            lets.append(exists := ir.Let(Var("exists", dtypes.bool_), ir.less(indices[axis], extent)))
            indices[axis], body = ir.index_op("min", indices[axis], extent - 1), _writing_if(exists.var, body)
    for var, index in zip(kernel.blocks, indices, strict=False):
        facts.fix(var)  # the grid says more of its range than its value does
        lets.append(ir.Let(var, ir.cast(facts.simplify(index), var.dtype), loc=kernel.loc))
    return *lets, *body


def _writing_if(condition: Expr, body: Body) -> Body:
    def guard(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, (*ir.BLOCK_WIDE, ir.Store, ir.Atomic)):
            return None
        return build.when(condition if any(b.scope == "global" for b in visit.written([stmt])) else ir.TRUE, [stmt])

    return visit.rewrite(body, guard)


def _cleared_by_gemms(body: Body, ctx: Context) -> Body:
    """Where a loop's first GEMM can start from zero, the threads need not clear its sums while tensor cores wait."""
    stmts = [
        stmt if isinstance(stmt, ir.BLOCK_WIDE) else visit.map_bodies(stmt, _cleared_by_gemms, ctx) for stmt in body
    ]
    for fill in (stmt for stmt in body if isinstance(stmt, ir.Parallel)):
        store = build.as_one_store(fill.body)
        if not store or store.value != ir.const(0, store.value.dtype) or not overwrites(fill, sums := store.buffer):
            continue
        later = stmts[stmts.index(fill) + 1 :]
        loop = next(iter(_users(later, sums)), None)
        if not isinstance(loop, ir.For) or loop.step != ir.ONE:
            continue
        if visit.jumps_out((*later[: later.index(loop)], *loop.body)):
            continue
        gemm, *others = _users(loop.body, sums)
        if others or not isinstance(gemm, ir.Gemm) or gemm.c != Region.whole(sums) or gemm.clear != ir.FALSE:
            continue
        if wgmma.runs(gemm.plan) and ctx.facts.simplify(ir.less(loop.start, loop.stop)) == ir.TRUE:
            first = replace(gemm, clear=ir.equal(loop.var, loop.start))
            stmts[stmts.index(loop)] = replace(loop, body=tuple(first if s is gemm else s for s in loop.body))
            stmts.remove(fill)
    return tuple(stmts)


def _users(body: Sequence[Stmt], buffer: Buffer) -> list[Stmt]:
    return [stmt for stmt in body if any(access.buffer is buffer for access in visit.accesses([stmt]))]
