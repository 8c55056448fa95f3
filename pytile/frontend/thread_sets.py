"""Which threads take a branch, where their indices alone decide it; and code for some of a block's threads."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytile import ir
from pytile.core.operators import evaluate
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.target import WARP

Threads = frozenset[int]
WAITS = *ir.WAITS, ir.ClusterBarrier  # for other threads of the block
SIGNALS = *ir.ARRIVALS, ir.ClusterBarrier, ir.TmaLoad  # which end their waits


def span_of(role: ir.WarpRole) -> range:
    return range(role.first, role.first + role.count)


def roles_in(body: Iterable[Stmt]) -> list[ir.WarpRole]:
    return [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole)]


def is_tile_operation(stmt: Stmt) -> bool:
    """A TMA load with `leaders` is none: each of them starts its own."""
    return isinstance(stmt, ir.BLOCK_WIDE) and not (isinstance(stmt, ir.TmaLoad) and stmt.leaders)


def fragments_in(body: Iterable[Stmt]) -> list[ir.Buffer]:
    return [access.buffer for access in visit.accesses(body) if access.buffer.scope == "fragment"]


def warp_mask(threads: Iterable[int]) -> int:
    """The `joins` of a barrier among these threads."""
    return sum({1 << thread // WARP for thread in threads})


class ThreadBlock:
    """The threads of a kernel, numbered with x fastest."""

    def __init__(self, thread_ids: Sequence[Var], extents: Sequence[int]) -> None:
        self.ids, self.extents, self.everyone = tuple(thread_ids), tuple(extents), range(math.prod(extents))

    @cached_property
    def number(self) -> Expr:
        """A thread's own."""
        number: Expr = self.ids[0]
        for axis, var in enumerate(self.ids[1:], 1):
            number = number + var * math.prod(self.extents[:axis]) if self.extents[axis] > 1 else number
        return number

    def among(self, span: range) -> Expr:
        """Any spare lanes in the block's last warp count as part of a span that ends there."""
        below = ir.TRUE if span.stop == len(self.everyone) else ir.less(self.number, span.stop)
        return ir.all_of(ir.less(span.start - 1, self.number), below)

    def warps_of(self, threads: Threads) -> range:
        """The least run of whole warps that holds them."""
        return range(min(threads) // WARP * WARP, min((max(threads) // WARP + 1) * WARP, len(self.everyone)))

    def runs_of_warps(self, threads: Threads) -> list[range]:
        """The runs of neighbours among them; none, unless all are whole warps."""
        edges = sorted(threads.symmetric_difference(thread + 1 for thread in threads))
        is_whole = all(edge % WARP == 0 or edge == len(self.everyone) for edge in edges)
        return [range(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)] if is_whole else []

    def dealt_out(self, loop: ir.Parallel, span: range) -> Stmt:
        """A parallel loop as per-thread code: the thread at place k of `span` runs points k, k + len(span), ..."""
        extents = [ir.index_op("max", extent, 0) for extent in loop.extents]
        count = ir.product(extents)
        point = Var("point", count.dtype)
        rest: Expr = point
        lets = []
        for var, extent in reversed(list(zip(loop.vars, extents, strict=True))):
            lets.append(ir.Let(var, ir.cast(rest % extent, var.dtype), loc=loop.loc))
            rest //= extent
        start, step = ir.cast(self.number - span.start, point.dtype), ir.const(len(span), point.dtype)
        return ir.For(point, start, count, step, (*lets, *loop.body), loc=loop.loc)

    def takers(self, body: Body) -> dict[Stmt, Threads]:
        """For each branch that the thread's index alone decides, the threads in which its condition holds.

        The index may come by way of names, a shuffle, or variables that are assigned outside all branches and loops.
        """
        coordinates = np.unravel_index(np.arange(len(self.everyone)), self.extents, order="F")
        known: dict[object, Any] = {v: at.astype(v.dtype.numpy) for v, at in zip(self.ids, coordinates, strict=False)}
        unsteady = visit.written(stmt for stmt in body if not isinstance(stmt, ir.Store))

        def value(expr: Expr) -> Any:
            if isinstance(expr, ir.Const):
                return expr.dtype.numpy.type(expr.value)
            if isinstance(expr, ir.Op):
                operands = [value(arg) for arg in expr.args]
                return None if any(each is None for each in operands) else evaluate(expr.name, operands, expr.dtype)
            return known.get(expr.buffer if isinstance(expr, ir.Load) else expr)

        found: dict[Stmt, Threads] = {}
        for stmt in visit.walk(body):
            if isinstance(stmt, ir.Let):
                known[stmt.var] = value(stmt.value)
            elif isinstance(stmt, ir.Store) and stmt.buffer.scope == "local" and stmt.buffer.size == 1:
                known[stmt.buffer] = None if stmt.buffer in unsteady else value(stmt.value)
            elif isinstance(stmt, ir.Call) and stmt.name == "shuffle":
                sent = value(stmt.args[1])
                is_kept = np.ndim(sent) and (sent == sent[np.arange(len(sent)) // WARP * WARP]).all()
                known[stmt.result] = sent if is_kept else None
            elif isinstance(stmt, ir.If) and np.ndim(holds := value(stmt.condition)):
                found[stmt] = frozenset(np.flatnonzero(holds).tolist())
        return found
