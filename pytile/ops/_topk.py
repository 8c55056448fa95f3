"""The k greatest elements of each line, in order. Of equal ones the first comes first, so every run gives the same.

A short line is one `T.topk`. A long one is narrowed by radix selection to a few candidates, which are sorted; if there
are too few lines for the GPU, each is cut into chunks, and the same is done to the chunks' results. For more results
than a block can sort, sorted chunks are merged pair by pair.
"""

from __future__ import annotations

import operator
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import Lines, axis_of, ceil_power_of_two, dense, empty_like, require_flag, rounded_up, target_of
from pytile.ops._compile import compile_lazily
from pytile.runtime.library import Array

_MAX_SORTED = 4096  # elements that a block sorts at once
_SHORT = 2048  # a line up to this long is not worth narrowing, unless there are many and their merges are dear
_BLOCKS_FOR_AN_SM = 2
_DIGIT = 11  # bits of a key that one pass over a line decides
_MAX_CHUNK = 1 << 30


class TopK(NamedTuple):
    values: Any
    indices: Any


class Ranking(NamedTuple):
    """What all the kernels of a call are compiled for. A line is `strided` unless it lies along the last axis."""

    dtype: DType
    index: DType
    largest: bool
    strided: bool

    def key(self, x: Any) -> Any:
        """Greater for an element that comes earlier."""
        return T.sort_key(x) if self.largest else ~T.sort_key(x)

    def shape(self, length: str) -> tuple[Any, ...]:
        return T.dynamic("outer"), T.dynamic(length), T.dynamic("inner") if self.strided else 1

    def tensors(self, length: str) -> tuple[Any, Any]:
        """The annotations of some values and of their indices."""
        return T.Tensor(self.shape(length), self.dtype), T.Tensor(self.shape(length), self.index)


class Ranked(NamedTuple):
    """Values in the shape of `Lines`, and their indices in the caller's lines: None, if they are those lines."""

    values: Any
    indices: Any = None


def require_count(k: Any, length: Any) -> int:
    try:
        count = operator.index(k)
    except TypeError:
        count = -1
    if not 0 <= count <= length:
        raise ArgumentError(f"`k` must be an integer from 0 to {length}, the extent of `dim`, not {k!r}")
    return count


def run_topk(x: Any, k: int, dim: int, largest: bool) -> tuple[Any, Any]:
    array = dense(x, "x")
    lines, axis = Lines.along(array, dim), axis_of(len(array.shape), dim)
    k, index = require_count(k, lines.length), T.int64 if array.library.holds(T.int64) else T.int32
    if not array.shape and not k:
        raise ArgumentError("`k` must be 1 for an array with no axes")
    shape = tuple(k if at == axis else extent for at, extent in enumerate(array.shape))
    values, indices = empty_like(array, shape), empty_like(array, shape, index)
    ranking = Ranking(array.dtype, index, require_flag(largest, "largest"), lines.inner > 1)
    if values.size:
        result = Ranked(*(each.argument(lines._replace(length=k)) for each in (values, indices)))
        method = _by_merging if min(2 * k, lines.length) > _MAX_SORTED else _by_selection
        method(ranking, array, lines, k, result)
    return values.value, indices.value


def _scratch(ranking: Ranking, like: Array, lines: Lines) -> Ranked:
    return Ranked(*(empty_like(like, lines, dtype).argument() for dtype in (ranking.dtype, ranking.index)))


def _capacity(kept: int) -> int:
    """How many candidates are sorted. Room for more than are kept spares passes over the line."""
    return max(512, 2 * kept)


def _enough_blocks(array: Array) -> int:
    """A power of two, so that common counts of lines share them out evenly."""
    return 1 << (_BLOCKS_FOR_AN_SM * target_of(array).sm_count).bit_length() - 1


