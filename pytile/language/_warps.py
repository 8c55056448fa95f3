"""What the lanes of a warp do together: their barrier, shuffles and votes, and the reductions made of them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytile import ir
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.arithmetic import apply, as_condition, select
from pytile.frontend.builder import current
from pytile.frontend.values import Value, as_index, as_value, cast, fresh, named, static_int
from pytile.frontend.vectors import Vector, by_words
from pytile.language._launch import thread_number
from pytile.target import WARP

ALL_LANES = 0xFFFFFFFF


def _warp_call(what: str, name: str, dtype: DType | None, mask: object, *operands: Value) -> Any:
    builder = current(what)
    builder.by_threads(what)
    lanes = cast(as_index(ALL_LANES if mask is None else mask, "mask"), dtypes.uint32)
    result = None if dtype is None else fresh(name, dtype)
    builder.emit(ir.Call, name, tuple(each.use() for each in (lanes, *operands)), result)
    return None if result is None else Value(result, builder.block)


def sync_warp(mask: object = ALL_LANES) -> None:
    """Wait for the lanes of `mask`, and see what they have written. Each of them must get here."""
    _warp_call("T.sync_warp", "sync_warp", None, mask)


def _shuffle(what: str, name: str, value: object, lane: object, width: object, mask: object) -> Any:
    if isinstance(value, Vector):
        return by_words(value, lambda word: _shuffle(what, name, word, lane, width, mask))
    lanes = static_int(width, "width", least=1)
    if lanes > WARP or lanes & (lanes - 1):
        raise CompileError(f"the width of {what} must be a power of two up to {WARP}, not {lanes}")
    sent = as_value(value, f"the value of {what}")
    other = cast(as_index(lane, f"the lane of {what}"), dtypes.int32)
    return _warp_call(what, name, sent.dtype, mask, sent, other, as_value(lanes))


def shfl_sync(value: object, lane: object, width: int = 32, mask: object = ALL_LANES) -> Any:
    """The `value` of lane `lane`, in this thread's group of `width` lanes. Every lane in `mask` must get here."""
    return _shuffle("T.shfl_sync", "shuffle", value, lane, width, mask)


def shfl_xor(value: object, delta: object, width: int = 32, mask: object = ALL_LANES) -> Any:
    """The `value` of the lane whose number is this one's xor `delta`."""
    return _shuffle("T.shfl_xor", "shuffle_xor", value, delta, width, mask)


def shfl_up(value: object, delta: object, width: int = 32, mask: object = ALL_LANES) -> Any:
    """The `value` of the lane `delta` below, or this lane's own if its group has none."""
    return _shuffle("T.shfl_up", "shuffle_up", value, delta, width, mask)


def shfl_down(value: object, delta: object, width: int = 32, mask: object = ALL_LANES) -> Any:
    """The `value` of the lane `delta` above, or this lane's own if its group has none."""
    return _shuffle("T.shfl_down", "shuffle_down", value, delta, width, mask)


def ballot(predicate: object, mask: object = ALL_LANES) -> Any:
    """A uint32 with bit k set if `predicate` holds in lane k of the warp."""
    return _warp_call("T.ballot", "ballot", dtypes.uint32, mask, as_condition(predicate, "the predicate"))


def ballot_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """As `ballot`, as a uint64."""
    return cast(ballot(predicate, mask), dtypes.uint64)


def any_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """An int32: 1 if `predicate` holds in any lane of `mask`, else 0."""
    return cast(ballot(predicate, mask) != 0, dtypes.int32)


def all_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """An int32: 1 if `predicate` holds in every lane of `mask`, else 0."""
    return cast(ballot(~as_condition(predicate, "the predicate"), mask) == 0, dtypes.int32)


def activemask() -> Any:
    """A uint64 with a bit for each lane of the warp that has come here by the same branches, in the same trip."""
    return cast(tvm_warp_activemask(), dtypes.uint64)


