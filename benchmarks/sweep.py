"""Memory-bound work at awkward sizes, dtypes and thread counts, as a fraction of a device copy: a search for cliffs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

import pytile
from benchmarks import workloads
from benchmarks.measure import check, header, milliseconds, row

BYTES = 256 << 20  # of each input
LENGTHS = (3, 7, 31, 97, 257, 768, 1021, 4099, 8191, 16384, 50257, 131072, 1_000_003)
THREADS = (33, 96, 160, 1000)
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1e-2}
Function = Callable[[torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    ours: Function
    reference: Function  # of the input in float64

    def input(self) -> torch.Tensor:
        return (torch.randn(self.shape, device="cuda") * (1 if self.dtype.is_floating_point else 9)).to(self.dtype)

    def ratio(self) -> float:
        x = self.input()
        check(self.ours(x), self.reference(x.double()), TOLERANCES.get(self.dtype, 1e-4))
        copy = functools.partial(torch.empty_like(x).copy_, x)
        return milliseconds(copy, 7) / milliseconds(functools.partial(self.ours, x), 7)


def _column_sums(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().cumsum(1).T  # torch's own scan down columns takes seconds


_turn = pytile.fuse(lambda x: x.T)
_WHOLE_ARRAYS: dict[str, tuple[Function, Function]] = {
    "cumsum, rows": (lambda x: pytile.ops.cumsum(x, 1), lambda x: x.cumsum(1)),
    "cumsum, columns": (lambda x: pytile.ops.cumsum(x, 0), _column_sums),
    "softmax": (pytile.ops.softmax, lambda x: x.softmax(1)),
    "rms_norm": (pytile.ops.rms_norm, lambda x: torch.rms_norm(x, x.shape[1:], None, 1e-6)),
    "transpose": (_turn, lambda x: x.T),
}
_PLAIN: dict[str, Function] = {
    "row_scan": lambda x: x.cumsum(1),
    "softmax": lambda x: x.softmax(1),
    "transpose": lambda x: x.T,
}


def _plain(name: str, length: int, threads: int) -> Case:
    dtype = torch.float16 if name == "softmax" else torch.float32
    shape = BYTES // dtype.itemsize // length, length
    kernel: Any = functools.cache(lambda: pytile.compile(getattr(workloads, name)(*shape, threads=threads), out_idx=1))
    return Case(shape, dtype, lambda x: kernel()(x), _PLAIN[name])


def tables() -> Iterator[tuple[str, list[str], dict[int, list[Case]]]]:
    """Each table's title, its columns, and its cases by the length of a row."""
    for dtype in (torch.float32, torch.bfloat16):
        cases = {
            n: [Case((BYTES // dtype.itemsize // n, n), dtype, *pair) for pair in _WHOLE_ARRAYS.values()]
            for n in LENGTHS
        }
        yield f"`pytile.ops` and `pytile.fuse`, {str(dtype)[6:]}", list(_WHOLE_ARRAYS), cases
    for name in _PLAIN:
        cases = {n: [_plain(name, n, threads) for threads in THREADS] for n in (1021, 4096, 8191, 8192)}
        yield f"The plain `{name}`", [f"{threads} threads" for threads in THREADS], cases


def run() -> None:
    for title, columns, rows in tables():
        header(f"{title}: {BYTES >> 20} MB, as a fraction of a device copy", "Row length", *columns)
        for length, cases in rows.items():
            row([length, *(case.ratio() for case in cases)])
