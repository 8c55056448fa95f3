"""A kernel follows the globals, helpers and macros that it reads, and is traced again for nothing else."""

import dataclasses
import functools
import sys
import types

import numpy as np
import pytest

import pytile
import pytile.language as T

pytestmark = pytest.mark.usefixtures("interpret")
HEADER = "import functools, types, dataclasses, numpy as np, pytile, pytile.language as T\n"
KERNEL = """
@pytile.kernel
def kernel(y):
    with T.Kernel(1, threads=1):
        y[0] = {}
"""


class Notebook:
    """Runs cells in one namespace, each from a file of its own."""

    def __init__(self, folder):
        self.folder, self.names, self.cells = folder, {"__name__": "cells"}, 0
        self.run(HEADER)

    def run(self, text):
        self.cells += 1
        path = self.folder / f"cell{self.cells}.py"
        path.write_text(text)
        exec(compile(text, str(path), "exec"), self.names)

    def result(self):
        y = np.zeros(1, "float32")
        self.names["kernel"](y)
        return y[0]

    def compiled(self, name="kernel"):
        return self.names[name].compile(np.zeros(1, "float32"))


@pytest.fixture
def notebook(tmp_path):
    return Notebook(tmp_path)


CHANGES = {
    "a global": ("N = 1", "N", "N = 2"),
    "a helper": ("def f(): return 1", "f()", "def f(): return 2"),
    "a helper's global": ("N = 1\ndef f(): return N", "f()", "N = 2"),
    "a helper's helper": ("g = lambda: 1\ndef f(): return sum(g() for _ in 'a')", "f()", "g = lambda: 2"),
    "a helper's code": ("def f(): return 1", "f()", "f.__code__ = (lambda: 2).__code__"),
    "a macro": ("@T.macro\ndef f(): return 1", "f()", "@T.macro\ndef f(): return 2"),
    "a macro's global": ("N = 1\n@T.macro\ndef f(): return N", "f()", "N = 2"),
    "a built-in": ("", "abs(1)", "abs = lambda x: 2"),
    "a dict": ("D = {'n': [1]}", "D['n'][0]", "D['n'][0] = 2"),
    "a list": ("L = [1]", "sum(L)", "L.append(1)"),
    "a table": ("W = np.ones(3)", "float(W[1])", "W[1] = 2"),
    "an attribute": ("c = types.SimpleNamespace(n=1)", "c.n", "c.n = 2"),
    "an attribute by name": ("c = types.SimpleNamespace(n=1)", "getattr(c, 'n')", "c.n = 2"),
    "a slot": ("@dataclasses.dataclass(slots=True)\nclass C: n: int\nc = C(1)", "c.n", "c.n = 2"),
    "a class": ("class B: n = 1\nclass C(B): pass\nc = C()", "c.n", "B.n = 2"),
    "a hidden default": ("class C: n = 1\nc = C()", "c.n", "c.n = 2"),
    "a property": ("class C:\n  n = property(lambda self: self.m)\nc = C()\nc.m = 1", "c.n", "c.m = 2"),
    "a constructor": ("N = 1\nclass C:\n  def __init__(self): self.n = N", "C().n", "N = 2"),
    "a partial": ("N = 1\nf = functools.partial(lambda k: k * N, 1)", "f()", "N = 2"),
    "a module": ("m = types.ModuleType('m')\nm.n = 1", "m.n", "m.n = 2"),
    "a closure": (
        "def make(n=1):\n  def put(m):\n    nonlocal n\n    n = m\n  return put, lambda: n\nput, f = make()",
        "f()",
        "put(2)",
    ),
    "a type alone": ("N = 1", "2 if type(N) is float else 1", "N = 1.0"),
}


@pytest.mark.parametrize("before, value, after", CHANGES.values(), ids=CHANGES)
def test_a_change_reaches_the_next_call(notebook, before, value, after):
    notebook.run(before)
    notebook.run(KERNEL.format(value))
    assert notebook.result() == notebook.result() == 1
    first = notebook.compiled()
    assert notebook.compiled() is first
    notebook.run(after)
    assert notebook.result() == 2


