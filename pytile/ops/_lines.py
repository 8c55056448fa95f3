"""Operations that summarise each line of an array and then transform it.

A line that fits in registers is read once. A longer one is cut into chunks, which are read twice. Each block
summarises one chunk, and then transforms an earlier one, which is still in L2 and whose line is summarised by now.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines
from pytile.ops._links import draw_ticket, empty_links, publish, receive
from pytile.ops._walk import Element, LinesPlan, Walk, choose_plan, count_chunks, walk_of

# Between a chunk's two reads lie its line's bytes and some more. With fewer the second read waits, and with more than
# fit in L2, beside as many that are written, it goes to memory.
_LEAST_LAG, _MOST_LAG, _IN_CACHE = 4 << 20, 6 << 20, 8 << 20
_FEWEST_MERGED = 8


@lru_cache(REMEMBERED_SHAPES)
def kernel_for(
    factory: Any, lines: Lines, dtype: DType, *more: object, tiles: int = 1, device: int | None = None
) -> tuple[Any, tuple[int, ...]]:
    """The kernel that `factory` makes for these lines, if it holds that many `tiles`, and its arguments' shape."""
    plan = choose_plan(lines, dtype, tiles, device)
    return factory(dtype, *more, plan), plan.shape(lines)


def add_up(parts: Sequence[Any], merged: Sequence[Any]) -> None:
    for part, total in zip(parts, merged, strict=True):
        T.reduce_sum(part, total, dim=1)


class Operation(NamedTuple):
    """`summarise(walk, *tiles)` gives `summaries` fragments; `transform(walk, *tiles, *those)` gives an `Element`.

    `merge(parts, merged)` combines the summaries of a line's chunks, which lie along axis 1 of each of `parts`.
    `padding` stands for the elements past a line's end, and is the first summary of none; the others are 0.
    `weight` has a value for each position in a line, which `walk.weight` gives as an `Element`; without it, 1.
    """

    summarise: Callable[..., Sequence[Any]]
    transform: Callable[..., Element]
    summaries: int = 1
    merge: Callable[[Sequence[Any], Sequence[Any]], None] = add_up
    padding: float = 0
    weight: Any = None


@T.macro
def over_lines(plan: LinesPlan, operation: Operation, inputs: Sequence[Any], result: Any, length: Any) -> None:
    outer, length, inner = extents = plan.extents(result, length)
    groups, dtype = T.ceildiv(outer, plan.tile.outer) * T.ceildiv(inner, plan.tile.inner), result.dtype
    if plan.whole:
        with T.Kernel(groups, threads=plan.threads) as group:
            walk = walk_of(plan, extents, result, operation.weight, group, 0)
            fetched = [walk.fetch(tensor) for tensor in inputs]
            tiles = [walk.read(each, operation.padding) for each in fetched]
            walk.write(result, operation.transform(walk, *tiles, *operation.summarise(walk, *tiles)), fetched[0])
        return

    chunks = count_chunks(plan, length, dtype)
    tree, tasks = _Tree(chunks, max(plan.threads // plan.tile.inner, _FEWEST_MERGED)), groups * chunks
    links, counter = empty_links(
        (groups, tree.root + 1, operation.summaries * plan.tile.inner), dtypes.accumulator(dtype)
    )
    size = int(math.prod(plan.tile) * dtype.bytes * len(inputs) / plan.l2_share)  # it fills a smaller L2 sooner
    lag = T.min(T.clamp(_IN_CACHE // size, chunks + _LEAST_LAG // size, chunks + _MOST_LAG // size), tasks)
    with T.Kernel(tasks + lag, threads=plan.threads):
        ticket = draw_ticket(counter, tasks + lag)
        group, chunk = divmod(T.max(T.min(ticket, tasks - 1), 0), chunks)
        earlier_group, earlier_chunk = divmod(T.max(ticket - lag, 0), chunks)
        new = walk_of(plan, extents, result, operation.weight, group, chunk)
        earlier = walk_of(plan, extents, result, operation.weight, earlier_group, earlier_chunk)
        fetched = [new.fetch(tensor) for tensor in inputs]
        again = [earlier.fetch(tensor, is_last=True) for tensor in inputs]
        if ticket < tasks:
            summaries = operation.summarise(new, *(new.read(each, operation.padding) for each in fetched))
            _publish(new, links[group, :, :], chunk, summaries)
            _merge(new, operation, links[group, :, :], tree, chunk)
        if ticket >= lag:
            tiles = [earlier.read(each, None) for each in again]  # before the wait, or ptxas loads them one by one
            merged = _receive(earlier, operation, links[earlier_group, :, :], tree.root, 1, 1)
            summaries = [earlier.fragment() for _ in merged]
            for part, summary in zip(merged, summaries):
                T.copy(part[0, :, :], summary)
            earlier.write(result, operation.transform(earlier, *tiles, *summaries), again[0])


class _Tree(NamedTuple):
    """A line's rows of links: one for each chunk, then level by level one for each `fan` of the level below."""

    chunks: Any
    fan: int

    @property
    def root(self) -> Any:
        """The row of the whole line's summaries. Rounding up at most doubles a level."""
        return self.chunks + 2 * self.chunks // (self.fan - 1)


@T.macro
def _publish(walk: Walk, links: Any, row: Any, summaries: Sequence[Any]) -> None:
    for number, summary in enumerate(summaries):
        for o, c in T.Parallel(*walk.kept):
            publish(links, row, number * walk.tile.inner + c, summary[o, c])


@T.macro
def _receive(walk: Walk, operation: Operation, links: Any, first: Any, count: Any, rows: int) -> list[Any]:
    """The summaries in `count` rows of links, along axis 1 of shared tiles. The other `rows` get those of nothing."""
    columns = walk.tile.inner
    parts = [T.alloc_shared((1, rows, columns), walk.wide) for _ in range(operation.summaries)]
    for i, which, c in T.Parallel(rows, len(parts), columns, coalesced_width=1):
        nothing = walk.wide(operation.padding) if which == 0 else walk.wide(0)
        value = receive(links, first + i if i < count else -1, which * columns + c, nothing)[1]
        for number, part in enumerate(parts):
            if which == number:
                part[0, i, c] = value
    return parts


@T.macro
def _merge(walk: Walk, operation: Operation, links: Any, tree: _Tree, chunk: Any) -> None:
    """The block that has published the last row of a node merges the node, and so on up the tree."""
    level, count, node = (T.alloc_var(chunk.dtype, init=value) for value in (0, tree.chunks, chunk))
    while count > 0 and (node % tree.fan == tree.fan - 1 or node == count - 1):
        parts = _receive(walk, operation, links, level + node - node % tree.fan, node % tree.fan + 1, tree.fan)
        merged = [walk.fragment() for _ in parts]
        operation.merge(parts, merged)
        level += count
        node //= tree.fan
        count = T.ceildiv(count, tree.fan) if count > tree.fan else 0
        _publish(walk, links, level + node if count > 0 else tree.root, merged)
