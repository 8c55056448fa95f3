"""Whatever a trace read is followed: by a guard where one can vouch for it, and else by tracing again."""

import dataclasses
import os
import sys
import types

import numpy as np
import pytest
from tracing import run_cell

import pytile
import pytile.language as T

pytestmark = pytest.mark.usefixtures("interpret")
CELL = """
import array, collections, contextvars, dataclasses, enum, functools, operator, os, threading, types, weakref
{}
traces = []
@pytile.kernel
def kernel(y):
    traces.append(y.shape)
    with T.Kernel(1, threads=1):
        y[0] = {}
"""
CONFIG = "@dataclasses.dataclass\nclass C:\n  n: int = 1\n  def save(self): open('config', 'w')\nc = C()\n"
SPACE = "c = types.SimpleNamespace(n=1)\n"

# How it is set up, an expression that gives 1, and a statement after which that gives 2.
GUARDED = {
    "an absent attribute": (SPACE, "getattr(c, 'm', 1)", "c.m = 2"),
    "an absent class attribute": (CONFIG, "getattr(c, 'm', 1)", "C.m = 2"),
    "a deleted attribute": (SPACE, "1 if hasattr(c, 'n') else 2", "del c.n"),
    "a computed name": (CONFIG.replace("open", "print"), "getattr(c, 'N'.lower())", "c.n = 2"),
    "vars": (SPACE, "dict(**vars(c))['n']", "c.n = 2"),
    "asdict": (CONFIG, "dataclasses.asdict(c)['n']", "c.n = 2"),
    "a format": (CONFIG, "int(f'{c}'[-2])", "c.n = 2"),
    "an attrgetter": (SPACE + "f = operator.attrgetter('n')", "f(c)", "c.n = 2"),
    "an argument": (CONFIG + "f = lambda config: config.n", "f(c)", "c.n = 2"),
    "a part of an argument": ("d = {'n': 1, 'v': iter(())}\nf = lambda a, b: a * b['n']", "f(1, d)", "d['n'] = 2"),
    "a returned argument": (SPACE + "f = lambda a: a", "f(c).n", "c.n = 2"),
    "a chosen callee": (SPACE + "f, g, k = (lambda a: a.n), (lambda a: 0), 1", "(f if k else g)(c)", "c.n = 2"),
    "a long list's length": ("L = [0] * 10**5", "len(L) - 99999", "L.append(0)"),
    "a layer of a model": (
        "m = torch.nn.Sequential(*(torch.nn.LayerNorm(4, eps=1) for _ in range(400)))\nf = lambda model: model[0].eps",
        "f(m)",
        "m[0] = torch.nn.LayerNorm(4, eps=2)",
    ),
    "an alias": (SPACE + "def f():\n  a = c\n  b = a\n  return b.n", "f()", "c.n = 2"),
    "a swap": (SPACE + "def f(a=0):\n  a, b = a, c\n  a, b = b, a\n  return a.n", "f()", "c.n = 2"),
    "a choice": (SPACE + "d = 0", "(c if not d else d).n", "c.n = 2"),
    "a ChainMap": ("d = {'n': 1}\nm = collections.ChainMap({}, d)", "m['n']", "d['n'] = 2"),
    "a UserDict": ("m = collections.UserDict(n=1)", "m.get('n')", "m['n'] = 2"),
    "a proxy": ("d = {'n': 1}\nm = types.MappingProxyType(d)", "m['n']", "d['n'] = 2"),
    "a view": ("d = {'n': 1}\nm = d.values()", "sum(m)", "d['n'] = 2"),
    "a defaultdict": ("m = collections.defaultdict(lambda: 1)", "m['n']", "m['n'] = 2"),
    "a Counter": ("m = collections.Counter()", "m['n'] + 1", "m['n'] += 1"),
    "a dict with attributes": ("class D(dict):\n  __getattr__ = dict.get\nm = D(n=1)", "m.n", "m['n'] = 2"),
    "a __getattr__": ("N = 1\nclass D:\n  def __getattr__(self, name): return N\nm = D()", "m.n", "N = 2"),
    "a descriptor": ("N = 1\nclass D:\n  def __get__(s, o, t): return N\nclass C: n = D()", "C.n", "N = 2"),
    "a method": ("class C:\n  def f(self): return self.n\nc = C()\nc.n = 1", "c.f()", "c.n = 2"),
    "a hidden method": ("class C:\n  def f(self): return 1\nc = C()", "c.f()", "c.f = lambda: 2"),
    "a class method": ("class C:\n  n = 1\n  @classmethod\n  def f(k): return k.n", "C.f()", "C.n = 2"),
    "super": (
        "class B:\n  def f(self): return self.n\nclass C(B):\n  def f(self): return super().f()\nc = C()\nc.n = 1",
        "c.f()",
        "c.n = 2",
    ),
    "a cached property": (
        "class C:\n  n = functools.cached_property(lambda self: self.m)\nc = C()\nc.m = 1",
        "c.n",
        "c.m = 2; del c.n",
    ),
    "a cache's result": (CONFIG + "get = functools.cache(lambda: C())", "get().n", "get().n = 2"),
    "a cleared cache": ("N = 1\nget = functools.lru_cache(lambda: N)", "get()", "N = 2; get.cache_clear()"),
    "a function's attribute": ("def f(): pass", "getattr(f, 'n', 1)", "f.n = 2"),
    "a default": ("def f(n=1): return n", "f()", "f.__defaults__ = (2,)"),
    "a mutable default": ("L = [1]\ndef f(n=L): return n[0]", "f()", "L[0] = 2"),
    "an enum": ("E = enum.Enum('E', 'a b')\ne = E.a", "1 if e is E.a else e.value", "e = E.b"),
    "a weak reference": (CONFIG + "r = weakref.ref(c)", "r().n", "c.n = 2"),
    "a thread's own": ("c = threading.local()\nc.n = 1", "c.n", "c.n = 2"),
    "a large array": ("W = np.ones(10**6)", "float(W[-1])", "W.fill(2)"),
    "an array's sum": ("W = np.eye(1, 5000)", "float(W.sum())", "W[0, -1] = 1"),
    "an array's shape": ("W = np.ones((1, 2))", "len(W)", "W.resize(2, 1)"),
    "an array.array": ("W = array.array('i', [1])", "W[0]", "W[0] = 2"),
    "the environment": ("", "int(os.environ['TILE_SCALE'])", "os.environ['TILE_SCALE'] = '2'"),
    "getenv": ("", "int(os.getenv('TILE_SCALE'))", "os.environ['TILE_SCALE'] = '2'"),
    "a whole module": ("m = types.ModuleType('m')\nm.n = 1", "vars(m)['n']", "m.n = 2"),
    "a submodule": (
        "m = torch.nn.Module()\nm.norm = torch.nn.LayerNorm(4, eps=1)",
        "m.norm.eps",
        "m.norm = torch.nn.LayerNorm(4, eps=2)",
    ),
    "a parameter's shape": ("m = torch.nn.Linear(1, 1)", "m.weight.shape[0]", "m.weight.data = torch.ones(2, 1)"),
    "a torch dtype": ("d = 'float8_e5m2'", "torch.finfo(getattr(torch, d)).bits // 8", "d = 'half'"),
}
TRACED_AGAIN = {
    "a tensor's element": ("t = torch.ones(())", "t.item()", "t.numpy().fill(2)"),
    "a huge array's sum": ("W = np.eye(1, 10**6)", "float(W.sum())", "W[0, -1] = 1"),
    "a file": ("p = folder / 'n'\np.write_text('1')", "int(p.read_text())", "p.write_text('2')"),
    "a logger's level": ("import logging\nlog = logging.Logger('a', 1)", "log.getEffectiveLevel()", "log.setLevel(2)"),
    "globals": ("N = 1", "globals()['N']", "N = 2"),
    "eval": ("N = 1\nf = lambda: eval('N')", "f()", "N = 2"),
    "a context variable": ("v = contextvars.ContextVar('v', default=1)", "v.get()", "v.set(2)"),
    "an iterator": ("i = iter([1, 2])", "3 - operator.length_hint(i)", "next(i)"),
}


