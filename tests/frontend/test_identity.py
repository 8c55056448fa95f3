"""`is`, and look-ups by a run-time value, answer for the number or are refused."""

import functools

import numpy as np
import pytest
from tracing import assert_refused, device, find, run_cell

import pytile
import pytile.language as T
from pytile import ir

X = np.array([3, 0, -2, 1, 0, 5, -1, 1], "int32")
TESTS = [
    "(v > 0) is True",
    "(v > 0) is not False",
    "False is (v > 0)",
    "(v > 0) is (v < 2)",
    "(v > 0) is (v < 2) is True",
    "v is True",
    "v is not None",
    "v is v",
    "{8: 1, 0: 0}.get(eight, 0)",
]


@pytest.mark.parametrize("test", TESTS)
def test_is_means_what_it_does_in_python(backend, test):
    y = np.full(8, 7, "int32")
    main = device(f"v, eight = x[t], T.int32(8)\ny[t] = 1 if {test} else 0")
    pytile.compile(main)(X, np.zeros((4, 8), "float32"), y, 0)
    assert y.tolist() == [int(eval(test, {"v": v, "eight": 8})) for v in X.tolist()]


def test_the_identity_of_numbers_is_refused():
    assert_refused(device, "y[t] = x[t] is n", "use ==")


HELPERS = """
import functools
positive, negative = (lambda v: (v > 0) is True), (lambda v: (v < 0) is True)
def through_another(v):
    return positive(v)
def is_set(flag):
    return flag is not False
def same_sign(a, b):
    return (a > 0) is (b > 0)
class Rule:
    def __init__(self, flag=None):
        self.flag = flag
    def method(self, v):
        return True is (v > 0)
    @property
    def holds(self):
        return self.flag is True
def choose(v):
    return 1 if (v > 0) is True else 0
def matches(v):
    match v > 0:
        case True:
            return 1
    return 0
def with_a_macro(v, flag):
    @T.macro
    def inner(w):
        return 1 if w > 0 else 0
    return inner(v) if flag is True else 0
rule, table = Rule(), {"test": functools.partial(negative)}
"""


@pytest.mark.parametrize(
    "call",
    [
        "through_another(v)",
        "is_set(v > 0)",
        "same_sign(v, v - 1)",
        "rule.method(v)",
        "Rule(v > 0).holds",
        "table['test'](v)",
        "next(map(positive, [v]))",
        "with_a_macro(v, True)",
        "choose(3) + matches(3) + is_set(False) + is_set(v)",
    ],
)
def test_is_means_the_same_in_a_plain_helper(call):
    cell, y = run_cell(HELPERS), np.full(8, 7, "int32")
    code = cell["positive"].__code__
    pytile.compile(device(f"v = x[t]\ny[t] = {call}", **cell))(X, np.zeros((4, 8), "float32"), y, 0)
    expected = X > 0 if "macro" in call else [eval(call, {**cell, "v": v}) for v in X.tolist()]
    assert y.tolist() == list(map(int, expected))
    assert cell["positive"].__code__ is code


@pytest.mark.parametrize("helper", ["choose", "matches"])
def test_a_plain_helper_cannot_branch_on_it(helper):
    assert_refused(lambda body: device(body, **run_cell(HELPERS)), f"y[t] = {helper}(x[t])", "@T.macro")


@pytest.mark.parametrize(
    "size", ["4 * (v.dtype is np.int32)", "{np.int32: 4}.get(v.dtype, 0)", "0 if v.dtype not in {np.int32} else 4"]
)
def test_a_helper_may_compare_a_dtype_with_a_librarys(size):
    cell = run_cell(f"def size(v):\n  return {size}")
    (store,) = find(device("y[t] = size(x[t])", **cell), ir.Store)
    assert store.value == ir.const(4)


def test_a_helper_without_source_cannot_ask():
    with pytest.raises(pytile.CompileError, match="needs its source"):
        device("y[t] = positive(x[t])", positive=eval("lambda v: (v > 0) is True"))


SIZED = """
table, look_up = {{8: 1}}, lambda key: table.get(key, 0)
holds = lambda key: key in table
@T.prim_func
def main(y: T.Tensor((T.dynamic("n"),), "int32")):
    n = T.dynamic("n")
    with T.Kernel(1, threads=1):
        y[0] = {}
"""


@pytest.mark.parametrize(
    "use",
    [
        "table.get(n, 0)",
        "look_up(n + 0)",
        "holds(n)",
        "8 in {n}",
        "y.shape in {(8,)}",
        "[8].index(n)",
        "[8].count(n)",
        "y.shape == (8,)",
    ],
)
def test_a_dynamic_size_is_not_looked_up_as_a_symbol(use):
    with pytest.raises(pytile.CompileError, match="known only at run time"):
        run_cell(SIZED.format(use))


def test_a_factory_cannot_look_a_size_up():
    with pytest.raises(pytile.CompileError, match="a key of a dict"):
        run_cell("def make(n):\n  block = {8: 1}.get(n, 0)\n  return T.prim_func\nmake(T.dynamic('n'))")


def test_a_dynamic_size_may_pick_from_a_cache():
    made = functools.cache(lambda n: object())
    assert made(T.dynamic("n")) is made(T.dynamic("n")) is not made(T.dynamic("m"))
    assert run_cell(SIZED.format("half(n)"), half=functools.cache(lambda n: n // 2))["main"].program.sizes
