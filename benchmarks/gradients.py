"""The backward passes of pytile.ops, beside those of torch's own operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.measure import check, in_turns
from benchmarks.tables import Table, label
from pytile import ops

Function = Callable[..., torch.Tensor]


def _compare(ours: Function, theirs: Function, *shapes: tuple[int, ...]) -> list[object]:
    inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    exact = [each.detach().float().requires_grad_() for each in inputs]
    results = ours(*inputs), theirs(*inputs)
    seed = torch.randn_like(results[0])
    works = [partial(torch.autograd.grad, result, inputs, seed, retain_graph=True) for result in results]
    for got, want in zip(works[0](), torch.autograd.grad(theirs(*exact), exact, seed.float())):
        check(got, want, 2e-2)
    works[1]()  # so that its kernels are loaded before it is timed
    own, peer = in_turns(works)
    return [round(own * 1000), peer / own]


def report() -> Iterator[Table]:
    cases = []
    for shape in [(65536, 1024), (16384, 4096), (2048, 32768)]:
        cases.append(("softmax", ops.softmax, partial(torch.softmax, dim=-1), shape))
        cases.append(("rms_norm", ops.rms_norm, lambda x, w: torch.rms_norm(x, w.shape, w, 1e-6), shape, shape[1:]))
    cases.append(("cumsum", partial(ops.cumsum, dim=1), partial(torch.cumsum, dim=1), (16384, 4096)))
    cases.append(("matmul", ops.matmul, torch.matmul, (4096, 4096), (4096, 4096)))
    rows = {f"`ops.{name}`, {label(case[2])}": [partial(_compare, *case)] for name, *case in cases}
    yield Table("Backward passes", ["Work", "Microseconds", "Ratio to torch"], rows)
