"""The one walk that carries a state along every path of structured control flow, forwards or backwards.

An analysis is a `Flow`. It says what a statement does to the state and how two states join; branches, back edges,
jumps and roles are handled here. A statement in a loop is visited until the state at the loop's head is stable, so
what an analysis notes down on the way must only accumulate.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

from pytile import ir, visit
from pytile.ir import Body, Stmt

S = TypeVar("S")


@dataclass
class _Jumps(Generic[S]):
    """The states on the `Break` and `Continue` edges of the innermost loop. None stands for no path."""

    leaving: S | None = None
    repeating: S | None = None


class Flow(Generic[S]):
    """A dataflow analysis. By default a state is a frozenset or a bool, and paths join by `|`."""

    def __init__(self) -> None:
        self._heads: dict[Stmt, S] = {}  # kept between visits, so that nested loops do not multiply the work

    def transfer(self, stmt: Stmt, state: S) -> S:
        """The state across a statement; for one that the walk `enters`, across its head alone."""
        raise NotImplementedError

    def enters(self, stmt: Stmt) -> bool:
        """Whether to walk a statement's bodies. If not, `transfer` speaks for all of it."""
        return True

    def join(self, a: S, b: S) -> S:
        return a | b  # type: ignore[operator]

    def back_edge(self, state: S) -> S:
        """A state as the next trip of a loop sees it."""
        return state

    def forward(self, body: Body, state: S) -> S | None:
        """The state after `body`, or None if nothing gets there."""
        return self._forward(body, state, _Jumps())

    def backward(self, body: Body, state: S) -> S:
        """The state before `body`, given the one after it."""
        return self._backward(body, state, _Jumps())

    def _joined(self, *states: S | None) -> S | None:
        result = None
        for state in states:
            if state is not None:
                result = state if result is None else self.join(result, state)
        return result

    def _widens_head(self, loop: Stmt, *states: S | None) -> bool:
        old = self._heads.get(loop)
        new = self._joined(old, *states)
        assert new is not None
        self._heads[loop] = new
        return new != old

    def _forward(self, body: Body, state: S | None, jumps: _Jumps[S]) -> S | None:
        fork = None  # the state from which neighbouring roles start, side by side
        for stmt in body:
            if state is None:
                break
            if isinstance(stmt, ir.Role) and self.enters(stmt):
                fork, others = (state, None) if fork is None else (fork, state)
                state = self._joined(others, self._forward(stmt.body, self.transfer(stmt, fork), jumps))
                continue
            state, fork = self.transfer(stmt, state), None
            if isinstance(stmt, ir.Break):
                jumps.leaving, state = self._joined(jumps.leaving, state), None
            elif isinstance(stmt, ir.Continue):
                jumps.repeating, state = self._joined(jumps.repeating, state), None
            elif not (bodies := visit.bodies(stmt)) or not self.enters(stmt):
                if visit.jumps_out([stmt]):
                    jumps.leaving = self._joined(jumps.leaving, state)
                    jumps.repeating = self._joined(jumps.repeating, state)
            elif isinstance(stmt, (ir.If, ir.Phase)):
                state = self._joined(*(self._forward(inner, state, jumps) for inner in bodies))
            else:
                state = self._forward_loop(stmt, bodies[0], state)
        return state

    def _forward_loop(self, loop: Stmt, body: Body, state: S) -> S | None:
        self._widens_head(loop, state)
        while True:
            jumps: _Jumps[S] = _Jumps()
            end = self._joined(self._forward(body, self._heads[loop], jumps), jumps.repeating)
            if end is None or not self._widens_head(loop, self.back_edge(end)):
                return jumps.leaving if isinstance(loop, ir.Loop) else self._joined(jumps.leaving, self._heads[loop])

    def _backward(self, body: Body, state: S, jumps: _Jumps[S]) -> S:
        fork = None
        for stmt in reversed(body):
            if isinstance(stmt, ir.Role) and self.enters(stmt):
                fork, others = (state, None) if fork is None else (fork, state)
                before = self._joined(others, self.transfer(stmt, self._backward(stmt.body, fork, jumps)))
                assert before is not None
                state = before
                continue
            after: S | None = state
            if isinstance(stmt, (ir.Break, ir.Continue)):
                after = jumps.leaving if isinstance(stmt, ir.Break) else jumps.repeating
            elif not (bodies := visit.bodies(stmt)) or not self.enters(stmt):
                if visit.jumps_out([stmt]):
                    after = self._joined(state, jumps.leaving, jumps.repeating)
            elif isinstance(stmt, (ir.If, ir.Phase)):
                after = self._joined(*(self._backward(inner, state, jumps) for inner in bodies))
            else:
                after = self._backward_loop(stmt, bodies[0], state)
            assert after is not None
            state, fork = self.transfer(stmt, after), None
        return state

    def _backward_loop(self, loop: Stmt, body: Body, state: S) -> S:
        self._widens_head(loop, state)
        while True:
            end = self.back_edge(self._heads[loop])
            if not self._widens_head(loop, self._backward(body, end, _Jumps(state, end))):
                return self._heads[loop]
