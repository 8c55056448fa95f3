"""A `T.Kernel` block while it is traced, and the steps that make IR of it when the whole trace has ended."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from pytile import ir
from pytile.errors import Loc
from pytile.frontend.blocks import Block
from pytile.frontend.meetings import settle_meetings
from pytile.frontend.phases import phases
from pytile.frontend.remap import Rule, remap
from pytile.frontend.spreads import settle_spreads
from pytile.frontend.thread_branches import settle_thread_branches
from pytile.frontend.views import merge_views
from pytile.irtools import visit

_BARRIER = re.compile(r"__syncthreads|\bbar(rier)?(\.cta)?\.(sync|red)\b")


@dataclass
class Launch:
    """What the body of a `T.Kernel` can ask about it, or set."""

    blocks: tuple[ir.Var, ...]
    thread_ids: tuple[ir.Var, ...]
    block: Block
    grid: tuple[ir.Expr, ...]
    threads: tuple[int, ...]
    cluster: int
    loc: Loc
    roles: dict[range, Loc] = field(default_factory=dict)  # the threads of each, and where it first appears
    panel: int = 0
    panel_order: Literal["row", "column"] = "row"
    safe_values: dict[ir.Buffer, Rule] = field(default_factory=dict)
    layouts: dict[ir.Buffer, Rule] = field(default_factory=dict)  # of global tensors
    has_views: bool = False  # of on-chip buffers
    has_externs: bool = False
    checks: list[Callable[[ir.Body], None]] = field(default_factory=list)  # of the body as it was traced

    def kernels(self, name: str, sources: Sequence[ir.Source]) -> list[ir.Kernel]:
        body = self.block.freeze()
        for check in self.checks:
            check(body)
        body = remap(body, self.safe_values)
        body = remap(body, self.layouts)
        body = settle_thread_branches(body, self.thread_ids, self.threads)
        body = settle_meetings(body, self.thread_ids)
        body = settle_spreads(body, self.thread_ids, math.prod(self.threads))
        if self.has_externs:
            body = _settle_externs(body, sources)
        if self.has_views:
            body = merge_views(body)
        if self.has_externs:
            body = _mark_addressed(body)
        head = name, self.grid, self.blocks, self.threads, self.thread_ids
        # Panels would renumber the blocks, and those of a cluster would no longer be neighbours along x.
        order = self.panel if self.cluster == 1 else 0, self.panel_order, self.cluster
        return [ir.Kernel(*head, phase, *order, loc=self.loc) for phase in phases(body)]


def _settle_externs(body: ir.Body, sources: Sequence[ir.Source]) -> ir.Body:
    """Mark the calls that may hold a barrier. Drop unused results: programs give a dtype even where there is none."""
    used = visit.variables(*(expr for stmt in visit.walk(body) for expr in visit.operands(stmt)))
    has_barrier = any(_BARRIER.search(source.text) for source in sources)

    def settle(stmt: ir.Stmt) -> ir.Body | None:
        if not isinstance(stmt, ir.Extern):
            return None
        if stmt.pure:
            return None if stmt.result in used else ()
        waits = has_barrier or bool(_BARRIER.search(stmt.function))
        return (replace(stmt, result=stmt.result if stmt.result in used else None, waits=waits),)

    return visit.rewrite(body, settle)


def _mark_addressed(body: ir.Body) -> ir.Body:
    """Replace each on-chip buffer that the program's own C points into by one that is `addressed`."""
    arguments = (arg for stmt in visit.walk(body) if isinstance(stmt, ir.Extern) for arg in stmt.args)
    targets = {arg.buffer for arg in arguments if isinstance(arg, ir.Address) and arg.buffer.scope != "global"}
    marked = {buffer: replace(buffer, addressed=True) for buffer in targets}

    def allocate(stmt: ir.Stmt) -> ir.Body | None:
        return (replace(stmt, buffer=marked.get(stmt.buffer, stmt.buffer)),) if isinstance(stmt, ir.Allocate) else None

    return visit.rewrite(visit.redirect(body, lambda buffer, at: (marked.get(buffer, buffer), at)), allocate)
