"""Run other people's TileLang test suites under both compilers, and print how many cases pass, and how fast."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tables import Table

Case = dict[str, Any]  # a line of the log that `library_probe` writes


class Suite(NamedTuple):
    folder: str  # where pytest runs, below the checkouts' folder
    tests: str


SUITES = {
    "TileKernels": Suite("TileKernels", "tests"),
    "FlashQLA": Suite("FlashQLA", "tests/test_gdr_unit.py"),
    "tilelang": Suite("tilelang/examples", "."),  # in the checkout's root, its source would hide the installed wheel
}
_BRIEF = 3  # microseconds; a shorter kernel's time is mostly its launch
COMPILERS = {"pytile": ("-m", "pytile.compat"), "tilelang": ()}
COLUMNS = (
    "Suite", "Cases", "TileLang passes", "Out of scope", "pytile passes, of the rest", "pytile passes in all", "Speed",
    "Slowest kernel", "Compiling, s: pytile", "TileLang",
)  # fmt: skip


def run(folder: Path, suite: Suite, compiler: str, log: Path, per_function: int, options: Sequence[str]) -> None:
    """Add to the log the cases of the sample that it lacks."""
    start = folder / suite.folder
    paths = [start, Path(__file__).parent.parent, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    command = [sys.executable, *COMPILERS[compiler], "-m", "pytest", suite.tests, "-q", "--tb=short", "--rootdir=."]
    command += ["--confcutdir=.", "--continue-on-collection-errors", "-p", "no:cacheprovider", "-p", "no:pytest_pytile"]
    command += ["-p", "no:benchmark"]  # pytest-benchmark's options clash with TileKernels' own
    command += ["-p", "benchmarks.library_probe", f"--case-log={log}", f"--per-function={per_function}"]
    command += [f"--compiler={compiler}", "--max-worker-restart=1000", "--maxschedchunk=1", *options]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths)),
            "PYTHONDONTWRITEBYTECODE": "1",
            f"{compiler.upper()}_CACHE_DIR": cache,
        }
        subprocess.run(command, cwd=start, env=os.environ | environment, stdout=sys.stderr, check=False)


def read(log: Path) -> dict[str, Case]:
    """A worker's death is logged after the failure that caused it, so a case's first line counts."""
    lines = log.read_text("utf-8").splitlines() if log.exists() else []
    return {case["case"]: case for case in map(json.loads, reversed(lines))}


def _passed(cases: dict[str, Case]) -> set[str]:
    return {name for name, case in cases.items() if case["outcome"] == "passed"}


def _times(pairs: Sequence[tuple[Case, Case]]) -> Iterator[tuple[float, float]]:
    """Each kernel's microseconds under both compilers, for the cases in which they launched the same ones."""
    for ours, theirs in pairs:
        if ours["kernels"].keys() == theirs["kernels"].keys():
            yield from ((time, theirs["kernels"][name]) for name, time in ours["kernels"].items())


def row(ours: dict[str, Case], theirs: dict[str, Case]) -> list[object]:
    apart = {name for name in _passed(theirs) if ours.get(name, {}).get("outcome") == "out of scope"}
    pairs = [(ours[name], theirs[name]) for name in _passed(ours) & _passed(theirs)]
    times = list(_times(pairs))
    speeds = [other / own for own, other in times]
    return [
        sum(case["outcome"] != "skipped" for case in (ours | theirs).values()),
        len(_passed(theirs)),
        len(apart),
        f"{len(pairs)} of {len(_passed(theirs) - apart)}",
        len(_passed(ours)),
        f"{statistics.geometric_mean(speeds):.2f}, over {len(speeds)}" if speeds else None,
        min((other / own for own, other in times if own > _BRIEF), default=None),
        *(round(sum(pair[side]["compile_seconds"] for pair in pairs)) for side in (0, 1)),
    ]


def report(results: Path, suites: Sequence[str]) -> bool:
    """Print the table, and the cases that only TileLang passes. Tells whether there is none."""
    logs = {name: [read(results / f"{name}-{compiler}.jsonl") for compiler in COMPILERS] for name in suites}
    table = Table("TileLang's libraries", COLUMNS, {})
    print(*table.lines((name, row(*both)) for name, both in logs.items()), "", sep="\n")
    misses = [
        f"{name}: {case}: {ours[case]['error'] if case in ours else 'not run'}"
        for name, (ours, theirs) in logs.items()
        for case in sorted(_passed(theirs) - _passed(ours))
        if ours.get(case, {}).get("outcome") != "out of scope"
    ]
    print(*misses, sep="\n")
    return not misses


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("folder", type=Path, help=f"holds the checkouts {', '.join(SUITES)}")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--compilers", nargs="*", choices=COMPILERS, default=list(COMPILERS), help="none only prints")
    parser.add_argument("--per-function", type=int, default=3, metavar="N", help="cases of each test function; 3")
    parser.add_argument("--workers", type=int, default=1, help="above 1 they share the GPU, and times are rough")
    parser.add_argument("--timeout", type=int, default=600, metavar="SECONDS", help="for each case; 600")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="keeps the logs, from which a run goes on")
    arguments = parser.parse_args(words)
    if min(arguments.per_function, arguments.workers, arguments.timeout) < 1:
        parser.error("--per-function, --workers and --timeout must be at least 1")
    for name in arguments.suites if arguments.compilers else ():
        if not (tests := arguments.folder.joinpath(*SUITES[name])).exists():
            parser.error(f"there is no {tests}; check {name} out there, or leave it out of --suites")
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(arguments.results or scratch).absolute()
        results.mkdir(parents=True, exist_ok=True)
        options = [f"-n{arguments.workers}", f"--case-seconds={arguments.timeout}"]
        for name in arguments.suites:
            for compiler in arguments.compilers:
                log = results / f"{name}-{compiler}.jsonl"
                run(arguments.folder, SUITES[name], compiler, log, arguments.per_function, options)
        if not report(results, arguments.suites):
            parser.exit(1, "TileLang passes cases that pytile does not.\n")


if __name__ == "__main__":
    main()
