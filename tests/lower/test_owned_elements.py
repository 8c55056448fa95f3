"""Per-thread stores in a loop get a barrier between trips only if two threads may write one element."""

import numpy as np
import pytest
from inspection import barriers, warp_barriers
from numpy.testing import assert_array_equal
from support import call, poison

import pytile
import pytile.language as T


@pytest.mark.parametrize("shift, needed", [(0, 0), (2, 1)])
def test_an_accumulators_layout(backend, shift, needed):
    """With a shift, the last trips write what a neighbour wrote before."""

    def place(t, n):
        return t // 32 * 16 + n % 4 // 2 * 8 + t % 32 // 4, n // 4 * (8 - shift) + t % 4 * 2 + n % 2

    @T.prim_func
    def main(y: T.Tensor((32, 16 - shift), "int32")):
        with T.Kernel(1, threads=64):
            tile, t = T.alloc_shared(y.shape, "int32"), T.get_thread_binding()
            for n in T.unroll(8):
                tile[place(t, n)] = t * 8 + n
            T.copy(tile, y)

    want, kernel = poison(32, 16 - shift, dtype="int32"), pytile.compile(main)
    for n in range(8):
        want[place(np.arange(64), n)] = np.arange(64) * 8 + n
    assert_array_equal(call(kernel, poison(*want.shape, dtype="int32")), want)
    assert (barriers(kernel), warp_barriers(kernel)) == (1, needed)


@pytest.mark.parametrize("step, needed", [(16, 0), (8, 1)])
def test_rows_of_stmatrix(backend, step, needed):
    @T.prim_func
    def main(y: T.Tensor((32, 3 * step + 16), "int16")):
        with T.Kernel(1, threads=64):
            tile, own, t = T.alloc_shared(y.shape, "int16"), T.alloc_local(8, "int16"), T.get_thread_binding()
            for n in T.unroll(4):
                T.fill(own, n)
                T.stmatrix(own, tile[t // 32 * 16 + t % 16, n * step + t % 32 // 16 * 8])
            T.copy(tile, y)

    kernel, columns = pytile.compile(main), np.arange(3 * step + 16)
    assert (call(kernel, poison(32, len(columns), dtype="int16")) == np.minimum(columns // step, 3)).all()
    assert (barriers(kernel), warp_barriers(kernel)) == (1, needed)