def tvm_warp_activemask() -> Any:
    """As `activemask`, as a uint32."""
    return _warp_call("T.activemask", "active_lanes", dtypes.uint32, ALL_LANES, as_value(True))


def match_any_sync(value: object, mask: object = ALL_LANES) -> Any:
    """A uint32 with a bit for each lane of `mask` whose `value` has the same bits as this lane's."""
    return _warp_call("T.match_any_sync", "match_any", dtypes.uint32, mask, as_value(value, "the value to match"))


def match_all_sync(value: object, mask: object = ALL_LANES) -> Any:
    """A uint32: the lanes of `mask` if all have the same `value`, else 0."""
    lanes = ballot(True, mask)
    return select(match_any_sync(value, mask) == lanes, lanes, 0)


def _tvm_shuffle(shuffle: Callable[..., Any], mask: object, value: object, lane: object, width: int, size: int) -> Any:
    if not static_int(width, "width") <= static_int(size, "warp_size") <= WARP:  # the width alone decides the result
        raise CompileError(f"warp_size is from the width, {width}, to the {WARP} lanes of a warp; not {size}")
    return shuffle(value, lane, width, mask)


def tvm_warp_shuffle(mask: object, value: object, lane: object, width: int = WARP, warp_size: int = WARP) -> Any:
    """`shfl_sync`, with the mask first."""
    return _tvm_shuffle(shfl_sync, mask, value, lane, width, warp_size)


def tvm_warp_shuffle_up(mask: object, value: object, lane: object, width: int = WARP, warp_size: int = WARP) -> Any:
    """`shfl_up`, with the mask first."""
    return _tvm_shuffle(shfl_up, mask, value, lane, width, warp_size)


def tvm_warp_shuffle_down(mask: object, value: object, lane: object, width: int = WARP, warp_size: int = WARP) -> Any:
    """`shfl_down`, with the mask first."""
    return _tvm_shuffle(shfl_down, mask, value, lane, width, warp_size)


def tvm_warp_shuffle_xor(mask: object, value: object, lane: object, width: int = WARP, warp_size: int = WARP) -> Any:
    """`shfl_xor`, with the mask first."""
    return _tvm_shuffle(shfl_xor, mask, value, lane, width, warp_size)


def _warp_reduction(name: str, op: str, value: object) -> Any:
    if isinstance(value, Vector):
        return Vector.of([_warp_reduction(name, op, lane) for lane in value])
    (thread, threads), given = thread_number(f"T.{name}"), as_value(value, f"the value of T.{name}")
    total = cast(given, dtypes.accumulator(given.dtype))
    for distance in (16, 8, 4, 2, 1):
        combined = apply(op, total, shfl_xor(total, distance) if threads % WARP == 0 else shfl_down(total, distance))
        if threads % WARP:  # the last warp lacks lanes, so the others reduce towards lane 0
            combined = select((thread % WARP + distance < WARP) & (thread + distance < threads), combined, total)
        total = named(combined, "total")
    total = shfl_sync(total, 0) if threads % WARP else total
    return cast(total, given.dtype) if given.dtype.is_float else total


def warp_reduce_sum(value: object) -> Any:
    """The sum of `value` over the warp, in each of its lanes. All of them must get here."""
    return _warp_reduction("warp_reduce_sum", "add", value)


def warp_reduce_max(value: object) -> Any:
    """The maximum of `value` over the warp, in each of its lanes. All of them must get here."""
    return _warp_reduction("warp_reduce_max", "max", value)


def warp_reduce_min(value: object) -> Any:
    """The minimum of `value` over the warp, in each of its lanes. All of them must get here."""
    return _warp_reduction("warp_reduce_min", "min", value)


def warp_reduce_bitand(value: object) -> Any:
    """The bitwise and of `value` over the warp, in each of its lanes. All of them must get here."""
    return _warp_reduction("warp_reduce_bitand", "bitand", value)


def warp_reduce_bitor(value: object) -> Any:
    """The bitwise or of `value` over the warp, in each of its lanes. All of them must get here."""
    return _warp_reduction("warp_reduce_bitor", "bitor", value)
