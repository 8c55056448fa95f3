"""Checking a result, and timing its work on the GPU."""

from __future__ import annotations

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence

import torch

from benchmarks import workers

RUNS = 30
_PATIENCE = 100  # milliseconds for all the runs of one timing; slow work gets fewer runs


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def _times(work: Callable[[], object], runs: int) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    for start, end in events:
        _larger_than_l2().zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]


def milliseconds(work: Callable[[], object], runs: int = RUNS) -> float:
    """The median time between CUDA events, with L2 flushed before each run."""
    if workers.rehearsing:
        return 1.0
    (first,) = _times(work, 1)
    if first > _PATIENCE:
        return first
    torch.cuda._sleep(20_000_000)  # lets the host run ahead, so that the events time the GPU alone
    return statistics.median(_times(work, min(runs, int(_PATIENCE / first))))


def fastest(work: Callable[[], object], runs: int = 10) -> float:
    """The least time of a few runs, which is enough to choose among kernels. A slow one is run once."""
    (first,) = _times(work, 1)
    return first if first * runs > _PATIENCE else min(_times(work, runs))


def in_turns(works: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
    """Each one's time, from short rounds in turn: tensor cores heat the GPU, and all should meet the same clock."""
    times = [[milliseconds(work, RUNS // rounds) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def of_a_copy(
    work: Callable[[], torch.Tensor], moved: int, verify: Callable[[torch.Tensor], None], runs: int = RUNS
) -> float:
    """The speed of work that reads and writes `moved` bytes in all, as a fraction of a device copy's."""
    if workers.rehearsing:
        work()
        return 1.0
    verify(work())
    taken = milliseconds(work, runs)
    source = torch.randint(0, 255, (moved // 2,), device="cuda", dtype=torch.uint8)
    return milliseconds(functools.partial(torch.empty_like(source).copy_, source), runs) / taken


def seconds(work: Callable[[], object]) -> float:
    """The time on the host's clock until the GPU has finished too."""
    gc.collect()  # or one compiler pays for a full collection that the other's objects brought on
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def check(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    """No element may be further from the reference than `tolerance` times the reference's largest."""
    error = (got.to(want.dtype) - want).abs_().max().item()
    if not error <= tolerance * want.abs().max().item():
        raise workers.WrongResult(f"a result is wrong by {error:g}, so it is not timed")
