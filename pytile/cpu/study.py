"""What the interpreter works out about a kernel's text: once, and only when it is first asked."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache, cached_property

from pytile import ir
from pytile.cpu import polls, races
from pytile.cpu.memory import Memory
from pytile.ir import Buffer, Stmt
from pytile.irtools import dependence, visit

_ELEMENTS_FOR_EACH_POINT = 8  # of its own local buffers, that take about as much memory as its scalars do


def _weight(loop: ir.Parallel) -> float:
    """The relative memory of a point; infinite if a thread's points must run one by one, for its state or its warp."""
    own = {stmt.buffer for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Allocate)}
    if any(buffer.scope == "local" for buffer in visit.written(loop.body) - own) or visit.contains(loop.body, ir.Call):
        return math.inf
    return 1 + sum(buffer.size for buffer in own) // _ELEMENTS_FOR_EACH_POINT


class Study:
    def __init__(self, kernel: ir.Kernel) -> None:
        self._kernel = kernel
        self._suspects: dict[Stmt, list[list[Buffer]]] = {}
        self.weight, self.watched = cache(_weight), cache(polls.watched_buffers)

    @cached_property
    def _varying(self) -> set[object]:
        kernel = self._kernel
        return dependence.Dependences(kernel.body, kernel.thread_ids, math.prod(kernel.threads)).dependents()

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

    @cached_property
    def polled(self) -> frozenset[Buffer]:
        """The global tensors through which a block may be waiting for another."""
        loops = [stmt for stmt in visit.walk(self._kernel.body) if isinstance(stmt, (ir.For, ir.Loop))]
        deciding = {buffer for loop in loops for buffer in self.watched(loop) or () if buffer.scope == "global"}
        return frozenset(deciding & visit.written(self._kernel.body))
