"""TileLang's and TVM's names for work that threads do one by one, written with pytile's."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pytile.language as T
from pytile.errors import CompileError
from pytile.frontend.buffers import Element, View
from pytile.frontend.builder import Builder, current
from pytile.frontend.values import as_value, describe
from pytile.language._barriers import sync_roles
from pytile.language._extern import Pointer
from pytile.language._launch import thread_number
from pytile.target import WARP

# fmt: off
__all__ = [
    "attr", "comm_reducer", "dp4a", "get_lane_idx", "get_warp_group_idx", "get_warp_idx", "get_warp_idx_sync",
    "ptx_cp_async", "shuffle_elect", "sync_threads", "tvm_storage_sync", "tvm_thread_allreduce",
]
# fmt: on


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
    if barrier_id is None and arrive_count is None:
        sync_roles()
    else:
        T.sync_threads(barrier_id, arrive_count)


def tvm_storage_sync(storage_scope: str) -> None:
    if storage_scope not in ("shared", "shared.dyn"):
        raise CompileError(f"only a block has barriers, not {describe(storage_scope)}; use two T.Kernel blocks")
    sync_roles()


@T.macro
def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: object = None) -> None:
    """One thread's copy of neighbouring elements, or of zeros. It is complete when the call returns."""
    dst, src = (_run_from(pointer, num_elems) for pointer in (dst_access_ptr, src_access_ptr))
    held = T.alloc_local(num_elems, src.dtype)
    if predicate is None or predicate:
        T.copy(src, held)
    else:
        T.clear(held)
    T.copy(held, dst)


def _run_from(pointer: object, count: int) -> Any:
    if not isinstance(pointer, Pointer):
        raise CompileError(f"T.ptx_cp_async takes what T.access_ptr gives, not {describe(pointer)}")
    *outer, last = pointer.point
    return pointer.view[(*outer, slice(last, last + count))]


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


# ---------------------------------------------------------------------------------- TVM's reduction across threads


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
    else:
        raise CompileError(f'T.attr takes "reduce_scope" or "pragma_import_c", not {describe(attr_key)}')
    return scope


def tvm_thread_allreduce(
    count: Any, value: object, predicate: object, out: object, *axes: Any, dtype: str = ""
) -> None:
    """Reduce `value` over the threads that differ only along `axes`, and store the result in each one's `out`."""
    launch, reducer = current().on_device("T.tvm_thread_allreduce"), _reducers.get(current())
    if reducer is None:
        raise CompileError('T.tvm_thread_allreduce belongs in `with T.attr(T.comm_reducer(...), "reduce_scope", ...)`')
    if int(count) != 1 or not isinstance(out, Element):
        raise CompileError("T.tvm_thread_allreduce reduces one value into one element; call it once for each")
    total = T.cast(T.if_then_else(predicate, value, reducer.identity[0]), out.dtype)
    for index in axes:
        if (var := as_value(index).expr) not in launch.thread_ids:
            raise CompileError("T.tvm_thread_allreduce reduces along the results of T.get_thread_binding")
        axis = launch.thread_ids.index(var)  # type: ignore[arg-type]
        extent, stride = launch.threads[axis], math.prod(launch.threads[:axis])
        if WARP % (extent * stride):
            total = _through_memory(total, reducer.combiner, index, extent, stride, math.prod(launch.threads))
        else:
            for bit in range(extent.bit_length() - 1):
                total = T.bind(T.cast(reducer.combiner(total, T.shfl_xor(total, stride << bit)), out.dtype))
    out.view.store(out.point, total)


@T.macro
def _through_memory(value: Any, combine: Callable[..., Any], index: Any, extent: int, stride: int, threads: int) -> Any:
    posted = T.alloc_shared(threads, value.dtype)
    posted[_thread()] = value
    first = _thread() - index * stride
    total = T.alloc_var(value.dtype, posted[first])
    for other in range(1, extent):
        total = combine(total, posted[first + other * stride])
    return total
