"""The time to tune a list of configurations, and how near a search without one comes, with empty caches."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import pytile
from benchmarks import gemms, peers, workloads
from benchmarks.latency import warm_up
from benchmarks.measure import check, in_turns, seconds
from benchmarks.tables import Table

SIZES = 4096, 4096, 1024  # which no other group compiles
SPACE = {"bm": (64, 128), "bn": (128, 256), "bk": (32, 64), "stages": (2, 3), "threads": (128, 256)}
CONFIGS = [dict(zip(SPACE, values)) for values in itertools.product(*SPACE.values())]


MATMULS = (4096, 4096, 2048), (1024, 1024, 1024), (128, 8192, 4096), (16384, 768, 3072), (3000, 5000, 1024)
ATTENTIONS = (
    ((2, 16, 4096, 128), False),
    ((2, 16, 4096, 128), True),
    ((1, 8, 1024, 128), True),
    ((8, 12, 1024, 64), False),
    ((16, 16, 512, 64), True),
)
# What the exhaustive search tries: all of these that fit an H100, and give each warpgroup whole wgmmas.
_ROWS, _COLUMNS = (64, 128, 192, 256), (32, 64, 96, 128, 192, 256)
_SHARED_BYTES, _SUMS = 227 * 1024, 192 * 256
MATMUL_GRID = [
    dict(bm=bm, bn=bn, bk=bk, stages=stages, threads=threads)
    for bm, bn, bk, stages, threads in itertools.product(_ROWS, _COLUMNS, (64, 128), (2, 3, 4, 6), (128, 256, 384))
    if 2 * (bm + bn) * bk * stages <= _SHARED_BYTES
    and bm * bn <= min(_SUMS, 192 * threads)
    and (2 * bm % threads == 0 or threads == 256)
]


def attention_grid(dim: int) -> list[dict[str, int]]:
    return [
        dict(bm=bm, bn=bn, stages=stages, threads=threads)
        for bm, bn, stages, threads in itertools.product(_ROWS, _COLUMNS, (1, 2, 3), (128, 256, 384, 512))
        if 2 * (bm + 2 * bn * stages) * dim <= _SHARED_BYTES
        and bm * (bn + dim) <= min(_SUMS, 216 * threads)
        and 2 * bm % threads == 0
    ]


def _reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def _ours() -> Any:
    tuned = pytile.autotune(CONFIGS, ref_prog=_reference, progress=False)
    kernel = tuned(pytile.kernel(out_idx=-1)(workloads.matmul))(*SIZES)
    if skipped := [trial.reason for trial in kernel.trials if trial.latency is None]:
        raise AssertionError(f"a configuration was skipped: {skipped[0]}")
    return kernel


def _theirs() -> Any:
    """Through AutoTuner, which compiles in parallel. TileLang's decorator holds a lock while it compiles."""
    from tilelang.autotuner import AutoTuner

    def matmul(bm: Any = None, bn: Any = None, bk: Any = None, stages: Any = None, threads: Any = None) -> Any:
        return peers.on_tilelang(Path(workloads.__file__)).matmul(*SIZES, bm, bn, bk, stages, threads)

    tuner = AutoTuner.from_kernel(matmul, CONFIGS).set_compile_args(out_idx=[-1])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)  # where it writes a log
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        return tuner.set_profile_args(ref_prog=_reference, cache_input_tensors=True).run().kernel


_TUNERS = {"pytile": _ours, "pytile, from its stored result": _ours, "TileLang's `AutoTuner`": _theirs}


@functools.cache
def _results() -> dict[str, list[object]]:
    """Each tuner's seconds, and the speed of its winner. The winners take turns."""
    problem = gemms.matmul(*SIZES)
    pytile.compile(workloads.vector_add(78), out_idx=-1).get_profiler().assert_allclose(torch.add)  # loads libraries
    tuners = {name: tune for name, tune in _TUNERS.items() if warm_up() or tune is _ours}
    winners: list[Any] = []
    times = [seconds(lambda: winners.append(tune())) for tune in tuners.values()]
    for winner in winners:
        check(winner(*problem.inputs), problem.want, 4e-3)
    speeds = in_turns([functools.partial(winner, *problem.inputs) for winner in winners])
    return {name: [taken, round(problem.operations / ms / 1e9)] for name, taken, ms in zip(tuners, times, speeds)}


def searches(
    workload: Callable[..., Any], sizes: tuple[int, ...], grid: list[dict[str, int]], reference: Callable[..., Any]
) -> tuple[list[float], list[Any]]:
    """The seconds and the winners of a search that is told only the arguments' names, and of one of the whole grid."""
    function, winners = pytile.kernel(out_idx=-1)(workload), list[Any]()
    free = pytile.autotune(vary=list(grid[0]), ref_prog=reference, progress=False)
    exhaustive = pytile.autotune(grid, skip_check=True, warmup=0, rep=15, early_stop_factor=1.15, progress=False)
    return [seconds(lambda: winners.append(tuned(function)(*sizes))) for tuned in (free, exhaustive)], winners


def compared(problem: gemms.Problem, times: list[float], winners: list[Any]) -> list[object]:
    for winner in winners:
        check(winner(*problem.inputs), problem.want, 4e-3)
    ours, best = in_turns([functools.partial(winner, *problem.inputs) for winner in winners], rounds=10)
    timed = sum(trial.latency is not None for trial in winners[0].trials)
    return [times[0], timed, len(winners[1].trials), round(problem.operations / ours / 1e9), f"{best / ours:.3f}"]


def _matmul(sizes: tuple[int, int, int]) -> list[object]:
    return compared(gemms.matmul(*sizes), *searches(workloads.matmul, sizes, MATMUL_GRID, _reference))


def _attention(shape: tuple[int, ...], causal: bool) -> list[object]:
    def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=causal)

    problem, grid = gemms.attention(shape, causal), attention_grid(shape[-1])
    return compared(problem, *searches(workloads.attention, (*shape, causal), grid, reference))


def report() -> Iterator[Table]:
    rows = {name: [lambda name=name: _results().get(name)] for name in _TUNERS}
    yield Table(
        f"Tuning {len(CONFIGS)} configurations", ["Tuner", "Seconds", "The winner's TFLOP/s"], rows, cold=warm_up
    )
    rows = {gemms.name("matmul", sizes): [functools.partial(_matmul, sizes)] for sizes in MATMULS}
    for shape, causal in ATTENTIONS:
        rows[gemms.name("attention", shape, causal=causal)] = [functools.partial(_attention, shape, causal)]
    columns = ["Work", "Seconds", "Configurations timed", "In the exhaustive search", "TFLOP/s", "Ratio to its best"]
    yield Table("Tuning without a list", columns, rows, cold=warm_up)
