"""Without a reference, hold the configurations against each other.

A configuration that leaves unwritten what another writes is wrong. Where their values differ there is no telling which
is right. A vote would not do: the configurations that are wrong are often wrong alike, as are all the block sizes that
drop the same remainder. So that is an error.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.irtools import visit
from pytile.profiler import _outputs
from pytile.profiler._outputs import Output
from pytile.profiler._referee import unwritten
from pytile.profiler._runs import Effects
from pytile.runtime import arrays
from pytile.testing import _tolerances
from pytile.testing._compare import Expected, dtype_name, on_host
from pytile.testing._report import NDArray


@dataclass
class _Version:
    """One output, as some configurations give it."""

    output: Output
    expected: Expected
    working: set[str]
    is_unordered: bool
    names: list[str] = field(default_factory=list)

    @property
    def gaps(self) -> NDArray:
        return np.False_ if self.output.unwritten is None else self.output.unwritten  # type: ignore[return-value]


class Jury:
    """Only outputs of one shape, from the same arguments, are compared: a configuration may size its own."""

    def __init__(self, asked: _tolerances.Asked) -> None:
        self._asked = asked
        self._versions: dict[Hashable, list[_Version]] = {}

    def hear(self, name: str, kernel: JITKernel, args: Sequence[Any], effects: Effects) -> None:
        """Run a configuration. Raises AssertionError if its outputs depend on what their memory held before."""
        program = kernel._program
        working, is_unordered = _outputs.working_formats(program), _draws_tickets(program)
        for output in _outputs.observe(kernel, args, effects):
            if (first := output.runs[0]) is None:
                continue
            own = _Version(output, Expected(first, output.name), working, is_unordered)
            for later in output.runs[1:]:
                if complaint := self._difference(own, own, later):
                    raise AssertionError(f"two runs differ, so it reads memory that it has not written. {complaint}")
            key = tuple(map(id, args)), output.name, arrays.describe(first, "output").shape
            versions = self._versions.setdefault(key, [])
            alike = (each for each in versions if np.array_equal(each.gaps, own.gaps))
            if (known := next((each for each in alike if not self._difference(each, own, first)), None)) is None:
                versions.append(known := own)
            known.names.append(name)

    def verdicts(self, standing: set[str]) -> dict[str, str]:
        """Why some of the configurations that have nothing else against them are wrong."""
        verdicts: dict[str, str] = {}
        for versions in self._among(standing):
            fullest = sorted(versions, key=lambda version: version.gaps.sum())
            # What an argument held may be meant to stay, so there, writing more is right only if it is everything.
            authorities = [each for each in fullest if each.output.position is None or each.output.unwritten is None]
            for version in versions:
                if other := next((each for each in authorities if (version.gaps & ~each.gaps).any()), None):
                    reason = unwritten(version.output.name, version.gaps & ~other.gaps, f"{other.names[0]} writes them")
                    verdicts = dict.fromkeys(version.names, reason) | verdicts
        return verdicts

    def dispute(self, standing: set[str]) -> str:
        """How the configurations disagree, or ""."""
        for first, *others in self._among(standing):
            for other in others:
                name, both = first.output.name, f"{first.names[0]} and {other.names[0]}"
                if not np.array_equal(first.gaps, other.gaps):
                    return f"{both} differ in " + unwritten(name, first.gaps ^ other.gaps, "the other writes them")
                return f"{both} differ in {self._difference(first, other, other.output.runs[0])}"
        return ""

    def note(self, name: str) -> str:
        """Of the elements of new outputs that this configuration, like all the others, leaves unwritten."""
        outputs = (version.output for versions in self._among({name}) for version in versions)
        partial = [each for each in outputs if each.position is None and each.unwritten is not None]
        return "\n".join(unwritten(each.name, each.unwritten, "no configuration does") for each in partial)  # type: ignore[arg-type]

    def _among(self, names: set[str]) -> Iterator[list[_Version]]:
        for versions in self._versions.values():
            narrowed = (replace(each, names=[name for name in each.names if name in names]) for each in versions)
            if held := [version for version in narrowed if version.names]:
                yield held

    def _difference(self, version: _Version, other: _Version, values: Any) -> str:
        """How the values of `other`, which has the same gaps, differ; or ""."""
        expected, ignored, working = version.expected, version.output.unwritten, version.working | other.working
        if version.is_unordered:
            expected, ignored = Expected(_sorted(expected.values, ignored), f"{expected.label}, sorted"), None
            values = _sorted(values, version.output.unwritten)
        tolerance = _tolerances.for_kernel(self._asked, dtype_name(values, "actual"), expected, working)
        return expected.difference(values, tolerance, ignored)


def _draws_tickets(program: ir.Program) -> bool:
    """Whether it uses the old value of an atomic update, as a compaction does. The outputs then come in any order."""
    atomics = (stmt for stmt in visit.walk(program.body) if isinstance(stmt, ir.Atomic))
    return any(stmt.result is not None and stmt.kind != "load" for stmt in atomics)


def _sorted(values: Any, gaps: NDArray | None) -> NDArray:
    host = on_host(values, "output")
    written = host.reshape(-1) if gaps is None else host[~gaps]
    return written[np.argsort(written if written.dtype.kind in "biu" else written.astype(float))]
