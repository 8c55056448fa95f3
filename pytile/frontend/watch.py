"""Catch Python objects that change under run-time control flow.

The body of a run-time loop or `if` is traced once, however often it will run, so `seen.append(x)`
in there would be silently wrong for a list from outside. An object made inside may change freely.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from pytile.errors import CompileError, Loc

_COLLECTIONS = (list, set, deque, bytearray)


class _Sighting(NamedTuple):
    subject: object
    contents: Sequence[object] | None  # None: it is known to have changed
    loc: Loc


def _contents(subject: object) -> Sequence[object]:
    if isinstance(subject, dict):
        return (*subject, *subject.values())
    if isinstance(subject, _COLLECTIONS):
        return tuple(subject)
    return tuple(getattr(subject, "__dict__", {}).values())


def _has_changed(sighting: _Sighting) -> bool:
    if sighting.contents is None:
        return True
    now = _contents(sighting.subject)
    # An instance may gain attributes harmlessly, as cached properties do.
    if len(now) != len(sighting.contents) and isinstance(sighting.subject, (dict, *_COLLECTIONS)):
        return True
    return any(old is not new for old, new in zip(sighting.contents, now, strict=False))


class Watcher:
    """Follows the builder's blocks. An object's birth is the number of blocks opened before it was first named."""

    def __init__(self) -> None:
        self._clock = 0
        self._births: dict[int, tuple[int, object]] = {}  # holds the object, so that its id is not reused
        self._blocks: list[tuple[int, dict[int, _Sighting]]] = [(0, {})]

    def created(self, subject: object) -> None:
        """`subject` gets a name. If nothing has seen it yet, it is new."""
        if id(subject) not in self._births:
            self._births[id(subject)] = self._clock, subject
            if isinstance(subject, (list, tuple, dict)):
                for item in subject.values() if isinstance(subject, dict) else subject:
                    self.created(item)

    def seen(self, subject: object, loc: Loc) -> None:
        if self._is_from_outside(subject) and id(subject) not in self._blocks[-1][1]:
            self._blocks[-1][1][id(subject)] = _Sighting(subject, _contents(subject), loc)

    def changed(self, subject: object, loc: Loc) -> None:
        if self._is_from_outside(subject):
            self._blocks[-1][1][id(subject)] = _Sighting(subject, None, loc)

    def advanced(self, iterator: object, loc: Loc) -> None:
        """An iterator is consumed. One that has never had a name was made on the spot."""
        if id(iterator) in self._births:
            self.changed(iterator, loc)

    def open(self) -> None:
        self._clock += 1
        self._blocks.append((self._clock, {}))

    def close(self, runtime: bool) -> None:
        for subject, _, loc in filter(_has_changed, self._blocks.pop()[1].values()):
            if runtime:
                what = f"the name `{subject}`" if isinstance(subject, str) else f"a Python {type(subject).__name__}"
                raise CompileError(
                    f"{what} from outside a run-time loop or `if` changes inside it, where Python runs only once; "
                    "keep run-time state in T.alloc_var or T.alloc_local, or unroll by looping over a tuple",
                    loc,
                )
            self.changed(subject, loc)

    def _is_from_outside(self, subject: object) -> bool:
        return self._births.setdefault(id(subject), (0, subject))[0] < self._blocks[-1][0]
