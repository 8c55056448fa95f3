"""Loops in an accumulator's layout read 16-bit tiles with ldmatrix, and give what they would element by element."""

import pytest
from inspection import remarks
from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int16"])
@pytest.mark.parametrize("threads", [32, 128, 256])
def test_an_epilogue_reads_tiles_as_they_lie_and_transposed(backend, dtype, threads):
    @T.prim_func
    def main(a: T.Tensor((64, 64), "float16"), b: T.Tensor((64, 80), dtype), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=threads):
            left, tile, out = (
                T.alloc_shared((64, 64), "float16"),
                T.alloc_shared((64, 80), dtype),
                T.alloc_shared((64, 64), dtype),
            )
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(a, left)
            T.copy(b, tile)
            T.gemm(left, left, total, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                total[i, j] += tile[i, j + 8] - 2 * T.float32(tile[j, i]) + tile[i, j + 1]
            for i, j in T.Parallel(64, 64):
                out[i, j] = total[i, j] + tile[0, j]
            for i, j in T.Parallel(64, 64):
                total[i, j] += out[i, j]
            for i, j in T.Parallel(64, 64):
                out[i, j] = total[i, j] * 0
            T.copy(total, y)

    a, b = ints(64, 64, dtype="float16", low=-1, high=2), ints(64, 80, dtype=dtype)
    wide = b.astype("float32")
    want = a @ a + wide[:, 8:72] - 2 * wide[:, :64].T + wide[:, 1:65]
    assert_array_equal(run(main, a, b, poison(64, 64)), 2 * want + wide[0, :64])
    for arch in ("sm_80", "sm_90a"):
        said = remarks(pytile.compile(main, arch=arch), "ldmatrix")
        assert "`tile`" in said and "`out`" in said


def test_a_read_that_a_condition_keeps_in_range_stays_a_read_of_elements(backend):
    @T.prim_func
    def main(a: T.Tensor((32, 32), "float16"), y: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(a, tile)
            T.gemm(tile, tile, total, clear_accum=True)
            for i, j in T.Parallel(32, 32):
                total[i, j] += tile[i + 8, j] if i < 24 else 0
            T.copy(total, y)

    a = ints(32, 32, dtype="float16", low=-2, high=3)
    want = a @ a
    want[:24] += a[8:]
    assert_array_equal(run(main, a, poison(32, 32)), want)
