"""Scalar code outside T.Kernel means the same on the interpreter as in the generated launcher."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import call, ints, poison

import pytile
import pytile.language as T
from pytile import ir
from pytile.core import dtypes
from pytile.core.conversions import python_value, scalar
from pytile.core.operators import OPERATORS, PTX, evaluate
from pytile.irtools import visit
from pytile.runtime.hostcode import HostPrinter


def test_integers_wrap_and_divide_as_in_kernels(backend):
    @T.prim_func
    def main(a: T.int32, b: T.int32, y: T.Tensor((8,), "int64")):
        values = [a * b, a // b, a % b, -a, a << 3, a >> 2, T.max(a, b) ^ 5, T.cast(a, "int8")]
        named = [T.bind(value) for value in values]
        with T.Kernel(1, threads=1):
            for at, value in enumerate(named):
                y[at] = value

    kernel = pytile.compile(main, out_idx=2)
    for a, b in np.array([(7, -2), (-(2**31), -1), (2**31 - 1, 2**20), (300, 0)], np.int32):
        with np.errstate(all="ignore"):
            expected = [a * b, a // b, a % b, -a, a << np.int32(3), a >> 2, max(a, b) ^ 5, a.astype(np.int8)]
        assert_array_equal(kernel(a, b), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "uint64"])
@pytest.mark.parametrize("constant", [False, True])
def test_every_integer_operator_agrees_with_the_table(dtype, constant):
    dtype = dtypes.lookup(dtype)
    edges = sorted({dtype.wrap(value) for value in (0, 1, -1, 3, dtype.bits - 1, dtype.bits, dtype.min, dtype.max)})
    a, b = ir.Var("a", dtype), ir.Var("b", dtype)
    on_words = dtype is dtypes.uint32  # which alone hold the bits of floats, for the hardware's instructions
    rows = {name: op for name, op in OPERATORS.items() if op.accepts(dtype) and (on_words or PTX not in op.c_int)}
    for right in edges:
        operands = a, ir.const(right, dtype) if constant else b
        ops = [ir.op(name, *(*operands, a)[: op.arity]) for name, op in rows.items()]
        ops += [ir.cast(a, other) for other in dtypes.ALL if other is not dtype]
        ops += [ir.cast(ir.less(a, operands[1]), dtype)]
        printer = HostPrinter(ir.Program("f", (a, b), (), ()))
        printer.source.line(f"return {', '.join(printer.values(ops))}")
        host = printer.source.define("f", printer.name(a), printer.name(b))
        for left in edges:
            for op, got in zip(ops, host(left, right), strict=True):
                known = {a: ir.const(left, dtype), b: ir.const(right, dtype)}
                inputs = [scalar(visit.substitute(arg, known).value, arg.dtype) for arg in op.args]
                wanted = python_value(evaluate(op.name, inputs, op.dtype), op.dtype)
                assert repr(float(got) if op.dtype.is_float else got) == repr(wanted), (op.name, left, right)


def test_floats_round_after_every_operation(backend):
    @T.prim_func
    def main(x: T.float32, n: T.int32, y: T.Tensor((3,), "float64")):
        scale = x / T.sqrt(T.cast(n, "float32"))
        narrow = T.cast(scale, "float16")
        whole = T.cast(scale * 100, "int32") if scale > 0 else 0
        with T.Kernel(1, threads=1):
            y[0] = scale
            y[1] = narrow
            y[2] = whole

    scale = np.float32(0.1) / np.sqrt(np.float32(3))
    assert_array_equal(pytile.compile(main, out_idx=2)(0.1, 3), [float(scale), float(np.float16(scale)), 5])


def test_loops_jumps_and_mutable_scalars_around_launches(backend):
    @T.prim_func
    def main(n: T.int32, step: T.int32, y: T.Tensor((16,), "int32")):
        width = T.alloc_var("int32", init=1)
        for trip in T.serial(0, n, step):
            if trip == 1:
                continue
            if width > 8:
                break
            with T.Kernel(width, threads=1) as bx:
                y[bx] += 1
            width = width * 2

    kernel = pytile.compile(main)
    for n, step, widths in [(0, 1, []), (3, 1, [1, 2]), (50, 1, [1, 2, 4, 8]), (5, 0, []), (-3, -2, [1, 2])]:
        assert_array_equal(
            call(kernel, n, step, np.zeros(16, "int32")), [sum(i < w for w in widths) for i in range(16)]
        )


def test_a_grid_computed_by_a_loop(backend):
    @T.prim_func
    def main(n: T.int64, y: T.Tensor((16,), "int32")):
        blocks = T.alloc_var("int64", init=1)
        while blocks < n:
            blocks = blocks * 2
        with T.Kernel(blocks, threads=1) as bx:
            y[bx] = 1

    kernel = pytile.compile(main)
    for n, blocks in [(1, 1), (5, 8), (16, 16)]:
        assert_array_equal(call(kernel, n, np.zeros(16, "int32")), np.arange(16) < blocks)
    with pytest.raises(pytile.ArgumentError, match=f"{2**40} blocks"):
        call(kernel, 2**40 - 7, np.zeros(16, "int32"))


def test_a_negative_output_extent_is_refused(backend):
    @pytile.kernel
    def ones(n: T.int32):
        y = T.empty((n - 1,), "int32")
        with T.Kernel(n - 1, threads=1) as bx:
            y[bx] = 1
        return y

    assert ones(1).shape == (0,)
    with pytest.raises(pytile.ArgumentError, match=r"the shape \(-1,\)"):
        ones(0)


def test_a_grid_that_is_too_large_is_refused_before_the_first_launch(backend):
    @T.prim_func
    def main(blocks: T.int64, y: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=1):
            y[0] = 1
        with T.Kernel(blocks, threads=1):
            y[1] = 1

    kernel, y = pytile.compile(main), poison(2, dtype="int32")
    with pytest.raises(pytile.ArgumentError, match=r"(?s)2147483648 blocks.*T.Kernel\(blocks"):
        kernel(2**31, y)
    assert_array_equal(y, [77, 77])
    for blocks in (0, -5):
        assert_array_equal(call(kernel, blocks, y), [1, 77])


def test_sizes_whose_product_overflows_do_not_wrap_the_grid(backend):
    n = T.dynamic("n")

    @T.prim_func
    def main(x: T.Tensor((n,), "int8")):
        with T.Kernel(n * n, threads=1):
            x[0] = 1

    with pytest.raises(pytile.ArgumentError, match="4294967296 blocks"):
        pytile.compile(main)(ints(2**16, dtype="int8"))


def test_assert_and_print(backend, capfd):
    @T.prim_func
    def main(n: T.int32, x: T.float32, y: T.Tensor((1,), "int32")):
        T.print(x, msg="{n} %s ')")
        assert n > 0, "n is {n} ')"
        with T.Kernel(1, threads=1):
            y[0] = n

    kernel = pytile.compile(main, out_idx=2)
    assert kernel(3, 0.25) == [3]
    printed = capfd.readouterr().out
    assert "{n} %s ')" in printed and printed.endswith("0.25\n")
    with pytest.raises(pytile.KernelFault, match=r"(?s)n is \{n\} '\).*assert n > 0"):
        kernel(0, 0.25)
