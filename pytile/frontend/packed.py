"""Tensors of 4-bit elements, which a caller passes as bytes, and of vectors, which it passes as their elements.

    x: (m, n) float4_e2m1fn        ->        the parameter is (m, n // 2) float4_e2m1fn_x2, and x is a view of it

So only the body of a program knows of packed elements, and what handles arrays sees whole bytes.
"""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction
from functools import cache

from pytile import ir
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError, CompileError
from pytile.frontend.sizes import require
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import bits, visit

Spec = tuple[tuple[int, ...], DType, tuple[int, ...]]


def checked(tensor: Buffer) -> Buffer:
    """A new tensor, in which the lanes of a vector and the halves of a byte must be neighbours."""
    if tensor.lanes > 1:
        require(ir.equal(tensor.strides[-1], 1), "the last stride of a tensor of vectors must be 1")
    if tensor.dtype.is_packed:
        _require_whole_bytes(tensor)
    return tensor


def _require_whole_bytes(tensor: Buffer) -> None:
    what = f"a tensor of {tensor.dtype} has two elements in each byte"
    if not tensor.shape:
        raise CompileError(f"{what}, so it needs an axis")
    require(ir.equal(tensor.shape[-1] % 2, 0), f"{what}, so its last extent must be even")
    require(ir.equal(tensor.strides[-1], 1), f"{what}, so its last stride must be 1")
    if tensor.strides != ir.dense_strides(tensor.shape):
        for stride in tensor.strides[:-1]:
            require(ir.equal(stride % 2, 0), f"{what}, so its other strides must be even")


def as_declared(name: str, spec: Spec, dtype: DType) -> Spec:
    """An array's shape, dtype and strides, counted in the packed elements or the vectors that it is to hold."""
    shape, given, strides = spec
    if dtype.is_packed and given.bits == 8 and given.is_integer and given.carries in (None, dtype.element):
        scale = Fraction(2, dtype.lanes)
    elif dtype.is_packed:
        raise ArgumentError(
            f"`{name}` holds two {dtype.element} elements in each byte, so pass uint8 or int8, not {given}"
        )
    elif dtype.lanes > 1 and given.numpy == dtype.numpy:
        scale = Fraction(1, dtype.lanes)
    else:
        return (shape, dtype, strides) if dtype.is_float and given.is_integer and dtype.is_held_by(given) else spec
    if not shape or any(size * scale % 1 for size in (shape[-1], *strides[:-1])):
        raise ArgumentError(f"the rows of `{name}`, of shape {shape}, are not whole {dtype} elements")
    return (*shape[:-1], int(shape[-1] * scale)), dtype, (*(int(size * scale) for size in strides[:-1]), strides[-1])


def with_carriers(program: ir.Program) -> ir.Program:
    carriers = {
        tensor: bits.in_bytes(tensor, tensor.dtype.carrier) for tensor in program.tensors if tensor.dtype.carrier
    }
    if not carriers:
        return program

    @cache
    def viewing(buffer: Buffer) -> Buffer:
        return replace(buffer, base=carriers[buffer.storage]) if buffer.storage in carriers else buffer

    def allocate(stmt: Stmt) -> Body:
        return (
            replace(stmt, buffer=carriers.get(stmt.buffer, stmt.buffer)) if isinstance(stmt, ir.Allocate) else stmt,
        )

    return replace(
        program,
        params=tuple(carriers.get(each, each) if isinstance(each, Buffer) else each for each in program.params),
        body=visit.rewrite(visit.redirect(program.body, lambda buffer, at: (viewing(buffer), at)), allocate),
        results=tuple(carriers.get(each, each) for each in program.results),
    )
