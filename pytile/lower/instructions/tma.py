"""TMA: the one check of what it can copy, and the boxes that a copy becomes.

TmaLoad(x[r : r + 64, c : c + 128], s)   ->   if tid == 0:
                                                   mbarrier_expect_tx(full, 16384)
                                                   for panel in unrolled(2):
                                                       tma_load(&s[panel * 4096], map, full, c + panel * 64, r)
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytile import ir
from pytile.core import dtypes
from pytile.core.layout import Panels
from pytile.ir import Body, Buffer, Expr, Region, Stmt, Var
from pytile.irtools import visit
from pytile.irtools.clusters import rank_in_cluster
from pytile.lower import build
from pytile.lower.analysis.address import dense_offset, shown_aligned
from pytile.lower.analysis.tensors import may_signal
from pytile.lower.context import Context
from pytile.lower.instructions.mbarriers import pointer
from pytile.lower.passes import lowering_pass
from pytile.target import (
    BANK_ROW_BYTES,
    MAX_HOISTED,
    MAX_PARAMETER_BYTES,
    MAX_TENSOR_MAPS,
    TENSOR_MAP_BYTES,
    VECTOR_BYTES,
)

_MAX_RANK, _MAX_EXTENT, _MAX_BOXES = 5, 256, 32
_MAX_PHASE_BYTES = 2**20 - 1
_ANY_INDEX = 2**30  # a bound this far below 0 comes from a type, and does not say that the program goes there
GLOBAL_FENCE = ir.Call("fence_proxy_async", template=(True,))  # between a thread's write to a tensor and TMA's
_CLAIMANTS = ir.TmaLoad, ir.TmaStore, ir.Gemm


class Claims(NamedTuple):
    """The layouts that TMA and wgmma leave to each of their tiles, and an entry for each tensor map that is needed.

    A pass that chooses such instructions narrows its own copy, and writes what it has claimed on the new statements.
    """

    panels: dict[Buffer, tuple[Panels, ...]]
    maps: set[Hashable]
    cuts: dict[Hashable, Cut | None]  # a copy is tried before it is claimed


def tile_claims(ctx: Context) -> Claims:
    claims = Claims({}, set(), {})
    for stmt in visit.walk(ctx.whole):
        uses: Iterable[tuple[Region, tuple[Panels, ...]]] = ()
        if isinstance(stmt, (ir.TmaLoad, ir.TmaStore)) and stmt.panels:
            uses = [(stmt.dst if isinstance(stmt, ir.TmaLoad) else stmt.src, stmt.panels)]
            claims.maps.add(_map_key(stmt.src, stmt.dst, _parts(stmt, ctx)))
        elif isinstance(stmt, ir.Gemm) and stmt.plan:
            uses = zip((stmt.a, stmt.b), stmt.plan.panels)
        for tile, panels in ((region.buffer, panels) for region, panels in uses if panels):
            claims.panels[tile] = tuple(each for each in claims.panels.get(tile, panels) if each in panels)
    return claims


@lowering_pass(requires="async_copies", analyses="tile_claims", provides="async_tiles", on=_CLAIMANTS)
def settle_async_tiles(body: Body, ctx: Context) -> Body:
    """An operand of wgmma takes its best layout now, for its descriptors. Bank conflicts choose among the others."""
    ctx.async_tiles.update(ctx.analysis(tile_claims).panels)
    for gemm in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Gemm)):
        for region, panels in zip((gemm.a, gemm.b), gemm.plan.panels if gemm.plan else ()):
            ctx.async_tiles.update({region.buffer: ctx.async_tiles[region.buffer][:1]} if panels else {})
    return body


def _map_key(src: Region, dst: Region, parts: int) -> Hashable:
    return src.buffer, dst.buffer, src.spans, dst.spans, parts


def _parts(copy: ir.TmaLoad | ir.TmaStore, ctx: Context) -> int:
    return ctx.kernel.cluster if isinstance(copy, ir.TmaLoad) and copy.multicast else 1


def panel_layouts(tile: Buffer, ctx: Context) -> Sequence[Panels]:
    """The layouts that a tile can still have, of those that the hardware knows."""
    if claimed := ctx.analysis(tile_claims).panels.get(tile):
        return claimed
    rows, columns = (1, 1, *tile.extents)[-2:]
    size = tile.dtype.bytes
    plain = [w for w in range(min(columns, _MAX_EXTENT), 0, -1) if columns % w == 0 and w * size % VECTOR_BYTES == 0]
    swizzled = [span // size for span in (128, 64, 32) if columns * size % span == 0 and rows % 8 == 0]
    if tile.addressed and isinstance(tile.layout, Panels) and tile.layout.swizzled:
        return [tile.layout]
    if tile.addressed:
        return [Panels(rows, columns, columns, size, False)] if columns in plain else []
    return [Panels(rows, columns, width, size, n >= len(plain[:1])) for n, width in enumerate(plain[:1] + swizzled)]


def regions_of(loop: ir.Parallel, ctx: Context) -> tuple[Region, Region] | None:
    """The source and the destination, if a loop copies one box to another unchanged."""
    store = loop.body[0] if len(loop.body) == 1 else None
    if not isinstance(store, ir.Store) or not isinstance(store.value, ir.Load):
        return None
    moving = [(var, extent) for var, extent in zip(loop.vars, loop.extents, strict=True) if ir.static(extent) != 1]
    at_zero: dict[Var, Expr] = {var: ir.const(0, var.dtype) for var in loop.vars}

    def region(buffer: Buffer, indices: Sequence[Expr]) -> Region | None:
        origin = tuple(ctx.facts.simplify(visit.substitute(index, at_zero)) for index in indices)
        steps = [ctx.facts.simplify(index - start) for index, start in zip(indices, origin, strict=True)]
        names = [step.args[0] if isinstance(step, ir.Op) and step.name == "cast" else step for step in steps]
        if any(var not in names for var, _ in moving) or sum(ir.static(step) != 0 for step in steps) != len(moving):
            return None
        spans = tuple(ir.Span(names.index(var), extent) for var, extent in moving)
        read = [node.buffer for node in visit.nodes(*origin) if isinstance(node, ir.Load)]
        steady = all(b.scope in ("global", "local") and not ctx.may_alias(b, store.buffer) for b in read)
        return Region(buffer, origin, spans) if steady else None

    src, dst = region(store.value.buffer, store.value.indices), region(store.buffer, store.indices)
    return (src, dst) if src and dst else None


class Cut(NamedTuple):
    """How a copy is cut into boxes: for each span, the box's extent and the number of boxes."""

    box: tuple[int, ...]
    counts: tuple[int, ...]
    shared_along: int  # the span whose boxes a cluster's blocks share out


