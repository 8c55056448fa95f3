"""Kernels that read their token count at launch, beside the same kernels compiled for that one count."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pytile
from benchmarks import measure, shape_kernels, tiles, workers
from benchmarks.tables import Table

_CONSTANT = {"pytile.disable_launch_sizes": True}
# The label of each, its function, its arrays' shapes for a count, its static arguments, and the counts.
CASES: list[tuple[str, Callable[..., Any], Callable[[int], list[tuple[int, ...]]], dict[str, Any], tuple[int, ...]]] = [
    ("`softmax`, rows of 8192", shape_kernels.softmax, lambda n: [(n, 8192)], {}, (100, 250, 16001)),
    (
        "`layer_norm`, rows of 4096",
        shape_kernels.layer_norm,
        lambda n: [(n, 4096), (4096,), (4096,)],
        {},
        (100, 101, 32001),
    ),
    ("`add`", shape_kernels.add, lambda n: [(n,), (n,)], {}, (100_001, 50_000_001, 1 << 26)),
    (
        "`matmul`, by 4096 x 4096",
        shape_kernels.matmul,
        lambda n: [(n, 4096), (4096, 4096)],
        tiles.HOPPER_MATMUL,
        (300, 1500, 4001, 4096),
    ),
    ("`attention`, 32 heads", shape_kernels.attention, lambda n: [(1, 32, n, 128)] * 3, {}, (500, 4001, 4096)),
    ("causal `attention`", shape_kernels.attention, lambda n: [(1, 32, n, 128)] * 3, {"causal": True}, (4001, 4096)),
]


def arrays(shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.float16) for shape in shapes]


def _compared(function: Any, shapes: Any, statics: dict[str, Any], count: int) -> list[object]:
    constant, varying = pytile.kernel(function, pass_configs=_CONSTANT), pytile.kernel(function)
    varying.compile(*arrays(shapes(2 * count)), **statics)
    inputs = arrays(shapes(count))
    if not any(remark.id == "size-read" for remark in varying.compile(*inputs, **statics).remarks):
        raise workers.WrongResult("the count has stayed constant")
    works = [partial(each, *inputs, **statics) for each in (varying, constant)]
    measure.check(works[0](), works[1](), 0)
    at_launch, fixed = measure.in_turns(works)
    return [f"{1000 * at_launch:.1f}", f"{1000 * fixed:.1f}", fixed / at_launch]


def report() -> Iterator[Table]:
    rows = {
        f"{label}, {count:,}": [partial(_compared, function, shapes, statics, count)]
        for label, function, shapes, statics, counts in CASES
        for count in counts
    }
    columns = ["Kernel, and its count", "Read at launch", "Constant", "Speed"]
    yield Table("Sizes that are read at launch, in microseconds", columns, rows)
