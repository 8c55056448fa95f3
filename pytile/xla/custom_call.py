"""The JAX primitive of a call site: XLA's custom call, its `vmap`, and its refusal to be differentiated."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir

from pytile import backends, ir
from pytile.errors import ArgumentError, CompileError
from pytile.runtime import binding
from pytile.runtime.traced import Memory, start_of
from pytile.xla import batches, ffi, primitives, sites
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
    """Failing one launch, the batch stays one custom call, which launches the kernel on each element where it lies."""
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    flags = tuple(axis is not None or at in site.aliases for at, axis in enumerate(axes))
    moved = [batching.bdim_at_front(x, axis, size) if has else x for x, axis, has in zip(operands, axes, flags)]
    results = None if batch or site.reports else _in_one_launch(site, moved, flags, size)
    if results is None:
        results = CALL.bind(*moved, site=site, batch=((size, flags), *batch))
    return results, [0] * len(results)


def _in_one_launch(site: Site, operands: Sequence[Any], flags: Sequence[bool], size: int) -> list[Any] | None:
    """Call the kernel's batched program on these operands. None, if it has none that compiles."""
    signature, first = site.signature, len(site.operands)
    memories = {at: Memory(x.shape, x.dtype, x) for at, x in enumerate(operands)}
    memories |= {first + at: Memory((size, *slot.shape), slot.dtype) for at, slot in enumerate(site.results)}
    memories |= {first + result: memories[operand] for operand, result in site.aliases.items()}
    arguments, strides = [], {}
    for at, param in enumerate(signature.program.params):
        if isinstance(param, ir.Var) or (view := site.views.get(param)) is None:
            arguments.append(site.scalars.get(param))  # type: ignore[arg-type]
            continue
        memory = Memory(view.shape, view.dtype.numpy) if view.value is None else memories[view.value]
        if view.value is not None and (view.value >= first or flags[view.value]):
            step = math.prod(memory.shape[1:]) * memory.dtype.itemsize // view.dtype.bytes
            strides[at] = None if param in signature.dense and step == view.size else step
            view = view._replace(shape=(size, *view.shape), strides=(step, *view.strides))
        arguments.append(view._replace(value=memory, address=start_of(memory) + view.address))
    if not size or not batches.can_join(signature, [signature.program.params[at] for at in strides]):  # type: ignore[misc]
        return None
    try:
        returned = site.kernel._adapt(batches.joined, batches.Axis(size, tuple(strides.items())))(*arguments)
    except (ArgumentError, CompileError):
        return None
    own = zip(signature.program.results, binding.listed(returned))
    made = {site.views[buffer].value: array for buffer, array in own if buffer not in signature.inputs}
    return [made.get(at, memories[at].contents) for at in range(first, first + len(site.results))]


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
