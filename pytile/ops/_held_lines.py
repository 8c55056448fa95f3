"""Lines that are too long for a block, held in the shared memory of many while they are summarised.

So they are read once. All blocks of the launch run at once, in teams. A team takes one group of lines after another,
with a slab of it for each block. Each block publishes its slab's summaries; some of them merge those, a few lines each;
and all wait for that. Meanwhile the next slabs are on their way. With three stages, a block also puts off the wait
until it has summarised its next slab.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import pytile.language as T
from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import BackendError
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, ceil_power_of_two, index_dtype
from pytile.ops._chains import Variables
from pytile.ops._compile import compile_lazily
from pytile.ops._links import decoded, link_words, load_words, peek, publish
from pytile.ops._scan_operations import State
from pytile.ops._slabs import THREADS, Columns, Row, Shape, Slab
from pytile.runtime.library import Array
from pytile.target import LINE_BYTES, SECTOR_BYTES, VECTOR_BYTES, WARP, Target

_RESIDENT_BLOCKS = 2
_LAYOUTS = (256, 3), (128, 3), (128, 2)  # the bytes of a strip's row, and the stages; the first that fits is taken
_EARLY = True
_FEWEST_TURNS = 2  # of a slab, where the array is too small to fill the GPU
_BESIDE = 3 * THREADS  # numbers in a block's shared memory, beside its slabs and its threads' summaries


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
    plan = _plan(fold, lines, result.dtype, backend.target, backend.sm_count)
    if not plan or any(each.address % VECTOR_BYTES for each in operands):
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
    """A kernel, and the scalars that it takes before the flat arrays."""
    (outer, length, inner), blocks = lines, _RESIDENT_BLOCKS * sm_count
    is_skewed = inner > 1 and inner * dtype.bytes % SECTOR_BYTES != 0
    reach = length + LINE_BYTES // dtype.bytes if inner == 1 else length
    for row_bytes, stages in _LAYOUTS:
        width = 1 if inner == 1 else max(min(row_bytes // dtype.bytes, ceil_power_of_two(inner)), WARP)
        shape = Shape(dtype, 0, width, is_skewed)
        numbers = shape.sharers * width * len(fold.empty) + _BESIDE
        room = target.shared_bytes_among(_RESIDENT_BLOCKS) - numbers * dtypes.accumulator(dtype).bytes
        most = room // (stages * fold.operands * shape.pitch * dtype.bytes * shape.turn) * shape.turn
        if reach <= most * blocks:
            break
    else:
        return None
    groups = outer * shape.strips(inner)
    teams = T.ceildiv(groups, T.ceildiv(groups, blocks // T.ceildiv(reach, most)))
    steps = min(max(T.ceildiv(reach, blocks // teams * shape.turn), _FEWEST_TURNS) * shape.turn, most)
    chunks, index = T.ceildiv(reach, steps), index_dtype(outer * length * inner + 2 * most * (inner + width))
    kernel = _kernel(fold, shape._replace(steps=most), stages, ceil_power_of_two(chunks), index)
    return kernel, teams, groups, chunks, steps, length, inner if is_skewed else inner // shape.vector


@cache
def _kernel(fold: Fold, shape: Shape, stages: int, fan: int, index: DType) -> Any:
    """A team has up to `fan` blocks. The array's `width` is in vectors, unless its slabs are skewed."""
    size, dtype, lines, delay = T.dynamic("size"), shape.dtype, shape.lines, stages - 2
    kinds = dict.fromkeys([*(f"x{number}" for number in range(fold.operands)), "y"], T.Tensor((size,), dtype))
    state, merged = (dtypes.accumulator(dtype),) * len(fold.empty), max(min(2 * lines // fan, lines), 1)
    words = lines * link_words(*state)

    @T.prim_func
    def held_lines(
        teams: T.int32, groups: index, chunks: T.int32, steps: T.int32, length: index, width: index, **tensors: kinds
    ) -> None:
        *operands, y = tensors.values()
        teams, chunks = T.max(teams, 1), T.clamp(chunks, 1, fan)
        inner = width if shape.is_skewed else width * shape.vector
        # A block's link has its turn for a state. There are two, since the last turn's may not have been read yet.
        own_links = T.alloc_global((teams * chunks, 2, words), T.uint64)
        group_links = T.alloc_global((groups, words), T.uint64)
        with T.Kernel(teams * chunks, threads=THREADS) as block:
            T.annotate_min_blocks_per_sm(_RESIDENT_BLOCKS)
            team, chunk = divmod(block, chunks)
            turns = T.int32(T.ceildiv(groups - team, teams))
            rings = [T.alloc_shared((stages, shape.steps * shape.pitch), dtype) for _ in operands]
            parts = [T.alloc_shared((shape.sharers, lines), each) for each in state]

            def group_of(turn: Any) -> Any:
                return T.clamp(team + index(turn) * teams, 0, T.max(groups - 1, 0))

            def slab_of(turn: Any) -> tuple[Any, list[Any]]:
                slab = (Row if lines == 1 else Columns)(shape, size, length, inner, steps, group_of(turn), chunk)
                return slab, [ring[turn % stages, :] for ring in rings]

            def fetch(turn: Any) -> None:
                if turn < turns:
                    slab, tiles = slab_of(turn)
                    for x, tile in zip(operands, tiles):
                        slab.fetch(x, tile)
                T.ptx_commit_group()

            def summarise(turn: Any) -> None:
                slab, tiles = slab_of(turn)
                for x, tile in zip(operands, tiles):
                    slab.finish(x, tile, fold.padding)
                _absorb(fold, slab, tiles, parts)

            def announce(turn: Any) -> None:
                few = parts if lines > 1 else [each[None] for each in T.associative_reduce(tuple(parts), 0, fold.merge)]
                for line in T.Parallel(lines, coalesced_width=1):
                    total = _merged(fold, [[each[at, line] for each in few] for at in list(range(few[0].shape[0]))])
                    publish(own_links[:, turn % 2, :], block, line, *total, state=turn + 1)

            def of_peers(turn: Any) -> _Awaited:
                def link(line: Any, other: Any) -> tuple[Any, ...]:
                    is_wanted = (other < chunks) & (turn < turns) & (chunk * merged < lines)
                    return team * chunks + other, chunk * merged + line, T.Select(is_wanted, turn + 1, 0)

                return _Awaited(own_links[:, turn % 2, :], (merged, fan), link, fold, state, delay > 0 and _EARLY)

            def merge(turn: Any, awaited: _Awaited) -> None:
                if turn < turns and chunk * merged < lines:
                    found = [T.alloc_fragment((merged, fan), each) for each in state]
                    awaited.put(found)
                    wholes = T.associative_reduce(tuple(found), 1, fold.merge)
                    for line in T.Parallel(merged):
                        publish(group_links, group_of(turn), chunk * merged + line, *[each[line] for each in wholes])

            def of_group(turn: Any) -> _Awaited:
                def link(line: Any) -> tuple[Any, ...]:
                    return group_of(turn), line, T.int32(turn >= 0)

                return _Awaited(group_links, (lines,), link, fold, state, delay > 0 and _EARLY)

            def transform(turn: Any, awaited: _Awaited) -> None:
                ready = [T.alloc_shared(lines, each) for each in state]
                awaited.put(ready, fold.prepare)
                _apply(fold, *slab_of(turn), ready)

            for turn in T.serial(2):
                fetch(turn)
            T.clear(own_links[block, :, :])
            for turn in T.serial(chunk, turns, chunks):
                T.clear(group_links[group_of(turn), :])
            T.sync_grid()
            for turn in T.serial(turns + delay):
                T.ptx_wait_group(1)
                if turn < turns:
                    summarise(turn)
                wholes = of_group(turn - delay)
                if turn < turns:
                    announce(turn)
                if not delay:
                    merge(turn, of_peers(turn))
                if turn >= delay:
                    transform(turn - delay, wholes)
                peers = of_peers(turn)  # which loads nothing unless there is a delay
                if turn >= delay:
                    slab, tiles = slab_of(turn - delay)
                    slab.store(tiles[0], y)
                fetch(turn + 2)
                if delay:
                    merge(turn, peers)
            T.ptx_wait_group(0)

    return compile_lazily(held_lines)


def _merged(fold: Fold, summaries: Sequence[State]) -> State:
    half = len(summaries) // 2
    both = fold.merge(*_merged(fold, summaries[:half]), *_merged(fold, summaries[half:])) if half else summaries[0]
    return [T.bind(each) for each in both]


@T.macro
def _absorb(fold: Fold, slab: Slab, tiles: Sequence[Any], parts: Sequence[Any]) -> None:
    """Put each thread's summaries in `parts`."""

    def visit(summaries: Sequence[Variables], batches: Any) -> tuple[()]:
        for summary, batch in zip(summaries, batches):
            summary.set(fold.absorb(summary.get(), *batch))
        return ()

    for thread in T.Parallel(THREADS, coalesced_width=1):
        summaries = [Variables([part.dtype for part in parts], fold.empty) for _ in list(range(slab.own))]
        slab.walk(thread, tiles, partial(visit, summaries))
        for line, summary in enumerate(summaries):
            for part, value in zip(parts, summary.get()):
                part[slab.place_of(thread, line)] = value


@T.macro
def _apply(fold: Fold, slab: Slab, tiles: Sequence[Any], ready: Sequence[Any]) -> None:
    """Put the results in the first tile, given what has been prepared for each line."""

    def visit(prepared: Sequence[State], batches: Any) -> list[list[Any]]:
        dtype = slab.shape.dtype
        return [[fold.result(dtype, its, *at) for at in zip(*batch)] for its, batch in zip(prepared, batches)]

    for thread in T.Parallel(THREADS, coalesced_width=1):
        lines = [slab.place_of(thread, line)[1] for line in list(range(slab.own))]
        slab.walk(thread, tiles, partial(visit, [[T.bind(each[line]) for each in ready] for line in lines]))


class _Awaited:
    """A tile of summaries. For each, `link` gives a row and a column of the `links`, and the state to wait for.

    For state 0 it is the empty one. If it `is_early`, a first try is made at once, and is in flight until `put`.
    """

    def __init__(
        self,
        links: Any,
        shape: tuple[int, ...],
        link: Callable[..., Any],
        fold: Fold,
        state: Sequence[DType],
        is_early: bool,
    ) -> None:
        self._links, self._shape, self._link, self._fold, self._state = links, shape, link, fold, state
        self._words = [T.alloc_fragment(shape, T.uint64) for _ in range(link_words(*state) * is_early)]
        if is_early:
            self._try()

    @T.macro
    def _try(self) -> None:
        for point in T.Parallel(*self._shape, coalesced_width=1):
            row, column, wanted = self._link(*_as_tuple(point))
            for tile in self._words:
                tile[point] = 0
            if wanted > 0:
                for tile, word in zip(self._words, load_words(self._links, row, column, len(self._words))):
                    tile[point] = word

    @T.macro
    def put(self, tiles: Sequence[Any], prepare: Callable[[State], State] = list) -> None:
        for point in T.Parallel(*self._shape, coalesced_width=1):
            row, column, wanted = self._link(*_as_tuple(point))
            summary, found = Variables(self._state, self._fold.empty), T.alloc_var(T.int32)
            if self._words and wanted > 0:
                seen, values = decoded([tile[point] for tile in self._words], self._state)
                found = seen
                summary.set(values)
            while found < wanted:
                seen, values = peek(self._links, row, column, self._state)
                found = seen
                summary.set(values)
            for tile, value in zip(tiles, prepare(summary.get())):
                tile[point] = value


def _as_tuple(point: Any) -> tuple[Any, ...]:
    return point if isinstance(point, tuple) else (point,)
