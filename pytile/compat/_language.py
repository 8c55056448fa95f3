"""TileLang's `T.*` names that are other spellings of pytile's, or hints that pytile has no use for."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import ml_dtypes

import pytile.language as T
from pytile import ir
from pytile.compat._keywords import accepting
from pytile.compat._programs import Pointer
from pytile.compat._tvm import Var
from pytile.errors import CompileError
from pytile.frontend import PrimFunc
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.builder import current
from pytile.frontend.parameters import dynamic_size
from pytile.frontend.values import Scalar, Value, as_tuple, describe, named


def _hint(*args: object, **options: object) -> None:
    """Nothing: this steers a choice that pytile makes for itself, or waits for what is complete."""


def _kernel(*grid: object, **options: Any) -> T.Kernel:
    return T.Kernel(*(grid or (1,)), **options)


def _reinterpret(value: object, dtype: object) -> Any:
    """As `T.reinterpret`. TVM's null handle is None."""
    is_handle = isinstance(dtype, Pointer) or (isinstance(dtype, str) and dtype == "handle")
    return None if is_handle else T.reinterpret(value, dtype)


def _clamp(dst: object, min_val: object, max_val: object) -> Any:
    """Unlike `T.clamp`, TileLang's keeps NaN."""
    return T.min(T.max(dst, min_val, nan_propagate=True), max_val, nan_propagate=True)


def _round(x: Any, rounding_mode: str = "ties-to-even") -> Any:
    if rounding_mode == "ties-to-even":
        return T.round(x)
    if rounding_mode != "ties-away-from-zero":
        raise CompileError(f'rounding_mode is "ties-to-even" or "ties-away-from-zero", not {describe(rounding_mode)}')
    return T.if_then_else(abs(x - T.trunc(x)) >= 0.5, T.trunc(x) + T.copysign(1, x), T.trunc(x))


def _limit(sign: int, dtype: object) -> Any:
    kind = T.dtype(dtype)
    if kind.is_float:
        return T.cast(sign * float(ml_dtypes.finfo(kind.numpy).max), kind)
    return T.cast(kind.max if sign > 0 else kind.min, kind)


def _truncdiv(a: Any, b: Any) -> Any:
    return a // b + ((a % b != 0) & ((a < 0) != (b < 0)))


def _index_to_coordinates(index: Any, shape: object) -> list[Any]:
    point = []
    for extent in reversed(as_tuple(shape)):
        index, coordinate = divmod(index, extent)
        point.append(coordinate)
    return point[::-1]


def _is_dynamic(value: Value) -> bool:
    """Whether `T.dynamic` gave it. Every kernel of the process has that same object."""
    return isinstance(value.expr, ir.Var) and value is dynamic_size(value.expr.name, value.dtype)


def _let(var: object, value: object) -> None:
    """Give a value to what `T.int32()` made."""
    if type(var) is not Value or var.scope is not None or _is_dynamic(var):
        raise CompileError(f"T.let binds a new variable, such as T.int32(), not {describe(var)}; use `name = value`")
    current("T.let").sizes.pop(var.expr, None)  # type: ignore[call-overload]
    bound = named(T.cast(value, var.dtype), "value")
    var.expr, var.scope = bound.expr, bound.scope


def _reduce(buffer: object, out: object, reduce_type: str, dim: int, clear: bool, **options: Any) -> None:
    function = NAMES.get(f"reduce_{reduce_type}")
    if function is None:
        raise CompileError(f"there is no T.reduce_{reduce_type}")
    function(buffer, out, dim, clear, **options)


def _grid(*extents: object) -> Any:
    """Nested serial loops, as one `for`."""
    sizes = T.Parallel(*extents)
    if len(extents) == 1:
        return T.serial(*extents)
    count = math.prod(T.max(size, 0) for size in sizes.extents)
    return replace(T.serial(count), item=lambda index: tuple(_index_to_coordinates(index, sizes.extents)))


def _extents(which: str) -> list[Any]:
    launch = current().on_device("the extent of a block or a grid")
    if which == "threads":
        return list(launch.threads)
    return [*(Value(extent, launch.block) for extent in launch.grid), 1, 1][:3]


