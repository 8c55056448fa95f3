"""Decide a block's occupancy, which sets its registers, and how its warp roles share them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Stmt
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.instructions.wgmma import least_registers
from pytile.lower.passes import lowering_pass
from pytile.target import MAX_REGISTERS, REGISTER_FILE, WARPGROUP

_PRODUCER, _MOST = 24, 240  # registers of a thread that only starts copies, and of one that has the rest
_BESIDE_FRAGMENTS = 48  # what a consumer needs for addresses, counters and values in passing
_LARGE = 128  # registers for fragments


@lowering_pass(requires="thread_code", provides="min_blocks_per_sm")
def share_registers(body: Body, ctx: Context) -> Body:
    resident = ctx.target.shared_bytes // max(ctx.shared_bytes, 1)
    few_blocks = resident == 1 or resident * ctx.threads * MAX_REGISTERS <= REGISTER_FILE
    if few_blocks or (_fragment_registers(ctx) >= _LARGE and visit.calls(body, Trait.MMA)):
        # Left alone, ptxas saves registers for one more block: one that shared memory keeps out,
        # or one that leaves a large GEMM none in which to load its operands ahead.
        ctx.provide(min_blocks_per_sm=1)
    if ctx.stage_buffers:
        body = _for_consumers(body, resident, ctx)
    body = tuple(_requests_first(stmt) if isinstance(stmt, ir.WarpRole) else stmt for stmt in body)
    requests = [
        (role, stmt)
        for role in body
        if isinstance(role, ir.WarpRole)
        for stmt in role.body
        if isinstance(stmt, ir.SetMaxNReg)
    ]
    obstacle = _obstacle(requests, body, ctx) if requests else None
    if requests and not obstacle:
        ctx.provide(min_blocks_per_sm=max(ctx.min_blocks_per_sm, 1))

    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.SetMaxNReg):
            return None
        if obstacle or not any(stmt is request for _, request in requests):
            ctx.remark(
                "setmaxnreg-declined",
                stmt.loc,
                f"leaves the registers as they are: {obstacle or 'it is in a loop or a branch'}",
                True,
            )
            return ()
        return (ir.Call("setmaxnreg", template=(stmt.count, stmt.increase), loc=stmt.loc),)

    return visit.rewrite(body, expand) if ctx.roles else body


def room_for_fragments(ctx: Context) -> int:
    """The registers that a thread of a kernel with wgmma can have for its fragments, at one block an SM."""
    threads = math.prod(ctx.kernel.threads)
    stmts = list(visit.walk(ctx.kernel.body))
    if any(isinstance(stmt, ir.WarpRole) for stmt in stmts):
        asked = (stmt.count for stmt in stmts if isinstance(stmt, ir.SetMaxNReg))
        most = max((REGISTER_FILE // threads, *asked))
    else:
        most = (REGISTER_FILE - _PRODUCER * WARPGROUP) // threads
    return min(most // 8 * 8, _MOST) - _BESIDE_FRAGMENTS


def by_warpgroups(roles: Sequence[ir.WarpRole]) -> list[list[ir.WarpRole]]:
    """The roles in runs, each as short as it can be without parting a warpgroup."""
    runs: list[list[ir.WarpRole]] = []
    for role in roles:
        runs += [[]] * (role.first % WARPGROUP == 0)
        runs[-1].append(role)
    return runs


def _requests_first(role: ir.WarpRole) -> ir.WarpRole:
    """An increase blocks until a decrease frees the registers, so no decrease may come after a wait."""
    return replace(role, body=tuple(sorted(role.body, key=lambda stmt: not isinstance(stmt, ir.SetMaxNReg))))


def _at_entry(blocks: int, ctx: Context) -> int:
    return REGISTER_FILE // (max(blocks, 1) * ctx.threads) // 8 * 8


def _fragment_registers(ctx: Context) -> int:
    return sum(held.slot_count * fragment.dtype.bytes // 4 for fragment, held in ctx.layouts.items())


def _for_consumers(body: Body, resident: int, ctx: Context) -> Body:
    """Move the registers that the compiler's own producer does not need to the user's threads."""
    consumers = ctx.roles[0].count

    def share(blocks: int) -> int:
        return min(_MOST, (_at_entry(blocks, ctx) * ctx.threads - _PRODUCER * WARPGROUP) // consumers // 8 * 8)

    needed = _BESIDE_FRAGMENTS + _fragment_registers(ctx)
    roomy = [
        n for n in range(2, min(resident, 4) + 1) if share(n) >= needed and _at_entry(n, ctx) >= least_registers(body)
    ]
    ctx.provide(min_blocks_per_sm=max(roomy, default=1))
    if share(ctx.min_blocks_per_sm) <= _at_entry(ctx.min_blocks_per_sm, ctx):
        return body
    counts = {0: ir.SetMaxNReg(share(ctx.min_blocks_per_sm), True), consumers: ir.SetMaxNReg(_PRODUCER, False)}
    return tuple(replace(s, body=(counts[s.first], *s.body)) if isinstance(s, ir.WarpRole) else s for s in body)


def _obstacle(requests: list[tuple[ir.WarpRole, ir.SetMaxNReg]], body: Body, ctx: Context) -> str | None:
    """Why setmaxnreg would fail or wait for ever."""
    entry = _at_entry(ctx.min_blocks_per_sm, ctx)
    if not ctx.target.has_wgmma:
        return f"{ctx.target.arch} has no setmaxnreg"
    if entry > MAX_REGISTERS:
        return "every thread can have all the registers already"
    if ctx.threads % WARPGROUP or len({role for role, _ in requests}) < len(requests):
        return "each whole warpgroup may ask once"
    asked = {role.first: (request.count, request.increase) for role, request in requests}
    if any(len({asked.get(role.first) for role in run}) > 1 for run in by_warpgroups(ctx.roles)):
        return "the warps of a warpgroup must all ask alike"
    if any(request.count < entry if request.increase else request.count > entry for _, request in requests):
        return f"threads start with {entry}, from which an increase cannot go down, nor a decrease up"
    common = tuple(stmt for stmt in body if not isinstance(stmt, ir.WarpRole))
    if any(request.count < least_registers(role.body + common) for role, request in requests):
        return "a warp role asks for fewer than its wgmma needs"
    if sum((request.count - entry) * role.count for role, request in requests) > 0:
        return f"the warp roles ask for more than the {entry} for each thread that the block has"
    return None
