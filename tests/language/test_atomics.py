"""Atomics: each takes effect once, in the right cell, and adds are as wide as the hardware allows."""

import re

import numpy as np
import pytest
from inspection import portable
from numpy.testing import assert_array_equal
from support import call, ints, poison, run

import pytile
import pytile.language as T


@pytest.mark.parametrize("threads", [7, 96, 128])
def test_a_histogram_counts_every_element_once(backend, threads):
    @T.prim_func
    def main(x: T.Tensor((1000,), "int32"), counts: T.Tensor((16,), "int32")):
        with T.Kernel(4, threads=threads) as bx:
            own = T.alloc_shared((16,), "int32")
            T.clear(own)
            for i in T.Parallel(256):
                if bx * 256 + i < 1000:
                    T.atomic_add(own[x[bx * 256 + i]], 1)
            T.atomic_add(counts, own)

    x = ints(1000, dtype="int32", low=0, high=16)
    assert_array_equal(run(main, x, np.zeros(16, "int32")), np.bincount(x, minlength=16))


@pytest.mark.parametrize("dtype", ["int16", "int32", "int64", "float16", "float32", "float64"])
def test_returned_values_form_a_permutation(backend, dtype):
    @T.prim_func
    def main(counter: T.Tensor((1,), dtype), tickets: T.Tensor((3, 200), dtype)):
        with T.Kernel(3, threads=48) as bx:
            held = T.alloc_fragment((200,), dtype)
            for i in T.Parallel(200):
                held[i] = T.atomic_add(counter[0], 1, return_prev=True)
            T.copy(held, tickets[bx, :])

    tickets = run(main, np.zeros(1, dtype), poison(3, 200, dtype=dtype))
    assert_array_equal(np.sort(tickets, None), np.arange(600))


@pytest.mark.parametrize("dtype", ["int16", "uint32", "bfloat16", "float32"])
def test_extrema_of_regions(backend, dtype):
    @T.prim_func
    def main(x: T.Tensor((5, 37), dtype), y: T.Tensor((2, 37), dtype)):
        with T.Kernel(5, threads=33) as bx:
            T.atomic_max(y[0, :], x[bx, :])
            T.atomic_min(y[1, :], x[bx, :])

    x = ints(5, 37, dtype=dtype, low=0, high=120)
    want = [np.maximum(x.max(0), 77), np.minimum(x.min(0), 77)]
    assert_array_equal(run(main, x, poison(2, 37, dtype=dtype)), want)


def test_replicas_of_a_reduced_row_add_once(backend):
    @T.prim_func
    def main(x: T.Tensor((8, 256), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1, threads=128):
            tile, sums = T.alloc_fragment((8, 256), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(x, tile)
            T.reduce_sum(tile, sums)
            T.atomic_add(y, sums)

    x = ints(8, 256)
    assert_array_equal(run(main, x, poison(8)), x.sum(1) + 77)


def add_rows(dtype, start=0, order=None):
    """Each block adds the first `limit` elements of its row of x to y, from `start` on."""

    @T.prim_func
    def main(x: T.Tensor((3, 256), dtype), limit: T.int32, y: T.Tensor((250,), dtype)):
        with T.Kernel(3, threads=32) as bx:
            for i in T.Parallel(256):
                if i < limit:
                    T.atomic_add(y[start + i], x[bx, i], memory_order=order)

    return main


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("start", [0, 1, 2, 4])
def test_wide_adds_stop_at_a_guard_and_at_the_edge(backend, dtype, start):
    kernel, x = pytile.compile(add_rows(dtype, start)), ints(3, 256, dtype=dtype)
    for limit in (0, 129, 131, 256):
        added = np.where(np.arange(256) < limit, x.astype("float32").sum(0), 0)
        got = call(kernel, x, limit, poison(250, dtype=dtype))
        assert_array_equal(got.astype("float32"), 77 + np.pad(added, (start, 0))[:250])


def test_adds_to_an_unaligned_tensor(backend):
    x, whole = ints(3, 256), np.zeros(252, "float32")
    pytile.compile(add_rows("float32"))(x, 256, whole[1:-1])
    assert_array_equal(whole, np.pad(x.sum(0)[:250], 1))


def wide_adds(kernel):
    return set(re.findall(r"red\.global\.add\.(?:noftz\.)?(v\d\.f32|(?:v\d\.)?b?f16x2)", kernel.get_ptx()))


@pytest.mark.parametrize(
    "arch, dtype, how, want",
    [
        ("sm_90a", "float32", {}, {"v4.f32"}),
        ("sm_120", "float32", {"start": 2}, {"v2.f32"}),
        ("sm_90a", "bfloat16", {}, {"v4.bf16x2"}),
        ("sm_90a", "float16", {"start": 4}, {"v2.f16x2"}),
        ("sm_90a", "bfloat16", {"start": 2}, {"bf16x2"}),
        ("sm_80", "float16", {}, {"f16x2"}),
        ("sm_89", "float32", {}, set()),
        ("sm_80", "bfloat16", {}, set()),
        ("sm_90a", "float32", {"start": 1}, set()),
        ("sm_90a", "float32", {"order": "release"}, set()),
        ("sm_90a", "int32", {}, set()),
    ],
)
def test_which_adds_are_wide(arch, dtype, how, want):
    assert wide_adds(pytile.compile(add_rows(dtype, **how), arch=arch)) == want


def split_k(n, dtype):
    @T.prim_func
    def main(a: T.Tensor((40, 96), "float16"), b: T.Tensor((96, n), "float16"), c: T.Tensor((40, n), dtype)):
        with T.Kernel(3, threads=128) as part:
            a_tile, b_tile = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            sums = T.alloc_fragment((64, 64), "float32")
            T.copy(a[0, part * 32], a_tile)
            T.copy(b[part * 32, 0], b_tile)
            T.gemm(a_tile, b_tile, sums, clear_accum=True)
            T.atomic_add(c[0, 0], sums)

    return main


@pytest.mark.parametrize("n, dtype", [(64, "float32"), (51, "float32"), (50, "float16")])
def test_an_accumulator_is_added_to_a_ragged_region(backend, n, dtype):
    a, b = ints(40, 96, dtype="float16"), ints(96, n, dtype="float16")
    got = call(portable(split_k(n, dtype)), a, b, poison(40, n, dtype=dtype))
    assert_array_equal(got, a.astype("float32") @ b.astype("float32") + 77)


@pytest.mark.parametrize("arch, dtype, want", [("sm_90a", "float32", "v2.f32"), ("sm_80", "float16", "f16x2")])
def test_an_accumulator_is_added_in_pairs(arch, dtype, want):
    kernel = portable(split_k(64, dtype), arch=arch)
    assert wide_adds(kernel) == {want}
    assert "atom." not in kernel.get_ptx()
