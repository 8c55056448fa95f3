"""Whether threads hold the elements that they access; and the layouts under which they would.

    for i, t in Parallel(64, 32):              the loop can follow `f`: its point (i, t) runs where f[i, 2 * t] lies
        for v in range(2):
            f[i, 2 * t + v] *= s[i // 8]       `s` can follow the loop: each element lies wherever it is read

All of it is settled by trying every thread, slot and trip, so the indices may be any arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout
from pytile.core.thread_map import ThreadMap
from pytile.ir import Access, Body, Expr, Stmt
from pytile.irtools import points, visit
from pytile.irtools.arith import conjuncts, is_index
from pytile.irtools.points import Ranges, Use, index_values
from pytile.lower import build
from pytile.lower.analysis.coalesce import floor_power_of_two
from pytile.lower.analysis.shapes import loop_shape
from pytile.lower.context import Context
from pytile.target import WARP

MAX_CHOICES = 32  # registers, among which selects pick an element
# A loop around tile operations is unrolled to name registers if it has few trips, or few operations in all.
_FEW_TRIPS, _MAX_UNROLLED_SIZE = 8, 16384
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


def unrollable(body: Body, ctx: Context) -> dict[ir.Var, range]:
    """The serial loops whose variables may pick a register, because they can be unrolled."""

    def size(stmt: Stmt) -> int:
        """About how many operations a thread's code for it has."""
        own = len(visit.nodes(*visit.operands(stmt))) + sum(size(s) for inner in visit.bodies(stmt) for s in inner)
        return own * -(-math.prod(loop_shape(stmt, ctx)) // ctx.threads) if isinstance(stmt, ir.Parallel) else own

    found: dict[ir.Var, range] = {}
    for loop in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For)):
        if (trips := points.constant_range(loop)) and loop.kind != "rolled":
            is_heavy = loop.kind != "unrolled" and visit.contains(loop.body, ir.BLOCK_WIDE)
            is_long = is_heavy and len(trips) > _FEW_TRIPS and len(trips) * size(loop) > _MAX_UNROLLED_SIZE
            found |= {} if is_long or (is_heavy and visit.contains(loop.body, ir.Gemm)) else {loop.var: trips}
    return found


def fragment_uses(stmt: Stmt, serial: Ranges) -> list[Use]:
    """A statement's accesses to fragments, each once, and with the `serial` variables that its indices have."""
    guards: dict[Access, list[Expr]] = {}
    for use in points.uses([stmt]):
        if use.access.buffer.scope == "fragment":
            guards.setdefault(use.access, []).append(use.guard)
    found = []
    for access, (first, *others) in guards.items():
        names = visit.variables(*access.indices or ())
        common = [test for test in conjuncts(first) if all(test in conjuncts(other) for other in others)]
        found.append(Use(access, ir.all_of(*common), {name: trips for name, trips in serial.items() if name in names}))
    return found


class _Tried(NamedTuple):
    """An access, in arrays over the unrolled variables, the run-time ones, the threads and the slots.

    `indices` has a variable in the place of each index that cannot be tried in any other way.
    """

    threads: Any
    element: list[Any]
    made: Any
    indices: tuple[Expr, ...]
    unrolled: Ranges
    at_run_time: Ranges


def _closed(use: Use, known: Collection[ir.Var], ctx: Context) -> tuple[tuple[Expr, ...], dict[ir.Var, range]]:
    """The indices, and all the values that their other variables can have. Any other index becomes a variable."""
    indices, others = [], dict[ir.Var, range]()
    for index, extent in zip(use.access.indices or (), use.access.buffer.extents, strict=True):
        bounds = {
            name: ctx.facts.bounds(name) for name in index.variables if name not in known and name.dtype.is_integer
        }
        is_bounded = math.prod(high - low + 1 for low, high in bounds.values()) <= extent
        if not (is_bounded and points.follows_from([*known, *bounds], index)):
            index = ir.Var("index", index.dtype)
            bounds = {index: (0, extent - 1)}
        indices.append(index)
        others |= {name: range(low, high + 1) for name, (low, high) in bounds.items()}
    return tuple(indices), others


