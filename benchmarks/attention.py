"""Attention as a user first writes it, forwards and backwards, beside cuDNN on sm_90a."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from benchmarks import examples, gemms, measure, tiles, workloads
from benchmarks.tables import Table, label


def forward(size: int, causal: bool, tile: dict[str, int]) -> list[object]:
    shape = (*gemms.HEADS[:3], size)
    problem = gemms.attention(shape, causal)
    ours = problem.plain(workloads.attention(*shape, causal, **tile))
    return ["cuDNN", *problem.compare(ours, gemms.torch_attention(SDPBackend.CUDNN_ATTENTION, problem.inputs, causal))]


def backward_example() -> Any:
    if str(examples.FOLDER) not in sys.path:
        sys.path.append(str(examples.FOLDER))
    return importlib.import_module("attention_backward")


def backward_times(*kernels: Callable[..., Any], **sizes: int) -> list[float]:
    """The milliseconds of each kernel, which is checked against cuDNN, and then those of cuDNN."""
    with torch.device("cuda"):
        arguments = backward_example().inputs(**sizes)
    dout, *inputs = (x[None].detach() for x in arguments[:4])
    out = gemms.torch_attention(SDPBackend.CUDNN_ATTENTION, [x.requires_grad_() for x in inputs], True)()
    cudnn = partial(torch.autograd.grad, out, inputs, dout, retain_graph=True)
    works = [partial(kernel, *arguments) for kernel in kernels]
    for work in works:
        for got, want in zip(work(), cudnn(), strict=True):
            measure.check(got, want[0].float(), 4e-3)
    return measure.in_turns([*works, cudnn])


def backward(heads: int, length: int, size: int) -> list[object]:
    ours, cudnn = backward_times(backward_example().attention_backward, heads=heads, length=length, size=size)
    return ["cuDNN", round(5 * heads * length**2 * size / ours / 1e9), cudnn / ours]


def report() -> Iterator[Table]:
    rows = {
        gemms.name("attention", (*gemms.HEADS[:3], size), causal=causal): [partial(forward, size, causal, tile)]
        for (size, causal), tile in tiles.HOPPER_ATTENTIONS.items()
    }
    for causal in (False, True):
        name = gemms.name("attention", (*gemms.HEADS[:3], 64), causal=causal)
        rows[f"{name}, tiles of 128 queries"] = [partial(forward, 64, causal, tiles.HOPPER_ATTENTION)]
    rows[f"`attention_backward`, {label(gemms.HEADS[1:])}, causal"] = [partial(backward, *gemms.HEADS[1:])]
    yield Table("Plain attention on Hopper", gemms.COLUMNS, rows)
