"""Memory-bound work, as a fraction of the speed of a device-to-device copy (bytes read plus written)."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pytile
from benchmarks import peers, workloads
from benchmarks.measure import check, header, milliseconds, row

Work = Callable[[], torch.Tensor]


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _compare(name: str, moved: int, want: torch.Tensor, tolerance: float, ours: Work, **others: Work | None) -> None:
    source = torch.randint(0, 255, (moved // 2,), device="cuda", dtype=torch.uint8)
    copy = milliseconds(partial(torch.empty_like(source).copy_, source))

    def ratio(work: Work, runs: int) -> float:
        check(work(), want, tolerance)
        return copy / milliseconds(work, runs)

    listed = [f"{peer} {ratio(work, 5 if peer == 'torch' else 30):.2f}" for peer, work in others.items() if work]
    row([name, ratio(ours, 30), ", ".join(listed)])


def _torch_scan(op: str, x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.cumsum(dim) if op == "cumsum" else x.cummax(dim).values


def _whole_array_scans() -> None:
    for op, shape, dim in [
        ("cumsum", (1 << 28,), 0),
        ("cummax", (1 << 28,), 0),
        ("cumsum", (16384, 8192), 1),
        ("cumsum", (1 << 20, 96), 1),
        ("cumsum", (16384, 8192), 0),
        ("cumsum", (1 << 20, 96), 0),
    ]:
        x = _random(*shape)
        want, scan = _torch_scan(op, x.double(), dim), partial(getattr(pytile.ops, op), x, dim)
        name = f"`ops.{op}`, {' x '.join(map(str, shape))}" + (f", dim {dim}" if len(shape) > 1 else "")
        cub = peers.cub_scan(op, x) if len(shape) == 1 else None
        _compare(name, 2 * x.nbytes, want, 1e-4, scan, torch=partial(_torch_scan, op, x, dim), CUB=cub)
        if op == "cumsum" and len(shape) == 1:
            _compare("the same, `deterministic=True`", 2 * x.nbytes, want, 1e-4, partial(scan, deterministic=True))


def _normalisations() -> None:
    x, weight = _random(32768, 8192, dtype=torch.float16), _random(8192, dtype=torch.float16)
    ours, theirs = partial(pytile.ops.softmax, x), partial(x.softmax, 1)
    _compare("`ops.softmax`, 32768 x 8192 float16", 2 * x.nbytes, x.float().softmax(1), 2e-3, ours, torch=theirs)
    ours, theirs = partial(pytile.ops.rms_norm, x, weight), partial(torch.rms_norm, x, (8192,), weight, 1e-6)
    want = torch.rms_norm(x.float(), (8192,), weight.float(), 1e-6)
    _compare("`ops.rms_norm`, 32768 x 8192 float16", 2 * x.nbytes, want, 2e-3, ours, torch=theirs)


def _plain(
    name: str, inputs: list[torch.Tensor], want: torch.Tensor, tolerance: float, *sizes: int, **how: Any
) -> None:
    """A kernel of workloads.py, from the same source on both compilers."""

    def bound(kernel: Any) -> Work:
        out = torch.full(want.shape, torch.nan, device="cuda", dtype=inputs[0].dtype)

        def work() -> torch.Tensor:
            kernel(*inputs, out)
            return out

        return work

    # TileLang's scans and reductions need a power of two of threads.
    theirs = peers.tilelang_kernel(name, *sizes, **how) if how["threads"] == 256 else None
    label = f"`{name}`, {' x '.join(map(str, sizes))} {str(inputs[0].dtype)[6:]}, {how['threads']} threads"
    ours = bound(pytile.compile(getattr(workloads, name)(*sizes, **how)))
    _compare(label, (len(inputs) + 1) * inputs[0].nbytes, want, tolerance, ours, TileLang=theirs and bound(theirs))


def _plain_kernels() -> None:
    for threads in (256, 96):
        for m, n, rows in ((16384, 8192, 1), (1 << 20, 96, 32)):
            x = _random(m, n)
            _plain("row_scan", [x], x.double().cumsum(1), 1e-5, m, n, rows=rows, threads=threads)
        x = _random(32768, 8192, dtype=torch.float16)
        _plain("softmax", [x], x.float().softmax(1), 2e-3, *x.shape, threads=threads)
        a, b = _random(1 << 28), _random(1 << 28)
        _plain("vector_add", [a, b], a + b, 0, len(a), threads=threads)
    for dtype in ("float32", "bfloat16"):
        x = _random(16384, 16384, dtype=getattr(torch, dtype))
        _plain("transpose", [x], x.T.float(), 0, *x.shape, threads=256, dtype=dtype)


def run() -> None:
    header("As a fraction of a device copy; float32 unless named", "Work", "pytile", "Peers")
    _whole_array_scans()
    _normalisations()
    _plain_kernels()
