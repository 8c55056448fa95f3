"""Match a call's arguments with a program's parameters, and describe them for `checks`."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytile import ir
from pytile.core import dtypes
from pytile.core.conversions import convert, python_value, scalar
from pytile.errors import ArgumentError
from pytile.ir import Buffer, Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import as_multiple
from pytile.irtools.bits import in_elements
from pytile.runtime import arrays, autograd
from pytile.runtime.arrays import Array, Library
from pytile.runtime.library import reach
from pytile.runtime.traced import TRACED
from pytile.target import WIDE_ELEMENTS


class NeedsWide(Exception):
    """The call is too large for 32-bit indices."""


@dataclass
class Call:
    """The arguments of one call, and the arrays that are allocated for it.

    Integers and bools are Python's, floats are NumPy scalars. A tensor given as None has no array.
    """

    scalars: dict[Var, Any]
    arrays: dict[Buffer, Array]
    library: Library
    device: int | None
    origins: dict[Var, str]  # the parameter that gave each scalar
    pointed: Sequence[Array] = ()  # the arrays that were given for their addresses alone

    def evaluate(self, exprs: Sequence[Expr]) -> tuple[Any, ...]:
        """The values of declared extents or strides."""
        return tuple(self.scalars[expr] if isinstance(expr, Var) else self._fold(expr) for expr in exprs)

    def _fold(self, expr: Expr) -> int:
        known = {var: ir.const(python_value(self.scalars[var], var.dtype), var.dtype) for var in visit.variables(expr)}
        return ir.static(visit.substitute(expr, known) if known else expr) or 0


class Signature:
    """The parameters of a tile-IR program, and what its body does with them."""

    def __init__(self, program: ir.Program, wide: bool) -> None:
        self.program, self.wide = program, wide
        self.inputs = [param for param in program.params if isinstance(param, Buffer)]
        used = dict.fromkeys(access.buffer for access in visit.accesses(program.body))
        self.touched = {buffer.storage for buffer in used if not buffer.is_indirect}
        self.address_use = _address_use(program)
        self.wider_views = [view for view in used if view.dtype.bytes > view.storage.dtype.bytes]
        self.wide_from = wide_from(program)
        self.written = visit.written(program.body)
        self.outputs = [buffer for buffer in self.inputs if buffer in self.written]
        self.allocations = [
            stmt for stmt in program.body if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "global"
        ]
        self.unset = {stmt.buffer for stmt in self.allocations if not stmt.zeroed}  # they start with no values
        self.dense = set(filter(is_dense, program.tensors))
        self.extents = {extent for buffer in program.tensors for extent in buffer.shape}
        pairs = itertools.combinations(filter(self.touched.__contains__, self.inputs), 2)
        self.hazards = [pair for pair in pairs if not self.written.isdisjoint(pair)]  # whose overlap would matter

    def arrange(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
        """Positional and keyword arguments, in the parameters' order."""
        names = [param.name for param in self.program.params]
        usage = f"{self.program.name}({', '.join(names)})"
        if len(args) > len(names):
            raise ArgumentError(f"{usage} takes {len(names)} arguments, not {len(args)}")
        rest = names[len(args) :]
        for name in kwargs:
            if name not in rest:
                raise ArgumentError(f"{usage} {'got two values for' if name in names else 'has no parameter'} `{name}`")
        for name in rest:
            if name not in kwargs:
                raise ArgumentError(f"{usage} is missing `{name}`")
        return [*args, *(kwargs[name] for name in rest)]

    def bind(self, args: Sequence[object]) -> Call:
        """Describe the arguments, which must be of the declared types, and read the T.dynamic sizes off them."""
        scalars: dict[Var, Any] = {}
        given: dict[Buffer, Array] = {}
        pointed: list[Array] = []
        for param, value in zip(self.program.params, args, strict=True):
            if isinstance(param, Var):
                if param.name in self.program.pointers and not isinstance(value, numbers.Integral):
                    pointed += [] if value is None else [arrays.describe(value, param.name)]
                    value = 0 if value is None else pointed[-1].address
                scalars[param] = to_scalar(value, param)
            elif value is not None:
                given[param] = _of_declared_type(arrays.describe(value, param.name), param)
            elif param in self.touched:
                raise ArgumentError(f"`{param.name}` is None, but the kernel uses it")
        origins = {var: var.name for var in scalars}
        self._read_sizes(given, scalars, origins)
        first = min((*given.values(), *pointed), key=_precedence, default=None)
        library, device = (first.library, first.device) if first else arrays.without_arguments()
        if any(array.device != device for array in pointed):
            raise ArgumentError("a pointer's array is on another device than the rest; all must be on one device")
        return Call(scalars, given, library, device, origins, pointed)

    def _read_sizes(self, given: dict[Buffer, Array], scalars: dict[Var, Any], origins: dict[Var, str]) -> None:
        found = []
        for buffer, array in given.items():
            for axis, (extent, stride) in enumerate(zip(array.shape, array.strides)):
                found.append((0, *in_elements(buffer, buffer.shape[axis], extent), buffer))
                rank = 1 if extent > 1 and array.size else 2
                found.append((rank, *in_elements(buffer, buffer.strides[axis], stride), buffer))
        for _, size, value, buffer in sorted(found, key=lambda entry: entry[0]):  # a stride that matters goes first
            if isinstance(size, Var) and size not in scalars:
                scalars[size], origins[size] = value, buffer.name
        for _, expr, value, buffer in found:  # what this rounds, the check of the shapes refuses
            if (multiple := as_multiple(expr)) and multiple.size not in scalars:
                scalars[multiple.size] = max((value - multiple.offset) // multiple.factor, 0)
                origins[multiple.size] = buffer.name
        for size in self.program.sizes:
            scalars.setdefault(size, 0)

    def source_if_used(self, size: Var, call: Call) -> str | None:
        """The tensor, given as None, that should have supplied this size; None if the call can do without it."""
        buffers = [*call.arrays, *(stmt.buffer for stmt in self.allocations)]
        buffers += [access.buffer for access in visit.accesses(self.program.body)]
        exprs = [expr for buffer in buffers for expr in buffer.shape + buffer.strides]
        sources = (each.name for each in self.inputs if size in visit.variables(*each.shape, *each.strides))
        work = [stmt for stmt in self.program.body if not isinstance(stmt, ir.Assert)]  # as the checks of its views are
        return next(sources) if size in visit.variables(*exprs, *visit.expressions(work)) else None

    def require_torch_outputs(self, args: Sequence[object]) -> None:
        """For a call that autograd records: an output of another library would cut its graph without a word."""
        if any(arrays.library_of(value) not in (None, arrays.TORCH) for value in args):
            call = self.bind(args)
            outputs = [buffer for buffer in (*self.outputs, *self.program.results) if buffer.dtype.is_float]
            if any(call.arrays.get(buffer, call).library is not arrays.TORCH for buffer in outputs):
                used = {buffer.name: array.value for buffer, array in call.arrays.items() if buffer in self.touched}
                autograd.refuse_other_library(self.program.name, used)

    def allocate(self, call: Call, shapes: Sequence[tuple[int, ...]]) -> None:
        """Add the outputs and scratch to the call, given their shapes. From here on, its arguments count as written."""
        for stmt, shape in zip(self.allocations, shapes):
            allocate = call.library.allocate if stmt.buffer in self.program.results else call.library.scratch
            call.arrays[stmt.buffer] = allocate(shape, stmt.buffer.dtype, call.device, stmt.zeroed)
        for buffer in self.outputs:
            call.arrays[buffer].library.announce_write(call.arrays[buffer].value)


def _address_use(program: ir.Program) -> ir.Stmt | None:
    """The first statement that takes a tensor's address as a number, or uses a tensor that is made at one."""
    for stmt in visit.walk(program.body):
        is_taken = isinstance(stmt, ir.Call) and stmt.name == "address_of"
        if is_taken or any(access.buffer.is_indirect for access in visit.own_accesses(stmt)):
            return stmt
    return None


def wide_from(program: ir.Program) -> dict[Buffer, int]:
    """The reach at which each tensor needs 64-bit indices. A view with a narrower dtype has more elements than it."""
    limits = dict.fromkeys(program.tensors, WIDE_ELEMENTS)
    for view in (access.buffer for access in visit.accesses(program.body)):
        if (tensor := view.storage) in limits:
            limits[tensor] = min(limits[tensor], WIDE_ELEMENTS * view.dtype.stored_bits // tensor.dtype.stored_bits)
    return limits


def is_always_wide(program: ir.Program) -> bool:
    """Whether constant extents and strides alone call for 64-bit indices."""
    return any(
        reach([ir.static(e) or 1 for e in buffer.shape], [ir.static(s) or 0 for s in buffer.strides]) >= limit
        for buffer, limit in wide_from(program).items()
    )


def to_scalar(value: Any, param: Var) -> Any:
    """The argument of a scalar parameter, as host code holds it."""
    dtype = param.dtype
    if isinstance(value, (numbers.Integral, np.bool_)) and not isinstance(value, np.timedelta64):
        value = int(value)
        high = int(float(ml_dtypes.finfo(dtype.numpy).max)) if dtype.is_float else dtype.max
        low = -high if dtype.is_float else dtype.min
        if not low <= value <= high:
            raise does_not_fit(param, value if value.bit_length() < 128 else "a huge integer")
        return scalar(value, dtype) if dtype.is_float else value if dtype.is_integer else bool(value)
    if dtype.is_float and isinstance(value, np.generic) and dtypes.lookup(value.dtype):
        return convert(value, dtype)
    if dtype.is_float and isinstance(value, float):
        return scalar(value, dtype)
    if arrays.JAX.owns(value) and not value.shape and not TRACED.owns(value):  # a function of tracers takes these too
        return to_scalar(np.asarray(value)[()], param)
    wanted = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "a bool"
    raise ArgumentError(f"`{param.name}` has type {dtype} and takes {wanted}, not {type(value).__name__}")


def does_not_fit(param: Var, value: object) -> ArgumentError:
    return ArgumentError(f"`{param.name}` is {value}, which does not fit {param.dtype}")


def listed(returned: Any) -> list[Any]:
    """What a kernel, or a function that stands for one, has returned: nothing, one result, or several."""
    return [] if returned is None else list(returned) if isinstance(returned, (list, tuple)) else [returned]


def _precedence(array: Array) -> tuple[bool, bool]:
    """The first array to have a library of its own, or failing that a stream, decides the call's."""
    return not array.library.has_arrays, array.library.ordering == "none"


def _of_declared_type(array: Array, buffer: Buffer) -> Array:
    if not buffer.dtype.is_held_by(array.dtype):
        if packed := buffer.dtype.carries:
            held = f"`{buffer.name}` holds two {packed} elements in each byte"
            raise ArgumentError(f"{held}, so pass uint8 or int8, not {array.dtype}")
        raise ArgumentError(f"`{buffer.name}` must have dtype {buffer.dtype.numpy}, not {array.dtype}")
    if len(array.shape) != len(buffer.shape):
        raise ArgumentError(f"`{buffer.name}` must be {len(buffer.shape)}-dimensional, but has shape {array.shape}")
    return array


def is_dense(buffer: Buffer) -> bool:
    """Whether a tensor is declared contiguous, in row-major order."""
    return buffer.strides == ir.dense_strides(buffer.shape)
