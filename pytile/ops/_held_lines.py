"""Lines that are too long for a block, held in the shared memory of many while they are summarised.

So they are read once. All blocks of the launch run at once, and take the slabs in turns. Each publishes its slab's
summaries; a few of those that share the lines merge them; and all wait for that. Meanwhile the other blocks on the
same SM, which have other lines, load and store.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import BackendError
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, ceil_power_of_two, index_dtype
from pytile.ops._chains import Variables
from pytile.ops._compile import compile_lazily
from pytile.ops._links import link_words, peek, publish
from pytile.ops._scan_operations import State
from pytile.ops._slabs import THREADS, WARPS, Columns, Row, Shape
from pytile.runtime.library import Array
from pytile.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Target

_RESIDENT_BLOCKS, _STRIP_BYTES, _PREFETCHED = 3, 256, 0.0
_BESIDE_BYTES = 1 << 10  # a block's shared memory, but for its slabs and its threads' summaries


class Fold(NamedTuple):
    """An operation on lines, in scalars. Each of the `batches` has some elements of one operand.

    `absorb(summary, *batches)` adds those to a summary, which begins as `empty`; `padding` adds nothing.
    `merge(*one, *other)` joins two summaries. `prepare(summary)` gives what `result(dtype, that, *elements)` needs.
    """

    operands: int
    padding: float
    empty: tuple[float, ...]
    absorb: Callable[..., State]
    merge: Callable[..., State]
    prepare: Callable[[State], State]
    result: Callable[..., Any]


def run_held(fold: Fold, lines: Lines, operands: Sequence[Array], result: Array) -> bool:
    """Whether the lines fit, and so have been done."""
    backend = backends.choose(result.device)
    if not (plan := _plan(fold, lines, result.dtype, backend.target, backend.sm_count)):
        return False
    kernel, *scalars = plan
    try:
        kernel(*scalars, *[each.argument((result.size,)) for each in (*operands, result)])
    except BackendError as error:
        if "COOPERATIVE_LAUNCH_TOO_LARGE" not in error.message:  # as where the process has only some of the SMs
            raise
        return False
    return True


@lru_cache(REMEMBERED_SHAPES)
def _plan(fold: Fold, lines: Lines, dtype: DType, target: Target, sm_count: int) -> tuple[Any, ...] | None:
    (outer, length, inner), vector, blocks = lines, VECTOR_BYTES // dtype.bytes, _RESIDENT_BLOCKS * sm_count
    room = target.shared_bytes_among(_RESIDENT_BLOCKS) - _BESIDE_BYTES
    summary = len(fold.empty) * dtypes.accumulator(dtype).bytes
    if inner == 1:
        width, unit, is_skewed, reach = 1, THREADS * vector, False, length + LINE_BYTES // dtype.bytes
        most = (room - THREADS * summary) // (dtype.bytes * fold.operands)
    else:
        width = max(min(_STRIP_BYTES // dtype.bytes, ceil_power_of_two(inner)), WARP)
        unit, is_skewed, reach = WARPS, inner * dtype.bytes % SECTOR_BYTES != 0, length
        most = (room - WARPS * width * summary) // ((width + vector * is_skewed) * dtype.bytes * fold.operands)
    shape = Shape(dtype, most := most // unit * unit, width, is_skewed)
    groups = outer * shape.strips(inner)
    if reach > most * blocks or not most:
        return None
    chunks = max(T.ceildiv(reach, most), min(blocks // groups, reach // (8 * unit)))
    steps = T.ceildiv(reach, chunks * unit) * unit
    chunks, index = T.ceildiv(reach, steps), index_dtype(outer * length * inner + 2 * most * (inner + width))
    kernel = _kernel(fold, shape, ceil_power_of_two(chunks), index)
    return (
        kernel,
        min(blocks, groups * chunks),
        groups,
        chunks,
        steps,
        length,
        inner if is_skewed or width == 1 else inner // vector,
    )


@cache
def _kernel(fold: Fold, shape: Shape, fan: int, index: DType) -> Any:
    """A group of lines has up to `fan` chunks. The array's `width` is in vectors, unless its slabs are skewed."""
    size, dtype, lines = T.dynamic("size"), shape.dtype, shape.lines
    kinds = {f"x{number}": T.Tensor((size,), dtype) for number in range(fold.operands)} | {
        "y": T.Tensor((size,), dtype)
    }
    state, merged = (dtypes.accumulator(dtype),) * len(fold.empty), max(min(2 * lines // fan, lines), 1)
    words = lines * link_words(*state)

    @T.prim_func
    def held_lines(
        blocks: T.int32, groups: index, chunks: T.int32, steps: T.int32, length: index, width: index, **tensors: kinds
    ) -> None:
        *operands, y = tensors.values()
        blocks, chunks, inner = (
            T.max(blocks, 1),
            T.clamp(chunks, 1, fan),
            width if shape.is_skewed else width * shape.vector,
        )
        tasks = groups * chunks
        # A block's own link is in the state of its turn. It is free again once the block has its lines' summaries.
        own_links, group_links = T.alloc_global((blocks, words), T.uint64), T.alloc_global((groups, words), T.uint64)

        def slab_of(task: Any) -> Any:
            return (Row if lines == 1 else Columns)(shape, size, length, inner, steps, *divmod(task, chunks))

        with T.Kernel(blocks, threads=THREADS) as block:
            T.annotate_min_blocks_per_sm(_RESIDENT_BLOCKS)
            T.clear(own_links[block, :])
            for group in T.serial(block, groups, blocks):
                T.clear(group_links[group, :])
            for task in T.serial(block, tasks, blocks):
                slab, (group, chunk) = slab_of(task), divmod(task, chunks)
                tiles = [slab.fetch(x) for x in operands]
                if task < blocks:
                    T.sync_grid()
                for x, tile in zip(operands, tiles):
                    slab.finish(x, tile, fold.padding)

                parts = [T.alloc_shared((slab.sharers, lines), each) for each in state]
                for thread in T.Parallel(THREADS, coalesced_width=1):
                    summaries = [Variables(state, fold.empty) for _ in list(range(slab.own))]

                    def absorb(batches: Any, summaries: Any = summaries) -> tuple[()]:
                        for summary, batch in zip(summaries, batches):
                            summary.set(fold.absorb(summary.get(), *batch))
                        return ()

                    slab.walk(thread, tiles, absorb)
                    for line, summary in enumerate(summaries):
                        for part, value in zip(parts, summary.get()):
                            part[slab.place_of(thread, line)] = value
                totals = T.associative_reduce(tuple(parts), 0, fold.merge)
                for line in T.Parallel(lines):
                    publish(own_links, block, line, *[each[line] for each in totals], state=task // blocks + 1)
                if _PREFETCHED and task + blocks < tasks:
                    for x in operands:
                        slab_of(task + blocks).prefetch(x, _PREFETCHED)

                if chunk * merged < lines:
                    found = [T.alloc_fragment((merged, fan), each) for each in state]
                    for line, other in T.Parallel(merged, fan, coalesced_width=1):
                        turn, peer = divmod(group * chunks + other, blocks)
                        wanted = T.int32(turn + 1) if other < chunks else 0
                        for tile, value in zip(
                            found, _awaited(own_links, peer, chunk * merged + line, wanted, fold, state)
                        ):
                            tile[line, other] = value
                    wholes = T.associative_reduce(tuple(found), 1, fold.merge)
                    for line in T.Parallel(merged):
                        publish(group_links, group, chunk * merged + line, *[each[line] for each in wholes])
                ready = [T.alloc_shared(lines, each) for each in state]
                for line in T.Parallel(lines, coalesced_width=1):
                    for tile, value in zip(ready, fold.prepare(_awaited(group_links, group, line, 1, fold, state))):
                        tile[line] = value

                for thread in T.Parallel(THREADS, coalesced_width=1):
                    needed = [
                        [T.bind(each[slab.place_of(thread, line)[1]]) for each in ready]
                        for line in list(range(slab.own))
                    ]

                    def transform(batches: Any, needed: Any = needed) -> list[list[Any]]:
                        return [
                            [fold.result(dtype, its, *at) for at in zip(*batch)] for its, batch in zip(needed, batches)
                        ]

                    slab.walk(thread, tiles, transform)
                slab.store(tiles[0], y)

    return compile_lazily(held_lines)


@T.macro
def _awaited(links: Any, row: Any, line: Any, wanted: Any, fold: Fold, state: Sequence[DType]) -> State:
    """A link's summary once it is in the `wanted` state. For state 0 it gives the empty one at once."""
    summary, found = Variables(state, fold.empty), T.alloc_var(T.int32)
    while found != wanted:
        seen, values = peek(links, row, line, state)
        found = seen
        summary.set(values)
    return summary.get()
