"""Compile every configuration, check it and time it.

Tracing holds the GIL, so it runs in the caller's thread. So does the lowering of a short list, while a pool of threads
runs NVRTC on what is ready; a long one goes to worker processes. Nothing is timed while another thread wants the GIL:
a launch that waited for it would leave the GPU idle between its events.
"""

from __future__ import annotations

import logging
import math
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
from pytile.autotuner._space import Config
from pytile.autotuner._workers import Order, Wanted, Workers
from pytile.backends.specialisation import Specialisation
from pytile.errors import BackendError, CompileError, Error, InternalError, KernelFault
from pytile.profiler import _clocks, _runs
from pytile.profiler._bench import PROBES
from pytile.profiler._clocks import Clock, Job
from pytile.profiler._referee import Referee, Verdict
from pytile.runtime import autograd
from pytile.testing._tolerances import Asked

_CLOSE = 1.05  # of the best time, within which a configuration is timed again
_ROUNDS = 3
_LONG_LIST, _FEW_CORES = 16, 4  # with fewer configurations or cores, workers do not repay their start
_MOST_WORKERS = 32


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

    @property
    def winner(self) -> Config:
        return self.trials[self.best].config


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


@dataclass(eq=False)
class Candidate:
    config: dict[str, Any]
    kernel: JITKernel = field(init=False)
    args: Sequence[Any] = ()
    effects: _runs.Effects | None = None
    built: Future[Any] | None = None
    order: Order | None = None
    digest: str = ""  # of its code, if a worker made that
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
    """`compile` traces a configuration, and gives a kernel that is not lowered yet. `supply` gives its arguments."""

    finalists = 4

    def __init__(
        self,
        name: str,
        configs: Sequence[Config],
        compile: Callable[[Config], JITKernel],
        supply: Callable[[JITKernel], Sequence[Any]],
        backend: backends.Backend,
        settings: Settings,
    ) -> None:
        self.name, self.compile, self.supply, self.backend, self.settings = name, compile, supply, backend, settings
        self.candidates = [Candidate(config) for config in configs]
        self._referee: Referee | None = None
        self._jury = None if settings.skip_check or settings.reference else Jury(settings.tolerances)
        self._resources = ExitStack()
        self._clock: Clock | None = None
        self._pool = ThreadPoolExecutor(_threads(), "pytile-nvrtc")
        self._workers: Workers | None = None
        self._sample: Specialisation | None = None  # has the target and the variant that these arguments call for

    def run(self) -> Findings:
        """Find the fastest configuration of those that are right."""
        _clocks.refuse_capture(self.backend.device)
        with self._resources as stack:
            stack.callback(self._pool.shutdown, wait=False, cancel_futures=True)  # so that Ctrl-C is prompt
            count, is_hidden = len(self.candidates) or None, not self.settings.progress
            bar = stack.enter_context(
                tqdm(total=count, desc=f"Compiling {self.name}", unit="config", disable=is_hidden)
            )
            self._try_all(bar)
            if self._workers:
                self._workers.close()
            self._weed()
            self._require_agreement()
            best = self._choose()
            bar.set_postfix_str(f"{best.latency:.4g} ms with {best.name}", refresh=False)
            ref_latency = self._time_reference(best)
        self.warn(self._skipped(self._surprises()), *self._notes(best))
        trials = tuple(Trial(c.config, c.latency, _reason(c.error) if c.error else "") for c in self.candidates)
        return Findings(self.candidates.index(best), trials, ref_latency)

    def upholds(self, findings: Findings) -> bool:
        """Whether the winner of an earlier search passes this one's check. Nothing is timed."""
        _clocks.refuse_capture(self.backend.device)
        trials = [findings.trials[at] for at in dict.fromkeys((findings.best, *self._rivals(findings)))]
        self.candidates = [Candidate(trial.config) for trial in trials]
        with self._pool:
            for candidate in self.candidates:
                self._start(candidate, screened=False)
            for candidate, trial in zip(self.candidates, trials):
                if candidate.error is None:
                    self._try(candidate, trial.latency)
        self._hear_jury()
        self._require_agreement()
        winner = self.candidates[0]
        if is_right := winner.error is None and not winner.verdict.roughness:
            self.warn(*self._notes(winner))
        return is_right

    def warn(self, *remarks: str) -> None:
        for remark in filter(None, remarks):
            logging.getLogger("pytile").warning("pytile: in tuning %s, %s", self.name, remark)

    def _notes(self, winner: Candidate) -> tuple[str, str]:
        return winner.verdict.note, self._jury.note(winner.name) if self._jury else ""

    def _try_all(self, bar: Any) -> None:
        if self.backend.device and len(self.candidates) >= _LONG_LIST and _threads() >= _FEW_CORES:
            self._hire()
        for candidate in self.candidates:
            self._start(candidate)
            bar.update()
        bar.set_description(f"Tuning {self.name}", refresh=False)
        bar.reset()
        for candidate in self.candidates:
            if candidate.error is None:
                self._try(candidate)
            self._show(bar)

    def _show(self, bar: Any) -> None:
        if (best := self._best_time()) < math.inf:
            bar.set_postfix_str(f"best {best:.4g} ms", refresh=False)
        bar.update()

    def _hire(self) -> int:
        """Start workers, and say how many. Where there are cores to spare, the caller keeps one."""
        count = min(_threads() - (_threads() > _FEW_CORES), _MOST_WORKERS)
        self._workers = Workers(count)
        self._resources.callback(self._workers.close)
        return count

    def _screen_program(self, candidate: Candidate) -> None:
        """Raise CompileError if it is not worth lowering. Whatever is listed is."""

    def _screen_code(self, candidate: Candidate, code: Specialisation) -> None:
        """Or not worth running."""

    def _wanted(self) -> Wanted:
        """The code that `_screen_code` might accept."""
        return Wanted()

    def _rivals(self, findings: Findings) -> list[int]:
        return [at for at, trial in enumerate(findings.trials) if trial.latency is not None and self._jury]

    def _surprises(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.error]

    def _start(self, candidate: Candidate, screened: bool = True) -> None:
        try:
            kernel = candidate.kernel = self.compile(candidate.config)
            if screened:
                self._screen_program(candidate)
            if self._workers and (like := self._sample):
                candidate.order = self._workers.order(kernel, like.target, like.variant, self._wanted())
            if not candidate.order:
                kernel._usual()
        except BackendError:
            raise
        except Exception as error:  # a factory may refuse a configuration in its own way, as with an assert
            candidate.error = error
            return
        candidate.args = self.supply(kernel)
        if candidate.order:
            candidate.built = candidate.order.answer
        elif (code := self._prepare(candidate)) is None:
            return
        elif self.backend.runs_cuda:
            code.source  # noqa: B018 (printing holds the GIL too)
            candidate.built = self._pool.submit(backends.build, code, self.backend)
        candidate.effects = _runs.Effects.of(kernel._program, candidate.args)

    def _prepare(self, candidate: Candidate) -> Specialisation | None:
        """The code for its arguments; or None, and it has an error."""
        try:
            if order := candidate.order:
                candidate.order = None
                candidate.digest = order.collect()
            with autograd.suspended():
                self._sample = candidate.kernel._prepare(candidate.args)[-1]
            return self._sample
        except BackendError:
            raise
        except Error as error:
            candidate.error = error
            return None

    def _try(self, candidate: Candidate, known_latency: float | None = None) -> None:
        if (code := self._prepare(candidate)) is None:
            return
        referee = self._referee_of(candidate)  # the reference's errors are no fault of the configuration
        try:
            if candidate.built:
                candidate.built.result()
            if known_latency is None:
                self._screen_code(candidate, code)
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

    def _referee_of(self, candidate: Candidate) -> Referee | None:
        if self.settings.reference is None or self.settings.skip_check:
            return None
        if self._referee is None or not _are_same(self._referee.args, candidate.args):
            program = candidate.kernel._program
            self._referee = Referee(self.settings.reference, program, candidate.args, self._effects_on(candidate.args))
        return self._referee

    def _effects_on(self, args: Sequence[Any]) -> _runs.Effects:
        """A configuration may lack a store altogether, as when none of its blocks fits."""
        return _runs.Effects.joined(c.effects for c in self.candidates if c.effects and _are_same(c.args, args))

    def _check(self, candidate: Candidate, referee: Referee | None) -> None:
        if self._jury:
            self._jury.hear(candidate.name, candidate.kernel, candidate.args, self._effects_on(candidate.args))
        elif referee and self.settings.check:
            referee.check_by_hand(candidate.kernel, self.settings.check)
        elif referee:
            candidate.verdict = referee.check(candidate.kernel, self.settings.tolerances)

    def _weed(self) -> None:
        """Skip the configurations that the others show to be wrong."""
        self._hear_jury()
        self._skip_the_rough()

    def _standing(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.latency is not None]

    def _hear_jury(self) -> None:
        standing = {candidate: candidate.name for candidate in self._standing()} if self._jury else {}
        verdicts = self._jury.verdicts(set(standing.values())) if self._jury else {}
        for candidate, name in standing.items():
            if reason := verdicts.get(name):
                candidate.latency, candidate.error = None, AssertionError(reason)

    def _require_agreement(self) -> None:
        standing = self._standing()
        if self._jury and (dispute := self._jury.dispute({candidate.name for candidate in standing})):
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

    def _choose(self) -> Candidate:
        """A GPU's clock drifts as it warms, so those that came close are timed again, in turns."""
        fastest = sorted(self._standing(), key=lambda c: c.latency or 0)[: self.finalists]
        close = [c for c in fastest if (c.latency or 0) <= self._best_time() * _CLOSE]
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

    def _time_reference(self, best: Candidate) -> float | None:
        if self.settings.reference is None:
            return None
        with _runs.repeatable_function(self.settings.reference, self._effects_on(best.args), best.args) as job:
            if job.ordinal is not None and self.backend.device:
                return self._time(job, self._best_time())
            with _clocks.clock("wall", None) as wall:
                return wall(job, 1)[0]

    def _skipped(self, skipped: list[Candidate]) -> str:
        """Each reason once, under the configurations that met it."""
        groups: dict[str, list[str]] = {}
        for candidate in skipped:
            if candidate.error:
                groups.setdefault(_reason(candidate.error), []).append(candidate.name)
        lines = [f"skipped {len(skipped)} of {len(self.candidates)} configurations:"]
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
        skipped = self._skipped(self._surprises() or self.candidates[: self.finalists])
        return CompileError(f"no configuration of {self.name} works; {skipped}{cure}", loc)
