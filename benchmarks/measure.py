"""Timing on the GPU, and printing rows of results."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence

import torch

RUNS = 30


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def milliseconds(work: Callable[[], object], runs: int = RUNS) -> float:
    """The median time between CUDA events, with L2 flushed before each run."""
    work()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
    torch.cuda._sleep(20_000_000)  # lets the host run ahead, so that the events time the GPU alone
    for start, end in events:
        _larger_than_l2().zero_()
        start.record()
        work()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def in_turns(works: Sequence[Callable[[], object]], rounds: int = 5) -> list[float]:
    """Each one's time, from short rounds in turn: tensor cores heat the GPU, and all should meet the same clock."""
    times = [[milliseconds(work, RUNS // rounds) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times)]


def check(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    """No element may be further from the reference than `tolerance` times the reference's largest."""
    error = (got.to(want.dtype) - want).abs().max().item()
    if not error <= tolerance * want.abs().max().item():
        raise AssertionError(f"a result is wrong by {error:g}, so it is not timed")


def header(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[object]) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )
