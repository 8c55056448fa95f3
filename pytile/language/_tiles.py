"""Operations that move or multiply whole tiles: copy, transpose, fill, gemm and gemm_sp."""

from __future__ import annotations

import enum
from typing import Literal

from pytile import ir
from pytile.core import dtypes, mma
from pytile.errors import CompileError
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.buffers import Element, View, shape_text
from pytile.frontend.builder import current
from pytile.frontend.values import cast, describe, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, choice, eviction, flag, hints, vector_width
from pytile.language._layouts import thread_map_of

_WANTS_TMA = {"tma": True, "cp_async": False, "sync": False}


def emit_copy(
    what: str, src: ir.Region, dst: ir.Region, width: int | None = None, tma: bool | None = None, **fields: object
) -> None:
    builder = current()
    if regions.is_local(src, dst) or not src.spans:
        source = regions.detached(src, dst)
        regions.per_thread(dst.shape, lambda at: (regions.store(dst, at, regions.load(source, at)),), "vector")
    else:
        builder.block_wide(what)
        if not regions.is_empty(dst):
            builder.emit(ir.Copy, src, dst, width, tma, **fields)


def copy(
    src: object,
    dst: object,
    coalesced_width: object = None,
    disable_tma: bool = False,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
    *,
    prefer_instruction: str | None = None,
    loop_layout: object = None,
) -> None:
    """Copy a tile, converting its dtype. An element stands for the tile that starts there.

    Past a global tensor's edge, reads give 0 and writes are dropped. The other arguments are hints:
    `prefer_instruction="tma"` asks for TMA wherever it is legal, unless `disable_tma` forbids it.
    """
    width = vector_width(coalesced_width, annotations)
    policy = eviction(eviction_policy)
    tma = None if prefer_instruction is None else choice(prefer_instruction, "prefer_instruction", _WANTS_TMA)
    tma = False if flag(disable_tma, "disable_tma") else tma
    pin = thread_map_of(loop_layout, "loop_layout")
    emit_copy("T.copy", *regions.of_copy("T.copy", src, dst), width, tma, eviction=policy, layout=pin)


def transpose(src: object, dst: object) -> None:
    """Copy a tile with its last two axes swapped."""
    source, dest = regions.operands("T.transpose", src, dst)
    exact = all(isinstance(each, View) and each.buffer.scope != "global" for each in (source, dest))
    boxes = regions.boxes(source, dest, transposed=True)
    for box in boxes:
        regions.keep_vectors_whole("T.transpose", box)
    emit_copy("T.transpose", *regions.paired(*boxes, exact))


def fill(buffer: object, value: object) -> None:
    """Set every element of a buffer or a slice to `value`."""
    operand = regions.tile_operand(buffer, "the buffer to fill")
    dst = (regions.spanning(operand, ()) if isinstance(operand, Element) else operand).region
    builder, expr = current(), cast(value, dst.buffer.dtype, "the value to fill with").pure()
    if regions.is_local(dst) or not dst.spans:
        regions.per_thread(dst.shape, lambda at: (regions.store(dst, at, expr),), "vector")
    else:
        builder.block_wide("filling a tile")
        if not regions.is_empty(dst):
            builder.emit(ir.Fill, dst, expr)


def clear(buffer: object) -> None:
    """Set every element of a buffer or a slice to 0."""
    fill(buffer, 0)


class GemmWarpPolicy(enum.IntEnum):
    """How `gemm` shares its result among the warps: in squarish blocks, by rows or by columns. A hint."""

    Square = 0
    FullRow = 1
    FullCol = 2


_POLICIES: tuple[Literal["square", "rows", "columns"], ...] = ("square", "rows", "columns")


def _matrix(what: str, thing: object, name: str, transposed: object, scopes: tuple[str, ...]) -> ir.Region:
    view = regions.without_units(regions.tile(thing, f"the operand {name} of {what}"), rank=2)
    if view.buffer.scope not in scopes:
        allocators = " or ".join(f"T.alloc_{scope}" for scope in scopes)
        raise CompileError(f"the operand {name} of {what} comes from {allocators}; `{view.buffer.name}` does not")
    regions.keep_vectors_whole(what, view)
    if view.ndim != 2 or not all(ir.static(extent) for extent in view.region.shape):
        raise CompileError(f"the operand {name} of {what} needs two constant extents, unlike {regions.described(view)}")
    return (regions.swapped(view) if flag(transposed, f"transpose_{name}") else view).region


def gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    *,
    annotations: Annotations = None,
) -> None:
    """`C += A @ B`, or `C = A @ B` if `clear_accum`, which may be a run-time value.

    A and B are shared tiles or fragments, and C is a fragment. The GEMM is complete when the
    call returns, whatever `wg_wait` is; `policy` and `k_pack` are hints.
    """
    static_int(k_pack, "k_pack", least=1)
    static_int(wg_wait, "wg_wait", least=-1)
    hints(annotations)
    emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous=False)


def gemm_sp(
    A_sparse: object,
    E: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    wg_wait: int = 0,
    annotations: Annotations = None,
) -> None:
    """As `gemm`, for an A that keeps two of every four elements of a row; of 32 bits or more, one of every two.

    `A_sparse` is the (M, K / 2) that are kept. The integers of `E` have a nibble for each group, the lowest first,
    with the places of its two elements, the lower in the low bits; or 0b0100 or 0b1110 for the place of its one.
    """
    static_int(wg_wait, "wg_wait", least=-1)
    hints(annotations)
    emit_gemm(A_sparse, B, C, transpose_A, transpose_B, policy, clear_accum, False, sparse=(E, transpose_E))


def _metadata(what: str, E: object, transposed: object, a: ir.Region) -> ir.Region:
    region = _matrix(what, E, "E", transposed, ("shared", "fragment"))
    dtype, kept = region.buffer.dtype, mma.kept_of_group(a.buffer.dtype.bits)
    if not dtype.is_integer or dtype.bits < 8:
        raise CompileError(f"the metadata of {what} is integers of 8 bits or more, not {dtype}")
    groups, rest = divmod(ir.static(a.shape[1]) or 0, kept)
    if rest:
        raise CompileError(f"{what} needs whole groups of {2 * kept} along K, unlike {2 * (groups * kept + rest)}")
    shape = a.shape[0], ir.const(-(-groups * mma.NIBBLE // dtype.bits))
    if region.shape != shape:
        raise CompileError(
            f"a sparse {shape_text(a.shape)} of {a.buffer.dtype} has {shape_text(shape)} of {dtype} metadata, "
            f"after any transposes; not {shape_text(region.shape)}"
        )
    return region


def emit_gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: object,
    transpose_B: object,
    policy: object,
    clear_accum: object,
    asynchronous: bool,
    exact: bool = True,
    sparse: tuple[object, object] | None = None,
) -> None:
    """Unless `exact`, float32 operands are multiplied as tfloat32 ones are. `sparse` is E and transpose_E."""
    what = ("T.wgmma_gemm" if asynchronous else "T.gemm") + ("_sp" if sparse else "")
    a = _matrix(what, A, "A", transpose_A, ("shared", "fragment"))
    b = _matrix(what, B, "B", transpose_B, ("shared", "fragment"))
    c = _matrix(what, C, "C", False, ("fragment",))
    builder = current()
    builder.block_wide(what)
    if (ir.static(a.shape[1]) or 0) * (2 if sparse else 1) != ir.static(b.shape[0]) or c.shape != (
        a.shape[0],
        b.shape[1],
    ):
        shapes = "{} @ {} into {}".format(*(shape_text(region.shape) for region in (a, b, c)))
        left = "(M, K / 2)" if sparse else "(M, K)"
        raise CompileError(f"{what} multiplies {left} @ (K, N) into (M, N), after any transposes; not {shapes}")
    x, y, z = (region.buffer.dtype for region in (a, b, c))
    if not ((x.is_float and y.is_float and z.is_float) or (x.is_integer and y.is_integer and z is dtypes.int32)):
        raise CompileError(f"{what} multiplies floats into a float, or integers into int32; not {x} @ {y} into {z}")
    if not isinstance(policy, int) or policy not in tuple(GemmWarpPolicy):
        raise CompileError(f"policy must be a member of T.GemmWarpPolicy, not {describe(policy)}")
    clears = as_condition(clear_accum, "clear_accum").pure()
    tf32 = all(dtype is dtypes.tfloat32 or (dtype is dtypes.float32 and not exact) for dtype in (x, y))
    metadata = _metadata(what, *sparse, a) if sparse else None
    builder.emit(ir.Gemm, a, b, c, clears, _POLICIES[policy], asynchronous, tf32=tf32, metadata=metadata)
