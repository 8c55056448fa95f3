"""Statements that tell another compiler something which this one works out for itself."""

from __future__ import annotations

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import as_condition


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
