"""Lay a shared tile out as the program says.

    s: (8, 16), at (i, j ^ i)        ->        s: (128,)
    y[i, j] = s[i, j]                          y[i, j] = s[i * 16 + (j ^ i)]

A layout that the hardware knows needs no such rewriting: it stays on the buffer, for TMA, wgmma and ldmatrix to use.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import xor
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core.layout import Panels, joined, split
from pytile.errors import CompileError, Loc
from pytile.frontend.remap import Indices, Rule, remap
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit

_SPANS = 128, 64, 32  # of the hardware's swizzles, in bytes
_PERIOD = 8  # rows


class Formula(NamedTuple):
    """Indices as expressions in a `point` of a constant `shape`, and their values at every point."""

    shape: tuple[int, ...]
    point: tuple[ir.Var, ...]
    places: Indices
    tables: tuple[Any, ...]

    @property
    def extents(self) -> tuple[int, ...]:
        """Of the dense array that just holds the indices."""
        return tuple(int(table.max()) + 1 for table in self.tables)

    @property
    def offsets(self) -> Any:
        """Each point's place in that array."""
        return np.ravel_multi_index(self.tables, self.extents)

    def at(self, indices: Sequence[ir.Expr]) -> Indices:
        values = {var: ir.cast(index, var.dtype) for var, index in zip(self.point, indices, strict=True)}
        return tuple(visit.substitute(place, values) for place in self.places)


class _Moved(Rule):
    """The tile may be a view, whose elements are `pieces` of the formula's, or each a `group` of them."""

    def __init__(self, tile: Buffer, memory: Buffer, formula: Formula) -> None:
        self.tile, self.memory, self.formula = tile, memory, formula

    def place(self, indices: Indices) -> Indices:
        have, laid_out = self.tile.size, math.prod(self.formula.shape)
        pieces, group = max(have // laid_out, 1), max(laid_out // have, 1)
        number = ir.as_index(joined(indices, self.tile.extents))
        if self.tile.extents != self.formula.shape:
            indices = tuple(split(number * group // pieces, self.formula.shape[::-1])[::-1])
        return (
            (ir.as_index(joined(self.formula.at(indices), self.formula.extents)) * pieces + number % pieces) // group,
        )

    def load(self, node: ir.Load) -> ir.Expr:
        return ir.Load(self.memory, self.place(node.indices))

    def address(self, node: ir.Address) -> ir.Expr:
        return ir.Address(self.memory, self.place(node.indices), node.mode)

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[Stmt]:
        return (replace(stmt, buffer=self.memory, indices=self.place(stmt.indices)),)

    def region(self, region: ir.Region, reads: bool) -> ir.Region | None:
        return None


def arrange(body: Body, tile: Buffer, formula: Formula, loc: Loc | None) -> Body:
    """`tile` may be a view of the buffer for which the formula is."""
    given, size = formula.offsets.reshape(-1), math.prod(formula.extents) * tile.size // math.prod(formula.shape)
    runs = np.repeat(given, max(tile.size // len(given), 1)).reshape(tile.size, -1)
    pieces, group = max(tile.size // len(given), 1), runs.shape[1]
    offsets = (runs[:, 0] * pieces + np.arange(tile.size) % pieces) // group
    is_whole = bool((runs == runs[:, :1] // group * group + np.arange(group)).all())
    if tile.dtype.bits < 8 and np.array_equal(offsets, np.arange(tile.size)):
        return body
    if is_whole and (panels := _as_panels(tile, offsets)):
        return visit.rename(body, {tile: replace(tile, layout=panels)})

    uses = [(stmt, access) for stmt in visit.walk(body) for access in visit.own_accesses(stmt) if access.buffer is tile]
    pointers = (node for stmt, _ in uses for node in visit.operands(stmt) if isinstance(node, ir.Address))
    can_tell = any(node.buffer is tile for node in pointers) or len(np.unique(given)) < len(given)
    if not can_tell and (not is_whole or tile.dtype.bits < 8 or _needs_boxes(body, tile, [stmt for stmt, _ in uses])):
        return body
    if not is_whole:
        raise CompileError(
            f"the layout of `{tile.name}` parts the bytes of its {tile.dtype} elements; "
            "give the layout to the view with the widest dtype",
            loc,
        )
    memory = ir.on_chip(tile.name, tile.dtype, [size], "shared")
    memory = replace(memory, layout=_as_panels(memory, np.arange(size)))
    return visit.rename(remap(body, {tile: _Moved(tile, memory, formula)}), {tile: memory})


def _needs_boxes(body: Body, tile: Buffer, users: list[Stmt]) -> bool:
    """Whether an instruction or a pipeline takes the tile as a whole, and would lose by any other layout."""
    pipelines = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For) and stmt.stages > 1)
    is_whole_use = any(isinstance(stmt, ir.BLOCK_WIDE) and not isinstance(stmt, (ir.Copy, ir.Fill)) for stmt in users)
    return is_whole_use or tile in visit.written(pipelines)


def _as_panels(tile: Buffer, offsets: np.ndarray) -> Panels | None:
    if tile.dtype.bits < 8:
        return None
    rows, columns = (1, 1, *tile.extents)[-2:]
    size = tile.dtype.bytes
    swizzled = [span // size for span in _SPANS if columns * size % span == 0 and rows % _PERIOD == 0]
    choices = [Panels(rows, columns, columns, size, False), *(Panels(rows, columns, w, size, True) for w in swizzled)]
    return next((each for each in choices if np.array_equal(each.apply(np.arange(tile.size), xor), offsets)), None)
