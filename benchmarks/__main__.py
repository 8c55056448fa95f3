"""Run the benchmark groups named on the command line, and print their tables as Markdown."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.tables import Peer, Table
from benchmarks.workers import Failure, Place, Workers, tables_of

# Those with the longest compilations come first, so that the workers finish together.
GROUPS = (
    "training",
    "attention_options",
    "memory",
    "recurrences",
    "examples",
    "hopper",
    "experts",
    "matmuls",
    "tensor",
    "gradients",
    "latency",
    "tuning",
    "fusion",
    "scans",
    "sorting",
    "decoding",
    "lines",
    "dropout",
    "sweep",
    "values",
    "shapes",
)


def _chosen(module: str, table: Table, pattern: re.Pattern[str] | str) -> dict[str, list[Place]]:
    return {
        row: [Place(module, table.title, row, position) for position in range(len(jobs))]
        for row, jobs in table.rows.items()
        if re.search(pattern, f"{table.title}: {row}")
    }


def run(modules: Sequence[str], count: int, pattern: re.Pattern[str] | str = "") -> bool:
    """Print the modules' tables, with the rows that match. Tells whether all of pytile's own jobs succeeded."""
    start, failures = time.monotonic(), {}
    plan = [(table, _chosen(module, table, pattern)) for module in modules for table in tables_of(module).values()]

    def values(places: list[Place]) -> list[object]:
        found: list[object] = []
        for place in places:
            result = workers.measure(place)
            if isinstance(result, Failure):
                failures[place] = result
            found += result if isinstance(result, list) else [result]
        return found

    def note(text: str) -> None:
        print(f"\n[{time.monotonic() - start:.0f} s] {text}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        everything = [place for _, rows in plan for places in rows.values() for place in places]
        with contextlib.closing(Workers(Path(caches), everything, count)) as workers:
            workers.rehearse()
            note("Compiled.")
            for table, rows in (entry for entry in plan if entry[1]):
                for line in table.lines((row, values(places)) for row, places in rows.items()):
                    print(line, flush=True)
                note("Measured.")
                for place, failure in failures.items():
                    if place.table() is table:
                        note(f"{place.row}, job {place.position}: {failure.reason}")
    return all(isinstance(place.job(), Peer) for place in failures)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("-k", default="", type=re.compile, metavar="PATTERN", help="only rows whose `title: row` match")
    parser.add_argument("--workers", type=int, help="processes that compile; one for each core and 4 GB of the GPU")
    arguments = parser.parse_args()
    groups = list(dict.fromkeys(arguments.groups or GROUPS))
    if unknown := set(groups) - set(GROUPS):
        parser.error(f"unknown group {min(unknown)}")
    if arguments.workers is not None and arguments.workers < 1:
        parser.error("--workers must be at least 1")
    if importlib.util.find_spec("torch") is None:
        parser.exit(1, "The benchmark needs torch, which supplies the peers and the references.\n")
    import torch

    if not torch.cuda.is_available():
        parser.exit(1, "The benchmark needs an NVIDIA GPU that torch can use.\n")
    gpu, cores = torch.cuda.get_device_properties(), len(os.sched_getaffinity(0))
    print(f"{gpu.name}, {cores} cores, torch {torch.__version__}", flush=True)
    if {"hopper", "matmuls"}.intersection(groups) and (gpu.major, gpu.minor) != (9, 0):
        print("\nThe rows for TMA and wgmma need an sm_90 GPU.")
        groups = [group for group in groups if group not in ("hopper", "matmuls")]
    count = arguments.workers or max(1, min(cores, gpu.total_memory >> 32))
    if not run([f"benchmarks.{group}" for group in groups], count, arguments.k):
        parser.exit(1, "Some of pytile's own rows failed.\n")


if __name__ == "__main__":
    main()
