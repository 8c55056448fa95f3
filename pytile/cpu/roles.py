"""What the interpreter needs for warp roles that run side by side: each one's share of a kernel, and the mbarriers.

for k in ...:                        threads 0 to 127:        threads 128 to 255:
    with WarpRole(0, 128): a    ->       for k in ...: a          for k in ...: b
    with WarpRole(128, 128): b
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pytile import ir
from pytile.cpu.turns import Turns
from pytile.errors import KernelFault, Loc
from pytile.irtools import visit
from pytile.target import WARP


@dataclass(frozen=True, eq=False, slots=True)
class Meet(ir.Stmt):
    """A barrier of the whole block, while its roles are apart."""


class Share(NamedTuple):
    """The threads of one role, or neighbours in none, and what they run."""

    threads: list[int]
    body: ir.Body


class RolePartition(NamedTuple):
    """A kernel's body: the whole block runs `before` and `after`, and its warp roles go their own ways in between."""

    before: ir.Body
    shares: list[Share]
    after: ir.Body
    defined: list[ir.Var]  # by every role, for `after`


def partition(kernel: ir.Kernel) -> RolePartition:
    holders = [at for at, stmt in enumerate(kernel.body) if visit.contains((stmt,), ir.WarpRole)]
    if not holders:
        return RolePartition(kernel.body, [], (), [])
    start, stop = holders[0], holders[-1] + 1
    apart = kernel.body[start:stop]
    roles = (stmt for stmt in visit.walk(apart) if isinstance(stmt, ir.WarpRole))
    edges = {0, math.prod(kernel.threads)}.union(*((role.first, role.first + role.count) for role in roles))
    common: dict[ir.Stmt, None] = {}  # allocations outside any role, which are made once for all

    def body_of(first: int) -> ir.Body:
        def rule(stmt: ir.Stmt) -> ir.Body | None:
            if isinstance(stmt, ir.WarpRole):
                return stmt.body if stmt.first == first else ()
            if isinstance(stmt, ir.Allocate):
                common[stmt] = None
                return ()
            return (Meet(loc=stmt.loc),) if isinstance(stmt, ir.Barrier) and not stmt.joins else None

        return visit.rewrite(apart, rule)

    shares = [Share(list(range(first, stop)), body_of(first)) for first, stop in itertools.pairwise(sorted(edges))]
    defined = [var for stmt in apart if not visit.bodies(stmt) for var in visit.defined(stmt)]
    return RolePartition((*kernel.body[:start], *common), shares, kernel.body[stop:], defined)


class _MBarrier:
    def __init__(self, name: str, count: int) -> None:
        self.name, self.count, self.pending, self.phase = name, count, count, 0
        self.bytes = 0  # that are expected and have not landed

    def settle(self) -> None:
        if not self.pending and not self.bytes:
            self.pending, self.phase = self.count, self.phase + 1


class Block:
    """How the threads of one block wait for each other, and for the other blocks of `cluster`."""

    def __init__(self, kernel: ir.Kernel, name: str, cluster: list[Block], turns: Turns) -> None:
        self.name, self.turns, self.cluster, self.has_ended = name, turns, cluster, False
        self.buffers: dict[ir.Buffer, Any] = {}
        self.cluster_counts = np.zeros((2, math.prod(kernel.threads)), int)  # each thread's arrivals and waits there
        self._mbarriers = {
            stmt.buffer: [
                _MBarrier(f"'{stmt.buffer.name}[{index}]'" if len(stmt.counts) > 1 else f"'{stmt.buffer.name}'", count)
                for index, count in enumerate(stmt.counts)
            ]
            for stmt in kernel.body
            if isinstance(stmt, ir.MBarrierInit)
        }
        self._threads, self._met = math.prod(kernel.threads), Counter[int]()

    def mbarrier(self, array: ir.Buffer, index: int) -> _MBarrier:
        if not 0 <= index < array.size:
            raise KernelFault(f"index {index} is out of range for '{array.name}', which has {array.size} mbarriers")
        return self._mbarriers[array][index]

    def peer(self, rank: int, what: str) -> Block:
        if not 0 <= rank < len(self.cluster):
            raise KernelFault(f"{what} {rank} is outside the cluster, which has {len(self.cluster)} blocks")
        return self.cluster[rank]

    def expect(self, array: ir.Buffer, index: int, size: int) -> None:
        """More bytes for a phase to wait for; a negative number of them have landed."""
        barrier = self.mbarrier(array, index)
        barrier.bytes += size
        barrier.settle()

    def arrive(self, array: ir.Buffer, threads: int, index: int, rank: int | None = None) -> None:
        barrier = (self if rank is None else self.peer(rank, "cta_id")).mbarrier(array, index)
        if threads > barrier.pending:
            raise KernelFault(
                f"too many arrivals: {threads} threads arrive at mbarrier {barrier.name}, "
                f"whose phase lacks only {barrier.pending} of its {barrier.count}"
            )
        barrier.pending -= threads
        barrier.settle()

    def wait(self, array: ir.Buffer, loc: Loc | None, index: int, parity: int) -> None:
        barrier = self.mbarrier(array, index)

        def complaint() -> KernelFault:
            arrivals = f"{barrier.count - barrier.pending} of {barrier.count} arrivals"
            arrivals += f", lacks {barrier.bytes} bytes" * bool(barrier.bytes)
            return KernelFault(
                f"phase {barrier.phase} of mbarrier {barrier.name} has {arrivals} and can never complete ({self.name})",
                loc,
            )

        self.turns.wait(lambda: barrier.phase % 2 != parity % 2, complaint)

    def meet(self, threads: int, loc: Loc | None, joins: int = 0) -> None:
        """A role reaches a barrier of the whole block, or one that `joins` some of its warps."""
        size = sum(joins >> thread // WARP & 1 for thread in range(self._threads)) if joins else self._threads
        everyone = self._met[joins] // size * size + size
        self._met[joins] += threads
        self.turns.wait(
            lambda: self._met[joins] >= everyone,
            lambda: KernelFault(f"some roles never reach this barrier of the whole block ({self.name})", loc),
        )


def tally(columns: list[np.ndarray]) -> list[tuple[list[int], int]]:
    """Each different row of the columns, and how often it occurs."""
    if all((column == column[0]).all() for column in columns):
        return [([int(column[0]) for column in columns], len(columns[0]))]
    rows, counts = np.unique(np.stack(columns, axis=1), axis=0, return_counts=True)
    return list(zip(rows.tolist(), counts.tolist(), strict=True))
