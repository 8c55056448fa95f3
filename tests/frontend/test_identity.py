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


def test_a_plain_helper_cannot_ask_whether_a_run_time_value_is_true():
    cell = run_cell("sign = lambda v: 1 if (v > 0) is True else 0\npick = lambda v, flag: v if flag is True else 0")
    for call in ("sign(x[t])", "pick(1, t > 0)"):
        assert_refused(lambda body: device(body, **cell), f"y[t] = {call}", "@T.macro")
    (store,) = find(device("y[t] = pick(5, True) + sign(3) + (sign is sign)", **cell), ir.Store)
    assert store.value == ir.const(7)


SIZED = """
table, look_up = {{8: 1}}, lambda key: table.get(key, 0)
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
