"""The IR as text, and PYTILE_DUMP_IR. tests/lower/passes has what the nodes of each stage look like."""

import ast
import re
import runpy
from pathlib import Path

import pytest
from tracing import device, find

import pytile
import pytile.language as T
from pytile import ir
from pytile.irtools.printer import show
from pytile.lower import STEPS


@pytest.mark.parametrize(
    "text",
    [
        "(n + x[0]) * x[1]",
        "n - (x[0] - x[1])",
        "n - x[0] - x[1]",
        "-(n + x[0])",
        "(n & x[0]) + (n | x[1])",
        "(x[0] if n < 3 else x[1]) + n",
        "x[0] if n < 3 else (x[1] if n < 5 and x[2] < n else x[3])",
    ],
)
def test_an_expression_reads_as_it_was_written(text):
    assert show(find(device(f"y[0] = {text}"), ir.Store)[0].value) == text


def test_equal_names_in_one_scope_are_numbered():
    (kernel,) = find(device("for i in range(n):\n  k = i\n  for i in range(n):\n    y[i] = k"), ir.Kernel)
    assert "for i_1 in range(n):\n        y[i_1] = " in show(kernel.body)


def dumps(monkeypatch, capsys, setting, program):
    monkeypatch.setenv("PYTILE_DUMP_IR", setting)
    pytile.compile(program, target="cuda -arch=sm_90a").get_kernel_source()
    return capsys.readouterr().err


@pytest.mark.parametrize("case", ["pipelining/specialize_warps", "layouts/expand_scans", "sync/keep_threads_together"])
def test_every_dump_is_valid_python(case, monkeypatch, capsys, tmp_path):
    source = (Path(__file__).parents[1] / "lower" / "passes" / f"{case}.txt").read_text().split("# ----")[0]
    (tmp_path / "kernel.py").write_text(source)
    text = dumps(monkeypatch, capsys, "all", runpy.run_path(str(tmp_path / "kernel.py"), {"T": T})["main"])
    assert re.findall(r"^# ---- \w+: (?:after )?(\w+)", text, re.M) == ["input", *(s.contract.name for s in STEPS)]
    assert ast.parse(text).body


def test_a_stage_stands_for_its_last_pass(monkeypatch, capsys):
    text = dumps(monkeypatch, capsys, "sync, flatten", device("y[t] = 1"))
    assert re.findall("after (.*)", text) == ["narrow_lane_masks", "flatten"]


def test_an_unknown_name_is_refused(monkeypatch, capsys):
    with pytest.raises(pytile.CompileError, match=r"names `fence`; choose among .*insert_fences"):
        dumps(monkeypatch, capsys, "fence", device("y[t] = 1"))
