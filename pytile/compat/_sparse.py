"""TileLang's host helpers for sparse matrices, and the orders in which CUTLASS's compressors leave metadata."""

from __future__ import annotations

from typing import Any

import pytile.language as T
from pytile import ops
from pytile.compat._mma_layouts import get_ldmatrix_offset_b
from pytile.compat._targets import get_target_compute_version, parse_compute_version
from pytile.core.mma import kept_of_group
from pytile.errors import CompileError

__all__ = ["arange_semi_sparse", "compress", "randint_semi_sparse", "randn_semi_sparse", "torch_compress"]


def compress(A: Any, meta_dtype: object = None, block_m: int | None = None, block_k: int | None = None) -> Any:
    """What `A` keeps, and its metadata in row-major order. The blocks only steer TileLang's own kernel."""
    return ops.compress_sparse(A, meta_dtype or ("int32" if T.dtype(A.dtype) is T.int8 else "int16"))


def torch_compress(dense: Any, meta_dtype: object = None) -> Any:
    return compress(dense, meta_dtype)


def _thinned(values: Any, dtype: Any, transposed: bool) -> Any:
    """With zeros for the larger half of each group."""
    import torch

    dtype = dtype or torch.float16
    kept = kept_of_group(T.dtype(dtype).bits)
    groups = values.unflatten(1, (-1, 2 * kept))
    matrix = torch.where(groups.argsort(-1).argsort(-1) < kept, groups, 0).flatten(1)
    return (matrix.t().contiguous() if transposed else matrix).to(dtype)


def randn_semi_sparse(M: int, K: int, dtype: Any = None, device: Any = "cuda", transposed: bool = False) -> Any:
    import torch

    return _thinned(torch.randn(M, K, device=device), dtype, transposed)


def randint_semi_sparse(
    M: int, K: int, low: int, high: int, dtype: Any = None, device: Any = "cuda", transposed: bool = False
) -> Any:
    import torch

    return _thinned(torch.randint(low, high, (M, K), device=device), dtype or torch.int32, transposed)


def arange_semi_sparse(M: int, K: int, dtype: Any = None, device: Any = "cuda", transposed: bool = False) -> Any:
    import torch

    return _thinned(torch.arange(M * K, device=device).view(M, K), dtype, transposed)


def ldmatrix_trans_32x8_to_shared_16x16_layout(thread_id: Any, local_id: Any) -> tuple[Any, Any]:
    """mma.sp's B of 32 bits. The dense maps use this name for another."""
    return get_ldmatrix_offset_b("B", thread_id, local_id, 0, "float32", transposed=True)


def make_cutlass_metadata_layout_sm8x(buffer: Any, mma_dtype: object) -> T.Layout:
    """Pairs of columns go down the matrix, with each stretch of rows dealt out by eights and each 2 x 2 transposed."""
    (rows, columns), bits = buffer.shape, 32 if T.dtype(mma_dtype).bits == 8 else 16
    if buffer.dtype.bits != bits:
        raise CompileError(f"before sm_90, CUTLASS's metadata for {mma_dtype} has {bits} bits, unlike {buffer.dtype}")
    eights = 64 // bits  # in a stretch

    def place(i: Any, j: Any) -> Any:
        row = i // (8 * eights) * (8 * eights) + i % 8 * eights + i // 8 % eights
        return divmod((j // 2 * rows + row // 2 * 2 + j % 2) * 2 + row % 2, columns)

    return T.Layout(buffer.shape, place)


def make_cutlass_metadata_layout_sm90(buffer: Any, mma_dtype: object, block_k: int) -> T.Layout:
    """Blocks of 64 rows by up to 128 of K go down the matrix. For wider types, each has its bytes in a warp's order."""
    (rows, columns), bits, depth = buffer.shape, T.dtype(mma_dtype).bits, min(block_k, 128)
    steps, rest = divmod(depth, 512 // bits)
    if buffer.dtype.bits != 8 or rest or not steps:
        raise CompileError(f"on sm_90, CUTLASS's metadata is bytes, for a block_k that is a multiple of {512 // bits}")
    run = 32 // bits  # bytes of a row that stay together
    width = 2 * run * steps

    def place(i: Any, k: Any) -> Any:
        inside = i % 64 * width + k % width
        if bits > 8:
            lane = (i // 16 % 4 * 2 + k // run % 2) * 8 + i % 8
            inside = ((lane * steps + k // (2 * run) % steps) * 2 + i // 8 % 2) * run + k % run
        return divmod((k // width * T.ceildiv(rows, 64) + i // 64) * 64 * width + inside, columns)

    return T.Layout(buffer.shape, place)


def make_cutlass_metadata_layout(
    buffer: Any, mma_dtype: object = "float16", arch: str | None = None, **extra_args: Any
) -> T.Layout:
    if parse_compute_version(arch or get_target_compute_version()) >= (9, 0):
        return make_cutlass_metadata_layout_sm90(buffer, mma_dtype, **extra_args)
    return make_cutlass_metadata_layout_sm8x(buffer, mma_dtype)
