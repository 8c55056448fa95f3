"""Hopper by hand: warp specialisation, mbarriers, TMA and wgmma. docs/hopper.md is the manual."""

from __future__ import annotations

import math
from typing import Any

from pytile import ir, target
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend import mbarriers
from pytile.frontend.blocks import Kind, nest
from pytile.frontend.builder import Builder, block_wide, current
from pytile.frontend.launches import Launch
from pytile.frontend.thread_branches import MISPLACED_REGISTERS
from pytile.frontend.values import as_index, as_tuple, cast, spread, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, eviction, flag, hints
from pytile.language._launch import thread_number
from pytile.language._tiles import GemmWarpPolicy, emit_copy, emit_gemm
from pytile.support.tracebacks import entry_point

_MOST_COUNTED = 2**20 - 1  # arrivals or bytes, in a phase
_REGISTER_COUNTS = range(24, 257, 8)


class ws:
    """`with T.ws(*warpgroups)`: a warp role, which only these neighbouring groups of 128 threads run."""

    @entry_point
    def __init__(self, *warpgroups: object) -> None:
        groups = sorted(static_int(group, "a warpgroup of T.ws", least=0) for group in spread(warpgroups))
        if not groups or groups != list(range(groups[0], groups[0] + len(groups))):
            raise CompileError(f"T.ws takes one or more neighbouring warpgroups, each once; not {tuple(groups)}")
        self._threads = range(groups[0] * target.WARPGROUP, (groups[-1] + 1) * target.WARPGROUP)

    @entry_point
    def __enter__(self) -> None:
        builder, threads = current("T.ws"), self._threads
        launch = builder.block_wide("T.ws")
        size = math.prod(launch.threads)
        if threads.stop - target.WARPGROUP >= size:
            raise CompileError(
                f"this warp role is threads {threads.start} to {threads[-1]}, but the block has only {size} threads"
            )
        self._own, self._loc = range(threads.start, min(threads.stop, size)), builder.loc
        launch.roles.setdefault(self._own, builder.loc)
        builder.open("role", runtime=False)
        builder.epoch += 1

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        builder = current()
        block, threads, loc = builder.block, self._own, self._loc
        builder.close()
        builder.epoch += 1
        builder.append(lambda: (ir.WarpRole(threads.start, len(threads), block.freeze(), loc=loc),))


def _is_directly_in(builder: Builder, kind: Kind) -> bool:
    """Whether what is emitted now goes into the own body of the nearest block of that kind."""
    block = next(block for block in builder.block.outwards() if block.kind != "call" or block.has_exits)
    return block.kind == kind and not block.has_exits


def set_max_nreg(reg_count: int, is_inc: int) -> None:
    """Lower (`is_inc=0`) or raise (`is_inc=1`) the registers of each thread of this warp role. A hint."""
    builder = current("T.set_max_nreg")
    builder.on_device("T.set_max_nreg")
    if not (_is_directly_in(builder, "role") or _is_directly_in(builder, "branch")):  # which may become a role
        raise CompileError(MISPLACED_REGISTERS)
    count = static_int(reg_count, "reg_count")
    if count not in _REGISTER_COUNTS:
        raise CompileError(f"reg_count must be a multiple of 8 from 24 to 256, not {count}")
    builder.emit(ir.SetMaxNReg, count, flag(is_inc, "is_inc"))


# ---------------------------------------------------------------------------------- mbarriers


def alloc_barrier(arrive_count: object) -> Any:
    """An mbarrier whose phases each end after `arrive_count` arrivals; given a list, one for each count."""
    builder = current("T.alloc_barrier")
    launch = builder.on_device("T.alloc_barrier")
    counts = tuple(static_int(count, "arrive_count", least=1) for count in as_tuple(arrive_count))
    if not counts or max(counts) > _MOST_COUNTED:
        raise CompileError(f"T.alloc_barrier takes one or more counts from 1 to {_MOST_COUNTED}")
    builder.unnamed.add(buffer := mbarriers.allocate("barrier", counts))
    return mbarriers.MBarriers(buffer, launch.block)


def barrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    """Each thread that gets here arrives once: in its own block, or in block `cta_id` of the cluster."""
    builder = current("T.barrier_arrive")
    launch = builder.by_threads("T.barrier_arrive")
    rank = None if cta_id is None else peer_rank(cta_id, "cta_id", launch)
    place = mbarriers.address(mbarrier, "T.barrier_arrive")
    builder.emit(ir.MBarrierArrive, *place, rank if launch.cluster > 1 else None)


def peer_rank(thing: object, what: str, launch: Launch) -> ir.Expr:
    rank = as_index(thing, what)
    known = ir.static(rank.expr)
    if known is None and launch.cluster == 1:
        raise CompileError(f"a run-time {what} needs a cluster; pass cluster_dims to T.Kernel")
    if known is not None and not 0 <= known < launch.cluster:
        raise CompileError(f"{what} must be at least 0 and below the cluster's size, {launch.cluster}, not {known}")
    return cast(rank, dtypes.int32).pure()


def mbarrier_expect_tx(mbarrier: object, tx: object) -> None:
    """Each thread that gets here makes the present phase wait for `tx` more bytes. It is no arrival."""
    _expect("T.mbarrier_expect_tx", mbarrier, tx, counts=False)


def mbarrier_arrive_expect_tx(mbarrier: object, tx: object) -> None:
    """`mbarrier_expect_tx` and `barrier_arrive`, in one step."""
    _expect("T.mbarrier_arrive_expect_tx", mbarrier, tx, counts=True)


def _expect(what: str, mbarrier: object, tx: object, counts: bool) -> None:
    builder = current(what)
    builder.by_threads(what)
    size = as_index(tx, "tx")
    if not 0 <= (known := ir.static(size.expr) or 0) <= _MOST_COUNTED:
        raise CompileError(f"a phase counts 0 to {_MOST_COUNTED} bytes, not {known}")
    place = mbarriers.address(mbarrier, what)
    builder.emit(ir.MBarrierArrive, *place, bytes=cast(size, dtypes.int32).pure(), counts=counts)


def barrier_wait(mbarrier: object, parity: object) -> None:
    """Wait for the end of the phase that has this parity. On a new mbarrier, 0 waits and 1 passes at once."""
    builder = current("T.barrier_wait")
    builder.by_threads("T.barrier_wait")
    bit = cast(as_index(parity, "parity"), dtypes.int32).pure()
    builder.emit(ir.MBarrierWait, *mbarriers.address(mbarrier, "T.barrier_wait"), bit)


# ---------------------------------------------------------------------------------- asynchronous work


