"""Find the iterations of a `Parallel`, or the threads of one store, that meet at an element which one of them changes.

Lockstep would hide these, and give an answer that no GPU need give. Each element that a loop touches remembers two
iterations that read it, two that changed it and two that updated it atomically: no later iteration can be both of a
pair. A buffer in which each iteration plainly keeps to its own elements is not followed at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from pytile import ir
from pytile.cpu.lanes import Lanes
from pytile.cpu.memory import Memory
from pytile.errors import KernelFault, Loc
from pytile.ir import Access, Buffer, Expr, Var
from pytile.irtools import visit
from pytile.irtools.arith import Facts, is_index

Kind = Literal["reads", "writes", "updates"]
_PAGE = 256  # cells
_SITE_BITS = 17  # a stamp is a number from 1 for the iteration, and then these for the line and the verb
_MAX_NODES = 64  # a larger value stays behind its name
_UPDATE_CURE = "use T.atomic_add, T.alloc_reducer, a reduction, or a serial loop"


# ---------------------------------------------------------------------------------- which buffers to follow


def suspects(loop: ir.Parallel, tensors: Mapping[Buffer, Memory]) -> list[list[Buffer]]:
    """The buffers in which iterations may meet, in groups that share memory."""
    if any(stmt.orders for stmt in visit.walk(loop.body)):
        return []  # the program orders its iterations itself
    groups: list[list[Access]] = []
    by_storage: dict[Buffer, list[Access]] = {}
    for access in dict.fromkeys(visit.accesses(loop.body)):
        if access.buffer.scope != "local" and not access.buffer.is_indirect:  # which only the emulator follows
            by_storage.setdefault(access.buffer.storage, []).append(access)
    for storage, accesses in by_storage.items():
        near = [group for group in groups if any(_overlap(storage, a.buffer.storage, tensors) for a in group)]
        groups = [*(group for group in groups if group not in near), list(itertools.chain(accesses, *near))]
    return [
        list(dict.fromkeys(access.buffer for access in group))
        for group in groups
        if any(a.writes for a in group) and not all(a.atomic for a in group) and not _keep_apart(group, loop)
    ]


def _overlap(a: Buffer, b: Buffer, tensors: Mapping[Buffer, Memory]) -> bool:
    return a.scope == b.scope == "global" and np.may_share_memory(tensors[a].array, tensors[b].array)


def _keep_apart(accesses: list[Access], loop: ir.Parallel) -> bool:
    """Whether the axes that all the accesses spell alike tell which iteration makes them."""
    if len({access.buffer for access in accesses}) > 1:
        return False
    axes = zip(*(access.indices or () for access in accesses), strict=False)
    common = [axis[0] for axis in axes if len(set(axis)) == 1]
    if {*common} >= {*loop.vars}:
        return True
    facts, values, inner = Facts(), dict[Var, Expr](), visit.definitions([loop])
    facts.declare_defined(loop)
    for stmt in visit.walk(loop.body):
        if isinstance(stmt, ir.Let) and len(visit.nodes(value := visit.substitute(stmt.value, values))) <= _MAX_NODES:
            values[stmt.var] = value
    untold = {var for var in loop.vars if facts.bounds(var)[1] > 0}
    for index in (visit.substitute(index, values) for index in common if is_index(index.dtype)):
        terms = facts.linear(index).terms.items()
        digits = sorted(((abs(c), atom) for atom, c in terms if atom.variables & inner), key=lambda digit: digit[0])
        reaches = itertools.accumulate((c * facts.bounds(atom)[1] for c, atom in digits), initial=0)
        if visit.is_pure(index) and all(atom in loop.vars and c > below for (c, atom), below in zip(digits, reaches)):
            untold -= {atom for _, atom in digits}
    return not untold


# ---------------------------------------------------------------------------------- following them


class _History:
    """The stamps of one stretch of memory, kept only for the pages that have been touched."""

    def __init__(self, arrays: Sequence[Any], cell_bytes: int) -> None:
        starts, ends = zip(*map(byte_bounds, arrays), strict=True)
        self.start, self.cell_bytes = min(starts), cell_bytes
        self.slots = np.zeros((max(ends) - self.start) // cell_bytes // _PAGE + 1, np.int32)  # from 1, for each page
        self.pages = 0
        self.stamps: dict[Kind, Any] = {}

    def cells(self, array: Any, where: Sequence[Any]) -> Any:
        """A row for each element, with a column for each of the cells that it covers."""
        offsets = array.ctypes.data - self.start + sum(index * step for index, step in zip(where, (0, *array.strides)))
        page, within = np.divmod(offsets[:, None] // self.cell_bytes + range(array.itemsize // self.cell_bytes), _PAGE)
        fresh = np.unique(page[self.slots[page] == 0])
        self.slots[fresh] = self.pages + 1 + np.arange(len(fresh))
        self.pages += len(fresh)
        return (self.slots[page] - np.int64(1)) * _PAGE + within

    def pair(self, kind: Kind) -> Any:
        old = self.stamps.get(kind, np.zeros((2, 0), np.int64))
        if old.shape[1] < self.pages * _PAGE:
            self.stamps[kind] = np.zeros((2, max(self.pages * _PAGE, 2 * old.shape[1])), np.int64)
            self.stamps[kind][:, : old.shape[1]] = old
        return self.stamps.get(kind, old)

    def note(self, kind: Kind, cells: Any, stamps: Any) -> None:
        (first, second), stamps = self.pair(kind), np.broadcast_to(stamps[:, None], cells.shape)
        vacant = first[cells] == 0
        first[cells[vacant]] = stamps[vacant]
        other = first[cells] >> _SITE_BITS != stamps >> _SITE_BITS
        second[cells[other]] = stamps[other]

    def rivals(self, kind: Kind, cells: Any, stamps: Any) -> Any:
        """For each element, the stamp of another iteration's access of this kind, or 0."""
        if kind not in self.stamps:
            return np.zeros(len(cells), np.int64)
        first, second = (row[cells] for row in self.pair(kind))
        return np.where(first >> _SITE_BITS == stamps[:, None] >> _SITE_BITS, second, first).max(axis=1)


