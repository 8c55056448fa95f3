"""Memory-bound work, as a fraction of the speed of a device-to-device copy (bytes read plus written)."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pytile
from benchmarks import arrays, peers
from benchmarks.arrays import Case
from benchmarks.measure import RUNS, check, of_a_copy
from benchmarks.tables import Job, Peer, Table, label

VECTOR, ROWS, SHORT_ROWS, WIDE_ROWS, SQUARE = (1 << 28,), (16384, 8192), (1 << 20, 96), (32768, 8192), (16384, 16384)


def _running_maximum(x: torch.Tensor) -> torch.Tensor:
    """In two levels, because torch gives a whole vector to one block."""
    parts = x.view(16384, -1).cummax(1).values
    parts[1:] = torch.maximum(parts[1:], parts[:-1, -1:].cummax(0).values)
    return parts.view(-1)


@functools.cache
def _weight() -> torch.Tensor:
    return torch.randn(WIDE_ROWS[1], device="cuda", dtype=torch.float16)


def _weighted_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.rms_norm(x, weight.shape, weight, 1e-6)


def _cub(case: Case, op: str) -> float | None:
    scan = peers.cub_scan(op)
    return scan and case.ratio(scan, RUNS)


def _compared(case: Case) -> list[Job]:
    return [partial(case.ratio, runs=RUNS), Peer(case.compiled_ratio, RUNS), Peer(case.ratio, case.in_torch, RUNS)]


def _whole_arrays() -> dict[str, list[Job]]:
    sums = Case(VECTOR, torch.float32, *arrays.ROW_SUMS, apart=None)
    maxima = sums._replace(
        ours=partial(pytile.ops.cummax, dim=0), reference=_running_maximum, in_torch=lambda x: x.cummax(0).values
    )
    rows = {
        f"`ops.cumsum`, {label(VECTOR)}": [*_compared(sums), Peer(_cub, sums, "cumsum")],
        f"`ops.cumsum`, {label(VECTOR)}, `deterministic=True`": [
            partial(sums.ratio, partial(sums.ours, deterministic=True), RUNS)
        ],
        f"`ops.cummax`, {label(VECTOR)}": [*_compared(maxima), Peer(_cub, maxima, "cummax")],
    }
    for way, work in (("along rows", arrays.ROW_SUMS), ("down columns", arrays.COLUMN_SUMS)):
        for shape in (ROWS, SHORT_ROWS):
            rows[f"`ops.cumsum` {way}, {label(shape)}"] = _compared(Case(shape, torch.float32, *work))
    softmax = Case(WIDE_ROWS, torch.float16, *arrays.SOFTMAX)
    rms_norm = softmax._replace(
        ours=lambda x: pytile.ops.rms_norm(x, _weight()),
        reference=lambda x: _weighted_rms_norm(x, _weight().double()),
        in_torch=lambda x: _weighted_rms_norm(x, _weight()),
    )
    rows[f"`ops.softmax`, {label(WIDE_ROWS, torch.float16)}"] = _compared(softmax)
    ours, _, eager = _compared(rms_norm)
    compiled = Peer(rms_norm.ratio, lambda x: peers.torch_compiled(_weighted_rms_norm)(x, _weight()), RUNS)
    rows[f"`ops.rms_norm`, {label(WIDE_ROWS, torch.float16)}"] = [ours, compiled, eager]
    return rows


# The number of a plain kernel's inputs, its reference, and the tolerance.
_PLAIN: dict[str, tuple[int, Callable[..., torch.Tensor], float]] = {
    "row_scan": (1, lambda x: x.double().cumsum(1), 1e-5),
    "softmax": (1, lambda x: x.float().softmax(1), 2e-3),
    "vector_add": (2, torch.add, 0),
    "transpose": (1, lambda x: x.T.float(), 0),
}


def _plain(compiler: Callable[..., Any], name: str, shape: tuple[int, ...], dtype: str, **how: Any) -> float | None:
    """A kernel of workloads.py, which is the same source for both compilers."""
    if (kernel := compiler(name, *shape, dtype=dtype, **how)) is None:
        return None
    count, reference, tolerance = _PLAIN[name]
    inputs = [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for _ in range(count)]
    out = torch.full_like(inputs[0], torch.nan)

    def work() -> torch.Tensor:
        kernel(*inputs, out)
        return out

    return of_a_copy(work, (count + 1) * out.nbytes, lambda got: check(got, reference(*inputs), tolerance))


def _plain_kernels() -> dict[str, list[Job]]:
    rows = {}
    for name, shape, dtype, how in [
        ("row_scan", ROWS, "float32", {}),
        ("row_scan", SHORT_ROWS, "float32", {"rows": 32}),
        ("softmax", WIDE_ROWS, "float16", {}),
        ("vector_add", VECTOR, "float32", {}),
        ("transpose", SQUARE, "float32", {}),
        ("transpose", SQUARE, "bfloat16", {}),
    ]:
        ours = [partial(_plain, peers.pytile_kernel, name, shape, dtype, threads=n, **how) for n in (96, 256)]
        # TileLang's scans and reductions need a power of two of threads.
        theirs = Peer(_plain, peers.tilelang_kernel, name, shape, dtype, threads=256, **how)
        rows[f"`{name}`, {label(shape, dtype != 'float32' and dtype)}"] = [*ours, theirs]
    return rows


def report() -> Iterator[Table]:
    yield Table("Whole arrays", ["Work", "pytile", "torch.compile", "torch", "CUB"], _whole_arrays())
    yield Table("Plain kernels", ["Work", "96 threads", "256 threads", "TileLang, 256 threads"], _plain_kernels())
