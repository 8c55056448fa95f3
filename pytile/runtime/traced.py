"""JAX's tracers and refs as an array library. They have no memory yet, so a call on them only joins JAX's program.

Each has a made-up address, aligned as XLA's buffers are and far from any other. So a call is checked, and its variant
is chosen, in the usual way. `pytile.xla` does the rest.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.runtime.library import Array, Library, dense_strides, dtype_of, tidy_array

ANY_DEVICE = -1  # XLA places the arrays later
_SPACING = 48  # bits of an address that count bytes within one array


class Memory:
    """What a ready-made kernel has allocated: like a ref, but its `contents` are None until a kernel has written it."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, contents: Any = None, is_mutable: bool = True) -> None:
        self.shape, self.dtype, self.contents, self.is_mutable = shape, dtype, contents, is_mutable

    def __getitem__(self, key: Any) -> Any:
        return self.contents[key]


class Traced(Library):
    def owns(self, value: object) -> bool:
        jax = sys.modules.get("jax")
        return hasattr(jax, "numpy") and isinstance(value, _kinds())

    def among(self, values: Iterable[object]) -> bool:
        """Whether a call with these arguments is for JAX to make."""
        return "jax" in sys.modules and any(
            value.library is self if type(value) is Array else self.owns(value) for value in values
        )

    def describe(self, value: Any, name: str) -> Array:
        if not all(isinstance(extent, int) for extent in value.shape):
            raise ArgumentError(f"`{name}` has the symbolic shape {value.shape}; a kernel's launches need its extents")
        layout = dtype_of(value.dtype, name), value.shape, dense_strides(value.shape)
        is_mutable = value.is_mutable if type(value) is Memory else is_ref(value)
        return tidy_array(value, self, *layout, start_of(value), ANY_DEVICE, is_mutable)

    def holds(self, dtype: DType) -> bool:
        return sys.modules["jax"].dtypes.canonicalize_dtype(dtype.numpy) == dtype.numpy

    def require(self, dtype: DType, what: str = "a result") -> None:
        if not self.holds(dtype):
            raise ArgumentError(f"{what} has dtype {dtype}, which JAX holds only with jax_enable_x64 set")

    def allocate(self, shape: tuple[int, ...], dtype: DType, device: int | None, zeroed: bool = False) -> Array:
        self.require(dtype)
        zeros = sys.modules["jax"].numpy.zeros(tuple(shape), dtype.numpy) if zeroed else None
        return self.describe(Memory(tuple(shape), dtype.numpy, zeros), "result")

    def read(self, array: Array) -> NoReturn:
        raise ArgumentError("JAX is tracing this array, so it has no elements yet")


def start_of(value: object) -> int:
    """The made-up address of an array's first element."""
    return id(value) << _SPACING


def is_ref(value: object) -> bool:
    return isinstance(value, getattr(sys.modules["jax"], "Ref", ()))


@functools.cache
def _kinds() -> tuple[type, ...]:
    jax = sys.modules["jax"]
    return jax.core.Tracer, getattr(jax, "Ref", Memory), Memory


TRACED = Traced()
