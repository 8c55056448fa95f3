"""A fold down columns that are too long for a block. They are held on chip if they can be, and else read twice.

Each of the two passes moves along whole rows, which DRAM is fastest at. The second starts with what L2 still has.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import pytile.language as T
from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import BackendError
from pytile.ops import _folds
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines
from pytile.ops._chains import Variables
from pytile.ops._compile import compile_lazily
from pytile.ops._folds import Fold
from pytile.ops._held_columns import plan_held
from pytile.ops._slabs import STRIP_BYTES, THREADS, WARPS, Shape, Slab
from pytile.runtime.library import Array
from pytile.target import VECTOR_BYTES, Target

_RESIDENT_BLOCKS, _WAVES = 4, 4
_MERGED = 8  # columns of which one block merges the summaries


def run_long_columns(fold: Fold, lines: Lines, operands: Sequence[Array], result: Array) -> bool:
    """Whether they have been done. That takes operands of the result's dtype, which start at whole vectors."""
    backend, dtype = backends.choose(result.device), result.dtype
    if any(each.address % VECTOR_BYTES or each.dtype is not dtype for each in operands):
        return False
    problem = fold, lines, dtype, backend.target, backend.sm_count
    flat = [each.argument((result.size,)) for each in (*operands, result)]
    if held := plan_held(*problem):
        try:
            held[0](*held[1:], *flat)
            return True
        except BackendError as error:
            if "COOPERATIVE_LAUNCH_TOO_LARGE" not in error.message:  # as where the process has only some of the SMs
                raise
    kernel, *scalars = _plan(*problem)
    kernel(*scalars, *flat)
    return True


@lru_cache(REMEMBERED_SHAPES)
def _plan(fold: Fold, lines: Lines, dtype: DType, target: Target, sm_count: int) -> tuple[Any, ...]:
    (outer, length, inner), shape = lines, Shape.of(lines, dtype, STRIP_BYTES)
    summaries = WARPS * shape.lines * len(fold.empty) * dtypes.accumulator(dtype).bytes
    shape = shape.within((target.shared_bytes_among(_RESIDENT_BLOCKS) - summaries) // fold.operands)
    shape = shape._replace(steps=max(shape.steps, shape.turn))
    groups, slabs = outer * shape.strips(inner), T.ceildiv(length, shape.steps)
    pieces = min(T.ceildiv(groups * slabs, _WAVES * _RESIDENT_BLOCKS * sm_count), slabs)
    return _kernel(fold, shape, shape.index_dtype(lines)), groups, pieces, length, inner // shape.unit


@cache
def _kernel(fold: Fold, shape: Shape, index: DType) -> Any:
    """In the first pass a block summarises that many `pieces`, each a slab. The `width` is in the shape's units."""
    size, lines, state = T.dynamic("size"), shape.lines, fold.state(shape.dtype)
    kinds, sharers = fold.tensors(shape.dtype, size), THREADS // _MERGED

    @T.prim_func
    def long_columns(groups: index, pieces: index, length: index, width: index, **tensors: kinds) -> None:
        *operands, y = tensors.values()
        groups, pieces, slabs = T.max(groups, 1), T.max(pieces, 1), T.max(T.ceildiv(length, shape.steps), 1)
        chunks = T.ceildiv(slabs, pieces)
        partials = T.alloc_global((len(state), chunks * groups, lines), state[0])
        prepared = T.alloc_global((len(state), groups, lines), state[0])

        def loaded(group: Any, number: Any) -> tuple[Slab, list[Any]]:
            slab = Slab(shape, size, length, width * shape.unit, shape.steps, group, T.clamp(number, 0, slabs - 1))
            tiles = [T.alloc_shared(shape.steps * shape.pitch, shape.dtype) for _ in operands]
            slab.fetch(operands, tiles)
            T.ptx_commit_group()
            return slab, tiles

        with T.Kernel(chunks * groups, threads=THREADS) as block:
            chunk, group = divmod(block, groups)
            parts = [T.alloc_shared((WARPS, lines), each) for each in state]
            for part, value in zip(parts, fold.empty):
                T.fill(part, value)
            for number in T.serial(chunk * pieces, T.min((chunk + 1) * pieces, slabs)):
                slab, tiles = loaded(group, number)
                T.ptx_wait_group(0)
                slab.finish(operands, tiles)
                _folds.absorb(fold, slab, tiles, parts, resumes=True)
            for line in T.Parallel(lines, coalesced_width=1):
                for which, value in enumerate(_folds.total(fold, parts, line)):
                    partials[which, block, line] = value

        with T.Kernel(groups, lines // _MERGED, threads=THREADS) as (group, few):
            found = [T.alloc_fragment((sharers, _MERGED), each) for each in state]
            for sharer, line in T.Parallel(sharers, _MERGED, coalesced_width=1):
                summary = Variables(state, fold.empty)
                for chunk in T.serial(sharer, chunks, sharers):
                    place = chunk * groups + group, few * _MERGED + line
                    other = [partials[(which, *place)] for which in list(range(len(state)))]
                    summary.set([T.bind(each) for each in fold.merge(*summary.get(), *other)])
                for tile, value in zip(found, summary.get()):
                    tile[sharer, line] = value
            totals = T.associative_reduce(tuple(found), 0, fold.merge)
            for line in T.Parallel(_MERGED):
                for which, value in enumerate(fold.prepare([each[line] for each in totals])):
                    prepared[which, group, few * _MERGED + line] = value

        with T.Kernel(slabs * groups, threads=THREADS) as block:
            number, group = divmod(block, groups)
            slab, tiles = loaded(group, slabs - 1 - number)
            ready = [T.alloc_shared(lines, each) for each in state]
            for line in T.Parallel(lines, coalesced_width=1):
                for which, tile in enumerate(ready):
                    tile[line] = prepared[which, group, line]
            T.ptx_wait_group(0)
            slab.finish(operands, tiles)
            _folds.transform(fold, slab, tiles, ready)
            slab.store(tiles[0], y)

    return compile_lazily(long_columns)
