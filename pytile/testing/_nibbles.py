"""NumPy's 4-bit arrays have a byte for each element. A kernel's have two elements in each byte."""

from __future__ import annotations

from typing import Any

import numpy as np

from pytile.core import dtypes
from pytile.core.conversions import convert
from pytile.core.dtypes import DType


def _packed_dtype(spec: object) -> DType:
    dtype = dtypes.lookup(spec)
    if dtype is None or not dtype.is_packed:
        raise TypeError(f"the dtype must be float4_e2m1fn, int4 or uint4, not {spec!r}")
    return dtype.element


def pack_nibbles(values: Any, dtype: object = None) -> np.ndarray[Any, Any]:
    """The bytes that a kernel takes for a 4-bit tensor: `values`, cast to `dtype`, with the last axis halved."""
    values = np.asarray(values)
    if not values.ndim or values.shape[-1] % 2:
        raise ValueError(f"the last extent must be even, unlike that of {values.shape}")
    halves = convert(values, _packed_dtype(values.dtype if dtype is None else dtype)).view(np.uint8) & 15
    return halves[..., ::2] | halves[..., 1::2] << 4


def unpack_nibbles(packed: Any, dtype: object) -> np.ndarray[Any, Any]:
    """The elements in the bytes of a 4-bit tensor, as an array of ml_dtypes' type."""
    packed = np.asarray(packed)
    if not packed.ndim or packed.dtype not in (np.int8, np.uint8):
        raise TypeError(f"expected an array of uint8 or int8 with an axis, not {packed.dtype} of shape {packed.shape}")
    halves = np.stack([packed & 15, packed >> 4 & 15], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1])
    return halves.view(_packed_dtype(dtype).numpy)
