"""TileLang's ready-made layouts, of shared tiles and of fragments."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import pytile.language as T
from pytile.core.layout import joined
from pytile.errors import CompileError
from pytile.frontend.buffers import Array, Element, View
from pytile.frontend.values import describe, static_int
from pytile.language._layouts import Fragment
from pytile.target import BANK_ROW_BYTES, VECTOR_BYTES

# fmt: off
__all__ = [
    "Fragment", "PartialFragment", "SwizzleMode", "get_swizzle_layout", "make_full_bank_swizzled_layout",
    "make_fully_replicated_layout_fragment", "make_fully_replicated_partial_fragment", "make_gemm_fragment_8x8",
    "make_gemm_fragment_8x8_transposed", "make_half_bank_swizzled_layout", "make_linear_layout",
    "make_mma_swizzle_layout", "make_quarter_bank_swizzled_layout", "make_swizzled_layout",
    "make_wgmma_swizzled_layout",
]
# fmt: on

_PERIOD = BANK_ROW_BYTES // VECTOR_BYTES  # rows, after which a swizzle repeats
_SPANS = 128, 64, 32  # of the hardware's swizzles, in bytes

# ---------------------------------------------------------------------------------- fragments


class PartialFragment(Fragment):
    """The threads that gather a reducer's element, `combine` at a time. Afterwards each of them holds the result."""

    def __init__(self, shape: object, *args: Any, combine: int | None = None, **options: Any) -> None:
        super().__init__(shape, *args[:4], **options)
        given = args[4] if len(args) > 4 else combine
        self.combine_size = self.replicate_size if given is None else static_int(given, "combine", least=1)
        if self.replicate_size % self.combine_size:
            raise CompileError(f"combine={self.combine_size} must divide replicate={self.replicate_size}")


