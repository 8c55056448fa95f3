"""Scans of whole arrays in one pass over memory."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pytile import backends
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, dense, empty_like, require_flag
from pytile.ops._chains import Scan, largest_tile
from pytile.ops._scan_columns import plan_columns
from pytile.ops._scan_rows import plan_rows
from pytile.runtime import arrays
from pytile.runtime.library import Array, Library


def run_cumsum(value: Any, dim: int, reverse: bool, deterministic: bool, dtype: Any = None) -> Any:
    x = dense(value, "x")
    result = default_sum_dtype(x.dtype, x.library) if dtype is None else require_sum_dtype(dtype)
    if dtype is not None or x.library.holds(result):
        return _scan("sum", x, result, dim, reverse, deterministic)
    sums = _scan("sum", x, dtypes.uint32 if result is dtypes.uint64 else dtypes.int32, dim, reverse, deterministic)
    if _has_wrapped(sums, value.astype(sums.dtype)):
        raise ArgumentError(
            f"the sums of `x` overflow {sums.dtype}, and JAX holds {result} only with jax_enable_x64; "
            f'set that, or pass dtype="{sums.dtype}" to let them wrap'
        )
    return sums


def run_cummax(value: Any, dim: int, reverse: bool, deterministic: bool) -> Any:
    x = dense(value, "x")
    return _scan("max", x, x.dtype, dim, reverse, deterministic)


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
    return bool(((sums < sums - terms) != (terms < 0)).any())


def _scan(op: str, x: Array, dtype: DType, dim: int, reverse: bool, deterministic: bool) -> Any:
    lines, reverse = Lines.along(x, dim), require_flag(reverse, "reverse")
    scan = Scan(op, x.dtype, dtype, reverse, require_flag(deterministic, "deterministic") and dtype.is_float)
    y = empty_like(x, dtype=dtype)
    if x.size:
        kernel, *scalars = _plan(scan, lines, largest_tile(backends.choose(x.device).target))
        kernel(x.argument((x.size,)), y.argument((x.size,)), *scalars)
    return y.value


@lru_cache(REMEMBERED_SHAPES)
def _plan(scan: Scan, lines: Lines, tile_bytes: int) -> tuple[Any, ...]:
    """A kernel over the flat arrays, and the scalars that follow them."""
    return (plan_rows if lines.inner == 1 else plan_columns)(scan, lines, tile_bytes)
