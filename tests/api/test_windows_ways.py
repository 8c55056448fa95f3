"""What Windows does differently, played out on any system: paths, line ends, code pages, and files that are open."""

import os
import runpy
import sys

import pytest
from support import ints, run_python, start_python

import pytile
from pytile.api import pass_configs
from pytile.support import cache, tracebacks
from pytile.testing import assert_close

SOURCE = '''\
import pytile, pytile.language as T

@pytile.kernel
def main(größe, threads=8):
    """Zwölf
    Zeilen."""
    y = T.empty(größe.shape, größe.dtype)
    with T.Kernel(1, threads=threads):
        for i in T.Parallel(größe.shape[0]):
            y[i] = größe[i] + \\
                1
    return y
'''


def test_flags_keep_their_backslashes(monkeypatch):
    monkeypatch.setattr(pass_configs, "_ESCAPE", "")
    flags = r"""-IC:\temp\new -I "D:\My Headers\" -include \\host\share\a#1.h '-DNAME="x"'"""
    values = [value for _, value in pass_configs._split("compile_flags", flags)]
    assert values == [r"C:\temp\new", "D:\\My Headers\\", r"\\host\share\a#1.h", 'NAME="x"']


def test_the_files_of_an_installed_package_belong_together():
    files = r"C:\env\Lib\site-packages\ops\a.py", r"C:\env\Lib\site-packages\ops\deep\b.py", "/x/site-packages/ops/c.py"
    assert {tracebacks.installed_package(file) for file in files} == {"ops"}
    assert tracebacks.installed_package(r"C:\work\ops\a.py") == ""


def test_extension_modules_of_the_standard_library():
    import _ctypes

    assert tracebacks.is_standard(getattr(_ctypes, "__file__", os.__file__))
    assert tracebacks.is_standard(os.path.join(sys.base_exec_prefix, "DLLs", "_ctypes.pyd"))


@pytest.mark.parametrize("encoding, head", [("utf-8-sig", ""), ("cp1252", "# coding: cp1252\n")])
def test_sources_as_windows_editors_save_them(interpret, tmp_path, encoding, head):
    path = tmp_path / "José's kernels.py"
    path.write_bytes((head + SOURCE).replace("\n", "\r\n").encode(encoding))
    main, x = runpy.run_path(str(path))["main"], ints(5)
    assert_close(main(x), x + 1)
    assert ".entry main_kernel" in main.compile(x).get_ptx()
    with pytest.raises(pytile.CompileError) as caught:
        main(x, 2000)
    loc = caught.value.loc
    assert (loc.file, loc.line, loc.text) == (str(path), 8 + bool(head), "    with T.Kernel(1, threads=threads):")


def test_tuning_results_are_found_under_either_line_end(interpret, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTILE_TUNING_DIR", str(tmp_path / "results"))
    for name, end in ("unix.py", "\n"), ("dos.py", "\r\n"):
        (tmp_path / name).write_bytes(SOURCE.replace("\n", end).encode())
        pytile.autotune([{"threads": 32}], progress=False)(runpy.run_path(str(tmp_path / name))["main"])(ints(5))
    assert len(list((tmp_path / "results").rglob("*.json"))) == 1


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path, monkeypatch):
    refusals, replace = [PermissionError(13, "Access is denied")] * 2, os.replace

    def reluctant(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", reluctant)
    monkeypatch.setattr(cache.time, "sleep", lambda seconds: None)
    cache.write(tmp_path / "file", b"a\nb")
    refusals += [PermissionError(13, "Access is denied")] * 99
    with pytest.raises(PermissionError):
        cache.write(tmp_path / "file", b"lost")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"a\nb"]


def test_processes_share_the_cache(cold_cache, tmp_path):
    script = """
        from pytile.support import cache
        key, parts = cache.key("one"), {"cubin": bytes(range(256)) * 100}
        for _ in range(100):
            cache.store(key, parts)
            assert cache.load(key) in (parts, None)
    """
    processes = [start_python(tmp_path, script) for _ in range(3)]
    assert [process.communicate(timeout=300)[1] for process in processes] == [""] * 3
    assert cache.load(cache.key("one")) and len([path for path in cold_cache.rglob("*") if path.is_file()]) == 1


def test_the_report_survives_a_code_page_that_lacks_a_letter(tmp_path):
    script = "import runpy; runpy.run_module('pytile', run_name='__main__')"
    settings = dict(PYTHONIOENCODING="ascii", PYTILE_CACHE_DIR=str(tmp_path / "形"), PYTILE_BACKEND="interpret")
    assert "\\u5f62" in run_python(tmp_path, script, **settings)
