"""Kernels that take their shapes from their arguments, as a first kernel does."""

import pytile.language as T
from benchmarks.workloads import LOG2E


def softmax(x, threads: int = 128):
    y = T.empty(x.shape, x.dtype)
    with T.Kernel(x.shape[0], threads=threads) as row:
        v = x[row, :].astype("float32")
        e = T.exp2((v - v.max()) * LOG2E)
        y[row, :] = e / e.sum()
    return y


def layer_norm(x, gain, bias, rows: int = 2, threads: int = 256):
    m, n = x.shape
    y = T.empty((m, n), x.dtype)
    with T.Kernel(T.ceildiv(m, rows), threads=threads) as block:
        tile, square = T.alloc_fragment((rows, n), "float32"), T.alloc_fragment((rows, n), "float32")
        total, spread = T.alloc_fragment((rows,), "float32"), T.alloc_fragment((rows,), "float32")
        T.copy(x[block * rows, 0], tile)
        T.reduce_sum(tile, total, dim=1)
        for i, j in T.Parallel(rows, n):
            tile[i, j] -= total[i] / n
            square[i, j] = tile[i, j] * tile[i, j]
        T.reduce_sum(square, spread, dim=1)
        for i, j in T.Parallel(rows, n):
            y[block * rows + i, j] = tile[i, j] * T.rsqrt(spread[i] / n + 1e-5) * gain[j] + bias[j]
    return y


def add(a, b, block: int = 2048):
    (n,) = a.shape
    c = T.empty((n,), a.dtype)
    with T.Kernel(T.ceildiv(n, block), threads=128) as bx:
        for i in T.Parallel(block):
            c[bx * block + i] = a[bx * block + i] + b[bx * block + i]
    return c


def matmul(a, b, bm: int = 128, bn: int = 128, bk: int = 64, stages: int = 3, threads: int = 128):
    (m, k), n = a.shape, b.shape[1]
    c = T.empty((m, n), a.dtype)
    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (bx, by):
        left, right = T.alloc_shared((bm, bk), a.dtype), T.alloc_shared((bk, bn), b.dtype)
        sums = T.alloc_fragment((bm, bn), "float32")
        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
            T.copy(a[by * bm, step * bk], left)
            T.copy(b[step * bk, bx * bn], right)
            T.gemm(left, right, sums)
        T.copy(sums, c[by * bm, bx * bn])
    return c


def attention(q, k, v, causal: bool = False, bm: int = 128, bn: int = 128, stages: int = 2, threads: int = 256):
    batch, heads, seq, dim = q.shape
    assert q.shape == k.shape == v.shape
    out, scale = T.empty(q.shape, q.dtype), LOG2E / dim**0.5
    with T.Kernel(T.ceildiv(seq, bm), heads, batch, threads=threads) as (bx, h, b):
        rows = slice(bx * bm, (bx + 1) * bm)
        last = bx * bm + T.arange(bm)[:, None] if causal else seq - 1
        acc, total, peak = T.zeros((bm, dim)), T.zeros(bm), T.full(bm, -T.infinity("float32"))
        for step in T.Pipelined(T.ceildiv(T.min(seq, (bx + 1) * bm) if causal else seq, bn), num_stages=stages):
            keys = slice(step * bn, (step + 1) * bn)
            score = q[b, h, rows, :] @ k[b, h, keys, :].T
            score = T.where(step * bn + T.arange(bn) <= last, score, -T.infinity("float32"))
            higher = T.max(peak, score.max(1))
            decay = T.exp2((peak - higher) * scale)
            weight = T.exp2(score * scale - higher[:, None] * scale)
            total = total * decay + weight.sum(1)
            acc = acc * decay[:, None] + weight.astype(q.dtype) @ v[b, h, keys, :]
            peak = higher
        out[b, h, rows, :] = acc / total[:, None]
    return out
