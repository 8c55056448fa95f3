"""Make new graphs of a graph: its derivative in reverse mode and in forward mode, and its batched form.

Each is made of the same nodes, so it is compiled as any fusion is, and can be differentiated again. A derivative
computes anew the values that it needs, in float32 at least, and so reads nothing but the arguments.

    y = (x * bias).T        x: (8, 3), bias: (3,)   ->   dx = dy.T * bias, and the terms dy.T * x of dbias

A graph has no sums, so the gradient of a broadcast value keeps the shape that the value was broadcast to.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any, NamedTuple

import pytile.language as T
from pytile import ir
from pytile.core import dtypes
from pytile.core.operators import OPERATORS
from pytile.core.rounding import MODES
from pytile.errors import CompileError
from pytile.fusion.graph import (
    Argument,
    Constant,
    FusedArray,
    Graph,
    Permuted,
    Pointwise,
    converted,
    expanded,
    in_order,
)

Rule = Callable[..., tuple[Any, ...]]


def _zero(like: Any) -> Any:
    """The rules serve a kernel's scalars too."""
    return Constant(ir.const(0.0, like.dtype), like.shape) if isinstance(like, FusedArray) else like.dtype(0)


def _flat(d: Any, y: Any, *operands: Any) -> tuple[Any, ...]:
    return (_zero(d),) * len(operands)


