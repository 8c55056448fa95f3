"""Where a TileLang program could tell which thread runs a point of a loop that has no layout.

pytile chooses that itself. The result is the same unless the program can tell the two apart, which is then an error.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytile.language as T
from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.irtools import dependence, visit
from pytile.language._arguments import Annotations, hints
from pytile.target import MAX_THREADS

__all__ = ["Parallel", "parallel"]


def Parallel(
    *extents: object,
    coalesced_width: object = None,
    loop_layout: object = None,
    prefer_async: object = None,
    annotations: Annotations = None,
) -> Any:
    loop = T.Parallel(*extents, coalesced_width=coalesced_width, loop_layout=loop_layout, annotations=annotations)
    return replace(loop, unawaited=True) if hints(annotations).get("parallel_async_without_async_commit_wait") else loop


parallel = Parallel


def forbid_ties(reason: str, cure: str, buffers: Collection[ir.Buffer]) -> None:
    """The parallel loops that touch the buffers must not care who runs each point."""
    builder = current("T.Parallel")
    launch, here = builder.on_device("T.Parallel"), builder.loc

    def check(body: ir.Body) -> None:
        unviewed = visit.redirect(body, lambda buffer, at: (buffer.storage, at))
        own = dependence.Dependences(unviewed, launch.thread_ids, MAX_THREADS).dependents()
        outside = visit.rewrite(body, lambda stmt: () if isinstance(stmt, ir.Parallel) else None)
        read_outside = {access.buffer.storage for access in visit.accesses(outside) if access.reads}
        for loop in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Parallel)):
            touched = {access.buffer.storage for access in visit.accesses(loop.body)}
            if not touched.isdisjoint(buffers) and (name := next(_ties(loop, own, read_outside), None)):
                raise CompileError(
                    f"{reason}, and through `{name}` the result depends on which thread runs each point; "
                    f"pytile chooses that itself, so {cure}",
                    here if loop.loc is None or loop.loc.file != here.file else loop.loc,
                )

    launch.checks.append(check)


def _ties(loop: ir.Parallel, own: set[object], read_outside: set[ir.Buffer]) -> Iterator[str]:
    """What a point takes from its thread, or leaves with it."""
    yield from sorted(var.name for var in visit.variables(*visit.expressions(loop.body)) if var in own)
    inner = {stmt.buffer for stmt in visit.walk(loop.body) if isinstance(stmt, ir.Allocate)}
    written, carried = visit.written(loop.body), read_first(loop.body)
    for buffer in dict.fromkeys(access.buffer.storage for access in visit.accesses(loop.body)):
        if buffer.scope == "local" and buffer not in inner:
            takes = buffer in carried and (buffer in own or buffer in written)
            if takes or (buffer in written and buffer in read_outside):
                yield buffer.name


def read_first(body: Sequence[ir.Stmt]) -> set[ir.Buffer]:
    """The buffers that the statements read before they write any of them."""
    seen: dict[ir.Buffer, bool] = {}
    for stmt in visit.walk(body):
        for access in sorted(visit.own_accesses(stmt), key=lambda access: not access.reads):
            seen.setdefault(access.buffer.storage, access.reads)
    return {buffer for buffer, reads in seen.items() if reads}
