"""Scans of whole arrays in one pass over memory."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops import _scan_operations as operations
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, dense, empty_like, require_flag, require_float
from pytile.ops._chains import Scan, largest_tile
from pytile.ops._recurrences import RECURRENCE, RECURRENCE_GRADIENT
from pytile.ops._scan_adjoints import adjoint_of
from pytile.ops._scan_columns import plan_columns
from pytile.ops._scan_rows import plan_rows
from pytile.ops._user_operations import operation_of
from pytile.runtime import arrays
from pytile.runtime.library import Array, Library
from pytile.runtime.traced import TRACED


class Along(NamedTuple):
    """The arguments that every scan has, as the caller gave them."""

    dim: Any
    reverse: Any
    deterministic: Any = False
    offsets: Any = None


def run_cumsum(value: Any, along: Along, dtype: Any = None) -> Any:
    x = dense(value, "x")
    result = default_sum_dtype(x.dtype, x.library) if dtype is None else require_sum_dtype(dtype)
    if dtype is not None or x.library.holds(result):
        return _scan(operations.SUM, [x], [result], along)[0]
    narrow = dtypes.uint32 if result is dtypes.uint64 else dtypes.int32
    (sums,), is_traced = _scan(operations.SUM, [x], [narrow], along), x.library is TRACED
    may_wrap = Lines.along(x, along.dim).length * max(x.dtype.max, -x.dtype.min) > narrow.max
    if may_wrap and (is_traced or _has_wrapped(sums, value)):
        raise ArgumentError(
            f"the sums of `x` {'may ' * is_traced}overflow {narrow}, and JAX holds {result} only with jax_enable_x64; "
            f'set that, or pass dtype="{narrow}" to let them wrap'
        )
    return sums


def run_cumprod(value: Any, along: Along, dtype: Any = None) -> Any:
    x = dense(value, "x")
    result = default_sum_dtype(x.dtype, x.library) if dtype is None else require_sum_dtype(dtype)
    if dtype is None and not x.library.holds(result):
        raise ArgumentError(
            f"the products of `x` are {result}, which JAX holds only with jax_enable_x64; set that, or pass a `dtype`"
        )
    return _scan(operations.FLOAT_PRODUCT if result.is_float else operations.INTEGER_PRODUCT, [x], [result], along)[0]


def run_cummax(value: Any, along: Along) -> Any:
    x = dense(value, "x")
    return _scan(operations.MAXIMUM, [x], [x.dtype], along)[0]


def run_logcumsumexp(value: Any, along: Along) -> Any:
    require_float(x := dense(value, "x"), "x")
    return _scan(operations.LOG_SUM_EXP, [x], [x.dtype], along)[0]


def run_linear_recurrence(gates: Any, terms: Any, along: Along, operation: operations.Operation | None = None) -> Any:
    a, b = _of_one_shape({"a": gates, "b": terms})
    dtype = recurrence_dtype(a.dtype, b.dtype)
    usual = RECURRENCE if dtype.is_float else operations.INTEGER_RECURRENCE
    return _scan(operation or usual, [b, a], [dtype, a.dtype], along)[0]


def linear_recurrence_backward(dh: Any, a: Any, h: Any, along: Along) -> list[Any]:
    """The gradients of `b` and of `a`. `along` is that of the recurrence."""
    operands = _of_one_shape({"dh": dh, "a": a, "h": h})
    stored = [each.dtype for each in operands]
    return _scan(RECURRENCE_GRADIENT, operands, stored, along._replace(reverse=not along.reverse))


def run_associative_scan(inputs: Sequence[Any], combine: Any, along: Along) -> list[Any]:
    if not inputs:
        raise ArgumentError("`inputs` must be an array, or a tuple of at least one")
    operands = _of_one_shape({f"inputs[{number}]": value for number, value in enumerate(inputs)})
    stored = tuple(each.dtype for each in operands)
    return _scan(operation_of(combine, stored), operands, stored, along)


def associative_scan_backward(values: Sequence[Any], count: int, combine: Any, along: Along) -> list[Any]:
    """The gradients of the floats among `count` inputs, from the operands of `adjoint_of`. `along` is the scan's."""
    operands = _of_one_shape({f"operands[{number}]": value for number, value in enumerate(values)})
    stored = tuple(each.dtype for each in operands)
    adjoint = adjoint_of(operation_of(combine, stored[-1 - count : -1]))
    return _scan(adjoint, operands, stored, along._replace(reverse=not along.reverse))


