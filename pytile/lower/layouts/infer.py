"""Give every fragment and every parallel loop a layout: the cheapest that a short search finds.

GEMMs and the program pin some, and `spread` gives the rest. If an access then needs shared memory, shuffles or
selects, its fragment is tried in layouts that keep what such indices walk within a thread or a warp, and its loops in
layouts built around the fragment's. Each is spread in turn, and judged by the cost of all the loops and conflicts.
The conflicts that remain are left for `repair`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout, Span, Sweep
from pytile.core.thread_map import ThreadMap
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import points, visit
from pytile.lower.analysis.coalesce import arithmetic, floor_power_of_two, prefer
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.layouts import costs, ownership
from pytile.lower.layouts.conflicts import Conflicts, Plan, Unit
from pytile.lower.layouts.pinned import check_threads
from pytile.lower.layouts.register_scan import is_in_place
from pytile.lower.layouts.relocate import Relocated, relocated
from pytile.lower.layouts.spread import Sites, Solution, site_of
from pytile.lower.passes import lowering_pass

_MAX_REPLICATED = 32
_MAX_RECONSIDERED = 8  # fragments
_FEW_REGISTERS, _MANY_REGISTERS = 64, 128  # a fragment may grow to the first, or double up to the second
_HEAVY = 8  # operations at a point, beside which the width of its accesses counts for little


@lowering_pass(requires="collapsed_loops", analyses="uniformity", provides="inferred_layouts", per_role=True)
def infer_layouts(body: Body, ctx: Context) -> Body:
    layouts, conflicts = ctx.inferred_layouts, Conflicts(body, ctx)
    layouts.update(ctx.pinned_layouts)
    chosen: dict[Stmt, Layout | Sweep] = {}
    sites, fragments = [], []
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment":
            fragments.append(stmt.buffer)
        if isinstance(stmt, ir.Allocate) and isinstance(stmt.buffer.layout, ThreadMap):
            _honour(stmt, stmt.buffer.layout, ctx)
        elif not isinstance(stmt, ir.Parallel):
            continue
        elif isinstance(stmt.layout, Sweep):
            chosen[stmt] = stmt.layout
        elif not stmt.layout and is_personal(stmt, ctx):
            chosen[stmt] = Sweep(tuple(reversed(range(len(stmt.vars)))), 0, 1, ctx.user_threads)
        elif site := site_of(stmt, conflicts, ctx):
            sites.append(site)
        else:
            chosen[stmt] = stmt.layout if isinstance(stmt.layout, Layout) else _sweep(stmt, ctx)
    search = _Search(Sites(sites, conflicts, ctx), conflicts, fragments, ctx)
    best = search.best()
    layouts.update(best.solution.layouts)
    chosen |= best.solution.chosen

    def apply(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and (fragment := stmt.buffer).scope == "fragment":
            text = f"fragment `{fragment.name}` {list(fragment.extents)}: {layouts[fragment]}"
            ctx.remark("fragment-layout", stmt.loc, text)
        if isinstance(stmt, ir.If) and (let := conflicts.conditions.get(stmt)):
            return let, visit.map_bodies(replace(stmt, condition=let.var), visit.rewrite, apply)
        if moved := best.relocations.get(stmt):
            return *moved.checks, moved.loop
        return (replace(stmt, layout=chosen[stmt]),) if isinstance(stmt, ir.Parallel) else None

    return visit.rewrite(body, apply)


def _honour(allocation: ir.Allocate, pin: ThreadMap, ctx: Context) -> None:
    """A pin only saves moves: the loops that could tell who holds what have layouts of their own."""
    check_threads(pin, allocation.loc, ctx)
    fragment, wanted = allocation.buffer, pin.layout(ctx.threads)
    held = ctx.inferred_layouts.setdefault(fragment, wanted) if wanted else None
    if not (wanted and held and held.threads == wanted.threads):
        reason = "tensor cores need another" if wanted else "its threads are no digits of the axes, in whole warps"
        ctx.remark("layout-declined", allocation.loc, f"`{fragment.name}` does not get its layout: {reason}", True)


def _sweep(loop: ir.Parallel, ctx: Context) -> Sweep:
    """Where it costs no turn, each turn takes whole rows. A thread then keeps its column, and divides only once."""
    wish = prefer(loop, ctx)
    size = math.prod(ctx.facts.bounds(extent)[1] for extent in loop.extents)
    filling = max(wish.least, floor_power_of_two(2 * -(-size // ctx.threads) - 1))
    if filling < wish.width and arithmetic(loop.body) >= _HEAVY:
        wish = wish._replace(width=filling)
    counts = [
        -(-(ir.static(loop.extents[axis]) or 0) // (wish.width if axis == wish.axis else 1)) for axis in wish.order
    ]
    row, total = next((count for count in counts if count > 1), 1), math.prod(counts)
    fewer = ctx.threads // row * row
    is_free = fewer and total > ctx.threads and -(-total // fewer) == -(-total // ctx.threads)
    return Sweep(wish.order, wish.axis, wish.width, fewer if is_free else ctx.threads)


class _Trial(NamedTuple):
    """What the search has decided, and what follows for the layouts, the units, and the loops that can move."""

    given: Mapping[Buffer, Layout]
    leading: tuple[Buffer, ...]
    solution: Solution
    plans: list[Plan]
    relocations: dict[Stmt, Relocated]

    @property
    def conflicting(self) -> list[Buffer]:
        """The dearest first."""
        return [fragment for plan in sorted(self.plans, key=lambda plan: -plan.cost) for fragment in plan.indirect]


class _Search:
    def __init__(self, sites: Sites, conflicts: Conflicts, fragments: list[Buffer], ctx: Context) -> None:
        self.sites, self.conflicts, self.fragments, self.ctx = sites, conflicts, fragments, ctx
        self.moves: dict[tuple[Stmt, Layout], Relocated | None] = {}

    def best(self) -> _Trial:
        best, settled = self.trial(dict(self.ctx.inferred_layouts), ()), set(self.sites.partials)
        for _ in range(_MAX_RECONSIDERED):
            if not (fragment := next((each for each in best.conflicting if each not in settled), None)):
                break
            settled.add(fragment)
            best = self.improved(best, fragment)
        return best

    def improved(self, start: _Trial, fragment: Buffer) -> _Trial:
        """Try the fragment's indices within a thread; then its loops around it; then the indices within a warp."""
        present, best = start.solution.layouts[fragment], start
        spans = () if fragment in start.given else self.spans(fragment)
        restricted = [axis for axis, span in enumerate(spans) if span != Span()]
        own = self.candidates(fragment, present, spans, None) if restricted else []
        own += self.following(fragment, start.solution) if restricted else []

        def rounds() -> Iterator[list[_Trial]]:
            yield [self.trial({**start.given, fragment: held}, start.leading) for held in own if held != present]
            users = self.sites.users.get(fragment, ())
            leads = (held for held in {*own, present} if any(self.sites.extended(s, fragment, held) for s in users))
            yield [
                self.trial({**start.given, fragment: held}, (*start.leading, fragment))
                for held in sorted(leads, key=str)
            ]
            in_warp = self.candidates(fragment, present, (), restricted[0])[-1:] if restricted else []
            for axis in self.scanned_axes(fragment)[:1] if spans else ():  # where long runs take fewer shuffles
                low = floor_power_of_two(min(present.slot_count, fragment.extents[axis]))
                runs = tuple(Span(low if each == axis else 1) for each in range(len(spans)))
                in_warp += self.candidates(fragment, present, runs, axis)[-1:]
            yield [self.trial({**start.given, fragment: held}, start.leading) for held in in_warp if held != present]

        for trials in filter(None, rounds()):
            best = min(best, *trials, key=self.cost)
            if fragment not in best.conflicting and best.solution.layouts[fragment].slot_count <= present.slot_count:
                break
        return best

    def trial(self, given: Mapping[Buffer, Layout], leading: tuple[Buffer, ...]) -> _Trial:
        solution, threads = Solution(self.sites, given, leading), self.ctx.threads
        for fragment in (fragment for fragment in self.fragments if fragment not in solution.layouts):
            shape = fragment.extents
            if fragment.size <= _MAX_REPLICATED:
                solution.layouts[fragment] = Layout.replicated(shape, threads)
            else:
                solution.layouts[fragment] = layout.coalesced(shape, threads, range(len(shape))[::-1], 1)
        plans, relocations = [], {}
        for unit in self.conflicts.units:
            plan = self.conflicts.plan(unit, solution.chosen.get(unit.stmt), solution.layouts)
            if plan.cost and (cheaper := self.relocation(unit, plan, solution)):
                relocations[unit.stmt], plan = cheaper[0], plan._replace(cost=cheaper[1])
            plans.append(plan)
        return _Trial(given, leading, solution, plans, relocations)

    def relocation(self, unit: Unit, plan: Plan, solution: Solution) -> tuple[Relocated, float] | None:
        """A loop that could go to its fragment's threads, and what it would cost beyond the loop as it is."""
        site = next((site for site in self.sites.all if site.loop is unit.stmt), None)
        if not site or not plan.indirect or len({*plan.indirect}) > 1:
            return None
        held = solution.layouts[fragment := plan.indirect[0]]
        if (key := (unit.stmt, held)) not in self.moves:
            self.moves[key] = relocated(site, fragment, held, self.ctx)
        if not (moved := self.moves[key]):
            return None
        accesses = [access for access in visit.accesses([moved.loop]) if access.buffer.scope == "fragment"]
        if not all(self.conflicts.is_plain(a, moved.loop, held, solution.layouts[a.buffer]) for a in accesses):
            return None
        work = moved.share * costs.of_loop(moved.loop, held, self.ctx) + held.slot_count / held.width
        cost = unit.trips * work - self.sites.cost(site, solution.chosen[site.loop])
        return (moved, cost) if cost < plan.cost else None

    def cost(self, trial: _Trial) -> float:
        loops = sum(self.sites.cost(site, trial.solution.chosen[site.loop]) for site in self.sites.all)
        registers = sum(costs.words(held.slot_count, fragment) for fragment, held in trial.solution.layouts.items())
        trips = max(self.sites.trips.values(), default=1)
        return loops + costs.of_registers(registers, trips) + sum(plan.cost for plan in trial.plans)

    def following(self, fragment: Buffer, solution: Solution) -> list[Layout]:
        """The layout in which a loop, as it is, finds the elements that run-time values pick in its own threads."""
        for site in self.sites.users.get(fragment, ()):
            for use in (use for use in site.others if use.access.buffer is fragment):
                if not points.follows_from({*site.loop.vars, *use.ranges}, *use.access.indices or ()):
                    if held := ownership.fragment_following(use, site.loop, solution.chosen[site.loop], self.ctx):
                        return [held]
        return []

    def scanned_axes(self, fragment: Buffer) -> list[int]:
        scans = (unit.stmt for unit in self.conflicts.units if isinstance(unit.stmt, ir.Scan))
        return [scan.axis for scan in scans if scan.src.buffer is fragment and is_in_place(scan)]

    def spans(self, fragment: Buffer) -> tuple[Span, ...]:
        """Where threads may divide each axis, if every index is to stay within one."""
        masks = [0 if axis in self.scanned_axes(fragment) else -1 for axis in range(len(fragment.shape))]
        for unit in self.conflicts.units:
            for use in self.conflicts.uses(unit.stmt) if any(a.buffer is fragment for a in unit.accesses) else ():
                if use.access.buffer is fragment and use.access.indices is not None:
                    masks = [a & b for a, b in zip(masks, ownership.free_bits(use, unit.stmt, self.ctx), strict=True)]
        return tuple(map(_widest_span, masks, fragment.extents))

    def candidates(
        self, fragment: Buffer, present: Layout, spans: tuple[Span, ...], in_warp: int | None
    ) -> list[Layout]:
        """As the loop would like that cares most, of those that walk the fragment whole: cheapest, and narrowest."""
        whole = [
            (site, found.axes)
            for site in self.sites.users.get(fragment, ())
            for found in site.links
            if found.fragment is fragment
            and math.prod(site.shape) == fragment.size
            and all(site.shape[a] == fragment.extents[b] for a, b in found.axes.items())
        ]
        if whole:
            site, axes = max(whole, key=lambda each: (self.sites.wish(each[0]).urgency, self.sites.wish(each[0]).width))
            own = tuple(spans[axes[a]] if a in axes else Span() for a in range(len(site.shape))) if spans else ()
            runs = self.sites.coalesced(site, own, next((a for a, b in axes.items() if b == in_warp), None))
            found = [
                run.project(fragment.extents, axes)
                for run in (self.sites.cheapest(site, runs), min(runs, key=lambda run: run.slot_count))
            ]
        else:
            order, usage = range(len(fragment.shape))[::-1], layout.Usage(spans=spans, in_warp=in_warp)
            found = [layout.coalesced(fragment.extents, self.ctx.threads, order, 1, True, usage)]
        now = costs.words(present.slot_count, fragment)
        most = max(_FEW_REGISTERS, now, min(2 * now, _MANY_REGISTERS))
        return [held for held in dict.fromkeys(found) if costs.words(held.slot_count, fragment) <= most]


def _widest_span(mask: int, extent: int) -> Span:
    """The longest run of free bits in an axis's indices."""
    count = (extent - 1).bit_length()
    runs = re.finditer("1+", "".join(str(mask >> bit & 1) for bit in range(count)))
    if not (run := max(runs, key=lambda run: len(run[0]), default=None)):
        return Span(1, 1) if count else Span()
    return Span(1 << run.start(), 0 if run.end() == count else 1 << run.end())
