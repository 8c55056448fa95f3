"""What a `for` statement can run over."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply
from pytile.frontend.builder import current
from pytile.frontend.loops import Grid, Range
from pytile.frontend.schedules import Schedule
from pytile.frontend.values import LoneIndex, Value, as_index, as_tuple, named, spread, static_int
from pytile.language._arguments import Annotations, eviction, flag, hints, vector_width
from pytile.language._layouts import thread_map_of


def Parallel(
    *extents: object,
    coalesced_width: object = None,
    loop_layout: object = None,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> Any:
    """Every point below `extents`, each exactly once and in no order, shared among the block's threads.

    `coalesced_width` is a hint: how many neighbouring points one thread takes. `loop_layout` is a `T.Fragment`, which
    says which thread runs each point. `eviction_policy` is as for T.copy, where the loop is a copy.
    """
    sizes = [as_index(each, "an extent of T.Parallel") for each in spread(extents)]
    if not sizes:
        raise CompileError("T.Parallel needs at least one extent")
    if any((ir.static(size.expr) or 0) < 0 for size in sizes):
        raise CompileError("an extent of T.Parallel cannot be negative")
    pin = thread_map_of(hints(annotations).get("parallel_loop_layout", loop_layout), "loop_layout")
    return Grid(
        tuple(sizes), vector_width(coalesced_width, annotations), layout=pin, eviction=eviction(eviction_policy)
    )


def serial(start: object, stop: object = None, step: object = None, *, annotations: Annotations = None) -> Any:
    """A run-time loop, with the arguments of `range`."""
    hints(annotations)
    return Range.of(start, stop, step)


def unroll(
    start: object,
    stop: object = None,
    step: object = None,
    *,
    explicit: bool = False,
    unroll_factor: int | None = None,
    annotations: Annotations = None,
) -> Any:
    """As `serial`, and unrolled in full if its bounds are constant. With `unroll_factor`, the C compiler decides."""
    hints(annotations)
    flag(explicit, "explicit")
    if unroll_factor is not None:
        static_int(unroll_factor, "unroll_factor", least=0)
    return Range.of(start, stop, step, "unrolled" if unroll_factor is None else "serial")


def vectorized(start: object, stop: object = None, *, annotations: Annotations = None) -> Any:
    """As `serial`, with one thread's neighbouring accesses joined into vectors where that is possible."""
    hints(annotations)
    return Range.of(start, stop, kind="vector")


def Pipelined(
    start: object,
    stop: object = None,
    num_stages: int = 0,
    order: object = None,
    stage: object = None,
    sync: object = None,
    group: object = None,
    *,
    annotations: Annotations = None,
) -> Any:
    """As `serial`; its copies to shared memory are software-pipelined, in `num_stages` stages if they fit.

    On Hopper, spare shared memory may add stages.
    The lists `order` and `stage` have an entry for each statement, or for each `group` of them. Around wgmma they
    are the schedule, where that gives the same result; elsewhere the compiler makes its own. `sync` has no effect.
    """
    hints(annotations)
    if not all(each is None or isinstance(each, (list, tuple)) for each in (order, stage, sync, group)):
        raise CompileError("the order, stage, sync and group of T.Pipelined must be lists")
    stages = static_int(num_stages, "num_stages", least=0)
    if order and stage:
        builder = current("T.Pipelined")
        launch = builder.on_device("a T.Pipelined with a schedule")
        schedule = Schedule.of(builder.loc, order, stage, group)
        launch.checks.append(partial(schedule.record, launch))
        stages = stages or max(schedule.slots, default=(-1,))[0] + 1
    return Range.of(start, stop, stages=stages)


def Persistent(
    domain: object,
    wave_size: object,
    index: object,
    group_size: int = 8,
    num_stages: int = 0,
    *,
    annotations: Annotations = None,
) -> Any:
    """The coordinates of tiles `index`, `index + wave_size`, ... of `domain`: one block's share among `wave_size`.

    Tiles are numbered in groups that are `group_size` wide on the last axis, and row by row within
    a group, so that those in work at one time share operands in the L2 cache.
    """
    hints(annotations)
    extents = [_count(extent, "an extent of T.Persistent", least=0) for extent in as_tuple(domain)]
    if not extents:
        raise CompileError("T.Persistent needs a domain of at least one extent")
    group, stages = static_int(group_size, "group_size", least=1), static_int(num_stages, "num_stages", least=0)
    first = as_index(index, "the index of T.Persistent")
    if (ir.static(first.expr) or 0) < 0:
        raise CompileError("the index of T.Persistent cannot be negative")
    tiles = Range.of(first, math.prod(extents[1:], start=extents[0]), _count(wave_size, "wave_size", 1), stages=stages)
    return replace(tiles, item=lambda tile: _coordinates(tile, extents, group))


def _count(thing: object, what: str, least: int) -> Any:
    """An int, or a run-time value. One below 0 counts as 0."""
    value = as_index(thing, what)
    if (known := ir.static(value.expr)) is None:
        return apply("max", value, 0)
    static_int(int(known), what, least)  # which would keep a tracked size constant
    return known


def _coordinates(tile: Value, extents: Sequence[Any], group: Any) -> Any:
    *outer, columns = extents
    if not outer:
        return LoneIndex(tile.expr, tile.scope)
    tile, is_known = named(tile, "tile"), isinstance(columns, int)
    if is_known and columns <= group:
        row, column = divmod(tile, columns)
    else:
        group = group if is_known else apply("min", columns, group)
        size = math.prod(outer, start=group)
        first, within = named(tile // size * group, "group_start"), named(tile % size, "within_group")
        is_even = is_known and columns % group == 0
        width = group if is_even else named(apply("min", columns - first, group), "group_width")
        row, column = within // width, first + within % width
    point = [column]
    for extent in reversed(outer[1:]):
        row, coordinate = divmod(row, extent)
        point.insert(0, coordinate)
    return row, *point
