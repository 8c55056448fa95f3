"""TileLang's index maps between a warp's registers and its 16-row tiles, and the formats of sparse metadata.

A map's name says which way it goes and its tile's shape, which gives the elements' width. All follow from `core.mma`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pytile.language as T
from pytile.core import dtypes, mma
from pytile.core.mma import NIBBLE, QUAD, Mma
from pytile.errors import CompileError

Pair = tuple[Any, Any]
Map = Callable[[Any, Any], Pair]


def in_a(thread_id: Any, local_id: Any, bits: int) -> Pair:
    return mma.a_position(thread_id, local_id, bits)


def in_b(thread_id: Any, local_id: Any, bits: int, chunks: int = 2) -> Pair:
    """(n, k), in two instructions' tiles that lie side by side."""
    size = chunks * mma.per_register(bits)
    k, n = mma.b_position(thread_id, local_id % size, bits)
    return local_id // size * 8 + n, k


def in_c(thread_id: Any, local_id: Any) -> Pair:
    row, column = mma.c_position(thread_id, local_id % 4)
    return row, local_id // 4 * 8 + column


def holder_of_a(i: Any, j: Any, bits: int) -> Pair:
    """The lane and the slot of an element. At 16 bits they are an accumulator's too."""
    each = mma.per_register(bits)
    return i % 8 * QUAD + j // each % QUAD, (j // (QUAD * each) * 2 + i // 8) * each + j % each


def holder_of_b(i: Any, j: Any, bits: int, chunks: int = 2) -> Pair:
    each = mma.per_register(bits)
    return i % 8 * QUAD + j // each % QUAD, (i // 8 * chunks + j // (QUAD * each)) * each + j % each


