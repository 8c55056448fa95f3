"""The GEMM that serves every GPU, dtype and batch, with scales, a bias and an epilogue. The compiler schedules it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, reduce
from types import CellType, FunctionType
from typing import Any, NamedTuple

import pytile.language as T
from pytile.api.jit import kernel
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._compile import compile_lazily
from pytile.ops._matmul_plans import MAX_SLICES, MatmulConfig
from pytile.runtime import statics
from pytile.support import objects

BLOCK = 128  # elements along an axis that share one of several scales
_LINE = 32  # scales in a line of L2
_SUMMED = 8, 64  # the tile of a block that adds up the slices
_SUMMED_AT_ONCE = 8  # slices whose loads are in flight together
ABSENT = T.Tensor((1,), T.float32)  # for a parameter that gets None, and so can give no size
Epilogue = Callable[[Any], Any]


class Scaling(NamedTuple):
    """How many of an operand's rows or columns share a scale, 0 for all; and whether each BLOCK of K has its own."""

    outer: int
    along_k: bool


class Form(NamedTuple):
    """What a kernel is compiled for, beside its tiles. A `turned` operand is stored as its transpose."""

    operands: tuple[DType, DType]
    result: DType
    turned: tuple[bool, bool]
    scalings: tuple[Scaling | None, Scaling | None] = None, None
    bias: DType | None = None
    epilogue: Epilogue | None = None

    @property
    def sums(self) -> DType:
        return dtypes.accumulator(*self.operands) if self.operands[0].is_float else dtypes.int32

    @property
    def scales_steps(self) -> bool:
        return any(scaling and scaling.along_k for scaling in self.scalings)

    def order(self, side: int, first: Any, second: Any) -> tuple[Any, Any]:
        """An operand's two extents or indices, as it is stored."""
        return (second, first) if self.turned[side] else (first, second)

    def finished(self, value: Any, added: Any) -> Any:
        value = value if added is None else value + added
        return value if self.epilogue is None else self.epilogue(value)


def kernel_of(program: Callable[[Form, Any], Any], form: Form, plan: Any) -> Any:
    return _without_epilogue(program, form, plan) if form.epilogue is None else _guarded(program)(form, plan)


@cache
def _without_epilogue(program: Callable[[Form, Any], Any], form: Form, plan: Any) -> Any:
    return compile_lazily(program(form, plan))


_guarded = cache(kernel)  # which notices a change to what an epilogue reads
_EPILOGUES: dict[object, Epilogue] = {}


def first_like(function: Epilogue) -> Epilogue:
    """One object for all the functions that a `lambda` makes from the same values, so that they share their kernels."""
    if not callable(function):
        raise ArgumentError(f"`epilogue` must be a function of one value, not {function!r}")
    if not isinstance(function, FunctionType) or function.__kwdefaults__ or vars(function):
        return function
    held = [objects.in_cell(cell) for cell in function.__closure__ or ()]
    values = *held, *(function.__defaults__ or ())
    if not all(type(each) in (*statics.PLAIN, float) or statics.has_identity(each) for each in values):
        return function  # an equal list may change, and this one not
    key = function.__code__, id(function.__globals__), statics.freeze((function.__defaults__, held), "epilogue")
    if key not in _EPILOGUES:
        cells = tuple(map(CellType, held))
        _EPILOGUES[key] = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    return _EPILOGUES[key]


def _scales(name: str, scaling: Scaling | None) -> Any:
    shape, strides = ([T.dynamic(f"{name}_{each}{axis}") for axis in (0, 1)] for each in ("extent", "stride"))
    return T.StridedTensor(shape, strides, T.float32) if scaling else ABSENT


def _product(*factors: Any) -> Any:
    """Of those that are not None; None if all are."""
    present = [factor for factor in factors if factor is not None]
    return reduce(operator.mul, present) if present else None