def tma_copy(
    src: object,
    dst: object,
    *,
    barrier: object = None,
    expect: bool = True,
    arrive: bool = False,
    multicast: bool = False,
    cluster_mask: int | None = None,
    leader_scope_threads: int | None = None,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> None:
    """Start a copy between a global tensor and a shared tile of the same dtype, with TMA.

    A load keeps the present phase of `barrier` from ending until it has landed: the first thread tells it to `expect`
    the bytes, and may `arrive` too. With `multicast`, all blocks of the cluster make the same call, and share the
    fetching. The blocks of a `cluster_mask` all get the first one's tile. With `leader_scope_threads`, each group of
    that many threads makes a copy of its own. The compiler waits for a store, unless the program has `tma_store_wait`.
    """
    builder = current("T.tma_copy")
    launch = builder.block_wide("T.tma_copy")
    policy = eviction(eviction_policy)
    hints(annotations)
    source, dest = regions.of_copy("T.tma_copy", src, dst)
    a, b = source.buffer, dest.buffer
    shares, expects, arrives = flag(multicast, "multicast"), flag(expect, "expect"), flag(arrive, "arrive")
    leaders = 0 if leader_scope_threads is None else static_int(leader_scope_threads, "leader_scope_threads", least=1)
    if {a.scope, b.scope} != {"global", "shared"}:
        raise CompileError(f"T.tma_copy goes between global and shared memory, not {a.scope} to {b.scope}; use T.copy")
    require_tile_of_one_dtype("T.tma_copy", source, dest)
    if a.scope == "shared":
        if barrier is not None or shares or arrives or cluster_mask is not None:
            raise CompileError(
                "a T.tma_copy to global memory takes neither `barrier` nor `multicast`, nor their options"
            )
        return _store(source, dest, leaders, policy)
    if shares and cluster_mask is not None:
        raise CompileError("T.tma_copy takes `multicast` or `cluster_mask`, not both")
    place = mbarriers.address(barrier, "the `barrier` of a T.tma_copy to shared memory")
    if regions.is_empty(dest):
        if arrives:
            raise CompileError("this T.tma_copy moves nothing, and so cannot `arrive`; use T.barrier_arrive")
        return None
    mask = 0 if cluster_mask is None else ranks_in(cluster_mask, launch)
    options = {"mask": mask, "leaders": leaders, "expects": expects, "arrives": arrives, "eviction": policy}
    return builder.emit(ir.TmaLoad, source, dest, *place, shares and launch.cluster > 1, **options)


def _store(source: ir.Region, dest: ir.Region, leaders: int, policy: ir.Eviction | None) -> None:
    """Where groups of threads store tiles of their own, each one's first thread does so by itself."""
    builder = current()
    thread, _ = thread_number("T.tma_copy")
    starts = (start for index in source.origin + dest.origin for start in builder.expansions(index))
    if leaders and any(start.variables & thread.expr.variables for start in starts):
        point = regions.counters(dest.shape)
        body = nest(
            point, dest.shape, (regions.store(dest, point, regions.load(source, point)),), builder.loc, "vector"
        )
        builder.emit(ir.If, (thread % leaders == 0).pure(), body)
    else:
        emit_copy("T.tma_copy", source, dest, tma=True, unawaited=True, eviction=policy)
    builder.emit(ir.Call, "tma_store_commit")


def require_tile_of_one_dtype(what: str, source: ir.Region, dest: ir.Region) -> None:
    if source.buffer.dtype is not dest.buffer.dtype:
        raise CompileError(f"{what} cannot convert {source.buffer.dtype} to {dest.buffer.dtype}; use T.copy")
    if not source.spans:
        raise CompileError(f"{what} moves a tile, not one element; give it a buffer or a slice")


def ranks_in(cluster_mask: object, launch: Launch) -> int:
    """The mask, checked; 0 if it has only one block, which then shares with nobody."""
    mask = static_int(cluster_mask, "cluster_mask", least=1)
    if mask >> launch.cluster:
        raise CompileError(f"cluster_mask={mask:#b} names blocks outside the cluster, which has {launch.cluster}")
    return mask if mask.bit_count() > 1 else 0


def wgmma_gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    annotations: Annotations = None,
) -> None:
    """Start a `gemm`. Until `wait_wgmma` covers it, leave A, B and C alone, but for further GEMMs into C."""
    hints(annotations)
    emit_gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, asynchronous=True)


def wait_wgmma(id: int) -> None:
    """Wait until at most the `id` newest calls of `wgmma_gemm` are unfinished."""
    block_wide("T.wait_wgmma").emit(
        ir.WgmmaWait, static_int(id, "the number of GEMMs that T.wait_wgmma leaves in flight", least=0)
    )


def fence_proxy_async() -> None:
    """Order this thread's accesses to shared memory before later ones by TMA or wgmma.

    The compiler places the fences that tile operations need. This is for TMA or wgmma in the program's own C.
    """
    builder = current("T.fence_proxy_async")
    builder.on_device("T.fence_proxy_async")
    builder.emit(ir.Call, "fence_proxy_async")
