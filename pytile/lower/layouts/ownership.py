"""Whether threads hold the elements that they access; and the layouts under which they would.

    for i, t in Parallel(64, 32):              the loop can follow `f`: its point (i, t) runs where f[i, 2 * t] lies
        for v in range(2):
            f[i, 2 * t + v] *= s[i // 8]       `s` can follow the loop: each element lies wherever it is read

All of it is settled by trying every thread, slot and trip, so the indices may be any arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout
from pytile.core.thread_map import ThreadMap
from pytile.ir import Access, Body, Stmt
from pytile.irtools import points, visit
from pytile.irtools.points import Ranges, Use, index_values
from pytile.lower import build
from pytile.lower.context import Context

_MAX_OUTER_TRIPS = 8  # of a loop around tile operations that is unrolled to name registers
_MAX_DERIVED = 1 << 17  # points


class Link(NamedTuple):
    """A fragment that a loop indexes by its own variables: loop axis a is fragment axis `axes[a]`.

    One that the loop reduces into may have more axes, its bins, which every thread holds whole.
    """

    fragment: ir.Buffer
    axes: dict[int, int]
    writes: bool


def link(access: Access, loop: ir.Parallel) -> Link | None:
    axes: dict[int, int] = {}
    for axis, (index, extent) in enumerate(zip(access.indices or (), access.buffer.extents, strict=True)):
        if index in loop.vars and loop.vars.index(index) not in axes:
            axes[loop.vars.index(index)] = axis
        elif (extent > 1 or ir.static(index) != 0) and access.buffer not in dict(loop.reductions):
            return None
    return Link(access.buffer, axes, access.writes)


def unrollable(body: Body) -> dict[ir.Var, range]:
    """The serial loops whose variables may pick a register, because they can be unrolled."""
    found = {}
    for loop in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For)):
        if (trips := points.constant_range(loop)) and loop.stages < 2 and loop.kind != "rolled":
            is_heavy = loop.kind != "unrolled" and visit.contains(loop.body, ir.BLOCK_WIDE)
            is_too_heavy = is_heavy and (len(trips) > _MAX_OUTER_TRIPS or visit.contains(loop.body, ir.Gemm))
            found |= {} if is_too_heavy else {loop.var: trips}
    return found


def fragment_uses(stmt: Stmt, serial: Ranges) -> Iterator[Use]:
    """A statement's accesses to fragments, each with the `serial` variables that its indices have."""
    for use in points.uses([stmt]):
        if use.access.buffer.scope == "fragment":
            names = visit.variables(*use.access.indices or ())
            yield Use(use.access, use.guard, {name: trips for name, trips in serial.items() if name in names})


class _Tried(NamedTuple):
    """An access, in arrays over the serial variables, the threads and the slots."""

    threads: Any
    element: list[Any]
    made: Any


def _tried(use: Use, stmt: Stmt, run: Layout | None, ctx: Context) -> _Tried | None:
    """For a loop with the layout `run`, or for per-thread code."""
    count, slots = (run.thread_count, run.slot_count) if run else (ctx.user_threads, 1)
    most = min(build.MAX_UNROLLED_SLOTS, max(points.MAX_TRIED // (count * slots), 1))
    values, threads = points.every_value(use.ranges, most, trailing=2), np.arange(count)[:, None]
    if values is None or use.access.indices is None:
        return None
    made: Any = np.ones((count, slots), bool)
    if run and isinstance(stmt, ir.Parallel):
        point = run.coordinates(threads, layout.split(np.arange(slots), [digit.extent for digit in run.slots]))
        values |= dict(zip(stmt.vars, point, strict=True))
        for coordinate, extent in zip(point, run.shape, strict=True):
            made = made & (coordinate < extent)
    else:
        values[ctx.thread] = threads
    if not points.follows_from(values, *use.access.indices):
        return None
    element = [index_values(index, values).astype(np.int64) for index in use.access.indices]
    threads, made, *element = np.broadcast_arrays(threads, made & use.holds(values)[0], *element)
    return _Tried(threads, element, made)


def is_held(use: Use, held: Layout, stmt: Stmt, run: Layout | None, ctx: Context) -> bool:
    """Whether each thread finds the element in a register known at compile time, and a write reaches every copy."""
    if (use.access.writes and held.replicas != (run.replicas if run else 1)) or not (
        tried := _tried(use, stmt, run, ctx)
    ):
        return False
    threads, element, made = tried
    slot = np.broadcast_to(held.slot(element), made.shape)
    found = held.holds(threads, element) & (slot == slot[..., :1, :])
    for coordinate, extent in zip(element, held.shape, strict=True):
        found = found & (coordinate >= 0) & (coordinate < extent)
    return bool(found[made].all())


def loop_following(use: Use, held: Layout, loop: ir.Parallel, shape: tuple[int, ...], ctx: Context) -> Layout | None:
    """The layout under which a loop runs each point where its element of a fragment lies, if there is one."""
    values: dict[ir.Var, Any] = {name: trips[0] for name, trips in use.ranges.items()}
    if math.prod(shape) > _MAX_DERIVED or not points.follows_from({*values, *loop.vars}, *use.access.indices or ()):
        return None
    values |= dict(zip(loop.vars, np.indices(shape, sparse=True), strict=True))
    element = [
        np.broadcast_to(index_values(index, values), shape).astype(np.int64) for index in use.access.indices or ()
    ]
    threads = np.broadcast_to(held.holders(element), (*shape, held.replicas))
    slots = np.broadcast_to(held.slot(element), shape)
    if not use.access.writes and len(np.unique(threads[..., 0] * held.slot_count + slots)) < slots.size:
        return None  # a broadcast, which would leave a few threads with all the work
    run = ThreadMap.of(threads, slots).layout(ctx.threads)
    return run if run and is_held(use, held, loop, run, ctx) else None


def fragment_following(use: Use, loop: ir.Parallel, run: Layout, ctx: Context) -> Layout | None:
    """The layout in which a fragment's elements lie where a loop accesses them, if there is one."""
    fragment = use.access.buffer
    if not (tried := _tried(use, loop, run, ctx)) or tried.made.size > _MAX_DERIVED:
        return None
    found = ThreadMap.gathered(
        fragment.extents, [each[tried.made] for each in tried.element], tried.threads[tried.made]
    )
    held = found and found.layout(ctx.threads)
    return held if held and is_held(use, held, loop, run, ctx) else None
