"""Choose each GEMM's instruction, and bring its operands to the form that the instruction needs.

Tensor cores take a whole accumulator fragment of their own type and layout; anything else gets a
temporary one and copies. Other GEMMs become loops:

    Gemm(a, b, c)   ->   for k in range(K):
                             for i, j in Parallel(M, N): c[i, j] += a[i, k] * b[k, j]
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.layout import Layout
from pytile.ir import Body, Buffer, Expr, Region, Stmt
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.context import Context
from pytile.lower.instructions import mma, sparse, wgmma
from pytile.lower.passes import lowering_pass
from pytile.lower.tileops import fp8_sums
from pytile.lower.tileops.tiles import temporary

_FP8 = {dtypes.float8_e4m3fn, dtypes.float8_e5m2}
_INT8 = {dtypes.int8, dtypes.uint8}


@lowering_pass(
    requires="block_order swapped_operands",
    analyses="tile_claims",
    provides="accumulators pinned_layouts",
    on=ir.Gemm,
    per_role=True,
)
def select_gemms(body: Body, ctx: Context) -> Body:
    gemms = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Gemm)]
    chained = any(gemm.a.buffer.scope == "fragment" for gemm in gemms)
    flying = {gemm.c.buffer for gemm in gemms if gemm.asynchronous}
    long = fp8_sums.find_long(body, ctx)

    def select(stmt: Stmt) -> Iterable[Stmt] | None:
        return _select(stmt, chained, flying, stmt in long, ctx) if isinstance(stmt, ir.Gemm) else None

    body = visit.rewrite(body, select)

    def zero_padding(stmt: Stmt) -> Iterable[Stmt] | None:
        # The instruction also multiplies the slots that lie beyond the tile.
        held = ctx.pinned_layouts.get(stmt.buffer) if isinstance(stmt, ir.Allocate) else None
        return (replace(stmt, zeroed=True),) if isinstance(stmt, ir.Allocate) and held and held.is_padded else None

    return visit.rewrite(body, zero_padding)


def _obstacle(gemm: ir.Gemm, dtype: DType, ctx: Context) -> tuple[str, bool] | None:
    """Why tensor cores cannot run a GEMM, and whether that counts as a fallback."""
    a, b = gemm.a.buffer.dtype, gemm.b.buffer.dtype
    if not ctx.options.tensor_cores:
        return "tensor cores are switched off", False
    if a is b is dtypes.float32 and not gemm.tf32:
        return "float32 is kept exact; T.tfloat32 tiles use tensor cores", False
    if not ctx.target.has_ampere_mma and (gemm.metadata or (a is b and a.bits > 8 and a is not dtypes.float16)):
        kind = "sparse" if gemm.metadata else "tf32" if gemm.tf32 else a
        return f"{ctx.target.arch} has no {kind} tensor cores", True
    if a is b is dtypes.float64:
        return ("no tensor core multiplies sparse float64", True) if gemm.metadata else None
    if {a, b} <= _FP8 and not ctx.target.has_fp8_mma:
        return f"{ctx.target.arch} has no fp8 tensor cores", True
    in_float = gemm.tf32 or {a, b} <= _FP8 or (a is b and a in (dtypes.float16, dtypes.bfloat16))
    if (in_float and dtype is dtypes.float32) or ({a, b} <= _INT8 and dtype is dtypes.int32):
        return None
    return f"no tensor core multiplies {a} by {b} into {dtype}", True


def uses_tensor_cores(gemm: ir.Gemm, ctx: Context) -> bool:
    return not _obstacle(gemm, dtypes.accumulator(gemm.a.buffer.dtype, gemm.b.buffer.dtype, gemm.c.buffer.dtype), ctx)


def becomes_wgmma(gemm: ir.Gemm, ctx: Context) -> bool:
    """For a pass that comes before this one. It counts any sum of 8-bit floats as a long one."""
    if not (_may_use_wgmma(gemm, ctx) and uses_tensor_cores(gemm, ctx)):
        return False
    return not isinstance(_wgmma_plan(gemm, gemm.a.buffer.dtype in _FP8 and not ctx.options.fast_math, ctx), str)


def _may_use_wgmma(gemm: ir.Gemm, ctx: Context) -> bool:
    return ctx.target.has_wgmma and ctx.options.wgmma and gemm.a.buffer.dtype is not dtypes.float64


def _wgmma_plan(gemm: ir.Gemm, is_long: bool, ctx: Context) -> ir.GemmPlan | str:
    width = fp8_sums.columns_at_a_time(gemm, ctx) if is_long and wgmma.has_warpgroups(ctx) else 0
    return width if isinstance(width, str) else wgmma.plan(gemm, ctx)


def _is_whole(region: Region) -> bool:
    return len(region.origin) == 2 and replace(region, spans=tuple(sorted(region.spans))) == Region.whole(region.buffer)


def _select(gemm: ir.Gemm, chained: bool, flying: set[Buffer], is_long: bool, ctx: Context) -> Iterator[Stmt]:
    loc, result = gemm.loc, gemm.c
    dtype = dtypes.accumulator(gemm.a.buffer.dtype, gemm.b.buffer.dtype, result.buffer.dtype)
    obstacle = _obstacle(gemm, dtype, ctx)
    in_place = result == Region.whole(result.buffer) and result.buffer.dtype is dtype
    in_place &= result.buffer not in (gemm.a.buffer, gemm.b.buffer)
    plan = None if obstacle else _plan(gemm, chained, is_long, ctx)
    if plan and result.buffer in ctx.pinned_layouts:
        needed = _accumulator_layout(result.shape, plan)
        in_place &= result.buffer in ctx.accumulators and ctx.pinned_layouts[result.buffer] == needed
    was_asynchronous = gemm.asynchronous
    if result.buffer in flying and not (in_place and wgmma.runs(plan) and not is_long):
        yield ir.WgmmaWait(0, loc=loc)  # only wgmma can queue behind the GEMMs in flight
    gemm = replace(gemm, plan=plan, asynchronous=gemm.asynchronous and in_place and wgmma.runs(plan))
    if not in_place:
        gemm = replace(gemm, c=temporary(ctx, "fragment", dtype, loc, result))
        yield ir.Allocate(gemm.c.buffer, loc=loc)
        if gemm.clear != ir.TRUE:
            yield from build.when(ir.op("not", gemm.clear), [ir.Copy(result, gemm.c, loc=loc)])

    wanted: list[Layout | None] = [None, None]
    if obstacle:
        ctx.remark("multiply-add", loc, f"multiplies and adds without tensor cores: {obstacle[0]}", obstacle[1])
    elif plan:
        ctx.accumulators[gemm.c.buffer] = plan
        ctx.pinned_layouts[gemm.c.buffer] = _accumulator_layout(result.shape, plan)
        wanted = [mma.operand_layout(gemm, side, plan.grid) for side in (0, 1)]
    operands = [gemm.a, gemm.b]
    for side, (region, layout) in enumerate(zip(operands, wanted, strict=True)):
        if region.buffer.scope == "fragment" and not (layout and _pin(region, layout, ctx)):
            operands[side] = held = temporary(ctx, "fragment" if layout else "shared", region.buffer.dtype, loc, region)
            if layout:
                ctx.pinned_layouts[held.buffer] = layout
            yield from (ir.Allocate(held.buffer, loc=loc), ir.Copy(region, held, loc=loc))
    gemm = replace(gemm, a=operands[0], b=operands[1])
    if gemm.metadata and gemm.metadata.buffer.scope == "fragment":
        held = temporary(ctx, "shared", gemm.metadata.buffer.dtype, loc, gemm.metadata)
        yield from (ir.Allocate(held.buffer, loc=loc), ir.Copy(gemm.metadata, held, loc=loc))
        gemm = replace(gemm, metadata=held)

    if obstacle:
        yield from _multiply_add(gemm, ctx)
    else:
        yield from fp8_sums.in_parts(gemm, ctx) if is_long and wgmma.runs(plan) else [gemm]
    if not in_place:
        yield ir.Copy(gemm.c, result, loc=loc)
    if was_asynchronous and not gemm.asynchronous and ctx.target.has_wgmma and wgmma.has_warpgroups(ctx):
        yield ir.ThreadCode(
            (ir.Call("wgmma_commit"),), loc=loc
        )  # an empty group, so that the program's waits count right


def _plan(gemm: ir.Gemm, chained: bool, is_long: bool, ctx: Context) -> ir.GemmPlan:
    """wgmma where it can be had, else mma.sync, on the warps of any earlier GEMM into the same fragment."""
    earlier = ctx.accumulators.get(gemm.c.buffer)
    if _may_use_wgmma(gemm, ctx):
        verdict = _wgmma_plan(gemm, is_long, ctx)
        if not isinstance(verdict, str):
            return verdict
        is_loss = (ir.static(gemm.c.shape[0]) or 0) >= wgmma.ROWS  # for fewer rows, mma.sync is the right instruction
        ctx.remark("wgmma-declined", gemm.loc, f"steps down from wgmma to mma.sync: {verdict}", is_loss)
    return ir.GemmPlan("mma", earlier.grid if earlier else mma.choose_warp_grid(gemm, chained, ctx))


def _accumulator_layout(shape: tuple[Expr, ...], plan: ir.GemmPlan) -> Layout:
    extents = [ir.static(extent) or 0 for extent in shape]
    return (wgmma if wgmma.runs(plan) else mma).accumulator_layout(extents, plan.grid)


def _pin(region: Region, layout: Layout, ctx: Context) -> bool:
    """Give a fragment the layout in which its region has `layout`, if it can have that."""
    if not _is_whole(region) or region.buffer in ctx.accumulators:
        return False
    own = layout.project(region.buffer.extents, {axis: span.axis for axis, span in enumerate(region.spans)})
    return ctx.pinned_layouts.setdefault(region.buffer, own) == own


def _multiply_add(gemm: ir.Gemm, ctx: Context) -> Iterator[Stmt]:
    c: Buffer = gemm.c.buffer

    def element(region: Region, *point: Expr) -> Expr:
        value: Expr = ir.Load(region.buffer, region.at(point))
        return ir.cast(_as_tf32(value) if gemm.tf32 else value, c.dtype)

    def step(k: Expr) -> Body:
        def update(at: tuple[Expr, ...]) -> Body:
            row_of_b = sparse.dense_column(gemm, at[0], k)
            product = ir.op("mul", element(gemm.a, at[0], k), element(gemm.b, row_of_b, at[1]))
            return (ir.Store(c, at, ir.op("add", ir.Load(c, at), product), loc=gemm.loc),)

        return (build.parallel(ctx, gemm.c.shape, update, gemm.loc),)

    if gemm.clear != ir.FALSE:
        yield from build.when(gemm.clear, [ir.Fill(gemm.c, ir.const(0, c.dtype), loc=gemm.loc)])
    yield from build.repeat(ctx, "k", ir.static(gemm.a.shape[1]) or 0, step, "batched")


def _as_tf32(value: Expr) -> Expr:
    """Without the 13 low bits, which tensor cores ignore."""
    bits = ir.op("reinterpret", value, dtype=dtypes.uint32)
    return ir.op("reinterpret", ir.op("bitand", bits, ir.const(~0x1FFF, dtypes.uint32)), dtype=dtypes.float32)
