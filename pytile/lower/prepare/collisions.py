"""Refuse a parallel loop in which two iterations are certain to meet at an element that one of them writes.

    for i in Parallel(8): y[i // 4] += x[i]                (i = 0 and i = 1 both update y[0])

The first few thousand points are tried, with 0 for all that is not known. Two that meet there are a proof only if
their indices are also equal as expressions. What has no proof is left to the interpreter. Blocks that add to one
element are refused too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.errors import CompileError, Loc
from pytile.ir import Body, Buffer, Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index, negate
from pytile.lower.analysis.address import in_bounds, index_values
from pytile.lower.analysis.uniformity import differ, is_personal
from pytile.lower.context import Context

_MAX_POINTS = 4096
_MAX_USES, _MAX_PAIRS = 32, 256  # of one buffer and of one loop, so that compiling stays quick
_MAX_NODES = 64  # a larger value stays behind its name
_TRIES = 4  # pairs of points, for each pair of accesses

Point = dict[Var, Expr]


class _Use(NamedTuple):
    """An access that an iteration makes if `guard` holds. A read has no `value`."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr | None
    guard: Expr
    loc: Loc | None
    stored: frozenset[visit.Element]  # by its own iteration, before it


def check_collisions(loop: ir.Parallel, ctx: Context) -> None:
    if loop.layout:  # the program has said which points share a thread, and those have an order
        return
    _check_ignored_variables(loop, ctx)
    written = {buffer for buffer in visit.written(loop.body) if buffer.scope != "local"}
    by_buffer: dict[Buffer, list[_Use]] = {}
    for use in _uses(loop.body, ir.TRUE, {}, written, frozenset()):
        by_buffer.setdefault(use.buffer, []).append(use)
    pairs = (
        (store, other)
        for uses in by_buffer.values()
        for store in uses
        if store.value is not None
        for other in uses[:_MAX_USES]
        if other.indices != store.indices or not _is_one_to_one(store.indices, loop, ctx)
        if other.value is not None or (other.buffer, other.indices) not in other.stored  # the stores then decide
    )
    if suspects := list(itertools.islice(pairs, _MAX_PAIRS)):
        inner = visit.definitions(loop.body)  # which may have another value in each iteration, whatever their spelling
        for store, other in () if is_personal(loop, ctx) else suspects:  # the points that share a thread have an order
            if inner.isdisjoint(visit.variables(*store.indices, *other.indices)):
                _check_pair(store, other, loop, ctx)


def check_blocks(body: Body, ctx: Context) -> None:
    """Refuse a sum in global memory that several blocks are certain to add to, with nothing to order them."""
    axes = zip(ctx.kernel.blocks, ctx.kernel.grid, strict=True)
    moving = {block for block, extent in axes if ctx.facts.bounds(extent)[0] > 1}
    for store, known, used in _certain_stores(body, ctx.outer, set()) if moving else ():
        is_sum = isinstance(store.value, ir.Op) and store.value.name in ("add", "sub")
        if is_sum and ir.Load(store.buffer, store.indices) in visit.children(store.value):
            used = used | visit.variables(*store.indices)
            orders = visit.contains(ctx.kernel.body, (ir.Atomic, ir.Extern, ir.Loop)) or ctx.kernel.cluster > 1
            if used <= known and moving - used and visit.is_pure(*store.indices) and not orders:
                raise CompileError(
                    f"every value of `{min(block.name for block in moving - used)}` adds to the same element of "
                    f"`{store.buffer.name}`, and blocks have no order; use T.atomic_add",
                    store.loc,
                )


def _certain_stores(
    body: Body, known: frozenset[Var], used: set[Var]
) -> Iterator[tuple[ir.Store, frozenset[Var], set[Var]]]:
    """The unconditional stores to tensors, with the loop variables in scope and the variables in the loops' bounds."""
    for stmt in itertools.takewhile(lambda stmt: not visit.jumps_out([stmt]), body):
        if isinstance(stmt, ir.Store) and stmt.buffer.scope == "global":
            yield stmt, known, used
        elif isinstance(stmt, (ir.For, ir.Parallel)) and visit.is_pure(*(bounds := visit.operands(stmt))):
            yield from _certain_stores(stmt.body, known.union(visit.defined(stmt)), used | visit.variables(*bounds))


def _check_ignored_variables(loop: ir.Parallel, ctx: Context) -> None:
    """The plainest case, which needs no known extents."""
    moving = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if ctx.facts.bounds(extent)[1] > 1}
    inner = visit.definitions(loop.body)
    for store in loop.body:
        if not isinstance(store, ir.Store) or store.buffer.scope == "local" or not visit.is_pure(*store.indices):
            continue
        addressed = visit.variables(*store.indices)
        if addressed & inner or differ(ctx, addressed - {*loop.vars}):
            continue
        ignored = moving - addressed
        updates = ir.Load(store.buffer, store.indices) in visit.nodes(store.value)
        if culprits := ignored if updates else ignored & visit.variables(store.value):
            name = min(var.name for var in culprits)
            raise CompileError(
                f"every value of `{name}` writes the same element of `{store.buffer.name}`, and the iterations of "
                f"T.Parallel have no order; use a reduction, T.atomic_add, or a serial loop over `{name}`",
                store.loc,
            )