class _Visit(NamedTuple):
    """One statement's access, in the lanes that are within the buffer."""

    memory: Memory
    history: _History
    where: tuple[Any, ...]
    kept: Any
    positions: Any
    cells: Any
    stamps: Any


def _by_array(group: Mapping[Buffer, Memory]) -> list[dict[Buffer, Memory]]:
    """Each tensor's 4-bit elements are followed in an array of their own."""
    parts: dict[Buffer | None, dict[Buffer, Memory]] = {}
    for buffer, memory in group.items():
        parts.setdefault(buffer.storage if buffer.dtype.is_packed else None, {})[buffer] = memory
    return list(parts.values())


class Races:
    """One run of a loop. If it is `personal`, the iterations that share a thread are in order."""

    def __init__(
        self, loop: ir.Parallel, shape: Sequence[int], personal: bool, groups: Sequence[Mapping[Buffer, Memory]]
    ) -> None:
        self.loop, self.shape, self.personal = loop, shape, personal
        self.histories: dict[Buffer, _History] = {}
        for group in itertools.chain.from_iterable(map(_by_array, groups)):
            history = _History([memory.array for memory in group.values()], min(b.dtype.bytes for b in group))
            self.histories |= dict.fromkeys(group, history)
        self.sites: dict[tuple[Loc | None, str], int] = {}
        self.begin(0)

    def begin(self, first: int) -> None:
        """The lanes are from now on the iterations from `first` on."""
        self.first = first
        self.stores: dict[ir.Store, _Visit] = {}  # the latest by each statement

    def load(self, memory: Memory, indices: Sequence[Any], lanes: Lanes, loc: Loc | None) -> None:
        if access := self._visit(memory, indices, lanes, loc, "reads"):
            writers = access.history.rivals("writes", access.cells, access.stamps)
            for store in self.stores.values() if writers.any() else ():
                if store.history is access.history:  # whoever has written the same value may read it back
                    own = np.full(lanes.space.size, -1)
                    own[store.positions] = store.cells[:, 0]
                    writers[own[access.positions] == access.cells[:, 0]] = 0
            self._refuse(access, writers)
            self._refuse(access, access.history.rivals("updates", access.cells, access.stamps))
            access.history.note("reads", access.cells, access.stamps)

    def store(self, stmt: ir.Store, memory: Memory, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
        """Check a store before it is made. One that changes nothing is no more than a read."""
        if not (access := self._visit(memory, indices, lanes, stmt.loc, "writes")):
            return
        _, history, where, kept, _, cells, stamps = self.stores[stmt] = access
        new = _bits(lanes.flat(value)[kept])
        changes = new != _bits(memory.array[None][where])
        kinds: tuple[Kind, ...] = "writes", "reads"
        for kind in kinds:
            self._refuse(access, history.rivals(kind, cells, stamps) * changes)
        self._refuse(access, history.rivals("updates", cells, stamps))
        if pair := _meeting(cells[:, 0], new):
            raise self._fault(access, pair[1], stamps[pair[0]])
        history.note("writes", cells[changes], stamps[changes])
        history.note("reads", cells[~changes], stamps[~changes])

    def update(self, memory: Memory, indices: Sequence[Any], lanes: Lanes, loc: Loc | None) -> None:
        if access := self._visit(memory, indices, lanes, loc, "updates"):
            self._refuse(access, access.history.rivals("writes", access.cells, access.stamps))
            self._refuse(access, access.history.rivals("reads", access.cells, access.stamps))
            access.history.note("updates", access.cells, access.stamps)

    def _visit(
        self, memory: Memory, indices: Sequence[Any], lanes: Lanes, loc: Loc | None, verb: Kind
    ) -> _Visit | None:
        if (history := self.histories.get(memory.buffer)) is None:
            return None
        kept, where = memory.locate(indices, lanes)
        positions = lanes.positions.reshape(-1)[kept]
        if not len(positions):
            return None
        agents = lanes.threads.reshape(-1)[kept] if self.personal else self.first + positions
        stamps = (agents + 1) << _SITE_BITS | self.sites.setdefault((loc, verb), len(self.sites))
        return _Visit(memory, history, where, kept, positions, history.cells(memory.array, where), stamps)

    def _refuse(self, access: _Visit, rivals: Any) -> None:
        if rivals.any():
            at = np.flatnonzero(rivals)[0]
            raise self._fault(access, at, rivals[at])

    def _fault(self, access: _Visit, at: int, rival: int) -> KernelFault:
        sites = list(self.sites)
        (loc, verb), (other_loc, other_verb) = (
            sites[stamp % (1 << _SITE_BITS)] for stamp in (access.stamps[at], rival)
        )
        if verb == other_verb:
            other_verb, cure = "writes with another value", "give each iteration its own element, or use a serial loop"
        elif verb == "writes" and other_verb == "reads" and loc == other_loc:
            cure = f"to gather values, {_UPDATE_CURE}; to move them, write to another buffer"
        else:
            cure = f"split the loop in two, write to another buffer, or, to gather values, {_UPDATE_CURE}"
        message = (
            f"data race: {self._name(access.stamps[at])} {verb} {_element(access.memory, access.where, at)}, which "
            f"{self._name(rival)} {other_verb}, and the iterations of T.Parallel have no order; {cure}"
        )
        if other_loc and other_loc != loc:
            message += f"\nThe other iteration:\n{other_loc.render()}\nThis iteration:"
        return KernelFault(message, loc)

    def _name(self, stamp: int) -> str:
        agent = (stamp >> _SITE_BITS) - 1
        if self.personal:
            return f"thread {agent}"
        point = zip(self.loop.vars, np.unravel_index(agent, self.shape), strict=True)
        return "the iteration with " + ", ".join(f"{var.name} = {coordinate}" for var, coordinate in point)


def check_threads(stmt: ir.Store, memory: Memory, indices: Sequence[Any], value: Any, lanes: Lanes) -> None:
    """Check, before it is made, a store that each thread makes for itself."""
    kept, where = memory.locate(indices, lanes)
    if len(where[0]) < 2:
        return
    cells, new = np.ravel_multi_index(where, (1, *memory.array.shape)), _bits(lanes.flat(value)[kept])
    verb, cure = "write different values to", "give each thread its own element, or combine their values first"
    pair = _meeting(cells, new)
    if not pair and ir.Load(stmt.buffer, stmt.indices) in visit.elements(stmt.value):
        changes = new != _bits(memory.array[None][where])
        verb, cure = "both update", "use T.atomic_add, or let one thread do it"
        pair = _meeting(cells, changes * np.arange(1, len(cells) + 1))
    if pair:
        first, second = lanes.threads.reshape(-1)[kept][list(pair)]
        raise KernelFault(f"data race: threads {first} and {second} {verb} {_element(memory, where, pair[0])}; {cure}")


def _bits(values: Any) -> Any:
    return values.view(f"u{values.itemsize}")


def _meeting(cells: Any, values: Any) -> tuple[int, int] | None:
    """Two lanes that bring different values to one cell."""
    order = np.argsort(cells, kind="stable")
    cells, values = cells[order], values[order]
    found = np.flatnonzero((cells[1:] == cells[:-1]) & (values[1:] != values[:-1]))
    return (order[found[0]], order[found[0] + 1]) if len(found) else None


def _element(memory: Memory, where: Sequence[Any], at: int) -> str:
    return f"{memory.buffer.name}[{', '.join(str(index[at]) for index in where[1:])}]"
