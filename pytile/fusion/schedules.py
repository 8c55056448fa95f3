"""The three kernels that a fusion may become, written in the language.

Each does the same scalar operations at each point, so that results never depend on the schedule.
Ragged edges are left to the language: reads past a tensor's end give 0, and writes there are dropped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pytile.language as T
from pytile.core.layout import split
from pytile.fusion import planning
from pytile.fusion.domain import Operand
from pytile.fusion.planning import FusionPlan
from pytile.fusion.tensors import Point, ShiftedTile, Tensors, Tile, moved, offset
from pytile.target import BANK_ROW_BYTES, WARP

_MAX_UNROLLED_STEPS = 256  # a thread's chunks times the fusion's steps
_FEW_TILES = 16


def _threads(work: int) -> int:
    return min(T.ceildiv(work, WARP) * WARP, planning.THREADS)


class _Grid:
    """The tiles of a domain, in the order in which blocks take them: along the outputs' rows first, for DRAM's sake."""

    def __init__(self, plan: FusionPlan) -> None:
        self.sizes = plan.tile
        extents = moved(plan.domain.extents, plan.axes, max(plan.skew - 1, 0), 0)
        counts = [T.ceildiv(extent, self.sizes.get(axis, 1)) for axis, extent in enumerate(extents)]
        self.blocks = math.prod(counts)
        source, destination = plan.axes if plan.params.is_output_smem_transpose else plan.axes[::-1]
        # Short unaligned rows share sectors between their tiles, which must then meet in L2.
        is_short = plan.schedule == "skewed" and counts[source] <= _FEW_TILES
        tiled = [source, destination] if is_short else [destination, source]
        self.order = tiled + [axis for axis in reversed(range(len(counts))) if axis not in plan.axes]
        self.radices = [counts[axis] for axis in self.order]

    def origin(self, block: Any) -> Point:
        tile = dict(zip(self.order, split(block, self.radices), strict=True))
        return [T.bind(tile[axis] * self.sizes.get(axis, 1)) for axis in range(len(tile))]


# ---------------------------------------------------------------------------------- pointwise


@T.macro
def pointwise(plan: FusionPlan, tensors: Tensors) -> None:
    """Walk the first output's memory in chunks."""
    size, width = plan.params.tile_size1, plan.params.elements_per_chunk
    chunks = size // width
    threads = _threads(T.ceildiv(chunks, plan.params.chunks_per_thread))
    with T.Kernel(T.ceildiv(plan.domain.size, size), threads=threads) as block:
        for chunk in T.Parallel(chunks, coalesced_width=1):
            for element in T.vectorized(width):
                _compute_flat(plan, tensors, block * chunks + chunk, element)


