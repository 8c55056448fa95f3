"""Tile operations under values on which the threads agree, whether or not the compiler can show it."""

import numpy as np
import pytest
from inspection import remark_ids
from numpy.testing import assert_array_equal
from support import call, ints
from tracing import indented, run_cell

import pytile

KERNEL = """
@T.prim_func
def main(n: T.Tensor((128,), "int32"), x: T.Tensor((4, 50), "int32"), y: T.Tensor((50,), "int32")):
    with T.Kernel(1, threads={threads}):
        tx, v, pair = T.get_thread_binding(), T.alloc_var("int32"), T.alloc_local(2, "int32")
        tile = T.alloc_shared(50, "int32")
{setup}
{use}
"""
USES = {  # with v = 2
    "count": "for k in range(v):\n    T.copy(x[k, :], tile)\n    T.atomic_add(y, tile)",
    "exit": "for k in range(4):\n    if k == v: break\n    T.copy(x[k, :], tile)\n    T.atomic_add(y, tile)",
    "operand": "T.copy(x[v * 2 - 3, :], tile)\nT.copy(x[0, :], y)\nif v == 2: T.atomic_add(y, tile)",
}
SHOWN = [
    ("if tx == 0: v = T.atomic_add(n[0], 1, return_prev=True)\nv = T.shfl_sync(v, 0)", 32),
    ("v = n[tx] + tx\nv = n[1]", 128),
    ("pair[0] = n[0]\npair[1] = n[1]\nv = pair[1]", 100),
    ("if tx == 0: tile[0] = T.atomic_add(n[0], 1, return_prev=True)\nv = tile[0]", 128),
    ("v = T.shfl_sync(n[tx % 32], 3)", 128),
    ("v = T.popcount(T.ballot(tx % 32 < n[0]))", 64),
    ("v = T.atomic_load(n[5])", 100),
    ("while v == 0: v = T.atomic_load(n[5])", 128),
]
COMPARED = [
    ("pair[0] = n[0]\npair[1] = tx\nv = pair[0]", 100),
    ("v = n[tx] + tx\nif n[0] > 0: v = n[1]", 128),
    ("v = T.warp_reduce_max(n[tx])", 128),
]


def compiled(setup, threads, use):
    source = KERNEL.format(threads=threads, setup=indented(setup, 2), use=indented(USES[use], 2))
    return pytile.compile(run_cell(source)["main"])


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("setup", "threads"), SHOWN + COMPARED)
def test_threads_that_agree_work_together(backend, setup, threads, use):
    kernel, x = compiled(setup, threads, use), ints(4, 50, dtype="int32")
    assert_array_equal(call(kernel, np.full(128, 2, "int32"), x, np.zeros(50, "int32")), x[0] + x[1])
    assert ("value-compared" in remark_ids(kernel)) == ((setup, threads) in COMPARED)


@pytest.mark.parametrize("use", USES)
def test_threads_that_do_not_agree_after_all_are_a_fault(backend, use):
    kernel = compiled("v = T.warp_reduce_max(n[tx])", 128, use)
    with pytest.raises(pytile.KernelFault, match="differs between the threads|divergent tile operation"):
        call(kernel, 2 + np.arange(128, dtype="int32") // 64, ints(4, 50, dtype="int32"), np.zeros(50, "int32"))


@pytest.mark.parametrize(
    "setup", ["v = n[tx]", "if tx == 0: v = n[0]", "v = T.atomic_add(n[0], 1, return_prev=True)", "v = n[tx // 32]"]
)
def test_a_value_that_is_plainly_each_threads_own_is_refused(setup):
    with pytest.raises(pytile.CompileError, match="whole block must run this together"):
        compiled(setup, 128, "count").get_kernel_source()
