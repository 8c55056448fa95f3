"""Checking, allocating and viewing the arrays of the ready-made kernels."""

from __future__ import annotations

import math
import numbers
import operator
from functools import cache
from typing import Any, NamedTuple

import pytile.language as T
from pytile import backends
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._compile import compile_lazily
from pytile.runtime import arrays
from pytile.runtime.library import Array, dense_strides
from pytile.runtime.replays import Recorder
from pytile.target import VECTOR_BYTES, WIDE_ELEMENTS, Target

REMEMBERED_SHAPES = 1024  # whose kernels a call finds without planning again


def dense(value: object, name: str) -> Array:
    """An argument, or a contiguous copy of it."""
    array = arrays.describe(value, name)
    if array.strides == dense_strides(array.shape):
        return array
    copy = empty_like(array)
    if array.library.has_views:
        array.library.copy(copy.value, array.value)
    elif isinstance(array.library, Recorder):
        array.library.copy(copy, array)
    elif array.device is None:
        copy.as_numpy()[...] = array.as_numpy()
    else:
        _gather_kernel(array.dtype, len(array.shape))(array, copy.argument((array.size,)))
    return copy


@cache
def _gather_kernel(dtype: DType, rank: int) -> Any:
    """A contiguous copy, for a library that has no way to make one."""
    shape, strides = ([T.dynamic(f"{name}{axis}") for axis in range(rank)] for name in ("extent", "stride"))
    size = T.dynamic("size")
    view, flat = T.StridedTensor(shape, strides, dtype), T.Tensor((size,), dtype)

    def point(position: Any) -> tuple[Any, ...]:
        return tuple(position // math.prod(shape[axis + 1 :]) % shape[axis] for axis in range(rank))

    @T.prim_func
    def gather(x: view, y: flat) -> None:
        with T.Kernel(T.ceildiv(size, 1024), threads=256) as block:
            for i in T.Parallel(1024):
                y[block * 1024 + i] = x[point(block * 1024 + i)]

    return compile_lazily(gather)


def empty_like(array: Array, shape: tuple[int, ...] | None = None, dtype: DType | None = None) -> Array:
    return array.library.allocate(array.shape if shape is None else shape, dtype or array.dtype, array.device)


def target_of(array: Array) -> Target:
    return backends.choose(array.device).target


def hopper_sm_count(*operands: Array) -> int:
    """How many SMs there are, if kernels built on TMA and wgmma can serve these arrays; else 0."""
    backend = backends.choose(operands[0].device)

    def suits(array: Array) -> bool:
        offsets = array.address, array.shape[-1] * array.dtype.bytes
        return 0 < array.size < WIDE_ELEMENTS and not any(offset % VECTOR_BYTES for offset in offsets)

    apart = len({array.device for array in operands}) > 1  # which the plain kernel will report
    usable = backend.runs_cuda and backend.target.has_wgmma and all(map(suits, operands)) and not apart
    return backend.sm_count if usable else 0


def require_float(array: Array, name: str) -> None:
    if not array.dtype.is_float:
        raise ArgumentError(f"`{name}` must hold floats, not {array.dtype}")


def require_flag(value: object, name: str) -> bool:
    if value not in (False, True):
        raise ArgumentError(f"`{name}` must be True or False, not {value!r}")
    return bool(value)


def require_number(value: object, name: str) -> float:
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"`{name}` must be a number, not {value!r}")
    return float(value)


def axis_of(rank: int, dim: Any) -> int:
    """The axis that `dim` names. An array with no axes counts as having one."""
    rank = max(rank, 1)
    # torch.compile traces this, and that of torch 2.4 takes `range(rank)[dim]` for one of the range's bounds.
    try:
        axis = operator.index(dim)
    except TypeError:
        axis = rank
    if not -rank <= axis < rank:
        raise ArgumentError(f"`dim` must be an integer from {-rank} to {rank - 1}, not {dim!r}")
    return axis % rank


class Lines(NamedTuple):
    """An array around one of its axes: `outer * inner` lines of `length` elements, `inner` apart."""

    outer: int
    length: int
    inner: int

    @staticmethod
    def along(array: Array, dim: Any) -> Lines:
        shape, axis = array.shape or (1,), axis_of(len(array.shape), dim)
        return Lines(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    def kind(self, most_fixed: int) -> Lines:
        """What a kernel is compiled for: one line or row, and a narrow `inner`; 0 stands for any other size."""
        return Lines(int(self.outer == 1), 0, self.inner if self.inner <= most_fixed else 0)

    def symbolic(self) -> tuple[Any, ...]:
        """The shape of a kind, with T.dynamic sizes in place of its zeros."""
        return tuple(size or T.dynamic(name) for size, name in zip(self, self._fields, strict=True))

    def tensor(self, dtype: DType) -> Any:
        """The annotation for a kind. A single outer slice has no stride, so that its length need not be aligned."""
        outer, length, inner = shape = self.symbolic()
        return T.StridedTensor(shape, (0 if self.outer else length * inner, inner, 1), dtype)


def index_dtype(size: int) -> DType:
    """For the extents of an array of this size, where a kernel takes it flat and them as scalars."""
    return T.int64 if size >= WIDE_ELEMENTS else T.int32


def ceil_power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def rounded_up(extent: int) -> int:
    """A tile extent for a run-time one: at most an eighth more, from a set small enough to compile."""
    unit = max(8, 1 << max(0, (extent - 1).bit_length() - 4)) if extent > 8 else 1
    return -(-extent // unit) * unit
