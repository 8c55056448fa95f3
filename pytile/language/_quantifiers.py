"""Whether some, or all, of a tile's elements are set: a scalar that each thread works out itself."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.frontend.builder import current
from pytile.frontend.values import Value
from pytile.language import _regions as regions
from pytile.language._regions import Point

_MOST_TERMS = 16  # that `any_of` and `all_of` write as one expression, which a pipeline can look through


def _quantified(what: str, op: str, buffer: object) -> Any:
    view = regions.tile(buffer, f"the operand of {what}")
    builder, region = current(), view.region
    empty: ir.Expr = ir.TRUE if op == "and" else ir.FALSE

    def is_set(point: Point) -> ir.Expr:
        return ir.cast(regions.load(region, point), dtypes.bool_)

    counts = [ir.static(extent) for extent in region.shape]
    if None not in counts and math.prod(counts) <= _MOST_TERMS:  # type: ignore[arg-type]
        points = itertools.product(*(map(ir.const, range(count or 0)) for count in counts))
        result = Value(reduce(partial(ir.op, op), map(is_set, points), empty), view.scope)
        result.derive((), reads=True)
        return result
    so_far = ir.Region.whole(ir.on_chip("found", dtypes.bool_, (), "local"))
    builder.emit(ir.Allocate, so_far.buffer)
    builder.emit(ir.Store, so_far.buffer, (), empty)
    so_far_value = regions.load(so_far, ())
    regions.per_thread(region.shape, lambda at: (regions.store(so_far, (), ir.op(op, so_far_value, is_set(at))),))
    return Value(builder.let("found", so_far_value, pure=False), builder.block)


def any_of(buffer: object) -> Any:
    """Whether some element of a buffer or a slice is not 0. Each thread that gets here reads them itself."""
    return _quantified("T.any_of", "or", buffer)


def all_of(buffer: object) -> Any:
    """Whether no element of a buffer or a slice is 0. Each thread that gets here reads them itself."""
    return _quantified("T.all_of", "and", buffer)