def _shared_at_ties(d: Any, y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return (T.if_then_else(a == b, d * 0.5, d),) * 2


def _is_the_result(y: Any, *operands: Any) -> tuple[Any, ...]:
    return tuple((each == y) | (T.isnan(each) & T.isnan(y)) for each in operands)


_EXTREMA = ("min", "max", "min_nan", "max_nan", "min_first", "max_first")

# For each operator that gives floats: `d` times the slope of the result `y` along each operand. Both modes use these.
SLOPES: dict[str, Rule] = {
    "cast": lambda d, y, a: (d,),
    "select": lambda d, y, test, a, b: (None, d, d),
    "add": lambda d, y, a, b: (d, d),
    "sub": lambda d, y, a, b: (d, -d),
    "mul": lambda d, y, a, b: (d * b, d * a),
    "div": lambda d, y, a, b: (d / b, -(d * y) / b),
    "fma": lambda d, y, a, b, c: (d * b, d * a, d),
    "mod": lambda d, y, a, b: (d, -d * (a // b)),
    "fmod": lambda d, y, a, b: (d, d * T.round((y - a) / b)),
    "pow": lambda d, y, a, b: (d * (b * a ** (b - 1)), d * (y * T.log(a))),
    "neg": lambda d, y, a: (-d,),
    "abs": lambda d, y, a: (T.if_then_else(a < 0, -d, d),),
    "copysign": lambda d, y, a, b: (d * (T.copysign(1, a) * T.copysign(1, b)), _zero(d)),
    "exp": lambda d, y, a: (d * y,),
    "exp2": lambda d, y, a: (d * y * math.log(2),),
    "exp10": lambda d, y, a: (d * y * math.log(10),),
    "expm1": lambda d, y, a: (d * T.exp(a),),
    "log": lambda d, y, a: (d / a,),
    "log2": lambda d, y, a: (d / (a * math.log(2)),),
    "log10": lambda d, y, a: (d / (a * math.log(10)),),
    "log1p": lambda d, y, a: (d / (1 + a),),
    "sqrt": lambda d, y, a: (d / (2 * y),),
    "rsqrt": lambda d, y, a: (d * -0.5 * (y * y * y),),
    "erf": lambda d, y, a: (d * T.exp(-a * a) * (2 / math.sqrt(math.pi)),),
    "sin": lambda d, y, a: (d * T.cos(a),),
    "cos": lambda d, y, a: (-d * T.sin(a),),
    "tan": lambda d, y, a: (d * (1 + y * y),),
    "asin": lambda d, y, a: (d * T.rsqrt((1 - a) * (1 + a)),),
    "acos": lambda d, y, a: (-d * T.rsqrt((1 - a) * (1 + a)),),
    "atan": lambda d, y, a: (d / (1 + a * a),),
    "atan2": lambda d, y, a, b: (d * b / (a * a + b * b), -d * a / (a * a + b * b)),
    "sinh": lambda d, y, a: (d * T.cosh(a),),
    "cosh": lambda d, y, a: (d * T.sinh(a),),
    "tanh": lambda d, y, a: (d * (1 - y * y),),
    "asinh": lambda d, y, a: (d * T.rsqrt(a * a + 1),),
    "acosh": lambda d, y, a: (d * T.rsqrt((a - 1) * (a + 1)),),
    "atanh": lambda d, y, a: (d / ((1 - a) * (1 + a)),),
    "1 / (1 + exp)": lambda d, y, a: (d * (y * (y - 1)),),
    **dict.fromkeys(_EXTREMA, _shared_at_ties),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "floordiv"), _flat),
    "fast_rcp": lambda d, y, a: (-d * y * y,),
    "squared_exp2": lambda d, y, a: (d * y * math.log(4),),
}
# An operator that only rounds in another way has the same slope.
SLOPES |= {
    variant: rule
    for name, rule in SLOPES.items()
    for variant in (f"fast_{name}", f"flushed_{name}", *(f"{name}_{mode}" for mode in MODES))
    if variant in OPERATORS
}

# Where each operand counts at all. Elsewhere nothing passes, not even the NaN of a side that was not chosen.
COUNTS: dict[str, Rule] = {
    "select": lambda y, test, a, b: (None, test, ~test),
    "abs": lambda y, a: (a != 0,),
    "copysign": lambda y, a, b: (a != 0, None),
    "pow": lambda y, a, b: ((a != 0) | (b != 0), (a != 0) | (b < 0)),
    "atan2": lambda y, a, b: ((a != 0) | (b != 0),) * 2,
    **dict.fromkeys(_EXTREMA, _is_the_result),
}


class Derived(NamedTuple):
    """A derivative's graph, and how it joins the graph that it came from.

    Its arguments are the gradients or tangents at `seeds`, and then those at `reads`. `owners` has the position of the
    argument, or of the output, whose derivative each of its outputs is a term of.
    """

    graph: Graph
    seeds: list[int]
    reads: list[int]
    owners: list[int]


class Term(NamedTuple):
    """Part of a derivative: `value` where `mask` holds, or everywhere if there is none, and else 0."""

    value: FusedArray
    mask: FusedArray | None = None

    def settled(self) -> FusedArray:
        return self.value if self.mask is None else T.if_then_else(self.mask, self.value, 0)

    def plus(self, other: Term) -> Term:
        mask = None if self.mask is None or other.mask is None else self.mask | other.mask
        return Term(self.settled() + other.settled(), mask)

    def within(self, mask: FusedArray | None) -> Term:
        return self if mask is None else Term(self.value, mask if self.mask is None else self.mask & mask)


def reverse(graph: Graph, wanted: Collection[int], seeded: Collection[int]) -> Derived:
    """The gradients of the `wanted` arguments, given those of the `seeded` outputs."""
    nodes, varying = _varying(graph, wanted, seeded)
    terms: dict[int, dict[tuple[int, ...], Term]] = {serial: {} for serial in varying}  # by node, and then by shape

    def add(node: FusedArray, term: Term) -> None:
        term, known = Term(_wide(term.value, node), term.mask), terms[node.serial]
        known[term.value.shape] = known[term.value.shape].plus(term) if term.value.shape in known else term

    outputs = {at: graph.outputs[at] for at in seeded if graph.outputs[at].serial in varying}
    seeds = {at: _seed(graph, f"gradient[{at}]", output) for at, output in outputs.items()}
    for at, output in outputs.items():
        add(output, Term(seeds[at]))
    for node in reversed(nodes):
        for term in terms[node.serial].values():
            if isinstance(node, Permuted):
                back, shape = [node.order.index(axis) for axis in range(node.ndim)], term.value.shape
                mask = None if term.mask is None else _permuted_last(expanded(term.mask, shape), back)
                add(node.operands[0], Term(_permuted_last(term.value, back), mask))
            elif isinstance(node, Pointwise):
                for operand, part in _chain(node, term.value):
                    if operand.serial in varying:
                        add(operand, part.within(term.mask))
    results = []
    for at in wanted:
        argument = graph.arguments[at]
        parts = [term.settled() for term in terms[argument.serial].values()]
        is_whole = [part.shape for part in parts] == [argument.shape]  # or it is rounded once it has been summed
        results += [(at, converted(part, argument.dtype) if is_whole else part) for part in parts]
    return _derived(graph, seeds, results)


def forward(graph: Graph, seeded: Collection[int]) -> Derived:
    """The tangents of the outputs, given those of the `seeded` arguments."""
    nodes, _ = _varying(graph, seeded, range(len(graph.outputs)))
    seeds = {at: _seed(graph, f"tangent[{at}]", graph.arguments[at]) for at in seeded}
    tangents = {graph.arguments[at].serial: _wide(seed, seed) for at, seed in seeds.items()}
    for node in nodes:
        if isinstance(node, Permuted):
            tangents[node.serial] = Permuted(tangents[node.operands[0].serial], node.order)
        elif isinstance(node, Pointwise):
            given = [(at, tangents[each.serial]) for at, each in enumerate(_rule(node)[1]) if each.serial in tangents]
            total = reduce(operator.add, [_chain(node, tangent)[at][1].settled() for at, tangent in given])
            tangents[node.serial] = expanded(_wide(total, node), node.shape)
    outputs = [(at, each) for at, each in enumerate(graph.outputs) if each.serial in tangents]
    return _derived(graph, seeds, [(at, converted(tangents[each.serial], each.dtype)) for at, each in outputs])


def batched(graph: Graph, positions: Collection[int], size: int) -> Graph:
    """The graph for `size` calls that differ in the arguments at `positions`.

    Those, and whatever depends on them, have the batch as their first axis, and then as many of extent 1 as keep it
    ahead of every other array's axes.
    """
    nodes = in_order([*graph.arguments, *graph.outputs])
    rank = max(node.ndim for node in nodes)

    def shape(node: FusedArray) -> tuple[int, ...]:
        return size, *[1] * (rank - node.ndim), *node.shape

    arguments = [
        Argument(each.label, shape(each), each.dtype) if at in positions else each
        for at, each in enumerate(graph.arguments)
    ]
    new: dict[int, FusedArray] = {graph.arguments[at].serial: arguments[at] for at in positions}
    for node in nodes:
        if any(each.serial in new for each in node.operands):
            operands = [new.get(each.serial, each) for each in node.operands]
            if isinstance(node, Permuted):
                new[node.serial] = _permuted_last(operands[0], list(node.order))
            elif isinstance(node, Pointwise):
                new[node.serial] = Pointwise(node.name, operands, node.dtype, shape(node))
    return Graph(arguments, [new.get(each.serial, each) for each in graph.outputs])


def _varying(graph: Graph, arguments: Collection[int], outputs: Collection[int]) -> tuple[list[FusedArray], set[int]]:
    """The nodes, in order, through which these outputs vary with these arguments; and all such serials."""
    varying = {graph.arguments[at].serial for at in arguments}
    nodes, bits = in_order([graph.outputs[at] for at in outputs]), set[int]()
    for node in nodes:
        sources = {each.serial for each in node.operands}
        is_reinterpreted = isinstance(node, Pointwise) and node.name == "reinterpret"
        if sources & bits or (is_reinterpreted and sources & varying):
            bits.add(node.serial)
        if node.dtype.is_float and is_reinterpreted and node.serial in bits:
            raise CompileError(
                "this fusion makes a float of another's bits with T.reinterpret, so its derivative is unknown; "
                "give it one with pytile.torch.custom_op or jax.custom_vjp, or detach() the argument"
            )
        if node.dtype.is_float and sources & varying:
            varying.add(node.serial)
    return [node for node in nodes if node.serial in varying], varying


def _rule(node: Pointwise) -> tuple[str, list[FusedArray]]:
    """A sigmoid is differentiated whole. Step by step, its `exp` would overflow and give 0 times infinity."""
    match node:
        case Pointwise("div", [Constant() as top, Pointwise("add", [a, b])]) if top.value.value == 1:
            for one, power in ((a, b), (b, a)):
                if isinstance(one, Constant) and one.value.value == 1 and isinstance(power, Pointwise):
                    if power.name == "exp":
                        return "1 / (1 + exp)", list(power.operands)
    return node.name, list(node.operands)


def _chain(node: Pointwise, d: FusedArray) -> list[tuple[FusedArray, Term]]:
    """Each operand of the node, with `d` times the node's slope along it."""
    name, operands = _rule(node)
    values = [_wide(each, each) if each.dtype.is_float else each for each in (node, *operands)]
    masks = COUNTS[name](*values) if name in COUNTS else [None] * len(operands)
    return list(zip(operands, map(Term, SLOPES[name](d, *values), masks), strict=True))


def _wide(value: FusedArray, like: FusedArray) -> FusedArray:
    """`value` in the dtype that carries the derivatives of `like`."""
    return converted(value, dtypes.accumulator(like.dtype))


def _permuted_last(array: FusedArray, order: list[int]) -> FusedArray:
    extra = array.ndim - len(order)
    return Permuted(array, [*range(extra), *(extra + axis for axis in order)])


def _seed(graph: Graph, name: str, like: FusedArray) -> Argument:
    while name in (each.label for each in graph.arguments):  # which may be the seeds of an earlier derivative
        name = f"d{name}"
    return Argument(name, like.shape, like.dtype)


def _derived(graph: Graph, seeds: Mapping[int, Argument], results: list[tuple[int, FusedArray]]) -> Derived:
    outputs = [result for _, result in results]
    used = {node.serial for node in in_order(outputs)}
    reads = [at for at, argument in enumerate(graph.arguments) if argument.serial in used]
    arguments = [*seeds.values(), *(graph.arguments[at] for at in reads)]
    return Derived(Graph(arguments, outputs), list(seeds), reads, [owner for owner, _ in results])
