"""The layouts that a kernel pins: bring each to its buffer, and to the loops that can tell which thread runs a point.

    f pinned to thread i                       f pinned to thread i
    for i, j in Parallel(64, 8):       ->      for i, j in Parallel(64, 8), pinned to thread i:
        total += f[i, j]                           total += f[i, j]

A fragment that a thread reaches by itself becomes what it is underneath, an array of registers in each thread.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.core.thread_map import ThreadMap
from pytile.errors import CompileError, Loc
from pytile.frontend.arrangements import Formula, arrange
from pytile.frontend.registers import open_fragments, over_replicas
from pytile.ir import Access, Body, Buffer, Expr, Stmt, Var
from pytile.irtools import dependence, points, visit

_MAX_NODES = 200  # a larger value stays behind its name


@dataclass(frozen=True, eq=False, slots=True)
class _Marked(ir.Allocate):
    """Remembers which buffer it allocated, before a view took that one's place."""

    original: Buffer | None = None


@dataclass
class Pins:
    """What `T.annotate_layout` has said of on-chip buffers, by their storage; and whether any loop has a layout.

    None stands for a fragment of which every thread has a copy.
    """

    layouts: dict[Buffer, tuple[ThreadMap | Formula | None, Loc | None]] = field(default_factory=dict)
    has_loops: bool = False

    def mark(self, body: Body) -> Body:
        def marked(stmt: Stmt) -> Body | None:
            if isinstance(stmt, ir.Allocate) and stmt.buffer in self.layouts:
                return (_Marked(stmt.buffer, stmt.zeroed, original=stmt.buffer, loc=stmt.loc),)
            return None

        return visit.rewrite(body, marked) if self.layouts else body

    def settle(self, body: Body, thread_ids: Sequence[Var], threads: int) -> Body:
        """`body` has been through `mark`, and has no views any more."""
        if not (self.layouts or self.has_loops):
            return body
        marks = [stmt for stmt in visit.walk(body) if isinstance(stmt, _Marked)]
        body = visit.rewrite(body, lambda s: (ir.Allocate(s.buffer, s.zeroed, loc=s.loc),) if s in marks else None)  # type: ignore[attr-defined]
        for buffer, original in {mark.buffer: mark.original for mark in marks}.items():
            assert original
            layout, loc = self.layouts[original]
            if isinstance(layout, Formula):
                body = arrange(body, buffer, layout, loc)
            elif pin := layout.viewed(buffer.extents) if layout else _everywhere(buffer, body, threads):
                body = visit.rename(body, {buffer: replace(buffer, layout=pin)})
        return _Loops(body, thread_ids, threads).pinned()


def _everywhere(fragment: Buffer, body: Body, threads: int) -> ThreadMap:
    for role in (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole)):
        threads = role.count if fragment in visit.written(role.body) else threads
    return ThreadMap.of(np.broadcast_to(np.arange(threads), (*fragment.extents, threads)))


class _Site(NamedTuple):
    """A statement as a loop: its variables, their extents, and the accesses of each point."""

    vars: tuple[Var, ...]
    shape: tuple[int, ...]
    accesses: list[Access]

    def elements(self, access: Access) -> list[Any]:
        """Each point's element. What does not follow from the point counts as 0."""
        values = dict(zip(self.vars, np.indices(self.shape, sparse=True), strict=True))
        return [np.broadcast_to(points.index_values(at, values), self.shape).astype(int) for at in access.indices or ()]

    def is_one_to_one(self, access: Access) -> bool:
        if set(access.indices or ()).issuperset(self.vars):
            return True
        keys = np.zeros(self.shape, np.int64)
        for coordinates in self.elements(access):
            keys = keys * 1_000_003 + coordinates
        return len(np.unique(keys)) == keys.size


