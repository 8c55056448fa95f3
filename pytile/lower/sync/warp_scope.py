"""What a program's own `T.sync_warp()` orders: accesses on its two sides, by lanes of one warp.

s[tid // 32, tid % 32] = x[tid]
sync_warp()                              (no barrier: only the warp that wrote a row reads it)
y[tid] = s[tid // 32, 31 - tid % 32]
"""

from __future__ import annotations

from functools import cached_property

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.ir import Stmt, Var
from pytile.irtools import visit
from pytile.lower.sync.hazards import Hazards, Owner, Touch
from pytile.target import WARP

ALL_LANES = ir.const(-1, dtypes.uint32)


def syncs_warp(stmt: Stmt) -> bool:
    return Trait.WARP_BARRIER in stmt.traits and visit.operands(stmt) == [ALL_LANES]


class WarpScope:
    def __init__(self, hazards: Hazards, threads: Owner) -> None:
        self.hazards, self.ctx, self.threads = hazards, hazards.ctx, threads

    @cached_property
    def _digits(self) -> tuple[Var, Var]:
        return self.ctx.facts.counter("warp", -(-self.ctx.threads // WARP)), self.ctx.facts.counter("lane", WARP)

    def meet_only_in_a_warp(self, first: Touch, second: Touch) -> bool:
        if first.buffer is not second.buffer or first.buffer in self.ctx.async_tiles:  # whose fences need barriers
            return False
        if not all(touch.owner and (touch.owner == self.threads or not touch.owner.vars) for touch in (first, second)):
            return False
        return self.ctx.threads <= WARP or not self.hazards.conflict(self._of_warp(first), self._of_warp(second))

    def _of_warp(self, touch: Touch) -> Touch:
        warp, lane = self._digits
        spelled = (visit.substitute(index, {self.ctx.thread: warp * WARP + lane}) for index in touch.indices or ())
        indices = None if touch.indices is None else tuple(map(self.ctx.facts.simplify, spelled))
        return touch._replace(indices=indices, owner=Owner("warp", (warp,)))
