"""The backward passes of pytile.ops, beside those of torch's own operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from benchmarks.measure import check, header, in_turns, row
from pytile import ops

Function = Callable[..., torch.Tensor]


def _compare(name: str, ours: Function, theirs: Function, *shapes: tuple[int, ...]) -> None:
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    exact = [each.detach().float().requires_grad_() for each in inputs]
    results = ours(*inputs), theirs(*inputs)
    seed = torch.randn_like(results[0])
    works = [partial(torch.autograd.grad, result, inputs, seed, retain_graph=True) for result in results]
    for got, want in zip(works[0](), torch.autograd.grad(theirs(*exact), exact, seed.float())):
        check(got, want, 2e-2)
    own, peer = in_turns(works)
    row([f"`{name}`, {' x '.join(map(str, shapes[0]))}", own * 1000, peer / own])


def run() -> None:
    header("Backward passes in bfloat16", "Work", "Microseconds", "Speed, as a multiple of torch's")
    for shape in [(65536, 1024), (16384, 4096), (2048, 32768)]:
        _compare("softmax", ops.softmax, partial(torch.softmax, dim=-1), shape)
        _compare("rms_norm", ops.rms_norm, lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6), shape, shape[1:])
    _compare("cumsum", partial(ops.cumsum, dim=1), partial(torch.cumsum, dim=1), (16384, 4096))
    _compare("matmul", ops.matmul, torch.matmul, (4096, 4096), (4096, 4096))
