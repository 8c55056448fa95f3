"""Matrix products and attention on sm_90a: pytile.ops beside the vendor's libraries, plain kernels beside TileLang."""

from __future__ import annotations

import statistics
from functools import partial

import torch
from torch.nn.attention import SDPBackend

import pytile
from benchmarks import peers, products, tiles, workloads
from benchmarks.measure import header, row

SQUARES = [(4096, 4096, 4096), (8192, 8192, 8192), (4000, 4008, 4040)]
# Tokens, outputs and inputs of the linear layers of models with 768, 2048, 4096 and 8192 channels.
LAYERS = [
    (16384, 2304, 768),
    (16384, 3072, 768),
    (16384, 768, 3072),
    (8192, 50304, 768),
    (8192, 6144, 2048),
    (8192, 2048, 8192),
    (4096, 6144, 4096),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (512, 11008, 4096),
    (2048, 10240, 8192),
    (2048, 8192, 28672),
]
HEADS = (4, 32, 4096, 128)
DTYPES = (torch.float16, torch.bfloat16)


def _ready_made_matmul(problem: products.Problem) -> float:
    return problem.compare(
        "`ops.matmul`", partial(pytile.ops.matmul, *problem.inputs), cuBLAS=products.cublas(problem)
    )[0]


def _ready_made() -> None:
    for dtype in DTYPES:
        for sizes in SQUARES:
            _ready_made_matmul(products.matmul(*sizes, dtype))
    ratios = [_ready_made_matmul(products.matmul(*sizes, torch.bfloat16, weight=True)) for sizes in LAYERS]
    row([f"those {len(LAYERS)} layers, geometric mean", "", "", statistics.geometric_mean(ratios)])
    others = [((4, 32, 4096, 64), torch.float16), ((4, 32, 4001, 128), torch.float16)]
    for shape, dtype in [*((HEADS, dtype) for dtype in DTYPES), *others]:
        for causal in (False, True):
            problem = products.attention(shape, causal, dtype)
            cudnn = products.torch_attention(SDPBackend.CUDNN_ATTENTION, problem.inputs, causal)
            problem.compare("`ops.attention`", partial(pytile.ops.attention, *problem.inputs, causal), cuDNN=cudnn)


def _plain() -> None:
    cases = [("matmul", sizes, tiles.HOPPER_MATMUL) for sizes in SQUARES]
    cases += [("attention", (*HEADS, causal), tiles.HOPPER_ATTENTION) for causal in (False, True)]
    for name, sizes, tile in cases:
        problem = products.matmul(*sizes) if name == "matmul" else products.attention(sizes[:4], sizes[4])
        theirs = problem.bound(peers.tilelang_kernel(name, *sizes, **tile))
        ours = problem.plain(getattr(workloads, name)(*sizes, **tile))
        problem.compare(f"`{name}`", ours, TileLang=theirs)


def run() -> None:
    if torch.cuda.get_device_capability() != (9, 0):
        print("\nThe rows for TMA and wgmma need an sm_90 GPU.")
        return
    header("TMA and wgmma, float16 unless named, in TFLOP/s", "Work", "pytile", "Peer", "Ratio")
    _ready_made()
    _plain()
