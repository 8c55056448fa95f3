"""Statements that change no result, only speed."""

from __future__ import annotations

from typing import Any

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.buffers import Element, View
from pytile.frontend.builder import current
from pytile.frontend.values import static_int
from pytile.language import _regions as regions


def prefetch(element: object) -> None:
    """Start bringing the 128-byte line that holds a tensor's element into L2. Past an edge it does nothing."""
    builder, place = current("T.prefetch"), regions.tile_operand(element, "what T.prefetch takes")
    if not isinstance(place, Element) or place.view.buffer.scope != "global":
        raise CompileError("T.prefetch takes one element of a global tensor; for more lines, call it in a T.Parallel")
    tensor, indices = place.view.buffer, place.view.address(place.point)
    inside = [test for at, end in zip(indices, tensor.shape) for test in (ir.less(-1, at), ir.less(at, end))]
    builder.emit(ir.If, ir.all_of(*inside), (ir.Call("prefetch", (ir.Address(tensor, indices),), loc=builder.loc),))


def assume(cond: object) -> None:
    """Promise that `cond` holds here. What it says of sizes and scalars is checked at each call, and then relied on."""
    builder, condition = current("T.assume"), as_condition(cond, "the condition of T.assume")
    if condition.expr == ir.FALSE:
        raise CompileError("this assumption is false")
    if condition.expr != ir.TRUE:
        builder.emit(ir.Assert, condition.use(), "", assumed=True)
        if builder.launch:
            builder.launch.has_assumptions = True


def _wish(what: str, **hints: Any) -> None:
    launch = current(what).on_device(what)
    launch.hints = launch.hints._replace(**hints)


def annotate_min_blocks_per_sm(n: int) -> None:
    """Keep to the registers, and where tiles can share it to the shared memory, that let an SM hold `n` blocks."""
    _wish("T.annotate_min_blocks_per_sm", min_blocks_per_sm=static_int(n, "the number of blocks", least=1))


def _registers(count: object) -> int:
    if (number := static_int(count, "reg_count")) not in range(24, 257, 8):
        raise CompileError(f"reg_count is a multiple of 8 from 24 to 256, not {number}")
    return number


def annotate_producer_reg_dealloc(reg_count: int = 24) -> None:
    """Leave this many registers to each thread of the warp roles that hold no fragment, the compiler's own included."""
    _wish("T.annotate_producer_reg_dealloc", producer_registers=_registers(reg_count))


def annotate_consumer_reg_alloc(reg_count: int = 240) -> None:
    """Give this many registers to each thread of the warp roles that hold fragments."""
    _wish("T.annotate_consumer_reg_alloc", consumer_registers=_registers(reg_count))


def no_set_max_nreg() -> None:
    """Move no registers between warp roles, but for what `T.set_max_nreg` asks for."""
    _wish("T.no_set_max_nreg", moves_registers=False)


def disable_warp_group_reg_alloc() -> None:
    """As `no_set_max_nreg`."""
    _wish("T.disable_warp_group_reg_alloc", moves_registers=False)


def annotate_restrict_buffers(*buffers: object) -> None:
    """Take `__restrict__` off these tensors: in this kernel, or, outside any, in all that follow."""
    builder = current("T.annotate_restrict_buffers")
    if not all(isinstance(buffer, View) and buffer.buffer.scope == "global" for buffer in buffers):
        raise CompileError("T.annotate_restrict_buffers takes global tensors")
    holder = builder.launch or builder
    tensors = (buffer.buffer.storage for buffer in buffers if isinstance(buffer, View))
    holder.hints = holder.hints._replace(unrestricted=(*holder.hints.unrestricted, *tensors))
