"""Choose the two axes to tile, the parameters, and how each tensor's tile travels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Literal, NamedTuple

from pytile.fusion.domain import Domain, Operand
from pytile.fusion.params import TransposeParams
from pytile.runtime.library import span
from pytile.target import (
    BANK_ROW_BYTES,
    MAX_PARAMETER_BYTES,
    MAX_TENSOR_MAPS,
    SECTOR_BYTES,
    TENSOR_MAP_BYTES,
    VECTOR_BYTES,
    WARP,
    WIDE_ELEMENTS,
    Target,
)

# What `python -m benchmarks fusion` decides.
THREADS = 256  # at most; a larger tile takes them several turns
TILE_BYTES = 32 * 1024  # of one tensor
GATHERED_BYTES = 20 * 1024  # of one tensor, where threads load its elements one by one
BLOCK_BYTES = 64 * 1024  # of all the staged tiles, so that an SM holds several blocks
ROW_BYTES = 256  # along axis 2
SKEWED_TILE_BYTES = (256, 256)  # along the outputs' rows, and along the inputs'

_MIN_TILE = 1024  # elements; a smaller transpose stays within L1 anyway
_MAX_WHOLE_AXIS = 256  # an unaligned axis up to this long lies whole in each tile
_MAX_GATHERED_AXIS = 352  # and so do the outputs' rows up to this long, if the inputs' are longer and unaligned
_MIN_SKEWED_ROW = 48  # of the inputs; shorter ones do better as runs
_MAX_STAGED = 32  # tiles; each has its own copy in the code
_TMA_MAX_RANK, _TMA_MAX_BOX = 5, 256
_TILE_ALIGNMENT = 1024  # the most that the compiler may put between two tiles

Route = Literal["tma", "copy", "run", "shifted"]


@dataclass(frozen=True)
class FusionPlan:
    """A domain's schedule. A tensor with no route goes straight between global memory and registers.

    The routes through shared memory are TMA, an ordinary copy of the tile's rows, a copy of
    rows that follow one another as one run, and rows that are shifted to keep their place in a vector.
    """

    domain: Domain
    params: TransposeParams
    schedule: Literal["pointwise", "tiled", "skewed"]
    axes: tuple[int, ...] = ()  # axis 1 and axis 2
    routes: dict[Operand, Route] = field(default_factory=dict)
    skew: int = 0  # the outputs' rows are cut at multiples of this many elements

    @property
    def tile(self) -> dict[int, int]:
        """The tile's extent along each of the two axes."""
        return dict(zip(self.axes, (self.params.tile_size1, self.params.tile_size2), strict=True))


class _Turn(NamedTuple):
    """The innermost axes before and after a transpose."""

    source: int
    destination: int

    def axes(self, output_side: bool) -> tuple[int, int]:
        return (self.source, self.destination) if output_side else (self.destination, self.source)


def plan(domain: Domain, target: Target, tma: bool | None, params: TransposeParams | None) -> FusionPlan:
    """The schedule with `params`, as far as they can serve, or else the best that is known."""
    turn = _turn(domain)
    if params is not None and params.tile_size2 == 1:
        return FusionPlan(domain, params, "pointwise")
    if turn is None:
        return _pointwise(domain)
    if params is not None:
        return _realised(domain, turn, params, target)
    for wish in _tma_strategies(domain, turn) if tma else ():  # by default no: the threads' own copies are faster
        if (chosen := _realised(domain, turn, wish, target)).params == wish:
            return chosen
    return _without_tma(domain, turn, target)


def _pointwise(domain: Domain) -> FusionPlan:
    width = min(operand.vector for operand in domain.operands if operand.axes or operand.is_output)
    return FusionPlan(domain, TransposeParams(False, False, False, THREADS * width, 1, 1, width), "pointwise")


# ---------------------------------------------------------------------------------- groups


def _group(domain: Domain, inner: int, other: int) -> list[Operand]:
    """The tensors whose rows run along `inner`, and which have many rows along `other`."""
    return [operand for operand in domain.operands if operand.inner == inner and operand.strides[other]]


def _turn(domain: Domain) -> _Turn | None:
    """The two groups that hold the most bytes. Any other tensor is accessed through the caches."""
    weights: Counter[_Turn] = Counter()
    ways: Counter[_Turn] = Counter()
    innermost = {operand.inner for operand in domain.operands}
    for source, destination in permutations(sorted(axis for axis in innermost if axis is not None), 2):
        turn = _Turn(source, destination)
        before, after = _groups(domain, *turn)
        if before and any(operand.is_output for operand in after):
            weights[turn] = sum(map(domain.bytes_of, before + after))
            ways[turn] = sum(not each.is_output for each in before) + sum(each.is_output for each in after)
    return max(weights, key=lambda turn: (weights[turn], ways[turn]), default=None)


