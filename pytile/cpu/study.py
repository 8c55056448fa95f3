"""What the interpreter works out about a kernel's text: once, and only when it is first asked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property

from pytile import ir
from pytile.cpu import polls, races
from pytile.cpu.memory import Memory
from pytile.ir import Buffer, Stmt
from pytile.irtools import dependence, visit

_ELEMENTS_FOR_EACH_POINT = 8  # of its own local buffers, that take about as much memory as its scalars do


class Study:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._suspects: dict[Stmt, list[list[Buffer]]] = {}
        self._weights: dict[Stmt, float] = {}
        self._watched: dict[Stmt, frozenset[Buffer] | None] = {}

    @cached_property
    def _varying(self) -> set[object]:
        return dependence.Dependences(
            self._kernel.body, self._kernel.thread_ids, math.prod(self._kernel.threads)
        ).dependents()

    @cached_property
    def stores_of_threads(self) -> set[Stmt]:
        """The stores that each thread makes for itself, as its operands or the way to it may differ between them."""
        found: set[Stmt] = set()
        for stmt in visit.walk(self._kernel.body):
            operands = visit.operands(stmt) if isinstance(stmt, ir.Store) else dependence.deciders(stmt)
            if not self._varying.isdisjoint(dependence.sources(*operands)):
                found.update(visit.walk([stmt]))
        return found

    def is_personal(self, loop: ir.Parallel) -> bool:
        """Whether a loop uses per-thread state from outside, which fixes the thread of each point."""
        return not self._varying.isdisjoint(dependence.inputs(loop))

    def suspects(self, loop: ir.Parallel, tensors: Mapping[Buffer, Memory]) -> list[list[Buffer]]:
        if loop not in self._suspects:
            self._suspects[loop] = races.suspects(loop, tensors)
        return self._suspects[loop]

    def points_at_once(self, loop: ir.Parallel, most: int) -> int:
        """0 if a thread must run its points one at a time: they update its state, or talk to its warp."""
        if loop not in self._weights:
            own = {stmt.buffer for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Allocate)}
            updates = any(buffer.scope == "local" for buffer in visit.written(loop.body) - own)
            weight = 1 + sum(buffer.size for buffer in own) // _ELEMENTS_FOR_EACH_POINT
            self._weights[loop] = math.inf if updates or visit.contains(loop.body, ir.Call) else weight
        return int(most / self._weights[loop])

    def watched(self, loop: ir.For | ir.Loop) -> frozenset[Buffer] | None:
        """The buffers that decide the course of a loop, if it is one that may be waiting."""
        if loop not in self._watched:
            may_wait = isinstance(loop, ir.Loop) or visit.jumps_out(loop.body)
            self._watched[loop] = polls.deciding_buffers(loop) if may_wait else None
        return self._watched[loop]

    @cached_property
    def polled(self) -> frozenset[Buffer]:
        """The global tensors through which a block may be waiting for another."""
        loops = [stmt for stmt in visit.walk(self._kernel.body) if isinstance(stmt, (ir.For, ir.Loop))]
        deciding = {buffer for loop in loops for buffer in self.watched(loop) or () if buffer.scope == "global"}
        return frozenset(deciding & visit.written(self._kernel.body))
