"""Which pipelined loops a producer warp can load for, and by which boxes of TMA."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit
from pytile.irtools.dependence import sources
from pytile.lower import build
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.analysis.uniformity import uniformity
from pytile.lower.context import Context
from pytile.lower.instructions import tma, wgmma
from pytile.lower.instructions.cp_async import TileLoad
from pytile.lower.instructions.named_barriers import LAST_ID
from pytile.lower.instructions.registers import most_blocks_beside_a_producer
from pytile.lower.pipelining.depth import bytes_as_asked, may_be_given_stages
from pytile.lower.pipelining.pipeline import stage_count
from pytile.lower.pipelining.producers import (
    Stretch,
    find_producers,
    only_producers,
    overwrites,
    stretches_by_use,
    stretches_of,
)
from pytile.target import MAX_THREADS, WARPGROUP

Box = tuple[Region, Region]  # the source and the destination of one TMA load
SHARES_ITS_SM = "a gather would take all its threads, and other blocks on the SM make better use of their registers"
_LONG, _FEW_THREADS = 16, 256  # trips; and threads of an SM
_MOST_PAGES = 16  # of one copy


class WarpSpecPlan(NamedTuple):
    """A loop that a producer can load for. The values in `control` decide which copies are made.

    If all its work is in one `branch`, the stretches are of that, and only trips for which it is `taken` use a stage.
    """

    loop: ir.For
    stretches: list[Stretch]
    boxes: dict[Stmt, list[Box]]  # of each producer's loop; a gather has none
    stages: int
    path: Body  # the branches and loops around it
    control: list[Expr]
    branch: ir.If | None = None
    taken: Expr = ir.TRUE

    @property
    def repeats(self) -> bool:
        return any(isinstance(stmt, ir.For) for stmt in self.path)

    @property
    def tiles(self) -> set[Buffer]:
        return visit.written(self.boxes)

    @property
    def needs(self) -> list[Expr]:
        """What the producer evaluates on its way and in the loop."""
        return [*self.control, *_addresses(self.boxes)]

    def gathers(self, stretch: Stretch) -> bool:
        return not all(self.boxes[each.load.loop] for each in stretch.producers)


def plan_loops(body: Body, ctx: Context) -> dict[ir.For, WarpSpecPlan | str]:
    """For each pipelined loop that would gain by a producer: its plan, or the reason why it has none."""
    loops = {loop: path for loop, path in _pipelined_loops(body, (), ctx) if _wants_producer(loop, ctx)}
    unknown = hidden(body, tuple(loops), ctx) if loops else set()
    return {loop: _plan(loop, path, body, unknown, ctx) for loop, path in loops.items()}


def is_alone(loop: ir.For, ctx: Context) -> bool:
    """Whether the sums leave an SM no registers for a second block, or the loop's tiles no shared memory."""
    size = sum(bytes_as_asked((loop,)).values())
    return most_blocks_beside_a_producer(ctx) == 1 or 2 * size > ctx.target.shared_bytes


def _wants_producer(loop: ir.For, ctx: Context) -> bool:
    """With wgmma; or with other GEMMs in a long loop, if an SM has too few warps to hide the work of copying."""
    gemms = [stmt for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Gemm)]
    if any(wgmma.runs(gemm.plan) for gemm in gemms):
        return True
    if not (gemms and loop.stages > 1 and ctx.target.has_wgmma) or ctx.threads % WARPGROUP:
        return False
    fitting = ctx.target.sm_shared_bytes // max(sum(bytes_as_asked((loop,)).values()), 1)
    blocks = min(fitting, blocks_on_an_sm(ctx.kernel, ctx.facts, ctx.target.sm_count))
    is_long = ir.static(loop.step) and ctx.facts.bounds(build.trip_count(loop))[1] >= _LONG
    return bool(is_long) and blocks * ctx.threads <= _FEW_THREADS


def _pipelined_loops(body: Body, path: Body, ctx: Context) -> Iterator[tuple[ir.For, Body]]:
    """The innermost pipelined loops, each with the branches and loops around it. One of under two stages yields."""
    least = min(max((stmt.stages for stmt in path if isinstance(stmt, ir.For)), default=0), 2)
    for stmt in body:
        inner = [found for block in visit.bodies(stmt) for found in _pipelined_loops(block, (*path, stmt), ctx)]
        yield from inner
        if isinstance(stmt, ir.For) and stmt.stages >= least and not inner:
            yield from [(stmt, path)] * bool(stmt.stages or may_be_given_stages(stmt, ctx))


def hidden(body: Body, loops: Body, ctx: Context) -> set[object]:
    """What a producer cannot work out: all that follows from tiles, written tensors, calls, or its loops' work."""
    written = visit.written(body)
    buffers = {access.buffer for access in visit.accesses(body) if access.buffer.scope != "local"}
    roots = {buffer for buffer in buffers if buffer.scope != "global" or ctx.may_change(buffer, written)}
    results = visit.definitions(stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Call))
    return ctx.analysis(uniformity).graph.dependents(*roots, *results, *visit.written(loops))


