"""Let a block that walks a long stretch of a tensor twice find it in the caches the second time.

    for k in range(n): top = max(top, x[row, k, :])          for k in range(n): top = max(top, x[row, k, :])
    for k in range(n): y[row, k, :] = x[row, k, :] - top  -> for k in range(n - 1, -1, -1): the same, evict_first

Resident blocks read more between the two walks than L1 and L2 hold, and those drop the oldest lines: in the same
order, every line has just gone. So the last walk goes backwards, if no trip needs another. What it reads and writes is
marked to be dropped first, so that it takes no room from what is still to be read again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.ir import Access, Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.linear import Linear
from pytile.lower.analysis.address import step_along
from pytile.lower.analysis.shapes import most_blocks
from pytile.lower.analysis.uniformity import differ
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass

_LEAST_BLOCK_BYTES, _LEAST_GRID_BYTES = 16 << 10, 16 << 20  # of a walk; less stays in the caches anyway
_PLAIN = ir.Let, ir.Allocate, ir.Store, ir.If, ir.For, ir.Parallel, ir.Barrier


class _Walk(NamedTuple):
    """A loop's reads of a tensor: each index without what the loop defines, and whether they rise."""

    tensor: Buffer
    origin: tuple[Expr, ...]
    rises: bool


@lowering_pass(
    requires="narrow_tiles", analyses="uniformity", provides="common_tensors", on=ir.For, switches="cached_rereads"
)
def cache_rereads(body: Body, ctx: Context) -> Body:
    loops = [stmt for stmt in body if isinstance(stmt, ir.For) and ir.static(stmt.step) == 1]
    if len(loops) < 2 or visit.contains(body, ir.Gemm):
        return body
    walks = {loop: list(dict.fromkeys(_long_walks(loop, ctx))) for loop in loops}
    for number, loop in enumerate(loops):
        again = [walk for walk in walks[loop] if any(walk in walks[each] for each in loops[:number])]
        tiles = [stmt for stmt in visit.walk(body[body.index(loop) + 1 :]) if isinstance(stmt, ir.Parallel)]
        if not again or {walk.tensor for walk in again} & {access.buffer for access in visit.accesses(tiles)}:
            continue
        at, names = body.index(loop), " and ".join(sorted({f"`{walk.tensor.name}`" for walk in again}))
        reads = [access for access in visit.accesses(loop.body) if access.buffer.scope == "global" and access.reads]
        ctx.common_tensors.update(access.buffer for access in reads if not _is_own(access.indices or (), ctx))
        marked = visit.map_bodies(loop, visit.rewrite, _evicting)
        if obstacle := _obstacle(loop, body[at + 1 :], ctx):
            text = f"reads {names} again from the start, which has left the caches; it cannot go backwards: {obstacle}"
            ctx.remark("reread-declined", loop.loc, text, True)
        else:
            ctx.remark(
                "reread-reversed", loop.loc, f"goes backwards, so that it finds the end of {names} in the caches"
            )
            backwards = ctx.facts.simplify(loop.start + loop.stop - 1 - loop.var)
            marked = replace(marked, body=visit.substitute_in(marked.body, {loop.var: backwards}))
        body = (*body[:at], marked, *body[at + 1 :])
    return body


def _evicting(stmt: Stmt) -> Body | None:
    if not isinstance(stmt, ir.Parallel):
        return None
    fills_a_tile = any(buffer.scope == "shared" for buffer in visit.written(stmt.body))  # which would turn to TMA
    return (stmt if stmt.eviction or fills_a_tile else replace(stmt, eviction="evict_first"),)


def _is_own(indices: tuple[Expr, ...], ctx: Context) -> bool:
    """Whether the blocks all have places of their own, or may have."""
    used = visit.variables(*indices)
    blocks = {block for block, extent in zip(ctx.kernel.blocks, ctx.kernel.grid) if ir.static(extent) != 1}
    return blocks <= used


