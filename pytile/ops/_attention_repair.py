"""Keep a NaN or an infinity from the rows of attention that do not see it.

A GEMM multiplies a hidden row by a weight of 0, and that makes NaN of one that is not finite. It then spoils a whole
column of the tile of results, so the tile's first row tells. The fast kernels therefore take no care at all. A launch
after them looks at those rows, and works a spoilt tile out again, leaving out the products that the mask hides.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytile.language as T
from pytile.ops._attention_forms import BATCH, AttentionConfig
from pytile.ops._attention_masks import Bounds, Mask, Visit

_CHECKED = 16  # tiles of a block


def _is_spoilt(tile: Any) -> Any:
    return (~T.isfinite(tile)).any()


class Repair(Mask):
    """For the results of a plan whose GEMMs each add to at least `together` rows. It fits any GPU's shared memory."""

    lists_tiles = False

    def __init__(self, bounds: Bounds, plan: AttentionConfig, together: int, by_keys: bool = False) -> None:
        is_large = max(plan.widths) * bounds.form.dtype.bytes > 256
        rows, threads = min(together, 32 if is_large else 64), 256 if is_large else 128
        small = AttentionConfig(rows, min(plan.columns, 32), plan.widths, threads, stages=0, by_rows=False)
        super().__init__(bounds, small, by_keys)

    @T.macro
    def launch(self, results: Sequence[tuple[Any, int]], slices: int, work: Callable[..., None]) -> None:
        grid = T.ceildiv(self.height, _CHECKED * self.rows), results[0][0].shape[1], BATCH * slices
        with T.Kernel(*grid, threads=self.plan.threads) as (block, head, which):
            b, own_slice = divmod(which, slices)

            def has_spoilt(first: Any, count: int) -> Any:
                tops = slice(first * self.rows, (first + count) * self.rows, self.rows)
                return (
                    sum(
                        _is_spoilt(each[b, head, tops, own_slice * width : (own_slice + 1) * width])
                        for each, width in results
                    )
                    > 0
                )

            if has_spoilt(block * _CHECKED, _CHECKED):
                for tile in range(block * _CHECKED, (block + 1) * _CHECKED):
                    if has_spoilt(tile, 1):
                        work(b, head, tile, own_slice)

    @T.macro
    def weigh(self, at: Visit, weights: Any, rows: Any, sums: Any) -> None:
        factors = T.alloc_shared(weights.shape, weights.dtype)
        T.copy(weights, factors)
        if at.is_partial and _is_spoilt(rows):
            for column in range(self.columns):
                for i, j in T.Parallel(*sums.shape):
                    if self.sees(at, i, column):
                        sums[i, j] += T.cast(factors[i, column], sums.dtype) * rows[column, j]
        else:
            T.gemm(factors, rows, sums)
