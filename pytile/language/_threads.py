"""How threads work together: atomics, warp shuffles and the block's barrier."""

from __future__ import annotations

from typing import Any, Literal, get_args

from pytile import dtypes, ir, target
from pytile.dtypes import DType
from pytile.errors import CompileError
from pytile.frontend.buffers import Element, View
from pytile.frontend.builder import current
from pytile.frontend.phases import GridBarrier
from pytile.frontend.values import Value, as_index, as_value, cast, fresh, static_int, truth
from pytile.language import _regions as regions
from pytile.language._allocate import alloc_local
from pytile.language._arguments import choice, flag

Kind = Literal["add", "max", "min", "bitor", "load", "store"]
_ORDERS: dict[str, ir.MemoryOrder] = {order: order for order in get_args(ir.MemoryOrder)} | {"consume": "acquire"}
_MEANINGLESS = {"load": ("release", "acq_rel"), "store": ("acquire", "consume", "acq_rel")}
ALL_LANES = 0xFFFFFFFF


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Wait for every thread of the block. The compiler places the barriers that buffers need without this.

    With `arrive_count`, wait for that many: all those of a role, or of a branch on the thread's index.
    The compiler numbers the barriers, so `barrier_id` has no effect.
    """
    builder = current("T.sync_threads")
    builder.block_wide("T.sync_threads")
    count = None if arrive_count is None else static_int(arrive_count, "arrive_count", least=1)
    builder.emit(ir.Barrier, None if count is None else (0, count))


def _checked(what: str, buffer: ir.Buffer) -> ir.Buffer:
    if not buffer.in_memory:
        raise CompileError(f"{what} works on global or shared memory, and `{buffer.name}` is a {buffer.scope} buffer")
    if buffer.dtype.bits < 16:
        raise CompileError(f"{what} needs a dtype of 16 bits or more, and `{buffer.name}` holds {buffer.dtype}")
    return buffer


def sync_grid() -> None:
    """Wait for every block, by ending the launch and beginning another. Only global memory carries over."""
    builder = current("T.sync_grid")
    builder.block_wide("T.sync_grid")
    builder.emit(GridBarrier)


def _atomic(kind: Kind, dst: object, value: object, memory_order: object, wants_result: bool) -> Any:
    what = f"T.atomic_{kind.removeprefix('bit')}"
    place = regions.tile_operand(dst, f"the target of {what}")
    buffer = _checked(what, (place.view if isinstance(place, Element) else place).buffer)
    if kind == "bitor" and not (buffer.dtype.is_integer and buffer.dtype.bits >= 32):
        raise CompileError(f"{what} needs integers of 32 bits or more, and `{buffer.name}` holds {buffer.dtype}")
    orders = {name: order for name, order in _ORDERS.items() if name not in _MEANINGLESS.get(kind, ())}
    order = "relaxed" if memory_order is None else choice(memory_order, f"the memory_order of {what}", orders)
    if isinstance(place, View) or isinstance(value, View):
        if wants_result:
            raise CompileError(f"{what} gives the old value of one element only, not of a region")
        _atomic_region(kind, place, value, order)
        return None
    builder = current()
    operand = None if kind == "load" else cast(value, buffer.dtype, f"the value of {what}").use()
    result = fresh("old", buffer.dtype) if wants_result else None
    builder.emit(ir.Atomic, kind, buffer, place.view.address(place.point), operand, order, result)
    return None if result is None else Value(result, builder.block)


def _atomic_region(kind: Kind, place: regions.Operand, value: object, order: ir.MemoryOrder) -> None:
    builder, src = current(), None
    if isinstance(value, View):
        src, dst = regions.paired(*regions.boxes(regions.tile(value, "the value"), place))
    else:
        dst = regions.tile(place, "the target").region
        scalar = cast(value, dst.buffer.dtype, f"the value of T.atomic_{kind}").pure()

    def update(point: regions.Point) -> ir.Body:
        operand = scalar if src is None else ir.cast(regions.load(src, point), dst.buffer.dtype)
        return (ir.Atomic(kind, dst.buffer, dst.at(point), operand, order, loc=builder.loc),)

    if src is not None and regions.is_local(src):
        regions.per_thread(dst.shape, update)
        return
    builder.block_wide(f"T.atomic_{kind} on a region")
    extents = dst.shape or (ir.ONE,)
    point = regions.counters(extents)
    builder.emit(ir.Parallel, point, extents, update(point[: len(dst.shape)]))


def atomic_add(
    dst: object, value: object, memory_order: str | None = None, return_prev: bool = False, use_tma: bool = False
) -> Any:
    """Add to an element or a region of global or shared memory, indivisibly for each element.

    With `return_prev` it gives an element's old value. `use_tma` is a hint.
    """
    flag(use_tma, "use_tma")
    return _atomic("add", dst, value, memory_order, flag(return_prev, "return_prev"))


def _atomic_vector(count: int, dst: object, value: object, return_prev: object) -> Any:
    what, builder = f"T.atomic_addx{count}", current()
    wants_result, extent = flag(return_prev, "return_prev"), ir.const(count)

    def run(thing: object, role: str) -> ir.Region:
        operand = regions.tile_operand(thing, f"the {role} of {what}")
        view = regions.spanning(operand, [extent]) if isinstance(operand, Element) else regions.without_units(operand)
        if view.region.shape != (extent,):
            raise CompileError(f"{what} takes {count} elements, or the first of them; not {regions.described(view)}")
        return view.region

    target, source = run(dst, "target"), run(value, "value")
    dtype = _checked(what, target.buffer).dtype
    previous = alloc_local(count, dtype) if wants_result else None

    def update(point: regions.Point) -> ir.Body:
        old = ir.Var("old", dtype) if wants_result else None
        operand = ir.cast(regions.load(source, point), dtype)
        add = ir.Atomic("add", target.buffer, target.at(point), operand, result=old, loc=builder.loc)
        return (add,) if previous is None or old is None else (add, regions.store(previous.region, point, old))

    regions.per_thread([extent], update, "vector")
    return previous


def atomic_addx2(dst: object, value: object, return_prev: bool = False) -> Any:
    """From this thread, add two neighbouring elements of `value` to two of `dst`, in one instruction if there is one.

    Each operand is a slice, or its first element. With `return_prev` it gives the old values, as a local buffer.
    """
    return _atomic_vector(2, dst, value, return_prev)


def atomic_addx4(dst: object, value: object, return_prev: bool = False) -> Any:
    """As `atomic_addx2`, with four elements."""
    return _atomic_vector(4, dst, value, return_prev)


def atomic_max(dst: object, value: object, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, keeping the greater value."""
    return _atomic("max", dst, value, memory_order, flag(return_prev, "return_prev"))


