"""The dataflow driver, through two textbook analyses of which constants are stored: reaching and upcoming stores."""

import pytest
from tracing import device, find

from pytile import ir
from pytile.irtools.dataflow import Flow


class NearestStores(Flow):
    """The constants that the nearest store to `y` may hold, as seen from the store to `x`."""

    seen = frozenset()

    def transfer(self, stmt, state):
        if isinstance(stmt, ir.Store) and stmt.buffer.name == "y":
            return frozenset([stmt.value.value])
        if isinstance(stmt, ir.Store):
            self.seen |= state
        return state


def nearest(direction, body, threads=8):
    (kernel,), flow = find(device(body, threads), ir.Kernel), NearestStores()
    getattr(flow, direction)(kernel.body, frozenset([0]))
    return flow.seen


@pytest.mark.parametrize(
    ("body", "before", "after"),
    [
        ("y[t] = 1; y[t] = 2; x[t] = 0; y[t] = 3; y[t] = 4", {2}, {3}),
        ("if n > 0: y[t] = 1\nx[t] = 0\nif n > 1: y[t] = 2\nelse: y[t] = 3", {0, 1}, {2, 3}),
        ("for i in range(n):\n  x[t] = 0\n  y[t] = 1", {0, 1}, {1}),
        ("for i in range(n):\n  y[t] = 1\n  x[t] = 0", {1}, {0, 1}),
        ("for i in range(n):\n  y[t] = 1\n  if n > i + 2: break\n  y[t] = 2\nx[t] = 0", {0, 1, 2}, {0}),
        ("for i in range(n):\n  y[t] = 1\n  x[t] = 0\n  if n > i + 2: break\n  y[t] = 2\ny[t] = 3", {1}, {2, 3}),
        ("for i in range(n):\n  x[t] = 0\n  y[t] = 1\n  if n > i + 2: continue\n  y[t] = 2", {0, 1, 2}, {1}),
        ("for i in range(n):\n  y[t] = 1\n  x[t] = 0\n  if n > i + 2: continue\n  y[t] = 2", {1}, {0, 1, 2}),
        ("for i in range(n):\n  for j in range(n):\n    x[t] = 0\n  y[t] = 1", {0, 1}, {1}),
    ],
)
def test_every_path_is_followed(body, before, after):
    assert nearest("forward", body) == before
    assert nearest("backward", body) == after


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_warp_roles_run_side_by_side(direction):
    roles = "with T.ws(0): y[0] = 1\nwith T.ws(1): x[0] = 0\nwith T.ws(2): y[1] = 2"
    assert nearest(direction, roles, threads=384) == {0}
    assert nearest("forward", "with T.ws(0): y[0] = 1\nwith T.ws(1): y[1] = 2\nx[0] = 0", threads=256) == {1, 2}
