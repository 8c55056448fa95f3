"""Kernels inside `jax.jit`. This imports JAX.

A call on tracers is checked and lowered as any other, and then becomes one custom call of XLA's program.

    ffi           the C ABI, through ctypes
    sites         what runs when XLA makes the call
    custom_call   the primitive, with its rules
    batches       the program for a whole `vmap`
    primitives    what every primitive of pytile's shares
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from pytile import ir
from pytile.backends.specialisation import Specialisation
from pytile.errors import ArgumentError
from pytile.runtime import arrays
from pytile.runtime.binding import Call, Signature
from pytile.runtime.library import Array
from pytile.runtime.traced import ANY_DEVICE, TRACED, Memory, is_ref, start_of
from pytile.xla import primitives
from pytile.xla.custom_call import CALL
from pytile.xla.sites import Kernel, Site, Slot


def arguments(signature: Signature, args: Sequence[object]) -> list[object]:
    """The arguments of a traced call, with each concrete array made a constant of the program."""
    found = list(args)
    for at, (param, value) in enumerate(zip(signature.program.params, args)):
        if not (type(value) is Array or arrays.library_of(value)):
            continue
        if isinstance(param, ir.Buffer):
            array = found[at] = _described(value, param.name, param in signature.program.results)
            if param in signature.written and not array.writable:
                raise ArgumentError(
                    f"`{param.name}` is immutable while JAX is tracing, but the kernel writes to it; "
                    f"pass jax.new_ref({param.name}), and read that afterwards"
                )
        elif param.name in signature.program.pointers:
            raise ArgumentError(f"`{param.name}` is a bare pointer, so JAX cannot be told what the kernel does with it")
    return found


def _constant(value: Any) -> Memory:
    """Any JAX array, as one that takes part in a traced call."""
    return Memory(value.shape, value.dtype, value, is_mutable=False)


def _described(value: Any, name: str, is_returned: bool) -> Array:
    if TRACED.among([value]):
        return arrays.describe(value, name)
    if not arrays.NUMPY.owns(value) or is_returned or not value.size:
        return TRACED.describe(_constant(primitives.as_array(value, name)), name)
    array = arrays.describe(value, name)  # whose strides the kernel may have been traced for
    start, count = array.footprint
    span = _constant(primitives.as_array(array._replace(shape=(count,), strides=(1,), address=start).as_numpy(), name))
    address = start_of(span) + array.address - start
    return array._replace(value=span, library=TRACED, address=address, device=ANY_DEVICE, writable=False)


def contents(value: Any) -> Any:
    """The elements that a ref or a `Memory` has now; and any other value as it is."""
    if type(value) is not Memory:
        return value[...] if is_ref(value) else value
    return jnp.zeros(value.shape, value.dtype) if value.contents is None else value.contents


def stage(signature: Signature, call: Call, code: Specialisation, kernel: Kernel) -> list[Any]:
    """Add a checked call to JAX's program, and give the kernel's results."""
    program, own = signature.program, {stmt.buffer for stmt in signature.allocations}
    used = {buffer: array.value for buffer, array in call.arrays.items() if buffer in signature.touched | own}

    def distinct(buffers: Any) -> dict[int, Any]:
        return {id(value): value for buffer, value in used.items() if buffer in buffers}

    results = distinct({*signature.outputs, *own.intersection(program.results)})
    scratch = distinct(own.difference(program.results))
    operands = {key: value for key, value in distinct(signature.inputs).items() if not _is_fresh(value, key in results)}
    numbers = {key: at for at, key in enumerate([*operands, *results, *scratch])}
    views = {
        buffer: array._replace(
            value=numbers[id(array.value)] if buffer in used else None,
            address=array.address - start_of(array.value) if buffer in used and array.size else 0,
        )
        for buffer, array in call.arrays.items()
    }
    slots = tuple(tuple(Slot(x.shape, x.dtype) for x in each.values()) for each in (operands, results, scratch))
    aliases = {at: list(results).index(key) for at, key in enumerate(operands) if key in results}
    site = Site(kernel, signature, code, call.scalars, views, slots, aliases)
    written = CALL.bind(*primitives.placed_alike([*map(contents, operands.values())]), site=site, batch=())
    for value, new in zip(results.values(), written, strict=True):
        if type(value) is Memory:
            value.contents = new
        else:
            value[...] = new
    returned = (call.arrays[buffer].value if buffer in call.arrays else None for buffer in program.results)
    return [contents(value) if type(value) is Memory else value for value in returned]


def _is_fresh(value: Any, is_written: bool) -> bool:
    """Whether there is nothing to keep in it, so that it need only be a result."""
    return is_written and type(value) is Memory and value.contents is None
