"""`pytile.fuse`, as a fraction of the speed of a device-to-device copy: each schedule, and torch.compile."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import pytile
import pytile.language as T
from benchmarks.measure import check, header, milliseconds, row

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


# What is computed, the shape of each input, and their dtype. The example is first, while no compiler has run.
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


def _first_call(work: Function, inputs: list[torch.Tensor]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure(function: Function, inputs: list[torch.Tensor]) -> list[object]:
    plain = example_in_torch if function is example else function
    torch.compiler.reset()
    ours, theirs = pytile.fuse(function), torch.compile(lambda *xs: plain(*xs).contiguous(), dynamic=False)
    seconds = [_first_call(work, inputs) for work in (ours, theirs)]
    want = plain(*inputs).float()
    source = torch.randint(0, 255, ((len(inputs) + 1) * inputs[0].nbytes // 2,), device="cuda", dtype=torch.uint8)
    copy = milliseconds(partial(torch.empty_like(source).copy_, source))

    def ratio(work: Function | None, tolerance: float = 0) -> object:
        if work is None:
            return ""
        check(work(*inputs), want, tolerance)
        return copy / milliseconds(partial(work, *inputs))

    schedules = [ours, *(_strategy(function, inputs, side) for side in (False, True))]
    # torch.compile keeps intermediate values in float32, so it rounds differently.
    return [*map(ratio, schedules), ratio(theirs, 1e-2), *seconds]


def run() -> None:
    columns = ["No TMA (default)", "TMA, input side", "TMA, output side", "torch.compile"]
    columns += ["First call, s", "torch.compile's, s"]
    header("`pytile.fuse`, as a fraction of a device copy", "Work", *columns)
    for function, shapes, dtype in CASES:
        inputs = [torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes]
        name = "`max(a + b, 0).T * c`" if function is example else function.__name__.replace("_", " ")
        row([f"{name}, {' x '.join(map(str, shapes[0]))} {str(dtype)[6:]}", *_measure(function, inputs)])
