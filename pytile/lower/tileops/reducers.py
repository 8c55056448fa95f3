"""Let each thread reduce its updates of a reducer in its own registers, and combine them as late as can be.

    for k in range(n):                          for k in range(n):
        for i, j in Parallel(m, 64):    ->          for i, j in Parallel(m, 64), reducing into part:
            atomic add r[i], x[i, j]                    part[i] = part[i] + x[i, j]
                                                for i in Parallel(m): r[i] = r[i] + part[i]

An update that does not fit stays an atomic. `repair` then makes it in registers, if each element is updated by its own
thread alone, and else in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.coalesce import floor_power_of_two
from pytile.lower.analysis.shapes import MAX_BOUND, loop_shape
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.tileops.tiles import in_stretches
from pytile.target import WARP


class _Part(NamedTuple):
    """The partial results of one loop's updates at `update.indices`, which the loop's variables `kept` move."""

    buffer: Buffer
    update: ir.Atomic
    kept: tuple[Var, ...]


def _updates(body: Iterable[Stmt]) -> list[ir.Atomic]:
    return [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Atomic) and stmt.buffer.scope == "fragment"]


@lowering_pass(requires="speculation", analyses="uniformity", provides="reducers", on=ir.Atomic, per_role=True)
def privatize_reducers(body: Body, ctx: Context) -> Body:
    def block(stmts: Body, around: Stmt | None, deferred: list[_Part]) -> Iterator[Stmt]:
        """The parts that can wait until `around` has ended go to `deferred`."""
        for stmt in stmts:
            parts: list[_Part] = []
            new = _reducing(stmt, parts, ctx) if isinstance(stmt, ir.Parallel) else inside(stmt, parts)
            due = [part for part in parts if around is None or not _can_wait(part, around)]
            deferred += [part for part in parts if part not in due]
            yield from (ir.Allocate(part.buffer, loc=part.update.loc) for part in due)
            yield new
            yield from (_combination(part, ctx) for part in due)

    def inside(stmt: Stmt, parts: list[_Part]) -> Stmt:
        return visit.map_bodies(stmt, block, stmt, parts)

    return tuple(block(body, None, []))


def _can_wait(part: _Part, stmt: Stmt) -> bool:
    """Whether a statement does nothing with a reducer but update it, and control then always reaches its end."""
    reducer = part.update.buffer
    defined = visit.definitions([stmt]).difference(part.kept)
    return not (
        visit.jumps_out([stmt])
        or visit.variables(*part.update.indices) & defined
        or any(access.buffer is reducer and not access.atomic for access in visit.accesses([stmt]))
        or any(isinstance(inner, ir.Allocate) and inner.buffer is reducer for inner in visit.walk([stmt]))
    )


def _reducing(loop: ir.Parallel, parts: list[_Part], ctx: Context) -> ir.Parallel:
    found: dict[tuple[Buffer, tuple[Expr, ...]], _Part] = {}
    shape = dict(zip(loop.vars, loop_shape(loop, ctx), strict=True))

    def privatize(stmt: Stmt) -> Body | None:
        if stmt not in _updates([stmt]) or not isinstance(stmt, ir.Atomic) or stmt.value is None:
            return None
        kept = tuple(var for var in loop.vars if var in visit.variables(*stmt.indices))
        part = _Part(
            ir.on_chip(f"{stmt.buffer.name}_part", stmt.buffer.dtype, [shape[v] for v in kept], "fragment"), stmt, kept
        )
        if not _can_privatize(part, loop, ctx):
            return None
        held = found.setdefault((stmt.buffer, stmt.indices), part).buffer
        return (ir.Store(held, kept, ir.op(stmt.kind, ir.Load(held, kept), stmt.value), loc=stmt.loc),)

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


def _can_privatize(part: _Part, loop: ir.Parallel, ctx: Context) -> bool:
    """Each index must be a multiple of one variable of the loop, which does not run far past the reducer's end."""
    indices = part.update.indices
    if loop.layout or is_personal(loop, ctx) or not visit.is_pure(*indices) or not _can_wait(part, loop):
        return False
    forms = [ctx.facts.linear(index) for index in indices if len(visit.variables(index) & {*part.kept}) == 1]
    is_linear = all(any(step_along(form, var) for form in forms) for var in part.kept)
    return is_linear and part.buffer.size <= max(part.update.buffer.size, ctx.threads)


def _combination(part: _Part, ctx: Context) -> Stmt:
    reducer, loc = part.update.buffer, part.update.loc

    def combine(point: tuple[Expr, ...]) -> Body:
        values = {var: ir.cast(coordinate, var.dtype) for var, coordinate in zip(part.kept, point, strict=True)}
        at = tuple(ctx.facts.simplify(visit.substitute(index, values)) for index in part.update.indices)
        total = ir.op(part.update.kind, ir.Load(reducer, at), ir.Load(part.buffer, point))
        # The loop may have updated only some of the points.
        inside = [test for i, n in zip(at, reducer.shape, strict=True) for test in (ir.less(-1, i), ir.less(i, n))]
        return build.when(ctx.facts.simplify(ir.all_of(*inside)), [ir.Store(reducer, at, total, loc=loc)])

    return build.parallel(ctx, part.buffer.shape, combine, loc)
