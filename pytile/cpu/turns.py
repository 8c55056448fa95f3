"""Coroutines for the interpreter: jobs that take turns, in a fixed order, and switch only where one waits.

Each job has a Python thread, for its stack alone: no two ever run at once.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from pytile.errors import KernelFault

Job = Callable[[], object]
_IDLE_ROUNDS = 3  # of all the jobs, in which none does anything new, before they are held to be stuck


class _Cancelled(BaseException):
    """Unwinds a job once another has failed."""


class _Task:
    def __init__(self, job: Job, main: Callable[[_Task], None]) -> None:
        self.job, self.done = job, False
        self.is_ready: Callable[[], bool] = lambda: True
        self.complaint: Callable[[], KernelFault] | None = None
        self.go = threading.Semaphore(0)
        self.thread = threading.Thread(target=main, args=(self,), name="pytile interpreter", daemon=True)


class Turns:
    """One set of jobs. `run` is for its owner, and the other methods are for the jobs."""

    def __init__(self) -> None:
        self._tasks: deque[_Task] = deque()  # the first is running
        self._local = threading.local()
        self._yielded = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._cancelled = False
        self._idle_turns = 0

    def run(self, jobs: Iterable[Job]) -> None:
        """Run the jobs to their ends. Raise the first error, or the complaints if all of them wait for ever."""
        try:
            self.start(jobs)
            while self._tasks:
                self._choose().go.release()
                self._yielded.acquire()
                if self._error is not None:
                    raise self._error
                if self._tasks[0].done:
                    self._tasks.popleft().thread.join()
                    self.progress()
                else:
                    self._tasks.rotate(-1)
        finally:
            # The jobs write to the caller's arrays, so they must have ended before any exception leaves.
            self._cancelled = True
            while self._tasks:
                task = self._tasks.popleft()
                task.go.release()
                task.thread.join()

    def wait(self, is_ready: Callable[[], bool], complaint: Callable[[], KernelFault] | None = None) -> None:
        """Let the others run until `is_ready`. `complaint` says what is wrong if that time never comes."""
        if not is_ready():
            self._switch(is_ready, complaint)

    def give_way(self, idle: bool) -> bool:
        """Let each of the others have a turn. The result is False once all that can run have long been `idle`."""
        self._idle_turns += idle
        if len(self._tasks) > 1:
            self._switch(lambda: True, None)
        return self._idle_turns <= _IDLE_ROUNDS * len(self._tasks)

    def progress(self) -> None:
        """A job has done something new."""
        self._idle_turns = 0

    def together(self, jobs: Iterable[Job]) -> None:
        """Start more jobs, and wait for them."""
        tasks = self.start(jobs)
        self.wait(lambda: all(task.done for task in tasks))

    def check(self) -> None:
        """A job that may run for long calls this now and then, so that Ctrl-C can stop it."""
        if self._cancelled:
            raise _Cancelled

    def start(self, jobs: Iterable[Job]) -> list[_Task]:
        """Start more jobs. Each first runs when all those before it have had a turn."""
        tasks = [_Task(job, self._main) for job in jobs]
        for task in tasks:
            task.thread.start()
            self._tasks.append(task)
        return tasks

    def _switch(self, is_ready: Callable[[], bool], complaint: Callable[[], KernelFault] | None) -> None:
        task = self._local.task
        task.is_ready, task.complaint = is_ready, complaint
        self._yielded.release()
        task.go.acquire()
        self.check()

    def _main(self, task: _Task) -> None:
        self._local.task = task
        try:
            task.go.acquire()
            self.check()
            with np.errstate(all="ignore"):  # each thread has its own setting
                task.job()
        except BaseException as error:
            self._error = self._error or error
        task.done = True
        self._yielded.release()

    def _choose(self) -> _Task:
        for _ in range(len(self._tasks)):
            if self._tasks[0].is_ready():
                return self._tasks[0]
            self._tasks.rotate(-1)
        first, *others = (task.complaint() for task in self._tasks if task.complaint)
        lines = [f"line {fault.loc.line}: {fault.message}" if fault.loc else fault.message for fault in others]
        raise KernelFault("\nAlso stuck, on ".join([f"deadlock: {first.message}", *lines]), first.loc)
