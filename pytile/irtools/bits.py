"""Bits, the lowest first: taking a value apart, putting one together, and the bytes that hold a packed buffer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ir import Buffer, Expr
from pytile.irtools.arith import is_index

UNSIGNED = {dtype.bits: dtype for dtype in (dtypes.uint4, *dtypes.ALL) if dtype.kind == "uint"}


def reinterpret(value: Expr, dtype: DType) -> Expr:
    """The same bits as another dtype of their width. A register holds an int4 with its sign extended."""
    if value.dtype is dtype:
        return value
    if isinstance(value, ir.Op) and value.name == "reinterpret" and not is_index(value.args[0].dtype):
        return reinterpret(value.args[0], dtype)
    if dtype is dtypes.int4:
        return ir.cast(reinterpret(value, dtypes.uint4), dtype)
    return ir.op("reinterpret", ir.cast(value, dtypes.uint4) if value.dtype is dtypes.int4 else value, dtype=dtype)


def unsigned(value: Expr, dtype: DType | None = None) -> Expr:
    """A value's bits as an unsigned integer: of their own width, or of the wider `dtype`."""
    own = reinterpret(value, UNSIGNED[value.dtype.bits])
    return ir.cast(own, dtype or own.dtype)


def piece(whole: Expr, number: Expr, dtype: DType) -> Expr:
    """One of the narrower values that a value's bits hold."""
    bits = unsigned(whole)
    if dtype.is_packed and bits.dtype is dtypes.uint8:
        shifted = ir.op("nibble", bits, ir.cast(number, dtypes.uint8))
    else:
        shifted = ir.op("shr", bits, ir.cast(number * dtype.bits, bits.dtype))
    return reinterpret(ir.cast(shifted, UNSIGNED[dtype.bits]), dtype)


def joined(pieces: Sequence[Expr], dtype: DType) -> Expr:
    """The value whose bits these narrower ones make up."""
    if len(pieces) == 1:
        return reinterpret(pieces[0], dtype)
    wide = UNSIGNED[dtype.bits]
    shifted = [ir.op("shl", unsigned(each, wide), ir.const(n * each.dtype.bits, wide)) for n, each in enumerate(pieces)]
    return reinterpret(reduce(lambda a, b: ir.op("bitor", a, b), shifted), dtype)


def in_bytes(buffer: Buffer, dtype: DType = dtypes.uint8) -> Buffer:
    """The memory of a packed buffer. Rows of odd length, which only the chip has, run on into each other."""
    buffer = replace(buffer, lanes=1)
    if buffer.scope != "global" and not has_even_rows(buffer):
        return replace(buffer, dtype=dtype, shape=(ir.const((buffer.size + 1) // 2),))
    *rows, length = buffer.shape
    shape = (*rows, length if length == ir.UNBOUNDED else length // 2)
    if buffer.strides == ir.dense_strides(buffer.shape):
        return replace(buffer, dtype=dtype, shape=shape, strides=ir.dense_strides(shape))
    strides = (*(stride // 2 for stride in buffer.strides[:-1]), *buffer.strides[-1:])
    return replace(buffer, dtype=dtype, shape=shape, strides=strides)


def has_even_rows(buffer: Buffer) -> bool:
    return buffer.scope == "global" or (bool(buffer.shape) and buffer.extents[-1] % 2 == 0)


def in_elements(carrier: Buffer, size: Expr, value: int) -> tuple[Expr, int]:
    """An extent or a stride of `in_bytes`, and its value in an array, as they were declared."""
    if carrier.dtype.carries and isinstance(size, ir.Op) and size.name == "floordiv" and ir.static(size.args[1]) == 2:
        return size.args[0], 2 * value
    return size, value
