"""Give each shared buffer an offset, letting buffers whose lifetimes do not meet share bytes.

Shared bytes cost barriers, most of all in a loop. So the pass tries ever harder, and stops as soon as the tiles fit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pytile import ir
from pytile.core.layout import Panels
from pytile.errors import CompileError, Unexported
from pytile.ir import Body, Buffer
from pytile.irtools import visit
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.lower.sync.lifetimes import Lifetimes
from pytile.target import BANK_ROW_BYTES, MAX_REGISTERS, VECTOR_BYTES

_MIN_REUSED_BYTES = 1024  # a smaller buffer does not repay the barriers
_PATTERN_BYTES = 1024  # the hardware's swizzles repeat after this many
_MAX_LOCAL_BYTES = 32 * 1024  # the driver reserves this much for every thread that the GPU can hold

Offsets = dict[Buffer, int]


class OutOfSharedMemory(CompileError, metaclass=Unexported):
    """The kernel may still fit with fewer pipeline stages, or with smaller `staging` tiles."""

    excess = staging = 0  # in bytes; the second is that of the largest
    luxury = ""  # the switch of a transformation that has taken some of the memory


def footprint(buffer: Buffer) -> int:
    """A shared buffer's bytes: whole bank rows, which a swizzle permutes, unless it is smaller than one."""
    size = buffer.size * buffer.dtype.bytes
    unit = BANK_ROW_BYTES if size > BANK_ROW_BYTES else VECTOR_BYTES
    return -(-size // unit) * unit


def share_bytes(a: Buffer, b: Buffer, ctx: Context) -> bool:
    """Whether two buffers overlap, as placed."""
    if a.scope == b.scope == "shared":
        start, other = ctx.offsets[a], ctx.offsets[b]
        return start < other + footprint(b) and other < start + footprint(a)
    return ctx.may_alias(a, b)


@lowering_pass(requires="lockstep mbarriers", analyses="uniformity", provides="offsets shared_bytes")
def allocate_shared(body: Body, ctx: Context) -> Body:
    allocations = [stmt for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate)]
    _check_registers(allocations, ctx)
    lives = Lifetimes(body, ctx)
    places = {stmt.buffer: stmt.loc for stmt in allocations if stmt.buffer in lives.users}
    blocks = max(ctx.kernel.hints.min_blocks_per_sm, 1)
    tried = []
    for offsets in _packings(list(places), lives, body, ctx):
        tried.append(offsets)
        if _end(offsets) <= ctx.target.shared_bytes_among(blocks):
            break
    else:
        offsets = next((each for each in tried if _end(each) <= ctx.target.shared_bytes), min(tried, key=_end))
    if _end(offsets) > ctx.target.shared_bytes:
        raise _refusal(offsets, places, ctx)
    if tried.index(offsets) > 1:
        text = f"tiles share memory between their uses, which saves {_end(tried[0]) - _end(offsets):,} bytes"
        ctx.remark("shared-reuse", ctx.kernel.loc, text)
    ctx.offsets.update(offsets)
    ctx.provide(shared_bytes=_end(offsets))
    return body


def _packings(tiles: list[Buffer], lives: Lifetimes, body: Body, ctx: Context) -> Iterator[Offsets]:
    """Those with the fewest barriers first. `tiles` are in the program's order."""
    by_size = sorted(tiles, key=lambda tile: -footprint(tile))
    for min_reused in (_MIN_REUSED_BYTES, 0):
        yield _pack(by_size, lives.are_rivals, min_reused, ctx)
    are_rivals = Lifetimes(body, ctx, exact=True).are_rivals
    by_rivals = sorted(by_size, key=lambda tile: -sum(footprint(t) for t in tiles if t is tile or are_rivals(tile, t)))
    aligned_first = sorted(by_size, key=lambda tile: footprint(tile) % _PATTERN_BYTES > 0)
    yield _pack(by_size, are_rivals, _MIN_REUSED_BYTES, ctx)
    yield from (_pack(order, are_rivals, 0, ctx) for order in (by_size, by_rivals, aligned_first, tiles))


def _end(offsets: Offsets) -> int:
    return max((start + footprint(tile) for tile, start in offsets.items()), default=0)


def _refusal(offsets: Offsets, places: dict[Buffer, ir.Loc | None], ctx: Context) -> OutOfSharedMemory:
    tiles = sorted(places, key=lambda tile: -footprint(tile))
    largest = ", ".join(f"`{tile.name}` {footprint(tile):,}" for tile in tiles[:4])
    error = OutOfSharedMemory(
        f"the block needs {_end(offsets):,} bytes of shared memory ({largest}), and {ctx.target.arch} has "
        f"{ctx.target.shared_bytes:,}; use smaller tiles",
        places[tiles[0]],
    )
    error.excess = _end(offsets) - ctx.target.shared_bytes
    error.staging = max(map(footprint, ctx.staging_tiles), default=0)
    uses = {
        "store_warps": ctx.stage_buffers and ctx.roles[2:],
        "persistent": ctx.persistent,
        "staged_stores": ctx.output_tiles,
    }
    error.luxury = next(filter(uses.get, uses), "")
    return error


def _check_registers(allocations: list[ir.Allocate], ctx: Context) -> None:
    for stmt in allocations:
        if stmt.buffer.scope in ("fragment", "local"):
            size = ctx.flat(stmt.buffer).size * stmt.buffer.dtype.bytes
            if size > _MAX_LOCAL_BYTES:
                raise CompileError(
                    f"`{stmt.buffer.name}` takes {size:,} bytes of registers and local memory in each thread, and "
                    f"the limit is {_MAX_LOCAL_BYTES:,}; use a smaller tile or more threads",
                    stmt.loc,
                )
            if size > 4 * MAX_REGISTERS:
                ctx.remark(
                    "local-memory",
                    stmt.loc,
                    f"`{stmt.buffer.name}` takes {size:,} bytes a thread, more than its registers: what must be kept "
                    "at once lies in local memory; use more threads or a smaller tile",
                    True,
                )


def _pack(buffers: list[Buffer], rivals: Callable[[Buffer, Buffer], bool], min_reused: int, ctx: Context) -> Offsets:
    """First fit, in the given order."""
    taken: list[tuple[int, int, Buffer]] = []
    offsets = {}
    for buffer in buffers:
        size, offset = footprint(buffer), 0
        is_patterned = buffer in ctx.async_tiles or (isinstance(buffer.layout, Panels) and buffer.layout.swizzled)
        alignment = _PATTERN_BYTES if is_patterned else min(BANK_ROW_BYTES, size & -size)
        for start, end, other in taken:
            if size < min_reused or rivals(buffer, other):
                if offset + size <= start:
                    break
                offset = max(offset, end + -end % alignment)
        offsets[buffer] = offset
        taken = sorted([*taken, (offset, offset + size, buffer)], key=lambda place: place[0])
    return offsets
