"""A program's own named barriers: give them the hardware's numbers, and refuse those that lockstep would hang.

    NamedBarrier(100, 256)                       wait_named(1, 256)
    NamedBarrier(7 + stage % 2, 256)     ->      wait_named(2 + stage % 2, 256)

Barrier 0 is the block's, and warp roles take the numbers after the program's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Range, negate
from pytile.lower.analysis.uniformity import diverges, varies
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import WARP

LAST_ID = 15


class _Site(NamedTuple):
    barrier: ir.NamedBarrier
    ids: Range
    way: tuple[Expr, ...]  # the conditions around it at which threads part


@lowering_pass(requires="indices", analyses="uniformity", provides="barrier_ids", on=ir.NamedBarrier)
def number_barriers(body: Body, ctx: Context) -> Body:
    ranges: dict[Stmt, Range] = {}
    for stmts, group in (body, ctx), *((role.body, ctx.in_role(role)) for role in ctx.roles):
        sites = list(_sites(stmts, group, ()))
        _check(sites, group)
        ranges |= {site.barrier: site.ids for site in sites}

    shifts, taken, shift = dict[Stmt, int](), 0, 0
    for barrier, (low, high) in sorted(ranges.items(), key=lambda item: item[1]):
        if not shifts or low + shift > taken:  # it shares no id with those before it
            shift = taken + 1 - low
        shifts[barrier], taken = shift, max(taken, high + shift)
        if taken > LAST_ID:
            if ctx.roles or any(high < 0 or low > LAST_ID for low, high in ranges.values()):
                raise CompileError(
                    f"a block has {LAST_ID} named barriers, and this kernel may use more; "
                    "give a run-time id a known range, as `1 + stage % 2` has",
                    barrier.loc,
                )
            ctx.provide(barrier_ids=LAST_ID)
            return body  # the ids are then the hardware's own
    ctx.provide(barrier_ids=taken)

    def renumber(stmt: Stmt) -> Body | None:
        return (replace(stmt, id=stmt.id + shifts[stmt]),) if isinstance(stmt, ir.NamedBarrier) else None

    return visit.rewrite(body, renumber)


def _sites(body: Body, ctx: Context, way: tuple[Expr, ...]) -> Iterator[_Site]:
    for stmt in body:
        if isinstance(stmt, ir.NamedBarrier):
            yield _Site(stmt, ctx.facts.bounds(stmt.id), way)
        elif isinstance(stmt, ir.If) and diverges(stmt, ctx):
            yield from _sites(stmt.then, ctx, (*way, stmt.condition))
            yield from _sites(stmt.otherwise, ctx, (*way, negate(stmt.condition)))
        elif not isinstance(stmt, (ir.WarpRole, *ir.BLOCK_WIDE)):
            for inner in visit.bodies(stmt):
                yield from _sites(inner, ctx, way)


def _check(sites: list[_Site], ctx: Context) -> None:
    """The threads of a group go through its statements together, so none can wait for what another does later."""
    for barrier, _, _ in sites:
        if (count := ir.static(barrier.count) or 0) % WARP:
            raise CompileError(
                f"a named barrier counts whole warps, and {count} threads are not; give a multiple of {WARP}, "
                "or the number of threads that get here, or use T.sync_warp",
                barrier.loc,
            )
    for first, later in itertools.combinations(sites, 2):
        if not first.barrier.waits or first.ids[0] > later.ids[1] or later.ids[0] > first.ids[1]:
            continue
        common = min(len(first.way), len(later.way))
        is_relay = not later.barrier.waits and varies(ctx, first.barrier.id)
        if is_relay or first.way[:common] != later.way[:common]:
            where = f" on line {first.barrier.loc.line}" if first.barrier.loc else ""
            raise CompileError(
                f"the named barrier{where} may wait for warps that arrive here, so they must run side by side; "
                "give each set of warps a T.ws, or a branch that the thread's index alone decides",
                later.barrier.loc,
            )


@lowering_pass(requires="barrier_ids role_branches", provides="barrier_calls", on=ir.NamedBarrier)
def expand_named_barriers(body: Body, ctx: Context) -> Body:
    def expand(stmt: Stmt) -> Body | None:
        if not isinstance(stmt, ir.NamedBarrier):
            return None
        return (ir.Call("wait_named" if stmt.waits else "arrive_named", (stmt.id, stmt.count), loc=stmt.loc),)

    return visit.rewrite(body, expand)
