"""Tile schedulers: the state of a persistent block's `while` loop over the tiles of a grid."""

from __future__ import annotations

import math
from typing import Any

from pytile.core.dtypes import int32
from pytile.errors import CompileError
from pytile.frontend.builder import current
from pytile.frontend.values import Value, as_index, static_int
from pytile.language._allocate import alloc_var
from pytile.language._arguments import flag
from pytile.language._loops import _count
from pytile.language._scalars import ceildiv, clamp
from pytile.support.tracebacks import entry_point


class BaseTileScheduler:
    """A cursor over numbered tiles, of which each thread has its own.

    A subclass sets `_total_tiles`, and its `update_current_idx` assigns `_m_idx[0]` and `_n_idx[0]`.
    `name` starts the names of the variables in the generated code. Unless `stateful`, there are none.
    """

    _m_idx: Any
    _n_idx: Any
    _linear_idx: Any
    _current_iter: Any

    @entry_point
    def __init__(self, stateful: bool = True, name: str | None = None) -> None:
        self._stateful, self._total_tiles = flag(stateful, "stateful"), 0
        for part in ("m_idx", "n_idx", "linear_idx", "current_iter") if self._stateful else ():
            setattr(self, f"_{part}", variable := alloc_var(int32))
            current().name_once(variable.cell.buffer, f"{name}_{part}" if name else part)

    def _state(self, part: str) -> Any:
        if not self._stateful:
            raise CompileError("a scheduler with stateful=False has no cursor; give `coord` the number of a tile")
        return getattr(self, f"_{part}")

    @property
    def m_idx(self) -> Any:
        """The row of the current tile."""
        return self._state("m_idx")[0]

    @property
    def n_idx(self) -> Any:
        """The column of the current tile."""
        return self._state("n_idx")[0]

    @property
    def linear_idx(self) -> Any:
        """The number of the current tile."""
        return self._state("linear_idx")[0]

    @property
    def current_iter(self) -> Any:
        """How many tiles this worker has left behind."""
        return self._state("current_iter")[0]

    def update_current_idx(self, linear_idx: Any) -> None:
        """Set the row and the column to those of that tile."""
        raise CompileError(f"{type(self).__name__} must define update_current_idx, which gives a tile its place")

    def _go(self, tile: object, iteration: object) -> None:
        self._state("linear_idx")[0], self._current_iter[0] = tile, iteration
        self.update_current_idx(self.linear_idx)

    def init(self, linear_init: object) -> None:
        """Start at that tile."""
        self._go(linear_init, 0)

    def next_tile(self, step: object) -> None:
        """Go on by `step` tiles."""
        self._go(self.linear_idx + step, self.current_iter + 1)

    def valid(self) -> Any:
        """Whether the cursor is still at a tile."""
        return self.linear_idx < self._total_tiles


class PersistentTileScheduler(BaseTileScheduler):
    """Worker w takes tiles w, w + `num_workers`, ... of a grid; by default, each block or cluster is a worker.

    Tiles are numbered down the columns if `column_major`, else along the rows, in panels of `swizzle_size` such lines.
    With `cluster_size`, that many rows count as one, and a block adds its rank to `m_idx * cluster_size`.
    """

    @entry_point
    def __init__(
        self,
        num_m_tiles: object,
        num_n_tiles: object,
        num_workers: object = None,
        swizzle_size: int = 1,
        column_major: bool = True,
        cluster_size: int = 1,
        stateful: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(stateful, name)
        self.cluster_size = static_int(cluster_size, "cluster_size", least=1)
        self.swizzle_size = static_int(swizzle_size, "swizzle_size", least=1)
        if num_workers is None:
            launch = current().on_device("a scheduler without num_workers")
            num_workers = math.prod(Value(extent, launch.block) for extent in launch.grid) // self.cluster_size
        self.num_workers = _count(num_workers, "num_workers", least=1)
        rows = ceildiv(_count(num_m_tiles, "num_m_tiles", least=0), self.cluster_size)
        columns = _count(num_n_tiles, "num_n_tiles", least=0)
        self._order = 1 if flag(column_major, "column_major") else -1
        self._extents, self._total_tiles = (rows, columns)[:: self._order], rows * columns

    def coord(self, tile_id: object) -> tuple[Any, ...]:
        """The row and the column of a tile. Past the last tile, one of them is outside the grid."""
        (length, lines), width = self._extents, self.swizzle_size
        panel, within = divmod(as_index(tile_id, "tile_id"), length * width)
        is_even = width == 1 or (isinstance(lines, int) and lines % width == 0)
        along, across = divmod(within, width if is_even else clamp(lines - panel * width, 1, width))
        return (along, panel * width + across)[:: self._order]

    def update_current_idx(self, linear_idx: Any) -> None:
        self._m_idx[0], self._n_idx[0] = self.coord(linear_idx)

    def init(self, worker_id: object) -> None:
        """Start at this worker's first tile."""
        super().init(worker_id)

    def next_tile(self) -> None:  # type: ignore[override]
        """Go on to this worker's next tile."""
        super().next_tile(self.num_workers)
