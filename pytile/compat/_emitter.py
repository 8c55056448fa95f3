"""TileLang's helper for GEMMs that are written warp by warp, on local arrays in mma.sync's register layouts.

The layouts are the instruction's, so code that edits the arrays between the steps works. The MMA
itself is made of shuffles and plain arithmetic, which is far slower than `T.gemm`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.target import WARP

_ROWS = 16  # of an instruction's tile
_QUAD = 4  # the lanes that share a row
_TF32 = 0xFFFFE000  # the bits of a float32 that tensor cores read


def _operand(value: Any) -> Any:
    if not value.dtype.is_float or value.dtype.bits != 32:
        return value
    return T.reinterpret(T.reinterpret(value, T.uint32) & T.uint32(_TF32), T.float32)


@dataclass
class TensorCoreIntrinEmitter:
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
        size = T.dtype(self.a_dtype).bytes
        if size > 4 or size != T.dtype(self.b_dtype).bytes or self.chunk * size < 32 or self.num_elems_per_byte != 1:
            raise CompileError("the emitter takes operands of one width, up to 32 bits, and 32 bytes of K; use T.gemm")
        if self.warp_row_tiles % _ROWS or self.warp_col_tiles % 8:
            raise CompileError("warp_row_tiles must be a multiple of 16, and warp_col_tiles of 8")
        self._word = 4 // size  # elements in a register
        self.micro_size_x, self.micro_size_k = _ROWS, 8 * self._word
        self.micro_size_y = 8 if self.warp_col_tiles % 16 else 16
        self.warp_rows, self.warp_cols = self.warp_row_tiles // _ROWS, self.warp_col_tiles // self.micro_size_y
        self.local_size_a = self.micro_size_x * self.micro_size_k // WARP
        self.local_size_b = self.micro_size_y * self.micro_size_k // WARP
        self.local_size_out = self.micro_size_x * self.micro_size_y // WARP
        self.threads = WARP * self.block_row_warps * self.block_col_warps * self.reduce_k

    def _place(self) -> tuple[Any, Any, Any, Any]:
        """The first row and column of the warp's share; the lane's quad, and its place in that."""
        warp, lane = divmod(T.get_thread_binding() if self.thread_var is None else self.thread_var, WARP)
        rows, columns = self.block_row_warps, self.block_col_warps
        down, along = (warp // columns, warp) if self.is_m_first else (warp, warp // rows)
        return down % rows * self.warp_row_tiles, along % columns * self.warp_col_tiles, lane // _QUAD, lane % _QUAD

    # A lane holds two words of K, half a tile apart, in each group of 8 rows of A, or columns of B.

    def _slot_of_a(self, group: Any, half: Any, at: Any) -> Any:
        return (group // 2 * 4 + half * 2 + group % 2) * self._word + at

    def _slot_of_b(self, group: Any, half: Any, at: Any) -> Any:
        return (group * 2 + half) * self._word + at

    def _slot_of_c(self, row_group: Any, column_group: Any, at: Any) -> Any:
        return (row_group // 2 * (self.warp_col_tiles // 8) + column_group) * 4 + row_group % 2 * 2 + at

    @T.macro
    def _load(self, local: Any, tile: Any, first: Any, count: int, step: Any, slot: Any, k_is_last: bool) -> None:
        *_, quad, member = self._place()
        for group in T.unroll(count // 8):
            for half in T.unroll(2):
                for at in T.vectorized(self._word):
                    row, k = first + group * 8 + quad, step + (half * _QUAD + member) * self._word + at
                    local[slot(group, half, at)] = tile[row, k] if k_is_last else tile[k, row]

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        first, step = self._place()[0], rk * self.chunk + ki * self.micro_size_k
        self._load(A_local_buf, A_shared_buf, first, self.warp_row_tiles, step, self._slot_of_a, not self.a_transposed)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        first, step = self._place()[1], rk * self.chunk + ki * self.micro_size_k
        self._load(B_local_buf, B_shared_buf, first, self.warp_col_tiles, step, self._slot_of_b, self.b_transposed)

    @T.macro
    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        if any(each.buffer.scope != "local" for each in (A_local_buf, B_local_buf, C_local_buf)):
            raise CompileError("the emitter's operands come from T.alloc_local; multiply fragments with T.gemm")
        *_, quad, member = self._place()
        rows, columns, wide = self.warp_row_tiles // 8, self.warp_col_tiles // 8, dtypes.accumulator(C_local_buf.dtype)
        sums, a = T.alloc_local(C_local_buf.shape, wide), T.alloc_local(rows, wide)
        T.copy(C_local_buf, sums)
        for source in range(_QUAD):
            for k in T.unroll(2 * self._word):
                half, at = divmod(k, self._word)
                for row in T.unroll(rows):
                    a[row] = T.shfl_sync(_operand(A_local_buf[self._slot_of_a(row, half, at)]), quad * _QUAD + source)
                for column in T.unroll(2 * columns):
                    group, pair = divmod(column, 2)
                    held = _operand(B_local_buf[self._slot_of_b(group, half, at)])
                    b = wide(T.shfl_sync(held, (2 * member + pair) * _QUAD + source))
                    for row in T.unroll(rows):
                        sums[self._slot_of_c(row, group, pair)] += a[row] * b
        T.copy(sums, C_local_buf)

    @T.macro
    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        """Store to a matrix, at the block's place if `pid_m` and `pid_n` give it, or to a grid of small tiles."""
        top, left, quad, member = self._place()
        if pid_m is not None and pid_n is not None:
            top += pid_m * self.block_row_warps * self.warp_row_tiles
            left += pid_n * self.block_col_warps * self.warp_col_tiles
        for row_group in T.unroll(self.warp_row_tiles // 8):
            for column_group in T.unroll(self.warp_col_tiles // 8):
                for at in T.vectorized(2):
                    i, j = top + row_group * 8 + quad, left + column_group * 8 + 2 * member + at
                    tiled = i // _ROWS, j // self.micro_size_y, i % _ROWS, j % self.micro_size_y
                    C_buf[tiled if C_buf.ndim == 4 else (i, j)] = C_local_buf[
                        self._slot_of_c(row_group, column_group, at)
                    ]
