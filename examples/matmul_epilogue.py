"""A linear layer: a pipelined matmul whose bias and activation are applied while the sums are still in registers."""

import numpy as np

import pytile
import pytile.language as T


@pytile.kernel
def linear_relu(x, weight, bias, bm: int = 128, bn: int = 128, bk: int = 32):
    """relu(x @ weight + bias). The sizes need not be multiples of the tile."""
    m, n, k = T.const("m, n, k")
    x: T.Tensor((m, k), "float16")
    weight: T.Tensor((k, n), "float16")
    bias: T.Tensor((n,), "float16")
    y = T.empty((m, n), "float16")

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=128) as (bx, by):
        x_tile = T.alloc_shared((bm, bk), "float16")
        weight_tile = T.alloc_shared((bk, bn), "float16")
        y_tile = T.alloc_shared((bm, bn), "float16")
        sums = T.alloc_fragment((bm, bn), "float32")

        T.use_swizzle(panel_size=8)  # blocks that run together share their operands in L2
        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=3):
            T.copy(x[by * bm, step * bk], x_tile)
            T.copy(weight[step * bk, bx * bn], weight_tile)
            T.gemm(x_tile, weight_tile, sums)

        # A thread holds only two neighbouring sums. Through shared memory, it can store 16 bytes at a time.
        for i, j in T.Parallel(bm, bn):
            y_tile[i, j] = T.max(sums[i, j] + bias[bx * bn + j], 0)
        T.copy(y_tile, y[by * bm, bx * bn])
    return y


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, weight, bias = (rng.normal(size=shape).astype(np.float16) for shape in [(300, 200), (200, 264), 264])
    y = linear_relu(x, weight, bias)
    want = np.maximum(x.astype(np.float32) @ weight.astype(np.float32) + bias, 0)
    np.testing.assert_allclose(y, want, rtol=1e-3, atol=1e-3)
    print(f"All {y.shape[0]} x {y.shape[1]} outputs match NumPy.")
