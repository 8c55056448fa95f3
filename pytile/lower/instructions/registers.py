"""Decide a block's occupancy, which sets its registers, and how its warp roles share them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Stmt
from pytile.irtools import visit
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.context import Context
from pytile.lower.instructions.wgmma import least_registers
from pytile.lower.passes import lowering_pass
from pytile.target import MAX_REGISTERS, REGISTER_FILE, WARP, WARPGROUP

_PRODUCER, _MOST = 24, 240  # registers of a thread that only starts copies, and of one that has the rest
_GATHERER = 40, 72  # the least and the most of a thread that works out the addresses of cp.async
_STORER = _PRODUCER, 40  # and of one that may have masked stores to make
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
    else:
        ctx.provide(min_blocks_per_sm=_of_a_small_grid(body, ctx))
    hints = ctx.kernel.hints
    if hints.min_blocks_per_sm:
        ctx.provide(min_blocks_per_sm=_granted(hints.min_blocks_per_sm, body, ctx))
    elif ctx.stage_buffers:
        ctx.provide(min_blocks_per_sm=_beside_a_producer(body, resident, ctx))
    is_asked = (hints.producer_registers or hints.consumer_registers) and not visit.contains(body, ir.SetMaxNReg)
    if hints.moves_registers and (ctx.stage_buffers or is_asked):
        body = _to_consumers(body, ctx)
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


def most_blocks_beside_a_producer(ctx: Context) -> int:
    """As far as the largest accumulator tells, before any layout is chosen."""
    needed = _BESIDE_FRAGMENTS + max(accumulator.size for accumulator in ctx.accumulators) // ctx.threads
    return max(REGISTER_FILE // (needed * ctx.threads + _PRODUCER * WARPGROUP), 1)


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


def _of_a_small_grid(body: Body, ctx: Context) -> int:
    """The blocks that an SM will get, if that leaves a thread ample registers; or else 0.

    ptxas would save registers for blocks that never come, and a thread would then have few loads in flight.
    """
    is_cooperative = ctx.kernel.cooperative  # and so must fit the smallest GPU of its kind at once
    if is_cooperative and not ctx.target.has_wgmma:
        return 0
    blocks = blocks_on_an_sm(ctx.kernel, ctx.facts, ctx.target.fewest_sms if is_cooperative else ctx.target.sm_count)
    arrays = (s.buffer for s in visit.walk(body) if isinstance(s, ir.Allocate) and s.buffer.scope == "local")
    held = max(sum(array.size * array.dtype.bytes for array in arrays) // 4, _fragment_registers(ctx))
    ample = min(max(held + 2 * _BESIDE_FRAGMENTS, _LARGE), MAX_REGISTERS)
    return blocks if blocks == 1 or (not ctx.roles and _at_entry(blocks, ctx) >= ample) else 0


def _granted(asked: int, body: Body, ctx: Context) -> int:
    """The most of those blocks that ptxas will plan for. It ignores more, and setmaxnreg could then wait for ever."""
    by_threads = ctx.target.sm_threads // (ctx.threads + -ctx.threads % WARP)
    blocks = min(asked, by_threads, ctx.target.sm_blocks)
    while blocks > 1 and _at_entry(blocks, ctx) < least_registers(body):
        blocks -= 1
    if blocks < asked:
        text = f"plans for {blocks} blocks on an SM, not {asked}: more would lack threads, or registers for wgmma"
        ctx.remark("occupancy-declined", ctx.kernel.loc, text, True)
    elif ctx.target.blocks_with(ctx.shared_bytes) < blocks:
        text = f"registers let an SM hold {blocks} blocks, but their {ctx.shared_bytes:,} bytes of shared memory do not"
        ctx.remark("occupancy-declined", ctx.kernel.loc, text, True)
    return blocks


def _kept_by_producer(blocks: int, ctx: Context) -> int:
    """The compiler's producer takes what the fragments leave, if it gathers or has warps that store."""
    gathers = bool(visit.calls(ctx.roles[1:], Trait.COPY_COMMIT))
    if ctx.kernel.hints.producer_registers or not (ctx.stage_buffers and (gathers or ctx.roles[2:])):
        return ctx.kernel.hints.producer_registers or _PRODUCER
    entry = _at_entry(blocks, ctx)
    spare = entry * ctx.threads - (_BESIDE_FRAGMENTS + _fragment_registers(ctx)) * (ctx.threads - WARPGROUP)
    least, most = _GATHERER if gathers else _STORER
    return min(max(spare // WARPGROUP // 8 * 8, least), most, entry)


def _share(blocks: int, consumers: int, ctx: Context) -> int:
    """The registers for each of so many consumer threads, once the others have given up theirs."""
    given_up = _kept_by_producer(blocks, ctx) * (ctx.threads - consumers)
    return min(_MOST, (_at_entry(blocks, ctx) * ctx.threads - given_up) // consumers // 8 * 8)


def _beside_a_producer(body: Body, resident: int, ctx: Context) -> int:
    """The most blocks whose own threads still get the registers that they need, beside the compiler's producer."""
    hints = ctx.kernel.hints
    needed = hints.consumer_registers or _BESIDE_FRAGMENTS + _fragment_registers(ctx)

    def is_roomy(blocks: int) -> bool:
        entry = _at_entry(blocks, ctx)
        own = _share(blocks, ctx.roles[0].count, ctx) if hints.moves_registers else entry
        return own >= needed and entry >= least_registers(body)

    return max(filter(is_roomy, range(2, min(resident, 4) + 1)), default=1)


def _to_consumers(body: Body, ctx: Context) -> Body:
    """Move registers to the warp roles that hold fragments, from those that hold none."""
    hints, entry = ctx.kernel.hints, _at_entry(ctx.min_blocks_per_sm, ctx)
    holders = [role for role in ctx.roles if any(map(_is_fragment, visit.walk(role.body)))]
    holders = ctx.roles[:1] if ctx.stage_buffers else holders  # a producer's are a few indices
    if not 0 < len(holders) < len(ctx.roles):
        text = "leaves the registers as they are: no warp role without fragments could give them to one with"
        ctx.remark("setmaxnreg-declined", ctx.kernel.loc, text, True)
        return body
    most = hints.consumer_registers or _share(ctx.min_blocks_per_sm, sum(role.count for role in holders), ctx)
    if most <= entry and not hints.consumer_registers:
        return body
    requests = {True: (most, True), False: (_kept_by_producer(ctx.min_blocks_per_sm, ctx), False)}

    def asking(role: ir.WarpRole) -> ir.WarpRole:
        return replace(role, body=(ir.SetMaxNReg(*requests[role in holders]), *role.body))

    return tuple(asking(stmt) if isinstance(stmt, ir.WarpRole) else stmt for stmt in body)


def _is_fragment(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment"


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
