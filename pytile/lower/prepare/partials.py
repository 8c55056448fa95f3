"""Refuse a program that takes a variable for the block's, when a parallel loop has left each thread its own.

    for i in Parallel(n): total += x[i]
    y[0] = total                                  (which of 128 partial sums?)

It is sound wherever the threads go on to combine their parts, or to keep them apart: by an atomic, by a shuffle,
or by storing each at a place of its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from pytile import ir
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Stmt
from pytile.irtools import dependence, visit
from pytile.irtools.arith import conjuncts
from pytile.irtools.dataflow import Flow
from pytile.lower.analysis.uniformity import diverges, varies
from pytile.lower.context import Context

Flows = list[tuple[object, object]]  # from a thread's variable or local to one that is computed from it


class _Placed(NamedTuple):
    """A statement, and those around it, outermost first."""

    stmt: Stmt
    around: Body

    @property
    def loop(self) -> ir.Parallel | None:
        return next((outer for outer in self.around if isinstance(outer, ir.Parallel)), None)


class _Shares(Flow[frozenset[object]]):
    """Which names hold something of what the `updates` left. A variable that is assigned anew holds none."""

    def __init__(self, updates: set[Stmt]) -> None:
        super().__init__()
        self.updates, self.users = updates, set[Stmt]()

    def transfer(self, stmt: Stmt, holding: frozenset[object]) -> frozenset[object]:
        if stmt in self.updates or not holding.isdisjoint(_sources(stmt)):
            self.users.add(stmt)
            return holding.union(_targets(stmt))
        return holding - {stmt.buffer} if isinstance(stmt, ir.Store) and stmt.buffer.shape == () else holding


def carried(body: Body) -> dict[Buffer, ir.Parallel]:
    """The threads' own variables that a parallel loop carries from point to point."""
    loops = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel) and not stmt.layout]
    return {
        buffer: loop
        for loop in loops
        for buffer in visit.written(loop.body)
        if buffer.scope == "local" and not buffer.scratch and buffer in dependence.inputs(loop)
    }


def check_partials(body: Body, ctx: Context) -> None:
    if not (updated := carried(body)) or ctx.user_threads == 1:
        return
    placed = list(_placed(body, ()))
    flows = [(source, target) for each in placed for target in _targets(each.stmt) for source in _sources(each.stmt)]
    flows += [(ctx.thread, p.stmt.result) for p in placed if isinstance(p.stmt, (ir.Atomic, ir.Call)) and p.stmt.result]
    for variable, loop in updated.items():
        parts = dependence.reached([variable], flows)
        updates = [p for p in placed if p.loop and isinstance(p.stmt, ir.Store) and p.stmt.buffer is variable]
        (shares := _Shares({update.stmt for update in updates})).forward(body, frozenset())
        uses = [p for p in placed if p.stmt in shares.users and not _targets(p.stmt)]
        mistakes = [use for use in uses if _takes_for_the_blocks(use, updates, parts, ctx)]
        if _is_blocks_own(variable, updates, flows, ctx):
            mistakes += [use for use in uses if _steers_the_block(use, updates, parts, flows, ctx)]
            mistakes += [use for use in uses if _stores_a_running_total(use, updates, parts)]
        if mistakes and not any(_combines(use) for use in uses if use not in mistakes):
            where = f" on line {loop.loc.line}" if loop.loc else ""
            raise CompileError(
                f"each thread has its own `{variable.name}`, which holds only that thread's share of the T.Parallel "
                f"loop{where}, and this takes it for the block's; use T.alloc_reducer, a reduction such as "
                "T.reduce_sum, T.cumsum, T.atomic_add, or a serial loop",
                mistakes[0].stmt.loc,
            )


def _placed(body: Body, around: Body) -> Iterator[_Placed]:
    for stmt in body:
        yield _Placed(stmt, around)
        for inner in visit.bodies(stmt):
            yield from _placed(inner, (*around, stmt))


def _sources(stmt: Stmt) -> list[object]:
    addressed = [access.buffer for access in visit.own_accesses(stmt) if access.reads]
    return [*dependence.sources(*visit.operands(stmt)), *addressed]


def _targets(stmt: Stmt) -> list[object]:
    """The thread's own names to which a statement passes its operands on."""
    if isinstance(stmt, ir.Store) and stmt.buffer.scope == "local":
        return [stmt.buffer]
    return [stmt.var] if isinstance(stmt, ir.Let) else []


def _combines(use: _Placed) -> bool:
    """Whether other threads may learn of a thread's part, after which the variable may well hold the total."""
    return isinstance(use.stmt, ir.Call) or (isinstance(use.stmt, ir.Store) and use.stmt.buffer.scope != "global")


def _takes_for_the_blocks(use: _Placed, updates: list[_Placed], parts: set[object], ctx: Context) -> bool:
    stmt, loop = use.stmt, use.loop
    if not isinstance(stmt, (ir.Store, ir.Atomic)) or not updates or any(u.loop is loop for u in updates):
        return False
    if stmt.value is None or parts.isdisjoint(dependence.sources(stmt.value)):
        return False
    sums = [update for update in updates if _accumulates(update, parts)]
    if loop is not None:
        return isinstance(stmt, ir.Store) and bool(sums) and not _may_gather(stmt, loop, sums, ctx)
    if all(update.loop and _points(update.loop) == 1 for update in updates):
        return False
    branches = [outer for outer in use.around if diverges(outer, ctx)]
    is_common = isinstance(stmt, ir.Store) and not branches and not varies(ctx, *stmt.indices)
    is_alone = any(_is_for_one_thread(branch, stmt, ctx) for branch in branches)
    return (is_common or is_alone) and any(_differs(update) for update in updates)


