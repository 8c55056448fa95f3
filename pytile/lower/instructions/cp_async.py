"""Recognise loops that copy from global to shared memory, and start them with cp.async.

    for i in Parallel(n):                     for i in Parallel(n), asynchronous:
        if i < limit: s[i] = x[i]      ->         s[i] = x[i] if i < limit else 0
        else: s[i] = 0                        commit; wait

The copy then needs no registers, so all of a tile's loads are in flight at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.ir import Access, Body, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.lower import build
from pytile.lower.analysis.coalesce import prefer, widest
from pytile.lower.analysis.uniformity import is_personal
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

MIN_ASYNC_BYTES = 4


class TileLoad(NamedTuple):
    """A loop whose whole body is `store`, which copies `source` or else writes zero."""

    loop: ir.Parallel
    store: ir.Store
    source: ir.Load


def copied_element(value: Expr) -> tuple[ir.Load, Expr] | None:
    """(load, guard), if a value is that load where the guard holds and zero elsewhere."""
    if isinstance(value, ir.Load):
        return value, ir.TRUE
    if not isinstance(value, ir.Op):
        return None
    inner = value.args[0]
    if value.name == "cast" and isinstance(inner, ir.Op) and inner.name == "select":
        return copied_element(ir.op("select", inner.args[0], *(ir.cast(arm, value.dtype) for arm in inner.args[1:])))
    if value.name == "cast" and isinstance(inner, ir.Op) and inner.name == "cast":
        lossless = inner.dtype.bits > value.dtype.bits and (
            inner.dtype.kind == value.dtype.kind or (inner.dtype.is_float and not inner.dtype.is_narrow_float)
        )
        return copied_element(inner.args[0]) if lossless and inner.args[0].dtype is value.dtype else None
    if value.name == "select":
        for test, kept, other in ((inner, *value.args[1:]), (negate(inner), *value.args[:0:-1])):
            if other == ir.const(0, value.dtype) and (found := copied_element(kept)):
                return found[0], ir.all_of(test, found[1])
    return None


def is_load_like(stmt: Stmt) -> bool:
    """Whether a statement is a parallel loop that reads global memory and writes only shared memory."""
    if not isinstance(stmt, ir.Parallel):
        return False
    accesses = visit.accesses(stmt.body)
    written = {access.buffer.scope for access in accesses if access.writes}
    return written == {"shared"} and any(access.buffer.scope == "global" for access in accesses)


def as_tile_load(loop: ir.Parallel, ctx: Context) -> TileLoad | str:
    """The loop as an asynchronous copy, or the reason why it cannot be one."""
    store, means = build.as_one_store(loop.body), "cp.async" if ctx.target.has_cp_async else "a prefetch"
    if store is None:
        return "it does not write exactly one element on every path; write zero where the guard fails"
    found = copied_element(store.value)
    if found is None or found[0].buffer.scope != "global":
        return f"{means} can only copy an element unchanged or write zero"
    source, guard = found
    read = visit.loaded(*source.indices, *store.indices, guard)
    tiles = {buffer for buffer in read if buffer.scope in ("shared", "fragment")}
    may_gather = loop.unawaited and all(tile.scope == "shared" and tile is not store.buffer for tile in tiles)
    if is_personal(loop, ctx) or (tiles and not may_gather):
        return "its guard or indices depend on a tile or on per-thread state"
    # cp.async takes an address whatever its guard, which may be all that keeps an index's own load from a bad place.
    if tiles or any(buffer.is_indirect for buffer in visit.loaded(*source.indices)):
        source = replace(source, indices=tuple(_read_under(guard, index) for index in source.indices))
        store = replace(store, value=ir.op("select", guard, source, ir.const(0, source.dtype)))
    loop = replace(loop, body=(store,), asynchronous=True)
    wish = prefer(loop, ctx)
    sides = Access(source.buffer, source.indices, True, False), Access(store.buffer, store.indices, False, True)
    width = min(wish.width, *(widest(side, loop.vars[wish.axis], ctx) for side in sides)) if loop.vars else 0
    if width * store.buffer.dtype.bytes < MIN_ASYNC_BYTES:
        return f"{means} needs runs of {MIN_ASYNC_BYTES} bytes that are contiguous and aligned on both sides"
    return TileLoad(loop, store, source)


def _read_under(guard: Expr, index: Expr) -> Expr:
    return visit.map_elements(index, lambda load: ir.op("select", guard, load, ir.const(0, load.dtype)))


@lowering_pass(requires="speculation", analyses="uniformity", provides="split_loads", on=ir.For, per_role=True)
def split_loads(body: Body, ctx: Context) -> Body:
    """In a T.Pipelined loop, give each tile of a parallel loop that only copies a loop of its own."""

    def split(stmt: Stmt) -> list[Stmt] | None:
        if not isinstance(stmt, ir.Parallel):
            return None
        accesses = visit.accesses(stmt.body)
        tiles = dict.fromkeys(access.buffer for access in accesses if access.writes)
        independent = all(access.buffer.scope == ("shared" if access.writes else "global") for access in accesses)
        if len(tiles) < 2 or not independent or not all(type(s) in (ir.If, ir.Store) for s in visit.walk(stmt.body)):
            return [stmt]
        parts = [_part_for(tile, stmt, ctx) for tile in tiles]
        return [*parts] if all(isinstance(as_tile_load(part, ctx), TileLoad) for part in parts) else [stmt]

    def in_pipelines(stmt: Stmt) -> Body | None:
        return visit.rewrite([stmt], split) if isinstance(stmt, ir.For) and stmt.stages > 1 else None

    return visit.rewrite(body, in_pipelines)


def _part_for(tile: ir.Buffer, loop: ir.Parallel, ctx: Context) -> ir.Parallel:
    """The loop with only its stores to one tile, over new variables."""
    kept = visit.rewrite(loop.body, lambda s: () if isinstance(s, ir.Store) and s.buffer is not tile else None)
    names = {var: replace(var) for var in loop.vars}
    part = replace(loop, vars=tuple(names.values()), body=visit.substitute_in(kept, names))
    ctx.facts.declare_defined(part)
    return part


def commit() -> Stmt:
    return ir.Call("cp_async_commit")


@lowering_pass(
    requires="tma_copies", analyses="uniformity", provides="async_copies", switches="async_copy", per_role=True
)
def select_cp_async(body: Body, ctx: Context) -> Body:
    """Make asynchronous the copies that no pipeline took. Neighbours share one wait, which other loads may precede."""

    def block(stmts: Body) -> Iterator[Stmt]:
        in_flight: list[TileLoad] = []
        for stmt in (*stmts, None):
            wanted = isinstance(stmt, ir.Parallel) and not stmt.asynchronous and is_load_like(stmt)
            load = as_tile_load(stmt, ctx) if wanted and isinstance(stmt, ir.Parallel) else None
            busy = tuple(other.store.buffer for other in in_flight)
            if isinstance(load, TileLoad):
                joins = load.store.buffer not in busy
            else:
                joins = bool(in_flight) and stmt is not None and _can_overlap(stmt, busy)
            if in_flight and not joins:
                yield commit()
                yield ir.CpAsyncWait(0, busy, loc=in_flight[-1].loop.loc)
                in_flight = []
            if isinstance(load, TileLoad):
                ctx.remark("cp-async", load.loop.loc, f"loads `{load.store.buffer.name}` with cp.async")
                in_flight.append(load)
                yield load.loop
            elif isinstance(stmt, ir.Parallel) or (isinstance(stmt, ir.For) and stmt.stages > 1):
                yield stmt  # a wait inside a pipeline would drain it
            elif stmt is not None:
                yield visit.map_bodies(stmt, block)

    return tuple(block(body)) if ctx.target.has_cp_async else body


def _can_overlap(stmt: Stmt, busy: Sequence[ir.Buffer]) -> bool:
    """Whether a statement may run while those tiles are in flight: it only computes, loads, and writes on the chip."""
    kinds = ir.Let, ir.Allocate, ir.Store, ir.If
    is_loop = isinstance(stmt, ir.Parallel) and not stmt.asynchronous and not stmt.reductions
    if not all(isinstance(each, kinds) for each in visit.walk(visit.bodies(stmt)[0] if is_loop else (stmt,))):
        return False
    accesses = visit.accesses((stmt,))
    return not any(each.buffer in busy or (each.writes and each.buffer.scope == "global") for each in accesses)
