"""Search a space that is too large to list, for as long as the budget lasts.

The caller's thread traces the points that the guide proposes, prunes them, and checks and times those that come back
from the workers. Each time steers the next proposals.

Lowering takes a tenth of NVRTC's time, and tells which fast paths a configuration has lost. Most such fallbacks are
cliffs, but any may be harmless for some kernel, so each gets a few chances to show that.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from typing import Any

from pytile import backends, ir
from pytile.api.compiled import JITKernel
from pytile.autotuner import _footprint, _workers
from pytile.autotuner._footprint import Footprint
from pytile.autotuner._guide import Guide
from pytile.autotuner._search import Candidate, Findings, Search, Settings
from pytile.autotuner._space import Config, Marks, Point, Space
from pytile.autotuner._workers import Wanted
from pytile.backends.specialisation import Specialisation
from pytile.errors import BackendError, CompileError, InternalError
from pytile.profiler._clocks import Job

_FINAL_SHARE = 0.1  # of the budget, for timing the finalists again
_RUNS = 7  # of a configuration that may be among them
_CONTENDING = 1.25  # of the best time
_CHANCES = 2  # configurations that are timed in spite of one fallback
_RIVALS = 8  # that a winner is checked against, where there is no reference
_PATIENCE = 200  # configurations that are tried in vain, however long that takes, before a search fails


class Pruned(CompileError):
    """Why a configuration was not run."""


class Exploration(Search):
    finalists = 8

    def __init__(
        self,
        name: str,
        marks: Marks,
        compile: Callable[[Config], JITKernel],
        supply: Callable[[JITKernel], Sequence[Any]],
        backend: backends.Backend,
        settings: Settings,
    ) -> None:
        super().__init__(name, [], compile, supply, backend, settings)
        self._marks = marks
        self._footprints: dict[Candidate, Footprint] = {}
        self._by_digest: dict[str, Candidate] = {}
        self._twins: dict[Candidate, Candidate] = {}  # the earlier one that has the same code
        self._ran: dict[Candidate, Specialisation] = {}
        self._fallbacks: dict[Candidate, frozenset[str]] = {}  # of those that ran
        self._first_fallbacks: frozenset[str] | None = None
        self._on_probation: set[Candidate] = set()
        self._rebuilt: set[Candidate] = set()  # which came back lowered, and were then compiled here
        self._chances: Counter[str] = Counter()

    def _try_all(self, bar: Any) -> None:
        """A CPU back end's times would steer nowhere, so there the first configuration that works is taken."""
        gpu, flying = self.backend.device, dict[Candidate, Point]()
        deadline = time.monotonic() + self._marks.budget * (1 - _FINAL_SHARE)
        room = self._hire() + 1 if gpu else 1
        space = Space.of(self._marks, self._traced, self.backend.target)
        guide = Guide(space)
        bar.set_description(f"Tuning {self.name}")
        while True:
            has_best = self._best_time() < math.inf
            left = deadline - time.monotonic()
            if (left <= 0 or not gpu) if has_best else (left <= 0 and len(self.candidates) >= _PATIENCE and not flying):
                break
            may_add = len(flying) < room and (left > 0 or len(self.candidates) < _PATIENCE)
            if (point := guide.propose() if may_add else None) is not None:
                self.candidates.append(candidate := Candidate(space.config(point)))
                self._start(candidate)
                if candidate.error is None:
                    guide.begin(point)
                    flying[candidate] = point
                    if point == space.start and self._sample:
                        self._first_fallbacks = _workers.fallbacks(self._sample)
                else:
                    guide.refuse(point)
            elif not flying:
                break
            deciding = [each for each in flying if each is self.candidates[0] or each in self._on_probation]
            awaited = deciding[:1] or list(flying)  # since their times say which of the others to prune
            done = self._finished(awaited, 0 if point is not None else left if has_best else None)
            if done and not self._gets_a_chance(done):
                self._conclude(done, flying.pop(done), guide)
                self._show(bar)
        self.candidates = [candidate for candidate in self.candidates if candidate not in flying]

    def _conclude(self, candidate: Candidate, point: Point, guide: Guide) -> None:
        if candidate.error is None:
            self._try(candidate)
            self._weed()
        first = self._twins.get(candidate, candidate)
        if first not in self._ran or (first in self._on_probation and not self._contends(first)):
            guide.refuse(point)
        else:
            guide.tell(point, first.latency)

    def _contends(self, candidate: Candidate, best: float | None = None) -> bool:
        return candidate.latency is not None and candidate.latency <= (best or self._best_time()) * _CONTENDING

    def _harmless(self) -> frozenset[str] | None:
        """The fallbacks of the contenders, or at first those of the start. Any will do, if that has failed."""
        if (best := self._best_time()) < math.inf:
            return frozenset().union(*(ids for each, ids in self._fallbacks.items() if self._contends(each, best)))
        return None if self.candidates[0].error else self._first_fallbacks

    def _gets_a_chance(self, candidate: Candidate) -> bool:
        """Whether it has gone to be compiled after all. It is pruned if one of its fallbacks has had its chances."""
        if candidate in self._rebuilt or (code := self._prepare(candidate)) is None:
            return False
        harmless = self._harmless()
        new = sorted(() if harmless is None else _workers.fallbacks(code) - harmless)
        if spent := next((each for each in new if self._chances[each] >= _CHANCES), None):
            candidate.error = Pruned(f"it has the fallback `{spent}`, which the fastest do without")
        elif candidate.digest not in self._by_digest and self.backend.device and (new or code._binary is None):
            self._chances.update(new)
            if new:
                self._on_probation.add(candidate)
            self._rebuilt.add(candidate)
            candidate.built = self._pool.submit(code.binary)
            return True
        return False

    def _traced(self, config: Config) -> ir.Program | None:
        try:
            return self.compile(config)._program
        except BackendError:
            raise
        except Exception:  # the search will say so, if it comes this way
            return None

    def _finished(self, flying: list[Candidate], seconds: float | None) -> Candidate | None:
        if all(candidate.built for candidate in flying):
            wait([candidate.built for candidate in flying if candidate.built], seconds, FIRST_COMPLETED)
        return next((each for each in flying if not each.built or each.built.done()), None)

    def _fastest(self) -> Candidate | None:
        return min((c for c in self._ran if c.latency is not None), key=lambda c: c.latency or 0, default=None)

    def _screen_program(self, candidate: Candidate) -> None:
        target = candidate.kernel._target or self.backend.target
        footprint = self._footprints[candidate] = Footprint.of(candidate.kernel._program, target)
        best = self._footprints[self._fastest() or next(iter(self._footprints))]
        if objection := footprint.objection(best, target, self.backend.sm_count):
            raise Pruned(objection)

    def _screen_code(self, candidate: Candidate, code: Specialisation) -> None:
        first = self._by_digest.setdefault(candidate.digest or _workers.digest(code), candidate)
        if first is not candidate:
            self._twins[candidate] = first
            raise Pruned(f"it has the same code as {first.name}")
        if self.backend.device and (best := self._fastest()):
            if objection := _footprint.spilling(code.binary(), self._ran[best].binary()):
                raise Pruned(objection)
        self._ran[candidate], self._fallbacks[candidate] = code, _workers.fallbacks(code)

    def _wanted(self) -> Wanted:
        return Wanted(frozenset(self._by_digest), self._harmless())

    def _time(self, job: Job, give_up_above: float) -> float:
        """Only the finalists need a close figure."""
        if self.backend.device is None:
            return super()._time(job, give_up_above)
        job.work()  # loads the code
        if (first := self._measure(job, 1)[0]) <= give_up_above:
            first = min(first, *self._measure(job, 2))
        if first > self.settings.timeout * 1e3:
            raise TimeoutError(f"a run takes longer than the timeout of {self.settings.timeout} s")
        if first > self._best_time() * _CONTENDING or not (runs := self._affordable(_RUNS, first)):
            return first
        return statistics.median(self._measure(job, runs))

    def _affordable(self, runs: int, milliseconds: float) -> int:
        share = self._marks.budget * 1e3 * _FINAL_SHARE / self.finalists
        return min(super()._affordable(runs, milliseconds), int(share / max(milliseconds, 1e-6)))

    def _rivals(self, findings: Findings) -> list[int]:
        return super()._rivals(findings)[:_RIVALS]

    def _surprises(self) -> list[Candidate]:
        """Much of any space does not fit, or is refused by the function."""
        return [c for c in super()._surprises() if c in self._ran or isinstance(c.error, InternalError)]
