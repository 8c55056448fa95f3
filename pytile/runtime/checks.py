# ruff: noqa: B023 (a refusal is made before its loop goes on)
"""What a call's arguments must satisfy, and which variant they select, for both the thorough and the quick call.

A check is a condition, and a function that makes the error. The thorough call passes numbers, and `enforce`s the
result; `fastpath` passes `Term`s, and prints it. So a condition has `|` and `negated` for `or` and `not`, and an `if`
may ask only about the program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pytile import ir
from pytile.core.options import Variant
from pytile.errors import ArgumentError
from pytile.irtools import visit
from pytile.runtime.binding import Call, NeedsWide, Signature
from pytile.runtime.terms import between, divides, negated
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS

Check = tuple[Any, Callable[[], Exception]]


def of_declarations(signature: Signature, call: Call) -> Iterator[Check]:
    """The sizes are in range, and each tensor has its declared shape and strides."""
    for buffer, array in call.arrays.items():
        yield array.reach < signature.wide_from[buffer], NeedsWide
    for size in signature.program.sizes:
        value, origin = call.scalars[size], call.origins.get(size)
        if origin is None and (source := signature.source_if_used(size, call)):
            yield False, lambda: ArgumentError(f"`{source}` is None, but the kernel takes the size {size.name} from it")
        yield value < WIDE_ELEMENTS, NeedsWide
        for fits in value >= (0 if size in signature.extents else -size.dtype.max), value <= size.dtype.max:
            yield fits, lambda: ArgumentError(f"`{origin}` makes the size {size.name} = {value}, which is out of range")
    for buffer, array in call.arrays.items():
        for actual, wanted in zip(array.shape, call.evaluate(buffer.shape)):
            yield actual == wanted, lambda: _mismatch(call, buffer, "shape")
        advice = "; pass a contiguous copy, or declare it as a T.StridedTensor" * (buffer in signature.dense)
        for extent, actual, wanted in zip(array.shape, array.strides, call.evaluate(buffer.strides)):
            matches = (actual == wanted) | (extent == 1) | (array.size == 0)
            yield matches, lambda: _mismatch(call, buffer, "strides", advice)


def of_memory(signature: Signature, call: Call) -> Iterator[Check]:
    """What no declaration states: there is one device for all, and the kernel can access each array as it does."""
    first = next((buffer for buffer, array in call.arrays.items() if array.device is not None), None)
    for buffer, array in call.arrays.items():
        name = buffer.name
        if first is not None:
            yield array.device == call.arrays[first].device, lambda: _apart(call, buffer, first)
        if buffer in signature.written:
            yield array.writable, lambda: ArgumentError(f"`{name}` is read-only, but the kernel writes to it")
            broadcast = f"`{name}` is broadcast (it has a stride of 0), but the kernel writes to it"
            for extent, stride in zip(array.shape, () if buffer in signature.dense else array.strides):
                yield negated(stride == 0) | (extent == 1) | (array.size == 0), lambda: ArgumentError(broadcast)
    for view in signature.wider_views:
        if base := call.arrays.get(view.storage):
            yield divides(view.dtype.bytes, base.address), lambda: _misaligned(view)


def of_allocations(signature: Signature, shapes: Sequence[Sequence[Any]]) -> Iterator[Check]:
    """The outputs and the scratch can have these shapes."""
    for stmt, shape in zip(signature.allocations, shapes, strict=True):
        name = stmt.buffer.name
        for extent in shape:
            yield extent >= 0, lambda: ArgumentError(f"these arguments give `{name}` the shape {shape}", stmt.loc)
        yield from ((extent < WIDE_ELEMENTS, NeedsWide) for extent in shape)
        yield math.prod(shape) < signature.wide_from[stmt.buffer], NeedsWide


def alignments(signature: Signature, call: Call) -> Iterator[tuple[int, list[Any]]]:
    """The position of each tensor that is used, and the conditions for it to count as aligned, its pointer's first."""
    for position, buffer in enumerate(signature.program.tensors):
        if buffer in signature.touched:
            array = call.arrays[buffer]
            strides = array.strides if buffer in signature.dense else call.evaluate(buffer.strides)
            pitches = [stride for stride, declared in zip(strides[:-1], buffer.strides) if ir.static(declared) is None]
            extents = [extent for extent, declared in zip(array.shape, buffer.shape) if ir.static(declared) is None]
            aligned = [divides(VECTOR_BYTES // buffer.dtype.bytes, pitch) for pitch in pitches]
            yield position, [divides(VECTOR_BYTES, array.address), *aligned, *(size > 0 for size in extents + pitches)]


def separations(signature: Signature, call: Call) -> Iterator[Any]:
    """For each two arguments of which one is written, the condition that they do not overlap."""
    for a, b in signature.hazards:
        (a_start, a_span), (b_start, b_span) = call.arrays[a].footprint, call.arrays[b].footprint
        yield negated(between(a_span * -a.dtype.bytes, a_start - b_start, b_span * b.dtype.bytes))


def enforce(signature: Signature, checks: Iterable[Check]) -> None:
    for holds, refusal in checks:
        if not holds and not (refusal is NeedsWide and signature.wide):
            raise refusal()


def variant(signature: Signature, call: Call, emulated: bool) -> Variant:
    """What the generated code may take for granted about this call."""
    unaligned = {position: conditions for position, conditions in alignments(signature, call) if not all(conditions)}
    odd_rows = frozenset(position for position, conditions in unaligned.items() if conditions[0])
    return Variant(frozenset(unaligned), not all(separations(signature, call)), signature.wide, emulated, odd_rows)


def _mismatch(call: Call, buffer: ir.Buffer, what: str, advice: str = "") -> ArgumentError:
    declared, actual = getattr(buffer, what), getattr(call.arrays[buffer], what)
    sizes = sorted(visit.variables(*declared), key=lambda size: size.name)
    known = ", ".join(f"{size.name} = {call.scalars[size]} from `{call.origins[size]}`" for size in sizes)
    where = f" (with {known})" if known else ""
    return ArgumentError(f"`{buffer.name}` must have {what} {call.evaluate(declared)}{where}, not {actual}{advice}")


def _apart(call: Call, a: ir.Buffer, b: ir.Buffer) -> ArgumentError:
    here, there = ("the host" if (at := call.arrays[each].device) is None else f"cuda:{at}" for each in (a, b))
    return ArgumentError(f"`{a.name}` is on {here}, but `{b.name}` is on {there}; all tensors must be on one device")


def _misaligned(view: ir.Buffer) -> ArgumentError:
    what = f"the kernel views `{view.storage.name}` as {view.dtype}"
    return ArgumentError(f"{what}, so its address must be a multiple of {view.dtype.bytes}; pass a copy")
