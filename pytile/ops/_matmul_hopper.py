"""GEMM on sm_90a, warp-specialised by hand.

A persistent block has one thread that loads, and two warpgroups that each multiply half of a tile
and never wait for the other. A finished half waits in registers, and leaves in parts through
stmatrix and TMA while the next is multiplied. The blocks of a cluster take tiles one above
another, and each fetches half of their common operand for both.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.ops._matmul_plain import ABSENT, Form, on_chip
from pytile.ops._matmul_plans import DEPTH_BYTES, HopperMatmulConfig
from pytile.ops._stages import StageBuffer
from pytile.target import TARGETS

_SHARED_BYTES = TARGETS["sm_90a"].shared_bytes - 1024
_MAX_STAGES = 8
_BAND = 16  # tiles, one above another, that are in work at one time
_PART_STEPS = 2  # time for a part to leave shared memory


def program(form: Form, plan: HopperMatmulConfig) -> Any:
    """For operands of one dtype with no scales, whose sums wgmma carries in full."""
    (dtype, _), result, (turn_a, turn_b) = form[:3]
    m, n, k = T.dynamic("m"), T.dynamic("n"), T.dynamic("k")
    order_a, order_b = slice(None, None, -1 if turn_a else 1), slice(None, None, -1 if turn_b else 1)
    left, right, output = T.Tensor((m, k)[order_a], dtype), T.Tensor((k, n)[order_b], dtype), T.Tensor((m, n), result)
    rows, columns, cluster, streams = plan
    wide = dtypes.accumulator(dtype, result)
    own_rows, (width, waiting) = rows // 2, plan.parts(result)
    depth = DEPTH_BYTES // dtype.bytes
    others = 2 * (own_rows * width * result.bytes + (columns * form.bias.bytes if form.bias else 0))
    vector = T.Tensor((n,), form.bias) if form.bias else ABSENT
    stages = (_SHARED_BYTES - others) // ((rows + columns) * DEPTH_BYTES)
    downs, acrosses, tall = T.ceildiv(m, rows * cluster), T.ceildiv(n, columns), _BAND // cluster

    @T.macro
    def for_each_tile(block: Any, clusters: Any, work: Callable[[Any, Any], None]) -> None:
        """Call `work(band, place in it)` for the cluster's share. T.Persistent would divide four times for each."""
        place = T.alloc_var(T.int32, init=block // cluster)
        for band in range(T.ceildiv(downs, tall)):
            count = T.min(tall, downs - band * tall) * acrosses
            while place < count:
                work(band, place)
                place += clusters
            place -= count

    def coordinates(band: Any, place: Any) -> tuple[Any, Any]:
        """Every other band runs backwards, so that it starts on columns that are still in L2."""
        height = T.clamp(downs - band * tall, 1, tall)
        across = T.int32(T.uint32(place) // T.uint32(height))
        down = T.int32(band * tall + place - across * height)  # the casts spare 64-bit arithmetic on `place`
        return down, T.int32(T.if_then_else(band % 2 == 0, across, acrosses - 1 - across))

    def corner(down: Any, across: Any, block: Any) -> tuple[Any, Any]:
        # TMA stores cannot start at a negative index, and T.clamp is the proof that these do not.
        return (T.clamp(down, 0, downs) * cluster + block % cluster) * rows, T.clamp(across, 0, acrosses) * columns

    @T.macro
    def load(a: Any, b: Any, staged: StageBuffer, block: Any, clusters: Any, steps: Any) -> None:
        @T.macro
        def load_tile(band: Any, place: Any) -> None:
            top, first = corner(*coordinates(band, place), block)
            for step in range(steps):
                staged.fill(a[(top, step * depth)[order_a]], b[(step * depth, first)[order_b]], streams=streams)

        for_each_tile(block, clusters, load_tile)

    @T.macro
    def multiply(c: Any, bias: Any, staged: StageBuffer, block: Any, clusters: Any, steps: Any, half: int) -> None:
        below = half * own_rows
        of_a = [slice(below, below + own_rows), slice(None)][order_a]
        sums = T.alloc_fragment((own_rows, columns), wide)
        c_tile = T.alloc_shared((own_rows, width), result)
        held = {start: T.alloc_fragment((own_rows, width), result) for start in waiting}
        last = T.alloc_local((2,), T.int32)  # the coordinates of the tile that was finished last
        last[0], last[1] = -1, 0

        def store(values: Any, start: int, top: Any, first: Any) -> None:
            T.copy(values, c_tile)
            T.tma_copy(c_tile, c[top + below, first + start])

        @T.macro
        def multiply_tile(band: Any, place: Any) -> None:
            first = corner(*coordinates(band, place), block)[1] if form.bias else None
            biases = on_chip(columns, lambda j: bias[first + j] if form.bias else None)
            for step in range(steps):
                staged.wait()
                operands = staged.tile(0, of_a), staged.tile(1)
                T.wgmma_gemm(*operands, sums, turn_a, turn_b, clear_accum=step == 0)
                T.wait_wgmma(1)
                if step > 0:
                    staged.release()
                staged.advance()
                if held and step <= len(held) * _PART_STEPS and last[0] >= 0:
                    for number, start in list(enumerate(held, 1)):
                        if step == T.min(number * _PART_STEPS, steps - 1):
                            store(held[start], start, *corner(last[0], last[1], block))
            last[0], last[1] = coordinates(band, place)
            at = corner(last[0], last[1], block)
            T.wait_wgmma(0)
            staged.release()
            if form.bias or form.epilogue:
                for i, j in T.Parallel(own_rows, columns):
                    sums[i, j] = form.finished(sums[i, j], biases(j))
            for start in list(range(0, columns, width)):
                if start in held:
                    T.copy(sums[:, start : start + width], held[start])
                else:
                    store(sums[:, start : start + width], start, *at)

        for_each_tile(block, clusters, multiply_tile)
        if held and last[0] >= 0:
            at = corner(last[0], last[1], block)
            for start in held:
                store(held[start], start, *at)

    @T.prim_func
    def matmul(a: left, b: right, c: output, bias: vector, clusters: T.int32) -> None:
        steps = T.ceildiv(k, depth)
        with T.Kernel(clusters * cluster, threads=384, cluster_dims=cluster) as block:
            shapes = [rows, depth][order_a], [depth, columns][order_b]
            staged = StageBuffer(min(stages, _MAX_STAGES), shapes, dtype, readers=8, cluster=cluster)
            with T.ws(0):
                T.set_max_nreg(40, 0)
                if T.get_thread_binding() == 0:
                    load(a, b, staged, block, clusters, steps)
            for half in (0, 1):
                with T.ws(1 + half):
                    T.set_max_nreg(232, 1)
                    multiply(c, bias, staged, block, clusters, steps, half)

    return matmul
