"""Keep 4-bit elements in memory as bytes, so that no later pass meets an element that has no address.

    Copy(x, s)    ->   Copy(x.bytes, s.bytes)
    y[j] = s[j]   ->   y.bytes[j // 2] = with_nibble(y.bytes[j // 2], j % 2, nibble(s.bytes[j // 2], j % 2))

Such a store reads and writes its whole byte, which is all that barriers and lifetimes need to know. `threads/nibbles`
joins the two halves of a byte if one thread has both, and makes the store atomic if not. In registers an element keeps
a byte to itself, unless something points at it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import fields, replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import bits, visit
from pytile.lower import build
from pytile.lower.analysis.address import dense_offset
from pytile.lower.analysis.shapes import may_overlap
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.tileops.tiles import temporary


@lowering_pass(requires="speculation", provides="packed_bytes")
def pack_nibbles(body: Body, ctx: Context) -> Body:
    narrow = {access.buffer for access in visit.accesses(body) if access.buffer.dtype.bits < 8}
    if not narrow:
        return body
    pointed = {node.buffer for node in visit.elements(*visit.expressions(body)) if isinstance(node, ir.Address)}
    packed = [each for each in narrow if each.dtype.is_packed and (each.in_memory or each in pointed)]
    return visit.rewrite(body, _Packer({buffer: bits.in_bytes(buffer) for buffer in packed}, ctx).statement)


class _Packer:
    def __init__(self, twins: dict[Buffer, Buffer], ctx: Context) -> None:
        self.twins, self.ctx = twins, ctx

    def statement(self, stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, ir.Allocate):
            return (replace(stmt, buffer=self.twins.get(stmt.buffer, stmt.buffer)),)
        if isinstance(stmt, ir.WarpRole):
            swapped = (each if each.scope == "global" else self.twins.get(each, each) for each in stmt.foreign)
            stmt = replace(stmt, foreign=frozenset(swapped))
        regions = {each.name: held for each in fields(stmt) if isinstance(held := getattr(stmt, each.name), Region)}
        if isinstance(stmt, ir.Gemm) and min(stmt.a.buffer.dtype.bits, stmt.b.buffer.dtype.bits) < 8:
            return self.on_bytes(stmt) or visit.rewrite(self.widened(stmt), self.statement)
        if any(region.buffer in self.twins for region in regions.values()):
            whole = self.by_bytes(stmt, regions)
            return (whole,) if whole else visit.rewrite(self.by_elements(stmt, regions), self.statement)
        stmt = visit.map_operands(stmt, lambda expr: visit.map_elements(expr, self.element))
        if isinstance(stmt, ir.Store) and stmt.buffer in self.twins:
            byte, which = self.place(stmt.buffer, stmt.indices)
            merged = ir.op("with_nibble", byte, ir.cast(which, dtypes.uint8), bits.unsigned(stmt.value, dtypes.uint8))
            return (ir.Store(byte.buffer, byte.indices, merged, loc=stmt.loc),)
        return (visit.map_bodies(stmt, visit.rewrite, self.statement),)

    def place(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[ir.Load, Expr]:
        """An element's byte, and which half of it."""
        *rows, last = indices if bits.has_even_rows(buffer) else (dense_offset(buffer, indices, self.ctx),)
        simplify = self.ctx.facts.simplify
        return ir.Load(self.twins[buffer], (*rows, simplify(last // 2))), simplify(last % 2)

    def element(self, node: ir.Load | ir.Address) -> Expr:
        if node.buffer not in self.twins:
            return node
        byte, which = self.place(node.buffer, node.indices)
        if isinstance(node, ir.Load):
            return bits.piece(byte, which, node.dtype)
        if ir.static(which):
            raise CompileError(
                f"an odd element of `{node.buffer.name}` is the upper half of a byte, and has no address"
            )
        return ir.Address(byte.buffer, byte.indices, node.mode)

    # ------------------------------------------------------------------ tile operations

    def by_bytes(self, stmt: Stmt, regions: dict[str, Region]) -> Stmt | None:
        """A fill, or any transfer that converts nothing, on whole bytes: so it can be wide, or asynchronous."""
        halves = {name: self.halved(region) for name, region in regions.items()}
        kinds = {half and (regions[name].buffer.dtype, half[1]) for name, half in halves.items()}
        if None in kinds or len(kinds) > 1 or isinstance(stmt, (ir.Reduce, ir.Scan, ir.Gemm)):
            return None
        changes: dict[str, object] = {name: half[0] for name, half in halves.items() if half}
        if isinstance(stmt, ir.Fill):
            changes["value"] = bits.joined([stmt.value] * 2, dtypes.uint8)
        return replace(stmt, **changes)  # type: ignore[arg-type]

    def halved(self, region: Region) -> tuple[Region, int] | None:
        """The bytes of a region that splits none, and which of its spans runs along them."""
        buffer, simplify = region.buffer, self.ctx.facts.simplify
        along = [at for at, span in enumerate(region.spans) if (span.axis, span.step) == (len(buffer.shape) - 1, 1)]
        if buffer not in self.twins or not bits.has_even_rows(buffer) or not along:
            return None
        spans, start = list(region.spans), region.origin[-1]
        extent = spans[along[0]].extent
        rows = [each.shape[-1] for each in self.twins if bits.has_even_rows(each)]
        if any(ir.static(simplify(size % 2)) != 0 and size not in rows for size in (start, extent)):
            return None
        spans[along[0]] = spans[along[0]]._replace(extent=simplify(extent // 2))
        return Region(self.twins[buffer], (*region.origin[:-1], simplify(start // 2)), tuple(spans)), along[0]

    def by_elements(self, stmt: Stmt, regions: dict[str, Region]) -> Iterator[Stmt]:
        """A tile operation, with its packed regions touched by parallel loops alone."""
        ctx, loc = self.ctx, stmt.loc
        if isinstance(stmt, ir.Fill):
            dst, value = stmt.dst, stmt.value
            yield build.parallel(ctx, dst.shape, lambda at: [ir.Store(dst.buffer, dst.at(at), value, loc=loc)], loc)
        elif isinstance(stmt, ir.Copy) and not may_overlap(stmt.src, stmt.dst, ctx):
            yield replace(build.copy(ctx, stmt.src, stmt.dst, loc), width=stmt.width)
        elif isinstance(stmt, (ir.Copy, ir.Reduce, ir.Scan)):
            name = "src" if stmt.src.buffer in self.twins else "dst"
            spare = temporary(ctx, "fragment", regions[name].buffer.dtype, loc, regions[name])
            yield ir.Allocate(spare.buffer, loc=loc)
            if name == "src" or (isinstance(stmt, ir.Reduce) and not stmt.clear):
                yield ir.Copy(regions[name], spare, loc=loc)
            yield replace(stmt, **{name: spare})  # type: ignore[arg-type]
            if name == "dst":
                yield ir.Copy(spare, stmt.dst, loc=loc)
        else:
            buffer = next(region.buffer for region in regions.values() if region.buffer in self.twins)
            raise CompileError(
                f"this operation moves whole bytes, and `{buffer.name}` has two {buffer.dtype} elements in each; "
                "give it rows of even length that start at even indices, or use T.copy",
                loc,
            )

    def on_bytes(self, gemm: ir.Gemm) -> Body:
        """A GEMM of 4-bit integers as they lie, where the tensor cores take those and K runs along the bytes."""
        a, b, kinds = self.halved(gemm.a), self.halved(gemm.b), (gemm.a.buffer.dtype, gemm.b.buffer.dtype)
        is_native = self.ctx.target.capability < 90 and self.ctx.options.tensor_cores and kinds[0].is_integer
        if not (is_native and a and b and (a[1], b[1]) == (1, 0)) or gemm.metadata:
            return ()
        return (replace(gemm, a=a[0], b=b[0], packed=kinds),)

    def widened(self, gemm: ir.Gemm) -> Iterator[Stmt]:
        """A GEMM whose operands of under 8 bits are first converted, exactly, to what the tensor cores take."""
        ctx, loc, changes = self.ctx, gemm.loc, {}
        for name, region, other in ("a", gemm.a, gemm.b), ("b", gemm.b, gemm.a):
            buffer = region.buffer
            if buffer.dtype.bits >= 8:
                continue
            if gemm.asynchronous:
                raise CompileError(
                    f"wgmma takes no {buffer.dtype}; use T.gemm, or copy `{buffer.name}` to a wider tile", loc
                )
            dtype = self.operand_dtype(buffer.dtype, other.buffer.dtype)
            if name == "a" and gemm.metadata and dtype.bits > 16:  # which would be kept one of two, not two of four
                dtype = dtypes.float16
            stored = replace(region, spans=tuple(sorted(region.spans, key=lambda span: span.axis)))
            spare = temporary(ctx, buffer.scope, dtype, loc, stored)
            ctx.remark("gemm-widened", loc, f"`{buffer.name}` is converted to {dtype} for the tensor cores")
            yield ir.Allocate(spare.buffer, loc=loc)
            yield ir.Copy(stored, spare, loc=loc)
            changes[name] = spare if stored == region else replace(spare, spans=spare.spans[::-1])
        yield replace(gemm, **changes)  # type: ignore[arg-type]

    def operand_dtype(self, own: DType, other: DType) -> DType:
        if own.is_integer:
            return dtypes.int8
        if other.bits > 8:
            return other
        return dtypes.float8_e4m3fn if other.bits == 8 or self.ctx.target.has_fp8_mma else dtypes.float16
