"""Give every fragment and every parallel loop a layout, in one greedy pass that cannot fail.

GEMMs and the program pin some. Layouts spread from fragments to the loops that walk them whole,
and from loops to the fragments that they index by their variables; failing that, through any other index
that keeps each element with its threads. Where nothing more follows, the largest loop left gets a coalesced
layout. Conflicts are left for `repair`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout, Sweep
from pytile.core.thread_map import ThreadMap
from pytile.ir import Access, Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Linear
from pytile.irtools.points import Use
from pytile.lower.analysis.address import dense_offset
from pytile.lower.analysis.coalesce import Preference, prefer
from pytile.lower.analysis.shapes import loop_shape
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.layouts import ownership
from pytile.lower.layouts.ownership import Link, link
from pytile.lower.layouts.pinned import check_threads
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

_MAX_POINTS = 1 << 22  # larger loops are swept, and reach their fragments through shared memory
_MAX_REPLICATED = 32


class Site(NamedTuple):
    """A loop that touches fragments. `shape` bounds its extents."""

    loop: ir.Parallel
    shape: tuple[int, ...]
    links: list[Link]
    windows: list[Link]  # the same, but for constant offsets
    reshaped: list[Buffer]  # fragments that it walks in order, in another shape
    others: list[Use]  # its accesses that are no links
    may_replicate: bool


@lowering_pass(requires="pinned_loops", analyses="uniformity", provides="layouts", per_role=True)
def infer_layouts(body: Body, ctx: Context) -> Body:
    ctx.layouts.update(ctx.pinned_layouts)
    chosen: dict[Stmt, Layout | Sweep] = {}
    sites, serial = [], cache(lambda: ownership.unrollable(body))
    for stmt in visit.walk(body):
        if isinstance(stmt, ir.Allocate) and isinstance(stmt.buffer.layout, ThreadMap):
            _honour(stmt, stmt.buffer.layout, ctx)
        elif not isinstance(stmt, ir.Parallel):
            continue
        elif isinstance(stmt.layout, Sweep):
            chosen[stmt] = stmt.layout
        elif not stmt.layout and is_personal(stmt, ctx):
            chosen[stmt] = Sweep(tuple(reversed(range(len(stmt.vars)))), 0, 1, ctx.user_threads)
        elif site := _site(stmt, serial, ctx):
            sites.append(site)
        else:
            chosen[stmt] = stmt.layout if isinstance(stmt.layout, Layout) else _sweep(stmt, ctx)
    chosen |= _Solver(sites, ctx).solve()

    def apply(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment":
            shape, fragment = stmt.buffer.extents, stmt.buffer
            if fragment not in ctx.layouts:
                if fragment.size <= _MAX_REPLICATED:
                    ctx.layouts[fragment] = Layout.replicated(shape, ctx.threads)
                else:
                    ctx.layouts[fragment] = layout.coalesced(shape, ctx.threads, range(len(shape))[::-1], 1)
            ctx.remark(
                "fragment-layout", stmt.loc, f"fragment `{fragment.name}` {list(shape)}: {ctx.layouts[fragment]}"
            )
        return (replace(stmt, layout=chosen[stmt]),) if isinstance(stmt, ir.Parallel) else None

    return visit.rewrite(body, apply)


def _honour(allocation: ir.Allocate, pin: ThreadMap, ctx: Context) -> None:
    """A pin only saves moves: the loops that could tell who holds what have layouts of their own."""
    check_threads(pin, allocation.loc, ctx)
    fragment, wanted = allocation.buffer, pin.layout(ctx.threads)
    held = ctx.layouts.setdefault(fragment, wanted) if wanted else None
    if not (wanted and held and held.threads == wanted.threads):
        reason = "tensor cores need another" if wanted else "its threads are no digits of the axes, in whole warps"
        ctx.remark("layout-declined", allocation.loc, f"`{fragment.name}` does not get its layout: {reason}", True)


def _sweep(loop: ir.Parallel, ctx: Context) -> Sweep:
    """Where it costs no turn, each turn takes whole rows. A thread then keeps its column, and divides only once."""
    wish = prefer(loop, ctx)
    counts = [
        -(-(ir.static(loop.extents[axis]) or 0) // (wish.width if axis == wish.axis else 1)) for axis in wish.order
    ]
    row, total = next((count for count in counts if count > 1), 1), math.prod(counts)
    fewer = ctx.threads // row * row
    is_free = fewer and total > ctx.threads and -(-total // fewer) == -(-total // ctx.threads)
    return Sweep(wish.order, wish.axis, wish.width, fewer if is_free else ctx.threads)


def _site(loop: ir.Parallel, serial: Callable[[], dict[ir.Var, range]], ctx: Context) -> Site | None:
    accesses = list(dict.fromkeys(visit.accesses(loop.body)))
    on_fragments = [access for access in accesses if access.buffer.scope == "fragment"]
    if not on_fragments:
        return None
    shape = loop_shape(loop, ctx)
    if math.prod(shape) > _MAX_POINTS and not loop.reductions:
        return None
    links = [found for access in on_fragments if (found := link(access, loop))]
    links.sort(key=lambda found: not found.writes)
    # Replicas repeat a point's work, which is sound only if no repeat can see another's effects.
    stored = [access.buffer for access in accesses if access.writes and access.buffer.in_memory]
    sees_effects = any(a.reads and not a.atomic and ctx.may_alias(a.buffer, b) for a in accesses for b in stored)
    sees_effects |= any(isinstance(stmt, ir.Atomic) and stmt.result is not None for stmt in visit.walk(loop.body))
    windows = [found for access in on_fragments if (found := link(_unshifted(access, ctx), loop))]
    sees_effects |= any(isinstance(stmt, ir.Extern) and not stmt.pure for stmt in visit.walk(loop.body))
    # Where repair has to leave one replica to do a loop's work, the others could not reduce theirs.
    others = (
        [access for access in on_fragments if access.buffer not in dict(loop.reductions)] if loop.reductions else []
    )
    sees_effects |= any(a.reads and b.writes and a.buffer is b.buffer for a in others for b in others)
    reshaped = [a.buffer for a in on_fragments if not link(a, loop) and _is_reshaped(a, loop, shape, ctx)]
    uses = ownership.fragment_uses(loop, serial()) if len(links) < len(on_fragments) else ()
    unlinked = sorted((use for use in uses if not link(use.access, loop)), key=lambda use: not use.access.writes)
    may_replicate = not (sees_effects and any(a.writes for a in on_fragments))
    return Site(loop, shape, links, windows, reshaped, unlinked, may_replicate)


def _is_reshaped(access: Access, loop: ir.Parallel, shape: tuple[int, ...], ctx: Context) -> bool:
    """Whether the loop's points, in row-major order, are the fragment's elements in theirs."""
    if access.indices is None or math.prod(shape) != access.buffer.size:
        return False
    points = ir.on_chip("points", access.buffer.dtype, shape, "fragment")
    gap = dense_offset(access.buffer, access.indices, ctx) - dense_offset(points, loop.vars, ctx)
    return ctx.facts.bounds(gap) == (0, 0)


def _unshifted(access: Access, ctx: Context) -> Access:
    forms = [(ctx.facts.linear(index), index) for index in access.indices or ()]
    return access._replace(indices=tuple(Linear(form.terms).atom or index for form, index in forms))


class _Solver:
    def __init__(self, sites: list[Site], ctx: Context) -> None:
        self.ctx = ctx
        self.sites = sorted(sites, key=lambda site: -math.prod(site.shape))
        self.chosen: dict[Stmt, Layout] = {}
        self.partials = {part for site in sites for part, _ in site.loop.reductions}
        self.unfollowed = deque[tuple[Site, Use]]()  # accesses of loops that have their layouts
        self.users: dict[Buffer, list[Site]] = {}
        for site in self.sites:
            linked = [found.fragment for found in site.links]
            for fragment in dict.fromkeys(linked + [use.access.buffer for use in site.others]):
                self.users.setdefault(fragment, []).append(site)

    def solve(self) -> dict[Stmt, Layout]:
        for site in self.sites:
            if isinstance(site.loop.layout, Layout):
                self.assign(site, site.loop.layout)
        self.spread(self.sites)
        wishes = {site.loop: prefer(site.loop, self.ctx) for site in self.sites if site.loop not in self.chosen}

        def claim(site: Site) -> tuple[int, ...]:
            wish = wishes[site.loop]
            return math.prod(site.shape), wish.urgency, wish.width

        for site in sorted((site for site in self.sites if site.loop in wishes), key=claim, reverse=True):
            if site.loop not in self.chosen:
                self.spread(self.assign(site, self.seed(site, wishes[site.loop])))
        return self.chosen

    def seed(self, site: Site, wish: Preference) -> Layout:
        """A layout for a loop that no fragment decides: one that suits the vectors it reads, or a coalesced one."""
        known = [found for found in site.links if found.fragment in self.ctx.layouts]
        for other in dict.fromkeys(self.chosen.values()) if known and site.may_replicate else ():
            if other.shape == site.shape and all(
                other.project(found.fragment.extents, found.axes) == self.ctx.layouts[found.fragment] for found in known
            ):
                return other
        order = sorted(wish.order, key=lambda axis: axis != wish.axis)
        reduced = self.reduced_axis(site)
        # In shared memory, rows that are no whole number of vectors begin in different banks.
        across = reduced == wish.axis and wish.urgency == 1 and (wish.width == 1 or site.shape[wish.axis] % 4 != 0)
        run = max(8, WARP // wish.width) if wish.urgency >= 2 else 8  # lanes that fill some sectors of global memory
        usage = layout.Usage(run, across, reduced)
        return layout.coalesced(site.shape, self.ctx.threads, order, wish.width, site.may_replicate, usage)

    def reduced_axis(self, site: Site) -> int | None:
        """The axis along which a tile of a loop's shape is reduced, if any is."""
        for other in self.sites:
            if other.loop.reductions and other.shape == site.shape:
                kept = next(found.axes for found in other.links if found.fragment is other.loop.reductions[0][0])
                return next((axis for axis, extent in enumerate(site.shape) if extent > 1 and axis not in kept), None)
        return None

    def spread(self, sites: Iterable[Site]) -> None:
        """All that follows from links comes first, since those are cheap to follow and sure to hold."""
        queue, waiting = deque(sites), deque[Site]()
        while queue or waiting or self.unfollowed:
            if queue:
                site = queue.popleft()
                if site.loop not in self.chosen and (inherited := self.inherit(site)):
                    queue += self.assign(site, inherited)
                elif site.others and site.loop not in self.chosen:
                    waiting.append(site)
            elif self.unfollowed:
                queue += self.follow(*self.unfollowed.popleft())
            elif (site := waiting.popleft()).loop not in self.chosen and (derived := self.derive(site)):
                queue += self.assign(site, derived)

    def derive(self, site: Site) -> Layout | None:
        """A loop's layout, from a fragment that it indexes in any other way."""
        for use in site.others:
            held = self.ctx.layouts.get(use.access.buffer)
            if held and (site.may_replicate or held.replicas == 1) and not (site.loop.reductions and held.replicas > 1):
                if found := ownership.loop_following(use, held, site.loop, site.shape, self.ctx):
                    return found
        return None

    def follow(self, site: Site, use: Use) -> list[Site]:
        """Give a fragment the layout that such an access wants, if it has none."""
        fragment = use.access.buffer
        if fragment in self.ctx.layouts or fragment in self.partials:
            return []
        if held := ownership.fragment_following(use, site.loop, self.chosen[site.loop], self.ctx):
            self.ctx.layouts[fragment] = held
        return self.users[fragment] if held else []

    def inherit(self, site: Site) -> Layout | None:
        moving = {axis for axis, extent in enumerate(site.shape) if extent > 1}
        for fragment, axes, _ in site.links + site.windows:
            held = self.ctx.layouts.get(fragment)
            if held and moving <= axes.keys() and all(site.shape[a] <= held.shape[b] for a, b in axes.items()):
                inherited = held.project(site.shape, {b: a for a, b in axes.items()}).trimmed()
                if site.may_replicate or inherited.replicas == 1:
                    return inherited
        for held in filter(None, map(self.ctx.layouts.get, site.reshaped)):
            if (other := held.reshaped(site.shape)) and (site.may_replicate or other.replicas == 1):
                return other
        return None

    def assign(self, site: Site, chosen: Layout) -> list[Site]:
        """Fix a loop's layout and its fragments'. Returns the loops that may now follow."""
        self.chosen[site.loop] = chosen
        self.unfollowed += ((site, use) for use in site.others)
        reached = []
        for fragment, axes, _ in site.links:
            is_free = fragment not in self.partials or fragment in dict(site.loop.reductions)
            covered = all(chosen.coverage(a) >= fragment.extents[b] for a, b in axes.items())
            if fragment not in self.ctx.layouts and is_free and covered:
                own = chosen.project(fragment.extents, axes)
                bins = [layout.Digit(n, axis, 1) for axis, n in enumerate(own.shape) if axis not in axes.values()]
                self.ctx.layouts[fragment] = Layout.of(own.shape, own.threads, [*own.slots, *reversed(bins)])
                reached += self.users[fragment]
        for fragment in site.reshaped:
            if fragment not in self.ctx.layouts and (held := chosen.reshaped(fragment.extents)):
                self.ctx.layouts[fragment] = held
                reached += self.users[fragment]
        return reached
