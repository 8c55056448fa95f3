"""A convolution's input as the left operand of a GEMM."""

from __future__ import annotations

from typing import Any

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.buffers import Array
from pytile.frontend.builder import block_wide
from pytile.frontend.values import as_index, as_tuple, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, eviction, hints


def _pair(thing: object, what: str, least: int) -> list[int]:
    numbers = [static_int(each, f"the {what} of T.im2col", least) for each in as_tuple(thing)]
    if len(numbers) not in (1, 2):
        raise CompileError(f"the {what} of T.im2col is one number, or a height and a width; not {len(numbers)} numbers")
    return [numbers[0], numbers[-1]]


def im2col(
    img: object,
    col: object,
    nhw_step: object,
    c_step: object,
    kernel: object,
    stride: object,
    dilation: object,
    pad: object,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> None:
    """Fill `col` with tile (`nhw_step`, `c_step`) of the matrix of patches of `img`, an (N, H, W, C) tensor.

    Its rows run over (n, oh, ow) and its columns over (kh, kw, c). Padding, and what lies past the matrix, is 0.
    `kernel`, `stride`, `dilation` and `pad` are each a number, or a height and a width.
    """
    builder = block_wide("T.im2col")
    eviction(eviction_policy)
    hints(annotations)
    image = regions.tile(img, "the image of T.im2col")
    if not isinstance(image, Array) or image.buffer.scope != "global" or image.ndim != 4:
        raise CompileError(f"T.im2col reads a whole global tensor of shape (N, H, W, C), not {image!r}")
    tile = regions.without_units(regions.tile(col, "the tile of T.im2col"), rank=2)
    if tile.ndim != 2 or regions.is_local(tile.region) or not all(map(ir.static, tile.region.shape)):
        raise CompileError(f"T.im2col fills a shared tile or a fragment with two constant extents, not {tile!r}")
    size, step, gap = _pair(kernel, "kernel", 1), _pair(stride, "stride", 1), _pair(dilation, "dilation", 1)
    margin = _pair(pad, "pad", 0)
    _, *plane, channels = image.buffer.shape
    height, width = ((plane[a] + (2 * margin[a] - gap[a] * (size[a] - 1) - 1)) // step[a] + 1 for a in (0, 1))
    if any(isinstance(extent, ir.Const) and extent.value < 1 for extent in (height, width)):
        raise CompileError(f"the dilated kernel is larger than {regions.described(image)} with its padding")

    dst = tile.region
    point = regions.counters(dst.shape)
    steps: list[Any] = [as_index(nhw_step, "nhw_step").pure(), as_index(c_step, "c_step").pure()]
    row, column = (tiles * extent + within for tiles, extent, within in zip(steps, dst.shape, point, strict=True))
    tap = column // channels
    y = row // width % height * step[0] + tap // size[1] * gap[0] - margin[0]
    x = row % width * step[1] + tap % size[1] * gap[1] - margin[1]
    # The edge rule gives the zeros of the padding, and of the rows past the last image.
    element = ir.Load(image.buffer, (row // width // height, y, x, column % channels))
    exists = ir.all_of(
        ir.index_op("le", 0, tap), ir.less(tap, size[0] * size[1]), ir.less(0, height), ir.less(0, width)
    )
    store = regions.store(dst, point, ir.op("select", exists, element, ir.const(0, element.dtype)))
    builder.emit(ir.Parallel, point, dst.shape, (store,))
