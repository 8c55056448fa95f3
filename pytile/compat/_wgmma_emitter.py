"""TileLang's emitters for warpgroups. Each step is a `T.wgmma_gemm`, so the compiler still makes the descriptors."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import pytile.language as T
from pytile.compat import _gemms
from pytile.compat._emitter import Emitter, SparseTensorCoreIntrinEmitter, TensorCoreIntrinEmitter
from pytile.errors import CompileError
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.buffers import View
from pytile.frontend.values import describe
from pytile.language import _regions as regions
from pytile.language._arguments import choice
from pytile.language._hopper import wait_wgmma
from pytile.target import WARP, WARPGROUP

__all__ = [
    "WGMMATensorCoreIntrinEmitter",
    "WGSparseTensorCoreIntrinEmitter",
    "alloc_descriptor",
    "alloc_wgmma_desc",
]

_ROWS, _MOST_COLUMNS, _WARPS = 64, 256, WARPGROUP // WARP


@dataclass(eq=False)
class Descriptor:
    """Names the tile that an emitter last gave it, while tracing."""

    tile: View | None = None


def alloc_descriptor(kind: str = "wgmma", dtype: object = "uint64") -> Descriptor:
    choice(kind, "the kind of a descriptor", {"wgmma": None})
    return Descriptor()


def alloc_wgmma_desc(dtype: object = "uint64") -> Descriptor:
    return Descriptor()


def select_wgmma_inst_n(warp_col_tiles: int) -> int:
    """The columns of one atom."""
    return max((n for n in range(16, _MOST_COLUMNS + 1, 16) if warp_col_tiles % n == 0), default=8)


def _described(descriptor: object) -> View:
    if not isinstance(descriptor, Descriptor) or descriptor.tile is None:
        raise CompileError(
            f"this takes a T.alloc_wgmma_desc that the emitter has initialised, not {describe(descriptor)}"
        )
    return descriptor.tile


def _box(matrix: object, rows: slice, columns: slice, transposed: bool) -> Any:
    view = regions.without_units(regions.tile(matrix, "an operand of wgmma"), rank=2)
    return view[columns, rows] if transposed else view[rows, columns]


class _ForWarpgroups(Emitter):
    wgmma_inst_m = _ROWS

    def _plan_warpgroups(self) -> None:
        if self.block_row_warps % _WARPS:
            raise CompileError(f"for wgmma, block_row_warps is a multiple of {_WARPS}, not {self.block_row_warps}")
        self.wgmma_inst_n = select_wgmma_inst_n(self.warp_col_tiles)
        self.wgmma_prefix = f"m{_ROWS}n{self.wgmma_inst_n}k{self.k_dim}"
        self.wgmma_num_inst_m, self.wgmma_num_inst_n = self.warp_rows, self.warp_col_tiles // self.wgmma_inst_n
        self.wgmma_num_k_atoms = self._depth // self.k_dim
        self.wgmma_a_regs = 4 * self.warp_rows * self.wgmma_num_k_atoms
        self.wgmma_accum_regs = self.warp_rows * self.warp_col_tiles * T.dtype(self.accum_dtype).bytes // 8

    def _assign_a_shared_layout(self, layout: object) -> Any:
        return self

    _assign_b_shared_layout = _assign_a_shared_layout

    def _holder_of_row(self, tile: Any) -> tuple[Any, Any]:
        """The warps of a warpgroup take its micro tiles in turn."""
        return tile // (_WARPS * self.warp_rows) * _WARPS + tile % _WARPS, tile // _WARPS % self.warp_rows

    def _finish(self, wg_wait: int) -> None:
        if wg_wait >= 0:
            wait_wgmma(wg_wait)


class WGMMATensorCoreIntrinEmitter(_ForWarpgroups, TensorCoreIntrinEmitter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._plan_warpgroups()

    def wgmma(self, A_region: Any, B_region: Any, C_region: Any, clear_accum: Any = False, wg_wait: int = 0) -> None:
        _gemms.wgmma_gemm(A_region, B_region, C_region, self.a_transposed, self.b_transposed, clear_accum=clear_accum)
        self._finish(wg_wait)

    wgmma_rs = wgmma

    def compute_wgmma_a_desc_params(self, A_region: object) -> None:
        """The compiler works them out, for the layout that the tile gets."""

    def compute_wgmma_b_desc_params(self, B_region: object) -> None:
        """As for A."""

    def init_wgmma_a_desc(self, desc_a: Descriptor, A_region: object, a_params: object = None) -> None:
        desc_a.tile = regions.tile(A_region, "what a descriptor describes")

    def init_wgmma_b_desc(self, desc_b: Descriptor, B_region: object, b_params: object = None) -> None:
        self.init_wgmma_a_desc(desc_b, B_region)

    def wgmma_arrive(self, A_buf: object = None, C_buf: object = None) -> None:
        """Each GEMM begins with its fences."""

    wgmma_fence_a = wgmma_fence_c = wgmma_arrive

    def wgmma_commit(self) -> None:
        _gemms.warpgroup_commit_batch()

    def wgmma_wait(self, n: int = 0) -> None:
        wait_wgmma(n)

    def wgmma_ss_atom(
        self,
        desc_a: object,
        desc_b: object,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        a_params: object,
        b_params: object,
        clear_accum: Any = False,
    ) -> None:
        self.wgmma_rs_atom(_described(desc_a), desc_b, C_buf, inst_m_idx, inst_n_idx, ki, b_params, clear_accum)

    def wgmma_rs_atom(
        self,
        A_buf: Any,
        desc_b: object,
        C_buf: Any,
        inst_m_idx: Any,
        inst_n_idx: Any,
        ki: Any,
        b_params: object,
        clear_accum: Any = False,
    ) -> None:
        """One instruction of each warpgroup. Along an axis where it has only one, those make one GEMM."""

        def parts(groups: int, each: int, number: Any, extent: int) -> list[slice]:
            starts = [(group * each + number) * extent for group in range(groups)]
            return [slice(0, groups * extent)] if each == 1 else [slice(start, start + extent) for start in starts]

        down = parts(self.block_row_warps // _WARPS, self.wgmma_num_inst_m, inst_m_idx, _ROWS)
        along = parts(self.block_col_warps, self.wgmma_num_inst_n, inst_n_idx, self.wgmma_inst_n)
        k, clears = slice(ki * self.k_dim, (ki + 1) * self.k_dim), as_condition(clear_accum) & (ki == 0)
        for rows, columns in itertools.product(down, along):
            a, b = _box(A_buf, rows, k, self.a_transposed), _box(_described(desc_b), k, columns, self.b_transposed)
            _gemms.wgmma_gemm(a, b, C_buf[rows, columns], self.a_transposed, self.b_transposed, clear_accum=clears)


class WGSparseTensorCoreIntrinEmitter(_ForWarpgroups, SparseTensorCoreIntrinEmitter):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._plan_warpgroups()

    def wgmma_ss(
        self, A_region: Any, E_region: Any, B_region: Any, C_region: Any, clear_accum: Any = False, wg_wait: int = 0
    ) -> None:
        turns = self.a_transposed, self.e_transposed, self.b_transposed
        _gemms.wgmma_gemm_sp(A_region, E_region, B_region, C_region, *turns, clear_accum=clear_accum)
        self._finish(wg_wait)

    wgmma_rs = wgmma_ss
