"""The interpreter's matches and warp barriers, and the named barriers at which whole warps meet."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytile import ir
from pytile.cpu.lanes import Lanes
from pytile.cpu.turns import Turns
from pytile.errors import KernelFault
from pytile.target import WARP

CALLS = frozenset({"sync_warp", "active_lanes", "match_any"})


def alike_lanes(name: str, operands: Sequence[Any], lanes: Lanes) -> Any:
    """For each lane, those of its mask that are here, and that have the same bits in the other operand, if any."""
    mask, *offered = (lanes.flat(operand) for operand in operands)
    warp, lane = divmod(lanes.threads.reshape(-1), WARP)
    if not (named := mask.astype(np.int64) >> lane & 1).all():
        raise KernelFault(f"thread {lanes.threads.flat[named.argmin()]} is not in the lane mask of its own {name}")
    keys = [warp.astype(np.uint64), *(value.view(f"u{value.itemsize}").astype(np.uint64) for value in offered)]
    group = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)[1].reshape(-1)
    return (np.bincount(group, 2.0**lane)[group].astype(np.uint32) & mask).reshape(lanes.shape)


@dataclass
class _Phase:
    count: int = 0
    warps: list[int] = field(default_factory=list)

    @property
    def has_ended(self) -> bool:
        return len(self.warps) * WARP == self.count


class NamedBarriers:
    """Those of one block. `sizes` says how many lanes of each warp must come; a kernel with returns has none."""

    def __init__(self, turns: Turns, threads: int, has_returns: bool) -> None:
        self._turns, self._phases = turns, defaultdict[int, _Phase](_Phase)
        self._sizes = None if has_returns else np.bincount(np.arange(threads) // WARP)

    def arrive(self, stmt: ir.NamedBarrier, ids: Any, counts: Any, lanes: Lanes) -> None:
        columns = [lanes.threads.reshape(-1) // WARP, lanes.flat(ids), lanes.flat(counts)]
        rows, sizes = np.unique(np.stack(columns, axis=1), axis=0, return_counts=True)
        if len(set(rows[:, 0])) < len(rows):
            raise KernelFault("barrier misuse: the lanes of a warp name different barriers or counts")
        if self._sizes is not None and (sizes != self._sizes[rows[:, 0]]).any():
            raise KernelFault("divergent barrier: only part of a warp reaches this named barrier; use T.sync_warp")
        phases = [(name, self._arrive(warp, name, count, stmt.waits)) for warp, name, count in rows.tolist()]
        self._turns.progress()
        for name, phase in phases if stmt.waits else ():
            self._wait(stmt, name, phase)

    def _arrive(self, warp: int, name: int, count: int, waits: bool) -> _Phase:
        phase = self._phases[name]
        if count < 1 or count % WARP:
            raise KernelFault(f"barrier misuse: a named barrier counts whole warps, and {count} threads are not")
        if phase.count not in (0, count):
            raise KernelFault(f"barrier misuse: barrier {name} is for {phase.count} threads, and here for {count}")
        if warp in phase.warps and not waits:  # it may arrive for a partner that has not started, and then wait
            raise KernelFault(
                f"barrier misuse: warp {warp} arrives at barrier {name} again before the others have come"
            )
        phase.count = count
        phase.warps.append(warp)
        return self._phases.pop(name) if phase.has_ended else phase

    def _wait(self, stmt: ir.NamedBarrier, name: int, phase: _Phase) -> None:
        def complaint() -> KernelFault:
            return KernelFault(f"barrier {name} has {len(phase.warps) * WARP} of its {phase.count} threads", stmt.loc)

        self._turns.wait(lambda: phase.has_ended, complaint)
