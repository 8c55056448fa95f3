"""Layer norm. A block holds a whole row in registers, so the row is read once for both of its statistics."""

import torch
from checking import SUM, check, normal

import pytile
import pytile.language as T

EPSILON = 1e-5


@pytile.jit
def layer_norm(x, gain, bias, rows: int = 1, threads: int = 256):
    """The normalised rows, and for the backward pass each row's mean and reciprocal deviation."""
    m, n = T.const("m, n")
    x: T.Tensor((m, n), "float16")
    gain: T.Tensor((n,), "float16")
    bias: T.Tensor((n,), "float16")
    y = T.empty((m, n), "float16")
    means = T.empty((m,), "float32")
    scales = T.empty((m,), "float32")

    with T.Kernel(T.ceildiv(m, rows), threads=threads) as block:
        tile = T.alloc_fragment((rows, n), "float32")
        square = T.alloc_fragment((rows, n), "float32")
        mean = T.alloc_fragment((rows,), "float32")
        scale = T.alloc_fragment((rows,), "float32")

        T.copy(x[block * rows, 0], tile)
        T.reduce_sum(tile, mean, dim=1)
        for i in T.Parallel(rows):
            mean[i] /= n
        for i, j in T.Parallel(rows, n):
            tile[i, j] -= mean[i]
            square[i, j] = tile[i, j] * tile[i, j]
        T.reduce_sum(square, scale, dim=1)
        for i in T.Parallel(rows):
            scale[i] = T.rsqrt(scale[i] / n + EPSILON)
        for i, j in T.Parallel(rows, n):
            y[block * rows + i, j] = tile[i, j] * scale[i] * gain[j] + bias[j]
        T.copy(mean, means[block * rows])
        T.copy(scale, scales[block * rows])
    return y, means, scales


def inputs(m, n):
    return normal(m, n) + normal(m, 1), normal(n), normal(n)


def reference(x, gain, bias):
    x, gain, bias = x.double(), gain.double(), bias.double()
    y = torch.nn.functional.layer_norm(x, gain.shape, gain, bias, EPSILON)
    scale, size = (x.var(1, correction=0) + EPSILON).rsqrt(), x.abs().mean(1)
    terms = (x.abs() + size[:, None]) * scale[:, None] * gain.abs() + bias.abs()
    return (y, SUM * terms), (x.mean(1), SUM * size), (scale, SUM * scale)


SMALL, FULL = {"m": 5, "n": 300}, {"m": 16384, "n": 4096}

if __name__ == "__main__":
    check(layer_norm, reference, inputs, SMALL, FULL)
