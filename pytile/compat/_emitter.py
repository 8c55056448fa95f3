"""TileLang's helpers for GEMMs that are written warp by warp: loops over `T.ldmatrix`, `T.mma` and `T.mma_sp`.

A warp's share is a grid of **micro tiles**, each one or two instructions wide. A local array holds one after another.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import pytile.language as T
from pytile import ir
from pytile.compat._layouts import Fragment
from pytile.compat._mma import ABBREVIATIONS, metadata_word, multiply, origin_of, registers
from pytile.compat._mma_layouts import (
    Map,
    deepest_sparse,
    get_e_factor,
    holder_of_a,
    holder_of_b,
    in_b,
    in_c,
    in_metadata,
)
from pytile.core import dtypes, mma
from pytile.core.mma import Mma
from pytile.errors import CompileError
from pytile.frontend.macros import BuiltInMacro
from pytile.frontend.values import as_index
from pytile.language._arguments import choice
from pytile.language._matrices import ldmatrix
from pytile.target import WARP

__all__ = [
    "INT4TensorCoreIntrinEmitter",
    "SparseTensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform",
    "TransformKind",
]

_ROW_BITS = 128  # of a row for ldmatrix


class _Source(NamedTuple):
    """A matrix to load from: its elements by the row of A or the column of B, and by K."""

    element: Callable[[Any, Any], Any]
    k_is_last: bool
    has_rows: bool  # in shared memory, and aligned for ldmatrix


def _source(tile: object, k_is_last: bool) -> _Source:
    """The last two axes of a buffer, from where a slice or an element begins."""
    array, origin = origin_of(tile)
    if array.ndim < 2:
        raise CompileError(f"the emitter loads from a matrix, and `{array.buffer.name}` has fewer than two axes")
    *outer, top, left = origin

    def element(row: Any, k: Any) -> Any:
        down, along = (row, k) if k_is_last else (k, row)
        return array[(*outer, top + down, left + along)]

    starts = array.buffer.extents[-1:] + (ir.static(as_index(left, "an index").expr) or 0,)
    aligned = all(start * array.dtype.bits % _ROW_BITS == 0 for start in starts)
    return _Source(element, k_is_last, aligned and array.buffer.scope == "shared")


class Emitter:
    """What the dense and the sparse emitter share. Each has these fields, in an order of its own."""

    WARP_SIZE: ClassVar[int] = WARP
    a_dtype: str
    b_dtype: str
    accum_dtype: str
    a_transposed: bool
    b_transposed: bool
    block_row_warps: int
    block_col_warps: int
    warp_row_tiles: int
    warp_col_tiles: int
    reduce_k: int
    is_m_first: bool | None
    thread_var: Any

    def _plan(self, form: Mma, depth: int) -> None:
        """`depth` is the warp's share of K."""
        self._form, self._depth = form, depth
        if self.warp_row_tiles % form.m or self.warp_col_tiles % 8 or min(self.warp_row_tiles, self.warp_col_tiles) < 1:
            raise CompileError(f"warp_row_tiles must be a multiple of {form.m}, and warp_col_tiles of 8")
        self.M_DIM = self.micro_size_x = form.m
        self.n_dim = self.micro_size_y = 8 if self.warp_col_tiles % 16 or form.m == 8 else 16
        self.k_dim = self.micro_size_k = form.k
        self.warp_rows = self.mma_num_inst_m = self.warp_row_tiles // self.M_DIM
        self.warp_cols = self.mma_num_inst_n = self.warp_col_tiles // self.n_dim
        self.local_size_a, self.local_size_b, self.local_size_out = (
            size * tiles for size, tiles in zip(form.sizes, (1, self.n_dim // 8, self.n_dim // 8), strict=True)
        )
        self.threads = WARP * self.block_row_warps * self.block_col_warps * self.reduce_k
        self.mma_prefix = form.shape
        short = {dtype: name for name, dtype in ABBREVIATIONS.items()}
        factors = ("tf32" if dtype.bits == 32 else short.get(dtype) for dtype in (form.a, form.b))
        self.a_dtype_abbrv, self.b_dtype_abbrv, self.accum_dtype_abbrv = *factors, short.get(form.c)

    def _instruction(self) -> Mma:
        return self._form

    def get_thread_binding(self) -> Any:
        return T.get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(self, thread_id: Any, is_m_first: bool | None = None) -> tuple[Any, Any, Any]:
        """A thread's lane, and its warp's place along the columns and down the rows."""
        (warp, lane), rows, columns = divmod(thread_id, WARP), self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return lane, warp % columns, warp // columns % rows
        return lane, warp // rows % columns, warp % rows

    def _place(self) -> tuple[Any, Any, Any]:
        """The lane, and the first row and column of its warp's share."""
        lane, along, down = self.extract_thread_binding(self.get_thread_binding())
        return lane, down * self.warp_row_tiles, along * self.warp_col_tiles

    def _holder_of_row(self, tile: Any) -> tuple[Any, Any]:
        """Which warp down the rows has a row of micro tiles, and which of its own that is."""
        return divmod(tile, self.warp_rows)

    def _thread(self, lane: Any, down: Any, along: Any) -> Any:
        rows, columns = self.block_row_warps, self.block_col_warps
        return (down * columns + along if self.is_m_first else along * rows + down) * WARP + lane

    def get_store_index_map(self, inverse: bool = False) -> Any:
        """From a lane and a slot to an element of a micro tile of the result."""
        function = partial(holder_of_a, bits=16) if inverse else in_c
        return SimpleNamespace(map_indices=lambda indices: list(function(*indices)))

    def make_mma_store_layout(self, local_buf: Any) -> Fragment:
        def holder(i: Any, j: Any) -> tuple[Any, Any]:
            (down, row), (along, column) = self._holder_of_row(i // self.M_DIM), divmod(j // self.n_dim, self.warp_cols)
            lane, slot = holder_of_a(i % self.M_DIM, j % self.n_dim, 16)
            return self._thread(lane, down, along), (row * self.warp_cols + column) * self.local_size_out + slot

        return Fragment(local_buf.shape, holder)

    def make_mma_load_layout(self, local_buf: Any, matrix: str = "A") -> Fragment:
        """The warps that need the same part each have a copy. The steps along K lie one after another."""
        side, form = choice(matrix, "matrix", {"A": 0, "B": 1}), self._form
        k_is_last, depth = (self.b_transposed, form.k) if side else (not self.a_transposed, form.stored)
        copies, each = (self.block_col_warps, self.block_row_warps)[side], mma.per_register(form.b.bits)

        def holder(i: Any, j: Any, copy: Any = 0) -> tuple[Any, Any]:
            outer, (step, k) = (i, divmod(j, depth)) if k_is_last else (j, divmod(i, depth))
            if side:
                along, tile = divmod(outer // self.n_dim, self.warp_cols)
                lane, slot = holder_of_b(outer % self.n_dim, k, form.b.bits, form.sizes[1] // each)
                return self._thread(lane, copy, along), (step * self.warp_cols + tile) * self.local_size_b + slot
            (down, tile), (lane, slot) = (
                self._holder_of_row(outer // form.m),
                holder_of_a(outer % form.m, k, form.a.bits),
            )
            return self._thread(lane, down, copy), (step * self.warp_rows + tile) * self.local_size_a + slot

        return Fragment(local_buf.shape, holder, replicate=copies)

    @BuiltInMacro
    def _own(self, array: Any, matrix: str, back: Any = None) -> Any:
        """A thread's share of a fragment, as a local array; or put such an array `back`."""
        if array.buffer.scope != "fragment":
            return array
        if array.ndim != 2:
            raise CompileError(
                f"the emitter takes a T.alloc_local, or a fragment that is a whole matrix; not {array!r}"
            )
        layout = self.make_mma_store_layout(array) if matrix == "C" else self.make_mma_load_layout(array, matrix)
        local = T.alloc_local(layout.get_output_shape(), array.dtype) if back is None else back
        for i, j in T.Parallel(*array.shape, loop_layout=layout):
            if back is None:
                local[layout(i, j)] = array[i, j]
            else:
                array[i, j] = local[layout(i, j)]
        return local

    @BuiltInMacro
    def _load(self, local: Any, source: _Source, first: Any, k: Any, side: int) -> None:
        """The warp's micro tiles of A (side 0) or of B, from row or column `first` on."""
        form, lane = self._form, self._place()[0]
        bits, each = (form.a, form.b)[side].bits, mma.per_register((form.a, form.b)[side].bits)
        tiles, extent = (self.warp_cols, self.n_dim) if side else (self.warp_rows, self.M_DIM)
        size = self.local_size_b if side else self.local_size_a
        position: Map = partial(mma.a_position, bits=bits, rows=form.m)
        if side:
            position = partial(in_b, bits=bits, chunks=form.sizes[1] // each)
        count = min(size // each, 4)  # matrices at a time
        same_type = source.element(0, 0).dtype.bits == bits == local.dtype.bits
        for tile in T.unroll(tiles):
            top = first + tile * extent
            if source.has_rows and same_type and (bits == 16 or (source.k_is_last and bits <= 32)):
                for part in T.unroll(size // each // count):
                    row, column = position(0, (part * count + lane // 8 % count) * each)
                    down, along = (lane % 8, 0) if source.k_is_last else (0, lane % 8)
                    held = registers(local, tile * size + part * count * each, 32 * count)
                    ldmatrix(source.element(top + row + down, k + column + along), held, not source.k_is_last)
            else:
                for slot in T.unroll(size):
                    row, column = position(lane, slot)
                    local[tile * size + slot] = source.element(top + row, k + column)

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        k = rk * (self._depth * self._form.stored // self._form.k) + ki * self._form.stored
        self._load(A_local_buf, _source(A_shared_buf, not self.a_transposed), self._place()[1], k, 0)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        k = rk * self._depth + ki * self._form.k
        self._load(B_local_buf, _source(B_shared_buf, self.b_transposed), self._place()[2], k, 1)

    @BuiltInMacro
    def _multiply(self, a: Any, e: Any, b: Any, c: Any, step: Any, only: tuple[Any, Any] | None = None) -> None:
        """Every micro tile, or `only` one. A fragment holds all the steps along K, and a local array just this one."""
        a_first = step * self.warp_rows if a.buffer.scope == "fragment" else 0
        b_first = step * self.warp_cols if b.buffer.scope == "fragment" else 0
        left, right, sums, (_, b_size, c_size) = (
            self._own(a, "A"),
            self._own(b, "B"),
            self._own(c, "C"),
            self._form.sizes,
        )
        for down in T.unroll(1 if only else self.warp_rows):
            row = only[0] if only else down
            metadata = None if e is None else metadata_word(e, row * (32 // e.dtype.bits))
            for along in T.unroll(1 if only else self.warp_cols):
                column = only[1] if only else along
                for half in T.unroll(self.n_dim // 8):
                    multiply(
                        "the emitter",
                        self._instruction(),
                        (left, (a_first + row) * self.local_size_a),
                        (right, (b_first + column) * self.local_size_b + half * b_size),
                        (sums, (row * self.warp_cols + column) * self.local_size_out + half * c_size),
                        metadata,
                    )
        self._own(c, "C", back=sums)

    @BuiltInMacro
    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store to a matrix, at the block's place if `pid_m` and `pid_n` give it, or to a grid of micro tiles."""
        (lane, top, left), sums = self._place(), self._own(C_local_buf, "C")
        if pid_m is not None and pid_n is not None:
            top += pid_m * self.block_row_warps * self.warp_row_tiles
            left += pid_n * self.block_col_warps * self.warp_col_tiles
        for row in T.unroll(self.warp_rows):
            for column in T.unroll(self.warp_cols):
                for pair in T.unroll(self.local_size_out // 2):
                    for at in T.vectorized(2):
                        i, j = in_c(lane, pair * 2 + at)
                        down, along = top // self.M_DIM + row, left // self.n_dim + column
                        to = (down, along, i, j) if C_buf.ndim == 4 else (down * self.M_DIM + i, along * self.n_dim + j)
                        C_buf[to] = sums[(row * self.warp_cols + column) * self.local_size_out + pair * 2 + at]


@dataclass
class TensorCoreIntrinEmitter(Emitter):
    a_dtype: str = "float16"
    b_dtype: str = "float16"
    accum_dtype: str = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    chunk: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool | None = False
    thread_var: Any = None

    def __post_init__(self) -> None:
        a, b, c = map(T.dtype, (self.a_dtype, self.b_dtype, self.accum_dtype))
        m, k = 8 if a.bits == 64 else 16, min(256 // a.bits, self.chunk)
        if (m, k) not in mma.shapes(a, b, c, sparse=False):
            raise CompileError(f"no instruction multiplies {a} by {b} into {c}, {k} of K at a time; use T.gemm")
        self._plan(Mma(a, b, c, m, k), self.chunk)

    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        self._multiply(A_local_buf, None, B_local_buf, C_local_buf, k_inner)

    def mma_atom(
        self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, inst_m_idx: Any, inst_n_idx: Any, k_inner: Any = 0
    ) -> None:
        self._multiply(A_local_buf, None, B_local_buf, C_local_buf, k_inner, (inst_m_idx, inst_n_idx))


class INT4TensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """For operands that are declared as bytes, each of which holds two 4-bit integers along K."""

    def _instruction(self) -> Mma:
        return self._form._replace(a=dtypes.int4, b=dtypes.int4, k=2 * self._form.k)


class TransformKind(enum.IntEnum):
    """How far an operand was rearranged beforehand: into micro tiles, into ldmatrix's rows, or into each lane's own."""

    NonTransform = 0
    InterWarpTransform = 1
    IntraWarpTransform = 2
    LDMatrixTransform = 3


class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    def __init__(self, *args: Any, transform_kind_a: int = 0, transform_kind_b: int = 0, **options: Any) -> None:
        super().__init__(*args[:13], **options)
        kinds = (*args[13:], *(transform_kind_a, transform_kind_b)[len(args[13:]) :])
        self.transform_kind_a, self.transform_kind_b = map(TransformKind, kinds)

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        if not self.transform_kind_a:
            return super().ldmatrix_a(A_local_buf, A_shared_buf, ki, rk)
        return self._load_tiled(A_local_buf, A_shared_buf, rk * (self.chunk // self.k_dim) + ki, 0)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        if not self.transform_kind_b:
            return super().ldmatrix_b(B_local_buf, B_shared_buf, ki, rk)
        return self._load_tiled(B_local_buf, B_shared_buf, rk * (self.chunk // self.k_dim) + ki, 1)

    @BuiltInMacro
    def _load_tiled(self, local: Any, grid: Any, step: Any, side: int) -> None:
        """From a buffer of four axes: a grid of micro tiles, each with K along its rows."""
        kind, place = (self.transform_kind_a, self.transform_kind_b)[side], self._place()
        tiles, extent = (self.warp_cols, self.n_dim) if side else (self.warp_rows, self.M_DIM)
        packed = self.num_elems_per_byte if side and kind == TransformKind.LDMatrixTransform else 1
        size, width = (self.local_size_b if side else self.local_size_a) // packed, self.k_dim // packed
        lane, first = place[0], place[1 + side]
        if kind == TransformKind.InterWarpTransform:
            source = _source(grid, True)._replace(element=lambda row, k: grid[row // extent, step, row % extent, k])
            self._load(local, source, first, 0, side)
            return
        for tile in T.unroll(tiles):
            if kind == TransformKind.IntraWarpTransform:
                row = first // extent + tile, step, *divmod(lane * size, grid.shape[-1])
                ldmatrix(grid[row], registers(local, tile * size, size * local.dtype.bits))
            else:
                for slot in T.vectorized(size):
                    local[tile * size + slot] = grid[(first // extent + tile, step, *divmod(lane * size + slot, width))]


@dataclass
class SparseTensorCoreIntrinEmitter(Emitter):
    SPARSE_FACTOR: ClassVar[int] = 2
    SPARSE_SELECTOR: ClassVar[int] = 0
    a_dtype: str = "float16"
    e_dtype: str = "uint8"
    b_dtype: str = "float16"
    accum_dtype: str = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    e_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    warp_k: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool | None = False
    thread_var: Any = None

    def __post_init__(self) -> None:
        a, e, b, c = map(T.dtype, (self.a_dtype, self.e_dtype, self.b_dtype, self.accum_dtype))
        form = deepest_sparse(a)._replace(b=b, c=c, selector=self.SPARSE_SELECTOR)
        if (form.m, form.k) not in mma.shapes(a, b, c, sparse=True) or e.bits > (32 if a.bits == 8 else 16):
            raise CompileError(
                f"no instruction multiplies sparse {a} by {b} into {c}, with {e} metadata; use T.gemm_sp"
            )
        self._plan(form, self.warp_k)
        self.e_factor, self.local_size_e = get_e_factor(a, e), 32 // e.bits

    @BuiltInMacro
    def ldmatrix_e(self, E_local_buf: Any, E_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        (lane, top, _), source = self._place(), _source(E_shared_buf, not self.e_transposed)
        k = (rk * self.warp_k + ki * self.k_dim) // self.e_factor
        for tile in T.unroll(self.warp_rows):
            for slot in T.unroll(self.local_size_e):
                row, column = in_metadata(lane, slot, self._form, 32 // self.local_size_e)
                E_local_buf[tile * self.local_size_e + slot] = source.element(top + tile * self.M_DIM + row, k + column)

    def mma_sp(self, A_local_buf: Any, E_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        self._multiply(A_local_buf, E_local_buf, B_local_buf, C_local_buf, k_inner)
