"""Barriers of one warp. They order the accesses on their two sides, by its lanes.

s[tid // 32, tid % 32] = x[tid]
sync_warp()                              (no barrier: only the warp that wrote a row reads it)
y[tid] = s[tid // 32, 31 - tid % 32]
"""

from __future__ import annotations

from pytile import ir
from pytile.core import dtypes
from pytile.core.primitives import Trait
from pytile.ir import Stmt
from pytile.irtools import visit

ALL_LANES = ir.const(-1, dtypes.uint32)


def syncs_warp(stmt: Stmt) -> bool:
    return Trait.WARP_BARRIER in stmt.traits and visit.operands(stmt) == [ALL_LANES]


def is_warp_loop(stmt: Stmt) -> bool:
    """Whether `lockstep` has begun a loop's trips with the warp's barrier: no two warps meet in it."""
    head = stmt.body[0] if isinstance(stmt, ir.For) and stmt.body else stmt
    is_marked = head is not stmt and Trait.WARP_BARRIER in head.traits and not visit.operands(head)
    return is_marked and not visit.jumps_out(visit.bodies(stmt)[0])
