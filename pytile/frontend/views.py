"""Make one buffer of an on-chip buffer and its views, so that no later stage meets two names for one memory.

    s: (64,) int32; v: (8, 16) int16 views s        ->        s: (64,) int32
    y[i, j] = v[i, j]                                         y[i, j] = s[i * 8 + j // 2] >> j % 2 * 16

The one that stays is the one whose shape an instruction needs. Its elements are no wider than any that
are written, because two threads cannot each write half of one.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import reduce

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.remap import Indices, Rule, remap
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import bits, visit


def merge_views(body: Body) -> Body:
    needs: dict[Buffer, dict[Buffer, int]] = {}  # by storage: how badly each view wants to be the one that stays
    widest: dict[Buffer, int] = {}
    for stmt in visit.walk(body):
        for access in visit.own_accesses(stmt):
            if (buffer := access.buffer).scope != "global":
                family = needs.setdefault(buffer.storage, {})
                family[buffer] = max(family.get(buffer, 0), _need(stmt, access))
                if access.writes or isinstance(stmt, ir.Call) and access.indices is None:
                    widest[buffer.storage] = min(widest.get(buffer.storage, 64), buffer.dtype.stored_bits)
    kept: dict[Buffer, Buffer] = {}
    rules: dict[Buffer, Rule] = {}
    for storage, family in needs.items():
        if any(view.base for view in family):
            fitting = (view for view in family if view.dtype.stored_bits <= widest.get(storage, 64))
            best = max(fitting, key=lambda view: (family[view], view.dtype.stored_bits, view is storage))
            kept[storage] = replace(best, base=None)
            rules |= {view: _View(view, kept[storage]) for view in family}

    def allocate(stmt: Stmt) -> Body | None:
        return (replace(stmt, buffer=kept.get(stmt.buffer, stmt.buffer)),) if isinstance(stmt, ir.Allocate) else None

    return visit.rewrite(remap(body, rules), allocate)


def _need(stmt: Stmt, access: ir.Access) -> int:
    if access.atomic or isinstance(stmt, ir.TmaLoad) or (isinstance(stmt, ir.Gemm) and stmt.asynchronous):
        return 3
    return 2 if isinstance(stmt, ir.Gemm) else int(isinstance(stmt, ir.Scan) and access.buffer.scope == "shared")


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    """The shortest runs of axes that hold as many elements in two shapes of one size."""
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        a, b = min(i + 1, len(old)), min(j + 1, len(new))
        if (old[i:a] == (1,)) != (new[j:b] == (1,)):  # an axis of one element is a run of its own
            a, b = (a, j) if old[i:a] == (1,) else (i, b)
        while (have := math.prod(old[i:a])) != (room := math.prod(new[j:b])):
            a, b = (a + 1, b) if have < room else (a, b + 1)
        groups.append((range(i, a), range(j, b)))
        i, j = a, b
    return groups


def _reshaped(indices: Indices, old: tuple[int, ...], new: tuple[int, ...]) -> Indices:
    """An element's indices in another shape, in row-major order. An axis that both shapes have keeps its index."""
    result: list[Expr] = []
    for source, target in _groups(old, new):
        flat = reduce(lambda total, axis: total * old[axis] + indices[axis], source, ir.as_index(0))
        for axis in target:
            digit = flat // math.prod(new[axis + 1 : target.stop])
            result.append(digit if axis == target.start else digit % new[axis])
    return tuple(result)


class _View(Rule):
    def __init__(self, view: Buffer, storage: Buffer) -> None:
        self.view, self.storage = view, storage
        self.pieces = view.dtype.stored_bits // storage.dtype.stored_bits  # of each element; 0 if it is itself a piece

    def places(self, indices: Indices) -> list[Indices]:
        shape = (*self.view.extents, self.pieces)
        return [_reshaped((*indices, ir.const(n)), shape, self.storage.extents) for n in range(self.pieces)]

    def load(self, node: ir.Load) -> Expr:
        view, storage = self.view, self.storage
        if not self.pieces:
            shape = (*storage.extents, storage.dtype.stored_bits // view.dtype.stored_bits)
            *place, number = _reshaped(node.indices, view.extents, shape)
            return bits.piece(ir.Load(storage, tuple(place)), number, view.dtype)
        return bits.joined([ir.Load(storage, place) for place in self.places(node.indices)], view.dtype)

    def address(self, node: ir.Address) -> Expr:
        return ir.Address(self.storage, self.places(node.indices)[0], node.mode)

    def write(self, stmt: ir.Store | ir.Atomic) -> Iterable[Stmt]:
        storage, loc = self.storage, stmt.loc
        if self.view.dtype is storage.dtype:
            return (replace(stmt, buffer=storage, indices=self.places(stmt.indices)[0]),)
        if isinstance(stmt, ir.Atomic):
            raise CompileError(
                f"an atomic needs `{self.view.name}` to be kept as {self.view.dtype}, but its memory is also updated "
                f"as {storage.dtype} through `{storage.name}`; give each a buffer of its own",
                loc,
            )
        if self.pieces == 1:
            value = bits.reinterpret(stmt.value, storage.dtype)
            return (ir.Store(storage, self.places(stmt.indices)[0], value, loc=loc),)
        # Every operand is read before the first piece is written.
        held = {expr: ir.Var("value", expr.dtype) for expr in (*stmt.indices, stmt.value) if not visit.is_pure(expr)}
        *indices, value = (held.get(expr, expr) for expr in (*stmt.indices, stmt.value))
        stores = [
            ir.Store(storage, place, bits.piece(value, ir.const(n), storage.dtype), loc=loc)
            for n, place in enumerate(self.places(tuple(indices)))
        ]
        return [*(ir.Let(var, expr, loc=loc) for expr, var in held.items()), *stores]

    def region(self, region: Region, reads: bool) -> Region | None:
        old, new = self.view.extents, self.storage.extents
        if self.view.dtype is not self.storage.dtype:
            return None
        spans: list[ir.Span] = []
        for axis, extent, step in region.spans:
            source, target = next(group for group in _groups(old, new) if axis in group[0])
            if len(target) != 1 or source[-1] != axis:
                return None
            spans.append(ir.Span(target[0], extent, step))
        return Region(self.storage, _reshaped(region.origin, old, new), tuple(spans))