_REDUCTIONS = [name for name in T.__all__ if name.startswith("reduce_")]
_HINTS = """
    annotate_consumer_reg_alloc annotate_producer_reg_dealloc annotate_l2_hit_ratio annotate_min_blocks_per_sm
    annotate_restrict_buffers pdl_sync pdl_trigger reads writes evaluate tma_store_arrive tma_store_wait
    ptx_commit_group ptx_wait_group warpgroup_fence_operand
"""
# Formats that kernels mention in tables and comparisons. Using one as a dtype is an error.
_FOREIGN_DTYPES = """
    int4 float4_e2m1fn float6_e2m3fn float6_e3m2fn float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float16x2 bfloat16x2 float32x2 float32x4 float4_e2m1fnx2
"""

NAMES: dict[str, Any] = {
    **dict.fromkeys(_HINTS.split(), _hint),
    **{name: name for name in _FOREIGN_DTYPES.split()},
    # The same functions, with more keywords.
    **{name: accepting(getattr(T, name), "batch") for name in _REDUCTIONS},
    **{name: accepting(getattr(T, name), "annotations") for name in "clear fill transpose".split()},
    "print": accepting(T.print, "warp_group_id warp_id"),
    "clamp": _clamp,
    "Select": accepting(T.Select, true_value="if_true", false_value="if_false"),
    "atomic_store": accepting(T.atomic_store, src="value"),
    "shfl_sync": accepting(T.shfl_sync, srcLane="lane"),
    "reinterpret": _reinterpret,
    "round": _round,
    # Other spellings.
    "PrimExpr": Scalar,
    "PrimFunc": PrimFunc,
    "Var": Var,
    "Kernel": _kernel,
    "ClusterKernel": _kernel,
    "get_cluster_size": lambda: current().on_device("T.get_cluster_size").cluster,
    "cp_async_barrier_noinc": T.barrier_arrive,
    "Unroll": T.unroll,
    "Vectorized": T.vectorized,
    "WarpSpecialize": T.ws,
    "c2d_im2col": T.im2col,
    "boolean": T.bool,
    "grid": _grid,
    "let": _let,
    "reduce": _reduce,
    "inc_max_nreg": lambda reg_count: T.set_max_nreg(reg_count, 1),
    "dec_max_nreg": lambda reg_count: T.set_max_nreg(reg_count, 0),
    "get_thread_extent": lambda dim=0: _extents("threads")[dim],
    "get_thread_extents": lambda: _extents("threads"),
    "get_block_extent": lambda dim=0: _extents("blocks")[dim],
    "get_block_extents": lambda: _extents("blocks"),
    # Scalars.
    **{f"__{name}": getattr(T, name) for name in "exp exp10 log log2 log10 sin cos tan".split()},
    "__ldg": lambda element: element,
    "IntImm": T.Cast,
    "FloatImm": T.Cast,
    "Min": T.min,
    "Max": T.max,
    "cdiv": T.ceildiv,
    "fabs": T.abs,
    "nearbyint": T.round,
    "likely": lambda condition: condition,
    "meta_var": lambda value: value,
    "align_up": lambda x, y: T.ceildiv(x, y) * y,
    "clamp_symmetric": lambda x, bound: _clamp(x, -bound, bound),
    "truncdiv": _truncdiv,
    "truncmod": lambda a, b: a - _truncdiv(a, b) * b,
    "index_to_coordinates": _index_to_coordinates,
    "max_value": functools.partial(_limit, 1),
    "min_value": functools.partial(_limit, -1),
    "And": lambda a, b: as_condition(a) & as_condition(b),
    "Or": lambda a, b: as_condition(a) | as_condition(b),
    "Not": lambda a: ~as_condition(a),
    "bitwise_and": lambda a, b: a & b,
    "bitwise_or": lambda a, b: a | b,
    "bitwise_xor": lambda a, b: a ^ b,
    "bitwise_not": lambda a: ~a,
}
