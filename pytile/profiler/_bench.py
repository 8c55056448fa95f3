"""`do_bench`: how many runs to make, and the figure to give for them."""

from __future__ import annotations

import math
import numbers
import statistics
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np

from pytile.profiler._clocks import FLUSH_MIB, Job, clock
from pytile.support.tracebacks import entry_point

Backend = Literal["event", "cupti", "cudagraph", "wall"]
ReturnMode = Literal["min", "max", "mean", "median", "all"]

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "median": statistics.median,
    "all": list,
}
_SHORTEST_MS = 0.05  # that a run is taken to cost, with its flush, in deciding how many to make
PROBES = 3  # runs that estimate the time


@entry_point
def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: Backend = "event",
    return_mode: ReturnMode = "mean",
    device: Any = None,
    cache_size: float = FLUSH_MIB,
    early_stop_baseline: float | None = None,
) -> Any:
    """The time of `fn()` in milliseconds, from about `rep` ms of runs after `warmup` ms of them.

    On a GPU, `cache_size` MiB are written before each run, to flush L2. Without one, the wall clock is used.
    `_n_warmup` and `_n_repeat` give numbers of runs instead of times. `quantiles`, such as [0.5, 0.2, 0.8], gives
    a list in place of `return_mode`'s figure. If the first few runs are slower than `early_stop_baseline`,
    they are all that is made. `fast_flush` has no effect.
    """
    if not callable(fn):
        raise TypeError(f"do_bench takes a function, such as `lambda: kernel(x)`, not {type(fn).__name__}")
    summarise = summary(return_mode, quantiles)
    budget = warmup, rep, _n_warmup, _n_repeat
    return summarise(sample(Job(fn, ordinal=ordinal_of(device)), budget, backend, early_stop_baseline, cache_size))


def summary(return_mode: str, quantiles: Sequence[float] | None) -> Callable[[list[float]], Any]:
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode must be one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    if quantiles is None:
        return _SUMMARIES[return_mode]
    if np.ndim(quantiles) != 1 or not all(isinstance(each, numbers.Real) and 0 <= each <= 1 for each in quantiles):
        raise ValueError(f"quantiles must be a list of numbers between 0 and 1, not {quantiles!r}")
    return lambda times: np.quantile(times, quantiles[0] if len(quantiles) == 1 else quantiles).tolist()


def check_backend(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be event, cupti, cudagraph or wall, not {backend!r}")


def ordinal_of(device: Any) -> int | None:
    """The GPU that a number, "cuda:1" or a torch device names; None for the current one."""
    kind, _, number = str(device).rpartition(":")
    if number.isdecimal() and kind in ("", "cuda"):
        return int(number)
    if str(device) not in ("None", "cuda", "cpu"):
        raise ValueError(f'device must be a number or like "cuda:0", not {device!r}')
    return None


def sample(
    job: Job,
    budget: tuple[float, float, int, int],
    backend: str,
    give_up_above: float | None = None,
    flush_mib: float = FLUSH_MIB,
) -> list[float]:
    """The times of the runs that count. `budget` is warmup and rep in milliseconds, then in runs."""
    check_backend(backend)
    if not all(isinstance(each, numbers.Real) and 0 <= float(each) < math.inf for each in (*budget, flush_mib)):
        raise ValueError("warmup, rep, the numbers of runs and cache_size must be finite numbers, 0 or more")
    warmup, rep, warmup_runs, runs = budget
    with clock("wall" if backend == "wall" else "event", job.ordinal, job.stream, flush_mib) as probe:
        probe(job, 1)  # compiles and loads
        times = probe(job, 1)
        if times[0] < rep:
            times += probe(job, PROBES - 1)
        if give_up_above is not None and min(times) > give_up_above:
            return times
        cost = max(min(times), _SHORTEST_MS)
        probe(job, math.ceil(warmup_runs) or int(warmup / cost))
        runs = math.ceil(runs) or max(int(rep / cost), 1)
        if backend in ("event", "wall"):
            return probe(job, runs)
    with clock(backend, job.ordinal, job.stream, flush_mib) as measure:
        return measure(job, runs)
