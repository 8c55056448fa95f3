"""Memory-bound work at awkward sizes, dtypes and thread counts, as a fraction of a device copy: a search for cliffs."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

import pytile
from benchmarks import arrays, workloads
from benchmarks.arrays import Case
from benchmarks.tables import Job, Peer, Table

BYTES = 256 << 20  # of each input
LENGTHS = (3, 7, 31, 97, 257, 768, 1021, 4099, 8191, 16384, 50257, 131072, 1_000_003)
FEW_LENGTHS = (97, 4096, 50257)
MEGABYTES = (26, 70, 2560)
THREADS = (33, 96, 160, 1000)

_OF_FLOATS = {
    "`cumsum` along rows": arrays.ROW_SUMS,
    "`cumsum` down columns": arrays.COLUMN_SUMS,
    "`softmax`": arrays.SOFTMAX,
    "`rms_norm`": arrays.RMS_NORM,
    "transpose": arrays.TRANSPOSE,
}
_OF_INTEGERS = {name: work for name, work in _OF_FLOATS.items() if work not in (arrays.SOFTMAX, arrays.RMS_NORM)}
_PLAIN = {"row_scan": arrays.ROW_SUMS, "softmax": arrays.SOFTMAX, "transpose": arrays.TRANSPOSE}


def _whole(length: int, dtype: torch.dtype, size: int = BYTES) -> list[Case]:
    works = _OF_FLOATS if dtype.is_floating_point else _OF_INTEGERS
    return [Case((size // dtype.itemsize // length, length), dtype, *work) for work in works.values()]


def _plain(name: str, length: int, threads: int) -> Case:
    dtype = torch.float16 if name == "softmax" else torch.float32
    shape = BYTES // dtype.itemsize // length, length
    kernel: Any = functools.cache(lambda: pytile.compile(getattr(workloads, name)(*shape, threads=threads), out_idx=1))
    return Case(shape, dtype, *_PLAIN[name])._replace(ours=lambda x: kernel()(x), in_torch=None)


def tables() -> Iterator[tuple[str, list[str], dict[Any, list[Case]]]]:
    """Each table's title, its columns, and its cases by the label of their row."""

    def of(*names: str) -> dict[str, list[Case]]:
        return {f"{n}, {name}": _whole(n, getattr(torch, name)) for name in names for n in FEW_LENGTHS}

    for name in ("float32", "bfloat16"):
        yield f"Rows of {name}", list(_OF_FLOATS), {n: _whole(n, getattr(torch, name)) for n in LENGTHS}
    sized = {f"{n}, {size} MB": _whole(n, torch.float32, size << 20) for size in MEGABYTES for n in FEW_LENGTHS}
    yield "Other sizes, in float32", list(_OF_FLOATS), sized
    yield "Other floats", list(_OF_FLOATS), of("float16", "float64")
    yield "Integers", list(_OF_INTEGERS), of("int8", "int32")
    for name in _PLAIN:
        cases = {n: [_plain(name, n, threads) for threads in THREADS] for n in (1021, 4096, 8191, 8192)}
        yield f"The plain `{name}`", [f"{threads} threads" for threads in THREADS], cases


def _jobs(case: Case) -> list[Job]:
    return [case.ratio, Peer(case.compiled_ratio)] if case.in_torch else [case.ratio]


def report() -> Iterator[Table]:
    for title, columns, cases in tables():
        rows = {str(label): [job for case in row for job in _jobs(case)] for label, row in cases.items()}
        paired = any(case.in_torch for row in cases.values() for case in row)
        yield Table(title, ["Row length", *columns], rows, paired=paired)
