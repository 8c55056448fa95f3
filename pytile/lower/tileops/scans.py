"""Make every scan a `BlockScan` of fragments that nothing else uses, so that they can all have one layout.

    Scan(add, x[0:n], y[0:n], 0)   ->   for piece in range(ceildiv(n, 3456)):
                                            Copy(x[piece * 3456 : ...], x_scanned)
                                            BlockScan(add, [x_scanned], 0, carries=[x_carry], continues=piece > 0)
                                            Copy(x_scanned, y[piece * 3456 : ...])

A region of memory goes through the registers in pieces, so it may have any size. Copies between fragments of equal
layouts cost nothing, and `repair` deals with the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ir import Body, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.arith import ceildiv
from pytile.lower.analysis.shapes import MAX_BOUND, extent_bounds, may_overlap
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.tileops.tiles import temporary
from pytile.target import REGISTER_FILE, VECTOR_BYTES, WARP

_LEAST_VECTORS, _MOST_VECTORS = 5, 11  # of a piece, for each thread
_OTHER_REGISTERS = 20  # that a thread needs beside them


@lowering_pass(requires="speculation", provides="separate_scans", on=(ir.Scan, ir.BlockScan), per_role=True)
def separate_scans(body: Body, ctx: Context) -> Body:
    def separate(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.BlockScan):
            return _on_copies(stmt)
        return _through_registers(stmt, ctx) if isinstance(stmt, ir.Scan) else None

    return visit.rewrite(body, separate)


def _on_copies(scan: ir.BlockScan) -> Iterator[Stmt]:
    def twin(region: Region) -> Region:
        return replace(region, buffer=_fragment(region, "scanned", region.buffer.dtype, region.buffer.extents))

    own = replace(scan, tiles=tuple(map(twin, scan.tiles)), carries=tuple(map(twin, scan.carries)))
    tiles, carries = list(zip(scan.tiles, own.tiles)), list(zip(scan.carries, own.carries))
    yield from (ir.Allocate(new.buffer, zeroed=True, loc=scan.loc) for _, new in tiles + carries)
    yield from (ir.Copy(old, new, loc=scan.loc) for old, new in tiles + carries * (scan.continues != ir.FALSE))
    yield own
    results = tiles * (scan.leaves != "nothing") + carries * scan.totals
    yield from (ir.Copy(new, old, loc=scan.loc) for old, new in results)


def _fragment(like: Region, suffix: str, dtype: DType, extents: Sequence[int]) -> ir.Buffer:
    return ir.on_chip(f"{like.buffer.name}_{suffix}", dtype, extents, "fragment")


def _through_registers(scan: ir.Scan, ctx: Context) -> Body:
    src, dst, axis, loc, facts = scan.src, scan.dst, scan.axis, scan.loc, ctx.facts
    dtype, bounds = dtypes.accumulator(src.buffer.dtype, dst.buffer.dtype), extent_bounds(ctx, src, dst)
    if src.buffer.in_memory and dst.buffer.in_memory and not may_overlap(src, dst, ctx):
        sizes = _piece([bound or MAX_BOUND for bound in bounds], src, dtype, ctx)
    else:
        sizes = list(temporary(ctx, "fragment", dtype, loc, src, dst).buffer.extents)
    counts = {at: facts.simplify(ceildiv(src.shape[at], size)) for at, size in enumerate(sizes) if size != bounds[at]}
    numbers = {at: Var("piece", count.dtype) for at, count in counts.items()}
    facts.declare_below(list(numbers.values()), list(counts.values()))
    starts: list[Expr] = [numbers[at] * size if at in numbers else ir.ZERO for at, size in enumerate(sizes)]
    if scan.reverse and axis in numbers:
        starts[axis] = (counts[axis] - 1 - numbers[axis]) * sizes[axis]
    extents = [facts.simplify(ir.index_op("min", n - start, size)) for n, start, size in zip(src.shape, starts, sizes)]

    whole = Region.whole(_fragment(src, "scanned", dtype, sizes))
    carry = _fragment(src, "carry", dtype, sizes[:axis] + sizes[axis + 1 :])
    last = max(range(len(sizes)), key=lambda at: src.spans[at].axis)

    def box(region: Region, length: Expr) -> Region:
        """The piece of an operand, with that `length` along memory."""
        spans = (span._replace(extent=length if at == last else extents[at]) for at, span in enumerate(region.spans))
        return Region(region.buffer, region.origin if region is whole else region.at(starts), tuple(spans))

    def move(source: Region, target: Region) -> Stmt:
        """Whole pieces get a copy of their own, which needs no guards within its vectors."""
        if isinstance(extents[last], ir.Const) or last not in numbers:
            return ir.Copy(box(source, extents[last]), box(target, extents[last]), loc=loc)
        length, size = src.shape[last], ir.const(sizes[last])
        rest = length % size if isinstance(length, ir.Const) else extents[last]
        full, short = (ir.Copy(box(source, n), box(target, n), loc=loc) for n in (size, rest))
        return ir.If(facts.simplify(ir.index_op("le", starts[last], length - size)), (full,), (short,), loc=loc)

    held = box(whole, extents[last])
    # What follows the end of a line reaches no result.
    core = ir.BlockScan(ir.Combine.of(scan.op, dtype), (held if scan.reverse else whole,), axis, scan.reverse, loc=loc)
    if axis in numbers:
        core = replace(core, carries=(Region.whole(carry),), continues=ir.less(0, numbers[axis]), totals=True)
    body: Body = ir.Allocate(whole.buffer, zeroed=True, loc=loc), move(src, whole), core, move(whole, dst)
    for at in sorted(numbers, key=lambda at: (at != axis, -at)):
        zero, one = (ir.const(n, counts[at].dtype) for n in (0, 1))
        body = (ir.For(numbers[at], zero, counts[at], one, body, "rolled", loc=loc),)
    return (ir.Allocate(carry, zeroed=True, loc=loc), *body) if axis in numbers else body


def _vectors(ctx: Context) -> int:
    """As many as cost the SM no block. An odd number starts neighbouring threads in different banks."""
    tiles = (stmt.buffer for stmt in visit.walk(ctx.whole) if isinstance(stmt, ir.Allocate))
    shared = sum(tile.size * tile.dtype.bytes for tile in tiles if tile.scope == "shared")
    blocks = min(ctx.target.sm_threads // ctx.threads, ctx.target.blocks_with(shared))
    spare = REGISTER_FILE // (max(blocks, 1) * ctx.threads) // 8 * 8 - _OTHER_REGISTERS
    return min(max(_LEAST_VECTORS, (spare // 4 - 1) | 1), _MOST_VECTORS)


def _piece(bounds: list[int], src: Region, dtype: DType, ctx: Context) -> list[int]:
    """The shape of a piece. A warp's share lies along memory, then come the other axes, and then that one again."""
    vectors, vector = _vectors(ctx), VECTOR_BYTES // max(dtype.bytes, 4)
    along, *others = sorted(range(len(bounds)), key=lambda at: -src.spans[at].axis)
    length, sizes = bounds[along], [1] * len(bounds)
    room = ctx.threads * vectors * vector // min(length, WARP * vectors * vector)
    for at in others:
        sizes[at] = -(-bounds[at] // -(-bounds[at] // room))
        room //= sizes[at]
    turn = max(1, ctx.threads // WARP // math.prod(sizes)) * WARP * vector  # a vector for each thread of a row
    pieces = -(-length // (turn * vectors))
    sizes[along] = length if pieces == 1 else (-(-length // (pieces * turn)) | 1) * turn
    return sizes
