"""Reductions and scans. Each is a short function at the end, naming an operator that has an entry in `IDENTITIES`."""

from __future__ import annotations

import itertools
import math
from functools import partial, reduce
from typing import Any

from pytile import dtypes, ir
from pytile.errors import CompileError
from pytile.frontend.buffers import Element, View
from pytile.frontend.builder import current
from pytile.frontend.loops import nest
from pytile.frontend.values import Value
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, axis_number, flag, hints
from pytile.language._regions import Point
from pytile.language._tiles import emit_copy
from pytile.operators import IDENTITIES, OPERATORS

_MOST_TERMS = 16  # that `any_of` and `all_of` write as one expression, which a pipeline can look through


def _operator(op: str, nan_propagate: object) -> str:
    """The operator that keeps NaN, if that is asked for and `op` would skip it."""
    return f"{op}_nan" if flag(nan_propagate, "nan_propagate") and f"{op}_nan" in IDENTITIES else op


def _position(region: ir.Region, buffer_axis: int) -> int | None:
    return next((at for at, span in enumerate(region.spans) if span.axis == buffer_axis), None)


def _reduce(what: str, op: str, src: View, out: regions.Operand, dim: object, clear: bool, absolute: bool) -> None:
    builder = current()
    folded = src.axes[axis_number(dim, src.ndim, regions.described(src))]
    kept = src.with_axes([axis for axis in src.axes if axis is not folded])
    dest = regions.spanning(out, kept.region.shape) if isinstance(out, Element) else out
    if kept.ndim != dest.ndim or kept.region.shape != dest.region.shape:
        kept, dest = regions.without_units(kept), regions.without_units(dest)
    try:
        rest, dst = regions.paired(kept, dest, exact=True)
    except CompileError:
        raise CompileError(
            f"{what} of {regions.described(src)} along dim={dim} does not fit {regions.described(dest)}; "
            "the result drops that axis, or keeps it with extent 1"
        ) from None
    axis = sum(span.axis < folded.span.axis for span in rest.spans)
    source = ir.Region(src.buffer, src.origin, (*rest.spans[:axis], folded.span, *rest.spans[axis:]))
    if ir.static(folded.span.extent) == 0:
        raise CompileError(f"{what} has nothing to fold: {regions.described(src)} is empty along dim={dim}")
    if not OPERATORS[op].accepts(dtypes.accumulator(src.dtype, dst.buffer.dtype)):
        raise CompileError(f"{what} cannot fold {src.dtype} into {dst.buffer.dtype}; cast or reinterpret the elements")
    if regions.is_local(source, dst):
        _fold_per_thread(op, regions.detached(source, dst), dst, axis, clear=clear, absolute=absolute)
    else:
        builder.block_wide(what)
        if not regions.is_empty(dst):
            builder.emit(ir.Reduce, op, source, dst, axis, clear, absolute)


def _scan(what: str, op: str, src: regions.Operand, dst: regions.Operand, dim: object, reverse: bool) -> None:
    builder = current()
    source, dest = regions.boxes(src, dst)
    along = source.axes[axis_number(dim, source.ndim, regions.described(source))].span.axis
    a, b = regions.paired(source, dest, exact=True)
    axis = _position(a, along)
    if axis is None:  # it has one element
        emit_copy(what, a, b)
    elif regions.is_local(a, b):
        _fold_per_thread(op, regions.detached(a, b), b, axis, reverse=reverse)
    else:
        builder.block_wide(what)
        if not regions.is_empty(b):
            builder.emit(ir.Scan, op, a, b, axis, reverse)


def _fold_per_thread(
    op: str,
    src: ir.Region,
    dst: ir.Region,
    axis: int,
    clear: bool = True,
    absolute: bool = False,
    reverse: bool = False,
) -> None:
    """Serial loops for a local operand: a scan if `dst` has the folded axis, else a reduction."""
    loc, dtype = current().loc, dtypes.accumulator(src.buffer.dtype, dst.buffer.dtype)
    total = ir.Region.whole(ir.on_chip("total", dtype, (), "local"))
    length, is_scan = src.shape[axis], len(dst.spans) == len(src.spans)

    def fold(value: ir.Expr) -> ir.Stmt:
        return regions.store(total, (), ir.op(op, regions.load(total, ()), value))

    def line(others: Point) -> ir.Body:
        (step,) = regions.counters([length])
        point = (*others[:axis], length - 1 - step if reverse else step, *others[axis:])
        element = ir.cast(regions.load(src, point), dtype)
        each = [fold(ir.op("abs", element) if absolute else element)]
        last = [] if clear else [fold(ir.cast(regions.load(dst, others), dtype))]
        (each if is_scan else last).append(regions.store(dst, point if is_scan else others, regions.load(total, ())))
        start = regions.store(total, (), ir.const(IDENTITIES[op](dtype), dtype))
        return ir.Allocate(total.buffer, loc=loc), start, *nest([step], [length], tuple(each), loc), *last

    regions.per_thread(src.shape[:axis] + src.shape[axis + 1 :], line)


