"""TileLang's spellings of the warp-level matrix instructions."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.compat._mma_layouts import in_c
from pytile.core.dtypes import DType
from pytile.core.mma import Mma
from pytile.errors import CompileError
from pytile.frontend.buffers import Array, Element, Memory, View
from pytile.frontend.builder import current
from pytile.frontend.macros import BuiltInMacro
from pytile.frontend.values import Value, as_index, describe, static_int
from pytile.language._arguments import choice
from pytile.language._extern import Pointer
from pytile.language._launch import thread_number
from pytile.language._matrices import Registers, emit_mma, ldmatrix
from pytile.target import WARP

__all__ = ["mma_fill", "mma_store", "ptx_ldmatrix", "ptx_mma", "ptx_mma_sp"]

ABBREVIATIONS = {
    **{f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{name: name for name in "int4 uint4 int8 uint8 int32".split()},
    "bf16": "bfloat16",
    "tf32": "tfloat32",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
}


def origin_of(place: object) -> tuple[Array, list[Any]]:
    """The whole buffer of a pointer, an element, a slice or a `.data`, and the indices at which that begins."""
    if isinstance(place, Memory):
        return Array(place.buffer, current().root), [0] * len(place.buffer.shape)
    if isinstance(place, (Pointer, Element)):
        view, indices = place.view, place.view.address(place.point)
    elif isinstance(place, View):
        view, indices = place, place.origin
    else:
        raise CompileError(f"this takes a buffer, an element or a pointer from T.access_ptr, not {describe(place)}")
    return Array(view.buffer, view.scope), [Value(index, current().block) for index in indices]


def _moved(place: object, offset: Any) -> tuple[Array, tuple[Any, ...]]:
    """The element that lies `offset` further on in memory."""
    array, origin = origin_of(place)
    is_tensor = array.buffer.scope == "global"
    strides = array.strides if is_tensor else [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    rest, indices = sum(index * stride for index, stride in zip(origin, strides, strict=True)) + offset, []
    for stride in strides[:-1]:
        index, rest = divmod(rest, stride)
        indices.append(index)
    return array, (*indices, rest)


def registers(place: object, offset: Any, bits: int) -> Registers:
    """So many bits of a local array, from `offset` of its elements on."""
    array, indices = _moved(place, as_index(offset, "an offset"))
    if array.buffer.scope != "local" or bits % array.dtype.bits:
        raise CompileError(f"this takes {bits} bits of a T.alloc_local, which {array!r} does not give")
    first, size = array[indices], bits // array.dtype.bits
    if size > array.buffer.size or (array.ndim == 1 and (ir.static(first.point[0].expr) or 0) + size > len(array)):
        raise CompileError(f"the {size} elements that this takes reach past the end of `{array.buffer.name}`")
    return Registers(array.buffer, array.address(first.point), size)


def metadata_word(place: object, offset: Any) -> Any:
    """32 bits of a local array."""
    dtype, word = origin_of(place)[0].dtype, T.uint32(0)
    for part in range(max(32 // dtype.bits, 1)):
        array, indices = _moved(place, offset + part)
        word |= T.uint32(T.reinterpret(array[indices], f"uint{dtype.bits}")) << part * dtype.bits
    return word


def multiply(
    what: str, form: Mma, a: tuple[Any, Any], b: tuple[Any, Any], c: tuple[Any, Any], word: Any = None
) -> None:
    """Each operand is an array and an offset into it. Its bytes are read as the instruction's type."""
    formats = form.a, form.b, form.c
    held = [registers(*at, size * kind.bits) for at, size, kind in zip((a, b, c), form.sizes, formats, strict=True)]
    emit_mma(what, held[0], held[1], held[2], word, form.selector, form.saturates, formats)


def _dtype_first(function: Callable[..., None]) -> Callable[..., None]:
    """TVM's intrinsics begin with their result's dtype, which may be a keyword instead."""

    @functools.wraps(function)
    def call(*args: Any, dtype: object = None, **options: Any) -> None:
        function(*(args if dtype is None else (dtype, *args)), **options)

    return call


def _format(name: object) -> DType:
    return T.dtype(ABBREVIATIONS.get(name, name) if isinstance(name, str) else name)


def _form(shape: object, layouts: tuple[object, object], types: tuple[object, ...], *options: Any) -> Mma:
    found = re.fullmatch(r"m(8|16)n8k(\d+)", shape) if isinstance(shape, str) else None
    if not found or layouts != ("row", "col"):
        raise CompileError(f'an mma has a shape like "m16n8k16", then "row" and "col"; not {shape!r}, {layouts}')
    a, b, c = map(_format, types)
    return Mma(a, b, c, int(found[1]), int(found[2]), *options)


@_dtype_first
def ptx_mma(
    dtype: object,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: object,
    a_index: object,
    multiplicand_b: object,
    b_index: object,
    accumulator: object,
    c_index: object,
    saturate: object = False,
    operator: str | None = None,
) -> None:
    if operator is not None:
        raise CompileError("there are no 1-bit dtypes for an mma's operator to work on; use T.popcount")
    form = _form(shape, (A_layout, B_layout), (A_dtype, B_dtype, C_dtype), False, 0, saturate)
    multiply("T.ptx_mma", form, (multiplicand_a, a_index), (multiplicand_b, b_index), (accumulator, c_index))


@_dtype_first
def ptx_mma_sp(
    dtype: object,
    shape: str,
    A_layout: str,
    B_layout: str,
    A_dtype: str,
    B_dtype: str,
    C_dtype: str,
    multiplicand_a: object,
    a_index: object,
    multiplicand_b: object,
    b_index: object,
    accumulator: object,
    c_index: object,
    metadata: object,
    meta_index: Any,
    sparse_selector: object,
    saturate: object = False,
) -> None:
    form = _form(shape, (A_layout, B_layout), (A_dtype, B_dtype, C_dtype), True, sparse_selector, saturate)
    factors = (multiplicand_a, a_index), (multiplicand_b, b_index)
    multiply("T.ptx_mma_sp", form, *factors, (accumulator, c_index), metadata_word(metadata, meta_index))


def ptx_ldmatrix(trans: Any, num: object, src_access_ptr: object, dst_access_ptr: object) -> None:
    tile, row = origin_of(src_access_ptr)
    ldmatrix(tile[row], registers(dst_access_ptr, 0, 32 * static_int(num, "the number of matrices", least=1)), trans)


@BuiltInMacro
def _for_slots(count: object, step: Callable[[Any], None]) -> None:
    for slot in T.unroll(count):
        step(slot)


@_dtype_first
def mma_fill(dtype: object, local_size: object, local_ptr: object, offset: Any) -> None:
    def clear(slot: Any) -> None:
        array, indices = _moved(local_ptr, offset + slot)
        array[indices] = 0

    _for_slots(local_size, clear)


@_dtype_first
def mma_store(
    dtype: object, m: int, n: int, dst_ptr: object, src_ptr: object, src_offset: Any, dst_stride: Any
) -> None:
    """Each warp stores the sums of two instructions that lie side by side."""
    choice(f"{static_int(m, 'm')} x {static_int(n, 'n')}", "the tile of T.mma_store", {"16 x 16": None})

    def store(slot: Any) -> None:
        row, column = in_c(thread_number("T.mma_store")[0] % WARP, slot)
        (to, there), (held, here) = _moved(dst_ptr, row * dst_stride + column), _moved(src_ptr, src_offset + slot)
        to[there] = held[here]

    _for_slots(8, store)
