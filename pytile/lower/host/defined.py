"""Zero the register arrays that a loop may leave unwritten in some trips.

    f = local([2], float32)                    f = local([2], float32, zeroed=True)
    for piece in range(6):            ->       for piece in range(6):
        if piece == warp: f[0] = s[tid]            if piece == warp: f[0] = s[tid]
        if piece == warp + 2: f[1] = s[tid]        if piece == warp + 2: f[1] = s[tid]

ptxas takes a register that has no value on entry to the loop for dead until its first write in a trip. If two such
writes are under predicates that exclude each other, it gives both one register, and a later trip destroys the first.
"""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="hoisted_loads", provides="defined_registers", on=ir.If)
def define_registers(body: Body, ctx: Context) -> Body:
    if ctx.emulated:  # where a read of an unwritten element must still fault
        return body
    arrays: set[Buffer] = set()  # that start with no values
    guarded, exposed = set[Buffer](), set[Buffer]()  # that a trip may leave alone; that may be read unwritten

    def scan(stmts: Body, written: set[Buffer]) -> set[Buffer]:
        """Adds to `written` the arrays that every way through the statements writes."""
        for stmt in stmts:
            if isinstance(stmt, ir.Allocate):
                if not (stmt.zeroed or stmt.buffer.in_memory) and stmt.buffer.shape:
                    arrays.add(stmt.buffer)
                continue
            accesses = [each for each in visit.own_accesses(stmt) if each.buffer in arrays]
            exposed.update(each.buffer for each in accesses if each.reads and each.buffer not in written)
            written.update(each.buffer for each in accesses if each.writes)
            if isinstance(stmt, ir.If):
                written |= scan(stmt.then, set(written)) & scan(stmt.otherwise, set(written))
            elif isinstance(stmt, ir.For) and stmt.kind == "unrolled":
                scan(stmt.body, written)
            elif isinstance(stmt, (ir.For, ir.Loop)):
                outer = set(arrays)
                if unsure := outer - scan(stmt.body, written):
                    guarded.update(unsure & visit.written(stmt.body))
        return written

    def zeroed(stmt: Stmt) -> Body | None:
        return (replace(stmt, zeroed=True),) if isinstance(stmt, ir.Allocate) and stmt.buffer in guarded else None

    scan(body, set())
    guarded &= exposed
    return visit.rewrite(body, zeroed) if guarded else body
