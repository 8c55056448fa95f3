"""`T.sync_grid`."""

import numpy as np
import pytest
from support import ints

import pytile
import pytile.language as T


def test_blocks_see_what_others_wrote_before_it(backend):
    @pytile.kernel
    def kernel(x):
        (rows, n), stages = x.shape, T.empty((3, *x.shape), x.dtype)
        with T.Kernel(rows, threads=40) as row:
            other, step = (row + 1) % rows, T.alloc_var("float32", 10)
            first, second = T.alloc_shared(n, x.dtype), T.alloc_fragment(n, x.dtype)
            T.copy(x[row, :], first)
            T.cumsum(first, stages[0, row, :])
            T.sync_grid()
            T.copy(stages[0, other, :], second)
            T.copy(second, stages[1, row, :])
            T.sync_grid()
            for i in T.Parallel(n):
                stages[2, row, i] = stages[1, other, i] + step
        return stages

    x = ints(5, 50)
    np.testing.assert_array_equal(kernel(x)[2], np.roll(x.cumsum(1), -2, 0) + 10)


@pytest.mark.parametrize(
    ("case", "message"), [("tile", "`tile` is set before"), ("load", "`seen` is set before"), ("loop", "directly in")]
)
def test_what_cannot_cross_it_is_refused(case, message):
    @pytile.kernel
    def kernel(x):
        with T.Kernel(2):
            tile, seen = T.alloc_shared(4, x.dtype), x[0]
            T.copy(x, tile)
            for _ in range(2) if case == "loop" else [0]:
                T.sync_grid()
            x[1] = tile[0] if case == "tile" else seen

    with pytest.raises(pytile.CompileError, match=message) as caught:
        kernel(ints(4))
    assert "T.sync_grid()" in caught.value.loc.text
