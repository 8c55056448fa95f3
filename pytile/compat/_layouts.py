"""TileLang's ready-made layouts of on-chip buffers. pytile chooses those itself, so only their shapes matter."""

from __future__ import annotations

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

_PERIOD = BANK_ROW_BYTES // VECTOR_BYTES  # rows, after which a swizzle repeats


class Fragment(T.Layout):
    """Which thread holds each element of a fragment, or runs each point of a loop. A hint, where nothing can tell."""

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


def _swizzled(*indices: object) -> None:
    raise CompileError("pytile chooses the swizzles of shared tiles, so a ready-made one can only be given as a hint")


def make_swizzled_layout(buffer: Any, *args: object, **options: object) -> T.Layout:
    shape = make_linear_layout(buffer).shape
    if getattr(buffer, "view", buffer).buffer.scope == "global":
        raise CompileError("these swizzles are for shared tiles; give a global tensor a T.Layout of your own")
    return T.Layout(shape, _swizzled)


make_wgmma_swizzled_layout = make_mma_swizzle_layout = make_fully_replicated_layout_fragment = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_swizzled_layout


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: int, dtype: object, swizzle_bytes: int | None = None
) -> tuple[Any, Any, Any]:
    """An element's panel, row and column, when the 16-byte chunks of a panel's rows are permuted by their numbers."""
    size = T.dtype(dtype).bytes
    per_chunk, chunks = VECTOR_BYTES // size, (swizzle_bytes or min(row_size * size, BANK_ROW_BYTES)) // VECTOR_BYTES
    if row_size * size % (2 * VECTOR_BYTES):
        raise CompileError(f"a swizzled row is a multiple of {2 * VECTOR_BYTES} bytes, not {row_size * size}")
    panel, column = divmod(col_idx, per_chunk * chunks)
    turn = row_idx % _PERIOD // (_PERIOD // chunks)
    return panel, row_idx, (column // per_chunk ^ turn) * per_chunk + column % per_chunk
