"""GEMMs of any size."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops import _matmul_hopper as hopper
from pytile.ops import _matmul_plans as plans
from pytile.ops._arrays import dense, empty_like, hopper_sm_count, require_flag
from pytile.ops._compile import compile_lazily
from pytile.runtime import arrays
from pytile.runtime.arrays import Array
from pytile.target import SECTOR_BYTES

_ENOUGH_BLOCKS = 128  # about one for each SM of a large GPU
RESULTS = {
    **{dtype: dtype for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)},
    **dict.fromkeys((dtypes.int8, dtypes.uint8, dtypes.int32), dtypes.int32),
    **dict.fromkeys((dtypes.float8_e4m3fn, dtypes.float8_e5m2), dtypes.float32),
}


class MatmulConfig(NamedTuple):
    rows: int
    columns: int
    depth: int
    threads: int
    stages: int = 3


def run_matmul(a: Any, b: Any, tf32: bool) -> Any:
    (left, turn_a), (right, turn_b) = _matrix(a, "a"), _matrix(b, "b")
    (m, k), (depth, n) = left.shape[:: -1 if turn_a else 1], right.shape[:: -1 if turn_b else 1]
    if left.dtype not in RESULTS:
        raise ArgumentError(f"`a` has dtype {left.dtype}; matmul takes {', '.join(RESULTS)}")
    if right.dtype is not left.dtype or depth != k:
        raise ArgumentError(f"`b` must be {left.dtype} with {k} rows, to match `a`, not {right.dtype} with {depth}")
    held = dtypes.tfloat32 if require_flag(tf32, "tf32") and left.dtype is dtypes.float32 else left.dtype
    c = empty_like(left, (m, n), RESULTS[left.dtype])
    operands = left.argument(), right.argument(), c.argument()
    # wgmma reads only 16-bit operands across K.
    suits_wgmma = held.bytes == 2 or ((held.bytes == 1 or held is dtypes.tfloat32) and turn_b and not turn_a)
    if suits_wgmma and (sm_count := hopper_sm_count(left, right, c)):
        straddles, is_fp8 = (_straddles(left), _straddles(right)), held.is_float and held.bytes == 1
        problem = plans.Problem(m, n, k * held.bytes, c.dtype, turn_b, straddles, promotes=is_fp8)
        plan, _, clusters, slices = plans.choose_schedule(problem, sm_count)
        hopper.matmul_kernel(held, c.dtype, turn_a, turn_b, plan, is_fp8)(*operands, clusters, slices)
    elif c.size:
        matmul_kernel(held, c.dtype, turn_a, turn_b, choose_plan(m, n, held))(*operands)
    return c.value


def _matrix(value: Any, name: str) -> tuple[Array, bool]:
    """A contiguous matrix, and whether the argument is its transpose."""
    array = arrays.describe(value, name)
    if len(array.shape) != 2:
        raise ArgumentError(f"`{name}` must have two axes, not {len(array.shape)}")
    if array.strides != (1, array.shape[0]) or 1 in array.shape:
        return dense(array, name), False
    turned = value.T if array.library.has_views else value
    return array._replace(value=turned, shape=array.shape[::-1], strides=array.strides[::-1]), True


def _straddles(matrix: Array) -> bool:
    return bool((matrix.address | matrix.shape[1] * matrix.dtype.bytes) % SECTOR_BYTES)


def choose_plan(m: int, n: int, dtype: DType) -> MatmulConfig:
    on_tensor_cores = dtype.bytes < 4 or dtype is dtypes.tfloat32
    depth = 128 // dtype.bytes if on_tensor_cores else 16
    if dtype is not dtypes.float64 and min(m, n) > 64 and T.ceildiv(m, 128) * T.ceildiv(n, 128) >= _ENOUGH_BLOCKS:
        return MatmulConfig(128, 128, depth, 128 if on_tensor_cores else 256)
    return MatmulConfig(16 if m <= 16 else 64, 64, depth, 128)


@cache
def matmul_kernel(dtype: DType, result: DType, turn_a: bool, turn_b: bool, plan: MatmulConfig) -> Any:
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    order_a, order_b = slice(None, None, -1 if turn_a else 1), slice(None, None, -1 if turn_b else 1)
    left, right, output = T.Tensor((m, k)[order_a], dtype), T.Tensor((k, n)[order_b], dtype), T.Tensor((m, n), result)

    @T.prim_func
    def matmul(a: left, b: right, c: output) -> None:
        with T.Kernel(T.ceildiv(n, plan.columns), T.ceildiv(m, plan.rows), threads=plan.threads) as (bx, by):
            a_tile = T.alloc_shared((plan.rows, plan.depth)[order_a], dtype)
            b_tile = T.alloc_shared((plan.depth, plan.columns)[order_b], dtype)
            c_tile = T.alloc_shared((plan.rows, plan.columns), result)
            sums = T.alloc_fragment((plan.rows, plan.columns), dtypes.accumulator(dtype, result))
            T.use_swizzle(8)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, plan.depth), num_stages=plan.stages):
                T.copy(a[(by * plan.rows, step * plan.depth)[order_a]], a_tile)
                T.copy(b[(step * plan.depth, bx * plan.columns)[order_b]], b_tile)
                T.gemm(a_tile, b_tile, sums, transpose_A=turn_a, transpose_B=turn_b)
            T.copy(sums, c_tile)
            T.copy(c_tile, c[by * plan.rows, bx * plan.columns])

    return compile_lazily(matmul)
