"""What a `for` statement can run over."""

from __future__ import annotations

from typing import Any

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.loops import Grid, Range
from pytile.frontend.parameters import as_tuple
from pytile.frontend.values import as_index, static_int
from pytile.language._arguments import Annotations, flag, hints, vector_width


def Parallel(*extents: object, coalesced_width: object = None, annotations: Annotations = None) -> Any:
    """Every point below `extents`, each exactly once and in no order, shared among the block's threads.

    `coalesced_width` is a hint: how many neighbouring points one thread takes.
    """
    sizes = [
        as_index(each, "an extent of T.Parallel") for each in (as_tuple(*extents) if len(extents) == 1 else extents)
    ]
    if not sizes:
        raise CompileError("T.Parallel needs at least one extent")
    if any((ir.static(size.expr) or 0) < 0 for size in sizes):
        raise CompileError("an extent of T.Parallel cannot be negative")
    return Grid(tuple(sizes), vector_width(coalesced_width, annotations))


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
    """As `serial`; copies to shared memory may run up to `num_stages` iterations ahead.

    The compiler makes its own schedule, so the lists `order`, `stage`, `sync` and `group` have no effect.
    """
    hints(annotations)
    if not all(each is None or isinstance(each, (list, tuple)) for each in (order, stage, sync, group)):
        raise CompileError("the order, stage, sync and group of T.Pipelined must be lists")
    return Range.of(start, stop, stages=static_int(num_stages, "num_stages", least=0))