def result(cell):
    y = np.zeros(1, "float32")
    cell["kernel"](y)
    return y[0]


@pytest.mark.parametrize("case", [*GUARDED, *TRACED_AGAIN])
def test_a_change_is_followed_and_nothing_else_compiles(case, monkeypatch, tmp_path):
    before, value, after = {**GUARDED, **TRACED_AGAIN}[case]
    monkeypatch.setenv("TILE_SCALE", "1")
    torch = pytest.importorskip("torch") if "torch" in before + value else None
    cell = run_cell(CELL.format(before, value), torch=torch, folder=tmp_path, __name__="__main__")
    assert result(cell) == result(cell) == 1
    first, traces = cell["kernel"].compile(np.zeros(1, "float32")), len(cell["traces"])
    assert result(cell) == 1 and cell["kernel"].compile(np.zeros(1, "float32")) is first
    assert (len(cell["traces"]) == traces) == (case in GUARDED)
    exec(after, cell)
    assert result(cell) == 2


@pytest.mark.parametrize(
    "count", ["global n; n += 1", "c.n += 1", "d['n'] += 1", "log.append(1)", "d['n'] = 3", "print(end='')"]
)
def test_what_a_trace_only_writes_is_not_watched(count):
    cell = run_cell(CELL.format(f"{SPACE}n, d, log = 0, {{'n': 0}}, []\ndef f():\n  {count}\n  return 1", "f()"))
    for size in (1, 2, 1, 2):
        cell["kernel"](np.zeros(size))
    assert len(cell["traces"]) == 3  # one for each size, and one that follows the size once it has varied


