"""Symbolic mbarriers. They are not buffers: nothing but an arrival, a wait or a bulk load may touch one."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.blocks import Block
from pytile.frontend.values import Value, as_index, cast, describe, out_of_scope


class Signals:
    """What `T.alloc_barrier` gives: one or more mbarriers."""

    __slots__ = ("buffer", "scope")

    def __init__(self, buffer: ir.Buffer, scope: Block) -> None:
        self.buffer, self.scope = buffer, scope

    def __repr__(self) -> str:
        return f"<mbarriers {self.buffer.name}>"

    def __len__(self) -> int:
        return self.buffer.size

    def __iter__(self) -> Iterator[Signal]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: object) -> Signal:
        index = as_index(key, "an mbarrier's index")
        if (number := ir.static(index.expr)) is None:
            return Signal(self, cast(index, dtypes.int32))
        if not -len(self) <= number < len(self):
            raise CompileError(f"index {number} is outside `{self.buffer.name}`, which has {len(self)} mbarriers")
        return Signal(self, Value(ir.const(number % len(self))))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise CompileError("an mbarrier cannot be assigned; signal it with T.barrier_arrive")


class Signal:
    """One mbarrier."""

    __slots__ = ("index", "signals")

    def __init__(self, signals: Signals, index: Value) -> None:
        self.signals, self.index = signals, index

    def __repr__(self) -> str:
        return f"<an mbarrier of {self.signals.buffer.name}>"


def address(thing: object, what: str) -> tuple[ir.Buffer, ir.Expr]:
    """The buffer and the index of the one mbarrier that an operand names."""
    if isinstance(thing, Signals):
        if len(thing) > 1:
            name = thing.buffer.name
            raise CompileError(f"`{name}` holds {len(thing)} mbarriers, and {what} takes one, such as `{name}[0]`")
        thing = thing[0]
    if not isinstance(thing, Signal):
        raise CompileError(f"{what} needs an mbarrier from T.alloc_barrier, not {describe(thing)}")
    if thing.signals.scope.closed:
        raise out_of_scope(f"`{thing.signals.buffer.name}`")
    return thing.signals.buffer, thing.index.pure()
