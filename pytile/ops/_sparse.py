"""Take a matrix with structured zeros apart, into what `T.gemm_sp` multiplies."""

from __future__ import annotations

from functools import cache
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.core.mma import NIBBLE, kept_of_group
from pytile.errors import ArgumentError
from pytile.ops._arrays import dense, empty_like
from pytile.ops._compile import compile_lazily

_THREADS = 256


def run_compress_sparse(a: Any, metadata: Any) -> tuple[Any, Any]:
    array, kind = dense(a, "a"), dtypes.lookup(metadata)
    if kind is None or not kind.is_integer or kind.bits < 8:
        raise ArgumentError(f"`metadata` must be an integer dtype of 8 bits or more, not {metadata!r}")
    columns = kind.bits // NIBBLE * 2 * kept_of_group(array.dtype.bits)  # for each element of the metadata
    if not array.shape or array.shape[-1] % columns:
        raise ArgumentError(f"the last axis of `a` must be a multiple of {columns} for {kind}; `a` is {array.shape}")
    *outer, length = array.shape
    kept, places = empty_like(array, (*outer, length // 2)), empty_like(array, (*outer, length // columns), kind)
    if count := places.size:
        run = _kernel(array.dtype, kind, columns)
        run(array.argument((count, columns)), kept.argument((count, columns // 2)), places.argument((count,)))
    return kept.value, places.value


@T.macro
def _compress_group(values: Any, kept: Any) -> Any:
    """Fill `kept`, and give the nibble. Where there are too few to keep, the first zeros make up the number."""
    count = sum(T.int32(value != 0) for value in values)
    T.device_assert(count <= len(kept), f"a group of {len(values)} has more than {len(kept)} elements that are not 0")
    if len(kept) == 1:
        kept[0] = T.Select(values[1] != 0, values[1], values[0])
        return T.Select(values[1] != 0, 0b1110, 0b0100)
    second = T.Select(values[3] != 0, 3, T.Select(values[2] != 0, 2, 1))
    first = T.Select((count < 2) | (values[0] != 0), 0, T.Select(values[1] != 0, 1, 2))
    kept[0] = T.Select(first == 0, values[0], T.Select(first == 1, values[1], values[2]))
    kept[1] = T.Select(second == 1, values[1], T.Select(second == 2, values[2], values[3]))
    return first | second << 2


@cache
def _kernel(dtype: DType, metadata: DType, columns: int) -> Any:
    count, each = T.dynamic("count"), kept_of_group(dtype.bits)

    @T.prim_func
    def compress(
        a: T.Tensor((count, columns), dtype),
        kept: T.Tensor((count, columns // 2), dtype),
        e: T.Tensor((count,), metadata),
    ) -> None:
        with T.Kernel(T.ceildiv(count, _THREADS), threads=_THREADS) as block:
            at = block * _THREADS + T.get_thread_binding()
            values, half = T.alloc_local(columns, dtype), T.alloc_local(columns // 2, dtype)
            nibbles = T.alloc_var(metadata)
            T.copy(a[at, :], values)
            for group in T.unroll(metadata.bits // NIBBLE):
                start = group * each
                nibble = _compress_group(values[2 * start : 2 * (start + each)], half[start : start + each])
                nibbles |= metadata(nibble) << metadata(group * NIBBLE)
            T.copy(half, kept[at, :])
            e[at] = nibbles

    return compile_lazily(compress)
