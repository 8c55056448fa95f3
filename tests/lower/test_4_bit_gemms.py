"""4-bit integers on the tensor cores: as they lie where the GPU has such instructions, and by T.mma."""

import numpy as np
import pytest
from inspection import remark_ids, remarks
from numpy.testing import assert_array_equal
from support import call, ints, poison, run

import pytile
import pytile.language as T


def draw(*shape, dtype):
    """Values, and their bytes."""
    values = ints(*shape, dtype="int32", low=-8 * (dtype == "int4"), high=8 + 8 * (dtype == "uint4"))
    return values, (values[..., ::2] & 15 | values[..., 1::2] << 4).astype("uint8")


def gemm(m, n, k, x, y):
    @T.prim_func
    def main(a: T.Tensor((m, k), x), b: T.Tensor((n, k), y), c: T.Tensor((m, n), "int32")):
        with T.Kernel(1, threads=64):
            a_tile, b_tile, sums = (
                T.alloc_shared(a.shape, x),
                T.alloc_shared(b.shape, y),
                T.alloc_fragment((m, n), "int32"),
            )
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.gemm(a_tile, b_tile, sums, transpose_B=True, clear_accum=True)
            T.copy(sums, c)

    return main


@pytest.mark.parametrize("m, n, k, x, y", [(32, 24, 128, "int4", "int4"), (19, 9, 70, "uint4", "int4")])
def test_a_gemm_of_packed_tiles(cxx, monkeypatch, m, n, k, x, y):
    monkeypatch.setenv("PYTILE_BACKEND", "emulate")
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")
    (a, a_bytes), (b, b_bytes), kernel = draw(m, k, dtype=x), draw(n, k, dtype=y), pytile.compile(gemm(m, n, k, x, y))
    assert_array_equal(call(kernel, a_bytes, b_bytes, poison(m, n, dtype="int32")), a @ b.T)
    assert "m16n8k64" in remarks(kernel, "mma") and "gemm-widened" not in remark_ids(kernel)


def test_the_instruction():
    assert "m16n8k64.row.col.s32.u4.s4.s32" in pytile.compile(gemm(32, 8, 64, "uint4", "int4"), arch="sm_80").get_ptx()


@pytest.mark.parametrize("m, k, x, y", [(8, 32, "int4", "uint4"), (16, 32, "uint4", "int4"), (16, 64, "int4", "int4")])
def test_a_warps_own_instruction(backend, m, k, x, y):
    @T.prim_func
    def main(a: T.Tensor((m, k), x), b: T.Tensor((8, k), y), c: T.Tensor((m, 8), "int32")):
        with T.Kernel(1, threads=32):
            a_tile, b_tile, t = T.alloc_shared(a.shape, x), T.alloc_shared(b.shape, y), T.get_thread_binding()
            left, right = T.alloc_local(m * k // 32, x), T.alloc_local(k // 4, y)
            sums = T.alloc_local(m // 4, "int32")
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.clear(sums)
            T.ldmatrix(a_tile[t % m, t // m * 32 % k], left)
            T.ldmatrix(b_tile[t % 8, t // 8 * 32 % k], right)
            T.mma(left, right, sums)
            for n in T.unroll(m // 4):
                c[n // 2 * 8 + t // 4, t % 4 * 2 + n % 2] = sums[n]

    (a, a_bytes), (b, b_bytes) = draw(m, k, dtype=x), draw(8, k, dtype=y)
    assert_array_equal(run(main, a_bytes, b_bytes, np.zeros((m, 8), "int32")), a @ b.T)
