"""Compile every configuration, check it and time it.

Tracing and lowering hold the GIL, so they run in the caller's thread, one after another, while a pool of
threads runs NVRTC on what is ready. Timing starts when lowering has ended: a launch that waited for the
GIL would leave the GPU idle between its events.
"""

from __future__ import annotations

import logging
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from pytile import backends
from pytile.api.compiled import JITKernel
from pytile.autotuner._jury import Jury
from pytile.errors import BackendError, CompileError, Error, InternalError, KernelFault
from pytile.profiler import _clocks, _runs
from pytile.profiler._bench import PROBES
from pytile.profiler._clocks import Clock, Job
from pytile.profiler._referee import Referee, Verdict
from pytile.runtime import autograd
from pytile.testing._tolerances import Asked

_CLOSE = 1.05  # of the best time, within which a configuration is timed again
_FINALISTS, _ROUNDS = 4, 3


class Trial(NamedTuple):
    """One configuration's time in milliseconds; or None, and the reason why it was skipped."""

    config: dict[str, Any]
    latency: float | None
    reason: str = ""


class Findings(NamedTuple):
    """`best` is a position in `trials`."""

    best: int
    trials: tuple[Trial, ...]
    ref_latency: float | None


@dataclass(frozen=True)
class Settings:
    """How configurations are checked and timed. `autotune` describes each."""

    warmup: int
    rep: int
    timeout: float
    reference: Callable[..., Any] | None
    check: Callable[..., Any] | None
    skip_check: bool
    tolerances: Asked
    give_up_factor: float
    clock: str
    progress: bool


@dataclass
class _Candidate:
    config: dict[str, Any]
    kernel: JITKernel = field(init=False)
    args: Sequence[Any] = ()
    effects: _runs.Effects | None = None
    built: Future[Any] | None = None
    latency: float | None = None
    error: Exception | None = None
    verdict: Verdict = Verdict()

    @property
    def name(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.config.items())


def _reason(error: Exception) -> str:
    if not isinstance(error, Error):
        return f"{type(error).__name__}: {error}".rstrip(": ")
    return error.message + (f" ({os.path.basename(error.loc.file)}, line {error.loc.line})" if error.loc else "")


def _are_same(args: Sequence[Any], others: Sequence[Any]) -> bool:
    return [*map(id, args)] == [*map(id, others)]


