"""The multi-stage buffer of the warp-specialised kernels: one thread fills it with TMA, and warpgroups read it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pytile.language as T
from pytile.core import dtypes
from pytile.core.dtypes import DType
from pytile.target import WARP


class StageBuffer:
    """Each stage holds a tile of each shape, and has two mbarriers. `readers` is the arrivals of one block.

    In a cluster, the last tile of a stage is the same for all the blocks, and each fetches a part of it.
    """

    def __init__(
        self, stages: int, shapes: Sequence[Sequence[int]], dtype: DType | list[DType], readers: int, cluster: int = 1
    ) -> None:
        self._stages, self._cluster = stages, cluster
        kinds = zip(shapes, dtype if isinstance(dtype, list) else [dtype] * len(shapes), strict=True)
        self._tiles = [T.alloc_shared((stages, *shape), each) for shape, each in kinds]
        self._full, self._empty = T.alloc_barrier([1] * stages), T.alloc_barrier([readers * cluster] * stages)
        self._uses = T.alloc_local((1,), dtypes.int32)  # a thread's count through two rounds: a stage, and a parity
        self._uses[0] = 0

    def fill(self, *origins: Any, streams: bool = False) -> None:
        """Start loading the next stage, as soon as it is free. If the last tile `streams`, L2 may drop it first."""
        stage, round_ = self._place()
        T.barrier_wait(self._empty[stage], round_ + 1)
        for origin, tiles in zip(origins, self._tiles, strict=True):
            is_last, full = tiles is self._tiles[-1], self._full[stage]
            is_common, eviction = self._cluster > 1 and is_last, "evict_first" if streams and is_last else None
            T.tma_copy(origin, tiles[stage], barrier=full, multicast=is_common, eviction_policy=eviction)
        T.barrier_arrive(self._full[stage])
        self.advance()

    def wait(self) -> None:
        stage, round_ = self._place()
        T.barrier_wait(self._full[stage], round_)

    def tile(self, number: int = 0, part: Sequence[Any] = (slice(None), slice(None))) -> Any:
        """A tile of the present stage, or a part or an element of one."""
        return self._tiles[number][(self._place()[0], *part)]

    @property
    def uses(self) -> Any:
        """How often this thread has advanced, modulo twice the stages."""
        return self._uses[0]

    def advance(self) -> None:
        self._uses[0] = T.uint32(self._uses[0] + 1) % (2 * self._stages)

    def release(self, by_threads: bool = False) -> None:
        """Free the stage that the last `advance` left.

        One lane speaks for a warp whose wgmmas have read it. Threads that read for themselves each arrive.
        """
        empty = self._empty[self._place(self._stages - 1)[0]]
        if by_threads:
            T.barrier_arrive(empty)
        else:
            warp_arrives(empty, self._cluster)

    def _place(self, ahead: int = 0) -> tuple[Any, Any]:
        uses = T.uint32(self._uses[0] + ahead)  # which divides in fewer instructions
        return T.int32(uses % self._stages), T.int32(uses // self._stages)


@T.macro
def warp_arrives(barrier: Any, cluster: int = 1) -> None:
    """One arrival for each warp, in each block of the cluster."""
    lane = T.get_thread_binding() % WARP
    if lane < cluster:
        T.barrier_arrive(barrier, cta_id=lane if cluster > 1 else None)
