"""Send a GEMM's results to their tensor through shared memory, and by TMA wherever a mask hides none of them.

    for i, j in Parallel(128, 256):             for i, j in Parallel(128, 256): c_tile[i, j] = f(sums[i, j])
        if row + i < end:                 ->    if row + 127 < end:
            c[row + i, j] = f(sums[i, j])           for i, j in Parallel(128, 256): c[row + i, j] = c_tile[i, j]
                                                else: the same under the mask

A thread holds two neighbouring sums, so its own stores of a narrow type would fill half a sector. Later passes turn the
first loop into stmatrix, the second into TMA, and the last into stores of 16 bytes. Where the whole tile would cost an
SM a block, or would not fit, it leaves in parts. So does a tile that the program has for this purpose.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.ir import Access, Body, Buffer, Expr, Stmt, Var
from pytile.irtools import visit
from pytile.lower import build
from pytile.lower.analysis.coalesce import widest
from pytile.lower.analysis.corners import everywhere
from pytile.lower.analysis.uniformity import is_personal, outermost_divergent
from pytile.lower.context import Context
from pytile.lower.instructions import tma
from pytile.lower.instructions.registers import most_blocks_beside_a_producer
from pytile.lower.passes import lowering_pass
from pytile.lower.pipelining.depth import bytes_as_asked, tile_bytes
from pytile.target import BANK_ROW_BYTES, RESERVED_SHARED_BYTES, VECTOR_BYTES

_LEAST_SLOTS = 64  # of a thread; fewer stores cost less than the barriers
_MOST_PARTS = 4
_MOST_STATEMENTS = 8  # bindings and branches that lead to a store
_LATER_BYTES = 1024  # for mbarriers and alignment


class _Output(NamedTuple):
    """A loop over a matrix whose body amounts to `if mask: store`, to a tensor."""

    loop: ir.Parallel
    mask: Expr
    store: ir.Store


class _Epilogue(NamedTuple):
    """An output of values in an accumulator's layout. The program's own `fill` may have put them in a `tile`."""

    output: _Output
    value: Expr
    across: int  # the loop's axis along which the tensor is contiguous
    fill: Stmt | None = None
    tile: Buffer | None = None

    @property
    def size(self) -> int:
        return (ir.static(ir.product(self.output.loop.extents)) or 0) * self.value.dtype.bytes


@lowering_pass(
    requires="persistent",
    analyses="uniformity tile_claims",
    provides="output_tiles",
    on=ir.Gemm,
    switches="staged_stores vectorize",
)
def stage_stores(body: Body, ctx: Context) -> Body:
    if ctx.roles or not ctx.accumulators or ctx.kernel.has_returns or not ctx.options.barriers:
        return body
    new: dict[Stmt, Body] = {}
    sizes = bytes_as_asked(body)
    for output, epilogue, later in _outputs(body, ctx):
        if epilogue and (parts := _parts_that_fit(epilogue, sizes, later, ctx)) > bool(epilogue.tile):
            new[output.loop] = tuple(_staged(epilogue, parts, ctx))
            sizes = {tile: size for tile, size in sizes.items() if tile is not epilogue.tile}
            sizes |= dict.fromkeys(visit.written(new[output.loop][1:2]), epilogue.size // parts)
            if epilogue.fill:
                own = (s for s in visit.walk(body) if isinstance(s, ir.Allocate) and s.buffer is epilogue.tile)
                new |= dict.fromkeys((epilogue.fill, *own), ())
        elif output.mask != ir.TRUE and isinstance(either := _versioned(output, ctx), ir.If):
            new[output.loop] = (either,)
    return visit.rewrite(body, new.get) if new else body


def least_shared_bytes(body: Body, ctx: Context) -> int:
    """What the kernel needs if none of its tiles share memory, and its own epilogues' are cut as far as they can be."""
    sizes = bytes_as_asked(body)
    for _, epilogue, _ in _outputs(body, ctx) if ctx.options.staged_stores and ctx.options.vectorize else ():
        if epilogue and epilogue.tile:
            sizes[epilogue.tile] //= _part_counts(epilogue, ctx)[-1]
    return sum(sizes.values()) + _LATER_BYTES


