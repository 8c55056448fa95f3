"""Start a pipeline's first copies before the loads that precede its loop, so that their latencies overlap.

q[:] = a[row]                       s[0] = x[0]; commit
s[0] = x[0]; commit        ->       q[:] = a[row]
for k in range(n): ...              for k in range(n): ...
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytile import ir
from pytile.ir import Body, Stmt
from pytile.irtools import visit
from pytile.lower.instructions.cp_async import is_load_like


def start_early(body: Body, prologues: Mapping[Stmt, int]) -> Body:
    """`prologues` has the first statement of each, and its length."""
    stmts = [
        stmt if isinstance(stmt, ir.BLOCK_WIDE) else visit.map_bodies(stmt, start_early, prologues) for stmt in body
    ]
    for at, stmt in enumerate(body):
        if stmt in prologues:
            end = at + prologues[stmt]
            stmts[:end] = _moved_up(stmts[:at], stmts[at:end], stmts[end:])
    return tuple(stmts)


def _moved_up(before: Sequence[Stmt], moving: list[Stmt], after: Sequence[Stmt]) -> list[Stmt]:
    """The bindings that it needs go with it. It passes no tile that could otherwise share memory with its stages."""
    best, passed = [*before, *moving], list[Stmt]()
    kept = {access.buffer for access in visit.accesses(after)}
    for at in reversed(range(len(before))):
        stmt, accesses = before[at], visit.accesses([before[at]])
        if isinstance(stmt, ir.Let) and stmt.var in visit.variables(*visit.expressions(moving)):
            if any(access.buffer.scope != "global" for access in accesses):
                break
            moving = [stmt, *moving]
            continue
        if isinstance(stmt, ir.Allocate) and stmt.buffer in visit.loaded(*visit.expressions(moving)):
            break
        if not isinstance(stmt, (ir.Let, ir.Allocate)) and not _only_fills_tiles(stmt):
            break
        if any(access.buffer.scope == "shared" and access.buffer not in kept for access in accesses):
            break
        passed.insert(0, stmt)
        if is_load_like(stmt):
            best = [*before[:at], *moving, *passed]
    return best


def _only_fills_tiles(stmt: Stmt) -> bool:
    if not isinstance(stmt, ir.Parallel) or stmt.asynchronous or stmt.unawaited:
        return False
    is_plain = all(isinstance(inner, (ir.Let, ir.If, ir.Store)) for inner in visit.walk(stmt.body))
    return is_plain and all(tile.scope in ("shared", "fragment") for tile in visit.written(stmt.body))
