"""Neighbouring accesses that join in a vector keep their order with whatever else reaches their memory."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import poison, run

import pytile.language as T


def test_a_row_that_is_named_in_two_ways_is_read_after_it_is_written(backend):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "int32"), y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            x[t, 2] = -5
            last = x[T.int64(t), 3]
            x[t, 0] = 1
            x[t, 1] = 2
            y[t] = last + x[T.int64(t), 2]

    x = np.arange(256, dtype="int32").reshape(32, 8)
    assert_array_equal(run(main, x.copy(), poison(32, dtype="int32")), x[:, 3] - 5)


@pytest.mark.parametrize("as_row", [True, False], ids=["index", "condition"])
def test_each_trip_reads_what_another_warp_hands_it(backend, as_row):
    @T.prim_func
    def main(x: T.Tensor((5, 32, 4), "int32"), y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=64):
            t, slot, total = T.get_thread_binding(), T.alloc_shared((1,), "int32"), T.alloc_local((1,), "int32")
            full, empty = T.alloc_barrier(32), T.alloc_barrier(32)
            slot[0] = 0
            total[0] = 0
            if t < 32:
                for k in range(4):
                    T.barrier_wait(full, k % 2)
                    if as_row:
                        total[0] += x[slot[0], t, k]
                    elif slot[0] > 0:
                        total[0] += x[0, t, k]
                    T.barrier_arrive(empty)
                y[t] = total[0]
            else:
                for k in range(4):
                    T.barrier_wait(empty, (k + 1) % 2)
                    if t == 32:
                        slot[0] = k + 1
                    T.barrier_arrive(full)

    x = np.arange(640, dtype="int32").reshape(5, 32, 4)
    expected = sum(x[k + 1 if as_row else 0, :, k] for k in range(4))
    assert_array_equal(run(main, x, poison(32, dtype="int32")), expected)
