"""Python state that changes in a run-time loop or branch is refused, unless the change is like filling a cache."""

import numpy as np
import pytest
from tracing import assert_refused, device, find, run_cell

import pytile
from pytile import ir

HEADER = "import array, collections, dataclasses, functools, itertools, logging, random, types\n"
CONTROLS = [
    "for i in range(n):\n    y[i] = {}",
    "if t:\n    y[t] = {}",
    "for i in T.Parallel(8):\n    y[i] = {}",
    "y[t] = {} if t else 0",
    "while y[t]:\n    y[t] = {}",
]
# Each defines `f`, whose calls change something.
EFFECTS = {
    "a list": "log = []\nf = lambda: log.append(1) or len(log)",
    "a global": "k = 0\ndef f():\n  global k\n  k += 1\n  return k",
    "a nonlocal": "def make(k=0):\n  def f():\n    nonlocal k\n    k += 1\n    return k\n  return f\nf = make()",
    "a default": "def f(log=[]):\n  log.append(1)\n  return len(log)",
    "a slot": "class C:\n  __slots__ = ['k']\n  def f(s):\n    s.k = getattr(s, 'k', 0) + 1\n    return s.k\nf = C().f",
    "a class": "class f(int):\n  k = 0\n  def __init__(self): type(self).k += 1",
    "a function's attribute": "def f():\n  f.k += 1\n  return f.k\nf.k = 0",
    "a module": "m = types.ModuleType('m')\nm.k = 0\ndef f():\n  m.k += 1\n  return m.k",
    "a nested object": "c = types.SimpleNamespace(d={'k': ([],)})\nf = lambda: c.d['k'][0].append(1) or 1",
    "a set": "s = set()\nf = lambda: s.add(len(s)) or 1",
    "a deque": "d = collections.deque([1, 2, 3])\nf = lambda: d.rotate() or d[0]",
    "a Counter": "c = collections.Counter()\nf = lambda: c.update('a') or c['a']",
    "an array": "a = np.zeros(9999, int)\nf = lambda: int(a.__iadd__(1)[0])",
    "an array.array": "a = array.array('i')\nf = lambda: a.append(1) or 1",
    "an iterator": "f = functools.partial(next, iter([1, 2, 3, 4, 5]))",
    "a wrapped iterator": "i = map(abs, iter(range(9)))\nf = lambda: next(i)",
    "a generator": "def g():\n  yield 1\n  yield 2\nf = g().__next__",
    "a generator's loop": "i = (1 for _ in range(9))\nf = lambda: next(i)",
    "count": "i = itertools.count()\nf = lambda: next(i)",
    "cycle": "i = itertools.cycle([1, 2])\nnext(i), next(i), next(i)\nf = lambda: next(i)",
    "random": "f = lambda: random.randrange(9)",
    "a closure's random": "f = (lambda module: lambda: module.randrange(9))(random)",
    "NumPy's random": "r = np.random.default_rng(0)\nf = lambda: int(r.integers(9))",
    "NumPy's global random": "f = lambda: np.random.randint(9)",
    "a cache's result": "log = functools.cache(list)\nf = lambda: log().append(1) or 1",
}
CACHES = {
    "functools.cache": "f = functools.cache(lambda: 7)",
    "a cached list": "g = functools.lru_cache(lambda: [7])\nf = lambda: g()[0]",
    "a dict": "memo = {}\ndef f():\n  if 'k' not in memo:\n    memo['k'] = 7\n  return memo['k']",
    "a defaultdict": "d = collections.defaultdict(lambda: 7)\nf = lambda: d['k']",
    "a lazy global": "k = None\ndef f():\n  global k\n  k = k or 7\n  return k",
    "a cached_property": "class C:\n  k = functools.cached_property(lambda self: 7)\nc = C()\nf = lambda: c.k",
    "a logger": "log = logging.getLogger('kernels')\nf = lambda: log.warning('tracing') or 7",
    "objects of its own": "def f():\n  log = []\n  log.append(next(iter([7])))\n  return log[0]",
}


@pytest.mark.parametrize("effect", EFFECTS)
def test_a_helpers_side_effect_is_refused(effect):
    for control in CONTROLS:
        f = run_cell(HEADER + EFFECTS[effect], __name__="cells")["f"]
        for _ in range(1 + (effect != "a generator")):
            assert_refused(lambda body, f=f: device(body, f=f), control.format("f()"), "T.alloc_var")


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_may_be_filled(cache):
    for control in CONTROLS:
        f = run_cell(HEADER + CACHES[cache], __name__="cells")["f"]
        (store,) = find(device(control.format("f()"), f=f), ir.Store)
        assert store.value == ir.const(7) or store.value.args[1] == ir.const(7)


def test_a_change_that_shows_afterwards_is_no_cache():
    cell = run_cell("seen = {}\nmark = lambda: seen.update(k=1)")
    for _ in range(2):
        assert_refused(lambda body: device(body, **cell), "if t:\n    mark() #!\ny[t] = len(seen)", "a Python dict")
    assert not cell["seen"]


def test_a_mistake_beside_a_cache_is_reported_as_itself():
    f = run_cell(CACHES["a dict"])["f"]
    assert_refused(lambda body: device(body, f=f), "if t:\n    y[t] = f()\ny[0] = missing", "NameError")


def test_what_follows_an_early_return_is_conditional():
    body = "log = []\ndef note():\n    if t:\n        return\n    log.append(1) #!\nnote()\ny[t] = len(log)"
    assert_refused(device, body, "a Python list")


def test_a_modules_generator_cannot_be_drawn_from_in_a_loop():
    assert_refused(device, "for i in range(n):\n    y[i] = np.random.randint(9)", "T.alloc_var")


def test_torchs_generator_cannot_be_drawn_from_in_a_loop():
    torch = pytest.importorskip("torch")
    assert_refused(lambda body: device(body, torch=torch), "if t:\n    y[t] = torch.rand(1).item()", "random generator")


def test_objects_made_in_the_body_may_change(interpret):
    cell = run_cell("class Stack:\n  def __init__(s): s.items = []\n  def push(s, v): s.items.append(v)")
    body = """
        def grow(items):
            items.append(1)
            return len(items)
        for i in range(n):
            stack, numbers = Stack(), iter((1, 2))
            stack.push(next(numbers))
            stack.items.append(next(numbers))
            y[t] += sum(stack.items) + grow([])
    """
    y = np.zeros(8, "int32")
    pytile.compile(device(body, **cell))(y.copy(), np.zeros((4, 8), "float32"), y, 3)
    assert (y == 12).all()
