"""What the blocks of a cluster do to each other in the interpreter: copies into a peer's tile, and their barrier."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pytile import ir
from pytile.cpu.lanes import Lanes
from pytile.cpu.memory import Window
from pytile.cpu.roles import Block
from pytile.cpu.state import State
from pytile.errors import KernelFault


def _window_in(peer: Block, region: ir.Region, state: State, lanes: Lanes) -> Window:
    """A region of another block's tile, once that block has got as far as allocating it."""
    complaint = KernelFault(f"{peer.name} never allocates '{region.buffer.name}'", state.loc)
    peer.turns.wait(lambda: region.buffer in peer.buffers, lambda: complaint)
    extents = state.integers(region.shape, lanes)
    spans = [(span.axis, extent, span.step) for span, extent in zip(region.spans, extents, strict=True)]
    return peer.buffers[region.buffer].window(state.integers(region.origin, lanes), spans)


def remote_copy(copy: ir.RemoteCopy, block: Block, state: State, lanes: Lanes) -> None:
    peer = block.peer(int(state.uniform(copy.rank, lanes)), "dst_block")
    _window_in(peer, copy.dst, state, lanes).write(state.window(copy.src, lanes).read())
    if copy.mbarriers and copy.index is not None:
        peer.arrive(copy.mbarriers, 1, int(state.uniform(copy.index, lanes)))


def starters(load: ir.TmaLoad, first: int, lanes: Lanes) -> Iterator[Lanes]:
    """For each copy that a statement starts, the lanes that give its operands."""
    if not load.leaders:
        yield lanes
    for thread in lanes.threads[(lanes.threads - first) % load.leaders == 0] if load.leaders else ():
        yield from filter(None, [lanes.where(lanes.threads == thread)])


def tma_load(load: ir.TmaLoad, block: Block, state: State, lanes: Lanes) -> bool:
    """Count a load's bytes, and deliver it if it is for several blocks. False if the caller has to make the copy."""
    index, rank = int(state.uniform(load.index, lanes)), block.cluster.index(block)
    size = math.prod(state.integers(load.dst.shape, lanes)) * load.dst.buffer.dtype.bits // 8
    if not load.mask >> rank & 1:
        block.expect(load.mbarriers, index, 0 if load.expects else -size)
        return False
    block.expect(load.mbarriers, index, size * load.expects)
    if not load.mask & ((1 << rank) - 1):
        for peer in (peer for number, peer in enumerate(block.cluster) if load.mask >> number & 1):
            _window_in(peer, load.dst, state, lanes).write(state.window(load.src, lanes).read())
            peer.expect(load.mbarriers, index, -size)
    return True


def barrier(stmt: ir.ClusterBarrier, block: Block, threads: Any) -> None:
    arrivals, waits = block.cluster_counts
    if np.any(arrivals[threads] - waits[threads] != (not stmt.arrives)):
        fault = "arrives again, with no wait since it last did" if stmt.arrives else "waits where it has not arrived"
        raise KernelFault(f"at the cluster's barrier, a thread {fault}")
    arrivals[threads] += stmt.arrives
    if stmt.waits:
        waits[threads] += 1
        phases = waits[threads].max()
        block.turns.wait(
            lambda: all(peer.has_ended or peer.cluster_counts[0].min() >= phases for peer in block.cluster),
            lambda: KernelFault(f"some threads never reach this barrier of the cluster ({block.name})", stmt.loc),
        )
