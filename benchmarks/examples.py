"""The workloads of examples/ at their full sizes. TileLang compiles the same files, with only the imports changed."""

from __future__ import annotations

import importlib
import statistics
import sys
from functools import partial
from pathlib import Path

import torch

from benchmarks import peers
from benchmarks.measure import header, in_turns, row

FOLDER = Path(__file__).parent.parent / "examples"
NAMES = (
    "layer_norm",
    "layer_norm_backward",
    "gemv",
    "int4_gemm",
    "fp8_gemm",
    "stream_k",
    "grouped_gemm",
    "attention_backward",
    "varlen_attention",
    "split_kv_decoding",
    "linear_attention",
    "top_k",
    "convolution",
)


def microseconds(name: str) -> list[float]:
    """The time of an example, and then TileLang's if that is installed. Both results are checked first."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    example, ported = importlib.import_module(name), peers.on_tilelang(FOLDER / f"{name}.py")
    with torch.device("cuda"):
        arguments = example.inputs(**example.FULL)
        expected = example.reference(*arguments)
    works = [partial(getattr(module, name), *arguments) for module in (example, ported) if module]
    for work in works:
        importlib.import_module("checking").compare(results := work(), expected)
        for result in [results] if isinstance(results, torch.Tensor) else results:
            result.fill_(torch.nan if result.is_floating_point() else -1)  # the next kernel may be given this memory
    return [1000 * time for time in in_turns(works)]


def run() -> None:
    header("The examples, in microseconds", "Example", "pytile", "TileLang", "Ratio")
    ratios = []
    for name in NAMES:
        ours, *others = microseconds(name)
        ratios += [other / ours for other in others]
        row([f"`{name}`", round(ours), *([round(others[0]), ratios[-1]] if others else ["", ""])])
    if ratios:
        row(["geometric mean", "", "", statistics.geometric_mean(ratios)])
