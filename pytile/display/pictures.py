"""Pictures of layouts: the thread that holds each element of a fragment, and the bank of each in a shared tile.

A tile is drawn as a matrix, with its leading axes down the rows; a vector is wrapped into rows. The first corner has
a numbered cell for each run of elements that belong together. A larger tile also has a small image of the whole.
"""

from __future__ import annotations

import base64
import colorsys
import functools
import math
import operator
import struct
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytile.core.layout import Layout
from pytile.lower.context import Placement
from pytile.target import WARP

_BANKS, _BANK_BYTES = 32, 4
_CELLS_ACROSS, _FRAGMENT_ROWS, _SHARED_ROWS, _VECTOR_ROWS = 32, 16, 8, 4
_IMAGE_SIDE, _IMAGE_PIXELS = 1024, 1 << 16  # the most that the image of the whole takes in


def owners(tile: Placement, index: Sequence[Any]) -> Any:
    """The first thread that holds each of these elements, or the bank of its first byte."""
    if isinstance(tile.layout, Layout):
        thread, place = tile.start + np.zeros(np.shape(index[0]) if index else (), int), 1
        for extent, axis, stride in tile.layout.threads:
            thread, place = thread + (0 if axis is None else index[axis] // stride % extent * place), place * extent
        return thread
    return _byte(tile, index) // _BANK_BYTES % _BANKS


def _byte(tile: Placement, index: Sequence[Any]) -> Any:
    assert not isinstance(tile.layout, Layout)
    offset = np.ravel_multi_index(index, tile.buffer.extents) if index else 0
    return tile.start + (tile.layout.apply(offset, operator.xor) if tile.layout else offset) * tile.buffer.dtype.bytes


def picture(tile: Placement) -> str:
    return _Picture(tile).html()


def warp_key(first: int, count: int) -> str:
    """A legend of the colours of these threads' warps."""
    warps = range(first // WARP, -(-(first + count) // WARP))
    return "".join(
        f'<span class="pytile-key" style="background:#{_palette(True)[warp * WARP + 20].tobytes().hex()}">{warp}</span>'
        for warp in warps
    )


class _Picture:
    def __init__(self, tile: Placement) -> None:
        self.tile, self.shape = tile, tile.buffer.extents
        self.size, length = math.prod(self.shape), self.shape[-1] if self.shape else 1
        self.is_fragment = isinstance(tile.layout, Layout)
        if isinstance(tile.layout, Layout):
            along = tile.layout.slots and tile.layout.slots[0].axis == len(self.shape) - 1
            self.run = tile.layout.width if along else 1
        else:
            self.run = math.gcd(max(_BANK_BYTES // tile.buffer.dtype.bytes, 1), length)
        self.is_wrapped = self.size == length
        self.columns = min(length, _CELLS_ACROSS * self.run) if self.is_wrapped else length
        self.rows = -(-self.size // self.columns)
        height = _VECTOR_ROWS if self.is_wrapped else _FRAGMENT_ROWS if self.is_fragment else _SHARED_ROWS
        self.corner = min(self.rows, height), min(self.columns, _CELLS_ACROSS * self.run)

    def index(self, number: Any) -> tuple[Any, ...]:
        return np.unravel_index(number, self.shape) if self.shape else ()

    def html(self) -> str:
        whole = "" if self.corner == (self.rows, self.columns) else self.image()
        return f'<div class="pytile-views">{self.grid()}{whole}</div>'

    def grid(self) -> str:
        starts = range(0, self.corner[1], self.run)
        cells = ["<u></u>", *(f"<s>{column}</s>" for column in starts)]
        for row in range(self.corner[0]):
            first = row * self.columns
            label = f"+{first}" if self.is_wrapped else ",".join(map(str, self.index(first)[:-1]))
            cells.append(f"<u>{label if self.rows > 1 else ''}</u>")
            cells += [self.cell(first + column) for column in starts if first + column < self.size]
        columns = f"minmax(30px,max-content) repeat({len(starts)},minmax({22 if self.is_fragment else 18}px,26px))"
        return f'<div class="pytile-grid" style="grid-template-columns:{columns}">{"".join(cells)}</div>'

    def cell(self, number: int) -> str:
        index, layout = [int(each) for each in self.index(number)], self.tile.layout
        owner, words = int(owners(self.tile, index)), list(map(str, index))
        if self.run > 1:
            words[-1] += f":{min(index[-1] + self.run, self.shape[-1])}"
        if isinstance(layout, Layout):
            where = f"thread {owner}, slot {layout.slot(index)}"
        else:
            where = f"bank {owner}, byte {_byte(self.tile, index)}"
        colour = _palette(self.is_fragment)[owner].tobytes().hex()
        return f'<i style="background:#{colour}" title="[{", ".join(words)}] {where}">{owner}</i>'

    def image(self) -> str:
        columns = min(self.columns, _IMAGE_SIDE)
        rows = min(self.rows, _IMAGE_SIDE, _IMAGE_PIXELS // columns)
        numbers = np.arange(rows)[:, None] * self.columns + np.arange(columns)
        pixels = _palette(self.is_fragment)[owners(self.tile, self.index(np.minimum(numbers, self.size - 1)))]
        pixels[numbers >= self.size] = 0
        tallest = max(18 * self.corner[0], 72)
        aspect = 18 * self.run / 26 if self.is_wrapped else 1  # of an element: a vector's rows are only a convenience
        height = min(max(128 * rows * aspect / columns, 8 * min(rows, 8)), tallest)
        width = min(max(height * columns / rows / aspect, 48), 128)
        frame = f"width:{self.corner[1] / columns:.2%};height:{self.corner[0] / rows:.2%}"
        caption = "the whole tile" if (rows, columns) == (self.rows, self.columns) else f"the first {rows} × {columns}"
        return (
            f'<div class="pytile-whole"><span class="pytile-dim">{caption}</span>'
            f'<div style="width:{width:.0f}px;height:{height:.0f}px">'
            f'<img alt="{caption}" src="data:image/png;base64,{_png(pixels)}"><span style="{frame}"></span></div></div>'
        )


@functools.cache
def _palette(of_threads: bool) -> Any:
    """RGBA, translucent so that the page's own text is legible on it. A warp has one hue, which deepens by lane."""
    if of_threads:
        shades = [(0.58 + t // WARP * 0.382, 0.14 + 0.44 * (t % WARP) / WARP) for t in range(1024)]
    else:
        shades = [(0.58 + bank / _BANKS * 0.9, 0.42) for bank in range(_BANKS)]
    colours = [(*colorsys.hls_to_rgb(hue % 1, 0.5, 0.8), alpha) for hue, alpha in shades]
    return (np.array(colours) * 255).astype(np.uint8)


def _png(pixels: Any) -> str:
    """In base 64. An imaging library would be a large dependency for these few lines."""
    height, width, _ = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    file = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + data, b"IEND"):
        file += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return base64.b64encode(file).decode()
