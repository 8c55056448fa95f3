"""Divisions leave the loops that do not change them, and guarded loads do not wait for each other."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile
import pytile.language as T


@pytest.mark.parametrize("strips", [0, 2])
def test_a_division_is_made_once_before_its_loop(backend, strips):
    @T.prim_func
    def main(x: T.Tensor((4, 2048), "int32"), n: T.int32, y: T.Tensor((4, 2048), "int32")):
        with T.Kernel(4, threads=32) as block:
            for i in T.Parallel(2048):
                y[block, i] = x[block // n, i] + i // (n + 1)

    kernel, x = pytile.compile(main), ints(4, 2048, dtype="int32")
    want = x[np.arange(4) // strips if strips else [0] * 4] + np.arange(2048) // (strips + 1)
    assert_array_equal(call(kernel, x, strips, poison(4, 2048, dtype="int32")), want)
    before, loop = kernel.get_kernel_source().split("for (", 1)
    assert "floordiv_by<int>(block, n," in before and "(block, n" not in loop


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_division_by_a_scalar_multiplies_by_its_inverse(backend, dtype):
    limits = np.iinfo(dtype)
    centres = limits.min, -(2**31), -641, 0, 7, 2**16, 2**30, 2**31, 2**32, limits.max
    values = sorted({centre + step for centre in centres for step in (-2, -1, 0, 1)})
    values = [value for value in values if limits.min <= value <= limits.max]

    @T.prim_func
    def main(x: T.Tensor((len(values),), dtype), n: getattr(T, dtype), y: T.Tensor((4, len(values)), dtype)):
        with T.Kernel(1, threads=64):
            positive = T.max(n, 1)
            for i in T.Parallel(len(values)):
                y[0, i], y[1, i] = x[i] // n, x[i] % n
                y[2, i], y[3, i] = T.max(x[i], 0) // positive, T.truncmod(T.max(x[i], 0), positive)

    kernel, x = pytile.compile(main, out_idx=2), np.array(values, dtype)
    for n in values:
        with np.errstate(all="ignore"):
            want = *np.divmod(x, x.dtype.type(n)), *np.divmod(np.maximum(x, 0), x.dtype.type(max(n, 1)))
        assert_array_equal(kernel(x, n), want, str(n))
    assert kernel.get_kernel_source().count("_by<") == 4


def test_a_truncating_division_of_a_negative_number_by_a_scalar(backend):
    @T.prim_func
    def main(x: T.Tensor((64,), "int32"), n: T.int32, y: T.Tensor((2, 64), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                y[0, i], y[1, i] = T.truncdiv(x[i], T.max(n, 1)), T.truncmod(x[i], T.max(n, 1))

    x = np.arange(-32, 32, dtype="int32")
    assert_array_equal(pytile.compile(main, out_idx=2)(x, 5), [np.trunc(x / 5), np.fmod(x, 5)])


def test_the_host_makes_no_inverse_of_what_the_gpu_rounds():
    @T.prim_func
    def main(n: T.int32, y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                y[i] = i // T.int32(T.exp2(T.log2(T.float32(n))))

    assert "_by<" not in pytile.compile(main, arch="sm_90a").get_kernel_source()


def test_loads_with_a_cache_hint_go_before_an_assertion():
    @T.prim_func
    def main(x: T.Tensor((1024, 8192), "float32"), y: T.Tensor((1024, 8192), "float32")):
        with T.Kernel(1024, threads=32) as row:
            total = T.alloc_var("float32")
            for k in range(16):
                total += x[row, k * 512 : k * 512 + 512].sum()
            for k in range(16):
                for j in T.Parallel(512):
                    T.device_assert(x[row, k * 512 + j] < 100)
                    y[row, k * 512 + j] = x[row, k * 512 + j] * total

    assert "ld.global.cs" in pytile.compile(main, arch="sm_90a").get_ptx()


@pytest.mark.parametrize("size", [2, 6])
def test_a_small_local_array_stays_in_registers_under_run_time_indices(backend, size):
    @T.prim_func
    def main(x: T.Tensor((32, size), "int32"), y: T.Tensor((32, size + 1), "int32")):
        with T.Kernel(1, threads=32):
            t, own = T.get_thread_binding(), T.alloc_local(size, "int32")
            for k in T.unroll(size):
                own[k] = x[t, k]
            own[t % size] += 100
            y[t, size] = own[t // 3 % size]
            for k in range(size):
                y[t, k] = own[k]

    kernel, x, t = pytile.compile(main, out_idx=1), ints(32, size, dtype="int32"), np.arange(32)
    want = x + 100 * (t[:, None] % size == np.arange(size))
    assert_array_equal(kernel(x), np.c_[want, want[t, t // 3 % size]])
    assert ".local" not in kernel.get_ptx()


def test_loads_under_nested_guards_keep_their_values(backend):
    @T.prim_func
    def main(x: T.Tensor((90,), "float16"), at: T.Tensor((99,), "int32"), n: T.int32, y: T.Tensor((128,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(128):
                y[i] = x[at[i] + 3 * i] * 2.0 if i < n else (x[127 - i] if i % 2 == 0 else 9.0)

    kernel, x, at = pytile.compile(main), ints(90), ints(99, dtype="int32")
    padded, offsets = np.pad(x, (0, 400)), np.pad(at, (0, 29))
    want = [2 * padded[offsets[i] + 3 * i] if i < 20 else 9 if i % 2 else padded[127 - i] for i in range(128)]
    assert_array_equal(call(kernel, x.astype("float16"), at, 20, poison(128)), want)
    assert "loaded" in kernel.get_kernel_source()


@pytest.mark.parametrize("fill", [-np.inf, 0.1])  # float16 holds only the first
def test_a_constant_for_a_failed_guard_differs_from_the_zero_past_the_edge(backend, fill):
    @T.prim_func
    def main(x: T.Tensor((2, 45), "float16"), n: T.int32, y: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(64, coalesced_width=1):
                y[i] = x[1, i] if i < n else fill

    x = ints(2, 45)
    want = np.float32([*x[1], *[0] * 5, *[fill] * 14])
    assert_array_equal(call(pytile.compile(main), x.astype("float16"), 50, poison(64)), want)


@pytest.mark.parametrize("checks", [True, False])
def test_loads_go_before_the_assertions_and_divisions_between_them(backend, checks):
    @T.prim_func
    def main(x: T.Tensor((7, 5, 32), "float32"), y: T.Tensor((7, 5, 32), "float32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            for i in range(7):
                for j in T.unroll(5):
                    value = x[i, j, t]
                    if checks:
                        T.device_assert(value < 100)
                    y[i, j, t] = value if checks else value / (t + 1)

    kernel, x = pytile.compile(main, out_idx=1), ints(7, 5, 32, dtype="float32")
    assert_array_equal(kernel(x), x if checks else x / np.arange(1, 33, dtype="float32"))
    before = kernel.get_ptx().split("st.global")[0]
    assert before.count("ld.global") == 5


def test_long_divisions_are_exact_at_every_magnitude(backend):
    @pytile.kernel
    def divided(a, b):
        y = T.empty((2, a.shape[0]), "int64")
        with T.Kernel(1, threads=64):
            for i in T.Parallel(a.shape[0]):
                y[0, i], y[1, i] = a[i] // b[i], a[i] % b[i]
        return y

    rng = np.random.default_rng(0)
    a, b = rng.integers(-(2**63), 2**63, (2, 4096)) >> rng.integers(64, size=(2, 4096))
    with np.errstate(all="ignore"):
        a[::2] = a[::2] // b[::2] * b[::2] - rng.integers(2, size=2048)  # at a multiple, or just below one
        assert_array_equal(divided(a, b), np.divmod(a, b))
    assert "div.u64" not in divided.compile(a, b).get_ptx()
