"""Match a call's arguments with a program's parameters, thoroughly: every refusal names its parameter."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pytile import dtypes, ir, visit
from pytile.arith import as_multiple
from pytile.conversions import convert, scalar
from pytile.errors import ArgumentError
from pytile.ir import Buffer, Expr, Var
from pytile.options import Variant
from pytile.runtime import arrays
from pytile.runtime.arrays import Array, Library
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS


class NeedsWide(Exception):
    """The call is too large for 32-bit indices."""


@dataclass
class Call:
    """The checked arguments of one call, and the arrays that are allocated for it.

    Integers and bools are Python's, floats are NumPy scalars. A tensor given as None has no array.
    """

    scalars: dict[Var, Any]
    arrays: dict[Buffer, Array]
    library: Library
    device: int | None


class Signature:
    """The parameters of a tile-IR program, and what its body does with them."""

    def __init__(self, program: ir.Program, wide: bool) -> None:
        self.program, self.wide = program, wide
        self.inputs = [param for param in program.params if isinstance(param, Buffer)]
        used = dict.fromkeys(access.buffer for access in visit.accesses(program.body))
        self.touched = {buffer.storage for buffer in used}
        self.wider_views = [view for view in used if view.dtype.bytes > view.storage.dtype.bytes]
        self.wide_from = wide_from(program)
        self.written = visit.written(program.body)
        self.outputs = [buffer for buffer in self.inputs if buffer in self.written]
        self.allocations = [
            stmt for stmt in program.body if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "global"
        ]
        self.unset = {stmt.buffer for stmt in self.allocations if not stmt.zeroed}  # they start with no values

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
        """Check the arguments against the declarations, and read the T.dynamic sizes off them."""
        scalars: dict[Var, Any] = {}
        given: dict[Buffer, Array] = {}
        for param, value in zip(self.program.params, args, strict=True):
            if isinstance(param, Var):
                scalars[param] = to_scalar(value, param)
            elif value is not None:
                given[param] = _of_declared_type(arrays.describe(value, param.name), param)
            elif param in self.touched:
                raise ArgumentError(f"`{param.name}` is None, but the kernel uses it")
        origins = {var: var.name for var in scalars}
        if not self.wide and any(_reach(a.shape, a.strides) >= self.wide_from[buffer] for buffer, a in given.items()):
            raise NeedsWide
        self._read_sizes(given, scalars, origins)
        for buffer, array in given.items():
            _check_geometry(buffer, array, scalars, origins)
        first = min(given.values(), key=_precedence, default=None)
        library, device = (first.library, first.device) if first else arrays.without_arguments()
        return Call(scalars, given, library, device)

    def _read_sizes(self, given: dict[Buffer, Array], scalars: dict[Var, Any], origins: dict[Var, str]) -> None:
        found = []
        for buffer, array in given.items():
            for axis, (extent, stride) in enumerate(zip(array.shape, array.strides)):
                found.append((0, buffer.shape[axis], extent, buffer))
                found.append((1 if extent > 1 and array.size else 2, buffer.strides[axis], stride, buffer))
        for _, size, value, buffer in sorted(found, key=lambda entry: entry[0]):  # a stride that matters goes first
            if isinstance(size, Var) and size not in scalars:
                scalars[size], origins[size] = value, buffer.name
        for _, expr, value, buffer in found:  # what this rounds, the check of the shapes refuses
            if (multiple := as_multiple(expr)) and multiple.size not in scalars:
                scalars[multiple.size] = max((value - multiple.offset) // multiple.factor, 0)
                origins[multiple.size] = buffer.name
        extents = {extent for buffer in self.program.tensors for extent in buffer.shape}
        for size in self.program.sizes:
            if size not in scalars:
                self._require_unused(size, given)
                scalars[size], origins[size] = 0, size.name
            if not self.wide and scalars[size] >= WIDE_ELEMENTS:
                raise NeedsWide
            if abs(scalars[size]) > size.dtype.max or (scalars[size] < 0 and size in extents):
                raise ArgumentError(
                    f"`{origins[size]}` makes the size {size.name} = {scalars[size]}, which is out of range"
                )

    def _require_unused(self, size: Var, given: dict[Buffer, Array]) -> None:
        """A size that only tensors given as None could have supplied."""
        buffers = [*given, *(stmt.buffer for stmt in self.allocations)]
        buffers += [access.buffer for access in visit.accesses(self.program.body)]
        exprs = [expr for buffer in buffers for expr in buffer.shape + buffer.strides]
        exprs += [expr for stmt in visit.walk(self.program.body) for expr in visit.operands(stmt)]
        if size in visit.variables(*exprs):
            source = next(buffer for buffer in self.inputs if size in visit.variables(*buffer.shape, *buffer.strides))
            raise ArgumentError(f"`{source.name}` is None, but the kernel takes the size {size.name} from it")

    def check_memory(self, call: Call) -> None:
        """Check what no declaration states: one device for all, and that written arrays can be written."""
        on_gpu = next((buffer for buffer, array in call.arrays.items() if array.device is not None), None)
        for buffer, array in call.arrays.items():
            if on_gpu is not None and array.device != call.arrays[on_gpu].device:
                raise ArgumentError(
                    f"`{buffer.name}` is on {_place(array)}, but `{on_gpu.name}` is on {_place(call.arrays[on_gpu])}; "
                    "all tensors must be on one device"
                )
            if buffer in self.written and not array.writable:
                raise ArgumentError(f"`{buffer.name}` is read-only, but the kernel writes to it")
            if buffer in self.written and array.size and 0 in array.strides:
                raise ArgumentError(f"`{buffer.name}` is broadcast (it has a stride of 0), but the kernel writes to it")
        for view in self.wider_views:
            if (base := call.arrays.get(view.storage)) and base.size and base.address % view.dtype.bytes:
                raise ArgumentError(
                    f"the kernel views `{view.storage.name}` as {view.dtype}, so its address must be a multiple of "
                    f"{view.dtype.bytes}; pass a copy"
                )

    def allocate(self, call: Call, shapes: Sequence[tuple[int, ...]]) -> None:
        """Add the outputs and scratch to the call, given their shapes. From here on, its arguments count as written."""
        for stmt, shape in zip(self.allocations, shapes, strict=True):
            if any(extent < 0 for extent in shape):
                raise ArgumentError(f"these arguments give `{stmt.buffer.name}` the shape {shape}", stmt.loc)
            if not self.wide and (max((0, *shape)) >= WIDE_ELEMENTS or math.prod(shape) >= self.wide_from[stmt.buffer]):
                raise NeedsWide
        for stmt, shape in zip(self.allocations, shapes):
            allocate = call.library.allocate if stmt.buffer in self.program.results else call.library.scratch
            call.arrays[stmt.buffer] = allocate(shape, stmt.buffer.dtype, call.device, stmt.zeroed)
        for buffer in self.outputs:
            call.arrays[buffer].library.announce_write(call.arrays[buffer].value)

    def variant(self, call: Call) -> Variant:
        """What the generated code may take for granted about this call."""
        unaligned = set()
        for position, buffer in enumerate(self.program.tensors):
            if buffer in self.touched:
                array, strides = call.arrays[buffer], _evaluate(buffer.strides, call.scalars)
                offsets = [strides[axis] * buffer.dtype.bytes for axis in pitch_axes(buffer)]
                sizes = [*offsets, *(array.shape[axis] for axis in run_time_axes(buffer))]
                if any(offset % VECTOR_BYTES for offset in (array.address, *offsets)) or min(sizes, default=1) < 1:
                    unaligned.add(position)
        bounds = [(call.arrays[a].bounds, call.arrays[b].bounds) for a, b in self.hazards()]
        aliased = any(max(a[0], b[0]) < min(a[1], b[1]) for a, b in bounds)
        return Variant(frozenset(unaligned), aliased, self.wide)

    def hazards(self) -> list[tuple[Buffer, Buffer]]:
        """The pairs of tensor parameters whose overlap would matter."""
        used = [buffer for buffer in self.inputs if buffer in self.touched]
        return [(a, b) for i, a in enumerate(used) for b in used[:i] if a in self.written or b in self.written]


def wide_from(program: ir.Program) -> dict[Buffer, int]:
    """The reach at which each tensor needs 64-bit indices. A view with a narrower dtype has more elements than it."""
    limits = dict.fromkeys(program.tensors, WIDE_ELEMENTS)
    for view in (access.buffer for access in visit.accesses(program.body)):
        if (tensor := view.storage) in limits:
            limits[tensor] = min(limits[tensor], WIDE_ELEMENTS * view.dtype.bytes // tensor.dtype.bytes)
    return limits


def is_always_wide(program: ir.Program) -> bool:
    """Whether constant extents and strides alone call for 64-bit indices."""
    return any(
        _reach([ir.static(e) or 1 for e in buffer.shape], [ir.static(s) or 0 for s in buffer.strides]) >= limit
        for buffer, limit in wide_from(program).items()
    )


def pitch_axes(buffer: Buffer) -> list[int]:
    """The axes whose strides decide, at run time, whether a tensor's rows are aligned."""
    return [axis for axis, stride in enumerate(buffer.strides[:-1]) if ir.static(stride) is None]


