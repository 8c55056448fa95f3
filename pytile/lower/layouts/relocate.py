"""Run a loop over a part of a fragment where that part lies, whatever its layout and wherever the part begins.

for j in Parallel(64):              for i, j in Parallel(128, 64), as `f` is laid out:
    y[j] = f[k, j]          ->          if i == k: y[j] = f[i, j]
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core.layout import Layout
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index
from pytile.lower import build
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.axis_checks import axis_checks
from pytile.lower.context import Context
from pytile.lower.layouts.spread import Site


class Relocated(NamedTuple):
    """`share` is the part of the new loop's slots in which a thread has work. The emulator's `checks` come first."""

    loop: ir.Parallel
    share: float
    checks: tuple[Stmt, ...]


def relocated(site: Site, fragment: Buffer, held: Layout, ctx: Context) -> Relocated | None:
    """If each point uses one element, and no two the same, by indices that each step with one variable or none."""
    loop, facts = site.loop, ctx.facts
    at, *others = {access.indices for access in visit.accesses(loop.body) if access.buffer is fragment}
    if (
        others
        or not at
        or loop.layout
        or loop.reductions
        or loop.asynchronous
        or (held.replicas > 1 and not site.may_replicate)
    ):
        return None
    if (
        not visit.is_pure(*at)
        or visit.variables(*at) & visit.definitions(loop.body)
        or not all(is_index(i.dtype) for i in at)
    ):
        return None
    is_certain = any(access.buffer is fragment for _, access in visit.certain_accesses(loop.body))
    if not is_certain and next(axis_checks(fragment, at, ir.TRUE, facts), None):
        return None  # a point whose element does not exist must still run
    walks: dict[Var, tuple[int, int]] = {}  # each variable's axis, and its step there
    for axis, index in enumerate(at):
        for var in (names := [var for var in loop.vars if var in index.variables]):
            if len(names) > 1 or var in walks or not (step := step_along(facts.linear(index), var)):
                return None
            walks[var] = axis, step
    if any(var not in walks and extent > 1 for var, extent in zip(loop.vars, site.shape, strict=True)):
        return None
    first = {var: ir.const(0, var.dtype) for var in loop.vars}
    origin = [facts.simplify(visit.substitute(index, first)) for index in at]

    def body(element: tuple[Expr, ...]) -> Body:
        point, tests = (
            dict[Var, Expr](first),
            {axis: ir.equal(e, o) for axis, (e, o) in enumerate(zip(element, origin))},
        )
        for var, (axis, step) in walks.items():
            distance = element[axis] - origin[axis] if step > 0 else origin[axis] - element[axis]
            point[var] = facts.simplify(ir.cast(distance // abs(step), var.dtype))
            tests[axis] = ir.all_of(ir.index_op("le", 0, distance), ir.equal(distance % abs(step), 0))
        inside = ir.all_of(*tests.values(), *map(ir.less, map(point.__getitem__, loop.vars), loop.extents))
        own = visit.redirect(loop.body, lambda buffer, indices: (buffer, element if buffer is fragment else indices))
        return build.when(facts.simplify(inside), visit.substitute_in(own, point))

    reach = {axis: site.shape[loop.vars.index(var)] * abs(step) for var, (axis, step) in walks.items()}
    share = math.prod(min(n, -(-reach.get(axis or 0, 1) // stride)) / n for n, axis, stride in held.slots)
    last = {var: extent - 1 for var, extent in zip(loop.vars, loop.extents, strict=True)}
    ends = (origin, [visit.substitute(index, last) for index in at]) if ctx.emulated else ()
    runs = ir.all_of(*(ir.less(0, extent) for extent in loop.extents))
    checks = tuple(replace(check, loc=loop.loc) for end in ends for check in axis_checks(fragment, end, runs, facts))
    return Relocated(build.parallel(ctx, fragment.shape, body, loop.loc, held), share, checks)
