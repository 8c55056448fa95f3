"""The GEMMs of a mixture of experts, in one launch. How many tokens each expert has is known only on the GPU."""

import torch
from checking import check, matmul_reference, normal

import pytile
import pytile.language as T


@pytile.jit
def grouped_gemm(x, weights, counts, bm: int = 128, bn: int = 256, bk: int = 64, threads: int = 256):
    """Each token times its expert's matrix. The tokens are sorted by expert, and expert e has counts[e] of them."""
    tokens, experts, n, k = T.const("tokens, experts, n, k")
    x: T.Tensor((tokens, k), "float16")
    weights: T.Tensor((experts, k, n), "float16")
    counts: T.Tensor((experts,), "int32")
    y = T.empty((tokens, n), "float16")

    # No tile spans two experts, so each expert may add a partial one. Spare blocks find that they have no rows.
    with T.Kernel(T.ceildiv(n, bn), tokens // bm + experts, threads=threads) as (bx, by):
        x_tile = T.alloc_shared((bm, bk), "float16")
        weight_tile = T.alloc_shared((bk, bn), "float16")
        y_tile = T.alloc_shared((bm, bn), "float16")
        sums = T.alloc_fragment((bm, bn), "float32")
        expert, first, rows = T.alloc_var("int32", 0), T.alloc_var("int32", 0), T.alloc_var("int32", 0)

        tokens_before, tiles_before = T.alloc_var("int32", 0), T.alloc_var("int32", 0)
        for e in T.serial(experts):
            skipped = (by - tiles_before) * bm
            if skipped >= 0:
                expert = e
                first = tokens_before + skipped
                rows = counts[e] - skipped
            tokens_before += counts[e]
            tiles_before += T.ceildiv(counts[e], bm)

        T.clear(sums)
        for step in T.Pipelined(T.if_then_else(rows > 0, T.ceildiv(k, bk), 0), num_stages=4):
            T.copy(x[first, step * bk], x_tile)
            T.copy(weights[expert, step * bk, bx * bn], weight_tile)
            T.gemm(x_tile, weight_tile, sums)
        T.copy(sums, y_tile)
        for i, j in T.Parallel(bm, bn):
            if i < rows:
                y[first + i, bx * bn + j] = y_tile[i, j]
    return y


def inputs(counts, n, k):
    return normal(sum(counts), k), normal(len(counts), k, n), torch.tensor(counts, dtype=torch.int32)


def reference(x, weights, counts):
    return [torch.cat(parts) for parts in zip(*map(matmul_reference, x.split(counts.tolist()), weights))]


SMALL = {"counts": [3, 0, 130], "n": 72, "k": 136}
FULL = {"counts": [2900, 410, 0, 1777, 5003, 64, 3333, 2897], "n": 4096, "k": 4096}

if __name__ == "__main__":
    check(grouped_gemm, reference, inputs, SMALL, FULL)
