"""How blocks meet the lines of an array, for operations that summarise each line and then transform it.

A line that fits in registers is read once. A longer one is cut into chunks, and each chunk is read by
two blocks. The first summarises it, and that of a line's last chunk also merges the summaries. The second
starts a little later, while the chunk is still in L2, and transforms it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, rounded_up
from pytile.ops._links import draw_ticket, empty_links, publish, receive
from pytile.target import WARP

_STRIP = 32  # columns of a tile, when the axis is not the last
_PER_THREAD = 32  # elements
_GATHERED, _MOST_HELD, _CHUNK = 4096, 32768, 8192  # float32 elements of a tile
_SHORT = 64  # the longest unaligned rows that a thread takes alone
_LAG_BYTES = 6 << 20  # between the two reads, beyond a line's own: with less the second waits, with more it misses L2

Element = Callable[[Any, Any, Any], Any]  # a value for each point of a tile


class Plan(NamedTuple):
    tile: Lines
    threads: int
    whole: bool = True  # a tile spans its lines
    staged: bool = False  # its short rows pass through shared memory, so that vectors can span them


@lru_cache(REMEMBERED_SHAPES)
def kernel_for(factory: Any, lines: Lines, dtype: DType, *more: object, tiles: int = 1) -> Any:
    """The kernel that `factory` makes for these lines, if it holds that many `tiles` in registers."""
    plan, kind = _plan(lines, dtype, tiles), lines.kind(_STRIP)
    return factory(dtype, *more, Lines(0, lines.length, 1) if plan.staged else kind, plan)


def _plan(lines: Lines, dtype: DType, tiles: int) -> Plan:
    inner, length = min(lines.inner, _STRIP), rounded_up(lines.length)
    words = dtypes.accumulator(dtype).bytes // 4 * tiles
    if length * inner * words > _MOST_HELD:
        return Plan(Lines(1, _CHUNK // (inner * words // tiles) // 16 * 16, inner), _CHUNK // _PER_THREAD, whole=False)
    if lines.has_short_odd_rows(dtype, _SHORT // words):
        rows = 128 * max(1, _PER_THREAD // (lines.length * words))
        return Plan(Lines(rows, lines.length, 1), 128, staged=True)
    outer = 1 if lines.outer == 1 else 1 << max(1, _GATHERED // (length * inner * words)).bit_length() - 1
    warps = -(-outer * length * inner * words // (WARP * _PER_THREAD))
    return Plan(Lines(outer, length, inner), WARP * (warps if outer == 1 else 1 << (warps - 1).bit_length()))


class Walk:
    """One block's tile of the lines. Its fragments are in the dtype that sums are carried in."""

    def __init__(self, kind: Lines, plan: Plan, dtype: DType, group: Any, chunk: Any) -> None:
        _, self.length, inner = kind.symbolic()
        self.plan, self.wide, strips = plan, dtypes.accumulator(dtype), T.ceildiv(inner, plan.tile.inner)
        self.dtype, self.tile, self.kept = dtype, plan.tile, (plan.tile.outer, plan.tile.inner)
        self.origin = group // strips * plan.tile.outer, chunk * plan.tile.length, group % strips * plan.tile.inner

    def fragment(self, element: Element | None = None) -> Any:
        """A tile of these values; without any, one value for each line."""
        return T.alloc_fragment(self.kept, self.wide) if element is None else _filled(self, element)

    def sums(self, element: Element) -> Any:
        """Each line's sum of these values."""
        T.reduce_sum(self.fragment(element), total := self.fragment(), dim=1)
        return total

    def along(self, vector: Any) -> Element:
        """The values of a tensor with one for each position in a line."""
        if not self.plan.staged:
            return lambda o, i, c: vector[self.origin[1] + i]
        T.copy(vector, held := T.alloc_shared(vector.shape, vector.dtype))
        return lambda o, i, c: held[i]

    def load(self, tensor: Any, padding: float) -> Any:
        first, start, column = self.origin
        if self.plan.staged:
            T.copy(tensor[self.origin], held := T.alloc_shared(self.tile, tensor.dtype))
            return self.fragment(lambda *at: held[at])
        return self.fragment(lambda o, i, c: _padded(tensor, first + o, start + i, column + c, self.length, padding))


@T.macro
def _padded(tensor: Any, o: Any, i: Any, c: Any, length: Any, padding: float) -> Any:
    return tensor[o, i, c] if not padding or i < length else padding


@T.macro
def _filled(walk: Walk, element: Element) -> Any:
    tile = T.alloc_fragment(walk.tile, walk.wide)
    for o, i, c in T.Parallel(*walk.tile):
        tile[o, i, c] = element(o, i, c)
    return tile


