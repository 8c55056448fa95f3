"""Launch other than the threads that a kernel asks for, where its tiles suit those better and it cannot tell.

    Kernel(rows, threads=1000):               Kernel(rows, threads=128):
        copy(x[row, 0:1021], tile)     ->         copy(x[row, 0:1021], tile)

An SM holds only two such large blocks, whose few loads cannot keep DRAM busy. It holds many small ones.
In a block of any size, warps beyond one thread for each point of the largest tile would only take issue slots.
A grid too small to fill the GPU gets more threads for large tiles, since its time is that of one thread's work.
"""

from __future__ import annotations

import math
from dataclasses import replace

from pytile import ir
from pytile.core.options import Options
from pytile.core.thread_map import ThreadMap
from pytile.ir import Stmt
from pytile.irtools import visit
from pytile.irtools.arith import Facts
from pytile.lower.analysis.coalesce import floor_power_of_two
from pytile.lower.analysis.shapes import blocks_on_an_sm
from pytile.lower.prepare.second_warpgroup import why_two_warpgroups
from pytile.target import REGISTER_FILE, WARP, WARPGROUP, Target

_LARGE = 256  # threads. Smaller blocks keep a thread for each point
_PER_THREAD = 16  # elements of the largest tile
_MANY_BLOCKS = 7  # for each SM. With fewer, the GPU may have room for every thread
_SHARING_AN_SM = 1024  # threads, which leaves each 64 registers; half as many if they hold fragments


def choose_threads(
    kernel: ir.Kernel, facts: Facts, target: Target, options: Options
) -> tuple[ir.Kernel, list[ir.Remark]]:
    """The kernel with the threads that it is to run on, and the reasons if those are others."""
    remarks: list[ir.Remark] = []
    if _counts_threads(kernel):
        return kernel, remarks
    if (smaller := _clamped(kernel, facts, target, options)) is not kernel:
        text = f"runs on {smaller.threads[0]} of the {math.prod(kernel.threads)} threads: its tiles need no more"
        remarks.append(ir.Remark("fewer-threads", kernel.loc, text))
        kernel = smaller
    elif options.extra_threads and (larger := _raised(kernel, facts, target)) is not kernel:
        text = f"runs on {larger.threads[0]} threads: its tiles are large, and its grid leaves the GPU room"
        remarks.append(ir.Remark("more-threads", kernel.loc, text))
        kernel = larger
    may_grow = target.has_wgmma and options.wgmma and options.tensor_cores and options.extra_threads
    if may_grow and (reason := why_two_warpgroups(kernel, facts, target)):
        remarks.append(ir.Remark("more-threads", kernel.loc, f"runs on two warpgroups: {reason}"))
        kernel = replace(kernel, threads=(2 * WARPGROUP, 1, 1))
    return kernel, remarks


def _counts_threads(kernel: ir.Kernel) -> bool:
    """Whether a kernel has a layout or an occupancy that is meant for the threads that it names."""
    pinned = (
        s.buffer.layout if isinstance(s, ir.Allocate) else getattr(s, "layout", None) for s in visit.walk(kernel.body)
    )
    return bool(kernel.hints.min_blocks_per_sm) or any(isinstance(layout, ThreadMap) for layout in pinned)


def _clamped(kernel: ir.Kernel, facts: Facts, target: Target, options: Options) -> ir.Kernel:
    asked = math.prod(kernel.threads)
    if asked <= WARP or not options.vectorize or not _is_blind(kernel):
        return kernel
    stmts = list(visit.walk(kernel.body))
    points = max((math.prod(facts.bounds(extent)[1] for extent in _extents(stmt)) for stmt in stmts), default=1)
    threads = max(WARP, points + -points % WARP) if options.small_tiles else asked  # more could only repeat the work
    is_many = asked > _LARGE and blocks_on_an_sm(kernel, facts, target.sm_count) > _MANY_BLOCKS
    if is_many and not visit.contains(kernel.body, ir.For):
        tiles = [stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "shared"]
        shared = sum(tile.size * tile.dtype.bytes for tile in tiles)
        # The smaller blocks must still fill an SM with threads.
        needed = max(WARPGROUP, points // _PER_THREAD, shared * target.sm_threads // target.shared_bytes)
        threads = min(threads, 1 << (needed - 1).bit_length())
    elif 2 * threads > asked:
        return kernel
    return replace(kernel, threads=(threads, 1, 1)) if threads < asked else kernel


def _raised(kernel: ir.Kernel, facts: Facts, target: Target) -> ir.Kernel:
    asked, blocks = math.prod(kernel.threads), blocks_on_an_sm(kernel, facts, target.sm_count)
    if 2 * asked * blocks > _SHARING_AN_SM or asked % WARP or kernel.cooperative or not _is_blind(kernel):
        return kernel
    stmts = visit.walk(kernel.body)
    sizes = [ir.static(ir.product(_extents(stmt))) or 0 for stmt in stmts]
    fragments = [stmt.buffer for stmt in stmts if isinstance(stmt, ir.Allocate) and stmt.buffer.scope == "fragment"]
    if any(each.size * each.dtype.bytes >= 4 * REGISTER_FILE for each in fragments):  # no threads could hold it
        return kernel
    has_fragments = bool(fragments)
    room = _SHARING_AN_SM // (1 + has_fragments) // blocks
    factor = min(room, max(sizes, default=0) // (_PER_THREAD << has_fragments)) // asked
    return replace(kernel, threads=(asked * floor_power_of_two(factor), 1, 1)) if factor > 1 else kernel


def _is_blind(kernel: ir.Kernel) -> bool:
    if kernel.cluster > 1 or not all(map(_suits_any_threads, kernel.body)):
        return False
    return visit.variables(*visit.expressions(kernel.body)).isdisjoint(kernel.thread_ids)


def _extents(stmt: Stmt) -> tuple[ir.Expr, ...]:
    if isinstance(stmt, (ir.Copy, ir.Reduce, ir.Scan)):
        return stmt.src.shape
    return stmt.extents if isinstance(stmt, ir.Parallel) else stmt.dst.shape if isinstance(stmt, ir.Fill) else ()


def _suits_any_threads(stmt: Stmt) -> bool:
    """Whether a statement means the same to any number of threads."""
    if isinstance(stmt, (ir.If, ir.For)):
        return all(_suits_any_threads(inner) for body in visit.bodies(stmt) for inner in body)
    if isinstance(stmt, ir.Parallel):
        kinds = ir.Allocate, ir.Let, ir.If, ir.For, ir.Store, ir.Atomic
        return all(isinstance(inner, kinds) for inner in visit.walk(stmt.body))
    if isinstance(stmt, ir.Allocate):
        return stmt.buffer.scope != "local"
    return isinstance(stmt, (ir.Let, ir.Store, ir.Copy, ir.Fill, ir.Reduce, ir.Scan, ir.BlockScan, ir.Sort))
