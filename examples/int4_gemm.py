"""A linear layer with 4-bit weights, which are unpacked in registers on their way to the tensor cores.

Hopper takes only a GEMM's left operand from registers, so a block computes the transpose of its tile.
"""

import torch
from checking import check, matmul_reference, normal

import pytile
import pytile.language as T

GROUP = 128  # neighbouring weights that share a scale


@pytile.jit
def int4_gemm(x, packed, scales, bm: int = 256, bn: int = 128, bk: int = 64, threads: int = 256):
    """x @ w^T. A byte holds two codes, the low one first, and a weight is (code - 8) * scale."""
    m, n, k, pairs, groups = T.const("m, n, k, pairs, groups")
    x: T.Tensor((m, k), "float16")
    packed: T.Tensor((n, pairs), "uint8")
    scales: T.Tensor((groups, n), "float16")
    y = T.empty((m, n), "float16")

    with T.Kernel(T.ceildiv(m, bm), T.ceildiv(n, bn), threads=threads) as (bx, by):
        x_tile = T.alloc_shared((bm, bk), "float16")
        packed_tile = T.alloc_shared((bn, bk // 2), "uint8")
        y_tile = T.alloc_shared((bm, bn), "float16")
        scale = T.alloc_fragment((bn,), "float16")
        weight = T.alloc_fragment((bn, bk), "float16")
        sums = T.alloc_fragment((bn, bm), "float32")

        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=4):
            T.copy(x[bx * bm, step * bk], x_tile)
            T.copy(packed[by * bn, step * (bk // 2)], packed_tile)
            T.copy(scales[step * bk // GROUP, by * bn], scale)
            for i, j in T.Parallel(bn, bk):
                code = (packed_tile[i, j // 2] >> (j % 2 * 4)) & 15
                weight[i, j] = T.cast(T.cast(code, "int32") - 8, "float16") * scale[i]
            T.gemm(weight, x_tile, sums, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

        for i, j in T.Parallel(bn, bm):
            y_tile[j, i] = sums[i, j]
        T.copy(y_tile, y[bx * bm, by * bn])
    return y


def inputs(m, n, k):
    return normal(m, k), torch.randint(256, (n, k // 2), dtype=torch.uint8), normal(-(-k // GROUP), n) / 64


def reference(x, packed, scales):
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    weight = (codes.half() - 8) * scales.T.repeat_interleave(GROUP, 1)[:, : x.shape[1]]
    return matmul_reference(x, weight.T)


SMALL, FULL = {"m": 20, "n": 136, "k": 352}, {"m": 1024, "n": 8192, "k": 8192}

if __name__ == "__main__":
    check(int4_gemm, reference, inputs, SMALL, FULL)