@T.macro
def _store(walk: Walk, tensor: Any, element: Element) -> None:
    target = T.alloc_shared(walk.tile, tensor.dtype) if walk.plan.staged else tensor
    first, start, column = (0, 0, 0) if walk.plan.staged else walk.origin
    for o, i, c in T.Parallel(*walk.tile):
        target[first + o, start + i, column + c] = element(o, i, c)
    if walk.plan.staged:
        T.copy(target, tensor[walk.origin])


def add_up(parts: Sequence[Any], merged: Sequence[Any]) -> None:
    for part, total in zip(parts, merged, strict=True):
        T.reduce_sum(part, total, dim=1)


class Operation(NamedTuple):
    """`summarise(walk, *tiles)` gives `summaries` fragments; `transform(walk, *tiles, *those)` gives an `Element`.

    `merge(parts, merged)` folds the summaries of a line's chunks, which lie along axis 1 of each of `parts`.
    `padding` stands for the elements past a line's end, and is the first summary of none; the others are 0.
    """

    summarise: Callable[..., Sequence[Any]]
    transform: Callable[..., Element]
    summaries: int = 1
    merge: Callable[[Sequence[Any], Sequence[Any]], None] = add_up
    padding: float = 0


@T.macro
def over_lines(kind: Lines, plan: Plan, operation: Operation, inputs: Sequence[Any], result: Any) -> None:
    outer, length, inner = kind.symbolic()
    groups = T.ceildiv(outer, plan.tile.outer) * T.ceildiv(inner, plan.tile.inner)
    if plan.whole:
        with T.Kernel(groups, threads=plan.threads) as group:
            walk = Walk(kind, plan, result.dtype, group, 0)
            tiles = [walk.load(tensor, operation.padding) for tensor in inputs]
            _store(walk, result, operation.transform(walk, *tiles, *operation.summarise(walk, *tiles)))
        return

    chunks, wide = T.ceildiv(length, plan.tile.length), dtypes.accumulator(result.dtype)
    # A group has a row of links for each chunk's summaries, and then one for the merged ones.
    links, counter = empty_links((groups, chunks + 1, operation.summaries * plan.tile.inner), wide)
    tasks = groups * chunks
    lag = T.min(chunks + _LAG_BYTES // (math.prod(plan.tile) * result.dtype.bytes * len(inputs)), tasks)
    with T.Kernel(2 * (tasks + lag), threads=plan.threads):
        ticket = draw_ticket(counter, 2 * (tasks + lag))
        is_second = ticket % 2 == 1
        task = ticket // 2 - (lag if is_second else 0)
        if 0 <= task < tasks:
            group, chunk = divmod(task, chunks)
            walk, own = Walk(kind, plan, result.dtype, group, chunk), links[group, :, :]
            tiles = [walk.load(tensor, operation.padding) for tensor in inputs]
            if is_second:
                merged = _receive(walk, operation, own, 1, lambda i: chunks)
                summaries = [walk.fragment() for _ in merged]
                for part, summary in zip(merged, summaries):
                    T.copy(part[0, :, :], summary)
                _store(walk, result, operation.transform(walk, *tiles, *summaries))
            else:
                _publish(walk, own, chunk, operation.summarise(walk, *tiles))
                if chunk == chunks - 1:
                    _merge(walk, operation, own, chunks)


@T.macro
def _publish(walk: Walk, links: Any, row: Any, summaries: Sequence[Any]) -> None:
    for number, summary in enumerate(summaries):
        for o, c in T.Parallel(*walk.kept):
            publish(links, row, number * walk.tile.inner + c, summary[o, c])


@T.macro
def _receive(walk: Walk, operation: Operation, links: Any, rows: int, row_of: Callable[[Any], Any]) -> list[Any]:
    """The summaries in some rows of links, along axis 1 of shared tiles. A negative row gives those of no elements."""
    columns = walk.tile.inner
    parts = [T.alloc_shared((1, rows, columns), walk.wide) for _ in range(operation.summaries)]
    for i, c in T.Parallel(rows, columns, coalesced_width=1):
        for number, part in enumerate(parts):
            nothing = walk.wide(0 if number else operation.padding)
            part[0, i, c] = receive(links, row_of(i), number * columns + c, nothing)[1]
    return parts


@T.macro
def _merge(walk: Walk, operation: Operation, links: Any, chunks: Any) -> None:
    """Fold the chunks' summaries a stretch at a time, each with the result so far in a last row of its own."""
    rows, merged = walk.plan.threads // walk.tile.inner, [walk.fragment() for _ in range(operation.summaries)]
    for first in T.serial(0, chunks, rows):

        def row_of(i: Any) -> Any:
            return first + i if i < rows and first + i < chunks else -1

        parts = _receive(walk, operation, links, rows + 1, row_of)
        if first > 0:
            for part, summary in zip(parts, merged):
                T.copy(summary, part[:, rows, :])
        operation.merge(parts, merged)
    _publish(walk, links, chunks, merged)
