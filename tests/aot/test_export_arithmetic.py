"""An export's C computes what the operator table says, and never finds a range narrower than lowering's."""

import ctypes
import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest
from c_side import LANGUAGES, WARNINGS, build

import pytile
import pytile.language as T
from pytile import ir
from pytile.aot import c_call, c_host, c_source, intervals
from pytile.aot.c_text import CSource
from pytile.aot.intervals import Step
from pytile.core import dtypes
from pytile.core.conversions import python_value, scalar
from pytile.core.operators import OPERATORS, PTX, evaluate
from pytile.lower.widening import ranges
from pytile.runtime import hostcode

FLOATS = [0.0, -0.0, 1.0, -2.5, 3.0, 0.3, 7e-6, 1e-40, 460.0, 65519.0, 65520.0, -3e9, 1e19, 3e38, math.inf, math.nan]
EXACT = "add sub mul div sqrt neg abs floor ceil trunc rint fmod mod floordiv copysign fma cast reinterpret".split()


def library(folder, *functions):
    helpers = [c_source._helper(name) for name in ("interface.h", "prelude.c", "integers.c", "floats.c", "ranges.c")]
    (source := folder / "test.c").write_text("\n".join(["#include <cuda.h>", *helpers, *functions]))
    build(*WARNINGS, *LANGUAGES["c"], "-shared", "-fPIC", source, "-o", folder / "test.so", "-lm")
    return ctypes.CDLL(str(folder / "test.so"))


def operations(dtype):
    a, b = ir.Var("a", dtype), ir.Var("b", dtype)
    table = c_host._ON_FLOATS.keys() | {"fma"} if dtype.is_float else OPERATORS
    names = [name for name in sorted(table) if OPERATORS[name].accepts(dtype) and PTX not in OPERATORS[name].c_int]
    names = [name for name in names if "nibble" not in name or dtype is dtypes.uint8]
    ops = [ir.op(name, *(a, b, a, b)[: OPERATORS[name].arity]) for name in names]
    others = [other for other in dtypes.ALL if other is not dtype]
    ops += [ir.cast(a, other) for other in others]
    is_like = [other for other in others if other.bits == dtype.bits and dtypes.bool_ not in (dtype, other)]
    return a, b, ops + [ir.op("reinterpret", a, dtype=other) for other in is_like]


def function_for(dtype, a, b, ops):
    """It gives each result, and whether the plan would take it for an overflow."""
    source = CSource()
    printer = c_host.CHostPrinter(source)
    printer.names |= {a: "a", b: "b"}
    printer._watches = True
    for at, op in enumerate(ops):
        value = printer._operation(op, [printer.names[arg] for arg in op.args])
        source.line(
            f"overflow = 0; {'floats' if op.dtype.is_float else 'integers'}[{at}] = {value}; flags[{at}] = overflow;"
        )
    kind = c_host.c_type(dtype)
    return source.text(
        f"void on_{dtype}({kind} a, {kind} b, int overflow, int64_t *integers, double *floats, int *flags)"
    )


def overflows(op, a, b):
    """As Python's plan sees it."""
    return hostcode.is_watched(op) and not op.dtype.min <= eval(hostcode._spelling(op).format("a", "b")) <= op.dtype.max


