"""A GEMM of 8-bit floats with a scale for each block of the operands, as in DeepSeek-V3.

Each block's GEMM is scaled and added in float32, which also limits the error of the tensor cores' short sums.
"""

import torch
from checking import check, normal

import pytile
import pytile.language as T

BLOCK = 128


@pytile.jit
def fp8_gemm(a, a_scales, b, b_scales, bm: int = 128, threads: int = 256):
    """a @ b^T in bfloat16. `a` has a scale for each 1 x BLOCK of its elements, and `b` for each BLOCK x BLOCK."""
    m, n, k, steps, panels = T.const("m, n, k, steps, panels")
    a: T.Tensor((m, k), "float8_e4m3fn")
    a_scales: T.Tensor((steps, m), "float32")
    b: T.Tensor((n, k), "float8_e4m3fn")
    b_scales: T.Tensor((steps, panels), "float32")
    c = T.empty((m, n), "bfloat16")

    with T.Kernel(panels, T.ceildiv(m, bm), threads=threads) as (bx, by):
        a_tile = T.alloc_shared((bm, BLOCK), "float8_e4m3fn")
        b_tile = T.alloc_shared((BLOCK, BLOCK), "float8_e4m3fn")
        c_tile = T.alloc_shared((bm, BLOCK), "bfloat16")
        scale = T.alloc_fragment((bm,), "float32")
        part = T.alloc_fragment((bm, BLOCK), "float32")
        sums = T.alloc_fragment((bm, BLOCK), "float32")

        T.use_swizzle(panel_size=8)
        T.clear(sums)
        for step in T.Pipelined(steps, num_stages=4):
            T.copy(a[by * bm, step * BLOCK], a_tile)
            T.copy(b[bx * BLOCK, step * BLOCK], b_tile)
            for i in T.Parallel(bm):
                scale[i] = a_scales[step, by * bm + i] * b_scales[step, bx]
            T.gemm(a_tile, b_tile, part, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(bm, BLOCK):
                sums[i, j] += part[i, j] * scale[i]
        T.copy(sums, c_tile)
        T.copy(c_tile, c[by * bm, bx * BLOCK])
    return c


def inputs(m, n, k):
    a, b = (normal(rows, k, dtype=torch.float8_e4m3fn) for rows in (m, n))
    steps, panels = -(-k // BLOCK), -(-n // BLOCK)
    return a, torch.rand(steps, m) + 0.5, b, torch.rand(steps, panels) + 0.5


def reference(a, a_scales, b, b_scales):
    n, k = b.shape
    a = a.double() * a_scales.T.repeat_interleave(BLOCK, 1)[:, :k]
    b = b.double() * b_scales.T.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:n, :k]
    return a @ b.T, 2.0**-12 * (a.abs() @ b.abs().T)  # Hopper cuts such sums to about 14 bits


SMALL, FULL = {"m": 70, "n": 136, "k": 656}, {"m": 4096, "n": 4096, "k": 7168}

if __name__ == "__main__":
    check(fp8_gemm, reference, inputs, SMALL, FULL)
