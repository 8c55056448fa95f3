"""What a template does with its sizes: which must be constants, and which decide alignment or whole tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from pytile import ir
from pytile.api.launch_sizes.template import Sizes, holes
from pytile.frontend.tracked import Need
from pytile.ir import Expr, Stmt, Var
from pytile.irtools import arith, visit
from pytile.target import VECTOR_BYTES

_LARGEST_TILE = 1 << 16


class Uses:
    """`sizes` has those of the template, with the values that it was traced for.

    If it `is_own`, pytile has written it, and has spelt each index so that its vectors show whatever the sizes are.
    """

    def __init__(self, template: ir.Program, sizes: Sizes, is_own: bool) -> None:
        self.template, self.sizes, self.is_own = template, sizes, is_own
        self.stmts = visit.walk(template.body)
        self.sums_floats = any(map(_sums_floats, self.stmts))  # so that a layout decides the last bits of a result
        self._parts: dict[Var, list[Expr]] = {}  # what moves each name
        self._sources: dict[Var, frozenset[Var]] = {}
        self._points: set[Var] = set()
        for stmt in self.stmts:
            if isinstance(stmt, ir.Let):
                self._define(stmt.var, [stmt.value])
            elif isinstance(stmt, ir.For):
                self._define(stmt.var, [stmt.start, stmt.step])
            elif isinstance(stmt, (ir.Parallel, ir.Kernel)):
                self._points.update(stmt.vars if isinstance(stmt, ir.Parallel) else stmt.thread_ids)

    def _define(self, var: Var, parts: list[Expr]) -> None:
        self._parts[var], self._sources[var] = parts, frozenset(self._follows(parts))

    def _follows(self, exprs: Iterable[Expr]) -> set[Var]:
        """The variables in some expressions, and in their definitions."""
        named = visit.variables(*exprs)
        return named.union(*(self._sources.get(var, ()) for var in named))

    def _with_definitions(self, exprs: list[Expr]) -> list[Expr]:
        return [*exprs, *(part for var in self._follows(exprs) for part in self._parts.get(var, ()))]

    def needs(self) -> dict[Var, Need]:
        """The sizes without whose values lowering would make slower code, or code that rounds in another way."""
        found: dict[Var, Need] = {}
        for stmt in self.stmts:
            for text, exprs in self._constants(stmt):
                for size in self._follows(exprs).intersection(self.sizes):
                    found.setdefault(size, Need(stmt.loc, text))
        return found

    def _constants(self, stmt: Stmt) -> Iterator[tuple[str, Iterable[Expr]]]:
        extents = [extent for region in _regions(stmt) for extent in region.shape]
        extents += stmt.extents if isinstance(stmt, ir.Parallel) else ()
        if isinstance(stmt, ir.Allocate) and stmt.buffer.scope != "global":
            extents += stmt.buffer.shape
        yield "makes it a tile's extent", [e for e in extents if self.sums_floats or self.sizes.keys() >= e.variables]
        held = [at for buffer, at in _places(stmt) if not buffer.in_memory]
        yield "indexes registers by it", [index for at in held for index in at]
        if isinstance(stmt, ir.For):
            inner = (at for each in visit.walk(stmt.body) for buffer, at in _places(each) if not buffer.in_memory)
            if stmt.kind != "serial" or any(stmt.var in self._follows(at) for at in inner):
                yield "unrolls a loop by it", visit.operands(stmt)
        for node in visit.nodes(*visit.operands(stmt)):
            if type(node) is ir.Op and node.name == "bitand":
                yield "makes a mask of it", [arg for arg in node.args if self.sizes.keys() >= arg.variables]
        columns = [at[-1] for _, at in _places(stmt) if at and not self.is_own]
        for node in visit.nodes(*self._with_definitions(columns)):  # a constant divisor may leave vectors whole
            if type(node) is ir.Op and node.name in arith.DIVISIONS:
                if not self._points.isdisjoint(self._follows(node.args[:1])):
                    yield "divides each element's index by it", node.args[1:]

    def skews(self) -> dict[Expr, int]:
        """The holes that move accesses off 16-byte boundaries, each with what must divide it so that it does not."""
        found: dict[Expr, int] = {}

        def note(hole: Expr, lanes: int) -> None:
            if (unit := lanes // math.gcd(lanes, arith.Facts().linear(hole).content)) > 1:
                found[hole] = max(unit, found.get(hole, 1))

        for buffer, at in (place for stmt in self.stmts for place in _places(stmt)):
            if buffer.in_memory and at:
                lanes = max(VECTOR_BYTES // buffer.dtype.bytes, 1)
                for part in self._with_definitions([*(() if self.is_own else at[-1:]), *buffer.strides[:-1]]):
                    for hole in holes(part, self.sizes):
                        note(hole, lanes)
        return found

    def reaches_lanes(self) -> bool:
        """Whether a size has a part in where an element lies within its row, and so may have one in a layout."""
        places = [(buffer, at) for stmt in self.stmts for buffer, at in _places(stmt) if at]
        parts = [part for buffer, at in places for part in (at[-1], buffer.shape[-1], *buffer.strides[-1:])]
        return bool(self.skews()) or not self._follows(parts).isdisjoint(self.sizes)

    def tiles(self) -> dict[Var, int]:
        """For each size that the program cuts into tiles, the least number that leaves them all whole."""
        found: dict[Var, int] = {}
        for node in visit.nodes(*visit.expressions(self.template.body)):
            if type(node) is ir.Op and node.name == "floordiv" and 1 < (ir.static(node.args[1]) or 0):
                for size in node.args[0].variables if self.sizes.keys() >= node.variables else ():
                    unit = math.lcm(found.get(size, 1), ir.static(node.args[1]) or 1)
                    found[size] = unit if unit <= _LARGEST_TILE else found.get(size, 1)
        return found


def _regions(stmt: Stmt) -> list[ir.Region]:
    fields = (getattr(stmt, name) for name in stmt.__dataclass_fields__)
    return [
        each for field in fields for each in (field if type(field) is tuple else (field,)) if type(each) is ir.Region
    ]


def _places(stmt: Stmt) -> list[visit.Element]:
    """Each buffer that a statement accesses itself, with the indices or the origin."""
    elements = [(access.buffer, access.indices) for access in visit.own_accesses(stmt) if access.indices]
    return [*elements, *((region.buffer, region.origin) for region in _regions(stmt))]


def _sums_floats(stmt: Stmt) -> bool:
    if isinstance(stmt, (ir.Reduce, ir.Scan)):
        return stmt.op in ("add", "mul") and any(region.buffer.dtype.is_float for region in _regions(stmt))
    if isinstance(stmt, ir.Atomic):
        return stmt.kind == "add" and stmt.buffer.scope == "fragment" and stmt.buffer.dtype.is_float
    return isinstance(stmt, ir.BlockScan) and any(tile.buffer.dtype.is_float for tile in stmt.tiles)
