"""The pytest plugin, in the projects of pytile's users and of strangers."""

import configparser
import os
import subprocess
import sys
import textwrap

import pytest
from support import ROOT, why_no_gpu

import pytest_pytile


def run_pytest(folder, source, ini="", **environment):
    """Run a project's tests, with the plugin found as an installation's would be."""
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    (record := folder / "pytile_cuda-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: pytile-cuda\nVersion: 0\n")
    (record / "RECORD").write_text("pytile/__init__.py,,\n")
    (folder / "pytile").symlink_to(ROOT / "pytile")
    (record / "entry_points.txt").write_text("[pytest11]" + config["options.entry_points"]["pytest11"])
    (folder / "pytest.ini").write_text(f"[pytest]\n{ini}")
    (folder / "test_it.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]), **environment}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-v",
        "-rsE",
        "--strict-markers",
        "-p",
        "no:hypothesispytest",
        "test_it.py",
    ]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_a_users_project(tmp_path):
    source = """
        import os, pytest, pytile

        def test_each(pytile_backend):
            assert os.environ["PYTILE_BACKEND"] == pytile_backend
            assert "@pytest_ar" not in vars(pytile.language), "pytest has rewritten the compiler"

        @pytest.mark.gpu("sm_80")
        def test_marked():
            pass

        @pytest.mark.gpu("hopper")
        def test_misspelt():
            pass
    """
    output = run_pytest(tmp_path, source, CXX="no-such-compiler", CUDA_VISIBLE_DEVICES="")
    for outcome in "[interpret] PASSED", "[emulate] SKIPPED", "[cuda] SKIPPED", "marked SKIPPED", "misspelt ERROR":
        assert outcome in output
    assert "no NVIDIA driver was found" in output or "the GPU cannot be used" in output
    assert "needs a C++17 compiler" in output or "on Windows use WSL" in output
    assert 'or an architecture: gpu("sm_90")' in output


def test_a_strangers_project_keeps_its_marker_and_loads_nothing(tmp_path):
    source = """
        import sys, pytest

        @pytest.mark.gpu
        @pytest.mark.gpu(count=2)
        def test_on_some_other_gpu():
            assert "pytest_pytile" in sys.modules and "pytile" not in sys.modules
    """
    assert "1 passed" in run_pytest(tmp_path, source, "markers = gpu: ours", CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize(
    "capability, marker, reason",
    [
        ((8, 0), pytest.mark.gpu, ""),
        ((9, 0), pytest.mark.gpu("sm_90a"), ""),
        ((12, 0), pytest.mark.gpu(arch="sm_90"), ""),
        ((8, 9), pytest.mark.gpu(90), "needs an sm_90 GPU or a later one, and this is an sm_89"),
        ((10, 0), pytest.mark.gpu("sm_90a"), "needs an sm_90 GPU, and this is an sm_100"),
        ((7, 0), pytest.mark.gpu, "GPU 0 is an sm_70, and pytile supports sm_75 to sm_121"),
    ],
)
def test_the_least_architecture(fake_gpu, capability, marker, reason):
    fake_gpu.capability = capability
    assert pytest_pytile._why_not.__wrapped__(*pytest_pytile._architecture(marker.mark)) == reason


def test_no_bug_in_pytile_skips_the_gpu_tests():
    assert bool(pytest_pytile._why_not(0, False)) == bool(why_no_gpu())


def test_a_misspelt_back_end_fails_and_a_chosen_gpu_skips(tmp_path):
    source = """
        import pytest

        @pytest.mark.parametrize("pytile_backend", ["emulator", "cuda"], indirect=True)
        def test_it(pytile_backend): pass
    """
    output = run_pytest(tmp_path, source)
    assert "not 'emulator'" in output and ("1 skipped, 1 error" if why_no_gpu() else "1 passed, 1 error") in output