def _tried(use: Use, stmt: Stmt, run: Layout | None, ctx: Context) -> _Tried | None:
    """For a loop with the layout `run`, or for per-thread code."""
    if use.access.indices is None:
        return None
    is_personal = not run and ctx.thread in visit.variables(*use.access.indices)  # and so left out by the spare lanes
    threads, slots = np.arange(ctx.user_threads if is_personal else ctx.threads)[:, None], run.slot_count if run else 1
    own: dict[ir.Var, Any] = {ctx.thread: threads}
    made: Any = np.ones((len(threads), slots), bool)
    if run and isinstance(stmt, ir.Parallel):
        point = run.coordinates(threads, layout.split(np.arange(slots), [digit.extent for digit in run.slots]))
        own = dict(zip(stmt.vars, point, strict=True))
        for coordinate, extent in zip(point, run.shape, strict=True):
            made = made & (coordinate < extent)
    unrolled = use.ranges if math.prod(map(len, use.ranges.values())) <= build.MAX_UNROLLED_SLOTS else {}
    indices, others = _closed(use, {*own, *unrolled}, ctx)
    unrolled = {name: trips for name, trips in unrolled.items() if name in visit.variables(*indices)}
    most = _MAX_DERIVED // made.size if others else max(points.MAX_TRIED // made.size, 1)
    if (values := points.every_value({**unrolled, **others}, most, trailing=2)) is None:
        return None
    element = [index_values(index, values | own).astype(np.int64) for index in indices]
    threads, made, *element = np.broadcast_arrays(threads, made & use.holds(values | own)[0], *element)
    return _Tried(threads, element, made, indices, unrolled, others)


class Route(NamedTuple):
    """How an access gets at its element in registers.

    A read that is not `own` takes it from another lane; such a write is left to the threads that hold it. The slot's
    digits that are `chosen` differ between threads or at run time, so all their values must be tried. The others are
    those of the element `steady`, at thread 0's point, and change with no variables but the loop's and `picking`.
    """

    own: bool
    chosen: tuple[int, ...]
    steady: tuple[Expr, ...]
    picking: frozenset[ir.Var]
    choices: int
    is_static: bool  # the indices have no variables but those
    unrolls: bool  # the serial loops of its `Use` are few enough trips to unroll

    @property
    def is_direct(self) -> bool:
        return self.own and self.is_static and not self.chosen