@pytest.mark.parametrize("cell", ["N = 1000.0", "del N", "c.steps = 1", "y = shape = Kernel = 3", "D['n'] = 1000.0"])
def test_nothing_else_compiles_it_again(notebook, cell):
    notebook.run("N = 1000.0\nD = {'n': 1000.0}\nc = types.SimpleNamespace(n=1, steps=0)")
    notebook.run(KERNEL.format("N + D['n'] + c.n + y.shape[0]"))
    first = notebook.compiled()
    notebook.run(cell)
    assert notebook.result() == 2002 and notebook.compiled() is first


def test_only_the_kernel_that_is_redefined_or_affected_compiles_again(notebook):
    notebook.run("M = N = 1")
    notebook.run(KERNEL.format("M").replace("def kernel", "def other"))
    notebook.run(KERNEL.format("N"))
    other, first = notebook.compiled("other"), notebook.compiled()
    notebook.run(KERNEL.format("N + 1"))
    assert notebook.result() == 2
    notebook.run("N = 5")
    assert notebook.result() == 6 and notebook.compiled("other") is other
    y = np.zeros(1, "float32")
    first(y)
    assert y[0] == 1  # what has been compiled stays as it is


def test_a_name_that_only_an_annotation_uses(notebook):
    notebook.run("N = 1\n" + KERNEL.format(1).replace("(y):", "(y):\n    y: T.Tensor((N,), 'float32')"))
    assert notebook.result() == 1
    notebook.run("N = 2")
    with pytest.raises(pytile.Error, match="`y`"):
        notebook.result()


def test_an_import_inside_a_kernel(notebook, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
    settings.n = 1
    notebook.run(KERNEL.format("n").replace("(y):", "(y):\n    from settings import n"))
    assert notebook.result() == 1
    settings.n = 2
    assert notebook.result() == 2


def test_a_factory_and_a_fusion_follow_too():
    @pytile.jit
    def factory():
        @T.prim_func
        def main(y: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=1):
                y[0] = 1

        return main

    fused = pytile.fuse(lambda x: x * n)
    kernels = []
    for n in (2, 2, 3):
        kernels.append(factory())
        kernels[-1](np.zeros(n, "float32"))
        assert fused(np.ones(4, "float32"))[0] == n
    assert kernels[0] is kernels[1] is not kernels[2]


def test_what_a_static_argument_reads():
    @pytile.kernel
    def kernel(y, make):
        with T.Kernel(1, threads=1):
            y[0] = make()

    @dataclasses.dataclass(eq=False)
    class Maker:
        n: int

        def __call__(self):
            return self.n

    y, maker = np.zeros(1, "int32"), Maker(1)
    makers = maker, functools.partial(maker), lambda: maker.n
    for maker.n in (1, 2):
        for make in makers:
            kernel(y, make)
            assert y[0] == maker.n


def test_a_log_that_traces_write_outdates_nothing():
    traces = []

    @pytile.kernel
    def kernel(y):
        traces.append(y.shape)
        with T.Kernel(1, threads=1):
            y[0] = 1

    for n in (1, 2, 1, 2):
        kernel(np.zeros(n, "int32"))
    assert traces == [(1,), (2,), (2,)]  # the third follows the size, once it has varied


def test_the_warning_names_what_keeps_changing(notebook, monkeypatch):
    monkeypatch.setattr("pytile.api.dependencies.MANY_COMPILATIONS", 3)
    notebook.run(KERNEL.format("step"))
    with pytest.warns(RuntimeWarning, match="It reads `step`") as caught:
        for notebook.names["step"] in range(3):
            notebook.result()
    assert caught[0].filename == __file__


def test_the_quick_path_for_cuda_tensors_notices(fake_gpu, torch, monkeypatch):
    monkeypatch.delenv("PYTILE_BACKEND")
    fake_gpu.pretend_torch_has_cuda(torch)

    @pytile.kernel
    def kernel(y):
        with T.Kernel(1, threads=1):
            y[0] = n

    y = torch.zeros(1, device="cuda:0")
    for n in (1, 1, 2):
        kernel(y)
        assert y[0] == n
