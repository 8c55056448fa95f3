"""TileLang's and TVM's names for work that threads do one by one, written with pytile's."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pytile.language as T
from pytile.compat._keywords import accepting
from pytile.errors import CompileError
from pytile.frontend.buffers import Element, View
from pytile.frontend.builder import Builder, current
from pytile.frontend.values import Value, as_tuple, as_value, describe
from pytile.language._arguments import choice
from pytile.language._barriers import sync_roles
from pytile.language._launch import thread_number
from pytile.target import WARP

# fmt: off
__all__ = [
    "attr", "comm_reducer", "dp4a", "get_lane_idx", "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync",
    "shuffle_elect", "sync_threads", "tvm_storage_sync", "tvm_thread_allreduce", "__ffs", "__fns",
    "env_thread", "launch_thread", "tvm_thread_invariant", "tvm_warp_shuffle", "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up", "sync_global",
]
# fmt: on

# These steer choices that pytile makes for itself.
_IDLE_ATTRIBUTES = re.compile(
    r"pragma_\w+|kWarpSpecializationScope|warp_specialize|lexical_alloc_scope|threadblock_swizzle_pattern"
    r"|async_(commit_queue_|wait_queue_)?scope|async_wait_inflight_count|tl\.(min_blocks_per_sm|ws_\w+)"
)


def _thread() -> Any:
    return thread_number("a thread's index")[0]


def get_lane_idx(warp_size: Any = None) -> Any:
    return _thread() % (WARP if warp_size is None else warp_size)


def get_warp_idx(warp_size: Any = None) -> Any:
    return _thread() // (WARP if warp_size is None else warp_size)


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> Any:
    return get_warp_idx(warp_size) // (4 if warps_per_group is None else warps_per_group)


def shuffle_elect(thread_extent: int) -> Any:
    """True in one thread of each `thread_extent`; with 0, in one of the block."""
    return (_thread() % thread_extent if thread_extent else _thread()) == 0


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Without a count, the barriers of different warp roles are one barrier."""
    if arrive_count is None:
        sync_roles()
    else:
        T.sync_threads(barrier_id, arrive_count)


def tvm_storage_sync(storage_scope: str) -> None:
    """The scope "warp" makes no code in TileLang, so it may stand where only some lanes come."""
    scopes = {"warp": lambda: None, "shared": sync_roles, "shared.dyn": sync_roles, "cluster": T.cluster_sync}
    choice(storage_scope, "storage_scope", {**scopes, "global": T.sync_grid})()


def _element(thing: object, what: str, sizes: Sequence[int]) -> Element:
    element = thing[(0,) * thing.ndim] if isinstance(thing, View) else thing
    if not isinstance(element, Element) or not element.dtype.is_integer or element.dtype.bits not in sizes:
        raise CompileError(f"T.dp4a takes {what}, as a buffer or its element; not {describe(thing)}")
    return element


