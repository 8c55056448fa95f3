"""The kernels that the tests export."""

import pytile
import pytile.language as T

BLOCK = 1024


def scan():
    """The running sum of each row, in two launches with the blocks' totals in a workspace."""
    m, n = T.dynamic("m"), T.dynamic("n")

    @pytile.kernel
    def scan(x: T.Tensor((m, n), "int32"), start: T.int32):
        blocks = T.ceildiv(n, BLOCK)
        y = T.empty((m, n), "int32")
        totals = T.empty((m, blocks), "int32")
        with T.Kernel(blocks, m, threads=128) as (block, row):
            totals[row, block] = x[row, block * BLOCK : (block + 1) * BLOCK].sum()
        with T.Kernel(blocks, m, threads=128) as (block, row):
            before = T.alloc_var("int32", init=start)
            for earlier in T.serial(block):
                before += totals[row, earlier]
            piece = row, slice(block * BLOCK, (block + 1) * BLOCK)
            y[piece] = x[piece].cumsum() + before
        return y

    return scan.compile()


def matmul():
    """On sm_90a: TMA, wgmma, and a grid that depends on the number of SMs."""
    m, n, k = map(T.dynamic, "mnk")

    @pytile.kernel
    def matmul(a: T.Tensor((m, k), "float16"), b: T.Tensor((k, n), "float16"), scale: T.float32):
        c = T.empty((m, n), "float32")
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(m, 128), threads=256) as (bx, by):
            a_tile, b_tile = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            sums = T.alloc_fragment((128, 128), "float32")
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(k, 64), num_stages=4):
                T.copy(a[by * 128, step * 64], a_tile)
                T.copy(b[step * 64, bx * 128], b_tile)
                T.gemm(a_tile, b_tile, sums)
            for i, j in T.Parallel(128, 128):
                c[by * 128 + i, bx * 128 + j] = sums[i, j] * scale
        return c

    return matmul.compile()
