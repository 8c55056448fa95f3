"""Shared tiles whose extents are T.dynamic sizes. Lowering knows constant shapes alone, so a call chooses them.

Each extent is rounded up to a power of two, so that few calls compile anything. If that does not fit, it is exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytile import ir
from pytile.irtools import visit

Shapes = tuple[tuple[int, ...], ...]
_LEAST = 32


def sized_tiles(program: ir.Program) -> list[ir.Buffer]:
    if not program.sizes:
        return []
    return [stmt.buffer for stmt in visit.walk(program.body) if isinstance(stmt, ir.Allocate) and stmt.buffer.needs]


def shapes_for(tiles: list[ir.Buffer], scalars: Mapping[ir.Var, Any]) -> tuple[Shapes, Shapes]:
    """The rounded shapes and the exact ones, for a call's scalars. A size that is not among them counts as 1."""
    values = {var.name: value for var, value in scalars.items()}

    def exact(extent: ir.Expr) -> int:
        known = {size: ir.const(int(values.get(size.name, 1)), size.dtype) for size in extent.variables}
        return max(ir.static(visit.substitute(extent, known)) or 0, 1)

    def rounded(extent: ir.Expr) -> int:
        return exact(extent) if isinstance(extent, ir.Const) else max(1 << (exact(extent) - 1).bit_length(), _LEAST)

    roomy, tight = (tuple(tuple(map(size, tile.needs)) for tile in tiles) for size in (rounded, exact))
    return roomy, tight


def with_shapes(program: ir.Program, tiles: list[ir.Buffer], shapes: Shapes) -> ir.Program:
    new = {tile: replace(tile, shape=tuple(map(ir.const, shape)), needs=()) for tile, shape in zip(tiles, shapes)}

    def allocate(stmt: ir.Stmt) -> ir.Body | None:
        return (
            (replace(stmt, buffer=new[stmt.buffer]),) if isinstance(stmt, ir.Allocate) and stmt.buffer in new else None
        )

    body = visit.redirect(program.body, lambda buffer, indices: (new.get(buffer, buffer), indices))
    return replace(program, body=visit.rewrite(body, allocate))
