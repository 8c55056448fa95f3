"""When a kernel that was traced earlier may serve a call.

A call means what tracing the function now would give. Guards only save that trace: they test everything that it
could read, so while they hold it would give the same program. If one fails, or if something is beyond any test, as
a file or a GPU's memory is, the caller traces again, and keeps its kernel if `same_program` says that it may.

    paths       the access paths in a function's bytecode, such as `model.norm.eps`
    walk        follows them through the live objects, and gathers facts
    libraries   which library code reads nothing but its arguments
    guards      the facts as one quick test
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import TypeVar

from pytile.api.dependencies import walk
from pytile.api.dependencies.fingerprint import state
from pytile.api.dependencies.guards import Dependencies, Fact, Unwatchable
from pytile.api.dependencies.paths import global_names
from pytile.frontend.equivalence import same_program
from pytile.support.tracebacks import callers_level

__all__ = ["MANY_COMPILATIONS", "Dependencies", "Tally", "global_names", "record", "same_program", "state"]

MANY_COMPILATIONS = 64  # of one function, at which it warns

R = TypeVar("R")


def record(
    trace: Callable[[], R],
    function: object,
    static_key: object,
    variables: Mapping[str, object] = MappingProxyType({}),
    is_captured: bool = False,
) -> tuple[R, Dependencies]:
    """Run `trace`, which calls `function`.

    `variables` are values that it knows by name, of which only what it reads is watched. `static_key` holds its
    other static arguments, as `statics.freeze` gives them. If it `is_captured`, the trace runs the code and the
    defaults that it was defined with. Those are then not watched: an audit hook makes them slow to read.
    """
    try:
        facts = walk.facts(function, static_key, variables)
        reads = Dependencies(fact for fact in facts if not (is_captured and _is_definition(fact, function)))
    except Unwatchable as reason:
        reads = Dependencies((), doubt=reason.name)
    result = trace()
    # A trace that changes what it reads, as by filling a cache, says nothing of the next one.
    change = reads.changed()
    return result, Dependencies((), doubt=change) if change else reads


def _is_definition(fact: Fact, function: object) -> bool:
    parts = "__code__", "__defaults__", "__kwdefaults__"
    return fact.read is getattr and fact.operands[0] is function and fact.operands[1] in parts


class Tally:
    """Counts a function's compilations, and warns of very many. `advice` is for those that its arguments cause."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice, self._count = name, advice, 0

    def add(self, change: str) -> None:
        """`change` names what it reads, if a change to that caused this one."""
        self._count += 1
        if self._count == MANY_COMPILATIONS:
            reads = f"It reads `{change}`, and each change to that compiles it again: pass it as a run-time argument"
            message = f"{self._name} has been compiled {MANY_COMPILATIONS} times. {reads if change else self._advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=callers_level())