def _long_walks(loop: ir.For, ctx: Context) -> Iterator[_Walk]:
    inner, trips = visit.definitions([loop]), ctx.facts.bounds(loop.stop - loop.start)[1]
    for tile in (stmt for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Parallel)):
        points = trips * math.prod(ctx.facts.bounds(extent)[1] for extent in tile.extents)
        for tensor, indices in [(a.buffer, a.indices) for a in visit.accesses(tile.body) if a.reads and a.indices]:
            size = points * tensor.dtype.bytes
            if tensor.scope != "global" or size < _LEAST_BLOCK_BYTES or not _is_own(indices, ctx):
                continue
            forms = [ctx.facts.linear(index) for index in indices]
            steps = [step for form in forms if (step := step_along(form, loop.var))]
            least = _LEAST_GRID_BYTES * ctx.target.l2_share
            if len(steps) == 1 and size * most_blocks(ctx.kernel, ctx.facts) >= least:
                origin = (_parted(f, inner)[0].build(index.dtype) + f.constant for f, index in zip(forms, indices))
                yield _Walk(tensor, tuple(origin), steps[0] > 0)


def _parted(form: Linear, inner: set[Var]) -> tuple[Linear, Linear]:
    """The terms that have none of some variables, and the rest with the constant."""
    outer = Linear({atom: factor for atom, factor in form.terms.items() if inner.isdisjoint(atom.variables)})
    return outer, form.plus(outer, -1)


def _obstacle(loop: ir.For, after: Body, ctx: Context) -> str | None:
    """Why its trips must keep their order."""
    stmts, accesses = visit.walk(loop.body), visit.accesses(loop.body)
    if not all(isinstance(stmt, _PLAIN) for stmt in stmts):
        return "it has more than loads, stores and reductions"
    own: set[object] = {stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate)}
    outer = {*visit.variables(*visit.expressions([loop]))} - visit.definitions([loop])
    if differ(ctx, outer | {access.buffer for access in accesses if access.buffer.scope == "local"} - own):
        return "it depends on the thread"
    for buffer in dict.fromkeys(access.buffer for access in accesses if access.writes and access.buffer not in own):
        if buffer.scope == "global":
            if not _are_apart([each for each in accesses if ctx.may_alias(each.buffer, buffer)], loop, ctx):
                return f"two trips may meet in `{buffer.name}`"
        elif not _starts_afresh(loop.body, buffer) or any(
            a.buffer is buffer and a.reads for a in visit.accesses(after)
        ):
            return f"`{buffer.name}` outlives a trip"
    return None


def _are_apart(accesses: list[Access], loop: ir.For, ctx: Context) -> bool:
    """Whether they are to one tensor, in which each trip keeps to a stretch of its own along some axis."""
    tensor, inner = accesses[0].buffer, visit.definitions([loop])
    if tensor.is_indirect or any(each.buffer is not tensor or each.indices is None for each in accesses):
        return False
    for indices in zip(*(each.indices or () for each in accesses), strict=True):
        forms = [ctx.facts.linear(index) for index in indices]
        step, *others = {step_along(form, loop.var) for form in forms}
        origins, rests = zip(*(_parted(form.without(loop.var), inner) for form in forms), strict=True)
        lows, highs = zip(*map(ctx.facts.span, rests), strict=True)
        if step and not others and visit.is_pure(*indices) and max(highs) - min(lows) < abs(step):
            if all(origin.terms == origins[0].terms for origin in origins):
                return True
    return False


def _starts_afresh(body: Body, tile: Buffer) -> bool:
    """Whether the first statement that uses a tile overwrites all of it."""
    first = next(stmt for stmt in body if any(access.buffer is tile for access in visit.accesses([stmt])))
    if not isinstance(first, ir.Parallel) or first.extents != tile.shape or first.reductions:
        return False
    if any(access.buffer is tile and access.reads for access in visit.accesses([first])):
        return False
    return any(isinstance(s, ir.Store) and s.buffer is tile and s.indices == first.vars for s in first.body)
