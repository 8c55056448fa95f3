"""Causal attention over sequences of different lengths, which lie end to end with no padding."""

import itertools

import torch
from checking import attention, check, normal

import pytile
import pytile.language as T

LOG2E = 1.4426950408889634


@pytile.jit
def varlen_attention(q, k, v, starts, longest: int, bm: int = 128, bn: int = 128, threads: int = 256):
    """Sequence s is tokens starts[s] to starts[s + 1], and none has more than `longest`. One compilation serves any
    number of tokens and sequences.
    """
    tokens, edges = T.dynamic("tokens"), T.dynamic("edges")
    heads, size = T.const("heads, size")
    q: T.Tensor((tokens, heads, size), "float16")
    k: T.Tensor((tokens, heads, size), "float16")
    v: T.Tensor((tokens, heads, size), "float16")
    starts: T.Tensor((edges,), "int32")
    out = T.empty((tokens, heads, size), "float16")

    with T.Kernel(T.ceildiv(longest, bm), heads, edges - 1, threads=threads) as (bx, head, sequence):
        q_tile = T.alloc_shared((bm, size), "float16")
        k_tile = T.alloc_shared((bn, size), "float16")
        v_tile = T.alloc_shared((bn, size), "float16")
        out_tile = T.alloc_shared((bm, size), "float16")
        score = T.alloc_fragment((bm, bn), "float32")
        weight = T.alloc_fragment((bm, bn), "float16")
        sums = T.alloc_fragment((bm, size), "float32")
        peak = T.alloc_fragment((bm,), "float32")
        total = T.alloc_fragment((bm,), "float32")
        decay = T.alloc_fragment((bm,), "float32")
        scale, by_rows = LOG2E * size**-0.5, T.GemmWarpPolicy.FullRow

        start = starts[sequence]
        length = starts[sequence + 1] - start
        if bx * bm < length:
            T.copy(q[start + bx * bm : start + (bx + 1) * bm, head, :], q_tile)
            T.clear(sums)
            T.fill(peak, -T.infinity("float32"))
            T.clear(total)
            # A tile may run on into the next sequence. Those keys come after every query here, so the mask hides them.
            for step in T.Pipelined(T.ceildiv(T.min(length, (bx + 1) * bm), bn), num_stages=2):
                T.copy(k[start + step * bn : start + (step + 1) * bn, head, :], k_tile)
                T.gemm(q_tile, k_tile, score, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.if_then_else(step * bn + j <= bx * bm + i, score[i, j], -T.infinity("float32"))

                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(bm):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                    total[i] *= decay[i]
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                T.reduce_sum(score, total, dim=1, clear=False)
                T.copy(score, weight)
                for i, j in T.Parallel(bm, size):
                    sums[i, j] *= decay[i]

                T.copy(v[start + step * bn : start + (step + 1) * bn, head, :], v_tile)
                if (step + 1) * bn > length:  # a weight of 0 would not hide the next sequence's NaN
                    for i, j in T.Parallel(bn, size):
                        if step * bn + i >= length:
                            v_tile[i, j] = 0
                T.gemm(weight, v_tile, sums, policy=by_rows)

            for i, j in T.Parallel(bm, size):
                out_tile[i, j] = sums[i, j] / total[i]
            for i, j in T.Parallel(bm, size):
                if bx * bm + i < length:
                    out[start + bx * bm + i, head, j] = out_tile[i, j]
    return out


def inputs(lengths, heads, size):
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return *(normal(sum(lengths), heads, size) for _ in range(3)), starts, max(lengths)


def reference(q, k, v, starts, longest):
    sequences = zip(*(x.transpose(0, 1).split(starts.diff().tolist(), 1) for x in (q, k, v)))
    results = [attention(*sequence, causal=True) for sequence in sequences]
    return [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results)]


SMALL = {"lengths": [5, 0, 140], "heads": 2, "size": 32}
FULL = {"lengths": [3000, 517, 2048, 1, 2900, 1333, 2777, 96, 2500, 1212, 2999, 1800] * 2, "heads": 16, "size": 128}

if __name__ == "__main__":
    check(varlen_attention, reference, inputs, SMALL, FULL)
