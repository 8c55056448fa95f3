"""Split-K: a small GEMM with a long sum has too few tiles to fill a GPU, so several blocks share each tile."""

import numpy as np

import pytile
import pytile.language as T


@pytile.kernel
def split_k_matmul(a, b, splits: int = 8, bm: int = 64, bn: int = 64, bk: int = 64):
    """a @ b in float32. The parts are added in no fixed order, so the last bits can differ between runs."""
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), "float16")
    b: T.Tensor((k, n), "float16")
    c = T.empty((m, n), "float32")
    steps = T.ceildiv(k, splits * bk)  # of each block; past the end of a and b, a copy gives zeros

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (bx, by):
        T.clear(c[by * bm : (by + 1) * bm, bx * bn : (bx + 1) * bn])

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), splits) as (bx, by, part):
        a_tile = T.alloc_shared((bm, bk), "float16")
        b_tile = T.alloc_shared((bk, bn), "float16")
        sums = T.alloc_fragment((bm, bn), "float32")

        T.clear(sums)
        for step in T.Pipelined(part * steps, (part + 1) * steps, num_stages=3):
            T.copy(a[by * bm, step * bk], a_tile)
            T.copy(b[step * bk, bx * bn], b_tile)
            T.gemm(a_tile, b_tile, sums)
        T.atomic_add(c[by * bm, bx * bn], sums)
    return c


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape).astype(np.float16) for shape in [(60, 3000), (3000, 104)])
    c = split_k_matmul(a, b)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), atol=5e-3)
    print(f"All {c.shape[0]} x {c.shape[1]} outputs match NumPy.")
