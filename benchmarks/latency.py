"""Time from definition to first result, with empty caches in a warm process; and the cost of one call."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pytile
import pytile.language as T
from benchmarks import peers, tiles, workloads
from benchmarks.measure import check, header, row

CALLS = 2000


def seconds(work: Callable[[], object]) -> float:
    gc.collect()  # or one compiler pays for a full collection that the other's objects brought on
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _ours(workload: str, *sizes: Any, pass_configs: Any = None, **how: Any) -> Any:
    return pytile.compile(getattr(workloads, workload)(*sizes, **how), pass_configs=pass_configs)


def _first_result(compile_: Callable[..., Any], workload: str, shapes: list[Any], *sizes: Any, **how: Any) -> float:
    dtype = torch.float16 if workload in ("softmax", "matmul", "attention") else torch.float32
    tensors = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    return seconds(lambda: compile_(workload, *sizes, **how)(*tensors))


def _compile_times() -> None:
    header("Definition to first result, in seconds", "Work", "pytile", "Peer", "Ratio", "Lowering alone")
    triton, square, heads = peers.triton_kernels(), (4096, 4096), (4, 32, 4096, 128)
    has_tilelang = peers.tilelang_kernel("vector_add", 77) is not None
    _first_result(_ours, "vector_add", [77] * 3, 77)  # each compiler has now loaded its libraries
    for workload, shapes, sizes, how in [
        ("vector_add", [1 << 24] * 3, (1 << 24,), {"threads": 256}),
        ("row_scan", [(4096, 8192)] * 2, (4096, 8192), {}),
        ("softmax", [(4096, 8192)] * 2, (4096, 8192), {}),
        ("transpose", [square] * 2, square, {}),
        ("matmul", [(4096, 2048), (2048, 4096), square], (*square, 2048), tiles.HOPPER_MATMUL),
        ("attention", [(2, *heads[1:])] * 4, (2, *heads[1:], True), tiles.HOPPER_ATTENTION),
        ("matmul", [(4096, 2048), (2048, 4096), square], (*square, 2048), tiles.MATMUL),
        ("attention", [(2, *heads[1:])] * 4, (2, *heads[1:], False), tiles.ATTENTION),
    ]:
        portable = how in (tiles.MATMUL, tiles.ATTENTION)
        configs = tiles.PORTABLE if portable else None
        ours = _first_result(partial(_ours, pass_configs=configs), workload, shapes, *sizes, **how)
        others = {}
        if has_tilelang:
            others["TileLang"] = _first_result(peers.tilelang_kernel, workload, shapes, *sizes, **how)
        if triton and workload == "row_scan":
            x, y = torch.randn(2, *sizes, device="cuda")
            triton.vector_add[(1,)](x, x, y, 7, 8)
            others["Triton"] = seconds(partial(triton.row_scan[(len(x),)], x, y, sizes[1], num_warps=8))
            check(y, x.double().cumsum(1), 1e-5)
        programs = [getattr(workloads, workload)(*sizes, **how) for _ in range(5)]
        lowering = statistics.median(seconds(partial(pytile.compile, p, pass_configs=configs)) for p in programs)
        name = f"`{workload}`" + ", cp.async and mma.sync" * portable
        times = "; ".join(f"{peer} {theirs:.2f}" for peer, theirs in others.items())
        ratios = "; ".join(f"1/{theirs / ours:.1f}" for theirs in others.values())
        row([name, f"{ours:.3f}", times, ratios, f"{lowering:.3f}"])


@pytile.kernel
def _add(a, b, c, block: int = 1024):
    with T.Kernel(T.ceildiv(a.shape[0], block), threads=128) as bx:
        for i in T.Parallel(block):
            c[bx * block + i] = a[bx * block + i] + b[bx * block + i]


def _call_costs() -> None:
    header(f"One call with three tensors, in microseconds (the median of 9 rounds of {CALLS})", "Call", "Time")
    a, b, c = (torch.randn(1024, device="cuda") for _ in range(3))
    compiled, theirs, triton = (
        _ours("vector_add", 1024),
        peers.tilelang_kernel("vector_add", 1024),
        peers.triton_kernels(),
    )
    calls = {
        "pytile, through the decorator": lambda: _add(a, b, c),
        "pytile, a compiled kernel": lambda: compiled(a, b, c),
        "Triton, through the decorator": triton and (lambda: triton.vector_add[(1,)](a, b, c, 1024, 1024)),
        "TileLang, a compiled kernel": theirs and (lambda: theirs(a, b, c)),
        "`torch.add(out=)`": lambda: torch.add(a, b, out=c),
    }
    rounds: dict[str, list[float]] = {name: [] for name, call in calls.items() if call}
    for name in list(rounds) * 9:
        c.zero_()
        calls[name]()
        check(c, a + b, 0)
        rounds[name].append(seconds(lambda: [calls[name]() for _ in range(CALLS)]))
    for name, times in rounds.items():
        row([name, f"{statistics.median(times) / CALLS * 1e6:.1f}"])


def run() -> None:
    _compile_times()
    _call_costs()
