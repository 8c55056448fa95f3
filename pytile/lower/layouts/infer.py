"""Give every fragment and every parallel loop a layout: the cheapest that a short search finds.

GEMMs and the program pin some, and `spread` gives the rest. If an access then needs shared memory, shuffles or
selects, its fragment is tried in layouts that keep what such indices walk within a thread, or within a warp. Each
is spread in turn, and judged by the cost of all the loops and conflicts. What conflicts remain are left for `repair`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout, Span, Sweep
from pytile.core.thread_map import ThreadMap
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.lower.analysis.coalesce import arithmetic, floor_power_of_two, prefer
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.layouts import costs, ownership
from pytile.lower.layouts.conflicts import Conflicts, Plan
from pytile.lower.layouts.pinned import check_threads
from pytile.lower.layouts.spread import Sites, Solution, site_of
from pytile.lower.passes import lowering_pass

_MAX_REPLICATED = 32
_MAX_RECONSIDERED = 8  # fragments
_FEW_REGISTERS, _MANY_REGISTERS = 64, 128  # a fragment may grow to the first, or double up to the second
_HEAVY = 8  # operations at a point, beside which the width of its accesses counts for little


@lowering_pass(requires="pinned_loops", analyses="uniformity", provides="inferred_layouts", per_role=True)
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
    best = _Search(Sites(sites, conflicts, ctx), conflicts, fragments, ctx).best()
    layouts.update(best.layouts)
    chosen |= best.chosen

    def apply(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and (fragment := stmt.buffer).scope == "fragment":
            text = f"fragment `{fragment.name}` {list(fragment.extents)}: {layouts[fragment]}"
            ctx.remark("fragment-layout", stmt.loc, text)
        if isinstance(stmt, ir.If) and (let := conflicts.conditions.get(stmt)):
            return let, visit.map_bodies(replace(stmt, condition=let.var), visit.rewrite, apply)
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
    points = math.prod(ctx.facts.bounds(extent)[1] for extent in loop.extents)
    filling = max(wish.least, floor_power_of_two(2 * -(-points // ctx.threads) - 1))
    if filling < wish.width and arithmetic(loop.body) >= _HEAVY:
        wish = wish._replace(width=filling)
    counts = [
        -(-(ir.static(loop.extents[axis]) or 0) // (wish.width if axis == wish.axis else 1)) for axis in wish.order
    ]
    row, total = next((count for count in counts if count > 1), 1), math.prod(counts)
    fewer = ctx.threads // row * row
    is_free = fewer and total > ctx.threads and -(-total // fewer) == -(-total // ctx.threads)
    return Sweep(wish.order, wish.axis, wish.width, fewer if is_free else ctx.threads)


class _Search:
    def __init__(self, sites: Sites, conflicts: Conflicts, fragments: list[Buffer], ctx: Context) -> None:
        self.sites, self.conflicts, self.fragments, self.ctx = sites, conflicts, fragments, ctx

    def best(self) -> Solution:
        given, settled = dict(self.ctx.inferred_layouts), {*self.ctx.inferred_layouts, *self.sites.partials}
        best, plans = self.solved(given)
        for _ in range(_MAX_RECONSIDERED):
            dearest = (each for plan in sorted(plans, key=lambda plan: -plan.cost) for each in plan.indirect)
            if not (fragment := next((each for each in dearest if each not in settled), None)):
                break
            settled.add(fragment)
            for candidate in dict.fromkeys(self.candidates(fragment, best.layouts[fragment])):
                trial = self.solved(given | {fragment: candidate})
                if self.cost(*trial) < self.cost(best, plans):
                    (best, plans), given = trial, given | {fragment: candidate}
                    if not any(fragment in plan.indirect for plan in plans):
                        break
        return best

    def solved(self, given: Mapping[Buffer, Layout]) -> tuple[Solution, list[Plan]]:
        solution, threads = Solution(self.sites, given), self.ctx.threads
        for fragment in (fragment for fragment in self.fragments if fragment not in solution.layouts):
            shape = fragment.extents
            if fragment.size <= _MAX_REPLICATED:
                solution.layouts[fragment] = Layout.replicated(shape, threads)
            else:
                solution.layouts[fragment] = layout.coalesced(shape, threads, range(len(shape))[::-1], 1)
        units = self.conflicts.units
        return solution, [self.conflicts.plan(unit, solution.chosen.get(unit.stmt), solution.layouts) for unit in units]

    def cost(self, solution: Solution, plans: list[Plan]) -> float:
        loops = sum(self.sites.cost(site, solution.chosen[site.loop]) for site in self.sites.all)
        registers = sum(costs.words(held.slot_count, fragment) for fragment, held in solution.layouts.items())
        return loops + registers + sum(plan.cost for plan in plans)

    def candidates(self, fragment: Buffer, present: Layout) -> Iterator[Layout]:
        """Layouts whose threads divide each axis only where all its indices allow; or whose warps leave it whole."""
        masks = [-1] * len(fragment.shape)
        for unit in self.conflicts.units:
            for use in self.conflicts.uses(unit.stmt) if any(a.buffer is fragment for a in unit.accesses) else ():
                if use.access.buffer is fragment and use.access.indices is not None:
                    masks = [a & b for a, b in zip(masks, ownership.free_bits(use, unit.stmt, self.ctx), strict=True)]
        spans = tuple(map(_widest_span, masks, fragment.extents))
        if not (restricted := [axis for axis, span in enumerate(spans) if span != Span()]):
            return
        most = max(_FEW_REGISTERS, min(2 * costs.words(present.slot_count, fragment), _MANY_REGISTERS))
        for held in (self.coalesced(fragment, spans, None), self.coalesced(fragment, (), restricted[0])):
            if costs.words(held.slot_count, fragment) <= max(most, costs.words(present.slot_count, fragment)):
                yield held

    def coalesced(self, fragment: Buffer, spans: tuple[Span, ...], in_warp: int | None) -> Layout:
        """As the loop would like that cares most, of those that walk the fragment whole."""
        whole = [
            (site, found.axes)
            for site in self.sites.users.get(fragment, ())
            for found in site.links
            if found.fragment is fragment
            and math.prod(site.shape) == fragment.size
            and all(site.shape[a] == fragment.extents[b] for a, b in found.axes.items())
        ]
        if not whole:
            order, usage = range(len(fragment.shape))[::-1], layout.Usage(spans=spans, in_warp=in_warp)
            return layout.coalesced(fragment.extents, self.ctx.threads, order, 1, True, usage)
        site, axes = max(whole, key=lambda each: (self.sites.wish(each[0]).urgency, self.sites.wish(each[0]).width))
        own = tuple(spans[axes[axis]] if axis in axes else Span() for axis in range(len(site.shape))) if spans else ()
        run = self.sites.coalesced(site, own, next((a for a, b in axes.items() if b == in_warp), None))
        return run.project(fragment.extents, axes)


def _widest_span(mask: int, extent: int) -> Span:
    """The longest run of free bits in an axis's indices."""
    count = (extent - 1).bit_length()
    runs = re.finditer("1+", "".join(str(mask >> bit & 1) for bit in range(count)))
    if not (run := max(runs, key=lambda run: len(run[0]), default=None)):
        return Span(1, 1) if count else Span()
    return Span(1 << run.start(), 0 if run.end() == count else 1 << run.end())
