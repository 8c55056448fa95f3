"""Which unaligned loads can be wide all the same: by loading the two aligned vectors around each, and shifting.

That pays for elements of one and two bytes, and is safe in a tensor that nothing writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Buffer, Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index
from pytile.lower.analysis.address import dense_offset, starts_aligned, step_along, vector_width
from pytile.lower.analysis.tensors import is_readable
from pytile.lower.context import Context
from pytile.target import VECTOR_BYTES, WARP

MIN_ROW_BYTES = 256  # a row's last vector goes element by element, which in shorter rows holds up every warp


class Shift(NamedTuple):
    """Of an unaligned vector: how many lanes lie before its row, and whether its neighbours are in the tensor."""

    skip: Expr
    inside: Expr
    skew: Expr  # the elements by which it is past an aligned address; -1 if only its pointer can tell


def width(buffer: Buffer, indices: Sequence[Expr], lane: Var, lanes: int, ctx: Context) -> int:
    """How many lanes a shifted load can take; 0 if there is none."""
    size = buffer.dtype.bytes
    if buffer.scope != "global" or size > 2 or lanes < 4:
        return 0
    if not (ctx.options.vectorize and ctx.options.realign):
        return 0
    if not indices or not visit.is_pure(*indices) or lane in visit.variables(*indices[:-1]):
        return 0
    if not is_index(indices[-1].dtype) or step_along(ctx.facts.linear(indices[-1]), lane) != 1:
        return 0
    if ctx.facts.bounds(buffer.shape[-1])[1] * size < MIN_ROW_BYTES or not vector_width(buffer, indices, lane, ctx):
        return 0
    return min(lanes, VECTOR_BYTES // size) if is_readable(buffer, ctx) else 0


def shift(buffer: Buffer, indices: Sequence[Expr], lanes: int, ctx: Context) -> Shift:
    """For the vector that starts at these indices. `inside` matters only where all its lanes exist."""
    column, offset = indices[-1], dense_offset(buffer, indices, ctx)
    skip = ir.cast(0 - ir.index_op("max", ir.index_op("min", column, 0), -lanes), dtypes.int32)
    position, length, is_placed = column, buffer.shape[-1], starts_aligned(buffer, ctx)
    if is_dense := buffer.strides == ir.dense_strides(buffer.shape):  # or what lies between its rows is not its own
        position, length = offset, ir.product(ir.cast(extent, offset.dtype) for extent in buffer.shape)
    above = ir.TRUE if is_dense and is_placed else ir.less(lanes - 2, position)
    skew = ir.cast(offset % lanes, dtypes.int32) if is_placed else ir.const(-1)
    return Shift(skip, ir.all_of(above, ir.less(position, length - (2 * lanes - 1))), skew)


def loop_width(access: ir.Access, loop: ir.Parallel, var: Var, ctx: Context) -> int:
    """How many elements along `var` a thread should take, for a narrow access to become a shifted load; else 0.

    That spreads the threads of each narrow store apart, which costs more than the load gains. So there must be no
    such store in the loop, nor in any other that fragments may tie to its layout.
    """
    is_long = (ctx.facts.bounds(var)[1] + 1) * access.buffer.dtype.bytes >= MIN_ROW_BYTES
    if access.writes or loop.asynchronous or not is_long:
        return 0
    if not (lanes := width(access.buffer, access.indices or (), var, VECTOR_BYTES, ctx)):
        return 0
    others = (stmt for stmt in visit.walk(ctx.whole) if isinstance(stmt, ir.Parallel) and _has_fragments(stmt))
    return (
        0 if any(_stores_narrowly(each, ctx) for each in (loop, *(others if _has_fragments(loop) else ()))) else lanes
    )


def _has_fragments(loop: ir.Parallel) -> bool:
    return any(access.buffer.scope == "fragment" for access in visit.accesses(loop.body))


def _stores_narrowly(loop: ir.Parallel, ctx: Context) -> bool:
    """Whether a long run of points writes neighbouring elements, which cannot be a vector."""
    long = [var for var in loop.vars if ctx.facts.bounds(var)[1] >= WARP]
    stores = [access for access in visit.accesses(loop.body) if access.writes and access.buffer.in_memory]
    return any(
        0 < vector_width(buffer, indices or (), var, ctx) * buffer.dtype.bytes < VECTOR_BYTES // 2
        for buffer, indices, *_ in stores
        for var in long
        if var in visit.variables(*indices or ())
    )
