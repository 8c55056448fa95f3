"""Turn each scan into calls of scan.cuh, whose sub-warps walk the lines of a region in memory.

    Scan(add, tile, tile, axis=1)   ->   segment_totals(..., read)            (if lines are cut)
                                         scan_segments(..., read, write)

`read` and `write` move one chunk between the region and registers. A fragment that `register_scan` cannot
take has been replaced by a copy in shared memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.operators import IDENTITIES
from pytile.ir import Access, Body, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import ceildiv
from pytile.lower import build
from pytile.lower.analysis.coalesce import floor_power_of_two, widest
from pytile.lower.context import Context
from pytile.lower.layouts.register_scan import scan_in_registers
from pytile.lower.passes import lowering_pass
from pytile.target import BANK_ROW_BYTES, WARP

_UNKNOWN_EXTENT = 4096  # what the plan assumes of a run-time extent with a larger bound


class ScanConfig(NamedTuple):
    lanes: int
    width: int
    segments: int


@lowering_pass(requires="own_elements", provides="scans", on=ir.Scan, per_role=True)
def expand_scans(body: Body, ctx: Context) -> Body:
    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if not isinstance(stmt, ir.Scan):
            return None
        return scan_in_registers(stmt, ctx) if stmt.src.buffer.scope == "fragment" else _expand(stmt, ctx)

    return visit.rewrite(body, expand)


def _plan(scan: ir.Scan, ctx: Context) -> ScanConfig:
    """The cheapest of all sub-warp sizes and segment counts, by a rough count of shared-memory cycles."""
    bounds = [ctx.facts.bounds(extent) for extent in scan.src.shape]
    extents = [max(1, high if low == high else min(high, _UNKNOWN_EXTENT)) for low, high in bounds]
    length = extents[scan.axis]
    lines = math.prod(extents) // length
    point = [Var("i", extent.dtype) for extent in scan.src.shape]
    ctx.facts.declare_below(point, scan.src.shape)
    run = max(widest(Access(r.buffer, r.at(point), True, False), point[scan.axis], ctx) for r in (scan.src, scan.dst))
    width = min(max(run, 1), floor_power_of_two(length))
    chunks = -(-length // width)
    row = BANK_ROW_BYTES // max(4, width * scan.src.buffer.dtype.bytes)  # the lanes that one bank row serves

    def cost(plan: ScanConfig) -> float:
        # Along rows a sub-warp must span a bank row to avoid conflicts; down columns, neighbouring ones must.
        spread = plan.lanes if run else min(lines, WARP // plan.lanes)
        conflicts = max(1, min(row, chunks if run else lines) / spread)
        access = conflicts * WARP / row
        shuffles = plan.lanes.bit_length() + 1 if plan.lanes > 1 else 0
        rounds = -(-lines * plan.segments // (ctx.threads // plan.lanes))
        steps = -(-chunks // (plan.segments * plan.lanes))
        cut = steps * access + 8 + 2 * shuffles + plan.segments / plan.lanes if plan.segments > 1 else 0
        return rounds * (steps * (2 * access + shuffles + 1) + cut + 1)

    plans = []
    for lanes in (1, 2, 4, 8, 16, 32):
        sub_warps = ctx.threads // lanes
        counts = {1, sub_warps // lines, sub_warps // math.gcd(sub_warps, lines), *(1 << n for n in range(6))}
        plans += [ScanConfig(lanes, width, n) for n in sorted(counts) if n == 1 or 0 < n * lines <= 4 * sub_warps]
    exact_lines = all(low == high for axis, (low, high) in enumerate(bounds) if axis != scan.axis)
    return min((plan for plan in plans if exact_lines or plan.segments == 1), key=cost)


def _expand(scan: ir.Scan, ctx: Context) -> Iterable[Stmt]:
    plan, loc, facts = _plan(scan, ctx), scan.loc, ctx.facts
    dtype = dtypes.accumulator(scan.src.buffer.dtype, scan.dst.buffer.dtype)
    identity = ir.const(IDENTITIES[scan.op](dtype), dtype)
    index = ctx.index_dtype if scan.src.buffer.scope == "global" else dtypes.int32
    others = [facts.simplify(ir.cast(ir.index_op("max", extent, 0), index)) for extent in scan.src.shape]
    length = others.pop(scan.axis)
    lines = facts.simplify(ir.cast(ir.product(others), index))
    chunks = facts.simplify(ceildiv(length, plan.width))
    values = ir.on_chip("values", dtype, [plan.width], "local")
    totals = ir.on_chip("totals", dtype, [plan.segments * (ir.static(lines) or 1)], "shared")

    def callback(region: Region, move: Callable[[tuple[Expr, ...], Expr, Expr], Body]) -> ir.Callback:
        line, chunk = Var("line", index), Var("chunk", index)
        facts.declare_below((line, chunk), (lines, chunks))
        point: list[Expr] = []
        rest: Expr = line
        for extent in reversed(others[1:]):
            point.insert(0, rest % extent)
            rest = rest // extent
        point = [rest, *point][: len(others)]

        def element(v: Expr) -> Body:
            along = (chunks - 1 - chunk if scan.reverse else chunk) * plan.width + v
            indices = region.at([*point[: scan.axis], along, *point[scan.axis :]])
            return move(indices, plan.width - 1 - v if scan.reverse else v, facts.simplify(ir.less(along, length)))

        return ir.Callback((line, chunk), (lines, chunks), build.repeat(ctx, "v", plan.width, element, "vector"))

    def read(indices: tuple[Expr, ...], slot: Expr, exists: Expr) -> Body:
        value = ir.cast(ir.Load(scan.src.buffer, indices), dtype)
        return (ir.Store(values, (slot,), ir.op("select", exists, value, identity)),)

    def write(indices: tuple[Expr, ...], slot: Expr, exists: Expr) -> Body:
        value = ir.cast(ir.Load(values, (slot,)), scan.dst.buffer.dtype)
        return build.when(exists, [ir.Store(scan.dst.buffer, indices, value)])

    def phase(name: str, totals_at: ir.Address, *callbacks: Stmt) -> ir.ThreadCode:
        args = (
            lines,
            chunks,
            identity,
            ir.Combiner(scan.op, dtype),
            ir.Address(values, (ir.ZERO,), "update"),
            totals_at,
        )
        call = ir.Call(name, args, template=(ctx.threads, *plan, dtype, index), callbacks=callbacks)
        return ir.ThreadCode((call,), loc=loc)

    ctx.remark(
        "scan",
        loc,
        f"scans with sub-warps of {plan.lanes} lanes, {plan.width} elements a lane, {plan.segments} segments a line",
    )
    yield ir.Allocate(values, loc=loc)
    if plan.segments > 1:
        yield ir.Allocate(totals, loc=loc)
        yield phase("segment_totals", ir.Address(totals, (ir.ZERO,), "write"), callback(scan.src, read))
    unused_or_totals = ir.Address(totals if plan.segments > 1 else values, (ir.ZERO,))
    yield phase("scan_segments", unused_or_totals, callback(scan.src, read), callback(scan.dst, write))
