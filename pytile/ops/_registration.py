"""The ready-made kernels as operators: each is described once, with its gradient, for torch and for JAX.

Most functions of a description take the framework first, as `F`. That is `_torch` or `_jax`. Both have `apply`,
which calls an operator by name; `xp`, for the functions and dtypes that torch and jax.numpy spell alike; and the same
few functions for what they do not.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Framework = Any


class Gradient(NamedTuple):
    """`save` takes `F`, the result or results, and the tensor arguments. It gives arrays, or None for some.

    `backward` takes `F`, which arguments need a gradient, the results' gradients, what `save` gave, and the other
    arguments. It gives the gradients of the first arguments, in any dtype, and can itself be differentiated. `fused`
    does the same with kernels that cannot, and serves until a second derivative is asked for.
    """

    backward: Callable[..., Sequence[Any]]
    save: Callable[..., Sequence[Any]]
    fused: Callable[..., Sequence[Any]] | None = None
    results: Callable[..., int] = lambda *tensors: 1  # how many, from the first, can have a gradient
    takes_none: bool = False  # for the gradient of a result that is unused, in place of zeros


class Batching(NamedTuple):
    """How one call serves a whole `vmap`, if only these arguments have its axis, and `applies` to one element's.

    The `stacked` ones get that axis in front, and `dim` moves along. The `merged` ones have it joined to their first.
    """

    stacked: tuple[str, ...] = ()
    merged: tuple[str, ...] = ()
    applies: Callable[..., bool] = lambda **arguments: True


def like_first(F: Framework, x: Any, *rest: object) -> Any:
    return x.new_empty(x.shape)


@dataclass
class Operator:
    """`declaration` is a schema of torch's, and `fake` gives torch the results' shapes. JAX learns them from `run`.

    `run` takes `F` first only if the operator `is_composite`. It may give None for a result. It reads the transpose of
    a contiguous matrix in place if it `takes_transposes`.
    """

    declaration: str
    run: Callable[..., Any]
    fake: Callable[..., Any] = like_first
    gradient: Gradient | None = None
    batching: Sequence[Batching] = ()
    is_composite: bool = False
    takes_transposes: bool = False

    def __post_init__(self) -> None:
        self.name, rest = self.declaration.split("(", 1)
        self.schema = f"({rest}" if "->" in rest else f"({rest} -> Tensor"
        parameters = [each.replace("=", " ").split() for each in rest.partition(")")[0].split(", ")]
        self.names = [name for _, name, *_ in parameters]
        self.tensors = [at for at, (kind, *_) in enumerate(parameters) if kind.startswith("Tensor")]
        self.defaults = [ast.literal_eval(each[2]) if each[2:] else None for each in parameters]

    def options(self, arguments: Sequence[Any]) -> list[Any]:
        """The arguments that are no tensors."""
        return [value for at, value in enumerate(arguments) if at not in self.tensors]


OPERATORS: dict[str, Operator] = {}


def define(*description: Any, **more: Any) -> None:
    """It takes the fields of an `Operator`. A declaration that names no results has one tensor."""
    operator = Operator(*description, **more)
    OPERATORS[operator.name] = operator


# ---------------------------------------------------------------------------------- for the descriptions


def optional(F: Framework, value: Any, name: str) -> Any:
    return None if value is None else F.as_array(value, name)


def wide(F: Framework, *arrays: Any) -> Any:
    """The dtype in which sums over these are carried."""
    return F.xp.float64 if any(each.dtype == F.xp.float64 for each in arrays) else F.xp.float32


def widened(F: Framework, x: Any) -> Any:
    return F.cast(x, wide(F, x))


def as_rows(x: Any) -> Any:
    """A matrix, with a row for each line along the last axis."""
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies an index to one axis."""
    return (*[slice(None)] * axis, index) if axis >= 0 else (..., index, *[slice(None)] * (-1 - axis))
