"""Let each launch of a program but the first start as the one before it ends, and wait on the GPU for its writes.

    Launch(first):  ...                 Launch(first):  ...
    Launch(second): ...         ->      Launch(second): wait_for_prerequisites(); ...

The first gives no earlier signal: the second's blocks would crowd onto the few SMs that have room by then.

Loads through the read-only cache could move above the wait, so the parameters lose `__restrict__`. A launch is left
alone if one of its loads would then have to wait for a store, or has a hint that names that cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from pytile import ir
from pytile.core.primitives import Trait
from pytile.ir import Body, Buffer, Stmt
from pytile.irtools import visit
from pytile.irtools.dataflow import Flow

_HINT_AT = {"load": 1, "request": 2}  # the place of `Streams` among the template's arguments


def chain_launches(body: Body, remarks: list[ir.Remark]) -> Iterator[Stmt]:
    """For host code whose kernels have been lowered."""
    if _orders_itself(body):
        yield from body
        return
    follows = False
    for stmt in body:
        if isinstance(stmt, ir.Launch) and follows and _may_start_early(function := stmt.function):
            remarks.append(ir.Remark("dependent-launch", stmt.loc, "starts as the launch before it ends"))
            wait = ir.Call("wait_for_prerequisites", loc=stmt.loc)
            stmt = replace(stmt, function=replace(function, body=(wait, *function.body), restrict=frozenset()))
        follows |= isinstance(stmt, ir.Launch)
        yield stmt


def _orders_itself(body: Body) -> bool:
    """Whether the program has dependent launches of its own. One of those may end before the launch that it follows."""
    functions = (stmt.function for stmt in visit.walk(body) if isinstance(stmt, ir.Launch))
    return any(visit.calls(each.body, Trait.DEPENDENT_LAUNCH) for each in functions)


def _may_start_early(function: ir.Function) -> bool:
    """The user's own C may load as it likes."""
    if function.cooperative or visit.contains(function.body, ir.Extern):
        return False
    if any(map(_streams_in, visit.walk(function.body))):
        return False
    flow = _AfterStores(function.restrict)
    flow.forward(function.body, False)
    return not flow.loads


def _streams_in(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Call) and stmt.name in _HINT_AT and any(stmt.template[_HINT_AT[stmt.name] :])


class _AfterStores(Flow[bool]):
    """Whether a thread may have written a tensor; and whether it then `loads` from one that is `unchanging`."""

    def __init__(self, unchanging: frozenset[Buffer]) -> None:
        super().__init__()
        self.unchanging, self.loads = unchanging, False

    def transfer(self, stmt: Stmt, has_stored: bool) -> bool:
        accesses = list(visit.own_accesses(stmt))
        self.loads |= has_stored and any(access.buffer in self.unchanging for access in accesses)
        return has_stored or any(access.writes and access.buffer.scope == "global" for access in accesses)
