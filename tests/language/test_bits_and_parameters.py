"""Bitwise reductions, `any_of` and `all_of`; sizes that are solved from an extent; parameters by reference."""

import numpy as np
import pytest
from support import call, ints, poison

import pytile
import pytile.language as T


@pytest.mark.parametrize("op", ["and", "or", "xor"])
def test_bitwise_reductions(backend, op):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(1, threads=70):
            tile, out = T.alloc_fragment(x.shape, x.dtype), T.alloc_fragment(5, x.dtype)
            T.copy(x, tile)
            getattr(T, f"reduce_bit{op}")(tile, out)
            T.copy(out, y)

    bits = 1 << ints(5, 37, dtype="int32", low=0, high=31)
    x = ~bits if op == "and" else bits
    np.testing.assert_array_equal(call(kernel, x, poison(5, dtype="int32")), getattr(np, f"bitwise_{op}").reduce(x, 1))
    with pytest.raises(pytile.CompileError, match="cannot combine float32"):
        kernel(ints(5, 37), poison(5))


def test_any_of_on_one_side_of_a_condition(backend):
    @pytile.kernel
    def kernel(x, rows, y):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            y[0, t] = t > 0 and T.any_of(x[t, :])
            y[1, t] = T.all_of(x[rows[t], :]) if t < 3 else True

    x = np.int32([[1, 1], [0, 0], [0, 5], [2, 3]])
    assert call(kernel, x, np.int32([3, 2, 0, 1]), poison(2, 4)).tolist() == [[0, 0, 1, 1], [1, 0, 1, 1]]


@pytest.mark.parametrize(("width", "scope"), [(3, "shared"), (40, "shared"), (3, "local"), (40, "fragment")])
def test_any_of_and_all_of(backend, width, scope):
    @pytile.kernel
    def kernel(x, y):
        with T.Kernel(3, threads=33) as row:
            tile = T.alloc_shared(width, x.dtype, scope=scope)
            T.copy(x[row, :], tile)
            some = T.any_of(tile)
            T.clear(tile)
            if T.all_of(x[row, :]):
                T.fill(y[row, :], 2)
            else:
                y[row, 0] = some

    x = np.zeros((3, width), "float32")
    x[1, -1], x[2] = 0.5, -1
    np.testing.assert_array_equal(call(kernel, x, poison(3, 2)), [[0, 77], [1, 77], [2, 2]])


def test_a_dynamic_size_is_solved_from_an_extent(backend):
    n = T.dynamic("n")

    @pytile.kernel
    def kernel(x: T.Tensor(3 * n + 1, "float32")):
        y = T.empty((n,), x.dtype)
        with T.Kernel(n, threads=1) as i:
            y[i] = x[3 * i + 1]
        return y

    for x in (ints(1), ints(13)):
        np.testing.assert_array_equal(kernel(x), x[1::3])
    with pytest.raises(pytile.ArgumentError, match=r"`x` must have shape \(13,\) \(with n = 4"):
        kernel(ints(14))


def test_a_reference_parameter_is_the_callers_own(backend):
    @T.macro
    def bump(place: T.Ref, copy):
        for _ in range(2):
            place += 1
        copy += 100

    @pytile.kernel
    def kernel(y, constant: bool):
        with T.Kernel(1, threads=1):
            at = T.alloc_var("int32")
            bump(0 if constant else at, at)
            bump(y[at], y[0])
            bump(y[-1], y[0])

    np.testing.assert_array_equal(call(kernel, poison(4), False), [77, 77, 79, 79])
    with pytest.raises(pytile.CompileError, match="`place` is a T.Ref"):
        kernel(poison(4), True)


def test_other_spellings_of_a_reference(interpret):
    from pytile.language import Ref

    @T.macro
    def mark(bare: Ref, quoted: "T.Ref"):
        bare, quoted = 1, 2  # noqa: F841

    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=1):
            mark(y[0], y[1])

    assert call(kernel, poison(2)).tolist() == [1, 2]


def test_an_atomic_or(backend):
    @pytile.kernel
    def kernel(y):
        with T.Kernel(2, threads=20) as block:
            T.atomic_or(y[0], T.int64(1) << (block * 30 + T.get_thread_binding()))

    assert call(kernel, np.ones(1, "int64")).item() == (2**20 - 1) * (2**30 + 1)
    with pytest.raises(pytile.CompileError, match="T.atomic_or needs integers"):
        kernel(poison(1))


def test_compile_makes_a_const_size_dynamic(backend):
    @pytile.kernel
    def kernel(x):
        n = T.const("n")
        x: T.Tensor(n, "float32")
        with T.Kernel(T.ceildiv(n, 8), threads=8) as block:
            x[block * 8 + T.get_thread_binding()] += 1

    compiled = kernel.compile(n=T.dynamic("m"))
    assert compiled is kernel.compile(n=T.dynamic("m")) and compiled is not kernel.compile(n=3)
    for x in (ints(3), ints(19)):
        np.testing.assert_array_equal(call(compiled, x), x + 1)
