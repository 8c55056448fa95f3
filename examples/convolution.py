"""Convolution as a GEMM with the matrix of patches, which is gathered a tile at a time and never stored."""

import torch
from checking import SUM, check, normal

import pytile
import pytile.language as T


@pytile.jit
def convolution(
    x, filters, stride: int = 1, dilation: int = 1, pad: int = 1, bm: int = 128, bn: int = 256, threads: int = 256
):
    """Channels come last, and the filters are square."""
    batch, height, width, channels, side, features = T.const("batch, height, width, channels, side, features")
    x: T.Tensor((batch, height, width, channels), "float16")
    filters: T.Tensor((side, side, channels, features), "float16")
    margin = 2 * pad - dilation * (side - 1) - 1
    rows, columns = (height + margin) // stride + 1, (width + margin) // stride + 1
    y = T.empty((batch, rows, columns, features), "float16")
    m, k, bk = batch * rows * columns, side * side * channels, 64

    with T.Kernel(T.ceildiv(features, bn), T.ceildiv(m, bm), threads=threads) as (bx, by):
        filter_matrix = T.reshape(filters, (k, features))
        y_matrix = T.reshape(y, (m, features))
        patch_tile = T.alloc_shared((bm, bk), "float16")
        filter_tile = T.alloc_shared((bk, bn), "float16")
        y_tile = T.alloc_shared((bm, bn), "float16")
        sums = T.alloc_fragment((bm, bn), "float32")

        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=4):
            T.im2col(x, patch_tile, by, step, side, stride, dilation, pad)
            T.copy(filter_matrix[step * bk, bx * bn], filter_tile)
            T.gemm(patch_tile, filter_tile, sums)
        T.copy(sums, y_tile)
        T.copy(y_tile, y_matrix[by * bm, bx * bn])
    return y


def inputs(images, features, stride=1, dilation=1, pad=1):
    return normal(*images), normal(3, 3, images[3], features), stride, dilation, pad


def reference(x, filters, stride, dilation, pad):
    def convolve(x, filters):
        x, filters = x.double().permute(0, 3, 1, 2), filters.double().permute(3, 2, 0, 1)
        return torch.nn.functional.conv2d(x, filters, None, stride, pad, dilation).permute(0, 2, 3, 1)

    return convolve(x, filters), SUM * convolve(x.abs(), filters.abs())


SMALL = {"images": (3, 13, 14, 40), "features": 24, "stride": 2, "dilation": 2, "pad": 2}
FULL = {"images": (64, 56, 56, 256), "features": 256}

if __name__ == "__main__":
    check(convolution, reference, inputs, SMALL, FULL)
