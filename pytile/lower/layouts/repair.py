"""Give every access to a fragment a register of its own thread, or an element of shared memory.

    for k in range(4):                       for k in unrolled(4):
        for i in Parallel(256):                  for i in Parallel(256):
            y[i] += f[k, i] + g[at[i]]  ->           y[i] += f[k, i] + g_shared[at[i]]

`conflicts` says which way each access takes, `routes` writes the selects and shuffles, and `staging` the copies.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from pytile import ir
from pytile.core.layout import Layout
from pytile.ir import Body, Buffer, Stmt, Var
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.layouts.conflicts import Conflicts, Plan, Unit
from pytile.lower.layouts.routes import Routing
from pytile.lower.layouts.staging import Staged, Stager
from pytile.lower.passes import lowering_pass


@lowering_pass(
    requires="inferred_layouts", analyses="uniformity", provides="layouts own_elements staging_tiles", per_role=True
)
def repair_conflicts(body: Body, ctx: Context) -> Body:
    ctx.layouts.update(ctx.inferred_layouts)
    units: dict[Stmt, Staged] = {}
    moved: set[Buffer] = set()
    picking: set[Var] = set()  # the variables that pick a register
    for stmt, plan in _plans(body, ctx).items():
        routing = Routing(stmt, plan.routes, ctx)
        stmts = visit.rewrite(routing.stmts, lambda stmt, plan=plan: _in_registers(stmt, plan))  # type: ignore[misc]
        units[stmt] = Staged(plan.staged, (*routing.before, *stmts))
        moved.update(plan.indirect)
        picking |= routing.picking

    def finish(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.For) and stmt.var in picking and stmt.kind in ("serial", "batched"):
            return (replace(stmt, kind="unrolled", body=visit.rewrite(stmt.body, finish)),)
        # What moves may include elements that the program has not written yet.
        return (replace(stmt, zeroed=True),) if isinstance(stmt, ir.Allocate) and stmt.buffer in moved else None

    return visit.rewrite(Stager(units, ctx).block(body, {}), finish) if units else body


def _plans(body: Body, ctx: Context) -> dict[Stmt, Plan]:
    """A loop of scalar code stages a fragment for all of its statements, or for none."""
    conflicts = Conflicts(body, ctx)
    staged: dict[Stmt, set[Buffer]] = {}

    def plan(unit: Unit) -> Plan:
        run = unit.stmt.layout if isinstance(unit.stmt, ir.Parallel) and isinstance(unit.stmt.layout, Layout) else None
        shared = staged.setdefault(unit.scalar_loop, set()) if unit.scalar_loop else set()
        shared.update((found := conflicts.plan(unit, run, ctx.layouts, shared)).staged)
        return found

    plans = {unit.stmt: plan(unit) for unit in conflicts.units}
    plans |= {unit.stmt: plan(unit) for unit in conflicts.units if unit.scalar_loop and staged[unit.scalar_loop]}
    return {stmt: plan for stmt, plan in plans.items() if plan.staged or plan.routes}


def _in_registers(stmt: Stmt, plan: Plan) -> Body | None:
    """An element that only its own thread updates needs no atomic."""
    if not isinstance(stmt, ir.Atomic) or stmt.buffer.scope != "fragment" or stmt.buffer in plan.staged:
        return None
    assert stmt.value is not None
    value = ir.op(stmt.kind, ir.Load(stmt.buffer, stmt.indices), stmt.value)
    return (ir.Store(stmt.buffer, stmt.indices, value, loc=stmt.loc),)
