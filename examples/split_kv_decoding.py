"""Attention for one new token of each sequence. That makes few blocks, so the cache is split among more."""

import torch
from checking import attention, check, normal

import pytile
import pytile.language as T

LOG2E = 1.4426950408889634
LOWEST = -1e30  # the peak of a part without keys; -infinity would make NaN of the difference of two


@pytile.jit
def split_kv_decoding(q, k, v, lengths, splits: int = 16, bm: int = 16, bn: int = 64, threads: int = 128):
    """Sequence s attends to the first lengths[s] tokens of its cache. Its other entries may hold anything.

    Each head of the cache serves a group of up to `bm` heads of the query.
    """
    batch, capacity, heads, group, size = T.const("batch, capacity, heads, group, size")
    q: T.Tensor((batch, heads, group, size), "float16")
    k: T.Tensor((batch, capacity, heads, size), "float16")
    v: T.Tensor((batch, capacity, heads, size), "float16")
    lengths: T.Tensor((batch,), "int32")
    out = T.empty((batch, heads, group, size), "float16")
    part_sums = T.alloc_global((batch, heads, splits, group, size), "float32")
    part_peaks = T.alloc_global((batch, heads, splits, group), "float32")
    part_totals = T.alloc_global((batch, heads, splits, group), "float32")

    with T.Kernel(heads, splits, batch, threads=threads) as (head, part, sequence):
        q_tile = T.alloc_shared((bm, size), "float16")
        k_tile = T.alloc_shared((bn, size), "float16")
        v_tile = T.alloc_shared((bn, size), "float16")
        weight = T.alloc_shared((bm, bn), "float16")
        score = T.alloc_fragment((bm, bn), "float32")
        sums = T.alloc_fragment((bm, size), "float32")
        peak = T.alloc_fragment((bm,), "float32")
        total = T.alloc_fragment((bm,), "float32")
        decay = T.alloc_fragment((bm,), "float32")

        T.copy(q[sequence, head, 0, 0], q_tile)
        T.clear(sums)
        T.fill(peak, LOWEST)
        T.clear(total)
        length = lengths[sequence]
        steps = T.ceildiv(length, bn)
        for step in T.Pipelined(part * steps // splits, (part + 1) * steps // splits, num_stages=2):
            T.copy(k[sequence, step * bn : (step + 1) * bn, head, :], k_tile)
            T.copy(v[sequence, step * bn : (step + 1) * bn, head, :], v_tile)
            T.gemm(q_tile, k_tile, score, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(bm, bn):
                score[i, j] = T.if_then_else(step * bn + j < length, score[i, j] * (LOG2E * size**-0.5), LOWEST)

            T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=False)
            for i in T.Parallel(bm):
                decay[i] = T.exp2(decay[i] - peak[i])
                total[i] *= decay[i]
            for i, j in T.Parallel(bm, bn):
                score[i, j] = T.exp2(score[i, j] - peak[i])
            T.reduce_sum(score, total, dim=1, clear=False)
            T.copy(score, weight)
            for i, j in T.Parallel(bm, size):
                sums[i, j] *= decay[i]
            if (step + 1) * bn > length:  # a weight of 0 would not hide a stale NaN
                for i, j in T.Parallel(bn, size):
                    if step * bn + i >= length:
                        v_tile[i, j] = 0
            T.gemm(weight, v_tile, sums)

        T.copy(sums, part_sums[sequence, head, part, 0, 0])
        T.copy(peak, part_peaks[sequence, head, part, 0])
        T.copy(total, part_totals[sequence, head, part, 0])

    with T.Kernel(group, heads, batch, threads=size) as (member, head, sequence):
        j = T.get_thread_binding()
        top = T.alloc_var("float32", LOWEST)
        numerator, denominator = T.alloc_var("float32", 0), T.alloc_var("float32", 0)
        for part in T.unroll(splits):
            top = T.max(top, part_peaks[sequence, head, part, member])
        for part in T.unroll(splits):
            share = T.exp2(part_peaks[sequence, head, part, member] - top)
            numerator += share * part_sums[sequence, head, part, member, j]
            denominator += share * part_totals[sequence, head, part, member]
        out[sequence, head, member, j] = numerator / denominator
    return out


def inputs(lengths, heads, group, size, **tile):
    k, v = (normal(len(lengths), max(lengths), heads, size) for _ in range(2))
    return normal(len(lengths), heads, group, size), k, v, torch.tensor(lengths, dtype=torch.int32), *tile.values()


def reference(q, k, v, lengths, *tile):
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    results = [attention(q[s], k[s, :, :length], v[s, :, :length]) for s, length in enumerate(lengths.tolist())]
    return [torch.stack(parts) for parts in zip(*results)]


SMALL = {"lengths": [330, 7], "heads": 2, "group": 3, "size": 64, "splits": 2}
FULL = {"lengths": [16384, 9000, 12345, 16001, 700, 15000, 8192, 14321], "heads": 8, "group": 8, "size": 128}

if __name__ == "__main__":
    check(split_kv_decoding, reference, inputs, SMALL, FULL)
