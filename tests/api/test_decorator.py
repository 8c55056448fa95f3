"""pytile.kernel: when it compiles, when it reuses, and its two styles."""

import dataclasses
import inspect
import pydoc
from concurrent.futures import ThreadPoolExecutor

import kernels
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import ints

import pytile
import pytile.language as T
from pytile.api.dependencies import MANY_COMPILATIONS

pytestmark = pytest.mark.usefixtures("interpret")


@pytest.fixture
def traces():
    return []


@pytest.fixture
def scale(traces):
    @pytile.kernel
    def scale(x, factor=2, *, tag=None):
        """Multiply by a constant."""
        traces.append(tag)
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(x.shape[0]):
                y[i] = x[i] * factor
        return y

    return scale


def test_it_looks_like_the_function(scale):
    assert (scale.__name__, scale.__doc__) == ("scale", "Multiply by a constant.")
    assert str(inspect.signature(scale)) == "(x, factor=2, *, tag=None)"
    assert "Multiply by a constant." in pydoc.render_doc(scale)
    with pytest.raises(TypeError, match=r"scale\(\) missing 1 required positional argument: 'x'"):
        scale()


def test_one_compilation_for_each_shape_dtype_stride_and_static_value(scale, traces):
    calls = [
        (ints(8), 2),
        (ints(9), 2),
        (ints(8, dtype="int32"), 2),
        (ints(16)[::2], 2),
        (ints(8)[::-1], 2),
        (ints(8), 3),
    ]
    for x, factor in calls * 2:
        assert_array_equal(scale(x, factor), x * factor)
        assert_array_equal(scale(factor=factor, x=x), x * factor)
    assert len(traces) == len(calls) + 1  # one more finds what it does with the extent that has varied


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


def test_static_values_that_are_equal_but_not_the_same(scale, traces):
    def tags():
        plain = [1, 1.0, True, np.int32(1), np.float32(1), 0.0, -0.0, float("nan"), "1", None, 10**30]
        return plain + [form(value) for value in plain for form in (lambda v: [v], lambda v: {"k": (v,)}, Config)]

    x = ints(4)
    for tag in tags() + tags():
        scale(x, tag=tag)
    assert list(map(repr, traces)) == list(map(repr, tags()))


def test_a_list_that_has_changed_is_another_argument():
    @pytile.jit
    def factory(sizes):
        n = sizes[0]

        @T.prim_func
        def main(y: T.Tensor((n,), "int32")):
            with T.Kernel(1, threads=32):
                T.clear(y)

        return main

    sizes = [4]
    first = factory(sizes)
    sizes[0] = 5
    assert factory(sizes) is not first
    assert factory([4]) is first


@pytest.mark.parametrize("tag, message", [(bytearray(), "hashable"), ([np.zeros(1)], "cannot hold an array")])
def test_what_cannot_be_static(scale, tag, message):
    with pytest.raises(pytile.ArgumentError, match=f"`tag`.*{message}"):
        scale(ints(4), tag=tag)


def test_dynamic_sizes_and_typed_scalars_compile_once(traces):
    @pytile.kernel
    def shift(x, amount: T.float32):
        n = T.dynamic("n")
        x: T.Tensor((n,), "float32")
        traces.append(n)
        y = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, 32), threads=32) as bx:
            for i in T.Parallel(32):
                y[bx * 32 + i] = x[bx * 32 + i] + amount
        return y

    for n in (5, 100, 0, 1):
        x = ints(n)
        assert_array_equal(shift(x, n / 2), x + n / 2)
    with pytest.raises(pytile.ArgumentError, match="`amount`"):
        shift(ints(6), "one")
    assert len(traces) == 1
    with pytest.raises(pytile.ArgumentError, match=r"\bx\b"):
        shift(ints(5, dtype="int32"), 1.0)


def test_compile_without_tensors_serves_later_calls(traces):
    @pytile.kernel
    def negate(x, block=32):
        n = T.const("n")
        x: T.Tensor((n,), "float32")
        traces.append(block)
        y = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, block), threads=32) as bx:
            for i in T.Parallel(block):
                y[bx * block + i] = -x[bx * block + i]
        return y

    kernel, x = negate.compile(n=50, block=16), ints(50)
    assert isinstance(kernel, pytile.JITKernel)
    assert negate.compile(n=50, block=16) is negate.compile(x, 16) is kernel
    assert_array_equal(kernel(x), -x)
    assert_array_equal(negate(x, block=16), -x)
    assert traces == [16]
    assert negate.compile(n=51, block=16) is not kernel


def test_none_and_an_array_are_different_programs():
    @pytile.kernel
    def biased(x, bias=None):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(x.shape[0]):
                y[i] = x[i] if bias is None else x[i] + bias[i]
        return y

    x = ints(8)
    for _ in range(2):
        assert_array_equal(biased(x), x)
        assert_array_equal(biased(x, x), x * 2)


def test_results_keep_the_form_of_the_return():
    @pytile.kernel
    def both(x):
        y = T.empty(x.shape, x.dtype)
        with T.Kernel(1, threads=32):
            T.copy(x, y)
        return y, x

    x = ints(8)
    result = both(x)
    assert type(result) is tuple and result[1] is x
    assert_array_equal(result[0], x)


def test_a_factory_returns_its_cached_kernel():
    @pytile.jit(out_idx=[-1], pass_configs={"tl.enable_fast_math": True})
    def factory(n, *rest, dtype="float32", **more):
        @T.prim_func
        def main(y: T.Tensor((n,), dtype)):
            with T.Kernel(1, threads=32):
                T.fill(y, sum(rest) + sum(more.values()))

        return main

    assert factory(4) is factory(n=4, dtype="float32") is factory.compile(4) is not factory(5)
    assert_array_equal(factory(2, 1, 2, extra=4)(), [7, 7])
    assert_array_equal(factory(2, 1, 2, extra=5)(), [8, 8])


def test_a_factory_takes_a_dynamic_size():
    @pytile.jit(out_idx=1)
    def factory(n):
        @T.prim_func
        def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
            with T.Kernel(n, threads=1) as bx:
                y[bx] = x[bx]

        return main

    n, x = T.dynamic("n"), ints(5)
    assert factory(n) is factory(n) is not factory(5)
    assert_array_equal(factory(n)(x), x)
    assert_array_equal(factory(T.dynamic("m"))(x), x)


def test_over_a_prim_func_it_compiles():
    x = ints(8)
    assert_array_equal(pytile.jit(out_idx=2)(kernels.add(8))(x, x), x * 2)


def test_misuse_of_the_decorator(scale):
    with pytest.raises(pytile.CompileError, match="by keyword"):
        pytile.jit([-1])
    with pytest.raises(pytile.CompileError, match="T.empty"):
        pytile.jit(out_idx=0)(scale.__wrapped__)
    with pytest.raises(pytile.ArgumentError, match="missing `x`"):
        scale.compile(factor=3)


def test_it_warns_once_of_many_compilations(scale):
    with pytest.warns(RuntimeWarning, match="scale has been compiled 64 times") as caught:
        for n in range(MANY_COMPILATIONS + 2):
            scale(ints(n + 1))
    assert [warning.filename for warning in caught] == [__file__]


def test_threads_compile_each_kernel_once(scale, traces):
    x = ints(8)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: scale(x, n % 4), range(64)))
    assert_array_equal(results, [x * (n % 4) for n in range(64)])
    assert len(traces) == 4
