"""Accesses that fill a run between them, such as `x[2 * i]` and `x[2 * i + 1]`. `threads/neighbours` joins them."""

from __future__ import annotations

from pytile import ir
from pytile.ir import Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index
from pytile.lower.analysis.address import step_along, vector_width
from pytile.lower.context import Context
from pytile.target import VECTOR_BYTES


def loop_width(access: ir.Access, loop: ir.Parallel, var: Var, ctx: Context) -> int:
    """How many points along `var` it takes for an access and its fellows to make a whole vector; 0 if they do not."""
    buffer, indices = access.buffer, access.indices
    if not indices or var not in indices[-1].variables or not is_index(indices[-1].dtype):
        return 0
    form = ctx.facts.linear(indices[-1])
    step, most = step_along(form, var) or 0, VECTOR_BYTES // buffer.dtype.bytes
    if step < 2 or most % step or var in visit.variables(*indices[:-1]):
        return 0
    made = (each for _, each in visit.certain_accesses(loop.body)) if access.writes else visit.accesses(loop.body)
    fellows = (
        ctx.facts.linear(each.indices[-1])
        for each in made
        if each.indices and (each.buffer, each.writes, each.indices[:-1]) == (buffer, access.writes, indices[:-1])
    )
    start = form.constant - form.constant % step
    if not {each.constant for each in fellows if each.terms == form.terms} >= set(range(start, start + step)):
        return 0
    first = form.without(var).build(indices[-1].dtype) + (start - form.constant)
    points = vector_width(buffer, (*indices[:-1], first + var), var, ctx) // step
    return points if points and ctx.facts.linear(loop.extents[loop.vars.index(var)]).content % points == 0 else 0
