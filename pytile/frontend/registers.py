"""Make a pinned fragment an array in each thread, for code that reaches its own part of it.

    f: (64, 8), in slot j of thread i          f: local (8,)
    T.clear(f)                         ->      for i, j in Parallel(64, 8), pinned: f[j] = 0
    f[0, k] += x[tid]                          f[k] += x[tid]

A statement that needs other threads' elements gets a fragment with the same layout, which costs no instruction.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pytile import ir
from pytile.core.layout import joined
from pytile.core.thread_map import ThreadMap, digit_formula
from pytile.errors import CompileError, Loc
from pytile.ir import Body, Buffer, Expr, Stmt, Var
from pytile.irtools import points, visit
from pytile.target import MAX_THREADS


def over_replicas(loop: ir.Parallel) -> ir.Parallel:
    """Make each replica a point of its own. What other threads can see is left to the first."""
    pin, replica = loop.layout, Var("replica")
    assert isinstance(pin, ThreadMap)

    stored = {(s.buffer, s.indices) for s in visit.walk(loop.body) if isinstance(s, ir.Store) and s.buffer.in_memory}

    def once(stmt: Stmt) -> Body | None:
        if isinstance(stmt, ir.Atomic) and stmt.result:
            raise CompileError(
                "several threads run each point of this loop, and only one could get this atomic's result; "
                "give the loop a layout without replicas",
                stmt.loc,
            )
        is_seen = isinstance(stmt, (ir.Atomic, ir.Print)) or (isinstance(stmt, ir.Store) and stmt.buffer.in_memory)
        for access in () if is_seen else visit.own_accesses(stmt):
            if (access.buffer, access.indices) in stored:
                raise CompileError(
                    "several threads run each point of this loop, and one writes the element of "
                    f"`{access.buffer.name}` that the others read here; write it in a loop of its own",
                    stmt.loc,
                )
        return (ir.If(ir.equal(replica, 0), (stmt,), loc=stmt.loc),) if is_seen else None

    return replace(
        loop,
        vars=(*loop.vars, replica),
        extents=(*loop.extents, ir.const(pin.replicas)),
        body=visit.rewrite(loop.body, once),
        layout=ThreadMap.of(pin.threads[..., None], pin.slots[..., None]),
    )


class _Opened(NamedTuple):
    pin: ThreadMap
    registers: Buffer

    def slot(self, indices: tuple[Expr, ...]) -> visit.Element:
        """Where no formula gives the slot, each element has one of its own."""
        formula = digit_formula(self.pin.slots)
        return self.registers, (ir.as_index(formula(indices) if formula else joined(indices, self.pin.shape)),)

    def moved(self, fragment: Buffer, inwards: bool, loc: Loc | None) -> Stmt:
        point = tuple(Var("i") for _ in fragment.shape)
        source, target = [(fragment, point), self.slot(point)][:: 1 if inwards else -1]
        loop = ir.Parallel(
            point, fragment.shape, (ir.Store(*target, ir.Load(*source), loc=loc),), layout=self.pin, loc=loc
        )
        return over_replicas(loop) if inwards and self.pin.replicas > 1 else loop


def open_fragments(body: Body, pins: Mapping[Buffer, ThreadMap], threads: int) -> Body:
    roles = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.WarpRole))
    groups = {stmt: role.count for role in roles for stmt in visit.walk(role.body)}
    opened = {}
    for fragment, pin in pins.items():
        size = int(pin.slots.max()) + 1 if digit_formula(pin.slots) else fragment.size
        opened[fragment] = _Opened(pin, ir.on_chip(fragment.name, fragment.dtype, [size], "local"))
    loops = (stmt for stmt in visit.walk(body) if isinstance(stmt, ir.For))
    serial = {loop.var: trips for loop in loops if (trips := points.constant_range(loop))}

    def in_registers(buffer: Buffer, indices: tuple[Expr, ...]) -> visit.Element:
        return opened[buffer].slot(indices) if buffer in opened else (buffer, indices)

    def rewrite(stmt: Stmt) -> Iterable[Stmt] | None:
        if isinstance(stmt, ir.Allocate) and stmt.buffer in opened:
            return (ir.Allocate(opened[stmt.buffer].registers, zeroed=True, loc=stmt.loc),)
        if not isinstance(stmt, ir.BLOCK_WIDE):
            head = visit.redirect([visit.map_bodies(stmt, lambda _: ())], in_registers)[0]
            inner = iter(visit.bodies(stmt))
            return (visit.map_bodies(head, lambda _: visit.rewrite(next(inner), rewrite)),)
        used = dict.fromkeys(access.buffer for access in visit.accesses([stmt]) if access.buffer in opened)
        if used and isinstance(stmt, ir.Gemm) and stmt.asynchronous:
            raise CompileError(
                f"threads reach their own parts of `{next(iter(used)).name}`, so no asynchronous GEMM can use it; "
                "use T.gemm, or copy it to another fragment",
                stmt.loc,
            )
        group = groups.get(stmt, threads)
        whole = {f: replace(f, layout=pins[f]) for f in used if not _keeps_to_its_own(stmt, f, pins[f], serial, group)}
        loop = visit.redirect(visit.rename([stmt], whole), in_registers) if used else (stmt,)
        return (
            *(ir.Allocate(spare, loc=stmt.loc) for spare in whole.values()),
            *(opened[fragment].moved(spare, False, stmt.loc) for fragment, spare in whole.items()),
            *loop,
            *(opened[f].moved(spare, True, stmt.loc) for f, spare in whole.items() if f in visit.written([stmt])),
        )

    return visit.rewrite(body, rewrite) if opened else body


def _keeps_to_its_own(loop: Stmt, fragment: Buffer, pin: ThreadMap, serial: points.Ranges, threads: int) -> bool:
    """Whether each point of a loop runs on a thread that holds its elements, and a write on all that do."""
    if not isinstance(loop, ir.Parallel):
        return False
    uses = [use for use in points.uses(loop.body) if use.access.buffer is fragment]
    if any(use.access.indices is None for use in uses):  # a pointer is to the thread's own registers
        return True
    if not isinstance(run := loop.layout, ThreadMap):
        running = min(threads, math.prod(ir.static(extent) or threads for extent in loop.extents))
        return pin.replicas == pin.thread_count >= running and not any(use.access.writes for use in uses)
    for (_, indices, _, writes, atomic), *_ in uses:
        others = {name: serial[name] for name in visit.variables(*indices or ()) if name in serial}
        values = points.every_value({**others, **dict(zip(loop.vars, map(range, run.shape), strict=True))})
        if atomic or values is None or not points.follows_from(values, *indices or ()):
            return pin.replicas == pin.thread_count >= run.thread_count and not atomic
        at = tuple(points.index_values(index, values) % n for index, n in zip(indices or (), pin.shape, strict=True))
        tried = np.broadcast_arrays(run.threads[..., 0], np.ravel_multi_index(at, pin.shape))
        pairs = np.unique(tried[1] * MAX_THREADS + tried[0])
        held = np.arange(fragment.size)[:, None] * MAX_THREADS + pin.threads.reshape(fragment.size, -1)
        is_everyone = len(pairs) == len(np.unique(tried[1])) * pin.replicas
        if not np.isin(pairs, held).all() or (writes and not is_everyone):
            return False
    return True
