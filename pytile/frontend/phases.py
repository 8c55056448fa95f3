"""Cut a kernel into one launch for each stretch between calls of `T.sync_grid`.

A launch's end is the one barrier of the grid that holds for any number of blocks. Nothing on the chip
outlives it, so a later stretch repeats the definitions that it needs, and may use nothing else.
"""

from __future__ import annotations

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.grid_barriers import GridBarrier
from pytile.ir import Body, Stmt
from pytile.irtools import visit


def phases(body: Body) -> list[Body]:
    cuts = [at for at, stmt in enumerate(body) if isinstance(stmt, GridBarrier)]
    for stmt in visit.walk(stmt for stmt in body if not isinstance(stmt, GridBarrier)):
        if isinstance(stmt, GridBarrier):
            raise CompileError(
                "T.sync_grid belongs directly in T.Kernel, before any early return; "
                "for one in a loop, put the loop around the T.Kernel",
                stmt.loc,
            )
    later = [_resumed(body[:cut], body[cut + 1 : end], body[cut]) for cut, end in zip(cuts, [*cuts[1:], len(body)])]
    return [body[: cuts[0]], *later] if cuts else [body]


def _needs(body: Body) -> set[ir.Var | ir.Buffer]:
    stmts = visit.walk(body)
    buffers = {access.buffer for access in visit.accesses(body) if access.buffer.scope != "global"}
    buffers |= {stmt.mbarriers for stmt in stmts if isinstance(stmt, (ir.MBarrierArrive, ir.MBarrierWait, ir.TmaLoad))}
    return {*buffers, *visit.variables(*visit.expressions(body))}


def _resumed(before: Body, stretch: Body, barrier: Stmt) -> Body:
    """`stretch`, after those statements of `before` that set up what it uses."""
    needed, repeated = _needs(stretch), []
    for stmt in reversed(before):
        made: set[ir.Var | ir.Buffer] = {*visit.defined(stmt), *visit.written([stmt])}
        made |= {stmt.buffer} if isinstance(stmt, (ir.Allocate, ir.MBarrierInit)) else set()
        if carried := made & needed:
            if not isinstance(stmt, (ir.Let, ir.Allocate, ir.Store)) or not visit.is_pure(*visit.operands(stmt)):
                raise CompileError(
                    f"`{min(each.name for each in carried)}` is set before T.sync_grid and used after it, where a new "
                    "launch begins; pass it through a global tensor, or allocate another",
                    barrier.loc,
                )
            needed |= _needs((stmt,))
            repeated.append(stmt)
    return *reversed(repeated), *stretch
