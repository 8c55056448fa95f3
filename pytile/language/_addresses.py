"""Pointers to elements, addresses as numbers, and tensors that are made at an address. docs/addresses.md has more."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.expr import Mode
from pytile.errors import CompileError
from pytile.frontend import mbarriers, packed
from pytile.frontend.buffers import Array, Cell, Element, Memory, View, shape_text
from pytile.frontend.builder import current
from pytile.frontend.mbarriers import MBarrier, MBarriers
from pytile.frontend.pointers import Offsets, Placed, Pointer, Within, offset
from pytile.frontend.sizes import in_sizes
from pytile.frontend.values import Value, as_dtype, as_index, as_tuple, as_value, cast, describe, inner, static_int
from pytile.irtools import arith
from pytile.language import _regions as regions
from pytile.language._arguments import choice
from pytile.target import VECTOR_BYTES

_MODES: dict[str, Mode] = {"r": "read", "w": "write", "rw": "update"}

ptr = dtypes.int64
"""The dtype of an address, in bytes: another name for int64."""


def access_ptr(
    base: object,
    access_type: str | int = "r",
    *extents: object,
    offset: object = 0,
    extent: object = None,
    ignore_last_ndim: int = 0,
) -> Any:
    """A pointer to an element, or to the first of a buffer or a slice. One into a tensor is also its address, an int64.

    A function may read through it ("r"), write ("w") or both ("rw"), anywhere in the buffer, so the extents are
    not needed. `offset` moves it along the last axis, and `ignore_last_ndim` to index 0 on that many last axes.
    """
    mode = mode_of(access_type)
    if isinstance(base, (MBarrier, MBarriers)):
        return as_pointer(base[0] if isinstance(base, MBarriers) else base)
    place = base if isinstance(base, View) else regions.tile_operand(base, "what a pointer points at")
    for each in (*(e for given in extents for e in as_tuple(given)), *([] if extent is None else [extent])):
        as_index(each, "an extent of T.access_ptr")
    view = place.view if isinstance(place, Element) else place
    if view.buffer.scope == "fragment" and view.buffer.storage not in current().on_device("a pointer").pins.layouts:
        raise CompileError(
            f"the fragment `{view.buffer.name}` is spread over the threads' registers, so it has no address; "
            "pass an element's value, copy what this thread needs to a T.alloc_local, or pin it to a T.Fragment first"
        )
    point = list(place.point) if isinstance(place, Element) else [as_index(0, "an index")] * view.ndim
    ignored = min(static_int(ignore_last_ndim, "ignore_last_ndim", least=0), view.ndim)
    point[view.ndim - ignored :] = [as_index(0, "an index")] * ignored
    if ir.static(as_index(offset, "offset").expr) != 0:
        if not point:
            raise CompileError(f"`{view.buffer.name}` is one scalar, so a pointer to it takes no offset")
        point[-1] = point[-1] + as_index(offset, "offset")
    return Pointer(view, point, mode)


def mode_of(access_type: object) -> Mode:
    """From its letters, or from a mask: 1 reads, and 2 writes."""
    if type(access_type) is int and 1 <= access_type <= len(_MODES):
        access_type = list(_MODES)[access_type - 1]
    return choice(access_type, "access_type", _MODES)


def address_of(element: object) -> Any:
    """`access_ptr(element, "rw")`."""
    return access_ptr(element, "rw")


def as_pointer(thing: object) -> object:
    """`thing`, but a buffer's `.data` or an mbarrier as a pointer. No barrier has to order the uses of an mbarrier."""
    if isinstance(thing, (MBarrier, MBarriers)):
        buffer, index = mbarriers.address(thing, "a pointer")
        return Pointer(Array(buffer, current().block), [Value(index, current().block)], "read")
    return address_of(Array(thing.buffer, current().root)) if isinstance(thing, Memory) else thing


