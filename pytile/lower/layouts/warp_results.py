"""Arrange the warps' results in shared memory so that reductions take few barriers.

    a_warps[w] = a                  a_warps[w] = a
    a = sum(a_warps)                b_warps[w] = b
    b_warps[w] = b          ->      a = sum(a_warps)           (one barrier comes before this)
    b = sum(b_warps)                b = sum(b_warps)

Nothing here places a barrier or leaves one out: `insert_barriers` finds those that the new order needs.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import PRIMITIVES
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.lower.context import Context

_MOST_DOUBLED = 1024  # bytes of the warps' results
_FEW_SLOTS = 16  # a statement on no more than these can be put off, at little cost in registers
_MOST_TOGETHER, _MOST_SEEN = 8, 16  # reductions at one barrier, and statements between two of them


def with_fewer_barriers(body: Body, publishing: set[Stmt], ctx: Context) -> Body:
    """`publishing` are the statements that write the warps' results."""
    body = tuple(_with_shared_barriers(body, publishing, ctx)) if len(publishing) > 1 else body
    return visit.rewrite(body, lambda stmt: _double_buffered(stmt, publishing))


def _with_shared_barriers(body: Body, publishing: set[Stmt], ctx: Context) -> Iterator[Stmt]:
    """Put off what needs the warps' results until the next reductions have published theirs.

    `waiting` has been put off so. Of the statements `seen` since, the `late` ones would have to follow it.
    """
    waiting: list[Stmt] = []
    seen: list[Stmt] = []
    late: list[Stmt] = []
    published: set[Buffer] = set()
    for stmt in body:
        if published and _can_move(stmt):
            is_late = bool(published & _buffers(stmt, ctx)) or any(_depends(stmt, s, ctx) for s in waiting + late)
            if stmt in publishing and not is_late and len(published) < _MOST_TOGETHER:
                yield from (*(each for each in seen if each not in late), stmt)
                waiting, seen, late, published = waiting + late, [], [], published | visit.written([stmt])
                continue
            if stmt not in publishing and len(seen) < _MOST_SEEN and (not is_late or _is_small(stmt, ctx)):
                seen.append(stmt)
                late += [stmt] if is_late else []
                continue
        yield from (*waiting, *seen)
        waiting, seen, late, published = [], [], [], visit.written([stmt]) if stmt in publishing else set()
        yield (
            stmt if isinstance(stmt, ir.BLOCK_WIDE) else visit.map_bodies(stmt, _with_shared_barriers, publishing, ctx)
        )
    yield from (*waiting, *seen)


def _double_buffered(loop: Stmt, publishing: set[Stmt]) -> Body | None:
    """In a loop with no other barrier, the trips take turns at two places, so none waits for the last's readers."""
    if not isinstance(loop, ir.For) or (ir.static(loop.step) or 0) < 1 or publishing.isdisjoint(loop.body):
        return None
    places = [at for at, stmt in enumerate(loop.body) if stmt in publishing]
    scratch = dict.fromkeys(tile for at in places for tile in visit.written([loop.body[at]]))
    first_read = next(
        at for at, stmt in enumerate(loop.body) if scratch.keys() & visit.loaded(*visit.expressions([stmt]))
    )
    is_small = sum(tile.size * tile.dtype.bytes for tile in scratch) <= _MOST_DOUBLED
    if first_read < places[-1] or not is_small or any(isinstance(stmt, ir.Barrier) for stmt in loop.body):
        return None
    doubled = {tile: replace(tile, shape=(ir.const(2), *tile.shape)) for tile in scratch}
    turn = ir.cast((loop.var - loop.start) // loop.step % 2, dtypes.int32)
    kept = (stmt for stmt in loop.body if not (isinstance(stmt, ir.Allocate) and stmt.buffer in doubled))
    body = visit.redirect(kept, lambda tile, at: (doubled[tile], (turn, *at)) if tile in doubled else (tile, at))
    return *(ir.Allocate(tile, loc=loop.loc) for tile in doubled.values()), replace(loop, body=body)


def _can_move(stmt: Stmt) -> bool:
    """Whether all that a statement does shows in its accesses."""
    if isinstance(stmt, ir.Parallel):
        plain = ir.Let, ir.Allocate, ir.Store, ir.If, ir.For
        return not stmt.asynchronous and all(isinstance(inner, plain) for inner in visit.walk(stmt.body))
    if isinstance(stmt, ir.ThreadCode):
        calls = (inner for inner in visit.walk(stmt.body) if not isinstance(inner, (ir.Store, ir.If, ir.For)))
        return all(isinstance(call, ir.Call) and PRIMITIVES[call.name].header == "reduce.cuh" for call in calls)
    return isinstance(stmt, ir.Allocate) or (isinstance(stmt, ir.Let) and visit.is_pure(stmt.value))


def _buffers(stmt: Stmt, ctx: Context, written: bool = False) -> set[Buffer]:
    used = (access.buffer for access in visit.accesses([stmt]) if access.writes or not written)
    return {ctx.origins.get(buffer, buffer) for buffer in used}


def _depends(later: Stmt, earlier: Stmt, ctx: Context) -> bool:
    pairs = ((_buffers(a, ctx, written=True), _buffers(b, ctx)) for a, b in ((later, earlier), (earlier, later)))
    return any(ctx.may_alias(a, b) for written, used in pairs for a in written for b in used)


def _is_small(stmt: Stmt, ctx: Context) -> bool:
    return all(ctx.layouts[each].slot_count <= _FEW_SLOTS for each in _buffers(stmt, ctx) if each.scope == "fragment")
