"""Choose a GEMM loop's schedule: the one that the program gives, or the fastest that fits the registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from pytile import ir
from pytile.core.hints import Slot
from pytile.ir import Buffer, Var
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.instructions.registers import room_for_fragments
from pytile.lower.overlap.scheduler import Graph, Run, Schedule, Wait, mask_of, members
from pytile.lower.overlap.tasks import TENSORS, Kind, Task, registers, starts_afresh
from pytile.target import WARPGROUP

# A schedule is taken if the model has it in this much of the time of the loop as it is, or of a simpler schedule.
_GAIN, _GAIN_BY_ANOTHER_CUT, _GAIN_BY_VERSIONS = 0.9, 0.95, 0.85
_LEAST_TRIPS = 3  # of a loop that is rotated
_SMALL = 4  # registers. Fragments of no more count among the addresses and counters, which then need
_SMALL_ONES = 16  # this many fewer than `room_for_fragments` sets aside
_LOADED = 8  # registers for values on their way from memory


class Plan(NamedTuple):
    """The `steady` schedule of a loop whose `tail` runs a trip late, in `spare` registers for its fresh fragments."""

    graph: Graph
    tail: int
    steady: Schedule
    spare: int
    versions: bool = False
    is_given: bool = False


def choose(loop: ir.For, tasks: list[Task], held: set[Buffer], ctx: Context) -> Plan | None:
    """None if the loop is best as it is. The fragments that are `held` have values to keep while it runs."""
    graph, spare = _graph(loop, tasks, held, ctx)
    written = Run(graph, 0, graph.every).in_order(range(len(tasks)), overlaps=False)
    assert written
    spare, may_rotate = max(spare, written.registers), _may_rotate(loop, ctx)
    if isinstance(given := _given(loop, graph, spare, may_rotate, ctx), Plan):
        return given
    if given:
        ctx.remark("schedule-declined", loop.loc, f"the compiler makes its own schedule: {given}", True)
    if not graph.holds and any(TENSORS in task.uses for task in tasks):
        return None  # it waits for its own loads, which the model does not know
    if (enough := (1 if _loads_between_parts(tasks) else _GAIN) * written.cycles) < graph.least_cycles:
        return None

    def gainful(room: int) -> list[Plan]:
        return [plan for plan in _plans(graph, room, may_rotate) if plan.steady.cycles <= enough]

    if fitting := [plan for plan in gainful(spare) if plan.steady.registers <= spare]:
        best = _best(fitting)
        return best._replace(steady=_with_earlier_wait(best, ctx.threads // WARPGROUP))
    ample = 2 * sum(size for size, _ in graph.users)
    if ample > spare and (excess := min((plan.steady.registers for plan in gainful(ample)), default=0) - spare) > 0:
        text = f"no work runs beside the loop's GEMMs: a thread would need {excess} more registers"
        ctx.remark("overlap-declined", loop.loc, f"{text}. Smaller tiles would fit")
    return None


def _loads_between_parts(tasks: list[Task]) -> bool:
    """Whether several GEMMs take turns at one accumulator, and the threads load from tensors too.

    A warpgroup must then start its next within another's short one, so any work that moves beside a GEMM counts.
    """
    sums = [task.stmt.c.buffer for task in tasks if isinstance(task.stmt, ir.Gemm)]
    return len(sums) > len({*sums}) == 1 and any(TENSORS in task.uses - task.writes for task in tasks)


def _graph(loop: ir.For, tasks: list[Task], held: set[Buffer], ctx: Context) -> tuple[Graph, int]:
    """And the registers that a thread has for the fresh fragments."""
    used = {each for task in tasks for each in task.uses if isinstance(each, Buffer)}
    allocated = {stmt.buffer for stmt in loop.body if isinstance(stmt, ir.Allocate)}
    sizes = {each: registers(each, ctx) for each in ctx.layouts if each in used or each in held}
    sizes = {fragment: size for fragment, size in sizes.items() if size > _SMALL}
    fresh = {
        fragment: size
        for fragment, size in sizes.items()
        if fragment in used and (fragment in allocated or starts_afresh([task.stmt for task in tasks], fragment, ctx))
    }
    room = 0 if ctx.kernel.hints.min_blocks_per_sm > 1 else room_for_fragments(ctx) + _SMALL_ONES
    room -= _LOADED * any(task.kind is Kind.WORK and any(map(_is_in_memory, task.uses)) for task in tasks)
    waits = [task.stmt for task in tasks if isinstance(task.stmt, ir.MBarrierWait)]
    counts = [tile.extents[0] for tile in used & ctx.stage_buffers]  # of which 1 may be an outer loop's
    is_single = any(ir.static(ctx.facts.simplify(wait.index)) is not None for wait in waits)
    stages = 1 if is_single else min((count for count in counts if count > 1), default=1 if waits else 2)
    return Graph(tasks, fresh, stages), room - sum(sizes.values()) + sum(fresh.values())


def _is_in_memory(resource: object) -> bool:
    return resource == TENSORS or (isinstance(resource, Buffer) and resource.in_memory)


def _may_rotate(loop: ir.For, ctx: Context) -> bool:
    """An unrolled loop's variable may pick registers."""
    if loop.kind not in ("serial", "rolled") or not ir.static(loop.step):
        return False
    return ctx.facts.bounds(build.trip_count(loop))[1] >= _LEAST_TRIPS


