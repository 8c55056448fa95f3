"""A matrix times a vector. Memory is the limit, and in a reducer the threads' sums meet only at the end."""

from checking import check, matmul_reference, normal

import pytile
import pytile.language as T


@pytile.jit
def gemv(a, x, rows: int = 4, bk: int = 1024, threads: int = 128):
    """a @ x."""
    n, k = T.const("n, k")
    a: T.Tensor((n, k), "float16")
    x: T.Tensor((k,), "float16")
    y = T.empty((n,), "float16")

    with T.Kernel(T.ceildiv(n, rows), threads=threads) as block:
        sums = T.alloc_reducer((rows,), "float32")
        total = T.alloc_fragment((rows,), "float32")

        T.reducer_init(sums)
        for step in T.serial(T.ceildiv(k, bk)):
            for i, j in T.Parallel(rows, bk):
                element = T.cast(a[block * rows + i, step * bk + j], "float32")
                T.reducer_update(sums[i], element * x[step * bk + j])
        T.finalize_reducer(sums, total)
        T.copy(total, y[block * rows])
    return y


def inputs(n, k):
    return normal(n, k), normal(k)


reference = matmul_reference
SMALL, FULL = {"n": 11, "k": 2100}, {"n": 14336, "k": 8192}

if __name__ == "__main__":
    check(gemv, reference, inputs, SMALL, FULL)
