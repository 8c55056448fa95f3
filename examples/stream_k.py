"""Stream-K: the tiles that would leave a last wave of blocks half empty are shared out by steps along K instead."""

from checking import check, matmul_reference, normal

import pytile
import pytile.language as T


@pytile.jit
def stream_k(a, b, blocks: int = 132, bm: int = 128, bn: int = 256, bk: int = 64, threads: int = 256):
    """a @ b in float32. `blocks` is how many run at once. Shared tiles are summed in no fixed order."""
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), "float16")
    b: T.Tensor((k, n), "float16")
    c = T.empty((m, n), "float32")
    across, steps = T.ceildiv(n, bn), T.ceildiv(k, bk)
    tiles = T.ceildiv(m, bm) * across
    shared = tiles % blocks  # the first tiles; the others make whole waves

    with T.Kernel(T.max(shared, 1), bm // 16, threads=threads) as (tile, strip):
        for i, j in T.Parallel(16, bn):
            c[tile // across * bm + strip * 16 + i, tile % across * bn + j] = 0

    with T.Kernel(blocks, threads=threads) as block:
        a_tile = T.alloc_shared((bm, bk), "float16")
        b_tile = T.alloc_shared((bk, bn), "float16")
        sums = T.alloc_fragment((bm, bn), "float32")

        # Count the steps of the shared tiles end to end, and take an equal stretch of them.
        begin, end = block * shared * steps // blocks, (block + 1) * shared * steps // blocks
        pieces = T.ceildiv(end, steps) - begin // steps
        for job in T.serial(pieces + tiles // blocks):
            is_piece = job < pieces
            tile = T.if_then_else(is_piece, begin // steps + job, shared + (job - pieces) * blocks + block)
            first = T.if_then_else(is_piece, T.max(begin - tile * steps, 0), 0)
            last = T.if_then_else(is_piece, T.min(end - tile * steps, steps), steps)
            row, column = tile // across * bm, tile % across * bn

            T.clear(sums)
            for step in T.Pipelined(first, last, num_stages=4):
                T.copy(a[row, step * bk], a_tile)
                T.copy(b[step * bk, column], b_tile)
                T.gemm(a_tile, b_tile, sums)
            if is_piece:
                T.atomic_add(c[row : row + bm, column : column + bn], sums)
            else:
                T.copy(sums, c[row, column])
    return c


def inputs(m, n, k, **tile):
    return normal(m, k), normal(k, n), *tile.values()


def reference(a, b, *tile):
    return matmul_reference(a, b)


SMALL = {"m": 300, "n": 56, "k": 200, "blocks": 3, "bm": 64, "bn": 64, "bk": 32, "threads": 128}
FULL = {"m": 2560, "n": 2048, "k": 16384}

if __name__ == "__main__":
    check(stream_k, reference, inputs, SMALL, FULL)
