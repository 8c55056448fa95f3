"""Flash attention: the softmax is taken a tile of keys at a time, so the scores never leave registers."""

import math

import numpy as np

import pytile
import pytile.language as T


@pytile.kernel
def flash_attention(q, k, v, causal: bool = False, bm: int = 64, bn: int = 64):
    """softmax(q k^T / sqrt(size)) v, for each head."""
    heads, length, size = T.const("heads, length, size")
    q: T.Tensor((heads, length, size), "float16")
    k: T.Tensor((heads, length, size), "float16")
    v: T.Tensor((heads, length, size), "float16")
    out = T.empty((heads, length, size), "float16")
    scale = math.log2(math.e) / math.sqrt(size)  # so that exp2 can stand for exp

    with T.Kernel(T.ceildiv(length, bm), heads, threads=128) as (bx, head):
        q_tile = T.alloc_shared((bm, size), "float16")
        k_tile = T.alloc_shared((bn, size), "float16")
        v_tile = T.alloc_shared((bn, size), "float16")
        score = T.alloc_fragment((bm, bn), "float32")
        weight = T.alloc_fragment((bm, bn), "float16")
        # For each query, over the keys so far: the weighted values, the greatest score, and the sum of the weights.
        sums = T.alloc_fragment((bm, size), "float32")
        peak = T.alloc_fragment((bm,), "float32")
        total = T.alloc_fragment((bm,), "float32")
        decay = T.alloc_fragment((bm,), "float32")

        T.copy(q[head, bx * bm, 0], q_tile)
        T.clear(sums)
        T.fill(peak, -T.infinity("float32"))
        T.clear(total)
        keys = T.min(length, (bx + 1) * bm) if causal else length
        for step in T.Pipelined(T.ceildiv(keys, bn), num_stages=2):
            T.copy(k[head, step * bn, 0], k_tile)
            T.copy(v[head, step * bn, 0], v_tile)

            for i, j in T.Parallel(bm, bn):
                last = bx * bm + i if causal else length - 1
                score[i, j] = 0 if step * bn + j <= last else -T.infinity("float32")
            T.gemm(q_tile, k_tile, score, transpose_B=True)

            # Weights are relative to the peak. Where that rises, all that was summed before shrinks to match.
            T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=False)
            for i in T.Parallel(bm):
                decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                total[i] *= decay[i]
            for i, j in T.Parallel(bm, size):
                sums[i, j] *= decay[i]

            for i, j in T.Parallel(bm, bn):
                score[i, j] = T.exp2((score[i, j] - peak[i]) * scale)
            T.reduce_sum(score, total, dim=1, clear=False)
            T.copy(score, weight)
            T.gemm(weight, v_tile, sums)

        for i, j in T.Parallel(bm, size):
            out[head, bx * bm + i, j] = sums[i, j] / total[i]
    return out


def reference(q, k, v, causal):
    score = q.astype(np.float64) @ k.astype(np.float64).swapaxes(1, 2) / math.sqrt(q.shape[2])
    if causal:
        score = np.where(np.tri(q.shape[1], dtype=bool), score, -np.inf)
    weight = np.exp(score - score.max(axis=2, keepdims=True))
    return weight / weight.sum(axis=2, keepdims=True) @ v


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 200, 64)).astype(np.float16)
    for causal in (False, True):
        np.testing.assert_allclose(flash_attention(q, k, v, causal), reference(q, k, v, causal), atol=4e-3)
    print("Full and causal attention both match NumPy.")
