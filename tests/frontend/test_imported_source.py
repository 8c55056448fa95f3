"""A kernel is the code that was imported, whatever has been saved in its file since."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

import pytile

pytestmark = pytest.mark.usefixtures("interpret")
MODULE = """import pytile.language as T
def make():
    @T.macro
    def step():
        return 2
    @T.prim_func
    def main(x):
        x: T.Tensor((1,), "int32")
        def inner():
            return 30
        with T.Kernel(1, threads=1):
            x[0] = step() + inner() + 400
    return main
"""
DECORATES = "@T.macro\ndef other(): pass\n"
EDITS = [("return 2", "return 77"), ("return 30", "return 777"), ("400", "7777"), ("(1,)", "(11,)")]


@pytest.fixture
def imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def load(text, old, new):
        (file := tmp_path / "edited_module.py").write_text(text)
        module = importlib.import_module("edited_module")
        file.write_text(text.replace(old, new))
        return module

    yield load
    del sys.modules["edited_module"]


def result(module):
    pytile.compile(module.make())(x := np.zeros(1, "int32"))
    return x[0]


@pytest.mark.parametrize("old, new", EDITS)
def test_the_text_is_kept_from_the_import(imported, old, new):
    assert result(imported(MODULE + DECORATES, old, new)) == 432


@pytest.mark.parametrize("old, new", EDITS)
def test_text_that_is_lost_is_refused(imported, old, new):
    with pytest.raises(pytile.CompileError, match="importlib.reload"):
        result(imported(MODULE, old, new))


@pytest.mark.parametrize("tail", ["", DECORATES])
def test_a_reload_takes_the_new_text(imported, tail):
    assert result(importlib.reload(imported(MODULE + tail, "400", "7000"))) == 7032


def test_an_error_shows_the_imported_line(imported):
    module = imported(MODULE.replace("400", "missing") + DECORATES, "missing", "1")
    with pytest.raises(pytile.CompileError, match=r"inner\(\) \+ missing"):
        module.make()


def test_a_script_that_is_saved_while_it_runs(tmp_path):
    tail = """
import numpy as np, pathlib, pytile
pathlib.Path(__file__).write_text("")
pytile.compile(make())(x := np.zeros(1, "int32"))
print(x[0])
"""
    (script := tmp_path / "script.py").write_text(MODULE + tail)
    assert subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout == "432\n"