def run_time_axes(buffer: Buffer) -> list[int]:
    """The axes whose extents decide, at run time, whether a tensor is empty."""
    return [axis for axis, extent in enumerate(buffer.shape) if ir.static(extent) is None]


def to_scalar(value: Any, param: Var) -> Any:
    """The argument of a scalar parameter, as host code holds it."""
    dtype = param.dtype
    if isinstance(value, (numbers.Integral, np.bool_)) and not isinstance(value, np.timedelta64):
        value = int(value)
        high = int(float(ml_dtypes.finfo(dtype.numpy).max)) if dtype.is_float else dtype.max
        low = -high if dtype.is_float else dtype.min
        if not low <= value <= high:
            shown = value if value.bit_length() < 128 else "a huge integer"
            raise ArgumentError(f"`{param.name}` is {shown}, which does not fit {dtype}")
        return scalar(value, dtype) if dtype.is_float else value if dtype.is_integer else bool(value)
    if dtype.is_float and isinstance(value, np.generic) and dtypes.lookup(value.dtype):
        return convert(value, dtype)
    if dtype.is_float and isinstance(value, float):
        return scalar(value, dtype)
    wanted = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "a bool"
    raise ArgumentError(f"`{param.name}` has type {dtype} and takes {wanted}, not {type(value).__name__}")


