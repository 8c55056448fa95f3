"""Matrix products and attention in float16, beside the vendor's libraries."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import pytile
from benchmarks import workloads
from benchmarks.measure import check, header, milliseconds, row

MATMUL_TILE = {"bm": 128, "bn": 128, "bk": 64, "stages": 3, "threads": 128}
ATTENTION_TILE = {"bm": 128, "bn": 64, "stages": 2, "threads": 128}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.float16)


def _checked_time(work: Callable[[], torch.Tensor], want: torch.Tensor) -> float:
    check(work(), want, 4e-3)
    return milliseconds(work)


def _plain_time(program: Any, inputs: list[torch.Tensor], want: torch.Tensor) -> float:
    kernel = pytile.compile(program, out_idx=-1)
    spills = any(used.spill_store_bytes for used in kernel.resources().values())
    if spills or any(remark.fallback for remark in kernel.remarks):
        raise AssertionError(f"a benchmark kernel spills or falls back:\n{kernel.explain()}")
    return _checked_time(partial(kernel, *inputs), want)


def _report(name: str, operations: float, ours: float, peer: str, theirs: float) -> None:
    row([name, round(operations / ours / 1e9), f"{peer} {operations / theirs / 1e9:.0f}", theirs / ours])


def _matmul(m: int, n: int, k: int) -> None:
    a, b = _random(m, k), _random(k, n)
    want, operations, size = a.float() @ b.float(), 2 * m * n * k, f"{m} x {n} x {k}"
    cublas = _checked_time(partial(torch.matmul, a, b), want)
    plain = _plain_time(workloads.matmul(m, n, k, **MATMUL_TILE), [a, b], want)
    serial = _plain_time(workloads.matmul(m, n, k, **{**MATMUL_TILE, "stages": 0}), [a, b], want)
    _report(f"`matmul`, {size}", operations, plain, "cuBLAS", cublas)
    _report("the same", operations, plain, "itself with `num_stages=0`", serial)
    _report(
        f"`ops.matmul`, {size}", operations, _checked_time(partial(pytile.ops.matmul, a, b), want), "cuBLAS", cublas
    )


def _attention(shape: tuple[int, int, int, int], causal: bool) -> None:
    inputs = [_random(*shape) for _ in range(3)]
    operations = 4 * inputs[0].numel() * shape[2] / (2 if causal else 1)
    size = " x ".join(map(str, shape)) + (", causal" if causal else "")
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        want = scaled_dot_product_attention(*(x.float() for x in inputs), is_causal=causal)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        flash = _checked_time(partial(scaled_dot_product_attention, *inputs, is_causal=causal), want)
    plain = _plain_time(workloads.attention(*shape, causal, **ATTENTION_TILE), inputs, want)
    ready_made = _checked_time(partial(pytile.ops.attention, *inputs, causal), want)
    _report(f"`attention`, {size}", operations, plain, "torch's flash backend", flash)
    _report(f"`ops.attention`, {size}", operations, ready_made, "torch's flash backend", flash)


def run() -> None:
    header("Tensor cores, float16, in TFLOP/s", "Work", "pytile", "Peer", "Ratio")
    _matmul(4096, 4096, 4096)
    _matmul(4000, 4008, 4040)
    for causal in (False, True):
        _attention((4, 32, 4096, 128), causal)
