"""What a traced program must ask of the GPU, and whether that rules it out before it is lowered.

The figures are lower bounds, as far as tile IR tells, so little is pruned that could win. Nothing is pruned that is
no worse than the fastest configuration so far: a kernel may be past a limit however it is tuned.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pytile import ir
from pytile.irtools import visit
from pytile.runtime.nvrtc import Binary
from pytile.target import MAX_REGISTERS, REGISTER_FILE, WARP, WARPGROUP, Target

_BESIDE_SUMS = 24  # registers of a thread, for its addresses and counters
_SCHEDULERS = 4  # of an SM. With fewer warps, some have nothing to issue
_IDLE = 4  # a grid is too small if it leaves all but one in this many SMs without a block
_FEW_SPILLED_BYTES = 256


class Footprint(NamedTuple):
    """Of the launch that is worst off in each respect."""

    shared_bytes: int
    sums: int  # a thread's registers for accumulators
    crowding: float  # those, as a share of what it can have
    warps: float  # that one SM can hold
    blocks: float  # of the largest grid; infinite if a call decides

    @staticmethod
    def of(program: ir.Program, target: Target) -> Footprint:
        kernels = [stmt for stmt in visit.walk(program.body) if isinstance(stmt, ir.Kernel)]
        shared, sums, crowding, warps, blocks = zip(*(_of_kernel(each, target) for each in kernels), _NOTHING)
        return Footprint(max(shared), max(sums), max(crowding), min(warps), max(blocks))

    def objection(self, best: Footprint, target: Target, sm_count: int) -> str:
        """Why it need not be tried, or ""."""
        if self.shared_bytes > max(target.shared_bytes, best.shared_bytes):
            return f"its tiles need {self.shared_bytes:,} bytes of shared memory, of {target.shared_bytes:,}"
        if self.crowding > max(1, best.crowding):
            return f"its accumulators need {self.sums} registers of each thread, and would spill"
        if self.warps < min(_SCHEDULERS, best.warps) and self.blocks > sm_count:
            return f"its occupancy is too low: an SM would hold {self.warps} warps"
        if self.blocks <= min(sm_count / _IDLE, best.blocks / 2):
            return f"its occupancy is too low: {self.blocks} blocks would leave most of the {sm_count} SMs idle"
        return ""


_NOTHING = Footprint(0, 0, 0, math.inf, 0)


def _of_kernel(kernel: ir.Kernel, target: Target) -> Footprint:
    stmts = visit.walk(kernel.body)
    loops = [stmt for stmt in stmts if isinstance(stmt, ir.For)]
    tiles = (each.buffer for each in visit.accesses(kernel.body) if each.buffer.scope == "shared")
    shared = max([0, *map(_bytes, tiles), *(_loaded_bytes(loop) * loop.stages for loop in loops if loop.stages)])
    words = max([0, *(_summed_words(stmt) for stmt in stmts if isinstance(stmt, (ir.For, ir.Gemm)))])
    threads = math.prod(kernel.threads)
    widest = 2 * threads if threads == WARPGROUP and target.has_wgmma else threads  # lowering may add a warpgroup
    sums, room = -(-words // widest), min(MAX_REGISTERS, REGISTER_FILE // widest) - _BESIDE_SUMS
    resident = max(target.blocks_with(shared), 1)
    blocks = ir.static(ir.product(kernel.grid)) or math.inf
    return Footprint(shared, sums, sums / room, resident * -(-threads // WARP), blocks)


def _bytes(tile: ir.Buffer) -> int:
    return tile.size * tile.dtype.bits // 8


def _loaded_bytes(loop: ir.For) -> int:
    """Of the tiles that a trip fills from tensors, of which a pipeline has one for each stage."""
    copies = (stmt for stmt in loop.body if isinstance(stmt, ir.Copy) and stmt.src.buffer.scope == "global")
    return sum(map(_bytes, {copy.dst.buffer for copy in copies if copy.dst.buffer.scope == "shared"}))


def _summed_words(stmt: ir.For | ir.Gemm) -> int:
    """Of the accumulators of one GEMM, or of those in one loop's own body."""
    gemms = (each for each in (stmt.body if isinstance(stmt, ir.For) else (stmt,)) if isinstance(each, ir.Gemm))
    return sum(_bytes(buffer) // 4 for buffer in {gemm.c.buffer for gemm in gemms})


def spilling(binary: Binary, best: Binary) -> str:
    """Why compiled code need not be run, or ""."""
    ours, theirs = (sum(each.spill_store_bytes for each in one.resources().values()) for one in (binary, best))
    return f"it spills {ours:,} bytes of registers" if ours > 2 * theirs + _FEW_SPILLED_BYTES else ""