def _reduction(
    name: str,
    op: str,
    buffer: object,
    out: object,
    dim: int,
    clear: bool,
    nan_propagate: bool,
    annotations: Annotations,
) -> None:
    hints(annotations)
    src = regions.tile(buffer, f"the source of T.{name}")
    dst = regions.tile_operand(out, f"the result of T.{name}")
    _reduce(f"T.{name}", _operator(op, nan_propagate), src, dst, dim, flag(clear, "clear"), "_abs" in name)


def _quantified(what: str, op: str, buffer: object) -> Any:
    region = regions.tile(buffer, f"the operand of {what}").region
    builder = current()
    empty: ir.Expr = ir.TRUE if op == "and" else ir.FALSE

    def is_set(point: Point) -> ir.Expr:
        return ir.cast(regions.load(region, point), dtypes.bool_)

    counts = [ir.static(extent) for extent in region.shape]
    if None not in counts and math.prod(counts) <= _MOST_TERMS:  # type: ignore[arg-type]
        points = itertools.product(*(map(ir.const, range(count or 0)) for count in counts))
        result = Value(reduce(partial(ir.op, op), map(is_set, points), empty), builder.block)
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


def _prefix(
    name: str, op: str, src: object, dst: object, dim: int, reverse: bool, nan_propagate: bool, annotations: Annotations
) -> None:
    hints(annotations)
    source = regions.tile_operand(src, f"the source of T.{name}")
    dest = source if dst is None else regions.tile_operand(dst, f"the destination of T.{name}")
    _scan(f"T.{name}", _operator(op, nan_propagate), source, dest, dim, flag(reverse, "reverse"))


# Each is written out, so that editors can read its signature and its text.
# fmt: off
def reduce_sum(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
               nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the sum along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once.
    """
    _reduction("reduce_sum", "add", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_max(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
               nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the maximum along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once. NaN is skipped unless `nan_propagate`.
    """
    _reduction("reduce_max", "max", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_min(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
               nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the minimum along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once. NaN is skipped unless `nan_propagate`.
    """
    _reduction("reduce_min", "min", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_abssum(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
                  nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the sum of the absolute values along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once.
    """
    _reduction("reduce_abssum", "add", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_absmax(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
                  nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the greatest absolute value along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once. NaN is skipped unless `nan_propagate`.
    """
    _reduction("reduce_absmax", "max", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_bitand(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
                  nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the bitwise and along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once.
    """
    _reduction("reduce_bitand", "bitand", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_bitor(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
                 nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the bitwise or along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once.
    """
    _reduction("reduce_bitor", "bitor", buffer, out, dim, clear, nan_propagate, annotations)


def reduce_bitxor(buffer: object, out: object, dim: int = -1, clear: bool = True, *,
                  nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """Put the bitwise xor along `dim` in `out`, which drops that axis or keeps it with extent 1.

    Without `clear`, the old value of `out` is folded in once.
    """
    _reduction("reduce_bitxor", "bitxor", buffer, out, dim, clear, nan_propagate, annotations)


def cumsum(src: object, dst: object = None, dim: int = 0, reverse: bool = False, *,
           nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """The inclusive running sum along `dim`, from the far end if `reverse`; in place without `dst`."""
    _prefix("cumsum", "add", src, dst, dim, reverse, nan_propagate, annotations)


def cummax(src: object, dst: object = None, dim: int = 0, reverse: bool = False, *,
           nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """The inclusive running maximum along `dim`, from the far end if `reverse`; in place without `dst`.

    NaN is skipped unless `nan_propagate`.
    """
    _prefix("cummax", "max", src, dst, dim, reverse, nan_propagate, annotations)


def cummin(src: object, dst: object = None, dim: int = 0, reverse: bool = False, *,
           nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """The inclusive running minimum along `dim`, from the far end if `reverse`; in place without `dst`.

    NaN is skipped unless `nan_propagate`.
    """
    _prefix("cummin", "min", src, dst, dim, reverse, nan_propagate, annotations)


def cumprod(src: object, dst: object = None, dim: int = 0, reverse: bool = False, *,
            nan_propagate: bool = False, annotations: Annotations = None) -> None:
    """The inclusive running product along `dim`, from the far end if `reverse`; in place without `dst`."""
    _prefix("cumprod", "mul", src, dst, dim, reverse, nan_propagate, annotations)
# fmt: on