class _Loops:
    def __init__(self, body: Body, thread_ids: Sequence[Var], threads: int) -> None:
        self.body, self.stmts = body, visit.walk(body)
        self.graph = dependence.Dependences(body, thread_ids, threads)
        self.threads = {
            s: role.count for role in self.stmts if isinstance(role, ir.WarpRole) for s in visit.walk([role])
        }
        self.block = threads
        buffers = (stmt.buffer for stmt in self.stmts if isinstance(stmt, ir.Allocate))
        self.held = {buffer: buffer.layout for buffer in buffers if isinstance(buffer.layout, ThreadMap)}
        self.loops = [stmt for stmt in self.stmts if isinstance(stmt, ir.Parallel)]
        self.runs: dict[Stmt, ThreadMap] = {loop: _own_pin(loop) for loop in self.loops if loop.layout}
        self.values: dict[Var, Expr] = {}
        for let in (stmt for stmt in self.stmts if isinstance(stmt, ir.Let) and visit.is_pure(stmt.value)):
            value = visit.substitute(let.value, self.values)
            if let.var.dtype.is_integer and len(visit.nodes(value)) <= _MAX_NODES:
                self.values[let.var] = value
        self.sites = {stmt: site for stmt in self.stmts if (site := self.site(stmt))} if self.held or self.runs else {}

    def pinned(self) -> Body:
        if not self.sites:
            return self.body
        opened, own = set(self.reached_by_threads()), set(self.runs)
        while True:
            varying = self.graph.dependents(*opened)
            personal = {loop for loop in self.loops if not varying.isdisjoint(dependence.inputs(loop))}
            telling = personal | {loop for loop in self.loops if loop not in personal and self.can_tell(loop)}
            if telling - self.runs.keys():
                self.spread()
            # Replicas that each add something of their own are replicas no more.
            split = [loop for loop in personal if loop in self.runs and self.runs[loop].replicas > 1]
            if not (more := visit.written(split).intersection(self.held) - opened):
                break
            opened |= more

        def pin(stmt: Stmt) -> Iterable[Stmt] | None:
            if not isinstance(stmt, ir.Parallel) or stmt not in self.runs or stmt not in telling | own:
                return None
            is_open = any(access.buffer in opened for access in self.sites[stmt].accesses)
            loop = replace(
                stmt, layout=self.runs[stmt], body=visit.substitute_in(stmt.body, self.values if is_open else {})
            )
            return (over_replicas(loop) if stmt in split else loop,)

        pins = {fragment: self.held[fragment] for fragment in opened}
        return open_fragments(visit.rewrite(self.body, pin), pins, self.block)

    def is_everywhere(self, pin: ThreadMap, stmt: Stmt) -> bool:
        return pin.replicas == self.threads.get(stmt, self.block)

    def reached_by_threads(self) -> Iterator[Buffer]:
        """The pinned fragments that are pointed into, or of which per-thread code can see only its own part."""
        inside = set(visit.walk(stmt for stmt in self.stmts if isinstance(stmt, ir.BLOCK_WIDE)))
        for stmt in self.stmts:
            for access in (access for access in visit.own_accesses(stmt) if access.buffer in self.held):
                is_pointer = isinstance(stmt, ir.Call) and access.indices is None
                is_common = not access.writes and self.is_everywhere(self.held[access.buffer], stmt)
                if is_pointer or not (stmt in inside or is_common):
                    yield access.buffer

    def can_tell(self, loop: ir.Parallel) -> bool:
        """Whether a loop calls what may know its thread, or has points that meet, which must then share one."""
        if not (site := self.sites.get(loop)):
            return False
        stores = (a for a in site.accesses if a.writes and not a.atomic and a.buffer.scope != "local" and a.indices)
        known = (store for store in stores if visit.is_pure(*store.indices or ()))
        return visit.contains(loop.body, ir.Call) or not all(map(site.is_one_to_one, known))

    def site(self, stmt: Stmt) -> _Site | None:
        if isinstance(stmt, ir.Parallel):
            names, extents = stmt.vars, stmt.extents
            accesses = list(dict.fromkeys(visit.accesses(visit.substitute_in(stmt.body, self.values))))
        elif isinstance(stmt, (ir.Copy, ir.Reduce)):
            extents = stmt.src.shape
            names = tuple(Var("i", extent.dtype) for extent in extents)
            kept = [name for axis, name in enumerate(names) if isinstance(stmt, ir.Copy) or axis != stmt.axis]
            source = Access(stmt.src.buffer, stmt.src.at(names), True, False)
            accesses = [source, Access(stmt.dst.buffer, stmt.dst.at(kept), False, True)]
        else:
            return None
        if stmt in self.runs:
            return _Site(names, self.runs[stmt].shape, accesses)
        limits: dict[Expr, int] = {}
        for access in (access for access in accesses if access.buffer.scope == "fragment"):
            limits |= zip(access.indices or (), access.buffer.extents, strict=False)
        shape = tuple(ir.static(extent) or limits.get(name, 0) for name, extent in zip(names, extents, strict=True))
        return _Site(names, shape, accesses) if limits and 0 < math.prod(shape) <= points.MAX_TRIED else None

    def spread(self) -> None:
        """From fragments to the statements that walk them, and from those to their other fragments."""
        count = -1
        while count < len(self.runs) + len(self.held):
            count = len(self.runs) + len(self.held)
            for stmt, site in self.sites.items():
                fragments = [a for a in site.accesses if a.buffer.scope == "fragment" and a.indices is not None]
                if stmt not in self.runs and (run := self.following(stmt, site, fragments)):
                    self.runs[stmt] = run
                for access in fragments if stmt in self.runs else ():
                    if access.buffer not in self.held and points.follows_from(site.vars, *access.indices or ()):
                        threads = self.runs[stmt].threads
                        elements = [np.broadcast_to(at[..., None], threads.shape) for at in site.elements(access)]
                        if pin := ThreadMap.gathered(access.buffer.extents, elements, threads):
                            self.held[access.buffer] = pin

    def following(self, stmt: Stmt, site: _Site, accesses: list[Access]) -> ThreadMap | None:
        """A point runs where the element that it writes lies; failing that, the one that it reads."""
        known = [(access, pin) for access in accesses if (pin := self.held.get(access.buffer))]
        for access, pin in sorted(known, key=lambda each: (not each[0].writes, each[1].replicas, -each[0].buffer.size)):
            if isinstance(stmt, ir.Reduce) and access.writes:
                continue
            if access.writes or pin.replicas == 1 or (not self.is_everywhere(pin, stmt) and site.is_one_to_one(access)):
                at = tuple(index % extent for index, extent in zip(site.elements(access), pin.shape, strict=True))
                threads = np.broadcast_to(pin.threads[at], (*site.shape, pin.replicas))
                return ThreadMap.of(threads, pin.slots[at] if site.is_one_to_one(access) else None)
        return None


def _own_pin(loop: ir.Parallel) -> ThreadMap:
    pin, extents = loop.layout, [ir.static(extent) for extent in loop.extents]
    assert isinstance(pin, ThreadMap)
    if len(extents) != len(pin.shape) or any(n is None or n > most for n, most in zip(extents, pin.shape)):
        shown = ", ".join("?" if extent is None else str(extent) for extent in extents)
        raise CompileError(
            f"the layout is for {list(pin.shape)}, and this loop, with those directly inside it, runs over [{shown}]; "
            "give both the same constant extents, and put any run-time limit in an `if`",
            loop.loc,
        )
    return pin