def _compute_flat(plan: FusionPlan, tensors: Tensors, chunk: Any, element: Any) -> None:
    domain, width = plan.domain, plan.params.elements_per_chunk
    first, number = domain.outputs[0], chunk * width + element
    order = first.axes[::-1] or [0]
    row, *outer = (domain.extents[axis] for axis in order)
    if outer and row % width:
        digits = split(number, [row, *outer])
    else:  # a chunk lies within a row, which this spelling shows the compiler
        digits = split(chunk, [row // width, *outer])
        digits[0] = digits[0] * width + element
    point = [digits[order.index(axis)] for axis in range(len(order))]
    tensors.compute(
        lambda each: (tensors.flat(each), number) if each.strides == first.strides else tensors.place(each, point),
        point,
    )


# ---------------------------------------------------------------------------------- tiled


@T.macro
def tiled(plan: FusionPlan, tensors: Tensors) -> None:
    """Both strategies, with or without TMA: load tiles, compute, store tiles.

    Neighbouring threads take neighbouring positions along axis 1, and each takes vectors along axis 2.
    Tiles whose rows run along axis 1 are then free of bank conflicts as they are, and the others once swizzled.
    """
    params, grid = plan.params, _Grid(plan)
    size1, width = params.tile_size1, params.elements_per_chunk
    row = params.tile_size2 // width
    chunks = min(params.chunks_per_thread, row)
    work = size1 * T.ceildiv(row, chunks)
    loop = T.unroll if chunks * len(plan.domain.steps) <= _MAX_UNROLLED_STEPS else T.serial
    with T.Kernel(grid.blocks, threads=_threads(work)) as block:
        origin = grid.origin(block)
        tiles = {operand: Tile(tensors, plan, operand, origin) for operand in plan.routes}
        _transfer(tiles, plan.domain.inputs)
        for worker in T.Parallel(work, coalesced_width=1):
            for turn in loop(chunks):
                chunk = worker // size1 * chunks + turn
                if row % chunks:  # repeat the last chunk: behind a branch, each load would wait for the one before
                    chunk = T.min(chunk, row - 1)
                for element in T.vectorized(width):
                    _compute_in_tile(plan, tensors, tiles, origin, worker % size1, chunk * width + element)
        _transfer(tiles, plan.domain.outputs)


def _transfer(tiles: Mapping[Operand, Tile | ShiftedTile], operands: Sequence[Operand]) -> None:
    for operand in operands:
        if operand in tiles:
            tiles[operand].transfer()


def _compute_in_tile(
    plan: FusionPlan, tensors: Tensors, tiles: Mapping[Operand, Tile], origin: Point, *at: Any
) -> None:
    point = moved(origin, plan.axes, *at)
    tensors.compute(lambda each: tiles[each].place(*at) if each in tiles else tensors.place(each, point), point)


# ---------------------------------------------------------------------------------- skewed


@T.macro
def skewed(plan: FusionPlan, tensors: Tensors) -> None:
    """For rows that are not aligned: each thread gathers a chunk of an output's row from the inputs' tiles.

    A block's part of each such row starts up to `plan.skew` elements early, at a sector's boundary. Stores
    are then whole vectors and whole sectors, except at the two ends of a row.
    """
    params, grid, output = plan.params, _Grid(plan), plan.domain.outputs[0]
    width, (extent1, extent2) = params.elements_per_chunk, (plan.domain.extents[axis] for axis in plan.axes)
    row = params.tile_size1 // width
    lanes = math.gcd(row, max(BANK_ROW_BYTES // (width * output.dtype.bytes), 1))  # that write one cache line
    work, unit = row * params.tile_size2, plan.skew or width
    with T.Kernel(grid.blocks, threads=_threads(T.ceildiv(work, params.chunks_per_thread))) as block:
        origin = grid.origin(block)
        tiles = {operand: ShiftedTile(tensors, plan, operand, origin) for operand in plan.routes}
        _transfer(tiles, plan.domain.inputs)
        for worker in T.Parallel(work, coalesced_width=1):
            lane, along2, line = split(worker, [lanes, params.tile_size2, row // lanes])
            if origin[plan.axes[1]] + along2 < extent2:
                start = offset(output, moved(origin, plan.axes, 0, along2))
                ahead = (line * lanes + lane) * width
                address, along1 = start // unit * unit + ahead, ahead - start % unit
                first = origin[plan.axes[0]] + along1
                if first >= 0 and first + width <= extent1:
                    for element in T.vectorized(width):
                        _gather(plan, tensors, tiles, origin, address + element, along1 + element, along2)
                else:
                    for element in T.serial(T.max(-first, 0), T.min(extent1 - first, width)):
                        _gather(plan, tensors, tiles, origin, address + element, along1 + element, along2)


def _gather(
    plan: FusionPlan, tensors: Tensors, tiles: Mapping[Operand, ShiftedTile], origin: Point, address: Any, *at: Any
) -> None:
    point = moved(origin, plan.axes, *at)

    def place(operand: Operand) -> tuple[Any, Any]:
        if operand.strides == plan.domain.outputs[0].strides:
            return tensors.flat(operand), address
        return tiles[operand].place(*at) if operand in tiles else tensors.place(operand, point)

    tensors.compute(place, point)


SCHEDULES = {"pointwise": pointwise, "tiled": tiled, "skewed": skewed}
