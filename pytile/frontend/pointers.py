"""Pointers into buffers, and the tensors that are made at an address.

    t = T.make_tensor(table[k], (m, 64))          address = table[k]
    y[j] = t[i, j]                         ->     y[j] = t[address, i, j]

The address is an index of every access. So the passes that move, repeat or compare accesses treat it as they treat any
other operand, and a tensor can be made in a loop, in a pipeline or by each thread.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.expr import Mode
from pytile.errors import CompileError
from pytile.frontend.blocks import Block
from pytile.frontend.buffers import Axis, View, shape_text
from pytile.frontend.builder import current
from pytile.frontend.remap import Indices, Rule
from pytile.frontend.sizes import host_block
from pytile.frontend.values import Scalar, Value, as_index, build, inner


class Pointer(Scalar):
    """What `T.access_ptr` gives. As a number, it is the address of an element of a tensor."""

    __slots__ = ("mode", "point", "view")

    def __init__(self, view: View, point: Sequence[Value], mode: Mode) -> None:
        self.view, self.point, self.mode = view, point, mode

    def __repr__(self) -> str:
        return f"<pointer into {self.view.buffer.name}>"

    def value(self) -> Value:
        buffer, builder = self.view.buffer, current()
        if buffer.scope != "global":
            raise CompileError(
                f"the compiler places `{buffer.name}`, and must see every use of it, so its address is no number; "
                "give the pointer itself to T.make_tensor, T.asm or T.call_extern"
            )
        scope = self.view.scope
        if buffer.is_indirect:
            start: ir.Expr = self.view.origin[0]
        else:
            start, host = ir.Var(f"{buffer.name}_address", dtypes.int64), host_block()
            first = ir.Address(buffer, (ir.ZERO,) * len(buffer.shape), self.mode)
            builder.insert(builder.mark(host), ir.Call, "address_of", (first,), start)
            scope = inner(scope, host) or scope
        distance = offset(self.view.address(self.point), buffer.strides, dtypes.int64) * buffer.dtype.bytes
        distance = distance // 2 if buffer.dtype.is_packed else distance  # the byte that holds the element
        return build(start + distance, Value(start, scope), *self.point)


def offset(indices: Indices, strides: Indices, dtype: dtypes.DType) -> ir.Expr:
    steps = (ir.cast(index, dtype) * ir.cast(stride, dtype) for index, stride in zip(indices, strides, strict=True))
    return sum(steps, ir.const(0, dtype))


class Placed(View):
    """What `T.make_tensor` gives: all of a buffer but its first axis, whose one index says where the tensor starts."""

    __slots__ = ()

    def __init__(self, buffer: ir.Buffer, scope: Block, start: ir.Expr) -> None:
        whole = ir.Region.whole(buffer)
        axes = [Axis(span, True, True) for span in whole.spans[1:]]
        super().__init__(buffer, scope, (start, *whole.origin[1:]), axes)

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(self._exposed, self.buffer.strides[1:]))

    @property
    def data(self) -> Pointer:
        return Pointer(self, [as_index(0, "an index")] * self.ndim, "update")

    def __repr__(self) -> str:
        return f"<tensor {self.buffer.name} at an address: {shape_text(self.region.shape)} {self.dtype}>"


class Offsets(Rule):
    """Spell out the offsets and the edges of a tensor whose shape or strides only the kernel knows.

        t[address, i, j] = 0      ->      if 0 <= i < rows and 0 <= j < 64: t[address, i * 64 + j] = 0

    No pass looks for variables in a buffer's shape, and this leaves none there.
    """

    def __init__(self, tensor: ir.Buffer) -> None:
        self.tensor = tensor
        self.memory = replace(tensor, shape=(ir.UNBOUNDED, ir.UNBOUNDED), strides=(ir.ZERO, ir.ONE))

    def place(self, indices: Indices) -> Indices:
        return indices[0], offset(indices, self.tensor.strides, dtypes.int64)

    def exists(self, indices: Indices) -> ir.Expr:
        axes = zip(indices[1:], self.tensor.shape[1:], strict=True)
        return ir.all_of(*(part for at, extent in axes for part in (ir.index_op("le", 0, at), ir.less(at, extent))))

    def load(self, node: ir.Load) -> ir.Expr:
        loaded = ir.Load(self.memory, self.place(node.indices))
        return ir.op("select", self.exists(node.indices), loaded, ir.const(0, node.dtype))

    def address(self, node: ir.Address) -> ir.Expr:
        return ir.Address(self.memory, self.place(node.indices), node.mode)

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[ir.Stmt]:
        moved, exists = replace(stmt, buffer=self.memory, indices=self.place(stmt.indices)), self.exists(stmt.indices)
        if not isinstance(moved, ir.Atomic) or moved.result is None:
            return (ir.If(exists, (moved,), loc=stmt.loc),)
        result, loc = moved.result, stmt.loc
        cell, old = ir.on_chip(result.name, result.dtype, (), "local"), ir.Var(result.name, result.dtype)
        return (
            ir.Allocate(cell, loc=loc),
            ir.Store(cell, (), ir.const(0, cell.dtype), loc=loc),
            ir.If(exists, (replace(moved, result=old), ir.Store(cell, (), old, loc=loc)), loc=loc),
            ir.Let(result, ir.Load(cell, ()), loc=loc),
        )

    def region(self, region: ir.Region, reads: bool) -> None:
        return None


class Within(Rule):
    """A buffer that lies inside an on-chip one, `memory`, which has one axis. Its first index is where it starts."""

    def __init__(self, memory: ir.Buffer, strides: Indices) -> None:
        self.memory, self.strides = memory, (ir.ONE, *strides)

    def place(self, indices: Indices) -> Indices:
        return (offset(indices, self.strides, dtypes.int32),)

    def load(self, node: ir.Load) -> ir.Expr:
        return ir.Load(self.memory, self.place(node.indices))

    def address(self, node: ir.Address) -> ir.Expr:
        return ir.Address(self.memory, self.place(node.indices), node.mode)

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[ir.Stmt]:
        return (replace(stmt, buffer=self.memory, indices=self.place(stmt.indices)),)

    def region(self, region: ir.Region, reads: bool) -> None:
        return None
