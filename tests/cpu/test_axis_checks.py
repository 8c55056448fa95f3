"""Both CPU back ends check each axis of an on-chip index, at no cost to the GPU's code."""

import numpy as np
import pytest
from support import run

import pytile
import pytile.language as T

X = np.arange(32, dtype="float32").reshape(4, 8)


@T.macro
def read(tile, y, j):
    y[0, 0] = tile[1, j]


@T.macro
def write(tile, y, j):
    tile[1, j] = 0


@T.macro
def read_a_region(tile, y, j):
    T.copy(tile[0:2, j // 4 * 4 : j // 4 * 4 + 4], y[0:2, 0:4])


@T.macro
def read_if_inside(tile, y, j):
    y[0, 0] = tile[1, j] if 0 <= j < 8 else -1


def kernel(access, scope):
    @T.prim_func
    def main(x: T.Tensor((4, 8), "float32"), j: T.int32, y: T.Tensor((4, 8), "float32")):
        with T.Kernel(1, threads=1 if scope == "local" else 32):
            tile = T.alloc_buffer((4, 8), "float32", scope=scope)
            T.copy(x, tile)
            access(tile, y, j)

    return main


@pytest.mark.parametrize("scope", ["shared", "local.fragment", "local"])
@pytest.mark.parametrize("access", [read, write, read_a_region])
def test_an_index_does_not_reach_into_another_row(backend, access, scope):
    if backend == "cuda":
        pytest.skip("the GPU does not check")
    run(kernel(access, scope), X, 7, 0 * X)
    for j in (8, -1):
        with pytest.raises(pytile.KernelFault, match="out of range for axis 1") as fault:
            run(kernel(access, scope), X, j, 0 * X)
        assert "tile[" in fault.value.loc.text


def test_an_access_that_is_not_made_is_not_checked(backend):
    assert run(kernel(read_if_inside, "shared"), X, 9, 0 * X)[0, 0] == -1


def test_the_gpu_gets_no_check():
    assert "pt::fail" not in pytile.compile(kernel(read, "shared"), arch="sm_80").get_kernel_source()
