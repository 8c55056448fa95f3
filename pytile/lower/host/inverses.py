"""Divide by a value of the host's with two multiplications, by an inverse that the host works out.

    y[i // n] = 0     ->     y[floordiv_by(i, n, n_high, n_low)] = 0

The GPU has no divider, and takes about twenty instructions. The inverse is 2^63 / |n|, rounded up, in two words.
"""

from __future__ import annotations

from pytile import ir
from pytile.core.dtypes import int64
from pytile.ir import Body, Expr, Op, Var
from pytile.irtools import visit
from pytile.irtools.arith import is_index
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_MOST_DIVISORS = 8  # each adds to the cost of a call
_BY_INVERSE = {"floordiv": "floordiv_by", "mod": "mod_by", "truncdiv": "floordiv_by", "truncmod": "mod_by"}
_BY_INVERSE |= {"long_floordiv": "floordiv_by", "long_mod": "mod_by"}


@lowering_pass(requires="operators", provides="inverses")
def multiply_by_inverses(body: Body, ctx: Context) -> Body:
    on_host = {var: value for value, var in ctx.scalars.items() if is_index(var.dtype)}

    def word(name: str, value: Expr) -> Var:
        return ctx.inverses.setdefault(value, Var(name, value.dtype))

    def by_inverse(node: Expr) -> Expr:
        if type(node) is not Op or not (name := _BY_INVERSE.get(node.name)):
            return node
        dividend, divisor = node.args
        if len(divisor.variables) != 1 or divisor.loaded or not divisor.variables <= on_host.keys():
            return node
        (var,), dtype = divisor.variables, node.dtype
        if not is_index(dtype) or any(each.dtype.is_float for each in visit.nodes(divisor)):  # a GPU rounds otherwise
            return node
        if node.name.startswith("trunc") and not (node.exact and ctx.facts.bounds(dividend)[0] >= 0):
            return node
        size = ir.op("abs", ir.cast(visit.substitute(divisor, on_host), int64))
        inverse = ir.op("add", ir.op("floordiv", ir.const(int64.max, int64), size), ir.const(1, int64))
        high, low = ir.cast(ir.op("shr", inverse, ir.const(32, int64)), dtype), ir.cast(inverse, dtype)
        if low not in ctx.inverses and len(ctx.inverses) >= 2 * _MOST_DIVISORS:
            return node
        return Op(name, (*node.args, word(f"{var.name}_high", high), word(f"{var.name}_low", low)), dtype, node.exact)

    def rewritten(expr: Expr) -> Expr:
        return expr if expr.variables.isdisjoint(on_host) else by_inverse(visit.map_children(expr, rewritten))

    return visit.map_exprs(body, rewritten) if on_host else body
