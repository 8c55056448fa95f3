"""Plain tile kernels, written the way a user first writes them.

They are the "same source" rows of the benchmark: TileLang compiles this file unchanged apart from the import.
"""

import pytile.language as T

LOG2E = 1.4426950408889634


def vector_add(n, block=1024, threads=128, dtype="float32"):
    @T.prim_func
    def main(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), c: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as bx:
            for i in T.Parallel(block):
                c[bx * block + i] = a[bx * block + i] + b[bx * block + i]

    return main


def row_scan(m, n, rows=1, threads=256, op="cumsum", dtype="float32"):
    scan = getattr(T, op)

    @T.prim_func
    def main(x: T.Tensor((m, n), dtype), y: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(m, rows), threads=threads) as bx:
            tile = T.alloc_shared((rows, n), dtype)
            T.copy(x[bx * rows, 0], tile)
            scan(tile, dim=1)
            T.copy(tile, y[bx * rows, 0])

    return main


def transpose(m, n, bm=64, bn=64, threads=256, dtype="float32"):
    @T.prim_func
    def main(x: T.Tensor((m, n), dtype), y: T.Tensor((n, m), dtype)):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (bx, by):
            tile = T.alloc_shared((bm, bn), dtype)
            turned = T.alloc_shared((bn, bm), dtype)
            T.copy(x[by * bm, bx * bn], tile)
            T.transpose(tile, turned)
            T.copy(turned, y[bx * bn, by * bm])

    return main


def softmax(m, n, rows=1, threads=256, dtype="float16"):
    @T.prim_func
    def main(x: T.Tensor((m, n), dtype), y: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(m, rows), threads=threads) as bx:
            tile = T.alloc_fragment((rows, n), "float32")
            peak = T.alloc_fragment((rows,), "float32")
            total = T.alloc_fragment((rows,), "float32")
            T.copy(x[bx * rows, 0], tile)
            T.reduce_max(tile, peak, dim=1)
            for i, j in T.Parallel(rows, n):
                tile[i, j] = T.exp2((tile[i, j] - peak[i]) * LOG2E)
            T.reduce_sum(tile, total, dim=1)
            for i, j in T.Parallel(rows, n):
                tile[i, j] = tile[i, j] / total[i]
            T.copy(tile, y[bx * rows, 0])

    return main


def matmul(m, n, k, bm=128, bn=128, bk=64, stages=3, threads=128, dtype="float16"):
    @T.prim_func
    def main(a: T.Tensor((m, k), dtype), b: T.Tensor((k, n), dtype), c: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (bx, by):
            a_tile = T.alloc_shared((bm, bk), dtype)
            b_tile = T.alloc_shared((bk, bn), dtype)
            c_tile = T.alloc_shared((bm, bn), dtype)
            acc = T.alloc_fragment((bm, bn), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
                T.copy(a[by * bm, step * bk], a_tile)
                T.copy(b[step * bk, bx * bn], b_tile)
                T.gemm(a_tile, b_tile, acc)
            T.copy(acc, c_tile)
            T.copy(c_tile, c[by * bm, bx * bn])

    return main


def attention(batch, heads, seq, dim, causal, bm=128, bn=128, stages=2, threads=256, dtype="float16"):
    shape = (batch, heads, seq, dim)
    scale = LOG2E / dim**0.5
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(seq, bm), heads, batch, threads=threads) as (bx, h, b):
            q_tile = T.alloc_shared((bm, dim), dtype)
            k_tile = T.alloc_shared((bn, dim), dtype)
            v_tile = T.alloc_shared((bn, dim), dtype)
            o_tile = T.alloc_shared((bm, dim), dtype)
            score = T.alloc_fragment((bm, bn), "float32")
            weight = T.alloc_fragment((bm, bn), dtype)
            acc = T.alloc_fragment((bm, dim), "float32")
            peak = T.alloc_fragment((bm,), "float32")
            decay = T.alloc_fragment((bm,), "float32")
            part = T.alloc_fragment((bm,), "float32")
            total = T.alloc_fragment((bm,), "float32")

            T.copy(q[b, h, bx * bm : (bx + 1) * bm, :], q_tile)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            keys = T.min(seq, (bx + 1) * bm) if causal else seq
            for step in T.Pipelined(T.ceildiv(keys, bn), num_stages=stages):
                T.copy(k[b, h, step * bn : (step + 1) * bn, :], k_tile)
                for i, j in T.Parallel(bm, bn):
                    last = bx * bm + i if causal else seq - 1
                    score[i, j] = T.if_then_else(step * bn + j <= last, 0, -T.infinity("float32"))
                T.gemm(q_tile, k_tile, score, transpose_B=True, policy=by_rows)
                T.copy(peak, decay)
                T.reduce_max(score, peak, dim=1, clear=False)
                for i in T.Parallel(bm):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(bm, bn):
                    score[i, j] = T.exp2(score[i, j] * scale - peak[i] * scale)
                T.reduce_sum(score, part, dim=1)
                for i in T.Parallel(bm):
                    total[i] = total[i] * decay[i] + part[i]
                T.copy(score, weight)
                for i, j in T.Parallel(bm, dim):
                    acc[i, j] *= decay[i]
                T.copy(v[b, h, step * bn : (step + 1) * bn, :], v_tile)
                T.gemm(weight, v_tile, acc, policy=by_rows)
            for i, j in T.Parallel(bm, dim):
                acc[i, j] /= total[i]
            T.copy(acc, o_tile)
            T.copy(o_tile, out[b, h, bx * bm : (bx + 1) * bm, :])

    return main
