"""Copies that stay in flight until the program waits for them. docs/copies.md is the manual."""

from __future__ import annotations

from collections.abc import Sequence

from pytile import ir
from pytile.errors import CompileError
from pytile.frontend import mbarriers
from pytile.frontend.arithmetic import as_condition
from pytile.frontend.blocks import nest
from pytile.frontend.builder import current
from pytile.frontend.values import as_index, describe, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, flag, vector_width
from pytile.language._extern import Pointer
from pytile.language._tiles import emit_copy
from pytile.target import VECTOR_BYTES

_MOST_PENDING = 7  # for a count that is known only at run time. To leave fewer groups in flight is always right


def async_copy(src: object, dst: object, coalesced_width: object = None, annotations: Annotations = None) -> None:
    """Start a `copy` from global to shared memory, and commit it as a group for `ptx_wait_group`."""
    start_copy(src, dst, vector_width(coalesced_width, annotations))
    ptx_commit_group()


def start_copy(src: object, dst: object, width: int | None, **fields: object) -> None:
    """An `async_copy` whose group stays open."""
    source, dest = regions.of_copy("T.async_copy", src, dst)
    if (source.buffer.scope, dest.buffer.scope) != ("global", "shared"):
        raise CompileError(
            f"T.async_copy goes from global to shared memory, not {source.buffer.scope} to {dest.buffer.scope}; "
            "use T.copy"
        )
    emit_copy("T.async_copy", source, dest, width, False, unawaited=True, **fields)


def ptx_cp_async(dst_access_ptr: object, src_access_ptr: object, num_elems: int, predicate: object = None) -> None:
    """This thread starts a copy of neighbouring elements from global to shared memory; of zeros, unless `predicate`."""
    builder = current("T.ptx_cp_async")
    builder.on_device("T.ptx_cp_async")
    count = static_int(num_elems, "num_elems", least=1)
    (tile, to), (tensor, start) = _place(dst_access_ptr, "shared"), _place(src_access_ptr, "global")
    if tile.dtype is not tensor.dtype:
        raise CompileError(f"T.ptx_cp_async cannot convert {tensor.dtype} to {tile.dtype}; use T.copy")
    wanted = ir.TRUE if predicate is None else as_condition(predicate, "the predicate").pure()
    lanes = min(count & -count, VECTOR_BYTES * 8 // tile.dtype.bits)
    piece, lane = ir.Var("piece"), ir.Var("v")
    step = lane if lanes == count else piece * lanes + lane
    value = ir.op("select", wanted, ir.Load(tensor, _onwards(tensor, start, step, count)), ir.const(0, tile.dtype))
    store = ir.Store(tile, _onwards(tile, to, step, count), value, loc=builder.loc)
    body: ir.Body = (ir.For(lane, ir.ZERO, ir.const(lanes), ir.ONE, (store,), "async", loc=builder.loc),)
    builder.append(*(body if lanes == count else nest([piece], [ir.const(count // lanes)], body, builder.loc)))
    builder.epoch += 1


def _place(pointer: object, scope: ir.Scope) -> tuple[ir.Buffer, tuple[ir.Expr, ...]]:
    if not isinstance(pointer, Pointer):
        raise CompileError(f"T.ptx_cp_async takes what T.access_ptr gives, not {describe(pointer)}")
    buffer = pointer.view.buffer
    if buffer.scope != scope or not buffer.shape:
        raise CompileError(
            f"T.ptx_cp_async goes from a global tensor to a shared tile, and `{buffer.name}` is not that"
        )
    for index in pointer.point:
        index.settle()
    return buffer, pointer.view.address(pointer.point)


def _onwards(buffer: ir.Buffer, start: Sequence[ir.Expr], step: ir.Expr, count: int) -> tuple[ir.Expr, ...]:
    """The element that lies `step` after another, of `count` in all. They go on in the next row if rows are short."""
    indices = [*start[:-1], start[-1] + step]
    strides = buffer.strides or ir.dense_strides(buffer.shape)
    if ir.static(strides[-1]) != 1:
        raise CompileError(f"T.ptx_cp_async copies neighbours, and those in a row of `{buffer.name}` may lie apart")
    for axis in reversed(range(1, len(indices))):
        extent, pitch = ir.static(buffer.shape[axis]), ir.static(strides[axis - 1])
        if not extent or pitch != extent * (ir.static(strides[axis]) or 0) or pitch % count == 0:
            break
        indices[axis - 1 : axis + 1] = indices[axis - 1] + indices[axis] // extent, indices[axis] % extent
    return tuple(indices)


def ptx_commit_group() -> None:
    """Make one group of the copies that this thread has started since its last. The group may be empty."""
    _call("T.ptx_commit_group", "cp_async_commit")


def ptx_wait_group(num: object) -> None:
    """Wait until at most the `num` newest of this thread's groups of copies are in flight."""
    _wait("T.ptx_wait_group", "cp_async_wait", num)


def cp_async_barrier_noinc(barrier: object) -> None:
    """Each thread that gets here arrives once at the mbarrier, when the copies that it has started have landed."""
    track_copies("T.cp_async_barrier_noinc", barrier, counts=True)


def track_copies(what: str, barrier: object, counts: bool) -> None:
    builder = current(what)
    builder.by_threads(what)
    builder.emit(ir.MBarrierArrive, *mbarriers.address(barrier, what), after_copies=True, counts=counts)


def tma_store_arrive() -> None:
    """Add an empty group to those that `tma_store_wait` counts. Each `tma_copy` to global memory is a group."""
    _call("T.tma_store_arrive", "tma_store_commit")


def tma_store_wait(count: object = 0, read: bool = True) -> None:
    """Wait until all but the `count` newest `tma_copy` stores have `read` their tiles, or else written the tensor."""
    _wait("T.tma_store_wait", "tma_store_wait", count, not flag(read, "read"))


def _call(what: str, primitive: str) -> None:
    builder = current(what)
    builder.by_threads(what)
    builder.emit(ir.Call, primitive)


def _wait(what: str, primitive: str, pending: object, *settings: bool) -> None:
    """The instructions take a constant, so a run-time count chooses among several."""
    builder, name = current(what), f"the number of groups that {what} leaves in flight"
    builder.by_threads(what)
    count = as_index(pending, name)

    def leaving(groups: int) -> ir.Stmt:
        return ir.Call(primitive, template=(*settings, groups), loc=builder.loc)

    if isinstance(count.expr, ir.Const):
        wait = leaving(static_int(count, name, least=0))
    else:
        wait, value = leaving(_MOST_PENDING), count.pure()
        for groups in reversed(range(_MOST_PENDING)):
            wait = ir.If(ir.less(value, groups + 1), (leaving(groups),), (wait,), loc=builder.loc)
    builder.append(wait)
    builder.epoch += 1
