"""The tile operations whose meaning in TileLang is not pytile's own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.compat._keywords import accepting
from pytile.compat._schedules import forbid_ties
from pytile.frontend.buffers import Array, Axis, View
from pytile.frontend.builder import current
from pytile.frontend.values import Value
from pytile.language import _regions as regions

__all__ = ["atomic_add", "atomic_max", "atomic_min"]

_DEPTHS = {"global": 0, "shared": 1, "fragment": 2, "local": 2}


def stretched(src: object, dst: object, leader: Callable[[View, View], View]) -> tuple[object, object]:
    """One operand of two gives the extents. Of the other only the start counts, so a shorter slice is overrun."""
    if not (isinstance(src, View) and isinstance(dst, View)) or (isinstance(src, Array) and isinstance(dst, Array)):
        return src, dst
    a, b = regions.aligned(src, dst)
    if a.region.shape == b.region.shape:
        return src, dst
    extents = leader(a, b).region.shape

    def resized(view: View) -> View:
        box = view.with_axes([Axis(axis.span._replace(extent=n), False) for axis, n in zip(view.axes, extents)])
        box.check_bounds()
        return box

    lengths = zip(map(ir.static, a.region.shape), map(ir.static, extents))
    if any(have is not None and taken is not None and have > taken for have, taken in lengths):
        return src, dst  # TileLang refuses to copy part of a source, so pytile's own rules decide
    return resized(a), resized(b)


def nearer(src: View, dst: View) -> View:
    """The one whose memory is nearer to the threads, or else the source."""
    return max(src, dst, key=lambda view: _DEPTHS[view.buffer.scope])


@T.macro
def _each_once(update: Callable[[Any], object], extents: list[Any]) -> None:
    for point in T.Parallel(*extents):
        update(point)


def _updating(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(dst: object, value: object, *args: Any, **options: Any) -> Any:
        value, dst = stretched(value, dst, lambda src, dst: dst)
        builder = current(what := f"T.{function.__name__}")
        if not isinstance(value, View) or value.buffer.scope != "local" or builder.block.in_parallel:
            return function(dst, value, *args, **options)
        if math.prod(builder.on_device(what).threads) > 1:
            cure = "update the elements one by one in a loop, or take them from a fragment"
            forbid_ties(f"TileLang shares the elements of {what} among the threads", cure, {value.buffer.storage})
        source, target = regions.aligned(*regions.boxes(*regions.operands(what, value, dst)))
        extents = [Value(extent, builder.block) for extent in regions.paired(source, target)[1].shape]
        return _each_once(lambda at: function(target[at], source[at], *args, **options), extents)

    return call


atomic_add = _updating(accepting(T.atomic_add, "annotations"))
atomic_max = _updating(accepting(T.atomic_max, "annotations"))
atomic_min = _updating(accepting(T.atomic_min, "annotations"))
