"""What TileLang's choice of threads lets a program count on, where pytile's language says otherwise.

A fragment that per-thread code writes has a copy in every thread. A parallel loop that writes only local arrays is
not shared out: every thread runs all of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytile import ir
from pytile.frontend.blocks import nest
from pytile.frontend.launches import Launch
from pytile.irtools import dependence, visit


def give_own_copies(launch: Launch, body: ir.Body) -> ir.Body:
    stores: list[ir.Store] = []

    def look(stmt: ir.Stmt) -> ir.Body | None:
        if isinstance(stmt, ir.Store) and stmt.buffer.scope == "fragment":
            stores.append(stmt)
        if isinstance(stmt, ir.Parallel):
            return nest(stmt.vars, stmt.extents, stmt.body, stmt.loc) if _is_each_threads(stmt) else (stmt,)
        return None

    body = visit.rewrite(body, look)
    for store in _of_each_thread(stores, launch, body) if stores else ():
        launch.pins.layouts.setdefault(store.buffer.storage, (None, store.loc))
    return body


def _of_each_thread(stores: list[ir.Store], launch: Launch, body: ir.Body) -> Iterator[ir.Store]:
    """The stores after which the threads' copies could be told from one tile."""
    edges = dependence.Dependences(body, launch.thread_ids, math.prod(launch.threads)).edges
    own, stmts = dependence.reached((dependence.Level.WARP, dependence.Level.THREAD), edges), visit.walk(body)
    parted = set(visit.walk(stmt for stmt in stmts if stmt in own))
    tiles = {access.buffer.storage for access in visit.accesses(s for s in stmts if isinstance(s, ir.BLOCK_WIDE))}
    for store in stores:
        differs = store in parted or not own.isdisjoint(dependence.sources(store.value))
        # Threads that each write an element of their own leave the same values either way.
        if store.buffer.storage not in tiles or (differs and own.isdisjoint(dependence.sources(*store.indices))):
            yield store


def _is_each_threads(loop: ir.Parallel) -> bool:
    accesses = visit.accesses(loop.body)
    inner = {stmt.buffer for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Allocate)}
    written = {access.buffer for access in accesses if access.writes and access.buffer.storage not in inner}
    has_fragment = any(access.buffer.scope == "fragment" for access in accesses)
    return bool(written) and not has_fragment and all(each.scope == "local" and each.shape for each in written)
