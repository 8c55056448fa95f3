"""The import hook and the command."""

import importlib
import os
import re
import subprocess
import sys
import textwrap
import traceback
from types import ModuleType

import pytest
from support import ROOT

import pytile
import pytile.compat
from pytile.compat._names import MODULES


def test_every_listed_name_resolves(tilelang, torch):
    for name in MODULES:
        module = importlib.import_module(name)
        for attribute in dir(module):
            assert type(getattr(module, attribute)).__name__ != "_StandIn", (name, attribute)
    assert callable(tilelang.jit), "the module of that name must not hide the function"
    assert set(pytile.language.__all__) <= set(dir(tilelang.language))


def test_every_name_of_its_own_is_documented(tilelang):
    section = (ROOT / "docs/tensor-cores.md").read_text("utf-8").partition("## In TileLang programs")[2]
    page = (ROOT / "docs/tilelang.md").read_text("utf-8") + section
    names = {re.sub(r"x(2|4|8|16|32|64)$", "", name) for name in dir(tilelang.language)}  # a vector, as its element
    own = names.intersection(dir(tilelang.language)) - set(pytile.language.__all__)
    assert [name for name in sorted(own) if f"`{name}`" not in page and f"T.{name}" not in page] == []


def test_an_unsupported_name_gives_the_nearest_alternative(tilelang, T):
    with pytest.raises(pytile.Error, match=r"does not support T\.alloc_sharde; the nearest name is T\.alloc_shared"):
        T.alloc_sharde  # noqa: B018
    with pytest.raises(AttributeError, match=r"does not support tilelang\.lower; use tilelang\.compile"):
        tilelang.lower  # noqa: B018
    assert not hasattr(T, "tcgen05_gemm")


def test_in_a_kernel_the_error_has_its_line(tilelang, T):
    def kernel():
        with T.Kernel(1):
            T.tcgen05_gemm()

    with pytest.raises(pytile.Error, match=r"use T\.gemm") as caught:
        T.prim_func(kernel)
    assert caught.value.loc.text.strip() == "T.tcgen05_gemm()"


def test_importing_an_unsupported_name_fails_only_when_it_is_used(tilelang):
    from tilelang.carver.template import MatmulTemplate
    from tilelang.layout import make_tcgen05mma_swizzled_layout as maker

    for use in (MatmulTemplate, lambda: MatmulTemplate.hints, lambda: bool(MatmulTemplate), maker):
        with pytest.raises(pytile.Error, match="does not support tilelang"):
            use()
    assert not hasattr(tilelang.layout, "make_tcgen05mma_swizzled_layout")


def test_the_real_package_is_not_replaced_once_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", ModuleType("tilelang"))
    with pytest.raises(pytile.Error, match="imported already"):
        pytile.compat.install()


def command(*args, cwd):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(cwd / "site"), str(ROOT)])}
    return subprocess.run(
        [sys.executable, "-m", "pytile.compat", *args], cwd=cwd, env=environment, capture_output=True, text=True
    )


def test_the_command_runs_a_script_and_its_children(tmp_path):
    (tmp_path / "site/tilelang").mkdir(parents=True)
    (tmp_path / "site/tilelang/__init__.py").write_text("raise SystemExit('the installed one was imported')")
    (tmp_path / "site/sitecustomize.py").write_text("import builtins; builtins.customised = True")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/sibling.py").write_text("from tilelang import cdiv")
    script = """
        import subprocess, sys, sibling
        print(__name__, sys.argv[1:], sibling.cdiv(7, 2), "torch" in sys.modules, flush=True)
        subprocess.run([sys.executable, "-c", "import tilelang.language as T; print(T.int8, customised)"])
        sys.exit(3)
    """
    (tmp_path / "app/script.py").write_text(textwrap.dedent(script))
    result = command("app/script.py", "-m", "x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (3, "__main__ ['-m', 'x'] 4 False\nint8 True\n"), result.stderr


def test_the_command_runs_pytest(tmp_path):
    tests = """
        import tilelang.testing

        def test_runs():
            assert tilelang.next_power_of_2(5) == 8

        @tilelang.testing.requires_rocm
        def test_other_vendor():
            raise AssertionError

        @tilelang.testing.requires_cuda_compute_version_ge(99, 0)
        def test_future():
            raise AssertionError
    """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(tests))
    assert "1 passed, 2 skipped" in command("-m", "pytest", "-q", cwd=tmp_path).stdout


@pytest.mark.parametrize(
    ("args", "message"), [((), "usage:"), (("-m",), "usage:"), (("no.py",), "cannot open"), (("-m", "no"), "no module")]
)
def test_the_command_refuses_bad_arguments(args, message):
    from pytile.compat.__main__ import main

    with pytest.raises(SystemExit, match=message):
        main(list(args))
    assert "tilelang" not in sys.modules and "_startup" not in os.environ.get("PYTHONPATH", "")


def test_a_kernels_unsupported_member_names_an_alternative(tilelang, T):
    @T.prim_func
    def main():
        with T.Kernel(1):
            pass

    kernel = tilelang.compile(main)
    with pytest.raises(pytile.Error, match=r"does not support JITKernel\.n_regs; use resources"):
        kernel.n_regs  # noqa: B018
    assert not hasattr(kernel, "adapter")


def test_the_command_shows_only_the_programs_frames(tmp_path):
    (script := tmp_path / "script.py").write_text("import tilelang\ntilelang.lower\n")
    done = subprocess.run([sys.executable, "-m", "pytile.compat", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "\npytile.Error: pytile does not support tilelang.lower" in done.stderr
    assert "script.py" in done.stderr and done.stderr.count("File ") <= 1 + (sys.version_info < (3, 11))


def test_a_local_kernel_reaches_a_process_that_has_not_installed_the_hook(tilelang, T):
    cloudpickle = pytest.importorskip("cloudpickle", reason="the test extra has it")

    @tilelang.jit
    def speak():
        with T.Kernel(threads=1):
            T.print(T.align_up(5, 4))

    command = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_kernel_source())"]
    done = subprocess.run(command, cwd=ROOT, input=cloudpickle.dumps(speak), capture_output=True)
    assert b"speak_kernel" in done.stdout, done.stderr


def test_outside_a_kernel_its_own_names_show_no_frames(T):
    for function in T.copy, T.grid:
        with pytest.raises(pytile.CompileError) as caught:
            function("a", "b")
        assert len(traceback.extract_tb(caught.value.__traceback__)) <= 1 + (sys.version_info < (3, 11))


def test_every_name_that_the_manual_lists_is_there(tilelang):
    page = (ROOT / "docs/tilelang.md").read_text("utf-8")
    tables = page[page.index("## Modules") : page.index("### TileLang's meanings")]
    listed = [
        (module or "tilelang.language", name)
        for module, names in re.findall(r"^\| (?:`([\w.]+)`|[^|`]+) \|(.*)", tables, re.M)
        for name in re.findall(r"`(\w+)`", names)
    ]
    assert len(listed) > 150
    assert [each for each in listed if not hasattr(importlib.import_module(each[0]), each[1])] == []
