"""A call of an operator as one JAX primitive, around the kernels that its `run` has staged.

So the innermost transformation meets the whole operator. `vmap` makes it one larger call, whose gradient is then that
call's own: the gradient of a shared weight is one GEMM, and not a sum of products.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pytile import xla
from pytile.errors import ArgumentError
from pytile.ops._registration import Framework, Gradient, Operator
from pytile.runtime.traced import TRACED
from pytile.xla import primitives


@jax.tree_util.register_static
@dataclass(frozen=True)
class StandIn:
    shape: tuple[int, ...]
    dtype: Any


def call(F: Framework, operator: Operator, arguments: Sequence[Any], in_parts: Callable[..., Any] | None = None) -> Any:
    """`in_parts` computes the same with what JAX can differentiate, for an operator that has no gradient of its own."""
    arguments = [*arguments, *operator.defaults[len(arguments) :]]
    arrays, tree = jax.tree.flatten([arguments[at] for at in operator.tensors])
    turned = tuple(operator.takes_transposes and at < 2 and is_transposed(x) for at, x in enumerate(arrays))
    options = [None if at in operator.tensors else value for at, value in enumerate(arguments)]
    arrays = primitives.placed_alike(arrays)
    own = _Call(F, operator, options, tree, turned, in_parts)
    staged = _Staged(own, own.run, arrays)
    return staged.results.unflatten(_OPERATOR.bind(*arrays, staged=staged))


def is_transposed(x: Any) -> bool:
    """Whether the last two axes of a tracer have just been swapped.

    JAX does not promise the attributes that tell. A wrong answer costs XLA a copy, and changes no result.
    """
    while isinstance(x, jax.core.Tracer):
        equation = getattr(x, "parent", None)
        if not (sources := getattr(equation, "in_tracers", None)):
            x = getattr(x, "primal", getattr(x, "val", None))  # under `grad` and `vmap`
        elif (order := getattr(equation, "params", {}).get("permutation")) is not None:
            return tuple(order[-2:]) == (len(order) - 1, len(order) - 2) and not is_transposed(sources[0])
        elif str(getattr(equation, "primitive", "")) == "convert_element_type":
            x = sources[0]
        else:
            break
    return False


class _Call(NamedTuple):
    """All of a call but its arrays, which are the leaves of `tree`. Those that are `turned` lie transposed."""

    F: Framework
    operator: Operator
    options: Sequence[Any]
    tree: Any
    turned: tuple[bool, ...]
    in_parts: Callable[..., Any] | None

    def arguments(self, arrays: Sequence[Any]) -> list[Any]:
        """One for each parameter, given something for each array."""
        tensors = dict(zip(self.operator.tensors, self.tree.unflatten(arrays)))
        return [tensors.get(at, value) for at, value in enumerate(self.options)]

    def run(self, *arrays: Any) -> Any:
        if self.operator.is_composite:  # XLA may otherwise skip an argument's rounding for its own part of the work
            return self.operator.run(self.F, *self.arguments(jax.lax.optimization_barrier(arrays)))
        views = [_turned_view(x) if is_turned and x.ndim > 1 else x for x, is_turned in zip(arrays, self.turned)]
        return jax.tree.map(xla.contents, self.operator.run(*self.arguments(views)))


def _turned_view(x: Any) -> Any:
    """XLA cancels this transposition against the caller's."""
    array = TRACED.describe(x.mT, "an operand")
    shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (array.shape, array.strides))
    return array._replace(shape=shape, strides=strides)


class _Staged:
    """A call's kernels. It may be a `vmap` along `axes` of an `inner` one, whose kernels each batch themselves."""

    def __init__(
        self,
        call: _Call,
        run: Callable[..., Any],
        arrays: Sequence[Any],
        inner: _Staged | None = None,
        axes: tuple[int | None, ...] = (),
    ) -> None:
        self.call, self.inner, self.axes = call, inner, axes
        self.jaxpr, shapes = jax.make_jaxpr(lambda *given: run(*given), return_shape=True)(*arrays)
        self.results = jax.tree.structure(shapes)

    def __repr__(self) -> str:
        return self.call.operator.name

    def kernels(self, *arrays: Any) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*arrays)


# ---------------------------------------------------------------------------------- vmap


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, staged: _Staged) -> tuple[Any, Any]:
    own, names = staged.call, staged.call.operator.names
    size = next(x.shape[axis] for x, axis in zip(arrays, axes) if axis is not None)
    one = dict(zip(names, own.arguments(staged.jaxpr.in_avals)))
    owners = [names[at] for at in own.operator.tensors for _ in jax.tree.leaves(one[names[at]])]
    mapped = {name for name, axis in zip(owners, axes) if axis is not None}
    for stacked, merged, applies in () if staged.inner else own.operator.batching:
        has_axes = all(each.ndim for name in stacked + merged for each in jax.tree.leaves(one[name]))
        if mapped <= {*stacked, *merged} and has_axes and applies(**one):
            moved = [
                batching.bdim_at_front(x, axis, size) if name in stacked + merged else x
                for name, x, axis in zip(owners, arrays, axes)
            ]
            moved = [jax.lax.collapse(x, 0, 2) if name in merged else x for name, x in zip(owners, moved)]
            arguments = [value + 1 if name == "dim" else value for name, value in zip(names, own.arguments(moved))]
            results = jax.tree.leaves(call(own.F, own.operator, arguments, own.in_parts))
            shaped = [y.reshape(size, *each.shape) for y, each in zip(results, staged.jaxpr.out_avals, strict=True)]
            return shaped, [0] * len(shaped)
    mapped_call = _Staged(own, jax.vmap(staged.kernels, tuple(axes)), arrays, staged, tuple(axes))
    return _OPERATOR.bind(*arrays, staged=mapped_call), [0] * len(mapped_call.jaxpr.out_avals)


