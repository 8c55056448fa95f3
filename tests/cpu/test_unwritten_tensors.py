"""The CPU back ends let nothing pass for the contents of a T.empty or T.alloc_global tensor."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pytile
import pytile.language as T

X = np.arange(1, 9, dtype="int32")


@pytest.fixture(autouse=True)
def _on_the_cpu(backend):
    if backend == "cuda":
        pytest.skip("the GPU does not check")


@T.macro
def added_to(x, fresh, y):
    for i in T.Parallel(8):
        fresh[i] += x[i]


@T.macro
def raised_atomically(x, fresh, y):
    for i in T.Parallel(8):
        T.atomic_max(fresh[7], x[i])


@T.macro
def copied(x, fresh, y):
    T.copy(fresh, y)


@T.macro
def viewed(x, fresh, y):
    y[0] = T.view(fresh, (4,), "int64")[3]


@T.macro
def only_where_written(x, fresh, y):
    for i in T.Parallel(8):
        y[i] = fresh[i] if i < 7 else 0


def after_seven_of_eight(use):
    @pytile.kernel
    def main(x):
        fresh, y = T.alloc_global((8,), x.dtype), T.empty((8,), x.dtype)
        with T.Kernel(1):
            T.copy(x[0:7], fresh[0:7])
        with T.Kernel(1):
            use(x, fresh, y)
        return y

    return main


@pytest.mark.parametrize("use", [added_to, raised_atomically, copied, viewed])
def test_reading_an_unwritten_element_is_a_fault(use):
    with pytest.raises(pytile.KernelFault, match="uninitialised read.*'fresh'") as fault:
        after_seven_of_eight(use)(X)
    assert fault.value.loc.file == __file__


def test_the_written_elements_may_be_read():
    assert_array_equal(after_seven_of_eight(only_where_written)(X), X % 8)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_tile_may_hold_unwritten_elements_that_it_never_uses(backend, allocate):
    def using(count):
        @T.macro
        def staged(x, fresh, y):
            tile = allocate((10,), "int64")
            T.copy(fresh[0:10], tile)
            tile[9] += 1
            T.clear(y)
            for i in T.Parallel(count):
                y[i] = tile[i]

        return after_seven_of_eight(staged)

    with pytest.raises(pytile.KernelFault, match="uninitialised read"):
        using(8)(X)
    if backend == "interpret":  # the emulator blames the copy itself
        assert_array_equal(using(7)(X), X % 8)


def test_what_a_result_leaves_unwritten_is_plainly_wrong():
    @pytile.kernel
    def main(x):
        y, untouched = T.empty((8,), "float32"), T.empty((2,), "uint8")
        with T.Kernel(1):
            T.copy(x[0:7], y[0:7])
        return y, untouched

    y, untouched = main(X)
    assert_array_equal(y, [*X[:7], np.nan])
    assert_array_equal(untouched, 0xCD)
