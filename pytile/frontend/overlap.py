"""Let branches on the warp run side by side, where helping each other would make them run in turn.

    if tx < 32: normalise(a)                role 0..31: normalise(a)
    else: accumulate(b)             ->      role 32..95: accumulate(b)

It changes speed only. So it takes just the sides that share no memory, and whose fragments stay with their warps.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pytile import ir
from pytile.frontend.helped_branches import Branches, OwnBarrier, has_tiles
from pytile.frontend.thread_sets import SIGNALS, WAITS, Threads, fragments_in
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit

_MAX_SETS = 8  # of warps, each of which takes one of the block's 16 barriers
_MAX_BYTES = 16 * 1024  # of the tiles that could otherwise have used another side's shared memory
_BINDING = *WAITS, *SIGNALS, OwnBarrier, ir.Barrier, ir.Extern, ir.WarpRole, ir.SetMaxNReg, ir.RemoteCopy


class _Side(NamedTuple):
    warps: range
    body: Body


def overlapped(kernel: Branches) -> Body:
    """The kernel's body, with roles for the first run of neighbouring branches that gains by them."""
    body, start = kernel.body, 0
    sides = {stmt: found for stmt in body if stmt in kernel.takers and (found := _sides(stmt, kernel))}
    if not sides or visit.contains(body, (ir.WarpRole, ir.SetMaxNReg, ir.MBarrierInit, ir.NamedBarrier, OwnBarrier)):
        return body
    for _, group in itertools.groupby(body, lambda stmt: stmt in sides or _is_declaration(stmt)):
        run = tuple(group)
        before, after, start = body[:start], body[start + len(run) :], start + len(run)
        steps = [sides[stmt] for stmt in run if stmt in sides]
        if _gains(steps) and _stay_apart([side for step in steps for side in step], before + after):
            return *before, *_roles(run, sides), *after
    return body


def _is_declaration(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Allocate) or (isinstance(stmt, ir.Let) and visit.is_pure(stmt.value))


def _sides(branch: Stmt, kernel: Branches) -> list[_Side]:
    """Those of an if-elif chain; none, unless each is neighbouring warps that need nothing of the others."""

    def leaves(stmt: Stmt, threads: Threads) -> Iterator[tuple[list[range], Body]]:
        for body, taking, _ in kernel.sides(stmt, threads):
            is_chain = len(body) == 1 and body[0] in kernel.takers
            yield from leaves(body[0], taking) if is_chain else [(kernel.block.runs_of_warps(taking), body)]

    found = list(leaves(branch, frozenset(kernel.block.everyone)))
    if visit.contains([branch], _BINDING) or any(len(runs) != 1 for runs, _ in found):
        return []
    sides = [_Side(runs[0], body) for runs, body in found]
    return [] if any(itertools.starmap(_clash, itertools.combinations(sides, 2))) else sides


def _clash(a: _Side, b: _Side) -> bool:
    """Whether other warps use memory that one of them changes."""

    def uses(side: _Side) -> set[tuple[Buffer, bool]]:
        return {(each.buffer.storage, each.writes) for each in visit.accesses(side.body) if each.buffer.in_memory}

    return a.warps != b.warps and any(
        (x is y or (x.scope == y.scope and (x.may_be_anywhere or y.may_be_anywhere))) and (writes or changes)
        for (x, writes), (y, changes) in itertools.product(uses(a), uses(b))
    )


def _gains(steps: Sequence[Sequence[_Side]]) -> bool:
    """Whether two sets of warps would have tile operations at one time."""
    busy = [side for step in steps for side in step if has_tiles(side.body)]
    return any(a.warps != b.warps and not _clash(a, b) for a, b in itertools.pairwise(busy))


def _stay_apart(sides: Sequence[_Side], others: Body) -> bool:
    """Whether each set of warps can keep to its own threads, registers and tiles."""
    sets = {side.warps: [stmt for each in sides if each.warps == side.warps for stmt in each.body] for side in sides}
    held = [set(fragments_in(body)) for body in (others, *sets.values())]
    common = {access.buffer for access in visit.accesses(others)}
    tiles = [{each.buffer for each in visit.accesses(body) if each.buffer.scope == "shared"} for body in sets.values()]
    sizes = [sum(tile.size * tile.dtype.bytes for tile in own - common) for own in tiles]
    return (
        len(sets) <= _MAX_SETS
        and all(a.stop <= b.start or b.stop <= a.start for a, b in itertools.combinations(sets, 2))
        and all(a.isdisjoint(b) for a, b in itertools.combinations(held, 2))
        and sum(sizes) - max(sizes) <= _MAX_BYTES
    )


def _roles(run: Iterable[Stmt], sides: dict[Stmt, list[_Side]]) -> Iterator[Stmt]:
    started: list[_Side] = []
    for stmt in run:
        if stmt not in sides:
            yield stmt
            continue
        if any(_clash(earlier, side) for earlier in started for side in sides[stmt]):
            started = []
            yield ir.Barrier(loc=stmt.loc)
        started += sides[stmt]
        for warps, body in sides[stmt]:
            yield ir.WarpRole(warps.start, len(warps), body, optional=True, loc=body[0].loc)
