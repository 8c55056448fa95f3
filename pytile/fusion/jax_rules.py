"""A fusion as a JAX primitive, with its `vmap` and its derivatives in either mode and to any order. This imports JAX.

A tangent is another fusion, which is linear in the arguments' tangents. Its transpose is its reverse-mode derivative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching, mlir

from pytile.fusion import derivatives
from pytile.fusion.executable import Executable, where
from pytile.runtime import binding
from pytile.runtime.traced import TRACED
from pytile.xla import primitives
from pytile.xla.sites import Slot


def call(executable: Executable, values: Sequence[Any]) -> Any:
    for output in executable.graph.outputs:
        TRACED.require(output.dtype)
    arrays = [primitives.as_array(value, each.label) for value, each in zip(values, executable.graph.arguments)]
    return executable.packed(_FUSION.bind(*primitives.placed_alike(arrays), executable=executable))


def _results(executable: Executable) -> list[Slot]:
    return [Slot(output.shape, output.dtype.numpy) for output in executable.graph.outputs]


def _evaluate(executable: Executable, derived: derivatives.Derived, values: Sequence[Any], seeds: Sequence[Any]) -> Any:
    """The terms of a derivative, each after the position of its owner."""
    arguments = [*(seeds[at] for at in derived.seeds), *(values[at] for at in derived.reads)]
    return zip(derived.owners, _FUSION.bind(*arguments, executable=executable) if derived.owners else ())


def _differentiate(values: Sequence[Any], tangents: Sequence[Any], *, executable: Executable) -> tuple[Any, Any]:
    results = _FUSION.bind(*values, executable=executable)
    derivative = executable.derivative(derivatives.forward, where(type(each) is not ad.Zero for each in tangents))
    found = dict(_evaluate(*derivative, values, tangents))
    return results, [found.get(at, ad.Zero(jax.typeof(y).to_tangent_aval())) for at, y in enumerate(results)]


def _transpose(gradients: Sequence[Any], *values: Any, executable: Executable) -> list[Any]:
    """The slopes along the unknown arguments do not depend on them, so the derivative reads none."""
    wanted, seeded = where(map(ad.is_undefined_primal, values)), where(type(each) is not ad.Zero for each in gradients)
    totals: dict[int, Any] = {}
    for at, term in _evaluate(*executable.derivative(derivatives.reverse, wanted, seeded), values, gradients):
        term = primitives.sum_to(term, values[at].aval.shape)
        totals[at] = totals[at] + term if at in totals else term
    return [totals[at].astype(value.aval.dtype) if at in totals else None for at, value in enumerate(values)]


def _batch(values: Sequence[Any], axes: Sequence[int | None], *, executable: Executable) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(values, axes) if axis is not None)
    batched, out_axes = executable.batched(where(axis is not None for axis in axes), size)
    arguments = [
        value if axis is None else jax.numpy.moveaxis(value, axis, 0).reshape(argument.shape)
        for value, axis, argument in zip(values, axes, batched.graph.arguments)
    ]
    results = zip(_FUSION.bind(*arguments, executable=batched), out_axes, executable.graph.outputs)
    return [y if axis is None else y.reshape(size, *plain.shape) for y, axis, plain in results], out_axes


_FUSION = primitives.define("pytile_fusion", _results)
mlir.register_lowering(_FUSION, mlir.lower_fun(lambda *values, executable: binding.listed(executable(*values))))
batching.primitive_batchers[_FUSION] = _batch
ad.primitive_jvps[_FUSION] = _differentiate
ad.primitive_transposes[_FUSION] = _transpose
