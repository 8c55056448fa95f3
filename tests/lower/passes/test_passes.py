"""Each pass, by what it does to one small kernel.

`<stage>/<pass>.txt` holds the kernel, then the IR before and after the pass as a diff, or the error that the pass
raises. `UPDATE_EXPECTED=1` writes the second part anew; read the change before you commit it.
"""

import difflib
import os
import re
import runpy
from pathlib import Path

import pytest

import pytile
import pytile.language as T
from pytile.lower import STEPS

HERE = Path(__file__).parent
RULE = "# ----\n"
CASES = {step.contract.name: HERE / step.stage / f"{step.contract.name}.txt" for step in STEPS}
PREVIOUS = dict(zip(CASES, ["input", *CASES], strict=False))


def effect_of(name, source, tmp_path, monkeypatch, capsys):
    (tmp_path / "kernel.py").write_text(source)
    case = runpy.run_path(str(tmp_path / "kernel.py"), {"T": T, "ARCH": "sm_90a"})
    monkeypatch.setenv("PYTILE_DUMP_IR", f"{PREVIOUS[name]},{name}")
    try:
        pytile.compile(case["main"], target=f"cuda -arch={case['ARCH']}").get_kernel_source()
        refusal = None
    except pytile.CompileError as error:
        refusal = error
    dumps = [text.splitlines() for text in re.split(r"^# ---- .*\n", capsys.readouterr().err, flags=re.M)[1:]]
    if refusal:
        assert len(dumps) == 1, f"another pass refused the kernel: {refusal}"
        return f"line {refusal.loc.line}: {refusal.message}\n"
    before, after = dumps
    if PREVIOUS[name] == "input":  # which is inside its `with Kernel`
        before = [line.removeprefix("    ") for line in before[1:]]
    before = [line for line in before if not line.startswith("# ")]  # the results of the previous pass
    lines = list(difflib.unified_diff(before, after, lineterm="", n=3))[3:]
    return "".join("...\n" if line.startswith("@@") else line + "\n" for line in lines)


@pytest.mark.parametrize("name", CASES)
def test_pass(name, tmp_path, monkeypatch, capsys):
    source, expected = CASES[name].read_text().split(RULE)
    effect = effect_of(name, source, tmp_path, monkeypatch, capsys)
    assert effect, "the pass leaves this kernel as it is"
    if os.environ.get("UPDATE_EXPECTED"):
        CASES[name].write_text(source + RULE + effect)
    else:
        assert effect == expected


def test_every_case_belongs_to_a_pass():
    assert set(HERE.glob("*/*.txt")) == set(CASES.values())
