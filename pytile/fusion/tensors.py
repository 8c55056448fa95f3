"""A domain inside the program being traced: its tensors, their tiles in shared memory, and its value at a point."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.errors import Loc
from pytile.frontend.bindings import bind
from pytile.frontend.buffers import Array
from pytile.frontend.builder import current
from pytile.frontend.parameters import TensorType
from pytile.frontend.values import Value, build
from pytile.fusion.domain import Domain, Operand, Step
from pytile.fusion.planning import FusionPlan

_NEGATIVE_POWER = "an integer to a negative power is no integer; make the base a float, as in 2.0 ** n"

Point = Sequence[Any]  # an index along each of a domain's axes


def offset(operand: Operand, point: Point) -> Any:
    return sum(index * stride for index, stride in zip(point, operand.strides, strict=True))


def moved(point: Point, axes: Sequence[int], *steps: Any) -> Point:
    along = dict(zip(axes, steps, strict=True))
    return [index + along[axis] if axis in along else index for axis, index in enumerate(point)]


class Tensors:
    """The program's parameters and outputs, seen along the axes of one domain."""

    def __init__(self, domain: Domain, parameters: Sequence[Any], outputs: Sequence[Any], loc: Loc) -> None:
        self.domain, self._parameters, self._outputs, self._loc = domain, parameters, outputs, loc
        self._views: dict[object, Array] = {}

    def name(self, operand: Operand) -> str:
        return self._whole(operand).buffer.name

    def _whole(self, operand: Operand) -> Array:
        return (self._outputs if operand.is_output else self._parameters)[operand.position]

    def view(self, operand: Operand, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """The operand's memory in another shape. Unlike `T.Tensor(..., data)`, this may have any strides."""
        whole, declared = self._whole(operand), TensorType.of(shape, operand.dtype, strides)
        if (declared.shape, declared.strides) == (whole.buffer.shape, whole.buffer.strides):
            return whole
        view = Array(declared.buffer(whole.buffer.name, whole.buffer), whole.scope)
        return self._views.setdefault((whole.buffer, tuple(shape), tuple(strides)), view)

    def of(self, operand: Operand) -> Array:
        """The tensor whose axes are `operand.axes`."""
        extents = [self.domain.extents[axis] for axis in operand.axes]
        return self.view(operand, extents or [1], [operand.strides[axis] for axis in operand.axes] or [1])

    def flat(self, operand: Operand) -> Array:
        """All that an operand with no negative stride spans, to be indexed by `offset`."""
        return self.view(operand, [1 + offset(operand, [extent - 1 for extent in self.domain.extents])], [1])

    def place(self, operand: Operand, point: Point) -> tuple[Array, Any]:
        """The buffer and the index of an operand's element in global memory."""
        return self.of(operand), tuple(point[axis] for axis in operand.axes) or 0

    def compute(self, place: Callable[[Operand], tuple[Array, Any]], point: Point) -> None:
        """Do the fusion's work at a point, which may be past the edge, given where each operand's element is."""
        steps, results = self.domain.steps, self.domain.results
        uses = Counter([*results.values(), *(n for step in steps if isinstance(step, Step) for n in step.sources)])
        values: list[Any] = []
        for number, step in enumerate(steps):
            if isinstance(step, Step):
                operands = [values[source] for source in step.sources]
                if step.name == "pow" and step.dtype.kind == "int":
                    self._require_whole_power(point, *operands)
                value = build(ir.op(step.name, *(each.use() for each in operands), dtype=step.dtype), *operands)
            elif isinstance(step, ir.Const):
                value = Value(step)
            elif isinstance(step, Operand):
                buffer, index = place(step)
                value = buffer[index]
            else:
                value = self._parameters[step]
            values.append(T.bind(value) if uses[number] > 1 else value)
        for output, number in results.items():
            buffer, index = place(output)
            buffer[index] = values[number]

    def _require_whole_power(self, point: Point, base: Any, exponent: Any) -> None:
        """As in NumPy, a fraction is an error. It would be truncated to 0."""
        if ir.static(exponent.expr) is None:
            is_past_edge = reduce(or_, (index >= extent for index, extent in zip(point, self.domain.extents)))
            current().loc = self._loc
            T.device_assert((exponent >= 0) | (abs(base) == 1) | is_past_edge, _NEGATIVE_POWER)


def _shared(tensors: Tensors, operand: Operand, shape: Sequence[int]) -> Array:
    return bind(f"{tensors.name(operand)}_tile", None, T.alloc_shared(shape, operand.dtype))


class Tile:
    """An operand's share of a block's work, in shared memory, with rows that run as they do in global memory."""

    def __init__(self, tensors: Tensors, plan: FusionPlan, operand: Operand, origin: Point) -> None:
        self.tensors, self.plan, self.operand, self.origin = tensors, plan, operand, origin
        self.route, self.is_along_axis2 = plan.routes[operand], operand.inner == plan.axes[1]
        sizes = plan.params.tile_size1, plan.params.tile_size2
        self.rows, self.width = sizes if self.is_along_axis2 else sizes[::-1]
        shape = [self.rows * self.width] if self.route == "run" else [self.rows, self.width]
        self.buffer = _shared(tensors, operand, shape)

    def place(self, along1: Any, along2: Any) -> tuple[Array, Any]:
        row, column = (along1, along2) if self.is_along_axis2 else (along2, along1)
        return self.buffer, row * self.width + column if self.route == "run" else (row, column)

    def transfer(self) -> None:
        """Load an input's tile, or store an output's."""
        region = self._run() if self.route == "run" else self._box()
        source, destination = (self.buffer, region) if self.operand.is_output else (region, self.buffer)
        if self.route == "tma":
            T.copy(source, destination, prefer_instruction="tma")
        else:
            T.copy(source, destination, disable_tma=True)

    def _box(self) -> Any:
        box = list(self.origin)
        for axis, size in self.plan.tile.items():
            box[axis] = slice(box[axis], box[axis] + size)
        return self.tensors.of(self.operand)[tuple(box[axis] for axis in self.operand.axes)]

    def _run(self) -> Any:
        operand, extents, (axis1, axis2) = self.operand, self.plan.domain.extents, self.plan.axes
        outer = [axis for axis in operand.axes if axis not in self.plan.axes]
        shape = [*(extents[axis] for axis in outer), extents[axis1] * self.width]
        view = self.tensors.view(operand, shape, [operand.strides[axis] for axis in (*outer, axis2)])
        start = self.origin[axis1] * self.width
        return view[(*(self.origin[axis] for axis in outer), slice(start, start + self.rows * self.width))]


class ShiftedTile:
    """An input's tile for the skewed schedule: `plan.skew` more rows, each fetched in whole aligned vectors.

    A row therefore starts as far into the tile's first vector as it does in global memory. After every
    chunk of rows comes a vector of padding, so that threads a chunk apart read different banks.
    """

    def __init__(self, tensors: Tensors, plan: FusionPlan, operand: Operand, origin: Point) -> None:
        self.tensors, self.plan, self.operand = tensors, plan, operand
        self.origin, self.rows = moved(origin, plan.axes, -plan.skew, 0), plan.params.tile_size1 + plan.skew
        is_plain = operand.starts_aligned and operand.strides[plan.axes[1]] == 1 and min(operand.strides) >= 0
        self.vector = operand.vector if is_plain else 1
        self.pitch = plan.params.tile_size2 + (self.vector if is_plain and not operand.has_aligned_rows else 0)
        self.buffer = _shared(tensors, operand, [self._start(self.rows)])

    def _start(self, row: Any) -> Any:
        return row * self.pitch + row // self.plan.params.elements_per_chunk * self.operand.vector

    def _shift(self, row: Any) -> Any:
        point = moved(self.origin, self.plan.axes, row, 0)
        return sum(index * (stride % self.vector) for index, stride in zip(point, self.operand.strides)) % self.vector

    def place(self, along1: Any, along2: Any) -> tuple[Array, Any]:
        row = along1 + self.plan.skew
        return self.buffer, self._start(row) + self._shift(row) + along2

    @T.macro
    def transfer(self) -> None:
        operand, axes = self.operand, self.plan.axes
        for row, column in T.Parallel(self.rows, self.pitch):
            if self.vector == 1:
                source, index = self.tensors.place(operand, moved(self.origin, axes, row, column))
                self.buffer[self._start(row) + column] = source[index]
            else:
                point = moved(self.origin, axes, row, 0)
                index = offset(operand, point) // self.vector * self.vector + column
                exists = point[axes[0]] < self.plan.domain.extents[axes[0]]
                self.buffer[self._start(row) + column] = self.tensors.flat(operand)[index] if exists else 0
