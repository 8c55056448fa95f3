"""Give `T.sync_grid` its meaning: the end of a launch where that will do, and else a meeting of running blocks.

A launch's end is the one barrier of the grid that holds for any number of blocks. Nothing on the chip outlives it, so a
later stretch repeats the definitions that it needs. If it needs more, or the barrier is in a loop or a branch, the
launch becomes cooperative, and the blocks meet at a counter in global memory.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.errors import CompileError
from pytile.frontend.blocks import Block
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit

_ON_CHIP = "shared", "fragment", "local"
_TURN = 1 << 31  # what the arrivals of one meeting add up to, so that the counter's top bit tells each from the next


@dataclass(frozen=True, eq=False, slots=True)
class GridBarrier(Stmt):
    """It lasts only until its kernel has been traced."""


def settle_grid_barriers(kernel: ir.Kernel, block: Block) -> list[ir.Kernel]:
    """The launches for a kernel that was traced as `block`."""
    if not visit.contains(kernel.body, GridBarrier):
        return [kernel]
    body = visit.rewrite(kernel.body, _out_of_parallel)
    if stretches := _stretches(body, _ON_CHIP):
        first, *later = stretches
        return [replace(kernel, body=each) for each in (first, *(visit.rewrite(each, _in_order) for each in later))]
    counter = Buffer("grid_arrivals", dtypes.uint32, (ir.ONE,), "global", (ir.ONE,))
    *_, function = block.outwards()
    function.prologue.append(ir.Allocate(counter, zeroed=True, loc=kernel.loc))
    body = visit.rewrite(body, lambda stmt: _meeting(kernel, counter, stmt) if isinstance(stmt, GridBarrier) else None)
    return [replace(kernel, body=body, cooperative=True)]


def _in_order(stmt: Stmt) -> Body | None:
    """A wait for earlier launches would let a stretch start beside the one before it."""
    return () if Trait.GRID_WAIT in stmt.traits else None


def _out_of_parallel(stmt: Stmt) -> Body | None:
    """A parallel loop is cut in two at a barrier."""
    if not isinstance(stmt, (ir.Parallel, ir.WarpRole)) or not visit.contains(stmt.body, GridBarrier):
        return None
    barrier = next(inner for inner in visit.walk(stmt.body) if isinstance(inner, GridBarrier))
    if isinstance(stmt, ir.WarpRole):
        raise CompileError("every thread must come to the same T.sync_grid; move it out of the warp role", barrier.loc)
    if not (stretches := _stretches(stmt.body, ("local",))):
        raise CompileError(
            "T.sync_grid cuts a T.Parallel in two, so it stands under no condition or loop there, and only indices "
            "carry over; keep other values in a fragment",
            barrier.loc,
        )
    return tuple(part for stretch in stretches for part in (barrier, replace(stmt, body=stretch)))[1:]


def _stretches(body: Body, lost: Container[str]) -> list[Body] | None:
    """What lies between the barriers, if each part can do without what the others left in the `lost` scopes."""
    cuts = [at for at, stmt in enumerate(body) if isinstance(stmt, GridBarrier)]
    if visit.contains((stmt for stmt in body if not isinstance(stmt, GridBarrier)), GridBarrier):
        return None
    stretches = [body[: cuts[0]]]
    for cut, end in zip(cuts, [*cuts[1:], len(body)], strict=True):
        if (setup := _setup(body[:cut], body[cut + 1 : end], lost)) is None:
            return None
        stretches.append(setup + body[cut + 1 : end])
    return stretches


def _needs(body: Body, lost: Container[str]) -> set[Var | Buffer]:
    buffers = {access.buffer for access in visit.accesses(body) if access.buffer.scope in lost}
    buffers |= {used for stmt in visit.walk(body) if (used := getattr(stmt, "mbarriers", None))}
    return {*buffers, *visit.variables(*visit.expressions(body))}


def _setup(before: Body, stretch: Body, lost: Container[str]) -> Body | None:
    """Those statements of `before` that set up what `stretch` uses, if all can be repeated."""
    needed, repeated = _needs(stretch, lost), []
    for stmt in reversed(before):
        made: set[Var | Buffer] = {*visit.defined(stmt), *visit.written([stmt])}
        made |= {stmt.buffer} if isinstance(stmt, (ir.Allocate, ir.MBarrierInit)) else set()
        if made & needed:
            if not isinstance(stmt, (ir.Let, ir.Allocate, ir.Store)) or not visit.is_pure(*visit.operands(stmt)):
                return None
            needed |= _needs((stmt,), lost)
            repeated.append(stmt)
    return tuple(reversed(repeated))


def _meeting(kernel: ir.Kernel, counter: Buffer, barrier: Stmt) -> Body:
    """One thread arrives for its block, and waits for the counter to turn."""

    def word(value: Expr | int) -> Expr:
        return ir.cast(value, dtypes.uint32) if isinstance(value, Expr) else ir.const(value, dtypes.uint32)

    loc, (before, now) = barrier.loc, (Var(name, dtypes.uint32) for name in ("before", "now"))
    others = reduce(mul, map(word, kernel.grid)) - word(1)
    is_first = ir.all_of(*(ir.equal(block, 0) for block in kernel.blocks))
    share = ir.op("select", is_first, word(_TURN) - others, word(1))
    has_turned = ir.op("le", word(_TURN), ir.op("bitxor", before, now))
    poll = (
        ir.Atomic("load", counter, (ir.ZERO,), None, "acquire", now, loc=loc),
        ir.If(has_turned, (ir.Break(loc=loc),), loc=loc),
        ir.Call("await_blocks", loc=loc),
    )
    arrival = ir.Atomic("add", counter, (ir.ZERO,), share, "release", before, loc=loc), ir.Loop(poll, loc=loc)
    return ir.Barrier(loc=loc), ir.Parallel((Var("i"),), (ir.ONE,), arrival, loc=loc), ir.Barrier(loc=loc)
