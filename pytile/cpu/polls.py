"""Tell a loop that is waiting from one that is working.

If two trips in a row read the same values from all that decides a loop's course, so will every later one, until someone
else writes. What decides nothing, such as a count of the trips, may change meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import dependence, visit

_COURSE = object()  # stands for where a loop ends, and for which of its effects others get to see
_ENDLESS = "deadlock: this loop can never end, since nothing that decides it changes from one trip to the next"
_MOST_DEAF_TRIPS = 1 << 16  # enough for a thread whose write races with the loop to have a turn, and be blamed


def watched_buffers(loop: ir.For | ir.Loop) -> frozenset[Buffer] | None:
    """The storage on which it depends whether the loop goes on, and whether it does anything new for others.

    None for a loop that cannot be waiting.
    """
    if isinstance(loop, ir.For) and not visit.jumps_out(loop.body):
        return None
    edges = [(_COURSE, source) for source in _read(*dependence.deciders(loop))]
    reached = dependence.reached([_COURSE], [*edges, *_needs(loop.body, [])])
    return frozenset(value for value in reached if isinstance(value, Buffer))


def _read(*exprs: ir.Expr) -> list[object]:
    return [*visit.variables(*exprs), *(buffer.storage for buffer in visit.loaded(*exprs))]


def _needs(body: Body, around: list[object]) -> Iterator[tuple[object, object]]:
    """Pairs of something and what it depends on. `around` is what decides whether `body` runs."""
    for stmt in body:
        accesses = visit.own_accesses(stmt)
        written = [access.buffer.storage for access in accesses if access.writes]
        causes = [*around, *_read(*visit.operands(stmt)), *(a.buffer.storage for a in accesses if a.reads)]
        effects = [*visit.defined(stmt), *written, *([_COURSE] if isinstance(stmt, ir.Assert) else [])]
        yield from ((effect, cause) for effect in effects for cause in causes)
        if isinstance(stmt, ir.ARRIVALS) or any(buffer.in_memory for buffer in written):
            yield from ((_COURSE, cause) for cause in around)
        for inner in visit.bodies(stmt):
            yield from _needs(inner, around + _read(*dependence.deciders(stmt)))


def with_endless_loops_checked(program: ir.Program) -> ir.Program:
    """A lowered program for the emulator, which knows a wait by its atomics, with a check in each that has none.

    Such a loop changes nothing that decides it, and hears from no other thread: once repeated, it never ends.
    """

    def on_launch(launch: Stmt) -> Body | None:
        if not isinstance(launch, ir.Launch) or not visit.contains(launch.function.body, ir.Loop):
            return None
        restrict = launch.function.restrict

        def on_loop(loop: Stmt) -> Body | None:
            if not isinstance(loop, ir.Loop) or not _is_deaf(loop, restrict):
                return None
            trips = ir.Load(ir.on_chip("trips", dtypes.int32, [], "local"), ())
            check = ir.Check(ir.less(trips, _MOST_DEAF_TRIPS), _ENDLESS, loc=loop.loc)
            body = check, ir.Store(trips.buffer, (), trips + 1), *visit.rewrite(loop.body, on_loop)
            return ir.Allocate(trips.buffer, zeroed=True), replace(loop, body=body)

        return (replace(launch, function=replace(launch.function, body=visit.rewrite(launch.function.body, on_loop))),)

    return replace(program, body=visit.rewrite(program.body, on_launch))


def _is_deaf(loop: ir.Loop, restrict: frozenset[Buffer]) -> bool:
    deciding, accesses = watched_buffers(loop) or frozenset(), visit.accesses(loop.body)
    changed = {access.buffer for access in accesses if access.writes or access.atomic}
    if any(buffer.scope == "global" for buffer in changed):  # parameters may overlap
        changed |= {buffer for buffer in deciding - restrict if buffer.scope == "global"}
    acquires = any(stmt.orders for stmt in visit.walk(loop.body))
    return deciding.isdisjoint(changed) and not acquires and not visit.contains(loop.body, (ir.Barrier, ir.Call))


class Watch:
    """One run of a loop: digests of what each trip has read, from memory and from the threads' own buffers."""

    def __init__(self, buffers: frozenset[Buffer]) -> None:
        self.buffers = buffers
        self.digests, self.earlier = [0, 0], [-1, -1]  # no hash is -1
        self.waited = 0  # how many trips in a row have found memory as it was
        self.stuck = 0  # and how many everything

    def saw(self, buffer: Buffer, value: Any) -> None:
        if buffer.storage in self.buffers:
            own = not buffer.in_memory
            self.digests[own] = hash((self.digests[own], value.tobytes()))

    def end_trip(self, lanes: int) -> None:
        self.waited = self.waited + 1 if self.digests[0] == self.earlier[0] else 0
        self.stuck = self.stuck + 1 if self.digests == self.earlier else 0
        self.earlier, self.digests = self.digests, [0, lanes]

    def complaint(self) -> str:
        names = " and ".join(sorted(f"'{buffer.name}'" for buffer in self.buffers if buffer.in_memory))
        if not names:
            return _ENDLESS
        return (
            f"deadlock: this loop waits for a change to {names}, which no other role or block that can run makes. "
            "Set it before the loop, or in an earlier T.Kernel. The interpreter runs a role's threads in lockstep, so "
            "one cannot wait for what another does further on; PYTILE_BACKEND=emulate allows that"
        )
