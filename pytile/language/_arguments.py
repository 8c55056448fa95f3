"""Checks of the static arguments that several operations share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend.values import Value, describe, static_int

T = TypeVar("T")
Annotations = Mapping[str, object] | None
EVICTION_POLICIES: dict[str, ir.Eviction | None] = {
    "evict_normal": None,
    "evict_first": "evict_first",
    "evict_last": "evict_last",
}
# The annotations that change what an operation does in TileLang, and what says the same here.
_MEANINGFUL = {
    "nan_propagate": "pass nan_propagate=True",
    "memory_order": "pass memory_order=",
    "seed": "give the first value to T.reducer_init",
    "safe_value_map": "use T.annotate_safe_value",
    "layout_map": "use T.annotate_layout",
    "pragma_import_c": "use T.import_source",
    "parallel_loop_predicate": "put the condition in an `if`",
    **dict.fromkeys(("barrier", "emit_arrive"), "use T.tma_copy with barrier=, and T.barrier_arrive"),
    **dict.fromkeys(("cluster_mask", "dst_block"), "pass it to T.copy_cluster as a keyword"),
    **dict.fromkeys(("is_gather4", "is_scatter4", "gather4_rows", "gather4_col"), "copy each row by itself"),
    **dict.fromkeys(("use_2cta", "sf_a_granularity_k", "sf_b_granularity_k", "sf_layout"), "use a plain T.gemm"),
    **dict.fromkeys(
        ("software_pipeline_order", "software_pipeline_stage", "tl_pipeline_order", "tl_pipeline_stage"),
        "use T.Pipelined with num_stages",
    ),
}
_KEEPS_NAN = {"max": "max_nan", "min": "min_nan"}


def flag(thing: object, what: str) -> bool:
    if isinstance(thing, Value) and isinstance(thing.expr, ir.Const):
        thing = thing.expr.value
    if not isinstance(thing, (int, np.integer, np.bool_)) or thing not in (0, 1):
        raise CompileError(f"{what} must be True or False, and known while tracing; not {describe(thing)}")
    return bool(thing)


def choice(thing: object, what: str, options: Mapping[str, T]) -> T:
    if not isinstance(thing, str) or thing not in options:
        raise CompileError(f"{what} must be one of {', '.join(map(repr, options))}; not {describe(thing)}")
    return options[thing]


def hints(annotations: object) -> Mapping[str, object]:
    """An `annotations=` argument. Those of its entries that would change a result are refused; the others are hints."""
    if annotations is None:
        return {}
    if not isinstance(annotations, Mapping) or not all(isinstance(key, str) for key in annotations):
        raise CompileError(f"annotations must be a dict with string keys, not {describe(annotations)}")
    if key := next((key for key in annotations if key in _MEANINGFUL), None):
        raise CompileError(f"the annotation {key!r} would change the result, so it is no hint; {_MEANINGFUL[key]}")
    return annotations


def vector_width(coalesced_width: object, annotations: object) -> int | None:
    width = hints(annotations).get("coalesced_width", coalesced_width)
    return None if width is None else static_int(width, "coalesced_width", least=1)


def axis_number(dim: object, rank: int, what: str) -> int:
    number = static_int(dim, "dim")
    if not -rank <= number < rank:
        raise CompileError(f"dim={number} is out of range: {what} has {rank} {'axis' if rank == 1 else 'axes'}")
    return number % rank


def eviction(eviction_policy: object) -> ir.Eviction | None:
    return None if eviction_policy is None else choice(eviction_policy, "eviction_policy", EVICTION_POLICIES)


def keeping_nan(op: str, nan_propagate: object) -> str:
    """The operator that keeps NaN, if that is asked for and `op` would skip it."""
    return _KEEPS_NAN.get(op, op) if flag(nan_propagate, "nan_propagate") else op