def _threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Search:
    """`compile` makes the kernel of the configuration at a position, and `supply` gives a kernel's arguments."""

    def __init__(
        self,
        name: str,
        configs: Sequence[dict[str, Any]],
        compile: Callable[[int], JITKernel],
        supply: Callable[[JITKernel], Sequence[Any]],
        backend: backends.Backend,
        settings: Settings,
    ) -> None:
        self.name, self.compile, self.supply, self.backend, self.settings = name, compile, supply, backend, settings
        self.candidates = [_Candidate(config) for config in configs]
        self._referee: Referee | None = None
        self._jury = None if settings.skip_check or settings.reference else Jury(settings.tolerances)
        self._resources = ExitStack()
        self._clock: Clock | None = None

    def run(self) -> Findings:
        """Find the fastest configuration of those that are right."""
        _clocks.refuse_capture(self.backend.device)
        count, pool = len(self.candidates), ThreadPoolExecutor(_threads(), "pytile-nvrtc")
        with self._resources as stack:
            stack.callback(pool.shutdown, wait=False, cancel_futures=True)  # so that Ctrl-C is prompt
            bar = tqdm(total=count, desc=f"Compiling {self.name}", unit="config", disable=not self.settings.progress)
            stack.enter_context(bar)
            for at, candidate in enumerate(self.candidates):
                self._start(at, candidate, pool)
                bar.update()
            bar.set_description(f"Tuning {self.name}", refresh=False)
            bar.reset()
            for candidate in self.candidates:
                if candidate.error is None:
                    self._try(candidate)
                if candidate.latency is not None:
                    bar.set_postfix_str(f"best {self._best_time():.4g} ms", refresh=False)
                bar.update()
            self._hear_jury()
            self._skip_the_rough()
            best = self._choose()
            bar.set_postfix_str(f"{best.latency:.4g} ms with {best.name}", refresh=False)
            ref_latency = self._time_reference(best)
        self.warn(self._skipped(), *self._notes(best))
        trials = tuple(Trial(c.config, c.latency, _reason(c.error) if c.error else "") for c in self.candidates)
        return Findings(next(at for at, each in enumerate(self.candidates) if each is best), trials, ref_latency)

    def upholds(self, findings: Findings) -> bool:
        """Whether the winner of an earlier search passes this one's check. Nothing is timed."""
        _clocks.refuse_capture(self.backend.device)
        rivals = [at for at, trial in enumerate(findings.trials) if trial.latency is not None and self._jury]
        chosen = {at: self.candidates[at] for at in (findings.best, *rivals)}
        with ThreadPoolExecutor(_threads(), "pytile-nvrtc") as pool:
            for at, candidate in chosen.items():
                self._start(at, candidate, pool)
            for at, candidate in chosen.items():
                if candidate.error is None:
                    self._try(candidate, findings.trials[at].latency)
        self._hear_jury()
        winner = chosen[findings.best]
        if is_right := winner.error is None and not winner.verdict.roughness:
            self.warn(*self._notes(winner))
        return is_right

    def warn(self, *remarks: str) -> None:
        for remark in filter(None, remarks):
            logging.getLogger("pytile").warning("pytile: in tuning %s, %s", self.name, remark)

    def _notes(self, winner: _Candidate) -> tuple[str, str]:
        return winner.verdict.note, self._jury.note(winner.name) if self._jury else ""

    def _start(self, at: int, candidate: _Candidate, pool: ThreadPoolExecutor) -> None:
        try:
            candidate.kernel = self.compile(at)
        except BackendError:
            raise
        except Exception as error:  # a factory may refuse a configuration in its own way, as with an assert
            candidate.error = error
            return
        candidate.args = self.supply(candidate.kernel)
        try:
            with autograd.suspended():
                *_, backend, code = candidate.kernel._prepare(candidate.args)
        except BackendError:
            raise
        except Error as error:
            candidate.error = error
            return
        candidate.effects = _runs.Effects.of(candidate.kernel._program, candidate.args)
        if backend.runs_cuda:
            code.source  # noqa: B018 (printing holds the GIL too)
            candidate.built = pool.submit(backends.build, code, backend)

    def _try(self, candidate: _Candidate, known_latency: float | None = None) -> None:
        referee = self._referee_of(candidate)  # the reference's errors are no fault of the configuration
        try:
            if candidate.built:
                candidate.built.result()
            self._check(candidate, referee)
            if known_latency is not None:
                candidate.latency = known_latency
                return
            with _runs.repeatable(candidate.kernel, candidate.args) as job:
                candidate.latency = self._time(job, self._best_time() * self.settings.give_up_factor)
        except KernelFault as error:
            if not self._survived():
                error.message += f". The configuration in hand was {candidate.name}"
                raise
            candidate.error = error
        except (AssertionError, CompileError, InternalError, TimeoutError) as error:
            candidate.error = error

    def _survived(self) -> bool:
        """A failed assertion leaves a GPU usable. After any other fault, every call fails."""
        try:
            if gpu := self.backend.device:
                with gpu.current():
                    gpu.synchronize()
        except KernelFault:
            return False
        return True

    def _referee_of(self, candidate: _Candidate) -> Referee | None:
        if self.settings.reference is None or self.settings.skip_check:
            return None
        if self._referee is None or not _are_same(self._referee.args, candidate.args):
            program = candidate.kernel._program
            self._referee = Referee(self.settings.reference, program, candidate.args, self._effects_on(candidate.args))
        return self._referee

    def _effects_on(self, args: Sequence[Any]) -> _runs.Effects:
        """A configuration may lack a store altogether, as when none of its blocks fits."""
        return _runs.Effects.joined(c.effects for c in self.candidates if c.effects and _are_same(c.args, args))

    def _check(self, candidate: _Candidate, referee: Referee | None) -> None:
        if self._jury:
            self._jury.hear(candidate.name, candidate.kernel, candidate.args, self._effects_on(candidate.args))
        elif referee and self.settings.check:
            referee.check_by_hand(candidate.kernel, self.settings.check)
        elif referee:
            candidate.verdict = referee.check(candidate.kernel, self.settings.tolerances)

    def _hear_jury(self) -> None:
        """Skip the configurations that the others show to be wrong. Those that are left must agree."""
        if self._jury is None:
            return
        standing = [candidate for candidate in self.candidates if candidate.latency is not None]
        names = {candidate.name for candidate in standing}
        verdicts = self._jury.verdicts(names)
        for candidate in standing:
            if reason := verdicts.get(candidate.name):
                candidate.latency, candidate.error = None, AssertionError(reason)
        if dispute := self._jury.dispute(names - verdicts.keys()):
            raise CompileError(
                f"the configurations of {self.name} disagree; give autotune a ref_prog, so that it can tell which are "
                f"right; a larger atol, if this is only rounding; or skip_check=True, if they are meant to. {dispute}",
                standing[0].kernel._program.loc,
            )

    def _skip_the_rough(self) -> None:
        """One configuration that matches the reference closely shows that the others' errors are their own."""
        if close := next((c for c in self.candidates if c.latency is not None and c.verdict.roughness == ""), None):
            for candidate in self.candidates:
                if rough := candidate.verdict.roughness:
                    candidate.latency, candidate.error = None, AssertionError(f"unlike {close.name}, in {rough}")

    def _measure(self, job: Job, runs: int) -> list[float]:
        if self._clock is None:
            self._clock = self._resources.enter_context(_clocks.clock(self.settings.clock, job.ordinal, job.stream))
        return self._clock(job, runs) if runs else []

    def _time(self, job: Job, give_up_above: float) -> float:
        settings = self.settings
        if self.backend.device is None:  # such a time says nothing of a GPU's, so one run is enough
            return self._measure(job, 1)[0]
        job.work()  # loads the code
        first = min(self._measure(job, PROBES))
        if first > give_up_above:
            return first
        if first > settings.timeout * 1e3:
            raise TimeoutError(f"a run takes longer than the timeout of {settings.timeout} s")
        self._measure(job, self._affordable(settings.warmup, first))
        return statistics.median(self._measure(job, max(self._affordable(settings.rep, first), 1)))

    def _affordable(self, runs: int, milliseconds: float) -> int:
        """As many of the runs as the timeout leaves room for."""
        wanted = (self.settings.warmup + self.settings.rep) * max(milliseconds, 1e-6)
        return int(runs * min(self.settings.timeout * 1e3 / wanted, 1))

    def _best_time(self) -> float:
        return min((c.latency for c in self.candidates if c.latency is not None), default=float("inf"))

    def _choose(self) -> _Candidate:
        """A GPU's clock drifts as it warms, so those that came close are timed again, in turns."""
        close = [c for c in self.candidates if c.latency is not None and c.latency <= self._best_time() * _CLOSE]
        close = sorted(close, key=lambda c: c.latency or 0)[:_FINALISTS]
        if not close:
            raise self._failure()
        if len(close) > 1 and self.backend.device:
            runs = max(self._affordable(self.settings.rep, self._best_time()) // _ROUNDS, 1)
            times: list[list[float]] = [[] for _ in close]
            for candidate, column in list(zip(close, times)) * _ROUNDS:
                with _runs.repeatable(candidate.kernel, candidate.args) as job:
                    column += self._measure(job, runs)
            for candidate, column in zip(close, times):
                candidate.latency = statistics.median(column)
        return min(close, key=lambda c: c.latency or 0)

    def _time_reference(self, best: _Candidate) -> float | None:
        if self.settings.reference is None:
            return None
        with _runs.repeatable_function(self.settings.reference, self._effects_on(best.args), best.args) as job:
            if job.ordinal is not None and self.backend.device:
                return self._time(job, self._best_time())
            with _clocks.clock("wall", None) as wall:
                return wall(job, 1)[0]

    def _skipped(self) -> str:
        """Each reason once, under the configurations that met it."""
        groups: dict[str, list[str]] = {}
        for candidate in self.candidates:
            if candidate.error:
                groups.setdefault(_reason(candidate.error), []).append(candidate.name)
        lines = [f"skipped {sum(map(len, groups.values()))} of {len(self.candidates)} configurations:"]
        for reason, names in groups.items():
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            lines += [f"  {names[0]}{more}", *(f"    {line}" for line in reason.splitlines())]
        return "\n".join(lines) if groups else ""

    def _failure(self) -> Exception:
        """A mistake that has nothing to do with the configuration is shown as it is."""
        errors = [candidate.error for candidate in self.candidates if candidate.error]
        if len(set(map(_reason, errors))) == 1 and not isinstance(errors[0], AssertionError):
            return errors[0]
        loc = getattr(errors[0], "loc", None)
        may_be_rounding = any("atol=" in _reason(error) for error in errors)
        cure = "\nIf the differences are only rounding, as in a sum that cancels, give a larger atol" * may_be_rounding
        return CompileError(f"no configuration of {self.name} works; {self._skipped()}{cure}", loc)
