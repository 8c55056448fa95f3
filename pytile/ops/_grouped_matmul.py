"""`grouped_matmul`: the GEMMs of a mixture of experts, whose groups of tokens are known only on the device."""

from __future__ import annotations

from functools import cache
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.errors import ArgumentError
from pytile.ops import _matmul_plans as plans
from pytile.ops._arrays import dense, empty_like, target_of
from pytile.ops._compile import compile_lazily
from pytile.ops._matmul import Operand, matrices, operand_dtypes, result_dtype, wgmma_sm_count
from pytile.ops._matmul_plain import Form
from pytile.ops._matmul_plans import MatmulConfig
from pytile.runtime import arrays

_LISTED = 128  # tiles whose rows one block looks up


def run_grouped_matmul(a: Any, b: Any, offsets: Any, tf32: bool, out_dtype: Any = None) -> Any:
    first, second, starts = arrays.describe(a, "a"), arrays.describe(b, "b"), dense(offsets, "offsets")
    held, shape = operand_dtypes(first, second, tf32), result_shape(first.shape, second.shape, starts.shape)
    if starts.dtype not in (dtypes.int32, dtypes.int64):
        raise ArgumentError(f"`offsets` must be int32 or int64, not {starts.dtype}")
    c, groups = empty_like(first, shape, result_dtype(first.dtype, False, out_dtype)), starts.size - 1
    if not c.size:
        return c.value
    # A group can start at any row of a tensor, but not at any column.
    by_rows, (m, n), k = len(second.shape) == 3, shape[-2:], first.shape[1]
    left, right = matrices(first, "a", not by_rows), matrices(second, "b", None if by_rows else False)
    form = Form(held, c.dtype, (left.turned, right.turned))
    rows, depth = (T.ceildiv(m, max(groups, 1)), k) if by_rows else (m, T.ceildiv(k, groups))
    if sm_count := wgmma_sm_count(held[0], left, right, Operand(c, (c.size // (m * n), m, n), False)):
        problem = plans.Problem(
            rows, n, depth * held[0].bytes, c.dtype, right.turned, (False, False), held[0].bytes == 1
        )
        plan = plans.choose_plain(max(groups, 2), problem, held[0], sm_count)[0]
    else:
        plan = plans.choose_portable(groups, rows, n, held[0], target_of(c))
    kernel = (rows_kernel if by_rows else depth_kernel)(form, plan, starts.dtype)
    kernel(left.argument(2), right.argument(len(second.shape)), starts.argument(), c.argument())
    return c.value


def result_shape(a: tuple[int, ...], b: tuple[int, ...], offsets: tuple[int, ...]) -> tuple[int, ...]:
    if len(a) != 2:
        raise ArgumentError(f"`a` must have two axes, not {len(a)}")
    if len(b) not in (2, 3) or b[-2] != a[1]:
        raise ArgumentError(f"`b` must have shape (groups, {a[1]}, n) or ({a[1]}, n), to match `a`, not {tuple(b)}")
    if len(offsets) != 1 or offsets[0] < 1 or (len(b) == 3 and offsets[0] != b[0] + 1):
        count = b[0] + 1 if len(b) == 3 else "groups + 1"
        raise ArgumentError(
            f"`offsets` must have shape ({count},), each group's start and the last one's end, not {tuple(offsets)}"
        )
    return (a[0], b[2]) if len(b) == 3 else (offsets[0] - 1, a[0], b[1])


def _tiles(form: Form, plan: MatmulConfig) -> tuple[Any, Any, Any]:
    a_tile = T.alloc_shared(form.order(0, plan.rows, plan.depth), form.operands[0])
    b_tile = T.alloc_shared(form.order(1, plan.depth, plan.columns), form.operands[1])
    return a_tile, b_tile, T.alloc_fragment((plan.rows, plan.columns), form.sums)


@cache
def rows_kernel(form: Form, plan: MatmulConfig, index: Any) -> Any:
    """Each group of rows has its own matrix. A first launch lists the tiles, none of which spans two groups."""
    m, n, k, groups = map(T.dynamic, ("m", "n", "k", "groups"))
    left, right = T.Tensor((m, k), form.operands[0]), T.Tensor((groups, *form.order(1, k, n)), form.operands[1])
    bounds, output, (rows, columns, depth) = T.Tensor((groups + 1,), index), T.Tensor((m, n), form.result), plan[:3]

    @T.prim_func
    def grouped_matmul(a: left, b: right, offsets: bounds, c: output) -> None:
        most = T.int32(m // rows + groups + 2)
        listed = T.alloc_global((most, 4), T.int32)
        with T.Kernel(T.ceildiv(most, _LISTED), threads=_LISTED) as block:
            tile = block * _LISTED + T.get_thread_binding()
            found, start, before = T.alloc_local((4,), T.int32), T.alloc_var(T.int32), T.alloc_var(T.int32)
            T.clear(found)
            for group in range(-1, groups + 1):  # the rows before the first group and after the last take no steps
                end = T.int32(T.clamp(offsets[group + 1] if group < groups else m, start, m))
                if tile >= before:
                    top = start + T.int32(T.min(tile - before, T.ceildiv(end - start, rows))) * rows
                    found[0], found[1], found[2] = group, T.min(top, end), end
                    found[3] = T.ceildiv(k, depth) if 0 <= group < groups else 0
                before += T.ceildiv(end - start, rows)
                start = end
            for field in T.vectorized(4):
                listed[tile, field] = found[field]
        with T.Kernel(T.ceildiv(n, columns), most, threads=plan.threads) as (bx, by):
            a_tile, b_tile, sums = _tiles(form, plan)
            group, top, end, steps = (listed[by, field] for field in range(4))
            top, steps = T.clamp(top, 0, m), T.clamp(steps, 0, T.ceildiv(k, depth))
            T.use_swizzle(8)
            if top < end:
                T.clear(sums)
                for step in T.Pipelined(steps, num_stages=plan.stages):
                    T.copy(a[top, step * depth], a_tile)
                    T.copy(b[(group, *form.order(1, step * depth, bx * columns))], b_tile)
                    T.gemm(a_tile, b_tile, sums, *form.turned)
                for i, j in T.Parallel(rows, columns):
                    if top + i < end:
                        c[top + i, bx * columns + j] = sums[i, j]

    return compile_lazily(grouped_matmul)


@cache
def depth_kernel(form: Form, plan: MatmulConfig, index: Any) -> Any:
    """Each group of K gives its own result. `a` is turned, so that K runs down both operands."""
    m, n, k, groups = map(T.dynamic, ("m", "n", "k", "groups"))
    left, right = T.Tensor((k, m), form.operands[0]), T.Tensor((k, n), form.operands[1])
    bounds, output = T.Tensor((groups + 1,), index), T.Tensor((groups, m, n), form.result)
    rows, columns, depth = plan[:3]

    @T.prim_func
    def grouped_matmul(a: left, b: right, offsets: bounds, c: output) -> None:
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), groups, threads=plan.threads) as (bx, by, group):
            a_tile, b_tile, sums = _tiles(form, plan)
            start = T.int32(T.clamp(offsets[group], 0, k))
            length = T.int32(T.clamp(offsets[group + 1], start, k)) - start
            whole, rest = length // depth, length % depth

            def load(step: Any) -> None:
                T.copy(a[start + step * depth, by * rows], a_tile)
                T.copy(b[start + step * depth, bx * columns], b_tile)

            T.use_swizzle(8)
            T.clear(sums)
            for _ in T.Pipelined(T.min(rest, 1), num_stages=plan.stages):
                load(whole)
                for tile in (a_tile, b_tile):  # both, since the next group's values need not be finite
                    for i, j in T.Parallel(*tile.shape):
                        if i >= rest:
                            tile[i, j] = 0
                T.gemm(a_tile, b_tile, sums, transpose_A=True)
            for step in T.Pipelined(whole, num_stages=plan.stages):
                load(step)
                T.gemm(a_tile, b_tile, sums, transpose_A=True)
            T.copy(sums, c[group, by * rows, bx * columns])

    return compile_lazily(grouped_matmul)