def _uses(
    body: Body, guard: Expr, values: dict[Var, Expr], buffers: set[Buffer], stored: frozenset[visit.Element]
) -> Iterator[_Use]:
    """The accesses to `buffers` whose place and guard follow from the point. An inner loop gives its first trip."""
    for stmt in body:
        stmt = visit.map_operands(stmt, partial(visit.substitute, values=values))
        for _, (buffer, indices, _, writes, atomic) in visit.certain_accesses((stmt,)):
            if buffer in buffers and indices is not None and not atomic and visit.is_pure(*indices):
                value = stmt.value if writes and isinstance(stmt, ir.Store) else None
                yield _Use(buffer, indices, value, guard, stmt.loc, stored)
        if isinstance(stmt, ir.Store):
            stored |= {(stmt.buffer, stmt.indices)}
        elif isinstance(stmt, ir.Let) and is_index(stmt.var.dtype) and len(visit.nodes(stmt.value)) <= _MAX_NODES:
            values = values | {stmt.var: stmt.value} if visit.is_pure(stmt.value) else values
        elif isinstance(stmt, ir.If) and visit.is_pure(stmt.condition):
            yield from _uses(stmt.then, ir.all_of(guard, stmt.condition), values, buffers, stored)
            yield from _uses(stmt.otherwise, ir.all_of(guard, negate(stmt.condition)), values, buffers, stored)
        elif isinstance(stmt, ir.For) and (ir.static(stmt.step) or 0) > 0:
            runs = ir.all_of(guard, ir.less(stmt.start, stmt.stop))
            yield from _uses(stmt.body, runs, values | {stmt.var: stmt.start}, buffers, stored)
        if visit.jumps_out([stmt]):
            return


def _is_one_to_one(indices: tuple[Expr, ...], loop: ir.Parallel, ctx: Context) -> bool:
    """A quick test for the usual case: each variable of the loop has an axis to itself."""
    if indices == loop.vars:
        return True
    moving = ([atom for atom in ctx.facts.linear(i).terms if not atom.variables.isdisjoint(loop.vars)] for i in indices)
    return {atoms[0] for atoms in moving if len(atoms) == 1} >= {*loop.vars}


def _check_pair(store: _Use, other: _Use, loop: ir.Parallel, ctx: Context) -> None:
    for p, q in _candidates(store, other, loop, ctx):
        element = [_at(index, p, ctx) for index in store.indices]
        same = [ir.equal(index - _at(theirs, q, ctx), 0) for index, theirs in zip(element, other.indices, strict=True)]
        certain = ctx.facts.simplify(ir.all_of(*same, _at(store.guard, p, ctx), _at(other.guard, q, ctx))) == ir.TRUE
        if not certain or ir.FALSE in in_bounds(store.buffer, element, ctx):
            continue
        assert store.value is not None
        value = _at(store.value, p, ctx)
        if other.value is None:
            harmful = value != ir.Load(store.buffer, tuple(element))
        else:
            harmful = _surely_differ(value, _at(other.value, q, ctx), ctx)
        if harmful:
            raise CompileError(_complaint(store, other, p, q), store.loc)


def _at(expr: Expr, point: Point, ctx: Context) -> Expr:
    return ctx.facts.simplify(visit.substitute(expr, point))


def _surely_differ(a: Expr, b: Expr, ctx: Context) -> bool:
    if isinstance(a, ir.Const) and isinstance(b, ir.Const):
        return a != b
    return is_index(a.dtype) and bool(ir.static(ctx.facts.simplify(a - b)))


def _candidates(first: _Use, second: _Use, loop: ir.Parallel, ctx: Context) -> Iterator[tuple[Point, Point]]:
    """Some pairs of different points, both certain to run, at which the two accesses seem to meet."""
    shape = [min(max(ctx.facts.bounds(extent)[0], 0), _MAX_POINTS) for extent in loop.extents]
    while math.prod(shape) > _MAX_POINTS:
        shape[shape.index(max(shape))] //= 2
    if math.prod(shape) < 2:
        return
    points = dict(zip(loop.vars, np.indices(shape).reshape(len(shape), -1), strict=True))

    def elements(use: _Use) -> tuple[Any, Any]:
        """The points that make an access, and a hash of the element that each comes to."""
        key = np.zeros(math.prod(shape), np.int64)
        for index in use.indices:
            key = key * 1_000_003 + index_values(index, points)
        active = np.flatnonzero(np.broadcast_to(index_values(use.guard, points), key.shape))
        return active, key[active]

    (ps, p_keys), (qs, q_keys) = elements(first), elements(second)
    if not len(ps) or not len(qs):
        return
    order = np.argsort(q_keys, kind="stable")
    last = order[np.searchsorted(q_keys[order], p_keys, "right") - 1]
    found = np.flatnonzero((q_keys[last] == p_keys) & (qs[last] != ps))

    def point(number: int) -> Point:
        return {var: ir.const(int(axis[number]), var.dtype) for var, axis in points.items()}

    for at in found[:: max(len(found) // _TRIES, 1)]:
        yield point(ps[at]), point(qs[last[at]])


def _complaint(store: _Use, other: _Use, p: Point, q: Point) -> str:
    first, second = (", ".join(f"{var.name} = {ir.static(value)}" for var, value in each.items()) for each in (p, q))
    where = f" on line {other.loc.line}" if other.loc and store.loc and other.loc.line != store.loc.line else ""
    if other.value is not None:
        verb, cure = "writes another value to", "give each iteration its own element, or use a serial loop"
    elif other.indices == store.indices:
        verb, cure = "also updates", "use a reduction, T.alloc_reducer, T.atomic_add, or a serial loop"
    else:
        verb, cure = "reads", "write to another buffer, split the loop in two, or use a serial loop"
    return (
        f"the iteration with {first} writes an element of `{store.buffer.name}` that the one with {second} "
        f"{verb}{where}, and the iterations of T.Parallel have no order; {cure}"
    )
