"""Barriers of a block or a grid, and those that also take a vote."""

from __future__ import annotations

from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply, as_condition
from pytile.frontend.buffers import Array
from pytile.frontend.builder import block_wide
from pytile.frontend.meetings import BareBarrier
from pytile.frontend.phases import GridBarrier
from pytile.frontend.values import Value, as_value, cast, named, static_int
from pytile.language._launch import thread_number
from pytile.language._warps import ballot
from pytile.target import WARP


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Wait for every thread of the block. The compiler places the barriers that buffers need without this.

    With `arrive_count`, wait for that many: all those of a warp role, or of a branch on the thread's index.
    The compiler numbers the barriers, so `barrier_id` has no effect.
    """
    builder = block_wide("T.sync_threads")
    count = None if arrive_count is None else static_int(arrive_count, "arrive_count", least=1)
    builder.emit(ir.Barrier, None if count is None else (0, count))


def sync_roles() -> None:
    """TileLang's bare `T.sync_threads()`: where each warp role has one, they all meet there."""
    block_wide("T.sync_threads").emit(BareBarrier)


def sync_grid() -> None:
    """Wait for every block, by ending the launch and beginning another. Only global memory carries over."""
    block_wide("T.sync_grid").emit(GridBarrier)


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
    post = ir.Store(buffer, ((thread // WARP).use(),), votes, loc=builder.loc)
    builder.emit(ir.If, (thread % WARP == 0).use(), (post,))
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
