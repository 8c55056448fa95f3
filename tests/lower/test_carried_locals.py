"""A loop that carries a value in a thread's registers keeps its order when its trips become the lanes of a vector."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import poison, run

import pytile.language as T

LOOPS = pytest.mark.parametrize("loop", [T.serial, T.unroll, T.vectorized], ids=lambda loop: loop.__name__)


@LOOPS
def test_a_trip_reads_at_the_address_that_the_last_one_found(backend, loop):
    @T.prim_func
    def main(table: T.Tensor((16, 8), "int32"), x: T.Tensor((32, 8), "int32"), y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            t, state = T.get_thread_binding(), T.alloc_local((1,), "int32")
            state[0] = 0
            for k in loop(8):
                state[0] = table[state[0], k] + x[t, k]
            y[t] = state[0]

    table, x = np.split(np.random.default_rng(0).integers(0, 8, (48, 8), "int32"), [16])
    expected = np.zeros(32, "int32")
    for k in range(8):
        expected = table[expected, k] + x[:, k]
    assert_array_equal(run(main, table, x, poison(32, dtype="int32")), expected)


@LOOPS
def test_trips_divide_one_element_in_turn(backend, loop):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "float32"), y: T.Tensor((32, 4), "float32")):
        with T.Kernel(1, threads=32):
            t, left = T.get_thread_binding(), T.alloc_local((4,), "float32")
            T.fill(left, 1000)
            for k in loop(8):
                left[k // 2] /= x[t, k]
            for k in range(4):
                y[t, k] = left[k]

    x = np.random.default_rng(0).integers(2, 9, (32, 8)).astype("float32")
    assert_array_equal(run(main, x, poison(32, 4, dtype="float32")), 1000 / x[:, ::2] / x[:, 1::2])


@LOOPS
def test_a_running_maximum_chooses_where_the_next_trip_goes(backend, loop):
    @T.prim_func
    def main(x: T.Tensor((32, 8), "float16"), y: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            t, top = T.get_thread_binding(), T.alloc_local((2,), "float32")
            T.clear(top)
            for k in loop(8):
                top[T.int32(top[0] > 4)] = T.max(top[T.int32(top[0] > 4)], T.float32(x[t, k]))
            y[t] = top[0]

    x = np.tile(np.arange(8, dtype="float16"), (32, 1))
    assert_array_equal(run(main, x, poison(32, dtype="float32")), np.full(32, 5))
