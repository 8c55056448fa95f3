"""The tutorial, and what only a notebook shows, in a real Jupyter kernel. It uses the GPU if there is one."""

import os
import re
import sys
import textwrap
from pathlib import Path

import pytest
from support import ROOT, why_no_gpu

import pytile

nbformat = pytest.importorskip("nbformat", reason="the test extra has Jupyter")
nbclient = pytest.importorskip("nbclient", reason="the test extra has Jupyter")
pytest.importorskip("ipykernel", reason="the test extra has Jupyter")

MORE_CELLS = {
    "macro": """
        %time SCALE = 2
        @T.macro
        def scaled(value):
            return value * SCALE
    """,
    "kernel": """
        @pytile.kernel
        def speak(n: T.int32):
            with T.Kernel(1, threads=1):
                T.print(scaled(n))
                assert n > 0, "<too> small"
        speak(1)
        scan = row_cumsum.compile(x)
    """,
    "new global": "SCALE = 3\nspeak(1)",
    "new macro": "@T.macro\ndef scaled(value):\n    return value - SCALE\nspeak(1)",
    "others stay": "row_cumsum.compile(x) is scan",
    "fault": "speak(0)",
    "afterwards": "speak(7)",
    "bad macro": "@T.macro\ndef scaled(value):\n    return value.missing\nspeak(1)",
    "module": """
        %load_ext autoreload
        %autoreload 2
        import os, pathlib, time
        def edit(first, second):
            pathlib.Path("edited.py").write_text(
                f"import pytile, pytile.language as T\\n@T.macro\\ndef part(): return {second}\\n"
                f"@pytile.kernel\\ndef whole():\\n  with T.Kernel(1, threads=1): T.print({first} + part())"
            )
            os.utime("edited.py", (time.time() + first + second,) * 2)
        edit(10, 1)
        from edited import part, whole
        @pytile.kernel
        def own():
            with T.Kernel(1, threads=1):
                T.print(part())
    """,
    "unedited": "whole(), own(), edit(10, 2)",
    "edited macro": "whole(), own(), edit(20, 2)",
    "edited kernel": "whole(), own()",
    "function": "add(a[0], b[0]);\nadd",
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    """The executed cells, by id: the tutorial's, then those above."""
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", as_version=4)
    for name, text in MORE_CELLS.items():
        tags = ["raises-exception"] * (name in ("fault", "bad macro"))
        cell = nbformat.v4.new_code_cell(textwrap.dedent(text).strip(), metadata={"tags": tags})
        cell.id = name.replace(" ", "-")
        notebook.cells.append(cell)
    home = str(tmp_path_factory.mktemp("jupyter"))
    path = os.pathsep.join(filter(None, [str(Path(pytile.__file__).parent.parent), os.environ.get("PYTHONPATH")]))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
            patch.setenv(name, home)
        patch.setenv("PYTHONPATH", path)
        patch.setenv("PYTILE_BACKEND", "" if why_no_gpu() else "cuda")
        nbclient.execute(notebook, cwd=home, timeout=300, startup_timeout=120)
    return {cell.id: cell for cell in notebook.cells if cell.cell_type == "code"}


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


def shown(cell, kind="text/plain"):
    return cell.outputs[-1].data[kind]


def traceback(cell):
    return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(cell.outputs[-1].traceback))


def test_the_tutorial(cells):
    def cell(words):
        return next(cell for cell in cells.values() if words in cell.source)

    assert shown(cell("def add")) == "True"
    assert shown(cell("def row_cumsum")) == "{1: True, 33: True, 96: True, 1000: True}"
    assert "a count is negative" in printed(cell("def offsets"))
    assert printed(cell("def offsets")).endswith("scanned tile[2] = 8\nscanned tile[3] = 9\n")
    assert all(words in shown(cell("def matmul"), "text/html") for words in ("a_tile", "swizzle", "In["))
    assert re.fullmatch(r"\{'bm': .*\} takes \S+ ms\n", printed(cell("autotune")))
    assert re.search(r"in matmul\(.*\n(.*\n)*-+> +\d+ +a_tile = T.alloc_shared", traceback(cell("bk=1024")))


def test_redefinitions_and_prints_belong_to_their_cell(cells):
    names = "kernel", "new-global", "new-macro", "fault", "afterwards"
    assert [printed(cells[name]) for name in names] == ["2\n", "3\n", "-2\n", "-3\n", "4\n"]
    assert shown(cells["others-stay"]) == "True"
    assert "float16" in shown(cells["function"], "text/html")


def test_autoreload_reaches_kernels_and_macros_imported_by_name(cells):
    edits = [cells[name] for name in ("unedited", "edited-macro", "edited-kernel")]
    assert [printed(cell).split() for cell in edits] == [["11", "1"], ["12", "2"], ["22", "2"]]
    assert not any(output.get("name") == "stderr" for cell in edits for output in cell.outputs)


@pytest.mark.parametrize("name, last", [("fault", "assert n > 0"), ("bad-macro", "return value.missing")])
def test_a_traceback_ends_at_the_users_line(cells, name, last):
    text = traceback(cells[name])
    assert last in re.findall(r"^-+> .*", text, re.M)[-1]
    assert re.search(r"\n  Cell In\[\d+\], line \d+\n    " + last, text)
    assert re.search(r"line \d+, in speak\(", text)
    assert len(re.findall("^File ", text, re.M)) <= (sys.version_info < (3, 11))
