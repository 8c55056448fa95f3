"""Pinned fragments with replicas, of which threads reach their own copies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, poison

import pytile
import pytile.language as T


@pytest.mark.parametrize("replicas", [32, 128])
def test_a_loop_reads_a_fragment_that_only_some_of_its_threads_hold(backend, replicas):
    @T.prim_func
    def main(x: T.Tensor((4,), "int32"), y: T.Tensor((128, 4), "int32")):
        with T.Kernel(1, threads=128):
            f = T.alloc_fragment((4,), "int32")
            T.annotate_layout({f: T.Fragment((4,), forward_thread_fn=lambda i, copy: copy, replicate=replicas)})
            T.copy(x, f)
            f[0] += 1
            for i, j in T.Parallel(128, 4):
                y[i, j] = f[j]

    got = call(pytile.compile(main), np.int32([4, 6, 7, 8]), poison(128, 4, dtype="int32"))
    assert_array_equal(got, np.tile([5, 6, 7, 8], (128, 1)))


def test_replicas_may_not_read_what_the_first_overwrites():
    def main(x: T.Tensor((32,), "int32"), y: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            f, t = T.alloc_fragment((32,), "int32"), T.get_thread_binding()
            T.annotate_layout({f: T.Fragment((32,), forward_thread_fn=lambda i, copy: copy * 32 + i, replicate=2)})
            for i in T.Parallel(32):
                f[i] = x[i] + t
                x[i] = 0
            y[t] = f[t % 32]

    with pytest.raises(pytile.CompileError, match="one writes the element of `x` that the others read"):
        pytile.compile(T.prim_func(main), arch="sm_80")
