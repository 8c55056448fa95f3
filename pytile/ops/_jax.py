"""The operators inside JAX's transformations, and what their descriptions ask of a framework: see `_torch` for each."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from pytile.ops import _jax_calls, _matmul, _matmul_operators, _scan_operators, _sparse
from pytile.ops._registration import OPERATORS, Batching, Operator
from pytile.runtime.traced import Memory
from pytile.xla import primitives

xp = jnp
INTEGERS = (int,)
as_array = primitives.as_array
cast = jnp.astype
constant = jax.lax.stop_gradient
is_transposed = _jax_calls.is_transposed
key_of_combine = _scan_operators.key_as_it_is
log_softmax = jax.nn.log_softmax
repeat = jnp.repeat
sum_to = primitives.sum_to

_F = sys.modules[__name__]
_COMPRESS = Operator(
    "compress_sparse(Tensor a, str metadata)", _sparse.run_compress_sparse, batching=[Batching(("a",))]
)


def apply(name: str, *arguments: Any) -> Any:
    return _jax_calls.call(_F, OPERATORS[name], arguments)


def compress_sparse(a: Any, metadata: Any) -> Any:
    return _jax_calls.call(_F, _COMPRESS, (as_array(a, "a"), metadata))


def matmul_with_epilogue(F: Any, arguments: Sequence[Any], epilogue: Any) -> Any:
    """One kernel, unless JAX differentiates it."""
    run = functools.partial(_matmul.run_matmul, epilogue=epilogue)
    whole = replace(OPERATORS["matmul"], run=lambda *given: run(*given[:7]), gradient=None)
    return _jax_calls.call(F, whole, arguments, lambda *given: _matmul_operators.then_epilogue(F, given, epilogue))


def sum_dtype(dtype: Any) -> Any:
    return dtype


def needs_gradient(x: Any) -> bool:
    """JAX does not say until it differentiates."""
    return False


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def stand_in(x: Any) -> Any:
    return _jax_calls.StandIn(x.shape, x.dtype)


def writable(x: Any) -> Any:
    return Memory(x.shape, x.dtype, x)


def contiguous(x: Any) -> Any:
    return x


def arange(count: int, like: Any, dtype: Any = None) -> Any:
    return jnp.arange(count, dtype=dtype)


def as_indices(x: Any) -> Any:
    return x.astype(int)


def zeros(shape: Sequence[int], like: Any) -> Any:
    return jnp.zeros(shape, like.dtype)


def filled(x: Any, mask: Any, value: float) -> Any:
    return jnp.where(mask, jnp.asarray(value, x.dtype), x)


def gather(x: Any, axis: int, indices: Any) -> Any:
    return jnp.take_along_axis(x, indices, axis)


def scatter(shape: Sequence[int], axis: int, indices: Any, values: Any) -> Any:
    return jnp.put_along_axis(zeros(shape, values), indices, values, axis, inplace=False)
