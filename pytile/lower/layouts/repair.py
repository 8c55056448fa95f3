"""Reach through shared memory the elements of a fragment that a thread does not hold.

    for i in Parallel(256):                  f_shared[:] = f
        y[i] = f[(i + 1) % 256]       ->     for i in Parallel(256):
                                                 y[i] = f_shared[(i + 1) % 256]

A fragment that the statement writes is loaded back afterwards. Where shared memory is short, the fragment passes
through a small tile piece by piece, and each time the loop runs the points whose element is there.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from pytile import ir
from pytile.core.layout import Layout
from pytile.ir import Access, Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import dense_offset
from pytile.lower.analysis.uniformity import diverges, is_personal, varies
from pytile.lower.context import Context
from pytile.lower.layouts.ownership import fragment_uses, is_held, link, unrollable
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="layouts", analyses="uniformity", provides="own_elements staging_tiles", per_role=True)
def repair_conflicts(body: Body, ctx: Context) -> Body:
    staged_anywhere: set[Buffer] = set()
    picking: set[Var] = set()  # the variables that pick a register
    serial = cache(lambda: unrollable(body))

    def repair(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, (ir.Gemm, ir.ThreadCode)):
            return (stmt,)
        if visit.bodies(stmt) and not isinstance(stmt, ir.Parallel) and not diverges(stmt, ctx):
            if visit.jumps_out([stmt]) or visit.contains([stmt], ir.BLOCK_WIDE):
                return None
        accesses = [access for access in dict.fromkeys(visit.accesses([stmt])) if access.buffer.scope == "fragment"]
        if not (doubtful := {access for access in accesses if not _is_plainly_held(access, stmt, ctx)}):
            return (stmt,)
        uses = [use for use in fragment_uses(stmt, serial()) if use.access in doubtful]
        run = stmt.layout if isinstance(stmt, ir.Parallel) and isinstance(stmt.layout, Layout) else None
        can_hold = run or not visit.contains([stmt], ir.BLOCK_WIDE)
        held = {use.access for use in uses} if can_hold else set()
        held -= {
            use.access for use in uses if held and not is_held(use, ctx.layouts[use.access.buffer], stmt, run, ctx)
        }
        foreign = dict.fromkeys(access.buffer for access in accesses if access in doubtful - held)
        written = dict.fromkeys(access.buffer for access in accesses if access.writes)
        if run and run.replicas > 1 and any(a.reads and a.buffer in foreign and a.buffer in written for a in accesses):
            foreign |= written  # a replica could see another's update; with no register to write, only one runs
        staged_anywhere.update(foreign)
        picking.update(name for use in uses if use.access.buffer not in foreign for name in use.ranges)
        stmts = _staged(stmt, list(foreign), ctx)
        return visit.rewrite(stmts, _in_registers) if any(access.atomic for access in accesses) else stmts

    def finish(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.For) and stmt.var in picking and stmt.kind in ("serial", "batched"):
            return (replace(stmt, kind="unrolled", body=visit.rewrite(stmt.body, finish)),)
        # Staging moves a whole fragment, with the elements that the program has not written yet.
        is_staged = isinstance(stmt, ir.Allocate) and stmt.buffer in staged_anywhere
        return (replace(stmt, zeroed=True),) if isinstance(stmt, ir.Allocate) and is_staged else None

    repaired = visit.rewrite(body, repair)
    return visit.rewrite(repaired, finish) if staged_anywhere or picking else repaired


def _is_plainly_held(access: Access, stmt: Stmt, ctx: Context) -> bool:
    """The usual cases, which need no trial."""
    held = ctx.layouts[access.buffer]
    if access.indices is None or access.atomic:
        return False
    constant = [index for index in map(ir.static, access.indices) if index is not None]
    everywhere = held.replicas == ctx.threads and len(constant) == len(access.indices)
    if everywhere and not access.writes:
        return all(0 <= index < extent for index, extent in zip(constant, held.shape, strict=True))
    if not isinstance(stmt, ir.Parallel):
        return everywhere and isinstance(stmt, ir.Store) and not varies(ctx, stmt.value)
    if not isinstance(run := stmt.layout, Layout):
        return False
    if access.buffer in dict(stmt.reductions):
        return True
    if (access.writes and run.replicas != held.replicas) or not (direct := link(access, stmt)):
        return False
    fits = all(run.shape[a] <= held.shape[b] for a, b in direct.axes.items())
    return fits and run.project(held.shape, direct.axes) == held


def _in_registers(stmt: Stmt) -> Body | None:
    """An element that only its own thread updates needs no atomic."""
    if not isinstance(stmt, ir.Atomic) or stmt.buffer.scope != "fragment" or stmt.value is None:
        return None
    value = ir.op(stmt.kind, ir.Load(stmt.buffer, stmt.indices), stmt.value)
    return (ir.Store(stmt.buffer, stmt.indices, value, loc=stmt.loc),)


def _staged(origin: Stmt, fragments: list[Buffer], ctx: Context) -> Body:
    stmts, accesses = tuple[Stmt, ...]([origin]), visit.accesses([origin])
    large = [fragment for fragment in fragments if 0 < ctx.staging_limit < fragment.size * fragment.dtype.bytes]
    for fragment in [*large, *(fragment for fragment in fragments if fragment not in large)]:
        own = [access for access in accesses if access.buffer is fragment]
        writes = any(access.writes for access in own)
        text = f"`{fragment.name}` goes through shared memory: other threads hold what this uses"
        ctx.remark("fragment-staged", origin.loc, text, True)
        if any(access.atomic for access in own):
            ctx.remark("reducer-atomics", origin.loc, f"updates `{fragment.name}` with atomics: threads may meet", True)
        places = {access.indices for access in own}
        if fragment in large and len(places) == 1 and (at := places.pop()) and _can_run_in_parts(origin, at, ctx):
            stmts = _in_pieces(stmts, origin, fragment, at, writes, ctx)
        else:
            stmts = _at_once(stmts, origin, fragment, writes, ctx)
    return stmts


def _staging_tile(fragment: Buffer, extents: tuple[int, ...], ctx: Context) -> Buffer:
    ctx.staging_tiles.add(tile := ir.on_chip(f"{fragment.name}_shared", fragment.dtype, extents, "shared"))
    return tile


def _at_once(stmts: Body, origin: Stmt, fragment: Buffer, writes: bool, ctx: Context) -> Body:
    tile = _staging_tile(fragment, fragment.extents, ctx)
    held, there = Region.whole(fragment), Region.whole(tile)
    return (
        ir.Allocate(tile, loc=origin.loc),
        build.copy(ctx, held, there, origin.loc, ctx.layouts[fragment]),
        *visit.redirect(stmts, lambda buffer, indices: (tile if buffer is fragment else buffer, indices)),
        *([build.copy(ctx, there, held, origin.loc, ctx.layouts[fragment])] if writes else []),
    )


def _can_run_in_parts(loop: Stmt, indices: tuple[Expr, ...], ctx: Context) -> bool:
    """Whether a loop's points may run in any order, and each knows its element from the start."""
    if not isinstance(loop, ir.Parallel) or is_personal(loop, ctx) or loop.asynchronous:
        return False
    return visit.is_pure(*indices) and visit.variables(*indices).isdisjoint(visit.definitions(loop.body))


