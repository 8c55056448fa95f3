"""The program for a call that gives some pointer parameters an address, where they were traced as tensors.

    def main(x: tensor):  y[i] = x[i]      ->      def main(x: int64):  y[i] = x[x, i]

No call can check such memory, nor what it overlaps, so each becomes an indirect tensor.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.irtools import visit
from pytile.target import VECTOR_BYTES

Alignments = tuple[tuple[ir.Buffer, int], ...]


def given_addresses(program: ir.Program, args: Sequence[object]) -> Alignments:
    """Those parameters, each with the alignment that its code may count on."""
    found = []
    for param, arg in zip(program.params, args):
        if isinstance(param, ir.Buffer) and param.name in program.pointers and isinstance(arg, numbers.Integral):
            if (address := int(arg)) % param.dtype.bytes:
                raise ArgumentError(f"`{param.name}` is not aligned to its {param.dtype.bytes}-byte elements")
            found.append((param, param.dtype.bytes if address % VECTOR_BYTES else VECTOR_BYTES))
    return tuple(found)


def taking_addresses(program: ir.Program, given_as: Alignments) -> ir.Program:
    alignments = dict(given_as)
    starts: dict[Any, ir.Var] = {tensor: ir.Var(tensor.name, dtypes.int64) for tensor in alignments}
    params = tuple(starts.get(param, param) for param in program.params)
    given = visit.variables(*(e for p in params for e in (p.shape + p.strides if isinstance(p, ir.Buffer) else (p,))))
    for tensor in alignments:
        if missing := visit.variables(*tensor.shape, *tensor.strides) - given:
            size = min(size.name for size in missing)
            raise ArgumentError(f"`{tensor.name}` must be an array, since an address does not tell the size {size}")
        if tensor in program.results:
            raise ArgumentError(f"`{tensor.name}` must be an array, since the kernel returns it")
    made: dict[ir.Buffer, ir.Buffer] = {}

    def indirect(buffer: ir.Buffer, indices: tuple[ir.Expr, ...]) -> visit.Element:
        if buffer.storage not in starts:
            return buffer, indices
        if buffer not in made:
            shape, strides = (ir.UNBOUNDED, *buffer.shape), (ir.ZERO, *buffer.strides)
            alignment = max(alignments[buffer.storage], buffer.dtype.bytes)
            made[buffer] = replace(buffer, shape=shape, strides=strides, base=None, alignment=alignment)
        return made[buffer], (starts[buffer.storage], *indices)

    def known(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Call) and stmt.name == "address_of" and stmt.result:
            tensor = visit.own_accesses(stmt)[0].buffer.storage
            return (ir.Let(stmt.result, starts[tensor], loc=stmt.loc),) if tensor in starts else None
        return None

    return replace(program, params=params, body=visit.redirect(visit.rewrite(program.body, known), indirect))