def test_every_operator_and_conversion(cxx, tmp_path):
    cases = {dtype: operations(dtype) for dtype in dtypes.ALL if dtype is not dtypes.tfloat32}
    compiled = library(tmp_path, *(function_for(dtype, *case) for dtype, case in cases.items()))
    for dtype, (a, b, ops) in cases.items():
        if dtype.is_float:
            edges = [scalar(value, dtype) for value in FLOATS]
        else:
            numbers = 0, 1, -1, 3, -7, dtype.bits - 1, dtype.bits, 2**31 + 5, 2**60 + 2**36 + 1, dtype.min, dtype.max
            edges = [scalar(each, dtype) for each in sorted({min(dtype.wrap(n), dtype.max) for n in numbers})]
        pairs = list(itertools.product(edges, repeat=2))
        columns = dict(zip((a, b), np.array(pairs, dtype.numpy).T.copy()))
        with np.errstate(all="ignore"):
            wanted = [evaluate(op.name, [columns[arg] for arg in op.args], op.dtype) for op in ops]
        results = [np.zeros((len(pairs), len(ops)), kind) for kind in ("int64", "float64", "int32")]
        values = [[python_value(each, dtype) for each in pair] for pair in pairs]
        for row, pair in enumerate(values):
            held = map(ctypes.c_double if dtype.is_float else ctypes.c_int64, pair)
            getattr(compiled, f"on_{dtype}")(*held, 0, *(ctypes.c_void_p(each[row].ctypes.data) for each in results))
        for at, (op, expected) in enumerate(zip(ops, wanted)):
            got, where = results[op.dtype.is_float][:, at], f"{op.name} of {dtype}, giving {op.dtype}"
            assert list(results[2][:, at]) == [overflows(op, *pair) for pair in values], where
            if op.name == "reinterpret" and dtype.is_float:  # a NaN keeps only its sign
                got, expected = (each[~np.isnan(columns[a].astype(float))] for each in (got, expected))
            if not op.dtype.is_float:
                np.testing.assert_array_equal(got, expected.astype("int64"), where)
                continue
            is_exact = op.name.removesuffix("_rn") in EXACT
            tolerance = 0 if is_exact else 4 * float(ml_dtypes.finfo(op.dtype.numpy).eps)
            np.testing.assert_allclose(got, expected.astype(float), tolerance, 0 if is_exact else 1e-44, err_msg=where)
            zeros = (got == 0) & is_exact
            np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected.astype(float)[zeros]), where)


def test_the_ranges_are_lowerings_or_wider(cxx, tmp_path):
    steps = [Step("range", (), (0, 0))] * 3 + [Step("hull", (0, 1), ()), Step("counted", (0, 1, 2), ())]
    steps += [Step("compared", (0, 1), (name,)) for name in ("lt", "le", "eq", "ne")]
    for name, (dtype, is_exact) in itertools.product(
        ranges.OPERATIONS, [("int32", True), ("int32", False), ("int64", False)]
    ):
        steps.append(
            Step("operated", (0, 0 if name in ("neg", "abs", "invert") else 1), (name, dtype, is_exact, False))
        )
    compiled = library(
        tmp_path,
        "void find(pt_range *found) {",
        f"pt_step steps[] = {{{', '.join(map(c_call.step_row, steps))}}};",
        "for (int at = 0; at < 3; at++) steps[at].constant = found[at];",
        f"pt_find_ranges(steps, {len(steps)}, NULL, found); }}",
    )
    choices, found = random.Random(0), np.zeros((len(steps), 3), "int64")
    for _ in range(400):
        bits = choices.choice([3, 6, 31, 40, 63, 66])
        operands = [
            tuple(
                sorted(
                    choices.randint(-(2**bits) * choices.randint(0, 1), 2**bits) >> choices.choice([0, 0, bits - 3])
                    for _ in "lh"
                )
            )
            for _ in "abc"
        ]
        are_held = [ranges.fits(each, dtypes.int64) for each in operands]
        found[:3] = [(*each, 0) if is_held else (-(2**63), 2**63 - 1, 1) for each, is_held in zip(operands, are_held)]
        compiled.find(ctypes.c_void_p(found.ctypes.data))
        for step, (low, high, is_vast) in zip(steps[3:], found[3:].tolist()):
            wanted = intervals.RULES[step.rule](*(operands[at] for at in step.operands), *step.constants)
            assert is_vast & 1 or ranges.within(wanted, (low, high)), (step, operands)
            if all(are_held) and ranges.fits(wanted, dtypes.int64):
                assert (low, high, is_vast & 1) == (*wanted, 0), (step, operands)


def test_what_c_cannot_compute_is_refused_at_its_line(tmp_path):
    @T.prim_func
    def main(x: T.float32, y: T.Tensor((1,), "float32")):
        scale = T.bind(T.cast(x, "float8_e8m0fnu"))
        with T.Kernel(1, threads=1):
            y[0] = scale

    with pytest.raises(pytile.CompileError, match="(?s)host code has no float8_e8m0fnu.*scale = T.bind"):
        pytile.export(pytile.compile(main), tmp_path / "export", variants=[])
    assert not list(tmp_path.iterdir())
