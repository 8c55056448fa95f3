"""A user's function of indices, as expressions and as a table of its values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.arrangements import Formula
from pytile.frontend.builder import active
from pytile.frontend.remap import Indices
from pytile.frontend.sizes import in_sizes
from pytile.frontend.values import Value, as_index, as_tuple
from pytile.irtools import points, visit

_NO_FORMULA = "a layout must give one or more indices, by arithmetic on its arguments and on sizes alone"


def traced(function: Callable[..., object], point: tuple[ir.Var, ...]) -> Indices:
    """A function's indices, as expressions. What it computes on the way is written into them."""
    builder = active.builder
    block = builder.open("call", runtime=False) if builder else None
    results = as_tuple(function(*(Value(var, block) for var in point)))
    places = tuple(as_index(place, "an index that a layout gives").use() for place in results)
    if builder and block:
        builder.close()
        for stmt in reversed(block.freeze()):
            if not isinstance(stmt, ir.Let):
                raise CompileError(_NO_FORMULA)
            places = tuple(visit.substitute(place, {stmt.var: stmt.value}) for place in places)
        expanded = [in_sizes(place, point) for place in places]
        places = () if None in expanded else tuple(filter(None, expanded))
    if not places:
        raise CompileError(_NO_FORMULA)
    return places


def formula_of(function: Callable[..., object], shape: Sequence[int]) -> Formula:
    if math.prod(shape) > 4 * points.MAX_TRIED:
        raise CompileError(f"a layout of {math.prod(shape):,} elements is too large for a tile")
    point = tuple(ir.Var(f"i{axis}") for axis in range(len(shape)))
    places = traced(function, point)
    if not points.follows_from(point, *places):
        raise CompileError("the layout of a tile or a loop must be arithmetic on its arguments and on constants")
    values = dict(zip(point, np.indices(shape, sparse=True), strict=True))
    tables = tuple(np.broadcast_to(points.index_values(place, values), shape).astype(np.int64) for place in places)
    if any(table.min() < 0 for table in tables):
        raise CompileError("a layout cannot give a negative index")
    return Formula(tuple(shape), point, places, tables)


def applied(formula: Formula, indices: Sequence[object]) -> tuple[Any, ...]:
    """A formula at the user's own numbers or run-time values."""
    given = [as_index(index, "an index") for index in indices]
    results = [Value(place) for place in formula.at([index.use() for index in given])]
    for result in results:
        result.derive(given)
    return tuple(known if (known := ir.static(result.expr)) is not None else result for result in results)
