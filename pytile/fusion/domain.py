"""Lay a graph over an iteration space, where permutations and broadcasts are only strides.

    (x + bias).permute(0, 2, 3, 1)          extents (8, 35, 3)
    x: (8, 3, 5, 7), bias: (3, 1, 1)   ->   x (105, 1, 35), bias (0, 0, 1), out (105, 3, 1)

Axes of extent 1 go, and axes that are neighbours in every tensor become one.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, permutations
from typing import NamedTuple

from pytile import ir
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend import TensorSpec
from pytile.fusion.graph import TOO_LARGE, Argument, Constant, FusedArray, Graph, Permuted, Pointwise
from pytile.runtime.library import dense_strides
from pytile.target import VECTOR_BYTES

_MAX_STEPS = 30_000  # of all the domains
_MAX_SEARCHED = 50_000  # arrays, in looking for reads that outputs could share

Axes = tuple[int | None, ...]  # the domain's axis for each of an array's; None where the extent is 1


class Parameter(NamedTuple):
    """A run-time argument. A scalar has no `spec`. `aligned` says whether an array starts on a vector's boundary."""

    name: str
    dtype: DType
    spec: TensorSpec | None = None
    aligned: bool = True


@dataclass(frozen=True)
class Operand:
    """A tensor as the domain sees it. `position` counts among the parameters, or among the outputs."""

    position: int
    is_output: bool
    dtype: DType
    strides: tuple[int, ...]  # along each of the domain's axes; 0 where it is broadcast
    starts_aligned: bool = True

    @property
    def axes(self) -> list[int]:
        """The axes along which it varies, from the outermost in memory to the innermost."""
        varying = (axis for axis, stride in enumerate(self.strides) if stride)
        return sorted(varying, key=lambda axis: -abs(self.strides[axis]))

    @property
    def inner(self) -> int | None:
        return self.axes[-1] if self.axes else None

    @property
    def vector(self) -> int:
        """The elements in the widest access."""
        return VECTOR_BYTES // self.dtype.bytes

    @property
    def has_aligned_rows(self) -> bool:
        """Whether every row is contiguous, and starts on a vector's boundary."""
        *pitches, step = (self.strides[axis] for axis in self.axes)
        return self.starts_aligned and step == 1 and all(pitch > 0 and pitch % self.vector == 0 for pitch in pitches)


class Step(NamedTuple):
    """An operator on the values of earlier steps."""

    name: str
    dtype: DType
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Domain:
    """The work of one launch. A step is a read of an operand, the scalar at a position, a constant or an operator."""

    extents: tuple[int, ...]
    steps: tuple[Operand | int | ir.Const | Step, ...]
    results: dict[Operand, int]  # the step whose value each output gets

    @property
    def size(self) -> int:
        return math.prod(self.extents)

    @property
    def inputs(self) -> list[Operand]:
        return list(dict.fromkeys(step for step in self.steps if isinstance(step, Operand)))

    @property
    def outputs(self) -> list[Operand]:
        return list(self.results)

    @property
    def operands(self) -> list[Operand]:
        return self.inputs + self.outputs

    def bytes_of(self, operand: Operand) -> int:
        return operand.dtype.bytes * math.prod(self.extents[axis] for axis in operand.axes)

    def continues(self, operand: Operand, outer: int, inner: int) -> bool:
        """Whether in memory a step along `outer` follows the last element along `inner`."""
        return operand.strides[outer] == operand.strides[inner] * self.extents[inner]


def domains(graph: Graph, parameters: Sequence[Parameter]) -> list[Domain]:
    """A domain for each set of outputs whose shapes are permutations of one another. Empty outputs need none."""
    drafts, work = dict[tuple[int, ...], _Draft](), _Work(graph, parameters)
    for position, output in enumerate(graph.outputs):
        if 0 not in output.shape:
            extents = [extent for extent in output.shape if extent > 1]
            drafts.setdefault(tuple(sorted(extents)), _Draft(extents, work)).add(position, output)
    return [_merged(Domain(tuple(d.extents or [1]), tuple(d.steps), d.results)) for d in drafts.values()]


def _sources(array: FusedArray, axes: Axes) -> list[tuple[FusedArray, Axes]]:
    if isinstance(array, Permuted):
        return [(array.operands[0], tuple(axes[array.order.index(axis)] for axis in range(array.ndim)))]
    return [(each, axes if each.shape == array.shape else _kept(each, axes)) for each in array.operands]


def _kept(broadcast: FusedArray, axes: Axes) -> Axes:
    return tuple(axes[axis] if broadcast.shape[axis] > 1 else None for axis in range(-broadcast.ndim, 0))


