"""Choose the tiles of a GEMM: on sm_90a, by a model of the time that their waves take.

Times are in units of one element of a tile in one step along K. They are fitted to an H100, where a unit is 13 ps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.ops._arrays import REMEMBERED_SHAPES
from pytile.target import WARPGROUP, Target

DEPTH_BYTES = 128  # of a step along K: one row of the widest swizzle
MAX_SLICES = 64
_PART = 64  # columns of results that leave together, at most
_FRAGMENT_REGISTERS = 176  # for sums, and for results that wait
_TILES = [*((128, columns) for columns in range(256, 63, -16)), *((256, columns) for columns in range(176, 143, -16))]
_PLAIN_TILES = (128, 256), (128, 192), (128, 128), (128, 64), (64, 128), (64, 64)
_SMALL_TILE = 128 * 128  # with one such for each SM, the operands' way from memory is the limit
_STAGE_BYTES = 192 << 10  # of all the stages
FEW_ROWS = 64  # or fewer make one row of narrow tiles, which only stream b
_SHORT_FLOATS = dtypes.bfloat16, dtypes.tfloat32
_LEAST_STEPS = 8  # of a slice
_SHORT_BYTES = 256  # of K

_LOAD = 36  # what a row or a column of the operands adds to a step
_READ = 30  # and a row again, on its way into the tensor cores
_FETCH = 0.91  # and to all the SMs' steps, when L2 is the limit
_STRADDLING = 196  # fetching one that straddles sectors; this runs beside the wgmmas
_BYTE = 0.033  # of the operands, from device memory
_IDLE_PART = 20_000  # a part that leaves while the tensor cores stand idle
_NARROW_PARTS = 1.15  # how much more than modelled a lone small tile takes by hand, with its results in narrow parts
_CLUSTER = 70_000  # starting and ending a cluster
_LAUNCH, _PARTIAL_SUM = 100_000, 0.45  # adding up slices, and each element of one


class Problem(NamedTuple):
    m: int
    n: int
    k_bytes: int
    result: DType
    turn_b: bool
    straddles: tuple[bool, bool]  # whether each operand's rows can start within a sector
    promotes: bool = False  # wgmma would carry the sums in fewer bits than float32, as it does for 8-bit floats


class HopperMatmulConfig(NamedTuple):
    rows: int
    columns: int
    cluster: int
    streams: bool = False  # few blocks read each tile of b, and at one time, so L2 need not keep it

    @property
    def half(self) -> tuple[int, int]:
        """The shape of a warpgroup's share of a tile."""
        return max(self.rows // 2, 64), self.columns

    def parts(self, result: DType) -> tuple[int, range]:
        """The width of a half's parts, and the first columns of those that can wait in registers."""
        rows, columns = self.half
        width = math.gcd(columns, _PART)
        room = 4 * (_FRAGMENT_REGISTERS * WARPGROUP - rows * columns) // (rows * width * result.bytes)
        return width, range(width, columns, width)[: room if width > 16 else 0]


class Schedule(NamedTuple):
    plan: HopperMatmulConfig
    waves: int
    clusters: int  # the fewest that need no more waves: idle SMs leave their power to the rest
    slices: int


@lru_cache(REMEMBERED_SHAPES)
def choose_schedule(problem: Problem, sm_count: int) -> Schedule | None:
    """For the kernel that is scheduled by hand; or None, where the plain one is as fast."""
    best = min(_schedules(problem, sm_count), key=lambda schedule: _time(schedule, problem))
    plain, (rows, columns, cluster, _) = _plain_schedule(1, problem, sm_count), best.plan
    is_small = best.waves == 1 and rows * columns <= _SMALL_TILE
    if _time(plain, problem) < _time(best, problem) * (_NARROW_PARTS if is_small else 1):
        return None
    return best._replace(plan=best.plan._replace(streams=cluster == 1 and (is_small or problem.m <= 2 * rows)))


def _schedules(problem: Problem, sm_count: int) -> Iterator[Schedule]:
    for rows, columns in _TILES:
        if not problem.turn_b and columns % _PART:
            continue  # a tile with K down its columns is slow unless it is whole panels
        for cluster in range(1, min(2, sm_count) + 1):
            count = T.ceildiv(problem.m, rows * cluster) * T.ceildiv(problem.n, columns)
            yield _in_waves(HopperMatmulConfig(rows, columns, cluster), count, sm_count // cluster)


def _in_waves(plan: HopperMatmulConfig, count: int, room: int) -> Schedule:
    waves = T.ceildiv(count, room)
    return Schedule(plan, waves, T.ceildiv(count, waves), 1)


def _plain_schedule(batch: int, problem: Problem, sm_count: int) -> Schedule:
    def planned(rows: int, columns: int) -> Iterator[Schedule]:
        plan = HopperMatmulConfig(rows, columns, 1)
        count = batch * T.ceildiv(problem.m, rows) * T.ceildiv(problem.n, columns)
        yield _in_waves(plan, max(count, 1), sm_count)
        if (slices := _slices(batch, count, problem, sm_count)) > 1:
            yield Schedule(plan, 1, count, slices)

    # A step's own sums are 128 columns wide. With a short K, storing the results is the limit, and those leave sooner.
    widths = (
        (64, 128) if problem.k_bytes <= _SHORT_BYTES else (64, 128, 256) if problem.promotes else (64, 128, 192, 256)
    )
    schedules = (schedule for tile in _PLAIN_TILES if tile[1] in widths for schedule in planned(*tile))
    return min(schedules, key=lambda schedule: _time(schedule, problem))


def _time(schedule: Schedule, problem: Problem) -> float:
    plan, waves, clusters, slices = schedule
    rows, columns, cluster, _ = plan
    width, waiting = plan.parts(dtypes.float32 if slices > 1 else problem.result)
    straddling = _STRADDLING * (rows * problem.straddles[0] + columns // cluster * problem.straddles[1])
    fetching = _FETCH * clusters * slices * (rows + columns) * cluster
    step = max(rows * columns + _LOAD * (rows + columns) + _READ * rows, straddling, fetching)
    idle_parts = waves * (plan.half[1] // width - len(waiting)) + len(waiting)
    time = waves * T.ceildiv(problem.k_bytes, DEPTH_BYTES * slices) * step + idle_parts * _IDLE_PART
    time += (cluster > 1) * _CLUSTER
    floor = _BYTE * problem.k_bytes * (problem.m + problem.n)
    time = max(time, floor) + min(time, floor) / 10  # the two never overlap perfectly
    return time + (slices > 1) * (_LAUNCH + _PARTIAL_SUM * slices * problem.m * problem.n)


class MatmulConfig(NamedTuple):
    """The tiles of the plain kernel."""

    rows: int
    columns: int
    depth: int
    threads: int
    stages: int = 3
    is_sliced: bool = False
    streams: int = 0  # how many operands, b first, L2 need not keep


def choose_portable(batch: int, m: int, n: int, dtype: DType, target: Target) -> MatmulConfig:
    """Without cp.async a step is half as deep, since the next one waits in registers."""
    if dtype.bytes == 1:
        on_tensor_cores = dtype.is_integer or target.has_fp8_mma
    else:
        on_tensor_cores = dtype is dtypes.float16 or (target.has_ampere_mma and dtype in _SHORT_FLOATS)
    depth = DEPTH_BYTES // dtype.bytes // (2 - target.has_cp_async) if on_tensor_cores else 16
    count = batch * T.ceildiv(m, 128) * T.ceildiv(n, 128)
    if dtype is not dtypes.float64 and min(m, n) > 64 and count >= target.sm_count * 15 // 16:
        return MatmulConfig(128, 128, depth, 128 if on_tensor_cores else 256)
    return MatmulConfig(16 if m <= 16 else 64, 64, depth, 128)


@lru_cache(REMEMBERED_SHAPES)
def choose_plain(batch: int, problem: Problem, dtype: DType, sm_count: int) -> tuple[MatmulConfig, int]:
    """The plain kernel's tiles on sm_90a, and its slices."""
    m, n, depth = problem.m, problem.n, DEPTH_BYTES // dtype.bytes
    if m <= (FEW_ROWS if batch == 1 else FEW_ROWS // 2):
        rows, count = max(8, 1 << (m - 1).bit_length()), batch * T.ceildiv(n, 64)
        slices = _slices(batch, count, problem, sm_count)
        return MatmulConfig(rows, 64, depth * (1 + (dtype.bytes > 1)), WARPGROUP, 4, slices > 1, batch == 1), slices
    (rows, columns, *_), waves, _, slices = _plain_schedule(batch, problem, sm_count)
    is_small = batch == 1 and waves == 1 and rows * columns <= _SMALL_TILE
    steps = 2 if is_small and rows + columns <= 128 and not problem.promotes else 1  # in a stage
    is_deep = is_small or (batch == 1 and rows * columns == _SMALL_TILE)
    stages = min(_STAGE_BYTES // (steps * DEPTH_BYTES * (rows + columns)), 8) if is_deep else 4
    return MatmulConfig(
        rows, columns, steps * depth, 2 * rows, stages, slices > 1, 2 * (is_small or slices > 1)
    ), slices


def _slices(batch: int, tiles: int, problem: Problem, sm_count: int) -> int:
    """As many as the SMs have room for."""
    return (
        max(1, min(sm_count // tiles, problem.k_bytes // (_LEAST_STEPS * DEPTH_BYTES), MAX_SLICES)) if batch == 1 else 1
    )
