"""An atomic on a region is the block's unless an operand is a thread's own; an atomic load may see any writer."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run

import pytile
import pytile.language as T

X = np.arange(1, 33, dtype="int32").reshape(8, 4)


@T.macro
def scalar_of_a_thread(x, y, t):
    T.atomic_add(y, x[t, 0])


@T.macro
def row_of_a_thread(x, y, t):
    T.atomic_add(y[0, :], x[t, :])


@T.macro
def place_of_a_thread(x, y, t):
    T.atomic_add(y[t % 2, :], 1)


@T.macro
def in_a_branch(x, y, t):
    if t < 3:
        T.atomic_max(y, x[t, 0])


@T.macro
def scalar_of_an_iteration(x, y, t):
    for i in T.Parallel(4):
        T.atomic_add(y, x[0, i])


@T.macro
def variable_of_the_block(x, y, t):
    total = T.alloc_var("int32")
    for i in range(4):
        total += x[0, i]
    T.atomic_add(y, total)


@pytest.mark.parametrize(
    ("update", "expected"),
    [
        (scalar_of_a_thread, X[:, 0].sum()),
        (row_of_a_thread, [X.sum(0), [0] * 4]),
        (place_of_a_thread, 4),
        (in_a_branch, X[2, 0]),
        (scalar_of_an_iteration, 10),
        (variable_of_the_block, 10),
    ],
)
def test_who_updates_a_region(backend, update, expected):
    @T.prim_func
    def main(x: T.Tensor((8, 4), "int32"), y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=8):
            update(x, y, T.get_thread_binding())

    assert_array_equal(run(main, X, np.zeros((2, 4), "int32")), expected)


def test_a_role_updates_a_region_once_at_a_place_that_it_has_read(backend):
    @T.prim_func
    def main(x: T.Tensor((8, 4), "int32"), y: T.Tensor((2, 4), "int32")):
        with T.Kernel(1, threads=256):
            for group in (0, 1):
                with T.ws(group):
                    row = T.alloc_var("int32", x[0, group] - 1)
                    T.atomic_add(y[row, :], x[group, :])
                    if group:
                        T.atomic_add(y[row, :], T.get_thread_binding() % 2)

    assert_array_equal(run(main, X, np.zeros((2, 4), "int32")), X[:2] + [[0], [64]])


def polling(order):
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32"), data: T.Tensor((4,), "int32"), y: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            while T.atomic_load(flag[0], memory_order=order) == 0:
                pass
            y[t] = data[t] + T.atomic_load(flag[0], memory_order=order)

    return main


@pytest.mark.parametrize("order", ["relaxed", "acquire"])
def test_a_tensor_that_is_only_read_can_be_polled(backend, order):
    assert_array_equal(run(polling(order), X[0, 1:2], X[0], 0 * X[0]), X[0] + 2)


@pytest.mark.parametrize("order", ["relaxed", "acquire"])
def test_what_another_kernel_may_publish_is_read_afresh(order):
    kernel = pytile.compile(polling(order), arch="sm_80")
    assert "pt::ptr<int> flag" in kernel.get_kernel_source()
    assert kernel.get_ptx().count("ld.volatile.global" if order == "relaxed" else "ld.acquire.gpu") >= 2
    assert ("ld.global.nc" in kernel.get_ptx()) == (order == "relaxed")


def test_the_old_values_of_a_vector_atomic_can_be_assigned_to_a_slice(backend):
    @pytile.kernel
    def add(total, x, old):
        with T.Kernel(1, threads=1):
            old[1:3] = T.atomic_addx2(total[0:2], x[0:2], return_prev=True)

    total, old = np.float32([1, 2]), np.zeros(3, "float32")
    add(total, np.float32([10, 20]), old)
    assert total.tolist() == [11, 22] and old.tolist() == [0, 1, 2]
