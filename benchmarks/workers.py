"""The processes that run the jobs: all at once to compile, and then one at a time to measure.

A rehearsal is a job run with nothing timed. It leaves the kernels compiled in its process, where the job is then
measured. A job that hangs or spoils its CUDA context costs that process, and the others take over its work.
"""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import os
import queue
import sys
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import Job, Table

COMPILING_SECONDS = 90  # the most that a job may take when it compiles,
MEASURING_SECONDS = 10  # and when it does not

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
        seconds = MEASURING_SECONDS if place in self.rehearsed else COMPILING_SECONDS
        result, usable = Failure("stopped", f"it gave no answer in {seconds} s"), False
        try:
            self._pipe.send((place, rehearsal))
            if self._pipe.poll(seconds):
                result, usable = self._pipe.recv()
        except (EOFError, OSError):
            result = Failure("failed", "its process died")
        if not usable:
            self.stop()
        elif rehearsal and not isinstance(result, Failure):
            self.rehearsed.add(place)
        return result

    def stop(self) -> None:
        self.alive = False
        self._process.kill()
        self._process.join()


class Workers:
    """Processes that share their compilers' caches, and one with caches of its own for the cold tables."""

    def __init__(self, caches: Path, modules: Sequence[str]) -> None:
        self._caches, self._modules = caches, modules
        self._warm: list[_Worker] = []
        self._cold: _Worker | None = None
        self._fatal: dict[Place, object] = {}  # the rehearsals that cost a process, which are not tried again

    def rehearse(self, places: Sequence[Place], count: int) -> None:
        """Compile for these jobs in `count` processes. When this returns, the GPU is idle."""
        ahead = [place for place in places if not place.table().cold]
        if len(ahead) < len(places):
            self._cold_worker()  # which starts meanwhile
        team = [self._hire() for _ in range(min(count, len(ahead)))]
        waiting: queue.SimpleQueue[Place | None] = queue.SimpleQueue()
        for place in [*ahead, *[None] * len(team)]:
            waiting.put(place)

        def keep_busy(worker: _Worker) -> None:
            while worker.alive and (place := waiting.get()):
                result = worker.run(place, rehearsal=True)
                if not worker.alive:
                    self._fatal[place] = result

        with ThreadPoolExecutor(count) as threads:
            list(threads.map(keep_busy, team))

    def measure(self, place: Place) -> object:
        """A job's result, or a Failure. Nothing else runs meanwhile."""
        if place in self._fatal:
            return self._fatal[place]
        if place.table().cold:
            return self._cold_worker().run(place)
        living = [worker for worker in self._warm if worker.alive] or [self._hire()]
        worker = next((worker for worker in living if place in worker.rehearsed), living[0])
        if place not in worker.rehearsed and isinstance(result := worker.run(place, rehearsal=True), Failure):
            return result
        return worker.run(place)

    def close(self) -> None:
        for worker in filter(None, [*self._warm, self._cold]):
            worker.stop()

    def _hire(self) -> _Worker:
        self._warm.append(_Worker(self._caches / "warm", self._modules, TORCHINDUCTOR_COMPILE_THREADS="1"))
        return self._warm[-1]

    def _cold_worker(self) -> _Worker:
        if self._cold is None or not self._cold.alive:
            self._cold = _Worker(self._caches / "cold", self._modules)
        return self._cold
