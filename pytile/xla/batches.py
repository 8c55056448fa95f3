"""The program for a whole `vmap`: its tensors and its grids get the batch as one more axis.

def main(x: (n,), w: (n,)):                def main(x: (8, n), w: (n,)):
    y = empty(n)                   ->          y = empty(8, n)
    with Kernel(g) as i:                       with Kernel(g, 8) as (i, batch):
        y[i] = x[i] * w[i]                         y[batch, i] = x[batch, i] * w[i]
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from pytile import ir
from pytile.irtools import extern, visit
from pytile.runtime.binding import Signature


class Axis(NamedTuple):
    """`strides` has the position of each parameter with this axis, and its stride along it; None, if that is dense."""

    size: int
    strides: tuple[tuple[int, int | None], ...]


def can_join(signature: Signature, mapped: Collection[ir.Buffer]) -> bool:
    """Whether a program keeps its meaning with a batch of those parameters.

    Blocks that wait for each other may need the GPU to themselves. The user's C may read the grid. An address, a view
    or a pair of codes does not follow its tensor's axes.
    """
    body, tensors = signature.program.body, {*mapped, *(stmt.buffer for stmt in signature.allocations)}
    kernels = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Kernel)]
    return not (
        any(kernel.cooperative or visit.contains(kernel.body, ir.Loop) for kernel in kernels)
        or extern.calls(signature.program)
        or signature.address_use
        or any(access.buffer.base in tensors for access in visit.accesses(body))
        or any(tensor.dtype.carries or tensor.dtype.is_packed for tensor in tensors)
    )


def joined(program: ir.Program, axis: Axis) -> ir.Program:
    size, strides = ir.const(axis.size), {program.params[at]: stride for at, stride in axis.strides}
    strides |= {tensor: None for tensor in program.tensors if tensor not in program.params}
    new: dict[Any, ir.Buffer] = {}
    for tensor, stride in strides.items():
        assert isinstance(tensor, ir.Buffer)
        shape = size, *tensor.shape
        steps = ir.dense_strides(shape) if stride is None else (ir.as_index(stride), *tensor.strides)
        new[tensor] = replace(tensor, shape=shape, strides=steps)

    def extended(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in new:
            return (replace(stmt, buffer=new[stmt.buffer]),)
        if not isinstance(stmt, ir.Kernel):
            return None
        batch = ir.Var("batch")
        body = visit.redirect(stmt.body, lambda old, at: (new[old], (batch, *at)) if old in new else (old, at))
        if len(stmt.grid) < 3:
            return (replace(stmt, grid=(*stmt.grid, size), blocks=(*stmt.blocks, batch), body=body),)
        (x, y, depth), (bx, by, bz) = stmt.grid, stmt.blocks
        both = ir.Var("place", depth.dtype)
        lets = (ir.Let(var, ir.cast(value, var.dtype)) for var, value in ((bz, both % depth), (batch, both // depth)))
        return (replace(stmt, grid=(x, y, depth * size), blocks=(bx, by, both), body=(*lets, *body)),)

    params, results = (tuple(new.get(each, each) for each in old) for old in (program.params, program.results))
    return replace(program, params=params, results=results, body=visit.rewrite(program.body, extended))  # type: ignore[arg-type]
