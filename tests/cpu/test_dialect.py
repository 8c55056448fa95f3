"""The emulator gives the user's own C what CUDA does."""

import pytest
from numpy.testing import assert_array_equal
from support import poison, run

import pytile.language as T


@pytest.mark.parametrize("backend", ["emulate", "cuda"], indirect=True)
def test_the_size_of_the_grid(backend):
    @T.prim_func
    def main(y: T.Tensor((2, 3, 4), "int32")):
        with T.Kernel(4, 3, 2, threads=1) as (bx, by, bz):
            T.import_source("__device__ int digits() { return gridDim.x * 100 + gridDim.y * 10 + gridDim.z; }")
            y[bz, by, bx] = T.call_extern("int32", "digits")

    assert_array_equal(run(main, poison(2, 3, 4, dtype="int32")), 432)
