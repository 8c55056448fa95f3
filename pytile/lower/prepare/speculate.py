"""Evaluate ahead the side of a per-element choice that reads shared memory, where that can do no harm.

    for i, j in Parallel(m, n):                   for i, j in Parallel(m, n):
        w[i, j] = exp(g[j]) if j <= i else 0  ->      side = exp(g[j])
                                                      w[i, j] = side if j <= i else 0

A guarded load costs a branch for each element, and can be neither shared nor widened. It is harmless
if it stays within a tile that has been written whole, and that the loop leaves alone.
"""

from __future__ import annotations

from collections.abc import Iterator

from pytile import ir
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass


@lowering_pass(requires="vector_loops", provides="speculation", per_role=True)
def speculate_loads(body: Body, ctx: Context) -> Body:
    def block(stmts: Body, whole: frozenset[Buffer]) -> Iterator[Stmt]:
        for stmt in stmts:
            if isinstance(stmt, ir.Parallel):
                yield _in_loop(stmt, whole - ctx.foreign, ctx)
            else:
                yield visit.map_bodies(stmt, block, whole)
            whole |= set(_written_whole(stmt))

    return tuple(block(body, frozenset()))


def _written_whole(stmt: Stmt) -> Iterator[Buffer]:
    if isinstance(stmt, (ir.Copy, ir.Fill, ir.Scan, ir.Reduce, ir.Gemm)):
        region = stmt.c if isinstance(stmt, ir.Gemm) else stmt.dst
        if region.buffer.scope != "global" and region == Region.whole(region.buffer):
            yield region.buffer
    elif isinstance(stmt, ir.Parallel) and not visit.jumps_out(stmt.body):
        for store in stmt.body:
            if isinstance(store, ir.Store) and (store.indices, store.buffer.shape) == (stmt.vars, stmt.extents):
                yield from [store.buffer] * (store.buffer.scope in ("shared", "fragment"))


def _in_loop(loop: ir.Parallel, whole: frozenset[Buffer], ctx: Context) -> Stmt:
    written = visit.written(loop.body)

    def is_harmless(load: ir.Load) -> bool:
        own_register = load.buffer.scope == "fragment" and load.indices == loop.vars
        ranges = zip(map(ctx.facts.bounds, load.indices), load.buffer.extents)
        inside = all(0 <= low and high < extent for (low, high), extent in ranges)
        return load.buffer in whole and inside and (own_register or load.buffer.storage not in written)

    def statement(stmt: Stmt) -> Body:
        lets: list[Stmt] = []

        def ahead(side: Expr) -> Expr:
            loads = [node for node in visit.nodes(side) if isinstance(node, ir.Load)]
            if not any(load.buffer.scope == "shared" for load in loads) or not all(map(is_harmless, loads)):
                return side
            lets.append(let := ir.Let(Var("side", side.dtype), side, loc=stmt.loc))
            return let.var

        def choice(node: Expr) -> Expr:
            if isinstance(node, ir.Op) and node.name == "select" and visit.variables(node.args[0]) & {*loop.vars}:
                return ir.op("select", node.args[0], *map(ahead, node.args[1:]))
            return node

        reads_shared = any(buffer.scope == "shared" for buffer in visit.loaded(*visit.operands(stmt)))
        if reads_shared and isinstance(stmt, (ir.Store, ir.Let)):
            stmt = visit.map_operands(stmt, lambda expr: visit.transform(expr, choice))
        return (*lets, stmt)

    return visit.map_bodies(loop, visit.rewrite, statement)