def atomic_min(dst: object, value: object, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, keeping the lesser value."""
    return _atomic("min", dst, value, memory_order, flag(return_prev, "return_prev"))


def atomic_or(dst: object, value: object, memory_order: str | None = None, return_prev: bool = False) -> Any:
    """As `atomic_add`, setting the bits of `value` in an integer of 32 bits or more."""
    return _atomic("bitor", dst, value, memory_order, flag(return_prev, "return_prev"))


def atomic_load(src: object, memory_order: str = "seq_cst") -> Any:
    """Read an element that other threads or blocks may be writing."""
    return _atomic("load", src, None, memory_order, True)


def atomic_store(dst: object, value: object, memory_order: str = "seq_cst") -> None:
    """Write an element that other threads or blocks may be reading."""
    _atomic("store", dst, value, memory_order, False)


def _warp_call(what: str, name: str, dtype: DType, mask: object, *operands: Value) -> Value:
    builder = current(what)
    builder.on_device(what)
    if builder.block.in_parallel:
        raise CompileError(f"{what} works on threads, and T.Parallel does not say which thread runs what; move it out")
    lanes = cast(as_index(mask, "mask"), dtypes.uint32)
    result = fresh(name, dtype)
    builder.emit(ir.Call, name, tuple(each.use() for each in (lanes, *operands)), result)
    return Value(result, builder.block)


def _shuffle(what: str, name: str, value: object, lane: object, width: object, mask: object) -> Value:
    lanes = static_int(width, "width", least=1)
    if lanes > target.WARP or lanes & (lanes - 1):
        raise CompileError(f"the width of {what} must be a power of two up to {target.WARP}, not {lanes}")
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
    return _warp_call("T.ballot", "ballot", dtypes.uint32, mask, as_value(truth(as_value(predicate, "the predicate"))))
