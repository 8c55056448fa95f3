"""The gradients of layer norm. Those of the gain and bias are sums over all rows, taken in two stages."""

import torch
from checking import SUM, check, normal

import pytile
import pytile.language as T


@pytile.jit
def layer_norm_backward(dy, x, gain, means, scales, blocks: int = 132, rows: int = 2, threads: int = 512):
    """The gradients of x, the gain and the bias. `means` and `scales` are from the forward pass."""
    m, n = T.const("m, n")
    dy: T.Tensor((m, n), "float16")
    x: T.Tensor((m, n), "float16")
    gain: T.Tensor((n,), "float16")
    means: T.Tensor((m,), "float32")
    scales: T.Tensor((m,), "float32")
    dx = T.empty((m, n), "float16")
    dgain = T.empty((n,), "float32")
    dbias = T.empty((n,), "float32")
    dgain_parts = T.alloc_global((blocks * rows, n), "float32")
    dbias_parts = T.alloc_global((blocks * rows, n), "float32")

    with T.Kernel(blocks, threads=threads) as block:
        x_tile = T.alloc_shared((rows, n), "float16")
        dy_tile = T.alloc_shared((rows, n), "float16")
        unit = T.alloc_fragment((rows, n), "float32")  # x, normalised
        dunit = T.alloc_fragment((rows, n), "float32")
        both = T.alloc_fragment((rows, n), "float32")
        dgain_part = T.alloc_fragment((rows, n), "float32")
        dbias_part = T.alloc_fragment((rows, n), "float32")
        shift = T.alloc_fragment((rows,), "float32")
        slope = T.alloc_fragment((rows,), "float32")

        T.clear(dgain_part)
        T.clear(dbias_part)
        for step in T.Pipelined(T.ceildiv(m, blocks * rows), num_stages=3):
            first = (step * blocks + block) * rows
            T.copy(x[first, 0], x_tile)
            T.copy(dy[first, 0], dy_tile)
            for i, j in T.Parallel(rows, n):
                gradient = T.cast(dy_tile[i, j], "float32")
                unit[i, j] = (x_tile[i, j] - means[first + i]) * scales[first + i]
                dunit[i, j] = gradient * gain[j]
                both[i, j] = unit[i, j] * dunit[i, j]
                dgain_part[i, j] += gradient * unit[i, j]
                dbias_part[i, j] += gradient

            # Normalising hides any change to a row's mean or scale, so the gradient loses those two components.
            T.reduce_sum(dunit, shift, dim=1)
            T.reduce_sum(both, slope, dim=1)
            for i, j in T.Parallel(rows, n):
                dx[first + i, j] = (dunit[i, j] - (shift[i] + slope[i] * unit[i, j]) / n) * scales[first + i]
        T.copy(dgain_part, dgain_parts[block * rows, 0])
        T.copy(dbias_part, dbias_parts[block * rows, 0])

    add_rows(dgain_parts, dgain)
    add_rows(dbias_parts, dbias)
    return dx, dgain, dbias


@T.macro
def add_rows(parts, total, rows=32, columns=32):
    with T.Kernel(T.ceildiv(parts.shape[1], columns), threads=256) as block:
        sums = T.alloc_fragment((rows, columns), "float32")
        column_sums = T.alloc_fragment((columns,), "float32")
        T.clear(sums)
        for step in T.serial(T.ceildiv(parts.shape[0], rows)):
            for i, j in T.Parallel(rows, columns):
                sums[i, j] += parts[step * rows + i, block * columns + j]
        T.reduce_sum(sums, column_sums, dim=0)
        T.copy(column_sums, total[block * columns])


def inputs(m, n, **tile):
    x = normal(m, n) + normal(m, 1)
    variance, mean = torch.var_mean(x.double(), 1, correction=0)
    return normal(m, n), x, normal(n), mean.float(), (variance + 1e-5).rsqrt().float(), *tile.values()


def reference(dy, x, gain, means, scales, *tile):
    x, gain, bias = (value.double().requires_grad_() for value in (x, gain, torch.zeros_like(gain)))
    y = torch.nn.functional.layer_norm(x, gain.shape, gain, bias)
    gradients = torch.autograd.grad(y, (x, gain, bias), dy.double())

    with torch.no_grad():
        unit, dunit = (x.abs() + means.abs()[:, None]) * scales[:, None], (dy * gain).abs()
        dx = (dunit + dunit.mean(1, True) + unit * (unit * dunit).mean(1, True)) * scales[:, None]
        terms = dx, (dy.abs() * unit).sum(0), dy.double().abs().sum(0)
    return [(gradient, SUM * size) for gradient, size in zip(gradients, terms)]


SMALL, FULL = {"m": 23, "n": 300, "blocks": 3}, {"m": 16384, "n": 4096}

if __name__ == "__main__":
    check(layer_norm_backward, reference, inputs, SMALL, FULL)
