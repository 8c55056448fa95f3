"""The workloads of examples/ at their full sizes. TileLang compiles the same files, with only the imports changed."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import measure, peers, workers
from benchmarks.tables import Table

FOLDER = Path(__file__).parent.parent / "examples"
# Each example, and its FULL size in words.
SIZES = {
    "layer_norm": "16384 x 4096",
    "layer_norm_backward": "16384 x 4096",
    "gemv": "14336 x 8192",
    "int4_gemm": "1024 x 8192 x 8192",
    "fp8_gemm": "4096 x 4096 x 7168",
    "stream_k": "2560 x 2048 x 16384",
    "grouped_gemm": "16384 x 4096 x 4096, 8 experts",
    "attention_backward": "32 x 4096 x 128, causal",
    "varlen_attention": "24 sequences of up to 3000, 16 heads of 128",
    "split_kv_decoding": "8 caches of up to 16384, 8 x 8 heads of 128",
    "linear_attention": "128 x 2048 x 128",
    "top_k": "8 of 256, 131072 rows",
    "convolution": "64 x 56 x 56 x 256, 256 filters of 3 x 3",
}


def microseconds(name: str) -> list[float]:
    """The time of an example, and then TileLang's if that is installed. Both results are checked first."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))
    example, ported = importlib.import_module(name), peers.on_tilelang(FOLDER / f"{name}.py")
    with torch.device("cuda"):
        arguments = example.inputs(**example.FULL)
        expected = None if workers.rehearsing else example.reference(*arguments)
    works = [partial(getattr(module, name), *arguments) for module in (example, ported) if module]
    for work in works:
        results = work()
        if not workers.rehearsing:
            importlib.import_module("checking").compare(results, expected)
        for result in [results] if isinstance(results, torch.Tensor) else results:
            result.fill_(torch.nan if result.is_floating_point() else -1)  # the next kernel may be given this memory
    return [1000 * time for time in measure.in_turns(works)]


def _row(name: str) -> list[object]:
    ours, *others = microseconds(name)
    return [SIZES[name], round(ours), *([round(others[0]), others[0] / ours] if others else [])]


def report() -> Iterator[Table]:
    rows = {f"`{name}`": [partial(_row, name)] for name in SIZES}
    yield Table("The examples, in microseconds", ["Example", "Size", "pytile", "TileLang", "Ratio"], rows, mean=True)