def listed(returned: Any) -> list[Any]:
    """What a kernel, or a function that stands for one, has returned: nothing, one result, or several."""
    return [] if returned is None else list(returned) if isinstance(returned, (list, tuple)) else [returned]


def _precedence(array: Array) -> tuple[bool, bool]:
    """The first array to have a library of its own, or failing that a stream, decides the call's."""
    return not array.library.has_arrays, array.library.ordering == "none"


def _of_declared_type(array: Array, buffer: Buffer) -> Array:
    if array.dtype.numpy != buffer.dtype.numpy:
        raise ArgumentError(f"`{buffer.name}` must have dtype {buffer.dtype.numpy}, not {array.dtype}")
    if len(array.shape) != len(buffer.shape):
        raise ArgumentError(f"`{buffer.name}` must be {len(buffer.shape)}-dimensional, but has shape {array.shape}")
    return array


def _check_geometry(buffer: Buffer, array: Array, scalars: dict[Var, Any], origins: dict[Var, str]) -> None:
    def mismatch(what: str, declared: Sequence[Expr], wanted: object, got: object, advice: str = "") -> ArgumentError:
        sizes = sorted(visit.variables(*declared), key=lambda size: size.name)
        known = ", ".join(f"{size.name} = {scalars[size]} from `{origins[size]}`" for size in sizes)
        where = f" (with {known})" if known else ""
        return ArgumentError(f"`{buffer.name}` must have {what} {wanted}{where}, not {got}{advice}")

    shape, strides = _evaluate(buffer.shape, scalars), _evaluate(buffer.strides, scalars)
    if shape != array.shape:
        raise mismatch("shape", buffer.shape, shape, array.shape)
    if array.size and any(extent > 1 and a != b for extent, a, b in zip(shape, strides, array.strides)):
        advice = "; pass a contiguous copy, or declare it as a T.StridedTensor" if is_dense(buffer) else ""
        raise mismatch("strides", buffer.strides, strides, array.strides, advice)


def is_dense(buffer: Buffer) -> bool:
    """Whether a tensor is declared contiguous, in row-major order."""
    return buffer.strides == ir.dense_strides(buffer.shape)


def _evaluate(exprs: Sequence[Expr], scalars: dict[Var, Any]) -> tuple[int, ...]:
    known = {
        var: ir.const(float(scalars[var]) if var.dtype.is_float else scalars[var], var.dtype)
        for var in visit.variables(*exprs)
    }
    return tuple(ir.static(visit.substitute(expr, known)) or 0 for expr in exprs)


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The largest of a tensor's extents, its strides and its span, in elements."""
    span = 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, strides))
    return max((span, *shape, *map(abs, strides)))


def _place(array: Array) -> str:
    return "the host" if array.device is None else f"cuda:{array.device}"
