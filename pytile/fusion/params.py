"""The parameters of a fusion's schedule, and which of them contradict one another."""

from __future__ import annotations

from dataclasses import dataclass, fields

from pytile.errors import CompileError
from pytile.target import VECTOR_BYTES

_MAX_TILE = 1 << 20  # elements
_MAX_CHUNKS = 1024  # of one thread


@dataclass(frozen=True)
class TransposeParams:
    """How `pytile.fuse` schedules a fusion.

    A block takes `tile_size1` x `tile_size2` elements. Axis 2 is the innermost one of the side that is
    transposed in shared memory: the outputs if `is_output_smem_transpose`, and else the inputs. Axis 1
    is the other side's. Neighbouring threads are neighbours along axis 1, and each takes
    `chunks_per_thread` chunks of `elements_per_chunk` elements along axis 2.

    A `tile_size2` of 1 means a pointwise kernel, whose chunks run along the first output.
    """

    __module__ = "pytile"

    use_tma_load: bool
    use_tma_store: bool
    is_output_smem_transpose: bool
    tile_size1: int
    tile_size2: int
    chunks_per_thread: int
    elements_per_chunk: int


def check(params: object, tma: bool | None) -> None:
    """Refuse parameters that are wrong whatever the arrays are."""
    if not isinstance(params, TransposeParams):
        raise CompileError(f"params must be a pytile.TransposeParams, such as `plan` gives, not {params!r}")
    for field in fields(params):
        value = getattr(params, field.name)
        if field.type == "bool" and type(value) is not bool:
            raise CompileError(f"{field.name} must be True or False, not {value!r}")
        if field.type == "int" and (type(value) is not int or value < 1):
            raise CompileError(f"{field.name} must be a positive int, not {value!r}")
    load, store, output_side = params.use_tma_load, params.use_tma_store, params.is_output_smem_transpose
    if load != store and load == output_side:
        side, needed, other = ("outputs", "store", "load") if output_side else ("inputs", "load", "store")
        raise CompileError(
            f"is_output_smem_transpose={output_side} transposes the {side}, so use_tma_{other}=True needs "
            f"use_tma_{needed}=True; set that too, or transpose the other side"
        )
    if (load or store) and tma is False:
        raise CompileError(f"tma=False contradicts use_tma_load={load}, use_tma_store={store}; leave out `tma`")
    if (load or store) and params.tile_size2 == 1:
        raise CompileError("tile_size2=1 means a pointwise kernel, so use_tma_load and use_tma_store must be False")
    chunked, chunk = "tile_size1" if params.tile_size2 == 1 else "tile_size2", params.elements_per_chunk
    if chunk > VECTOR_BYTES or getattr(params, chunked) % chunk:
        raise CompileError(
            f"elements_per_chunk={chunk} must divide {chunked}={getattr(params, chunked)}, "
            f"and be at most {VECTOR_BYTES}"
        )
    if params.tile_size1 * params.tile_size2 > _MAX_TILE:
        raise CompileError(f"tile_size1 x tile_size2 can be at most {_MAX_TILE:,}")
    if params.chunks_per_thread > _MAX_CHUNKS:
        raise CompileError(f"chunks_per_thread can be at most {_MAX_CHUNKS:,}")
