"""TileLang's ready-made layouts of on-chip buffers. pytile chooses those itself, so only their shapes matter."""

from __future__ import annotations

import math
from typing import Any

import pytile.language as T
from pytile.errors import CompileError
from pytile.frontend.buffers import Element, View
from pytile.frontend.values import describe
from pytile.target import BANK_ROW_BYTES, VECTOR_BYTES

# fmt: off
__all__ = [
    "Fragment", "get_swizzle_layout", "make_full_bank_swizzled_layout", "make_fully_replicated_layout_fragment",
    "make_gemm_fragment_8x8", "make_gemm_fragment_8x8_transposed",
    "make_half_bank_swizzled_layout", "make_linear_layout", "make_mma_swizzle_layout",
    "make_quarter_bank_swizzled_layout", "make_swizzled_layout", "make_wgmma_swizzled_layout",
]
# fmt: on


class Fragment(T.Layout):
    """Which thread holds each element of a fragment, or runs each point of a loop. A hint."""

    def __init__(self, shape: object, *args: object, **options: object) -> None:
        super().__init__(shape, self._refuse)

    def _refuse(self, *indices: object) -> None:
        raise CompileError("pytile chooses which thread holds what, so a Fragment can only be given as a hint")

    def replicate(self, *args: object, **options: object) -> Fragment:
        return self

    repeat = condense_rep_var = replicate


def make_gemm_fragment_8x8() -> Fragment:
    return Fragment((8, 8))


make_gemm_fragment_8x8_transposed = make_gemm_fragment_8x8


def make_linear_layout(buffer: object) -> T.Layout:
    view = buffer.view if isinstance(buffer, Element) else buffer
    if not isinstance(view, View):
        raise CompileError(f"a layout is made for a buffer, not for {describe(buffer)}")
    return T.Layout(view.shape, lambda *indices: indices)


def make_swizzled_layout(buffer: Any, *args: object, **options: object) -> T.Layout:
    layout = make_linear_layout(buffer)
    if getattr(buffer, "view", buffer).buffer.scope == "global":
        raise CompileError("these swizzles are for shared tiles; give a global tensor a T.Layout of your own")
    return layout


make_wgmma_swizzled_layout = make_mma_swizzle_layout = make_fully_replicated_layout_fragment = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_swizzled_layout


def get_swizzle_layout(row: Any, column: Any, row_size: int, dtype: object) -> tuple[Any, Any]:
    """Where an element lies when the 16-byte chunks of each row are permuted by the row's number."""
    size = T.dtype(dtype).bytes
    per_chunk = VECTOR_BYTES // size
    chunks = max(math.gcd(row_size * size, BANK_ROW_BYTES) // VECTOR_BYTES, 1)
    turn = row * chunks // (BANK_ROW_BYTES // VECTOR_BYTES) % chunks
    return row, (column // per_chunk ^ turn) * per_chunk + column % per_chunk
