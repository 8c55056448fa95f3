"""`pytile.fuse`, as a fraction of the speed of a device-to-device copy: each schedule, and torch.compile."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import pytile
import pytile.language as T
from benchmarks.measure import check, of_a_copy, seconds
from benchmarks.tables import Table, label

Function = Callable[..., Any]


def transpose(x: Any) -> Any:
    return x.transpose(-2, -1)


def to_nhwc(x: Any) -> Any:
    return x.permute(0, 2, 3, 1)


def to_nchw(x: Any) -> Any:
    return x.permute(0, 3, 1, 2)


def example(a: Any, b: Any, c: Any) -> Any:
    return T.max(a + b, 0).transpose(0, 1) * c


def example_in_torch(a: Any, b: Any, c: Any) -> Any:
    return torch.relu(a + b).transpose(0, 1) * c


# What is computed, the shape of each input, and their dtype.
CASES: list[tuple[Function, list[tuple[int, ...]], torch.dtype]] = [
    (example, [(16384, 16384)] * 3, torch.bfloat16),
    (transpose, [(16384, 16384)], torch.float32),
    (transpose, [(16384, 16384)], torch.bfloat16),
    (transpose, [(16383, 16385)], torch.bfloat16),
    (transpose, [(4096, 256, 256)], torch.bfloat16),
    (to_nhwc, [(1024, 3, 224, 224)], torch.float32),
    (to_nhwc, [(1024, 3, 224, 224)], torch.bfloat16),
    (to_nchw, [(1024, 224, 224, 3)], torch.bfloat16),
    (to_nhwc, [(1024, 64, 56, 56)], torch.bfloat16),
    (to_nhwc, [(4096, 1024, 7, 7)], torch.bfloat16),
]


def _strategy(function: Function, inputs: list[torch.Tensor], output_side: bool) -> Function | None:
    """The fusion with TMA and the transpose on that side, where that is legal."""
    plan = pytile.fuse(function, tma=True).plan(*inputs)
    if not (plan.use_tma_load or plan.use_tma_store):
        return None
    wish = dataclasses.replace(plan, use_tma_load=True, use_tma_store=output_side, is_output_smem_transpose=output_side)
    fused = pytile.fuse(function, params=wish)
    return fused if fused.plan(*inputs) == wish else None


@functools.cache
def _warm_up() -> None:
    """Have both compilers load their libraries."""
    for compiled in (pytile.fuse(lambda x: x + 1), torch.compile(lambda x: x + 1)):
        compiled(torch.ones(77, device="cuda"))


def _measure(function: Function, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[object]:
    inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
    plain = example_in_torch if function is example else function
    torch.compiler.reset()
    ours, theirs = pytile.fuse(function), torch.compile(lambda *xs: plain(*xs).contiguous(), dynamic=False)
    first_calls = [seconds(partial(work, *inputs)) for work in (ours, theirs)]
    want, moved = plain(*inputs).float(), (len(inputs) + 1) * inputs[0].nbytes

    def ratio(work: Function | None, tolerance: float = 0) -> float | None:
        return work and of_a_copy(partial(work, *inputs), moved, lambda got: check(got, want, tolerance))

    schedules = [ours, *(_strategy(function, inputs, side) for side in (False, True))]
    # torch.compile keeps intermediate values in float32, so it rounds differently.
    return [*map(ratio, schedules), ratio(theirs, 1e-2), *first_calls]


def report() -> Iterator[Table]:
    columns = ["Work", "No TMA (default)", "TMA, input side", "TMA, output side", "torch.compile"]
    names = {example: "`max(a + b, 0).T * c`", transpose: "transpose", to_nhwc: "to NHWC", to_nchw: "to NCHW"}
    rows = {
        f"{names[function]}, {label(shapes[0], dtype)}": [partial(_measure, function, shapes, dtype)]
        for function, shapes, dtype in CASES
    }
    yield Table("`pytile.fuse`", [*columns, "First call, s", "torch.compile's, s"], rows, cold=_warm_up)