def _plan(loop: ir.For, path: Body, kernel: Body, unknown: set[object], ctx: Context) -> WarpSpecPlan | str:
    stages = min(max(loop.stages, 1), ctx.stage_limit)
    if ctx.threads + WARPGROUP > MAX_THREADS or not stages:
        return "the block has no room for it"
    if ctx.barrier_ids == LAST_ID:
        return "the program takes all the named barriers, and its threads would need one"
    if visit.contains(kernel, (ir.MBarrierInit, ir.WgmmaWait, ir.ClusterBarrier, ir.RemoteCopy)):
        return "the kernel orders its own asynchronous work"
    if any(isinstance(stmt, ir.Extern) and stmt.waits for stmt in visit.walk(kernel)):
        return "the program's own C has a barrier, which it would not reach"
    if any(isinstance(s, ir.Loop) or (isinstance(s, ir.For) and visit.jumps_out(s.body)) for s in (*path, loop)):
        return "it, or a loop around it, may end early; put that condition in its bounds, or in an `if`"
    if not (producers := only_producers(find_producers(loop, kernel, ctx))):
        return "none of its copies can be pipelined"
    boxes: dict[Stmt, list[Box]] = {}
    for load, _ in producers.values():
        if isinstance(verdict := _boxes_or_gather(load, stages, ctx), str):
            return f"TMA cannot load `{load.store.buffer.name}`: {verdict}"
        boxes[load.loop] = verdict
    if not all(boxes.values()) and not is_alone(loop, ctx):
        return SHARES_ITS_SM
    control = [expr for stmt in (*path, loop) for expr in visit.operands(stmt)]
    control += [test for _, test in producers.values()]
    if not unknown.isdisjoint(sources(*control, *_addresses(boxes))):
        return "its bounds or addresses depend on values that only the user's threads have; read them from tensors"
    if obstacle := tma.claim([box for some in boxes.values() for box in some], ctx, stages=stages):
        return obstacle
    work, taken = loop, cast(Expr, ir.TRUE)
    if branch := _only_branch(loop, producers):
        work, taken = replace(loop, body=branch.then), next(iter(producers.values())).condition
        producers = {copy: producer._replace(condition=ir.TRUE) for copy, producer in producers.items()}
    stretches = (stretches_by_use if stages == 1 or _has_phases(work, producers) else stretches_of)(work, producers)
    return WarpSpecPlan(loop, stretches, boxes, max(stage_count(loop, ctx), 1), path, control, branch, taken)


def _has_phases(loop: ir.For, copies: Container[Stmt]) -> bool:
    """Whether other work stands between two GEMMs, so that the first one's tiles are free long before the second's."""
    work = [s for s in visit.walk(loop.body) if isinstance(s, (ir.Gemm, ir.Parallel)) and s not in copies]
    gemms = [at for at, stmt in enumerate(work) if isinstance(stmt, ir.Gemm)]
    return bool(gemms) and gemms[-1] - gemms[0] >= len(gemms)


def _only_branch(loop: ir.For, copies: Iterable[Stmt]) -> ir.If | None:
    *bindings, last = loop.body
    if not isinstance(last, ir.If) or last.otherwise or not all(isinstance(stmt, ir.Let) for stmt in bindings):
        return None
    return last if all(copy in last.then for copy in copies) else None


def _boxes_or_gather(load: TileLoad, stages: int, ctx: Context) -> list[Box] | str:
    """No boxes, if the producer's threads are to gather the elements; or the reason why it can do neither."""
    if load.loop.tma is False:
        return "the copy forbids it"
    boxes = _boxes_of(load.loop, ctx)
    verdicts = (tma.legal_layouts(*box, ctx, stages=stages) for box in boxes)
    obstacle = next((each for each in verdicts if isinstance(each, str)), "" if boxes else "it is not a copy of a box")
    is_one_box = len(boxes) == 1 and overwrites(load.loop, load.store.buffer)
    may_gather = ctx.options.gathers and not is_one_box and not (load.loop.layout or load.loop.unawaited)
    return boxes if not obstacle else [] if may_gather else obstacle


def _addresses(boxes: dict[Stmt, list[Box]]) -> Iterator[Expr]:
    for copy, some in boxes.items():
        yield from (start for src, _ in some for start in src.origin) if some else visit.expressions([copy])


def _boxes_of(copy: ir.Parallel, ctx: Context) -> list[Box]:
    """A copy as one box, or as one for each of a few pages of its rows; none if it is neither."""
    if whole := tma.regions_of(copy, ctx):
        return [whole]
    (store,), rows = copy.body, ir.static(copy.extents[0]) or 1
    assert isinstance(store, ir.Store)
    if not isinstance(store.value, ir.Load) or (len(copy.vars) < 3 and visit.is_pure(*store.value.indices)):
        return []

    def page(number: int, size: int) -> Box | None:
        row = ir.Var(copy.vars[0].name, copy.vars[0].dtype)
        ctx.facts.declare(row, 0, size - 1)
        body = visit.substitute_in(copy.body, {copy.vars[0]: row + number * size})
        extents = ir.const(size, row.dtype), *copy.extents[1:]
        return tma.regions_of(replace(copy, vars=(row, *copy.vars[1:]), extents=extents, body=body), ctx)

    count = next((n for n in range(2, _MOST_PAGES + 1) if rows % n == 0 and page(0, rows // n)), 0)
    pages = [box for number in range(count) if (box := page(number, rows // count))]
    return pages if len(pages) == count else []
