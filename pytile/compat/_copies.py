"""TileLang's copies, whose annotations stand for keywords, and its other spellings for mbarriers and clusters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pytile.language as T
from pytile.compat._tiles import nearer, stretched
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import Value, describe, static_int
from pytile.language._arguments import EVICTION_POLICIES, flag, vector_width
from pytile.language._async_copies import start_copy, track_copies
from pytile.language._layouts import thread_map_of

_KEYWORDS = "disable_tma prefer_instruction eviction_policy cluster_mask dst_block barrier leader_scope_threads"
_SWITCHES = "is_tma_copy is_async_copy force_cp_async no_implicit_async_commit_wait emit_arrive"
_POLICIES = dict(enumerate(EVICTION_POLICIES))


def _options(keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that are given, under the annotations that stand for keywords."""
    options = {key: value for key, value in keywords.items() if value is not None}
    if isinstance(annotations := options.get("annotations"), Mapping):
        meant = {key: annotations[key] for key in f"{_KEYWORDS} {_SWITCHES}".split() if key in annotations}
        options |= meant | {"annotations": {key: value for key, value in annotations.items() if key not in meant}}
    if not isinstance(policy := options.get("eviction_policy", ""), str):
        options["eviction_policy"] = _POLICIES.get(static_int(policy, "eviction_policy"), policy)
    return options


def _is_on(options: dict[str, Any], switch: str) -> bool:
    return flag(options.pop(switch, False), switch)


def copy(src: object, dst: object, *args: Any, **keywords: Any) -> None:
    options = _options(keywords)
    if _is_on(options, "force_cp_async"):
        options["prefer_instruction"] = "cp_async"
    if _is_on(options, "is_tma_copy"):
        tma_copy(src, dst, **options)
    elif "dst_block" in options or "cluster_mask" in options:
        copy_cluster(src, dst, **options)
    elif _is_on(options, "is_async_copy") | flag(options.get("no_implicit_async_commit_wait", False), "that switch"):
        async_copy(src, dst, **options)
    elif "barrier" in options:
        raise CompileError("T.copy is complete when it returns, and takes no `barrier`; use T.tma_copy")
    else:
        plain = _only(options, "disable_tma prefer_instruction eviction_policy loop_layout")
        T.copy(*stretched(src, dst, nearer), *args, **plain)


def async_copy(src: object, dst: object, coalesced_width: object = None, **keywords: Any) -> None:
    options = _options(keywords)
    commits = not _is_on(options, "no_implicit_async_commit_wait")
    pin = thread_map_of(options.pop("loop_layout", None), "loop_layout")
    width = vector_width(coalesced_width, _only(options, "").get("annotations"))
    start_copy(*stretched(src, dst, nearer), width, layout=pin)
    if commits:
        T.ptx_commit_group()


def tma_copy(src: object, dst: object, **keywords: Any) -> None:
    options = _options(keywords)
    options["arrive"] = _is_on(options, "emit_arrive") or options.get("arrive", False)
    options.pop("coalesced_width", None)
    T.tma_copy(
        *stretched(src, dst, nearer), **_only(options, "barrier cluster_mask leader_scope_threads eviction_policy")
    )


def copy_cluster(src: object, dst: object, **keywords: Any) -> None:
    options = _options(keywords)
    options["remote_barrier"] = options.pop("barrier", options.get("remote_barrier"))
    T.copy_cluster(*stretched(src, dst, nearer), **_only(options, "dst_block cluster_mask eviction_policy"))


def _only(options: dict[str, Any], taken: str) -> dict[str, Any]:
    """The options for a copy that takes some of TileLang's. Of the rest, it drops those that choose a speed."""
    rest = {*_KEYWORDS.split(), *_SWITCHES.split()}.difference(taken.split())
    for key in sorted(rest & options.keys() & {"cluster_mask", "dst_block", "barrier"}):
        raise CompileError(f"this kind of copy takes no `{key}`, and has {describe(options[key])}; use T.copy_cluster")
    return {key: value for key, value in options.items() if key not in rest}


def _cluster_ids() -> list[Any]:
    return [block // size for block, size in zip(T.get_block_bindings(), T.get_cluster_dims(), strict=False)]


def _cluster_extents() -> list[Any]:
    launch = current().on_device("the number of clusters")
    grid: list[Any] = [*(Value(extent, launch.block) for extent in launch.grid), 1, 1]
    return [extent // size for extent, size in zip(grid, T.get_cluster_dims(), strict=False)]


def _fence_barrier_init() -> None:
    """Nothing: the compiler initialises every mbarrier, and that fence follows."""


NAMES: dict[str, Any] = {
    **{function.__name__: function for function in (copy, async_copy, tma_copy, copy_cluster)},
    "alloc_cluster_barrier": T.alloc_barrier,
    "ptx_arrive_barrier": lambda barrier_id: T.barrier_arrive(barrier_id),
    "ptx_arrive_cluster_barrier": T.barrier_arrive,
    "ptx_arrive_barrier_expect_tx": lambda barrier_id, byte_count: T.mbarrier_arrive_expect_tx(barrier_id, byte_count),
    "ptx_cp_async_barrier": lambda barrier_id: track_copies("T.ptx_cp_async_barrier", barrier_id, counts=False),
    "ptx_fence_barrier_init": _fence_barrier_init,
    "cluster_arrive_relaxed": lambda: T.cluster_arrive(relaxed=True),
    "get_cluster_id": lambda dim=0: _cluster_ids()[dim],
    "get_cluster_ids": _cluster_ids,
    "get_cluster_extent": lambda dim=0: _cluster_extents()[dim],
    "get_cluster_extents": _cluster_extents,
}