def _signed_bytes(thing: object) -> list[Any]:
    """The four bytes from an element on, whatever its dtype."""
    first = _element(thing, "integers", (8, 16, 32, 64))
    (*outer, last), size = first.point, first.dtype.bytes
    return [T.int32(T.int8(first.view[(*outer, last + at // size)] >> at % size * 8)) for at in range(4)]


def dp4a(A: object, B: object, C: object) -> None:
    """Add to the element `C` the products of the four signed bytes from `A` on and the four from `B` on."""
    products = (a * b for a, b in zip(_signed_bytes(A), _signed_bytes(B)))
    total = _element(C, "a sum of 32 bits", (32,))
    total.view.store(total.point, sum(products, total))


# ---------------------------------------------------------------------------------- TVM's scopes and reductions


class comm_reducer(NamedTuple):
    combiner: Callable[..., Any]
    identity: Sequence[object]


_reducers: WeakKeyDictionary[Builder, comm_reducer | None] = WeakKeyDictionary()  # of each trace


def attr(node: object, attr_key: str, value: Any) -> contextlib.ExitStack:
    """A "reduce_scope" names the operator of `tvm_thread_allreduce`; "pragma_import_c" is `T.import_source`.

    It holds from here on: to the end of its `with`, if it has one.
    """
    scope, builder = contextlib.ExitStack(), current("T.attr")
    if attr_key == "pragma_import_c":
        T.import_source(value)
    elif attr_key == "reduce_scope" and isinstance(node, comm_reducer):
        scope.callback(_reducers.__setitem__, builder, _reducers.get(builder))
        _reducers[builder] = node
    elif attr_key == "tl.assume":
        T.assume(node)
    elif not (isinstance(attr_key, str) and _IDLE_ATTRIBUTES.fullmatch(attr_key)):
        raise CompileError(
            f'T.attr has no meaning for {describe(attr_key)} here; it takes "reduce_scope", "tl.assume", pragmas, and '
            "the marks of warp specialisation and of allocation scopes"
        )
    return scope


def tvm_thread_allreduce(count: Any, *operands: Any, dtype: str = "") -> None:
    """`count` values, a predicate, as many elements for the results, and the thread indices to reduce along.

    Each thread gets the result over those that differ from it only along these indices.
    """
    launch, reducer = current().on_device("T.tvm_thread_allreduce"), _reducers.get(current())
    if reducer is None:
        raise CompileError('T.tvm_thread_allreduce belongs in `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`')
    size = int(count)
    values, outs, axes = operands[:size], operands[size + 1 : 2 * size + 1], operands[2 * size + 1 :]
    if not len(reducer.identity) == len(outs) == size or not all(isinstance(out, Element) for out in outs):
        raise CompileError(
            f"T.tvm_thread_allreduce takes {len(reducer.identity)} values for this reducer, a predicate, "
            "and an element for each result"
        )

    def typed(parts: Any) -> list[Any]:
        return [T.bind(T.cast(part, out.dtype)) for part, out in zip(as_tuple(parts), outs, strict=True)]

    def combine(left: list[Any], right: list[Any]) -> list[Any]:
        return typed(reducer.combiner(*left, *right))

    totals = typed([T.if_then_else(operands[size], *pair) for pair in zip(values, reducer.identity)])
    for index in axes:
        if (var := as_value(index).expr) not in launch.thread_ids:
            raise CompileError("T.tvm_thread_allreduce reduces along the results of T.get_thread_binding")
        axis = launch.thread_ids.index(var)  # type: ignore[arg-type]
        extent, stride = launch.threads[axis], math.prod(launch.threads[:axis])
        if WARP % (extent * stride):
            totals = _through_memory(totals, combine, index, extent, stride, math.prod(launch.threads))
        else:
            for bit in range(extent.bit_length() - 1):
                totals = combine(totals, [T.shfl_xor(total, stride << bit) for total in totals])
    for out, total in zip(outs, totals):
        out.view.store(out.point, total)


@T.macro
def _through_memory(
    values: Any, combine: Callable[..., Any], index: Any, extent: int, stride: int, threads: int
) -> Any:
    posts = [T.alloc_shared(threads, value.dtype) for value in values]
    for post, value in zip(posts, values):
        post[_thread()] = value
    first = _thread() - index * stride
    totals = [T.alloc_var(post.dtype, post[first]) for post in posts]
    for other in range(1, extent):
        for at, total in enumerate(
            combine([each for each in totals], [post[first + other * stride] for post in posts])
        ):
            totals[at] = total
    return [each for each in totals]


def tvm_thread_invariant(cond: Any) -> Any:
    """The compiler finds out for itself which values the threads agree on."""
    return cond


def env_thread(thread_tag: str, dtype: str = "int32") -> Any:
    kind, _, axis = thread_tag.partition("Idx.")
    if kind not in ("thread", "block") or axis not in ("x", "y", "z"):
        raise CompileError(f'a thread\'s tag is like "threadIdx.x" or "blockIdx.y", not {describe(thread_tag)}')
    return (T.get_thread_binding if kind == "thread" else T.get_block_binding)("xyz".index(axis))


class _Launched(Value):
    """An index that a `with` can bind too."""

    __slots__ = ()

    def __enter__(self) -> Value:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def launch_thread(thread: Any, extent: object) -> Any:
    """An index of the `T.Kernel` that it stands in, by its tag or its `env_thread`."""
    launch = current("T.launch_thread").on_device("T.launch_thread")
    tags = [f"{kind}Idx.{axis}" for kind in ("thread", "block") for axis in "xyz"]
    if not isinstance(thread, str):
        thread = dict(zip(launch.thread_ids + launch.blocks, tags)).get(as_value(thread).expr, thread)  # type: ignore[call-overload]
    return _Launched(T.thread_binding(0, extent, thread).expr, launch.block)


tvm_warp_shuffle = accepting(T.tvm_warp_shuffle, warp_id="lane")
tvm_warp_shuffle_up = accepting(T.tvm_warp_shuffle_up, offset="lane")
tvm_warp_shuffle_down = accepting(T.tvm_warp_shuffle_down, offset="lane")
__ffs, __fns, sync_global = T.ffs, T.fns, T.sync_grid
