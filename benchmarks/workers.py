"""The processes that run the jobs: all at once to compile, and then one at a time to measure.

A rehearsal is a job run with nothing timed. It leaves the kernels compiled in its process, where the job is then
measured. A job that hangs or spoils its CUDA context costs that process, and the others take over its work.
"""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import Job, Peer, Table

JOB_SECONDS = 120  # the most that a job may take, with its compiling
PEER_SECONDS = 10  # and the most that a peer may take once it is compiled

rehearsing = False  # whether this process is running a job only to compile, beside others


class WrongResult(AssertionError):
    """A check before a timing failed."""


class Failure(NamedTuple):
    word: str  # which stands in the table
    reason: str

    def __str__(self) -> str:
        return self.word


class Place(NamedTuple):
    """Where a job is. Jobs are closures, so each process makes its own."""

    module: str
    title: str
    row: str
    position: int

    def table(self) -> Table:
        return tables_of(self.module)[self.title]

    def job(self) -> Job:
        return self.table().rows[self.row][self.position]


@functools.cache
def tables_of(module: str) -> dict[str, Table]:
    return {table.title: table for table in importlib.import_module(module).report()}


def _attempt(place: Place) -> object:
    try:
        if rehearsing:
            (place.table().cold or place.job())()
            return None
        return place.job()()
    except WrongResult as error:
        return Failure("wrong", str(error))
    except Exception:
        return Failure("failed", traceback.format_exc(limit=-6))


def _released() -> bool:
    """Wait for the GPU, and leave its memory to other processes. Tells whether the context can still be used."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        except RuntimeError:
            return False
    return True


def _serve(pipe: Any, environment: dict[str, str], modules: Sequence[str]) -> None:
    global rehearsing
    os.environ.update(environment)
    os.dup2(2, 1)  # what a compiler prints stays out of the tables
    for module in modules:
        tables_of(module)
    while True:
        place, rehearsing = pipe.recv()
        pipe.send((_attempt(place), _released()))


class _Worker:
    def __init__(self, caches: Path, modules: Sequence[str], **environment: str) -> None:
        for compiler in ("PYTILE", "TRITON", "TORCHINDUCTOR", "TILELANG"):
            environment[f"{compiler}_CACHE_DIR"] = str(caches / compiler)
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(far_end, environment, modules))
        self._process.start()
        far_end.close()
        self.rehearsed: set[Place] = set()
        self.alive = True

    def run(self, place: Place, rehearsal: bool = False) -> object:
        seconds = PEER_SECONDS if isinstance(place.job(), Peer) and not rehearsal else JOB_SECONDS
        result, usable = Failure("stopped", f"it gave no answer in {seconds} s"), False
        try:
            self._pipe.send((place, rehearsal))
            if self._pipe.poll(seconds):
                result, usable = self._pipe.recv()
        except (EOFError, OSError):
            result = Failure("failed", "its process died")
        if not usable:
            self.stop()
            return result if isinstance(result, Failure) else Failure("failed", "it left CUDA unusable")
        if rehearsal and not isinstance(result, Failure):
            self.rehearsed.add(place)
        return result

    def stop(self) -> None:
        self.alive = False
        self._process.kill()
        self._process.join()


class Workers:
    """Up to `count` processes that share their compilers' caches, and one with its own for the cold tables."""

    def __init__(self, caches: Path, places: Sequence[Place], count: int) -> None:
        self._caches, self._count = caches, count
        self._modules = list(dict.fromkeys(place.module for place in places))
        self._unmeasured = dict.fromkeys(places)
        self._warm: list[_Worker] = []
        self._cold: _Worker | None = None
        self._failures: dict[Place, Failure] = {}  # of rehearsals

    def rehearse(self) -> None:
        """Compile, in parallel, for each job that no living process is ready for. The GPU is idle afterwards."""
        wanted = [place for place in self._unmeasured if place not in self._failures and not self._ready_for(place)]
        cold = deque(place for place in wanted if place.table().cold)
        warm = deque(place for place in wanted if not place.table().cold)
        self._warm = [worker for worker in self._warm if worker.alive]
        if not self._warm:
            hires = range(min(self._count, len(warm)))
            self._warm = [_Worker(self._caches, self._modules, TORCHINDUCTOR_COMPILE_THREADS="1") for _ in hires]
        if cold and not (self._cold and self._cold.alive):
            self._cold = _Worker(Path(tempfile.mkdtemp(dir=self._caches)), self._modules)
        shifts = [(worker, warm) for worker in self._warm] + ([(self._cold, cold)] if self._cold else [])
        with ThreadPoolExecutor(self._count + 1) as threads:
            list(threads.map(lambda shift: self._work_through(*shift), shifts))

    def _work_through(self, worker: _Worker, waiting: deque[Place]) -> None:
        with suppress(IndexError):  # of the empty queue, which other threads share
            while worker.alive:
                place = waiting.popleft()
                if isinstance(result := worker.run(place, rehearsal=True), Failure):
                    self._failures[place] = result

    def _ready_for(self, place: Place) -> _Worker | None:
        workers = filter(None, [*self._warm, self._cold])
        return next((worker for worker in workers if worker.alive and place in worker.rehearsed), None)

    def measure(self, place: Place) -> object:
        """A job's result, or a Failure. Nothing else runs meanwhile."""
        if place in self._failures and "out of memory" in self._failures[place].reason.lower():
            del self._failures[place]  # there may be enough, now that the others are idle
        while place not in self._failures and not self._ready_for(place):
            self.rehearse()
        del self._unmeasured[place]
        return worker.run(place) if (worker := self._ready_for(place)) else self._failures[place]

    def close(self) -> None:
        for worker in filter(None, [*self._warm, self._cold]):
            worker.stop()
