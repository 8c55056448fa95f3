"""`python -m pytile`: what it says of a machine, and of each thing that may be missing."""

import logging
import os

import pytest
from support import run_python

from pytile import __main__ as report
from pytile.runtime import nvrtc


@pytest.fixture
def run(capsys, cold_cache, caplog):
    caplog.set_level(logging.WARNING, "pytile")  # which is put back afterwards

    def run():
        status = report.main()
        return status, {line[:10].strip(): line[10:] for line in capsys.readouterr().out.splitlines()}

    return run


def test_as_a_command_with_no_gpu_no_nvrtc_and_no_compiler(tmp_path):
    script = """
        import runpy, sys
        sys.modules["cuda"] = sys.modules["torch"] = None
        runpy.run_module("pytile", run_name="__main__")
    """
    output = run_python(tmp_path, script, CUDA_VISIBLE_DEVICES="", CXX="no-such-compiler")
    cure = "use WSL" if os.name == "nt" else "Install g++"
    for said in "pip install cuda-bindings", "none that pytile can use", cure, "right result on the interpret":
        assert said in output


def test_with_gpus(run, fake_gpu):
    fake_gpu.cuDeviceGetCount = lambda count: setattr(count._obj, "value", 2)
    fake_gpu.cuDeviceGetName = lambda text, size, device: setattr(text, "value", b"Mock %d" % device.value)
    status, lines = run()
    assert status == 0 and lines["NVRTC"] == "{}.{}".format(*nvrtc.version())
    assert (lines["Driver"], lines["Back end"]) == ("supports CUDA 13.0", "cuda, for sm_90a")
    assert lines["GPUs"] == "0: Mock 0, sm_90a, 6 SMs" and lines[""].startswith("1: Mock 1")
    assert lines["Cache"].endswith("0 entries, 0.0 of 512 MiB") and "right result on the cuda" in lines["Check"]


def test_with_a_driver_that_is_too_old(run, fake_gpu, monkeypatch):
    fake_gpu.version = 11080
    status, lines = run()
    assert status == 0 and "Install driver" in lines["Driver"] and lines["Back end"].startswith("interpret")
    monkeypatch.setenv("PYTILE_BACKEND", "cuda")
    assert run()[0] == 1


def test_with_bad_settings(run, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PYTILE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("PYTILE_BACKEND", "gpu")
    status, lines = run()
    assert status == 1 and "set it to cuda" in lines["Back end"] and "PYTILE_BACKEND=gpu" in lines["Settings"]
    assert "cannot be written, so nothing is kept; set PYTILE_CACHE_DIR" in lines["Cache"]
