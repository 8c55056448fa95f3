"""The plain matmul and attention on the path that every GPU from sm_80 up has: cp.async and mma.sync."""

from __future__ import annotations

from torch.nn.attention import SDPBackend

from benchmarks import products, tiles, workloads
from benchmarks.measure import header


def run() -> None:
    header("cp.async and mma.sync, float16, in TFLOP/s", "Work", "pytile", "Peer", "Ratio")
    for sizes, tile in (((4096, 4096, 4096), tiles.MATMUL), ((4000, 4008, 4040), tiles.WIDE_MATMUL)):
        problem = products.matmul(*sizes)
        piped, serial = (
            problem.plain(workloads.matmul(*sizes, **how), tiles.PORTABLE) for how in (tile, tile | {"stages": 0})
        )
        problem.compare("`matmul`", piped, **{"cuBLAS": products.cublas(problem), "itself, unpipelined": serial})
    for causal in (False, True):
        problem = products.attention(shape := (4, 32, 4096, 128), causal)
        ours = problem.plain(workloads.attention(*shape, causal, **tiles.ATTENTION), tiles.PORTABLE)
        flash = products.torch_attention(SDPBackend.FLASH_ATTENTION, problem.inputs, causal)
        problem.compare("`attention`", ours, **{"torch's flash backend": flash})