# ---------------------------------------------------------------------------------- gradients


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, staged: _Staged) -> tuple[Any, Any]:
    """The tangents of the results can only be transposed, as those of any `custom_vjp` can."""
    is_needed = [type(each) is not ad.Zero for each in tangents]
    function, moving = _differentiable(staged, is_needed), [at for at, flag in enumerate(is_needed) if flag]

    def of_moving(*values: Any) -> Any:
        new = dict(zip(moving, values))
        return function(*(new.get(at, x) for at, x in enumerate(arrays)))

    results, found = jax.jvp(of_moving, [arrays[at] for at in moving], [tangents[at] for at in moving])
    is_flat = [each.dtype == jax.dtypes.float0 for each in found]
    return results, [ad.Zero(jax.typeof(y).to_tangent_aval()) if no else d for y, d, no in zip(results, found, is_flat)]


def _differentiable(staged: _Staged, is_needed: Sequence[bool]) -> Callable[..., list[Any]]:
    own, name = staged.call, staged.call.operator.name
    if staged.inner:
        return jax.vmap(_differentiable(staged.inner, is_needed), staged.axes)
    if in_parts := own.in_parts:
        return lambda *arrays: jax.tree.leaves(in_parts(*own.arguments(arrays)))
    if own.operator.gradient:
        return _with_gradient(staged, own.operator.gradient, is_needed)
    lack = "second derivative" if name.endswith("_backward") else "gradient"
    raise ArgumentError(
        f"pytile.ops.{name.removesuffix('_backward')} has no {lack}, and JAX is differentiating it; "
        "if none is meant to pass, apply jax.lax.stop_gradient to its arguments"
    )


@jax.tree_util.register_pytree_node_class
class _Turned:
    """A transposed array, saved as it lies."""

    def __init__(self, base: Any) -> None:
        self.base = base

    def tree_flatten(self) -> tuple[Any, None]:
        return (self.base,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> _Turned:
        return cls(*children)


def _with_gradient(staged: _Staged, gradient: Gradient, is_needed: Sequence[bool]) -> Callable[..., list[Any]]:
    own, operator, types = staged.call, staged.call.operator, staged.jaxpr.in_avals
    flags = dict(zip(operator.tensors, own.tree.unflatten(is_needed)))
    needed = [False if flags.get(at) is None else flags[at] for at in range(len(operator.names))]
    count = gradient.results(*own.tree.unflatten(types))

    @jax.custom_vjp
    def function(*arrays: Any) -> list[Any]:
        return _OPERATOR.bind(*arrays, staged=staged)

    def forward(*primals: Any) -> tuple[list[Any], list[Any]]:
        results = _OPERATOR.bind(*(arrays := [each.value for each in primals]), staged=staged)
        saved = gradient.save(own.F, staged.results.unflatten(results), *own.tree.unflatten(arrays))
        turned = {id(x) for x, is_turned in zip(arrays, own.turned) if is_turned and x.ndim > 1}
        return results, [_Turned(x.mT) if id(x) in turned else x for x in saved]

    def pull_back(rule: Callable[..., Sequence[Any]], seeds: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
        saved = [x.base.mT if type(x) is _Turned else x for x in jax.tree.map(jnp.asarray, saved)]
        found = dict(enumerate(rule(own.F, needed, *seeds, *saved, *operator.options(own.options))))
        leaves: list[Any] = []
        for at, like in zip(operator.tensors, own.tree.unflatten(types)):
            given = found.get(at)
            leaves += (given or [None] * len(like)) if isinstance(like, list) else [] if like is None else [given]
        return [
            jnp.reshape(each, like.shape).astype(like.dtype) if is_wanted and each is not None else None
            for each, like, is_wanted in zip(leaves, types, is_needed, strict=True)
        ]

    def backward(saved: Sequence[Any], seeds: Sequence[Any]) -> tuple[Any, ...]:
        seeds = staged.results.unflatten([_seed(each, gradient.takes_none) for each in seeds])
        seeds = [each if at < count else None for at, each in enumerate(seeds if type(seeds) is tuple else [seeds])]
        in_parts = functools.partial(pull_back, gradient.backward)
        if not gradient.fused:
            return tuple(in_parts(seeds, saved))
        fused = jax.custom_vjp(functools.partial(pull_back, gradient.fused))
        fused.defvjp(functools.partial(jax.vjp, in_parts), lambda transpose, given: transpose(given))
        return tuple(fused(seeds, saved))

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _seed(given: Any, takes_none: bool) -> Any:
    if type(given) is not jax.custom_derivatives.SymbolicZero:
        return given
    return None if takes_none or given.dtype == jax.dtypes.float0 else ad.zeros_like_aval(given.aval)


_OPERATOR = Primitive("pytile_operator")
_OPERATOR.multiple_results = True
_OPERATOR.def_effectful_abstract_eval(lambda *_, staged: (staged.jaxpr.out_avals, staged.jaxpr.effects))
_OPERATOR.def_impl(lambda *arrays, staged: staged.kernels(*arrays))
mlir.register_lowering(_OPERATOR, mlir.lower_fun(lambda *arrays, staged: staged.kernels(*arrays)))
batching.primitive_batchers[_OPERATOR] = _batch
ad.primitive_jvps[_OPERATOR] = _differentiate
