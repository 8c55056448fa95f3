"""Write barriers into a body, where all the threads that they wait for come.

if tid < 7:                     taken = tid < 7
    s[tid] = 1                  if taken: s[tid] = 1
    (barrier)           ->      barrier
    y[tid] = s[6 - tid]         if taken: y[tid] = s[6 - tid]
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import negate
from pytile.lower.analysis.uniformity import parts_warps
from pytile.lower.build import guarded
from pytile.lower.context import Context
from pytile.lower.sync.trial import Scope
from pytile.lower.sync.warp_scope import is_warp_loop


class Plan(NamedTuple):
    """The barriers `before` statements, those that `split` stores, and the `scopes` that pipelines' own ones need."""

    before: dict[Stmt, Scope]
    split: dict[Stmt, Scope]
    scopes: dict[Stmt, Scope]
    parts: Callable[[Stmt], bool]  # whether threads may go different ways through a statement


def merged_half(store: ir.Store) -> ir.Op | None:
    """Of a store to half a byte: what puts the value there. It must stay in the store, which may become atomic."""
    return store.value if isinstance(store.value, ir.Op) and store.value.name == "with_nibble" else None


class Inserter:
    def __init__(self, plan: Plan, ctx: Context) -> None:
        self.plan, self.ctx, self.inserted = plan, ctx, list[Stmt]()

    def barrier(self, before: Stmt, scope: Scope) -> Stmt:
        barrier = ir.Barrier(loc=before.loc) if scope is Scope.BLOCK else ir.Call("sync_warp", loc=before.loc)
        self.inserted.append(barrier)
        return barrier

    def must_open(self, branch: Stmt, barriers: list[Stmt]) -> bool:
        """Whether some threads that these barriers wait for may stay out of a branch."""
        if not barriers or not self.plan.parts(branch):
            return False
        return visit.contains(barriers, ir.Barrier) or parts_warps(branch, self.ctx)

    def block(self, body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            result += [self.barrier(stmt, self.plan.before[stmt])] if stmt in self.plan.before else []
            if (scope := self.plan.scopes.get(stmt, Scope.BLOCK)) is not Scope.BLOCK:
                result += [self.barrier(stmt, scope)] if scope else []
                continue
            count = len(self.inserted)
            new = stmt if isinstance(stmt, ir.BLOCK_WIDE) else visit.map_bodies(stmt, self.block)
            if isinstance(new, ir.For) and new.kind in ("vector", "async") and len(self.inserted) > count:
                new = replace(new, kind="unrolled")  # its lanes have an order
            if is_warp_loop(stmt) and self.plan.parts(stmt):  # which whole warps reach, under any branch
                del self.inserted[count:]
            if isinstance(new, ir.If) and self.must_open(stmt, self.inserted[count:]):
                result += self.opened(new, ir.TRUE)
            else:
                result += self.split_store(new) if isinstance(new, ir.Store) and stmt in self.plan.split else [new]
        return tuple(result)

    def under(self, condition: Expr, body: Body) -> Iterable[Stmt]:
        """The statements, with all threads reaching the inserted barriers and the rest under `condition`."""
        for stmt in body:
            jumps = visit.jumps_out([stmt])  # from a loop that holds a barrier, which all must leave together
            if not jumps and set(self.inserted).isdisjoint(visit.walk([stmt])):
                yield from guarded(stmt, condition)
            elif not jumps and isinstance(stmt, ir.If):
                yield from self.opened(stmt, condition)
            else:
                yield visit.map_bodies(stmt, lambda inner: self.under(condition, inner))

    def opened(self, branch: ir.If, condition: Expr) -> Iterable[Stmt]:
        taken = Var("taken", dtypes.bool_)
        yield ir.Let(taken, ir.all_of(condition, branch.condition), loc=branch.loc)
        yield from self.under(taken, branch.then)
        yield from self.under(ir.all_of(condition, negate(taken)), branch.otherwise)

    def split_store(self, store: ir.Store) -> Body:
        """Have every thread read before any writes."""
        merge = merged_half(store)
        operands = (*store.indices, *(merge.args[1:] if merge else [store.value]))
        held = {expr: Var("value", expr.dtype) for expr in operands if not visit.is_pure(expr)}
        lets = [ir.Let(var, expr, loc=store.loc) for expr, var in held.items()]
        settled = visit.map_operands(store, lambda expr: held.get(expr, expr))
        if merge:
            halves = (held.get(expr, expr) for expr in merge.args[1:])
            settled = replace(settled, value=ir.op(merge.name, ir.Load(store.buffer, settled.indices), *halves))
        return (*lets, self.barrier(store, self.plan.split[store]), settled)