def make_gemm_fragment_8x8() -> Fragment:
    return Fragment((8, 8), lambda i, j: (4 * i + j // 2, j % 2))


def make_gemm_fragment_8x8_transposed() -> Fragment:
    return Fragment((8, 8), lambda i, j: (4 * j + i // 2, i % 2))


def make_fully_replicated_layout_fragment(buffer: object, threads: int, kind: type[Fragment] = Fragment) -> Fragment:
    return kind(_whole(buffer).shape, forward_thread_fn=lambda *at: at[-1] if threads > 1 else 0, replicate=threads)


def make_fully_replicated_partial_fragment(buffer: object, threads: int) -> Fragment:
    return make_fully_replicated_layout_fragment(buffer, threads, PartialFragment)


# ---------------------------------------------------------------------------------- shared tiles


class SwizzleMode(enum.Enum):
    """The hardware's swizzles, by their bytes."""

    NONE, SWIZZLE_32B, SWIZZLE_64B, SWIZZLE_128B = 0, 32, 64, 128

    def is_none(self) -> bool:
        return not self.value

    def is_swizzle_32b(self) -> bool:
        return self.value == 32

    def is_swizzle_64b(self) -> bool:
        return self.value == 64

    def is_swizzle_128b(self) -> bool:
        return self.value == 128

    def wgmma_layout_type(self) -> int:
        return (0, *_SPANS).index(self.value)

    def swizzle_byte_size(self) -> int:
        return self.value or 1

    def swizzle_atom_size(self) -> int:
        return self.value // VECTOR_BYTES or 1

    def smem_alignment(self) -> int:
        return self.value * _PERIOD or BANK_ROW_BYTES

    @staticmethod
    def from_ordinal(ordinal: int) -> SwizzleMode:
        return list(SwizzleMode)[ordinal]


def _whole(buffer: object) -> Array:
    view = buffer.view if isinstance(buffer, Element) else buffer
    if not isinstance(view, View):
        raise CompileError(f"a layout is made for a buffer, not for {describe(buffer)}")
    return view if isinstance(view, Array) else Array(view.buffer, view.scope)


def _matrices(buffer: object) -> tuple[Sequence[Any], int, int, int]:
    """The leading extents, the rows, the columns, and an element's bits."""
    array = _whole(buffer)
    if array.ndim < 2:
        raise CompileError(f"a swizzle needs two axes, and `{array.buffer.name}` has {array.ndim}")
    rows, columns = (static_int(extent, "an extent of a swizzled buffer") for extent in array.shape[-2:])
    return array.shape[:-2], rows, columns, array.dtype.bits


def make_linear_layout(buffer: object) -> T.Layout:
    shape = _whole(buffer).shape
    return T.Layout(shape, lambda *indices: joined(indices, shape))


def _in_panels(buffer: object, span: int) -> T.Layout:
    """As (panel, group of 8 rows, place in the group), with the 16-byte chunks of each row permuted."""
    leading, rows, columns, bits = _matrices(buffer)
    width = span * 8 // bits
    if columns % width:
        raise CompileError(f"the {span}-byte swizzle needs rows of a multiple of {width} elements, not {columns}")

    def place(i: Any, j: Any) -> tuple[Any, ...]:
        panel, _, column = _swizzled(i, j, bits, span)
        return panel, i // _PERIOD, i % _PERIOD * width + column

    return T.Layout((rows, columns), place).expand(leading)


def _widest_swizzle(buffer: object) -> T.Layout | None:
    _, _, columns, bits = _matrices(buffer)
    return next((_in_panels(buffer, span) for span in _SPANS if columns * bits % (span * 8) == 0), None)


def _of_doubles(buffer: object, k_major: bool) -> T.Layout:
    """In blocks of 4 by 16, whose row permutes the low or the high half of the column's bits."""
    leading, rows, columns, _ = _matrices(buffer)
    unit = 1 if k_major else 4
    return T.Layout((rows, columns), lambda i, j: (j // 16, i // 4, i % 4 * 16 + (j % 16 ^ i % 4 * unit))).expand(
        leading
    )


def _padded(buffer: object, pads: bool = True) -> T.Layout:
    leading, rows, columns, bits = _matrices(buffer)
    pitch = columns + (VECTOR_BYTES * 8 // bits if pads and columns * bits % 256 == 0 else 0)
    return T.Layout((rows, columns), lambda i, j: i * pitch + j).expand(leading)


def make_swizzled_layout(buffer: object, k_major: bool = True, allow_pad: bool = True) -> T.Layout:
    if not allow_pad:
        return make_wgmma_swizzled_layout(buffer, k_major=k_major)
    _, _, columns, bits = _matrices(buffer)
    if bits == 64:
        return _padded(buffer) if columns % 16 else _of_doubles(buffer, k_major)
    return ((k_major or bits != 8) and _widest_swizzle(buffer)) or _padded(buffer)


def make_wgmma_swizzled_layout(buffer: object, continuity: int | None = None, k_major: bool = True) -> T.Layout:
    _, rows, columns, bits = _matrices(buffer)
    if bits == 64 and (continuity or columns) % 16 == 0:
        return _of_doubles(buffer, k_major)
    if rows % _PERIOD:
        return _padded(buffer, False)
    return _in_panels(buffer, 32) if bits == 64 else _widest_swizzle(buffer) or _padded(buffer, False)


def make_full_bank_swizzled_layout(buffer: object) -> T.Layout:
    return _in_panels(buffer, 128)


def make_half_bank_swizzled_layout(buffer: object) -> T.Layout:
    return _in_panels(buffer, 64)


def make_quarter_bank_swizzled_layout(buffer: object) -> T.Layout:
    return _in_panels(buffer, 32)


def make_mma_swizzle_layout(shared_buf: object, is_smooth: bool = False) -> T.Layout:
    shape, dtype = (array := _whole(shared_buf)).shape, array.dtype
    if is_smooth or len(shape) < 2 or shape[-1] * dtype.bits % 512:
        return T.Layout(shape, lambda *indices: indices)
    return T.Layout(shape, lambda *at: (*at[:-2], *get_swizzle_layout(at[-2], at[-1], shape[-1], dtype)))


def get_swizzle_layout(
    row_idx: Any, col_idx: Any, row_size: int, dtype: object, swizzle_bytes: int | None = None
) -> tuple[Any, Any, Any]:
    """An element's panel, row and column, when the 16-byte chunks of a panel's rows are permuted by their numbers."""
    bits = T.dtype(dtype).bits
    if (row := row_size * bits // 8) % (2 * VECTOR_BYTES):
        raise CompileError(f"a swizzled row is a multiple of {2 * VECTOR_BYTES} bytes, not {row}")
    return _swizzled(row_idx, col_idx, bits, swizzle_bytes or min(row, BANK_ROW_BYTES))


def _swizzled(row: Any, column: Any, bits: int, span: int) -> tuple[Any, Any, Any]:
    per_chunk, chunks = VECTOR_BYTES * 8 // bits, span // VECTOR_BYTES
    panel, column = divmod(column, per_chunk * chunks)
    turn = row % _PERIOD // (_PERIOD // chunks)
    return panel, row, (column // per_chunk ^ turn) * per_chunk + column % per_chunk
