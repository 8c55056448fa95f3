"""Other ways to see a buffer's memory: another shape or dtype, another order, another value past the edge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytile import arith, dtypes, ir, visit
from pytile.errors import CompileError, FailedCheck
from pytile.frontend.buffers import Array, Cell, shape_text
from pytile.frontend.builder import Block, current
from pytile.frontend.parameters import TensorType, as_tuple
from pytile.frontend.remap import Indices, Rule
from pytile.frontend.values import Value, as_dtype, as_index, cast, describe, static_int
from pytile.target import WIDE_ELEMENTS
from pytile.tracebacks import entry_point


def _whole(thing: object, what: str) -> Array:
    if not isinstance(thing, Array) or isinstance(thing, Cell):
        raise CompileError(f"{what} takes a whole buffer, not {describe(thing)}")
    return thing


def _host_block() -> Block:
    """The innermost branch or loop of the host's code around this point, or else the whole function."""
    builder = current()
    inner = builder.launch.block if builder.launch else builder.block
    return next((block for block in inner.outwards() if block.runtime), builder.root)


def _require(holds: ir.Expr, message: str) -> None:
    """Check a condition on sizes: now if they are known, and else on the host, before the launch."""
    builder, holds = current(), arith.simplify(holds)
    if holds == ir.FALSE:
        raise FailedCheck(message)
    if holds != ir.TRUE:
        builder.insert(builder.mark(_host_block()), ir.Assert, holds, message)


def _bytes(buffer: ir.Buffer) -> ir.Expr:
    return ir.product(ir.cast(extent, dtypes.int64) for extent in buffer.shape) * buffer.dtype.bytes


def _reach(tensor: ir.Buffer, sign: int) -> ir.Expr:
    """How many bytes a tensor's memory goes on from its first element's address: forwards, or with -1 backwards."""
    steps = [ir.cast(extent - 1, dtypes.int64) * stride * sign for extent, stride in zip(tensor.shape, tensor.strides)]
    return sum((ir.index_op("max", step, 0) for step in steps), ir.const(sign > 0, dtypes.int64)) * tensor.dtype.bytes


def _require_dense(tensor: ir.Buffer, need: str) -> None:
    for extent, stride, dense in zip(tensor.shape, tensor.strides, ir.dense_strides(tensor.shape), strict=True):
        holds = ir.op("or", ir.less(extent, 2), ir.equal(stride, dense))
        _require(holds, f"`{tensor.name}` is not contiguous, so {need}")


def view(src: object, shape: object = None, dtype: object = None, strides: object = None) -> Any:
    """The bytes of a whole buffer, in row-major order, as another shape and dtype. Nothing is copied.

    A global tensor that is not contiguous needs `strides`, in elements of the new dtype.
    """
    return _view("T.view", src, shape, dtype, strides)


def reshape(src: object, shape: object) -> Any:
    """The elements of a whole buffer, in row-major order, as another shape. Nothing is copied."""
    return _view("T.reshape", src, shape, None, None)


def _view(what: str, src: object, shape: object, dtype: object, strides: object) -> Array:
    builder, source = current(what), _whole(src, what)
    old = source.buffer
    kind, extents = old.dtype if dtype is None else as_dtype(dtype), source.shape if shape is None else shape
    if kind is not old.dtype and dtypes.bool_ in (kind, old.dtype):
        raise CompileError(f"{what} cannot see {old.dtype} as {kind}: a bool's bits are not defined; cast the elements")
    if old.scope == "global":
        new = TensorType.of(extents, kind, strides).buffer("view", old.storage)
        if strides is None:
            _require_dense(old, f"{what} cannot rearrange it; T.view takes explicit strides")
    elif strides is not None:
        raise CompileError(f"`{old.name}` has no strides: the compiler chooses an on-chip buffer's layout")
    else:
        sizes = [static_int(extent, f"an extent of {what}", least=1) for extent in as_tuple(extents)]
        new = replace(ir.on_chip(f"{old.name}_view", kind, sizes, old.scope), base=old.storage)
        builder.on_device(what).has_views = True
    _require(
        ir.equal(_bytes(new), _bytes(old)),
        f"{what} must keep the logical bit count: `{old.name}` is {shape_text(old.shape)} {old.dtype}, "
        f"and the view would be {shape_text(new.shape)} {kind}",
    )
    if strides is not None:
        for sign, edge in ((1, "end"), (-1, "start")):
            fits = ir.op("or", ir.equal(_bytes(old), 0), ir.index_op("le", _reach(new, sign), _reach(old, sign)))
            _require(fits, f"these strides reach past the {edge} of `{old.name}`")
    builder.unnamed.add(new)
    return Array(new, _host_block() if old.scope == "global" else source.scope)  # it lasts as far as its checks hold


