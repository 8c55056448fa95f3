"""Matrix products on sm_90a, with the roles written out.

A persistent block has one thread that loads and two warpgroups that multiply. The loads run on into
the next tile while the results leave through stmatrix and TMA. The blocks of a cluster take tiles
one above another, and each fetches half of their common operand for both.
"""

from __future__ import annotations

from functools import cache, lru_cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import dtypes
from pytile.dtypes import DType
from pytile.jit import compile
from pytile.ops._arrays import REMEMBERED_SHAPES
from pytile.target import TARGETS

_DEPTH_BYTES = 128  # of a tile along K: one row of the widest swizzle
_SHARED_BYTES = TARGETS["sm_90a"].shared_bytes - 1024
_MAX_STAGES = 8
_SHORT = 2048  # a product up to this long spends a good part of its time on results
_DEFERRED_STEPS = 4  # time for the part before to leave shared memory
# Tiles, with the time that each takes for a given product against the first. Smaller ones load more per product.
_TILES = {(128, 256): 1.0, (128, 192): 1.08, (128, 128): 1.12, (128, 64): 1.6, (64, 128): 1.6, (64, 64): 2.2}


class Plan(NamedTuple):
    """The counts are constants of the kernel, since dividing by run-time values costs a few percent."""

    rows: int
    columns: int
    across: int  # tiles in a row of the result
    blocks: int
    cluster: int
    parts: int  # in which a tile leaves, so that it takes less room from the stages
    defers: bool  # the last part waits in registers, and leaves during the next tile's products


@lru_cache(REMEMBERED_SHAPES)
def choose_plan(m: int, n: int, k: int, result: DType, multiprocessors: int) -> Plan:
    def time(tile: tuple[int, int]) -> float:
        waves = T.ceildiv(T.ceildiv(m, tile[0]) * T.ceildiv(n, tile[1]), multiprocessors)
        return waves * tile[0] * tile[1] * _TILES[tile]

    return plan_for(min(_TILES, key=time), m, n, k, result, multiprocessors)


def plan_for(tile: tuple[int, int], m: int, n: int, k: int, result: DType, multiprocessors: int) -> Plan:
    rows, columns = tile
    cluster = 2 if T.ceildiv(m, rows) % 2 == 0 else 1
    parts = max(1, rows * columns * result.bytes // 32768) if columns != 192 else 3
    blocks = max(1, multiprocessors // cluster) * cluster
    return Plan(rows, columns, T.ceildiv(n, columns), blocks, cluster, parts, parts == 2 and k <= _SHORT)


@cache
def matmul_kernel(dtype: DType, result: DType, turn_a: bool, turn_b: bool, plan: Plan) -> Any:
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    order_a, order_b = slice(None, None, -1 if turn_a else 1), slice(None, None, -1 if turn_b else 1)
    left, right, product = T.Tensor((m, k)[order_a], dtype), T.Tensor((k, n)[order_b], dtype), T.Tensor((m, n), result)
    rows, columns, tiles_across, blocks, cluster, parts, defers = plan
    depth, width = _DEPTH_BYTES // dtype.bytes, columns // parts
    a_shape, b_shape = [rows, depth][order_a], [depth, columns][order_b]
    stages = min(_MAX_STAGES, (_SHARED_BYTES - rows * width * result.bytes) // ((rows + columns) * _DEPTH_BYTES))

    @T.prim_func
    def matmul(a: left, b: right, c: product) -> None:
        steps, grid = T.ceildiv(k, depth), [T.ceildiv(m, rows * cluster), tiles_across]
        with T.Kernel(blocks, threads=384, cluster_dims=cluster) as block:
            a_tiles = T.alloc_shared((stages, *a_shape), dtype)
            b_tiles = T.alloc_shared((stages, *b_shape), dtype)
            full, empty = T.alloc_barrier([1] * stages), T.alloc_barrier([8 * cluster] * stages)
            turn = T.alloc_var(T.int32)  # counts the steps through two rounds of the stages: a stage, and a parity
            thread = T.get_thread_binding()

            with T.ws(0):
                T.set_max_nreg(40, 0)
                if thread == 0:
                    for down, across in T.Persistent(grid, blocks // cluster, block // cluster):
                        top = (down * cluster + block % cluster) * rows
                        for step in range(steps):
                            stage = turn % stages
                            T.barrier_wait(empty[stage], turn // stages + 1)
                            from_a, from_b = (top, step * depth)[order_a], (step * depth, across * columns)[order_b]
                            T.tma_copy(a[from_a], a_tiles[stage, :, :], barrier=full[stage])
                            T.tma_copy(b[from_b], b_tiles[stage, :, :], barrier=full[stage], multicast=cluster > 1)
                            T.barrier_arrive(full[stage])
                            turn = (turn + 1) % (2 * stages)

            with T.ws(1, 2):
                T.set_max_nreg(232, 1)
                sums = T.alloc_fragment((rows, columns), dtypes.accumulator(dtype, result))
                c_tile = T.alloc_shared((rows, width), result)
                last_part = T.alloc_fragment((rows, width), result)
                last_down, last_across = T.alloc_var(T.int32, init=-1), T.alloc_var(T.int32)

                @T.macro
                def store(values: Any, part: int) -> None:
                    # TMA stores cannot start at a negative index, and T.clamp is the proof that these do not.
                    top = T.clamp(last_down, 0, grid[0]) * (rows * cluster) + block % cluster * rows
                    T.copy(values, c_tile)
                    T.tma_copy(c_tile, c[top, T.clamp(last_across, 0, grid[1]) * columns + part * width])

                for down, across in T.Persistent(grid, blocks // cluster, block // cluster):
                    for step in range(steps):
                        stage = turn % stages
                        T.barrier_wait(full[stage], turn // stages)
                        operands = a_tiles[stage, :, :], b_tiles[stage, :, :]
                        T.wgmma_gemm(*operands, sums, turn_a, turn_b, clear_accum=step == 0)
                        T.wait_wgmma(1)
                        if step > 0:
                            _release(empty[(turn + stages - 1) % stages], cluster)
                        turn = (turn + 1) % (2 * stages)
                        if defers and last_down >= 0 and step == T.min(_DEFERRED_STEPS, steps - 1):
                            store(last_part, parts - 1)
                    T.wait_wgmma(0)
                    _release(empty[(turn + stages - 1) % stages], cluster)
                    last_down, last_across = down, across
                    for part in list(range(parts - defers)):
                        store(sums[:, part * width : (part + 1) * width], part)
                    if defers:
                        T.copy(sums[:, columns - width :], last_part)
                if defers and last_down >= 0:
                    store(last_part, parts - 1)

    return compile(matmul)


@T.macro
def _release(empty: Any, cluster: int) -> None:
    """Each warp tells each block of the cluster that it has read a stage."""
    lane = T.get_thread_binding() % 32
    if lane < cluster:
        T.barrier_arrive(empty, cta_id=lane if cluster > 1 else None)
