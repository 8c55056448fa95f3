"""Statements that change no result. Most tell another compiler something which this one works out for itself."""

from __future__ import annotations

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.buffers import Element
from pytile.frontend.builder import current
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
    """Promise that `cond` holds here. The code does not rely on it; one that is known to be false is an error."""
    current("T.assume")
    if as_condition(cond, "the condition of T.assume").expr == ir.FALSE:
        raise CompileError("this assumption is false")


def no_set_max_nreg() -> None:
    """Nothing: the compiler moves registers between its own roles only where the kernel needs that to fit."""
    current("T.no_set_max_nreg")


def disable_warp_group_reg_alloc() -> None:
    """Nothing, as `no_set_max_nreg`."""
    current("T.disable_warp_group_reg_alloc")
