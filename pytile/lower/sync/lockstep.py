"""Keep all threads in a loop that they would leave at different times, if it needs barriers.

    for i in range(n[tid]):                loop:
        s[tid] = s[i]                          staying = staying and trip < n[tid]
                                    ->         if staying: latest[0] = trip + 1
                                               if latest[0] != trip + 1: break
                                               if staying: s[tid] = s[trip]

The vote goes through shared memory, so that the barrier pass orders it like any other exchange, in a role too.
A loop in which no two threads can meet at an element stays as it is. So does one that whole warps leave, if only their
own lanes meet; its trips begin with the warp's barrier, and the barrier pass adds any others of that kind.
Threads that have returned stay in the same way, for the barriers that the others still come to.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import fits, negate
from pytile.lower.analysis.uniformity import diverges, ends_on_data, parts_warps
from pytile.lower.build import guarded, when
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.exchanges import exchanged_buffer

_BARRIERS = ir.Barrier, ir.ClusterBarrier


class _Flags(NamedTuple):
    """A thread's way through a loop: whether it is still in it, and whether it is in the present iteration."""

    staying: Buffer
    going: Buffer


@lowering_pass(
    requires="whole_warps",
    analyses="uniformity",
    provides="lockstep",
    on=(ir.For, ir.Loop, *_BARRIERS),
    per_role=True,
)
def keep_threads_together(body: Body, ctx: Context) -> Body:
    warp_loops: set[Stmt] = set()
    chosen = set(_loops_that_need_all(body, body, ctx, (), warp_loops)) if ctx.threads > 1 else set()
    body = tuple(Predicator(chosen, ctx).block(body, ir.TRUE, None)) if chosen else body

    def mark(loop: Stmt) -> Body | None:
        if not isinstance(loop, ir.For) or loop not in warp_loops:
            return None
        return (replace(loop, body=(ir.Call("sync_warp", loc=loop.loc), *loop.body)),)

    return visit.rewrite(body, mark) if warp_loops else body


def _suits_a_warp(loop: Stmt, guards: tuple[Expr, ...], kernel: Body, ctx: Context) -> bool:
    """Whether whole warps go through a loop, and no two of them meet in it."""
    if not isinstance(loop, ir.For) or not _is_plain(loop) or ir.TRUE in guards or ctx.kernel.has_returns:
        return False
    if any(parts_warps(stmt, ctx) for stmt in (loop, *(ir.If(guard, ()) for guard in guards))):
        return False
    if visit.contains(loop.body, (ir.Loop, ir.Break, ir.Continue)) or not visit.written([loop]).isdisjoint(
        ctx.async_tiles
    ):
        return False
    inner = (stmt for stmt in visit.walk(loop.body) if isinstance(stmt, ir.For))
    return not any(diverges(stmt, ctx) for stmt in inner) and not exchanged_buffer(loop, guards, kernel, ctx, True)


def _loops_that_need_all(
    body: Body, kernel: Body, ctx: Context, guards: tuple[Expr, ...], warp_loops: set[Stmt]
) -> Iterator[Stmt]:
    """`guards` are the conditions of the branches around `body` that only some threads take.

    The loops that need only all of a warp are added to `warp_loops`.
    """
    for stmt in body:
        if isinstance(stmt, ir.If):
            if ctx.kernel.has_returns and visit.contains([stmt], _BARRIERS) and diverges(stmt, ctx):
                yield stmt
            sides = (stmt.then, stmt.condition), (stmt.otherwise, negate(stmt.condition))
            for side, condition in sides:
                yield from _loops_that_need_all(
                    side, kernel, ctx, guards + (condition,) * diverges(stmt, ctx), warp_loops
                )
        elif isinstance(stmt, (ir.For, ir.Loop)):
            if not (diverges(stmt, ctx) or (guards and ends_on_data(stmt))):
                yield from _loops_that_need_all(stmt.body, kernel, ctx, guards, warp_loops)
            elif visit.contains(stmt.body, _BARRIERS):
                yield from _with_inner_loops(stmt, kernel, ctx, guards)
            elif ctx.options.barriers and (buffer := exchanged_buffer(stmt, guards, kernel, ctx)):
                if _suits_a_warp(stmt, guards, kernel, ctx):
                    warp_loops.add(stmt)
                    continue
                text = (
                    f"all threads stay in this loop until the last is done: they may share elements of `{buffer.name}`"
                )
                ctx.remark("lockstep", stmt.loc, text, True)
                yield from _with_inner_loops(stmt, kernel, ctx, guards)


def _with_inner_loops(loop: ir.For | ir.Loop, kernel: Body, ctx: Context, guards: tuple[Expr, ...]) -> Iterator[Stmt]:
    yield loop
    yield from _loops_that_need_all(loop.body, kernel, ctx, (*guards, ir.TRUE), set())


def _is_plain(stmt: Stmt) -> bool:
    """Whether it is a loop that idle threads can follow, with no vote."""
    return isinstance(stmt, ir.For) and not visit.jumps_out(stmt.body)


def _cleared(*flags: Buffer) -> Body:
    return tuple(ir.Store(flag, (), ir.FALSE) for flag in dict.fromkeys(flags))


