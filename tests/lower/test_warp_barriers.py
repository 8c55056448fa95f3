"""A program's own `T.sync_warp()` spares it another barrier, exactly where only lanes of one warp meet."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile
import pytile.language as T


def barriers(kernel):
    """Those that lowering has added, of the block or of a warp. The program's own have a mask."""
    return sum(map(kernel.get_kernel_source().count, ("pt::sync()", "pt::sync_warp()")))


@pytest.mark.parametrize(
    ("threads", "flip", "case", "needs_barrier"),
    [
        (32, 31, "all", False),
        (128, 31, "all", False),
        (128, 63, "all", True),
        (128, 31, "some warps", True),
        (128, 31, "half a warp", True),
        (128, 31, "none", True),
    ],
)
def test_straight_code(backend, threads, flip, case, needs_barrier):
    @T.prim_func
    def main(x: T.Tensor((threads,), "int32"), y: T.Tensor((threads,), "int32")):
        with T.Kernel(1, threads=threads):
            t, tile = T.get_thread_binding(), T.alloc_shared(threads, "int32")
            tile[t] = x[t]
            if case == "all" or (case == "some warps" and t < 64):
                T.sync_warp()
            if case == "half a warp" and t % 32 < 16:
                T.sync_warp(0xFFFF)
            y[t] = tile[t // (flip + 1) * (flip + 1) + flip - t % (flip + 1)]

    kernel, x = pytile.compile(main), ints(threads, dtype="int32")
    assert np.array_equal(call(kernel, x, poison(threads, dtype="int32")), x[np.arange(threads) ^ flip])
    assert barriers(kernel) == needs_barrier


@pytest.mark.parametrize("case", ["both", "first only", "skipped"])
@pytest.mark.parametrize("is_uniform", [False, True])
def test_each_warp_goes_through_rows_at_its_own_pace(backend, case, is_uniform):
    @T.prim_func
    def main(x: T.Tensor((10, 32), "int32"), y: T.Tensor((10, 32), "int32")):
        with T.Kernel(1, threads=128):
            (warp, lane), tile = divmod(T.get_thread_binding(), 32), T.alloc_shared((4, 32), "int32")
            for k in range(3) if is_uniform else range(warp, 10, 4):
                row = k * 4 + warp if is_uniform else k
                tile[warp, lane] = x[row, lane]
                T.sync_warp()
                y[row, lane] = tile[warp, 31 - lane]
                if case == "skipped" and k == 1:
                    continue
                if case != "first only":
                    T.sync_warp()

    kernel, x = pytile.compile(main), ints(10, 32, dtype="int32")
    assert np.array_equal(call(kernel, x, poison(10, 32, dtype="int32")), x[:, ::-1])
    assert (barriers(kernel) == 0) == (case == "both")


def test_lanes_outside_a_branch_gain_nothing_from_its_barrier(backend):
    @T.prim_func
    def main(x: T.Tensor((32,), "int32"), y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared(16, "int32")
            if t < 16:
                tile[t] = x[t] + T.Cast("int32", T.activemask())
                T.sync_warp()
            y[t] = tile[t % 16]

    x = ints(32, dtype="int32")
    assert np.array_equal(call(pytile.compile(main), x, poison(32, dtype="int32")), np.tile(x[:16], 2) + 0xFFFF)
