"""Processes that lower and compile traced programs, since lowering holds the GIL.

A worker is a new interpreter that imports pytile alone: neither a fork, which CUDA and threads forbid, nor
multiprocessing's spawn, which would run the user's script again. Jobs and answers are pickles on its pipes.
Workers only save time. Whatever one fails to do, the caller does itself, and so meets any error at first hand.
"""

from __future__ import annotations

import io
import os
import pickle
import signal
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any, NamedTuple

from pytile import ir
from pytile.api.compiled import JITKernel
from pytile.backends.specialisation import Specialisation
from pytile.core.options import Options, Variant
from pytile.errors import CompileError
from pytile.irtools.grids import SM_COUNT
from pytile.irtools.printer import show
from pytile.runtime import nvrtc
from pytile.support import cache
from pytile.target import Target

_LENGTH = struct.Struct("<Q")
_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_GREETING = b"pytile worker\n"  # what comes before it was printed as the interpreter started
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Wanted(NamedTuple):
    """What is worth NVRTC's time, once it is lowered: code that is new, and has no `fallbacks` but these."""

    known: frozenset[str] = frozenset()
    fallbacks: frozenset[str] | None = None


class _Job(NamedTuple):
    """The last of the variants is the one that runs."""

    program: ir.Program
    target: Target
    variants: tuple[Variant, ...]
    options: Options
    nvrtc: tuple[int, int]
    wanted: Wanted


class _Answer(NamedTuple):
    codes: Sequence[Specialisation] = ()
    digest: str = ""
    error: CompileError | None = None


class Order(NamedTuple):
    """A kernel that a worker has in hand."""

    kernel: JITKernel
    program: ir.Program
    answer: Future[bytes]

    def collect(self) -> str:
        """Wait, and give the kernel its code. Gives that code's `digest`, or "" if the worker failed."""
        if not (data := self.answer.result()):
            return ""
        unpickler = _Unpickler(io.BytesIO(data))
        unpickler.shared = _shared(self.program)
        codes, found, error = unpickler.load()
        if error:
            raise error
        for code in codes:
            self.kernel._specialisations.setdefault((code.target, code.variant), code)
        return found


def digest(code: Specialisation) -> str:
    """Two configurations share it if lowering makes them one, as when it cuts the stages to those that fit."""
    return cache.key(code.source, show(code.program.body), repr(code.options))


def fallbacks(code: Specialisation) -> frozenset[str]:
    return frozenset(remark.id for remark in code.remarks if remark.fallback)


class Workers:
    """`count` processes, which start at once and run until `close`."""

    def __init__(self, count: int) -> None:
        self._threads = ThreadPoolExecutor(count, "pytile-worker")
        self._idle: SimpleQueue[subprocess.Popen[bytes] | None] = SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._lock, self._is_closed = threading.Lock(), False
        for _ in range(count):
            self._threads.submit(self._hire)

    def order(self, kernel: JITKernel, target: Target, variant: Variant, wanted: Wanted = Wanted()) -> Order | None:
        """Have a lazy kernel compiled for calls of that variant. None if it has been, or cannot be sent."""
        if kernel._sized_tiles or (kernel._shared and (target, variant) in kernel._shared._specialisations):
            return None
        kernel = kernel._shared or kernel
        program = kernel._signature(variant.wide).program
        variants = tuple(dict.fromkeys((Variant(wide=variant.wide), variant)))  # the first gives the outputs' shapes
        try:
            job = pickle.dumps(_Job(program, target, variants, kernel._options, nvrtc.version(), wanted))
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError):
            return None
        return Order(kernel, program, self._threads.submit(self._ask, job))

    def close(self) -> None:
        """Nothing is waited for but the end of the processes, so that Ctrl-C is prompt."""
        with self._lock:
            self._is_closed = True
            for process in self._processes:
                process.kill()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            with suppress(OSError), process:  # which closes its pipes, and waits
                pass

    def _hire(self) -> None:
        process = None
        with suppress(OSError, ValueError):
            with self._lock:
                if sys.executable and not getattr(sys, "frozen", False) and not self._is_closed:
                    self._processes.append(process := _start())
            if process and not any(line.endswith(_GREETING) for line in process.stdout or ()):
                process = None
        self._idle.put(process)

    def _ask(self, job: bytes) -> bytes:
        process = self._idle.get()
        try:
            if process and process.stdin and process.stdout:
                _send(process.stdin, job)
                return _receive(process.stdout)
        except (OSError, ValueError, EOFError):  # it has died, or has been closed
            pass
        finally:
            self._idle.put(process)
        return b""


def _start() -> subprocess.Popen[bytes]:
    flags = getattr(subprocess, "CREATE_NO_WINDOW", 0) | getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0)
    return subprocess.Popen(
        [sys.executable, "-c", _MAIN, *(folder for folder in sys.path if isinstance(folder, str))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ONE_THREAD,
        creationflags=flags,
    )


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(_LENGTH.pack(len(data)) + data)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes:
    if len(head := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(head)
        if len(data := pipe.read(length)) == length:
            return data
    raise EOFError


def _shared(program: ir.Program) -> list[object]:
    """What a call binds by identity. An answer names these by their positions, in place of holding copies."""
    return [program, *program.params, *program.sizes, *program.tensors, SM_COUNT]


class _Pickler(pickle.Pickler):
    positions: dict[int, int]

    def persistent_id(self, value: object) -> int | None:
        return self.positions.get(id(value))


class _Unpickler(pickle.Unpickler):
    shared: list[object]

    def persistent_load(self, position: Any) -> object:
        return self.shared[position]


def _do(job: _Job) -> bytes:
    if job.nvrtc != nvrtc.version():  # the caller has another, which some library loaded first
        return b""
    try:
        codes = [Specialisation(job.program, job.target, variant, job.options) for variant in job.variants]
        found, (known, allowed) = digest(codes[-1]), job.wanted
        if found not in known and (allowed is None or fallbacks(codes[-1]) <= allowed):
            codes[-1].binary()
        answer = _Answer(codes, found)
    except CompileError as error:
        answer = _Answer(error=error)
    pickler = _Pickler(data := io.BytesIO())
    pickler.positions = {id(value): at for at, value in enumerate(_shared(job.program))}
    pickler.dump(answer)
    return data.getvalue()


def serve() -> None:
    """A worker's life, which ends when its caller's end of the pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "nice"):
        os.nice(5)  # the caller is timing kernels
    with open(os.dup(1), "wb") as answers, suppress(EOFError):
        os.dup2(2, 1)
        answers.write(_GREETING)
        answers.flush()
        while True:
            job, answer = _receive(sys.stdin.buffer), b""
            with suppress(Exception):
                answer = _do(pickle.loads(job))
            _send(answers, answer)
