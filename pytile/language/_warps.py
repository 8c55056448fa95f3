"""Votes and reductions across a warp or a block, built from the shuffles and the ballot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytile import dtypes, ir
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import Value, apply, as_index, as_value, cast, named, select, static_int, truth
from pytile.language._allocate import alloc_shared
from pytile.language._scalars import reinterpret
from pytile.language._threads import ALL_LANES, ballot, shfl_down, shfl_sync, shfl_up, shfl_xor
from pytile.target import WARP


def _holds(predicate: object) -> Value:
    return as_value(truth(as_value(predicate, "the predicate")))


def _thread(what: str) -> tuple[Any, int]:
    """This thread's number in its block, and the number of threads."""
    launch = current(what).on_device(what)
    (x, y, z), (width, height, depth) = launch.thread_ids, launch.threads
    return Value((z * height + y) * width + x, launch.block), width * height * depth


def ballot_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """As `ballot`, as a uint64."""
    return cast(ballot(predicate, mask), dtypes.uint64)


def any_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """An int32: 1 if `predicate` holds in any lane of `mask`, else 0."""
    return cast(ballot(predicate, mask) != 0, dtypes.int32)


def all_sync(predicate: object, mask: object = ALL_LANES) -> Any:
    """An int32: 1 if `predicate` holds in every lane of `mask`, else 0."""
    return cast(ballot(~_holds(predicate), mask) == 0, dtypes.int32)


def activemask() -> Any:
    """A uint64 with a bit for each lane that this warp has. All of them must get here."""
    return ballot_sync(True)


def tvm_warp_activemask() -> Any:
    """As `activemask`, as a uint32."""
    return ballot(True)


def match_any_sync(value: object, mask: object = ALL_LANES) -> Any:
    """A uint32 with a bit for each lane of `mask` whose `value` has the same bits as this lane's."""
    given = as_value(value, "the value to match")
    bits = cast(given, dtypes.uint8) if given.dtype is dtypes.bool_ else reinterpret(given, f"uint{given.dtype.bits}")
    bits, lanes = named(bits, "bits"), named(as_index(mask, "mask"), "mask")
    alike = ballot(True, lanes)
    for bit in range(bits.dtype.bits):
        is_set = (bits >> bit & 1) != 0
        votes = ballot(is_set, lanes)
        alike = named(alike & select(is_set, votes, ~votes), "alike")
    return alike


def match_all_sync(value: object, mask: object = ALL_LANES) -> Any:
    """A uint32: the lanes of `mask` if all have the same `value`, else 0."""
    lanes = ballot(True, mask)
    return select(match_any_sync(value, mask) == lanes, lanes, 0)


def _tvm_shuffle(shuffle: Callable[..., Any], mask: object, value: object, lane: object, width: int, size: int) -> Any:
    if static_int(size, "warp_size") != WARP:
        raise CompileError(f"a warp has {WARP} lanes, not {size}")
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
    (thread, threads), given = _thread(f"T.{name}"), as_value(value, f"the value of T.{name}")
    total = cast(given, dtypes.accumulator(given.dtype))
    for distance in (16, 8, 4, 2, 1):
        folded = apply(op, total, shfl_xor(total, distance) if threads % WARP == 0 else shfl_down(total, distance))
        if threads % WARP:  # the last warp lacks lanes, so the others fold towards lane 0
            folded = select((thread % WARP + distance < WARP) & (thread + distance < threads), folded, total)
        total = named(folded, "total")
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


def _count(what: str, predicate: Value) -> Any:
    """Each warp posts its count, and after a barrier each thread adds them up."""
    builder = current(what)
    builder.block_wide(what)
    thread, threads = _thread(what)
    if any(block.kind == "role" for block in builder.block.outwards()):
        raise CompileError(f"{what} is a vote of the whole block; move it out of the T.ws")
    counts = alloc_shared(-(-threads // WARP), dtypes.int32)
    builder.name_once(counts.buffer, "votes")
    object.__setattr__(counts.buffer, "scratch", True)  # buffers hash by identity, so this is safe
    votes = cast(apply("popcount", ballot(predicate)), dtypes.int32).use()
    post = ir.Store(counts.buffer, ((thread // WARP).use(),), votes, loc=builder.loc)
    builder.emit(ir.If, (thread % WARP == 0).use(), (post,))
    builder.emit(ir.Barrier)
    return named(as_value(sum(counts)), "count")


def syncthreads_count(predicate: object) -> Any:
    """A barrier that gives the number of threads in which `predicate` holds."""
    return _count("T.syncthreads_count", _holds(predicate))


def syncthreads_and(predicate: object) -> Any:
    """A barrier that gives 1 if `predicate` holds in every thread, else 0."""
    return cast(_count("T.syncthreads_and", ~_holds(predicate)) == 0, dtypes.int32)


def syncthreads_or(predicate: object) -> Any:
    """A barrier that gives 1 if `predicate` holds in any thread, else 0."""
    return cast(_count("T.syncthreads_or", _holds(predicate)) != 0, dtypes.int32)
