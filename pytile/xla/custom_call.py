"""The JAX primitive of a call site: XLA's custom call, its `vmap`, and its refusal to be differentiated."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from pytile import backends
from pytile.errors import ArgumentError
from pytile.xla import ffi, primitives, sites
from pytile.xla.sites import Batch, Site, Slot


def _on_host(frame: ffi.Frame) -> None:
    sites.runner_of(frame.text()).run_on_host(frame.addresses())


def _on_gpu(frame: ffi.Frame) -> None:
    sites.runner_of(frame.text()).run_on_gpu(frame.addresses(), frame.stream())


_HANDLERS = {
    ("pytile", "cpu"): ffi.handler(_on_host, is_capturable=False),
    ("pytile", "CUDA"): ffi.handler(_on_gpu, is_capturable=True),
    ("pytile_waiting", "CUDA"): ffi.handler(_on_gpu, is_capturable=False),
}
for (_target, _platform), _handler in _HANDLERS.items():
    jax.ffi.register_ffi_target(_target, jax.ffi.pycapsule(_handler), _platform)


def _results(site: Site, batch: Batch) -> list[Slot]:
    return [Slot((*(size for size, _ in batch), *slot.shape), slot.dtype) for slot in site.results]


def _lower(context: Any, *operands: Any, site: Site, batch: Batch, is_gpu: bool) -> Sequence[Any]:
    """The scratch is among the results, so that XLA plans its memory with the rest."""
    backend = backends.choose()
    if is_gpu and backend.device and site.code.functions:
        site.code.binary()  # NVRTC's time and its errors belong to compiling
    rule = jax.ffi.ffi_lowering(
        "pytile_waiting" if is_gpu and (site.reports or not backend.device) else "pytile",
        operand_output_aliases=site.aliases,
        has_side_effect=site.reports,
    )
    results = [*context.avals_out, *primitives.types_of(site.scratch, context.avals_in)]
    return rule(context.replace(avals_out=results), *operands, kernel=sites.key_of(site, batch))[: len(site.results)]


def _batch(operands: Sequence[Any], axes: Sequence[int | None], *, site: Site, batch: Batch) -> tuple[Any, Any]:
    """The batch stays one custom call, which launches the kernel on each element where it lies."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    flags = tuple(axis is not None or at in site.aliases for at, axis in enumerate(axes))
    moved = [batching.bdim_at_front(x, axis, size) if has else x for x, axis, has in zip(operands, axes, flags)]
    results = CALL.bind(*moved, site=site, batch=((size, flags), *batch))
    return results, [0] * len(results)


def _differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, site: Site, batch: Batch) -> tuple[Any, Any]:
    has_tangent = any(type(each) is not ad.Zero for each in tangents)
    if has_tangent and any(jnp.issubdtype(slot.dtype, jnp.floating) for slot in site.results):
        raise ArgumentError(
            f"JAX is differentiating the kernel {site}, whose derivative is unknown. Give it one with jax.custom_vjp "
            "or jax.custom_jvp; or, if no gradient is meant to pass, apply jax.lax.stop_gradient to its arguments",
            site.signature.program.loc,
        )
    results = CALL.bind(*operands, site=site, batch=batch)
    return results, [ad.Zero(jax.typeof(each).to_tangent_aval()) for each in results]


CALL = primitives.define("pytile_kernel", _results, lambda site, batch: site.reports)
mlir.register_lowering(CALL, functools.partial(_lower, is_gpu=False), platform="cpu")
mlir.register_lowering(CALL, functools.partial(_lower, is_gpu=True), platform="cuda")
batching.primitive_batchers[CALL] = _batch
ad.primitive_jvps[CALL] = _differentiate
