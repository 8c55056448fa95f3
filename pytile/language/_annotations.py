"""What a kernel can say about a buffer: where its elements lie, and the value past a tensor's edge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.thread_map import ThreadMap
from pytile.errors import CompileError
from pytile.frontend.arrangements import Formula
from pytile.frontend.buffers import Array, shape_text
from pytile.frontend.builder import current
from pytile.frontend.formulas import traced
from pytile.frontend.parameters import TensorType
from pytile.frontend.remap import Indices, Rule
from pytile.frontend.sizes import require
from pytile.frontend.values import cast, describe
from pytile.irtools import arith, visit
from pytile.language._layouts import Fragment, Layout
from pytile.language._views import is_sound, require_dense, size_in_bytes, whole
from pytile.target import WIDE_ELEMENTS


def _entries(mapping: object, what: str) -> Iterator[tuple[Array, Any]]:
    if not isinstance(mapping, Mapping):
        raise CompileError(f"{what} takes a dict whose keys are buffers, not {describe(mapping)}")
    return ((whole(key, f"each key of {what}"), value) for key, value in mapping.items())


def _inside(tensor: ir.Buffer, indices: Indices) -> ir.Expr:
    axes = zip(indices, tensor.shape, strict=True)
    return ir.all_of(
        *(test for index, extent in axes for test in (ir.index_op("le", 0, index), ir.less(index, extent)))
    )


def _annotate(rules: dict[ir.Buffer, Rule], tensor: ir.Buffer, rule: Rule, what: str) -> None:
    if rules.setdefault(tensor, rule) is not rule:
        raise CompileError(f"`{tensor.name}` already has {what} in this T.Kernel, which holds for all of it")


class _SafeValue(Rule):
    def __init__(self, value: ir.Expr) -> None:
        self.value = value

    def load(self, node: ir.Load) -> ir.Expr:
        return ir.op("select", _inside(node.buffer, node.indices), node, self.value)

    def region(self, region: ir.Region, reads: bool) -> ir.Region | None:
        return None if reads else region


def annotate_safe_value(safe_value_map: object) -> None:
    """`{tensor: value}`: in this whole `T.Kernel`, reads past the tensor's edge give `value` instead of 0."""
    launch = current().on_device("T.annotate_safe_value")
    for array, given in _entries(safe_value_map, "T.annotate_safe_value"):
        tensor = array.buffer
        if tensor.scope != "global":
            raise CompileError(
                f"only a global tensor can be read past its edge, and `{tensor.name}` is a {tensor.scope} buffer"
            )
        value = cast(given, tensor.dtype, "a safe value")
        expr = value.pure()
        if value.scope is not None and value.scope.home.number >= launch.block.number:
            raise CompileError("a safe value holds for the whole T.Kernel, so it must be known before the launch")
        _annotate(launch.safe_values, tensor, _SafeValue(expr), "a safe value")


class _Rearranged(Rule):
    """The edge rule holds for the tensor's own indices, and `memory` is where its elements lie."""

    def __init__(self, memory: ir.Buffer, point: Sequence[ir.Var], places: Indices) -> None:
        self.memory, self.point, self.places = memory, point, places

    def moved(self, indices: Indices) -> Indices:
        wide = {var: ir.cast(index, var.dtype) for var, index in zip(self.point, indices, strict=True)}
        return tuple(visit.substitute(place, wide) for place in self.places)

    def load(self, node: ir.Load) -> ir.Expr:
        element = ir.Load(self.memory, self.moved(node.indices))
        return ir.op("select", _inside(node.buffer, node.indices), element, ir.const(0, node.dtype))

    def address(self, node: ir.Address) -> ir.Expr:
        return ir.Address(self.memory, self.moved(node.indices), node.mode)

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[ir.Stmt]:
        inside, (first, *rest) = _inside(stmt.buffer, stmt.indices), self.moved(stmt.indices)
        if isinstance(stmt, ir.Atomic) and stmt.result is not None:  # which must stay in scope
            outside = ir.op("select", inside, first, ir.const(-1, first.dtype))
            return (replace(stmt, buffer=self.memory, indices=(outside, *rest)),)
        return (ir.If(inside, (replace(stmt, buffer=self.memory, indices=(first, *rest)),), loc=stmt.loc),)

    def region(self, region: ir.Region, reads: bool) -> ir.Region | None:
        return None


