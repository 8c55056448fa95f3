"""The time to tune 32 configurations of the plain matmul, with empty caches in a warm process."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import pytile
from benchmarks import gemms, peers, workloads
from benchmarks.latency import warm_up
from benchmarks.measure import check, in_turns, seconds
from benchmarks.tables import Table

SIZES = 4096, 4096, 1024  # which no other group compiles
SPACE = {"bm": (64, 128), "bn": (128, 256), "bk": (32, 64), "stages": (2, 3), "threads": (128, 256)}
CONFIGS = [dict(zip(SPACE, values)) for values in itertools.product(*SPACE.values())]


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


def report() -> Iterator[Table]:
    rows = {name: [lambda name=name: _results().get(name)] for name in _TUNERS}
    yield Table(
        f"Tuning {len(CONFIGS)} configurations", ["Tuner", "Seconds", "The winner's TFLOP/s"], rows, cold=warm_up
    )