def _plans(graph: Graph, spare: int, may_rotate: bool) -> Iterator[Plan]:
    """The simplest first: without rotation, then with ever longer tails, and then all those with versions."""
    unrotated = Run(graph, 0, graph.every).by_urgency(spare)
    yield Plan(graph, 0, unrotated, spare)
    order = [each for each in unrotated.order if isinstance(each, int)]
    gemms = [at for at in reversed(order) if graph.tasks[at].kind is Kind.GEMM]
    seeds = [graph.with_followers(1 << gemm) for gemm in gemms]
    seeds += [mask_of(order[order.index(gemm) + after :]) for gemm in gemms for after in (1, 0)]
    cuts = dict.fromkeys(_tail(graph, seed) for seed in seeds if may_rotate)
    tails = [tail for tail in cuts if tail and (graph.stages > 2 or not _holds_a_stage(graph, tail))]
    least = unrotated.cycles
    for versions in (False, True)[: 1 + any(graph.remakes)]:
        if versions and _GAIN_BY_VERSIONS * least < graph.least_cycles:
            return
        for tail in tails:
            steady = Run(graph, tail, graph.every & ~tail, versions).by_urgency(spare)
            least = min(least, steady.cycles) if steady.registers <= spare else least
            yield Plan(graph, tail, steady, spare, versions)


def _holds_a_stage(graph: Graph, tail: int) -> bool:
    """Whether both a trip's head and its tail use one. Of two stages, none would then be loading meanwhile."""
    return any(tail >> release & ~tail >> acquire & 1 for acquire, release in graph.holds)


def _best(plans: Sequence[Plan]) -> Plan:
    best = plans[0]
    for plan in plans:
        gain = _GAIN_BY_VERSIONS if plan.versions > best.versions else _GAIN_BY_ANOTHER_CUT
        best = plan if plan.steady.cycles < gain * best.steady.cycles else best
    return best


