"""Copy narrow rows that follow one another in memory as one run, so that vectors can span them.

Copy(x[r : r + 64, 0:3], s)   ->   for k in Parallel(192):
                                       s[k // 3, k % 3] = x_run[r * 3 + k]
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import fits
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import VECTOR_BYTES


@lowering_pass(requires="tma_loads separate_scans", provides="joined_rows", switches="vectorize", per_role=True)
def join_rows(body: Body, ctx: Context) -> Body:
    views: dict[tuple[Buffer, int, int], Buffer] = {}

    def place(region: Region, width: int, point: tuple[Expr, ...]) -> visit.Element:
        *outer, k = point
        if region.buffer.scope == "shared":
            return region.buffer, region.at((*outer, k // width, k % width))
        rows, columns = (span.axis for span in region.spans[-2:])
        if (key := (region.buffer, rows, columns)) not in views:
            views[key] = _merged(*key)
        indices = list(region.at((*outer, ir.ZERO, ir.ZERO)))
        exact = ir.cast(indices[rows], dtypes.int64) * width + k  # a row far outside must not wrap into the tensor
        indices[rows] = indices[rows] * width + k if fits(ctx.facts.bounds(exact), dtypes.int32) else exact
        return views[key], (*indices[:columns], *indices[columns + 1 :])

    def join(copy: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(copy, ir.Copy) or {copy.src.buffer.scope, copy.dst.buffer.scope} != {"global", "shared"}:
            return None
        copy = replace(copy, src=_squeezed(copy.src), dst=_squeezed(copy.dst))
        if copy.tma or len(copy.src.spans) != len(copy.dst.spans):
            return None
        if not (_is_narrow_run(copy.src) and _is_narrow_run(copy.dst)):
            return None
        *outer, rows, columns = copy.dst.shape
        width = ir.static(columns) or 1

        def move(point: tuple[Expr, ...]) -> Body:
            value = ir.cast(ir.Load(*place(copy.src, width, point)), copy.dst.buffer.dtype)
            return (ir.Store(*place(copy.dst, width, point), value, loc=copy.loc),)

        ctx.remark("rows-joined", copy.loc, f"copies the rows of {width} elements as one run")
        loop = build.parallel(ctx, (*outer, rows * width), move, copy.loc)
        return (replace(loop, width=copy.width, tma=False, unawaited=copy.unawaited),)

    return visit.rewrite(body, join)


def _squeezed(region: Region) -> Region:
    return replace(region, spans=tuple(span for span in region.spans if ir.static(span.extent) != 1))


def _is_narrow_run(region: Region) -> bool:
    """Whether a region's last two axes are several whole rows, side by side, that are no multiple of a vector."""
    buffer = region.buffer
    if len(region.spans) < 2 or any(span.step != 1 or (ir.static(span.extent) or 0) < 2 for span in region.spans[-2:]):
        return False
    (rows, _, _), (columns, width, _) = region.spans[-2:]
    strides = buffer.strides or ir.dense_strides(buffer.shape)
    found = region.origin[columns], buffer.shape[columns], strides[columns], strides[rows]
    count = ir.static(width) or 0
    return [*map(ir.static, found)] == [0, count, 1, count] and count * buffer.dtype.bytes % VECTOR_BYTES != 0


def _merged(tensor: Buffer, rows: int, columns: int) -> Buffer:
    shape, strides = list(tensor.shape), list(tensor.strides)
    count, width = ir.static(shape[rows]), ir.static(shape[columns]) or 0
    shape[rows] = shape[rows] * width if count is None else ir.const(count * width)  # which may need 64 bits
    strides[rows] = ir.ONE
    del shape[columns], strides[columns]
    return replace(tensor, shape=tuple(shape), strides=tuple(strides), base=tensor.storage)
