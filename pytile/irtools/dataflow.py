"""The one walk that carries a state along every path of structured control flow, forwards or backwards.

An analysis is a `Flow`. It says what a statement does to the state and how two states join; branches, back edges,
jumps and roles are handled here. A statement in a loop is visited until the state at the loop's head is stable, so
what an analysis notes down on the way must only accumulate.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Generic, TypeVar

from pytile import ir
from pytile.ir import Body, Stmt
from pytile.irtools import visit

S = TypeVar("S")
_BRANCHES = ir.If, ir.WarpRole, ir.ThreadCode  # every other body may run any number of times
_JUMPS = ir.Break, ir.Continue


@dataclass
class Jumps(Generic[S]):
    """The states on the `Break` and `Continue` edges of the innermost loop. None stands for no path."""

    leaving: S | None = None
    repeating: S | None = None


class Flow(Generic[S]):
    """A dataflow analysis. By default paths join by `|`, as sets and bools do."""

    def __init__(self) -> None:
        self._heads: dict[Stmt, S] = {}  # kept between visits, so that nested loops do not multiply the work

    def transfer(self, stmt: Stmt, state: S) -> S:
        """The state across a statement; for one that the walk `enters`, across its head alone."""
        raise NotImplementedError

    def enters(self, stmt: Stmt) -> bool:
        """Whether to walk a statement's bodies. If not, `transfer` speaks for all of it."""
        return True

    def join(self, *states: S) -> S:
        return reduce(or_, states)

    def forward(self, body: Body, state: S | None, jumps: Jumps[S] | None = None) -> S | None:
        """The state after `body`, or None if no path gets there."""
        jumps, fork = jumps or Jumps(), state
        for position, stmt in enumerate(body):
            if state is None:
                break
            if not isinstance(stmt, _JUMPS) and not visit.bodies(stmt):
                state = self.transfer(stmt, state)
                continue
            is_beside = _are_side_by_side(body, position - 1)
            fork, others = (fork, state) if is_beside else (state, None)
            assert fork is not None
            state = self.transfer(stmt, fork)
            if visit.bodies(stmt) and self.enters(stmt):
                state = self.joined(others, self.through(stmt, fork, state, jumps))
            elif isinstance(stmt, (ir.Break, ir.Continue, ir.If)) and visit.jumps_out([stmt]):
                jumps.leaving = self.joined(jumps.leaving, None if isinstance(stmt, ir.Continue) else state)
                jumps.repeating = self.joined(jumps.repeating, None if isinstance(stmt, ir.Break) else state)
                state = state if isinstance(stmt, ir.If) else None
        return state

    def through(self, stmt: Stmt, before: S, entering: S, jumps: Jumps[S]) -> S | None:
        """Forwards through a statement's bodies, given the states before and after its head."""
        if isinstance(stmt, _BRANCHES):
            return self.joined(*(self.forward(body, entering, jumps) for body in visit.bodies(stmt)))
        self._widens_head(stmt, entering)
        while True:
            end = self.forward(visit.bodies(stmt)[0], self._heads[stmt], own := Jumps[S]())
            if not self._widens_head(stmt, end, own.repeating):
                return self.joined(own.leaving, None if isinstance(stmt, ir.Loop) else self._heads[stmt])

    def backward(self, body: Body, state: S, jumps: Jumps[S] | None = None) -> S:
        """The state before `body`, given the one after it."""
        jumps, fork = jumps or Jumps(), state
        for position, stmt in reversed(list(enumerate(body))):
            if not isinstance(stmt, _JUMPS) and not visit.bodies(stmt):
                state = self.transfer(stmt, state)
                continue
            fork, others = (fork, [state]) if _are_side_by_side(body, position) else (state, [])
            ways: list[S | None] = [fork]
            if isinstance(stmt, _JUMPS):
                ways = [jumps.leaving if isinstance(stmt, ir.Break) else jumps.repeating]
            elif (bodies := visit.bodies(stmt)) and not self.enters(stmt):
                ways += [jumps.leaving, jumps.repeating] if visit.jumps_out([stmt]) else []
            elif isinstance(stmt, _BRANCHES):
                ways = [self.backward(inner, fork, jumps) for inner in bodies]
            else:
                self._widens_head(stmt, fork)
                while self._widens_head(stmt, self.backward(bodies[0], head := self._heads[stmt], Jumps(fork, head))):
                    pass
                ways = [self._heads[stmt]]
            state = self.join(self.transfer(stmt, self.join(*(way for way in ways if way is not None))), *others)
        return state

    def joined(self, *states: S | None) -> S | None:
        reached = [state for state in states if state is not None]
        return self.join(*reached) if reached else None

    def _widens_head(self, loop: Stmt, *states: S | None) -> bool:
        old = self._heads.get(loop)
        self._heads[loop] = self.join(*(state for state in (old, *states) if state is not None))
        return self._heads[loop] != old


def _are_side_by_side(body: Body, position: int) -> bool:
    """Whether a statement and the next are roles, which start from one state."""
    return 0 <= position < len(body) - 1 and type(body[position]) is type(body[position + 1]) is ir.WarpRole