@T.macro
def on_chip(count: int, element: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Start copying a vector to shared memory, so that an epilogue need not wait for it. One of Nones stays so."""
    if element(0) is None:
        return element
    tile = T.alloc_shared((count,), element(0).dtype)
    for j in T.Parallel(count):
        tile[j] = element(j)
    return lambda j: tile[j]


def program(form: Form, plan: MatmulConfig) -> Any:
    """An operand's batch is the result's, or 1. Only a batch of 1 is sliced."""
    m, n, k, batch, a_batch, b_batch = map(T.dynamic, ("m", "n", "k", "batch", "a_batch", "b_batch"))
    left = T.Tensor((a_batch, *form.order(0, m, k)), form.operands[0])
    right = T.Tensor((b_batch, *form.order(1, k, n)), form.operands[1])
    output, vector = T.Tensor((batch, m, n), form.result), T.Tensor((n,), form.bias) if form.bias else ABSENT
    a_scales, b_scales = map(_scales, "ab", form.scalings)
    rows, columns, depth, threads, stages, is_sliced, streams = plan
    evictions = ["evict_first" if streams > side else None for side in (1, 0)]
    width = BLOCK if form.scales_steps and columns % BLOCK == 0 else columns  # of the sums that one GEMM gives
    right_scaling = form.scalings[1]
    by_column = right_scaling and right_scaling.outer % (width if right_scaling.along_k else columns) != 0
    wide = dtypes.accumulator(form.sums, T.float32) if form.scales_steps else form.sums

    @T.prim_func
    def matmul(
        a: left, b: right, c: output, scale_a: a_scales, scale_b: b_scales, bias: vector, slices: T.int32
    ) -> None:
        def scale(side: int, at: Any, step: Any = None) -> Any:
            """Of a row of `a` or a column of `b`, if it has one: for a step along K, or without one for all of K."""
            scaling = form.scalings[side]
            if not scaling or scaling.along_k != (step is not None):
                return None
            place = at // scaling.outer if scaling.outer else 0, step * depth // BLOCK if scaling.along_k else 0
            return scale_b[place[::-1]] if side else scale_a[place]

        def finished(value: Any, row_scale: Any, column_scale: Any, added: Any) -> Any:
            return form.finished(_product(value, _product(row_scale, column_scale)), added)

        def added(column: Any) -> Any:
            return bias[column] if form.bias else None

        count = T.clamp(slices, 1, MAX_SLICES) if is_sliced else 1
        steps = T.ceildiv(k, depth * count)
        partial = T.alloc_global((count, m, n), wide) if is_sliced else None
        grid = T.ceildiv(n, columns), T.ceildiv(m, rows), count if is_sliced else batch
        with T.Kernel(*grid, threads=threads) as (bx, by, bz):
            a_tile = T.alloc_shared(form.order(0, rows, depth), form.operands[0])
            b_tile = T.alloc_shared(form.order(1, depth, columns), form.operands[1])
            parts = {start: T.alloc_fragment((rows, width), wide) for start in range(0, columns, width)}
            step_sums = T.alloc_fragment((rows, width), form.sums) if form.scales_steps else None
            top, first, skipped = by * rows, bx * columns, bz * steps if is_sliced else 0
            T.use_swizzle(8)
            if not is_sliced:
                column_scales = on_chip(columns, lambda j: scale(1, first + j) if by_column else None)
                biases = on_chip(columns, lambda j: added(first + j))
            if form.scales_steps:  # the loop loads its scales one trip ahead, which is too late for device memory
                for side, scaling, extent, start in zip((0, 1), form.scalings, (rows, columns), (top, first)):
                    if scaling and scaling.along_k:
                        spacing = max(scaling.outer, _LINE)
                        for own, line in T.Parallel(steps, T.ceildiv(extent, spacing)):
                            T.prefetch(scale(side, start + line * spacing, skipped + own))
            for sums in parts.values():
                T.clear(sums)
            for own in T.Pipelined(steps, num_stages=stages):
                step, of_a, of_b = skipped + own, T.min(bz, a_batch - 1), T.min(bz, b_batch - 1)
                T.copy(a[(of_a, *form.order(0, top, step * depth))], a_tile, eviction_policy=evictions[0])
                T.copy(b[(of_b, *form.order(1, step * depth, first))], b_tile, eviction_policy=evictions[1])
                if form.scales_steps:
                    row_scales = {start: T.alloc_fragment((rows,), T.float32) for start in parts}
                    for i in T.Parallel(rows):
                        of_row = scale(0, top + i, step)
                        for start, scales in row_scales.items():
                            scales[i] = _product(1.0, of_row, None if by_column else scale(1, first + start, step))
                    for start, sums in parts.items():
                        part = b_tile[form.order(1, slice(None), slice(start, start + width))]
                        T.gemm(a_tile, part, step_sums, *form.turned, clear_accum=True)
                        for i, j in T.Parallel(rows, width):
                            of_column = scale(1, first + start + j, step) if by_column else None
                            sums[i, j] += step_sums[i, j] * _product(row_scales[start][i], of_column)
                else:
                    T.gemm(a_tile, b_tile, parts[0], *form.turned)
            c_tile = None if is_sliced else T.alloc_shared((rows, width), form.result)
            for start, sums in parts.items():
                if is_sliced:
                    T.copy(sums, partial[bz, top, first + start])
                else:
                    for i, j in T.Parallel(rows, width):
                        of_column = column_scales(start + j) if by_column else scale(1, first)
                        c_tile[i, j] = finished(sums[i, j], scale(0, top + i), of_column, biases(start + j))
                    T.copy(c_tile, c[bz, top, first + start])
        if is_sliced:
            _add_up(partial, c, lambda value, i, j: finished(value, scale(0, i), scale(1, j), added(j)))

    return matmul


@T.macro
def _add_up(partial: Any, c: Any, finished: Callable[..., Any]) -> None:
    """The sum of the slices, in a fixed order. This is a launch of its own, which starts as the one before ends."""
    slices, m, n = partial.shape
    with T.Kernel(T.ceildiv(n, _SUMMED[1]), T.ceildiv(m, _SUMMED[0]), threads=128) as (bx, by):
        sums, top, left = T.alloc_fragment(_SUMMED, partial.dtype), by * _SUMMED[0], bx * _SUMMED[1]
        T.clear(sums)
        T.pdl_sync()
        for first in range(0, slices, _SUMMED_AT_ONCE):
            for i, j in T.Parallel(*_SUMMED):
                more = (partial[first + later, top + i, left + j] for later in range(_SUMMED_AT_ONCE))
                sums[i, j] = sum(more, sums[i, j])
        for i, j in T.Parallel(*_SUMMED):
            c[0, top + i, left + j] = finished(sums[i, j], top + i, left + j)