def make_tensor(
    ptr: object,
    shape: object,
    dtype: object = dtypes.float32,
    strides: object = None,
    *,
    alignment: int | None = None,
    restrict: bool = False,
) -> Any:
    """The tensor that starts at an address, or at a pointer. Its extents and strides may be any run-time integers.

    The address must be a multiple of `alignment` bytes: by default, as many up to 16 as each of its rows is known to
    be. `restrict` promises that no element which the kernel writes is reached both through it and in another way.
    """
    builder, kind, start = current("T.make_tensor"), as_dtype(dtype), as_pointer(ptr)
    extents = [as_index(extent, "a tensor's extent") for extent in as_tuple(shape)]
    steps = [] if strides is None else [as_index(stride, "a tensor's stride") for stride in as_tuple(strides)]
    if strides is not None and len(steps) != len(extents):
        raise CompileError(f"a tensor with {len(extents)} axes needs as many strides, not {len(steps)}")
    if any((ir.static(extent.expr) or 0) < 0 for extent in extents):
        raise CompileError(f"a tensor's extents cannot be negative, as in {shape_text([e.expr for e in extents])}")
    if isinstance(start, Pointer) and start.view.buffer.scope != "global":
        return _on_chip(start, extents, kind, steps)

    known = [in_sizes(size.pure()) for size in (*extents, *steps)]
    sizes = [size.pure() if expr is None else expr for size, expr in zip((*extents, *steps), known, strict=True)]
    dims, pitches = sizes[: len(extents)], sizes[len(extents) :] or _dense_strides(sizes)
    if alignment is None:
        alignment = _natural_alignment(start, dims, pitches, kind)
    elif (alignment := static_int(alignment, "alignment", least=kind.bytes)) & (alignment - 1):
        raise CompileError(f"alignment must be a power of two, not {alignment}")
    buffer = ir.Buffer("tensor", kind, (ir.UNBOUNDED, *dims), "global", (ir.ZERO, *pitches))
    buffer = replace(buffer, alignment=alignment, restrict=bool(restrict))
    builder.unnamed.add(buffer)
    if kind.is_packed and None not in known and ir.UNBOUNDED not in dims:  # any other is one run of elements
        packed.checked(ir.Buffer(buffer.name, kind, tuple(dims), "global", tuple(pitches)))
    if any(expr is None for expr in known):
        what = "a T.make_tensor whose shape or strides are more than sizes and scalar parameters"
        builder.on_device(what).placed[buffer] = Offsets(buffer)
    address = _address(start)
    first, scope = address.pure(), builder.root
    for value in (address, *extents, *steps):
        scope = inner(scope, value.scope) or scope
    return Placed(buffer, scope, first)


def memory_at(start: object, dtype: DType) -> Placed:
    """The memory from a pointer or an address on, with one axis. In global memory, that has no edges."""
    if isinstance(start, Pointer) and start.view.buffer.scope != "global":
        return _on_chip(start, None, dtype, ())
    return make_tensor(start, Value(ir.UNBOUNDED), dtype, alignment=dtype.bytes)


def viewed(what: str, tensor: Placed, shape: object, dtype: DType, strides: object) -> Placed:
    """`T.view` of a tensor that is made at an address. What only the kernel knows, the kernel checks."""
    old = tensor.buffer
    alignment = max(old.alignment, dtype.bytes) if old.is_indirect else None
    new = make_tensor(tensor.data, shape, dtype, strides, alignment=alignment)
    if old.restrict:
        raise CompileError(f"`{old.name}` is restrict, so nothing else may reach its memory, as {what} would")
    sizes = (
        ir.product(ir.cast(n, ptr) for n in each.buffer.shape[1:]) * each.dtype.stored_bits for each in (tensor, new)
    )
    steps = zip(old.strides[1:], _dense_strides(old.shape[1:]), strict=True)
    holds = ir.all_of(ir.equal(*sizes), *(ir.equal(*pair) for pair in steps if strides is None))
    complaint = f"{what} needs a contiguous tensor, and must keep its bytes; use T.make_tensor({old.name}.data, ...)"
    if (holds := arith.simplify(holds)) == ir.FALSE:
        raise CompileError(complaint)
    if holds != ir.TRUE:
        current().emit(ir.Assert, holds, complaint)
    return new


