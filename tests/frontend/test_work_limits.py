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


def test_a_long_unrolled_loop_is_refused_early():
    traced = []
    body = "for k in tuple(range(30000)):\n    traced.append(k)\n    T.sync_threads()"
    assert_refused(lambda body: device(body, traced=traced), body, "limit of 20000")
    assert len(traced) == 2000
    assert len(find(device("for k in tuple(range(30000)):\n    if k < 2500:\n        y[0] = k"), ir.Store)) == 2500