def _is_blocks_own(variable: Buffer, updates: list[_Placed], flows: Flows, ctx: Context) -> bool:
    """Whether nothing shows that the program means a variable to differ between threads."""
    return not _knows_thread([variable], flows, ctx) and not _follows_a_point(updates, ctx)


def _knows_thread(values: list[object], flows: Flows, ctx: Context) -> bool:
    return ctx.thread in dependence.reached(values, [(target, source) for source, target in flows])


def _steers_the_block(use: _Placed, updates: list[_Placed], parts: set[object], flows: Flows, ctx: Context) -> bool:
    """Whether a share decides where a store goes, or whether it happens, with nothing else to tell threads apart."""
    stmt = use.stmt
    if use.loop or not isinstance(stmt, (ir.Store, ir.If)):
        return False
    stores = [s for s in visit.walk([stmt]) if isinstance(s, ir.Store) and s.buffer.scope != "local"]
    stores = [store for store in stores if not _knows_thread(dependence.sources(*store.indices), flows, ctx)]
    adds = any(isinstance(u.stmt, ir.Store) and _is_sum(u.stmt.value) and _accumulates(u, parts) for u in updates)
    if isinstance(stmt, ir.Store):
        return bool(stores) and adds and not parts.isdisjoint(dependence.sources(*stmt.indices))
    # `if count > 0: flag[0] = 1` holds for the block if it does for any thread.
    tests = [test for test in conjuncts(stmt.condition) if not parts.isdisjoint(dependence.sources(test))]
    in_else = not set(stores).isdisjoint(visit.walk(stmt.otherwise))
    return bool(stores) and any(map(_differs, updates)) and (in_else or not all(_asks_for_any(t, adds) for t in tests))


def _stores_a_running_total(use: _Placed, updates: list[_Placed], parts: set[object]) -> bool:
    """Whether each point of a loop stores what the variable has gathered from the points before it."""
    first = next((update for update in updates if update.loop is use.loop), None)  # it carries, or starts afresh
    if not (first and isinstance(use.stmt, ir.Store) and _accumulates(first, parts)):
        return False
    if set(_sources(first.stmt)) <= parts:  # a count of the thread's own points
        return False
    return use.stmt.buffer.scope == "global" and not parts.isdisjoint(dependence.sources(use.stmt.value))


def _is_sum(value: Expr) -> bool:
    while isinstance(value, ir.Op) and value.name == "cast":
        value = value.args[0]
    return isinstance(value, ir.Op) and value.name in ("add", "sub", "mul")


def _asks_for_any(test: Expr, adds: bool) -> bool:
    """Whether a test of the total may come out as it does for some share. If the variable `adds`, few do."""
    if not isinstance(test, ir.Op):
        return True
    zeros = [isinstance(arg, ir.Const) and not arg.value for arg in test.args]
    if adds:
        return (test.name == "ne" and any(zeros)) or (test.name == "lt" and zeros[0])
    return not (test.name == "not" or (test.name == "eq" and any(zeros)))


def _accumulates(update: _Placed, parts: set[object]) -> bool:
    """Whether one element gathers something from several iterations."""
    store, loop = update.stmt, update.loop
    assert isinstance(store, ir.Store) and loop
    is_conditional = isinstance(update.around[-1], ir.If) and not parts.isdisjoint(_sources(update.around[-1]))
    gathers = is_conditional or not parts.isdisjoint(dependence.sources(store.value))
    moving = {var for var, extent in zip(loop.vars, loop.extents, strict=True) if ir.static(extent) != 1}
    addressed = visit.variables(*store.indices)
    return gathers and (addressed.isdisjoint(loop.vars) or not moving <= addressed) and _differs(update)


def _differs(update: _Placed) -> bool:
    """Whether what an update leaves depends on which iterations a thread ran."""
    store, loop = update.stmt, update.loop
    assert isinstance(store, ir.Store) and loop
    deciding = [store.value, *(test for outer in update.around for test in dependence.deciders(outer))]
    is_count = store.buffer in store.value.loaded
    return is_count or not visit.variables(*deciding).isdisjoint(visit.definitions([loop]))


def _points(loop: ir.Parallel) -> float:
    return math.prod(math.inf if (extent := ir.static(each)) is None else extent for each in loop.extents)


def _may_gather(store: ir.Store, loop: ir.Parallel, sums: list[_Placed], ctx: Context) -> bool:
    """Whether a later loop has one point for each thread's part, and so may mean that part."""
    if _points(loop) > ctx.user_threads:
        return False
    others: set[Buffer] = {buffer for buffer in store.value.loaded if buffer.scope != "local"}
    if _points(loop) == ctx.user_threads and not others:
        return True
    return _follows_a_point(sums, ctx) and all(update.loop and _points(update.loop) == _points(loop) for update in sums)


def _follows_a_point(updates: list[_Placed], ctx: Context) -> bool:
    """Where each thread has one point, a variable can follow that point through several steps."""
    repeats = len(updates) > 1 or any(isinstance(s, (ir.For, ir.Loop)) for u in updates for s in u.around)
    return repeats and all(update.loop and _points(update.loop) <= ctx.user_threads for update in updates)


def _is_for_one_thread(branch: Stmt, inner: Stmt, ctx: Context) -> bool:
    if not isinstance(branch, ir.If) or inner not in visit.walk(branch.then):
        return False
    low, high = ctx.facts.assuming(branch.condition).bounds(ctx.thread)
    return low == high
