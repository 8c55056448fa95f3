"""A shared tile whose extents are T.dynamic sizes: the corner of one that `api/tile_sizes` makes large enough."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytile import ir
from pytile.frontend.buffers import Axis, View
from pytile.frontend.builder import current
from pytile.frontend.sizes import in_sizes
from pytile.frontend.values import Value, as_dtype, static_int

_ROOM = 1 << 18  # more elements than any GPU's shared memory holds


def sized_tile(shape: Sequence[object], dtype: object) -> View | None:
    """None unless some extents are made of T.dynamic sizes, and the others are constant."""
    builder = current()
    dynamic = [isinstance(n, Value) and n.dtype.is_integer and not isinstance(n.expr, ir.Const) for n in shape]
    if not any(dynamic):
        return None
    needs: list[ir.Expr] = []
    for extent, is_dynamic in zip(shape, dynamic, strict=True):
        if not (is_dynamic and isinstance(extent, Value)):
            needs.append(ir.const(static_int(extent, "an extent of T.alloc_shared", least=1)))
        elif (size := in_sizes(extent.pure())) is not None and builder.sizes.keys() >= size.variables:
            needs.append(size)
        else:
            return None
    room = [ir.static(extent) or _ROOM for extent in needs]
    buffer = replace(ir.on_chip("shared", as_dtype(dtype), room, "shared"), needs=tuple(needs))
    builder.unnamed.add(buffer)
    builder.emit(ir.Allocate, buffer)
    axes = [Axis(ir.Span(axis, extent), False) for axis, extent in enumerate(needs)]
    return View(buffer, builder.block, (ir.ZERO,) * len(needs), axes)
