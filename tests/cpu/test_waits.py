"""A wait that can never end is reported; the interpreter runs the later blocks that one is waiting for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import run

import pytile
import pytile.language as T


@pytest.fixture
def cpu(backend):
    if backend == "cuda":
        pytest.skip("a GPU would wait for ever")


@T.macro
def by_all(flag, y):
    while T.atomic_load(flag[0]) == 0:
        pass


@T.macro
def by_one_that_counts(flag, y):
    if T.get_thread_binding() == 0:
        spins = T.alloc_var("int32")
        while T.atomic_add(flag[0], 0, return_prev=True) == 0:
            spins += 1
        y[0] = spins


@T.macro
def by_plain_loads(flag, y):
    while flag[0] == 0:
        pass


@T.macro
def with_barriers(flag, y):
    seen = T.alloc_shared((1,), "int32")
    seen[0] = 0
    while seen[0] == 0:
        if T.get_thread_binding() == 0:
            seen[0] = T.atomic_load(flag[0])


@T.macro
def counting_in_memory(flag, y):
    while T.atomic_load(flag[0]) == 0:
        T.atomic_add(y[0], 1)


@T.macro
def on_a_variable(flag, y):
    seen = flag[0]
    while seen == 0:
        pass


@pytest.mark.parametrize(
    "wait", [by_all, by_one_that_counts, by_plain_loads, with_barriers, counting_in_memory, on_a_variable]
)
def test_a_flag_that_nobody_sets(cpu, wait):
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32"), y: T.Tensor((1,), "int32")):
        with T.Kernel(100_000, threads=128):
            wait(flag, y)

    with pytest.raises(pytile.KernelFault, match="deadlock") as fault:
        run(main, np.zeros(1, "int32"), np.zeros(1, "int32"))
    assert fault.value.loc.file == __file__


def test_blocks_wait_for_each_other(interpret):
    @T.prim_func
    def main(arrived: T.Tensor((1,), "int32"), posts: T.Tensor((9,), "int32"), y: T.Tensor((9,), "int32")):
        with T.Kernel(9, threads=32) as block:
            own = T.alloc_shared((1,), "int32")
            own[0] = block * 100
            posts[block] = block
            if T.get_thread_binding() == 0:
                T.atomic_add(arrived[0], 1, memory_order="release")
                while T.atomic_load(arrived[0]) < 9:
                    pass
            y[block] = own[0] + posts[8 - block]

    nine = np.arange(9, dtype="int32")
    assert_array_equal(run(main, nine[:1], 0 * nine, 0 * nine), nine * 100 + nine[::-1])


def test_a_wait_with_a_time_limit_sees_a_later_block(interpret):
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32")):
        with T.Kernel(2, threads=1) as block:
            if block == 0:
                for _ in range(2**30):
                    if T.atomic_load(flag[0]) != 0:
                        break
            T.atomic_add(flag[0], 1)

    assert run(main, np.zeros(1, "int32")) == 2


def test_one_role_polls_for_another(backend):
    @T.prim_func
    def main(y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256):
            flag = T.alloc_shared((1,), "int32")
            flag[0] = 0
            with T.ws(0):
                while T.atomic_load(flag[0]) < 100 * 128:
                    pass
                y[0] = 7
            with T.ws(1):
                for _ in range(100):
                    T.atomic_add(flag[0], 1)

    assert run(main, np.zeros(1, "int32")) == 7


def test_a_poll_and_an_mbarrier_that_wait_for_each_other(cpu):
    @T.prim_func
    def main(flag: T.Tensor((1,), "int32")):
        with T.Kernel(2, threads=256):
            ready = T.alloc_barrier(128)
            with T.ws(0):
                by_all(flag, flag)
                T.barrier_arrive(ready)
            with T.ws(1):
                T.barrier_wait(ready, 0)
                T.atomic_store(flag[0], 1)

    with pytest.raises(pytile.KernelFault, match="deadlock.*'flag'"):
        run(main, np.zeros(1, "int32"))


def test_a_long_loop_that_reads_one_value_is_no_wait(backend):
    @T.prim_func
    def main(step: T.Tensor((1,), "int32"), y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            while y[0] < 3000:
                y[0] += T.atomic_load(step[0])

    assert run(main, np.ones(1, "int32"), np.zeros(1, "int32")) == 3000