def find_route(use: Use, held: Layout, stmt: Stmt, run: Layout | None, ctx: Context, copies: int = 1) -> Route | None:
    """None if a read needs another warp's element, or a write misses a copy. `copies` threads run per-thread code."""
    if not (tried := _tried(use, stmt, run, ctx)):
        anywhere = tuple(range(len(held.slots))), (ir.ZERO,) * len(held.shape), frozenset[ir.Var](), held.slot_count
        return Route(False, *anywhere, False, False) if use.access.writes and copies > 1 else None
    threads, element, made, indices, unrolled, others = tried
    for coordinate, extent in zip(element, held.shape, strict=True):
        inside = (coordinate >= 0) & (coordinate < extent)
        if not others and not inside[made].all():
            return None
        made = made & inside
    holder = np.broadcast_to(held.nearest(threads, element), made.shape)
    is_own = holder == threads
    if use.access.writes:
        if (made & is_own).sum() * (run.replicas if run else copies) != made.sum() * held.replicas:
            return None
    elif (holder // WARP != threads // WARP)[made].any():
        return None

    # Each digit is compared with its value at the first thread, and at the first run-time values.
    first = (*[slice(None)] * len(unrolled), *[slice(1)] * (len(others) + 1))
    digits = list(enumerate(held.slot_digits(element)))
    chosen = tuple(position for position, digit in digits if (digit != digit[first])[made].any())
    fixed = [digit[first] for position, digit in digits if position not in chosen]
    picking = frozenset(
        name for axis, name in enumerate(unrolled) if any((digit != digit.take([0], axis)).any() for digit in fixed)
    )
    firsts = {
        name: ir.const(each[0], name.dtype) for name, each in {**unrolled, **others}.items() if name not in picking
    }
    steady = tuple(visit.substitute(index, {ctx.thread: ir.ZERO, **firsts}) for index in indices)
    choices = math.prod(held.slots[position].extent for position in chosen)
    is_static = not others and picking == unrolled.keys()
    return Route(bool(is_own[made].all()), chosen, steady, picking, choices, is_static, unrolled == use.ranges)


def _stays_at_home(use: Use, held: Layout, loop: ir.Parallel, run: Layout, ctx: Context) -> Route | None:
    route = find_route(use, held, loop, run, ctx)
    return route if route and route.own else None


def loop_following(use: Use, held: Layout, loop: ir.Parallel, shape: tuple[int, ...], ctx: Context) -> Layout | None:
    """The layout under which a loop runs each point where its element of a fragment lies, if there is one."""
    if math.prod(shape) > _MAX_DERIVED or use.access.indices is None:
        return None
    indices, others = _closed(use, {*loop.vars, *use.ranges}, ctx)
    values: dict[ir.Var, Any] = {name: trips[0] for name, trips in {**use.ranges, **others}.items()}
    values |= dict(zip(loop.vars, np.indices(shape, sparse=True), strict=True))
    element = [np.broadcast_to(index_values(index, values), shape).astype(np.int64) for index in indices]
    threads = np.broadcast_to(held.holders(element), (*shape, held.replicas))
    slots = np.broadcast_to(held.slot(element), shape)
    if not use.access.writes and len(np.unique(threads[..., 0] * held.slot_count + slots)) < slots.size:
        return None  # a broadcast, which would leave a few threads with all the work
    run = ThreadMap.of(threads, slots).layout(ctx.threads)
    route = run and _stays_at_home(use, held, loop, run, ctx)
    return run if route and route.choices <= MAX_CHOICES else None


def fragment_following(use: Use, loop: ir.Parallel, run: Layout, ctx: Context) -> Layout | None:
    """The layout in which a fragment's elements lie where a loop accesses them, if there is one."""
    fragment = use.access.buffer
    if not (tried := _tried(use, loop, run, ctx)) or tried.made.size > _MAX_DERIVED:
        return None
    found = ThreadMap.gathered(
        fragment.extents, [each[tried.made] for each in tried.element], tried.threads[tried.made]
    )
    held = found.layout(ctx.threads) if found else None
    route = held and _stays_at_home(use, held, loop, run, ctx)
    return held if route and route.choices <= MAX_CHOICES else None


def free_bits(use: Use, stmt: Stmt, ctx: Context) -> list[int]:
    """For each axis, the bits of the index that the point alone decides, and that may therefore name a thread."""
    own = {ctx.thread: range(ctx.threads)}
    if isinstance(stmt, ir.Parallel):
        own = {var: range(extent) for var, extent in zip(stmt.vars, loop_shape(stmt, ctx), strict=True)}
    indices, others = _closed(use, {*own, *use.ranges}, ctx)
    masks = []
    for index in indices:
        ranges = {name: each for name, each in {**own, **use.ranges, **others}.items() if name in index.variables}
        values = points.every_value(ranges, _MAX_DERIVED)
        terms = ctx.facts.linear(index).terms if is_index(index.dtype) else {}
        steps = {name: terms.get(name, 1) for name in own if name in ranges}
        if values is None or not steps or min(steps.values()) < 1:
            masks.append(0)
            continue
        point = sum(values[name] * step for name, step in steps.items())
        moved = int(np.bitwise_or.reduce(index_values(index, values).astype(np.int64) ^ point, axis=None))
        masks.append(~moved & -floor_power_of_two(min(steps.values())))
    return masks
