"""The table of header functions that the IR may call."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Primitive:
    """A function `pt::<name>` of the device headers.

    What a call reads and writes is on its `Address` operands. `warp_wide` calls must be reached by
    all the lanes that they name.
    """

    name: str
    header: str
    warp_wide: bool = False
    capability: int = 80


_HOPPER = """
    init_barrier publish_barriers expect_bytes arrive arrive_at await_phase elect sync_warp sync_cluster fence_async
    load_tile load_tile_multicast store_tile commit_stores wait_stores set_registers store_matrix
    matrix_descriptor wgmma wgmma_fence wgmma_commit wgmma_wait end_block keep
"""
_TABLE = (
    # Tile IR may hold these. Operands: a lane mask, a value, then a lane or a distance, and a width.
    Primitive("shuffle", "primitives.cuh", warp_wide=True),
    Primitive("shuffle_xor", "primitives.cuh", warp_wide=True),
    Primitive("shuffle_up", "primitives.cuh", warp_wide=True),
    Primitive("shuffle_down", "primitives.cuh", warp_wide=True),
    Primitive("ballot", "primitives.cuh", warp_wide=True),  # a lane mask and a predicate
    Primitive("extern", "prelude.cuh"),  # any function of the user's
    # Only lowering makes these.
    Primitive("load", "primitives.cuh"),
    Primitive("store", "primitives.cuh"),
    Primitive("accumulate", "primitives.cuh"),
    Primitive("load_first", "copy.cuh"),
    Primitive("store_first", "copy.cuh"),
    Primitive("accumulate_first", "copy.cuh"),
    Primitive("divide_all", "scalar.cuh"),
    Primitive("copy_async", "primitives.cuh"),
    Primitive("copy_last", "copy.cuh"),
    Primitive("commit_async", "primitives.cuh"),
    Primitive("wait_async", "primitives.cuh"),
    Primitive("reduce_lanes", "reduce.cuh", warp_wide=True),
    Primitive("segment_totals", "scan.cuh", warp_wide=True),
    Primitive("scan_segments", "scan.cuh", warp_wide=True),
    Primitive("load_matrix", "primitives.cuh", warp_wide=True),
    Primitive("pack_word", "primitives.cuh"),
    Primitive("mma", "primitives.cuh", warp_wide=True),
    *(Primitive(name, "hopper.cuh", capability=90) for name in _HOPPER.split()),
)
PRIMITIVES = {primitive.name: primitive for primitive in _TABLE}
