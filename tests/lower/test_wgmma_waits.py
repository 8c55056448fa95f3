"""A wait for wgmma pins the accumulators that it finishes, and no other: C++ cannot see what defines them."""

import re

from numpy.testing import assert_array_equal
from support import ints, poison, run

import pytile
import pytile.language as T


@T.prim_func
def two_in_flight(side: T.int32, x: T.Tensor((2, 64, 64), "float16"), y: T.Tensor((2, 64, 64), "float32")):
    with T.Kernel(1, threads=128):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        first, second = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
        T.copy(x[0], a)
        T.copy(x[1], b)
        T.wgmma_gemm(a, a, first, clear_accum=True)
        if side == 0:
            T.wgmma_gemm(b, a, second, clear_accum=True)
        else:
            T.wgmma_gemm(b, b, second, clear_accum=True)
        T.wait_wgmma(1)
        T.copy(first, y[0])
        T.wait_wgmma(0)
        T.copy(second, y[1])


def test_gemms_in_branches_are_counted(hopper):
    x = ints(2, 64, 64, dtype="float16", low=-2, high=3)
    assert_array_equal(run(two_in_flight, 1, x, poison(2, 64, 64)), x @ x)


def test_each_wait_pins_what_it_finishes():
    kernel = pytile.compile(two_in_flight, arch="sm_90a")
    _, *after_waits = kernel.get_kernel_source().split("pt::wgmma_wait")
    assert [set(re.findall(r"keep<\d+>\((\w+)", text)) for text in after_waits] == [{"first"}, {"second"}]
    assert not any(launch.warnings for launch in kernel.resources().values())


def test_both_sides_of_a_branch_take_one_fragment_without_serialising(hopper):
    @T.prim_func
    def main(count: T.int32, x: T.Tensor((2, 64, 64), "float16"), y: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            scores, total = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            weights = T.alloc_fragment((64, 64), "float16")
            T.copy(x[0], a)
            T.copy(x[1], b)
            T.copy(a, weights)
            T.clear(total)
            for k in range(count):
                T.wgmma_gemm(a, b, scores, clear_accum=True)
                if k % 2 == 0:
                    T.wgmma_gemm(weights, a, total)
                else:
                    T.wgmma_gemm(weights, b, total)
                T.wait_wgmma(0)
                T.copy(scores, weights)
            T.copy(total, y)

    x = ints(2, 64, 64, dtype="float16", low=-1, high=2)
    a, b = x.astype("float32")
    assert_array_equal(run(main, 3, x, poison(64, 64)), a @ a + a @ b @ (a + b))
    assert not any(launch.warnings for launch in pytile.compile(main, arch="sm_90a").resources().values())
