"""The faults that fuzzing has found, each cut down to a few lines and checked against its right value."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile.language as T


def test_a_swizzle_of_32_byte_units_leaves_vectors_at_16(backend):
    @T.prim_func
    def main(A: T.Tensor((16, 16), "float16"), B: T.Tensor((16, 64), "float16"), Y: T.Tensor((27,), "float32")):
        with T.Kernel(1, threads=384):
            a, b = T.alloc_shared((16, 16), "float16"), T.alloc_shared((16, 64), "float16")
            c, row = T.alloc_fragment((16, 64), "float32"), T.alloc_shared((1, 27), "bfloat16")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            top = T.alloc_fragment((16,), "float32")
            T.reduce_max(c, top, dim=1)
            for i, j in T.Parallel(1, 27):
                row[i, j] = top[i] + b[i, j] - c[i, j]
            T.copy(row, Y)

    a, b = ints(16, 16, dtype="float16", low=-2, high=3), ints(16, 64, dtype="float16", low=-2, high=3)
    assert_array_equal(run(main, a, b, poison(27)), ((a @ b)[0].max() + b - a @ b)[0, :27])


def test_an_inner_loop_whose_bounds_differ_between_the_lanes_of_a_vector(backend):
    @T.prim_func
    def main(X: T.Tensor((512,), "int32"), Y: T.Tensor((512,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(512):
                count = X[i]
                for k in range(count):
                    Y[i] += k

    x = ints(512, dtype="int32", low=0)
    assert_array_equal(run(main, x, np.zeros_like(x)), x * (x - 1) // 2)


def test_a_view_that_is_only_copied_follows_its_tensor_to_64_bit_indices(backend):
    @T.prim_func
    def main(huge: T.Tensor((2**31,), "int8"), X: T.Tensor((16, 2), "float32"), Y: T.Tensor((2, 16), "float32")):
        view = T.Tensor((2, 16), "float32", X.data)
        with T.Kernel(1):
            T.copy(view, Y)

    x = ints(16, 2)
    assert_array_equal(run(main, None, x, poison(2, 16)), x.reshape(2, 16))


def test_the_source_of_an_asynchronous_copy_is_overwritten_only_after_every_thread_has_waited(backend):
    @T.prim_func
    def main(X: T.Tensor((1024,), "float32"), Z: T.Tensor((1024,), "float32"), Y: T.Tensor((1024,), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((1024,), "float32"), T.alloc_shared((1024,), "float32")
            T.clear(b[::-1])
            T.copy(X, a)
            T.copy(Z, b)  # the barrier before this does not cover the read of X, which is still in flight
            T.fill(X[::-1], 9)
            for i in T.Parallel(1024):
                Y[i] = a[i] + b[i]

    x, z = ints(1024), ints(1024)
    assert_array_equal(run(main, x, z, poison(1024)), x + z)


def test_replicas_do_not_see_an_update_of_a_fragment_that_goes_through_shared_memory(backend):
    @T.prim_func
    def main(X: T.Tensor((4, 128), "float32"), Y: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((4, 128), "float32")
            top, other = T.alloc_fragment((4,), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(X, x)
            T.copy(X[0, 0:8], other)
            T.reduce_max(x, top, dim=1)
            for i in T.Parallel(4):
                other[7 - i] += 1
                top[i] += other[7 - i]
            for i, j in T.Parallel(4, 128):
                Y[i, j] = x[i, j] + top[i]

    x = ints(4, 128)
    assert_array_equal(run(main, x, poison(4, 128)), x + (x.max(1) + x[0, 7:3:-1] + 1)[:, None])


def test_a_pipelined_copy_whose_guard_is_known_to_fail_in_the_prologue(backend):
    @T.prim_func
    def main(X: T.Tensor((3, 128), "float32"), Y: T.Tensor((3, 128), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((128,), "float32")
            for k in T.Pipelined(3, num_stages=2):
                for i in T.Parallel(128):
                    tile[i] = X[k, i] if k != 0 else 0
                T.copy(tile, Y[k, :])

    x = ints(3, 128)
    assert_array_equal(run(main, x, poison(3, 128)), x * [[0], [1], [1]])


@pytest.mark.parametrize("threads", [64, 50])
def test_barriers_in_and_after_a_loop_that_jumps_inside_a_branch_of_some_threads(backend, threads):
    @T.prim_func
    def main(stop: T.int32, X: T.Tensor((40,), "int32")):
        with T.Kernel(1, threads=threads):
            t = T.get_thread_binding()
            if t < 40:
                for k in range(9):
                    if k == 1:
                        continue
                    X[t] = X[(t + 1) % 40]
                    if k == stop:
                        break
                while X[t] < 100:
                    X[t] += 100
                X[t] = X[39 - t]

    x = np.arange(40, dtype=np.int32)
    assert_array_equal(run(main, 3, x), np.roll(x, -3)[::-1] + 100)


def test_every_thread_tests_a_condition_before_any_writes_what_it_reads(backend):
    @T.prim_func
    def main(X: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            t = T.get_thread_binding()
            if X[127 - t] > 0:
                X[t] = -9

    x = ints(128, dtype="int32")
    assert_array_equal(run(main, x), np.where(x[::-1] > 0, -9, x))


def test_a_barrier_in_a_loop_that_makes_no_trips_covers_nothing(backend):
    @T.prim_func
    def main(trips: T.int32, X: T.Tensor((64,), "int32"), Y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            t = T.get_thread_binding()
            Y[t] = t
            if t < 40:
                for k in range(trips):
                    X[t] = X[t + 1]
            Y[63 - t] += 100

    assert_array_equal(run(main, 0, poison(64, dtype="int32"), poison(64, dtype="int32")), np.arange(64) + 100)


@pytest.mark.parametrize("step", [2, -2])
def test_an_empty_range_makes_no_trips_however_far_apart_its_ends(backend, step):
    @T.prim_func
    def main(start: T.int64, stop: T.int64, Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            for _ in range(start, stop, step):
                Y[0] += 1

    far = (2**63 - 2) * (step // 2)
    assert run(main, far, -far, np.zeros(1, "int32")) == 0
    assert run(main, far - 3 * step, far, np.zeros(1, "int32")) == 3


def test_an_empty_pipeline_makes_no_trips_however_far_apart_its_ends(backend):
    @T.prim_func
    def main(start: T.int32, stop: T.int32, X: T.Tensor((4, 128), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((128,), "int32")
            for k in T.Pipelined(start, stop, num_stages=2):
                T.copy(X[k, :], tile)
                for i in T.Parallel(128):
                    Y[i] += tile[i] + 1

    x = ints(4, 128, dtype="int32")
    assert_array_equal(run(main, 2**31 - 2, -(2**31) + 1, x, np.zeros(128, "int32")), 0)
    assert_array_equal(run(main, 1, 3, x, np.zeros(128, "int32")), x[1] + x[2] + 2)


def test_a_strided_copy_onto_itself_reads_before_it_writes(backend):
    @T.prim_func
    def main(X: T.Tensor((9,), "int32")):
        with T.Kernel(1, threads=2):
            T.copy(X[0:7:2], X[1:5])

    assert_array_equal(run(main, np.arange(9, dtype=np.int32)), [0, 0, 2, 4, 6, 5, 6, 7, 8])


def test_abs_of_the_least_int16_wraps_before_it_is_widened(backend):
    @T.prim_func
    def main(X: T.Tensor((3,), "int16"), Y: T.Tensor((3,), "int32")):
        with T.Kernel(1, threads=3):
            for i in T.Parallel(3):
                Y[i] = T.cast(abs(X[i]), "int32")

    assert_array_equal(run(main, np.array([-32768, -5, 7], np.int16), poison(3, dtype="int32")), [-32768, 5, 7])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("depth", [8, 32])
def test_an_fp8_gemm_with_constant_and_padded_operands(backend, dtype, depth):
    @T.prim_func
    def main(A: T.Tensor((16, depth), dtype), C: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared((16, depth), dtype), T.alloc_fragment((depth, 64), dtype)
            c = T.alloc_fragment((16, 64), "float32")
            T.copy(A, a)
            T.fill(b, 3)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, C)

    a = (np.arange(16 * depth).reshape(16, depth) % 7 - 3).astype(np.float32)
    want = np.repeat(3 * a.sum(1, keepdims=True), 64, 1)
    assert_array_equal(run(main, a.astype(T.dtype(dtype).numpy), poison(16, 64, dtype="float32")), want)
