"""Launch two warpgroups where a kernel of GEMMs asks for one, if it cannot tell and one would be too few.

    Kernel(8, 8, threads=128):               Kernel(8, 8, threads=256):
        gemm(a, b, sums[128, 128])    ->         gemm(a, b, sums[128, 128])

Each takes half of the rows. That halves a thread's registers, and gives an SM with only one block something to do
while a warpgroup waits.
"""

from __future__ import annotations

from pytile import ir
from pytile.irtools import visit
from pytile.irtools.arith import Facts
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.instructions import wgmma
from pytile.target import WARPGROUP, Target

_MOST_SUMS = 176  # registers of a thread, beyond which the operands, addresses and row statistics spill
_FOR_THE_BLOCK = ir.Allocate, ir.Let, ir.Store, ir.If, ir.For, ir.Loop, ir.Break, ir.Continue, ir.Barrier
_ON_TILES = ir.Parallel, ir.Copy, ir.Fill, ir.Reduce, ir.Scan, ir.BlockScan, ir.Gemm


def why_two_warpgroups(kernel: ir.Kernel, facts: Facts, target: Target) -> str | None:
    if kernel.threads != (WARPGROUP, 1, 1) or kernel.cluster > 1 or kernel.cooperative:
        return None
    gemms = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, ir.Gemm)]
    if not gemms or not all(map(_splits_by_rows, gemms)) or not _is_blind_to_threads(kernel):
        return None
    if _sums(kernel, gemms) > _MOST_SUMS * WARPGROUP:
        return "its accumulators do not fit the registers of one"
    return "its grid leaves an SM only one block" if blocks_on_an_sm(kernel, facts, target.sm_count) == 1 else None


def _splits_by_rows(gemm: ir.Gemm) -> bool:
    is_narrow = gemm.a.buffer.dtype.bytes <= 2 or gemm.tf32
    is_plain = gemm.b.buffer.scope == "shared" and not gemm.asynchronous
    return is_narrow and is_plain and wgmma.extents(gemm)[0] % (2 * wgmma.ROWS) == 0


def _sums(kernel: ir.Kernel, gemms: list[ir.Gemm]) -> int:
    """The most words of accumulators, and of fragments like them, that one loop over GEMMs uses."""
    shapes = {gemm.c.buffer.shape for gemm in gemms}
    loops = (s for s in visit.walk(kernel.body) if isinstance(s, (ir.For, ir.Loop)) and visit.contains(s.body, ir.Gemm))
    used = ({access.buffer for access in visit.accesses([stmt])} for stmt in (*loops, *gemms))
    return max(
        sum(each.size for each in some if each.scope == "fragment" and each.dtype.bytes == 4 and each.shape in shapes)
        for some in used
    )


def _is_blind_to_threads(kernel: ir.Kernel) -> bool:
    """Whether no thread uses its number, keeps anything of its own, or does what counts once for each."""
    loops = [stmt for stmt in visit.walk(kernel.body) if isinstance(stmt, ir.Parallel)]
    inside = {stmt for loop in loops for stmt in visit.walk(loop.body)}
    own = {stmt.buffer for stmt in inside if isinstance(stmt, ir.Allocate)}
    numbers = set(kernel.thread_ids)
    for stmt in visit.walk(kernel.body):
        if not numbers.isdisjoint(visit.variables(*visit.operands(stmt))):
            if not isinstance(stmt, ir.Let):
                return False
            numbers.add(stmt.var)
        if not isinstance(stmt, (*_FOR_THE_BLOCK, ir.Atomic) if stmt in inside else (*_FOR_THE_BLOCK, *_ON_TILES)):
            return False
    if any(buffer.scope == "local" and buffer not in own for buffer in visit.written(loops)):
        return False
    return not (kernel.hints.producer_registers or kernel.hints.consumer_registers)