def _groups(domain: Domain, a: int, b: int) -> tuple[list[Operand], list[Operand]]:
    return _group(domain, a, b), _group(domain, b, a)


# ---------------------------------------------------------------------------------- heuristics


def _tma_strategies(domain: Domain, turn: _Turn) -> Iterator[TransposeParams]:
    """The side with fewer tensors is transposed, if TMA can serve it; else whichever side it can serve."""
    output_side = len(domain.inputs) > len(domain.outputs)
    for load, store, side in [(True, output_side, output_side), (True, False, False), (False, True, True)]:
        sized = _sized(domain, turn, side, for_tma=True)
        yield replace(sized, use_tma_load=load, use_tma_store=store)


def _without_tma(domain: Domain, turn: _Turn, target: Target) -> FusionPlan:
    before, after = _groups(domain, *turn)
    source, destination = (domain.extents[axis] for axis in turn)
    if source * destination < _MIN_TILE:
        return _pointwise(domain)
    wants_skew = _MIN_SKEWED_ROW <= source < destination and not all(operand.has_aligned_rows for operand in after)
    wants_skew &= destination > _MAX_WHOLE_AXIS
    is_short = min(source, destination) <= _MAX_WHOLE_AXIS
    is_short |= destination <= _MAX_GATHERED_AXIS < source and not all(each.has_aligned_rows for each in before)
    if is_short and len(before + after) <= _MAX_STAGED and not wants_skew:
        # The shorter axis becomes axis 2, unless the other is short too and needs to be whole to be aligned.
        short, long = sorted(turn, key=lambda axis: domain.extents[axis])
        needs_whole = _lies_whole(domain, long, short) and not _lies_whole(domain, short, long)
        axis2 = long if needs_whole and domain.extents[short] >= WARP else short
        return _realised(domain, turn, _sized(domain, turn, axis2 == turn.destination), target)
    if not all(operand.has_aligned_rows for operand in before + after):
        width, length = min(each.vector for each in after), max(each.dtype.bytes for each in before + after)
        size1, size2 = (max(size // length, WARP) for size in SKEWED_TILE_BYTES)
        size2 = -(-source // (-(-source // size2) * VECTOR_BYTES)) * VECTOR_BYTES  # the same tiles, less padding
        chunks = max(size1 * size2 // width // THREADS, 1)
        chosen = _realised(domain, turn, TransposeParams(False, False, False, size1, size2, chunks, width), target)
        if chosen.schedule == "skewed" and _shared_bytes(chosen) <= 2 * BLOCK_BYTES:
            return chosen
    return _realised(domain, turn, _sized(domain, turn, len(before) >= len(after)), target)


def _lies_whole(domain: Domain, axis: int, other: int) -> bool:
    """Whether tiles should span an axis: its unaligned rows then join up into runs that may be aligned."""
    is_aligned = all(operand.has_aligned_rows for operand in _group(domain, axis, other))
    return domain.extents[axis] <= _MAX_WHOLE_AXIS and not is_aligned


def _sized(domain: Domain, turn: _Turn, output_side: bool, for_tma: bool = False) -> TransposeParams:
    """Tiles for a strategy. Sizes only ever halve, down to a warp, so this ends whatever the number of tensors."""
    axis1, axis2 = turn.axes(output_side)
    plain, swizzled = _groups(domain, axis1, axis2)
    width, extent2 = min(operand.vector for operand in swizzled), domain.extents[axis2]
    size2 = ROW_BYTES // VECTOR_BYTES * width
    # Unaligned inputs go straight to registers, so there each thread should have all its loads in flight at once.
    gathers = output_side and not for_tma and not all(each.has_aligned_rows for each in plain)
    if (gathers and extent2 <= _MAX_GATHERED_AXIS) or (not for_tma and _lies_whole(domain, axis2, axis1)):
        size2, width = extent2, min(width, extent2 & -extent2)
    else:
        size2 = min(size2, max(_ceil_power_of_two(extent2), *(operand.vector for operand in swizzled)))
    column = [size2 * operand.dtype.bytes for operand in plain + swizzled]
    size1 = max(min(_ceil_power_of_two(domain.extents[axis1]), _TMA_MAX_BOX if for_tma else TILE_BYTES), WARP)
    most = GATHERED_BYTES if gathers else TILE_BYTES
    while size1 > WARP and (size1 * max(column) > most or size1 * sum(column) > BLOCK_BYTES):
        size1 //= 2
    row = size2 // width
    if gathers:
        chunks = -(-row // max(THREADS // size1, 1))
    else:
        chunks = min(max(size1 * row // THREADS, 1), row, BANK_ROW_BYTES // VECTOR_BYTES)
        chunks = max(count for count in range(1, chunks + 1) if row % count == 0)
    return TransposeParams(False, False, output_side, size1, size2, chunks, width)


def _ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


# ---------------------------------------------------------------------------------- routes


def _realised(domain: Domain, turn: _Turn, params: TransposeParams, target: Target) -> FusionPlan:
    """The plan for `params`. Its own say so where TMA cannot serve, or the tiles do not fit."""
    axes = turn.axes(params.is_output_smem_transpose)
    by_tma = _by_tma(FusionPlan(domain, params, "tiled", axes), target)
    for routes in ([by_tma] if by_tma else []) + [{}]:
        load, store = (any(each.is_output == side for each in routes) for side in (False, True))
        if load != store and load == params.is_output_smem_transpose:
            continue
        bare = FusionPlan(domain, replace(params, use_tma_load=load, use_tma_store=store), "tiled", axes)
        for chosen in _stagings(bare, routes):
            if len(chosen.routes) <= _MAX_STAGED and _shared_bytes(chosen) <= target.shared_bytes:
                return chosen
    return bare


def _stagings(bare: FusionPlan, by_tma: dict[Operand, Route]) -> Iterator[FusionPlan]:
    """Ways to stage tiles, best first. A tensor left out costs speed alone: its sectors are still used whole."""
    if not by_tma and (skewed := _skewed(bare)):
        yield skewed
    plain, swizzled = _groups(bare.domain, *bare.axes)
    # Threads store along axis 1 themselves on the input side, and load along it where copies would be narrow.
    wanted = [each for each in plain if bare.params.is_output_smem_transpose or not each.is_output or not by_tma]
    wanted = [each for each in wanted if each.has_aligned_rows]
    for staged in (swizzled + wanted, swizzled, [each for each in swizzled if each.is_output]):
        yield replace(bare, routes={each: "run" if _is_run(bare, each) else "copy" for each in staged} | by_tma)


def _is_run(plan: FusionPlan, operand: Operand) -> bool:
    axis1, axis2 = plan.axes
    is_whole = operand.inner == axis2 and plan.params.tile_size2 == plan.domain.extents[axis2]
    return is_whole and not operand.has_aligned_rows and plan.domain.continues(operand, axis1, axis2)


def _skewed(bare: FusionPlan) -> FusionPlan | None:
    """The schedule for unaligned rows, which transposes the inputs and needs the outputs to be laid out alike."""
    domain, params = bare.domain, bare.params
    (after, before), output = _groups(domain, *bare.axes), domain.outputs[0]
    if params.is_output_smem_transpose or any(each.strides != output.strides for each in domain.outputs):
        return None
    if all(each.has_aligned_rows for each in before + after) or any(_is_run(bare, each) for each in before):
        return None
    skew = max(SECTOR_BYTES // min(each.dtype.bytes for each in domain.outputs), params.elements_per_chunk)
    if params.tile_size1 % skew or skew % params.elements_per_chunk or params.tile_size2 % VECTOR_BYTES:
        return None
    routes: dict[Operand, Route] = dict.fromkeys(before, "shifted")
    is_cut_evenly = all(output.strides[axis] % skew == 0 for axis in output.axes[:-1])
    return replace(bare, schedule="skewed", routes=routes, skew=0 if is_cut_evenly else skew)


def _shared_bytes(plan: FusionPlan) -> int:
    """An upper bound."""
    rows, columns = plan.params.tile_size1 + plan.skew, plan.params.tile_size2
    padding = 2 * VECTOR_BYTES if plan.schedule == "skewed" else 0
    return sum(rows * (columns * operand.dtype.bytes + padding) + _TILE_ALIGNMENT for operand in plan.routes)


def _by_tma(plan: FusionPlan, target: Target) -> dict[Operand, Route]:
    """The tensors for which the parameters ask for TMA, and the hardware allows it."""
    domain, params, sizes = plan.domain, plan.params, plan.tile
    reaches = (span(domain.extents, each.strides) for each in domain.operands)
    if not target.has_tma or max(sizes.values()) > _TMA_MAX_BOX or max(reaches) >= WIDE_ELEMENTS:
        return {}

    def allows(operand: Operand) -> bool:
        inner = operand.axes[-1]
        if not (params.use_tma_store if operand.is_output else params.use_tma_load):
            return False
        if operand.is_output and domain.extents[inner] % operand.vector:  # stores clip in whole vectors
            return False
        return operand.has_aligned_rows and sizes[inner] % operand.vector == 0 and len(operand.axes) <= _TMA_MAX_RANK

    tiled = [operand for group in _groups(domain, *plan.axes) for operand in group if allows(operand)]
    others = sum(isinstance(step, int) for step in domain.steps) + len(domain.operands)
    fits = (len(tiled) + 1) * TENSOR_MAP_BYTES + 8 * others <= MAX_PARAMETER_BYTES  # one more, for alignment
    return dict.fromkeys(tiled, "tma") if fits and len(tiled) <= MAX_TENSOR_MAPS else {}
