"""Count what a program of tile IR asks for: the arithmetic of its GEMMs, and its traffic with global memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Expr, Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Facts


class Work(NamedTuple):
    flops: int
    global_bytes: int


def count_work(program: ir.Program) -> Work:
    """An upper bound: every branch counts as taken, every tile as whole, and every loop as its longest.

    What stands outside `T.Parallel` counts once for its block, unless it reads the thread's index.
    """
    counter = _Counter()
    counter.visit(program.body, ())
    return Work(counter.flops, counter.bytes)


class _Counter:
    def __init__(self) -> None:
        self.flops = self.bytes = 0
        self._facts = Facts()
        self._bounded: set[ir.Var] = set()
        self._varying: set[ir.Var] = set()  # what the thread's index decides

    def visit(self, body: Body, around: Sequence[Stmt]) -> None:
        for stmt in body:
            self._facts.declare_defined(stmt)
            if not isinstance(stmt, (ir.Call, ir.Atomic)) and all(map(self._is_bounded, visit.operands(stmt))):
                self._bounded.update(visit.defined(stmt))
            if isinstance(stmt, ir.Kernel):
                self._facts.declare_below(stmt.thread_ids, map(ir.const, stmt.threads))
                self._varying = set(stmt.thread_ids)
            elif not self._varying.isdisjoint(visit.variables(*visit.operands(stmt))):
                self._varying.update(visit.defined(stmt))
            if isinstance(stmt, ir.Gemm):
                self.flops += 2 * self._times(around, *stmt.a.shape, stmt.b.shape[1], at=stmt)
            for region in (getattr(stmt, side, None) for side in ("src", "dst")):
                if region and region.buffer.scope == "global":
                    self.bytes += region.buffer.dtype.bytes * self._times(around, *region.shape, at=stmt)
            for access in visit.own_accesses(stmt):
                if access.buffer.scope == "global" and access.indices is not None:
                    threads = self._threads(around, access.indices)
                    self.bytes += access.buffer.dtype.bytes * threads * self._times(around, at=stmt)
            for inner in visit.bodies(stmt):
                self.visit(inner, (*around, stmt))

    def _threads(self, around: Sequence[Stmt], indices: Sequence[Expr]) -> int:
        if self._varying.isdisjoint(visit.variables(*indices)) or any(isinstance(s, ir.Parallel) for s in around):
            return 1
        counts = [math.prod(s.threads) for s in around if isinstance(s, ir.Kernel)]
        return [*counts, *(s.count for s in around if isinstance(s, ir.WarpRole))][-1]

    def _times(self, around: Sequence[Stmt], *extents: Expr, at: Stmt) -> int:
        return self._most(extents, at) * math.prod(map(self._trips, around))

    def _trips(self, stmt: Stmt) -> int:
        if isinstance(stmt, ir.Kernel):
            return self._most(stmt.grid, stmt)
        if isinstance(stmt, ir.Parallel):
            return self._most(stmt.extents, stmt)
        if isinstance(stmt, ir.For) and (step := ir.static(stmt.step)):
            distance = stmt.stop - stmt.start if step > 0 else stmt.start - stmt.stop
            return -(-self._most([distance], stmt) // abs(step))
        if isinstance(stmt, (ir.For, ir.Loop)):
            raise _unknown(stmt)
        return 1

    def _most(self, extents: Sequence[Expr], stmt: Stmt) -> int:
        for extent in extents:
            if not self._is_bounded(self._facts.simplify(extent)):
                raise _unknown(stmt)
        return math.prod(max(self._facts.bounds(extent)[1], 0) for extent in extents)

    def _is_bounded(self, expr: Expr) -> bool:
        """Whether its range comes of the program's constants, and not just of its type."""
        if isinstance(expr, ir.Op):
            return (any if expr.name == "min" else all)(map(self._is_bounded, expr.args))
        return isinstance(expr, ir.Const) or expr in self._bounded


def _unknown(stmt: Stmt) -> CompileError:
    return CompileError("the work here is known only at run time; analyse a program with constant sizes", stmt.loc)