def _outputs(body: Body, ctx: Context) -> Iterator[tuple[_Output, _Epilogue | None, Body | None]]:
    """Those outside pipelined loops. Each comes with the statements that follow it, unless it is in a loop."""
    divergent = set(outermost_divergent(body, ctx))
    uses = Counter(access.buffer for access in visit.accesses(body))

    def block(stmts: Body, later: Body | None) -> Iterator[tuple[_Output, _Epilogue | None, Body | None]]:
        previous = None
        for at, stmt in enumerate(stmts):
            after = None if later is None else (*stmts[at + 1 :], *later)
            if isinstance(stmt, ir.Parallel) and (output := _as_output(stmt, ctx)):
                yield output, _as_epilogue(output, previous, uses, ctx), after
            elif (
                isinstance(stmt, (ir.If, ir.For, ir.Loop)) and stmt not in divergent and not getattr(stmt, "stages", 0)
            ):
                for inner in visit.bodies(stmt):
                    yield from block(inner, after if isinstance(stmt, ir.If) else None)
            previous = previous if isinstance(stmt, (ir.Let, ir.Allocate)) else stmt

    return block(body, ())


def _as_output(loop: ir.Parallel, ctx: Context) -> _Output | None:
    if len(loop.vars) != 2 or not all((ir.static(extent) or 0) > 1 for extent in loop.extents):
        return None
    if loop.width or loop.layout or loop.reductions or loop.unawaited:
        return None
    if not any(buffer.scope == "global" for buffer in visit.written(loop.body)) or is_personal(loop, ctx):
        return None
    body, tests = loop.body, list[Expr]()
    for _ in range(_MOST_STATEMENTS):
        match body:
            case (ir.Let() as let, *rest):
                body = visit.substitute_in(rest, {let.var: let.value})
            case (ir.If(otherwise=()) as branch,):
                body, tests = branch.then, [*tests, branch.condition]
    store = build.as_one_store(body)
    return _Output(loop, ir.all_of(*tests), store) if store and not store.buffer.is_indirect else None


def _as_epilogue(output: _Output, previous: Stmt | None, uses: Counter[Buffer], ctx: Context) -> _Epilogue | None:
    loop, mask, store = output
    place = Access(store.buffer, store.indices, False, True)
    widths = [widest(place, var, ctx) * store.buffer.dtype.bytes for var in loop.vars]
    if max(widths) < VECTOR_BYTES or any(each.scope == "fragment" for each in visit.loaded(mask, *store.indices)):
        return None
    across, value = widths.index(max(widths)), store.value
    if _follows_sums(value, loop, ctx):
        if store.buffer.dtype.bytes > 2 or (ir.static(ir.product(loop.extents)) or 0) < _LEAST_SLOTS * ctx.threads:
            return None
        if not all(
            load.buffer.scope == "fragment" and {*load.indices} <= {*loop.vars} for load in visit.elements(value)
        ):
            value = ir.op("select", mask, value, ir.const(0, value.dtype))  # the mask may be what keeps a load legal
        return _Epilogue(output, value, across)
    if not isinstance(value, ir.Load) or value.buffer.scope != "shared" or not isinstance(previous, ir.Parallel):
        return None
    tile, fill = value.buffer, build.as_one_store(previous.body)
    if not fill or (fill.buffer, fill.indices, value.indices) != (tile, previous.vars, loop.vars) or uses[tile] != 2:
        return None
    if not previous.extents == loop.extents == tile.shape or not _follows_sums(fill.value, previous, ctx):
        return None
    if previous.width or previous.layout or tile.addressed or is_personal(previous, ctx):
        return None
    if any(ctx.may_alias(read, store.buffer) for read in fill.value.loaded):  # which an earlier part would overwrite
        return None
    value = visit.substitute(fill.value, dict(zip(previous.vars, loop.vars, strict=True)))
    return _Epilogue(output, value, across, previous, tile)


def _follows_sums(value: Expr, loop: ir.Parallel, ctx: Context) -> bool:
    """Whether the loop walks the whole of an accumulator, or of a fragment in its shape."""
    shapes = {sums.shape for sums in ctx.accumulators}
    return any(
        load.buffer.scope == "fragment"
        and load.buffer.shape in shapes
        and dict(zip(load.indices, load.buffer.shape)) == dict(zip(loop.vars, loop.extents))
        for load in visit.elements(value)
    )


def _part_counts(epilogue: _Epilogue, ctx: Context) -> list[int]:
    """A part is whole panels of columns, of which every warp holds some."""
    loop, across = epilogue.output.loop, epilogue.across
    columns = (load.indices[-1] for load in visit.elements(epilogue.value) if len(load.indices) == 2)
    plans = (plan for sums, plan in ctx.accumulators.items() if sums.shape == loop.extents)
    if across != 1 or any(column is loop.vars[0] for column in columns) or any(plan.grid[1] > 1 for plan in plans):
        return [1]
    row = (ir.static(loop.extents[1]) or 0) * epilogue.value.dtype.bytes
    return [count for count in range(1, _MOST_PARTS + 1) if count == 1 or row % (count * BANK_ROW_BYTES) == 0]