def _in_order(
    root: FusedArray, root_axes: Axes, known: Container[tuple[int, Axes]] = ()
) -> Iterator[tuple[FusedArray, Axes]]:
    """Each array under `root` after its sources, once for each new way in which it is laid. Chains may be long."""
    seen, stack = set(), [(root, root_axes, False)]
    while stack:
        array, axes, is_ready = stack.pop()
        if is_ready:
            yield array, axes
        elif (key := (array.serial, axes)) not in seen and key not in known:
            seen.add(key)
            stack += [(array, axes, True), *((*source, False) for source in reversed(_sources(array, axes)))]


class _Work:
    """What the drafts of one graph share: its parameters, and the count of what they have done."""

    def __init__(self, graph: Graph, parameters: Sequence[Parameter]) -> None:
        self.parameters = parameters
        self.positions = {argument.serial: at for at, argument in enumerate(graph.arguments)}
        self.steps, self.search = count(1), iter(range(_MAX_SEARCHED))


class _Draft:
    """A domain to which outputs are still being added."""

    def __init__(self, extents: list[int], work: _Work) -> None:
        self.extents, self._work = extents, work
        self.steps: list[Operand | int | ir.Const | Step] = []
        self.results: dict[Operand, int] = {}
        self._numbers: dict[tuple[int, Axes], int] = {}
        self._read_along: dict[int, Axes] = {}

    def add(self, position: int, output: FusedArray) -> None:
        output_axes = self._lay(output)
        for array, axes in _in_order(output, output_axes, self._numbers):
            if next(self._work.steps) > _MAX_STEPS:
                raise CompileError(
                    f"this fusion takes over {_MAX_STEPS:,} steps for each element, as a value is computed again "
                    f"for each permutation in which it is used; {TOO_LARGE}"
                )
            self._numbers[array.serial, axes] = self._number(array, axes)
        operand = Operand(position, True, output.dtype, self._strides(output_axes, dense_strides(output.shape)))
        self.results[operand] = self._numbers[output.serial, output_axes]

    def _number(self, array: FusedArray, axes: Axes) -> int:
        sources = tuple(self._numbers[source.serial, along] for source, along in _sources(array, axes))
        if isinstance(array, Pointwise):
            self.steps.append(Step(array.name, array.dtype, sources))
        elif isinstance(array, Constant):
            self.steps.append(array.value)
        elif isinstance(array, Argument):
            position = self._work.positions[array.serial]
            _, dtype, spec, aligned = self._work.parameters[position]
            self._read_along.setdefault(array.serial, axes)
            read = spec and Operand(position, False, dtype, self._strides(axes, spec.strides), aligned)
            self.steps.append(read or position)
        else:
            return sources[0]
        return len(self.steps) - 1

    def _strides(self, axes: Axes, strides: Sequence[int]) -> tuple[int, ...]:
        along = dict(zip(axes, strides, strict=True))
        return tuple(along.get(axis, 0) for axis in range(max(len(self.extents), 1)))

    def _lay(self, output: FusedArray) -> Axes:
        """Any pairing of equal extents is right. This one lets the output share the reads of its largest inputs."""
        own = tuple(axis if extent > 1 else None for axis, extent in enumerate(output.shape))
        has_choice = self.results and len(set(self.extents)) < len(self.extents)
        searched = zip(self._work.search, _in_order(output, own)) if has_choice else ()
        reads = [(array, axes) for _, (array, axes) in searched if isinstance(array, Argument)]
        paired: dict[int, int] = {}
        wishes: list[tuple[int | None, int | None]] = []
        for array, axes in sorted(reads, key=lambda read: -math.prod(read[0].shape)):
            wishes += zip(axes, self._read_along.get(array.serial, ()), strict=False)
        wishes += [(mine, theirs) for mine in own for theirs in range(len(self.extents))]
        for mine, theirs in wishes:
            if mine is not None and theirs is not None and output.shape[mine] == self.extents[theirs]:
                if mine not in paired and theirs not in paired.values():
                    paired[mine] = theirs
        return tuple(paired.get(axis) for axis in range(output.ndim))


def _merged(domain: Domain) -> Domain:
    operands = domain.operands
    for outer, inner in permutations(range(len(domain.extents)), 2):
        if all(domain.continues(operand, outer, inner) for operand in operands):
            extents = [e * domain.extents[outer] if axis == inner else e for axis, e in enumerate(domain.extents)]
            del extents[outer]
            new = {each: replace(each, strides=each.strides[:outer] + each.strides[outer + 1 :]) for each in operands}
            steps = tuple(new[step] if isinstance(step, Operand) else step for step in domain.steps)
            return _merged(Domain(tuple(extents), steps, {new[out]: step for out, step in domain.results.items()}))
    return domain
