"""Whether threads keep to elements of their own in an access that they repeat, found by trying every thread and trip.

    for n in unrolled(64):
        s[tid // 32 * 16 + n % 4 // 2 * 8 + tid % 32 // 4, n // 4 * 8 + tid % 4 * 2 + n % 2] = c[n]

Indices like these, of an accumulator's layout, are beyond what linear forms can tell apart.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytile.ir import Expr, Var
from pytile.lower.analysis.address import index_values
from pytile.lower.analysis.uniformity import differ
from pytile.lower.context import Context

_MOST_POINTS = 1 << 17


def has_one_owner(indices: Sequence[Expr], in_loops: set[Var], ctx: Context) -> bool:
    """What is the same in every thread and trip cancels. An axis that cannot be tried tells nothing apart."""
    ranges = {ctx.thread: range(ctx.threads)}
    axes: list[dict[Expr, int]] = []
    for index in indices:
        terms = {
            atom: factor
            for atom, factor in ctx.facts.linear(index).terms.items()
            if atom.loaded or atom.variables & in_loops or differ(ctx, atom.variables)
        }
        bounds = {var: ctx.facts.bounds(var) for atom in terms for var in atom.variables}
        wider = {var: range(low, min(high, low + _MOST_POINTS) + 1) for var, (low, high) in bounds.items()} | ranges
        if not any(atom.loaded for atom in terms) and math.prod(map(len, wider.values())) <= _MOST_POINTS:
            ranges = wider
            axes += [terms] if terms else []
    if not any(ctx.thread in atom.variables for terms in axes for atom in terms):
        return False
    points = dict(zip(ranges, np.meshgrid(*map(np.array, ranges.values()), indexing="ij", sparse=True), strict=True))
    # An index wraps at 32 bits at the narrowest, so two that differ there differ anyhow.
    places = [
        sum(index_values(atom, points).astype(np.uint32) * np.uint32(factor % 2**32) for atom, factor in terms.items())
        for terms in axes
    ]
    threads, *columns = (each.reshape(-1) for each in np.broadcast_arrays(points[ctx.thread], *places))
    order = np.lexsort(columns)
    same_element = np.logical_and.reduce([np.diff(column[order]) == 0 for column in columns])
    return not np.diff(threads[order])[same_element].any()
