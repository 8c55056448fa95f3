"""Catch Python state that changes under run-time control flow.

The body of a run-time loop or `if` is traced once, however often it will run, so `seen.append(x)` in there would be
silently wrong for a list from outside. An object made inside may change freely.

The body can reach the outside only through the names that it reads. So the first time that it reads a name whose
object is older than the body, all that could change through that object is noted, and is compared at the body's end.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from pytile.errors import CompileError, Loc
from pytile.frontend import snapshots
from pytile.frontend.snapshots import Part

R = TypeVar("R")
Policy = Literal["refuse", "undo", "keep"]  # for the changes that could be put back
_TURNS = threading.RLock()


class _Sighting(NamedTuple):
    subject: object
    parts: list[Part]
    loc: Loc


@dataclass
class _Body:
    opened: int
    is_watched: bool
    sightings: dict[int, _Sighting] = field(default_factory=dict)
    assigned: dict[int, tuple[object, Loc]] = field(default_factory=dict)


def _refusal(what: str, loc: Loc) -> CompileError:
    return CompileError(
        f"{what} from outside a run-time loop or `if` changes inside it, where Python runs only once; "
        "keep run-time state in T.alloc_var or T.alloc_local, or unroll by looping over a tuple",
        loc,
    )


class Watcher:
    """Follows the builder's blocks. An object's birth is the number of blocks opened before it was first named."""

    def __init__(self, policy: Policy = "refuse") -> None:
        self.changes: list[tuple[Part, Loc]] = []  # those that the policy has let pass
        self._policy, self._clock = policy, 0
        self._births: dict[int, tuple[int, object]] = {}  # holds the object, so that its id is not reused
        self._snapshots: dict[int, list[Part]] = {}
        self._bodies = [_Body(0, False)]

    def restarted(self) -> Watcher:
        """Forget the blocks of a trace that was abandoned."""
        del self._bodies[1:]
        return self

    def created(self, subject: object) -> None:
        """`subject` gets a name. If nothing has seen it yet, it is new."""
        if id(subject) not in self._births:
            self._births[id(subject)] = self._clock, subject
            if isinstance(subject, (list, tuple, dict)):
                for item in subject.values() if isinstance(subject, dict) else subject:
                    self.created(item)

    def reached(self, subject: object, loc: Loc) -> None:
        """A name that holds `subject` is read."""
        body = self._watching(subject)
        if body and id(subject) not in body.sightings:
            parts = self._snapshots.get(id(subject))
            if parts is None or any(part.has_changed() for part in parts):  # which is far quicker than taking one
                parts = self._snapshots[id(subject)] = snapshots.take(subject, loc.file)
            body.sightings[id(subject)] = _Sighting(subject, parts, loc)

    def changed(self, subject: object, loc: Loc) -> None:
        """A statement assigns an item or an attribute of `subject`, or the nonlocal of that name."""
        if self._is_older(subject, self._bodies[-1]):
            self._bodies[-1].assigned[id(subject)] = subject, loc

    def open(self, is_watched: bool) -> None:
        """`is_watched` says that the block is, or may turn out to be, under run-time control."""
        self._clock += 1
        self._bodies.append(_Body(self._clock, is_watched))

    def may_skip_rest(self, levels: int) -> None:
        """The rest of the block that is so many levels out has come under run-time control."""
        self._bodies[-1 - levels].is_watched = True

    def close(self, runtime: bool) -> None:
        body = self._bodies.pop()
        for subject, loc in body.assigned.values():
            if runtime:
                what = f"the name `{subject}`" if isinstance(subject, str) else f"a Python {type(subject).__name__}"
                raise _refusal(what, loc)
            self.changed(subject, loc)
        if runtime:
            self.judge(body)
        for key, sighting in body.sightings.items():
            if outer := self._watching(sighting.subject):
                outer.sightings.setdefault(key, sighting)

    def judge(self, body: _Body | None = None) -> None:
        """Apply the policy to what has changed in a block; by default, the innermost."""
        sightings = (body or self._bodies[-1]).sightings.values()
        changes = [(part, loc) for _, parts, loc in sightings for part in parts if part.has_changed()]
        for part, loc in changes:
            if self._policy == "refuse" or part.write is None:
                raise _refusal(part.what, loc)
        self.changes += changes
        if self._policy == "undo":
            _undo(changes)

    def _watching(self, subject: object) -> _Body | None:
        for body in reversed(self._bodies):
            if body.is_watched:
                return body if self._is_older(subject, body) else None
        return None

    def _is_older(self, subject: object, body: _Body) -> bool:
        return self._births.setdefault(id(subject), (0, subject))[0] < body.opened


def _undo(changes: list[tuple[Part, Loc]]) -> None:
    for part, _ in reversed(changes):
        if part.write and part.has_changed():
            part.write(part.before)


def without_side_effects(trace: Callable[[Watcher], R], same: Callable[[R, R], bool]) -> R:
    """What `trace` gives, unless that depends on how often a run-time body's Python runs.

    A change there is harmless if it is like filling a cache: a second run adds nothing to it, and the program is the
    same with it as without. So where there is one, it is undone in a first trace, and kept in a second; and a third
    must change nothing, and agree with the first.
    """
    with _alone():
        first, without = Watcher("undo"), list[R]()
        try:
            without.append(trace(first))
        except CompileError as error:
            if not first.changes:
                raise
            failure = error.message
        if not first.changes:
            return without[0]
        try:
            trace(Watcher("keep"))
        except CompileError as error:
            _undo(first.changes)
            if not without and error.message == failure:
                raise
        else:
            with suppress(CompileError):
                result = trace(Watcher())
                if without and same(without[0], result):
                    return result
            _undo(first.changes)
        part, loc = first.changes[0]
        raise _refusal(part.what, loc)


@contextmanager
def _alone() -> Iterator[None]:
    """Traces take turns, or one's changes would be blamed on another. One that waits for another must not hang."""
    has_turn = _TURNS.acquire(timeout=2)
    try:
        yield
    finally:
        if has_turn:
            _TURNS.release()