class Predicator:
    """Rewrites statements so that all threads go through them, and only the `active` ones have an effect."""

    barriers: tuple[type[Stmt], ...] = _BARRIERS

    def __init__(self, chosen: set[Stmt], ctx: Context) -> None:
        self.chosen, self.ctx = chosen, ctx

    def barrier(self, stmt: Stmt, active: Expr) -> Iterable[Stmt]:
        return (stmt,)

    def can_follow(self, stmt: Stmt, active: Expr) -> bool:
        """Whether all threads go one way through a branch or a loop as it is."""
        return not diverges(stmt, self.ctx) and (active == ir.TRUE or _is_plain(stmt))

    def vote(self, staying: Expr, begun: Expr) -> tuple[Body, Body]:
        """What comes before a loop, and what ends it at the head of a trip if no thread is `staying`."""
        latest = Buffer(
            "latest", begun.dtype, (ir.ONE,), "shared", scratch=True
        )  # how many trips some thread has begun
        reset = when(ir.equal(self.ctx.thread, 0), [ir.Store(latest, (ir.ZERO,), ir.const(0, begun.dtype))])
        post = when(staying, [ir.Store(latest, (ir.ZERO,), begun)])
        return (ir.Allocate(latest), *reset), (
            *post,
            *when(ir.op("ne", ir.Load(latest, (ir.ZERO,)), begun), [ir.Break()]),
        )

    def block(self, body: Body, active: Expr, flags: _Flags | None) -> Iterator[Stmt]:
        """`flags` are those of the innermost loop, if it has been rewritten."""
        for stmt in body:
            inside = visit.walk([stmt])
            needs_all = not self.chosen.isdisjoint(inside)
            needs_all |= active != ir.TRUE and visit.contains(inside, self.barriers)
            if flags and isinstance(stmt, (ir.Break, ir.Continue)):
                yield from when(active, _cleared(*flags) if isinstance(stmt, ir.Break) else _cleared(flags.going))
            elif isinstance(stmt, self.barriers):
                yield from self.barrier(stmt, active)
            elif not needs_all and not (flags and visit.jumps_out([stmt])):
                yield from guarded(stmt, active)
            elif stmt not in self.chosen and self.can_follow(stmt, active):
                yield visit.map_bodies(stmt, self.block, active, None)
            elif isinstance(stmt, ir.If):
                taken = Var("taken", dtypes.bool_)
                yield ir.Let(taken, ir.all_of(active, stmt.condition), loc=stmt.loc)
                yield from self.block(stmt.then, ir.all_of(active, taken), flags)
                yield from self.block(stmt.otherwise, ir.all_of(active, negate(taken)), flags)
            else:
                assert isinstance(stmt, (ir.For, ir.Loop))
                yield from (new if new.loc else replace(new, loc=stmt.loc) for new in self.loop(stmt, active))

    def loop(self, loop: ir.For | ir.Loop, active: Expr) -> Iterator[Stmt]:
        flags = _Flags(*(ir.on_chip(name, dtypes.bool_, [], "local") for name in _Flags._fields))
        counter, head = counted_trips(loop, flags.staying, self.ctx)
        staying = ir.Load(flags.staying, ())
        setup, vote = self.vote(staying, ir.Load(counter, ()))
        head += (*vote, ir.Store(flags.going, (), staying))

        yield from (ir.Allocate(buffer) for buffer in flags)
        yield ir.Allocate(counter, zeroed=True)
        yield ir.Store(flags.staying, (), active)
        yield from setup
        yield ir.Loop((*head, *self.block(loop.body, ir.Load(flags.going, ()), flags)))


def counted_trips(loop: ir.For | ir.Loop, staying: Buffer, ctx: Context) -> tuple[Buffer, list[Stmt]]:
    """A counter of trips, and the head of a trip: it sets the loop's variable, and clears `staying` past the end."""
    trips = ctx.facts.simplify(_trip_count(loop)) if isinstance(loop, ir.For) else ir.ZERO
    dtype = dtypes.int32 if fits(ctx.facts.bounds(trips), dtypes.int32) else dtypes.int64
    counter, trip = ir.on_chip("trips", dtype, [], "local"), Var("trip", dtype)
    head: list[Stmt] = [ir.Let(trip, ir.Load(counter, ())), ir.Store(counter, (), trip + 1)]
    if isinstance(loop, ir.For):
        head.append(ir.Store(staying, (), ir.all_of(ir.Load(staying, ()), ir.less(trip, trips))))
        head.append(ir.Let(loop.var, ir.cast(loop.start + trip * loop.step, loop.var.dtype)))
    return counter, head


def _trip_count(loop: ir.For) -> Expr:
    start, stop, step = (ir.cast(bound, dtypes.int64) for bound in (loop.start, loop.stop, loop.step))
    if loop.var.dtype.bytes == 8:  # the distance back to the start of an empty range could wrap
        stop = ir.op("select", ir.less(0, step), ir.op("max", start, stop), ir.op("min", start, stop))
    return 0 - (start - stop) // step
