"""Keep a small local array in registers although a run-time value indexes it.

    y[tid] = a[lane]        ->      y[tid] = (a[0] if lane % 2 == 0 else a[1]) if lane // 2 % 2 == 0 else a[2]
    a[lane] = x                     for slot in unrolled(3):
                                        if slot == lane: a[slot] = x

Registers have no addresses, so one such index would put the array in local memory, for all its accesses.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_MOST_ELEMENTS = 32
_IN_MEMORY = 6  # issue slots that an access to local memory is worth
_UNKNOWN_TRIPS = 8


@lowering_pass(requires="simplified", provides="picks")
def pick_registers(body: Body, ctx: Context) -> Body:
    counters = {stmt.var for stmt in visit.walk(body) if type(stmt) is ir.For and stmt.kind in ("unrolled", "vector")}
    own = {
        array
        for array, indices, *_ in visit.accesses(body)
        if indices and array.scope == "local" and (indices[0].loaded or not indices[0].variables <= counters)
    }
    own = {each for each in own if each.size <= _MOST_ELEMENTS and ctx.origins.get(each, each).scope == "local"}
    if not own or not (chosen := (survey := _Survey(body, own)).worth_picking()):
        return body

    def picked(load: Expr) -> Expr:
        if not isinstance(load, ir.Load) or load.buffer not in chosen or survey.is_known(*load.indices):
            return load
        return build.selected([ir.Load(load.buffer, (ir.const(k),)) for k in range(load.buffer.size)], *load.indices)

    def statement(stmt: Stmt) -> Iterator[Stmt]:
        stmt = visit.map_operands(stmt, lambda expr: visit.transform(expr, picked) if expr.loaded & chosen else expr)
        if not isinstance(stmt, ir.Store) or stmt.buffer not in chosen or survey.is_known(*stmt.indices):
            yield visit.map_bodies(stmt, visit.rewrite, statement)
            return
        array, value, at = stmt.buffer, Var("value", stmt.value.dtype), Var("at", stmt.indices[0].dtype)
        yield from (ir.Let(value, stmt.value, loc=stmt.loc), ir.Let(at, stmt.indices[0], loc=stmt.loc))
        ctx.facts.declare(at, 0, array.size - 1)
        yield from build.repeat(
            ctx, "slot", array.size, lambda slot: build.when(ir.equal(slot, at), [ir.Store(array, (slot,), value)])
        )

    return visit.rewrite(body, statement)


class _Survey:
    """What each of some arrays would cost in local memory, and in registers."""

    def __init__(self, body: Body, arrays: set[Buffer]) -> None:
        self.arrays, self.known = set(arrays), set[Var]()  # the variables that unrolling makes constants
        self.in_memory, self.in_registers = Counter[Buffer](), Counter[Buffer]()
        self.block(body, 1)

    def worth_picking(self) -> set[Buffer]:
        return {each for each in self.arrays if 0 < self.in_registers[each] <= self.in_memory[each]}

    def is_known(self, *exprs: Expr) -> bool:
        return all(not expr.loaded and expr.variables <= self.known for expr in exprs)

    def block(self, body: Body, trips: int) -> None:
        for stmt in body:
            self.statement(stmt, trips)
            count = _UNKNOWN_TRIPS if isinstance(stmt, (ir.For, ir.Loop)) else 1
            if isinstance(stmt, ir.Let) and self.is_known(stmt.value):
                self.known.add(stmt.var)
            if isinstance(stmt, ir.For) and stmt.kind != "rolled" and self.is_known(*visit.operands(stmt)):
                self.known.add(stmt.var)
                count = (ir.static(stmt.stop) or count) - (ir.static(stmt.start) or 0)
            for inner in visit.bodies(stmt):
                self.block(inner, trips * max(abs(count), 1))

    def statement(self, stmt: Stmt, trips: int) -> None:
        for operand in visit.operands(stmt):
            if type(operand) is ir.Address and (isinstance(stmt, ir.Extern) or not self.is_known(*operand.indices)):
                self.arrays.discard(operand.buffer)
        for array, indices, _, writes, atomic in visit.own_accesses(stmt):
            if array not in self.arrays:
                continue
            self.in_memory[array] += trips * _IN_MEMORY
            if indices and not self.is_known(*indices):
                self.in_registers[array] += trips * array.size * (1 + writes)
                if atomic or any(each.in_memory or each.shape for each in visit.loaded(*indices)):
                    self.arrays.discard(array)  # each select would load the index again
