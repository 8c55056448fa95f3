"""Tensor cores warp by warp: mma, ldmatrix and stmatrix, on each thread's own arrays. docs/tensor-cores.md has more."""

from __future__ import annotations

import math
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core import mma as instructions
from pytile.core.dtypes import DType
from pytile.core.expr import Mode
from pytile.core.mma import Mma
from pytile.errors import CompileError
from pytile.frontend.buffers import Element
from pytile.frontend.builder import current
from pytile.frontend.values import as_value, cast, describe, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import flag

_MATRICES = {32: 1, 64: 2, 128: 4}  # by the bits that a lane holds of them


class Registers(NamedTuple):
    """`size` neighbouring elements of a local array, which need not be a slice of it."""

    buffer: ir.Buffer
    origin: tuple[ir.Expr, ...]
    size: int


def _registers(thing: object, what: str, mode: Mode) -> tuple[ir.Address, int]:
    """Where some neighbouring elements of a local array begin, and how many they are."""
    if isinstance(thing, Registers):
        return ir.Address(thing.buffer, thing.origin, mode), thing.size
    operand = regions.tile_operand(thing, what)
    view = regions.spanning(operand, ()) if isinstance(operand, Element) else operand
    buffer, axes = view.buffer, [axis.span for axis in view.axes if not regions.is_unit(axis)]
    if buffer.scope != "local" or not buffer.shape:
        raise CompileError(f"{what} comes from T.alloc_local; `{buffer.name}` does not")
    extents, size = [ir.static(span.extent) or 0 for span in axes], 1
    for span, extent in zip(reversed(axes), reversed(extents), strict=True):
        if not extent or span.step * math.prod(buffer.extents[span.axis + 1 :]) != size:
            raise CompileError(f"{what} is a fixed number of neighbouring elements, unlike {regions.described(view)}")
        size *= extent
    return ir.Address(buffer, view.origin, mode), size


def _move(what: str, name: str, row: object, registers: object, transpose: object, loads: bool) -> None:
    builder = current(what)
    builder.by_threads(what)
    held, size = _registers(registers, f"the array of {what}", "write" if loads else "read")
    if (bits := size * held.dtype.bits) not in _MATRICES:
        raise CompileError(f"{what} moves 4, 8 or 16 bytes of each lane's array, not {bits / 8:g}; slice it")
    if not isinstance(row, Element) or row.view.buffer.scope != "shared":
        raise CompileError(
            f"the row of {what} is an element of a T.alloc_shared, written in place; not {describe(row)}"
        )
    row.view.touch()
    place = ir.Address(row.view.buffer, row.view.address(row.point), "read" if loads else "write")
    template = _MATRICES[bits], flag(transpose, "transpose")
    builder.emit(ir.Call, name, (held, place) if loads else (place, held), template=template)


def ldmatrix(row: object, dst: object, transpose: bool = False) -> None:
    """A warp loads one, two or four matrices of 8 rows by 16 bytes: four bytes of each into every lane's `dst`.

    In lane 8q + r, `row` is the shared element that begins row r of matrix q, on a multiple of 16 bytes. Lane 4g + t
    gets the t-th word of row g; with `transpose`, of the matrix's transpose as 8 by 8 elements of 16 bits.
    """
    _move("T.ldmatrix", "load_matrices", row, dst, transpose, loads=True)


def stmatrix(src: object, row: object, transpose: bool = False) -> None:
    """The inverse of `ldmatrix`."""
    _move("T.stmatrix", "store_matrices", row, src, transpose, loads=False)


def mma(a: object, b: object, c: object, *, saturate: bool = False) -> None:
    """`c += a @ b` by one mma.sync of a whole warp. Each lane gives its part of the matrices, from local arrays.

    Their dtypes and sizes choose the instruction. float32 factors count as tfloat32. Integer sums wrap,
    unless they `saturate`.
    """
    emit_mma("T.mma", a, b, c, saturate=saturate)


def mma_sp(a: object, metadata: object, b: object, c: object, *, selector: int = 0, saturate: bool = False) -> None:
    """As `mma`, by mma.sp: `a` holds the half of its matrix that `metadata`, a 32-bit integer in each lane, names."""
    emit_mma("T.mma_sp", a, b, c, as_value(metadata, "the metadata"), selector, saturate)


def emit_mma(
    what: str,
    a: object,
    b: object,
    c: object,
    metadata: object = None,
    selector: object = 0,
    saturate: object = False,
    formats: tuple[DType, DType, DType] | None = None,
) -> None:
    """The arrays' bytes are read as `formats`, if those are given."""
    builder, sparse = current(what), metadata is not None
    builder.by_threads(what)
    modes: dict[str, Mode] = {"a": "read", "b": "read", "c": "update"}
    held = [_registers(each, f"the operand {n} of {what}", modes[n]) for n, each in zip(modes, (a, b, c), strict=True)]
    (left, _), (right, _), (sums, _) = held
    x, y, z = formats or (left.dtype, right.dtype, sums.dtype)
    sizes = tuple(size * at.dtype.bits / dtype.bits for (at, size), dtype in zip(held, (x, y, z), strict=True))
    options = sparse, static_int(selector, "selector", least=0), flag(saturate, "saturate")
    forms = [Mma(x, y, z, m, k, *options) for m, k in instructions.shapes(x, y, z, sparse)]
    if not forms:
        raise CompileError(f"{what} has no instruction that multiplies {x} by {y} into {z}; T.gemm takes any dtypes")
    form = next((form for form in forms if form.sizes == sizes), None)
    if form is None:
        known = " or ".join(f"{form.sizes} for {form.shape}" for form in forms)
        given = ", ".join(f"{size:g}" for size in sizes)
        raise CompileError(f"{what} takes so many elements of a, b and c from a lane: {known}; not ({given})")
    if form.saturates and z is not dtypes.int32:
        raise CompileError(f"only integer sums can saturate, not those of {z}")
    operands: tuple[ir.Expr, ...] = sums, left, right
    if sparse:
        word = as_value(metadata)
        if not word.dtype.is_integer or word.dtype.bits != 32:
            raise CompileError(f"the metadata of {what} is an int32 or a uint32, not {word.dtype}")
        if form.selector >= (choices := instructions.QUAD // form.metadata_lanes):
            raise CompileError(f"the selector of {form.shape} on {x} is below {choices}, not {form.selector}")
        operands += (cast(word, dtypes.uint32).use(),)
    builder.emit(ir.Call, "mma_sync", operands, template=tuple(form))