def test_a_trace_that_changes_what_it_reads_means_what_python_would():
    cell = run_cell(CELL.format("n = 0\ndef f():\n  global n\n  n += 1\n  return n", "f()"))
    assert [result(cell) for _ in range(3)] == [1, 2, 3]


def test_the_guard_runs_none_of_the_users_code():
    cell = run_cell(CELL.format("log = []\nclass C:\n  n = property(lambda s: log.append(1) or 1)\nc = C()", "c.n"))
    assert result(cell) == result(cell) == len(cell["log"]) == 1


def test_needless_traces_are_reported(monkeypatch):
    monkeypatch.setattr("pytile.api.dependencies.guards.MANY_TRACES", 2)
    cell = run_cell(CELL.format("N = 1", "globals()['N']"))
    with pytest.warns(RuntimeWarning, match="whether `globals` changes it"):
        assert [result(cell) for _ in range(3)] == [1, 1, 1]


@pytile.kernel
def store(y, config):
    with T.Kernel(1, threads=1):
        y[0] = float(np.sum(config.n))


@dataclasses.dataclass(frozen=True)
class Frozen:
    pass


class Equal:
    __hash__ = lambda self: 0  # noqa: E731
    __eq__ = lambda self, other: True  # noqa: E731


class Slotted(Equal):
    __slots__ = ("n",)


class Listed(list):
    pass


@pytest.mark.parametrize("kind", [Frozen, Equal, Slotted, Listed, type("Plain", (), {})])
@pytest.mark.parametrize("wrap", [int, lambda n: [n], lambda n: np.eye(1, 20000) * n], ids=["int", "list", "array"])
def test_equal_static_arguments_with_other_attributes(kind, wrap):
    y, first, second = np.zeros(1), kind(), kind()
    for config, n in [(first, 1), (second, 2), (first, 3)]:
        object.__setattr__(config, "n", wrap(n))
        store(y, config)
        assert y[0] == n


def test_a_relative_import_in_a_helper(monkeypatch):
    settings = types.ModuleType("package.settings")
    monkeypatch.setitem(sys.modules, "package", types.ModuleType("package"))
    monkeypatch.setitem(sys.modules, "package.settings", settings)
    cell = run_cell(CELL.format("def f():\n  from .settings import n as m\n  return m", "f()"), __package__="package")
    for settings.n in (1, 1, 2):
        assert result(cell) == settings.n
    assert len(cell["traces"]) == 2


def test_factories_fusions_and_tuned_functions_follow(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_TUNING_DIR", os.fspath(tmp_path))
    file = tmp_path / "scale"

    def scale():
        return int(file.read_text())

    @pytile.jit(out_idx=[0])
    def factory(threads=1):
        n = scale()

        @T.prim_func
        def main(y: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=threads):
                for i in T.Parallel(1):
                    y[i] = n

        return main

    tuned = pytile.autotune([{"threads": 1}, {"threads": 2}], warmup=1, rep=1)(factory)
    fused, ones = pytile.fuse(lambda x: x * scale()), np.ones(1, "float32")
    kernels = []
    for n in (2, 2, 3):
        file.write_text(str(n))
        assert factory()()[0] == tuned()()[0] == fused(ones)[0] == n
        kernels.append(factory())
    assert kernels[0] is kernels[1] is not kernels[2]
