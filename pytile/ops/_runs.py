"""How a block scans a tile: each thread walks a run of a line twice, and between the walks their totals are scanned.

The first walk gives the run's total. The second knows what came before it, and writes the results over the tiles.
Most runs meet no edge of a sequence, so only the others are walked with care. Nearly all can take the operation's
shortcut, if it has one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pytile.language as T
from pytile.ops._chains import Chains, Scan, Variables, look_back
from pytile.ops._scan_operations import State, Step, choose

_STOP, _CUT = 1, 2  # the flags of a total: no earlier run of the tile joins it; no earlier tile does either


class Walk:
    """A thread's state along its run. Without a `carry` it finds only the total.

    It `is_first` if nothing comes before its run. Only one that `is_careful` needs to be told of the other places
    where sequences start and end. One that `is_rare` does without the shortcut, and is not worth unrolling.
    """

    def __init__(
        self, scan: Scan, is_careful: bool, carry: State | None = None, is_first: Any = True, is_rare: bool = False
    ) -> None:
        self.is_careful, self.is_first, self.has_results = is_careful, is_first, carry is not None
        self.is_rare, self.loop = is_rare, T.serial if is_rare else T.unroll
        shortcut = None if is_rare else scan.operation.shortcut
        self._operation, self._carried = shortcut or scan.operation, scan.operation.carried(scan.dtypes)
        start = shortcut.start(self._carried[0]) if shortcut else None
        self._total = Variables(self._operation.state(scan.dtypes), carry or start)

    @property
    def total(self) -> State:
        return self._total.get()

    def step(self, elements: Sequence[Any], is_first: Any, is_last: Any) -> State:
        """Take in an element of each operand, and give the results at their place."""
        operation, before = self._operation, self.total
        elements = [dtype(each) for dtype, each in zip(self._carried, elements, strict=True)]
        self._total.set(operation.advance(before, elements, is_first))
        return operation.finish(Step(elements, before, self.total, is_first, is_last)) if self.has_results else ()


@T.macro
def walk_whole_line(scan: Scan, go: Callable[[Walk], None]) -> None:
    """A thread that has all of a line needs a first walk only to try the shortcut."""
    shortcut, nothing = scan.operation.shortcut, Variables(scan.state).get()
    if shortcut is None:
        go(Walk(scan, True, nothing))
    else:
        trial = Walk(scan, True)
        go(trial)
        if shortcut.widened(trial.total)[1]:
            go(Walk(scan, True, shortcut.narrowed(nothing)[0]))
        else:
            go(Walk(scan, True, nothing, is_rare=True))


class Runs:
    """Those of a tile, `count` in each line. Their totals have the `shape` (count, lines), or lie line after line.

    It takes `has_flags` for lines to lie so, or for a run to be cut; and `has_edges` for one to need care.
    """

    def __init__(self, chains: Chains, shape: tuple[int, ...], count: Any, has_flags: bool, has_edges: bool) -> None:
        self._chains, self._scan, self._shape, self._count = chains, chains.scan, shape, count
        self._flags = [T.alloc_shared(shape, T.int8)] if has_flags else []
        self._totals = [T.alloc_shared(shape, dtype) for dtype in self._scan.state]
        self._carries = [T.alloc_shared(chains.columns, dtype) for dtype in self._scan.state if chains.are_linked]
        self._is_careful = T.alloc_shared(shape, T.bool) if has_edges else None
        self._is_rare = T.alloc_shared(shape, T.bool) if self._scan.operation.shortcut else None

    @T.macro
    def sum_up(self, line: Any, number: Any, go: Callable[[Walk], None], is_cut: Any, needs_care: Any) -> None:
        """`go` takes a walk along the run, which `is_cut` if a sequence starts in it, and `needs_care` at any edge."""
        place, scan, shortcut = self._place(line, number), self._scan, self._scan.operation.shortcut
        total = Variables((shortcut or scan.operation).state(scan.dtypes))
        if self._is_careful is not None:
            self._is_careful[place] = needs_care
        if self._is_careful is not None and needs_care:
            careful = Walk(scan, True)
            go(careful)
            total.set(careful.total)
        else:
            quick = Walk(scan, False)
            go(quick)
            total.set(quick.total)
        if shortcut:
            widened, holds = shortcut.widened(total.get())
            total = Variables(scan.state, widened)
            self._is_rare[place] = not holds
            if not holds:
                rare = Walk(scan, True, is_rare=True)
                go(rare)
                total.set(rare.total)
        for tile, value in zip(self._totals, total.get()):
            tile[place] = value
        for flags in self._flags:
            flags[place] = _STOP | _CUT if is_cut else _STOP if number == 0 else 0

    @T.macro
    def join(self, position: Any, chain: Any, lines: Any) -> None:
        """Scan the totals, and find what earlier tiles carry into each of the `lines`."""
        tiles, operation = (*self._flags, *self._totals), self._scan.operation

        def combine(*both: Any) -> tuple[Any, ...]:
            earlier, later = both[: len(tiles)], both[len(tiles) :]
            if not self._flags:
                return tuple(operation.combine(earlier, later))
            return tuple(choose(later[0] != 0, later, (earlier[0], *operation.combine(earlier[1:], later[1:]))))

        spread = [T.alloc_fragment(self._shape, dtype) for dtype in (T.int32, *self._scan.state)[-len(tiles) :]]
        for place in T.Parallel(*self._shape, coalesced_width=1):  # wider, threads would repeat each other's work
            for fragment, tile in zip(spread, tiles):
                fragment[place] = tile[place]
        for tile, scanned in zip(tiles, T.associative_scan(spread, 0, combine)):
            tile[...] = scanned
        if self._chains.are_linked:
            look_back(self._chains, position, chain, lines, lambda line: self._at(line, self._count - 1), self._carries)

    @T.macro
    def finish(self, position: Any, line: Any, number: Any, go: Callable[[Walk], None], is_first: Any = False) -> None:
        """The second walk. The run `is_first` if a sequence starts at its first element."""
        carry, is_cut = self._at(line, T.max(number - 1, 0))
        if self._chains.are_linked:
            far = [each[line] for each in self._carries]
            joined = choose(is_cut or position == 0, carry, self._scan.operation.combine(far, carry))
            carry = choose(number == 0, far, joined)
        is_first = is_first or (number == 0 and position == 0)
        place, shortcut = self._place(line, number), self._scan.operation.shortcut
        start, holds = shortcut.narrowed(carry) if shortcut else (carry, True)
        if shortcut and (self._is_rare[place] or not (holds or is_first)):
            go(Walk(self._scan, True, carry, is_first, is_rare=True))
        elif self._is_careful is not None and self._is_careful[place]:
            go(Walk(self._scan, True, start, is_first))
        else:
            go(Walk(self._scan, False, start, is_first))

    def _place(self, line: Any, number: Any) -> Any:
        return (number, line) if len(self._shape) > 1 else line * self._count + number

    def _at(self, line: Any, number: Any) -> tuple[State, Any]:
        """The total of a line up to the end of a run, and whether a sequence has started by then."""
        place = self._place(line, number)
        return [tile[place] for tile in self._totals], bool(self._flags) and self._flags[0][place] & _CUT != 0