def recurrence_dtype(a: DType, b: DType) -> DType:
    if a is b is dtypes.bool_:
        raise ArgumentError("`a` or `b` must hold numbers, and both hold bools")
    return dtypes.promote(a, b)


def default_sum_dtype(dtype: DType, library: Library) -> DType:
    """NumPy keeps unsigned sums unsigned. torch, which can do little with a uint64, does not."""
    if dtype.is_float or dtype is dtypes.uint64:
        return dtype
    return dtypes.uint64 if dtype.kind == "uint" and library is not arrays.TORCH else dtypes.int64


def require_sum_dtype(spec: object) -> DType:
    """Python's `int` and `float` have 64 bits here, as for NumPy and torch, and not a kernel's 32."""
    dtype = dtypes.int64 if spec is int else dtypes.float64 if spec is float else dtypes.lookup(spec)
    if dtype is None or dtype is dtypes.bool_ or dtype is dtypes.tfloat32:
        raise ArgumentError(f"`dtype` must be a type of integers or floats that an array can hold, not {spec!r}")
    return dtype


def _has_wrapped(sums: Any, terms: Any) -> bool:
    """Whether some step moved its sum against the sign of its term."""
    with sys.modules["jax"].ensure_compile_time_eval():
        terms = terms.astype(sums.dtype)
        return bool(((sums < sums - terms) != (terms < 0)).any())


def _scan(operation: operations.Operation, operands: list[Array], stored: Sequence[DType], along: Along) -> list[Any]:
    """The results, of which each has the `stored` dtype of the operand in its position."""
    first, sources = operands[0], tuple([each.dtype for each in operands])
    lines, reverse = Lines.along(first, along.dim), require_flag(along.reverse, "reverse")
    in_order = require_flag(along.deterministic, "deterministic") and any(dtype.is_float for dtype in stored)
    offsets = None if along.offsets is None else _checked_offsets(along.offsets, lines.length)
    target = backends.choose(first.device).target
    scan = Scan(operation, sources, tuple(stored), reverse, in_order, offsets and offsets.dtype, target.l2_share)
    results = [empty_like(first, dtype=dtype) for dtype in stored[: len(operation.results)]]
    if size := first.size:
        kernel, *scalars = _plan(scan, lines, largest_tile(target))
        flat = [each.argument((size,)) for each in (*operands, *results)]
        kernel(*scalars, *flat, *([offsets.argument()] if offsets else []))
    return [each.value for each in results]


def _of_one_shape(values: dict[str, Any]) -> list[Array]:
    first, *others = operands = [dense(value, name) for name, value in values.items()]
    first_name, *names = values
    for name, other in zip(names, others, strict=True):
        if other.shape != first.shape:
            raise ArgumentError(
                f"`{first_name}` and `{name}` must have one shape, not {first.shape} and {other.shape}; "
                "to repeat one along an axis, broadcast it first"
            )
    return operands


def _checked_offsets(value: Any, length: int) -> Array:
    """Those on a GPU are not read, since that would make the host wait."""
    offsets = dense(value, "offsets")
    if len(offsets.shape) != 1 or not offsets.size or not offsets.dtype.is_integer:
        raise ArgumentError(
            f"`offsets` must be a vector of integers, the starts of the sequences and then {length}; "
            f"not {offsets.dtype} of shape {offsets.shape}"
        )
    if offsets.device is None:
        starts = offsets.as_numpy()
        if starts[0] != 0 or starts[-1] != length:
            raise ArgumentError(
                f"`offsets` must run from 0 to {length}, the length along `dim`, not from {starts[0]} to {starts[-1]}"
            )
        for at in np.flatnonzero(starts[1:] < starts[:-1])[:1]:
            raise ArgumentError(f"`offsets` must not decrease, and {starts[at + 1]} follows {starts[at]} at {at + 1}")
    return offsets


@lru_cache(REMEMBERED_SHAPES)
def _plan(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel, and the scalars that it takes before the flat arrays."""
    return (plan_rows if lines.inner == 1 else plan_columns)(scan, lines, tile_bytes)
