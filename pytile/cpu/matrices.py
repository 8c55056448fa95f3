"""What the interpreter makes of the warp-level matrix instructions: mma, ldmatrix and stmatrix.

Their operands are addresses, from which they take bytes in row-major order, whatever the buffers' dtypes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pytile import ir
from pytile.core import dtypes, mma
from pytile.core.conversions import convert
from pytile.core.dtypes import DType
from pytile.core.mma import Mma
from pytile.core.primitives import Trait
from pytile.cpu.collectives import as_tf32, require_valid
from pytile.cpu.lanes import Lanes
from pytile.cpu.state import State
from pytile.errors import KernelFault
from pytile.target import VECTOR_BYTES, WARP

_LANES = np.arange(WARP)[:, None]


def run(call: ir.Call, state: State, lanes: Lanes) -> None:
    counts = np.bincount(lanes.threads.reshape(-1) // WARP)
    if (short := np.flatnonzero(counts % WARP)).size:
        what = "an mma" if Trait.MMA in call.traits else "an ldmatrix or an stmatrix"
        warp, count = short[0], counts[short[0]]
        raise KernelFault(
            f"divergent warp operation: warp {warp} reaches {what}, which needs all 32 lanes, with {count}"
        )
    with np.errstate(all="ignore"):
        (_multiply if Trait.MMA in call.traits else _move)(call, state, lanes)


class _Bytes:
    """`count` bytes for each lane, by warp, lane and byte. Only the first `givers` lanes' addresses count."""

    def __init__(self, address: ir.Expr, count: int, state: State, lanes: Lanes, givers: int = WARP) -> None:
        assert isinstance(address, ir.Address)
        buffer, self.lanes = address.buffer, lanes
        self.memory, self.dtype = state.storage(buffer, lanes), buffer.dtype
        first = np.zeros((lanes.shape[0] // WARP, WARP), np.int64)
        for index, extent in zip(state.indices(address.indices, lanes), buffer.extents, strict=True):
            index = lanes.flat(index).reshape(first.shape)[:, np.arange(WARP) % givers].astype(np.int64)
            first = np.where((0 <= index) & (index < extent) & (first >= 0), first * extent + index, -1)
        size = count * 8 // buffer.dtype.bits
        if first.min() < 0 or first.max() + size > buffer.size:
            raise KernelFault(
                f"{count} bytes from this index are out of range for {buffer.scope} buffer '{buffer.name}'"
            )
        if buffer.scope == "shared" and (first % size).any():
            offset = first[first % size > 0][0] * buffer.dtype.bits // 8
            raise KernelFault(
                f"misaligned access: a matrix's row is at byte {offset} of '{buffer.name}', no multiple of 16"
            )
        self.indices = np.unravel_index(np.arange(size)[:, None] + first.reshape(-1), buffer.extents)

    def read(self) -> Any:
        elements = np.ascontiguousarray(self.memory.load(self.indices, self.lanes).T)
        data: Any = elements.view(np.uint8)
        if self.dtype.is_packed:
            data = data[:, ::2] & 15 | data[:, 1::2] << 4
        return data.reshape(len(elements) // WARP, WARP, -1)

    def write(self, values: Any) -> None:
        data = np.ascontiguousarray(values).reshape(self.lanes.shape[0], -1).view(np.uint8)
        if self.dtype.is_packed:
            data = _nibbles(data)
        self.memory.store(self.indices, data.view(self.dtype.numpy).T, self.lanes)


def _nibbles(data: Any) -> Any:
    """Each byte as two, the low half first."""
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)


def _move(call: ir.Call, state: State, lanes: Lanes) -> None:
    """Lane 8q + r points at row r of matrix q. Lane 4g + t holds each one's 16-bit [g, 2t] and [g, 2t + 1]."""
    count, transposed = map(int, call.template)
    loads = isinstance(call.args[0], ir.Address) and call.args[0].buffer.scope == "local"
    held, row = call.args if loads else call.args[::-1]
    registers, rows = _Bytes(held, 4 * count, state, lanes), _Bytes(row, VECTOR_BYTES, state, lanes, 8 * count)
    slot = np.arange(2 * count)
    down, across = mma.c_position(_LANES, slot % 2)[:: -1 if transposed else 1]
    where = np.s_[:, slot // 2 * 8 + down, across]
    if loads:
        registers.write(rows.read().view(np.uint16)[where])
    else:
        values = registers.read().view(np.uint16)
        matrices = np.empty((len(values), 8 * count, 8), np.uint16)
        matrices[where] = values
        rows.write(matrices[:, np.arange(WARP) % (8 * count)])


def _decoded(data: Any, dtype: DType) -> Any:
    """Bytes as numbers that are wide enough for sums of their products."""
    if dtype.bits == 4:
        sign = 8 * (dtype.kind == "int")
        return (_nibbles(data).astype(np.int64) ^ sign) - sign
    return data.view(dtype.numpy).astype(np.float64 if dtype.is_float else np.int64)


def _multiply(call: ir.Call, state: State, lanes: Lanes) -> None:
    form = Mma._make(call.template)
    warps, (a_size, b_size, c_size) = lanes.shape[0] // WARP, form.sizes

    def matrix(data: Any, dtype: DType, position: tuple[Any, Any], *shape: int) -> Any:
        values = _decoded(data, dtype)
        result = np.empty((warps, *shape), values.dtype)
        result[:, position[0], position[1]] = values
        return result

    def factor(address: ir.Expr, dtype: DType, size: int) -> Any:
        data = _Bytes(address, size * dtype.bits // 8, state, lanes).read()
        return as_tf32(data.view(np.float32)).view(np.uint8) if dtype.bits == 32 else data

    left, right = factor(call.args[1], form.a, a_size), factor(call.args[2], form.b, b_size)
    a = matrix(left, form.a, mma.a_position(_LANES, np.arange(a_size), form.a.bits, form.m), form.m, form.stored)
    b = matrix(right, form.b, mma.b_position(_LANES, np.arange(b_size), form.b.bits), form.k, 8)
    if form.sparse:
        columns = _kept_columns(form, lanes.flat(state.value(call.args[3], lanes)).reshape(warps, WARP))
        product = np.einsum("wms,wmsn->wmn", a, b[np.arange(warps)[:, None, None], columns])
    else:
        product = a @ b
    sums, (row, column) = (
        _Bytes(call.args[0], c_size * form.c.bytes, state, lanes),
        mma.c_position(_LANES, np.arange(c_size)),
    )
    total = _decoded(sums.read(), form.c) + product[:, row, column]
    sums.write(convert(total.clip(dtypes.int32.min, dtypes.int32.max) if form.saturates else total, form.c))


def _kept_columns(form: Mma, metadata: Any) -> Any:
    """By warp, row and stored element."""
    givers = _LANES[_LANES % mma.QUAD // form.metadata_lanes == form.selector][:, None]
    nibbles, slot = np.empty((len(metadata), form.m, form.nibbles), np.int64), np.arange(32 // mma.NIBBLE)
    row, group = form.metadata_position(givers, slot)
    nibbles[:, row, group] = metadata[:, givers].astype(np.int64) >> slot * mma.NIBBLE & 15
    require_valid(nibbles, form.a)
    stored = np.arange(form.stored)
    return mma.kept_column(nibbles[..., stored // mma.kept_of_group(form.a.bits)], stored, form.a.bits)
