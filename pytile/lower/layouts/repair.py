"""Reach through shared memory the elements of a fragment that a thread does not hold.

    for i in Parallel(256):                  f_shared[:] = f
        y[i] = f[(i + 1) % 256]       ->     for i in Parallel(256):
                                                 y[i] = f_shared[(i + 1) % 256]

A fragment that the statement writes is loaded back afterwards. Whether an access stays within
a thread's own registers is settled by trying every thread and slot.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from pytile import ir
from pytile.core import layout
from pytile.core.layout import Layout
from pytile.ir import Access, Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.address import index_values
from pytile.lower.analysis.uniformity import diverges, varies
from pytile.lower.context import Context
from pytile.lower.layouts.infer import link
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="layouts", analyses="uniformity", provides="own_elements", per_role=True)
def repair_conflicts(body: Body, ctx: Context) -> Body:
    staged_anywhere: set[Buffer] = set()

    def repair(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, (ir.Gemm, ir.ThreadCode)):
            return (stmt,)
        if visit.bodies(stmt) and not isinstance(stmt, ir.Parallel) and not diverges(stmt, ctx):
            if visit.jumps_out([stmt]) or visit.contains([stmt], ir.BLOCK_WIDE):
                return None
        accesses = [access for access in dict.fromkeys(visit.accesses([stmt])) if access.buffer.scope == "fragment"]
        foreign = dict.fromkeys(access.buffer for access in accesses if not _is_at_hand(access, stmt, ctx))
        written = dict.fromkeys(access.buffer for access in accesses if access.writes)
        if _is_replicated(stmt) and any(a.reads and a.buffer in foreign and a.buffer in written for a in accesses):
            foreign |= written  # a replica could see another's update; with no register to write, only one runs
        staged_anywhere.update(foreign)
        stmts: Body = (stmt,)
        for fragment in foreign:
            stmts = _stage(stmts, fragment, fragment in written, stmt, ctx)
        return stmts

    def initialise(stmt: Stmt) -> Iterable[Stmt] | None:
        # Staging moves a whole fragment, with the elements that the program has not written yet.
        return (
            (replace(stmt, zeroed=True),) if isinstance(stmt, ir.Allocate) and stmt.buffer in staged_anywhere else None
        )

    body = visit.rewrite(body, repair)
    return visit.rewrite(body, initialise) if staged_anywhere else body


def _is_replicated(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Parallel) and isinstance(stmt.layout, Layout) and stmt.layout.replicas > 1


def _stage(stmts: Body, fragment: Buffer, writes: bool, origin: Stmt, ctx: Context) -> Body:
    copy = replace(fragment, name=f"{fragment.name}_shared", scope="shared")
    held, there = Region.whole(fragment), Region.whole(copy)
    ctx.remark(
        "fragment-staged",
        origin.loc,
        f"`{fragment.name}` goes through shared memory: other threads hold what this uses",
        True,
    )
    return (
        ir.Allocate(copy, loc=origin.loc),
        build.copy(ctx, held, there, origin.loc, ctx.layouts[fragment]),
        *visit.redirect(stmts, lambda buffer, indices: (copy if buffer is fragment else buffer, indices)),
        *([build.copy(ctx, there, held, origin.loc, ctx.layouts[fragment])] if writes else []),
    )


def _is_at_hand(access: Access, stmt: Stmt, ctx: Context) -> bool:
    """Whether each thread finds the element in a register known at compile time, and a write reaches every copy."""
    held = ctx.layouts[access.buffer]
    if access.indices is None or access.atomic:
        return False
    constant = [index for index in map(ir.static, access.indices) if index is not None]
    if held.replicas == ctx.threads and len(constant) == len(access.indices) and not access.writes:
        return all(0 <= index < extent for index, extent in zip(constant, held.shape, strict=True))
    if not isinstance(stmt, ir.Parallel):
        everywhere = held.replicas == ctx.threads and len(constant) == len(access.indices)
        return everywhere and isinstance(stmt, ir.Store) and not varies(ctx, stmt.value)
    run = stmt.layout
    if not isinstance(run, Layout):
        return False
    if access.buffer in dict(stmt.reductions):
        return True
    if access.writes and run.replicas != held.replicas:
        return False
    direct = link(access, stmt)
    if direct and run.project(held.shape, direct.axes) == held:
        return all(run.shape[a] <= held.shape[b] for a, b in direct.axes.items())
    if not visit.is_pure(*access.indices) or not visit.variables(*access.indices) <= set(stmt.vars):
        return False
    return _holds_throughout(held, run, stmt.vars, access.indices)


def _holds_throughout(held: Layout, run: Layout, names: tuple[Var, ...], indices: tuple[Expr, ...]) -> bool:
    threads = np.arange(run.thread_count)[:, None]
    digits = layout.split(np.arange(run.slot_count)[None, :], [digit.extent for digit in run.slots])
    grid = np.zeros((run.thread_count, run.slot_count), np.int64)
    point = [grid + coordinate for coordinate in run.coordinates(threads, digits)]
    active = np.logical_and.reduce([grid == 0, *(c < extent for c, extent in zip(point, run.shape, strict=True))])
    element = [grid + index_values(index, dict(zip(names, point, strict=True))) for index in indices]
    slot = grid + held.slot(element)
    found = held.holds(threads, element) & (slot == slot[:1])
    for coordinate, extent in zip(element, held.shape, strict=True):
        found &= (coordinate >= 0) & (coordinate < extent)
    return bool(found[active].all())
