"""The examples check themselves against NumPy. They are also what users copy, so they must be on the fast paths."""

import runpy

import pytest
from inspection import fallbacks
from support import ROOT

EXAMPLES = {
    "matmul_epilogue": ("linear_relu", {"m": 4096, "n": 4096, "k": 4096}),
    "split_k": ("split_k_matmul", {"m": 64, "n": 128, "k": 32768}),
    "flash_attention": ("flash_attention", {"heads": 32, "length": 4096, "size": 128, "causal": True}),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_checks_itself(backend, capsys, name):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.endswith("match NumPy.\n")


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_neither_falls_back_nor_spills_at_full_size(interpret, monkeypatch, name):
    monkeypatch.setenv("PYTILE_ARCH", "sm_80")
    function, sizes = EXAMPLES[name]
    kernel = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))[function].compile(**sizes)
    assert not fallbacks(kernel)
    assert not any(used.spill_store_bytes for used in kernel.resources().values())
