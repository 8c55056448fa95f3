"""Uniformity: which threads agree on a value."""

import pytest
from tracing import device, find

from pytile import ir
from pytile.irtools.dependence import Dependences, Level


def level_of_v(body, knows_n=True):
    function = device(f"v = T.alloc_var('int32', 0)\n{body}", threads=256)
    (kernel,) = find(function, ir.Kernel)
    given = [param for param in function.program.params if isinstance(param, ir.Var) and knows_n]
    levels = Dependences(kernel.body, kernel.thread_ids[:1], 256).levels([*given, *kernel.blocks])
    return levels[find(function, ir.Allocate)[0].buffer]


@pytest.mark.parametrize(
    ("body", "level"),
    [
        ("v = n * 2", Level.BLOCK),
        ("v = x[n]", Level.BLOCK),
        ("for i in range(n): v += i", Level.BLOCK),
        ("with T.ws(1): v = n", Level.ROLE),
        ("v = T.get_thread_binding() // 32", Level.WARP),
        ("if T.get_thread_binding() < 64: v = 1", Level.WARP),
        ("v = T.shfl_sync(x[t], 0)", Level.WARP),
        ("v = T.shfl_sync(x[t % 8], 0)", Level.BLOCK),  # every warp has the same lanes
        ("v = T.get_thread_binding() // 16", Level.THREAD),
        ("if T.get_thread_binding() < 65: v = 1", Level.THREAD),
        ("v = x[t % 8]", Level.THREAD),
        ("for i in range(t): v += 1", Level.THREAD),
        ("for i in range(n):\n  v += 1\n  if i == t: break", Level.THREAD),
        ("v = T.atomic_add(y[0], 1, return_prev=True)", Level.THREAD),
    ],
)
def test_levels(body, level):
    assert level_of_v(body) == level


def test_what_is_unknown_is_divergent():
    assert level_of_v("v = n * 2", knows_n=False) == Level.THREAD