def _in_pieces(stmts: Body, origin: Stmt, fragment: Buffer, at: tuple[Expr, ...], writes: bool, ctx: Context) -> Body:
    assert isinstance(origin, ir.Parallel)
    size, loc, names = ctx.staging_limit // fragment.dtype.bytes, origin.loc, origin.vars
    tile, count = _staging_tile(fragment, (size,), ctx), -(-fragment.size // size)

    def place(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        return (tile, (dense_offset(fragment, indices, ctx) % size,)) if buffer is fragment else (buffer, indices)

    def piece(number: Expr) -> Body:
        def is_there(indices: tuple[Expr, ...]) -> Expr:
            # A point whose element does not exist does not access it, but must still run once.
            own = dense_offset(fragment, indices, ctx) // size
            return ctx.facts.simplify(ir.equal(ir.index_op("min", ir.index_op("max", own, 0), count - 1), number))

        def move(outwards: bool) -> Stmt:
            def element(point: tuple[Expr, ...]) -> Body:
                ends = (fragment, point), place(fragment, point)
                source, target = ends if outwards else ends[::-1]
                return build.when(is_there(point), [ir.Store(*target, ir.Load(*source), loc=loc)])

            return build.parallel(ctx, fragment.shape, element, loc, ctx.layouts[fragment])

        def narrowed(stmt: Stmt) -> Body | None:
            if not isinstance(stmt, ir.Parallel) or stmt.vars != names:
                return None
            return (replace(stmt, body=build.when(is_there(at), visit.redirect(stmt.body, place))),)

        return move(True), *visit.rewrite(stmts, narrowed), *([move(False)] if writes else [])

    return ir.Allocate(tile, loc=loc), *build.repeat(ctx, "piece", count, piece, "rolled")
