"""Symbolic mbarriers. They are not buffers: nothing but an arrival, a wait or a TMA load may touch one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NoReturn

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend.blocks import Block
from pytile.frontend.builder import Mark, current
from pytile.frontend.values import Value, as_index, cast, describe, out_of_scope


class MBarriers:
    """What `T.alloc_barrier` gives: one or more mbarriers."""

    __slots__ = ("buffer", "scope")

    def __init__(self, buffer: ir.Buffer, scope: Block) -> None:
        self.buffer, self.scope = buffer, scope

    def __repr__(self) -> str:
        return f"<mbarriers {self.buffer.name}>"

    def __len__(self) -> int:
        return self.buffer.size

    def __iter__(self) -> Iterator[MBarrier]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: object) -> MBarrier:
        index = as_index(key, "an mbarrier's index")
        if (number := ir.static(index.expr)) is None:
            return MBarrier(self, cast(index, dtypes.int32))
        if not -len(self) <= number < len(self):
            raise CompileError(f"index {number} is outside `{self.buffer.name}`, which has {len(self)} mbarriers")
        return MBarrier(self, Value(ir.const(number % len(self))))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise CompileError("an mbarrier cannot be assigned; arrive on it with T.barrier_arrive")


class MBarrier:
    """One mbarrier."""

    __slots__ = ("array", "index")

    def __init__(self, array: MBarriers, index: Value) -> None:
        self.array, self.index = array, index

    def __repr__(self) -> str:
        return f"<an mbarrier of {self.array.buffer.name}>"


def kernel_start() -> Mark:
    builder = current()
    return builder.mark(builder.on_device("an mbarrier").block)._replace(position=0)


def allocate(name: str, counts: Sequence[int]) -> ir.Buffer:
    """New mbarriers. They are made once, by the whole block, wherever the program asks for them."""
    buffer = ir.on_chip(name, dtypes.uint64, (len(counts),), "shared")
    builder, start = current(), kernel_start()
    is_in_place = builder.block is start.block and not start.block.has_exits and not builder.on_device(name).roles
    builder.insert(builder.mark() if is_in_place else start, ir.MBarrierInit, buffer, tuple(counts))
    return buffer


def address(thing: object, what: str) -> tuple[ir.Buffer, ir.Expr]:
    """The buffer and the index of the one mbarrier that an operand names."""
    if isinstance(thing, MBarriers):
        if len(thing) > 1:
            name = thing.buffer.name
            raise CompileError(f"`{name}` holds {len(thing)} mbarriers, and {what} takes one, such as `{name}[0]`")
        thing = thing[0]
    if not isinstance(thing, MBarrier):
        raise CompileError(f"{what} needs an mbarrier from T.alloc_barrier, not {describe(thing)}")
    if thing.array.scope.closed:
        raise out_of_scope(f"`{thing.array.buffer.name}`")
    return thing.array.buffer, thing.index.pure()
