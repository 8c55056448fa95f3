"""The interpreter's variables and buffers: evaluating expressions, and the statements that access one element."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from pytile import ir
from pytile.core.conversions import scalar
from pytile.core.operators import evaluate
from pytile.cpu import races
from pytile.cpu.addresses import AddressSpace
from pytile.cpu.lanes import Lanes, Varying
from pytile.cpu.memory import Local, Memory, Window, poison
from pytile.cpu.packed import Packed
from pytile.cpu.polls import Watch
from pytile.cpu.study import Study
from pytile.errors import KernelFault, Loc
from pytile.ir import Buffer, Const, Expr, Load, Op, Var


class State:
    """The values of one run, and who must hear of each access to them."""

    def __init__(self, values: Mapping[Any, Any], unwritten: Collection[Buffer]) -> None:
        self.variables: dict[Var, Any] = {}
        self.buffers: dict[Buffer, Any] = {}
        for key, value in values.items():
            if isinstance(key, Var):
                self.variables[key] = scalar(value, key.dtype)
            elif value is not None:
                self.buffers[key] = Memory.unwritten(key, value) if key in unwritten else Memory(key, value)
        self.unwritten, self.address_space = unwritten, AddressSpace()
        self.loc: Loc | None = None  # of the present statement
        self.study: Study | None = None  # of the present kernel
        self.in_parallel = False
        self.races: races.Races | None = None  # only in a `Parallel` whose iterations may meet
        self.watches: tuple[Watch, ...] = ()  # of the loops around the present statement that may be waiting

    # ------------------------------------------------------------------ expressions

    def value(self, expr: Expr, lanes: Lanes) -> Any:
        if type(expr) is Var:
            bound = self.variables[expr]
            return bound.seen_by(lanes) if type(bound) is Varying else bound
        if type(expr) is Const:
            return expr.dtype.numpy.type(expr.value)
        if type(expr) is Load:
            memory, indices = self.elements(expr.buffer, expr.indices, lanes)
            if self.races:
                self.races.load(memory, indices, lanes, self.loc)
            return self.seen(expr.buffer, memory.load(indices, lanes))
        assert isinstance(expr, Op)
        if expr.name == "select":
            return self.select(expr, lanes, *expr.args)
        if expr.name == "and":
            return self.select(expr, lanes, *expr.args, ir.FALSE)
        if expr.name == "or":
            return self.select(expr, lanes, expr.args[0], ir.TRUE, expr.args[1])
        return evaluate(expr.name, self.values(expr.args, lanes), expr.dtype)

    def values(self, exprs: Iterable[Expr], lanes: Lanes) -> list[Any]:
        return [self.value(expr, lanes) for expr in exprs]

    def indices(self, exprs: Iterable[Expr], lanes: Lanes) -> list[Any]:
        # NumPy would take bools for a mask.
        return [index.astype(np.int32) if index.dtype.kind == "b" else index for index in self.values(exprs, lanes)]

    def select(self, expr: Op, lanes: Lanes, *operands: Expr) -> Any:
        test, sides = self.value(operands[0], lanes), operands[1:]
        if not test.shape:
            return self.value(sides[0] if test else sides[1], lanes)
        if not any(self.can_fault(buffer) for side in sides for buffer in side.loaded):
            return evaluate("select", (test, *self.values(sides, lanes)), expr.dtype)
        result = np.empty(lanes.shape, expr.dtype.numpy)
        for side, taken in zip(sides, (test, ~test), strict=True):
            if (part := lanes.where(taken)) is not None:
                result.reshape(-1)[lanes.flat(taken)] = part.flat(self.value(side, part))
        return result

    def can_fault(self, buffer: Buffer) -> bool:
        """Whether it matters which lanes read a buffer."""
        is_followed = self.races is not None and buffer in self.races.histories
        return buffer.scope != "global" or buffer.is_indirect or is_followed or buffer.storage in self.unwritten

    def uniform(self, expr: Expr, lanes: Lanes) -> Any:
        """An operand of a block-wide statement, or of host code."""
        value = self.value(expr, lanes)
        if not value.shape:
            return value
        if value.tobytes() != value.flat[0].tobytes() * value.size:
            raise KernelFault("an operand of this tile operation differs between the threads of the block")
        return value.flat[0]

    def integers(self, exprs: Iterable[Expr], lanes: Lanes) -> list[int]:
        return [int(expr.value if type(expr) is Const else self.uniform(expr, lanes)) for expr in exprs]

    def bind(self, var: Var, value: Any, lanes: Lanes) -> None:
        if value.shape:
            value = value.flat[0] if value.size == 1 else Varying(value, lanes)
        self.variables[var] = value

    # ------------------------------------------------------------------ memory

    def storage(self, buffer: Buffer, lanes: Lanes) -> Any:
        if buffer.base is None:
            return self.buffers[buffer]
        if buffer.dtype.is_packed:
            return Packed.of(self.buffers[buffer.base], buffer, *self.geometry(buffer, lanes))
        return self.buffers[buffer.base].view(buffer, *self.geometry(buffer, lanes))

    def geometry(self, buffer: Buffer, lanes: Lanes) -> tuple[list[int], list[int]]:
        shape = [max(extent, 0) for extent in self.integers(buffer.shape, lanes)]
        return shape, self.integers(buffer.strides or ir.dense_strides(buffer.shape), lanes)

    def elements(self, buffer: Buffer, indices: Iterable[Expr], lanes: Lanes) -> tuple[Any, list[Any]]:
        """The memory that an access reaches, and each lane's indices into it."""
        if buffer.is_indirect:
            return self.address_space.elements(buffer, *self.geometry(buffer, lanes), self.indices(indices, lanes))
        return self.storage(buffer, lanes), self.indices(indices, lanes)

    def take_address(self, stmt: ir.Call, lanes: Lanes) -> None:
        """Writes through the address cannot be followed, so from here on the tensor counts as initialised."""
        (first,) = stmt.args
        assert isinstance(first, ir.Address) and stmt.result
        memory: Memory = self.buffers[first.buffer.storage]
        memory.blanks = None
        self.bind(stmt.result, np.int64(memory.array.ctypes.data), lanes)

    def seen(self, buffer: Buffer, value: Any) -> Any:
        for watch in self.watches:
            watch.saw(buffer, value)
        return value

    def window(self, region: ir.Region, lanes: Lanes) -> Window:
        extents = self.integers(region.shape, lanes)
        spans = [(span.axis, extent, span.step) for span, extent in zip(region.spans, extents, strict=True)]
        buffer, origin = region.buffer, self.integers(region.origin, lanes)
        if buffer.is_indirect:
            window = self.address_space.window(buffer, *self.geometry(buffer, lanes), origin, spans)
        else:
            window = self.storage(buffer, lanes).window(origin, spans)
        if window.view is not None:
            self.seen(region.buffer, window.view)
        return window

    def allocate(self, stmt: ir.Allocate, lanes: Lanes) -> Lanes:
        buffer = stmt.buffer
        if buffer.scope == "global" and buffer in self.buffers:
            if stmt.zeroed:
                self.buffers[buffer].array[...] = 0
            return lanes
        initial = 0 if stmt.zeroed else poison(buffer.dtype)
        array = np.full(self.integers(buffer.shape, lanes), initial, buffer.dtype.numpy)
        self.buffers[buffer] = Local(buffer, array, lanes.space) if buffer.scope == "local" else Memory(buffer, array)
        return lanes

    def store(self, stmt: ir.Store, lanes: Lanes) -> Lanes:
        value = self.value(stmt.value, lanes)
        memory, indices = self.elements(stmt.buffer, stmt.indices, lanes)
        if self.races:
            self.races.store(stmt, memory, indices, value, lanes)
        elif stmt.buffer.scope != "local" and not self.in_parallel and lanes.shape[0] > 1:
            if self.study and stmt in self.study.stores_of_threads:
                races.check_threads(stmt, memory, indices, value, lanes)
        memory.store(indices, value, lanes)
        return lanes

    def atomic(self, stmt: ir.Atomic, lanes: Lanes) -> Lanes:
        memory, indices = self.elements(stmt.buffer, stmt.indices, lanes)
        if stmt.value is None:
            old = memory.load(indices, lanes)
        else:
            if self.races:
                self.races.update(memory, indices, lanes, stmt.loc)
            value, *expected = self.values(filter(None, (stmt.value, stmt.expected)), lanes)
            old = memory.update(stmt.kind, indices, value, lanes, stmt.result is not None, *expected)
        if stmt.result is not None:
            self.bind(stmt.result, self.seen(stmt.buffer, old), lanes)
        return lanes
