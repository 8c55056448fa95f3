"""Start the blocks with the longest GEMM loops first, so that the last to end are short.

    with Kernel(32, 128) as (bx, by):             column, row = the block's place in panels of 8 rows
        for k in range(bx + 1): ...       ->      for k in range(32 - column): ...

Where the trips follow the first block index, as under a causal mask, a grid in its own order ends with a long block
that runs alone. Here the blocks of a few rows go together, the longest of each row first. More rows would even the
work out better, but rows seldom share operands, and L2 would not hold those of many.
"""

from __future__ import annotations

from pytile import ir
from pytile.core import dtypes
from pytile.ir import Body, Expr, Var
from pytile.irtools import visit
from pytile.irtools.grids import in_panels
from pytile.lower.analysis.blocks import are_independent
from pytile.lower.analysis.shapes import most_blocks
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_ROWS = 8
_MOST_BLOCKS = 1 << 27  # in a plane of the grid, so that their numbers fit an int32


@lowering_pass(requires="indices", provides="block_order", on=ir.Gemm, switches="longest_first")
def start_longest_first(body: Body, ctx: Context) -> Body:
    kernel, facts = ctx.kernel, ctx.facts
    if kernel.panel or kernel.cluster > 1 or kernel.cooperative or not are_independent(body):
        return body
    extents = [ir.index_op("max", extent, 1) for extent in kernel.grid]
    if most_blocks(kernel, facts) <= ctx.target.sm_count:
        return body
    values = {s.var: s.value for s in visit.walk(body) if isinstance(s, ir.Let) and s.var.dtype.is_integer}
    loops = (s for s in visit.walk(body) if isinstance(s, ir.For) and s.step == ir.const(1, s.step.dtype))
    lengths = [ir.op("sub", loop.stop, loop.start) for loop in loops if visit.contains(loop.body, ir.Gemm)]
    slopes = {_slope(length, kernel.blocks[0], values) for length in lengths} - {0}
    if slopes not in ({1}, {-1}):
        return body
    x, *others = (facts.simplify(ir.cast(extent, dtypes.int64)) for extent in extents)
    places: list[Expr] = [ir.cast(block, dtypes.int64) for block in kernel.blocks[:2]]
    if others:
        if facts.bounds(x * others[0])[1] < _MOST_BLOCKS:
            x, others[0], *places = (facts.simplify(ir.cast(e, dtypes.int32)) for e in (x, others[0], *places))
        places = in_panels(places[1] * x + places[0], x, others[0], _ROWS, "row")
    elif slopes == {-1}:
        return body
    places[0] = x - 1 - places[0] if slopes == {1} else places[0]
    lets = []
    for block, place in zip(kernel.blocks, places):
        lets.append(let := ir.Let(Var(block.name, block.dtype), ir.cast(facts.simplify(place), block.dtype)))
        facts.declare(let.var, *facts.bounds(block))
        facts.fix(let.var)  # the grid says more of its range than its value does
    ctx.remark("longest-first", kernel.loc, f"the blocks whose `{kernel.blocks[0].name}` gives more trips start first")
    return *lets, *visit.substitute_in(body, {block: let.var for block, let in zip(kernel.blocks, lets)})


def _slope(value: Expr, block: Var, values: dict[Var, Expr]) -> int | None:
    """1 if a value rises with a block's index, -1 if it falls, 0 if it stays, and None if that is not plain."""
    if isinstance(value, Var):
        return 1 if value is block else _slope(values[value], block, values) if value in values else 0
    if value.dtype is dtypes.bool_:  # which adds at most one, as in a quotient that is rounded up
        return 0
    slopes = [_slope(child, block, values) for child in visit.children(value)]
    if all(slope == 0 for slope in slopes):
        return 0
    if None in slopes or not isinstance(value, ir.Op):
        return None
    signs = [1] * len(slopes)
    if value.name == "sub":
        signs = [1, -1]
    elif value.name in ("mul", "floordiv", "truncdiv", "shr"):
        constants = [ir.static(arg) or 0 for arg in value.args]
        if not (factor := constants[1] or (constants[0] if value.name == "mul" else 0)):
            return None
        signs = [1 if factor > 0 else -1] * 2
    elif value.name not in ("add", "min", "max", "cast"):
        return None
    ways = {sign * slope for sign, slope in zip(signs, slopes, strict=True) if slope}
    return ways.pop() if len(ways) == 1 else None
