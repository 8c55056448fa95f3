"""Exports give right results: from a C++ program, and from a Python that has no NVRTC."""

import ctypes
import re
import runpy
import subprocess
from pathlib import Path

import exported_kernels
import numpy as np
import pytest
from c_side import LANGUAGES, WARNINGS, Mock, build, on_mock
from numpy.testing import assert_array_equal
from support import ROOT, ints, run_python

import pytile
import pytile.language as T

PROGRAM = Path(__file__).with_name("program.cpp")


def objects(folder, arch, variants):
    """The program as C++, one export as C, and the other as C++."""
    scan, matmul = (
        pytile.export(getattr(exported_kernels, name)(), folder / name, arch=arch, variants=variants)
        for name in ("scan", "matmul")
    )
    parts = {PROGRAM: "c++", scan / "scan_kernel.c": "c", matmul / "matmul_kernel.c": "c++"}
    for source, language in parts.items():
        flags = *WARNINGS, *LANGUAGES[language], "-fPIC", f"-I{scan}", f"-I{matmul}"
        build(*flags, "-c", source, "-o", folder / f"{source.stem}.o")
    return [folder / f"{source.stem}.o" for source in parts]


@pytest.mark.gpu
def test_a_cpp_program_runs_a_scan_and_a_tma_matmul_on_the_gpu(cxx, tmp_path):
    gpu = pytile.runtime.driver.get().device().hardware
    build(*objects(tmp_path, gpu.arch, ["unaligned"]), "-o", tmp_path / "program", "-l:libcuda.so.1", *_driver_folder())
    command = [tmp_path / "program", tmp_path / "scan", tmp_path / "matmul", "9000", "all"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr, done.stdout.count("is right")) == (0, "", 5)
    assert ("pt_encode(call, &" in (tmp_path / "matmul/matmul_kernel.c").read_text()) == gpu.has_tma


def _driver_folder():
    """The linker does not look everywhere that the loader does."""
    folders = {
        Path(line.split()[-1]).parent
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "libcuda.so" in line
    }
    return [f"-L{folder}" for folder in folders]


def test_the_same_program_runs_on_the_emulator(cxx, monkeypatch, tmp_path, capfd):
    gpu = Mock(monkeypatch)
    library = on_mock(gpu, tmp_path / "program.so", *objects(tmp_path, "sm_90a", []))
    arguments = (ctypes.c_char_p * 4)(b"program", bytes(tmp_path / "scan"), bytes(tmp_path / "matmul"), b"16")
    assert library.main(4, arguments) == 0, capfd.readouterr().err
    assert capfd.readouterr().out.count("is right") == 2 and gpu.tensor_maps and gpu.unloaded == len(gpu.modules)


@pytest.mark.gpu
def test_python_runs_an_export_without_nvrtc(tmp_path):
    arch = pytile.runtime.driver.get().device().hardware.arch
    pytile.export(exported_kernels.scan(), tmp_path / "scan", arch=arch)
    script = """
        import sys
        sys.modules["cuda"] = None
        import numpy as np, pytile
        scan = pytile.load_export(sys.argv[1])
        for n in 4096, 5001, 0:
            x = np.arange(3 * n, dtype="int32").reshape(3, n) % 7
            print(np.array_equal(scan(x, start=2), x.cumsum(1) + 2))
    """
    assert run_python(tmp_path, script, tmp_path / "scan").split() == ["True"] * 3


@pytest.mark.gpu
def test_a_loaded_matmul_takes_torchs_tensors_and_is_captured(cuda_torch, tmp_path):
    torch, arch = cuda_torch, pytile.runtime.driver.get().device().hardware.arch
    matmul = pytile.load_export(
        pytile.export(exported_kernels.matmul(), tmp_path / "m", arch=arch, variants="unaligned")
    )
    for m, n, k in [(300, 256, 128), (65, 33, 77), (4000, 1024, 64)] * 2:
        a, b = (torch.from_numpy(ints(*shape, dtype="float16")).cuda() for shape in ((m, k), (k, n)))
        assert torch.equal(matmul(a, b, 2.0), a.float() @ b.float() * 2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = matmul(a, b, 1.0)
    a.neg_()
    graph.replay()
    assert torch.equal(c, a.float() @ b.float())


def test_loading_and_calling_never_ask_for_nvrtc(fake_gpu, monkeypatch, tmp_path):
    folder = pytile.export(exported_kernels.scan(), tmp_path / "scan", arch="sm_90a", variants=[])
    monkeypatch.setattr(pytile.runtime.nvrtc, "_bindings", None)
    monkeypatch.delitem(vars(pytile.runtime.driver.get()), "lack_of_nvrtc")
    x = ints(2, 2500, dtype="int32")
    assert_array_equal(pytile.load_export(folder)(x, start=3), np.cumsum(x, 1) + 3)


def test_the_manuals_c_compiles_against_its_export(cxx, tmp_path):
    python, c = re.findall(r"^```(?:python|c)\n(.*?)^```", (ROOT / "docs/export.md").read_text("utf-8"), re.S | re.M)
    (script := tmp_path / "example.py").write_text(python.replace('["sm_80", "sm_90a"]', '"sm_80", variants=[]'))
    (tmp_path / "main.c").write_text(c)
    folder = runpy.run_path(str(script))["folder"]
    build(*WARNINGS, *LANGUAGES["c"], f"-I{folder}", "-fsyntax-only", tmp_path / "main.c")


@pytest.mark.gpu
def test_a_loaded_kernel_prints_and_asserts(tmp_path, capsys):
    @pytile.kernel
    def check(x: T.Tensor((2,), "float16")):
        with T.Kernel(2, threads=1) as block:
            T.print(x[block], msg="50%")
            assert x[block] < 9, "too large"

    arch = pytile.runtime.driver.get().device().hardware.arch
    loaded = pytile.load_export(pytile.export(check.compile(), tmp_path / "check", arch=arch, variants=[]))
    loaded(np.float16([0.5, -3]))
    assert capsys.readouterr().out == "50% 0.5\n50% -3\n"
    with pytest.raises(pytile.KernelFault, match=r"(?s)too large \(thread 0 of block 1\).*assert x\[block\] < 9"):
        loaded(np.float16([0, 9]))
