"""The plain matmul and attention on the path that every GPU from sm_80 up has: cp.async and mma.sync."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torch.nn.attention import SDPBackend

from benchmarks import gemms, tiles, workloads
from benchmarks.tables import Table


def _matmul(sizes: tuple[int, int, int], tile: dict[str, int]) -> list[object]:
    problem = gemms.matmul(*sizes)
    piped, serial = (
        problem.plain(workloads.matmul(*sizes, **how), tiles.PORTABLE) for how in (tile, tile | {"stages": 0})
    )
    return ["cuBLAS", *problem.compare(piped, gemms.cublas(problem), serial)]


def _attention(causal: bool) -> list[object]:
    problem = gemms.attention(gemms.HEADS, causal)
    ours = problem.plain(workloads.attention(*gemms.HEADS, causal, **tiles.ATTENTION), tiles.PORTABLE)
    flash = gemms.torch_attention(SDPBackend.FLASH_ATTENTION, problem.inputs, causal)
    return ["torch's flash backend", *problem.compare(ours, flash)]


def report() -> Iterator[Table]:
    rows = {}
    for sizes, tile in (((4096, 4096, 4096), tiles.MATMUL), ((4000, 4008, 4040), tiles.WIDE_MATMUL)):
        rows[gemms.name("matmul", sizes)] = [partial(_matmul, sizes, tile)]
    for causal in (False, True):
        rows[gemms.name("attention", gemms.HEADS, causal=causal)] = [partial(_attention, causal)]
    yield Table("GEMM and attention without wgmma", [*gemms.COLUMNS, "Gain from pipelining"], rows)
