"""Plain Triton kernels, as peers."""

import triton
import triton.language as tl


@triton.jit
def row_scan(x, y, n: tl.constexpr):
    offsets = tl.program_id(0) * n + tl.arange(0, n)
    tl.store(y + offsets, tl.cumsum(tl.load(x + offsets), 0))


@triton.jit
def vector_add(a, b, c, n, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    inside = offsets < n
    tl.store(c + offsets, tl.load(a + offsets, inside) + tl.load(b + offsets, inside), inside)
