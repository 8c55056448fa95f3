"""What the kernels of attention are compiled for, and the parts that both passes have."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType

LOG2E = math.log2(math.e)
BATCH, HEADS, KEY_HEADS, QUERIES, KEYS = map(T.dynamic, ("batch", "heads", "key_heads", "queries", "keys"))
_SLICE_BYTES = 512  # a larger head is taken in slices


class Form(NamedTuple):
    dtype: DType
    key_size: int
    value_size: int
    group: int  # of the query heads that share a key head
    is_strided: bool = False
    is_bounded: tuple[bool, bool] = (False, False)  # how far a query sees back, and ahead
    offsets: tuple[DType, ...] = ()  # of the queries and of the keys
    aligns_ends: bool = False  # of each packed sequence
    score_mod: str = ""
    mask_mod: str = ""
    captured: tuple[tuple[DType, int], ...] = ()  # the dtype and the rank of each array that those two read
    scales_first: bool = False  # the scale cannot wait until the maximum has been taken
    keeps_mask: bool = False  # as a bit for each score, so that `mask_mod` is called only once

    @property
    def wide(self) -> DType:
        return dtypes.accumulator(self.dtype)

    @property
    def may_part_sequences(self) -> bool:
        return bool(self.offsets or self.mask_mod)

    def widths(self, unit: int) -> tuple[int, int]:
        """Of the tiles of keys and of values."""
        key, value = (T.ceildiv(max(size, 1), unit) * unit for size in (self.key_size, self.value_size))
        return min(key, _SLICE_BYTES // self.dtype.bytes), min(value, _SLICE_BYTES // self.dtype.bytes)

    def tensors(self, *names: str) -> dict[str, Any]:
        """The annotations of q, k, v and out, and of their gradients dq, dk, dv and dout."""
        shapes = {
            "q": (BATCH, HEADS, QUERIES, self.key_size),
            "k": (BATCH, KEY_HEADS, KEYS, self.key_size),
            "v": (BATCH, KEY_HEADS, KEYS, self.value_size),
            "out": (BATCH, HEADS, QUERIES, self.value_size),
        }

        def tensor(name: str, shape: tuple[Any, ...]) -> Any:
            if not self.is_strided:
                return T.Tensor(shape, self.dtype)
            return T.StridedTensor(shape, (*_sizes(f"{name}_stride", 3), 1), self.dtype)

        return {name: tensor(name, shapes[name.removeprefix("d")]) for name in names}

    def per_query(self) -> Any:
        return T.Tensor((BATCH, HEADS, QUERIES), self.wide)

    def logs(self) -> dict[str, Any]:
        """The annotations of the log-sum-exp, and of what its rounding left out.

        That matters beside a huge score: if a `score_mod` fills a row with -1e9, it is the whole logarithm of the sum.
        """
        return dict.fromkeys(("lse", "lse_rest") if self.score_mod else ("lse",), self.per_query())

    def tables(self) -> dict[str, Any]:
        """The annotations of the offsets and of the captured arrays."""
        offsets = zip(("offsets", "key_offsets"), self.offsets)
        found = {name: T.Tensor((T.dynamic("edges"),), dtype) for name, dtype in offsets}
        for at, (dtype, rank) in enumerate(self.captured):
            found[f"captured{at}"] = T.StridedTensor(self.captured_shape(at), _sizes(f"stride{at}_", rank), dtype)
        return found

    def captured_shape(self, at: int) -> tuple[Any, ...]:
        return _sizes(f"extent{at}_", self.captured[at][1])

    def factors(self, scale: Any) -> tuple[Any, float]:
        """`inner` and `outer`, where a weight is exp2((score * inner - shift) * outer)."""
        return (1, LOG2E) if self.scales_first else (scale * LOG2E, 1)


class AttentionConfig(NamedTuple):
    """A block owns `rows` queries, or keys, and walks through the others `columns` at a time."""

    rows: int
    columns: int
    widths: tuple[int, int]
    threads: int
    stages: int = 2
    by_rows: bool = True  # each warp has whole rows, so the weights stay in its registers

    @property
    def policy(self) -> T.GemmWarpPolicy:
        return T.GemmWarpPolicy.FullRow if self.by_rows else T.GemmWarpPolicy.Square


def _sizes(prefix: str, count: int) -> tuple[Any, ...]:
    return tuple(T.dynamic(f"{prefix}{axis}") for axis in range(count))


@T.macro
def dot_products(own: Any, other: Any, own_tile: Any, other_tile: Any, result: Any, policy: Any, sliced: bool) -> None:
    """Of each row of a tile with each of another's. `own` and `other` are a tensor, and the place of the first row.

    Unless the heads are `sliced`, `own_tile` has been loaded.
    """
    (left, *top), (right, *start), width = own, other, own_tile.shape[1]
    for part in T.serial(max(T.ceildiv(left.shape[3], width), 1)) if sliced else [0]:
        if sliced:
            T.copy(left[(*top, part * width)], own_tile)
        T.copy(right[(*start, part * width)], other_tile)
        T.gemm(own_tile, other_tile, result, transpose_B=True, policy=policy, clear_accum=part == 0)
