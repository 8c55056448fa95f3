"""What the code of a variant assumes of a call's sizes and scalars, in the form in which the launcher checks it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pytile import ir
from pytile.errors import ArgumentError


class Proof(NamedTuple):
    """Both functions take the values of `arguments`. `refusal` is for a call that no variant can take."""

    arguments: tuple[ir.Var, ...]
    holds: Callable[..., bool]
    refusal: Callable[..., ArgumentError]
    grounds: Any = None  # a `ranges.Grounds`, from which an export makes a check of its own


@dataclass(frozen=True, eq=False)
class Widened(ir.Program):
    """A program in which every integer has its final width, provided that `proof` holds.

    A wide one also knows the proof of the `usual` variant, since it takes the calls for which that fails.
    """

    proof: Proof | None = None
    usual: Proof | None = None


def subjects(assumption: ir.Assert) -> list[ir.Var]:
    """The values that the refusal of a T.assume names."""
    return sorted(assumption.condition.variables, key=lambda var: var.name)


def refusal(assumption: ir.Assert, values: Sequence[object]) -> ArgumentError:
    given = ", ".join(f"{var.name} = {value}" for var, value in zip(subjects(assumption), values, strict=True))
    return ArgumentError(f"this assumption is false{f' with {given}' if given else ''}", assumption.loc)