def _with_earlier_wait(plan: Plan, groups: int) -> Schedule:
    """Move a trip's last wait ahead of work that outlasts its GEMMs, if they are nearly done by then.

    No instruction passes a wait. Without it, the work that needed it fills the gaps between the long work's slow ones.
    The more warpgroups there are, the less of the GEMMs is one's own, and the better the others fill its stall.
    """
    order, tasks = plan.steady.order, plan.graph.tasks

    def cycles(part: Sequence[int | Wait], kind: Kind) -> int:
        return sum(tasks[at].cycles for at in part if isinstance(at, int) and tasks[at].kind is kind)

    if len(waits := [(at, each) for at, each in enumerate(order) if isinstance(each, Wait)]) < 2:
        return plan.steady
    (first, _), (last, wait) = waits[-2:]
    longest = max(range(first, last), key=lambda at: cycles([order[at]], Kind.WORK))
    passed = [tasks[at] for at in order[longest:last] if isinstance(at, int)]
    running, gated = cycles([*members(wait.finished)], Kind.GEMM), cycles(order[last:], Kind.WORK)
    if cycles(order[first:], Kind.GEMM) or cycles([order[longest]], Kind.WORK) < running:
        return plan.steady
    stall = running - cycles(order[first:longest], Kind.WORK)
    if stall > gated * groups**2 or any(task.uses_stage or task.kind is not Kind.WORK for task in passed):
        return plan.steady
    freeing = takewhile(lambda at: isinstance(at, int) and tasks[at].kind is Kind.RELEASE, order[last + 1 :])
    moved = [wait, *freeing]
    return plan.steady._replace(order=[*order[:longest], *moved, *order[longest:last], *order[last + len(moved) :]])


def _tail(graph: Graph, late: int) -> int | None:
    """Some tasks, and the waits for the stages that only they use; None if a trip cannot be cut so."""
    for acquire in members(graph.kinds[Kind.ACQUIRE]):
        late |= (graph.with_followers(1 << acquire) & ~late == 1 << acquire) << acquire
    if late == graph.every or graph.with_followers(late) != late:
        return None
    names = {each for at in members(graph.every & ~late) for each in graph.tasks[at].writes if isinstance(each, Var)}
    return late if all(names.isdisjoint(graph.tasks[at].uses) for at in members(late)) else None


def unscheduled(kernel: ir.Kernel, remarks: Sequence[ir.Remark]) -> list[ir.Remark]:
    """For the given schedules that lowering has said nothing of."""
    heard = {each.loc for each in remarks if each.id in ("overlap", "schedule-declined")}
    text = "the statements run as they are written: a given schedule is followed only beside wgmmas"
    return [
        ir.Remark("schedule-declined", loc, text)
        for loc, places in kernel.hints.schedules
        if loc not in heard and not _is_as_written([slot for _, slot in places if slot.stage >= 0])
    ]


def _is_as_written(slots: list[Slot]) -> bool:
    return len({each.stage for each in slots}) < 2 and slots == sorted(slots)


def _given(loop: ir.For, graph: Graph, spare: int, may_rotate: bool, ctx: Context) -> Plan | str | None:
    """The plan that the program asks for, or why it cannot have it. None if it moves nothing but its loads."""
    places = dict(ctx.kernel.hints.schedules).get(loop.loc) if loop.loc else None
    if not places:
        return None if places is None else "the given one has another number of statements than the loop"
    lines = {(loc.file, loc.line): slot for loc, slot in places}
    if any(lines[loc.file, loc.line] != slot for loc, slot in places):
        return "the given one parts the statements of one line"
    slots, slot = dict[int, Slot](), places[0][1]
    for at in members(graph.kinds[Kind.GEMM] | graph.kinds[Kind.WORK]):
        loc = graph.tasks[at].stmt.loc
        slots[at] = slot = lines.get((loc.file, loc.line), slot) if loc else slot
    if _is_as_written(list(slots.values())):
        return None
    stages = sorted({each.stage for each in slots.values()})
    if stages[-1] - stages[0] > 1:
        return "the given one puts work more than one trip apart"
    if graph.kinds[Kind.OPAQUE]:
        return "the loop has a barrier, a wait or a call that nothing may pass"
    late = mask_of(at for at, each in slots.items() if each.stage > stages[0])
    tail = _tail(graph, late | graph.with_followers(late) & ~mask_of(slots))
    if tail is None or (tail and not may_rotate):
        return "the loop cannot be cut between the given stages"
    run = Run(graph, tail, graph.every & ~tail)
    if not (steady := run.in_order(sorted((at for at in run.sequence if at in slots), key=lambda at: slots[at].order))):
        return "the given one swaps two uses of a tile, which would need a second copy of it"
    return Plan(graph, tail, steady, spare, is_given=True)