def _address(thing: object) -> Value:
    value = as_value(thing, "an address")
    if not value.dtype.is_integer or (value.dtype.bits < 64 and not isinstance(thing, int)):
        raise CompileError(f"an address is a T.ptr, which has 64 bits; not {describe(thing)}")
    return cast(value, ptr)


def _dense_strides(shape: Sequence[ir.Expr]) -> Sequence[ir.Expr]:
    """No launcher checks the size of this tensor, so run-time products get 64 bits."""
    return ir.dense_strides([extent if isinstance(extent, ir.Const) else ir.cast(extent, ptr) for extent in shape])


def _multiple_of(*exprs: ir.Expr) -> int:
    """A number that is known to divide them all."""
    spelt_out = ([*current().expansions(expr)][-1] for expr in exprs)
    return math.gcd(*(arith.Facts().linear(expr).content for expr in spelt_out))


def _natural_alignment(start: object, shape: Sequence[ir.Expr], strides: Sequence[ir.Expr], dtype: DType) -> int:
    """What holds in an array of such tensors. A pointer's tensor may be any slice, so nothing is assumed of it."""
    if isinstance(start, Pointer) or not shape:
        return dtype.bytes
    rows = [extent if ir.static(stride) == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
    return math.gcd(max(VECTOR_BYTES, dtype.bytes), max(_multiple_of(*rows) * dtype.stored_bits // 8, 1))


def _on_chip(start: Pointer, extents: Sequence[Value] | None, dtype: DType, steps: Sequence[Value]) -> Placed:
    """A part of a shared tile or of a local array, in another shape or dtype. Without `extents`, all the rest."""
    builder, outer = current(), start.view.buffer
    launch = builder.on_device("T.make_tensor of an on-chip buffer")
    if isinstance(start.view, Cell) or (dtype is not outer.dtype and dtypes.bool_ in (dtype, outer.dtype)):
        raise CompileError(f"`{outer.name}` cannot be seen as an array of {dtype}; copy it to a T.alloc_local")
    for index in start.point:
        index.settle()
    indices = start.view.address(start.point)
    if isinstance(around := launch.placed.get(outer), Within):
        outer, indices = around.memory, around.place(indices)
    size, unit = outer.size * outer.dtype.stored_bits, dtype.stored_bits
    distance = offset(indices, ir.dense_strides(outer.shape), dtypes.int32) * outer.dtype.stored_bits
    if size % unit or _multiple_of(distance) % unit:
        raise CompileError(
            f"the size of `{outer.name}`, and the pointer's offset in it, must be known multiples of {dtype.bytes} "
            f"bytes for a tensor of {dtype}; take the pointer from a T.view of that dtype"
        )
    room = (size - (ir.static(distance) or 0)) // unit
    counts: Sequence[object] = [room] if extents is None else extents
    shape = [ir.const(static_int(extent, "an on-chip buffer's extent", least=1)) for extent in counts]
    given = tuple(ir.const(static_int(step, "an on-chip buffer's stride", least=0)) for step in steps)
    strides = given or ir.dense_strides(shape)
    if (ir.static(offset(tuple(extent - 1 for extent in shape), strides, dtypes.int32)) or 0) >= room:
        raise CompileError(f"a {dtype} tensor of shape {shape_text(shape)} reaches past the end of `{outer.name}`")
    memory = replace(ir.on_chip(f"{outer.name}_view", dtype, [size // unit], outer.scope), base=outer.storage)
    buffer = replace(memory, shape=(memory.shape[0], *shape), strides=(ir.ONE, *strides))
    builder.unnamed.add(buffer)
    launch.placed[buffer], launch.has_views = Within(memory, strides), True
    return Placed(buffer, builder.block, arith.simplify(distance // unit))
