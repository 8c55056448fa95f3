"""Read a sparse GEMM's metadata: as the word that mma.sp and wgmma.sp want of each lane, or one element at a time."""

from __future__ import annotations

import functools

from pytile import ir
from pytile.core import dtypes
from pytile.core.mma import NIBBLE, Mma, kept_column, kept_of_group
from pytile.ir import Body, Buffer, Expr, Region, Var

_SECOND_PLACES = 0x44444444  # the low bit of each nibble's second place


def instruction(gemm: ir.Gemm) -> Mma:
    """The deepest mma.sp for a GEMM's types, which stores 32 bytes of each row. wgmma.sp takes the same metadata."""
    a, b, c = (region.buffer.dtype for region in (gemm.a, gemm.b, gemm.c))
    return Mma(a, b, c, 16, 2 * 256 // a.bits, sparse=True)


def _nibbles(metadata: Region, row: Expr, first: Expr, count: int) -> Expr:
    """`count` nibbles of a row, which lie in one element, as a uint32."""
    dtype = metadata.buffer.dtype
    each, wide = dtype.bits // NIBBLE, dtypes.uint64 if dtype.bits > 32 else dtypes.uint32
    element = ir.cast(ir.Load(metadata.buffer, metadata.at((row, first // each))), wide)
    if count < each:
        element = ir.op("shr", element, ir.cast(first % each * NIBBLE, wide))
    return ir.op("bitand", ir.cast(element, dtypes.uint32), _word((1 << count * NIBBLE) - 1))


def _word(value: int) -> Expr:
    return ir.const(value, dtypes.uint32)


def _filled(nibbles: Expr) -> Expr:
    """With 0b0100 for 0, which the hardware forbids, and which is what a copy reads past a tensor's edge."""
    has_second = ir.op("bitor", nibbles, ir.op("shr", nibbles, _word(1)))
    return ir.op("bitor", nibbles, ir.op("bitand", ir.op("bitxor", has_second, _word(-1)), _word(_SECOND_PLACES)))


def load_word(gemm: ir.Gemm, to: Buffer, at: Expr, top: Expr, step: Expr, lane: Expr, is_tail: bool = False) -> Body:
    """Put in `to[at]` a lane's metadata for the 16 rows from `top` on, in one step along K."""
    assert gemm.metadata
    form, (rows, stored) = instruction(gemm), (ir.static(extent) or 0 for extent in gemm.a.shape)
    run = 1 if is_tail else min(8 if form.a.bits == 8 else 4, gemm.metadata.buffer.dtype.bits // NIBBLE)
    pieces = []
    for slot in range(0, 32 // NIBBLE, run):
        row, group = form.metadata_position(lane, slot)
        group = step * form.nibbles + group
        piece = _nibbles(gemm.metadata, ir.index_op("min", top + row, rows - 1), group, run)
        if is_tail:
            piece = ir.op("select", ir.less(group, stored // kept_of_group(form.a.bits)), piece, _word(0))
        pieces.append(ir.op("shl", piece, _word(slot * NIBBLE)) if slot else piece)
    word = Var("metadata", dtypes.uint32)
    return ir.Let(word, functools.reduce(lambda a, b: ir.op("bitor", a, b), pieces)), ir.Store(to, (at,), _filled(word))


def dense_column(gemm: ir.Gemm, row: Expr, stored: Expr) -> Expr:
    """The row of b that meets an element of a."""
    if not gemm.metadata:
        return stored
    bits = gemm.a.buffer.dtype.bits
    nibble = _filled(_nibbles(gemm.metadata, row, stored // kept_of_group(bits), 1))
    return kept_column(ir.cast(ir.op("bitand", nibble, _word(15)), dtypes.int32), stored, bits)


def part(gemm: ir.Gemm, first: int, depth: int) -> Region | None:
    """The metadata of `depth` stored columns from `first` on, which is where one of its elements begins."""
    if not gemm.metadata:
        return None
    each = gemm.metadata.buffer.dtype.bits // NIBBLE * kept_of_group(gemm.a.buffer.dtype.bits)
    rows, columns = gemm.metadata.spans
    origin = gemm.metadata.at((ir.ZERO, ir.const(first // each)))
    return Region(gemm.metadata.buffer, origin, (rows, columns._replace(extent=ir.const(-(-depth // each)))))
