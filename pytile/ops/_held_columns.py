"""Columns that are too long for a block, held in the shared memory of several while they are summarised.

So they are read once. All blocks of the launch run at once, in teams. A team takes one group of columns after another,
with a slab of it for each block. Each block publishes its slab's summaries, and merges those of a few columns. It waits
for the rest only after it has summarised its next slab, and meanwhile a third is on its way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops import _folds
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, ceil_power_of_two
from pytile.ops._chains import Variables
from pytile.ops._compile import compile_lazily
from pytile.ops._folds import Fold
from pytile.ops._links import decoded, link_words, load_words, peek, publish
from pytile.ops._scan_operations import State
from pytile.ops._slabs import STRIP_BYTES, THREADS, WARPS, Shape, Slab
from pytile.target import Target

_RESIDENT_BLOCKS, _STAGES = 2, 3
_LARGEST_TEAM = 64  # in every turn a team waits for its slowest block; with 128, reading twice is faster
_FEWEST_TURNS = 2  # of a slab, where the array is too small to fill the GPU
_BESIDE = 3 * THREADS  # numbers in a block's shared memory, beside its slabs and its warps' summaries


@lru_cache(REMEMBERED_SHAPES)
def plan_held(fold: Fold, lines: Lines, dtype: DType, target: Target, sm_count: int) -> tuple[Any, ...] | None:
    """A kernel and the scalars that it takes before the flat arrays, if a team can hold such columns."""
    (outer, length, inner), blocks = lines, _RESIDENT_BLOCKS * sm_count
    for row_bytes in (STRIP_BYTES, STRIP_BYTES // 2):
        shape = Shape.of(lines, dtype, row_bytes)
        numbers = WARPS * shape.lines * len(fold.empty) + _BESIDE
        room = target.shared_bytes_among(_RESIDENT_BLOCKS) - numbers * dtypes.accumulator(dtype).bytes
        shape = shape.within(room // (_STAGES * fold.operands))
        if length <= shape.steps * min(blocks, _LARGEST_TEAM):
            break
        if shape.is_skewed:  # a quarter of a narrower strip would be its halo
            return None
    else:
        return None
    groups = outer * shape.strips(inner)
    teams = T.ceildiv(groups, T.ceildiv(groups, blocks // T.ceildiv(length, shape.steps)))
    turns = T.ceildiv(length, min(blocks // teams, _LARGEST_TEAM) * shape.turn)
    steps = min(max(turns, _FEWEST_TURNS) * shape.turn, shape.steps)
    chunks = T.ceildiv(length, steps)
    kernel = _kernel(fold, shape, ceil_power_of_two(chunks), shape.index_dtype(lines))
    return kernel, teams, groups, chunks, steps, length, inner // shape.unit


@cache
def _kernel(fold: Fold, shape: Shape, fan: int, index: DType) -> Any:
    """A team has up to `fan` blocks. The array's `width` is in the shape's units."""
    size, lines, state = T.dynamic("size"), shape.lines, fold.state(shape.dtype)
    kinds, merged, words = fold.tensors(shape.dtype, size), max(min(2 * lines // fan, lines), 1), link_words(*state)

    @T.prim_func
    def held_columns(
        teams: T.int32, groups: index, chunks: T.int32, steps: T.int32, length: index, width: index, **tensors: kinds
    ) -> None:
        *operands, y = tensors.values()
        teams, chunks = T.max(teams, 1), T.clamp(chunks, 1, fan)
        # A block's link has its turn for a state. There are two, since the last turn's may not have been read yet.
        own_links = T.alloc_global((teams * chunks, 2, lines * words), T.uint64)
        group_links = T.alloc_global((groups, lines * words), T.uint64)
        with T.Kernel(teams * chunks, threads=THREADS) as block:
            T.annotate_min_blocks_per_sm(_RESIDENT_BLOCKS)
            team, chunk = divmod(block, chunks)
            turns, is_merger = T.int32(T.ceildiv(groups - team, teams)), chunk * merged < lines
            rings = [T.alloc_shared((_STAGES, shape.steps * shape.pitch), shape.dtype) for _ in operands]
            parts = [T.alloc_shared((WARPS, lines), each) for each in state]

            def group_of(turn: Any) -> Any:
                return T.clamp(team + index(turn) * teams, 0, T.max(groups - 1, 0))

            def slab_of(turn: Any) -> tuple[Slab, list[Any]]:
                slab = Slab(shape, size, length, width * shape.unit, steps, group_of(turn), chunk)
                return slab, [ring[turn % _STAGES, :] for ring in rings]

            def fetch(turn: Any) -> None:
                if turn < turns:
                    slab, tiles = slab_of(turn)
                    slab.fetch(operands, tiles)
                T.ptx_commit_group()

            def of_peers(turn: Any) -> _Awaited:
                def link(line: Any, other: Any) -> tuple[Any, ...]:
                    is_wanted = (other < chunks) & (turn < turns) & is_merger
                    return team * chunks + other, chunk * merged + line, T.Select(is_wanted, turn + 1, 0)

                return _Awaited(own_links[:, turn % 2, :], (merged, fan), link, fold, state)

            def of_group(turn: Any) -> _Awaited:
                return _Awaited(
                    group_links, (lines,), lambda line: (group_of(turn), line, T.int32(turn >= 0)), fold, state
                )

            for turn in T.serial(2):
                fetch(turn)
            T.clear(own_links[block, :, :])
            for turn in T.serial(chunk, turns, chunks):
                T.clear(group_links[group_of(turn), :])
            T.sync_grid()
            for turn in T.serial(turns + 1):
                T.ptx_wait_group(1)
                if turn < turns:
                    slab, tiles = slab_of(turn)
                    slab.finish(operands, tiles)
                    _folds.absorb(fold, slab, tiles, parts)
                wholes = of_group(turn - 1)
                if turn < turns:
                    for line in T.Parallel(lines, coalesced_width=1):
                        publish(
                            own_links[:, turn % 2, :], block, line, *_folds.total(fold, parts, line), state=turn + 1
                        )
                if turn > 0:
                    ready = [T.alloc_shared(lines, each) for each in state]
                    wholes.put(ready, fold.prepare)
                    _folds.transform(fold, *slab_of(turn - 1), ready)
                peers = of_peers(turn)
                if turn > 0:
                    slab, tiles = slab_of(turn - 1)
                    slab.store(tiles[0], y)
                fetch(turn + 2)
                if turn < turns and is_merger:
                    found = [T.alloc_fragment((merged, fan), each) for each in state]
                    peers.put(found)
                    totals = T.associative_reduce(tuple(found), 1, fold.merge)
                    for line in T.Parallel(merged):
                        publish(group_links, group_of(turn), chunk * merged + line, *[each[line] for each in totals])
            T.ptx_wait_group(0)

    return compile_lazily(held_columns)


class _Awaited:
    """A tile of summaries. For each, `link` gives a row and a column of the `links`, and the state to wait for.

    For state 0 it is the empty one. A first try is made at once, and is in flight until `put`.
    """

    def __init__(
        self, links: Any, shape: tuple[int, ...], link: Callable[..., Any], fold: Fold, state: Sequence[DType]
    ) -> None:
        self._links, self._shape, self._link, self._fold, self._state = links, shape, link, fold, state
        self._words = [T.alloc_fragment(shape, T.uint64) for _ in range(link_words(*state))]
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
            if wanted > 0:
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