def in_metadata(thread_id: Any, local_id: Any, form: Mma, bits: int) -> Pair:
    """For metadata whose elements have `bits`."""
    row, group = form.metadata_position(thread_id, local_id * (bits // NIBBLE))
    return row, group // (bits // NIBBLE)


def _rows_of_ldmatrix(thread_id: Any, local_id: Any, width: int, down_first: bool) -> Pair:
    """Where a lane points, if its four matrices make a square."""
    minor, major = thread_id // 8 % 2, thread_id // 16
    down, along = (minor, major) if down_first else (major, minor)
    return down * 8 + thread_id % 8, along * width + local_id % width


def _rows_of_sparse_b(thread_id: Any, local_id: Any, width: int) -> Pair:
    """Where a lane points, if its four matrices lie along K."""
    return local_id // width * 8 + thread_id % 8, thread_id // 8 * width + local_id % width


def _turned(function: Map) -> Map:
    return lambda i, j: function(j, i)


def _needs_k_last(matrix: str, bits: int, transposed: bool) -> None:
    if matrix not in ("A", "B") or bits > 32 or (bits != 16 and transposed != (matrix == "B")):
        raise CompileError("ldmatrix reads 'A' or 'B' of up to 32 bits, and unless they have 16, with K along the rows")


def get_ldmatrix_offset(
    matrix: str, row_idx: Any, col_idx: Any, stride: object, dtype: object = "float16", transposed: bool = False
) -> Pair:
    """Where lane `row_idx` points, in a tile of 16 rows by 32 bytes."""
    bits = T.dtype(dtype).bits
    _needs_k_last(matrix, bits, transposed)
    row, column = _rows_of_ldmatrix(row_idx, col_idx, 128 // max(bits, 8), down_first=not transposed)
    return row, column * max(8 // bits, 1)


def get_ldmatrix_offset_b(
    matrix: str, row_idx: Any, col_idx: Any, stride: object, dtype: object = "float16", transposed: bool = False
) -> Pair:
    """As `get_ldmatrix_offset`, in the 64 bytes of K that mma.sp takes of B."""
    width = 128 // T.dtype(dtype).bits
    _needs_k_last(matrix, 128 // width, transposed)
    return _rows_of_sparse_b(row_idx, col_idx, width) if transposed else (row_idx, col_idx)


def get_mma_micro_size(dtype: object) -> tuple[int, int, int]:
    return 16, 16, 32 if T.dtype(dtype).bits == 8 else 16


def get_e_factor(a_dtype: object, meta_dtype: object) -> int:
    """How many columns of the dense matrix one element of the metadata describes."""
    return T.dtype(meta_dtype).bits // NIBBLE * 2 * mma.kept_of_group(T.dtype(a_dtype).bits)


def get_e_replicate_factor(a_dtype: object) -> int:
    """How many lanes hold each word of metadata."""
    return 1 if T.dtype(a_dtype).bits <= 8 else 2


def deepest_sparse(dtype: object) -> Mma:
    kind = T.dtype(dtype)
    return Mma(kind, kind, dtypes.accumulator(kind), 16, 512 // kind.bits, sparse=True)


def _maps_of_width(bits: int) -> dict[str, Map]:
    k, slots, sparse_k = 256 // bits, 128 // bits, 512 // bits
    tile, held = f"16x{k}", f"32x{slots}"
    maps: dict[str, Map] = {}
    for side, holder, position in (("a", holder_of_a, in_a), ("b", holder_of_b, in_b)):
        forward, turned_tile = partial(holder, bits=bits), "32x16" if bits == 8 else tile
        maps[f"shared_{tile}_to_mma_{side}_{held}_layout"] = maps[f"shared_{tile}_to_mma_{held}_layout_sr_{side}"] = (
            forward
        )
        maps[f"shared_{turned_tile}_to_mma_{side}_{held}_layout_trans"] = _turned(forward)
        maps[f"shared_{tile}_to_mma_{held}_layout_rs_{side}"] = _turned(forward)
        maps[f"mma_load_{side}_{held}_to_shared_{tile}_layout"] = partial(position, bits=bits)
        name = f"ldmatrix_{held}_to_shared_{tile}_layout_{side}"
        if bits == 16:
            name = f"ldmatrix{'_trans' * (side == 'b')}_{held}_to_shared_{tile}_layout"
        maps[name] = partial(_rows_of_ldmatrix, width=slots, down_first=side == "a")
    return maps | {
        f"shared_16x{sparse_k}_to_mma_sp_layout_sr_a": partial(holder_of_a, bits=bits),
        f"shared_16x{sparse_k}_to_mma_sp_layout_sr_b": partial(holder_of_b, bits=bits, chunks=4),
        f"mma_sp_load_a_{held}_to_shared_16x{sparse_k}_layout": partial(in_a, bits=bits),
        f"mma_sp_load_b_32x{2 * slots}_to_shared_16x{sparse_k}_layout": partial(in_b, bits=bits, chunks=4),
    }


def _metadata_maps() -> dict[str, Map]:
    maps: dict[str, Map] = {}
    for form in map(deepest_sparse, ("int8", "float16", "float32")):
        for bits in (8, 16, 32) if form.a.bits == 8 else (8, 16):
            shapes = f"32x{32 // bits}_to_shared_16x{form.nibbles * NIBBLE // bits}"
            maps[f"metadata_{bits}bit_load_{shapes}_layout_{form.a.bits}bit"] = partial(
                in_metadata, form=form, bits=bits
            )
    return maps


_C_MAPS = "mma_store_index_map mma_store_32x8_to_shared_16x16_layout mma_32x8_to_shared_16x16_layout"
_SPARSE_DTYPES = "float32 float16 bfloat16 int8 uint8 float8_e4m3fn float8_e4m3 float8_e5m2"

NAMES: dict[str, Any] = {
    **_maps_of_width(8),
    **_maps_of_width(16),
    **_maps_of_width(32),
    **_metadata_maps(),
    **dict.fromkeys(_C_MAPS.split(), in_c),
    **dict.fromkeys(("mma_store_index_map_fp64", "mma_store_32x2_to_shared_8x8_layout_fp64"), in_c),
    "mma_load_a_32x32_to_shared_16x64_layout": partial(in_a, bits=4),
    "mma_load_b_32x16_to_shared_8x64_layout": partial(in_b, bits=4),
    "shared_16x16_to_mma_32x8_layout": partial(holder_of_a, bits=16),
    "shared_16x32_to_mma_32x16_layout": partial(holder_of_a, bits=8),
    "shared_32x16_to_mma_32x16_layout": _turned(partial(holder_of_b, bits=8)),
    "shared_16x16_to_mma_32x8_smoothlayout": lambda i, j: (i * 2 + j // 8, j % 8),
    "shared_16x32_to_mma_32x16_smoothlayout": lambda i, j: (i * 2 + j // 16, j % 16),
    "shared_32x16_to_mma_32x16_smoothlayout": lambda i, j: (i * 2 + j // 16, j % 16),
    "ldmatrix_32x16_to_shared_32x16_layout": lambda thread_id, local_id: (thread_id, local_id),
    "ldmatrix_trans_32x16_to_shared_16x32_layout": partial(_rows_of_sparse_b, width=8),
    "ldmatrix_trans_32x32_to_shared_shared_16x64_layout": partial(_rows_of_sparse_b, width=16),
    "GROUP_CONFIG": {name: (1, 2) if name == "float32" else (2, 4) for name in _SPARSE_DTYPES.split()},
    **{f.__name__: f for f in (get_ldmatrix_offset, get_ldmatrix_offset_b, get_mma_micro_size)},
    **{f.__name__: f for f in (get_e_factor, get_e_replicate_factor)},
}
