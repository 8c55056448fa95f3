"""The backward pass of a scan with a user's function, as one more scan.

With y[t] = combine(y[t - 1], x[t]), the whole gradient of y[t] is g[t] = dy[t] + J[t + 1] g[t + 1], where J takes a
gradient of `combine`'s results back to its earlier operands. That is a recurrence with matrices for gates.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import Value
from pytile.fusion.derivatives import COUNTS, SLOPES, Term
from pytile.irtools import combines, visit
from pytile.ops._floats import select
from pytile.ops._scan_operations import Operation, State, Step


class _Pullback:
    """One call of a scan's function, which takes gradients of its floats back to those of its operands."""

    def __init__(self, combine: ir.Combine, earlier: State, later: State) -> None:
        self._builder, given = current(), [T.bind(each).pure() for each in (*earlier, *later)]
        self._operands = [ir.Var("operand", each.dtype) for each in given]
        bindings, results = combines.applied(combine, self._operands)
        for binding in (*zip(self._operands, given), *bindings):
            self._builder.emit(ir.Let, *binding)
        self._values, self._results = dict(bindings), [each for each in results if each.dtype.is_float]

    def __call__(self, seeds: Sequence[Any]) -> list[Any]:
        """A seed of None is 0. The gradients are those of the earlier floats, and then those of the later."""
        terms: dict[ir.Expr, Term] = {}

        def add(node: ir.Expr, term: Term) -> None:
            if node.dtype.is_float and node.variables:
                term = term._replace(value=T.bind(dtypes.accumulator(node.dtype)(term.value)))
                terms[node] = terms[node].plus(term) if node in terms else term

        def pass_on(node: ir.Expr, term: Term) -> None:
            if not isinstance(node, ir.Op):
                return add(node, term)
            if node.name not in SLOPES:
                raise CompileError(f"`combine` makes a float by `{node.name}`, whose derivative is unknown")
            values = [Value(each, self._builder.block) for each in (node, *visit.children(node))]
            masks = COUNTS[node.name](*values) if node.name in COUNTS else [None] * len(node.args)
            for operand, slope, mask in zip(node.args, SLOPES[node.name](term.value, *values), masks):
                if slope is not None and operand.dtype.is_float and operand.variables:
                    pass_on(operand, Term(T.bind(slope), mask).within(term.mask))

        for result, seed in zip(self._results, seeds, strict=True):
            if seed is not None:
                add(result, Term(seed))
        for name, value in reversed(self._values.items()):
            if name in terms:
                pass_on(value, terms[name])
        floats = [each for each in self._operands if each.dtype.is_float]
        return [T.bind(terms[each].settled() if each in terms else each.dtype(0)) for each in floats]


class _Adjoint(Operation):
    """It runs against the scan, over J g. The state is a vector `v` and then the columns of `M`, for g -> M g + v.

    The operands are the gradients of the float results, the inputs, the results one step earlier, and whether a
    sequence of the scan starts here. The results are the gradients of the float inputs.
    """

    def __init__(self, combine: ir.Combine) -> None:
        self._combine, self._count = combine, len(combine.earlier)
        self._floats = sum(each.dtype.is_float for each in combine.earlier)
        counts = ("dy", self._floats), ("input", self._count), ("before", self._count), ("starts", 1)
        self.operands = tuple(f"{name}{at}" for name, count in counts for at in range(count))
        self.results = tuple(f"dx{at}" for at in range(self._floats))

    def carried(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        return *self.state(stored)[: self._floats], *map(dtypes.accumulator, stored[self._floats : -1]), stored[-1]

    def state(self, stored: Sequence[DType]) -> tuple[DType, ...]:
        return (dtypes.accumulator(*stored[: self._floats]),) * (self._floats * (self._floats + 1))

    def _pullback(self, elements: State) -> _Pullback:
        inputs, before = elements[self._floats :][: self._count], elements[-1 - self._count : -1]
        return _Pullback(self._combine, before, inputs)

    def lift(self, *elements: Any) -> State:
        back, size, dtype = self._pullback(elements), self._floats, elements[0].dtype
        units = [[dtype(1) if at == column else None for at in range(size)] for column in range(size)]
        return [dtype(each) for seeds in (elements[:size], *units) for each in back(seeds)[:size]]

    def combine(self, earlier: State, later: State) -> State:
        size = self._floats

        def times(vector: State, row: int) -> Any:
            products = [later[(1 + column) * size + row] * each for column, each in enumerate(vector)]
            return sum(products[1:], products[0])

        moved = [times(earlier[at : at + size], row) for at in range(0, len(earlier), size) for row in range(size)]
        return [each + later[at] if at < size else each for at, each in enumerate(moved)]

    def finish(self, step: Step) -> State:
        wholes = [select(step.is_first, dy, dy + more) for dy, more in zip(step.elements[: self._floats], step.before)]
        passed = self._pullback(step.elements)(wholes)[self._floats :]
        return [select(step.elements[-1], whole, whole.dtype(each)) for whole, each in zip(wholes, passed)]


@cache
def adjoint_of(operation: Any) -> Operation:
    return _Adjoint(operation.traced)