def annotate_layout(layout_map: object) -> None:
    """`{buffer: layout}`, for this whole `T.Kernel`.

    A `T.Layout`, or a function of the indices, says where the elements of a tensor or a shared tile lie in its memory.
    A `T.Fragment` says which threads hold those of a fragment.
    """
    builder = current("T.annotate_layout")
    launch = builder.on_device("T.annotate_layout")
    for array, layout in _entries(layout_map, "T.annotate_layout"):
        buffer = array.buffer
        if not callable(layout) or (isinstance(layout, Fragment) and buffer.in_memory):
            raise CompileError(f"the layout of `{buffer.name}` must be a T.Layout, not {describe(layout)}")
        if buffer.scope == "global":
            if rule := _rearranged(buffer, layout):
                _annotate(launch.layouts, buffer, rule, "a layout")
        elif buffer.scope == "shared" or (buffer.scope == "fragment" and isinstance(layout, Fragment)):
            launch.pins.layouts[buffer.storage] = _pin(buffer, layout), builder.loc


def _pin(tile: ir.Buffer, given: Callable[..., object]) -> ThreadMap | Formula:
    layout = given if isinstance(given, Layout) else Layout(tile.extents, given)
    if isinstance(layout, Fragment):
        pin: ThreadMap | Formula = layout.thread_map
    else:
        if 0 < len(layout.shape) < len(tile.extents) and layout.formula.shape == tile.extents[-len(layout.shape) :]:
            layout = layout.expand(tile.extents[: -len(layout.shape)])
        pin = layout.formula
    if math.prod(pin.shape) != tile.size:
        raise CompileError(f"the layout is for {list(pin.shape)}, but `{tile.name}` is {shape_text(tile.shape)}")
    return pin


def _rearranged(tensor: ir.Buffer, layout: Callable[..., object]) -> _Rearranged | None:
    if isinstance(layout, Layout):
        shape = TensorType.of(layout.shape, tensor.dtype).shape
        same = ir.all_of(*map(ir.equal, shape, tensor.shape)) if len(shape) == len(tensor.shape) else ir.FALSE
        require(same, f"the layout is for {shape_text(shape)}, but `{tensor.name}` is {shape_text(tensor.shape)}")
    is_wide = math.prod(ir.static(extent) or 1 for extent in tensor.shape) >= WIDE_ELEMENTS  # or constants would wrap
    point = tuple(ir.Var("i", dtypes.int64 if is_wide else extent.dtype) for extent in tensor.shape)
    places = traced(layout, point)
    if places == point:
        return None
    require_dense(tensor, "it cannot have a layout")
    extents = tuple(_greatest(place, point, tensor.shape) + 1 for place in places)
    memory = ir.Buffer(tensor.name, tensor.dtype, extents, "global", ir.dense_strides(extents), tensor.storage)
    is_empty = ir.equal(size_in_bytes(tensor), 0)
    fits = ir.all_of(is_sound(memory), ir.index_op("le", size_in_bytes(memory), size_in_bytes(tensor)))
    require(
        ir.op("or", is_empty, fits),
        f"the layout spreads `{tensor.name}` {shape_text(tensor.shape)} over {shape_text(extents)}, "
        "which is more memory than it has",
    )
    return _Rearranged(memory, point, places)


def _greatest(place: ir.Expr, point: tuple[ir.Var, ...], shape: Indices) -> ir.Expr:
    """The most that one of a layout's indices can be."""
    facts = arith.Facts()
    facts.declare_below(point, shape)
    last = {var: ir.cast(extent - 1, var.dtype) for var, extent in zip(point, shape, strict=True)}

    def greatest(expr: ir.Expr) -> ir.Expr:
        names = visit.variables(expr)
        if names.isdisjoint(point):
            return expr
        if all(isinstance(last.get(name), ir.Const) for name in names) and facts.bounds(expr)[0] >= 0:
            return ir.const(facts.bounds(expr)[1], expr.dtype)
        if isinstance(expr, ir.Var):
            return last[expr]
        if isinstance(expr, ir.Op) and (ir.static(expr.args[-1]) or 0) >= 0:
            by_size = visit.variables(expr.args[-1]).isdisjoint(point)
            if expr.name in ("add", "mul", "cast") or (expr.name == "floordiv" and by_size):
                return visit.with_children(expr, [greatest(arg) for arg in expr.args])
            if expr.name == "mod" and by_size:
                return expr.args[1] - 1
        raise CompileError("a layout's indices must start at 0, and on run-time sizes may use only +, *, // and %")

    return arith.simplify(greatest(place))
