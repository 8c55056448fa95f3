"""Scans of whole arrays in one pass over memory."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from pytile import dtypes
from pytile.dtypes import DType
from pytile.errors import ArgumentError
from pytile.ops import _torch
from pytile.ops._arrays import REMEMBERED_SHAPES, Lines, dense, empty_like, require_flag
from pytile.ops._chains import Scan
from pytile.ops._scan_columns import plan_columns
from pytile.ops._scan_rows import plan_rows


def cumsum(x: Any, dim: int, reverse: bool = False, *, deterministic: bool = False) -> Any:
    """The running sum along `dim`, from the far end if `reverse`. Integers wrap at their own width.

    Long lines of floats are summed in an order that depends on timing, unless `deterministic`.
    """
    if _torch.must_see(x):
        return _torch.operators().scan("sum", x, dim, reverse, deterministic)
    return run_scan("sum", x, dim, reverse, deterministic)


def cummax(x: Any, dim: int, reverse: bool = False, *, deterministic: bool = False) -> Any:
    """The running maximum along `dim`, from the far end if `reverse`. NaN spreads. Every run gives the same values."""
    if _torch.must_see(x):
        return _torch.operators().scan("max", x, dim, reverse, deterministic)
    return run_scan("max", x, dim, reverse, deterministic)


def run_scan(op: str, value: Any, dim: int, reverse: bool, deterministic: bool) -> Any:
    x = dense(value, "x")
    lines, flags = Lines.along(x, dim), (require_flag(reverse, "reverse"), require_flag(deterministic, "deterministic"))
    if x.dtype is dtypes.bool_ and op == "sum":
        raise ArgumentError("`x` holds bools, whose sums do not fit; convert it to an integer type")
    y = empty_like(x)
    if x.size:
        kernel, *scalars = _plan(op, x.dtype, lines, *flags)
        kernel(x.argument((x.size,)), y.argument((x.size,)), *scalars)
    return y.value


@lru_cache(REMEMBERED_SHAPES)
def _plan(op: str, dtype: DType, lines: Lines, reverse: bool, deterministic: bool) -> tuple[Any, ...]:
    """A kernel over the flat arrays, and the scalars that follow them."""
    scan = Scan(op, dtype, reverse, deterministic and dtype.is_float)
    return (plan_rows if lines.inner == 1 else plan_columns)(scan, lines)
