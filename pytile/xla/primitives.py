"""What pytile's JAX primitives share: their types, and how one runs outside `jax.jit`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pytile.errors import ArgumentError, BackendError
from pytile.runtime import arrays
from pytile.runtime.library import dtype_of
from pytile.runtime.traced import TRACED, is_ref

_OLDEST = 0, 10
_REMEMBERED = 1024  # executables of one primitive, for calls outside `jax.jit`

if jax.__version_info__ < _OLDEST:
    raise BackendError(f"kernels take the tracers of JAX {_OLDEST[0]}.{_OLDEST[1]} or later, not {jax.__version__}")

_REPORTING = jax.debug.DebugEffect()


def define(name: str, results: Callable[..., Iterable[Any]], reports: Callable[..., bool] = lambda **_: False) -> Any:
    """Both functions take the primitive's parameters. `results` gives something with each one's shape and dtype.

    A call that `reports` is kept though its results are unused, as `jax.debug.print` is.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    @primitive.def_effectful_abstract_eval
    def types(*operands: Any, **params: Any) -> tuple[list[Any], set[Any]]:
        return types_of(results(**params), operands), {_REPORTING} if reports(**params) else set()

    @functools.lru_cache(_REMEMBERED)
    def jitted(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    primitive.def_impl(run)
    return primitive


def types_of(results: Iterable[Any], operands: Sequence[Any]) -> list[Any]:
    """Each device computes the whole of a result. Inside `shard_map`, that varies as the operands do."""
    like = operands[0] if operands else jax.core.ShapedArray((), bool)
    whole = like.sharding.update(spec=jax.P())
    return [like.update(shape=each.shape, dtype=each.dtype, weak_type=False, sharding=whole) for each in results]


def placed_alike(values: Sequence[Any]) -> list[Any]:
    """Give each device the whole of each. Inside `shard_map`, each varies along all the axes that any does.

    JAX can then see how a gradient is summed or cut to suit its argument.
    """
    values = [jax.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x for x in values]
    own = [jax.typeof(value).mat.varying for value in values]
    every = frozenset().union(*own)
    return [x if axes == every else jax.lax.pcast(x, tuple(every - axes), to="varying") for x, axes in zip(values, own)]


def sum_to(x: Any, shape: Sequence[int]) -> Any:
    """The sums along the axes by which `shape` was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple(axis for axis, extent in enumerate(padded) if extent != x.shape[axis])
    return (x.sum(axes) if axes else x).reshape(shape)


def as_array(value: Any, name: str) -> Any:
    """An argument that is only read, as a JAX array or a tracer. NumPy's become constants of the program."""
    if TRACED.owns(value):
        return value[...] if is_ref(value) else value
    if isinstance(value, jax.Array):
        return value
    if not (arrays.NUMPY.owns(value) or jnp.isscalar(value) and hasattr(value, "dtype")):
        raise ArgumentError(f"JAX is tracing this call, so `{name}` must be its array or NumPy's, not {_kind(value)}")
    TRACED.require(dtype_of(value.dtype, name), f"`{name}`")
    return jnp.array(value)


def _kind(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
