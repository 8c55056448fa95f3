"""The long fuzz run: `python -m tests.fuzz.run --backend emulate --programs 10000 --jobs 16`.

Program number n of a seed is always the same. Workers are separate processes. One that dies or hangs is
replaced, and so is one that has failed on the GPU, where a fault spoils the context.
"""

import argparse
import hashlib
import multiprocessing
import multiprocessing.connection
import os
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from . import case, invalid, shapes, valid

_PAST_A_LIMIT = "refused as past a limit"
_PATIENCE = 120  # seconds that one program may take


def generate(options, number):
    kind = invalid if options.invalid else shapes if options.shapes else valid
    program = kind.program(random.Random(f"{options.seed}/{number}").randint)
    if not options.arch:
        return program
    return program._replace(source=re.sub(r"(?m)^ARCH = .*", f"ARCH = {options.arch!r}", program.source))


def attempt(program, options):
    """Check one program. Returns what it reached."""
    if options.invalid:
        return {invalid.check(program.source)}
    if options.shapes:
        return shapes.check(program.source, "interpret" if options.backend == "python" else options.backend)
    reached = set()
    if options.backend == "python" or options.python:
        if case.runs_as_python(program):
            reached.add("checked against plain Python")
            case.check(program.source, "python")
        elif options.backend == "python":
            return None
    return reached if options.backend == "python" else reached | case.check(program.source, options.backend)


def signature(error):
    """What failures of one kind have in common."""
    first = re.sub(r"`[^`]*`|-?\d+", "_", (str(error).splitlines() or [""])[0])
    return f"{type(error).__name__}: {first[:110]}"


def _work(pipe, options):
    warnings.simplefilter("ignore", SyntaxWarning)  # Python itself objects to some of the invalid programs
    while True:
        program = generate(options, pipe.recv())
        try:
            pipe.send((program, attempt(program, options), None))
        except Exception as error:
            failure = signature(error), traceback.format_exc(-4)
            pipe.send((program, {_PAST_A_LIMIT}, None) if case.is_limit(error) else (program, None, failure))


class _Worker:
    def __init__(self, options):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, options), daemon=True)
        self.process.start()
        theirs.close()

    def give(self, number):
        self.number, self.deadline = number, time.monotonic() + _PATIENCE
        self.pipe.send(number)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _outcomes(options):
    """(number, program, what it reached, failure) for each program, as they finish."""
    numbers, end = iter(range(options.first, options.first + options.programs)), time.monotonic() + options.seconds
    idle, busy = [], []
    try:
        while True:
            while len(busy) < options.jobs and time.monotonic() < end and (number := next(numbers, None)) is not None:
                busy.append(idle.pop() if idle else _Worker(options))
                busy[-1].give(number)
            if not busy:
                return
            ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
            for worker in [w for w in busy if w.pipe in ready or time.monotonic() > w.deadline]:
                busy.remove(worker)
                try:
                    outcome = worker.pipe.recv() if worker.pipe in ready else None
                except (EOFError, ConnectionError):
                    outcome = None
                if outcome is None or (outcome[2] and options.backend == "cuda"):
                    worker.stop()
                else:
                    idle.append(worker)
                lost = "the worker died" if worker.pipe in ready else f"no result in {_PATIENCE} seconds"
                yield worker.number, *(outcome or (generate(options, worker.number), None, (lost, lost)))
    finally:
        for worker in idle + busy:
            worker.stop()


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.run", description=__doc__.splitlines()[0])
    add = parser.add_argument
    rivals = "emulate", "cuda", "python", "nvrtc"
    add("--backend", choices=rivals, default="emulate", help="what the interpreter must equal; nvrtc only compiles")
    add("--python", action="store_true", help="compare with plain Python as well")
    add("--invalid", action="store_true", help="generate invalid programs and arguments instead")
    add("--shapes", action="store_true", help="compare sizes that are read at launch with constant ones instead")
    add("--arch", help="the architecture of every program, in place of the one that it draws")
    add("--programs", type=int, default=1000, help="how many to generate")
    add("--seed", type=int, default=0)
    add("--first", type=int, default=0, help="the number of the first program")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--seconds", type=float, default=float("inf"), help="start no program after this long")
    add("--failures", type=Path, default=Path("fuzz-failures"), help="the folder for programs that fail")
    options = parser.parse_args(argv)

    started, passed, reached, failures = time.monotonic(), set(), Counter(), {}
    with tempfile.TemporaryDirectory(prefix="pytile-fuzz-") as cache:
        os.environ.setdefault("PYTILE_CACHE_DIR", cache)
        os.environ.update(PYTILE_VERIFY="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        for number, program, paths, failure in _outcomes(options):
            if failure:
                options.failures.mkdir(parents=True, exist_ok=True)
                path = options.failures / f"seed{options.seed}_{number}.py"
                path.write_text(program.source + "".join(f"\n# {line}" for line in failure[1].splitlines()) + "\n")
                failures.setdefault(failure[0], []).append(number)
                print(f"{path}: {failure[0]}", flush=True)
            elif paths == {_PAST_A_LIMIT}:
                reached.update(paths)
            elif paths is not None:
                passed.add(hashlib.sha256(program.source.encode()).digest())
                reached.update(program.features | paths)

    print("reached:", ", ".join(f"{name} {count}" for name, count in sorted(reached.items())))
    for kind, numbers in failures.items():
        print(f"{len(numbers):5} x {kind} (programs {', '.join(map(str, numbers[:5]))})")
    what = "compile" if options.backend == "nvrtc" else f"agree on interpret and {options.backend}"
    what = "are refused well, or still compile" if options.invalid else what
    what = "give the same with sizes that are read at launch" if options.shapes else what
    failed = sum(map(len, failures.values()))
    print(f"{len(passed)} distinct programs {what}; {failed} failed; {time.monotonic() - started:.0f} seconds")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
