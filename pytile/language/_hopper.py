"""Hopper by hand: warp specialisation, mbarriers, TMA and wgmma. docs/hopper.md is the manual."""

from __future__ import annotations

from typing import Any

from pytile import ir, target
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend import mbarriers
from pytile.frontend.blocks import Kind
from pytile.frontend.builder import Builder, block_wide, current
from pytile.frontend.thread_branches import MISPLACED_REGISTERS
from pytile.frontend.values import as_index, as_tuple, cast, spread, static_int
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, check_eviction_policy, flag, hints
from pytile.language._tiles import GemmWarpPolicy, emit_copy, emit_gemm
from pytile.support.tracebacks import entry_point

_MOST_ARRIVALS = 2**20 - 1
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
        if builder.block.in_role:
            raise CompileError("a T.ws cannot be inside another; put them one after the other")
        if launch.threads[1:] != (1, 1):
            raise CompileError("T.ws needs a one-dimensional block; give T.Kernel one number of threads")
        if threads.stop > launch.threads[0]:
            raise CompileError(
                f"this warp role is {_span(threads)}, but the block has only {launch.threads[0]} threads"
            )
        for other, loc in launch.roles.items():
            if other != threads and other.start < threads.stop and threads.start < other.stop:
                raise CompileError(
                    f"this warp role is {_span(threads)}, and the one on line {loc.line} is {_span(other)}; "
                    "warp roles that share a warpgroup must have the same warpgroups"
                )
        launch.roles.setdefault(threads, builder.loc)
        self._loc = builder.loc
        builder.open("role", runtime=False)
        builder.epoch += 1

    def __exit__(self, error: object, *_: object) -> None:
        if error is not None:
            return
        builder = current()
        block, threads, loc = builder.block, self._threads, self._loc
        builder.close()
        builder.epoch += 1
        builder.append(lambda: (ir.WarpRole(threads.start, len(threads), block.freeze(), loc=loc),))


def _span(threads: range) -> str:
    return f"threads {threads.start} to {threads[-1]}"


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
    if launch.roles or not _is_directly_in(builder, "kernel"):
        raise CompileError(
            "T.alloc_barrier belongs directly in T.Kernel: outside loops and conditions, "
            "and before any T.ws or early return"
        )
    counts = tuple(static_int(count, "arrive_count", least=1) for count in as_tuple(arrive_count))
    if not counts or max(counts) > _MOST_ARRIVALS:
        raise CompileError(f"T.alloc_barrier takes one or more counts from 1 to {_MOST_ARRIVALS}")
    buffer = ir.on_chip("barrier", dtypes.uint64, (len(counts),), "shared")
    builder.unnamed.add(buffer)
    builder.emit(ir.MBarrierInit, buffer, counts)
    return mbarriers.MBarriers(buffer, launch.block)


def barrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    """Each thread that gets here arrives once: in its own block, or in block `cta_id` of the cluster."""
    builder = current("T.barrier_arrive")
    launch = builder.by_threads("T.barrier_arrive")
    rank = None if cta_id is None else as_index(cta_id, "cta_id")
    if rank is not None:
        known = ir.static(rank.expr)
        if known is None and launch.cluster == 1:
            raise CompileError("a run-time cta_id needs a cluster; pass cluster_dims to T.Kernel")
        if known is not None and not 0 <= known < launch.cluster:
            raise CompileError(f"cta_id must be at least 0 and below cluster_dims={launch.cluster}, not {known}")
    peer = None if rank is None or launch.cluster == 1 else cast(rank, dtypes.int32).pure()
    builder.emit(ir.MBarrierArrive, *mbarriers.address(mbarrier, "T.barrier_arrive"), peer)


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
    multicast: bool = False,
    eviction_policy: str | None = None,
    annotations: Annotations = None,
) -> None:
    """Start a copy between a global tensor and a shared tile of the same dtype, with TMA.

    A load keeps the present phase of `barrier` from ending until it has landed; it is not an arrival.
    With `multicast`, all blocks of the cluster make the same call, and share the fetching.
    A store takes neither: the compiler waits for it where that is needed.
    """
    builder = current("T.tma_copy")
    launch = builder.block_wide("T.tma_copy")
    check_eviction_policy(eviction_policy)
    hints(annotations)
    source, dest = regions.of_copy("T.tma_copy", src, dst)
    a, b, shares = source.buffer, dest.buffer, flag(multicast, "multicast")
    if {a.scope, b.scope} != {"global", "shared"}:
        raise CompileError(f"T.tma_copy goes between global and shared memory, not {a.scope} to {b.scope}; use T.copy")
    if a.dtype is not b.dtype:
        raise CompileError(f"T.tma_copy cannot convert {a.dtype} to {b.dtype}; use T.copy")
    if not source.spans:
        raise CompileError("T.tma_copy moves a tile, not one element; give it a buffer or a slice")
    if a.scope == "shared":
        if barrier is not None or shares:
            raise CompileError("a T.tma_copy to global memory takes neither `barrier` nor `multicast`")
        emit_copy("T.tma_copy", source, dest, tma=True)
    else:
        place = mbarriers.address(barrier, "the `barrier` of a T.tma_copy to shared memory")
        if not regions.is_empty(dest):
            builder.emit(ir.TmaLoad, source, dest, *place, shares and launch.cluster > 1)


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