def _by_selection(ranking: Ranking, array: Array, lines: Lines, k: int, result: Ranked) -> None:
    source, count, kept = Ranked(array.argument(lines)), lines.outer * lines.inner, max(64, ceil_power_of_two(k))
    enough = _enough_blocks(array)
    short = _SHORT // 2 if k > 16 and count >= enough else _SHORT
    while lines.length > max(short, _capacity(kept)):
        chunks = min(-(-enough // count), lines.length // max(8192, 64 * k))
        chunks = max(chunks, -(-lines.length // _MAX_CHUNK))
        span, is_long = lines.length // chunks // 64 * 64, lines.length >= 16384
        threads = (512 if count * chunks >= enough else 1024) if is_long else 256
        lines = lines._replace(length=chunks * k)
        target = result if chunks == 1 else _scratch(ranking, array, lines)
        select_kernel(ranking, source.indices is not None, kept, threads)(*source, *target, k, chunks, span)
        if chunks == 1:
            return
        source = target
    _sort_chunks(ranking, source, result, lines, k, enough)


def _sort_chunks(ranking: Ranking, source: Ranked, target: Ranked, lines: Lines, k: int, enough: int) -> None:
    """Each thread gets many keys, which saves exchanges, unless that leaves too few blocks."""
    width, count = min(rounded_up(lines.length), _MAX_SORTED), lines.outer * lines.inner
    size = 4096 if count * lines.length >= 4096 * enough else 512
    rows = max(1, size // ceil_power_of_two(width))
    threads = 128 if size > 512 else max(128, ceil_power_of_two(width) // 8)
    kernel = tile_kernel(ranking, source.indices is not None, rows, width, min(ceil_power_of_two(k), width), threads)
    kernel(*source, *target, k)


def _by_merging(ranking: Ranking, array: Array, lines: Lines, k: int, result: Ranked) -> None:
    source, span = _scratch(ranking, array, lines), _MAX_SORTED
    _sort_chunks(ranking, Ranked(array.argument(lines)), source, lines, min(k, span), _enough_blocks(array))
    spare = _scratch(ranking, array, lines) if 2 * span < lines.length else result
    while span < lines.length:
        target = result if 2 * span >= lines.length else spare
        merge_kernel(ranking)(*source, *target, k, span)
        source, spare, span = target, source, 2 * span


@cache
def tile_kernel(ranking: Ranking, has_origins: bool, rows: int, width: int, kept: int, threads: int) -> Any:
    """Each chunk of `width` elements gives its first k, at the place where it starts."""
    (elements, origins), (results, places) = ranking.tensors("length"), ranking.tensors("count")

    @T.prim_func
    def topk_of_tiles(x: elements, origin: origins, values: results, indices: places, k: T.int32) -> None:
        outer, length, inner = ranking.shape("length")
        chunks = T.ceildiv(length, width) if width == _MAX_SORTED else 1
        with T.Kernel(T.ceildiv(outer * inner, rows) * chunks, threads=threads) as block:
            top, first = block // chunks * rows, block % chunks * width

            def at(i: Any, j: Any) -> tuple[Any, ...]:
                return (top + i) // inner, first + j, (top + i) % inner

            keys = T.alloc_fragment((rows, width), ranking.key(ranking.dtype(0)).dtype)
            for i, j in T.Parallel(rows, width):
                keys[i, j] = T.Select(first + j < length, ranking.key(x[at(i, j)]), 0)
            order = T.topk(keys, kept)[1]
            for i, j in T.Parallel(rows, kept):
                if j < k:
                    values[at(i, j)] = x[at(i, order[i, j])]
                    indices[at(i, j)] = origin[at(i, order[i, j])] if has_origins else first + order[i, j]

    return compile_lazily(topk_of_tiles)


@cache
def select_kernel(ranking: Ranking, has_origins: bool, kept: int, threads: int, per_thread: int = 16) -> Any:
    """Each chunk gives k results. The last also has what is left of the line after `chunks` of `span`."""
    (elements, origins), (results, places) = ranking.tensors("length"), ranking.tensors("count")
    step, capacity = per_thread * threads, _capacity(kept)

    @T.prim_func
    def topk_by_selection(
        x: elements, origin: origins, values: results, indices: places, k: T.int32, chunks: T.int32, span: T.int32
    ) -> None:
        outer, length, inner = ranking.shape("length")
        T.assume(span % 64 == 0 and 0 <= span <= length)
        with T.Kernel(inner, chunks, outer, threads=threads) as (c, chunk, o):
            first = chunk * span
            count = T.int32(span if chunk < chunks - 1 else length - first)
            narrow = ranking.key(ranking.dtype(0)).dtype
            wide = T.uint64 if narrow.bits > 32 else T.uint32

            def keys_from(start: Any, size: int = step) -> Any:
                return ranking.key(x[o, first + start : first + start + size, c]).astype(wide)

            # The k-th key is one of `inside` keys from `least` to `least + reach`, and `above` keys are greater.
            least, reach, above, inside, shift = wide(0), wide(narrow.max), T.int32(0), count, T.int32(narrow.bits)
            counts = T.alloc_shared((1 << _DIGIT,), T.int32)
            while above + inside > capacity and shift > 0:
                shift = T.max(shift - _DIGIT, 0)
                T.clear(counts)
                for start in range(0, count, step):
                    key = keys_from(start)
                    for j in T.Parallel(step):
                        offset = key[j] - least
                        if offset <= reach and j < count - start:
                            T.atomic_add(counts[T.int32(offset >> wide(shift) % wide.bits)], 1)
                at_least = counts.cumsum(0, reverse=True) + above
                digit = (at_least >= k).sum() - 1
                inside = counts[digit]
                above = T.where(at_least < k, at_least, above).max()
                least += wide(digit) << wide(shift)
                reach = (wide(1) << wide(shift)) - 1

            # A candidate's distance from the end breaks ties, and is greater than that of the padding.
            keys, distances = T.alloc_shared((capacity,), narrow), T.alloc_shared((capacity,), T.uint32)
            taken, all_fit = T.alloc_shared((1,), T.int32), above + inside <= capacity
            T.clear(keys)
            T.clear(distances)
            T.clear(taken)
            for start in range(0, count if all_fit or above > 0 else 0, step):
                key, lowest = keys_from(start), least + wide(not all_fit)
                for j in T.Parallel(step):
                    if key[j] >= lowest and j < count - start:
                        slot = T.atomic_add(taken[0], 1, return_prev=True)
                        keys[slot], distances[slot] = key[j], count - start - j

            # Otherwise the keys inside are all equal, and only the first of them are wanted.
            start = T.int32(0)
            while not all_fit and above < k and start < count:
                distance = count - start - T.arange(4 * threads)
                is_tie = (keys_from(start, 4 * threads) == least) & (distance > 0)
                rank = above + is_tie.astype(T.int32).cumsum(0)
                for j in T.Parallel(4 * threads):
                    if is_tie[j] and rank[j] <= k:
                        keys[rank[j] - 1], distances[rank[j] - 1] = least, distance[j]
                above, start = rank.max(), start + 4 * threads

            order = T.sort((keys, distances), descending=True, k=kept)[1]
            for j in T.Parallel(kept):
                if j < k:
                    place = first + count - T.int32(order[j])
                    values[o, chunk * k + j, c] = x[o, place, c]
                    indices[o, chunk * k + j, c] = origin[o, place, c] if has_origins else place

    return compile_lazily(topk_by_selection)


@cache
def merge_kernel(ranking: Ranking, threads: int = 256) -> Any:
    """A sorted run of up to k starts every `span` elements. Each element finds by bisection its place in a pair."""
    (elements, origins), (results, places) = ranking.tensors("length"), ranking.tensors("count")

    @T.prim_func
    def topk_by_merging(
        x: elements, origin: origins, values: results, indices: places, k: T.int64, span: T.int64
    ) -> None:
        outer, length, inner = ranking.shape("length")
        kept = T.min(k, span)
        with T.Kernel(T.ceildiv(kept, threads), T.ceildiv(length, span), outer * inner, threads=threads) as (
            b,
            run,
            line,
        ):
            o, c, place = line // inner, line % inner, b * threads + T.get_thread_binding()
            if place < T.min(kept, length - run * span):
                value, other = x[o, run * span + place, c], (run ^ 1) * span
                low, high = T.int64(0), T.min(kept, length - other)
                while low < high:
                    middle = (low + high) >> 1
                    key = ranking.key(x[o, other + middle, c])
                    if key > ranking.key(value) or (key == ranking.key(value) and run % 2 == 1):
                        low = middle + 1
                    else:
                        high = middle
                if place + low < k:
                    merged = o, run // 2 * 2 * span + place + low, c
                    values[merged], indices[merged] = value, origin[o, run * span + place, c]

    return compile_lazily(topk_by_merging)
