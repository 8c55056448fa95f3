"""Python's own loops in a kernel are under limits too."""

import itertools

import pytest
from tracing import assert_refused, device, find

from pytile import ir


def looping(x):
    total = 0
    for i in range(10**12):
        total = total + x[i % 8]


@pytest.mark.parametrize(
    "work, words",
    [
        ("sum(x[i % 8] for i in range(10**12))", "operations"),
        ("[t + i for i in range(10**12)][0]", "operations"),
        ("any(x[i % 8] for i in range(10**12))", "operations"),
        ("max(map(lambda i: t + i, range(10**12)))", "operations"),
        ("looping(x)", "operations"),
        ("sum(i for i in range(10**12))", "items"),
        ("len({i for i in range(10**4) for j in range(10**4)})", "items"),
        ("sum(range(10**12))", "items"),
        ("len(tuple(range(10**12)))", "items"),
        ("max(itertools.count())", "items"),
    ],
)
def test_endless_work_is_refused(work, words):
    assert_refused(lambda body: device(body, looping=looping, itertools=itertools), f"y[0] = {work}", words)


def test_only_what_is_taken_counts():
    (store,) = find(device("y[0] = next(i for i in range(10**12) if i > 6) + len(range(10**12)) // 10**12"), ir.Store)
    assert store.value == ir.const(8)


@pytest.mark.parametrize(
    "head",
    [
        "k in list(range(30000))",
        "k, _ in enumerate(range(30000))",
        "k, _ in zip(range(10**9), reversed([0] * 30000))",
    ],
)
def test_a_loop_that_cannot_fit_is_refused_before_it_is_traced(head):
    body = f"for {head}:  #!\n    y[t] += 1 // k\n    if k % 3:\n        y[0] = k"
    assert_refused(device, body, "limit of 20000")


@pytest.mark.parametrize(
    "body",
    [
        "if k < 2500:\n        y[0] = k",
        "for _ in [0] * (k < 2500):\n        y[0] = k",
        "T.fill(y, k) if k < 2500 else None",
        "y[0] = k\n    if k == 2499:\n        break",
        "y[0] = k\n    k == 2499 and items.clear()",
        "y[0] = k\n    if k == 2499:\n        items[:] = []",
        "target = y if k < 2500 else [0]\n    target[0] = k",
    ],
)
def test_a_long_loop_that_fits_is_not_refused(body):
    program = device(f"items = list(range(21000))\nfor k in items:\n    {body}")
    assert len(find(program, (ir.Store, ir.Fill))) == 2500