def _parts_that_fit(epilogue: _Epilogue, sizes: dict[Buffer, int], later: Body | None, ctx: Context) -> int:
    """0 if none do. After its last loop a kernel has the memory of the tiles that it is done with."""
    taken = sum(size for tile, size in sizes.items() if tile is not epilogue.tile) + _LATER_BYTES
    if epilogue.tile:
        room = ctx.target.shared_bytes - (taken if later is None else 0)
    elif later is None:
        blocks = ctx.target.sm_shared_bytes // (taken + RESERVED_SHARED_BYTES)
        room = ctx.target.sm_shared_bytes // max(min(blocks, most_blocks_beside_a_producer(ctx)), 1)
        room -= taken + RESERVED_SHARED_BYTES
    else:
        needed = {access.buffer for access in visit.accesses((epilogue.output.loop, *later))}
        room = sum(size for tile, size in sizes.items() if tile not in needed)
    if not ctx.target.has_cp_async:  # whose loops keep fewer stages than they ask for, so that two blocks fit
        room = min(room, ctx.target.shared_bytes_among(2))
    return next((count for count in _part_counts(epilogue, ctx) if epilogue.size <= room * count), 0)


def _staged(epilogue: _Epilogue, parts: int, ctx: Context) -> Iterator[Stmt]:
    (loop, mask, store), value, across = epilogue[:3]
    shape = [ir.static(extent) or 0 for extent in loop.extents]
    shape[across] //= parts
    order = slice(None, None, 1 if across else -1)
    name = epilogue.tile.name if epilogue.tile else f"{store.buffer.name}_tile"
    tile = ir.on_chip(name, value.dtype, shape[order], "shared")
    ctx.output_tiles.add(tile)
    how = f", in {parts} parts of {tile_bytes(tile):,} bytes" * (parts > 1)
    ctx.remark("store-staged", loop.loc, f"the results go to `{store.buffer.name}` through shared memory{how}")
    yield ir.Allocate(tile, loc=loop.loc)
    for part in range(parts):

        def at(point: tuple[Expr, ...], part: int = part) -> dict[Var, Expr]:
            moved = [index + part * shape[axis] if axis == across else index for axis, index in enumerate(point)]
            return {var: ir.cast(index, var.dtype) for var, index in zip(loop.vars, moved, strict=True)}

        def fill(point: tuple[Expr, ...]) -> Body:
            return (ir.Store(tile, point[order], visit.substitute(value, at(point)), loc=store.loc),)

        yield build.parallel(ctx, shape, fill, (epilogue.fill or loop).loc)
        empty = build.parallel(ctx, shape[order], lambda _: (), loop.loc)
        point = at(empty.vars[order])
        indices = tuple(visit.substitute(index, point) for index in store.indices)
        leaving = replace(store, indices=indices, value=ir.Load(tile, empty.vars))
        copy = replace(empty, tma=loop.tma, eviction=loop.eviction)
        yield _versioned(_Output(copy, visit.substitute(mask, point), leaving), ctx)


def _versioned(output: _Output, ctx: Context) -> Stmt:
    """The masked copy; and, if TMA could make it, the plain one for when the mask hides nothing."""
    loop, mask, store = output
    plain, masked = replace(loop, body=(store,)), replace(loop, body=build.when(mask, [store]))
    if mask == ir.TRUE or (is_whole := everywhere(mask, loop, ctx)) == ir.TRUE:
        return plain
    regions = tma.regions_of(plain, ctx)
    if is_whole == ir.FALSE or not regions or regions[0].buffer.scope != "shared" or not ctx.options.mixed_tma_stores:
        return masked
    if loop.tma is False or isinstance(tma.legal_layouts(*regions, ctx), str):
        return masked
    # TMA cannot start before the tensor, so such a tile goes the masked way too.
    low = {axis: start for axis, start in enumerate(regions[1].origin) if ctx.facts.bounds(start)[0] < 0}
    raised = [ir.index_op("max", start, 0) if axis in low else start for axis, start in enumerate(regions[1].origin)]
    if low and len(store.indices) - 1 not in low:
        plain = replace(loop, body=(replace(store, indices=replace(regions[1], origin=tuple(raised)).at(loop.vars)),))
        is_whole = ir.all_of(is_whole, *(ir.less(-1, start) for start in low.values()))
    ctx.remark("store-unmasked", loop.loc, "a tile of which the mask hides nothing is stored without it")
    return ir.If(is_whole, (plain,), (masked,), loc=loop.loc)
