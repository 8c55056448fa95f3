"""What the blocks of a cluster do together: their barrier, and copies that reach into each other's shared memory."""

from __future__ import annotations

from dataclasses import replace

from pytile import ir
from pytile.core import dtypes
from pytile.errors import CompileError
from pytile.frontend import mbarriers
from pytile.frontend.builder import current
from pytile.language import _regions as regions
from pytile.language._arguments import Annotations, eviction, flag, vector_width
from pytile.language._hopper import peer_rank, ranks_in, require_tile_of_one_dtype
from pytile.language._launch import block_rank_in_cluster


def cluster_sync() -> None:
    """Wait for every thread of the cluster, and see what they have written."""
    _meet("T.cluster_sync")


def cluster_arrive(relaxed: bool = False) -> None:
    """The first half of `cluster_sync`, which does not wait. If `relaxed`, it makes no write visible."""
    _meet("T.cluster_arrive", waits=False, relaxed=flag(relaxed, "relaxed"))


def cluster_wait() -> None:
    """The second half of `cluster_sync`: wait until every thread of the cluster has arrived."""
    _meet("T.cluster_wait", arrives=False)


def _meet(what: str, **halves: bool) -> None:
    builder = current(what)
    builder.by_threads(what)
    builder.emit(ir.ClusterBarrier, **halves)


def copy_cluster(
    src: object,
    dst: object,
    *,
    dst_block: object = None,
    cluster_mask: int | None = None,
    remote_barrier: object = None,
    eviction_policy: str | None = None,
    coalesced_width: object = None,
    annotations: Annotations = None,
) -> None:
    """Copy a shared tile to block `dst_block` of the cluster, and then arrive once at its `remote_barrier`.

    With `cluster_mask` instead, load a global tile: the blocks with those ranks all get the first one's.
    """
    builder = current("T.copy_cluster")
    launch = builder.block_wide("T.copy_cluster")
    width, policy = vector_width(coalesced_width, annotations), eviction(eviction_policy)
    source, dest = regions.of_copy("T.copy_cluster", src, dst)
    if (dst_block is None) == (cluster_mask is None) or (dst_block is None and remote_barrier is not None):
        raise CompileError("T.copy_cluster takes either `dst_block`, and perhaps `remote_barrier`, or `cluster_mask`")
    keyword, scope = ("cluster_mask", "global") if dst_block is None else ("dst_block", "shared")
    if (source.buffer.scope, dest.buffer.scope) != (scope, "shared"):
        raise CompileError(
            f"T.copy_cluster with `{keyword}` goes from {scope} to shared memory, "
            f"not {source.buffer.scope} to {dest.buffer.scope}"
        )
    require_tile_of_one_dtype("T.copy_cluster", source, dest)
    if dst_block is not None:
        place = () if remote_barrier is None else mbarriers.address(remote_barrier, "`remote_barrier`")
        builder.emit(ir.RemoteCopy, source, dest, peer_rank(dst_block, "dst_block", launch), *place)
    elif not regions.is_empty(dest):
        alone = ir.Copy(source, dest, width, eviction=policy, loc=builder.loc)
        if mask := ranks_in(cluster_mask, launch):
            rank = block_rank_in_cluster()
            builder.emit(ir.If, ((mask >> rank) & 1 != 0).pure(), _together(alone, mask, rank.pure()), (alone,))
        else:
            builder.append(alone)
            builder.epoch += 1


def _together(copy: ir.Copy, mask: int, rank: ir.Expr) -> ir.Body:
    """Each block tells the first that its tile is free, and then waits for what that one fetches."""
    first, loc, tile = (mask & -mask).bit_length() - 1, copy.loc, copy.dst
    free = mbarriers.allocate(f"{tile.buffer.name}_free", [mask.bit_count()])
    full = mbarriers.allocate(f"{tile.buffer.name}_loaded", [1])
    phases, parity = ir.on_chip("phase", dtypes.int32, [], "local"), ir.Var("parity")
    current().insert(mbarriers.kernel_start(), ir.Allocate, phases, True)
    nothing = replace(tile, spans=tuple(span._replace(extent=ir.ZERO) for span in tile.spans))
    return (
        ir.Let(parity, ir.Load(phases, ()), loc=loc),
        ir.Store(phases, (), 1 - parity, loc=loc),
        ir.RemoteCopy(nothing, nothing, ir.const(first), free, ir.ZERO, loc=loc),
        ir.If(ir.equal(rank, first), (ir.MBarrierWait(free, ir.ZERO, parity, loc=loc),), loc=loc),
        ir.TmaLoad(copy.src, tile, full, ir.ZERO, mask=mask, arrives=True, eviction=copy.eviction, loc=loc),
        ir.MBarrierWait(full, ir.ZERO, parity, loc=loc),
    )
