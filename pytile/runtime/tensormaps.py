"""Tensor maps: what TMA is told about a tensor, encoded once for each place and geometry."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from pytile import ir
from pytile.target import TENSOR_MAP_BYTES, VECTOR_BYTES

ALIGNMENT = 64
_REMEMBERED = 1024  # for each map of a launch; a model calls one kernel with the weights of every layer
_FETCH_AHEAD_BIT, _FETCH_AHEAD_BYTES = 85, 128 << 10  # the bit is safe only for a tensor of at least this span

# (address, itemsize, dims, strides, box, swizzle). The fastest axis is first, and has no stride; strides count bytes.
Encoder = Callable[[int, int, Sequence[int], Sequence[int], Sequence[int], int], bytes]


def unknowns(tensor: ir.Buffer) -> list[ir.Expr]:
    """The extents and strides that only a call decides."""
    return [expr for expr in dict.fromkeys(tensor.shape + tensor.strides) if ir.static(expr) is None]


def confined(encoded: bytes, itemsize: int, dims: Sequence[int], strides: Sequence[int]) -> bytes:
    """A map for sm_100 or later, with which TMA stays within a small tensor's memory.

    The driver misjudges the span of a tensor that is not dense, and the kernel then faults now and then (release
    notes of driver 595.71.05, "Known issues"). No version is known to be free of that, so none is exempt.
    """
    span = itemsize + sum((extent - 1) * stride for extent, stride in zip(dims, (itemsize, *strides), strict=True))
    if span >= _FETCH_AHEAD_BYTES:
        return encoded
    return (int.from_bytes(encoded, "little") & ~(1 << _FETCH_AHEAD_BIT)).to_bytes(TENSOR_MAP_BYTES, "little")


def maker(parameter: ir.TensorMap, tensor: ir.Buffer) -> Callable[..., bytes]:
    """A function from an encoder, the tensor's address and the values of its `unknowns` to the map's bytes."""
    itemsize, names = tensor.dtype.bytes, unknowns(tensor)

    @functools.lru_cache(_REMEMBERED)
    def make(encode: Encoder, address: int, *values: int) -> bytes:
        known = dict(zip(names, values, strict=True))
        dims, steps = (
            [known.get(expr, ir.static(expr) or 0) for expr in reversed(exprs)]
            for exprs in (tensor.shape, tensor.strides)
        )
        strides = [itemsize]
        for inner, extent, step in zip(dims, dims[1:], steps[1:]):
            # An axis of extent 1 may have any stride in the array, but the driver checks it like the others.
            packed = -(-inner * strides[-1] // VECTOR_BYTES) * VECTOR_BYTES
            strides.append(packed if extent == 1 else step * itemsize)
        return encode(address, itemsize, dims, strides[1:], parameter.box[::-1], parameter.swizzle)

    return make