# ---------------------------------------------------------------------------------- annotations


def _entries(mapping: object, what: str) -> Iterator[tuple[Array, Any]]:
    if not isinstance(mapping, Mapping):
        raise CompileError(f"{what} takes a dict whose keys are buffers, not {describe(mapping)}")
    return ((_whole(key, f"each key of {what}"), value) for key, value in mapping.items())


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


class Layout:
    """`T.Layout(shape, forward_fn)`: element `(i, j, ...)` of `shape` lies at the indices `forward_fn(i, j, ...)`.

    Those are indices into a dense array that is just large enough for them.
    """

    @entry_point
    def __init__(self, shape: object, forward_fn: Callable[..., object]) -> None:
        if not callable(forward_fn):
            raise CompileError(f"T.Layout takes a shape and a function of the indices, not {describe(forward_fn)}")
        self.shape, self.forward_fn = as_tuple(shape), forward_fn

    def __call__(self, *indices: object) -> tuple[Any, ...]:
        return as_tuple(self.forward_fn(*indices))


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
    """`{buffer: layout}`, with a `T.Layout` or a function of the indices.

    On a global tensor it says where the elements lie in the tensor's memory, in this whole `T.Kernel`.
    On an on-chip buffer it has no effect: the compiler chooses those layouts from the accesses.
    """
    launch = current().on_device("T.annotate_layout")
    for array, layout in _entries(layout_map, "T.annotate_layout"):
        if not callable(layout):
            raise CompileError(f"the layout of `{array.buffer.name}` must be a T.Layout, not {describe(layout)}")
        if array.buffer.scope == "global" and (rule := _rearranged(array.buffer, layout)):
            _annotate(launch.layouts, array.buffer, rule, "a layout")


def _rearranged(tensor: ir.Buffer, layout: Callable[..., object]) -> _Rearranged | None:
    if isinstance(layout, Layout):
        shape = TensorType.of(layout.shape, tensor.dtype).shape
        same = ir.all_of(*map(ir.equal, shape, tensor.shape)) if len(shape) == len(tensor.shape) else ir.FALSE
        _require(same, f"the layout is for {shape_text(shape)}, but `{tensor.name}` is {shape_text(tensor.shape)}")
    is_wide = math.prod(ir.static(extent) or 1 for extent in tensor.shape) >= WIDE_ELEMENTS  # or constants would wrap
    point = tuple(ir.Var("i", dtypes.int64 if is_wide else extent.dtype) for extent in tensor.shape)
    places = _traced(layout, point)
    if places == point:
        return None
    _require_dense(tensor, "it cannot have a layout")
    extents = tuple(_greatest(place, point, tensor.shape) + 1 for place in places)
    memory = ir.Buffer(tensor.name, tensor.dtype, extents, "global", ir.dense_strides(extents), tensor.storage)
    is_empty = ir.equal(_bytes(tensor), 0)
    _require(
        ir.op("or", is_empty, ir.index_op("le", _bytes(memory), _bytes(tensor))),
        f"the layout spreads `{tensor.name}` {shape_text(tensor.shape)} over {shape_text(extents)}, "
        "which is more memory than it has",
    )
    return _Rearranged(memory, point, places)


def _traced(layout: Callable[..., object], point: tuple[ir.Var, ...]) -> Indices:
    """A layout's indices, as expressions. What it computes on the way is written into them."""
    builder = current()
    block = builder.open("call", runtime=False)
    results = as_tuple(layout(*(Value(var, block) for var in point)))
    places = tuple(as_index(place, "an index that a layout gives").use() for place in results)
    builder.close()
    for stmt in reversed(block.freeze()):
        if not isinstance(stmt, ir.Let):
            places = ()
            break
        places = tuple(visit.substitute(place, {stmt.var: stmt.value}) for place in places)
    places = tuple([*builder.expansions(place)][-1] for place in places)
    known = {*point, *builder.sizes, *builder.parameters.declared.values()}
    if not places or not visit.is_pure(*places) or not visit.variables(*places) <= known:
        raise CompileError("a layout must give one or more indices, by arithmetic on its arguments and on sizes alone")
    return places


def _greatest(place: ir.Expr, point: tuple[ir.Var, ...], shape: Indices) -> ir.Expr:
    """The most that one of a layout's indices can be."""
    facts = arith.Facts()
    facts.declare_defined(ir.Parallel(point, shape, ()))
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
