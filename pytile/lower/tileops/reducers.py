"""Let each thread reduce its updates of a reducer in its own registers, and combine them as late as can be.

    for k in range(n):                          for k in range(n):
        for i, j in Parallel(m, 64):    ->          for i, j in Parallel(m, 64), reducing into part:
            atomic add r[i], x[i, j]                    part[i] = part[i] + x[i, j]
                                                for i in Parallel(m): r[i] = r[i] + part[i]

An index that is computed, or that a short serial loop moves, gives the part an axis of bins, which each thread holds
whole:

    atomic add r[j // 16], x[i, j]      ->      for bin in unrolled(3):
                                                    part[bin] = part[bin] + x[i, j] if j // 16 == bin else part[bin]

An update that does not fit stays an atomic. `repair` then makes it in registers, if each element is updated by its own
thread alone, and else in shared memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from pytile import ir
from pytile.core import dtypes, layout
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import points, visit
from pytile.lower import build
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.coalesce import floor_power_of_two
from pytile.lower.analysis.shapes import MAX_BOUND, loop_shape
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.tileops.tiles import in_stretches
from pytile.target import WARP

# Each bin costs every update a predicated instruction. Integers have quick shared atomics; other types loop on a swap.
_MOST_BINS, _MOST_INTEGER_BINS = 32, 8
_MOST_REGISTERS = 64  # of a part that has bins
_MOST_TRIPS = 16  # of the serial loops that are unrolled to name a bin


class _Part(NamedTuple):
    """The partial results of one loop's updates at `update.indices`.

    Its first axes are the loop's variables `kept`. The rest are `bins`: the values that some of the indices can take.
    Those follow from the variables of loops that get `unrolled`, or else are compared with every bin.
    """

    buffer: Buffer
    update: ir.Atomic
    kept: tuple[Var, ...]
    bins: dict[int, range]
    unrolled: frozenset[Var]

    @property
    def other_indices(self) -> list[Expr]:
        return [index for axis, index in enumerate(self.update.indices) if axis not in self.bins]


def _updates(body: Iterable[Stmt]) -> list[ir.Atomic]:
    return [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Atomic) and stmt.buffer.scope == "fragment"]


@lowering_pass(
    requires="speculation", analyses="uniformity", provides="reducers", on=(ir.Atomic, ir.Reduce), per_role=True
)
def privatize_reducers(body: Body, ctx: Context) -> Body:
    unrolled: set[Var] = set()

    def block(stmts: Body, around: tuple[Stmt, ...], deferred: list[_Part]) -> Iterator[Stmt]:
        """The parts that can wait until the innermost statement `around` has ended go to `deferred`."""
        for stmt in stmts:
            parts: list[_Part] = []
            if isinstance(stmt, ir.Parallel):
                new: Stmt = _reducing(stmt, around, parts, ctx)
            else:
                new = visit.map_bodies(stmt, block, (stmt, *around), parts)
            unrolled.update(*(part.unrolled for part in parts))
            due = [part for part in parts if not (around and _can_wait(part, around[0]))]
            deferred += [part for part in parts if part not in due]
            yield from (ir.Allocate(part.buffer, loc=part.update.loc) for part in due)
            yield new
            yield from (_combination(part, ctx) for part in due)

    def unroll(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, ir.For) or stmt.var not in unrolled:
            return None
        return (replace(stmt, kind="unrolled", body=visit.rewrite(stmt.body, unroll)),)

    body = visit.rewrite(body, lambda stmt: _as_updates(stmt, ctx))
    if not _updates(body):
        return body
    body = tuple(block(body, (), []))
    return visit.rewrite(body, unroll) if unrolled else body


def _as_updates(loop: Stmt, ctx: Context) -> Body | None:
    """A fragment that a serial loop only accumulates reductions in is a reducer too."""
    if not isinstance(loop, ir.For):
        return None
    inner = visit.rewrite(loop.body, lambda stmt: _as_updates(stmt, ctx))

    def convert(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, ir.Reduce) or stmt.clear or stmt.op not in ("add", "max", "min"):
            return stmt
        src, dst, total = stmt.src, stmt.dst, stmt.dst.buffer
        is_plain = total.scope == "fragment" and dst == ir.Region.whole(total) and src.buffer.scope != "global"
        is_plain &= None not in map(ir.static, src.shape) and not total.layout
        is_exact = total.dtype is dtypes.accumulator(src.buffer.dtype, total.dtype) and total.dtype.bits >= 32
        others = visit.accesses(other for other in inner if other is not stmt)
        if not is_plain or not is_exact or total is src.buffer or any(access.buffer is total for access in others):
            return stmt

        def update(point: tuple[Expr, ...]) -> Body:
            value = ir.cast(ir.Load(src.buffer, src.at(point)), total.dtype)
            at = point[: stmt.axis] + point[stmt.axis + 1 :]
            kind = cast(ir.AtomicKind, stmt.op)
            return (ir.Atomic(kind, total, at, ir.op("abs", value) if stmt.absolute else value, loc=stmt.loc),)

        return build.parallel(ctx, src.shape, update, stmt.loc)

    body = tuple(map(convert, inner))
    return (loop if body == loop.body else replace(loop, body=body),)


def _can_wait(part: _Part, stmt: Stmt) -> bool:
    defined = visit.definitions([stmt]).difference(part.kept)
    return visit.variables(*part.other_indices).isdisjoint(defined) and _only_updates(stmt, part.update.buffer)


def _only_updates(stmt: Stmt, reducer: Buffer) -> bool:
    """Whether a statement does nothing with a reducer but update it in one way, and always reaches its end."""
    return not (
        visit.jumps_out([stmt])
        or len({update.kind for update in _updates([stmt]) if update.buffer is reducer}) > 1
        or any(access.buffer is reducer and not access.atomic for access in visit.accesses([stmt]))
        or any(isinstance(inner, ir.Allocate) and inner.buffer is reducer for inner in visit.walk([stmt]))
    )


def _reducing(loop: ir.Parallel, around: tuple[Stmt, ...], parts: list[_Part], ctx: Context) -> ir.Parallel:
    if not _updates(loop.body) or loop.layout or is_personal(loop, ctx):
        return loop
    found: dict[tuple[Buffer, tuple[Expr, ...]], _Part] = {}
    shape = dict(zip(loop.vars, loop_shape(loop, ctx), strict=True))

    def privatize(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, ir.Atomic) or stmt.buffer.scope != "fragment" or not _only_updates(loop, stmt.buffer):
            return None
        serial = _short_loops(loop, around, stmt.buffer)
        inner = {var: trips for var, trips in serial.items() if var in visit.definitions(loop.body)}
        if not (part := _part(stmt, loop, shape, serial, ctx) or _part(stmt, loop, shape, inner, ctx)):
            return None
        return _private_update(stmt, found.setdefault((stmt.buffer, stmt.indices), part), ctx)

    body = visit.rewrite(loop.body, privatize)
    if not found:
        return loop
    parts += found.values()
    # The accesses that bound an extent would no longer show it from inside a stretch.
    extents = [
        ctx.facts.simplify(ir.index_op("min", extent, shape[var])) for var, extent in zip(loop.vars, loop.extents)
    ]
    reductions = tuple((part.buffer, part.update.kind) for part in parts)
    loop = replace(loop, extents=tuple(extents), body=body, reductions=reductions)
    for axis, var in enumerate(loop.vars):
        if shape[var] > MAX_BOUND:
            # Each slot gets a serial loop of its own, so the other axes must take their share of the threads.
            others = math.prod(extent for other, extent in shape.items() if other is not var)
            loop = in_stretches(loop, axis, 4 * max(WARP, floor_power_of_two(ctx.threads // others)), ctx)
    return loop


def _short_loops(loop: ir.Parallel, around: tuple[Stmt, ...], reducer: Buffer) -> dict[Var, int]:
    """The trips of the serial loops that could be unrolled: in a loop, or around it while the reducer is not read."""
    outer = itertools.takewhile(lambda stmt: _only_updates(stmt, reducer), around)
    return {
        each.var: len(trips)
        for each in (*outer, *visit.walk(loop.body))
        if isinstance(each, ir.For) and each.kind in ("serial", "unrolled") and each.stages < 2
        if (trips := points.constant_range(each)) and len(trips) <= _MOST_TRIPS
        if each.kind == "unrolled" or not visit.contains(each.body, ir.Gemm)
    }


def _part(
    update: ir.Atomic, loop: ir.Parallel, shape: dict[Var, int], serial: dict[Var, int], ctx: Context
) -> _Part | None:
    """An index has bins, unless it stays the same or is a multiple of one variable of the loop."""
    reducer, inner = update.buffer, visit.definitions(loop.body)
    bins: dict[int, range] = {}
    moved: set[Var] = set()
    for axis, (index, extent) in enumerate(zip(update.indices, reducer.extents, strict=True)):
        own = index.variables & shape.keys()
        is_linear = len(own) < 2 and all(step_along(ctx.facts.linear(index), var) for var in own)
        is_serial = not own and bool(index.variables) and points.follows_from(serial, index)
        if is_linear and not is_serial and visit.is_pure(index) and index.variables.isdisjoint(inner):
            moved |= own
        else:
            low, high = ctx.facts.bounds(index)
            bins[axis] = range(max(low, 0), min(high + 1, extent))
    kept, count = tuple(var for var in loop.vars if var in moved), math.prod(map(len, bins.values()))
    size, picks = math.prod(shape[var] for var in kept), [update.indices[axis] for axis in bins]
    names = visit.variables(*picks)
    is_named = points.follows_from(serial, *picks) and math.prod(serial[var] for var in names) <= _MOST_TRIPS
    is_named &= all(len(bins[axis]) == high - low + 1 for axis, (low, high) in zip(bins, map(ctx.facts.bounds, picks)))
    if size > max(reducer.size, ctx.threads) or not count:  # the loop runs far past the reducer's end
        return None
    if bins:
        most = _MOST_INTEGER_BINS if reducer.dtype.is_integer and reducer.dtype.bits == 32 else _MOST_BINS
        is_shared = size < math.prod(shape.values())  # by several points of the loop
        registers = count * min(size, -(-math.prod(shape.values()) // ctx.threads))
        if not is_shared or registers > _MOST_REGISTERS or (not is_named and count > most):
            return None
    extents = [*(shape[var] for var in kept), *map(len, bins.values())]
    buffer = ir.on_chip(f"{reducer.name}_part", reducer.dtype, extents, "fragment")
    return _Part(buffer, update, kept, bins, frozenset(names if is_named else ()))


def _private_update(update: ir.Atomic, part: _Part, ctx: Context) -> Body:
    assert update.value is not None
    picks = [ir.cast(update.indices[axis] - values.start, dtypes.int32) for axis, values in part.bins.items()]

    def store(bins: Sequence[Expr], value: Expr, condition: Expr) -> Stmt:
        old = ir.Load(part.buffer, (*part.kept, *bins))
        new = ir.op("select", condition, ir.op(update.kind, old, value), old)
        return ir.Store(part.buffer, old.indices, new, loc=update.loc)

    if part.unrolled or not picks:
        return (store([*map(ctx.facts.simplify, picks)], update.value, ir.TRUE),)
    extents = part.buffer.extents[len(part.kept) :]
    number, value = Var("chosen"), Var("update", update.value.dtype)

    def each(bin: Expr) -> Body:
        digits = layout.split(bin, extents[::-1])[::-1]
        return (store([*map(ctx.facts.simplify, digits)], value, ir.equal(number, bin)),)

    return (
        ir.Let(number, ctx.facts.simplify(ir.as_index(layout.joined(picks, extents))), loc=update.loc),
        ir.Let(value, update.value, loc=update.loc),
        *build.repeat(ctx, "bin", math.prod(extents), each),
    )


def _combination(part: _Part, ctx: Context) -> Stmt:
    reducer, loc = part.update.buffer, part.update.loc

    def combine(point: tuple[Expr, ...]) -> Body:
        values = {var: ir.cast(coordinate, var.dtype) for var, coordinate in zip(part.kept, point)}
        bins = {axis: bin + part.bins[axis].start for axis, bin in zip(part.bins, point[len(part.kept) :], strict=True)}
        indices = (bins.get(axis) or visit.substitute(index, values) for axis, index in enumerate(part.update.indices))
        at = tuple(map(ctx.facts.simplify, indices))
        total = ir.op(part.update.kind, ir.Load(reducer, at), ir.Load(part.buffer, point))
        # The loop may have updated only some of the points.
        inside = [test for i, n in zip(at, reducer.shape, strict=True) for test in (ir.less(-1, i), ir.less(i, n))]
        return build.when(ctx.facts.simplify(ir.all_of(*inside)), [ir.Store(reducer, at, total, loc=loc)])

    return build.parallel(ctx, part.buffer.shape, combine, loc)
