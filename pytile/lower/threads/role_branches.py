"""The warp roles become the branches of an if-else chain, and their barriers get numbers.

    role 0..127: setmaxnreg; a                  if warp < 4: setmaxnreg; a
    role 128..159: setmaxnreg; b        ->      else:
    role 160..255: setmaxnreg; c                    setmaxnreg
                                                    if warp < 5: b
                                                    else: c

setmaxnreg needs such a chain, and the warps of a warpgroup must come to one and the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.errors import CompileError
from pytile.ir import Body, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.uniformity import is_first_thread
from pytile.lower.context import Context
from pytile.lower.instructions.named_barriers import LAST_ID
from pytile.lower.instructions.registers import by_warpgroups
from pytile.lower.passes import lowering_pass
from pytile.target import WARP


@lowering_pass(
    requires="barrier_ids tma_calls min_blocks_per_sm mbarrier_calls", provides="role_branches", on=ir.WarpRole
)
def open_roles(body: Body, ctx: Context) -> Body:
    roles = ctx.roles
    warp, find_warp = build.warp_index(ctx)
    numbers = _barrier_numbers(roles, ctx)

    def own_code(role: ir.WarpRole, shared: Body) -> Iterator[Stmt]:
        group = ctx.in_role(role)

        def name_barrier(stmt: Stmt) -> Iterable[Stmt] | None:
            if not isinstance(stmt, ir.Barrier):
                return None
            warps = stmt.joins or _warps(role)
            if warps not in numbers:
                return (ir.Call("sync_warp", loc=stmt.loc),)
            return (replace(stmt, named=(numbers[warps], warps.bit_count() * WARP)),)

        yield ir.Let(group.thread, ctx.thread - role.first)
        for stmt in visit.rewrite(role.body[len(shared) :], name_barrier):
            if isinstance(stmt, ir.If) and visit.calls([stmt], Trait.TMA_LOAD) and is_first_thread(stmt, group):
                # Only after an election does ptxas know that one lane is left, and issue TMA without a loop over lanes.
                elected = Var("elected", dtypes.bool_)
                alone = visit.substitute_in(stmt.then, {group.thread: ir.ZERO})
                election = ir.Call("elect", result=elected), ir.If(elected, alone)
                stmt = ir.If(ir.equal(warp, role.first // WARP), election, loc=stmt.loc)
            yield stmt

    def chain(branches: Sequence[tuple[ir.WarpRole, Body]]) -> Body:
        """Each branch comes with the last of its roles."""
        (role, first), *rest = branches
        if not rest:
            return first
        return (ir.If(ir.less(warp, (role.first + role.count) // WARP), first, chain(rest), loc=role.loc),)

    def neighbours(run: Sequence[ir.WarpRole]) -> Body:
        request = tuple(
            s for s in run[0].body[:1] if len(run) > 1 and isinstance(s, ir.Call) and s.name == "setmaxnreg"
        )
        return *request, *chain([(role, tuple(own_code(role, request))) for role in run])

    opened = find_warp, *chain([(run[-1], neighbours(run)) for run in by_warpgroups(roles)])
    return visit.rewrite(body, lambda stmt: opened if stmt is roles[0] else () if stmt in roles else (stmt,))


def _warps(role: ir.WarpRole) -> int:
    return ((1 << role.count // WARP) - 1) << role.first // WARP


def _barrier_numbers(roles: Sequence[ir.WarpRole], ctx: Context) -> dict[int, int]:
    """A hardware barrier for each set of several warps that meets."""
    barriers = [(role, s) for role in roles for s in visit.walk(role.body) if isinstance(s, ir.Barrier)]
    sets = {warps: stmt for role, stmt in barriers if (warps := stmt.joins or _warps(role)).bit_count() > 1}
    free = range(ctx.barrier_ids + 1, LAST_ID + 1)
    if len(sets) > len(free):
        raise CompileError(
            f"{len(sets)} different sets of warps meet in this kernel, and only {len(free)} of the block's "
            f"{LAST_ID + 1} barriers are free for them; use fewer warp roles or named barriers",
            [*sets.values()][-1].loc,
        )
    return dict(zip(sets, free, strict=False))
