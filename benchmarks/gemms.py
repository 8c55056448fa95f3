"""Operands and checked timings for GEMM and attention."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import pytile
from benchmarks.measure import check, in_turns
from benchmarks.tables import label

COLUMNS = ("Work", "Peer", "TFLOP/s", "Ratio")
HEADS = (4, 32, 4096, 128)
Work = Callable[[], torch.Tensor]


class Problem(NamedTuple):
    inputs: list[torch.Tensor]
    want: torch.Tensor  # in float32
    operations: float

    def compare(self, ours: Work, *peers: Work | None) -> list[object]:
        """Our TFLOP/s, and then our speed against each peer that is installed."""
        works = [ours, *filter(None, peers)]
        for work in works:
            check(work(), self.want, 4e-3 if self.inputs[0].dtype is torch.float16 else 2e-2)
        time, *others = in_turns(works)
        return [round(self.operations / time / 1e9), *(other / time for other in others)]

    def bound(self, kernel: Any) -> Work | None:
        """A kernel of workloads.py, which takes its output last."""
        out = torch.full(self.want.shape, torch.nan, device="cuda", dtype=self.inputs[0].dtype)
        return kernel and (lambda: (kernel(*self.inputs, out), out)[1])

    def plain(self, program: Any, pass_configs: dict[str, bool] | None = None) -> Work:
        kernel = pytile.compile(program, pass_configs=pass_configs)
        flawed = any(used.spill_store_bytes or used.warnings for used in kernel.resources().values())
        if flawed or any(remark.fallback for remark in kernel.remarks):
            raise AssertionError(f"a benchmark kernel spills or falls back:\n{kernel.explain()}")
        work = self.bound(kernel)
        assert work
        return work


def name(work: str, sizes: tuple[int, ...], dtype: torch.dtype = torch.float16, causal: bool = False) -> str:
    return f"`{work}`, {label(sizes, dtype is not torch.float16 and dtype)}" + ", causal" * causal


def matmul(m: int, n: int, k: int, dtype: torch.dtype = torch.float16, weight: bool = False) -> Problem:
    """With `weight`, the second operand is the transpose of a contiguous matrix, as in a linear layer."""
    a, b = torch.randn(m, k, device="cuda", dtype=dtype), torch.randn(k, n, device="cuda", dtype=dtype)
    b = b.T.contiguous().T if weight else b
    return Problem([a, b], a.float() @ b.float(), 2 * m * n * k)


def attention(shape: tuple[int, ...], causal: bool, dtype: torch.dtype = torch.float16) -> Problem:
    inputs = [torch.randn(shape, device="cuda", dtype=dtype) for _ in range(3)]
    want = torch_attention(SDPBackend.EFFICIENT_ATTENTION, [x.float() for x in inputs], causal)()
    operations = 4 * inputs[0].numel() * shape[2] / (2 if causal else 1)
    return Problem(inputs, want, operations)


def torch_attention(backend: SDPBackend, inputs: list[torch.Tensor], causal: bool) -> Work:
    def work() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*inputs, is_causal=causal)

    return work


def cublas(problem: Problem) -> Work:
    return partial(torch.matmul, *problem.inputs)
