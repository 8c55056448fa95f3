"""Attention for one new token of each sequence, over a cache in pages, as a user first writes it."""

import pytile
import pytile.language as T
from benchmarks.workloads import LOG2E

ROWS, KEYS = 16, 64  # of a tile


@pytile.kernel
def paged_decoding(q, k, v, table, lengths, gathers: bool = False, splits: int = 4):
    """q is (batch, heads, group, size); k and v are (pages, page, heads, size), where a page divides a tile."""
    (batch, heads, group, size), page = q.shape, k.shape[1]
    out = T.empty(q.shape, q.dtype)
    part_sums = T.alloc_global((batch, heads, splits, group, size), "float32")
    part_logs = T.alloc_global((batch, heads, splits, group), "float32")

    with T.Kernel(splits, heads, batch, threads=128) as (part, head, sequence):
        q_tile = T.alloc_shared((ROWS, size), q.dtype)
        k_tile, v_tile = T.alloc_shared((KEYS, size), q.dtype), T.alloc_shared((KEYS, size), q.dtype)
        weight = T.alloc_shared((ROWS, KEYS), q.dtype)
        score, sums = T.alloc_fragment((ROWS, KEYS), "float32"), T.alloc_fragment((ROWS, size), "float32")
        peak, total, decay = (T.alloc_fragment((ROWS,), "float32") for _ in range(3))

        T.copy(q[sequence, head, 0, 0], q_tile)
        T.clear(sums)
        T.clear(total)
        T.fill(peak, -1e30)
        length = lengths[sequence]
        steps = T.ceildiv(length, KEYS)
        for step in T.Pipelined(part * steps // splits, (part + 1) * steps // splits, num_stages=2):
            for cache, tile in ((k, k_tile), (v, v_tile)):
                if gathers:
                    for i, j in T.Parallel(KEYS, size):
                        tile[i, j] = cache[table[sequence, step * (KEYS // page) + i // page], i % page, head, j]
                else:
                    for n in range(KEYS // page):
                        number = table[sequence, step * (KEYS // page) + n]
                        T.copy(cache[number, :, head, :], tile[n * page : (n + 1) * page, :])
            T.gemm(q_tile, k_tile, score, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(ROWS, KEYS):
                score[i, j] = score[i, j] * (LOG2E * size**-0.5) if step * KEYS + j < length else -1e30
            T.copy(peak, decay)
            T.reduce_max(score, peak, dim=1, clear=False)
            for i in T.Parallel(ROWS):
                decay[i] = T.exp2(decay[i] - peak[i])
                total[i] *= decay[i]
            for i, j in T.Parallel(ROWS, KEYS):
                score[i, j] = T.exp2(score[i, j] - peak[i])
            T.reduce_sum(score, total, dim=1, clear=False)
            T.copy(score, weight)
            for i, j in T.Parallel(ROWS, size):
                sums[i, j] *= decay[i]
            if (step + 1) * KEYS > length:  # a weight of 0 would not hide a stale NaN
                for i, j in T.Parallel(KEYS, size):
                    if step * KEYS + i >= length:
                        v_tile[i, j] = 0
            T.gemm(weight, v_tile, sums)

        for i, j in T.Parallel(ROWS, size):
            part_sums[sequence, head, part, i, j] = sums[i, j] / T.max(total[i], 1.0)
        for i in T.Parallel(ROWS):
            part_logs[sequence, head, part, i] = peak[i] + T.log2(total[i])

    with T.Kernel(group, heads, batch, threads=128) as (member, head, sequence):
        logs = [part_logs[sequence, head, part, member] for part in tuple(range(splits))]
        shares = [T.exp2(log - max(logs)) for log in logs]
        for j in T.Parallel(size):
            parts = (share * part_sums[sequence, head, part, member, j] for part, share in enumerate(shares))
            out[sequence, head, member, j] = sum(parts) / sum(shares)
    return out
