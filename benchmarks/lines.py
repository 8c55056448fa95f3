"""Cross-entropy, the norms with a residual, and softmax on awkward lines, as fractions of a device copy's speed."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.arrays import Case
from benchmarks.measure import RUNS, check, of_a_copy
from benchmarks.tables import Job, Peer, Table, label
from pytile import ops

TOKENS, STREAM, CHECKED = 4096, (16384, 4096), 256
COLUMNS, LONG_ROWS = (
    [(4096, 32768), (4096, 32771), (32768, 4096), (32768, 4099)],
    [((21, 3 << 20), torch.float32), ((21, 6 << 20), torch.bfloat16)],
)
Function = Callable[..., torch.Tensor]


def loss_ratios(function: Function, classes: int) -> list[float]:
    """The forward pass must read the logits; the backward pass must read them, and write their gradient."""
    x = torch.randn((TOKENS if classes < 100_000 else TOKENS // 2, classes), device="cuda", dtype=torch.bfloat16)
    target = torch.randint(classes, x.shape[:1], device="cuda")
    some = x[:CHECKED].float().requires_grad_()
    reference = torch.nn.functional.cross_entropy
    (gradient,) = torch.autograd.grad(reference(some, target[:CHECKED], reduction="sum") / len(x), some)
    mean = torch.stack([reference(a.float(), b) for a, b in zip(x.split(CHECKED), target.split(CHECKED))]).mean()
    forward = of_a_copy(partial(function, x, target), x.nbytes, lambda got: check(got, mean, 1e-2))
    loss = function(x.requires_grad_(), target)
    seed = torch.ones_like(loss)

    def backward() -> torch.Tensor:
        return torch.autograd.grad(loss, x, seed, retain_graph=True)[0]

    return [forward, of_a_copy(backward, 2 * x.nbytes, lambda got: check(got[:CHECKED], gradient, 1e-2))]


def _in_torch(name: str, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    return getattr(torch, name)(x if residual is None else x + residual, weight.shape, weight, eps=1e-5)


def _in_pytile(name: str, x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> torch.Tensor:
    result = getattr(ops, name)(x, weight, eps=1e-5, residual=residual)
    return result if residual is None else result[0]


def _norm_ratio(function: Function, name: str, has_residual: bool) -> float:
    x, weight = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in (STREAM, STREAM[1:]))
    residual = torch.randn_like(x) if has_residual else None
    want = _in_torch(name, x.float(), weight.float(), residual)
    moved = (4 if has_residual else 2) * x.nbytes
    return of_a_copy(partial(function, name, x, weight, residual), moved, lambda got: check(got, want, 1e-2))


def softmax_case(shape: tuple[int, int], dtype: torch.dtype, dim: int) -> Case:
    in_torch = partial(torch.softmax, dim=dim)
    reference = in_torch if dim else lambda x: x.T.contiguous().softmax(1).T
    return Case(shape, dtype, partial(ops.softmax, dim=dim), reference, in_torch, (1 - dim, 1 - dim))


def report() -> Iterator[Table]:
    losses = {
        f"{classes} classes": [
            partial(loss_ratios, ops.cross_entropy, classes),
            Peer(loss_ratios, torch.nn.functional.cross_entropy, classes),
        ]
        for classes in (50_257, 128_256)
    }
    yield Table("Cross-entropy in bfloat16", ["Work", "Forward", "Backward", "torch, forward", "Backward"], losses)
    rows: dict[str, list[Job]] = {}
    for name, has_residual in ("layer_norm", False), ("layer_norm", True), ("rms_norm", True):
        jobs = [partial(_norm_ratio, _in_pytile, name, has_residual), Peer(_norm_ratio, _in_torch, name, has_residual)]
        rows[f"`ops.{name}`{' with a residual' * has_residual}, {label(STREAM, torch.bfloat16)}"] = jobs
    cases = [("down columns", softmax_case(shape, torch.bfloat16, 0)) for shape in COLUMNS]
    for way, case in cases + [("on rows of 12 MB", softmax_case(*each, 1)) for each in LONG_ROWS]:
        jobs = [partial(case.ratio, runs=RUNS), Peer(case.ratio, case.in_torch, 3)]
        rows[f"`ops.softmax` {way}, {label(case.shape, case.dtype)}"] = jobs
    yield Table("Norms and awkward lines", ["Work", "pytile", "torch"], rows)