def _cut(tile: Region, layout: Panels, parts: int, ctx: Context) -> Cut | None:
    """The boxes under a layout, to be shared among `parts` blocks; None if they are not legal."""
    extents = [ir.static(extent) or 0 for extent in tile.shape]
    box, rank = [*extents[:-1], layout.width], len(tile.buffer.shape)
    if math.gcd(extents[-1], ctx.facts.linear(tile.origin[-1]).content) % layout.width:  # whole panels
        return None
    if layout.width < layout.columns:  # a box stays within one matrix
        box[:-1] = [extent if span.axis == rank - 2 else 1 for extent, span in zip(box[:-1], tile.spans, strict=False)]
    shared_along = len(box) - 1 if extents[-1] // box[-1] % parts == 0 else 0
    if len(box) > 1 and box[0] > 1:
        least = 1 if shared_along else parts
        box[0] = next((n for n in range(min(box[0], _MAX_EXTENT), 0, -1) if box[0] % (n * least) == 0), 0)
    if not all(0 < extent <= _MAX_EXTENT for extent in box):
        return None
    cut = Cut(tuple(box), tuple(extent // size for extent, size in zip(extents, box, strict=True)), shared_along)
    numbers = [ctx.facts.counter("box", count) if count > 1 else ir.ZERO for count in cut.counts]
    corner = tile.at([number * size for number, size in zip(numbers, box, strict=True)])
    start = ctx.facts.linear(layout.start(dense_offset(tile.buffer, corner, ctx))).content * layout.itemsize
    aligned = start % (8 * layout.span or BANK_ROW_BYTES) == 0
    return cut if aligned and math.prod(cut.counts) <= _MAX_BOXES and cut.counts[shared_along] % parts == 0 else None


def legal_layouts(src: Region, dst: Region, ctx: Context, parts: int = 1, stages: int = 1) -> tuple[Panels, ...] | str:
    """The tile's layouts under which TMA can make a copy, into any of its `stages`; or the reason why it cannot."""
    is_store = dst.buffer.scope == "global"
    tile, box = (src, dst) if is_store else (dst, src)
    if reason := _machine_obstacle(ctx) or _tile_obstacle(tile, box, ctx) or _tensor_obstacle(box, is_store, ctx):
        return reason
    cuts, keys = ctx.analysis(tile_claims).cuts, [(tile, layout, parts) for layout in panel_layouts(tile.buffer, ctx)]
    cuts.update({key: _cut(*key, ctx) for key in keys if key not in cuts})
    layouts = [key[1] for key in keys if cuts[key]]
    if not layouts:
        return f"`{tile.buffer.name}` cannot be cut into a few boxes of whole panels that each start on 128 bytes"
    pitch = tile.buffer.size * tile.buffer.dtype.bytes if stages > 1 else 0
    aligned = tuple(layout for layout in layouts if pitch % (8 * layout.span or BANK_ROW_BYTES) == 0)
    return aligned or f"the stages of `{tile.buffer.name}` would not be aligned"


def claim(copies: Sequence[tuple[Region, Region]], ctx: Context, parts: int = 1, stages: int = 1) -> str | None:
    """Narrow the tiles' layouts to what the copies need, and count their tensor maps; or say why that cannot be."""
    claims, panels = ctx.analysis(tile_claims), dict[Buffer, tuple[Panels, ...]]()
    for src, dst in copies:
        tile = (src if src.buffer.scope == "shared" else dst).buffer
        if isinstance(verdict := legal_layouts(src, dst, ctx, parts, stages), str):
            return verdict
        panels[tile] = tuple(layout for layout in panels.get(tile, verdict) if layout in verdict)
        if not panels[tile]:
            return f"no layout of `{tile.name}` suits all its copies"
    maps = claims.maps | {_map_key(src, dst, parts) for src, dst in copies}
    if len(maps) > max(len(claims.maps), _room_for_maps(ctx)):
        return "the kernel's parameters have no room for more tensor maps"
    claims.panels.update(panels)
    claims.maps.update(maps)
    return None


def claimed(tile: Region, ctx: Context) -> tuple[Panels, ...]:
    return ctx.analysis(tile_claims).panels[tile.buffer]


def _room_for_maps(ctx: Context) -> int:
    stmts = list(visit.walk([ctx.kernel]))
    tensors = {access.buffer for access in visit.accesses(ctx.kernel.body) if access.buffer.scope == "global"}
    scalars = visit.variables(*(expr for stmt in stmts for expr in visit.operands(stmt)))
    scalars |= visit.variables(*(size for tensor in tensors for size in (*tensor.shape, *tensor.strides)))
    scalars -= {var for stmt in stmts for var in visit.defined(stmt)}
    spare = MAX_PARAMETER_BYTES - 8 * (len(tensors) + len(scalars) + MAX_HOISTED)
    return min(MAX_TENSOR_MAPS, spare // TENSOR_MAP_BYTES)


def _machine_obstacle(ctx: Context) -> str | None:
    if not ctx.target.has_tma:
        return f"{ctx.target.arch} has none"
    if not ctx.options.tma:
        return "it is switched off"
    return "its coordinates have 32 bits" if ctx.index_dtype is dtypes.int64 else None


def _tile_obstacle(tile: Region, box: Region, ctx: Context) -> str | None:
    buffer, name = tile.buffer, tile.buffer.name
    if buffer.dtype.numpy != box.buffer.dtype.numpy:
        return "it cannot convert"
    if not tile.spans or not all((ir.static(extent) or 0) > 0 for extent in tile.shape):
        return "the extents are not constants"
    for region in (tile, box):
        axes = [span.axis for span in region.spans]
        if any(span.step != 1 for span in region.spans) or axes != sorted(axes) or axes[-1] != len(region.origin) - 1:
            return f"the rows must be the rows of `{region.buffer.name}`, in order and without steps"
    inner = {span.axis: ir.static(span.extent) for span in tile.spans[1:] or tile.spans}
    first = tile.spans[0].axis + (len(tile.spans) > 1)
    if any(inner.get(axis, 1) != buffer.extents[axis] for axis in range(first, len(buffer.shape) - 1)):
        return f"the region is not one run of rows of `{name}`"
    size = math.prod(ir.static(extent) or 0 for extent in tile.shape) * buffer.dtype.bytes
    if buffer.extents[-1] * buffer.dtype.bytes % VECTOR_BYTES:
        return f"a row of `{name}` is not a multiple of 16 bytes"
    return "the tile is too large" if size > _MAX_PHASE_BYTES else None


def _tensor_obstacle(box: Region, is_store: bool, ctx: Context) -> str | None:
    tensor, facts, name = box.buffer, ctx.facts, box.buffer.name
    unit = VECTOR_BYTES // tensor.dtype.bytes

    def is_whole_vectors(size: Expr) -> bool:
        return facts.linear(shown_aligned(size, ctx)).content % unit == 0

    if tensor.is_indirect:
        return f"the host makes tensor maps, and only the kernel knows where `{name}` is"
    if len(tensor.shape) > _MAX_RANK:
        return f"`{name}` has more than {_MAX_RANK} axes"
    if tensor.base and visit.variables(*tensor.shape, *tensor.strides):  # no variant promises anything about those
        return f"`{name}` is a view with a run-time shape"
    pitches = [
        stride for stride, extent in zip(tensor.strides[:-1], tensor.shape, strict=False) if ir.static(extent) != 1
    ]
    steady = all(facts.bounds(size)[1] > 0 for size in (*pitches, *tensor.shape))
    if (
        tensor.storage in ctx.unaligned
        or ir.static(tensor.strides[-1]) != 1
        or not (steady and all(map(is_whole_vectors, pitches)))
    ):
        return f"the rows of `{name}` are not contiguous and aligned to 16 bytes"
    if not is_whole_vectors(box.origin[-1]):
        return f"the region may not start at a multiple of 16 bytes in a row of `{name}`"
    related = [access for access in visit.accesses(ctx.kernel.body) if ctx.may_alias(access.buffer, tensor)]
    if not is_store:
        return f"the kernel may write `{name}`" if any(access.writes for access in related) else None
    only_adds = all(access.atomic for access in related)  # which a copy among them would not be
    if any((access.reads or access.atomic) > only_adds or access.buffer is not tensor for access in related):
        return f"the kernel accesses `{name}` in other ways too"
    if any(stmt.orders for stmt in visit.walk(ctx.kernel.body)):
        return "the kernel's ordered atomics would not cover the store"
    if may_signal(ctx.kernel.body, tensor):
        return "the program's own C may tell other blocks that the store is done"
    if any(-_ANY_INDEX < facts.bounds(start)[0] < 0 for start, _ in _straddling(box, ctx)):
        return "a store cannot start at a negative index, and this one may"
    overhangs = facts.simplify(ir.less(tensor.shape[-1], box.origin[-1] + box.shape[-1])) != ir.FALSE
    if overhangs and not is_whole_vectors(tensor.shape[-1]):
        return f"it clips stores in units of 16 bytes, and the rows of `{name}` may end within one"
    return None


@lowering_pass(requires="placements", provides="tma_calls", on=(ir.TmaLoad, ir.TmaStore), per_role=True)
def expand_tma(body: Body, ctx: Context) -> Body:
    def expand(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, (ir.TmaLoad, ir.TmaStore)):
            return (ir.If(is_leader(stmt, ctx), tuple(_transfer(stmt, ctx)), loc=stmt.loc),)
        if isinstance(stmt, ir.For) and _is_open_ended(stmt) and visit.contains(stmt.body, ir.TmaLoad):
            # NVRTC would unroll it, for no gain and for more registers than a loading role keeps.
            return (replace(stmt, kind="rolled", body=visit.rewrite(stmt.body, expand)),)
        return None

    body = visit.rewrite(body, expand)
    if ctx.role:
        return body
    # Or the first copy with each map would wait for the map itself to come from memory.
    maps = dict.fromkeys(each for each in visit.expressions((*body, *ctx.roles)) if isinstance(each, ir.TensorMap))
    prefetches = tuple(ir.Call("prefetch_tensor_map", (each,), loc=ctx.kernel.loc) for each in maps)
    return ir.If(ir.equal(ctx.thread, 0), prefetches, loc=ctx.kernel.loc), *body


def is_leader(copy: ir.TmaLoad | ir.TmaStore, ctx: Context) -> Expr:
    """Whether this thread starts the copy."""
    if isinstance(copy, ir.TmaLoad) and copy.leaders:
        return ctx.facts.simplify(ir.all_of(ir.equal(ctx.thread % copy.leaders, 0), ctx.is_user_thread))
    return ir.equal(ctx.thread, 0)


def _is_open_ended(loop: ir.For) -> bool:
    return loop.kind == "serial" and None in (ir.static(loop.start), ir.static(loop.stop))


def _transfer(copy: ir.TmaLoad | ir.TmaStore, ctx: Context) -> Iterable[Stmt]:
    tile, box = (copy.dst, copy.src) if isinstance(copy, ir.TmaLoad) else (copy.src, copy.dst)
    layout = ctx.swizzles[tile.buffer]
    parts = _parts(copy, ctx)
    assert isinstance(layout, Panels)
    cut = _cut(tile, layout, parts, ctx)
    assert cut is not None
    extents = {span.axis: size for span, size in zip(box.spans, cut.box, strict=True)}
    tensor_map = ir.TensorMap(box.buffer, tuple(extents.get(axis, 1) for axis in range(len(box.origin))), layout.span)

    rank = rank_in_cluster(ctx.kernel.blocks, ctx.kernel.cluster_dims)
    policy = (ir.EVICTIONS[copy.eviction],) if copy.eviction else ()

    def boxes(numbers: tuple[Expr, ...], receivers: int) -> Body:
        if len(numbers) < len(cut.counts):
            sharers = parts if len(numbers) == cut.shared_along else 1
            count = cut.counts[len(numbers)] // sharers
            own = ir.cast(rank, dtypes.int32) * count if sharers > 1 else ir.ZERO
            return build.repeat(ctx, "box", count, lambda number: boxes((*numbers, number + own), receivers))
        corner = [number * size for number, size in zip(numbers, cut.box, strict=True)]
        start = ir.Address(
            ctx.flat(tile.buffer), (layout.start(dense_offset(tile.buffer, tile.at(corner), ctx)),), "update"
        )
        at = [_coordinate(index, ctx) for index in reversed(box.at(corner))]
        if isinstance(copy, ir.TmaStore):
            store = ir.Call("tma_add" if copy.adds else "tma_store", (tensor_map, start, *at), template=policy)
            pause = ir.Call("tma_store_commit"), ir.Call("tma_store_wait", template=(True,))
            return store, *(pause if tile.buffer in ctx.paced_tiles else ())
        name, blocks = ("tma_load_multicast", [ir.const(receivers)]) if receivers else ("tma_load", [])
        return (ir.Call(name, (start, tensor_map, pointer(copy.mbarriers, copy.index), *blocks, *at), template=policy),)

    ctx.remark("tma", copy.loc, f"copies `{tile.buffer.name}` with TMA: {math.prod(cut.counts)} x box {list(cut.box)}")
    if isinstance(copy, ir.TmaStore):
        yield from (*_unless_negative(copy, boxes((), 0), ctx), ir.Call("tma_store_commit"))
        return
    if copy.expects:
        size = math.prod(cut.box) * math.prod(cut.counts) * layout.itemsize
        yield ir.Call("mbarrier_expect_tx", (pointer(copy.mbarriers, copy.index), ir.const(size)))
    if not copy.mask:
        yield from boxes((), 2**parts - 1 if parts > 1 else 0)
        return
    first, *others = (number for number in range(ctx.kernel.cluster) if copy.mask >> number & 1)
    is_outside = ir.all_of(*(ir.index_op("ne", rank, number) for number in others))
    alone = build.when(is_outside, boxes((), 0)) if 1 + len(others) < ctx.kernel.cluster else ()
    yield ir.If(ir.equal(rank, first), boxes((), copy.mask), alone)


def _straddling(box: Region, ctx: Context) -> list[tuple[Expr, int]]:
    """The starts and the extents of the spans that may begin before the tensor and end within it."""
    spans = [(box.origin[span.axis], ir.static(span.extent) or 1) for span in box.spans]
    return [
        (at, n) for at, n in spans if ctx.facts.bounds(at)[0] < 0 and math.gcd(ctx.facts.linear(at).content, 2**32) % n
    ]


def _unless_negative(store: ir.TmaStore, boxes: Body, ctx: Context) -> Body:
    """TMA faults on a store that starts before the tensor. The thread then stores what lies within it."""
    is_legal = ir.all_of(*(ir.less(-1, start) for start in store.dst.origin if ctx.facts.bounds(start)[0] < 0))
    if not (spans := _straddling(store.dst, ctx)):
        return build.when(is_legal, boxes)
    reaches = ir.all_of(*(ir.less(-extent, start) for start, extent in spans))
    return (ir.If(is_legal, boxes, (ir.If(reaches, (*by_one_thread(store, ctx), GLOBAL_FENCE)),)),)


def by_one_thread(copy: ir.TmaLoad | ir.TmaStore, ctx: Context, point: tuple[Expr, ...] = ()) -> Body:
    if len(point) == len(copy.dst.spans):
        move = copy.dst.buffer, copy.dst.at(point), ir.Load(copy.src.buffer, copy.src.at(point))
        return (ir.Atomic("add", *move) if isinstance(copy, ir.TmaStore) and copy.adds else ir.Store(*move),)
    extent = copy.dst.shape[len(point)]
    loop = ir.For(Var("i", extent.dtype), ir.const(0, extent.dtype), extent, ir.const(1, extent.dtype), ())
    ctx.facts.declare_defined(loop)
    kind: ir.LoopKind = "rolled" if isinstance(copy, ir.TmaStore) else "serial"
    return (replace(loop, body=by_one_thread(copy, ctx, (*point, loop.var)), kind=kind),)


def _coordinate(index: Expr, ctx: Context) -> Expr:
    """An index in 32 bits. One that is too large for that stays outside the tensor, and aligned."""
    if index.dtype is not dtypes.int32:
        index = ir.index_op("min", ir.index_op("max", index, -(2**31) + 2**16), 2**31 - 2**16)
    return ir.cast(index, dtypes.int32)
