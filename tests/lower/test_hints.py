"""What the hints for registers, occupancy and aliasing change in the code."""

import re

import numpy as np
import pytest
from inspection import remarks
from support import ints, poison, run

import pytile
import pytile.language as T


def product(hint, columns=128, threads=128):
    @T.prim_func
    def main(a: T.Tensor((128, 256), "float16"), b: T.Tensor((256, columns), "float16"), c: T.Tensor((128, columns))):
        with T.Kernel(1, threads=threads):
            hint()
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, columns), "float16")
            total = T.alloc_fragment((128, columns), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[0, k * 64], left)
                T.copy(b[k * 64, 0], right)
                T.gemm(left, right, total)
            T.copy(total, c)

    return main


def requests(kernel):
    return {way: int(count) for way, count in re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", kernel.get_ptx())}


def blocks(kernel):
    return int(re.search(r"\.minnctapersm (\d+)", kernel.get_ptx())[1])


def registers(producer, consumer):
    return lambda: (T.annotate_producer_reg_dealloc(producer), T.annotate_consumer_reg_alloc(consumer))


HINTS = {
    "two blocks": lambda: T.annotate_min_blocks_per_sm(2),
    "too many blocks": lambda: T.annotate_min_blocks_per_sm(64),
    "registers": registers(40, 232),
    "too many registers": registers(128, 256),
    "too few registers": registers(24, 24),
    "no moves": T.no_set_max_nreg,
}


@pytest.mark.parametrize("hint", HINTS)
def test_no_hint_changes_a_result(backend, hint):
    a, b = ints(128, 256, dtype="float16"), ints(256, 128, dtype="float16")
    assert np.array_equal(run(product(HINTS[hint], threads=256), a, b, poison(128, 128)), np.float32(a) @ np.float32(b))


def test_the_roles_get_the_registers_that_are_asked_for():
    compiled = {name: pytile.compile(product(hint, threads=256), arch="sm_90a") for name, hint in HINTS.items()}
    assert requests(compiled["registers"]) == {"dec": 40, "inc": 232}
    assert not requests(compiled["no moves"])
    for name in ("too many registers", "too few registers"):
        assert not requests(compiled[name]) and remarks(compiled[name], "setmaxnreg-declined")
    assert blocks(compiled["too many blocks"]) <= 2 and "not 64" in remarks(
        compiled["too many blocks"], "occupancy-declined"
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_ptxas_plans_for_the_blocks_that_are_asked_for(arch):
    assert blocks(pytile.compile(product(lambda: T.annotate_min_blocks_per_sm(3), 64), arch=arch)) == 3


def test_a_tensor_may_do_without_restrict():
    @T.prim_func
    def main(x: T.Tensor((64,)), y: T.Tensor((64,)), z: T.Tensor((64,))):
        with T.Kernel(1):
            T.annotate_restrict_buffers(x)
            for i in T.Parallel(64):
                y[i] = x[i] + z[i]

    assert re.findall(r"__restrict__ (\w+)", pytile.compile(main).get_kernel_source()) == ["z"]


def test_ptxas_gets_the_register_usage_level():
    def compiled(level):
        return pytile.compile(product(tuple), arch="sm_80", pass_configs={"tl.ptxas_register_usage_level": level})

    assert compiled(0)._usual().binary().cubin != compiled(10)._usual().binary().cubin
    assert all(each.registers for each in compiled(10).resources().values())
    with pytest.raises(pytile.CompileError, match="from 0 to 10"):
        compiled(11)
