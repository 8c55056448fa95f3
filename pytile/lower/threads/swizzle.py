"""Choose for each shared buffer the swizzle under which its accesses meet the fewest bank conflicts.

Each access is tried as the first warp makes it, under every swizzle of a short list. The dense
layout stays unless another is better. A tile of TMA or of wgmma has a list of its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from operator import xor
from typing import NamedTuple

import numpy as np

from pytile import ir
from pytile.core.layout import Panels, Swizzle
from pytile.core.primitives import Trait
from pytile.errors import Loc
from pytile.ir import Body, Buffer
from pytile.irtools import visit
from pytile.lower.analysis.address import dense_offset, index_values, vector_width
from pytile.lower.context import Context
from pytile.lower.passes import lowering_pass
from pytile.target import BANK_ROW_BYTES, VECTOR_BYTES, WARP

_UNKNOWN_TRIPS = 8


class Request(NamedTuple):
    """One warp's access: each lane takes `width` elements at its offset."""

    offsets: tuple[int, ...]
    width: int
    whole: bool  # the instruction cannot be cut into narrower ones


@lowering_pass(requires="neighbours", provides="swizzles")
def choose_swizzles(body: Body, ctx: Context) -> Body:
    if not ctx.offsets:
        return body
    requests: dict[Buffer, Counter[Request]] = {}
    places: dict[Buffer, Loc | None] = {
        stmt.buffer: stmt.loc for stmt in visit.walk(body) if isinstance(stmt, ir.Allocate)
    }
    for buffer, request, times in _requests(body, None, 1, ctx):
        requests.setdefault(buffer, Counter())[request] += times
    # A GEMM loads from the same places in each step along K, so their arithmetic leaves that loop.
    multiplies = visit.calls(body, Trait.MMA)
    for buffer, offset in ctx.offsets.items():
        made = requests.get(buffer, Counter())
        choices: list[Swizzle | Panels | None] = [*ctx.async_tiles.get(buffer, [None, *_candidates(buffer)])]
        if isinstance(pin := buffer.layout, Panels):
            if buffer not in ctx.async_tiles or pin in choices:
                choices = [pin if pin.swizzled or buffer in ctx.async_tiles else None]
            else:
                text = f"`{buffer.name}` does not get its layout: TMA or wgmma needs another"
                ctx.remark("layout-declined", places.get(buffer), text)
        best, cycles = choices[0], _cycles(made, buffer, choices[0])
        toll = 0 if multiplies or buffer in ctx.async_tiles else _toll(made, buffer)
        ideal = sum(times * _phases(request.width * buffer.dtype.bytes) for request, times in made.items())
        for swizzle in filter(None, choices[1:]) if ctx.options.swizzle else ():
            if cycles > ideal and all(swizzle.unit >= request.width for request in made if request.whole):
                if (swizzled := _cycles(made, buffer, swizzle)) + (0 if best else toll) < cycles:
                    best, cycles = swizzle, swizzled
        if best:
            ctx.swizzles[buffer] = best
        conflicts = f"{cycles / ideal:.2g} times the conflict-free cycles" if cycles > ideal else "no bank conflicts"
        text = f"shared `{buffer.name}` {list(buffer.extents)} at byte {offset}: {best or 'dense'}; {conflicts}"
        ctx.remark("shared-layout", places.get(buffer), text)
    return body


def _toll(requests: Counter[Request], buffer: Buffer) -> int:
    """What a swizzle's arithmetic costs, in cycles. Where rows fit the banks evenly, most of it leaves the loops."""
    row = buffer.extents[-1] * buffer.dtype.bytes if buffer.extents else 1
    is_even = len(buffer.extents) < 2 or row % BANK_ROW_BYTES == 0 or BANK_ROW_BYTES % row == 0
    computed = [(request, times) for request, times in requests.items() if not request.whole]  # a copy's is hidden
    return 0 if is_even else sum(times * min(request.width, 2) for request, times in computed)


def _candidates(buffer: Buffer) -> Iterator[Swizzle]:
    line = BANK_ROW_BYTES // buffer.dtype.bytes
    if buffer.size > line and not buffer.addressed:
        pitch = buffer.extents[-1] & -buffer.extents[-1]
        for unit_bytes in (VECTOR_BYTES, 2 * VECTOR_BYTES, max(4, buffer.dtype.bytes)):
            unit = unit_bytes // buffer.dtype.bytes
            # The last suits rows whose length is no power of two: it is where they next begin a line.
            periods = [*(max(line, pitch << n) for n in range(4)), math.lcm(line, buffer.extents[-1])]
            for period in dict.fromkeys(periods):
                yield Swizzle(unit, line // unit, period)


def _requests(body: Body, vector: ir.For | None, times: int, ctx: Context) -> Iterator[tuple[Buffer, Request, int]]:
    for stmt in body:
        uses = [(node.buffer, node.indices) for node in visit.elements(*visit.operands(stmt))]
        if isinstance(stmt, ir.Store):
            uses.append((stmt.buffer, stmt.indices))
        for buffer, indices in uses:
            if buffer.scope == "shared":
                is_matrix = Trait.MATRIX_ACCESS in stmt.traits
                lanes = ir.static(vector.stop) or 1 if vector else 1
                width = min(lanes, vector_width(buffer, indices, vector.var, ctx)) if vector else 1
                width = VECTOR_BYTES // buffer.dtype.bytes if is_matrix else max(width, 1)
                threads = filter(None, [ctx.thread, *(role.thread for role in ctx.roles)])
                values = dict.fromkeys(threads, np.arange(WARP) % ctx.threads)
                offsets = np.full(WARP, index_values(dense_offset(buffer, indices, ctx), values))
                whole = is_matrix or (vector is not None and vector.kind == "async")
                yield buffer, Request(tuple(offsets.tolist()), width, whole), times * max(1, lanes // width)
        for inner in visit.bodies(stmt):
            if isinstance(stmt, ir.For) and stmt.kind in ("vector", "async"):
                yield from _requests(inner, stmt, times, ctx)
            elif isinstance(stmt, ir.For):
                yield from _requests(inner, vector, times * max(1, ir.static(stmt.stop) or _UNKNOWN_TRIPS), ctx)
            else:
                yield from _requests(inner, vector, times, ctx)


def _phases(access_bytes: int) -> int:
    """A warp's wide access is served in parts: half a warp at 8 bytes a lane, a quarter at 16."""
    return max(1, access_bytes // 4)


def _cycles(requests: Counter[Request], buffer: Buffer, swizzle: Swizzle | Panels | None) -> int:
    total = 0
    for (offsets, width, _), times in requests.items():
        piece = min(width, swizzle.unit) if swizzle else width
        phases = _phases(piece * buffer.dtype.bytes)
        lanes = WARP // phases
        moved = [swizzle.apply(offset, xor) for offset in offsets] if swizzle else offsets
        units = [offset * buffer.dtype.bytes // (4 * phases) for offset in moved]
        for start in range(0, WARP, lanes):
            total += (
                times * (width // piece) * max(Counter(u % lanes for u in set(units[start : start + lanes])).values())
            )
    return total
