"""TileLang's `T.*` names that are other spellings of pytile's, or hints that pytile has no use for."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import ml_dtypes

import pytile.language as T
from pytile import ir
from pytile.compat._extents import fit_fragments_to_loops
from pytile.compat._indices import count_from_the_end
from pytile.compat._keywords import accepting
from pytile.compat._own_copies import give_own_copies
from pytile.compat._tvm import DataType, FloatImm, IntImm, Var
from pytile.errors import CompileError
from pytile.frontend import PrimFunc
from pytile.frontend.builder import current
from pytile.frontend.parameters import dynamic_size
from pytile.frontend.values import Scalar, Value, as_tuple, describe, named, static_int


def _hint(*args: object, **options: object) -> None:
    """Nothing: this steers a choice that pytile makes for itself, or names what has already run."""


class _Kernel(T.Kernel):
    def __enter__(self) -> Any:
        blocks = super().__enter__()
        launch = current().on_device("T.Kernel")
        launch.rewrites += count_from_the_end, fit_fragments_to_loops
        launch.late_rewrites.append(give_own_copies)
        launch.promotes_as_c = launch.loops_hide_names = True
        return blocks


def _kernel(*grid: object, **options: Any) -> T.Kernel:
    return _Kernel(*(grid or (1,)), **options)


def _parallel(start: object, stop: object = None, *, annotations: Any = None) -> Any:
    """Unlike `T.Parallel`, it has one axis, and takes the arguments of `range`."""
    if stop is not None and static_int(start, "the start of T.parallel") != 0:
        raise CompileError(f"a parallel loop starts at 0; add {start} to its index")
    return T.Parallel(start if stop is None else stop, annotations=annotations)


def _alloc_global(shape: object, dtype: object, scope: str = "global") -> Any:
    return T.alloc_buffer(shape, dtype, scope=scope)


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


NAMES: dict[str, Any] = {
    **dict.fromkeys(("annotate_l2_hit_ratio", "reads", "writes", "evaluate"), _hint),
    # The same functions, with more keywords.
    **{name: accepting(getattr(T, name), "annotations") for name in "clear fill transpose".split()},
    "print": accepting(T.print, "warp_group_id warp_id"),
    "clamp": _clamp,
    "Select": accepting(T.Select, true_value="if_true", false_value="if_false"),
    "atomic_store": accepting(T.atomic_store, src="value"),
    "shfl_sync": accepting(T.shfl_sync, srcLane="lane"),
    "alloc_global": _alloc_global,
    **dict.fromkeys(("alloc_buffer", "sblock_alloc_buffer"), accepting(T.alloc_buffer, "annotations")),
    **dict.fromkeys(("dynamic", "symbolic"), accepting(T.dynamic, name="names")),
    "const": lambda name, dtype=T.int32: T.const(name),
    "parallel": _parallel,
    "round": _round,
    # Other spellings.
    "PrimExpr": Scalar,
    "PrimFunc": PrimFunc,
    "Var": Var,
    "SizeVar": Var,
    "var": lambda dtype, name="": Var.make(name, dtype) if name else T.dtype(dtype)(),  # type: ignore[call-arg]
    **dict.fromkeys(("Any", "AnyDType"), Any),
    "IntImm": IntImm,
    "FloatImm": FloatImm,
    "dtype": DataType,
    "Kernel": _kernel,
    "ClusterKernel": _kernel,
    "get_cluster_size": lambda: current().on_device("T.get_cluster_size").cluster,
    "Unroll": T.unroll,
    "Vectorized": T.vectorized,
    "WarpSpecialize": T.ws,
    "c2d_im2col": T.im2col,
    "boolean": T.bool,
    "grid": _grid,
    "let": _let,
    "inc_max_nreg": lambda reg_count: T.set_max_nreg(reg_count, 1),
    "dec_max_nreg": lambda reg_count: T.set_max_nreg(reg_count, 0),
    "get_thread_extent": lambda dim=0: _extents("threads")[dim],
    "get_thread_extents": lambda: _extents("threads"),
    "get_block_extent": lambda dim=0: _extents("blocks")[dim],
    "get_block_extents": lambda: _extents("blocks"),
    # Scalars.
    "meta_var": lambda value: value,
    "align_up": lambda x, y: T.ceildiv(x, y) * y,
    "clamp_symmetric": lambda x, bound: _clamp(x, -bound, bound),
    "index_to_coordinates": _index_to_coordinates,
    "max_value": functools.partial(_limit, 1),
    "min_value": functools.partial(_limit, -1),
}
