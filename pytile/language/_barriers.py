"""Barriers of a block or a grid, and those that also take a vote."""

from __future__ import annotations

import math
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply, as_condition
from pytile.frontend.buffers import Array
from pytile.frontend.builder import block_wide, current
from pytile.frontend.grid_barriers import GridBarrier
from pytile.frontend.meetings import BareBarrier
from pytile.frontend.values import Value, as_index, as_value, cast, named
from pytile.language._launch import thread_number
from pytile.language._warps import ballot
from pytile.target import WARP

_NAMELESS = -1  # the id of a counted barrier that is given none


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Wait for every thread of the block. The compiler places the barriers that buffers need without this.

    With `arrive_count`, wait until that many threads, in whole warps, have arrived at the barrier `barrier_id`.
    """
    if arrive_count is None:
        block_wide("T.sync_threads").emit(ir.Barrier)
    else:
        _named("T.sync_threads", _NAMELESS if barrier_id is None else barrier_id, arrive_count, waits=True)


def named_barrier_arrive(barrier_id: object, thread_count: object) -> None:
    """Count this warp among the `thread_count` threads of `T.sync_threads(barrier_id, thread_count)`, and go on."""
    _named("T.named_barrier_arrive", barrier_id, thread_count, waits=False)


def _named(what: str, barrier_id: object, count: object, waits: bool) -> None:
    builder = current(what)
    threads = math.prod(builder.by_threads(what).threads)
    name, size = as_index(barrier_id, "barrier_id"), as_index(count, "a barrier's count of threads")
    if (known := ir.static(size.expr)) is not None and not 1 <= known <= threads + -threads % WARP:
        raise CompileError(f"{what} can count 1 to {threads} threads in this block, not {known}")
    builder.emit(ir.NamedBarrier, cast(name, dtypes.int32).pure(), cast(size, dtypes.int32).pure(), waits)


def sync_roles() -> None:
    """TileLang's bare `T.sync_threads()`: where each warp role has one, they all meet there."""
    block_wide("T.sync_threads").emit(BareBarrier)


def sync_grid() -> None:
    """Wait for every block. If on-chip data crosses it, or it is in a loop, the GPU must hold all blocks at once."""
    builder = current("T.sync_grid")
    builder.on_device("T.sync_grid")
    builder.emit(GridBarrier)


def _count(what: str, predicate: Value) -> Any:
    """Each warp posts its count, and after a barrier each thread adds them up."""
    builder = block_wide(what)
    thread, threads = thread_number(what)
    if builder.block.in_role:
        raise CompileError(f"{what} is a vote of the whole block; move it out of the T.ws")
    buffer = ir.Buffer("votes", dtypes.int32, (ir.const(-(-threads // WARP)),), "shared", scratch=True)
    builder.emit(ir.Allocate, buffer)
    counts: Any = Array(buffer, builder.block)
    votes = cast(apply("popcount", ballot(predicate)), dtypes.int32).use()
    loc, kernel, is_first = builder.loc, builder.on_device(what).block, (thread % WARP == 0).use()
    post = ir.Store(buffer, ((thread // WARP).use(),), votes, loc=loc)

    def posted() -> ir.Body:
        if not kernel.has_exits:
            return (ir.If(is_first, (post,), loc=loc),)
        # Any lane may have returned, and so may a whole warp.
        return *(ir.Store(buffer, (ir.const(warp),), ir.ZERO, loc=loc) for warp in range(buffer.size)), post

    builder.append(posted)
    builder.emit(ir.Barrier)
    return named(as_value(sum(counts)), "count")


def syncthreads_count(predicate: object) -> Any:
    """A barrier that gives the number of threads in which `predicate` holds."""
    return _count("T.syncthreads_count", as_condition(predicate, "the predicate"))


def syncthreads_and(predicate: object) -> Any:
    """A barrier that gives 1 if `predicate` holds in every thread, else 0."""
    return cast(_count("T.syncthreads_and", ~as_condition(predicate, "the predicate")) == 0, dtypes.int32)


def syncthreads_or(predicate: object) -> Any:
    """A barrier that gives 1 if `predicate` holds in any thread, else 0."""
    return cast(_count("T.syncthreads_or", as_condition(predicate, "the predicate")) != 0, dtypes.int32)
