"""What the code of a variant assumes of a call's sizes and scalars, in the form in which the launcher checks it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pytile import ir
from pytile.errors import ArgumentError


class Proof(NamedTuple):
    """Both functions take the values of `arguments`. `refusal` is for a call that no variant can take."""

    arguments: tuple[ir.Var, ...]
    holds: Callable[..., bool]
    refusal: Callable[..., ArgumentError]


@dataclass(frozen=True, eq=False)
class Widened(ir.Program):
    """A program in which every integer has its final width, provided that `proof` holds.

    A wide one also knows the proof of the `usual` variant, since it takes the calls for which that fails.
    """

    proof: Proof | None = None
    usual: Proof | None = None
